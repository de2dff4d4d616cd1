"""A scene to enumerate, whose interaction depends on position, and whose world sets its room."""

import itertools
import math
from functools import cache

import pyro
import pyro.distributions as dist
import torch

import programs
import renderers
from tests.paper import tiny

NOISE, NARROW, REPULSION = 0.6, 0.4, -2.5
COUNT_PROBS = (0.1, 0.2, 0.3, 0.4)


def room():
    pyro.sample("narrow", dist.Bernoulli(NARROW))


def block(world):
    pyro.sample("ink", programs.Choice(*tiny.INKS, probs=tiny.INK_PROBS))
    far = torch.stack([4 - 2 * world.narrow, torch.tensor(2.0)])
    pyro.sample("position", dist.Uniform(torch.zeros(2), far).to_event(1))


def crowding(a, b):
    """Two blocks in one column repel, and twice as much if the upper one is bright."""
    same = a.position[0].floor() == b.position[0].floor()
    return torch.where(same, REPULSION * (1 + b.ink) / 2, 0.0)


@cache
def scene():
    return programs.Scene(
        block,
        renderers.Sprites(tiny.draw, (tiny.WIDTH, tiny.HEIGHT), mode="L"),
        max_objects=3,
        count=dist.Categorical(torch.tensor(COUNT_PROBS)),
        world=room,
        interaction=crowding,
        likelihood=programs.Gaussian(NOISE),
    )


@cache
def joint():
    """``[worlds, counts]``: each one's probability with the image, from every list of blocks."""
    table = torch.zeros(2, len(COUNT_PROBS), dtype=torch.float64)
    for narrow, count in itertools.product(range(2), range(len(COUNT_PROBS))):
        kinds = itertools.product(range(2), range(4 - 2 * narrow), range(2))
        lists = list(itertools.product(kinds, repeat=count))
        priors = table.new_tensor([_weight(blocks) for blocks in lists])
        frames = torch.stack([tiny.paint(blocks) for blocks in lists])
        terms = dist.Normal(frames, NOISE).log_prob(tiny.image()).double().sum((1, 2, 3))
        chance = COUNT_PROBS[count] * (NARROW if narrow else 1 - NARROW)
        table[narrow, count] = chance * (priors @ terms.exp()) / priors.sum()
    return table


def _weight(blocks):
    pairs = itertools.combinations(blocks, 2)
    potential = sum(REPULSION * (1 + b[0]) / 2 for a, b in pairs if a[1] == b[1])
    return math.prod(tiny.INK_PROBS[ink] for ink, _, _ in blocks) * math.exp(potential)
