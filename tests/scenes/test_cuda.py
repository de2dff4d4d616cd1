"""The moves' source on CUDA: under numba's simulator, as PTX, and on a card if there is one."""

import math
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import inference
from inference.scenes import cuda
from inference.scenes.kernels import jobs
from inference.scenes.kernels.state import MEAN
from tests.paper.made import target_of
from tests.scenes import blobs, glows
from tests.scenes.glows import SMALL, TILED
from tests.scenes.test_guarantees import grid, lights
from tests.scenes.test_joint import chain_for

BLENDS = "add", "over", "max"
GPU = torch.device("cuda", 0)


def started(blend):
    """A chain on a tiled frame, with a few objects."""
    scene = glows.scene(blend, mean=14.0, interaction=glows.apart).sized(TILED)
    chain = chain_for(scene, lights([[x, 6] for x in range(5, TILED[0], 15)], TILED, glows.NOISE))
    worlds = np.ones((1, chain.state.worlds.shape[1]))
    worlds[:, 0] = 0.5
    chain.hold(chain.state.rows[:0], np.zeros(1, int), worlds)
    chain.do([(jobs.LOAD, 0, 0)], chain.on_tiles(jobs.SWEEP, 20.0) * 5)
    return chain


def compare(blend):
    """Each tile has its own random numbers, so both devices make the same moves."""
    here, there = started(blend), started(blend)
    there.sweeper, path = cuda.sweeper(there.target, GPU)
    assert path == "compiled, with the objects' moves on CUDA"
    before = here.tiles.accepted.sum()
    for chain in (here, there):
        chain.do(chain.on_tiles(jobs.SWEEP, 20.0) * 2, [(jobs.RECORD, 0, 0)])
    assert here.tiles.accepted.sum() - before > 20
    assert (here.tiles.accepted == there.tiles.accepted).all()
    np.testing.assert_allclose(there.held([-1])[0], here.held([-1])[0], atol=1e-6)
    np.testing.assert_allclose(there.plane(MEAN), here.plane(MEAN), atol=1e-4)


def simulate():
    """The simulator runs Python, whose ``math`` raises where a device's gives an infinity."""
    for blend in BLENDS:  # the CPU's hooks are compiled while it is as numba knows it
        started(blend)
    math.log, math.exp = np.log, np.exp
    np.seterr(all="ignore")
    for blend in BLENDS:
        compare(blend)


def test_the_simulator_makes_the_cpus_moves():
    script = "from tests.scenes.test_cuda import simulate; simulate()"
    settings = os.environ | {"NUMBA_ENABLE_CUDASIM": "1"}
    command = [sys.executable, "-W", "ignore", "-c", script]
    subprocess.run(command, cwd=Path(__file__).parents[2], env=settings, check=True)


def test_the_kernel_compiles_to_ptx(monkeypatch):
    pytest.importorskip("numba_cuda")
    from numba.cuda import compile_ptx
    from numba.cuda.cudadrv import nvvm
    from numba.cuda.typing.typeof import typeof

    if not nvvm.is_available():
        pytest.skip("needs the CUDA toolkit's NVVM")
    # Only the architecture and its name would come from the driver and NVRTC.
    card = SimpleNamespace(compute_capability=(8, 0))
    monkeypatch.setattr("numba.cuda.cudadrv.nvrtc.get_arch_option", lambda *_: "compute_80")
    monkeypatch.setattr("numba.cuda.cuda_paths._get_nvrtc_path", lambda: None)
    monkeypatch.setattr("numba.cuda.dispatcher.get_current_device", lambda: card)
    chain = started("over")
    kinds = typeof(cuda.arrays_of(chain)), typeof(0), typeof(1.0)
    ptx, _ = compile_ptx(
        cuda.kernel_for(chain.target).py_func, kinds, cc=(8, 0), device=False, abi="numba"
    )
    assert ".entry" in ptx and "sweep_tiles" in ptx


@pytest.mark.parametrize(
    ("scene", "why"),
    [
        (lambda: glows.scene(size=SMALL, most=4), "one tile"),
        (lambda: glows.scene(size=TILED, most=70, mean=5.0), "capped"),
        (blobs.lit, "cannot call Python"),
    ],
)
def test_what_stays_on_the_cpu_says_why(scene, why):
    scene = scene()
    sweeper, path = cuda.sweeper(target_of(scene, torch.zeros(scene.shape)), GPU)
    assert sweeper is None and "on the CPU" in path and why in path


@pytest.mark.gpu
@pytest.mark.parametrize("blend", BLENDS)
def test_a_card_makes_the_cpus_moves(blend):
    compare(blend)


@pytest.mark.gpu
def test_a_card_finds_the_objects():
    places, image = grid(16, 16)
    posterior = inference.smc(glows.scene(noise=0.05), image, seed=0, device="cuda")
    found = torch.tensor([each["position"] for each in posterior.best()])
    assert "CUDA" in posterior.path and len(found) == len(places)
    assert torch.cdist(found, places).amin(0).max() < 0.5
