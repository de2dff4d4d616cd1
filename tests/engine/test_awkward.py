"""Plain models on which a sampler can be wrong in silence."""

import math
from functools import partial

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from pyro.infer.reparam import AutoReparam
from torch import nn

import inference
from benchmarks import convergence_problems as problems
from inference import progress
from inference.models import mixtures, rare
from inference.models.unconstrained import Free
from tests.engine.references import (
    PAIR_EVIDENCE,
    RUNS,
    Hmm,
    assert_matches,
    assert_near,
    normal_pair,
    on_grid,
)

RANDOM = np.random.default_rng(0)
POISSON = problems.counts(1e7, 1.0, RANDOM)
UPSTREAM = problems.switches(1, 1e-5, upstream=True)
PROBLEMS = [
    POISSON,
    problems.offset(1.7e9, RANDOM),
    problems.counts(4.0, 0.001, RANDOM),
    problems.sparse(4, 0.01),
    problems.hierarchy(12, 0.0, True, RANDOM),
    problems.regression(60, 20, 0.1, RANDOM),
    problems.modes(2, 1, (0.01, 0.5), RANDOM),
    problems.switches(1, 1e-5, upstream=False),
    problems.switches(1, 1e-11, upstream=False),
    UPSTREAM,
]


def assert_solved(problem):
    posterior = inference.smc(problem.model, problem.data, particles=300, runs=RUNS, seed=0)
    assert_matches(posterior, problem.log_evidence)
    weights = posterior.weights * RUNS
    errors = (problem.quantity(posterior.values).double() - problem.mean) / problem.sd
    assert_near((weights * errors).sum(1), 0.0, slack=1e-3)
    assert_near((weights * errors.square()).sum(1), 1.0)


@pytest.mark.parametrize("problem", PROBLEMS, ids=lambda problem: problem.name)
def test_the_evidence_mean_and_variance_are_right(problem):
    assert_solved(problem)


def test_a_wrong_density_of_the_fitted_start_would_be_noticed(monkeypatch):
    log_prob = mixtures.Mixture.log_prob
    monkeypatch.setattr(mixtures.Mixture, "log_prob", lambda *given: log_prob(*given) + 0.1)
    with pytest.raises(AssertionError, match="off by"):
        assert_solved(POISSON)


def test_a_rare_value_that_kept_its_boost_would_be_noticed(monkeypatch):
    monkeypatch.setattr(rare.Defensive, "correction", lambda self, value: 0 * value)
    with pytest.raises(AssertionError, match="off by"):
        assert_solved(UPSTREAM)


@pytest.mark.parametrize(
    "family",
    [dist.Normal, dist.LogNormal, dist.Cauchy, dist.Laplace, partial(dist.StudentT, 3.0)]
    + [lambda _, scale, half=half: half(scale) for half in (dist.HalfNormal, dist.HalfCauchy)],
)
def test_a_non_centred_density_is_the_centred_one_at_any_scale(family):
    def site(scale, standard):
        return Free.of(family(torch.tensor(1.0), scale).expand([2]).to_event(1), standard)

    free, scale = torch.tensor([-0.7, 1.3]), torch.tensor(2.0)
    scaling = site(scale, True).scaling
    jacobian = scaling.log_abs_det_jacobian(free, free).sum()
    expected = site(scale, False).log_prob(scaling(free)) + jacobian
    for each in (scale, torch.tensor(1e-20)):
        torch.testing.assert_close(site(each, True).log_prob(free), expected)


def test_a_distribution_that_wraps_a_gamma_keeps_its_own_density():
    class Doubled(dist.TorchDistribution):
        support, arg_constraints = dist.constraints.positive, {}

        def __init__(self):
            self.base_dist = dist.Gamma(3.0, 2.0)
            super().__init__()

        def sample(self, sample_shape=()):
            return 2 * self.base_dist.sample(sample_shape)

        def log_prob(self, value):
            return self.base_dist.log_prob(value / 2) - math.log(2)

    def model():
        pyro.sample("y", dist.Poisson(pyro.sample("x", Doubled())))

    assert_matches(inference.smc(model, {"y": 0}, runs=RUNS, seed=0), math.log(1 / 8), x=1.5)


def test_a_float32_network_runs_in_float64_and_is_left_as_it_was():
    line, x = nn.Linear(1, 1), torch.ones(1)
    nn.init.ones_(line.weight), nn.init.zeros_(line.bias)

    def model():
        pyro.sample("y", dist.Normal(line(pyro.sample("x", dist.Normal(0.0, 1.0)) * x)[0], 1.0))

    posterior = inference.smc(model, {"y": 2.0}, runs=RUNS, seed=0)
    assert_matches(posterior, PAIR_EVIDENCE, x=1.0)
    assert line.weight.dtype == posterior.mean("x").dtype == torch.get_default_dtype()
    assert torch.get_default_dtype() == torch.float32


@pytest.mark.filterwarnings("ignore:the model runs one particle")
def test_a_write_through_a_view_of_a_float32_tensor_is_not_lost():
    table = torch.zeros(2, 2)

    def model():
        table.view(-1)[0] = pyro.sample("x", dist.Normal(0.0, 1.0)).item()
        pyro.sample("y", dist.Normal(table.sum(), 1.0))

    posterior = inference.importance(model, {"y": 2.0}, particles=200, runs=RUNS, seed=0)
    assert_matches(posterior, PAIR_EVIDENCE, x=1.0)


def shifted():
    x = pyro.sample("x", dist.Normal(1.0, 1.0))
    pyro.sample("y", dist.Normal(x - 1, 1.0))


def test_a_reparameterised_model_takes_observations_and_keeps_its_sites():
    with pyro.get_param_store().scope():
        posterior = inference.smc(AutoReparam()(shifted), {"y": 2.0}, runs=RUNS, seed=0)
    assert_matches(posterior, PAIR_EVIDENCE, x=2.0)


def test_an_unconditioned_model_gives_the_prior():
    def model():
        x = pyro.deterministic("twice", 2 * pyro.sample("x", dist.Normal(0.0, 1.0)))
        pyro.sample("y", dist.Normal(x, 1.0), obs=torch.full((3,), 5.0))

    posterior = inference.smc(poutine.uncondition(model), runs=RUNS, seed=0)
    assert_matches(posterior, 0.0, x=0.0, twice=0.0, y=torch.zeros(3))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("duration", [None, 5])
def test_a_discrete_hmm_is_vectorised(duration):
    ys, chain = torch.tensor([0.4, -1.3, 2.0, 2.6, 0.8]), Hmm()

    def hmm(shift):
        seen = dist.Normal(chain.means + shift[..., None, None], 1.0)
        moves = (chain.moves + 0.01).log()
        return dist.DiscreteHMM(chain.first.log(), moves, seen, duration=duration)

    def model():
        pyro.sample("y", hmm(pyro.sample("shift", dist.Normal(0.0, 1.0))), obs=ys)

    evidence, mean = on_grid(
        lambda shift: dist.Normal(0, 1).log_prob(shift) + hmm(shift.float()).log_prob(ys), -6, 6
    )
    assert_matches(inference.smc(model, runs=RUNS, seed=0), evidence, shift=mean)


def test_a_loop_over_particles_is_announced():
    def model():
        pyro.sample("y", dist.Normal(math.sin(pyro.sample("x", dist.Normal(0.0, 1.0))), 1.0))

    with pytest.warns(UserWarning, match="one particle at a time"):
        inference.importance(model, {"y": 0.0}, particles=10, seed=0)


def test_only_slow_work_shows_a_bar(monkeypatch, capsys):
    monkeypatch.setattr(progress, "DELAY", 1000.0)
    inference.smc(normal_pair, {"y": 2.0}, seed=0)
    assert not capsys.readouterr().err
    monkeypatch.setattr(progress, "DELAY", 0.0)
    inference.smc(normal_pair, {"y": 2.0}, seed=0)
    assert "smc" in capsys.readouterr().err
