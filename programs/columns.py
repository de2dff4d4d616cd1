"""What inference needs to know of each number in a packed object or world."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.distributions import constraints

from programs.sites import Layout, Site, elementwise_support
from programs.vectorized import ProgramError

_ELEMENTWISE = (
    type(constraints.real),
    constraints.interval,
    constraints.half_open_interval,
    constraints.greater_than,
    constraints.greater_than_eq,
    constraints.less_than,
    constraints.integer_interval,
    type(constraints.boolean),
    type(constraints.nonnegative_integer),
)


def check_supported(site: Site) -> None:
    if constraints.is_dependent(site.fn.support) or not (
        isinstance(elementwise_support(site.fn), _ELEMENTWISE)
        and not (site.discrete and site.fn.event_shape and not hasattr(site.fn, "base_dist"))
    ):
        raise ProgramError(
            f"site {site.name!r} has an unsupported distribution, {type(site.fn).__name__}. "
            "A scene's sites are integers, reals, positive, intervals or angles, or vectors of "
            "those: sample such values and compute the rest from them."
        )


@dataclass
class Columns:
    """Per-column facts, from the sites' types and from draws of the prior."""

    discrete: Tensor
    period: Tensor  #: 0 where the column is not circular
    site: Tensor  #: the index of the site that the column belongs to
    typical: Tensor  #: the median draw
    spread: Tensor  #: a robust standard deviation
    options: dict[int, range | None]  #: each discrete column's values, if few

    @staticmethod
    def of(layout: Layout, draws: Tensor) -> "Columns":
        owners = [site for site in layout for _ in range(site.example.numel())]
        options: dict[int, range | None] = {}
        for column, site in enumerate(owners):
            if site.discrete:
                support = elementwise_support(site.fn)
                low = int(torch.as_tensor(getattr(support, "lower_bound", 0)).min())
                high = int(torch.as_tensor(getattr(support, "upper_bound", 1)).max())
                high = max(high, int(draws[:, column].max()))
                few = site.finite and (site.labels or high - low < 32)
                options[column] = range(low, high + 1) if few else None
        ranked = draws.sort(0).values
        low_, typical, high_ = (ranked[int(len(draws) * share)] for share in (0.1, 0.5, 0.9))
        return Columns(
            draws.new_tensor([site.discrete for site in owners]).bool(),
            draws.new_tensor([site.period or 0.0 for site in owners]),
            draws.new_tensor([layout.names.index(site.name) for site in owners]).long(),
            typical,
            ((high_ - low_) / 2.56).clamp(min=1e-6),
            options,
        )

    def difference(self, a: Tensor, b: Tensor) -> Tensor:
        """``a - b``, the short way round where a column is circular."""
        gap = a - b
        return gap - self.period * (gap / self.period).round().nan_to_num(0.0, 0.0, 0.0)
