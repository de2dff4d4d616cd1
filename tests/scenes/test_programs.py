import math

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine

import programs
import renderers
from programs import ProgramError


def place():
    pyro.sample("position", dist.Uniform(0.0, 16.0).expand([2]).to_event(1))


def dot(canvas, each):
    canvas.point(each.position, fill="white")


def scene(each=place, renderer=None, **options):
    return programs.Scene(
        each, renderer or renderers.Pillow(dot, (16, 16)), **{"max_objects": 3} | options
    )


def test_a_scene_is_a_pyro_model_with_the_density_that_it_states():
    pyro.set_rng_seed(0)
    model = scene(likelihood=programs.Gaussian(0.5))
    trace = poutine.trace(poutine.condition(model, {"count": torch.tensor(2)})).get_trace()
    image, mean = trace.nodes["image"]["value"], torch.zeros(3, 16, 16)
    for x, y in trace.nodes["position"]["value"][:2].long():
        mean[:, y, x] = 1.0
    expected = dist.Normal(mean, 0.5).log_prob(image).sum() - math.log(4) - 2 * math.log(256)
    torch.testing.assert_close(trace.log_prob_sum(), expected)
    draws = pyro.infer.Predictive(programs.shapes, num_samples=2)()
    assert draws["image"].shape[-3:] == (3, 128, 128)
    assert {"count", "shape", "position", "image"} <= set(
        pyro.infer.inspect.get_model_relations(programs.shapes)["sample_sample"]
    )


def test_an_interaction_is_respected_and_leaves_the_count_its_meaning():
    def apart(a, b):
        return -torch.inf if abs(a.position[0] - b.position[0]) < 4 else 0.0

    model = scene(interaction=apart, count=dist.Poisson(2.0))
    objects = model.simulate(2000, seed=0).objects
    expected = dist.Poisson(2.0).log_prob(torch.arange(4.0)).softmax(0)
    shares = torch.tensor([len(each) for each in objects]).bincount() / 2000
    assert ((shares - expected).abs() < 4 * (expected * (1 - expected) / 2000).sqrt()).all()
    xs = (
        torch.tensor([[o["position"][0] for o in each] for each in objects if len(each) == 3])
        .sort(1)
        .values
    )
    assert xs.diff().min() >= 4
    # Three rods of length 4 on a line of 16: the first lies at a quarter of the free length.
    assert abs(xs[:, 0].mean() - 2) < 4 * xs[:, 0].std() / math.sqrt(len(xs))
    prior = model.prior(torch.device("cpu"))
    normalisers = prior.log_normalisers(prior.survey_worlds[0]).exp()
    torch.testing.assert_close(
        normalisers, torch.tensor([1, 1, 0.75**2, 0.5**3]).double(), rtol=0.08, atol=0
    )


def test_simulations_are_seeded_and_show_their_objects():
    first, again = (scene().simulate(4, seed=1) for _ in range(2))
    assert first.objects == again.objects
    assert [int(image[0].sum()) for image in first.images] == [len(each) for each in first.objects]
    noisy = scene().simulate(4, seed=1, noise=0.2)
    assert abs((torch.stack(noisy.images) - torch.stack(first.images)).std() - 0.2) < 0.01


def comes_and_goes():
    place()
    if pyro.sample("tailed", dist.Bernoulli(0.5)):
        pyro.sample("tail", dist.Uniform(0.0, 1.0))


def with_site(name, fn, **options):
    return lambda: (place(), pyro.sample(name, fn, **options))


def compares_a_label():
    place()
    return pyro.sample("kind", programs.Choice("cat", "dog")) == "cat"


def too_flat(objects, present, world):
    return torch.zeros(len(present), 16, 16)


@pytest.mark.parametrize(
    "options, message",
    [
        ({"each": comes_and_goes}, "'tail' is sampled in some runs.*Sample it in every run"),
        (
            {"each": with_site("mix", dist.Dirichlet(torch.ones(3)))},
            "'mix' has an unsupported distribution",
        ),
        ({"each": with_site("count", dist.Poisson(1.0))}, "'count' is reserved.*rename"),
        ({"each": with_site("y", dist.Normal(0.0, 1.0), obs=torch.tensor(1.0))}, "'y' is observed"),
        ({"each": compares_a_label}, "'kind' is an index.*compare it with a number"),
        ({"each": lambda: pyro.sample("x", dist.Normal(0.0, 1.0))}, "'position'.*locate="),
        ({"renderer": too_flat}, r"shape \(5, 16, 16\) for site 'image'.*must return"),
        ({"interaction": lambda a, b: 1.0}, "at most 0"),
        ({"count": dist.Normal(0.0, 1.0)}, "'count' needs one distribution over integers"),
        ({"count": 7}, "raise max_objects"),
        ({"max_objects": 10**6}, "from 1 to 200,000"),
        ({"likelihood": programs.Gaussian}, "pass an instance"),
    ],
)
def test_a_mistake_is_named_with_its_fix(options, message):
    with pytest.raises(ProgramError, match=message):
        scene(**options)
