"""TIFF and its dialects, such as ImageJ's and OME's, through tifffile."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import IO, Any

import numpy as np
from PIL import Image

from renderers.files import photos, pictures
from renderers.files.pictures import Picture, Stack

SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_WHITE_IS_ZERO, _RGB, _PALETTE, _CMYK, _YCBCR, _LAB = 0, 2, 3, 5, 6, 8  # photometric kinds
_PREMULTIPLIED, _ALPHA = 1, 2  # kinds of extra sample
_PHOTOMETRIC, _ORIENTATION = 262, 274  # the tags' codes
_PREVIEW = 0b101  # the bits of SubfileType that mark a thumbnail or a transparency mask


@contextmanager
def open_stack(file: IO[bytes]) -> Iterator[Stack]:
    """The pages in this file, without thumbnails. Files that its metadata names stay shut."""
    import tifffile

    with tifffile.TiffFile(file, _multifile=False) as tiff:
        _check_whole(tiff)
        yield _stack(tiff, file)


def _stack(tiff: Any, file: IO[bytes]) -> Stack:
    stored = [index for index, each in enumerate(tiff.pages) if not _is_preview(each)] or [0]
    first, count = tiff.pages.first, len(stored)
    # Past 4 GB, ImageJ describes only the first page, and the others follow it as raw bytes.
    packed = len(tiff.pages) == 1 and tiff.series[0].size > first.size
    if packed:
        count = tiff.series[0].size // first.size
    elif tiff.is_imagej and tiff.imagej_metadata.get("images", 1) > count:
        raise ValueError("it is cut short")
    if count > 1:
        pictures.check_axes(_axes(tiff))
    elif tiff.is_shaped and first.samplesperpixel > 1 and {*"TZ"} & {*tiff.series[0].axes}:
        raise ValueError(
            f"its axes are {tiff.series[0].axes}, but its {first.samplesperpixel} planes are "
            'stored as colours. Save a stack with photometric="minisblack".'
        )

    def described(index: int) -> Any:
        tags = first if packed else tiff.pages[stored[index]].aspage()
        pictures.check_size(tags.imagelength * tags.imagewidth)
        _check_samples(tags)
        return tags

    def numbers(tags: Any, index: int) -> np.ndarray:
        if not packed:
            return tags.asarray(maxworkers=1)
        offset = tiff.series[0].dataoffset + index * tags.nbytes
        return tiff.filehandle.read_array(tiff.byteorder + tags.dtype.char, tags.size, offset)

    @cache
    def is_faint() -> bool:
        return all(numbers(described(index), index).max() <= 255 for index in range(count))

    def page(index: int) -> Picture:
        tags = described(index)
        if tags.photometric in (_CMYK, _YCBCR, _LAB):
            with Image.open(file, formats=["TIFF"]) as image:
                image.seek(stored[index])
                return photos.decode(image)
        array = numbers(tags, index)
        if array.dtype.kind == "u" and tags.bitspersample in range(2, 17):
            return _shown(array, tags, 2**tags.bitspersample - 1)
        return _shown(array, tags, pictures.depth_of(array.dtype, is_faint))

    return Stack(count, page)


def _is_preview(page: Any) -> bool:
    return bool(page.keyframe.subfiletype & _PREVIEW)


def _check_whole(tiff: Any) -> None:
    """tifffile ends a broken chain of pages at the break. A whole one ends in a zero."""
    tiff.filehandle.seek(tiff.pages.next_page_offset)
    if not tiff.pages or tiff.filehandle.read(tiff.tiff.offsetsize) != bytes(tiff.tiff.offsetsize):
        raise ValueError(f"it is cut short after {len(tiff.pages):,} pages")


def _axes(tiff: Any) -> list[tuple[str, int]]:
    """The named axes of the pages. A plain file's series are only runs of pages that are alike."""
    series = [each for each in tiff.series if not _is_preview(each)]
    if not series or series[0].is_multifile:
        return []
    axes = zip(series[0].axes, series[0].dims, series[0].shape)
    lengths = [(name, length) for letter, name, length in axes if letter not in "YXS"]
    lengths = [("unnamed" if name.startswith("other") else name, n) for name, n in lengths]
    return [("series", len(series) if tiff.is_ome else 1), *lengths]


def _check_samples(tags: Any) -> None:
    colours = {_RGB: 3, _CMYK: 4, _YCBCR: 3, _LAB: 3}.get(tags.photometric, 1)
    spare = tags.samplesperpixel - colours
    if spare > 1 or (spare and colours == 1 and not _has_alpha(tags)):
        raise ValueError(
            f"it has {tags.samplesperpixel} channels in each pixel, which are not colours. "
            "Save one channel, or pass it as an array."
        )
    if tags.imagedepth > 1:
        raise ValueError("it stores a volume in each page; save it with one plane a page")


def _has_alpha(tags: Any) -> bool:
    return bool({_PREMULTIPLIED, _ALPHA} & set(tags.extrasamples))


def _shown(array: np.ndarray, tags: Any, depth: int | None) -> Picture:
    """A page's numbers, upright, with zero as black."""
    planar, _, height, width, interleaved = tags.shaped
    array = np.moveaxis(array.reshape(planar, height, width, interleaved), 0, -1)
    array = array.reshape(height, width, -1)
    # ImageJ's palette is a way to view the numbers. In any other file it is the picture.
    if tags.photometric == _PALETTE and not tags.parent.is_imagej:
        palette = tags.colormap >> 8 if tags.colormap.max() > 255 else tags.colormap
        array, depth = palette.T.astype(np.uint8)[array[..., 0].astype(np.intp)], 255
    if array.shape[2] == 4 and not _has_alpha(tags):
        array = array[..., :3]
    array = pictures.to_srgb(array, tags.iccprofile)
    picture = pictures.from_array(
        pictures.upright(array, tags.tags.valueof(_ORIENTATION, 1)), depth
    )
    if tags.tags.valueof(_PHOTOMETRIC) == _WHITE_IS_ZERO and array.dtype.kind in "bu":
        picture.pixels = (depth or 1) - picture.pixels
    if picture.alpha is not None and _PREMULTIPLIED in tags.extrasamples:
        picture.pixels /= picture.alpha.where(picture.alpha > 0, 1.0)
    return picture
