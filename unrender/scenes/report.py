"""``report.html``: a card for each image, or for the doubtful and the first of a large folder."""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from heapq import nsmallest
from itertools import accumulate, chain, islice
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from programs import Scene
from unrender import pages, stretch
from unrender.results import Entry

CARDS = 500
LINES = 10_000  #: images that get a line in the closing table, and errors that are listed
MOST_BYTES = 25_000_000  #: of the cards' pictures. Images past that get a line too
CLOSE_UPS = 10  #: the first so many images, if crowded, are shown large
_SIDE, _CLOSE_UP = 480, 1024  # a picture's longest side
_FEW = 50  # objects; more get rings for numbers, and only the least sure are listed
_BARS = 10  # for the count
_NUMBERS = 12  # of a parameter, that are shown
_PANELS = ("image", "reconstruction", "residual")
_LOSSLESS = 12_000  # characters; a picture that needs more as a PNG is stored as a JPEG


@dataclass
class Totals:
    images: int = 0
    objects: int = 0
    misfits: int = 0
    unconverged: int = 0

    def __str__(self) -> str:
        doubts = {"not explained by the program": self.misfits, "not converged": self.unconverged}
        parts = [f"{_plural(self.objects, 'object')} in {_plural(self.images, 'image')}"]
        return "; ".join(parts + [f"{count:,} {what}" for what, count in doubts.items() if count])


def _plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def is_doubtful(entry: Entry) -> bool:
    return not (entry["fits"] and entry["converged"])


def pictures(posterior: Any, entry: Entry, close_up: bool) -> dict[str, Any]:
    """What a card shows beside the entry, as JSON."""
    scale, box = stretch.choose(posterior), posterior.observation.letterbox
    image, model, gaps = (stretch.colours(getattr(posterior, name)) for name in _PANELS)
    side = _CLOSE_UP if close_up and len(entry["objects"]) > _FEW else _SIDE

    def percent(pixel: list[float]) -> list[float]:
        return [round(100 * at / size, 2) for at, size in zip(box.to_frame(pixel), box.frame)]

    return {
        "image": _encode(scale.shade(image), side),
        "reconstruction": _encode(scale.shade(model), _SIDE),
        "residual": _encode(0.5 + gaps / (2 * scale.residual), _SIDE),
        "limit": scale.residual,
        "size": list(box.frame),
        "marks": [percent(each["pixel"]) for each in entry["objects"]],
        "misfit": posterior.misfit and percent(posterior.misfit.pixel),
    }


def _encode(shades: np.ndarray, side: int) -> str:
    levels = (255 * shades.clip(0, 1)).round().astype(np.uint8)
    image = Image.fromarray(levels if levels.shape[2] == 3 else levels[..., 0])
    image.thumbnail((side, side))
    exact = pages.inline(image, compress_level=1)
    if len(exact) <= _LOSSLESS:
        return exact
    quality = 85 if side == _SIDE else 70
    return min(exact, pages.inline(image, "jpeg", quality=quality, subsampling=0), key=len)


def _bars(probabilities: list[float | None]) -> list[tuple[str, float]]:
    """The likely counts and their probabilities, in ranges where there are many."""
    values = np.nan_to_num(np.array(probabilities, float))
    likely = np.flatnonzero(values >= 5e-4 * values.max())
    width = -(-(likely[-1] - likely[0] + 1) // _BARS) if len(likely) > _BARS else 1
    starts = range(likely[0], likely[-1] + 1, width) if width > 1 else likely
    return [
        (f"{at:,}" + f"–{at + width - 1:,}" * int(width > 1), values[at : at + width].sum())
        for at in starts
    ]


def _rows(objects: list[Entry]) -> list[tuple[int, Entry]]:
    """Each object with its number or, of a crowd, the ten that are least sure."""
    rows = list(enumerate(objects, 1))
    return rows if len(rows) <= _FEW else nsmallest(10, rows, lambda row: row[1]["confidence"])


def _show(value: Any, sd: Any = None) -> str:
    """An sd to two figures, and its value to the same place. A value alone gets five."""
    if isinstance(value, list):
        parts = map(_show, value, sd if isinstance(sd, list) else [None] * len(value))
        return f"({', '.join(parts)})"
    if not isinstance(value, float):
        return str(value)
    if not 1e-6 <= (sd or 0) < math.inf:
        return f"{value:.5g}" + ("" if sd is None else f" ± {sd:.2g}")
    places = max(1 - math.floor(math.log10(sd)), 0)
    return f"{value:.{places}f} ± {sd:.{places}f}"


def params(scene: Scene) -> dict[str, str]:
    """Each parameter, or the shape of a large one. Those with a standard error come first."""
    errors = {name: error.tolist() for name, error in scene.errors.items()}
    return {
        name: _show(value.tolist(), errors.get(name))
        if value.numel() <= _NUMBERS
        else " × ".join(map(str, value.shape)) + " values"
        for name, value in sorted(scene.params.items(), key=lambda item: item[0] not in errors)
    }


def write(
    path: Path,
    program: str,
    stored: Iterable[Mapping[str, Any]],
    errors: Mapping[str, str],
    params: Mapping[str, str] | None = None,
) -> Totals:
    """``stored`` is gone through several times, and holds each image's entry and pictures."""
    totals, doubtful, plain = Totals(), list[int](), list[int]()
    sizes: dict[int, int] = {}
    for index, each in enumerate(stored):
        entry = each["entry"]
        totals.images += 1
        totals.objects += len(entry["objects"])
        totals.misfits += not entry["fits"]
        totals.unconverged += not entry["converged"]
        if each["pictures"]:
            (doubtful if is_doubtful(entry) else plain).append(index)
            sizes[index] = sum(len(each["pictures"][name]) for name in _PANELS)
            sizes[index] += len("00.00,00.00 ") * len(entry["objects"])
    first = (doubtful + plain)[:CARDS]
    so_far = accumulate(sizes[index] for index in first)
    carded = {index for index, size in zip(first, so_far) if size <= MOST_BYTES}

    def cards(indices: list[int]) -> Iterator[Mapping[str, Any]]:
        wanted = carded.intersection(indices)
        first = islice(stored, max(wanted, default=-1) + 1)
        return (each for index, each in enumerate(first) if index in wanted)

    others = (each["entry"] for index, each in enumerate(stored) if index not in carded)
    pages.write(
        path,
        "scenes.html",
        program=program,
        totals=totals,
        params=params,
        errors=list(errors.items())[:LINES],
        cards=chain(cards(doubtful), cards(plain)),
        others=islice(others, LINES),
        other_count=totals.images - len(carded),
        most_lines=LINES,
        few=_FEW,
        show=_show,
        bars=_bars,
        rows=_rows,
    )
    return totals
