"""A scene's posterior in ArviZ."""

import arviz
import numpy as np
import pytest

import inference
import programs
from tests.scenes.test_real_pixels import blob, photons, stars


@pytest.fixture(scope="module")
def exported():
    image = photons() + blob(25, 6, 170).round().astype(int)  # and a doubtful star
    scene, mask = stars(programs.Poisson()), np.ones((32, 32), bool)
    mask[0, 0] = False
    posterior = inference.smc(scene, image, mask=mask, seed=0)
    return image, posterior, posterior.to_arviz(prior=True)


def test_it_has_the_image_and_its_replicas(exported):
    image, posterior, data = exported
    observed = data["observed_data"]["image"].to_numpy()[0]
    assert np.isnan(observed[0, 0]) and (observed[1:] == image[1:]).all()
    replicas = data["posterior_predictive"]["image"].mean(["chain", "draw"]).to_numpy()
    np.testing.assert_allclose(replicas, posterior.reconstruction, rtol=0.2)
    assert data["prior_predictive"]["image"].shape[2:] == (1, 32, 32)


def test_summaries_are_finite_for_doubtful_objects(exported):
    data = exported[2]
    assert np.isfinite(
        arviz.summary(data, group="objects", kind="stats")["mean"].astype(float)
    ).all()
    assert "glow" in arviz.summary(data).index


@pytest.mark.filterwarnings("ignore:Estimated shape")
def test_loo_is_near_the_noises_entropy(exported):
    # A Poisson count near 100 has an entropy of 3.72, and each pixel's log density an sd of 0.71.
    assert arviz.loo(exported[2]).iloc[0] == pytest.approx(-3.75 * 1023, abs=4 * 0.71 * 32)
