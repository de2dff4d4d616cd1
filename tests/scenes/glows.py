"""Soft objects under each blend. Frames and counts only change constants, so all share their
code."""

from functools import cache

import pyro
import pyro.distributions as dist
import torch

import programs
import renderers

SMALL, TILED = (10, 8), (120, 12)
NOISE, WIDE = 0.35, 0.3
WIDTHS = torch.tensor([1.5, 4.0])


def lamp():
    pyro.sample("gain", dist.Uniform(0.6, 1.4))


def glow(world):
    wide = pyro.sample("wide", programs.Choice("no", "yes", probs=(1 - WIDE, WIDE)))
    pyro.sample("flux", dist.LogNormal(-0.3 * wide - 0.2 * world.gain, 0.5))
    pyro.sample("turn", programs.Angle(1.0))
    pyro.sample("position", programs.Anywhere())


def light(dx, dy, glow, world):
    lean = 1 + 0.1 * dx * (torch.pi * 2 * glow.turn).cos()
    return world.gain * glow.flux * lean * (-(dx**2 + dy**2) / WIDTHS[glow.wide]).exp()


def veil(dx, dy, glow, world):
    return light(dx, dy, glow, world).clamp(0, 1), 1.5 - 2.5 * glow.wide


def apart(a, b):
    return torch.where((a.position - b.position).norm() < 3, -torch.inf, 0.0)


def field(blend="add", size=None, reach=4):
    fn = veil if blend == "over" else light
    return renderers.Field(fn, size, 0.1, blend=blend, reach=reach, mode="L")


@cache
def scene(blend="add", size=None, most=None, mean=None, reach=4, noise=NOISE, interaction=None):
    return programs.Scene(
        glow,
        field(blend, size, reach),
        max_objects=most,
        count=mean and dist.Poisson(mean),
        world=lamp,
        interaction=interaction,
        likelihood=programs.Gaussian(noise),
    )
