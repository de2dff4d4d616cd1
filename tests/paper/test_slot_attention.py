import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import inference
import programs
from guides.guide import Guide, load
from guides.slot_attention import assign, mesh, sinkhorn
from programs.context import seeded
from tests.paper import tiny
from tests.paper.made import CPU


@given(st.integers(0, 10**6))
def test_a_plan_has_the_masses_that_were_asked_for(seed):
    with seeded(seed, CPU):
        cost = torch.randn(2, 3, 7)
        slots, places = torch.randn(2, 3).softmax(1), torch.randn(2, 7).softmax(1)
    plan = sinkhorn(cost, slots, places, iterations=60)[0]
    assert torch.allclose(plan.sum(2), slots, atol=1e-4)
    assert torch.allclose(plan.sum(1), places, atol=1e-4)


def test_mesh_breaks_the_tie_between_identical_objects():
    cost, ones = torch.zeros(8, 3, 3), torch.ones(8, 3)
    assert torch.allclose(sinkhorn(cost, ones, ones)[0], torch.tensor(1 / 3))
    with seeded(0, CPU):
        plan = mesh(cost, ones, ones)
    assert plan.amax(2).min() > 0.9
    assert (plan.argmax(2).sort().values == torch.arange(3)).all()


def test_assignment_is_optimal_within_each_scene():
    cost = torch.tensor([[1.0, 2.0, 9.0], [1.0, 5.0, 9.0], [0.0, 3.0, 3.0]])
    assert assign(cost, torch.tensor([2, 0, 1])).tolist() == [1, 0, 0]


def test_every_parameter_gets_a_gradient():
    scene = programs.shapes
    with seeded(0, CPU):
        guide = Guide.for_scene(scene, "sa-mesh", width=16)
        scenes = scene.prior(CPU).sample(4, scene.ladder())
        guide.loss(scene.prior(CPU), scenes, scene.render(scenes)).backward()
    assert not [name for name, value in guide.named_parameters() if not value.grad.any()]


def test_a_guide_is_saved_with_its_command_and_watched_at_each_step(tmp_path):
    scene, seen, out = tiny.plain(), [], tmp_path / "guide.safetensors"
    options = {"command": "unrender compile", "watch": lambda step, guide: seen.append(step)}
    guide = inference.compile(
        scene, steps=3, backbone="sa-mesh", out=out, progress=False, **options
    )
    assert seen == [0, 1, 2]
    assert load(out).config["training"]["command"] == "unrender compile"
    first, second = (
        inference.importance(scene, tiny.image(), guide=g, seed=0) for g in (guide, out)
    )
    assert first.log_evidence == second.log_evidence


@pytest.mark.gpu
def test_a_plan_on_a_gpu_is_the_cpus():
    cost, ones = torch.randn(2, 4, 4), torch.ones(2, 4)
    on_gpu = sinkhorn(cost.cuda(), ones.cuda(), ones.cuda())[0]
    assert torch.allclose(on_gpu.cpu(), sinkhorn(cost, ones, ones)[0], atol=1e-5)
