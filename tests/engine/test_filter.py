"""Models with init and step."""

import math

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch

import inference
from tests.engine.references import RUNS, Hmm, Walk, assert_matches, assert_near, kalman

YS = [0.4, -1.3, -2.0, -0.2, 1.9, 2.6, 0.8, 1.1, -0.6, 0.3, 2.2, 1.5]


class Ahead:
    """Proposes near the observation, and leaves the start to the prior."""

    def init(self, state):
        pass

    def step(self, state, y):
        pyro.sample("x", dist.Normal(0.2 * state["x"] + 0.7 * y, 0.6))


@pytest.mark.parametrize("guide", [None, Ahead()])
@pytest.mark.parametrize("resampling", ["systematic", "stratified", "residual", "multinomial"])
def test_a_kalman_filter(guide, resampling):
    means, terms = kalman(YS)
    posterior = inference.smc(Walk(), YS, guide=guide, runs=RUNS, seed=0, resampling=resampling)
    assert_matches(posterior, terms.sum(), x=means[-1])
    assert_near(posterior.outcome.log_increments, terms)
    assert posterior.log_increments.sum() == pytest.approx(posterior.log_evidence)
    assert (posterior.filtered["x"] - means).abs().max() < 0.04  # 5 errors of a mean of 3,000


def test_a_guides_density_left_out_would_be_noticed():
    class Drawn(Walk):
        def step(self, state, y):
            state["x"] = dist.Normal(0.2 * state["x"] + 0.7 * y, 0.6).sample()
            pyro.sample("y", dist.Normal(state["x"], 0.5), obs=y)

    with pytest.raises(AssertionError, match="off by"):
        assert_matches(inference.smc(Drawn(), YS, runs=RUNS, seed=0), kalman(YS)[1].sum())


def test_an_hmm():
    evidence, filtered, _ = Hmm().forward_backward(torch.tensor(YS))
    means = filtered @ torch.arange(3.0).double()
    posterior = inference.smc(Hmm(), torch.tensor(YS), runs=RUNS, seed=0)
    assert_matches(posterior, evidence, z=means[-1])
    assert (posterior.filtered["z"] - means).abs().max() < 0.07


def test_the_evidence_is_unbiased_with_a_handful_of_particles():
    posterior = inference.smc(Walk(), YS[:4], particles=8, runs=10_000, seed=0)
    errors = posterior.outcome.log_evidence - kalman(YS[:4])[1].sum()
    assert errors.mean() < -0.5
    assert_near(errors.exp(), 1.0)


def test_importance_sampling_never_resamples():
    posterior = inference.importance(Walk(), YS[:2], runs=RUNS, seed=0)
    assert posterior.outcome.ancestors.equal(torch.arange(1000).expand(RUNS, -1))
    assert_matches(posterior, kalman(YS[:2])[1].sum())


def test_none_is_a_missing_observation():
    ys = [0.4, None, None, 2.0]
    means, terms = kalman(ys)
    assert_matches(inference.smc(Walk(), ys, runs=RUNS, seed=0), terms.sum(), x=means[-1])


def test_any_kind_of_sequence_gives_the_same_answer():
    import pandas

    kinds = [list, np.array, torch.tensor, iter, pandas.Series, lambda ys: [(y,) for y in ys]]
    ys = torch.tensor(YS).tolist()  # numbers that float32 holds
    assert len({inference.smc(Walk(), kind(ys), seed=0).log_evidence for kind in kinds}) == 1
    assert inference.smc(Walk(), [], seed=0).log_evidence == 0


def test_all_keys_follow_the_same_ancestor():
    class Several(Walk):
        def init(self, state):
            super().init(state)
            state["index"] = torch.arange(state.particles)
            state["origin"] = state["index"].double()[:, None].expand(-1, 2)

        def step(self, state, y):
            state["before"] = -state["x"]
            state["move"] = pyro.sample("move", dist.Normal(0.0, 1.0))
            state["x"] = state["x"] + state["move"]
            state["copy"] = state["x"].clone()
            pyro.sample("y", dist.Normal(state["x"], 0.5), obs=y)

    posterior = inference.smc(Several(), [*YS, None], particles=200, runs=3, seed=0)
    values = posterior.values
    assert max(posterior.diagnostics.ancestors) < 100
    assert values["index"].equal(posterior.outcome.ancestors + 200 * torch.arange(3)[:, None])
    assert values["origin"][..., 1].equal(values["index"].double())
    assert values["copy"].allclose(values["move"] - values["before"], atol=1e-5)


class Herd:
    """Two walks in a plate that first appears in ``step``. It keeps a log of its calls."""

    def __init__(self):
        self.calls = []

    def init(self, state, spread):
        self.calls.append("init")
        state["bias"] = pyro.sample("bias", dist.Normal(0.0, spread))

    def step(self, state, time, y):
        self.calls.append(time)
        with pyro.plate("animals", 2):
            x = pyro.sample(f"x{time}", dist.Normal(state["bias"], 1.0))
            pyro.sample(f"y{time}", dist.Normal(x, 1.0), obs=y)


@pytest.mark.parametrize("nesting", [None, 1, 2])
def test_plates_arguments_and_one_call_for_each_step(nesting):
    ys, model = torch.tensor([[1.0, 2.0], [0.5, 1.5], [2.5, 0.0]]), Herd()
    if nesting:
        model.max_plate_nesting = nesting
    posterior = inference.smc(model, enumerate(ys), args=(2.0,), runs=RUNS, seed=0)
    evidence = dist.MultivariateNormal(torch.zeros(6), 4 + 2 * torch.eye(6)).log_prob(ys.flatten())
    assert_matches(posterior, evidence, bias=4 * ys.sum() / 26)
    assert model.calls == ["init", 0, 1, 2]


class Bounded(Walk):
    def step(self, state, y):
        state["x"] = pyro.sample("x", dist.Normal(state["x"], 1.0))
        state["root"] = (1 - (state["x"] - y).square()).sqrt()  # NaN where it is impossible
        pyro.sample("y", dist.Uniform(state["x"] - 1, state["x"] + 1), obs=y)


def test_impossible_particles_count_and_leave_no_nan():
    posterior = inference.smc(Bounded(), [1.0], runs=RUNS, seed=0)
    assert_matches(posterior, math.log(math.erf(1) / 4))
    assert posterior.filtered["x"].isfinite().all() and posterior.mean("root").isfinite()


@pytest.mark.parametrize(
    ("model", "ys", "message"),
    [
        (Walk(), [0.0, 1.0, math.nan], "stage 2.*'y' has NaN"),
        (Walk(), np.ma.array([0.0, 1.0], mask=[0, 1]), "stage 1.*'y' has NaN"),
        (Bounded(), [0.0, math.nan], "stage 1.*'y' has NaN"),
        (Bounded(), [0.0, 1.0, 1e3], "zero weight at stage 2.*'y'"),
        (Walk(), [[0.0, 1.0]], r"'y' has shape \(2,\)"),
        (Walk(), np.zeros((3, 2000)), r"'y' has shape \(2000,\)"),
        (Walk(), {"y": [1.0]}, "takes a sequence"),
        (Walk(), None, "takes a sequence"),
    ],
)
def test_a_bad_sequence_is_named(model, ys, message):
    with pytest.raises(ValueError, match=message):
        inference.smc(model, ys, seed=0)


def test_a_wrong_shape_in_a_plate_is_named():
    with pytest.raises(ValueError, match=r"'y0' has shape \(3,\)"):
        inference.smc(Herd(), [(0, [1.0, 2.0, 3.0])], args=(1.0,))


def test_a_guide_with_another_site_is_refused():
    class Stray(Ahead):
        def step(self, state, y):
            pyro.sample("z", dist.Normal(0.0, 1.0))

    with pytest.raises(ValueError, match="'z'"):
        inference.smc(Walk(), YS, guide=Stray())


def test_a_static_parameter_that_the_data_ignore_keeps_its_prior():
    class Static(Walk):
        def init(self, state):
            super().init(state)
            state["constant"] = torch.full_like(state["x"], 0.5)
            state["unused"] = pyro.sample("unused", dist.Normal(0.0, 1.0))

    posterior = inference.smc(Static(), YS * 5, seed=0)
    assert posterior.converged, posterior.doubts
    assert posterior.mean("unused") == pytest.approx(0.0, abs=0.25)  # 5 errors at 400 draws
    assert posterior.sd("unused") == pytest.approx(1.0, abs=0.2)
