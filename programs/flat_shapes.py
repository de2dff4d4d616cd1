"""The ICSA paper's scenes: up to ten balls and squares on black. They may overlap."""

from typing import Any

import pyro
import pyro.distributions as dist
import torch

from programs.distributions import Choice
from programs.scene import Scene
from renderers import Record, Sprites

SIDE = 128
HALF_WIDTHS = {"small": 5, "medium": 7, "large": 10}


def shapes() -> None:
    pyro.sample("shape", Choice("ball", "square"))
    size = pyro.sample("size", Choice(*HALF_WIDTHS))
    pyro.sample("color", Choice("red", "green", "blue"))
    half = torch.tensor([*HALF_WIDTHS.values()], dtype=torch.float32)[size].expand(2)
    pyro.sample("position", dist.Uniform(half, SIDE - half).to_event(1))


def draw(canvas: Any, shape: Record) -> None:
    (x, y), half = map(int, shape.position), HALF_WIDTHS[shape.size]
    paint = canvas.ellipse if shape.shape == "ball" else canvas.rectangle
    # Pillow's "green" is half as bright as the paper's.
    paint([x - half, y - half, x + half, y + half], fill=shape.color.replace("green", "lime"))


def build(max_objects: int = 10, likelihood: Any = None) -> Scene:
    """``programs.shapes``, or a variant of it that uses the same shipped guide."""
    scene = Scene(
        shapes, Sprites(draw, (SIDE, SIDE)), max_objects=max_objects, likelihood=likelihood
    )
    scene.shipped_guide = "shapes"
    return scene
