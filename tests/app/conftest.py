import os
import socket
import subprocess
import sys

import pytest

from unrender import cli

COINS = """
import pyro
import pyro.distributions as dist

import programs
import renderers


def coin():
    pyro.sample("metal", programs.Choice("peru", "silver"))
    pyro.sample("position", dist.Uniform(5.0, 27.0).expand([2]).to_event(1))


def draw(canvas, coin):
    x, y = map(int, coin.position)
    canvas.ellipse([x - 4, y - 4, x + 4, y + 4], fill=coin.metal)


coins = programs.Scene(coin, renderers.Sprites(draw, size=(32, 32)), max_objects=2)

if __name__ == "__main__":
    raise SystemExit("only a script runs this")
"""


def unrender(*words):
    """Run the command in this process, on the CPU, and return its exit code."""
    device = [] if words[0] == "evaluate" or "--device" in words else ["--device", "cpu"]
    return cli.main([*map(str, words), *device])


def torchrun(*words):
    """Run a script or ``-m module`` in two processes, which talk over the loopback."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    launch += ["--master-addr=127.0.0.1", f"--master-port={port}"]
    loopback = {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}
    subprocess.run([*launch, *words], check=True, env=os.environ | loopback, timeout=300)


@pytest.fixture(scope="session")
def samples(tmp_path_factory):
    """A folder with ``images/`` and ``scenes.json``, for 20 scenes of shapes."""
    folder = tmp_path_factory.mktemp("samples")
    assert unrender("sample", "shapes", "--count", 20, "--out", folder) == 0
    return folder


@pytest.fixture
def coins(tmp_path):
    """A user's program, as the command line names it."""
    (tmp_path / "my coins.py").write_text(COINS)
    return f"{tmp_path / 'my coins.py'}:coins"
