"""Fixed-lag smoothing (Kitagawa and Sato, 2001): each step, as the later particles weigh it.

The lag is counted in resamplings, so it is long where the model forgets slowly, and it grows with
the particles, so that both its bias and its variance vanish. Only the steps within it are kept.
"""

import re
import warnings
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from inference.models.filter import Filter, StateSpace, resampled_share, weighted_sums
from inference.models.predictive import is_factor, replicate, seen
from inference.models.stepping import Weigher
from inference.particles.loop import Plan
from inference.particles.resampling import systematic

_LAG = 1.6  #: times the cube root of the particles: 16 resamplings at 1,000
MOST_PENDING = 2**26  #: numbers that are kept for the steps within the lag


@dataclass
class _Step:
    state: dict[str, Tensor]
    records: list[tuple[str, str, Tensor]]  #: a kind, a site and a value for each particle
    parents: Tensor | None = None  #: of the particles that took the next step


@dataclass
class Smoothed:
    """Each list has an entry for each step."""

    #: By key, the means and variances: ``[2, populations, ...]``.
    moments: dict[str, list[Tensor]] = field(default_factory=lambda: defaultdict(list))
    #: By kind and site: ``[populations, draws, ...]``.
    records: dict[Any, list[Tensor]] = field(default_factory=lambda: defaultdict(list))
    data: dict[str, list[Tensor]] = field(default_factory=lambda: defaultdict(list))

    @staticmethod
    def cat(parts: list["Smoothed"]) -> "Smoothed":
        """All their populations."""

        def join(tables: list[dict[Any, list[Tensor]]], dim: int) -> dict[Any, list[Tensor]]:
            steps = {key: zip(*(table[key] for table in tables)) for key in tables[0]}
            return {key: [torch.cat(step, dim) for step in each] for key, each in steps.items()}

        moments, records = [part.moments for part in parts], [part.records for part in parts]
        return Smoothed(join(moments, 1), join(records, 0), parts[0].data)


class Smoother(Filter):
    """A filter that keeps each state's smoothed moments and, for each observed site, ``draws``
    smoothed log likelihoods and replicates from each population."""

    def __init__(
        self, space: StateSpace, plan: Plan, weigher: Callable[[int, int], Weigher], draws: int
    ) -> None:
        super().__init__(space, plan, weigher)
        self.draws, self.age, self.ripe = draws, 0.0, 0
        self.pending: list[_Step] = []
        self.result = Smoothed()

    def resample(self, rows: Tensor) -> None:
        super().resample(rows)
        self.pending[-1].parents = rows
        self.age += resampled_share(rows, self.plan.shape)

    def observe(self, weights: Tensor, totals: Tensor) -> None:
        state = {key: value.clone() for key, value in self.state.items()}  # a step may write in it
        self.pending.append(_Step(state, self._record() if self.draws else []))
        last = not self.unfinished()
        due = last or self.age >= _LAG * self.plan.particles ** (1 / 3)
        if not due and len(self.pending) * self.plan.total * self.width > MOST_PENDING:
            due, self.ripe = True, len(self.pending) // 2
            warnings.warn(
                f"to bound its memory, smoothing looks only {self.ripe} steps ahead; "
                "with fewer particles it would look further",
                stacklevel=1,
            )
        if due:
            self._settle(weights.double(), len(self.pending) if last else self.ripe)
            self.ripe, self.age = len(self.pending), 0.0

    def _record(self) -> list[tuple[str, str, Tensor]]:
        records, count, terms = [], self.plan.total, self.weigher.pointwise
        for name, message in self.weigher.observed.items():
            if is_factor(message):
                continue
            self.result.data[series(name)].append(seen(message, message["value"]).cpu())
            own = terms[name].shape[1:] if terms[name].ndim > self.weigher.nesting else None
            shape = (count, *(terms[name].shape if own is None else own))
            records.append(("log likelihood", series(name), terms[name].expand(shape)))
            with self.space.precision():
                new = replicate(message | {"fn": message["fn"].expand(shape)}, message["value"])
            records += [(kind, series(name), value) for kind, value in new.items()]
        return records

    def _settle(self, weights: Tensor, count: int) -> None:
        """Carry these weights back through the pending steps, and finish the first ``count``."""
        weights, shape = weights / weights.sum(1, keepdim=True), self.plan.shape
        firsts = torch.arange(shape[0], device=weights.device)[:, None] * shape[1]
        rows, views = systematic(weights, max(self.draws, 1)) + firsts, []
        for step in reversed(self.pending):
            if step.parents is not None:
                summed = weights.new_zeros(self.plan.total)
                weights = summed.index_add_(0, step.parents, weights.flatten()).view(shape)
                rows = step.parents[rows]
            views.append((weights, rows))
        for step, (weights, rows) in zip(self.pending[:count], reversed(views)):
            for key, value in step.state.items():
                own = value.double().unflatten(0, shape)
                mean = weighted_sums(weights, own).view(shape[0], *value.shape[1:])
                variance = weighted_sums(weights, (own - mean[:, None]).square()).view_as(mean)
                self.result.moments[key].append(torch.stack([mean, variance]).cpu())
            for kind, name, value in step.records:
                self.result.records[kind, name].append(value[rows].cpu())
        del self.pending[:count]


def series(name: str) -> str:
    """A site's name without the number of its step."""
    return re.sub(r"[\W_]*\d+\W*$", "", name) or "y"


def joined(steps: list[Tensor], leading: int) -> Tensor:
    """One dimension for the steps after the ``leading`` ones, or for all their points if their
    shapes differ. Dimensions of one, which stand for absent plates, are dropped."""
    steps = [s.squeeze(tuple(range(leading, s.ndim))) for s in steps]
    if all(step.shape == steps[0].shape for step in steps):
        return torch.stack(steps, leading)
    return torch.cat([step[..., None].flatten(leading) for step in steps], leading)
