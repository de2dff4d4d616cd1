"""Posteriors built from given particles, so that what they should say is known."""

import numpy as np
import torch

from inference.particles.loop import Outcome, Plan
from inference.scenes.observations import observe
from inference.scenes.program import Program
from inference.scenes.scoring import Scorer
from inference.scenes.target import Target
from inference.scenes.weighting import collect
from programs.batch import Scenes

CPU = torch.device("cpu")


def target_of(scene, image, mask=None):
    return Target(scene, Program.of(scene), observe(scene, image, mask), {}, np.zeros(1, np.int64))


def scenes_of(particles, width, noise=0, slots=None):
    """Lists of packed objects, in paint order, scattered over slots whose others hold NaN."""
    slots = slots or max(map(len, particles)) + 2
    generator = torch.Generator().manual_seed(0)
    objects = torch.full((len(particles), slots, width), torch.nan)
    depth = torch.rand(len(particles), slots, generator=generator)
    for row, particle in enumerate(particles):
        own = torch.randperm(slots, generator=generator)[: len(particle)]
        objects[row, own] = torch.tensor(particle, dtype=torch.float32).view(-1, width)
        depth[row, own] = depth[row, own].sort().values
    world, rung = objects[:, 0, :0], torch.full((len(particles),), noise)
    return Scenes(objects, depth.bool() & ~objects[..., 0].isnan(), depth, world, rung)


def posterior_of(scene, particles, weights=None, image=None, noise=0, runs=1, mask=None):
    scenes = scenes_of(particles, scene.prior(CPU).each.layout.width, noise)
    target = target_of(scene, scene.render(scenes[:1])[0] if image is None else image, mask)
    plan = Plan(len(particles) // runs, runs, CPU)
    weights = torch.tensor(weights or [1.0] * len(particles), dtype=torch.float64).view(plan.shape)
    outcome = Outcome(
        weights.log().log_softmax(1),
        torch.arange(plan.particles).expand(plan.shape),
        weights.sum(1, keepdim=True).square() / weights.square().sum(1, keepdim=True),
        weights.new_zeros(runs, 1),
    )
    return collect(Scorer([target], CPU), scenes, outcome, plan)[0]
