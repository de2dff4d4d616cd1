import numpy as np
import pytest
import torch
from scipy.optimize import linear_sum_assignment

import inference
import programs
from inference.scenes import checking
from inference.scenes.observations import observe
from programs.context import seeded
from tests.clevr.conftest import CPU

LABELS = "shape", "size", "color", "material"


@pytest.fixture(scope="module")
def solved(scenes):
    """A simulated 8-bit image with four objects: those objects, and what smc finds for each."""
    scene = scenes[scenes.count == 4][:1]
    with seeded(0, CPU):
        image = programs.clevr.observe(scene)[0].clamp(0, 1).mul(255).round().byte()
    posterior = inference.smc(programs.clevr, image.permute(1, 2, 0).numpy(), seed=0)
    truth, found = programs.clevr.describe(scene.objects[scene.present]), posterior.best()
    places = (torch.tensor([each["position"] for each in side]) for side in (truth, found))
    pairs = zip(*linear_sum_assignment(torch.cdist(*places)))
    return posterior, [(truth[a], found[b]) for a, b in pairs]


def test_the_shipped_guide_and_smc_recover_a_scene(solved):
    posterior, pairs = solved
    assert posterior.fits
    assert posterior.count_probs[4] > 0.99
    for true, found in pairs:
        assert [found[name] for name in LABELS] == [true[name] for name in LABELS]
        errors = np.subtract(found["position"], true["position"])
        assert (np.abs(errors) < 4 * np.array(found["sd"]["position"])).all()


def test_positions_keep_the_doubt_that_pixels_cannot_remove(solved):
    """Pixels alone would give 0.0002. Neither they nor the margins bear on the warp's shift."""
    posterior, pairs = solved
    assert all(0.002 < sd < 0.05 for _, found in pairs for sd in found["sd"]["position"])
    ratios = posterior.sd("warp")[1:] / torch.tensor(programs.tabletop.WARP[1:])
    assert ((ratios > 0.6) & (ratios < 1.5)).all()


@pytest.mark.parametrize("kind", ["grey", "stripes"])
def test_an_image_of_something_else_does_not_fit(kind):
    image = np.full((320, 480, 3), 120, np.uint8)
    if kind == "stripes":
        image[:] = 128 + 100 * np.sin(np.arange(480)[:, None] / [9, 23, 40])
    assert not inference.smc(programs.clevr, image, seed=0, particles=8).fits


@pytest.mark.parametrize(
    ("highlight", "change", "fits"), [(1, 1, True), (0, 1, False), (1, -1, False)]
)
def test_only_a_highlight_may_burn_out(scenes, highlight, change, fits):
    scene = scenes[:1]
    mean = programs.clevr.render(scene)[0].clone()
    mean[:, 10:20, 10:20] = torch.tensor([0.5 + 0.5 * highlight, 0.5, 0.5])[:, None, None]
    image = mean.clone()
    image[1, 10:20, 10:20] += 0.4 * change
    seen = observe(programs.clevr, image.mul(255).round().byte().permute(1, 2, 0).numpy())
    given = programs.clevr.given(scene, seen.step)
    assert (checking.worst_misfit(programs.clevr, seen, scene, mean, given, False) is None) == fits
