"""The formats that Pillow opens: PNG, JPEG, GIF, WebP, AVIF, BMP, PGM and PPM."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO

import numpy as np
from PIL import ExifTags, Image, ImageFile

from renderers.files.pictures import Picture, Stack, check_size, from_array, to_srgb, upright

#: Only these decoders see a user's file. Some of Pillow's others run external programs.
FORMATS = ("PNG", "JPEG", "BMP", "GIF", "PPM", "WEBP", "AVIF")


@contextmanager
def open_stack(file: IO[bytes]) -> Iterator[Stack]:
    """An animation's pages are its stored frames."""
    with Image.open(file, formats=FORMATS) as image:
        check_size(image.width * image.height)
        if image.format == "PPM" and image.mode not in ("1", "F"):
            yield Stack(1, lambda _: _netpbm(image, file))
        elif image.format == "PNG" and image.mode[0] != "I" and ";16" in str(image.tile):
            yield Stack(1, lambda _: _deep_png(image, file))
        else:
            yield _frames(image)


def _frames(image: Image.Image) -> Stack:
    # A phone's JPEG carries previews and gain maps, and an APNG may open on a poster.
    count = 1 if image.format == "MPO" else getattr(image, "n_frames", 1)
    first = int(count > 1 and bool(image.info.get("default_image")))

    def page(index: int) -> Picture:
        image.seek(first + index)
        return decode(image)

    def duration(index: int) -> float:
        image.seek(index)
        image.load()  # only now has a WebP's frame a duration
        return image.info.get("duration") or 0

    return Stack(count - first, page, lambda: list(map(duration, range(first, count))))


def decode(image: Image.Image) -> Picture:
    """The current frame, upright and in sRGB."""
    check_size(image.width * image.height)
    image.load()
    profile = image.info.get("icc_profile")
    if image.mode[0] in "IF":
        stored = np.asarray(image)
        if "transparency" in image.info:
            opaque = stored != image.info["transparency"]
            stored = np.stack([stored, opaque * np.uint16(65535)], -1)
    else:
        mode = "RGBA" if image.has_transparency_data else "RGB"
        stored = np.asarray(image if image.mode == mode else image.convert(mode))
    if image.mode == "CMYK":
        shown = to_srgb(np.asarray(image), profile, "cmyk")
        shown = shown if shown.shape == stored.shape else stored
    else:
        shown = to_srgb(stored, profile)
    return from_array(upright(shown, _orientation(image)))


def _orientation(image: Image.Image) -> int:
    return image.getexif().get(ExifTags.Base.Orientation, 1)


def _deep_png(image: Image.Image, file: IO[bytes]) -> Picture:
    """16-bit colour, of which Pillow keeps only the upper half."""
    import imagecodecs

    orientation = _orientation(image)
    file.seek(0)
    shown = to_srgb(imagecodecs.png_decode(file.read()), image.info.get("icc_profile"))
    return from_array(upright(shown, orientation))


def _netpbm(image: ImageFile.ImageFile, file: IO[bytes]) -> Picture:
    """PGM and PPM, whose numbers Pillow stretches to 8 or 16 bits."""
    file.seek(0)
    header = re.sub(rb"#[^\r\n]*", b"", file.read(image.tile[0].offset))
    magic, *_, most = header.split()
    shape = image.height, image.width, len(image.getbands())
    if magic in (b"P2", b"P3"):
        values = np.array(re.sub(rb"#[^\r\n]*", b"", file.read()).split()).astype(np.int64)
    else:
        kind = np.dtype(">u2" if int(most) > 255 else "u1")
        values = np.frombuffer(file.read(int(np.prod(shape)) * kind.itemsize), kind)
        if file.read(64).strip():
            raise ValueError("it holds more than one image; save a stack as a TIFF")
    if values.size != np.prod(shape):
        raise ValueError(f"it holds {values.size:,} numbers, not the {np.prod(shape):,} promised")
    return from_array(values.reshape(shape), int(most))
