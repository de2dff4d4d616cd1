"""Three worlds that share no code with the ones on which agency was developed.

The pond and the warehouse tuned nothing. Billiards, the speed benchmark's world, tuned the tracker.
In each, the agents and the passive movers are drawn alike, policies are noisy and goals change.
A world maps a seed and a length to frames, the movers' true positions, and which are agents.
"""

import numpy as np
from PIL import Image, ImageDraw
from scipy import ndimage

ZOOM = 3


def _film(floor, scenes):
    """Each scene is a list of (shape, x + iy, radius, colour), painted in order."""
    floor = Image.fromarray(floor.clip(0, 255).astype(np.uint8))
    floor, frames = floor.resize((floor.width * ZOOM, floor.height * ZOOM)), []
    for scene in scenes:
        image = floor.copy()
        for shape, place, radius, colour in scene:
            box = np.array([place.real, place.imag] * 2) + radius * np.array([-1, -1, 1, 1]) + 0.5
            getattr(ImageDraw.Draw(image), shape)((box * ZOOM - 0.5).tolist(), colour)
        frames.append(np.asarray(image.reduce(ZOOM)))
    return np.stack(frames)


def _scatter(random, count, width, height):
    while True:
        places = random.uniform(8, width - 8, count) + 1j * random.uniform(8, height - 8, count)
        if (abs(places[:, None] - places) + 99 * np.eye(count)).min() > 11:
            return places


def _reflect(places, velocities, width, height):
    for part, side in ((np.real, width), (np.imag, height)):
        out = (part(places) < 4) & (part(velocities) < 0)
        out |= (part(places) > side - 5) & (part(velocities) > 0)
        velocities[out] = velocities[out].conj() * (-1 if part is np.real else 1)


def _result(floor, scenes, history, is_agent):
    history = np.array(history)
    return _film(floor, scenes), np.stack([history.real, history.imag], -1), np.array(is_agent)


def pond(seed, length=30):
    """Two fish turn at a limited rate towards food. Two leaves go with a swirl and with gusts."""
    random, (width, height) = np.random.default_rng(seed), (96, 72)
    ripples = np.random.default_rng(0).normal(0, 40, (height, width, 1))
    floor = np.array([30, 70, 110]) + ndimage.gaussian_filter(ripples, (2, 4, 0))
    places, food = np.split(_scatter(random, 8, width, height), [4])
    velocities = 2.2 * np.exp(2j * np.pi * random.random(4))
    goals, swirl, scenes, history = random.integers(4, size=2), random.normal(0, 0.08), [], []
    for _ in range(length):
        history.append(places.copy())
        scenes.append([("ellipse", each, 2.5, (250, 220, 90)) for each in food])
        scenes[-1] += [("ellipse", each, 3.5, (240, 130, 60)) for each in places]
        for fish in range(2):
            if abs(food[goals[fish]] - places[fish]) < 6 or random.random() < 0.04:
                goals[fish] = (goals[fish] + random.integers(1, 4)) % 4
            error = np.angle((food[goals[fish]] - places[fish]) / velocities[fish])
            velocities[fish] *= np.exp(1j * (np.clip(error, -0.6, 0.6) + random.normal(0, 0.2)))
        velocities[2:] *= np.exp(1j * (swirl + random.normal(0, 0.15, 2)))
        _reflect(places, velocities, width, height)
        places = places + velocities
    return _result(floor, scenes, history, [True, True, False, False])


def warehouse(seed, length=30):
    """A robot drives along the axes to pads and shoves a crate in its way. Two carts patrol."""
    random, moves = np.random.default_rng(seed), 3 * np.array([1, -1, 1j, -1j, 0])
    floor = np.full((80, 80, 3), 225.0)
    floor[::10], floor[:, ::10] = 205, 205
    places, pads = np.split(_scatter(random, 7, 80, 80).round(), [4])
    goal, scenes, history = random.integers(3), [], []
    places[1] = ((places[0] + pads[goal]) / 2).round()
    places[1] += 8j * (abs(places[1] - places[0]) < 8) * np.sign(40.5 - places[1].imag)
    carts, colours = random.choice(moves[:4], 2), [(200, 60, 60), (60, 160, 70), (210, 170, 30)]
    for _ in range(length):
        history.append(places.copy())
        scenes.append([("ellipse", pad, 4.5, colour) for pad, colour in zip(pads, colours)])
        scenes[-1] += [("rectangle", each, 3, (40, 60, 120)) for each in places]
        if abs(pads[goal] - places[0]) < 4 or random.random() < 0.03:
            goal = (goal + random.integers(1, 3)) % 3
        best = moves[abs(places[0] + moves - pads[goal]).argmin()]
        move = random.choice(moves) if random.random() < 0.15 else best
        gap = places[1] - places[0] - move
        _reflect(places[2:], carts, 80, 80)
        places = places + np.array([move, move * (max(abs(gap.real), abs(gap.imag)) < 6), *carts])
        places = places.real.clip(3, 76) + 1j * places.imag.clip(3, 76)
    return _result(floor, scenes, history, [True, False, False, False])


def billiards(seed, length=30):
    """One of four balls has a thruster and visits the spots. All collide elastically."""
    random = np.random.default_rng(seed)
    floor = np.zeros((80, 80, 3)) + np.array([20, 95, 55])
    places, spots = np.split(_scatter(random, 7, 80, 80), [4])
    velocities = random.uniform(1.2, 2.8, 4) * np.exp(2j * np.pi * random.random(4))
    goal, scenes, history = random.integers(3), [], []
    for _ in range(length):
        history.append(places.copy())
        scenes.append([("rectangle", each, 2.5, (15, 15, 20)) for each in spots])
        scenes[-1] += [("ellipse", each, 4, (245, 240, 225)) for each in places]
        if abs(spots[goal] - places[0]) < 6 or random.random() < 0.04:
            goal = (goal + random.integers(1, 3)) % 3
        thrust = np.exp(1j * (np.angle(spots[goal] - places[0]) + random.normal(0, 0.5)))
        velocities[0] = 0.75 * velocities[0] + 0.7 * thrust
        for a, b in zip(*np.nonzero(np.triu(abs(places[:, None] - places) < 8.5, 1))):
            normal = (places[b] - places[a]) / abs(places[b] - places[a])
            impulse = max(((velocities[a] - velocities[b]) / normal).real, 0) * normal
            velocities[a], velocities[b] = velocities[a] - impulse, velocities[b] + impulse
        _reflect(places, velocities, 80, 80)
        places = places + velocities
    return _result(floor, scenes, history, [True, False, False, False])


UNSEEN = {"pond": pond, "warehouse": warehouse, "billiards": billiards}
