"""Stained bacteria on a slide: soft rods at any angle, some lying across others."""

import math

import pyro
import pyro.distributions as dist
import torch

import inference
import programs
import renderers

STAINS = torch.tensor([[0.3, 0.1, 0.5], [0.85, 0.3, 0.5]])


def slide():
    pyro.sample("lamp", dist.Uniform(0.75, 0.95))


def rod(slide):
    pyro.sample("stain", programs.Choice("violet", "pink"))
    pyro.sample("length", dist.Uniform(8.0, 22.0))
    pyro.sample("angle", programs.Angle(math.pi))
    pyro.sample("position", dist.Uniform(0.0, 96.0).expand([2]).to_event(1))


def capsule(dx, dy, rod, slide):
    along = dx * rod.angle.cos() + dy * rod.angle.sin()
    across = dy * rod.angle.cos() - dx * rod.angle.sin()
    distance = torch.hypot((along.abs() - rod.length / 2).clamp(min=0), across)
    return torch.sigmoid(2 * (2.5 - distance)), STAINS.to(dx.device)[rod.stain]


renderer = renderers.Field(capsule, (96, 96), lambda slide: slide.lamp, reach=16)
rods = programs.Scene(rod, renderer, max_objects=12, count=dist.Poisson(6.0), world=slide)

if __name__ == "__main__":
    from _options import parse

    from unrender.figures import explain

    options = parse(__doc__)
    truth = rods.simulate(1 if options.quick else 3, seed=0, noise=0.1)
    posteriors = inference.smc(rods, truth.images, seed=0)
    print("found:", [len(posterior.best()) for posterior in posteriors])
    print("truth:", [len(objects) for objects in truth.objects])
    explain(posteriors, options.out / "rods.png")
