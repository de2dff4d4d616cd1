"""The VAD paper's own parts, at a small size."""

import math

import pytest
import torch
from pyro import poutine
from pyro.infer import TraceMeanField_ELBO

from inference.agents.paper import PaperModel
from programs.agents.relational import Annealing, Sizes
from renderers.files.videos import Clip
from tests.strays import no_strays
from unrender.agents import ranking
from unrender.agents.worlds.arena import Arena

SMALL = Sizes(side=16, slots=3, slot=16, channels=12, layers=1)


def test_a_prediction_depends_on_every_slot_and_on_its_own_action_only():
    model = PaperModel(SMALL).model
    slots, actions = torch.randn(3, 16), torch.rand(3, 5)
    by_slot, by_action = torch.autograd.functional.jacobian(model.predict, (slots, actions))
    assert (by_slot.abs().sum((1, 3)) > 0).all()
    assert torch.equal(by_action.abs().sum((1, 3)) > 0, torch.eye(3).bool())


def test_the_loss_is_equations_4_and_5():
    parts, frames, annealing = PaperModel(SMALL), torch.rand(2, 3, 3, 16, 16), Annealing(0.5, 0.3)
    model, guide = parts.model, parts.guide
    for head in (model.head, guide.inverse):  # so that the KL divergence is not near zero
        torch.nn.init.normal_(head[-1].weight)
    torch.manual_seed(0)
    loss = TraceMeanField_ELBO().differentiable_loss(model, guide, frames, annealing)
    torch.manual_seed(0)
    actions = poutine.trace(guide).get_trace(frames, annealing).nodes["action"]["value"]

    def log_normal(value, mean):
        return (-((value - mean) ** 2) / 2 - math.log(2 * math.pi) / 2).sum()

    slots = guide.encoder(frames)
    before, after = slots[:, :-1], slots[:, 1:]
    q, policy = guide.inverse(torch.cat([before, after], -1)).softmax(-1), model.policy(before)
    divergence = (q * (q.log() - policy.log_softmax(-1))).sum()
    predicted = model.predict(before, actions)
    elbo = log_normal(after, predicted) - divergence
    expected = (-log_normal(frames[:, 1:], model.decoder(predicted)) - 0.3 * elbo) / 2
    assert divergence > 5 and loss.item() == pytest.approx(expected.item(), abs=0.01)
    loss.backward()
    assert all(each.grad.abs().sum() > 0 for each in parts.parameters() if each.ndim > 1)


def test_annealing_runs_from_the_papers_first_temperature_to_its_last():
    first, last = Annealing.at(0.0), Annealing.at(1.0)
    assert (first.temperature, last.temperature) == (1.0, 0.1) and first.weight < last.weight


def test_it_overfits_a_few_episodes_and_survives_a_file(tmp_path):
    world = Arena(("bounce",), landmarks=0, radius=14, speed=12, colours=((255,) * 3, 0, (0,) * 3))
    clips = [Clip("episode", world.film(seed, 2).frames) for seed in range(3)]
    parts = PaperModel(SMALL)
    parts.fit(clips, steps=200, batch=4, lr=2e-3)
    parts.save(tmp_path / "paper.safetensors")
    parts = PaperModel.load(tmp_path / "paper.safetensors")
    pairs = torch.stack([parts.frames(clip)[:2] for clip in clips]) / 255
    guided = poutine.trace(parts.guide).get_trace(pairs, Annealing.at(1.0))
    trace = poutine.trace(poutine.replay(parts.model, guided)).get_trace(pairs, Annealing.at(1.0))
    error = (trace.nodes["frames"]["fn"].mean - pairs[:, 1:]).square().mean()
    assert error < 0.3 * pairs[:, 1].var(0, correction=0).mean()  # the mean frame's error


def test_every_slot_is_ranked_for_every_agent():
    pytest.importorskip("mpe2")
    scores = ranking.score("mpe", PaperModel(SMALL), 1, 0)
    assert [len(scores["action_by_agent"][split]) for split in ("familiar", "novel")] == [2, 3]


def test_no_tensor_is_made_off_the_device():
    parts, frames = PaperModel(SMALL), torch.rand(1, 2, 3, 16, 16)
    with no_strays():
        guided = poutine.trace(parts.guide).get_trace(frames, Annealing.at(0.5))
        trace = poutine.trace(poutine.replay(parts.model, guided)).get_trace(
            frames, Annealing.at(0.5)
        )
    assert trace.log_prob_sum().isfinite()


@pytest.mark.gpu
def test_a_gpu_gives_the_same_slots():
    parts, clip = PaperModel(SMALL), Clip("episode", Arena().film(0, 3).frames)
    here = parts.slots(clip)
    assert torch.allclose(parts.cuda().slots(clip).cpu(), here, atol=2e-2)
    assert parts.fit([clip], steps=3, device="cuda").isfinite().all()
