"""A scene small enough to enumerate, and so noisy that every count is plausible."""

import itertools
import math

import pyro
import pyro.distributions as dist
import torch

import programs
import renderers

WIDTH, HEIGHT, MOST = 6, 3, 3
INKS, INK_PROBS = (90, 220), (0.3, 0.7)
SKIES, SKY_PROBS = (0, 51), (0.6, 0.4)
COUNT_PROBS = (0.0, 0.2, 0.5, 0.3)
REPULSION = -1.5


def block(world=None):
    pyro.sample("ink", programs.Choice(*INKS, probs=INK_PROBS))
    pyro.sample("position", dist.Uniform(torch.zeros(2), torch.tensor([4.0, 2.0])).to_event(1))


def draw(canvas, block, world=None):
    x, y = map(int, block.position)
    canvas.rectangle([x, y, x + 2, y + 1], fill=block.ink)


def plain():
    """Its noise is inferred."""
    renderer = renderers.Sprites(draw, (WIDTH, HEIGHT), mode="L")
    return programs.Scene(block, renderer, max_objects=MOST)


def elaborate():
    """It has a world, an interaction, a count that is never zero, and fixed noise."""
    return programs.Scene(
        block,
        renderers.Sprites(draw, (WIDTH, HEIGHT), lambda world: world.sky * 0.2, mode="L"),
        max_objects=MOST,
        count=dist.Categorical(torch.tensor(COUNT_PROBS)),
        world=lambda: pyro.sample("sky", dist.Bernoulli(SKY_PROBS[1])),
        interaction=lambda a, b: REPULSION * (a.ink == b.ink).float(),
        likelihood=programs.Gaussian(0.9),
    )


def paint(blocks, sky=0):
    frame = torch.full((1, HEIGHT, WIDTH), sky / 255)
    for ink, x, y in blocks:
        frame[0, y : y + 2, x : x + 3] = INKS[ink] / 255
    return frame


def image():
    noise = torch.randn(1, HEIGHT, WIDTH, generator=torch.Generator().manual_seed(3))
    return paint([(1, 0, 0), (0, 2, 1)]) + 0.8 * noise


def enumerate_posterior(scene, observed):
    """The log evidence and count probabilities, from every list of blocks."""
    ladder, fancy = scene.ladder(), scene.world is not None
    scales = ladder.scale(torch.arange(ladder.rungs)).double()
    kinds = list(itertools.product(range(2), range(4), range(2)))
    joint = []
    for count in range(MOST + 1):
        lists = list(itertools.product(kinds, repeat=count))
        priors = [
            math.prod(INK_PROBS[ink] / 8 for ink, _, _ in blocks)
            * math.exp(
                fancy * REPULSION * sum(a[0] == b[0] for a, b in itertools.combinations(blocks, 2))
            )
            for blocks in lists
        ]
        priors = torch.tensor(priors, dtype=torch.float64)
        total = 0.0
        for sky, sky_prob in zip(SKIES, SKY_PROBS) if fancy else [(0, 1.0)]:
            frames = torch.stack([paint(blocks, sky) for blocks in lists])
            squares = (frames - observed).double().square().sum((1, 2, 3))[:, None]
            constant = observed.numel() * (scales * math.sqrt(math.tau)).log()
            likelihoods = (-squares / (2 * scales**2) - constant).exp().mean(1)
            total += sky_prob * (priors @ likelihoods) / priors.sum()
        joint.append(total * (COUNT_PROBS[count] if fancy else 1 / (MOST + 1)))
    joint = torch.stack(joint)
    return float(joint.sum().log()), joint / joint.sum()
