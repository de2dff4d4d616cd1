"""Decoded pixels, and what every decoder shares in making them."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

MAX_PIXELS = 50_000_000  #: in one page
MAX_PAGES = 1_000_000


@dataclass
class Picture:
    """Decoded pixels, in the file's own units."""

    pixels: Tensor  #: ``[C, H, W]`` floats, with C = 1 or 3
    depth: int | None  #: the largest value that integer pixels can have; ``None`` for floats
    alpha: Tensor | None = None  #: ``[1, H, W]``, in 0..1
    seen: Tensor | None = None  #: ``[1, H, W]``: false at masked and NaN pixels, which hold 0

    def scaled(self) -> Tensor:
        return self.pixels / (self.depth or 1)


@dataclass
class Stack:
    """The pages of an open file. A single image is a stack of one."""

    count: int
    page: Callable[[int], Picture]  #: decodes the page with this index
    durations: Callable[[], list[float]] | None = None  #: an animation's, in milliseconds


def check_size(pixels: int) -> None:
    if not 0 < pixels <= MAX_PIXELS:
        raise ValueError(f"an image must have 1 to {MAX_PIXELS:,} pixels, not {pixels:,}")


def check_axes(lengths: list[tuple[str, int]]) -> None:
    """Beside rows, columns and colours, a file may have one axis: that of its pages.

    A few channels may be one image's colours. More cannot, and writers call any third axis that.
    """
    long = [(name, length) for name, length in lengths if length > 1]
    if len(long) > 1 or any(name == "channel" and length <= 4 for name, length in long):
        axes = " × ".join(f"{name} ({length})" for name, length in long)
        raise ValueError(
            f"its axes are {axes}, so it is not clear which images to read. "
            "Save one channel with a single axis of time or depth, or pass that slice as an array."
        )


def depth_of(dtype: np.dtype, is_faint: Callable[[], bool]) -> int | None:
    """Wide integers, such as NumPy's default, tell their depth only by whether they pass 255."""
    if dtype.kind not in "biuf":
        raise ValueError(f"pixels must be real numbers, not {dtype}")
    if dtype.kind in "iu":
        return 255 if dtype.itemsize == 1 or (dtype.itemsize > 2 and is_faint()) else 65535
    return 1 if dtype.kind == "b" else None


def from_array(array: np.ndarray, depth: int | None = None) -> Picture:
    """``[H, W]`` or ``[H, W, C]``, where a second or a fourth channel is alpha."""
    planes = np.moveaxis(np.atleast_3d(np.ma.filled(array, 0)), -1, 0)
    check_size(planes[0].size)
    depth = depth or depth_of(planes.dtype, lambda: planes.max() <= 255)
    pixels = torch.from_numpy(np.array(planes, np.float32, order="C"))
    picture = Picture(pixels, depth)
    if np.ma.is_masked(array) or pixels.sum().isnan():
        masked = torch.from_numpy(np.atleast_3d(np.ma.getmaskarray(array)).any(-1))
        picture.seen = ~(masked | pixels.isnan().any(0, keepdim=True))
        pixels.masked_fill_(~picture.seen, 0.0)
    if len(pixels) % 2 == 0:
        picture.pixels, picture.alpha = pixels[:-1], pixels[-1:] / (depth or 1)
    return picture


def upright(array: np.ndarray, orientation: int) -> np.ndarray:
    """``[H, W, ...]`` as it is shown, given the Orientation tag that TIFF and Exif share."""
    if orientation in (5, 6, 7, 8):
        array = array.swapaxes(0, 1)
    if orientation in (3, 4, 7, 8):
        array = array[::-1]
    return array[:, ::-1] if orientation in (2, 3, 6, 7) else array


def to_srgb(array: np.ndarray, profile: bytes | None, space: str = "rgb") -> np.ndarray:
    """``[H, W, C]`` under its ICC profile, with any alpha kept. With none, the same array."""
    if not profile or array.ndim < 3 or array.shape[2] < 3 or array.dtype not in ("u1", "u2"):
        return array
    import imagecodecs

    colours, alpha = np.split(array, [len(space)], axis=-1)
    srgb = imagecodecs.cms_profile("srgb")
    try:
        shown = imagecodecs.cms_transform(
            np.ascontiguousarray(colours), profile, srgb, colorspace=space, outcolorspace="rgb"
        )
    except imagecodecs.CmsError:
        return array  # as in a browser, a damaged profile is ignored
    if space == "rgb":
        # Profiles of sRGB differ in their rounding, which must not disturb the file's numbers.
        change = np.maximum(shown, colours) - np.minimum(shown, colours)
        if change.max() <= np.iinfo(array.dtype).max // 255:
            return array
    return np.concatenate([shown, alpha], -1)
