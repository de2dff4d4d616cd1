import pytest
import torch

import programs
from programs.context import seeded

CPU = torch.device("cpu")


@pytest.fixture(scope="session")
def prior():
    return programs.clevr.prior(CPU)


@pytest.fixture(scope="session")
def scenes(prior):
    with seeded(0, CPU):
        return prior.sample(240, programs.clevr.ladder())
