"""Importance sampling and score-resample against enumeration."""

import copy
import math
from functools import cache

import pytest
import torch

import inference
import programs
from inference.scenes import entry, slots
from inference.scenes.chain import Chain
from inference.scenes.slots import SlotProposal
from tests.paper import tiny
from tests.strays import no_strays

METHODS = [inference.importance, inference.score_resample]
RUNS = 20


@cache
def problem(name):
    scene = getattr(tiny, name)()
    return scene, *tiny.enumerate_posterior(scene, tiny.image())


@cache
def guide_for(name, kind):
    if kind == "prior":
        return kind
    backbone = "sa-mesh" if kind == "sa-mesh" else "cells"
    scene = problem(name)[0]
    return inference.compile(scene, steps=40, backbone=backbone, width=16, progress=False)


def errors(method, name, guide, particles=2500):
    """How many standard errors the evidence is out by, overall and for each count; and the
    evidence's relative standard error."""
    scene, log_evidence, count_probs = problem(name)
    posterior = method(scene, tiny.image(), guide=guide, particles=particles, runs=RUNS, seed=1)
    ratios = (posterior.outcome.log_evidence - log_evidence).exp()
    counts = posterior.values["count"][..., None] == torch.arange(tiny.MOST + 1)
    shares = (posterior.outcome.log_weights.exp()[..., None] * counts).sum(1)
    estimates = torch.cat([ratios[:, None], ratios[:, None] * shares], 1)
    truth = torch.cat([torch.ones(1), count_probs])
    # An interaction's normaliser is itself estimated, to about 2%.
    error = (estimates.var(0) / RUNS + (0.02 * truth * bool(scene.interaction)) ** 2).sqrt()
    return (estimates.mean(0) - truth).abs() / (error + 2e-3), float(error[0])


# Score-resample is greedy, so on the sharper scene a poor guide leaves it too noisy to test.
CASES = [
    (method, name, kind)
    for method in METHODS
    for name in ("plain", "elaborate")
    for kind in ("prior", "cells", "sa-mesh")
    if method is inference.importance or name == "elaborate" or kind == "prior"
]


@pytest.mark.parametrize(("method", "name", "kind"), CASES)
def test_evidence_and_count_match_enumeration(method, name, kind):
    scores, precision = errors(method, name, guide_for(name, kind))
    assert scores.max() < 4
    assert precision < 0.15


@pytest.mark.parametrize("method", METHODS)
def test_a_weight_that_counts_lists_as_sets_is_caught(method, monkeypatch):
    right = SlotProposal.log_ratio

    def wrong(self, scenes, sceptical):
        return right(self, scenes, sceptical) - (scenes.count + 1).lgamma()

    monkeypatch.setattr(SlotProposal, "log_ratio", wrong)
    assert errors(method, "elaborate", guide_for("elaborate", "cells"))[0].max() > 6


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("bias", [-30.0, 30.0])
def test_a_guide_that_is_sure_and_wrong_hides_nothing(method, bias):
    guide = copy.deepcopy(guide_for("elaborate", "cells"))
    torch.nn.init.constant_(guide.backbone.presence.bias, bias)
    scores, precision = errors(method, "elaborate", guide)
    assert scores.max() < 4
    assert precision < 0.3


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("kind", ["cells", "sa-mesh"])
def test_masking_everything_gives_back_the_prior(method, kind, monkeypatch):
    monkeypatch.setattr(slots, "_NEARBY", 2)  # so that many objects come from slots further off
    scene, guide = problem("plain")[0], guide_for("plain", kind)
    mask = torch.zeros(tiny.HEIGHT, tiny.WIDTH)
    posterior = method(scene, tiny.image(), guide=guide, mask=mask, particles=50000, seed=0)
    error = 4 / math.sqrt(2 * posterior.outcome.ess.min())
    assert error < 0.15
    assert posterior.log_evidence == pytest.approx(0, abs=error)
    assert posterior.count_probs.tolist() == pytest.approx([0.25] * 4, abs=error / 2)


def test_calibration_reaches_its_ess_with_the_sigma_that_it_reports():
    def run(scale, **options):
        renderer = problem("plain")[0].renderer
        likelihood = programs.Gaussian(scale)
        scene = programs.Scene(tiny.block, renderer, max_objects=3, likelihood=likelihood)
        return inference.importance(scene, tiny.image(), particles=500, seed=0, **options)

    sharp, calibrated = run(0.02), run(0.02, calibrate=0.2)
    assert sharp.ess < 20
    assert calibrated.ess == pytest.approx(100, rel=0.02)
    assert calibrated.calibration.reached
    assert calibrated.log_evidence == sharp.log_evidence
    assert torch.allclose(run(calibrated.sigma).weights, calibrated.weights, atol=1e-5)


def test_calibration_with_a_guide_reaches_its_ess_and_keeps_the_objects():
    image = render_balls(ring(8)[::2] + torch.tensor([0.0, 3.0]))
    image = image + 0.1 * torch.randn(image.shape, generator=torch.Generator().manual_seed(0))
    posterior = inference.importance(programs.shapes, image, calibrate=0.5, seed=0)
    assert posterior.ess == pytest.approx(50, rel=0.02)
    assert posterior.sigma > 0.1
    assert len(posterior.best()) == 4


def ring(count):
    """Objects at one distance from the origin, which the paper's ordering cannot tell apart."""
    angles = torch.linspace(0.2, 1.37, count)
    return torch.stack([angles.cos(), angles.sin()], 1).mul(110).floor() + 0.5


def render_balls(positions):
    objects = {name: torch.zeros(len(positions)).long() for name in ("shape", "size", "color")}
    layout = programs.shapes.prior(torch.device("cpu")).each.layout
    rows = layout.pack(objects | {"position": positions}, torch.zeros(len(positions), 5))
    return programs.shapes.renderer(layout.unpack(rows), torch.ones(len(rows), dtype=torch.bool))


def test_slots_keep_every_object_and_distance_says_that_it_is_inexact():
    image = render_balls(ring(6))
    by_slot = inference.score_resample(programs.shapes, image, seed=0)
    found = torch.tensor([each["position"] for each in by_slot.best()])
    assert len(found) == 6
    assert torch.cdist(ring(6), found).amin(1).max() < 1
    by_distance = inference.score_resample(programs.shapes, image, seed=0, align="distance")
    assert "not exact" in by_distance.doubts[0]
    with pytest.raises(ValueError, match="align must be one of"):
        inference.score_resample(programs.shapes, image, align="size")


def test_distance_adds_objects_outwards_from_the_origin():
    positions = torch.tensor([[100.5, 90.5], [20.5, 20.5], [30.5, 70.5]])
    image = render_balls(positions)
    scenes = inference.score_resample(programs.shapes, image, seed=0, align="distance").central
    assert (scenes.objects[0, :3, 3:] - positions[[1, 2, 0]]).abs().max() < 1


@pytest.mark.parametrize("method", METHODS)
def test_an_image_beyond_the_program_gets_an_answer_that_does_not_fit(method):
    grid = torch.cartesian_prod(*[torch.arange(10.5, 120, 20)] * 2)
    crowd, empty = method(programs.shapes, [render_balls(grid), torch.zeros(3, 128, 128)], seed=0)
    assert not crowd.fits
    assert empty.fits
    assert empty.best() == []


@pytest.mark.parametrize("method", METHODS)
def test_no_tensor_is_made_without_a_device(method, monkeypatch):
    """Programs are always lowered and scored on the CPU, so only the samplers are watched."""
    scene, guide, image = problem("elaborate")[0], guide_for("elaborate", "sa-mesh"), tiny.image()
    expected, weigh = method(scene, image, guide=guide, seed=0), entry._weigh

    def watched(*args, **options):
        with no_strays():
            return weigh(*args, **options)

    def unwatched(chain, *jobs, do=Chain.do):
        with torch._C.DisableTorchFunction():
            return do(chain, *jobs)

    monkeypatch.setattr(entry, "_weigh", watched)
    monkeypatch.setattr(Chain, "do", unwatched)
    assert method(scene, image, guide=guide, seed=0).best() == expected.best()


@pytest.mark.gpu
@pytest.mark.parametrize("method", METHODS)
def test_gpu_matches_enumeration(method):
    def on_gpu(*args, **options):
        return method(*args, device="cuda", **options)

    assert errors(on_gpu, "elaborate", guide_for("elaborate", "sa-mesh"))[0].max() < 4
