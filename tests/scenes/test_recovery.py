"""The scene sampler finds what is in an image."""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import inference
import programs
import renderers
from benchmarks.shapes_data import jpeg, noisy, simulate
from inference.scenes.scoring import Scorer
from tests.paper.made import target_of
from unrender.scoring import wholly_right

CPU = torch.device("cpu")
SPOILERS = {
    "clean": lambda image, rng: image,
    "noise": lambda image, rng: noisy(image, 0.5, rng),
    "jpeg": lambda image, rng: jpeg(image, 30),
}


@pytest.mark.parametrize(
    "spoiler, overlap, guide",
    [("clean", 0.3, None), ("clean", 0.3, "prior"), ("noise", 0.05, None), ("jpeg", 0.05, None)],
)
def test_shapes_are_wholly_right(spoiler, overlap, guide):
    rng = np.random.default_rng(0)
    examples = [simulate(rng, count, overlap, overlap) for count in (0, 1, 4, 7, 10)]
    images = [SPOILERS[spoiler](image, rng) for image, _ in examples]
    for posterior, (_, truth) in zip(
        inference.smc(programs.shapes, images, guide=guide, seed=0), examples
    ):
        assert wholly_right(posterior.best(), truth)
        assert posterior.converged
        assert posterior.fits
        assert posterior.diagnostics.log_evidence_sd < 1


def test_a_larger_copy_of_an_image_gives_the_same_objects():
    image, truth = simulate(np.random.default_rng(1), 6)
    posterior = inference.smc(programs.shapes, image.resize((300, 300), Image.BICUBIC), seed=0)
    assert wholly_right(posterior.best(), truth)


def test_a_black_box_drawing_is_fitted_exactly_with_no_guide():
    def patch():
        pyro.sample("shape", programs.Choice("oval", "box"))
        pyro.sample("size", dist.Uniform(3.0, 9.0).expand([2]).to_event(1))
        pyro.sample("ink", dist.Uniform(0.0, 256.0))
        pyro.sample("position", dist.Uniform(0.0, 48.0).expand([2]).to_event(1))

    def draw(canvas, patch):
        (x, y), (a, b) = patch.position, patch.size
        paint = canvas.ellipse if patch.shape == "oval" else canvas.rectangle
        paint([x - a, y - b, x + a, y + b], fill=int(patch.ink))

    scene = programs.Scene(patch, renderers.Pillow(draw, (48, 48), mode="L"), max_objects=3)
    truth = [
        {"shape": "oval", "size": [7.0, 5.0], "ink": 200.5, "position": [14.5, 12.5]},
        {"shape": "box", "size": [4.0, 6.0], "ink": 12.5, "position": [33.5, 30.5]},
    ]
    image = Image.new("L", (48, 48))
    for each in truth:
        draw(renderers.drawing.ImageDraw.Draw(image), renderers.Record(each))
    posterior = inference.smc(scene, image, particles=30, seed=0)
    assert wholly_right(posterior.best(), truth)
    assert posterior.residual.abs().max() < 1e-6


def test_two_blended_lights_are_told_apart():
    def star():
        pyro.sample("magnitude", dist.Uniform(-6.5, -4.0))
        pyro.sample("position", dist.Uniform(0.0, 20.0).expand([2]).to_event(1))

    def light(dx, dy, star):
        return (-star.magnitude - (dx**2 + dy**2) / 4).exp()

    renderer = renderers.Field(light, (20, 20), 10.0, blend="add", reach=6, mode="L")
    scene = programs.Scene(star, renderer, max_objects=4, likelihood=programs.Poisson())
    places = torch.tensor([[9.0, 10.0], [11.2, 10.5]])
    both = renderers.Record({"magnitude": torch.tensor([-6.0, -5.7]), "position": places})
    counts = torch.poisson(renderer(both, torch.ones(2).bool()), torch.Generator().manual_seed(0))
    posterior = inference.smc(scene, counts[0].numpy().astype("uint16"), seed=0)
    assert posterior.count_probs[:2].sum() < 1e-3
    assert wholly_right(
        posterior.best(), [{"position": each} for each in places.tolist()], 0.3, labels=[]
    )


@given(seed=st.integers(0, 10**6))
def test_compiled_stamps_give_the_likelihood_of_the_drawn_frame(seed):
    torch.manual_seed(seed)
    scene, rng = programs.shapes, np.random.default_rng(seed)
    image = SPOILERS[["noise", "jpeg"][seed % 2]](simulate(rng, 3)[0], rng)
    target = target_of(scene, image, rng.random((128, 128)) < 0.9)
    scenes = scene.prior(CPU).sample(3, target.ladder)
    scenes.objects[..., 3:] = scenes.objects[..., 3:] % 30  # crowd them, against an edge
    scenes.depth, scenes.noise = torch.rand(3, 10), scenes.noise[:1].repeat(3).clamp(min=400)
    seen = target.observation
    terms = scene.likelihood.log_prob(
        seen.pixels[None], scene.render(scenes), scene.given(scenes, seen.step)
    )
    scores = Scorer([target], CPU).score(scenes, torch.zeros(3).long())
    expected = (terms.double() * seen.seen).sum((1, 2, 3))
    torch.testing.assert_close(scores, expected, rtol=1e-5, atol=0.05)
