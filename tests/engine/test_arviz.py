"""ArviZ's usual calls on an exported posterior. They run on 0.23 and on 1.x."""

import math
import pickle

import arviz
import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from matplotlib import pyplot

import inference
from inference.diagnostics import arviz as export
from tests.engine.references import Walk, normal_pair

OLD = arviz.__version__.startswith("0.")
YS = 1 + torch.randn(12, generator=torch.Generator().manual_seed(0))


def model(ys=None, noise=1.0):
    mean = pyro.sample("mean", dist.Normal(0.0, 3.0))
    pyro.sample("unused", dist.Normal(torch.zeros(2), 1.0).to_event(1))
    with pyro.plate("a/b", len(YS)):
        pyro.sample("y", dist.Normal(mean, noise), obs=ys)


def elpd(data):
    result = arviz.loo(data)
    return float(result.elpd_loo if OLD else result.elpd)


def exact_elpd(covariance, ys):
    """Each point's Gaussian density given all the others."""
    precision = torch.linalg.inv(covariance)
    own = precision.diag()
    return float(dist.Normal(0.0, own.rsqrt()).log_prob(precision @ ys / own).sum())


@pytest.fixture(scope="module")
def posterior():
    return inference.smc(model, args=(YS,), seed=0)


@pytest.mark.parametrize("call", [{"args": (YS,)}, {"observation": {"y": YS}}], ids=["obs", "dict"])
def test_loo_and_the_predictive_are_the_exact_ones(call):
    data = inference.smc(model, seed=0, **call).to_arviz()
    assert elpd(data) == pytest.approx(exact_elpd(9 + torch.eye(12), YS), abs=0.15)
    np.testing.assert_array_equal(data["observed_data"]["y"], YS)
    new, variance = data["posterior_predictive"]["y"], 1 / (12 + 1 / 9)
    assert new.dims == ("chain", "draw", "a.b")
    assert float(new.mean()) == pytest.approx(variance * float(YS.sum()), abs=0.04)
    assert float(new.std()) == pytest.approx(math.sqrt(1 + variance), abs=0.03)


def test_summary_compare_and_plot_ppc_after_netcdf(posterior, tmp_path):
    posterior.to_arviz().to_netcdf(tmp_path / "run.nc", engine="h5netcdf")
    data = arviz.from_netcdf(tmp_path / "run.nc")
    summary = arviz.summary(data, round_to="none")
    assert summary.loc["mean", "mean"] == pytest.approx(float(posterior.mean("mean")), abs=0.02)
    loose = inference.smc(model, args=(YS, 5.0), seed=0).to_arviz()
    assert list(arviz.compare({"loose": loose, "true": data}).index) == ["true", "loose"]
    if OLD:
        arviz.plot_ppc(data, num_pp_samples=5)
    else:
        arviz.plot_ppc_dist(data, num_samples=5)
    assert len(pyplot.gcf().axes[0].lines) > 5
    pyplot.close("all")


def test_coords_dims_and_the_prior(posterior):
    assert not hasattr(posterior.to_arviz(), "prior")
    coords = {"side": ["left", "right"], "a/b": range(2000, 2012)}
    data = posterior.to_arviz(coords=coords, dims={"unused": ["side"]}, prior=True)
    assert "unused[left]" in arviz.summary(data).index
    assert float(data["observed_data"]["y"].sel({"a.b": 2001})) == YS[1]
    assert float(data["prior"]["mean"].std()) == pytest.approx(3.0, rel=0.12)
    assert float(data["prior_predictive"]["y"].std()) == pytest.approx(math.sqrt(10), rel=0.12)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"coords": {"a/b": [1, 2]}}, "2 coords for 'a/b', of 12"),
        ({"coords": {"c": [1]}}, "coords for 'c'"),
        ({"dims": {"Y": ["row"]}}, "dims for 'Y'"),
    ],
)
def test_bad_labels_are_named(posterior, options, message):
    with pytest.raises(ValueError, match=message):
        posterior.to_arviz(**options)


def test_masked_points_are_not_left_out_one_by_one():
    seen = torch.arange(12) % 3 > 0
    ys = YS.where(seen, torch.nan)
    data = inference.smc(model, {"y": ys}, mask={"y": seen}, seed=0).to_arviz()
    assert data["log_likelihood"]["y"].shape[-1] == 8
    assert elpd(data) == pytest.approx(exact_elpd(9 + torch.eye(8), YS[seen]), abs=0.15)
    np.testing.assert_array_equal(data["observed_data"]["y"], ys)


def test_large_data_get_fewer_draws(posterior, monkeypatch):
    monkeypatch.setattr(export, "_MOST_NUMBERS", 12 * 400)
    data = posterior.to_arviz()
    terms = data["log_likelihood"]["y"]
    assert terms.shape == (4, 100, 12)
    means = torch.tensor(data["posterior"]["mean"].sel(draw=terms["draw"]).values)
    np.testing.assert_allclose(terms, dist.Normal(means[..., None], 1.0).log_prob(YS), atol=1e-4)
    assert elpd(data) == pytest.approx(exact_elpd(9 + torch.eye(12), YS), abs=0.4)


def test_a_sequence_is_checked_against_its_smoothed_states():
    data = inference.smc(Walk(), YS, particles=4000, seed=0).to_arviz()
    np.testing.assert_array_equal(data["observed_data"]["y"], YS)
    new = data["posterior_predictive"]["y"].mean(("chain", "draw"))
    np.testing.assert_allclose(new, data["smoothed"]["x"], atol=0.1)
    assert data["log_likelihood"]["y"].shape == data["posterior_predictive"]["y"].shape


def test_data_that_changed_since_are_refused():
    ys = YS.clone()
    posterior = inference.smc(lambda: model(ys), seed=0)
    ys += 1
    with pytest.raises(ValueError, match="changed since"):
        posterior.to_arviz()


def test_a_pickled_posterior_exports_without_its_model(posterior):
    data = pickle.loads(pickle.dumps(posterior)).to_arviz()
    np.testing.assert_array_equal(
        data["posterior"]["mean"], posterior.to_arviz()["posterior"]["mean"]
    )


def test_runs_whose_evidence_was_not_computed_are_alive():
    posterior = inference.smc(normal_pair, {"y": 2.0}, seed=0)
    outcome = posterior.outcome[:]
    outcome.log_increments.fill_(torch.nan)
    unknown = type(posterior)(posterior.values, outcome)
    assert unknown.converged and math.isnan(unknown.log_evidence)
    assert unknown.to_arviz()["posterior"]["x"].shape == (4, 1000)
