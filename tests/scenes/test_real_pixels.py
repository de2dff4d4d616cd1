"""Cameras, units, variance maps and parameters: what a real image needs beside a program."""

import math

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from scipy import stats
from torch.distributions import constraints

import inference
import programs
import renderers
from inference.learning import fitting
from programs.likelihoods import Given

ONE = torch.ones(1, 1, 1, 1)


def stars(likelihood, blur=1.5, **settings):
    def sky():
        pyro.sample("glow", dist.Uniform(80.0, 120.0))

    def star(sky):
        pyro.sample("flux", dist.LogNormal(8.0, 0.7))
        pyro.sample("position", programs.Anywhere())

    def light(dx, dy, star, sky):
        sd = pyro.param("blur", torch.tensor(blur), constraint=constraints.positive)
        return star.flux * torch.exp(-(dx**2 + dy**2) / (2 * sd**2)) / (math.tau * sd**2)

    field = renderers.Field(light, None, lambda sky: sky.glow, "add", 7, "L")
    return programs.Scene(star, field, world=sky, likelihood=likelihood, **settings)


def blob(x, y, flux, side=32, blur=1.5):
    rows, columns = np.mgrid[:side, :side] + 0.5
    square = (columns - x) ** 2 + (rows - y) ** 2
    return flux * np.exp(-square / (2 * blur**2)) / (math.tau * blur**2)


def photons(seed=0):
    return np.random.default_rng(seed).poisson(100 + blob(14.3, 17.8, 5000))


def only_star(posterior):
    (star,) = posterior.best()
    return star["flux"], star["sd"]["flux"]


def test_a_camera_with_no_read_noise_is_poisson():
    counts, rates = torch.tensor([0.0, 1, 3, 20, 900]), torch.tensor([0.7, 2.0, 2.5, 31, 870])
    found = programs.Camera(2.0, 100.0).log_prob(counts / 2 + 100, rates, Given(ONE, 0.0, None))
    exact = stats.poisson.logpmf(counts, rates) + math.log(2)
    np.testing.assert_allclose(found, exact, atol=0.03)


@pytest.mark.parametrize("electrons", [0.0, 3.0, 500.0])
def test_a_camera_has_a_density_with_the_moments_of_its_draws(electrons):
    camera, given = programs.Camera(2.0, 100.0, 4.0), Given(ONE, 0.0, None)
    pixels = torch.arange(60, 450, 0.01)
    density = camera.log_prob(pixels, torch.tensor(electrons), given).exp() * 0.01
    mean, variance = 100 + electrons / 2, (electrons + 16) / 4
    assert density.sum() == pytest.approx(1, abs=0.01)
    assert density @ (pixels - mean) ** 2 == pytest.approx(variance, rel=0.02)
    torch.manual_seed(0)
    draws = camera.sample(torch.full((20_000,), electrons), given)
    assert draws.mean() == pytest.approx(mean, abs=4 * math.sqrt(variance / len(draws)))
    assert draws.var() == pytest.approx(variance, rel=4 * math.sqrt(2 / len(draws)))


def test_raw_pixels_need_their_gain():
    raw = (photons() / 4 + 1000).astype("f4")
    posterior = inference.smc(stars(programs.Camera(4, 1000)), raw, seed=0)
    flux, sd = only_star(posterior)
    assert posterior.fits and posterior.path == "compiled"
    assert abs(flux - 5000) < 3 * sd < 400
    assert posterior.residual.mean().abs() < 0.3
    wrong = inference.smc(stars(programs.Poisson()), (photons() / 4 + 75).round(), seed=0)
    assert not wrong.fits and "gain" in repr(wrong)


def test_a_saturated_star_stays_one_star():
    image = np.random.default_rng(0).poisson(100 + blob(14.3, 17.8, 40_000)).clip(max=1000)
    flux, sd = only_star(inference.smc(stars(programs.Camera(saturation=1000)), image, seed=0))
    assert abs(flux - 40_000) < 3 * sd < 3000


def test_a_profile_that_is_a_little_wrong_keeps_a_star_whole():
    image = 100 + blob(13.9, 17.8, 50_000, blur=1.47) + blob(14.7, 17.8, 50_000, blur=1.47)  # oval
    image = np.random.default_rng(0).poisson(image)
    assert len(inference.smc(stars(programs.Camera()), image, seed=0).best()) > 1
    flux, sd = only_star(inference.smc(stars(programs.Camera(error=0.03)), image, seed=0))
    assert abs(flux - 100_000) < 3 * sd < 15_000


@pytest.mark.parametrize("dtype", ["u2", "i4"])
def test_a_scene_that_renders_counts_gets_the_files_numbers(dtype):
    scene = stars(programs.Gaussian(11.0))
    found = [inference.smc(scene, photons().astype(kind), seed=0) for kind in (dtype, "f4")]
    assert found[0].best() == found[1].best() != []


def test_a_variance_map_discounts_its_noisy_pixels():
    rng, variance = np.random.default_rng(0), np.full((32, 32), 75.0, "f4")
    variance[:, 22:] = 200.0**2
    image = (100 + blob(10.3, 17.8, 5000) + rng.normal(0, np.sqrt(25 + variance))).astype("f4")
    scene = stars(programs.Gaussian(5.0), max_objects=1)
    posterior = inference.smc(scene, {"image": image, "variance": variance}, seed=0)
    flux, sd = only_star(posterior)
    assert posterior.fits and abs(flux - 5000) < 3 * sd
    assert sd == pytest.approx(10 * math.sqrt(4 * math.pi * 1.5**2), rel=0.3)
    with pytest.raises(ValueError, match="shape"):
        inference.smc(scene, {"image": image, "variance": variance[:9]})


def test_a_scene_keeps_its_own_parameters():
    narrow, wide = stars(programs.Poisson(), 1.2), stars(programs.Poisson(), 2.5)
    assert "blur" not in pyro.get_param_store()
    images = [
        each.simulate(seed=0).images[0] for each in (narrow, wide, narrow.with_params(wide.params))
    ]
    assert images[1].equal(images[2]) and not images[0].equal(images[1])
    for values in ({"focus": 1.0}, {"blur": -1.0}, {"blur": [1.0, 2.0]}):
        with pytest.raises(ValueError, match=next(iter(values))):
            narrow.with_params(values)


@pytest.fixture(scope="module")
def fields():
    scene = stars(programs.Camera(2.5, 300.0), count=dist.Poisson(10.0))
    return scene.simulate(3, seed=0, size=(48, 48)).images


@pytest.mark.parametrize("start", [0.45, 2.55])
def test_fit_finds_the_blur_and_the_gain(fields, start):
    fitted = inference.fit(stars(programs.Camera(None, 300.0), start), fields, seed=0)
    for name, truth in {"blur": 1.5, "gain": 2.5}.items():
        assert abs(fitted.params[name] - truth) < 3.5 * fitted.errors[name] < 0.07 * truth
    assert "blur" not in pyro.get_param_store()


def test_fit_resumes_to_the_same_answer(fields, tmp_path, monkeypatch):
    monkeypatch.setattr(fitting, "_STAGES", (2, 2, 8))
    scene, file = stars(programs.Camera(2.5, 300.0)), tmp_path / "checkpoint"
    whole, save = inference.fit(scene, fields[0], seed=0), fitting.storage.save

    def save_and_die(*arguments, **header):
        save(*arguments, **header)
        raise OSError("killed")

    with monkeypatch.context() as patch, pytest.raises(OSError, match="killed"):
        patch.setattr(fitting.storage, "save", save_and_die)
        inference.fit(scene, fields[0], seed=0, checkpoint=file)
    assert file.exists()
    assert inference.fit(scene, fields[0], seed=0, checkpoint=file).params == whole.params
    assert not file.exists()


@pytest.mark.parametrize("sign", [1, -1])
def test_spots_needs_no_settings_and_invents_nothing(sign):
    """With an uneven glow, hot pixels, a source beyond the frame, and one that may be saturated."""
    rng, side = np.random.default_rng(1), 80
    places = np.stack(np.meshgrid(*[[14.0, 31, 48, 65]] * 2), 2).reshape(-1, 2)
    places = places + rng.uniform(-3, 3, places.shape)
    fluxes = rng.uniform(6000, 15_000, len(places))
    fluxes[0] *= 10 if sign > 0 else 1
    light = sum(
        blob(*place, flux, side) for place, flux in zip([*places, (-1.5, 40)], [*fluxes, 9000])
    )
    image = rng.poisson(2000 + blob(20, 60, 2e6, side, 35) + sign * light) + 100
    image[[5, 23, 57], [40, 73, 6]] += [600, 900, 1500]
    found = inference.smc(programs.spots, image.clip(max=4095).astype("u2"), seed=0).best()
    inside = [each for each in found if min(each["pixel"]) > 0]
    assert len(inside) == len(places)
    for each in inside:
        gaps = np.abs(places - each["pixel"]).max(1)
        assert gaps.min() < 0.5
        assert each["flux"] == pytest.approx(fluxes[gaps.argmin()], rel=0.2)


def test_nuclei_outlines_textured_bodies():
    from scipy import ndimage

    rng, (rows, columns) = np.random.default_rng(0), np.mgrid[:96, :96]
    truth = np.zeros((96, 96), int)
    for label, (x, y) in enumerate([(20, 20), (60, 24), (25, 66), (63, 60), (70, 78)], 1):
        truth[((columns - x) / 12) ** 2 + ((rows - y) / 9) ** 2 < 1] = label
    texture = 1 + 0.6 * ndimage.gaussian_filter(rng.normal(size=truth.shape), 1.5)
    image = rng.poisson(150 + ndimage.gaussian_filter(600 * texture * (truth > 0), 1.2))
    labels = inference.smc(programs.nuclei, image.astype("u2"), seed=0).labels()
    assert labels.max() == truth.max()
    for label in range(1, truth.max() + 1):
        own = labels == np.bincount(labels[truth == label]).argmax()
        assert (own & (truth == label)).sum() / (own | (truth == label)).sum() > 0.8
