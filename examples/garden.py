"""Dependent latents: colour depends on kind, size limits position, and nothing may overlap."""

import pyro
import pyro.distributions as dist
import torch

import inference
import programs
import renderers

SIDE = 96


def plant():
    kind = pyro.sample("kind", programs.Choice("flower", "bed"))
    colours = torch.tensor([[0.9, 0.1, 0.0], [0.0, 0.1, 0.9]])[kind]
    pyro.sample("colour", programs.Choice("crimson", "gold", "seagreen", probs=colours))
    size = pyro.sample("size", dist.Uniform(4.0, 14.0))
    pyro.sample("position", dist.Uniform(size, SIDE - size).expand([2]).to_event(1))


def draw(canvas, plant):
    (x, y), size = plant.position, plant.size
    paint = canvas.ellipse if plant.kind == "flower" else canvas.rectangle
    paint([x - size, y - size, x + size, y + size], fill=plant.colour)


def apart(a, b):
    gap = (a.position - b.position).abs().max() - a.size - b.size
    return torch.where(gap < 0, -torch.inf, 0.0)


renderer = renderers.Pillow(draw, size=(SIDE, SIDE))
garden = programs.Scene(plant, renderer, max_objects=6, interaction=apart)

if __name__ == "__main__":
    from _options import parse

    from unrender.figures import explain

    options = parse(__doc__)
    steps = 4 if options.quick else None
    guide = inference.compile(garden, steps=steps, out=options.out / "garden.safetensors")
    truth = garden.simulate(1 if options.quick else 3, seed=1, noise=0.5)
    posteriors = inference.smc(garden, truth.images, guide=guide, seed=0)
    print(posteriors[0], f"\nThe truth: {truth.objects[0]}")
    explain(posteriors, options.out / "garden.png")
