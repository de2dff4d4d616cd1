"""FITS through astropy: the first image in the file, with its scaling applied."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import IO

import numpy as np

from renderers.files import pictures
from renderers.files.pictures import Picture, Stack

SIGNATURES = (b"SIMPLE", b"\x1f\x8b", b"BZh")  # plain, gzip and bzip2
MAX_PACKED = 500_000_000  #: pixels in a gzip or bzip2 file, which is unpacked whole


@contextmanager
def open_stack(file: IO[bytes]) -> Iterator[Stack]:
    """Rows stay in the array's order, so that positions index what astropy reads."""
    from astropy.io import fits

    packed = file.read(6) != SIGNATURES[0]
    file.seek(0)
    with fits.open(file, memmap=False) as units:
        unit = next((each for each in units if each.is_image and len(each.shape) > 1), None)
        if unit is None:
            raise ValueError("it holds no image, only headers, tables or spectra")
        *leading, height, width = unit.shape
        pictures.check_size(height * width)
        axes = range(len(unit.shape), 2, -1)
        names = [str(unit.header.get(f"CTYPE{axis}") or f"NAXIS{axis}") for axis in axes]
        pictures.check_axes(list(zip(names, leading)))
        count, blank = int(np.prod(leading)), unit.header.get("BLANK")
        if packed and count * height * width > MAX_PACKED:
            raise ValueError(f"it has over {MAX_PACKED:,} pixels; unpack it first")
        if blank is not None:
            blank = blank * unit.header.get("BSCALE", 1) + unit.header.get("BZERO", 0)

        def numbers(index: int) -> np.ndarray:
            try:
                planes = unit.data if packed else unit.section
                plane = planes[*(index if length > 1 else 0 for length in leading), :, :]
            except (ValueError, TypeError) as error:
                raise ValueError(f"it is damaged or cut short ({error})") from error
            # astropy gives NaN at blank pixels, except in an image of unsigned integers.
            is_whole = blank is not None and plane.dtype.kind in "iu"
            return np.ma.masked_equal(plane, blank) if is_whole else plane

        @cache
        def is_faint() -> bool:
            return all(numbers(index).max() <= 255 for index in range(count))

        def page(index: int) -> Picture:
            plane = numbers(index)
            return pictures.from_array(plane, pictures.depth_of(plane.dtype, is_faint))

        yield Stack(count, page)
