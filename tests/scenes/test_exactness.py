"""The scene sampler against enumeration and plain Monte Carlo."""

import copy
from functools import cache

import pytest
import torch

import inference
from inference.scenes import moves, sampling
from inference.scenes.dimming import Dimmer
from inference.scenes.proposal import Proposal
from inference.scenes.splitting import split_or_merge
from tests.paper import tiny
from tests.scenes import blobs

RUNS = 16


@cache
def problem(name):
    if hasattr(tiny, name):
        scene = getattr(tiny, name)()
        return scene, tiny.image(), *tiny.enumerate_posterior(scene, tiny.image())
    return getattr(blobs, name)(), blobs.image(), *blobs.reference(name)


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


def errors(name, guide="prior", particles=400, **options):
    """By how many standard errors the evidence is out, overall and for each count; and the
    evidence's relative standard error."""
    scene, image, log_evidence, count_probs = problem(name)
    posterior = inference.smc(
        scene, image, guide=guide, particles=particles, runs=RUNS, seed=1, **options
    )
    ratios = (posterior.outcome.log_evidence - log_evidence).exp()
    counts = posterior.values["count"][..., None] == torch.arange(len(count_probs))
    shares = (posterior.outcome.log_weights.exp()[..., None] * counts).sum(1)
    estimates = torch.cat([ratios[:, None], ratios[:, None] * shares], 1)
    truth = torch.cat([torch.ones(1), count_probs])
    # A Monte Carlo reference and an interaction's normaliser are each good to about 2%.
    error = (estimates.var(0) / RUNS + (0.02 * truth * (name != "plain")) ** 2).sqrt()
    return (estimates.mean(0) - truth).abs() / (error + 2e-3), float(error[0])


@pytest.mark.parametrize("guide", [lambda: "prior", trained, sure_and_wrong])
def test_an_ambiguous_scene_matches_enumeration_with_any_guide(guide):
    assert problem("plain")[3].max() < 0.6
    scores, precision = errors("plain", guide())
    assert scores.max() < 4
    assert precision < 0.1


@pytest.mark.parametrize("schedule", [None, [0.1, 0.3, 0.5, 0.7, 0.85, 1.0]])
@pytest.mark.parametrize("name", ["plain", "elaborate", "field", "lit"])
def test_evidence_and_count_are_right_with_and_without_moves(name, schedule):
    scores, precision = errors(name, **({"schedule": schedule} if schedule else {}))
    assert scores.max() < 4
    assert precision < 0.1


def test_a_weight_that_counts_lists_as_sets_is_caught(monkeypatch):
    right = Proposal.log_densities

    def wrong(self, particles):
        log_q, ratio = right(self, particles)
        return log_q, ratio - (particles.count + 1).lgamma()

    monkeypatch.setattr(Proposal, "log_densities", wrong)
    assert errors("plain")[0].max() > 6


def test_dim_births_without_their_density_are_caught(monkeypatch):
    monkeypatch.setattr(Dimmer, "log_tilt", lambda self, run, image: 0.0)
    assert errors("field", schedule=[1.0], particles=4000)[0].max() > 5


def drift(name, move, monkeypatch):
    """By how many standard errors many rounds of one move shift the proposal's own draws."""
    scene, image = problem(name)[:2]
    found = []

    def features(particles):
        sums = (particles.objects * particles.present[..., None]).sum(1)
        lowest = particles.depth.masked_fill(~particles.present, 1).amin(1)
        fitted = ((particles.source > 0) & particles.present).sum(1)
        rest = torch.stack(
            [particles.count, fitted, particles.noise, lowest, particles.log_likelihood], 1
        )
        return torch.cat(
            [sums, sums.square(), particles.world, particles.world.square(), rest], 1
        ).double()

    def mutate(self, populations):
        with self.moving(torch.arange(self.plan.total)) as mover:
            before = mover.now.clone()
            for _ in range(12):
                move(mover)
        change = features(mover.now) - features(before)
        # Copies of one particle are not independent, so each family counts once.
        family = torch.unique(features(before), dim=0, return_inverse=True)[1]
        change = (
            torch.zeros(int(family.max()) + 1, change.shape[1])
            .double()
            .index_add_(0, family, change)
        )
        found.append(
            (change.sum(0).abs() / change.norm(dim=0).clamp(min=1e-9), mover.accepted.mean())
        )
        return self.beta

    monkeypatch.setattr(sampling.SceneTempering, "mutate", mutate)
    monkeypatch.setattr(sampling.SceneTempering, "settle_counts", lambda self, log_weights: None)
    inference.smc(scene, image, particles=2000, runs=1, seed=2, schedule=[0.4, 1.0])
    scores, accepted = found[0]
    assert accepted > 0.3
    return scores.max()


MOVES = {
    "redraw": lambda mover: mover.shuffle(walk=False),
    "walk": lambda mover: mover.shuffle(walk=True),
    "exchange": lambda mover: mover.exchange(),
    "split": split_or_merge,
    "roam": lambda mover: mover.roam(),
    "noise": lambda mover: mover.step_noise(),
    "world redraw": lambda mover: mover.step_world(walk=False),
    "world walk": lambda mover: mover.step_world(walk=True),
}
CASES = {
    "plain": ["redraw", "exchange", "roam", "noise"],
    "elaborate": ["redraw", "exchange", "world redraw"],
    "field": ["redraw", "walk", "exchange", "split", "roam", "world walk"],
    "lit": ["redraw", "walk", "exchange", "roam", "world redraw", "world walk"],
}


@pytest.mark.parametrize("name, move", [(name, move) for name in CASES for move in CASES[name]])
def test_each_move_leaves_its_target_as_it_is(name, move, monkeypatch):
    assert drift(name, MOVES[move], monkeypatch) < 4


def test_a_move_without_its_hastings_term_is_caught(monkeypatch):
    judge = moves.Mover.judge
    monkeypatch.setattr(moves.Mover, "judge", lambda self, new, correction: judge(self, new, 0.0))
    assert drift("field", MOVES["exchange"], monkeypatch) > 6
