"""Guides that are trained on crops serve frames of any size; and training shares its cores."""

from functools import cache

import pytest
import torch

import inference
import programs
from guides import cells
from guides.guide import Guide, load
from inference.learning import sharing
from tests.app.conftest import unrender
from tests.scenes import glows
from tests.scenes.test_guarantees import grid, lights
from unrender import results

SPOTS = """
import pyro, pyro.distributions as dist, programs, renderers

def spot():
    pyro.sample("flux", dist.Uniform(0.4, 0.6))
    pyro.sample("position", programs.Anywhere())

light = lambda dx, dy, spot: spot.flux * (-(dx**2 + dy**2) / 3).exp()
field = renderers.Field(light, background=0.1, blend="max", reach=12, mode="L")
spots = programs.Scene(spot, field, likelihood=programs.Gaussian(0.02))
"""


def scene():
    return glows.scene(reach=8, noise=0.05)


@cache
def trained():
    return inference.compile(scene(), steps=100, batch=8, width=16, progress=False)


def seen(image):
    with torch.no_grad():
        slots = trained()(image[None], 10_000)
    places = slots.anchors + slots.modes[..., trained().location]
    return places[slots.presence > 0.3], slots.presence[slots.presence > 0.3]


def test_a_frame_taken_in_parts_gives_the_proposals_of_the_whole(monkeypatch):
    places = torch.cartesian_prod(torch.arange(17.0), torch.arange(11.0)) * 27.3 + 9
    image = lights(places, (470, 300))
    found, presence = seen(image)
    assert (torch.cdist(places, found).amin(1) < 3).float().mean() > 0.9
    monkeypatch.setattr(cells, "_PART", 1024)
    whole, whole_presence = seen(image)
    gaps, nearest = (found[:, None] - whole).norm(dim=-1).min(1)
    assert len(found) == len(whole) and gaps.max() < 1e-3
    torch.testing.assert_close(presence, whole_presence[nearest], atol=1e-4, rtol=0)


@pytest.mark.parametrize("shape", [(1, 1), (24, 3)])
def test_a_stored_guide_serves_any_frame(shape, tmp_path):
    (places, image), file = grid(*shape), tmp_path / "guide.safetensors"
    trained().save(file)
    found = inference.smc(scene(), image, guide=file, particles=20, seed=0).best()
    assert len(found) == len(places)
    load(file).check(scene().sized((50, 40)))
    with pytest.raises(ValueError, match="any size"):
        load(file).check(programs.shapes)


def test_a_count_for_whole_frames_does_not_fill_the_crops(monkeypatch):
    counts, loss = [], Guide.loss

    def watched(self, prior, scenes, images):
        counts.append(scenes.count)
        return loss(self, prior, scenes, images)

    monkeypatch.setattr(Guide, "loss", watched)
    inference.compile(glows.scene(mean=5000.0), steps=2, batch=8, width=8, progress=False)
    assert 0 < torch.cat(counts).float().mean() < 200
    with pytest.raises(ValueError, match="needs a scene with a size"):
        inference.compile(scene(), backbone="sa-mesh")


def test_a_scene_with_no_size_and_no_cap_is_calibrated():
    ranks = inference.sbc(glows.scene(reach=16, noise=0.15), trials=48, seed=0)
    assert ranks.passed, ranks
    assert "count" in ranks.values


def test_the_commands_sample_compile_and_infer_such_a_scene(tmp_path):
    (tmp_path / "spots.py").write_text(SPOTS)
    program, guide = f"{tmp_path / 'spots.py'}:spots", tmp_path / "spots.safetensors"
    drawn, found = tmp_path / "drawn", tmp_path / "found"
    options = "--count", 3, "--size", 90, 50, "--noise", 0.02
    assert unrender("sample", program, *options, "--out", drawn) == 0
    assert unrender("compile", program, "--steps", 3, "--out", guide) == 0
    assert unrender("infer", program, drawn / "images", "--guide", guide, "--out", found) == 0
    truths, answers = (results.read(each / "scenes.json")["scenes"] for each in (drawn, found))
    assert sum(len(truth["objects"]) for truth in truths) > 3
    for truth, answer in zip(truths, answers, strict=True):
        assert (answer["width"], answer["height"], answer["fits"]) == (90, 50, True)
        assert abs(len(answer["objects"]) - len(truth["objects"])) <= 1


def test_training_gives_up_threads_while_the_cores_are_busy(monkeypatch):
    clocks, used = {"wall": 0.0, "own": 0.0}, [4]
    monkeypatch.setattr(sharing, "monotonic", lambda: clocks["wall"])
    monkeypatch.setattr(sharing, "thread_time", lambda: clocks["own"])
    monkeypatch.setattr(torch, "get_num_threads", lambda: used[-1])
    monkeypatch.setattr(torch, "set_num_threads", used.append)

    def run(step, seconds, share):
        for _ in range(seconds):
            clocks.update(wall=clocks["wall"] + 1, own=clocks["own"] + share)
            step()

    with sharing.Sharing(True) as step:
        run(step, 50, 0.98)
        assert used == [4]
        run(step, 50, 0.5)
        assert used == [4, 2, 1]
        run(step, 25, 0.98)
        assert used[-1] == 2
    assert used[-1] == 4
