"""What exact inference returns, and the listing of a site's values that it starts from."""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import pyro.distributions as dist
import torch
from torch import Tensor

from programs.context import default_device, seeded
from programs.densities import ProgramError
from programs.sites import innermost

MAX_TABLE = 2**24  #: entries in any one table


def check_size(entries: int, what: str) -> None:
    if entries > MAX_TABLE:
        raise ProgramError(
            f"exact inference needs about 2^{math.log2(entries):.0f} combinations for {what}, and "
            f"the most is 2^{math.log2(MAX_TABLE):.0f}; use inference.smc"
        )


def every_value(name: str, fn: Any, shape: Sequence[int], tied: Collection[int] = ()) -> Tensor:
    """All values of this shape, along a first dimension. Elements agree along ``tied`` dims."""
    base = innermost(fn, "base_dist")
    if isinstance(base, dist.Delta):
        return base.v.expand(fn.shape()).reshape(-1, *shape)[:1]
    if not getattr(base, "has_enumerate_support", False):
        raise ProgramError(
            f"site {name!r} takes infinitely many values, so it cannot be summed out; "
            "use inference.smc"
        )
    if isinstance(base, dist.Binomial | dist.BetaBinomial):  # theirs needs equal counts
        counts = base.total_count
        options = torch.arange(int(counts.max()) + 1, dtype=counts.dtype, device=counts.device)
    else:
        options = base.enumerate_support(expand=False).reshape(-1, *base.event_shape)
    elements = shape[: len(shape) - len(base.event_shape)]
    free = [1 if dim in tied else size for dim, size in enumerate(elements)]
    sizes = [len(options)] * math.prod(free)
    check_size(math.prod(sizes), f"site {name!r}")
    return options[combinations(sizes, options.device).view(-1, *free)].expand(-1, *shape)


def combinations(sizes: Sequence[int], device: torch.device) -> Tensor:
    """Every index into an array of this shape, in order: ``[prod(sizes), len(sizes)]``."""
    strides = [math.prod(sizes[index + 1 :]) for index in range(len(sizes))]
    steps, ends = torch.tensor([strides, sizes], dtype=torch.long, device=device)
    return torch.arange(math.prod(sizes), device=device)[:, None] // steps % ends


@dataclass(frozen=True)
class Marginal:
    """Each element's distribution: it is ``values[i]`` with probability ``weights[i]``."""

    values: Tensor
    weights: Tensor  #: broadcasts against ``values``

    def mean(self) -> Tensor:
        return (self.weights * self.values).sum(0)

    def probs(self, support: Tensor) -> Tensor:
        values, weights = torch.broadcast_tensors(self.values.double(), self.weights)
        bins = torch.searchsorted(support.double(), values.contiguous())
        table = weights.new_zeros(len(support), *values.shape[1:])
        return table.scatter_add_(0, bins, weights).movedim(0, -1)


@dataclass(repr=False, eq=False)
class Exact:
    """An exact posterior, in float64 on the CPU. A chain's names are its last state's keys."""

    log_evidence: float
    marginals: dict[str, Marginal]
    draw: Callable[[int], dict[str, Tensor]]
    device: torch.device
    #: For a chain: entry t is log p(y[t] | the y before it).
    log_increments: Tensor | None = None
    #: For a chain: each key at each step, given the y so far ("filtered") or all ("smoothed").
    steps: dict[str, dict[str, list[Marginal]]] = field(default_factory=dict)

    converged = True

    def mean(self, name: str) -> Tensor:
        return _named(self.marginals, name).mean()

    def sd(self, name: str) -> Tensor:
        marginal = _named(self.marginals, name)
        return (
            Marginal((marginal.values - marginal.mean()).square(), marginal.weights).mean().sqrt()
        )

    def support(self, name: str) -> Tensor:
        """The values that an element can take, in order; 0, 1, ... for a categorical site."""
        parts = self.steps.get("filtered", {}).get(name) or [_named(self.marginals, name)]
        values = torch.cat([part.values.unique() for part in parts]).unique()
        if values.is_floating_point() or values[0] < 0 or values[-1] > MAX_TABLE**0.5:
            return values
        return torch.arange(int(values[-1]) + 1, device="cpu")

    def probs(self, name: str, by_step: Literal["filtered", "smoothed"] | None = None) -> Tensor:
        """Each element's probabilities over :meth:`support`, along the last dimension.

        With ``by_step``, a first dimension runs over a chain's steps.
        """
        support = self.support(name)
        if by_step is None:
            return _named(self.marginals, name).probs(support)
        if by_step not in self.steps:
            raise ValueError('by_step is "filtered" or "smoothed", and applies to a chain alone')
        return torch.stack([step.probs(support) for step in _named(self.steps[by_step], name)])

    @property
    def filtered(self) -> dict[str, Tensor]:
        """Each state key's mean given the observations so far, ``[steps, ...]``."""
        return self._means("filtered")

    @property
    def smoothed(self) -> dict[str, Tensor]:
        """Each state key's mean given all the observations, ``[steps, ...]``."""
        return self._means("smoothed")

    def _means(self, kind: str) -> dict[str, Tensor]:
        keys = self.steps.get(kind, {})
        return {key: torch.stack([step.mean() for step in steps]) for key, steps in keys.items()}

    def sample(self, draws: int | None = None, *, seed: int | None = None) -> dict[str, Tensor]:
        """One joint draw, or ``draws`` of them along a first dimension."""
        with seeded(seed, self.device), default_device(self.device):
            values = self.draw(1 if draws is None else draws)
        return {name: (v[0] if draws is None else v).cpu() for name, v in values.items()}

    def __repr__(self) -> str:
        return f"<Exact: log evidence {self.log_evidence:.4f}, over {list(self.marginals)}>"


def _named(table: dict[str, Any], name: str) -> Any:
    if name not in table:
        raise ValueError(f"there is no site {name!r}; the sites are {list(table)}")
    return table[name]


def categorical(log_weights: Tensor) -> Tensor:
    """One index for each row of the last dimension."""
    return (log_weights - torch.empty_like(log_weights).exponential_().log()).argmax(-1)
