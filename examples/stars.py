"""A crowded star field: additive light, photon noise, and stars that blend."""

import math

import pyro
import pyro.distributions as dist
import torch

import inference
import programs
import renderers

SIDE, BLUR = 96, 1.5


def sky():
    pyro.sample("glow", dist.Uniform(80.0, 120.0))  # photons in a pixel


def star(sky):
    pyro.sample("flux", dist.LogNormal(7.0, 1.0))  # photons in all
    pyro.sample("position", dist.Uniform(0.0, float(SIDE)).expand([2]).to_event(1))


def light(dx, dy, star, sky):
    return star.flux * torch.exp(-(dx**2 + dy**2) / (2 * BLUR**2)) / (math.tau * BLUR**2)


renderer = renderers.Field(
    light, (SIDE, SIDE), lambda sky: sky.glow, blend="add", reach=7, mode="L"
)
stars = programs.Scene(star, renderer, max_objects=50, world=sky, likelihood=programs.Poisson())

if __name__ == "__main__":
    from _options import parse
    from PIL import Image

    from unrender.figures import explain

    options = parse(__doc__)
    truth, file = stars.simulate(1, seed=3), options.out / "field.png"
    Image.fromarray(truth.images[0][0].numpy().astype("uint16")).save(file)
    posterior = inference.smc(stars, file, seed=0)
    print(posterior, f"\nThere are {len(truth.objects[0])} stars.")
    explain(posterior, options.out / "stars.png")
