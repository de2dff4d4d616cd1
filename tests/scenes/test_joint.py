"""Geweke's (2004) joint-distribution test, for each blend.

A scene from the prior is a draw from the posterior of the image that it makes. Moves that keep that
posterior therefore change the mean of no function of the scene and the image. Torch draws the
images and the kernels make the moves, so the two renderers are compared too.
"""

import numpy as np
import pytest
import torch

from inference.scenes import components, coordinates
from inference.scenes.chain import Chain
from inference.scenes.kernels import jobs, moves, world
from inference.scenes.kernels.state import DEPTH, LOG_PRIOR, MEAN, NOISE, SITES
from inference.scenes.scoring import rows_of
from programs.batch import Scenes
from programs.context import seeded
from tests.paper.made import target_of
from tests.scenes import glows, wrong
from tests.scenes.glows import SMALL, TILED

CPU = torch.device("cpu")
LIMIT = 4.2  # standard errors: one false alarm in 37,000, for each of about 200 means


def chain_for(scene, image):
    """It also proposes from a few components, which know nothing of any scene."""
    chain = Chain(target_of(scene, image), 1)
    program = chain.target.program
    prior, axes, count = program.prior, chain.axes, 6
    rows = coordinates.as_rows(
        prior.survey[:count], prior.locate(prior.survey, prior.survey_worlds)[:count]
    )
    sds = np.minimum(axes.spread[axes.labels == 0], 1.0)
    covariance = np.outer(sds, sds) * (0.3 + 0.7 * np.eye(len(sds)))
    covariances = np.tile(covariance, (count, 1, 1))
    found = components.gaussians(axes, coordinates.read(rows, axes), covariances, 0.3, program.halo)
    chain.propose(found, np.linspace(0.2, 0.9, 2 * count).reshape(count, 2))
    chain.axes.gain[: chain.status.smooth] = -1.5
    chain.axes.log_width[2 : chain.status.smooth] -= 0.5
    chain.state.directions[world.AXES, 0] = 0.1
    chain.status.idle = 2 / image.numel()
    return chain


def moved(chain, scenes, images, rounds):
    prior, owners = chain.target.prior, scenes.present.nonzero()[:, 0]
    rows, worlds = rows_of(prior, scenes), coordinates.as_rows(scenes.world)
    log_priors = prior.each.run(scenes.objects[scenes.present], scenes.world[owners]).log_prior
    log_jacobians = coordinates.read(rows, chain.axes) @ chain.axes.logarithmic
    rows[:, LOG_PRIOR] = log_priors.numpy() + log_jacobians
    worlds[:, NOISE] = scenes.noise.numpy() + 0.5
    chain.hold(rows, scenes.count.numpy(), worlds)
    jobs_of_round = [*chain.on_tiles(jobs.SWEEP, 8.0), (jobs.STEP_WORLD, 0, 1)]
    jobs_of_round += [(jobs.STEP_NOISE, 0, 2)] * bool(chain.status.rungs > 1)
    chain.make_room(len(images), 3 * len(rows))
    for index, image in enumerate(images.numpy()):
        chain.target.frame(chain.target.image)[:] = image
        chain.do([(jobs.LOAD, 0, index), *jobs_of_round * rounds, (jobs.RECORD, 0, 0)])
    rows, counts, worlds = map(torch.from_numpy, chain.held(slice(len(images), None)))
    present = torch.arange(counts.max()) < counts[:, None]
    padded = rows[:1].repeat(*present.shape, 1).index_put_((present,), rows).float()
    shared = worlds[:, SITES:].float(), worlds[:, NOISE].long()
    return Scenes(padded[..., SITES:], present, padded[..., DEPTH], *shared)


def features(scene, scenes, images):
    each = scene.prior(CPU).each.layout.unpack(scenes.objects)
    given, frames = scene.given(scenes), scene.render(scenes)
    pairs = scenes.present[:, None] & scenes.present[..., None]
    near = pairs & (torch.cdist(each.position, each.position) < 2.5)
    near &= scenes.depth[:, None] < scenes.depth[..., None]
    own = {
        "wide": each.wide,
        "flux": each.flux.log(),
        "flux²": each.flux.log() ** 2,
        "turn": (each.turn - 0.5).abs(),
        "x": each.position[..., 0],
        "y²": (each.position[..., 1] - images.shape[2] / 2) ** 2,
        "near pairs": near.sum(2),
        "wide on top": near.sum(2) * each.wide,
    }
    return {name: value.where(scenes.present, 0).sum(1) for name, value in own.items()} | {
        "count": scenes.count,
        "count²": scenes.count**2,
        "gain": scenes.world[:, 0],
        "gain²": (scenes.world[:, 0] - 1) ** 2,
        "log scale": given.scale.log().flatten(),
        "log likelihood": scene.likelihood.log_prob(images, frames, given).sum((1, 2, 3)),
    }


def errors(scene, trials=4000, rounds=6, kinds=None):
    """By how many standard errors the moves shift the mean of each feature."""
    with seeded(0, CPU):
        before = scene.prior(CPU).sample(trials, scene.ladder())
        before.depth = torch.rand(before.depth.shape)
        images = scene.observe(before)
    chain = chain_for(scene, images[0])
    if kinds:
        chain.state.shares[:] = np.isin(np.arange(moves.KINDS), kinds) / len(kinds)
    after = moved(chain, before, images, rounds)
    assert chain.tiles.accepted.sum() > trials
    old, new = (features(scene, scenes, images) for scenes in (before, after))
    changes = {name: (new[name] - old[name]).double() for name in old}
    return {name: float(c.sum().abs() / c.norm().clamp(min=1e-9)) for name, c in changes.items()}


def small(blend):
    return glows.scene(blend, SMALL, most=4)


@pytest.mark.parametrize("blend", ["add", "over", "max"])
def test_moves_keep_the_joint_distribution(blend):
    found = errors(small(blend))
    assert max(found.values()) < LIMIT, found


@pytest.mark.parametrize("blend", ["add", "over", "max"])
def test_moves_in_tiles_keep_the_joint_distribution(blend):
    found = errors(glows.scene(blend, mean=14.0).sized(TILED), trials=1200)
    assert max(found.values()) < LIMIT, found


@pytest.mark.parametrize(
    "names", ["STEP", "STEP_ONE", "RELABEL", "RESTACK", "REDRAW", "BIRTH DEATH", "SPLIT MERGE"]
)
def test_each_move_keeps_it_with_no_other_to_mend_its_errors(names):
    kinds = [getattr(moves, name) for name in names.split()]
    found = errors(small("over"), trials=2000, kinds=kinds)
    assert max(found.values()) < LIMIT, found


def test_moves_of_the_noise_keep_the_joint_distribution():
    found = errors(glows.scene(size=SMALL, most=4, noise=None))
    assert max(found.values()) < LIMIT, found


def test_the_longest_steps_do_not_overflow_the_frame():
    """Without a bound, one step in a few thousand of these gives a flux past float32's range."""
    chain = chain_for(small("add"), torch.ones(1, *SMALL[::-1]))
    chain.axes.spread[:], chain.axes.log_width[:] = 10.0, 2.0
    chain.hold(chain.state.rows[:0], np.zeros(1, int), np.ones_like(chain.state.worlds[:1]) * 0.9)
    chain.do([(jobs.LOAD, 0, 0)], chain.on_tiles(jobs.SWEEP, 20_000.0))
    assert chain.tiles.accepted.sum() > 100 and np.isfinite(chain.plane(MEAN)).all()


@pytest.mark.parametrize(
    ("blend", "fault"),
    [
        ("add", wrong.splits_outnumber_merges),
        ("add", wrong.half_the_likelihood),
        ("over", wrong.births_outnumber_deaths),
        ("over", wrong.half_the_likelihood),
        ("max", wrong.lists_count_as_sets),
        ("max", wrong.births_outnumber_deaths),
    ],
)
def test_a_wrong_ratio_is_caught(blend, fault, monkeypatch):
    wrong.corrupt(monkeypatch, fault)
    assert max(errors(small(blend)).values()) > LIMIT
