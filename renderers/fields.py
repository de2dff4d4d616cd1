"""Objects as torch functions of pixel offsets, for soft or glowing things."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from renderers.batching import Rowwise
from renderers.record import Record, select
from renderers.windowed import OnBackground, Windows

_CHUNK = 2**18  # pixels


class Field(OnBackground):
    """Evaluates ``fn(dx, dy, obj)`` around each object's ``position``.

    Args:
        fn: ``dx`` and ``dy`` are ``[h, w]`` offsets from the position to pixel centres, and ``obj``
            is one object as tensors; the world follows if the scene has one. Under "add" and "max"
            it returns light, ``[h, w]`` or ``[C, h, w]``. Under "over" it returns an opacity ``[h,
            w]``, or ``(opacity, colour)`` with a colour of shape ``[]``, ``[C]`` or ``[C, h, w]``.
        size: (width, height), or ``None`` to take each image's own.
        background: A colour, an image, or a function of the world that returns either.
        blend: "over"; "add"; or "max", where the brightest light alone is added to the background.
        reach: An object is cut off this many pixels from its own, and updates cost only that
            square. It may be a function of the object, and of the world if there is one. By default
            it may cover the whole frame, which must then have a size.
        mode: "RGB", or "L" for grey.
    """

    painter = "field"
    functions = "fn", "background", "reach"

    def __init__(
        self,
        fn: Callable[..., Any],
        size: tuple[int, int] | None = None,
        background: Any = "black",
        blend: str = "over",
        reach: float | Callable[..., Any] | None = None,
        mode: str = "RGB",
    ) -> None:
        super().__init__(size, background, mode)
        if blend not in ("over", "add", "max"):
            raise ValueError(f'blend must be "over", "add" or "max", not {blend!r}')
        if size is None and reach is None:
            raise ValueError("a Field with no size needs a reach, in pixels")
        self.fn, self.blend = fn, blend
        self.ordered, self.additive = blend == "over", blend == "add"
        self.reach: Any = 2 * max(self.size) if reach is None else reach

    def _prepare(self) -> None:
        super()._prepare()
        self._layers, self._reaches = Rowwise(self.layer), Rowwise(self.reach_of)

    def reach_of(self, *sites: Record) -> Tensor:
        """One object's, in whole pixels."""
        reach = self.reach(*sites) if callable(self.reach) else self.reach
        return torch.as_tensor(reach, device=sites[0].position.device).float().ceil().clamp(0, 1e5)

    def layer(self, dx: Tensor, dy: Tensor, *sites: Record) -> tuple[Tensor, Tensor]:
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
        reach = self._reaches(objects, *([world] if world else [])).long()[:, None]
        return torch.cat([pixel - reach, pixel + reach + 1], 1)

    def paint(self, windows: Windows) -> Tensor:
        frames = self.backdrop(windows).clone(memory_format=torch.contiguous_format)
        if self.blend == "max":
            return frames.add_(self._paint_on(torch.zeros_like(frames), windows))
        return self._paint_on(frames, windows)

    def _paint_on(self, frames: Tensor, windows: Windows) -> Tensor:
        rows, slots, objects, world = windows.drawn()
        if not len(rows):
            return frames
        sites, corner = [each for each in (objects, world) if each], windows.corner[rows]
        # Light adds in any order, but opaque objects go on one slot at a time.
        groups = [torch.arange(len(rows), device=rows.device)]
        if self.ordered:
            groups = [(slots == slot).nonzero()[:, 0] for slot in slots.unique()]
        reach = self._reaches(*sites).long()
        for group in groups:
            # Objects of like reach go together, so that a few large ones do not slow the rest.
            sizes = (reach[group] + 1).log2().mul(2).ceil()
            for alike in (group[sizes == size] for size in sizes.unique()):
                side = 2 * int(reach[alike].max()) + 1
                area = min(side, windows.width) * min(side, windows.height)
                for chunk in alike.split(max(_CHUNK // area, 1)):
                    own = [select(each, chunk) for each in sites]
                    self._stamp(frames, rows[chunk], corner[chunk], reach[chunk, None], own)
        return frames

    def _evaluate(
        self, spots: list[Tensor], reach: Tensor, sites: list[Record]
    ) -> tuple[Tensor, Tensor]:
        """Light and opacity at these columns and rows of the frame, zero beyond the reach."""
        axes = list(zip(spots, sites[0].position.T[..., None]))
        light, opacity = self._layers(*(spot + 0.5 - own for spot, own in axes), *sites)
        across, down = ((spot - own.floor()).abs() <= reach for spot, own in axes)
        within = (across[:, None] & down[:, :, None])[:, None]
        return light.where(within, 0.0), opacity.where(within, 0.0) if self.ordered else opacity

    def _stamp(
        self, frames: Tensor, rows: Tensor, corner: Tensor, reach: Tensor, sites: list[Record]
    ) -> None:
        """Evaluate each object within its reach alone."""
        channels, height, width = frames.shape[1:]
        spots = []
        for axis, length in enumerate((width, height)):
            side = min(2 * int(reach.max()) + 1, length)
            own = sites[0].position[:, axis, None].floor().long() - corner[:, axis, None]
            start = (own - reach).clamp(0, length - side)
            spots.append(start + torch.arange(side, device=own.device))
        light, opacity = self._evaluate(
            [s + c for s, c in zip(spots, corner.T[..., None])], reach, sites
        )
        planes = rows[:, None] * channels + torch.arange(channels, device=rows.device)
        within = spots[0][:, None] + spots[1][:, :, None] * width
        index = (planes * height * width)[..., None, None] + within[:, None]
        if self.ordered:
            light = light - opacity * frames.take(index)
        index, light = index.flatten(), light.expand(index.shape).flatten()
        if self.blend == "max":
            frames.view(-1).scatter_reduce_(0, index, light, "amax")
        else:
            frames.view(-1).index_add_(0, index, light)
