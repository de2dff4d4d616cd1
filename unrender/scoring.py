"""How well predicted objects match true ones.

An object is a dict, as in ``scenes.json``, and a scene is a list of them::

    average_precision([posterior.best() for posterior in posteriors], truths, [math.inf, 2, 1])
    wholly_right(posterior.best(), truth, within=1.0)
"""

import math
import unicodedata
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

Object = Mapping[str, Any]
Objects = Sequence[Object]

WORLD_THRESHOLDS = (math.inf, 1.0, 0.5, 0.25, 0.125, 0.0625)
PIXEL_THRESHOLDS = (math.inf, 8.0, 4.0, 2.0, 1.0)

#: Where an object is, by preference: the program's own site, CLEVR's name for it, or the image.
PLACES = ("position", "3d_coords", "pixel")


def label_names(predicted: Sequence[Objects], truth: Sequence[Objects]) -> list[str]:
    """The keys that must be equal: text in the truth, and what is an integer on both sides."""

    def kinds(scenes: Sequence[Objects]) -> dict[str, set[type]]:
        found: dict[str, set[type]] = {}
        for name, value in (item for scene in scenes for each in scene for item in each.items()):
            found.setdefault(name, set()).add(type(value))
        return found

    ours, names = kinds(predicted), []
    for name, types in kinds(truth).items():
        if types == {str} and ours and name not in ours:
            raise ValueError(f"the true objects have the label {name!r}, and the predicted do not")
        whole = name in ours and types | ours[name] <= {int, bool}
        text = str in types and float not in types
        if name != "confidence" and (text or whole):
            names.append(name)
    return sorted(names)


def spelling(label: Any) -> str:
    """A label as text, whichever way its accents are encoded."""
    return unicodedata.normalize("NFC", str(label))


def _point(each: Object, keys: Sequence[str]) -> Sequence[float] | None:
    for key in keys:
        if key in each:
            return (each[key],) if isinstance(each[key], int | float) else each[key]
    return None


def _distance(predicted: Object, true: Object) -> float:
    for keys in (PLACES[:2], PLACES[2:]):
        first, second = _point(predicted, keys), _point(true, keys)
        if first is not None and second is not None:
            # A CLEVR object's height follows from its size, so with equal labels the distance on
            # the floor is the distance in 3D.
            return math.dist(first[: len(second)], second[: len(first)])
    raise ValueError("both the predicted and the true objects need a 'position', or a 'pixel'")


def distances(predicted: Objects, truth: Objects, labels: Sequence[str]) -> np.ndarray:
    """``[predicted, true]``: how far apart each pair is, or infinity where a label differs."""
    table = np.full((len(predicted), len(truth)), math.inf)
    alike: dict[tuple[str, ...], list[int]] = {}
    for column, true in enumerate(truth):
        alike.setdefault(tuple(spelling(true.get(name)) for name in labels), []).append(column)
    for row, each in enumerate(predicted):
        for column in alike.get(tuple(spelling(each.get(name)) for name in labels), ()):
            table[row, column] = _distance(each, truth[column])
    return table


def average_precision(
    predicted: Sequence[Objects],
    truth: Sequence[Objects],
    thresholds: Sequence[float] = WORLD_THRESHOLDS,
    labels: Sequence[str] | None = None,
) -> dict[float, float]:
    """Slot Attention's pooled AP, in percent, at each distance.

    The predictions of all scenes are ranked by ``confidence`` (1 if left out; ties keep their
    order). One is a hit if the nearest true object with its labels is closer than the threshold
    and still free. AP is the area under the precision curve, made non-increasing.
    """
    if len(predicted) != len(truth):
        raise ValueError(f"there are {len(predicted)} predicted scenes and {len(truth)} true ones")
    total = sum(map(len, truth))
    if not total:
        raise ValueError("the true scenes have no objects, so average precision is undefined")
    labels = label_names(predicted, truth) if labels is None else labels
    ranked = []
    for scene, (ours, theirs) in enumerate(zip(predicted, truth)):
        for each, row in zip(ours, distances(ours, theirs, labels)):
            nearest = (scene, int(row.argmin())) if len(row) else None
            ranked.append((each.get("confidence", 1.0), nearest, row.min(initial=math.inf)))
    ranked.sort(key=lambda entry: -entry[0])

    scores = {}
    for threshold in thresholds:
        taken, hits = set(), np.zeros(len(ranked), bool)
        for rank, (_, nearest, distance) in enumerate(ranked):
            if distance < threshold and nearest not in taken:
                taken.add(nearest)
                hits[rank] = True
        precision = hits.cumsum() / np.arange(1, len(hits) + 1)
        envelope = np.maximum.accumulate(precision[::-1])[::-1]
        scores[threshold] = 100 * float(envelope[hits].sum()) / total
    return scores


def wholly_right(
    predicted: Objects, truth: Objects, within: float = 1.0, labels: Sequence[str] | None = None
) -> bool:
    """Whether the objects pair off, each with every label right and at most ``within`` away."""
    if len(predicted) != len(truth):
        return False
    labels = label_names([predicted], [truth]) if labels is None else labels
    table = distances(predicted, truth, labels)
    close = np.isfinite(table) & (table <= within)
    if not (close.any(0).all() and close.any(1).all()):
        return False
    if close.sum() == len(truth):
        return True
    from scipy.optimize import linear_sum_assignment

    return bool(close[linear_sum_assignment(close, maximize=True)].all())
