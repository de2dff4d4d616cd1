"""One observation at a time: the particle filter for ``init``/``step`` models.

``step`` is called once for each observation, with all runs' particles together, so it may count
its own steps. The prior proposes what the guide leaves out.
"""

from functools import partial
from typing import Any

import pyro
import torch
from torch import Tensor

from inference import engine
from inference.engine import Plan, Stages
from inference.posterior import Posterior
from inference.stepping import State, Weigher, step_arguments, with_nesting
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
        self.means: dict[str, list[Tensor]] | None = None

    def reweight(self, log_weights: Tensor) -> Tensor:
        if self.means is None:
            with_nesting(self._begin, partial(Weigher, self.plan.total), self.model, self.guide)
            self.means = {key: [] for key in self.state}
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
        assert self.means is not None
        self.means = {key: means for key, means in self.means.items() if key in self.state}
        shares = weights.div(totals[:, None]).view(-1)
        for key, means in self.means.items():
            means.append(_mean(shares, self.state[key]))

    def unfinished(self) -> bool:
        return self.upcoming is not None

    def resample(self, rows: Tensor) -> None:
        self.state.update({key: value.index_select(0, rows) for key, value in self.state.items()})

    def blame(self, population: int) -> str:
        count = self.plan.particles
        return self.weigher.blame(slice(population * count, (population + 1) * count))

    def run(self) -> Posterior:
        with default_device(self.plan.device), pyro.validation_enabled(False):
            outcome = engine.run(self, self.plan)
        filtered = {
            str(key): torch.stack(means).cpu() / self.plan.runs
            for key, means in (self.means or {}).items()
            if all(mean.shape == means[0].shape for mean in means)
        }
        values = {str(k): v.cpu().unflatten(0, self.plan.shape) for k, v in self.state.items()}
        return Posterior(values, outcome[:], filtered=filtered, sequential=True)


def _mean(shares: Tensor, value: Tensor) -> Tensor:
    if not value.is_floating_point():
        value = value.float()
    shares = shares.to(value.dtype)
    return shares @ value if value.ndim < 3 else torch.tensordot(shares, value, 1)
