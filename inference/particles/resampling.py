"""Resampling schemes. Each maps weights ``[runs, K]`` to ancestors ``[runs, K]``, in order.

A particle's expected number of copies is K times its normalised weight, and a particle of zero
weight has none.
"""

from collections.abc import Callable

import torch
from torch import Tensor

Scheme = Callable[[Tensor], Tensor]
_BELOW_ONE = 1 - 2**-53


def _cumulative(weights: Tensor) -> Tensor:
    """Ends at exactly 1, so that no index runs off the end."""
    total = weights.cumsum(-1, dtype=torch.float64)
    return total.div_(total[:, -1:].clone())


def _from_ends(ends: Tensor) -> Tensor:
    """The ancestors, given the running total of each particle's copies, which ends at K or K+1."""
    runs, count = ends.shape
    if runs > 1:
        ends = ends + torch.arange(runs, device=ends.device)[:, None] * (count + 2)
    marks = ends.flatten().bincount(minlength=runs * (count + 2))
    return marks.view(runs, -1)[:, :count].cumsum(-1)


def systematic(weights: Tensor, count: int | None = None) -> Tensor:
    """One uniform offset for an even comb of ``count`` points, K by default."""
    offset = torch.rand(len(weights), 1, dtype=torch.float64, device=weights.device)
    if count is not None:
        comb = (torch.arange(count, device=weights.device) + offset) / count
        return torch.searchsorted(_cumulative(weights), comb.clamp_(max=_BELOW_ONE), right=True)
    total = weights.cumsum(-1, dtype=torch.float64)
    scale = weights.shape[1] * (1 + 1e-15) / total[:, -1:]  # rounding must not end below K
    return _from_ends(total.mul_(scale).add_(offset).int())


def stratified(weights: Tensor) -> Tensor:
    """One uniform point in each of K equal strata."""
    count = weights.shape[1]
    points = torch.rand_like(weights, dtype=torch.float64)
    points = (points + torch.arange(count, device=weights.device)) / count
    return torch.searchsorted(_cumulative(weights), points.clamp_(max=_BELOW_ONE), right=True)


def multinomial(weights: Tensor) -> Tensor:
    """K independent draws."""
    points = torch.rand_like(weights, dtype=torch.float64).sort(-1).values
    return torch.searchsorted(_cumulative(weights), points, right=True)


def residual(weights: Tensor) -> Tensor:
    """The whole part of each expected count for sure, and independent draws for the rest."""
    count = weights.shape[1]
    expected = weights.double() * (count / weights.double().sum(-1, keepdim=True))
    copies = expected.long()
    wanted = torch.arange(count, device=weights.device) < count - copies.sum(-1, keepdim=True)
    left = torch.where(wanted[:, :1], expected - copies, expected)
    drawn = torch.searchsorted(_cumulative(left), torch.rand_like(expected), right=True)
    return _from_ends(copies.scatter_add_(1, drawn, wanted.long()).cumsum(-1))


SCHEMES: dict[str, Scheme] = {
    "systematic": systematic,
    "stratified": stratified,
    "residual": residual,
    "multinomial": multinomial,
}
