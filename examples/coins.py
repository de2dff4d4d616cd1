"""Count and measure the coins in a real photograph: grey, textured and unevenly lit."""

import pyro
import pyro.distributions as dist
import torch

import inference
import programs
import renderers

WIDTH, HEIGHT = 384, 303


def table():
    """The table's brightness at a few places, from which the rest is interpolated."""
    pyro.sample("light", dist.Uniform(0.0, 0.6).expand([3, 3]).to_event(2))


def background(table):
    light = table.light[None, None]
    return torch.nn.functional.interpolate(
        light, (HEIGHT, WIDTH), mode="bilinear", align_corners=True
    )[0]


def coin(table):
    pyro.sample("radius", dist.Uniform(14.0, 36.0))
    pyro.sample("shine", dist.Uniform(0.15, 0.7))  # how much brighter it is than the table
    pyro.sample("position", dist.Uniform(14.0, torch.tensor([WIDTH, HEIGHT]) - 14.0).to_event(1))


def disc(dx, dy, coin, table):
    return coin.shine * (coin.radius - torch.hypot(dx, dy) + 0.5).clamp(0, 1)


def apart(a, b):
    return torch.where((a.position - b.position).norm() < a.radius + b.radius, -torch.inf, 0.0)


renderer = renderers.Field(disc, (WIDTH, HEIGHT), background, blend="add", reach=37, mode="L")
coins = programs.Scene(coin, renderer, max_objects=30, world=table, interaction=apart)

if __name__ == "__main__":
    import skimage.data
    from _options import parse

    from unrender.figures import explain

    options = parse(__doc__)
    posterior = inference.smc(coins, skimage.data.coins(), seed=0)
    print(posterior)
    explain(posterior, options.out / "coins.png")
