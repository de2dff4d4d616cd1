"""Reading an image or a stack as people save it, and fitting it to a scene's frame.

picture = images.read("cell.png")
for picture in images.pages("movie.ome.tif"): ...
"""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional

from renderers.files import fits, photos, tiff
from renderers.files.pictures import MAX_PAGES, MAX_PIXELS, Picture, Stack, depth_of, from_array

#: How an image's name ends in a folder. HEIC cannot be read, but is reported, not passed over.
SUFFIXES = {".png", ".apng", ".jpg", ".jpeg", ".jfif", ".bmp", ".gif", ".webp", ".avif", ".heic"}
SUFFIXES |= {".pbm", ".pgm", ".ppm", ".pnm", ".tif", ".tiff", ".btf", ".tf8", ".stk", ".lsm"}
SUFFIXES |= {
    f".{kind}{packed}" for kind in ("fits", "fit", "fts") for packed in ("", ".gz", ".bz2")
}
SUFFIXES |= {".fz"}
_LUMA = (0.299, 0.587, 0.114)


def read(source: Any) -> Picture:
    """Decode a path, a PIL image, an H×W(×C) array, a C×H×W tensor or a :class:`Picture`."""
    with open_stack(source) as stack:
        if stack.count > 1:
            name = source if isinstance(source, str | os.PathLike) else "this"
            raise ValueError(
                f"{name} is a stack of {stack.count:,} images, where one is needed; "
                "renderers.files.images.pages gives each in turn"
            )
        return stack.page(0)


def pages(source: Any) -> Iterator[Picture]:
    """Each image of a stack in order, decoded one at a time. A single image is its only page.

    In memory, a stack is an N×H×W(×C) array or an N×(C×)H×W tensor. With three axes, N and W
    must be over 4, since fewer would be colours.
    """
    with open_stack(source) as stack:
        yield from map(stack.page, range(stack.count))


def page_count(source: Any) -> int:
    """How many pictures :func:`pages` gives."""
    with open_stack(source) as stack:
        return stack.count


@contextmanager
def open_stack(source: Any) -> Iterator[Stack]:
    """The pages, in any order. Whatever is wrong with a file is a ValueError that names it."""
    if not isinstance(source, str | os.PathLike):
        yield _in_memory(source)
        return
    with ExitStack() as opened:
        with _naming(source):
            file = opened.enter_context(Path(source).open("rb"))
            start = file.peek(8)
            kind = next((m for m in (tiff, fits) if start.startswith(m.SIGNATURES)), photos)
            stack = opened.enter_context(kind.open_stack(file))
            if not 0 < stack.count <= MAX_PAGES:
                raise ValueError(f"it must have 1 to {MAX_PAGES:,} pages, not {stack.count:,}")
        named = _naming(source)  # as a decorator, it is entered afresh for each call
        yield Stack(stack.count, named(stack.page), stack.durations and named(stack.durations))


@contextmanager
def _naming(path: Any) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise
    except Image.UnidentifiedImageError as error:
        kinds = ", ".join([*photos.FORMATS, "TIFF", "FITS"])
        raise ValueError(f"cannot read {path}: it is not an image in {kinds}") from error
    except Image.DecompressionBombError as error:
        raise ValueError(f"cannot read {path}: it has over {MAX_PIXELS:,} pixels") from error
    except (OSError, ValueError) as error:
        raise ValueError(f"cannot read {path}: {error}") from error
    except Exception as error:  # each codec has errors of its own for a damaged file
        raise ValueError(f"cannot read {path}: it is damaged or cut short ({error})") from error


def _in_memory(source: Any) -> Stack:
    if isinstance(source, Picture):
        return Stack(1, lambda _: replace(source, pixels=source.pixels.clone()))
    if isinstance(source, Image.Image):
        return Stack(1, lambda _: photos.decode(source))
    if isinstance(source, Tensor):
        array = (source.float() if source.is_floating_point() else source).numpy(force=True)
        layout, colours = "C×H×W", -3
    elif isinstance(source, np.ndarray):
        array, layout, colours = source, "H×W or H×W×C", -1
    else:
        raise ValueError(
            f"an image is a path, a PIL image, an array or a tensor, not {type(source)}"
        )
    if array.ndim == 2 or (array.ndim == 3 and min(array.shape[0], array.shape[2]) > 4):
        array = np.expand_dims(array, colours)
    if array.ndim not in (3, 4) or array.shape[colours] > 4 or not array.size:
        raise ValueError(
            f"this image has the shape {tuple(source.shape)}, and must be laid out as {layout}, "
            "with 1 to 4 channels. Arrays have their channels last and tensors first; "
            "several images go in a list."
        )
    stack = np.moveaxis(array if array.ndim == 4 else array[None], colours, -1)
    depth = depth_of(stack.dtype, lambda: stack.max() <= 255)
    return Stack(len(stack), lambda index: from_array(stack[index], depth))


def with_channels(pixels: Tensor, channels: int) -> Tensor:
    """Grey as RGB, or RGB as its luma."""
    if len(pixels) == channels:
        return pixels
    if len(pixels) == 1:
        return pixels.expand(channels, -1, -1)
    if channels != 1:
        raise ValueError(f"the image has {len(pixels)} channels, and the scene has {channels}")
    if (pixels == pixels[:1]).all():
        return pixels[:1]
    return torch.tensordot(pixels.new_tensor(_LUMA), pixels, 1)[None]


@dataclass(frozen=True)
class Letterbox:
    """Where a file of size ``source`` sits in a scene's ``frame``. Sizes are (width, height)."""

    source: tuple[int, int]
    frame: tuple[int, int]

    @property
    def inner(self) -> tuple[int, int]:
        ratio = min(f / s for f, s in zip(self.frame, self.source))
        width, height = (max(round(s * ratio), 1) for s in self.source)
        return width, height

    @property
    def corner(self) -> tuple[int, int]:
        left, top = ((f - i) // 2 for f, i in zip(self.frame, self.inner))
        return left, top

    def to_source(self, point: list[float]) -> list[float]:
        """A point of the frame, in the file's pixels."""
        return [(p - c) * s / i for p, c, s, i in zip(point, self.corner, self.source, self.inner)]

    def to_frame(self, point: list[float]) -> list[float]:
        """A point of the file, in the frame's pixels."""
        return [p * i / s + c for p, c, s, i in zip(point, self.corner, self.source, self.inner)]

    def fit(self, planes: Tensor) -> Tensor:
        """Average ``[C, H, W]`` over each of the frame's pixels. The bars are zero."""
        if self.source == self.frame:
            return planes
        resized = [
            np.array(Image.fromarray(plane.numpy()).resize(self.inner, Image.Resampling.BOX))
            for plane in planes.float().contiguous()
        ]
        (left, top), (width, height) = self.corner, self.inner
        bars = left, self.frame[0] - width - left, top, self.frame[1] - height - top
        return functional.pad(torch.from_numpy(np.stack(resized)), bars)


def to_image(pixels: Tensor) -> Image.Image:
    """``[C, H, W]`` in 0..1 as an 8-bit image."""
    array = pixels.detach().clamp(0, 1).mul(255).round().byte().permute(1, 2, 0).cpu().numpy()
    return Image.fromarray(array[..., 0] if len(pixels) == 1 else array)
