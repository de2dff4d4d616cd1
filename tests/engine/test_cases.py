"""Cases that broke other engines, and bad input. Those about scenes are in test_scene_cases."""

import math
import random
import subprocess
import sys

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer.autoguide import AutoDelta

import inference
from inference.particles import tempering
from tests.engine.references import (
    PAIR_EVIDENCE,
    RUNS,
    Walk,
    assert_matches,
    normal_pair,
    on_grid,
)

METHODS = pytest.mark.parametrize("method", [inference.smc, inference.importance])


@METHODS
def test_the_prior_proposes_what_the_guide_leaves_out(method):
    posterior = method(normal_pair, {"y": 2.0}, guide=lambda: None, runs=RUNS, seed=0)
    assert_matches(posterior, PAIR_EVIDENCE, x=1.0)


@METHODS
@pytest.mark.parametrize("guide", [None, "prior", normal_pair])
def test_no_observation_gives_log_weights_of_zero(method, guide):
    posterior = method(normal_pair, guide=guide, seed=0)
    assert posterior.log_weights.abs().max() < 1e-12
    assert posterior.converged


@METHODS
def test_equal_log_weights_of_minus_1e8_have_a_full_ess(method):
    def model():
        pyro.sample("x", dist.Normal(0.0, 1.0))
        pyro.factor("offset", torch.tensor(-1e8))

    posterior = method(model, particles=1000, seed=0)
    assert posterior.ess == pytest.approx(1000)
    assert posterior.log_evidence == pytest.approx(-1e8, abs=1e-6)


def window(y):
    x = pyro.sample("x", dist.Uniform(0.0, 1.0))
    pyro.sample("reading", dist.Uniform(x - 0.05, x + 0.05), obs=torch.tensor(y))


@METHODS
def test_no_possible_particle_is_one_error_with_its_stage_and_site(method):
    with pytest.raises(ValueError, match=r"zero weight at stage 0.*'reading'"):
        method(window, args=(3.0,), seed=0)


@METHODS
def test_the_evidence_counts_impossible_particles(method):
    posterior = method(window, args=(0.98,), runs=RUNS, particles=2000, seed=0)
    assert_matches(posterior, math.log(0.7), x=0.965)


def test_a_run_that_dies_counts_as_zero_and_is_reported():
    posterior = inference.smc(window, args=(0.5,), particles=5, runs=4000, seed=0)
    assert posterior.log_evidence == pytest.approx(0.0, abs=0.1)
    assert "a run lost all its particles" in posterior.doubts
    assert posterior.mean("x") == pytest.approx(0.5, abs=0.005)


@METHODS
def test_a_proposal_outside_the_prior_has_zero_weight(method):
    def model():
        rate = pyro.sample("rate", dist.Exponential(1.0))
        pyro.sample("count", dist.Poisson(rate), obs=torch.tensor(1.0))

    def guide():
        pyro.sample("rate", dist.Cauchy(0.5, 1.0))

    assert_matches(method(model, guide=guide, runs=RUNS, seed=0), math.log(0.25), rate=1.0)


def skewed():
    x = pyro.sample("x", dist.Normal(0.0, 1.0))
    pyro.factor("skew", 300 * x - 100 * (1.5 * x).exp())


def test_each_stage_of_a_skewed_likelihood_keeps_its_ess():
    posterior = inference.smc(skewed, guide="prior", runs=RUNS, seed=0)
    on_the_way = posterior.outcome.ess[posterior.history["beta"] < 1]
    assert len(on_the_way) >= 2 * RUNS
    assert (on_the_way / 600 - 1).abs().max() < 0.01
    evidence, mean = on_grid(
        lambda x: dist.Normal(0, 1).log_prob(x) + 300 * x - 100 * (1.5 * x).exp(), -2, 2
    )
    assert_matches(posterior, evidence, x=mean)


def test_a_stall_ends_at_a_cap_and_says_so(monkeypatch):
    monkeypatch.setattr(tempering, "MAX_STAGES", 2)
    posterior = inference.smc(skewed, guide="prior", seed=0)
    assert posterior.diagnostics.stages == [2] * 4
    assert "stalled" in posterior.doubts[0]
    assert not posterior.converged


@pytest.mark.parametrize("program", [(skewed, None), (Walk(), [0.3, -2.0, 1.0])])
def test_a_seed_repeats_and_leaves_the_global_generators(program):
    def states():
        return torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()

    before = states()
    first, again, other = (inference.smc(*program, particles=50, seed=s) for s in (1, 1, 2))
    first.sample(seed=0)
    assert states() == before
    assert first.values["x"].equal(again.values["x"])
    assert first.log_evidence == again.log_evidence != other.log_evidence
    assert torch.is_grad_enabled() and torch.distributions.Distribution._validate_args


def test_without_a_seed_pyros_own_is_followed():
    answers = []
    for seed in (1, 1, 2):
        pyro.set_rng_seed(seed)
        answers.append(inference.smc(skewed, particles=50).log_evidence)
    assert answers[0] == answers[1] != answers[2]


def plated(y=None):
    rate = pyro.sample("rate", dist.Gamma(2.0, 1.0))
    pyro.deterministic("twice", 2 * rate)
    with pyro.plate("rows", 3):
        pyro.sample("y", dist.Poisson(rate), obs=y)


@pytest.mark.parametrize(
    ("observation", "message"),
    [
        ({"Y": [1, 2, 3]}, "observation for 'Y'.*sites are"),
        ({"rows": [0, 1, 2]}, "observation for 'rows'"),
        ({"twice": 1.0}, "'twice' is deterministic"),
        ({"y": [1, math.nan, 3]}, "'y' has NaN"),
        ({"y": [1, None, 3]}, "'y' has NaN"),
        ({"y": np.ma.array([1, 2, 3], mask=[0, 1, 0])}, "'y' has NaN"),
        ({"y": [1, math.inf, 3]}, "'y' has NaN or an infinity"),
        ({"y": [1, 2]}, r"'y' has shape \(2,\).*\(3,\)"),
        ({"y": [[1], [2], [3]]}, "'y' has shape"),
        ({"y": 1}, "'y' has shape"),
        ({"y": ["a", "b", "c"]}, "'y' is not an array of numbers"),
        ({"y": [1, -2, 3]}, "'y' has zero density"),
        ({"y": [1, 2.5, 3]}, "'y' has zero density"),
        ({"rate": -1.0}, "'rate' has zero density"),
        ([1, 2, 3], "site.*value"),
    ],
)
@METHODS
def test_a_bad_observation_is_named(method, observation, message):
    with pytest.raises(ValueError, match=message):
        method(plated, observation, particles=20, seed=0)


@pytest.mark.parametrize("y", [torch.ones(3, 1), torch.ones(4), torch.tensor([1, math.nan, 2])])
def test_a_bad_value_in_the_models_own_obs_is_named(y):
    with pytest.raises(ValueError, match="site 'y' has"):
        inference.smc(plated, args=(y,))


@pytest.mark.parametrize(
    "fn", [dist.Bernoulli(0.0), dist.Categorical(torch.tensor([0.5, 0.0, 0.5]))]
)
def test_a_probability_of_zero_is_impossible(fn):
    def model():
        pyro.sample("x", dist.Normal(0.0, 1.0))
        pyro.sample("y", fn)

    with pytest.raises(ValueError, match="'y' has zero density"):
        inference.smc(model, {"y": 1}, seed=0)


def sometimes():
    if pyro.sample("x", dist.Normal(0.0, 1.0)) > 0:
        pyro.sample("culprit", dist.Normal(0.0, 1.0))


def growing():
    size = pyro.sample("size", dist.Categorical(torch.ones(3)))
    pyro.sample("culprit", dist.Normal(torch.zeros(int(size) + 1), 1.0).to_event(1))


def subsampled():
    with pyro.plate("culprit", 10, subsample_size=2):
        pyro.sample("x", dist.Normal(0.0, 1.0))


def with_x(make, **options):
    return lambda: pyro.sample("culprit", make(pyro.sample("x", dist.Normal(0.0, 1.0))), **options)


@pytest.mark.parametrize(
    "model",
    [
        sometimes,
        growing,
        subsampled,
        lambda: [pyro.sample("culprit", dist.Normal(0.0, 1.0)) for _ in range(2)],
        with_x(lambda x: dist.Normal(0.0, 1.0).mask(False)),
        with_x(lambda x: dist.Normal(0.0, x)),
        with_x(lambda x: dist.Normal(0.0, x), obs=torch.tensor(1.0)),
        with_x(lambda x: dist.Normal(x + torch.randn(()), 1.0), obs=torch.tensor(1.0)),
        with_x(lambda x: dist.Bernoulli(x), obs=torch.tensor(1.0)),
    ],
)
def test_a_mistake_in_a_model_names_its_site(model):
    with pytest.raises(ValueError, match="'culprit'"):
        inference.smc(model, seed=0)


def test_an_undefined_density_in_a_corner_of_the_prior_counts_as_impossible():
    model = with_x(lambda x: dist.Normal((x + 1.6).log(), 0.2), obs=torch.tensor(1.0))
    with pytest.warns(UserWarning, match="'culprit' has an undefined density at [56]"):
        posterior = inference.smc(model, runs=RUNS, seed=0)

    def joint(x):
        return dist.Normal(0, 1).log_prob(x) + dist.Normal(1, 0.2).log_prob((x + 1.6).log())

    evidence, mean = on_grid(joint, -1.6, 8)
    assert_matches(posterior, evidence, x=mean)


@pytest.mark.parametrize(
    ("guide", "message"),
    [
        (lambda: pyro.sample("z", dist.Normal(0.0, 1.0)), "'z', which is no latent"),
        (lambda: pyro.sample("y", dist.Normal(0.0, 1.0)), "'y', which is observed"),
        (lambda: pyro.sample("x", dist.Normal(torch.zeros(2), 1.0)), "'x' has shape"),
        (lambda: pyro.sample("x", dist.Exponential(1.0)), "never proposes some values of 'x'"),
        (AutoDelta(pyro.condition(normal_pair, {"y": torch.tensor(2.0)})), "single point"),
        ("guide.safetensors", "must be a function"),
    ],
)
def test_a_guide_that_cannot_serve_is_refused(guide, message):
    with pytest.raises(ValueError, match=message):
        inference.smc(normal_pair, {"y": 2.0}, guide=guide)


@pytest.mark.parametrize(
    "options",
    [
        {"particles": 0},
        {"particles": 10.5},
        {"particles": 10**12},
        {"particles": 10**7, "runs": 100},
        {"runs": -1},
        {"runs": True},
        {"seed": "one"},
        {"device": "nowhere"},
        {"resampling": "best"},
        {"schedule": [0.5, 0.2, 1.0]},
        {"schedule": [0.5]},
        {"schedule": [math.nan, 1.0]},
        {"schedule": 5},
        {"args": torch.ones(3)},
        {"mask": {"x": True}},
        {"mask": {"y": [True, False]}},
    ],
    ids=str,
)
def test_a_bad_option_is_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        inference.smc(normal_pair, {"y": 2.0}, **options)


def test_other_bad_calls():
    with pytest.raises(ValueError, match="calibrate"):
        inference.importance(normal_pair, calibrate=100)
    with pytest.raises(ValueError, match="Scene"):
        inference.score_resample(normal_pair)
    with pytest.raises(ValueError, match=r"Walk\(\)"):
        inference.smc(Walk, [1.0])
    with pytest.raises(ValueError, match="not str"):
        inference.smc("shapes")


def test_the_smallest_runs_work_and_do_not_look_healthy():
    assert not inference.smc(skewed, particles=1, runs=1, seed=0).converged
    assert not inference.smc(skewed, particles=3, runs=1, seed=0).converged
    fixed = inference.smc(normal_pair, {"x": 0.0, "y": 0.0}, seed=0)
    assert fixed.log_evidence == pytest.approx(-math.log(math.tau))
    assert "converged" in repr(fixed)


MEMORY = """
import resource, sys, torch, pyro, pyro.distributions as dist, inference
assert not {"arviz", "matplotlib", "pandas", "numba", "scipy"} & set(sys.modules)
data = torch.randn(3000)
def model():
    x = pyro.sample("x", dist.Normal(0.0, 1.0))
    pyro.sample("y", dist.Normal(x, 20.0).expand([3000]).to_event(1), obs=data)
for particles in (100, 10_000):
    inference.smc(model, particles=particles, runs=2, seed=0)
    print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak memory in Linux's units")
def test_the_import_is_light_and_memory_is_flat_in_the_particles():
    few, many = map(int, subprocess.check_output([sys.executable, "-c", MEMORY]).split())
    assert many - few < 200_000
