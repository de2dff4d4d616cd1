"""CLEVR: three to ten solids on a lit floor, seen by a camera that is jittered for each image.

The prior is the generator's, with its hard limits softened so that a search can cross them.

The ray tracer's errors are not independent between pixels. A likelihood that took them to be so
would pin a scene down ten times too tightly, so the program models what they do: the world's
``warp`` turns and shifts the layout a little before it is drawn. No pixel can tell a warped scene
from a true one, so every position inherits that doubt, less what the margins remove.
"""

import math
from typing import Any

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor
from torch.nn import functional

from programs.distributions import Angle, Choice
from programs.likelihoods import Cauchy
from programs.plateau import Plateau
from programs.scene import Scene
from renderers import Record
from renderers.raytracing import studio
from renderers.raytracing.tracer import RayTracer
from renderers.record import select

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
_ANGLES = [math.pi * step / 8 for step in range(9)]  # from the right, over the top, to the left


def studio_world() -> None:
    pyro.sample("camera", Plateau(torch.tensor(studio.CAMERA), 0.5, 0.02).to_event(1))
    pyro.sample("lamps", Plateau(torch.zeros(3, 3), 1.0, 0.02).to_event(2))
    pyro.sample("warp", dist.Normal(0.0, torch.tensor(WARP)).to_event(1))


def clevr(world: Record) -> None:
    pyro.sample("shape", Choice(*studio.SHAPES))
    # The margins favour small objects, and these odds restore the generator's 53% of them.
    pyro.sample("size", Choice(*studio.RADII, probs=[0.44, 0.56]))
    pyro.sample("color", Choice(*studio.COLORS))
    pyro.sample("material", Choice(*studio.MATERIALS))
    pyro.sample("rotation", Angle(90.0))
    pyro.sample("position", Plateau(torch.zeros(2), 3.0, WALL / 2).to_event(1))


def margins(a: Record, b: Record) -> Tensor:
    """Objects keep a gap between them, never line up with the rest camera's axes, and never hide
    wholly behind one another."""
    x, y = (a.position - b.position).unbind(-1)
    radii = 2 * _SMALL + (_LARGE - _SMALL) * (a.size + b.size)
    across, behind = _RIGHT[0] * x + _RIGHT[1] * y, _RIGHT[0] * y - _RIGHT[1] * x
    small_behind = behind * (b.size - a.size)
    near, hidden = (small_behind > 0) & (small_behind < 4) & (across.abs() < 2), torch.zeros_like(x)
    if near.any():
        hidden[near] = _concealment(select(a, near), select(b, near))
    shortfalls = torch.stack([
        GAP + radii - torch.hypot(x, y),
        MARGIN - across.abs(),
        MARGIN - behind.abs(),
        hidden / 2,  # a gentler wall, since the camera is only near its rest
    ])  # fmt: skip
    return -0.5 * (shortfalls.clamp(min=0) / WALL).square().sum(0)


margins.batched = True  # type: ignore[attr-defined]


def _concealment(a: Record, b: Record) -> Tensor:
    """For pairs of a large solid and a small one behind it: how far the small one's outline lies
    within the other's, as the rest camera sees them. It is negative if any of it shows.

    Outlines are convex, so that is the least gap between their supports in any direction.
    """
    eye, angles = a.position.new_tensor(studio.CAMERA), a.position.new_tensor(_ANGLES)[:, None]
    radii = _SMALL + (_LARGE - _SMALL) * torch.stack([a.size, b.size])[..., None]
    centres = torch.cat([torch.stack([a.position, b.position]), radii.to(eye.dtype)], 2) - eye
    sight = functional.normalize(centres.sum(0), dim=1)[:, None]
    right = functional.normalize(torch.linalg.cross(sight, eye.new_tensor([[[0, 0, 1]]])), dim=2)
    ways = angles.cos() * right + angles.sin() * torch.linalg.cross(right, sight)
    supports = torch.stack([_support(a, ways), _support(b, ways)])
    distances = centres.norm(dim=2, keepdim=True)
    edges = ((ways * centres[:, :, None]).sum(3) + radii * supports) / distances
    return ((edges[0] - edges[1]) * (a.size - b.size)[:, None] * distances.amin(0)).amin(1)


def _support(solids: Record, ways: Tensor) -> Tensor:
    """How many radii each solid reaches from its centre along its unit vectors, ``[R, K, 3]``."""
    (x, y, z), turn, shape = (
        ways.unbind(2),
        solids.rotation[:, None].deg2rad(),
        solids.shape[:, None],
    )
    square = (x * turn.cos() + y * turn.sin()).abs() + (y * turn.cos() - x * turn.sin()).abs()
    upright = square.where(shape == studio.CUBE, torch.hypot(x, y)) + z.abs()
    return upright.where(shape != studio.SPHERE, 1.0)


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
