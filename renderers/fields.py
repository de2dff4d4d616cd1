"""Objects as torch functions of pixel offsets, for soft or glowing things."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from renderers.batching import Rowwise
from renderers.hashing import first_of_each, hash_rows
from renderers.record import Record, select
from renderers.windowed import OnBackground, Windows

_CHUNK, _MOST_AT_ONCE = 2**18, 2**23  # pixels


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
        if not len(rows):
            return frames
        sites, corner = [each for each in (objects, world) if each], windows.corner[rows]
        # Light adds in any order, but opaque objects go on one slot at a time.
        groups = [torch.arange(len(rows), device=rows.device)]
        if self.ordered:
            groups = [(slots == slot).nonzero()[:, 0] for slot in slots.unique()]
        side, area = 2 * self.reach + 1, windows.width * windows.height
        if area <= 3 * side**2 and len(rows) * area <= _MOST_AT_ONCE:
            self._cover(frames, rows, corner, sites, groups)
            return frames
        area = min(side, windows.width) * min(side, windows.height)
        for group in groups:
            for chunk in group.split(max(_CHUNK // area, 1)):
                self._stamp(frames, rows[chunk], corner[chunk], [select(s, chunk) for s in sites])
        return frames

    def _evaluate(self, spots: list[Tensor], sites: list[Record]) -> tuple[Tensor, Tensor]:
        """Light and opacity at these columns and rows of the frame, zero beyond the reach."""
        axes = list(zip(spots, sites[0].position.T[..., None]))
        light, opacity = self._layers(*(spot + 0.5 - own for spot, own in axes), *sites)
        across, down = ((spot - own.floor()).abs() <= self.reach for spot, own in axes)
        within = (across[:, None] & down[:, :, None])[:, None]
        return light.where(within, 0.0), opacity.where(within, 0.0) if self.ordered else opacity

    def _cover(
        self,
        frames: Tensor,
        rows: Tensor,
        corner: Tensor,
        sites: list[Record],
        groups: list[Tensor],
    ) -> None:
        """Evaluate each object over its whole window. Windows on rival scenes share most of their
        objects, and those are evaluated once."""
        columns = [each[name].reshape(len(rows), -1) for each in sites for name in each]
        first, same = first_of_each(hash_rows(torch.cat([corner, *columns], 1)))
        spots = [
            corner[first, axis, None] + torch.arange(length, device=rows.device)
            for axis, length in enumerate(frames.shape[:1:-1])
        ]
        light, opacity = self._evaluate(spots, [select(each, first) for each in sites])
        for group in groups:
            change = light.index_select(0, same[group])
            if self.ordered:
                change = change - opacity[same[group]] * frames[rows[group]]
            frames.index_add_(0, rows[group], change.expand(-1, *frames.shape[1:]))

    def _stamp(self, frames: Tensor, rows: Tensor, corner: Tensor, sites: list[Record]) -> None:
        """Evaluate each object within its reach alone."""
        channels, height, width = frames.shape[1:]
        spots = []
        for axis, length in enumerate((width, height)):
            side = min(2 * self.reach + 1, length)
            own = sites[0].position[:, axis, None].floor().long() - corner[:, axis, None]
            start = (own - self.reach).clamp(0, length - side)
            spots.append(start + torch.arange(side, device=own.device))
        light, opacity = self._evaluate([s + c for s, c in zip(spots, corner.T[..., None])], sites)
        planes = rows[:, None] * channels + torch.arange(channels, device=rows.device)
        within = spots[0][:, None] + spots[1][:, :, None] * width
        index = (planes * height * width)[..., None, None] + within[:, None]
        if self.ordered:
            light = light - opacity * frames.take(index)
        frames.view(-1).index_add_(0, index.flatten(), light.expand(index.shape).flatten())
