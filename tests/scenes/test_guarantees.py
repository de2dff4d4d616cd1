"""What users may rely on: one prior, one likelihood, conditions, doubts, limits and interrupts."""

import signal
import threading

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from PIL import Image, ImageDraw
from pyro import poutine

import inference
import programs
import renderers
from inference.scenes import sampling, threads
from inference.scenes.chain import Chain
from inference.scenes.kernels import jobs
from renderers import caching
from renderers.files.images import to_image
from tests.engine.references import RUNS, assert_near
from tests.scenes import glows
from tests.scenes.glows import SMALL


def squares():
    image = Image.new("RGB", (128, 128))
    for index in range(8):
        x, y = 20 + 40 * (index % 3), 20 + 40 * (index // 3)
        colour = ("red", "lime", "blue")[index % 3]
        ImageDraw.Draw(image).rectangle([x - 10, y - 10, x + 10, y + 10], fill=colour)
    return image


def lights(places, size, noise=0.05):
    count = len(places)
    sites = {"wide": torch.zeros(count).long(), "flux": torch.full((count,), 1.5)}
    sites |= {"turn": torch.full((count,), 0.25), "position": torch.as_tensor(places).float()}
    world = renderers.Record({"gain": torch.tensor(1.0)})
    frame = glows.field(size=size)(renderers.Record(sites), torch.ones(count).bool(), world)
    return frame + noise * torch.randn(frame.shape, generator=torch.Generator().manual_seed(0))


def grid(across, down):
    places = torch.cartesian_prod(torch.arange(across), torch.arange(down)) * 12 + 6.3
    return places, lights(places, (12 * across, 12 * down))


def test_a_ninth_object_may_hide_behind_eight():
    counts = inference.smc(programs.shapes, squares(), particles=400, runs=RUNS, seed=0).values[
        "count"
    ]
    eight, nine = ((counts == n).double().mean(1) for n in (8, 9))
    assert nine.mean() > 0.1
    assert_near(nine - 0.20 * eight, 0.0, slack=0.005)


def test_with_no_information_a_world_that_sets_the_room_keeps_its_prior():
    def dot(world):
        box = dist.Uniform(12 - 10 * world.wide, 20 + 10 * world.wide)
        pyro.sample("position", box.expand([2]).to_event(1))

    scene = programs.Scene(
        dot,
        renderers.Field(lambda dx, dy, *_: (-(dx**2 + dy**2) / 4).exp(), (32, 32), reach=5),
        max_objects=3,
        count=3,
        world=lambda: pyro.sample("wide", dist.Bernoulli(0.5)),
        interaction=lambda a, b: torch.where((a.position - b.position).norm() < 5, -torch.inf, 0.0),
        likelihood=programs.Gaussian(1000.0),
    )
    posterior = inference.smc(scene, torch.zeros(3, 32, 32), particles=200, runs=RUNS, seed=0)
    estimates = posterior.values["wide"].mean(1)
    assert estimates.std() / RUNS**0.5 < 0.08  # or 0.95, from one Z_n for both, would pass
    assert_near(estimates, 0.5)


def test_a_jpeg_file_and_its_pixels_have_one_posterior(tmp_path):
    squares().save(file := tmp_path / "squares.jpg", quality=90)
    a, b = (inference.smc(programs.shapes, x, seed=0) for x in (file, np.array(Image.open(file))))
    assert len(a.best()) == 8
    assert (a.best(), a.log_evidence) == (b.best(), b.log_evidence)


@pytest.mark.parametrize(("most", "pressed"), [(2, True), (3, False), (4, False)])
def test_a_count_that_presses_against_its_cap_is_a_doubt(most, pressed):
    scene = glows.scene(size=(36, 12), most=most, noise=0.05)
    doubts = inference.smc(scene, grid(3, 1)[1], seed=0).doubts
    assert any("max_objects" in doubt for doubt in doubts) == pressed


def test_runs_that_find_different_objects_are_a_doubt(monkeypatch):
    scene, sample = glows.scene(size=(36, 12), most=4, noise=0.05), sampling.sample

    def astray(*arguments):
        runs = sample(*arguments)
        runs[1].objects[:, 3] += 20
        return runs

    assert inference.smc(scene, lights([[6, 6]], (36, 12)), seed=0).converged
    monkeypatch.setattr(sampling, "sample", astray)
    posterior = inference.smc(scene, lights([[6, 6]], (36, 12)), seed=0)
    assert "disagree about 2 of the objects" in posterior.doubts[0]
    assert len(posterior.disputed()) == 2


def test_conditioned_sites_are_held_fixed():
    scene, image = glows.scene(size=SMALL, most=4), lights([[4, 4]], SMALL)
    gain, two = {"gain": torch.tensor(0.75)}, {"count": torch.tensor(2)}
    ways = [
        (poutine.condition(scene, gain | two), image),
        (poutine.condition(poutine.condition(scene, gain), two), image),
        (poutine.condition(scene, gain | two | {"image": image}), None),
        (poutine.condition(scene, two), {"image": image, "gain": 0.75}),
        (scene, {"image": image, "gain": 0.75, "count": 2}),
    ]
    found = [inference.smc(*way, seed=0) for way in ways]
    assert (found[0].values["gain"] == 0.75).all() and found[0].count_probs[2] == pytest.approx(1)
    assert all(each.particles.objects.equal(found[0].particles.objects) for each in found)
    with pytest.raises(ValueError, match="not on 'flux'"):
        inference.smc(scene, {"image": image, "flux": 1.0})
    with pytest.raises(ValueError, match="no probability"):
        inference.smc(scene, {"image": image, "gain": 9.0})


def test_the_evidence_of_each_count_sums_to_the_whole():
    scene, image = glows.scene(size=SMALL, most=2), lights([[4, 4]], SMALL, glows.NOISE)
    parts = [inference.smc(scene, {"image": image, "count": n}, seed=0) for n in range(3)]
    total = torch.tensor([part.log_evidence for part in parts]).logsumexp(0)
    assert inference.smc(scene, image, seed=0).log_evidence == pytest.approx(float(total), abs=0.2)


def test_the_residual_shows_no_object_under_clipped_noise():
    clean = torch.from_numpy(np.array(squares())).permute(2, 0, 1) / 255
    noise = torch.randn(clean.shape, generator=torch.Generator().manual_seed(0))
    residual = inference.smc(programs.shapes, to_image(clean + 0.3 * noise), seed=0).residual
    for part in (residual[clean == 1], residual[clean == 0]):
        assert part.mean().abs() < 4 * part.std() / len(part) ** 0.5 + 1 / 255


@pytest.mark.parametrize("shape", [(2, 1), (11, 3), (32, 32)])
def test_a_scene_with_no_size_and_no_cap_takes_any_frame(shape):
    places, image = grid(*shape)
    posterior = inference.smc(glows.scene(noise=0.05), image, particles=20, seed=0)
    found = torch.tensor([each["position"] for each in posterior.best()])
    assert len(found) == pytest.approx(len(places), rel=0.003)  # a blend of two is not ruled out
    assert torch.cdist(found, places).amin(0).max() < 0.5
    assert (posterior.path, posterior.fits) == ("compiled", True)
    gap = posterior.mean("density") - len(places) / image.numel()
    assert abs(gap) < 2 * posterior.sd("density")


def test_a_margin_lets_objects_lie_beyond_the_frame():
    def spot():
        pyro.sample("position", programs.Anywhere(margin=3))

    field = renderers.Field(lambda dx, dy, spot: (-(dx**2 + dy**2) / 8).exp(), blend="add", reach=8)
    scene = programs.Scene(spot, field, likelihood=programs.Gaussian(0.02))
    outside = renderers.Record({"position": torch.tensor([[-1.5, 9.0]])})
    (found,) = inference.smc(
        scene, field.sized((30, 20))(outside, torch.ones(1).bool()), seed=0
    ).best()
    assert found["position"] == pytest.approx([-1.5, 9.0], abs=0.1)
    assert scene.simulate(size=(30, 20), seed=0).images[0].shape == (3, 20, 30)


def test_a_seed_gives_one_answer_on_any_number_of_threads(monkeypatch):
    found = []
    for count in (1, 2, 6):
        monkeypatch.setattr(torch, "get_num_threads", lambda count=count: count)
        found.append(inference.smc(glows.scene(noise=0.05), grid(12, 9)[1], particles=10, seed=0))
    assert all(each.particles.objects.equal(found[0].particles.objects) for each in found)


def test_past_the_limits_there_is_a_refusal_before_any_move(monkeypatch):
    monkeypatch.setattr(Chain, "do", None)
    with pytest.raises(ValueError, match=r"50,000,000|50 mega"):
        inference.smc(glows.scene(), np.broadcast_to(np.uint8(0), (7100, 7100)))
    with pytest.raises(ValueError, match="200,000"):
        glows.scene(size=SMALL, most=200_001)
    with pytest.raises(ValueError, match="200,000"):
        glows.scene(mean=200_001.0)
    with pytest.raises(ValueError, match="200,000"):
        glows.scene().simulate(size=(7000, 7000))


def test_ctrl_c_stops_kernels_that_would_never_end(monkeypatch):
    ended, do = threading.Event(), Chain.do

    def endless(chain, *parts):
        try:
            chain.status.idle = 1.0
            threading.Timer(0.05, signal.raise_signal, [signal.SIGINT]).start()
            do(chain, *parts, chain.on_tiles(jobs.SWEEP, 1e12))
        except threads.Stopped:
            ended.set()
            raise

    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    monkeypatch.setattr(sampling.warmup, "fit_proposal", lambda chain, guess: endless(chain))
    with pytest.raises(KeyboardInterrupt):
        inference.smc(glows.scene(size=SMALL, most=4), lights([[4, 4]], SMALL), seed=0)
    assert ended.wait(60)


def test_what_cannot_be_lowered_is_called_back_and_the_path_says_why():
    def light(dx, dy, glow, world):
        return glows.light(dx, dy, glow, world) + 0 * torch.special.bessel_y1(1 + dx**2)

    field = renderers.Field(light, SMALL, 0.1, blend="add", reach=4, mode="L")
    noise = programs.Gaussian(0.05)
    scene = programs.Scene(glows.glow, field, max_objects=2, world=glows.lamp, likelihood=noise)
    posterior = inference.smc(scene, lights([[4, 4]], SMALL), particles=8, runs=1, seed=0)
    assert "call back renderer" in posterior.path and "bessel_y1" in posterior.path
    assert posterior.path in repr(posterior)
    (found,) = posterior.best()
    assert found["position"] == pytest.approx([4, 4], abs=0.3)
    compiled = renderers.Field(glows.light, SMALL, 0.1, blend="add", reach=4, mode="L")
    twin = programs.Scene(glows.glow, compiled, max_objects=2, world=glows.lamp, likelihood=noise)
    (other,) = inference.smc(twin, posterior.image, seed=0).best()
    assert found["flux"] == pytest.approx(other["flux"], abs=3 * other["sd"]["flux"])


def test_kernels_are_cached_in_one_folder_and_never_beside_the_source(tmp_path, monkeypatch):
    monkeypatch.setattr(caching, "folder", lambda: tmp_path)
    assert caching.jit()(doubled)(2) == 4
    assert list(tmp_path.rglob("*doubled*.nbi"))


def doubled(number):
    return 2 * number
