"""What a paper takes from a posterior: label images, derived quantities, counts and comparisons."""

import math
from functools import cache

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch

import inference
import programs
import renderers
from inference.scenes import counting, masks
from renderers.files.images import Letterbox

CPU = torch.device("cpu")
Y, X = np.mgrid[:24, :40] + 0.5
SPOTS = [(8.2, 8.4, 7.0), (13.4, 9.3, 4.5), (30.6, 16.7, 5.0)]  # x, y and height


def spot():
    height = pyro.sample("height", dist.Uniform(4.0, 7.5))  # two are never as faint as one
    position = pyro.sample("position", programs.Anywhere())
    pyro.deterministic("flux", 9 * math.pi * height)
    pyro.deterministic("squares", position**2)


def light(dx, dy, spot):
    return spot.height * (-(dx**2 + dy**2) / 9).exp()


def disc(dx, dy, spot):
    return (dx**2 + dy**2 < 16).float(), spot.height


@cache
def scene(fn=light, size=None):
    field = renderers.Field(fn, size, 0.5, "add" if fn is light else "over", reach=9, mode="L")
    return programs.Scene(spot, field, count=dist.Poisson(3.0), likelihood=programs.Gaussian(0.1))


def squares(x, y):
    return (X - x) ** 2 + (Y - y) ** 2


def image(spots=SPOTS):
    mean = 0.5 + sum(height * np.exp(-squares(x, y) / 9) for x, y, height in spots)
    return np.random.default_rng(0).normal(mean, 0.1, X.shape)


@cache
def found():
    return inference.smc(scene(), image(), seed=0)


def test_a_pixel_goes_to_the_object_with_most_of_its_own_peak_there():
    posterior = found()
    distances = np.stack([squares(*each["pixel"]) for each in posterior.best()])
    shares = np.exp((distances.min((1, 2), keepdims=True) - distances) / 9)
    expected = np.where(shares.max(0) > 1 / math.e, shares.argmax(0) + 1, 0)
    assert len(distances) == 3 and ((shares > 1 / math.e).sum(0) > 1).any()
    assert np.array_equal(posterior.labels(), expected)


@pytest.mark.parametrize("upper", [0, 1])
def test_the_upper_object_has_the_pixels_that_it_covers(upper):
    prior = scene(disc).sized((40, 24)).prior(CPU)
    objects = torch.tensor([[2.0, 1.0, 9.0], [8.0, 5.0, 9.0]])  # the first is cut by the edge
    labels = masks.labels(
        prior, objects, (torch.arange(2) == upper).float(), prior.survey_worlds[:1]
    )
    expected = np.zeros((24, 40), int)
    for index in (1 - upper, upper):
        expected[squares(*objects[index, 1:].tolist()) < 16] = index + 1
    assert np.array_equal(labels, expected)


def test_labels_are_in_the_files_pixels():
    frame = np.arange(16).reshape(4, 4)
    twice = masks.to_source(frame, Letterbox(source=(8, 4), frame=(4, 4)))
    assert np.array_equal(twice, np.kron(frame[1:3], np.ones((2, 2))))


def test_an_empty_image_has_every_output():
    posterior = inference.smc(scene(), image([]), seed=0)
    assert posterior.labels().shape == X.shape and not posterior.labels().any()
    assert list(posterior.to_pandas()) == list(found().to_pandas())
    assert posterior.count_in().interval == (0, 0)


def test_a_derived_quantity_has_its_mean_and_sd_over_the_draws():
    posterior = found()
    draws = posterior.particles.objects[posterior.particles.present].double().numpy()
    assert posterior.path == "compiled"
    for each, row in zip(posterior.best(), posterior.to_pandas().to_dict("records"), strict=True):
        own = draws[np.hypot(*(draws[:, 1:] - each["pixel"]).T) < 1]
        assert each["flux"] == pytest.approx(9 * math.pi * own[:, 0].mean())
        assert each["sd"]["flux"] == pytest.approx(9 * math.pi * own[:, 0].std(), rel=1e-3)
        assert each["sd"]["squares"] == pytest.approx((own[:, 1:] ** 2).std(0), rel=1e-3)
        assert (row["flux"], row["sd.squares[1]"]) == (each["flux"], each["sd"]["squares"][1])


def test_the_count_in_a_region_allows_for_an_object_on_its_edge():
    posterior = found()
    edge = sorted(each["pixel"][0] for each in posterior.best())[1]
    left, right = posterior.count_in((0, 0, edge, 24)), posterior.count_in((edge, 0, 40, 24))
    assert left.interval == right.interval == (1, 2) and left.mean + right.mean == pytest.approx(3)
    assert left.sd == pytest.approx(0.5, abs=0.05)
    assert posterior.count_in().interval == (3, 3)
    assert posterior.count_in(torch.from_numpy(Y > 12)).probs == pytest.approx([0, 1])


def test_an_interval_leaves_out_no_more_than_its_tails():
    weights = np.array([0.05, 0.01, 0.88, 0.06])
    assert counting.Count.of(np.array([2, 3, 4, 7]), weights, 0.9).interval == (3, 7)


@pytest.mark.parametrize("region", [(5, 0, 1, 9), (0, 0, 1), X.T > 3, X, "left"])
def test_a_wrong_region_is_refused(region):
    with pytest.raises(ValueError, match=r"boolean mask of the image's shape \(24, 40\)"):
        found().count_in(region)


def test_programs_are_compared_by_their_evidence():
    """With three sure objects, the evidence differs by the prior's odds of that count."""
    usual = scene()
    rare = programs.Scene(
        spot, usual.renderer, count=dist.Poisson(0.3), likelihood=usual.likelihood
    )
    table = inference.compare({"rare": rare, "usual": found()}, image(), seed=0)
    gap = 3 * math.log(0.1) + 2.7
    assert list(table.index) == ["usual", "rare"] and table.fits.all() and table.sd.min() > 0
    assert table.difference["rare"] == pytest.approx(gap, abs=3 * table.difference_sd["rare"])
    assert table.difference_sd["rare"] < 0.3
    assert table.probability["rare"] == pytest.approx(1 / (1 + math.exp(-gap)), rel=0.5)


def test_evidence_for_other_pixels_is_not_compared():
    with pytest.raises(ValueError, match="do not see the same data"):
        inference.compare({"all": found(), "some": scene()}, image(), mask=X > 2)
    with pytest.raises(ValueError, match="one image"):
        inference.compare({"all": scene()}, [image(), image()])
