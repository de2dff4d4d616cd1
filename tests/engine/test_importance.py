"""Importance sampling of a plain model, and the calibration of its likelihood."""

import pyro
import pyro.distributions as dist
import pytest
import torch

import inference
from tests.engine.references import (
    PAIR_EVIDENCE,
    RUNS,
    assert_matches,
    assert_near,
    normal_pair,
    run_means,
)


def test_importance_sampling_matches():
    posterior = inference.importance(normal_pair, {"y": 2.0}, runs=RUNS, seed=0)
    assert_matches(posterior, PAIR_EVIDENCE, x=1.0)
    assert posterior.diagnostics.stages == [1] * RUNS
    assert posterior.calibration is None


def sharp_pair():
    x = pyro.sample("x", dist.Normal(0.0, 1.0))
    pyro.sample("y", dist.Normal(x, 0.01), obs=torch.tensor(0.5))


@pytest.mark.parametrize(("calibrate", "fraction"), [(True, 0.1), (0.4, 0.4)])
def test_calibration_reaches_its_ess_and_reports_its_sigma(calibrate, fraction):
    posterior = inference.importance(sharp_pair, runs=RUNS, seed=0, calibrate=calibrate)
    assert posterior.calibration.reached
    assert posterior.ess == pytest.approx(1000 * fraction, rel=0.01)
    variance = 1 / (1 + posterior.sigma**-2)
    mean = 0.5 * variance / posterior.sigma**2
    assert_near(run_means(posterior, "x", lambda x: (x - mean).square()), variance)
    plain = inference.importance(sharp_pair, runs=RUNS, seed=0)
    assert posterior.log_evidence == plain.log_evidence
    assert "tempered" in repr(posterior)


def test_calibration_says_when_it_cannot_reach_its_ess():
    def guide():
        pyro.sample("x", dist.Normal(0.0, 60.0))

    with pytest.warns(match="cannot be reached"):
        posterior = inference.importance(sharp_pair, guide=guide, seed=0, calibrate=True)
    assert not posterior.calibration.reached
    assert "cannot" in repr(posterior)
