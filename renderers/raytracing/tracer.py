"""CLEVR's objects, lamps and floor, ray traced in about a millisecond a frame."""

import math
from collections.abc import Mapping
from importlib import import_module
from typing import Any

import numpy as np
import torch
from torch import Tensor

from renderers.raytracing.studio import FITTED, FOCAL_LENGTH, LAMPS, LOOK, RADII
from renderers.record import Record
from renderers.windowed import Windowed, Windows

_REACH = [0, LAMPS - 1, LAMPS]  # an object's box holds its key and sun shadows, and itself
_SMALL, _LARGE = RADII.values()
_DEGREE = math.pi / 180


class RayTracer(Windowed):
    """Renders CLEVR. Every pixel is continuous in every continuous site.

    An object has the sites ``shape``, ``size``, ``color`` and ``material`` (indices into the lists
    in :mod:`studio`), ``rotation`` (degrees) and ``position`` (x, y). The world has ``camera``
    (x, y, z) and ``lamps`` (3×3 offsets from their places at rest), and may have a ``warp``:
    see :func:`staged`.

    Args:
        size: The frame's (width, height). The horizontal field of view is always CLEVR's.
        constants: Replacements for the fitted constants in ``look.json``.
    """

    exact = False  # shadows, reflections and bounced light reach everywhere
    ordered = False

    def __init__(self, size: tuple[int, int] = (240, 160), **constants: Any) -> None:
        super().__init__(size)
        if unknown := constants.keys() - FITTED.keys():
            raise ValueError(f"there is no constant {sorted(unknown)}; there are {list(FITTED)}")
        self.constants: Mapping[str, Any] = {**FITTED, **constants}
        self._look = np.array([tuple(self.constants.values())], LOOK)

    def _stage(
        self, objects: Record, present: Tensor, world: Record | None, index: Any
    ) -> tuple[Any, Any]:
        if world is None:
            raise ValueError("the ray tracer needs a world with the sites 'camera' and 'lamps'")
        backend = import_module(f"renderers.raytracing.on_{'cuda' if present.is_cuda else 'cpu'}")
        warp = world.warp[index, None] if "warp" in world else None
        position, rotation = staged(objects.position, objects.rotation, warp)
        labels = present, objects.shape, objects.size, objects.color, objects.material
        rows = torch.cat([torch.stack([*labels, rotation], -1), position], -1)
        worlds = torch.cat([world.camera, world.lamps.flatten(1)], 1)[index]
        rows, worlds = (
            each.detach()
            .to(present.device if present.is_cuda else "cpu", torch.float32)
            .contiguous()
            for each in (rows, worlds)
        )
        return backend, backend.stage(rows, worlds, self.size, self._look)

    def boxes(self, objects: Record, world: Record | None) -> Tensor:
        alone = Record({name: objects[name][:, None] for name in objects})
        present = torch.ones_like(alone.shape, dtype=torch.bool)
        backend, records = self._stage(alone, present, world, slice(None))
        boxes = backend.boxes(records)[:, 0, _REACH].to(present.device).clamp(-1e6, 1e6)
        return torch.cat([boxes[..., :2].amin(1).floor(), boxes[..., 2:].amax(1).ceil()], 1).long()

    def paint(self, windows: Windows) -> Tensor:
        present = windows.present
        backend, records = self._stage(
            windows.objects, present, windows.worlds, windows.world_index
        )
        corners = (
            windows.corner.to(present.device if present.is_cuda else "cpu").long().contiguous()
        )
        return backend.paint(records, corners, windows.height, windows.width).to(present.device)

    def locate(self, thing: Record, world: Record) -> Tensor:
        """The (x, y) of an object's centre in the frame."""
        position, _ = staged(
            thing.position, thing.rotation, world.warp if "warp" in world else None
        )
        (x, y), (a, b, c) = position.unbind(-1), world.camera.unbind(-1)
        z, flat = _SMALL + (_LARGE - _SMALL) * thing.size, a * a + b * b
        toward, squared = a * x + b * y, flat + c * c
        scale = FOCAL_LENGTH * self.size[0] / (flat.sqrt() * (squared - toward - c * z))
        column, row = (a * y - b * x) * squared.sqrt() * scale, (c * toward - flat * z) * scale
        return torch.stack([column + self.size[0] / 2, row + self.size[1] / 2], -1)


def staged(position: Tensor, rotation: Tensor, warp: Tensor | None) -> tuple[Tensor, Tensor]:
    """Where an object is drawn: turned about the origin by ``warp[0]`` degrees, then shifted."""
    if warp is None:
        return position, rotation
    (x, y), (turn, right, back) = position.unbind(-1), warp.unbind(-1)
    cos, sin = (turn * _DEGREE).cos(), (turn * _DEGREE).sin()
    return torch.stack([cos * x - sin * y + right, sin * x + cos * y + back], -1), rotation + turn
