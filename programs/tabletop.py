"""CLEVR: three to ten solids on a lit floor, seen by a camera that is jittered for each image.

The prior is the generator's, with its hard limits softened so that a search can cross them.

The ray tracer's errors are not independent between pixels. A likelihood that took them to be so
would pin a scene down ten times too tightly, so the program models what they do: the world's
``warp`` turns and shifts the layout a little before it is drawn. No pixel can tell a warped scene
from a true one, so every position inherits that doubt, less what the margins remove.
"""

from typing import Any

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor

from programs.distributions import Angle, Choice
from programs.likelihoods import Cauchy
from programs.plateau import Plateau
from programs.scene import Scene
from renderers import Record
from renderers.raytracing import studio
from renderers.raytracing.tracer import RayTracer

SIZE = 240, 160
NOISE = 1 / 255
TOLERANCE = 0.18  #: reflections in real images can be this far off over a few pixels
#: The sd of the warp's turn, in degrees, and of its shift in x and y. They match the errors of
#: fits to real images.
WARP = 0.45, 0.004, 0.004
GAP, MARGIN, WALL = 0.25, 0.4, 0.01
_RARE = 1e-3  # CLEVR has no scene of under three objects, but other renders of its studio do
_RIGHT = 0.65631, 0.75449  # the rest camera's, along and across which the margins are measured
_SMALL, _LARGE = studio.RADII.values()


def studio_world() -> None:
    pyro.sample("camera", Plateau(torch.tensor(studio.CAMERA), 0.5, 0.02).to_event(1))
    pyro.sample("lamps", Plateau(torch.zeros(3, 3), 1.0, 0.02).to_event(2))
    pyro.sample("warp", dist.Normal(0.0, torch.tensor(WARP)).to_event(1))


def clevr(world: Record) -> None:
    pyro.sample("shape", Choice(*studio.SHAPES))
    # The margins favour small objects, and these odds restore the generator's 53% of them.
    pyro.sample("size", Choice(*studio.RADII, probs=[0.42, 0.58]))
    pyro.sample("color", Choice(*studio.COLORS))
    pyro.sample("material", Choice(*studio.MATERIALS))
    pyro.sample("rotation", Angle(90.0))
    pyro.sample("position", Plateau(torch.zeros(2), 3.0, WALL / 2).to_event(1))


def margins(a: Record, b: Record) -> Tensor:
    """Objects keep a gap between them, and never line up with the rest camera's axes."""
    x, y = (a.position - b.position).unbind(-1)
    radii = 2 * _SMALL + (_LARGE - _SMALL) * (a.size + b.size)
    shortfalls = torch.stack([
        GAP + radii - torch.hypot(x, y),
        MARGIN - (_RIGHT[0] * x + _RIGHT[1] * y).abs(),
        MARGIN - (_RIGHT[0] * y - _RIGHT[1] * x).abs(),
    ])  # fmt: skip
    return -0.5 * (shortfalls.clamp(min=0) / WALL).square().sum(0)


def build(likelihood: Any = None, **changes: Any) -> Scene:
    """``programs.clevr``, or a variant of it that uses the same shipped guide.

    Args:
        changes: Other arguments of :class:`Scene`, such as ``count=None``.
    """
    tracer = RayTracer(SIZE)
    settings = {
        "max_objects": 10,
        "count": dist.Categorical(torch.tensor([_RARE] * 3 + [1.0] * 8)),
        "world": studio_world,
        "interaction": margins,
        "locate": tracer.locate,
        "likelihood": likelihood or Cauchy(NOISE, TOLERANCE),
    }
    scene = Scene(clevr, tracer, **settings | changes)
    scene.shipped_guide, scene.recipe = "clevr", {"steps": 6000, "width": 64, "levels": 2}
    return scene
