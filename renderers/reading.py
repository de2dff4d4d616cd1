"""Reading an image as people save it, and fitting it to a scene's frame."""

import io
import os
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageCms, ImageOps
from torch import Tensor
from torch.nn import functional

MAX_PIXELS = 50_000_000
#: Only these decoders see a user's file. Some of Pillow's others run external programs.
FORMATS = ("PNG", "JPEG", "BMP", "GIF", "PPM", "TIFF", "WEBP", "AVIF")
#: What counts as an image in a folder. HEIC cannot be read, but is reported, not passed over.
SUFFIXES = {".png", ".jpg", ".jpeg", ".jfif", ".bmp", ".gif", ".ppm", ".pgm", ".tif", ".tiff"}
SUFFIXES |= {".webp", ".avif", ".heic"}
_LUMA = (0.299, 0.587, 0.114)


@dataclass
class Picture:
    """Decoded pixels, in the file's own units."""

    pixels: Tensor  #: ``[C, H, W]`` floats, with C = 1 or 3
    depth: int | None  #: the largest value that integer pixels can have; ``None`` for floats
    alpha: Tensor | None = None  #: ``[1, H, W]``, in 0..1
    lossy: bool = False  #: whether compression may have changed it
    narrowed: bool = False  #: whether 16-bit colour was cut to the 8 bits that Pillow decodes

    def scaled(self) -> Tensor:
        return self.pixels / (self.depth or 1)


def read(source: Any) -> Picture:
    """Decode a path, a PIL image, an H×W(×C) array or a C×H×W tensor."""
    if isinstance(source, str | os.PathLike):
        try:
            with Image.open(source, formats=FORMATS) as image:
                return _decode(image)
        except FileNotFoundError:
            raise
        except Image.UnidentifiedImageError as error:
            kinds = ", ".join(FORMATS)
            raise ValueError(f"cannot read {source}: it is not an image in {kinds}") from error
        except Image.DecompressionBombError as error:
            raise ValueError(f"cannot read {source}: it has over {MAX_PIXELS:,} pixels") from error
        except (OSError, ValueError, SyntaxError, TypeError, EOFError) as error:
            raise ValueError(f"cannot read {source}: {error}") from error
    if isinstance(source, Image.Image):
        return _decode(source)
    if isinstance(source, Tensor):
        planes = (source.float() if source.is_floating_point() else source).numpy(force=True)
        return _from_planes(planes[None] if source.ndim == 2 else planes, "C×H×W")
    if isinstance(source, np.ndarray):
        planes = np.moveaxis(source, -1, 0) if source.ndim == 3 else source[None]
        return _from_planes(planes, "H×W or H×W×C")
    raise ValueError(f"an image is a path, a PIL image, an array or a tensor, not {type(source)}")


def _decode(source: Image.Image) -> Picture:
    """The first frame, upright and in sRGB."""
    _check_size(source.width * source.height)
    narrowed = source.mode[0] != "I" and any(";16" in str(t) for t in getattr(source, "tile", ()))
    image = ImageOps.exif_transpose(source)
    lossy = source.format in ("JPEG", "MPO", "WEBP", "AVIF")
    if image.mode in ("RGB", "RGBA", "CMYK") and image.info.get("icc_profile"):
        stored, image = image, _to_srgb(image)
        lossy = lossy or image.tobytes() != stored.tobytes()
    if image.mode[0] not in "IF":
        mode = "RGBA" if image.has_transparency_data else "RGB"
        image = image if image.mode == mode else image.convert(mode)
    array = np.asarray(image, np.uint16 if (source.format, image.mode) == ("PPM", "I") else None)
    del image
    picture = read(array)
    picture.lossy, picture.narrowed = lossy, narrowed
    return picture


def _to_srgb(image: Image.Image) -> Image.Image:
    """As in a browser, a damaged profile is ignored."""
    profile, mode = io.BytesIO(image.info["icc_profile"]), image.mode.replace("CMYK", "RGB")
    with suppress(ImageCms.PyCMSError):
        srgb = ImageCms.createProfile("sRGB")
        return ImageCms.profileToProfile(image, profile, srgb, outputMode=mode) or image
    return image


def _check_size(pixels: int) -> None:
    if not 0 < pixels <= MAX_PIXELS:
        raise ValueError(f"an image must have 1 to {MAX_PIXELS:,} pixels, not {pixels:,}")


def _from_planes(planes: np.ndarray, layout: str) -> Picture:
    if planes.ndim != 3 or len(planes) > 4:
        raise ValueError(
            f"this image must be laid out as {layout}, with at most 4 channels. "
            "Arrays have their channels last and tensors first; several images go in a list."
        )
    _check_size(planes[0].size)
    depth = None
    if planes.dtype == bool:
        depth = 1
    elif planes.dtype.kind in "iu":
        # Wider integers, such as NumPy's default, say nothing of their depth but by their values.
        size = planes.dtype.itemsize
        depth = 255 if size == 1 or (size > 2 and planes.max() <= 255) else 65535
    pixels = torch.from_numpy(planes.astype(np.float32, order="C"))
    if len(pixels) % 2:
        return Picture(pixels, depth)
    return Picture(pixels[:-1], depth, pixels[-1:] / (depth or 1))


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
