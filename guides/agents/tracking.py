"""Which entity is which: detections are matched to tracks one frame at a time.

Each track predicts its next place with a spread that it has earned, so a steady ball keeps its
identity against an erratic twin. An entity that is not seen coasts, for as long as something
covers it and for a short while otherwise. Nothing here looks ahead.
"""

import math
from array import array
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import linear_sum_assignment

from guides.agents.detection import Detector
from guides.agents.sprites import Piece, Sprite
from guides.agents.stage import Stage
from renderers.files.videos import Frame

LOST, COVERED, PARTIAL, SEEN = range(4)
PATIENCE = 15  #: frames for which a lost entity is expected back
_NO_MATCH = 19.0  # nats: the cost of ending one track and starting another


@dataclass
class Trail:
    """One entity, from the frame ``start`` on. ``looks`` index an album of sprites."""

    start: int
    places: NDArray[np.float64]
    looks: NDArray[np.int64]
    status: NDArray[np.int64]
    radius: float
    colour: list[float]

    @property
    def stop(self) -> int:
        return self.start + len(self.places)

    @property
    def moves(self) -> bool:
        seen = self.places[self.status == SEEN]
        return len(seen) > 1 and bool(np.ptp(seen, axis=0).max() > max(1.5, self.radius / 2))


class _Track:
    def __init__(self, start: int, piece: Piece) -> None:
        self.start, self.sprite, self.x, self.y = start, *piece
        self.vx = self.vy = 0.0
        self.variance = self.sprite.area / 4  # of the prediction, along each axis
        self.area, self.unseen, self.lost = self.sprite.area, 0, 0
        self.status, self.age = SEEN, 0
        self.rows = array("f")

    def cost(self, piece: Piece) -> float:
        """Minus the log density of this detection: Student-t in place, and robust in looks."""
        variance = self.variance * (1 + self.unseen) ** 2
        squared = (piece.x - self.x - self.vx) ** 2 + (piece.y - self.y - self.vy) ** 2
        cost = math.log(variance) + 2.5 * math.log1p(squared / (3 * variance))
        if piece.sprite is not self.sprite:
            tint = math.dist(piece.sprite.colour, self.sprite.colour)
            growth = math.log(piece.sprite.area / self.area)
            cost += 5 * math.log1p(tint**2 / 0.02) + 2 * math.log1p(growth**2 / 0.08)
        return cost

    def see(self, piece: Piece) -> None:
        expected_x, expected_y = self.x + self.vx, self.y + self.vy
        self.status = PARTIAL if piece.sprite.area < 0.72 * self.area and self.age > 1 else SEEN
        x, y = piece.x, piece.y
        if self.status == PARTIAL:  # a fragment's centroid only bounds the whole's
            slack = math.sqrt(self.area / math.pi) * (1 - piece.sprite.area / self.area)
            x, y = _pulled(expected_x, expected_y, x, y, slack)
            self.area += 0.04 * (piece.sprite.area - self.area)
        else:
            self.area = max(piece.sprite.area, 0.9 * self.area)
            self.sprite = piece.sprite
        error_x, error_y = x - expected_x, y - expected_y
        squared = (error_x**2 + error_y**2) / (1 + self.unseen) ** 2
        self.age += 1
        self.variance += (squared / 2 + 0.08 - self.variance) * max(0.25, 1 / (self.age + 0.5))
        # A small error is more likely rounding than a change of course.
        gain = (1.0 if self.age < 3 or squared > 1 else 0.6) / (1 + self.unseen)
        gain *= 0.3 if self.status == PARTIAL else 1
        self.vx, self.vy = self.vx + gain * error_x, self.vy + gain * error_y
        self.x, self.y, self.unseen, self.lost = x, y, 0, 0

    def miss(self, pieces: list[Piece]) -> None:
        """Coast, and stay under whatever is large and near enough to be the cover."""
        self.x, self.y, self.status = self.x + self.vx, self.y + self.vy, LOST
        radius, speed = math.sqrt(self.area / math.pi), math.hypot(self.vx, self.vy)
        for sprite, x, y in sorted(pieces, key=lambda p: math.hypot(p.x - self.x, p.y - self.y)):
            room = np.maximum(np.subtract(sprite.extent, radius), 0) + 1
            beyond = np.maximum(np.abs([self.x - x, self.y - y]) - room, 0)
            if self.lost == 0 and np.hypot(*beyond) < 0.7 * radius + min(speed, 0.8 * radius):
                if speed > 0.2:
                    centre = np.array([x, y])
                    self.x, self.y = np.clip(
                        [self.x, self.y], centre - room, centre + room
                    ).tolist()
                self.status = COVERED
                break
        self.lost = self.lost + 1 if self.status == LOST else 0
        if self.status == LOST or speed > 0.2:
            self.unseen = min(self.unseen + 1, 6)

    def trail(self) -> Trail:
        rows = np.array(self.rows, np.float64).reshape(-1, 4)
        rows = rows[: len(rows) - self.lost]
        looks, status = rows[:, 2:].T.astype(np.int64)
        radius = math.sqrt(self.area / math.pi)
        return Trail(self.start, rows[:, :2], looks, status, radius, self.sprite.colour)


def _pulled(x: float, y: float, to_x: float, to_y: float, slack: float) -> tuple[float, float]:
    share = min(1.0, slack / max(math.hypot(x - to_x, y - to_y), 1e-9))
    return to_x + share * (x - to_x), to_y + share * (y - to_y)


def follow(
    frames: Iterable[Frame], stage: Stage, register: Callable[[Sprite], int]
) -> tuple[list[Trail], int]:
    """Every entity's trail in order of appearance, and the number of frames."""
    detect, count = Detector(stage), 0
    live: list[_Track] = []
    ended: list[Trail] = []
    for count, frame in enumerate(frames, 1):
        pieces = detect(frame)
        costs = np.array([[track.cost(piece) for piece in pieces] for track in live])
        costs = costs.reshape(len(live), len(pieces)).clip(max=_NO_MATCH)
        pairs = {i: j for i, j in zip(*linear_sum_assignment(costs)) if costs[i, j] < _NO_MATCH}
        for index, track in enumerate(live):
            track.see(pieces[pairs[index]]) if index in pairs else track.miss(pieces)
        live += [_Track(count - 1, p) for j, p in enumerate(pieces) if j not in pairs.values()]
        for track in live:
            track.rows.extend((track.x, track.y, register(track.sprite), track.status))
        ended += [track.trail() for track in live if _is_over(track)]
        live = [track for track in live if not _is_over(track)]
    return sorted(ended + [track.trail() for track in live], key=lambda trail: trail.start), count


def _is_over(track: _Track) -> bool:
    """Something that was glimpsed only once or twice is given up at once."""
    return track.lost > PATIENCE or (track.age < 2 and track.status == LOST and track.lost > 1)
