"""One observation at a time: the particle filter for ``init``/``step`` models.

``step`` is called once for each observation, with all runs' particles together, so it may count
its own steps. The prior proposes what the guide leaves out.
"""

import math
from functools import partial
from typing import Any

import pyro
import torch
from torch import Tensor

from inference.diagnostics.posterior import Posterior
from inference.models.stepping import State, Weigher, step_arguments, with_nesting
from inference.particles import loop
from inference.particles.loop import Plan, Stages
from programs.context import default_device


class Filter(Stages):
    """One stage for each observation. Without ``resample`` it is importance sampling."""

    def __init__(
        self,
        model: Any,
        guide: Any,
        observations: Any,
        plan: Plan,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        resample: bool = True,
    ) -> None:
        self.threshold = Stages.threshold if resample else 0.0
        self.model, self.guide, self.plan = model, guide, plan
        self.args, self.kwargs = args, kwargs
        self.arguments = step_arguments(observations, plan.device)
        self.upcoming = next(self.arguments, None)
        self.sums: dict[str, list[Tensor]] | None = None
        self.totals: list[Tensor] = []

    def reweight(self, log_weights: Tensor) -> Tensor:
        if self.sums is None:
            with_nesting(self._begin, partial(Weigher, self.plan.total), self.model, self.guide)
            self.sums = {key: [] for key in self.state}
        else:
            self.weigher.terms.clear()
            self.weigher.observed.clear()
            self._step()
        self.upcoming = next(self.arguments, None)
        increment = self.weigher.total()
        return log_weights.new_zeros(()) if increment is None else increment.view(self.plan.shape)

    def _begin(self, weigher: Weigher) -> None:
        self.weigher, self.state = weigher, State(self.plan.total)
        weigher.call(self.model, self.guide, "init", self.state, *self.args, **self.kwargs)
        self._step()

    def _step(self) -> None:
        if self.upcoming is not None:
            self.weigher.call(self.model, self.guide, "step", self.state, *self.upcoming)

    def observe(self, weights: Tensor, totals: Tensor) -> None:
        assert self.sums is not None
        self.sums = {key: sums for key, sums in self.sums.items() if key in self.state}
        self.totals.append(totals)
        for key, sums in self.sums.items():
            sums.append(_weighted_sums(weights, self.state[key]))

    def unfinished(self) -> bool:
        return self.upcoming is not None

    def resample(self, rows: Tensor) -> None:
        self.state.update({key: value.index_select(0, rows) for key, value in self.state.items()})

    def blame(self, population: int) -> str:
        count = self.plan.particles
        return self.weigher.blame(slice(population * count, (population + 1) * count))

    def run(self) -> Posterior:
        with default_device(self.plan.device), pyro.validation_enabled(False):
            outcome = loop.run(self, self.plan)
        # A run counts until it loses its particles.
        alive = (outcome.log_increments.cumsum(1) > -torch.inf).T[..., None]
        totals, filtered = torch.stack(self.totals)[..., None], {}
        for key, sums in (self.sums or {}).items():
            if all(each.shape == sums[0].shape for each in sums):
                means = (torch.stack(sums)[:, :, 0] / totals).where(alive, 0.0).sum(1) / alive.sum(
                    1
                )
                filtered[str(key)] = means.view(len(sums), *self.state[key].shape[1:]).cpu()
        values = {str(k): v.cpu().unflatten(0, self.plan.shape) for k, v in self.state.items()}
        return Posterior(values, outcome[:], filtered=filtered, sequential=True)


def _weighted_sums(weights: Tensor, value: Tensor) -> Tensor:
    """``[runs, 1, elements]``."""
    value = value.reshape(*weights.shape, value.numel() // weights.numel())
    if value.dtype != weights.dtype:
        value = value if value.dtype == torch.float64 else value.float()
        weights = weights.to(value.dtype)
    sums = torch.bmm(weights.unsqueeze(1), value)
    if math.isnan(sums.sum()):  # a particle without weight may hold anything
        return torch.bmm(weights.unsqueeze(1), value.where(weights[..., None] > 0, 0.0))
    return sums
