"""What the rest of a clip says about its tracks: identities at crossings, and unseen places."""

import math
from dataclasses import replace
from itertools import combinations

import numpy as np
from numpy.typing import NDArray

from guides.agents.tracking import COVERED, LOST, PATIENCE, SEEN, Trail

_SPAN = 5  # frames on each side of a crossing that say who went where


def revised(trails: list[Trail], frames: int) -> list[Trail]:
    """Drop passing glints, uncross twins, and fill in where an entity was while unseen."""
    least = min(3, frames // 2)
    trails = [trail for trail in trails if (trail.status == SEEN).sum() >= least]
    for trail in trails:
        _extend_back(trail, trails)
    movers = [trail for trail in trails if trail.moves]
    meetings = [meeting for pair in combinations(movers, 2) for meeting in _meetings(*pair)]
    for start, stop, one, other in sorted(meetings, key=lambda meeting: meeting[0]):
        _uncross(one, other, start, stop)
    for trail in trails:
        _interpolate(trail)
    return trails


def _extend_back(trail: Trail, trails: list[Trail]) -> None:
    """An entity that first appears from under another was there all along."""
    places: list[NDArray[np.float64]] = []
    place, moves = trail.places[0], trail.moves
    for frame in range(trail.start - 1, max(trail.start - 100, -1), -1):
        covers = [t for t in trails if t.start <= frame < t.stop and t is not trail]
        gaps = [np.linalg.norm(t.places[frame - t.start] - place) - t.radius for t in covers]
        if not covers or min(gaps) > trail.radius + (1.5 if moves else 0):
            return
        cover = covers[int(np.argmin(gaps))]
        place = (place + cover.places[frame - cover.start]) / 2 if moves else place
        places.insert(0, place)
    if places and len(places) == trail.start:
        trail.start, trail.places = 0, np.vstack([places, trail.places])
        trail.looks = np.pad(trail.looks, (len(places), 0), "edge")
        trail.status = np.pad(trail.status, (len(places), 0), constant_values=COVERED)


def _meetings(one: Trail, other: Trail) -> list[tuple[int, int, Trail, Trail]]:
    """The spans of frames in which two entities that look alike could have been confused."""
    start, stop = max(one.start, other.start), min(one.stop, other.stop)
    alike = math.dist(one.colour, other.colour) < 0.2 and 0.8 < one.radius / other.radius < 1.25
    if stop - start < 4 or not alike:
        return []
    a, b = (trail.places[start - trail.start : stop - trail.start] for trail in (one, other))
    speeds = np.linalg.norm(np.gradient(a, axis=0), axis=1) + np.linalg.norm(
        np.gradient(b, axis=0), axis=1
    )
    near = np.linalg.norm(a - b, axis=1) < np.maximum(one.radius, speeds)
    edges = np.flatnonzero(np.diff(near, prepend=False, append=False)).reshape(-1, 2) + start
    return [(int(first), int(last), one, other) for first, last in edges]


def _uncross(one: Trail, other: Trail, start: int, stop: int) -> None:
    """Exchange the two tails at whichever frame of a meeting makes both paths smoothest."""
    first, last = (
        max(start - 2 * _SPAN, one.start, other.start),
        min(stop + 2 * _SPAN, one.stop, other.stop),
    )
    if last - first < 4 or start >= last:
        return
    paths = np.stack([_excerpt(trail, first, last) for trail in (one, other)])
    cuts = range(max(start - first, 1), min(stop - first + 1, last - first))
    options = [paths] + [np.concatenate([paths[:, :cut], paths[::-1, cut:]], 1) for cut in cuts]
    costs = [_roughness(option) + 0.5 * (index > 0) for index, option in enumerate(options)]
    if np.argmin(costs) == 0:
        return
    cut = first + cuts[np.argmin(costs) - 1]
    for field in ("places", "looks", "status"):
        (a, a_tail), (b, b_tail) = (
            np.split(getattr(t, field), [cut - t.start]) for t in (one, other)
        )
        setattr(one, field, np.concatenate([a, b_tail]))
        setattr(other, field, np.concatenate([b, a_tail]))


def _roughness(paths: NDArray[np.float64]) -> float:
    """Minus the log likelihood of the paths' accelerations, each path at a scale of its own."""
    total = 0.0
    for stride in (1, 2):
        steps = paths[:, stride:] - paths[:, :-stride]
        squares = np.square(steps[:, stride:] - steps[:, :-stride]).sum(-1)
        if squares.size:
            scales = np.sqrt(squares).mean(1, keepdims=True) ** 2 / 3 + 0.03
            total += float((np.log(scales) + 2.5 * np.log1p(squares / (3 * scales))).sum()) / stride
    return total


def _filled(trail: Trail) -> NDArray[np.float64]:
    """The places, with those between two full sightings on the line that joins them."""
    seen, places = np.flatnonzero(trail.status == SEEN), trail.places.copy()
    if len(seen):
        span = np.arange(seen[0], seen[-1] + 1)
        line = np.stack([np.interp(span, seen, axis) for axis in places[seen].T], 1)
        # What is covered or partly seen cannot be far from where it was put.
        slack = np.where(trail.status[span] == LOST, np.inf, trail.radius / 2)[:, None]
        places[span] += (line - places[span]).clip(-slack, slack)
    return places


def _excerpt(trail: Trail, first: int, last: int) -> NDArray[np.float64]:
    """:func:`_filled` for these frames, at a cost that does not grow with the trail."""
    start = max(first - 4 * PATIENCE, trail.start)
    span = slice(start - trail.start, last + 4 * PATIENCE - trail.start)
    part = replace(trail, places=trail.places[span], status=trail.status[span])
    return _filled(part)[first - start : last - start]


def _interpolate(trail: Trail) -> None:
    trail.places = _filled(trail)
    trail.status[trail.status == LOST] = COVERED
