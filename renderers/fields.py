"""Objects as torch functions of pixel offsets, for soft or glowing things."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from renderers.batching import Rowwise
from renderers.record import Record, select
from renderers.windowed import OnBackground, Windows

_CHUNK = 2**18


class Field(OnBackground):
    """Evaluates ``fn(dx, dy, obj)`` around each object's ``position``.

    Args:
        fn: ``dx`` and ``dy`` are ``[h, w]`` offsets from the position to pixel centres, and ``obj``
            is one object as tensors; the world follows if the scene has one. Under "add" it returns
            light, ``[h, w]`` or ``[C, h, w]``. Under "over" it returns an opacity ``[h, w]``, or
            ``(opacity, colour)`` with a colour of shape ``[]``, ``[C]`` or ``[C, h, w]``.
        size: (width, height).
        background: A colour, an image, or a function of the world that returns either.
        blend: "over" or "add".
        reach: An object is cut off this many pixels from its own, and updates cost only that
            square. By default it may cover the whole frame.
        mode: "RGB", or "L" for grey.
    """

    def __init__(
        self,
        fn: Callable[..., Any],
        size: tuple[int, int],
        background: Any = "black",
        blend: str = "over",
        reach: float | None = None,
        mode: str = "RGB",
    ) -> None:
        super().__init__(size, background, mode)
        if blend not in ("over", "add"):
            raise ValueError(f'blend must be "over" or "add", not {blend!r}')
        self.fn, self.ordered = fn, blend == "over"
        self.reach = 2 * max(self.size) if reach is None else math.ceil(reach)
        self._layers = Rowwise(self._layer)

    def _layer(self, dx: Tensor, dy: Tensor, *sites: Record) -> tuple[Tensor, Tensor]:
        """The light that one object adds, and the share of what is behind it that it hides."""
        result = self.fn(*torch.broadcast_tensors(dx[None], dy[:, None]), *sites)
        opacity, light = dx.new_zeros(1, 1), result
        if self.ordered:
            opacity, colour = result if isinstance(result, tuple) else (result, 1.0)
            colour = torch.as_tensor(colour, device=dx.device)
            light = opacity * (colour[:, None, None] if colour.ndim == 1 else colour)
        shape = len(dy), len(dx)
        if light.shape not in (shape, (1, *shape), (self.channels, *shape)):
            raise ValueError(
                f"the field has shape {tuple(light.shape)} for offsets of shape {shape}; "
                f"it must be [h, w] or [{self.channels}, h, w]"
            )
        return light.float().reshape(-1, *shape), opacity.float()[None]

    def boxes(self, objects: Record, world: Record | None) -> Tensor:
        pixel = objects.position.floor().long()
        return torch.cat([pixel - self.reach, pixel + self.reach + 1], 1)

    def paint(self, windows: Windows) -> Tensor:
        frames = self.backdrop(windows).clone(memory_format=torch.contiguous_format)
        rows, slots, objects, world = windows.drawn()
        side = 2 * self.reach + 1
        area = min(side, windows.width) * min(side, windows.height)
        # Light adds in any order, but opaque objects go on one slot at a time.
        groups = (
            [(slots == slot).nonzero()[:, 0] for slot in slots.unique()]
            if self.ordered
            else [torch.arange(len(rows), device=rows.device)]
        )
        for group in groups:
            for chunk in group.split(max(_CHUNK // area, 1)):
                if len(chunk):
                    sites = [select(each, chunk) for each in (objects, world) if each]
                    self._blend(frames, rows[chunk], windows.corner[rows[chunk]], sites)
        return frames

    def _blend(self, frames: Tensor, rows: Tensor, corner: Tensor, sites: list[Record]) -> None:
        position, (channels, height, width) = sites[0].position, frames.shape[1:]
        spots, offsets, near = [], [], []
        for axis, length in enumerate((width, height)):
            side = min(2 * self.reach + 1, length)
            own = position[:, axis, None].floor().long() - corner[:, axis, None]
            spot = (own - self.reach).clamp(0, length - side) + torch.arange(
                side, device=own.device
            )
            spots.append(spot)
            offsets.append(spot + corner[:, axis, None] + 0.5 - position[:, axis, None])
            near.append((spot - own).abs() <= self.reach)
        light, opacity = self._layers(*offsets, *sites)
        within = (near[0][:, None] & near[1][:, :, None])[:, None]
        planes = rows[:, None] * channels + torch.arange(channels, device=rows.device)
        index = (planes * height * width)[..., None, None] + (
            spots[0][:, None] + spots[1][:, :, None] * width
        )[:, None]
        if self.ordered:
            light = light - opacity * frames.take(index)
        change = torch.where(within, light, 0.0).expand(index.shape)
        frames.view(-1).index_add_(0, index.flatten(), change.flatten())
