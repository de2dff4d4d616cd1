"""``masks/NAME.tif``: a label image for each input, with a page for each of its pages."""

import base64
import zlib
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
import tifffile

from renderers.files.images import SUFFIXES
from unrender.inputs import Input
from unrender.journal import Journal

FOLDER = "masks"


def names(files: Sequence[Input]) -> dict[Path, str]:
    """Each input's file. It keeps its extension only where another has the same stem."""

    def stem(name: str) -> str:
        lengths = [len(suffix) for suffix in SUFFIXES if name.lower().endswith(suffix)]
        return name[: -max(lengths)] if lengths else name

    stems = {file: stem(file.name) for file in files}
    while True:
        uses = Counter(map(str.casefold, stems.values()))
        clashes = {f: f.name for f in files if uses[stems[f].casefold()] > 1 and stems[f] != f.name}
        if not clashes:
            return {file.path: f"{FOLDER}/{stems[file].lstrip('/')}.tif" for file in files}
        stems |= clashes


def pack(labels: np.ndarray) -> str:
    """A label image as the journal holds it."""
    return base64.b64encode(zlib.compress(labels.astype("<u4").tobytes(), 1)).decode()


def write(journal: Journal, pages: Iterable[Input], files: Mapping[Path, str]) -> None:
    """A stack's page that has no result is left empty, so that the others keep their places."""
    for path, group in groupby(pages, lambda each: each.path):
        own, most, size, shape = [each.name for each in group], 0, 0, None
        for stored in filter(None, map(journal.get, own)):
            most, size = max(most, len(stored["entry"]["objects"])), size + len(stored["labels"])
            shape = stored["entry"]["height"], stored["entry"]["width"]
        if shape is None:
            continue
        with (
            journal.writing(files[path]) as (scratch,),
            tifffile.TiffWriter(scratch, bigtiff=size > 2**31) as file,
        ):
            for stored in map(journal.get, own):
                page = _unpack(stored) if stored else np.zeros(shape)
                page = page.astype(np.uint16 if most < 2**16 else np.uint32)
                file.write(page, photometric="minisblack", compression="zlib", metadata=None)


def _unpack(stored: Mapping[str, Any]) -> np.ndarray:
    labels = np.frombuffer(zlib.decompress(base64.b64decode(stored["labels"])), "<u4")
    return labels.reshape(stored["entry"]["height"], stored["entry"]["width"])
