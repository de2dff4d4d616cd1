"""A uniform distribution with soft edges."""

import math
from typing import Any, ClassVar

import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import constraints
from torch.distributions.utils import broadcast_all
from torch.nn.functional import logsigmoid


class Plateau(dist.TorchDistribution):
    """Uniform on ``centre ± reach``, plus logistic noise of scale ``edge``.

    Use it where an approximate renderer may put the best fit just outside a true limit.
    """

    arg_constraints: ClassVar = {
        "centre": constraints.real,
        "reach": constraints.positive,
        "edge": constraints.positive,
    }
    support = constraints.real
    has_rsample = True

    def __init__(
        self, centre: Any, reach: Any, edge: Any, validate_args: bool | None = None
    ) -> None:
        self.centre, self.reach, self.edge = broadcast_all(centre, reach, edge)
        super().__init__(self.centre.shape, validate_args=validate_args)

    def expand(self, batch_shape: Any, _instance: Any = None) -> "Plateau":
        return Plateau(self.centre.expand(batch_shape), self.reach, self.edge)

    def rsample(self, sample_shape: Any = ()) -> Tensor:
        shape = 2, *self._extended_shape(torch.Size(sample_shape))
        flat, tail = torch.rand(shape, dtype=self.centre.dtype, device=self.centre.device)
        return self.centre + self.reach * (2 * flat - 1) + self.edge * tail.logit(1e-7)

    def log_prob(self, value: Tensor) -> Tensor:
        offset, width = (value - self.centre) / self.edge, self.reach / self.edge
        edges = logsigmoid(width + offset) + logsigmoid(width - offset)
        return edges + (-(-2 * width).expm1() / self.reach).log() - math.log(2)
