"""CLEVR's objects, lamps and floor, ray traced in about a millisecond a frame."""

import math
import warnings
from collections.abc import Mapping
from functools import cache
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
_CPU = torch.device("cpu")


@cache
def _backend(device: Any) -> tuple[Any, torch.device]:
    """The kernels for tensors on this device, and where they run."""
    if torch.device(device).type == "cuda":
        if import_module("numba.cuda").is_available():
            return import_module("renderers.raytracing.on_cuda"), device
        warnings.warn("numba finds no CUDA toolkit, so rays are traced on the CPU", stacklevel=1)
    return import_module("renderers.raytracing.on_cpu"), _CPU


class RayTracer(Windowed):
    """Renders CLEVR. Every pixel is continuous in every continuous site.

    An object has the sites ``shape``, ``size``, ``color`` and ``material`` (indices into the lists
    in :mod:`studio`), ``rotation`` (degrees) and ``position`` (x, y). The world has ``camera``
    (x, y, z) and ``lamps`` (3×3 offsets from their places at rest). It may also have ``warp``:
    degrees by which the objects are turned about the origin, and an (x, y) by which they shift.

    Args:
        size: The frame's (width, height). The horizontal field of view is always CLEVR's.
        constants: Replacements for the fitted constants in ``look.json``.
    """

    exact = False  # shadows, reflections and bounced light reach everywhere
    ordered = False
    takes_arrays = True
    pixel_cost = 18.0
    glare = 0.95  # a lamp mirrored in flat metal burns out far more in real images

    def __init__(self, size: tuple[int, int] = (240, 160), **constants: Any) -> None:
        super().__init__(size)
        for name, value in constants.items():
            if name not in FITTED or np.shape(value) != np.shape(FITTED[name]):
                raise ValueError(f"look.json has no constant {name!r} of shape {np.shape(value)}")
        self.constants: Mapping[str, Any] = {**FITTED, **constants}
        self.look = np.array([tuple(self.constants.values())], LOOK)

    def pack(
        self, objects: Record, present: Tensor, world: Record | None, index: Any
    ) -> tuple[Tensor, ...]:
        """The kernels' input: ``[R, M, 8]`` for the objects, and ``[R, 12]`` for their worlds."""
        if world is None:
            raise ValueError("the ray tracer needs a world with the sites 'camera' and 'lamps'")
        arrays: Any = torch if isinstance(present, Tensor) else np
        x, y, rotation = objects.position[..., 0], objects.position[..., 1], objects.rotation
        if "warp" in world:
            warp = world.warp[index, None]
            (x, y), rotation = _warped(x, y, warp), rotation + warp[..., 0]
        labels = objects.shape, objects.size, objects.color, objects.material
        rows = arrays.concatenate(
            [part[..., None] for part in (present, *labels, rotation, x, y)], -1
        )
        worlds = arrays.concatenate([world.camera, world.lamps.reshape(len(world.lamps), -1)], 1)[
            index
        ]
        if worlds.shape != (len(rows), 12):
            raise ValueError("each scene needs a 'camera' of 3 numbers, and 'lamps' of 3×3")
        where = _backend(present.device)[1]
        return tuple(
            torch.asarray(part, dtype=torch.float32, device=where, requires_grad=False)
            for part in (rows, worlds)
        )

    def boxes(self, objects: Record, world: Record | None) -> Tensor:
        alone = Record({name: objects[name][:, None] for name in objects})
        present = alone.shape >= 0
        backend, _ = _backend(present.device)
        records = backend.stage(
            *self.pack(alone, present, world, slice(None)), self.size, self.look
        )
        boxes = backend.boxes(records)[:, 0].numpy(force=True)[:, _REACH].clip(-1e6, 1e6)
        corners = np.floor(boxes[..., :2].min(1)), np.ceil(boxes[..., 2:].max(1))
        return torch.asarray(np.concatenate(corners, 1).astype(int), device=present.device)

    def paint(self, windows: Windows) -> Tensor:
        backend, where = _backend(windows.present.device)
        packed = self.pack(windows.objects, windows.present, windows.worlds, windows.world_index)
        records = backend.stage(*packed, self.size, self.look)
        corners = torch.asarray(windows.corner, dtype=torch.long, device=where).contiguous()
        if corners.shape != (len(windows.present), 2):
            raise ValueError("each window needs one corner (x, y)")
        pixels = backend.paint(records, corners, windows.height, windows.width)
        return pixels.to(windows.present.device)

    def locate(self, thing: Record, world: Record) -> Tensor:
        """The (x, y) of an object's centre in the frame."""
        (x, y), (a, b, c) = thing.position.unbind(-1), world.camera.unbind(-1)
        if "warp" in world:
            x, y = _warped(x, y, world.warp)
        z, flat = _SMALL + (_LARGE - _SMALL) * thing.size, a * a + b * b
        toward, squared = a * x + b * y, flat + c * c
        scale = FOCAL_LENGTH * self.size[0] / (flat.sqrt() * (squared - toward - c * z))
        column, row = (a * y - b * x) * squared.sqrt() * scale, (c * toward - flat * z) * scale
        return torch.stack([column + self.size[0] / 2, row + self.size[1] / 2], -1)

    locate.batched = True  # type: ignore[attr-defined]


def _warped(x: Tensor, y: Tensor, warp: Tensor) -> tuple[Tensor, Tensor]:
    turn, right, back = warp[..., 0] * (math.pi / 180), warp[..., 1], warp[..., 2]
    cos, sin = (
        (turn.cos(), turn.sin()) if isinstance(turn, Tensor) else (np.cos(turn), np.sin(turn))
    )
    return cos * x - sin * y + right, sin * x + cos * y + back
