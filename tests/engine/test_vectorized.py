"""A program for one particle means the same on many."""

import math

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from scipy import stats

import inference
from programs.densities import log_density
from programs.vectorized import Vectorized
from renderers.batching import Rowwise

CPU = torch.device("cpu")


def three(a):
    return torch.stack([a, 2 * a, a + 1])


FAMILIES = {
    "Normal": lambda a: dist.Normal(a, 2.0).expand([2]).to_event(1),
    "Beta": lambda a: dist.Beta(a, 2.0),
    "Gamma": lambda a: dist.Gamma(a, 2.0).expand([2]),
    "Exponential": dist.Exponential,
    "HalfCauchy": dist.HalfCauchy,
    "LogNormal": lambda a: dist.LogNormal(a, 1.0),
    "StudentT": lambda a: dist.StudentT(3.0, a),
    "Laplace": lambda a: dist.Laplace(a, 1.0),
    "VonMises": lambda a: dist.VonMises(a, 2.0),
    "Weibull": lambda a: dist.Weibull(a, 2.0),
    "Dirichlet": lambda a: dist.Dirichlet(three(a)),
    "MultivariateNormal": lambda a: dist.MultivariateNormal(three(a), a * torch.eye(3)),
    "LKJCholesky": lambda a: dist.LKJCholesky(3, a),
    "Poisson": dist.Poisson,
    "Geometric": lambda a: dist.Geometric(a / 6),
    "Binomial": lambda a: dist.Binomial(5, a / 6),
    "Bernoulli": lambda a: dist.Bernoulli(a / 6),
    "Bernoulli logits": lambda a: dist.Bernoulli(logits=a - 2),
    "Categorical": lambda a: dist.Categorical(three(a)),
    "Categorical logits": lambda a: dist.Categorical(logits=three(a) / 4),
    "OneHotCategorical": lambda a: dist.OneHotCategorical(three(a)),
    "Multinomial": lambda a: dist.Multinomial(4, three(a)),
    "NegativeBinomial": lambda a: dist.NegativeBinomial(3, a / 6),
    "OrderedLogistic": lambda a: dist.OrderedLogistic(a, torch.tensor([1.0, 3.0])),
}


@pytest.mark.parametrize("family", FAMILIES)
def test_a_dependent_site_is_drawn_and_scored_as_pyro_does_without_a_loop(family):
    def model():
        pyro.sample("x", FAMILIES[family](0.8 + 4 * pyro.sample("high", dist.Bernoulli(0.5))))

    torch.manual_seed(0)
    program = Vectorized(model, CPU)
    run = program.sample(2000)
    assert not program.mappers["draw"].loops
    sites = program.layout.unpack(run.values)
    for high in (0.0, 1.0):
        fn, rows = FAMILIES[family](torch.tensor(0.8 + 4 * high)), sites.high == high
        expected = fn.log_prob(sites.x[rows]).reshape(int(rows.sum()), -1).sum(1)
        torch.testing.assert_close(run.log_probs[rows, 1].float(), expected, atol=1e-4, rtol=1e-4)
        drawn, fresh = (v.reshape(len(v), -1)[:, -1] for v in (sites.x[rows], fn.sample((1000,))))
        assert stats.ks_2samp(drawn, fresh, method="asymp").pvalue > 1e-4


def winding():
    k = pyro.sample("k", dist.Categorical(torch.tensor([0.2, 0.3, 0.5])))
    x = pyro.sample("x", dist.Normal([-1.0, 0.0, 2.0][k], 1.0))
    path = torch.zeros(2)
    path[1] = pyro.sample("z", dist.Gamma(2.0, 1.0) if x > 0 else dist.Normal(x, 1.0))
    with poutine.scale(scale=0.5):
        pyro.sample("y", dist.Normal(path, 1.0).to_event(1), obs=torch.ones(2))


def test_branches_and_writes_score_as_a_pyro_trace_does():
    torch.manual_seed(0)
    program = Vectorized(winding, CPU)
    run = program.sample(6000)
    assert not program.mappers["draw"].loops
    sites = program.layout.unpack(run.values)
    assert abs(sites.x.mean() - 0.8) < 5 * sites.x.std() / math.sqrt(6000)
    for row in range(20):
        data = {name: sites[name][row] for name in sites}
        expected = poutine.trace(poutine.condition(winding, data)).get_trace().log_prob_sum()
        assert abs(run.log_prior[row] + run.log_likelihoods[row, 0] - expected) < 1e-4


@pytest.mark.parametrize("chunk", [1, 7])
def test_chunks_give_the_same_weights(chunk):
    program = Vectorized(winding, CPU)
    values = program.sample(20).values
    whole = program.run(values)
    program.chunk = chunk
    pieces = program.run(values)
    torch.testing.assert_close(pieces.log_probs, whole.log_probs, atol=1e-6, rtol=0)
    torch.testing.assert_close(pieces.log_likelihoods, whole.log_likelihoods, atol=1e-6, rtol=0)


def test_drawing_fills_only_the_gaps_and_clamping_enters_the_support():
    def model():
        pyro.sample("x", dist.Uniform(0.0, pyro.sample("top", dist.Uniform(1.0, 2.0))))

    program = Vectorized(model, CPU)
    filled = program.run(torch.tensor([[1.5, math.nan], [math.nan, 0.25]]), mode="draw")
    assert filled.values.diagonal().tolist() == [1.5, 0.25] and filled.log_prior.isfinite().all()
    outside = torch.tensor([[3.0, 2.5]])
    assert program.run(outside).log_prior == -math.inf
    assert program.run(outside, mode="clamp").log_prior.isfinite()


@pytest.mark.parametrize(
    ("fn", "value"),
    [
        (dist.Exponential(1.0), -2.0),
        (dist.Beta(2.0, 2.0), 1.5),
        (dist.Categorical(torch.ones(3)), 1.5),
        (dist.Categorical(torch.ones(3)), 3.0),
        (dist.Bernoulli(0.5), 0.5),
        (dist.Dirichlet(torch.ones(2)), [0.5, 0.6]),
    ],
)
def test_a_value_outside_the_support_is_impossible(fn, value):
    with pyro.validation_enabled(False):
        assert log_density(fn, torch.tensor(value))[0] == -math.inf


def test_a_long_simplex_is_not_lost_to_rounding():
    def model():
        pyro.sample("p", dist.Dirichlet(torch.ones(3000)))

    assert inference.importance(model, particles=100, seed=0).ess == pytest.approx(100)


def test_each_path_has_its_own_gradient():
    x = torch.tensor([4.0, -3.0, 9.0], requires_grad=True)
    Rowwise(lambda x: x.sqrt() if x > 0 else x * x)(x).sum().backward()
    torch.testing.assert_close(x.grad, torch.tensor([0.25, -6.0, 1 / 6]))


def test_one_singular_matrix_does_not_stop_the_other_rows():
    roots = Rowwise(lambda x: torch.linalg.cholesky(x * torch.eye(2))[0, 0])
    assert roots(torch.tensor([4.0, -1.0, 9.0])).nan_to_num(-7).tolist() == [2, -7, 3]
