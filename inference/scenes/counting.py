"""The number of objects in a region of the image, over a posterior's draws."""

import math
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np


@dataclass(frozen=True)
class Count:
    mean: float
    sd: float
    interval: tuple[int, int]  #: both ends are included
    probs: np.ndarray = field(repr=False, compare=False)  #: P(0 objects), P(1 object), ...

    @classmethod
    def of(cls, counts: np.ndarray, weights: np.ndarray, probability: float) -> Self:
        if not 0 < probability < 1:
            raise ValueError(f"probability must be between 0 and 1, not {probability}")
        probs, mean = np.bincount(counts, weights), round(float(weights @ counts), 10)
        # A tail of exactly the allowed mass is left out, whichever way its sum was rounded.
        tail = (1 - probability) / 2 + 1e-9
        low, above = (int((each.cumsum() <= tail).sum()) for each in (probs, probs[::-1]))
        sd = math.sqrt(weights @ (counts - mean) ** 2)
        return cls(mean, sd, (low, len(probs) - 1 - above), probs)


def inside(region: Any, x: Any, y: Any, size: tuple[int, int]) -> np.ndarray:
    """Whether each point is in a box, whose right and bottom are exclusive, or in a mask."""
    region = np.asarray((0, 0, *size) if region is None else region)
    if region.dtype == bool and region.shape == size[::-1]:
        found = inside(None, x, y, size)
        found[found] = region[y[found].astype(int), x[found].astype(int)]
        return found
    is_box = region.shape == (4,) and region.dtype.kind in "iuf"
    if not is_box or not (region[:2] <= region[2:]).all():
        given = region.tolist() if is_box else f"{region.dtype} of shape {region.shape}"
        raise ValueError(
            "a region is a box (left, top, right, bottom), or a boolean mask of the image's "
            f"shape {size[::-1]}; not {given}"
        )
    left, top, right, bottom = region
    return (left <= x) & (x < right) & (top <= y) & (y < bottom)
