"""The engine makes every tensor on the device that it was given."""

import pyro
import pyro.distributions as dist
import pytest
import torch

import inference
from tests.engine.references import PAIR_EVIDENCE, RUNS, Walk, assert_matches, kalman, normal_pair
from tests.strays import no_strays

ONE, YS = torch.ones(()), torch.tensor([0.5, -1.0, 2.0])


def mixed(one, ys):
    scale = pyro.sample("scale", dist.Gamma(one, 0.1 * one))
    count = pyro.sample("count", dist.Poisson(scale))
    with pyro.plate("rows", 3, device=one.device):
        z = pyro.sample("z", dist.Bernoulli(one / 2))
        pyro.sample("y", dist.Normal(z if count > 1 else -z, scale), obs=ys)


def switches(one, ys):
    first = pyro.sample("first", dist.Bernoulli(one / 3))
    with pyro.plate("rows", 3, device=one.device):
        pyro.sample(
            "y", dist.Normal(pyro.sample("z", dist.Bernoulli(one / 2)) + first, one), obs=ys
        )


class Flips:
    def init(self, state, one):
        state["z"] = pyro.sample("z", dist.Bernoulli(one / 2))

    def step(self, state, y):
        state["z"] = pyro.sample("z", dist.Bernoulli(0.1 + 0.8 * state["z"]))
        pyro.sample("y", dist.Normal(state["z"], 0.3), obs=y)


CALLS = {
    "smc": lambda **on: inference.smc(mixed, args=(ONE, YS), particles=300, seed=0, **on),
    "importance": lambda **on: inference.importance(switches, args=(ONE, YS), seed=0, **on),
    "filter": lambda **on: inference.smc(Flips(), YS, args=(ONE,), seed=0, **on),
    "exact": lambda **on: inference.exact(switches, args=(ONE, YS), **on),
    "exact chain": lambda **on: inference.exact(Flips(), YS, args=(ONE,), **on),
}


@pytest.mark.parametrize("name", CALLS)
def test_no_tensor_is_made_without_a_device(name):
    expected = CALLS[name]().log_evidence
    with no_strays():
        assert CALLS[name]().log_evidence == expected


@pytest.mark.gpu
@pytest.mark.parametrize("name", CALLS)
def test_a_gpu_agrees_with_the_cpu(name):
    cpu, gpu = CALLS[name](), CALLS[name](device="cuda")
    assert gpu.log_evidence == pytest.approx(cpu.log_evidence, abs=1e-4 if "exact" in name else 0.4)
    assert gpu.mean("z").device.type == "cpu"


@pytest.mark.gpu
def test_programs_that_name_no_device_run_on_a_gpu():
    options = {"runs": RUNS, "seed": 0, "device": "cuda"}
    assert_matches(inference.smc(normal_pair, {"y": 2.0}, **options), PAIR_EVIDENCE, x=1.0)
    assert_matches(inference.smc(Walk(), YS, **options), kalman(YS.tolist())[1].sum())
