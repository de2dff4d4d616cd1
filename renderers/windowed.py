"""Renderers that know how far an object reaches, and can draw any window of the frame."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Self

import torch
from PIL import ImageColor
from torch import Tensor
from torch.nn import functional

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
    """A renderer whose updates cost only the pixels that an object touches.

    Its attributes declare what inference may assume of it.

    Args:
        size: (width, height), or ``None`` to take each image's own.
    """

    #: Whether an object changes nothing outside its box. If it may, as with reflections, a window
    #: only screens a move, which is then judged on the whole frame.
    exact = True
    #: Whether paint order matters.
    ordered = True
    #: Whether the frame is the background plus each object's own light.
    additive = False
    #: Whether a pixel is either covered or not, with no antialiasing.
    hard_edged = False
    #: Positions within one cell of this size, in pixels, give the same image.
    lattice = 0.0
    #: Near a highlight brighter than this, an image may be any amount brighter and still fit.
    glare: float | None = None
    #: How compiled moves draw it: "windows" calls ``paint``; "field", "stamps" and "canvas" use
    #: the parts of a Field, of Sprites and of Pillow.
    painter = "windows"
    #: Whether ``boxes`` and ``paint`` also take NumPy arrays, which cost less in one small window.
    takes_arrays = False
    #: Roughly the nanoseconds that ``paint`` takes for a pixel, by which effort is shared out.
    pixel_cost = 10.0

    #: The attributes that may hold a user's functions, in which a scene looks for ``pyro.param``.
    functions: tuple[str, ...] = ()

    def __init__(self, size: tuple[int, int] | None) -> None:
        self.size: Any = size and _checked(size)

    def __init_subclass__(cls) -> None:
        if "paint" in vars(cls) and "painter" not in vars(cls):
            cls.painter = "windows"  # the inherited parts no longer say what it draws

    def sized(self, size: tuple[int, int]) -> Self:
        """This renderer, for frames of this (width, height)."""
        other = copy.copy(self)
        other.size = _checked(size)
        return other

    def wrapped(self, wrap: Callable[[Any], Any]) -> Self:
        """This renderer, with ``wrap`` of each of the user's functions."""
        other = copy.copy(self)
        vars(other).update({n: wrap(f) for n in self.functions if callable(f := getattr(self, n))})
        return other if self.size is None else other.sized(self.size)

    def extents(self, objects: Record, world: Record | None) -> Tensor | None:
        """Each object's own box, if the renderer knows it. Otherwise each is drawn alone."""
        return None

    @abstractmethod
    def boxes(self, objects: Record, world: Record | None) -> Tensor:
        """``[R, 4]`` integers: the left, top, right and bottom of each object's reach. Right and
        bottom are exclusive, and a box may extend past the frame."""

    @abstractmethod
    def paint(self, windows: Windows) -> Tensor:
        """``[R, C, height, width]``."""

    def __call__(self, objects: Record, present: Tensor, world: Record | None = None) -> Tensor:
        """Whole frames, ``[..., C, H, W]``, from objects of shape ``[..., N]``."""
        if self.size is None:
            raise ValueError("this renderer has no size; call renderer.sized((width, height))")
        batch = present.shape[:-1]
        objects = flatten(objects if isinstance(objects, Record) else Record(objects), len(batch))
        present = present[None].flatten(0, len(batch))
        index = torch.arange(len(present), device=present.device)
        worlds = world and flatten(world, len(batch))
        corner = index.new_zeros(len(index), 2)
        frames = self.paint(Windows(objects, present, worlds, index, corner, *self.size[::-1]))
        return frames.reshape(*batch, *frames.shape[1:])


class WholeFrames(Windowed):
    """A plain ``renderer(objects, present, world)``, of which any object may change any pixel."""

    hard_edged = True  # for all that is known of it

    def __init__(self, renderer: Callable[..., Tensor], size: tuple[int, int]) -> None:
        super().__init__(size)
        self.renderer, self.ordered = renderer, getattr(renderer, "ordered", True)

    def boxes(self, objects: Record, world: Record | None) -> Tensor:
        site = objects[next(iter(objects))]
        return torch.tensor([0, 0, *self.size], device=site.device).expand(len(site), 4)

    def paint(self, windows: Windows) -> Tensor:
        world = windows.worlds and select(windows.worlds, windows.world_index)
        frames = self.renderer(windows.objects, windows.present, world)
        rows = torch.arange(len(frames), device=frames.device)
        return crop(frames, rows, windows.corner, windows.height, windows.width)

    def __call__(self, objects: Record, present: Tensor, world: Record | None = None) -> Tensor:
        return self.renderer(objects, present, world)


def _checked(size: tuple[int, int]) -> tuple[int, int]:
    if len(size) != 2 or min(size) < 1 or size[0] * size[1] > images.MAX_PIXELS:
        raise ValueError(
            f"size must be (width, height), of 1 to {images.MAX_PIXELS:,} pixels, not {size}"
        )
    return int(size[0]), int(size[1])


class Smooth:
    """A background that is interpolated from a grid of values, which spans the frame.

    Args:
        knots: The name of a site of the world, of shape ``[rows, columns]`` or with channels first;
            or a function of the world that returns such a grid.
    """

    def __init__(self, knots: str | Callable[[Record], Tensor]) -> None:
        self.knots, self.smooth = knots, True

    def __call__(self, world: Record) -> Tensor:
        return getattr(world, self.knots) if isinstance(self.knots, str) else self.knots(world)


@lru_cache(16)
def _cubic(knots: int, pixels: int) -> Tensor:
    """``[pixels, knots]``: each knot's weight along one side."""
    units = torch.eye(knots, device="cpu")[None, None]
    return functional.interpolate(units, (pixels, knots), mode="bicubic", align_corners=True)[0, 0]


class OnBackground(Windowed):
    """A renderer that paints over a colour, an image, or a function of the world."""

    def __init__(self, size: tuple[int, int] | None, background: Any, mode: str) -> None:
        super().__init__(size)
        if mode not in ("RGB", "L"):
            raise ValueError(f'mode must be "RGB" or "L", not {mode!r}')
        self.mode, self.channels, self.background = mode, len(mode), background
        if size is not None:
            self._prepare()

    def sized(self, size: tuple[int, int]) -> Self:
        other = super().sized(size)
        other._prepare()
        return other

    def _prepare(self) -> None:
        """Whatever depends on the size."""
        varies = callable(self.background)
        self._varying = Rowwise(self._of_world) if varies else None
        self._fixed = {} if varies else {None: self._parse(self.background).cpu()}

    def empty_frame(self, world: Record | None) -> Tensor:
        """The background of one world, in a shape that broadcasts to ``[C, H, W]``."""
        frame = self._of_world(world) if self._varying and world else self._fixed[None]
        return _eight_bits(frame) if self.hard_edged else frame

    def _of_world(self, world: Record) -> Tensor:
        labels = labels_of(world)
        sites = {n: labels[n][world[n]] if n in labels else world[n] for n in world}
        value = self.background(Record(sites))
        if getattr(self.background, "smooth", False):
            down, across = map(_cubic, value.shape[-2:], self.size[::-1])
            value = down.to(value) @ value @ across.to(value).T
        return self._parse(value)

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

    def backdrop(self, windows: Windows) -> Tensor:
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
        if self.hard_edged:
            frames = _eight_bits(frames)
        if frames.shape[-2:] == (1, 1):
            return frames[index].expand(-1, self.channels, windows.height, windows.width)
        frames = frames.expand(-1, self.channels, *self.size[::-1])
        return crop(frames, index, windows.corner, windows.height, windows.width)


def _eight_bits(frames: Tensor) -> Tensor:
    """As Pillow holds them."""
    return frames.clamp(0, 1).mul(255).round().div(255)
