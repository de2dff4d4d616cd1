"""The prior on the number of objects."""

import math
from dataclasses import dataclass
from typing import Any

import pyro.distributions as dist
import torch
from torch import Tensor

from programs.vectorized import ProgramError, log_density

MAX_OBJECTS = 200_000


@dataclass(frozen=True)
class Count:
    """A scene's ``count`` and ``max_objects``.

    With no cap the count is Poisson. Its mean is ``rate``, or else is inferred: the density of
    objects then has an exponential prior, which makes the count geometric.
    """

    capped: Tensor | None  #: the log probabilities of ``0..max_objects``
    rate: float | None = None

    @staticmethod
    def of(count: Any, most: int | None) -> "Count":
        if most is None and count is None:
            return Count(None)
        if most is None and type(count) is dist.Poisson and not count.batch_shape:
            if not 0 < float(count.rate) <= MAX_OBJECTS:
                raise ProgramError(f"the count's mean must be over 0 and at most {MAX_OBJECTS:,}")
            return Count(None, float(count.rate))
        if most is None:
            raise ProgramError("a count that is not a dist.Poisson needs max_objects")
        if not isinstance(most, int) or not 1 <= most <= MAX_OBJECTS:
            raise ProgramError(f"max_objects must be from 1 to {MAX_OBJECTS:,}, not {most!r}")
        return Count(_truncate(count, most))

    def log_probs(self, pixels: int, mean: float) -> Tensor:
        """Of each count that a frame may have. ``mean`` is that of an inferred rate's prior."""
        if self.capped is not None:
            return self.capped
        most = min(max(pixels, 1000, round(2 * (self.rate or 0))), MAX_OBJECTS)
        counts = torch.arange(most + 1, dtype=torch.float64, device="cpu")
        if self.rate is not None:
            return counts * math.log(self.rate) - self.rate - (counts + 1).lgamma()
        return counts * -math.log1p(1 / mean) - math.log1p(mean)


def _truncate(count: Any, most: int) -> Tensor:
    values = torch.arange(most + 1, device="cpu")
    if count is None:
        return torch.full_like(values, -math.log(most + 1), dtype=torch.float64)
    if isinstance(count, int):
        count = dist.Delta(torch.tensor(float(count)))
    elif (
        not isinstance(count, torch.distributions.Distribution)
        or count.batch_shape
        or not (getattr(count.support, "is_discrete", False) or isinstance(count, dist.Delta))
    ):
        raise ProgramError(
            "site 'count' needs one distribution over integers, as dist.Poisson(3.0)"
        )
    if labels := getattr(count, "labels", None):
        values = values.new_tensor(
            [labels.index(n) if n in labels else -1 for n in range(most + 1)]
        )
    log_probs = log_density(count, values.float())[0].double().cpu()
    if not log_probs.exp().sum() > 0:
        raise ProgramError(f"site 'count' gives no probability to 0..{most}; raise max_objects")
    return log_probs.log_softmax(0)
