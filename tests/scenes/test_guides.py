import math

import pyro
import pyro.distributions as dist
import pytest
import torch

import inference
import programs
import renderers
from guides import guide as guides
from guides.heads import Categorical, Circular, Logistic

REALS = torch.linspace(-150, 150, 300_001)


@pytest.mark.parametrize(
    "head, grid",
    [
        (Categorical(2, 3), torch.arange(2.0, 5.0)),
        (Logistic(1.0, 2.0), REALS),
        (Logistic(1.0, 2.0, low=0.0, high=3.0), torch.linspace(0, 3, 3001)),
        (Logistic(0.0, 0.5, log=True), REALS[REALS > 0]),
        (Logistic(2.0, 2.0, low=-0.5, whole=True), torch.arange(100.0)),
        (Circular(0.0, 90.0), torch.linspace(0, 90, 9001)),
    ],
)
def test_a_heads_density_sums_to_one_and_describes_its_draws(head, grid):
    torch.manual_seed(0)
    parameters = torch.tensor([0.4, 0.7, -0.3])[: head.parameters]
    mass = (
        head.log_prob(parameters.expand(len(grid), -1), grid).exp()
        * (grid[-1] - grid[0])
        / (len(grid) - 1)
    )
    assert abs(mass.sum() - 1) < 2e-3
    draws = head.draw(parameters.expand(4000, -1), greedy=False)
    assert abs(draws.mean() - mass @ grid) < 4 * draws.std() / math.sqrt(4000)


def everything():
    kind = pyro.sample("kind", programs.Choice("a", "b"))
    pyro.sample("twin", dist.Bernoulli(0.02 + 0.96 * kind))
    pyro.sample("spots", dist.Poisson(3.0))
    pyro.sample("share", dist.Beta(2.0, 2.0))
    pyro.sample("mass", dist.LogNormal(0.0, 1.0))
    pyro.sample("charge", dist.Normal(0.0, 1.0))
    pyro.sample("heading", dist.VonMises(1.0, 2.0))
    pyro.sample("tint", dist.Uniform(0.0, 1.0).expand([3]).to_event(1))
    pyro.sample("position", dist.Uniform(0.0, 16.0).expand([2]).to_event(1))


@pytest.fixture(scope="module")
def compiled():
    renderer = renderers.Pillow(
        lambda canvas, each: canvas.circle(each.position, 2, "white"), (16, 16)
    )
    scene = programs.Scene(everything, renderer, max_objects=1, count=1)
    return scene, inference.compile(scene, steps=120, width=16, progress=False)


def test_every_kind_of_site_gets_a_head_and_dependence_is_learnt(compiled):
    scene, guide = compiled
    torch.manual_seed(0)
    with torch.no_grad():
        slots = guide(scene.simulate(seed=0).images[0][None], 1)
        values = guide.heads.draw(slots.features[0, :1].expand(2000, -1))
    sites = scene.prior(torch.device("cpu")).each.layout.unpack(values)
    # The image shows neither site, so independent heads would agree half the time.
    assert 0.3 < sites.kind.float().mean() < 0.7
    assert (sites.kind == sites.twin).float().mean() > 0.85
    assert abs(sites.spots.mean() - 3) < 0.6
    assert sites.mass.min() > 0
    assert 0 <= sites.share.min() < sites.share.max() <= 1
    assert abs(torch.atan2(sites.heading.sin().mean(), sites.heading.cos().mean()) - 1) < 0.3


def test_sites_that_no_pixel_shows_keep_their_prior(compiled):
    scene, guide = compiled
    posterior = inference.smc(
        scene, scene.simulate(seed=0, noise=0.3).images[0], guide=guide, particles=600, seed=0
    )
    found = posterior.best()[0]
    assert abs(found["charge"]) < 0.3
    assert abs(found["sd"]["charge"] - 1) < 0.25
    assert abs(posterior.label_probs()[0]["kind"]["a"] - 0.5) < 0.1
    assert abs(found["share"] - 0.5) < 0.07


def test_a_guide_loads_whole_and_is_refused_by_another_program(compiled, tmp_path):
    _, guide = compiled
    guide.save(tmp_path / "guide.safetensors")
    loaded = guides.load(tmp_path / "guide.safetensors")
    torch.testing.assert_close(loaded.state_dict(), guide.state_dict(), rtol=0, atol=0)
    with pytest.raises(
        ValueError, match=r"compiled for the program 'everything'.*not for 'shapes'"
    ):
        inference.smc(
            programs.shapes, torch.zeros(3, 128, 128), guide=tmp_path / "guide.safetensors"
        )
