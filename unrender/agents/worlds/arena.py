"""A configurable playground in which agents and passive movers look exactly alike.

It needs no simulator library, and makes the clips of the examples, the tests and the worlds on
which agency was developed.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw

Floats = NDArray[np.float64]
Colour = tuple[int, int, int]

AGENTS = ("steer", "push", "step", "chase")
PASSIVE = ("bounce", "orbit", "fall", "swing", "drift", "box")


@dataclass(frozen=True)
class Take:
    """A clip and its truth. Movers come first, in the order of ``Arena.movers``, then landmarks."""

    frames: NDArray[np.uint8]
    positions: Floats  #: ``[frames, entities, 2]``
    goals: NDArray[np.int64]  #: ``[frames, movers]``: an entity, or -1 for a passive mover
    is_agent: NDArray[np.bool_]  #: ``[movers]``


@dataclass(frozen=True)
class Arena:
    """Agents ``steer`` smoothly, ``push`` along an axis, ``step`` on a lattice or ``chase``.

    Passive movers ``bounce``, ``orbit`` a landmark, ``fall``, ``swing`` on a spring, ``drift`` at
    random, or lie still as a ``box`` until something shoves them.
    """

    movers: tuple[str, ...] = ("steer", "steer", "bounce", "bounce")
    landmarks: int = 3
    size: tuple[int, int] = (80, 80)
    radius: float = 4.0
    speed: float = 2.0
    noise: float = 0.1  #: how often an agent acts at random
    fickleness: float = 0.03  #: how often it changes its goal before it has arrived
    inertia: float = 0.5
    colours: tuple[Colour, Colour, Colour] = ((230, 80, 60), (70, 190, 110), (24, 26, 34))
    sides: int = 0  #: of a mover; 0 is a disc
    smooth: bool = True

    def film(self, seed: int, frames: int = 30) -> Take:
        positions, goals = self.simulate(seed, frames)
        pictures = np.stack([self.draw(places) for places in positions])
        return Take(pictures, positions, goals, np.isin(self.movers, AGENTS))

    def simulate(self, seed: int, frames: int) -> tuple[Floats, NDArray[np.int64]]:
        random, count = np.random.default_rng(seed), len(self.movers)
        low, high = np.full(2, self.radius), np.subtract(self.size, 1 + self.radius)
        places = np.empty((0, 2))
        while len(places) < count + self.landmarks:
            place = random.uniform(low + 2, high - 2)
            if (np.linalg.norm(places - place, axis=1) > 3 * self.radius).all():
                places = np.vstack([places, place])
        velocities = np.array([self._launch(kind, random) for kind in self.movers])
        pivots = (low + high) / 2 + random.normal(0, 2, (count, 2))
        for index, kind in enumerate(self.movers):
            if kind == "orbit":
                places[-1] = pivots[index] = pivots[0]
                places[index] = (
                    pivots[index] + _direction(random) * random.uniform(0.15, 0.35) * high.min()
                )
        goals = np.array([self._pick(index, -1, random) for index in range(count)])
        history, aims = [], []
        for _ in range(frames):
            for index in np.flatnonzero(goals >= 0).tolist():
                arrived = np.linalg.norm(places[goals[index]] - places[index]) < self.radius + 1
                if arrived or random.random() < self.fickleness:
                    goals[index] = self._pick(index, goals[index], random)
            history.append(places.copy())
            aims.append(goals.copy())
            for index, kind in enumerate(self.movers):
                focus = places[goals[index]] if kind in AGENTS else pivots[index]
                velocities[index] = self._move(
                    kind, velocities[index], focus - places[index], random
                )
            places[:count] += velocities
            self._shove(places, velocities)
            inside = places[:count].clip(low, high)
            velocities *= np.where(inside == places[:count], 1, -1)
            places[:count] = 2 * inside - places[:count]
        return np.array(history), np.array(aims)

    def _launch(self, kind: str, random: np.random.Generator) -> Floats:
        resting = kind in (*AGENTS, "box")
        return _direction(random) * self.speed * (0 if resting else random.uniform(0.7, 1.3))

    def _pick(self, index: int, current: int, random: np.random.Generator) -> int:
        count = len(self.movers)
        if self.movers[index] not in AGENTS:
            return -1
        chasing = self.movers[index] == "chase"
        options = range(count) if chasing else range(count, count + self.landmarks)
        return int(random.choice([each for each in options if each not in (index, current)]))

    def _move(
        self, kind: str, velocity: Floats, offset: Floats, random: np.random.Generator
    ) -> Floats:
        """The next velocity, given the offset of the mover's goal or pivot."""
        distance = max(float(np.linalg.norm(offset)), 1e-6)
        if kind in AGENTS:
            wish = _direction(random) if random.random() < self.noise else offset / distance
            if kind == "step":
                return np.round(wish) * self.speed
            if kind == "push":
                wish = wish * 1.2 - velocity / self.speed * 0.5
                wish = np.sign(wish) * (np.arange(2) == np.abs(wish).argmax()) * 1.3
            else:
                wish = wish + random.normal(0, self.noise, 2)
            return self.inertia * velocity + (1 - self.inertia) * self.speed * wish
        if kind == "orbit":
            angle = (
                self.speed / distance * np.sign(offset[1] * velocity[0] - offset[0] * velocity[1])
            )
            cos, sin = np.cos(angle), np.sin(angle)
            return offset - np.array([[cos, -sin], [sin, cos]]) @ offset
        if kind == "drift":
            return 0.85 * velocity + random.normal(0, 0.35 * self.speed, 2)
        pull = {"fall": np.array([0, 0.06 * self.speed]), "swing": offset * (self.speed / 22) ** 2}
        return velocity * (0.6 if kind == "box" else 1) + pull.get(kind, 0)

    def _shove(self, places: Floats, velocities: Floats) -> None:
        for box in np.flatnonzero(np.equal(self.movers, "box")):
            for other in range(len(self.movers)):
                offset = places[box] - places[other]
                distance = np.linalg.norm(offset)
                if 0 < distance < 2 * self.radius:
                    velocities[box] = offset * (2 * self.radius / distance - 1)
                    places[box] += velocities[box]

    def draw(self, places: Floats) -> NDArray[np.uint8]:
        zoom, (mover, landmark, floor) = 4 if self.smooth else 1, self.colours
        image = Image.new("RGB", (self.size[0] * zoom, self.size[1] * zoom), floor)
        canvas, count = ImageDraw.Draw(image), len(self.movers)
        centres, radius = (places + 0.5) * zoom, self.radius * zoom - 0.5
        for centre in centres[count:]:
            canvas.rectangle([*(centre - 0.7 * radius), *(centre + 0.7 * radius)], landmark)
        for x, y in centres[:count]:
            if self.sides:
                canvas.regular_polygon((x, y, radius * 1.25), self.sides, fill=mover)
            else:
                canvas.circle((x, y), radius, mover)
        return np.asarray(image.reduce(zoom))


def _direction(random: np.random.Generator) -> Floats:
    angle = random.uniform(0, 2 * np.pi)
    return np.array([np.cos(angle), np.sin(angle)])
