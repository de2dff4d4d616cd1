import math

import pytest
import torch
from pyro import poutine
from scipy import stats

import programs
from programs.plateau import Plateau
from programs.tabletop import margins
from renderers import Record
from renderers.raytracing import studio


def test_a_plateau_is_normalised_and_matches_its_draws():
    plateau, grid = Plateau(1.0, 0.5, 0.2), torch.linspace(-4, 6, 20001)
    below = plateau.log_prob(grid).exp().double().cumsum(0) * 5e-4
    assert below[-1] == pytest.approx(1, abs=1e-4)
    torch.manual_seed(0)
    draws = plateau.expand([50]).sample([200]).flatten()
    assert stats.kstest(below[torch.searchsorted(grid, draws)], "uniform").pvalue > 0.01


def test_it_is_a_pyro_model():
    trace = poutine.trace(programs.clevr).get_trace()
    sites = {"shape", "size", "color", "material", "rotation", "position", "camera", "lamps"}
    assert sites <= trace.nodes.keys()
    assert trace.nodes["image"]["value"].shape == (3, 160, 240)
    assert trace.log_prob_sum().isfinite()


def solid(position, size, shape=studio.SPHERE):
    sites = {"shape": shape, "size": size, "rotation": 40.0}
    return Record(
        {name: torch.tensor(value) for name, value in sites.items()} | {"position": position}
    )


@pytest.mark.parametrize(
    ("ahead", "across", "sizes", "allowed"),
    [
        (0.41, 2.0, (1, 1), True),
        (0.35, 2.0, (0, 0), False),
        (2.0, -0.35, (0, 0), False),
        (0.68, 0.68, (0, 0), True),
        (0.68, 0.68, (0, 1), False),
        (1.13, 1.13, (1, 1), False),
    ],
)
def test_margins(ahead, across, sizes, allowed):
    right, behind = torch.tensor([[0.65631, 0.75449], [-0.75449, 0.65631]])
    places = torch.zeros(2), ahead * behind + across * right
    a, b = (solid(place, size) for place, size in zip(places, sizes))
    assert margins(a, b) == 0 if allowed else -math.inf < margins(a, b) < -10


def test_the_margins_forbid_what_the_camera_cannot_see():
    """A small solid behind a large cube shows if it changes the frame by changing its colour."""
    world = Record({"camera": torch.tensor(studio.CAMERA), "lamps": torch.zeros(3, 3)})
    cube, seen = solid(torch.tensor([-0.56, -2.14]), 1, studio.CUBE), set()
    for y in torch.linspace(-2.9, -1.8, 12):
        small = solid(torch.tensor([-1.9, y]), 0)
        pair = {name: torch.stack([cube[name], small[name]]) for name in cube}
        red, cyan = (
            programs.clevr.renderer(
                Record(
                    pair | {"color": torch.tensor([0, color]), "material": torch.tensor([0, 0])}
                ),
                torch.ones(2, dtype=torch.bool),
                world,
            )
            for color in (1, 6)
        )
        pixels = int(((red - cyan).abs().amax(0) > 0.1).sum())
        assert margins(cube, small) == margins(small, cube)
        if pixels > 20 or not pixels:
            assert (margins(cube, small) == 0) == (pixels > 0)
            seen.add(pixels > 0)
    assert seen == {True, False}


def test_draws_have_the_generators_statistics(prior, scenes):
    """Of CLEVR's objects 53% are small, and the sd of x and y is 1.89 where a uniform's is 1.73.
    The generator places one object at a time, which pushes them outwards a little less."""
    assert set(scenes.count.tolist()) == set(range(3, 11))
    things = prior.each.layout.unpack(scenes.objects[scenes.present])
    assert (things.size == 0).float().mean() == pytest.approx(0.533, abs=0.04)
    assert 1.85 < things.position.std() < 2.0
    potential = prior.interaction.total(scenes.objects, scenes.present, scenes.depth)
    # A soft wall that is touched costs half a nat on average, and about one is in a full scene.
    assert potential[scenes.count >= 9].mean() > -1


def test_no_pixel_can_tell_a_warp_from_a_moved_layout(prior, scenes):
    plain, warped = scenes[:4].clone(), scenes[:4].clone()
    columns = prior.world.layout["warp"].columns
    plain.world[:, columns], warped.world[:, columns] = 0.0, torch.tensor([2.0, 0.1, -0.05])
    things = prior.each.layout.unpack(plain.objects)
    turned = torch.view_as_complex(things.position.contiguous()) * math.e ** (1j * math.radians(2))
    moved = {"position": torch.view_as_real(turned + 0.1 - 0.05j), "rotation": things.rotation + 2}
    plain.objects = prior.each.layout.pack(moved, plain.objects)
    assert (programs.clevr.render(plain) - programs.clevr.render(warped)).abs().max() < 2e-3
