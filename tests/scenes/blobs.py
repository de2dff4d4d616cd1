"""A small continuous scene with a camera, whose posterior plain Monte Carlo can work out."""

import math
from functools import cache

import pyro
import pyro.distributions as dist
import torch

import programs
import renderers

SIDE, NOISE, REPULSION = 8, 0.5, -1.0
COUNT_PROBS = torch.tensor([0.2, 0.3, 0.5])


def camera():
    pyro.sample("zoom", dist.Uniform(0.6, 1.4))
    pyro.sample("haze", dist.Normal(0.0, 0.2))


def blob(world):
    wide = pyro.sample("wide", dist.Bernoulli(0.3))
    pyro.sample("glow", dist.Gamma(3.0, 2.0 + 2 * wide))
    pyro.sample("turn", programs.Angle(90.0))
    pyro.sample("place", dist.Uniform(-3.0, 3.0).expand([2]).to_event(1))


def locate(blob, world):
    return SIDE / 2 + world.zoom * blob.place


def paint(wide, glow, turn, place, present, zoom, haze):
    pixels = torch.arange(SIDE, device=place.device) + 0.5
    centre = SIDE / 2 + zoom[:, None, None] * place
    across, down = (pixels - centre[..., axis, None] for axis in (0, 1))
    squares = across[..., None, :] ** 2 + down[..., None] ** 2
    height = present * glow * (1 + 0.3 * (turn * math.tau / 90).cos())
    light = height[..., None, None] * (-squares / (2 + 3 * wide[..., None, None])).exp()
    return light.sum(1, keepdim=True) + haze.view(-1, 1, 1, 1)


def render(blobs, present, world):
    return paint(blobs.wide, blobs.glow, blobs.turn, blobs.place, present, world.zoom, world.haze)


def lit():
    """Its renderer sees only whole frames, and its camera moves the blobs."""
    return programs.Scene(
        blob,
        render,
        max_objects=2,
        count=dist.Categorical(COUNT_PROBS),
        world=camera,
        interaction=lambda a, b: REPULSION * (a.wide == b.wide).float(),
        locate=locate,
        likelihood=programs.Gaussian(NOISE),
    )


def spot(world):
    pyro.sample("glow", dist.Gamma(3.0, 2.0))
    pyro.sample("position", dist.Uniform(1.0, 7.0).expand([2]).to_event(1))


def field():
    """Its renderer draws windows."""
    renderer = renderers.Field(
        lambda dx, dy, spot, world: spot.glow * (-(dx**2 + dy**2) / 2).exp(),
        (SIDE, SIDE),
        lambda world: world.haze,
        blend="add",
        reach=2,
        mode="L",
    )
    return programs.Scene(
        spot,
        renderer,
        max_objects=2,
        count=dist.Categorical(COUNT_PROBS),
        world=lambda: pyro.sample("haze", dist.Normal(0.0, 0.2)),
        likelihood=programs.Gaussian(NOISE),
    )


def image():
    two = torch.ones(1, 2)
    place = torch.tensor([[[-1.5, -1.0], [1.5, 2.0]]])
    mean = paint(
        0 * two, torch.tensor([[1.5, 0.7]]), 20 * two, place, two, two[0, :1], 0 * two[0, :1]
    )
    return mean[0] + NOISE * torch.randn(1, SIDE, SIDE, generator=torch.Generator().manual_seed(5))


def _draw_lit(size, present):
    wide = (torch.rand(size, 2) < 0.3).float()
    glow = dist.Gamma(3.0, 2.0 + 2 * wide).sample()
    turn, place = 90 * torch.rand(size, 2), 6 * torch.rand(size, 2, 2) - 3
    frames = paint(
        wide, glow, turn, place, present, 0.6 + 0.8 * torch.rand(size), 0.2 * torch.randn(size)
    )
    return frames, (REPULSION * (wide[:, 0] == wide[:, 1]) * present.all()).exp()


def _draw_field(size, present):
    glow, position = dist.Gamma(3.0, 2.0).sample((size, 2)), 1 + 6 * torch.rand(size, 2, 2, 1)
    pixels = torch.arange(SIDE)
    profile = (-((pixels + 0.5 - position) ** 2) / 2).exp() * (
        (pixels - position.floor()).abs() <= 2
    )
    light = (present * glow)[..., None, None] * profile[:, :, 0, None] * profile[:, :, 1, :, None]
    return light.sum(1, keepdim=True) + 0.2 * torch.randn(size, 1, 1, 1), torch.ones(size)


@cache
def reference(name, draws=20_000, rounds=15):
    """The log evidence and count probabilities, by averaging the likelihood over the prior."""
    draw, joint = {"lit": _draw_lit, "field": _draw_field}[name], []
    with torch.random.fork_rng():
        torch.manual_seed(0)
        for count in range(3):
            total = 0.0
            for _ in range(rounds if count == 2 else 5):
                frames, weights = draw(draws, torch.arange(2) < count)
                log_likelihood = (
                    dist.Normal(frames, NOISE).log_prob(image()).sum((1, 2, 3)).double()
                )
                total += (weights * log_likelihood.exp()).sum() / weights.sum()
            joint.append(COUNT_PROBS[count] * total / (rounds if count == 2 else 5))
    joint = torch.stack(joint)
    return float(joint.sum().log()), joint / joint.sum()
