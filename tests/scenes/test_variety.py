"""Unusual programs and options still find their objects."""

import pyro
import pyro.distributions as dist
import pytest
import torch

import inference
import programs
from renderers import Field, Pillow, Record, Sprites

SIZE = (24, 24)


def place(world=None):
    pyro.sample("position", dist.Uniform(3.0, 21.0).expand([2]).to_event(1))


def square(canvas, each, world=None):
    x, y = map(int, each.position)
    canvas.rectangle([x - 2, y - 2, x + 2, y + 2], fill="white")


def spot(dx, dy, each, world=None):
    return (-(dx**2 + dy**2) / 6).exp()


def on_a_grid():
    pyro.sample("column", dist.Categorical(torch.ones(4)))
    pyro.sample("row", dist.Categorical(torch.ones(4)))


def cell(each):
    return 3 + 6 * each.column, 3 + 6 * each.row


def in_doubles():
    pyro.sample("position", dist.Uniform(torch.full((2,), 3.0).double(), 21.0).to_event(1))


def apart_sites():
    pyro.sample("x", dist.Uniform(3.0, 21.0))
    pyro.sample("y", dist.Normal(12.0, 4.0))


def counted():
    place()
    pyro.sample("rings", dist.Poisson(1.0))


PROGRAMS = {
    "discrete places": lambda: programs.Scene(
        on_a_grid,
        Pillow(lambda pen, each: pen.circle(cell(each), 2, "red"), SIZE),
        max_objects=3,
        locate=cell,
    ),
    "doubles": lambda: programs.Scene(in_doubles, Field(spot, SIZE), max_objects=3),
    "x and y": lambda: programs.Scene(
        apart_sites,
        Pillow(lambda pen, each: pen.circle((each.x, each.y), 3, "red"), SIZE),
        max_objects=3,
        locate=lambda each: (each.x, each.y),
    ),
    "a count site": lambda: programs.Scene(
        counted,
        Sprites(
            lambda pen, each: pen.circle([int(v) for v in each.position], 2 + each.rings, "red"),
            SIZE,
        ),
        max_objects=3,
    ),
    "a fixed count": lambda: programs.Scene(place, Sprites(square, SIZE), max_objects=5, count=2),
    "gaps in the count": lambda: programs.Scene(
        place, Sprites(square, SIZE), max_objects=5, count=programs.Choice(0, 2, 5)
    ),
    "a labelled world": lambda: programs.Scene(
        place,
        Pillow(square, SIZE, lambda world: world.sky),
        max_objects=3,
        world=lambda: pyro.sample("sky", programs.Choice("navy", "maroon")),
    ),
    "a likelihood of its own": lambda: programs.Scene(
        place,
        Field(spot, SIZE, mode="L"),
        max_objects=3,
        likelihood=lambda mean, world: dist.Laplace(mean, 0.04),
    ),
    "heavy tails": lambda: programs.Scene(
        place, Field(spot, SIZE, reach=7), max_objects=3, likelihood=programs.Cauchy()
    ),
    "many slots": lambda: programs.Scene(
        place, Sprites(square, SIZE), max_objects=300, count=dist.Poisson(2.0)
    ),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_two_objects_are_found(name):
    scene = PROGRAMS[name]()
    truth = scene.simulate(12, noise=0.05, seed=0)
    clean = scene.simulate(12, noise=0.0, seed=0)
    row = next(row for row, objects in enumerate(truth.objects) if len(objects) == 2)
    posterior = inference.smc(scene, truth.images[row], particles=40, seed=0)
    assert len(posterior.best()) == 2
    assert posterior.fits
    if scene.ladder().rungs > 1:
        assert (posterior.reconstruction - clean.images[row]).abs().max() < 0.15


@pytest.mark.parametrize("name", ["doubles", "x and y", "a labelled world", "heavy tails"])
def test_an_empty_scene_is_found_even_by_one_particle(name):
    scene = PROGRAMS[name]()
    truth = scene.simulate(12, seed=0)
    image = next(image for image, objects in zip(truth.images, truth.objects) if not objects)
    assert inference.smc(scene, image, particles=1, seed=0).best() == []


def test_discs_that_touch_are_found_under_an_interaction_that_forbids_overlap():
    def disc():
        pyro.sample("radius", dist.Uniform(3.0, 5.0))
        pyro.sample("position", dist.Uniform(0.0, 64.0).expand([2]).to_event(1))

    def apart(a, b):
        return torch.where((a.position - b.position).norm() < a.radius + b.radius, -torch.inf, 0.0)

    def cover(dx, dy, disc):
        return (disc.radius + 0.5 - torch.hypot(dx, dy)).clamp(0, 1)

    renderer = Field(cover, (64, 64), reach=6, mode="L")
    scene = programs.Scene(
        disc, renderer, max_objects=12, interaction=apart, likelihood=programs.Gaussian(0.1)
    )
    places = torch.cartesian_prod(
        torch.tensor([10.0, 18.0, 42.0, 50.0]), torch.tensor([10.0, 32.0, 54.0])
    )
    image = renderer(
        Record({"radius": torch.full((12,), 4.02), "position": places}), torch.ones(12).bool()
    )
    posterior = inference.smc(scene, image, particles=40, seed=0)
    assert len(posterior.best()) == 12
    found = torch.tensor([each["position"] for each in posterior.best()])
    assert torch.cdist(found, places).amin(0).max() < 0.3
    drawn = posterior.sample(seed=0)["objects"]
    drawn = [
        Record({name: torch.tensor(each[name]) for name in ("radius", "position")})
        for each in drawn
    ]
    assert all(apart(a, b) == 0 for index, a in enumerate(drawn) for b in drawn[:index])
