"""Giving particles to a discrete site's rare values.

No particle from the prior would hold a value of probability 1e-5, however well it explained the
data. Such a site starts from a defensive mixture (Hesterberg, 1995), which its moves also propose.
"""

from typing import Any

import pyro.distributions as dist
import torch
from torch import Tensor

from programs.context import seeded
from programs.densities import log_density
from programs.sampling import draw
from programs.sites import elementwise_support, unwrapped
from programs.vectorized import Vectorized

_SHARE = 0.1  #: of the mixture that is uniform
_RARE = 1e-3  #: a value with less probability may have no particle in a run
_COUNTS = 8  #: of a count's values, this many of the least are listed
_DRAWS = 64
_LABELS = dist.Bernoulli | dist.Categorical
_INTEGERS = _LABELS | dist.Binomial | dist.Poisson | dist.Geometric | dist.NegativeBinomial


def _table(fn: Any) -> Tensor:
    """``[*elements, values]``: the log probability of 0, 1, 2 and so on."""
    base = unwrapped(fn)
    count = len(base.enumerate_support(False)) if isinstance(base, _LABELS) else _COUNTS
    values = torch.arange(count, device=base.mean.device).view(-1, *[1] * len(fn.shape()))
    values = values.to(base.mean.dtype).expand(count, *fn.shape())
    return log_density(base, values)[0].movedim(0, -1)


class Defensive(dist.TorchDistribution):
    """``fn`` mixed, element by element, with a uniform choice among its possible listed values."""

    arg_constraints: dict[str, Any] = {}  # noqa: RUF012

    def __init__(self, fn: Any) -> None:
        self.fn, self.base = fn, unwrapped(fn)
        possible = _table(fn) > -torch.inf
        self.uniform = possible / possible.sum(-1, keepdim=True)
        super().__init__(fn.batch_shape, fn.event_shape, validate_args=False)

    @property
    def support(self) -> Any:
        return self.fn.support

    def sample(self, sample_shape: Any = ()) -> Tensor:
        own = draw(self.fn, sample_shape)
        point = torch.rand(own.shape, device=own.device) / _SHARE
        listed = (self.uniform.cumsum(-1)[..., :-1] <= point[..., None]).sum(-1)
        return own.where(point >= 1, listed.to(own.dtype))

    def log_prob(self, value: Tensor) -> Tensor:
        listed = value[..., None] == torch.arange(self.uniform.shape[-1], device=value.device)
        uniform = (_SHARE * self.uniform * listed).sum(-1)
        terms = ((1 - _SHARE) * log_density(self.base, value)[0].exp() + uniform).log()
        return terms.flatten(-self.event_dim).sum(-1) if self.event_dim else terms

    def correction(self, value: Tensor) -> Tensor:
        """``log prior - log mixture``."""
        return log_density(self.fn, value, masked=False)[0] - self.log_prob(value)


def rare_sites(program: Vectorized) -> list[str]:
    """The sites that usually take a listed value, and have one that is usually rare."""
    names = [
        site.name
        for site in program.layout
        if isinstance(unwrapped(site.fn), _INTEGERS)
        and not getattr(elementwise_support(site.fn), "lower_bound", 0)
    ]

    def has_rare(message: dict[str, Any]) -> Tensor | None:
        if message["name"] not in names:
            return None
        table = _table(message["fn"]).exp()
        # A count's far tail is always rare, and is reached by steps.
        rare = (table > 0) & (table < _RARE)
        rare = rare if isinstance(unwrapped(message["fn"]), _LABELS) else rare[..., :2]
        return rare.any() & (table.sum(-1) > 0.5).all()

    if not names:
        return []
    with seeded(0, program.device):
        found = program.collect(has_rare, program.sample(_DRAWS).values)
    return [name for name in names if found[name].double().mean() > 0.5]
