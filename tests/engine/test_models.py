"""Plain Pyro models against exact answers."""

import math

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from pyro.infer.autoguide import AutoMultivariateNormal, AutoNormal

import inference
from inference.models import unconstrained
from inference.models.collapsing import Labels
from inference.particles.tempering import Tempering
from tests.engine.references import (
    PAIR_EVIDENCE,
    RUNS,
    Hmm,
    assert_matches,
    assert_near,
    normal_pair,
    on_grid,
)

COUNTS = torch.tensor([3.0, 7.0, 4.0, 6.0, 5.0, 9.0])


def smc(model, observation=None, particles=400, **options):
    return inference.smc(model, observation, particles=particles, runs=RUNS, seed=0, **options)


def gamma_poisson():
    rate = pyro.sample("rate", dist.Gamma(1.5, 0.1))
    with pyro.plate("days", len(COUNTS)):
        pyro.sample("count", dist.Poisson(rate), obs=COUNTS)


def gamma_poisson_answer():
    shape, rate = 1.5 + float(COUNTS.sum()), 0.1 + len(COUNTS)
    total = 1.5 * math.log(0.1) - math.lgamma(1.5) + math.lgamma(shape) - shape * math.log(rate)
    return total - float((COUNTS + 1).lgamma().sum()), shape / rate


@pytest.mark.parametrize("resampling", ["systematic", "stratified", "residual", "multinomial"])
def test_gamma_poisson(resampling):
    evidence, mean = gamma_poisson_answer()
    assert_matches(smc(gamma_poisson, resampling=resampling), evidence, rate=mean)


def test_a_missing_jacobian_would_be_noticed(monkeypatch):
    log_prob = unconstrained._LogGamma.log_prob
    monkeypatch.setattr(unconstrained._LogGamma, "log_prob", lambda fn, x: log_prob(fn, x) - x)
    evidence, mean = gamma_poisson_answer()
    with pytest.raises(AssertionError, match="off by"):
        assert_matches(smc(gamma_poisson), evidence, rate=mean)


def test_a_wrong_weight_would_be_noticed(monkeypatch):
    reweight = Tempering.reweight
    monkeypatch.setattr(Tempering, "reweight", lambda *given: 0.98 * reweight(*given))
    with pytest.raises(AssertionError, match="off by"):
        assert_matches(smc(gamma_poisson), gamma_poisson_answer()[0])


def test_beta_binomial():
    def model():
        pyro.sample("heads", dist.Binomial(200, pyro.sample("p", dist.Beta(2.0, 5.0))))

    evidence = dist.BetaBinomial(2.0, 5.0, 200).log_prob(torch.tensor(150.0))
    assert_matches(smc(model, {"heads": 150}), evidence, p=152 / 207)


def test_dirichlet_multinomial():
    prior, counts = torch.tensor([1.0, 2.0, 0.7]), torch.tensor([30.0, 2.0, 18.0])

    def model():
        pyro.sample("n", dist.Multinomial(50, pyro.sample("p", dist.Dirichlet(prior))), obs=counts)

    evidence = dist.DirichletMultinomial(prior, 50).log_prob(counts)
    assert_matches(smc(model), evidence, p=(prior + counts) / 53.7)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_linear_regression(dtype):
    generator = torch.Generator().manual_seed(0)
    x = (torch.randn(20, 4, generator=generator) + 2).to(dtype)
    y = x @ x.new_tensor([1, -2, 0.5, 0]) + 0.5 * torch.randn(20, generator=generator)

    def model(x, *, noise):
        w = pyro.sample("w", dist.Normal(x.new_zeros(4), 2.0).to_event(1))
        with pyro.plate("rows", len(x)):
            pyro.sample("y", dist.Normal(x @ w, noise))

    covariance = 4 * x @ x.T + 0.25 * torch.eye(20)
    evidence = dist.MultivariateNormal(x.new_zeros(20), covariance).log_prob(y)
    posterior = smc(model, {"y": y.numpy()}, args=(x,), kwargs={"noise": 0.5})
    assert_matches(posterior, evidence, w=4 * x.T @ torch.linalg.solve(covariance, y))
    assert posterior.mean("w").dtype == dtype


def test_a_regression_whose_noise_is_unknown_follows_its_funnel():
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(30, 2, generator=generator)
    y, prior = x.sum(1) + 0.05 * torch.randn(30, generator=generator), dist.Exponential(1.0)

    def model():
        w = pyro.sample("w", dist.Normal(torch.zeros(2), 10.0).to_event(1))
        pyro.sample("y", dist.Normal(x @ w, pyro.sample("noise", prior)).to_event(1), obs=y)

    variances, axes = torch.linalg.eigh(100 * x.double() @ x.double().T)

    def joint(noise):
        marginal = dist.Normal(0.0, (variances + noise[:, None] ** 2).sqrt())
        return prior.log_prob(noise) + marginal.log_prob(y.double() @ axes).sum(1)

    evidence, mean = on_grid(joint, 0.01, 1)
    assert_matches(smc(model), evidence, noise=mean)


def test_sixty_dimensions_do_not_inflate_the_evidence():
    y = torch.linspace(-1, 1, 60)

    def model():
        x = pyro.sample("x", dist.Normal(0.0, 1.0).expand([60]).to_event(1))
        pyro.sample("y", dist.Normal(x, 0.5).to_event(1), obs=y)

    truth = dist.Normal(0.0, 1.25**0.5).log_prob(y).sum()
    assert abs(inference.smc(model, particles=500, seed=0).log_evidence - truth) < 0.6


def test_two_modes_of_unequal_width_keep_their_shares():
    modes = dist.Normal(torch.tensor([-4.0, 3.0]), torch.tensor([0.05, 0.3]))
    mixture = dist.MixtureSameFamily(dist.Categorical(torch.tensor([0.3, 0.7])), modes)
    prior = dist.Normal(0.0, 5.0)

    def model():
        pyro.factor("modes", mixture.log_prob(pyro.sample("x", prior)))

    evidence, mean = on_grid(lambda x: prior.log_prob(x) + mixture.log_prob(x), -8, 8)
    assert_matches(smc(model), evidence, x=mean)


def test_code_for_one_particle_keeps_its_meaning():
    def model():
        with pyro.plate("parts", 3):
            w = pyro.sample("w", dist.Normal(0.0, 1.0))
        pyro.sample("y", dist.Normal(pyro.deterministic("sum", w.sum()), 1.0), obs=3.0)

    evidence = dist.Normal(0.0, 2.0).log_prob(torch.tensor(3.0))
    assert_matches(smc(model), evidence, w=0.75, sum=2.25)


def test_branches_on_discrete_and_continuous_values():
    def model():
        wide = pyro.sample("wide", dist.Bernoulli(0.3))
        x = pyro.sample("x", dist.Normal(0.0, 3.0) if wide else dist.Normal(-1.0, 1.0))
        pyro.sample("y", dist.Normal(x.sqrt() if x > 0 else x, 0.1), obs=torch.tensor(1.2))

    def joint(x):
        priors = [
            0.3 * dist.Normal(0, 3).log_prob(x).exp(),
            0.7 * dist.Normal(-1, 1).log_prob(x).exp(),
        ]
        mean = x.abs().sqrt().where(x > 0, x)
        return sum(priors).log() + dist.Normal(mean, 0.1).log_prob(torch.tensor(1.2))

    evidence, mean = on_grid(joint, -5, 10)
    assert_matches(smc(model), evidence, x=mean)


def test_a_black_box_that_needs_python_numbers():
    def model():
        x = pyro.sample("x", dist.Normal(0.0, 1.0))
        pyro.sample("y", dist.Normal(math.sinh(x), 0.5), obs=torch.tensor(1.5))

    def joint(x):
        return dist.Normal(0, 1).log_prob(x) + dist.Normal(1.5, 0.5).log_prob(x.sinh())

    evidence, mean = on_grid(joint, -5, 5)
    assert_matches(smc(model, particles=40), evidence, x=mean)


def test_a_support_that_follows_another_site():
    def model():
        top = pyro.sample("top", dist.Uniform(0.0, 10.0))
        x = pyro.sample("x", dist.Uniform(0.0, top))
        pyro.sample("y", dist.Normal(x, 0.1), obs=torch.tensor(4.0))

    def joint(top):
        return (dist.Normal(4.0, 0.1).cdf(top) / top / 10).log()

    evidence, mean = on_grid(joint, 3, 10)
    assert_matches(smc(model), evidence, top=mean)


def test_an_angle_wraps():
    def model():
        angle = pyro.sample("angle", dist.VonMises(0.0, 0.5))
        pyro.sample("y", dist.VonMises(angle, 60.0), obs=torch.tensor(3.1))

    def joint(x):
        return dist.VonMises(0.0, 0.5).log_prob(x) + dist.VonMises(3.1, 60.0).log_prob(x)

    evidence, mean = on_grid(joint, -math.pi, math.pi)
    assert_matches(smc(model), evidence, angle=mean)


def test_an_integer_far_in_its_priors_tail():
    def model():
        pyro.sample("y", dist.Normal(pyro.sample("n", dist.Poisson(400.0)), 1.0), obs=480.0)

    n = torch.arange(800.0)
    joint = dist.Poisson(400.0).log_prob(n) + dist.Normal(480.0, 1.0).log_prob(n)
    assert_matches(smc(model), joint.logsumexp(0), n=joint.softmax(0) @ n)


@pytest.mark.parametrize("summed_out", [True, False])
def test_a_mixture_with_plated_labels_and_a_continuous_mean(summed_out, monkeypatch):
    y = torch.tensor([-0.3, 2.4, 0.2, 3.1, 2.8, 1.4, -0.8, 3.3, 2.2, 0.1])

    def model():
        shift = pyro.sample("shift", dist.Normal(0.0, 3.0))
        with pyro.plate("points", len(y)):
            z = pyro.sample("z", dist.Bernoulli(0.4))
            pyro.sample("y", dist.Normal(pyro.deterministic("mean", z * shift), 0.6))

    def parts(shift):
        off, on = (dist.Normal(mean, 0.6).log_prob(y).exp() for mean in (0.0, shift[:, None]))
        return 0.6 * off + 0.4 * on, 0.4 * on

    def joint(shift):
        return dist.Normal(0, 3).log_prob(shift) + parts(shift)[0].log().sum(1)

    found, find = [], Labels.find
    monkeypatch.setattr(
        Labels, "find", lambda *given: found.append(find(*given)) or [None, found[-1]][summed_out]
    )
    posterior, (evidence, mean) = smc(model, {"y": y}), on_grid(joint, -10, 10)
    grid = torch.linspace(-10, 10, 2001).double()
    assert found[0].readers == ["z", "y"]
    assert_matches(
        posterior, evidence, shift=mean, z=joint(grid).softmax(0) @ torch.div(*parts(grid)[::-1])
    )
    assert posterior.values["mean"].equal(
        posterior.values["z"] * posterior.values["shift"][..., None]
    )


def test_a_latent_delta_follows_what_it_is_computed_from():
    def model():
        twice = pyro.sample("twice", dist.Delta(2 * pyro.sample("x", dist.Normal(0.0, 1.0))))
        pyro.sample("y", dist.Normal(twice, 0.001), obs=torch.tensor(1.0))

    assert_matches(smc(model), dist.Normal(0.0, 2.0).log_prob(torch.tensor(1.0)), x=0.5, twice=1.0)


def test_plated_labels_that_act_together():
    def model():
        with pyro.plate("switches", 8):
            on = pyro.sample("on", dist.Bernoulli(0.2))
            pyro.sample("y", dist.Normal(on.cumsum(0), 0.7), obs=torch.arange(8) // 2)

    truth = inference.exact(model)
    assert_matches(smc(model), truth.log_evidence, on=truth.mean("on"))


def test_an_hmm_as_a_plain_model():
    hmm, ys = Hmm(), torch.tensor([-1.2, 0.3, 2.2, 1.7, -0.5])
    evidence, _, smoothed = hmm.forward_backward(ys)
    assert_matches(
        smc(hmm.whole, args=(ys,)), evidence, z2=smoothed[2] @ torch.arange(3.0).double()
    )


def test_a_saturated_sigmoid_is_not_an_impossibility():
    x = torch.tensor([-900.0, -300.0, 200.0, 700.0, 400.0, -500.0])
    y = torch.tensor([0.0, 1.0, 0.0, 1.0, 1.0, 0.0])

    def model():
        w = pyro.sample("w", dist.Normal(0.0, 100.0))
        pyro.sample("y", dist.Bernoulli((w * x).sigmoid()).to_event(1), obs=y)

    assert inference.smc(model, particles=200, seed=0).mean("w").abs() < 100


def test_the_evidence_is_unbiased_under_a_fixed_schedule():
    evidence = gamma_poisson_answer()[0]
    posterior = inference.smc(
        gamma_poisson, particles=4, runs=6000, seed=0, schedule=[0.05, 0.3, 1]
    )
    errors = posterior.outcome.log_evidence - evidence
    assert errors.mean() < -0.2, "so few particles must show the logarithm's own bias"
    assert_near(errors.exp(), 1.0)
    assert errors.exp().std() / math.sqrt(6000) < 0.02


def narrow_guide():
    pyro.sample("x", dist.Normal(-1.0, 0.4))


@pytest.mark.parametrize("kind", [None, AutoNormal, AutoMultivariateNormal])
def test_a_poor_guide_changes_nothing_but_the_path(kind):
    pyro.clear_param_store()
    if kind is None:
        assert_matches(smc(normal_pair, {"y": 2.0}, guide=narrow_guide), PAIR_EVIDENCE, x=1.0)
    else:
        evidence, mean = gamma_poisson_answer()
        assert_matches(
            smc(gamma_poisson, guide=kind(gamma_poisson, init_scale=1.0)), evidence, rate=mean
        )


def masked_by_handler(y, seen):
    x = pyro.sample("x", dist.Normal(0.0, 1.0))
    with pyro.plate("rows", 3), poutine.mask(mask=seen):
        pyro.sample("y", dist.LogNormal(x, 0.1), obs=y)


def masked_by_distribution(y, seen):
    x = pyro.sample("x", dist.Normal(0.0, 1.0))
    pyro.sample("y", dist.LogNormal(x, 0.1).expand([3]).mask(seen).to_event(1), obs=y)


def not_masked(y, seen):
    x = pyro.sample("x", dist.Normal(0.0, 1.0))
    pyro.sample("y", dist.LogNormal(x, 0.1).expand([3]), obs=y)


@pytest.mark.parametrize("gap", [math.nan, -1.0])
@pytest.mark.parametrize("model", [masked_by_handler, masked_by_distribution, not_masked])
def test_masked_observations_add_nothing(model, gap):
    y, seen = torch.tensor([gap, 2.0, gap]), torch.tensor([False, True, False])
    posterior = smc(model, args=(y, seen), mask={"y": seen} if model is not_masked else None)
    evidence = dist.LogNormal(0.0, 1.01**0.5).log_prob(y[1])
    assert_matches(posterior, evidence, x=math.log(2) / 1.01)


def test_an_observed_number_may_follow_a_branch():
    def model():
        x = pyro.sample("x", dist.Normal(0.0, 1.0))
        pyro.sample("positive", dist.Bernoulli(0.9), obs=1 if x > 0 else 0)

    assert_matches(smc(model), math.log(0.5), x=0.8 * math.sqrt(2 / math.pi))


def test_an_observed_label_can_be_an_index():
    def model():
        k = pyro.sample("k", dist.Categorical(torch.tensor([0.2, 0.8])))
        pyro.sample("x", dist.Normal(torch.tensor([-5.0, 5.0])[k], 1.0))

    assert_matches(smc(model, {"k": 0}), math.log(0.2), x=-5.0)
