"""``report.html``: a card for each image, or for the doubtful and the first of a large folder."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any

from PIL import Image

from unrender import figures, pages
from unrender.results import Entry

CARDS = 500
LINES = 10_000  #: images that get a line in the closing table, and errors that are listed
_SIDE = 480  # a picture's longest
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


def pictures(posterior: Any, entry: Entry) -> dict[str, Any]:
    """What a card shows beside the entry, as JSON."""
    shown = figures.panels(posterior.image, posterior.reconstruction)
    width, height = shown.image.size
    points = figures.points(posterior, entry["objects"])
    return {
        **{name: _encode(getattr(shown, name)) for name in ("image", "reconstruction", "residual")},
        "limit": shown.limit,
        "size": [width, height],
        "marks": [[100 * x / width, 100 * y / height] for x, y in points],
    }


def _encode(image: Image.Image) -> str:
    image.thumbnail((_SIDE, _SIDE))
    exact = pages.inline(image, compress_level=1)
    if len(exact) <= _LOSSLESS:
        return exact
    return min(exact, pages.inline(image, "jpeg", quality=85, subsampling=0), key=len)


def _show(value: Any, sd: Any = None) -> str:
    """A value to four figures, with its sd to two."""
    if isinstance(value, list):
        parts = map(_show, value, sd if isinstance(sd, list) else [None] * len(value))
        return f"({', '.join(parts)})"
    if not isinstance(value, float):
        return str(value)
    return f"{value:.4g}" + ("" if sd is None else f" ± {sd:.2g}")


def write(
    path: Path, program: str, stored: Iterable[Mapping[str, Any]], errors: Mapping[str, str]
) -> Totals:
    """``stored`` is gone through several times, and holds each image's entry and pictures."""
    totals, doubtful, plain = Totals(), list[int](), list[int]()
    for index, each in enumerate(stored):
        entry = each["entry"]
        totals.images += 1
        totals.objects += len(entry["objects"])
        totals.misfits += not entry["fits"]
        totals.unconverged += not entry["converged"]
        if each["pictures"]:
            (doubtful if is_doubtful(entry) else plain).append(index)
    carded = set((doubtful + plain)[:CARDS])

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
        errors=list(errors.items())[:LINES],
        cards=chain(cards(doubtful), cards(plain)),
        others=islice(others, LINES),
        other_count=totals.images - len(carded),
        most_lines=LINES,
        show=_show,
    )
    return totals
