"""With no data, the moves return the prior."""

import numpy as np
import pytest
import torch

import inference
from programs.context import seeded
from tests.scenes import glows, wrong
from tests.scenes.glows import SMALL, TILED, WIDE
from tests.scenes.test_variety import PROGRAMS

RUNS = 16
LIMIT = 5  # standard errors on 15 degrees of freedom: one false alarm in 6,000
SCENES = {
    "capped": lambda: glows.scene(size=SMALL, most=4),
    "capped and tiled": lambda: glows.scene(size=TILED, most=70, mean=5.0),
    "inferred density": lambda: glows.scene().sized((16, 10)),
    "inferred density, tiled": lambda: glows.scene(reach=10).sized(TILED),
    "Poisson, tiled": lambda: glows.scene(mean=6.0).sized(TILED),
    "hard cores, tiled": lambda: glows.scene(mean=6.0, interaction=glows.apart).sized(TILED),
}


def errors(name, draws=400):
    """By how many standard errors each moment of the draws differs from the prior's."""
    scene = SCENES[name]()
    nothing = np.zeros(scene.shape[1:], bool)
    posterior = inference.smc(
        scene, torch.zeros(scene.shape), mask=nothing, particles=draws, runs=RUNS, seed=0
    )
    scenes, probs = posterior.particles, posterior.program.prior.log_counts.exp()
    each = posterior.program.prior.each.layout.unpack(scenes.objects)
    count, gain = scenes.count.double(), scenes.world[:, 0].double()
    z = (each.flux.log() + 0.3 * each.wide + 0.2 * gain[:, None]) / 0.5
    place = each.position / torch.tensor(scene.shape[:0:-1]) - 0.5
    centred = {
        "wide": each.wide - WIDE,
        "flux": z,
        "flux²": z**2 - 1,
        "turn": each.turn - 0.5,
        "depth": scenes.depth - 0.5,
        "x": place[..., 0],
        "y": place[..., 1],
        "x²": place[..., 0] ** 2 - 1 / 12,
    }
    gaps = {name: value.where(scenes.present, 0).sum(1) for name, value in centred.items()}
    gaps["count"] = count - probs @ torch.arange(len(probs)).double()
    gaps["few"] = (count <= 2).double() - probs[:3].sum()
    gaps["gain"], gaps["gain²"] = gain - 1, (gain - 1) ** 2 - 0.8**2 / 12
    if scene.infers_density:
        area, mean = nothing.size, posterior.program.prior.mean_count
        gaps["density"] = posterior.values["density"].flatten() * area - mean
    means = {name: gap.double().view(RUNS, -1).mean(1) for name, gap in gaps.items()}
    return {name: float(m.mean().abs() / m.std() * RUNS**0.5) for name, m in means.items()}


@pytest.mark.parametrize("name", SCENES)
def test_with_every_pixel_masked_the_prior_comes_back(name):
    found = errors(name)
    assert max(found.values()) < LIMIT, found


@pytest.mark.parametrize(
    ("name", "fault"),
    [
        ("capped", wrong.births_outnumber_deaths),
        ("capped", wrong.splits_outnumber_merges),
        ("capped and tiled", wrong.lists_count_as_sets),
        ("Poisson, tiled", wrong.births_outnumber_deaths),
        ("hard cores, tiled", wrong.no_virial_term),
    ],
)
def test_a_wrong_ratio_is_caught(name, fault, monkeypatch):
    wrong.corrupt(monkeypatch, fault)
    assert max(errors(name).values()) > LIMIT


@pytest.mark.parametrize(
    "name", ["discrete places", "x and y", "a count site", "gaps in the count"]
)
def test_unusual_coordinates_return_the_prior_too(name):
    scene = PROGRAMS[name]()
    nothing, cpu = np.zeros(scene.shape[1:], bool), torch.device("cpu")
    posterior = inference.smc(
        scene, torch.zeros(scene.shape), mask=nothing, particles=200, runs=RUNS, seed=0
    )
    with seeded(0, cpu):
        drawn = scene.prior(cpu).sample(1000 * RUNS, scene.ladder())

    def moments(scenes):
        own = scenes.objects.double().where(scenes.present[..., None], 0.0)
        sums = torch.cat([own.sum(1), own.square().sum(1), scenes.count[:, None]], 1)
        return sums.unflatten(0, (RUNS, -1)).mean(1)

    gaps = moments(posterior.particles) - moments(drawn)
    assert (gaps.mean(0).abs() < LIMIT * gaps.std(0) / RUNS**0.5).all()
