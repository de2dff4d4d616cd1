"""Diagnostics, the export to ArviZ, plots, and simulation-based calibration."""

import math
import warnings

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import inference
from inference.diagnostics.posterior import Posterior, pareto_k
from inference.particles.loop import Outcome
from tests.engine.references import Walk, normal_pair

with warnings.catch_warnings():
    warnings.simplefilter("ignore", FutureWarning)
    import arviz


def made(x, log_weights=None, ancestors=None, log_evidence=None):
    """A posterior of one stage, from ``[runs, particles]`` values."""
    log_weights = (torch.zeros_like(x) if log_weights is None else log_weights).double()
    ancestors = torch.arange(x.shape[1]).expand_as(x) if ancestors is None else ancestors
    ess = 1 / log_weights.softmax(1).square().sum(1, keepdim=True)
    evidence = torch.tensor(log_evidence or [0.0] * len(x)).double()[:, None]
    return Posterior({"x": x}, Outcome(log_weights.log_softmax(1), ancestors, ess, evidence))


@pytest.fixture
def normals():
    return torch.randn(2, 1000, generator=torch.Generator().manual_seed(0))


def test_copies_of_five_particles_are_exported_as_five(normals):
    ancestors = torch.arange(5).repeat(2, 200)
    x = normals[0, ancestors]
    posterior = made(x, log_weights=x, ancestors=ancestors)
    with pytest.warns(match="only 5 distinct"):
        data = posterior.to_arviz()
    assert data["diagnostics"]["ancestors"].values.tolist() == [5, 5]
    assert data["diagnostics"]["distinct"].values.tolist() == [5, 5]
    assert data["posterior"].attrs["converged"] == 0
    assert abs(posterior.mean("x") - x.mean()) > 0.2
    assert float(data["posterior"]["x"].mean()) == pytest.approx(
        posterior.mean("x").item(), abs=0.05
    )
    assert float(arviz.ess(data)["x"]) < 50


def test_each_kind_of_trouble_is_a_doubt(normals):
    assert made(normals).converged
    assert "ESS fell" in made(normals, 10 * normals).doubts[0]
    assert "distinct" in made(torch.full((2, 1000), 0.3)).doubts[0]
    assert "disagree about 'x'" in made(normals + torch.tensor([[0.0], [3.0]])).doubts[0]
    assert "between runs" in made(normals, log_evidence=[0.0, 4.0]).doubts[0]
    assert made((normals > 0).float()).converged, "a discrete site has few values by nature"


@pytest.mark.parametrize("shape", [0.2, 0.9])
def test_pareto_k_recovers_a_tails_shape(shape):
    uniform = torch.rand(100_000, generator=torch.Generator().manual_seed(0)).double()
    assert pareto_k(-shape * uniform.log()) == pytest.approx(shape, abs=0.2)


def test_pareto_k_of_equal_and_of_collapsed_weights():
    assert math.isnan(pareto_k(torch.zeros(1000).double()))
    assert pareto_k(-1e3 * torch.arange(1000).double()) == math.inf


@given(st.lists(st.sampled_from([-math.inf, -800.0, -3.0, -1.0, -1e-9, 0.0]), max_size=300))
def test_pareto_k_takes_tied_weights(log_weights):
    assert not pareto_k(torch.tensor([0.0, *log_weights]).double()) < -10


def schools():
    mean = pyro.sample("net/mean", dist.Normal(0.0, 30.0))
    pyro.sample("odd", dist.Bernoulli(0.5))
    with pyro.plate("school", 3):
        effect = pyro.sample("effect", dist.Normal(mean, 1.0))
        pyro.deterministic("gains", effect > 0)
        pyro.sample("y", dist.Normal(effect, 0.5), obs=torch.tensor([1.0, -1.0, 3.0]))


def test_runs_with_different_numbers_of_stages_survive_netcdf(tmp_path):
    posterior = inference.smc(schools, guide="prior", particles=100, runs=8, seed=0)
    stages = posterior.diagnostics.stages
    assert len(set(stages)) > 1
    posterior.to_arviz().to_netcdf(tmp_path / "run.nc", engine="h5netcdf")
    data = arviz.from_netcdf(tmp_path / "run.nc")
    assert data["posterior"]["effect"].dims == ("chain", "draw", "school")
    assert data["stages"]["ess"].notnull().sum("stage").values.tolist() == stages
    assert data["stages"]["beta"].notnull().sum("stage").values.tolist() == stages
    assert data["posterior"].attrs["log_evidence"] == posterior.log_evidence
    np.testing.assert_array_equal(data["particles"]["log_weight"], posterior.outcome.log_weights)
    summary = arviz.summary(data, round_to="none")
    assert summary.loc["net.mean", "mean"] == pytest.approx(
        posterior.mean("net/mean").item(), abs=0.05
    )
    assert summary["r_hat"].max() < 1.15


def test_sites_may_share_a_name_with_arviz_or_with_each_other_after_escaping(tmp_path):
    def model():
        for name in ("draw", "chain", "a/b", "a.b"):
            pyro.sample(name, dist.Normal(0.0, 1.0))

    data = inference.smc(model, particles=50, seed=0).to_arviz()
    assert len(data["posterior"].data_vars) == 4
    data.to_netcdf(tmp_path / "run.nc", engine="h5netcdf")


def test_a_filter_exports_its_steps():
    posterior = inference.smc(Walk(), [0.1, 0.5, -1.0], seed=0)
    np.testing.assert_array_equal(posterior.to_arviz()["filtered"]["x"], posterior.filtered["x"])


def test_draws_follow_the_weights_and_names_stay_text():
    def model():
        pyro.factor("tilt", pyro.sample("<b>$x^$", dist.Normal(0.0, 1.0)))

    posterior = inference.importance(model, seed=0)
    draws = posterior.sample(10_000, seed=0)["<b>$x^$"]
    assert abs(draws.mean() - posterior.mean("<b>$x^$")) < 0.05
    assert posterior.sample()["<b>$x^$"].shape == ()
    assert "<b>" not in posterior._repr_html_()
    with pytest.raises(ValueError, match="no site 'y'"):
        posterior.mean("y")


@pytest.mark.parametrize("program", [(schools, None), (Walk(), [0.1, 0.5, -1.0])])
def test_the_plot_of_stages_shows_each_runs_ess(program, tmp_path):
    posterior = inference.smc(*program, particles=100, runs=2, seed=0)
    figure = posterior.plot_stages(tmp_path / "stages.png")
    (axis,) = (axis for axis in figure.axes if "ESS" in axis.get_title())
    np.testing.assert_allclose(
        [line.get_ydata() for line in axis.lines], posterior.outcome.ess / 100
    )
    assert Image.open(tmp_path / "stages.png").width > 500


def counted(scale=1.0):
    n = pyro.sample("n", dist.Binomial(3, 0.3))
    pyro.sample("y", dist.Normal(n, scale))


def believing(model):
    """A sampler that is exact, for another model."""

    def sampler(program, observation, **options):
        return inference.importance(model, observation, particles=200, runs=1)

    return sampler


def test_ranks_of_a_count_are_uniform_despite_ties(tmp_path):
    ranks = inference.sbc(counted, observe=["y"], trials=300, seed=0, sampler=believing(counted))
    assert ranks.passed and min(ranks.p_values.values()) > 0.05
    assert list(ranks.values) == ["n", "log likelihood"]
    assert ranks.plot(tmp_path / "ranks.png").axes[0].get_title().startswith("n ")


@pytest.mark.parametrize(
    ("scale", "failure"), [(0.3, "n"), (1e3, "log likelihood")], ids=["too sure", "the prior"]
)
def test_a_biased_sampler_fails_calibration(scale, failure):
    sampler = believing(lambda: counted(scale))
    ranks = inference.sbc(counted, observe=["y"], trials=200, seed=0, sampler=sampler)
    assert failure in ranks.failures and "NOT CALIBRATED" in repr(ranks)


def test_uniform_ranks_fail_no_more_often_than_stated():
    torch.manual_seed(0)
    trials = torch.ones(100, dtype=torch.bool)
    failed = [
        not inference.diagnostics.sbc.Ranks({"x": row}, trials).passed
        for row in torch.rand(600, 100)
    ]
    assert sum(failed) <= 12


def test_smc_is_calibrated_on_a_model_with_its_own_data():
    def model(y):
        scale = pyro.sample("scale", dist.LogNormal(0.0, 1.0))
        pyro.sample("y", dist.Normal(0.0, scale), obs=y)

    ranks = inference.sbc(model, args=(torch.zeros(10),), trials=100, particles=100, runs=1, seed=0)
    assert ranks.passed and ranks.converged.all()


def test_calibration_needs_data_that_can_be_simulated():
    with pytest.raises(ValueError, match="has no data"):
        inference.sbc(normal_pair)
    with pytest.raises(ValueError, match="cannot observe 'z'"):
        inference.sbc(normal_pair, observe=["z"])
    with pytest.raises(ValueError, match="'f' is a factor"):
        inference.sbc(lambda: pyro.factor("f", pyro.sample("x", dist.Normal(0.0, 1.0))))
