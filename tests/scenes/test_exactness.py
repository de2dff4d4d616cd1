"""The posterior and the evidence against enumeration and plain Monte Carlo."""

import copy
from functools import cache

import pytest
import torch

import inference
from inference.scenes import renewal, sampling
from inference.scenes.kernels import jobs
from programs.prior import Prior
from tests.paper import tiny
from tests.scenes import blobs, blocks, wrong

RUNS = 16
LIMIT = 5  # standard errors on 15 degrees of freedom: one false alarm in 6,000
#: A Monte Carlo reference, and an interaction's normaliser, are each good to about this share.
REFERENCE = 0.02
RARE = 1e-3  # an event so rare may be in no draw, and then shows no spread


@cache
def problem(name):
    """A scene, an image, its log evidence, and the probability of each count."""
    if name == "blocks":
        joint = blocks.joint()
        return blocks.scene(), tiny.image(), float(joint.sum().log()), joint.sum(0) / joint.sum()
    if hasattr(tiny, name):
        scene = getattr(tiny, name)()
        return scene, tiny.image(), *tiny.enumerate_posterior(scene, tiny.image())
    scene = getattr(blobs, name.removeprefix("screened "))()
    if name.startswith("screened"):
        scene.renderer.exact = False
    return scene, blobs.image(), *blobs.reference(name.removeprefix("screened "))


@cache
def trained():
    return inference.compile(problem("plain")[0], steps=40, width=16, progress=False)


def sure_and_wrong():
    """It sees a dark block in every cell, and is certain of it."""
    guide = copy.deepcopy(trained())
    with torch.no_grad():
        guide.backbone.presence.bias.fill_(30.0)
        guide.heads.outputs[0].bias.copy_(torch.tensor([30.0, -30.0]))
    return guide


def errors(estimates, truth, slack):
    """By how many standard errors the runs' mean is out, at the worst."""
    error = (estimates.var(0) / len(estimates) + (slack * truth) ** 2).sqrt()
    return float(((estimates.mean(0) - truth).abs() / (error + RARE)).max())


def shares(values, size):
    return (values[..., None] == torch.arange(size)).double().mean(1)


def count_errors(name, guide="prior", particles=300):
    scene, image, _, count_probs = problem(name)
    posterior = inference.smc(scene, image, guide=guide, particles=particles, runs=RUNS, seed=1)
    found = shares(posterior.values["count"], len(count_probs))
    return errors(found, count_probs, REFERENCE * (name != "plain"))


def world_errors():
    posterior = inference.smc(blocks.scene(), tiny.image(), particles=300, runs=RUNS, seed=1)
    found = shares(4 * posterior.values["narrow"] + posterior.values["count"], 8)
    return errors(found, blocks.joint().flatten() / blocks.joint().sum(), REFERENCE)


@pytest.mark.parametrize("guide", [lambda: "prior", trained, sure_and_wrong])
def test_an_ambiguous_scene_matches_enumeration_with_any_guide(guide):
    assert problem("plain")[3].max() < 0.6
    assert count_errors("plain", guide()) < LIMIT


@pytest.mark.parametrize(
    ("name", "particles"),
    [("elaborate", 100), ("field", 100), ("screened field", 100), ("lit", 40)],
)
def test_the_count_is_right(name, particles):
    assert count_errors(name, particles=particles) < LIMIT


def test_an_interaction_that_depends_on_position_and_the_world_matches_enumeration():
    assert world_errors() < LIMIT


def test_renewals_of_the_whole_scene_match_enumeration_by_themselves(monkeypatch):
    monkeypatch.setattr(renewal, "_USEFUL", 1e-9)
    monkeypatch.setattr(sampling, "round_of_moves", lambda *_: [(jobs.RETILE, 0, 0)])
    assert world_errors() < LIMIT
    monkeypatch.setattr(Prior, "log_normalisers", lambda self, world: torch.zeros(4))
    assert world_errors() > LIMIT


@pytest.mark.parametrize(
    "fault",
    [
        wrong.births_outnumber_deaths,
        wrong.one_normaliser_for_all_worlds,
        wrong.no_interaction,
    ],
)
def test_a_wrong_ratio_is_caught(fault, monkeypatch):
    wrong.corrupt(monkeypatch, fault)
    assert world_errors() > LIMIT


@pytest.mark.parametrize("name", ["plain", "elaborate", "blocks", "field", "screened field"])
def test_the_evidence_is_within_a_fifth_of_a_nat(name):
    scene, image, log_evidence, _ = problem(name)
    assert inference.smc(scene, image, seed=0).log_evidence == pytest.approx(log_evidence, abs=0.2)


def evidence_errors(name):
    scene, image, log_evidence, _ = problem(name)
    posterior = inference.smc(scene, image, runs=RUNS, seed=1, schedule=[0.2, 0.5, 0.8, 1.0])
    ratios = (posterior.outcome.log_evidence - log_evidence).exp()
    return errors(ratios, torch.ones(()), REFERENCE * (name != "plain"))


@pytest.mark.parametrize("name", ["plain", "field", "lit"])
def test_tempering_on_a_fixed_schedule_is_unbiased(name):
    assert evidence_errors(name) < LIMIT


@pytest.mark.parametrize("fault", [wrong.births_outnumber_deaths, wrong.lists_count_as_sets])
def test_a_wrong_ratio_in_the_tempering_is_caught(fault, monkeypatch):
    wrong.corrupt(monkeypatch, fault)
    assert evidence_errors("plain") > LIMIT


@pytest.mark.parametrize("name", ["blocks", "field", "lit"])
def test_importance_sampling_gives_the_evidence(name):
    scene, image, log_evidence, _ = problem(name)
    posterior = inference.importance(scene, image, particles=400, runs=RUNS, seed=1)
    ratios = (posterior.outcome.log_evidence - log_evidence).exp()
    assert errors(ratios, torch.ones(()), REFERENCE) < LIMIT
