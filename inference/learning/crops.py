"""The parts of a user's images to which parameters are fitted."""

import math
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from inference.scenes.observations import Observation, observe, sources
from programs.scene import Scene
from renderers.files.images import Letterbox

_IMAGES = 16
_SIDE, _SMALL_SIDE, _BOXES = 128, 48, 8  # a crop's least side, and how many objects fit along it


def observed(scene: Scene, images: Any, mask: Any) -> list[Observation]:
    """Some of the images, evenly spaced."""
    return [observe(scene, *pair) for pair in sources(images, mask, _IMAGES)[2]]


def _cut(scene: Scene, whole: Observation, least: int, boxes: int) -> list[Observation]:
    """Equal crops. Each has a masked border, in which objects that were cut can stand."""
    if not scene.sizeless:
        return [whole]
    corners = scene.sized().prior(torch.device("cpu")).boxes
    box = float((corners[:, 2:] - corners[:, :2]).median())
    height, width = whole.pixels.shape[1:]
    down, across = (max(int(side / max(least, boxes * box)), 1) for side in (height, width))
    if down * across == 1:
        return [whole]
    high, wide, border = height // down, width // across, math.ceil(box / 3)
    seen = torch.ones(1, height, width, dtype=torch.bool) if whole.seen is None else whole.seen
    size, found = (wide + 2 * border, high + 2 * border), []
    for top in range(0, high * down, high):
        for left in range(0, wide * across, wide):
            parts = [each[:, top : top + high, left : left + wide] for each in (whole.pixels, seen)]
            if parts[1].any():
                pixels, shown = (functional.pad(part, (border,) * 4) for part in parts)
                found.append(Observation(pixels, shown, whole.step, Letterbox(size, size)))
    return found


def shuffled(scene: Scene, images: list[Observation], seed: int) -> list[Observation]:
    found = [crop for each in images for crop in _cut(scene, each, _SIDE, _BOXES)]
    return [found[index] for index in np.random.default_rng(seed).permutation(len(found))]


def busiest(scene: Scene, images: list[Observation]) -> Observation:
    """The small crop whose pixels vary the most."""

    def spread(crop: Observation) -> float:
        return float((crop.pixels if crop.seen is None else crop.pixels[:, crop.seen[0]]).std())

    return max((crop for each in images for crop in _cut(scene, each, _SMALL_SIDE, 3)), key=spread)
