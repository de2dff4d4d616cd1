import pytest

from unrender import agents
from unrender.agents.worlds.arena import Arena

ARENA = Arena(("steer", "bounce"))


@pytest.fixture(scope="session")
def model_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("agents") / "arena.safetensors"
    agents.train([ARENA.film(seed).frames for seed in range(80)], path, steps=200)
    return path


@pytest.fixture(scope="session")
def observer(model_file):
    return agents.load(model_file)


@pytest.fixture(scope="session")
def takes():
    """Clips that the model has not seen."""
    return [ARENA.film(seed) for seed in range(1000, 1012)]
