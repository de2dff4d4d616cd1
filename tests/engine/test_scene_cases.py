"""Cases that broke other engines, on scenes; and the scene sampler's calibration."""

import math
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch

import inference
import programs
import renderers
from guides.guide import Guide
from programs.batch import Scenes
from tests.engine.references import RUNS, assert_near

SIDE = 24
CPU = torch.device("cpu")


def tile():
    pyro.sample("color", programs.Choice("red", "blue"))
    pyro.sample("position", dist.Uniform(3.0, SIDE - 3.0).expand([2]).to_event(1))


def draw(canvas, tile):
    x, y = map(int, tile.position)
    canvas.rectangle([x - 2, y - 2, x + 2, y + 2], fill=tile.color)


def tiles(max_objects=3, renderer=None, **options):
    renderer = renderer or renderers.Sprites(draw, (SIDE, SIDE))
    return programs.Scene(tile, renderer, max_objects=max_objects, **options)


def picture(*centres):
    """Red tiles, as 8-bit pixels."""
    pixels = np.zeros((SIDE, SIDE, 3), np.uint8)
    for x, y in centres:
        pixels[y - 2 : y + 3, x - 2 : x + 3, 0] = 255
    return pixels


def cells(posterior):
    return sorted(tuple(map(int, each["position"])) for each in posterior.best())


def test_a_renderer_that_returns_nan_for_some_scenes_is_named():
    sprites, calls = renderers.Sprites(draw, (SIDE, SIDE)), []

    def renderer(objects, present, world):
        frames = sprites(objects, present, world).clone()
        if calls:
            frames[present.sum(1) == 1, :, 8, 8] = math.nan
        return frames

    scene = tiles(renderer=renderer)
    calls.append("built")
    for method in (inference.smc, inference.importance):
        with pytest.raises(ValueError, match="renderer returned NaN"):
            method(scene, picture((8, 8)), seed=0)


@pytest.mark.parametrize(
    ("image", "message"),
    [
        (torch.full((3, SIDE, SIDE), math.inf), "infinite"),
        (picture((8, 8)).astype(np.float32), "255"),
        ({"picture": picture()}, "dict|'picture'"),
    ],
)
def test_a_bad_image_is_refused_with_its_cause(image, message):
    with pytest.raises(ValueError, match=message):
        inference.smc(tiles(), image)


def test_grey_is_converted_to_the_scenes_three_channels():
    grey = picture((8, 8))[..., 0] // 2
    images = [grey, grey[..., None], np.repeat(grey[..., None], 3, 2)]
    scene = tiles(likelihood=programs.Gaussian(0.3))
    assert len({inference.importance(scene, image, seed=0).log_evidence for image in images}) == 1


def test_masked_pixels_add_nothing():
    scene, seen = tiles(likelihood=programs.Gaussian(0.2)), np.ones((SIDE, SIDE), bool)
    seen[:, 14:] = False
    images = picture((6, 6)), picture((6, 6), (19, 12))
    plain, hidden = (inference.smc(scene, image, mask=seen, seed=0) for image in images)
    assert plain.log_evidence == hidden.log_evidence
    assert plain.count_probs.equal(hidden.count_probs)


def test_with_every_pixel_masked_the_prior_comes_back():
    nothing = np.zeros((SIDE, SIDE), bool)
    posterior = inference.smc(tiles(), picture((8, 8)), mask=nothing, runs=RUNS, seed=0)
    assert_near(posterior.outcome.log_evidence.exp(), 1.0)
    counts = posterior.values["count"][..., None] == torch.arange(4)
    assert_near((RUNS * posterior.weights[..., None] * counts).sum(1), 0.25)


def test_an_image_that_the_program_cannot_make_does_not_fit():
    image = picture((8, 8))
    image[14:20, 4:20, 1] = 255
    posterior = inference.smc(tiles(), image, seed=0)
    assert not posterior.fits
    assert math.isfinite(posterior.log_evidence)


def test_training_sees_only_scenes_that_the_prior_allows(monkeypatch):
    def apart(a, b):
        return torch.where((a.position - b.position).norm() < 7, -math.inf, 0.0)

    seen, loss = [], Guide.loss

    def watched(self, prior, scenes, images):
        seen.append(scenes)
        return loss(self, prior, scenes, images)

    monkeypatch.setattr(Guide, "loss", watched)
    inference.compile(tiles(interaction=apart), steps=8, width=16, progress=False)
    scenes = Scenes.cat(seen)
    pairs = (scenes.present[:, None] & scenes.present[:, :, None]).triu(1)
    distances = torch.cdist(scenes.objects[..., 1:], scenes.objects[..., 1:])[pairs]
    assert len(distances) > 100 and distances.min() >= 7 - 1e-3


@pytest.mark.parametrize("seed", [0, 1, 2])
def test_two_identical_objects_are_both_found_and_every_parameter_learns(seed):
    scene = tiles(likelihood=programs.Gaussian(0.05))
    guide = inference.compile(scene, steps=60, seed=seed, width=16, progress=False)
    assert not [name for name, value in guide.named_parameters() if not value.grad.any()]
    image = picture((6, 7), (17, 15))
    assert (guide(torch.tensor(image).permute(2, 0, 1)[None] / 255, 3).presence > 0.5).sum() == 2
    assert cells(inference.smc(scene, image, guide=guide, seed=0)) == [(6, 7), (17, 15)]


def test_a_seed_repeats_and_leaves_the_global_generator():
    before, image = torch.get_rng_state(), picture((8, 8))
    scene = tiles(likelihood=programs.Gaussian(1.0))
    first, again = (inference.smc(scene, image, seed=3) for _ in range(2))
    assert first.log_evidence == again.log_evidence and first.best() == again.best()
    assert torch.get_rng_state().equal(before)


def faint():
    """One tile at most, under noise that leaves it in dozens of places; and its log evidence."""
    scene, noise = tiles(1, likelihood=programs.Gaussian(1.5)), dist.Normal(0.0, 1.5)
    image = 1.5 * torch.randn(3, SIDE, SIDE, generator=torch.Generator().manual_seed(1))
    gains = noise.log_prob(image[::2] - 1) - noise.log_prob(image[::2])
    ratios = gains.unfold(1, 5, 1).unfold(2, 5, 1).sum((3, 4))[:, 1:-1, 1:-1].exp()
    return scene, image, float(noise.log_prob(image).sum()), float(ratios.mean())


def test_faint_candidates_keep_their_exact_share():
    scene, image, empty, ratio = faint()
    posterior = inference.smc(scene, image, particles=1000, runs=RUNS, seed=0)
    assert_near(posterior.values["count"].double().mean(1), ratio / (1 + ratio))
    assert_near((posterior.outcome.log_evidence - empty).exp(), (1 + ratio) / 2)


def test_the_scene_sampler_is_calibrated_and_one_that_overrates_its_pixels_is_not():
    scene = tiles(likelihood=programs.Gaussian(1.2))
    ranks = inference.sbc(scene, trials=160, seed=0)
    assert ranks.passed, ranks
    assert {"count", "sum of x", "nearest position[0]"} <= ranks.values.keys()
    assert (~ranks.fits).sum() <= 6

    def too_sure(program, images, **options):
        return inference.smc(
            tiles(likelihood=programs.Gaussian(0.4)), images, particles=20, **options
        )

    assert not inference.sbc(scene, trials=64, seed=0, sampler=too_sure).passed


MEMORY = """
import resource, inference, programs
from tests.engine.test_scene_cases import picture, tiles
peak = lambda: print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
watch = lambda step, guide: step in (10, 999) and peak()
inference.compile(tiles(), steps=1000, batch=2, width=8, watch=watch, progress=False)
image = programs.shapes()
for particles in (100, 10_000):
    inference.smc(programs.shapes, image, particles=particles, seed=0)
    peak()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak memory in Linux's units")
def test_memory_is_flat_in_the_particles_and_in_the_training_steps():
    command = [sys.executable, "-c", "import torch; torch.manual_seed(0)" + MEMORY]
    early, late, few, many = map(
        int, subprocess.check_output(command, cwd=Path(__file__).parents[2]).split()
    )
    assert many - few < 200_000
    assert late - early < 200_000
