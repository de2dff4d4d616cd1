"""Renderers that know how far an object reaches, and can draw any window of the frame."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import torch
from PIL import ImageColor
from torch import Tensor

from renderers.batching import Rowwise
from renderers.files import images
from renderers.record import Record, flatten, labels_of, select


@dataclass
class Windows:
    """R windows of one size, each on its own scene."""

    objects: Record  #: ``[R, M, ...]``, in paint order
    present: Tensor  #: ``[R, M]``
    worlds: Record | None  #: the distinct worlds
    world_index: Tensor  #: ``[R]``: which of them each scene has
    corner: Tensor  #: ``[R, 2]``: the (x, y) of the top left pixel. Windows lie inside the frame
    height: int
    width: int

    def drawn(self) -> tuple[Tensor, Tensor, Record, Record | None]:
        """The row, slot, sites and world of each object that is present."""
        rows, slots = self.present.nonzero(as_tuple=True)
        world = self.worlds and select(self.worlds, self.world_index[rows])
        return rows, slots, select(self.objects, (rows, slots)), world


def crop(frames: Tensor, index: Tensor, corner: Tensor, height: int, width: int) -> Tensor:
    """``[R, C, height, width]`` windows of ``frames[index]``."""
    if frames.shape[-2:] == (height, width):
        return frames.expand(len(index), -1, -1, -1) if len(frames) == 1 else frames[index]
    views = frames.unfold(2, height, 1).unfold(3, width, 1)
    return views[index, :, corner[:, 1], corner[:, 0]]


class Windowed(ABC):
    """A renderer whose updates cost only the pixels that an object touches."""

    #: Whether an object changes nothing outside its box. If it may, as with reflections, windows
    #: only guide the search, and every weight is computed on whole frames.
    exact = True
    #: Whether paint order matters.
    ordered = True
    #: Whether a pixel is either covered or not, with no antialiasing.
    hard_edged = False
    #: Near a highlight brighter than this, an image may be any amount brighter and still fit.
    glare: float | None = None

    def __init__(self, size: tuple[int, int]) -> None:
        if len(size) != 2 or min(size) < 1 or size[0] * size[1] > images.MAX_PIXELS:
            raise ValueError(f"size must be (width, height) in pixels, not {size}")
        self.size = int(size[0]), int(size[1])

    @abstractmethod
    def boxes(self, objects: Record, world: Record | None) -> Tensor:
        """``[R, 4]`` integers: the left, top, right and bottom of each object's reach. Right and
        bottom are exclusive, and a box may extend past the frame."""

    @abstractmethod
    def paint(self, windows: Windows) -> Tensor:
        """``[R, C, height, width]``."""

    def __call__(self, objects: Record, present: Tensor, world: Record | None = None) -> Tensor:
        """Whole frames, ``[..., C, H, W]``, from objects of shape ``[..., N]``."""
        batch = present.shape[:-1]
        objects = flatten(objects if isinstance(objects, Record) else Record(objects), len(batch))
        present = present[None].flatten(0, len(batch))
        index = torch.arange(len(present), device=present.device)
        worlds = world and flatten(world, len(batch))
        corner = index.new_zeros(len(index), 2)
        frames = self.paint(Windows(objects, present, worlds, index, corner, *self.size[::-1]))
        return frames.reshape(*batch, *frames.shape[1:])


class OnBackground(Windowed):
    """A renderer that paints over a colour, an image, or a function of the world."""

    def __init__(self, size: tuple[int, int], background: Any, mode: str) -> None:
        super().__init__(size)
        if mode not in ("RGB", "L"):
            raise ValueError(f'mode must be "RGB" or "L", not {mode!r}')
        self.mode, self.channels = mode, len(mode)
        self._varying = Rowwise(self._of_world) if callable(background) else None
        self._background = background
        self._fixed = {} if callable(background) else {None: self._parse(background).cpu()}

    def _of_world(self, world: Record) -> Tensor:
        labels = labels_of(world)
        sites = {n: labels[n][world[n]] if n in labels else world[n] for n in world}
        return self._parse(self._background(Record(sites)))

    def _parse(self, value: Any) -> Tensor:
        """Integers are in 0..255, as in Pillow, and floats are intensities."""
        if isinstance(value, str) and "." not in value:
            value = ImageColor.getcolor(value, self.mode)
        if isinstance(value, int | float):
            value = (value,)
        if isinstance(value, tuple | list):
            parts = [part / 255 if isinstance(part, int) else part for part in value[:3]]
            value = torch.stack([torch.as_tensor(part) for part in parts])
        if not isinstance(value, Tensor):
            value = images.with_channels(images.read(value).scaled(), self.channels)
        value = value.float() if value.is_floating_point() else value / 255
        value = value.reshape(-1, 1, 1) if value.ndim < 2 else value[None].flatten(0, -3)
        shape = self.channels, *self.size[::-1]
        if any(have not in (1, want) for have, want in zip(value.shape, shape)):
            raise ValueError(f"the background has shape {tuple(value.shape)}, not {shape}")
        return value

    def backdrop(self, windows: Windows, rounded: bool = False) -> Tensor:
        """The empty windows, ``[R, C, height, width]``. They may be a read-only view."""
        device, index = windows.present.device, windows.world_index
        if self._varying is None:
            if device not in self._fixed:
                self._fixed[device] = self._fixed[None].to(device)  # type: ignore[index]
            frames, index = self._fixed[device][None], torch.zeros_like(index)  # type: ignore[index]
        elif windows.worlds is None:
            raise ValueError("the background is a function of the world, but the scene has none")
        else:
            frames = self._varying(windows.worlds).to(device)
        if rounded:  # to the 8 bits that Pillow draws in
            frames = frames.clamp(0, 1).mul(255).round().div(255)
        if frames.shape[-2:] == (1, 1):
            return frames[index].expand(-1, self.channels, windows.height, windows.width)
        frames = frames.expand(-1, self.channels, *self.size[::-1])
        return crop(frames, index, windows.corner, windows.height, windows.width)
