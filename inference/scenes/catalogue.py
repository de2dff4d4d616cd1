"""Which objects in different draws are the same object.

A scene is a set, so slot 3 means nothing from one draw to the next. Each draw's objects are matched
one to one with the entries of a catalogue, and one with no match starts a new entry. The entries
then move to the means of their matches, as in k-means, and the matching is done again.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from inference.scenes import coordinates
from inference.scenes.coordinates import Coordinates
from inference.scenes.kernels.native import kernel
from inference.scenes.kernels.state import DEPTH, X, Y
from renderers import caching

_PASSES, _EARLY_DRAWS = 4, 40  # all but the last pass see only so many draws
#: A match lies within an ellipsoid: an object's radius, or this share of the usual gap between
#: objects if that is less, and this difference in log mass. The share is the best on
#: simulations of a crowded cluster.
_SPACING, _LOG_MASS = 0.3, 1.2
_OTHER_LABELS, _OTHER_SITES = 0.5, 0.06  # what they cost, where the ellipsoid's edge costs 1
_SUPPORT = 0.25  # the cost of each factor of e by which an entry is rarer, so that twins merge


@kernel
def _cell(column: int, row: int, table: Any) -> int:
    return (column * 73856093 + row * 19349663) & (len(table) - 1)


@kernel
def _match(
    points: Any, starts: Any, entries: Any, known: int, table: Any, links: Any, found: Any
) -> int:
    """Fill ``found`` with each point's entry, by stable matching, and return the number of entries.

    A point is a place and a log mass, in units of the tolerance, then other features, then a key
    for its labels. An entry is a point, then its own cost, and that of the point that holds it.
    """
    count, key = 0, points.shape[1] - 1
    for draw in range(len(starts) - 1):
        for entry in range(count, known):
            cell = _cell(math.floor(entries[entry, 0]), math.floor(entries[entry, 1]), table)
            links[entry, 0], links[entry, 1], table[cell] = table[cell], -1, entry
        count = known
        for first in range(starts[draw], starts[draw + 1]):
            point = first
            while point >= 0:
                best, least = -1, math.inf
                for turn in range(9):
                    column, row = math.floor(points[point, 0]), math.floor(points[point, 1])
                    entry = table[_cell(column + turn % 3 - 1, row + turn // 3 - 1, table)]
                    while entry >= 0:
                        cost = 0.0
                        for axis in range(3):
                            cost += (points[point, axis] - entries[entry, axis]) ** 2
                        if cost <= 1:
                            for axis in range(3, key):
                                cost += (points[point, axis] - entries[entry, axis]) ** 2
                            cost += _OTHER_LABELS * (points[point, key] != entries[entry, key])
                            free = links[entry, 1] < starts[draw] or cost < entries[entry, key + 2]
                            if free and cost + entries[entry, key + 1] < least:
                                best, least = entry, cost + entries[entry, key + 1]
                        entry = links[entry, 0]
                if best < 0:
                    for axis in range(key + 1):
                        entries[known, axis] = points[point, axis]
                    entries[known, key + 1], found[point], point = 1.0, known, -1
                    known += 1
                else:
                    entries[best, key + 2], found[point] = least - entries[best, key + 1], best
                    point, links[best, 1] = (
                        links[best, 1] if links[best, 1] >= starts[draw] else -1,
                        point,
                    )
    return known


_matched = caching.entry_point(_match, caching.fingerprint(__file__), _nrt=False)


@dataclass
class Catalogue:
    """The objects of P weighted draws, T in all, and the M entries that they are matched to."""

    rows: np.ndarray  #: ``[T, ...]``, as the kernels hold them, draw by draw
    counts: np.ndarray  #: ``[P]``
    weights: np.ndarray  #: ``[P]``, summing to 1
    scales: Coordinates
    area: int  #: of the frame

    def __post_init__(self) -> None:
        self.draw = np.repeat(np.arange(len(self.counts)), self.counts)  #: of each row
        self.mass = self.weights[self.draw]
        axes = self.scales.axes
        self.values = coordinates.read(self.rows, axes)
        labels = axes.labels > 0
        self.keys = (self.values[:, labels] - axes.low[labels]) @ (
            np.cumprod(axes.labels[labels], dtype=float) / axes.labels[labels]
        )
        #: Each row's entry; and whether it has that entry's commonest labels, as ``example`` does.
        self.entry, self.size = self._cluster()
        self.example = self._commonest(self.entry, self.size, slice(None))
        self.same = self.keys == self.keys[self.example[self.entry]]
        self.confidence = self.total(self.same).clip(max=1).round(12)

    def _points(self) -> np.ndarray:
        scales, axes = self.scales, self.scales.axes
        gap = math.sqrt(self.area / max(float(self.weights @ self.counts), 1))
        place = self.rows[:, [X, Y]] / min(scales.radius, _SPACING * gap)
        mass = self.values[:, scales.mass] * (scales.mass_rate / _LOG_MASS)
        others = (
            (axes.labels + axes.period == 0)
            & (axes.column > Y)
            & (np.arange(len(axes)) != scales.mass)
        )
        features = self.values[:, others] * (math.sqrt(_OTHER_SITES) / axes.spread[others])
        return np.column_stack([place, mass, features, self.keys])

    def _cluster(self) -> tuple[np.ndarray, int]:
        points, ends = self._points(), self.counts.cumsum()
        totals = self.weights.cumsum()
        early = np.unique(
            np.searchsorted(totals, (np.arange(_EARLY_DRAWS) + 0.5) / _EARLY_DRAWS * totals[-1])
        )
        some = np.flatnonzero(np.isin(self.draw, early))
        entries = np.empty((len(points) + len(some) + 1, points.shape[1] + 2))
        known, links = 0, np.empty((len(entries), 2), np.int64)
        table = np.empty(1 << int(8 * self.counts.max() + 64).bit_length(), np.int64)
        for turn in range(_PASSES):
            last = turn == _PASSES - 1
            own, table[:] = points if last else points[some], -1
            starts = np.append(0, ends if last else self.counts[early].cumsum())
            found = np.empty(len(own), np.int64)
            used = np.zeros(_matched(own, starts, entries, known, table, links, found), bool)
            used[found] = True
            found, known = (used.cumsum() - 1)[found], int(used.sum())
            if not last:
                support = np.bincount(found, self.mass[some], known)
                for column, values in enumerate(own.T[:-1]):
                    entries[:known, column] = (
                        np.bincount(found, self.mass[some] * values, known) / support
                    )
                entries[:known, -3] = own[self._commonest(found, known, some), -1]
                entries[:known, -2] = -_SUPPORT * np.log(support / self.weights[early].sum())
        return found, known

    def _commonest(self, entry: np.ndarray, size: int, rows: Any) -> np.ndarray:
        """For each entry, the index among ``rows`` of one that has its commonest labels."""
        example = np.zeros(size, int)
        if not self.keys.any():
            example[entry] = np.arange(len(entry))
            return example
        kinds = np.unique(self.keys[rows], return_inverse=True)[1]
        _, first, pair = np.unique(entry * (kinds.max(initial=0) + 1) + kinds, True, True)
        first = first[np.bincount(pair, self.mass[rows]).argsort(kind="stable")]
        example[entry[first]] = first
        return example

    def total(self, values: np.ndarray) -> np.ndarray:
        """``[M]``: the weighted sum over each entry's rows."""
        return np.bincount(self.entry, self.mass * values, self.size)

    def mean(self, values: np.ndarray) -> np.ndarray:
        """``[M]``: over the rows that have the entry's labels."""
        return self.total(values * self.same) / self._shares

    @cached_property
    def _shares(self) -> np.ndarray:
        return self.total(self.same)

    def centred(self, values: np.ndarray, period: float) -> tuple[np.ndarray, np.ndarray]:
        """Each entry's mean, and each row's difference from it: the short way round a circle."""
        start = values[self.example]
        gaps = values - start[self.entry]
        if not period:
            shift = self.mean(gaps)
            return start + shift, gaps - shift[self.entry]
        turns = gaps * (math.tau / period)
        shift = np.arctan2(self.mean(np.sin(turns)), self.mean(np.cos(turns))) * (period / math.tau)
        return start + shift, (gaps - shift[self.entry] + period / 2) % period - period / 2

    def likely(self, least: float) -> np.ndarray:
        """The entries that are at least so likely: the surest first, and otherwise the lowest.

        Two runs that disagree leave both of their answers at one half, so the central draw decides.
        """
        order = np.lexsort([self.mean(self.rows[:, DEPTH]), -self.confidence.round(9)])
        kept = self.confidence >= least - 1e-9
        if (tied := kept & (self.confidence < least + 1e-9) & (least == 0.5)).any():
            kept &= ~tied | np.isin(
                np.arange(self.size), self.entry[self.same & (self.draw == self.central())]
            )
        return order[kept[order]]

    def central(self) -> int:
        """The draw that agrees best with the catalogue."""
        agreement = np.bincount(
            self.draw, 2 * self.confidence[self.entry] * self.same - 1, len(self.counts)
        )
        return int(np.lexsort([self.weights, agreement.round(6)])[-1])
