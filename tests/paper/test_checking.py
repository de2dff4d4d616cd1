"""``fits``: few false alarms on the program's own images, and none missed on others."""

import io

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from PIL import Image, ImageDraw

import programs
import renderers
from inference.scenes import coordinates
from inference.scenes.chain import Chain
from inference.scenes.checking import worst_misfit
from inference.scenes.kernels import jobs
from inference.scenes.kernels.state import NOISE
from inference.scenes.noise import fit, power
from inference.scenes.observations import observe
from inference.scenes.scoring import rows_of
from programs import shapes
from renderers.files.images import to_image
from tests.paper import tiny
from tests.paper.made import posterior_of, scenes_of, target_of

TRUTH = [
    [0, 2, 0, 30.5, 30.5],
    [1, 1, 2, 90.5, 41.5],
    [0, 0, 1, 60.5, 100.5],
    [1, 2, 0, 43.5, 36.5],
]


def check(image, **options):
    """The true scene against ``image``, at the noise that suits the two best."""
    target, scenes = target_of(shapes, image, **options), scenes_of([TRUTH], 5)
    chain = Chain(target, 0)
    worlds = coordinates.as_rows(scenes.world)
    chain.hold(rows_of(target.prior, scenes), scenes.count.numpy(), worlds)
    chain.do([(jobs.LOAD, 0, 0)])
    fit(chain)
    posterior = posterior_of(
        shapes, [TRUTH], image=target.observation, noise=int(chain.world[NOISE])
    )
    posterior.power = power(chain)
    return posterior


def picture(noise=0.0):
    frame = shapes.render(scenes_of([TRUTH], 5))[0]
    generator = torch.Generator().manual_seed(0)
    return to_image(frame + noise * torch.randn(frame.shape, generator=generator))


def saved(image, **options):
    file = io.BytesIO()
    image.save(file, **options)
    return Image.open(file)


COPIES = {
    "as it is": lambda image: image,
    "jpeg": lambda image: saved(image, format="JPEG"),
    "poor jpeg": lambda image: saved(image, format="JPEG", quality=40),
    "webp": lambda image: saved(image, format="WEBP"),
    "enlarged": lambda image: image.resize((300, 300), Image.Resampling.BICUBIC),
}


@pytest.mark.parametrize("copy", COPIES)
@pytest.mark.parametrize("noise", [0, 0.02, 0.3])
def test_the_true_scene_fits_however_it_was_saved(copy, noise):
    assert check(COPIES[copy](picture(noise))).misfit is None


@pytest.mark.parametrize(
    ("copy", "noise", "colour"),
    [
        ("as it is", 0, (2, 0, 3)),
        ("as it is", 0.3, (0, 0, 120)),
        ("jpeg", 0, (30, 10, 25)),
        ("enlarged", 0.02, (30, 10, 25)),
    ],
)
def test_a_missed_object_is_found_even_when_dark(copy, noise, colour):
    extra = Image.new("RGB", (128, 128))
    ImageDraw.Draw(extra).ellipse([94, 84, 106, 96], colour)
    frame = shapes.render(scenes_of([TRUTH], 5))[0] + renderers.files.images.read(extra).scaled()
    generator = torch.Generator().manual_seed(0)
    image = COPIES[copy](to_image(frame + noise * torch.randn(frame.shape, generator=generator)))
    posterior = check(image)
    assert not posterior.fits
    assert np.array(posterior.misfit.pixel) * 128 / image.width == pytest.approx([100, 90], abs=6)
    mask = np.ones(image.size, bool)
    mask[image.height * 78 // 128 :, image.width * 88 // 128 :] = False
    assert check(image, mask=mask).fits


@pytest.mark.parametrize("copy", ["as it is", "jpeg"])
def test_inferred_noise_does_not_absorb_an_unrelated_image(copy):
    for image in (Image.new("RGB", (128, 128), "gray"), Image.radial_gradient("L")):
        assert not check(COPIES[copy](image)).fits


@pytest.mark.parametrize(
    "likelihood",
    [programs.Gaussian(2.0), programs.Cauchy(2.0, tolerance=0.0), programs.Poisson()],
    ids=lambda likelihood: type(likelihood).__name__,
)
def test_false_alarms_are_rare_and_twice_the_light_is_not_missed(likelihood):
    def star():
        pyro.sample("position", dist.Uniform(0.0, 24.0).expand([2]).to_event(1))

    def glow(objects, present, world):
        x, y = (torch.arange(24.0) - objects.position[..., axis, None] for axis in (0, 1))
        light = (-(x[..., None, :] ** 2 + y[..., None] ** 2) / 18).exp() * 30
        return 0.5 + light.where(present[..., None, None], 0.0).sum(-3, keepdim=True)

    scene = programs.Scene(star, glow, max_objects=2, likelihood=likelihood)
    one, two = [[12.0, 12.0]], [[12.0, 12.0]] * 2
    with torch.random.fork_rng():
        torch.manual_seed(0)
        images = scene.observe(scenes_of([one] * 200 + [two], 2))
    fits = [posterior_of(scene, [one], image=image).fits for image in images]
    assert sum(fits[:-1]) >= 194  # at 1%, more than six alarms have probability 0.004
    assert not fits[-1]


@pytest.mark.parametrize(("sky", "fits"), [(0.23, True), (0.9, False)])
def test_an_image_that_only_an_absurd_world_explains_does_not_fit(sky, fits):
    scene = programs.Scene(
        tiny.block,
        renderers.Sprites(tiny.draw, (6, 3), lambda world: world.sky, mode="L"),
        max_objects=1,
        world=lambda: pyro.sample("sky", dist.Normal(0.2, 0.02)),
    )
    particle = scenes_of([[]], 3).replace(world=torch.tensor([[sky]]))
    frame = scene.render(particle)[0]
    parts = observe(scene, frame), particle, frame, scene.given(particle)
    assert (worst_misfit(scene, *parts, False) is None) == fits
