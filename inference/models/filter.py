"""One observation at a time: the particle filter for ``init``/``step`` models.

``step`` is called once for each observation, with all runs' particles together, so it may count
its own steps. The prior proposes what the guide leaves out. Any further pass over the
observations is made by a copy of the model as it was at first.
"""

import copy
import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import pyro
import torch
from torch import Tensor

from inference.models.stepping import State, Weigher, with_nesting
from inference.particles import loop
from inference.particles.loop import Outcome, Plan, Stages
from inference.progress import ticking
from programs.context import default_device

_PROBED = 4  #: steps that show whether the model needs its float32 tensors widened
_BLOCK = 16  #: resamplings; their variance is read from the particles one or two blocks later


@dataclass(frozen=True)
class StateSpace:
    """A model, with all that a pass over its observations needs."""

    model: Any
    guide: Any
    steps: list[tuple[Any, ...]]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    precision: Callable[..., AbstractContextManager[Any]]
    resample: bool  #: without it, a pass is importance sampling

    def copy(self) -> "StateSpace":
        try:
            model, guide = copy.deepcopy((self.model, self.guide))
        except (TypeError, RuntimeError, copy.Error):  # it holds a file, or an autograd graph
            model, guide = copy.copy(self.model), copy.copy(self.guide)
        return replace(self, model=model, guide=guide)


class Genealogy:
    """Estimates the variance of a run's log evidence from how fast its ancestors are lost.

    It is about the chance that two particles share an ancestor (Lee and Whiteley, 2018), which is
    summed over blocks so that it does not saturate (Olsson and Douc, 2019). Unlike the ESS, it sees
    data that pull the particles a little the same way at every step.
    """

    def __init__(self, plan: Plan) -> None:
        self.shape, self.own = plan.shape, torch.arange(plan.total, device=plan.device)
        self.recent = self.earlier = self.own  # to this block's start, and from it to the last's
        self.age = 0.0
        self.blocks: list[Tensor] = []

    def resample(self, rows: Tensor) -> None:
        self.recent = self.recent.index_select(0, rows)
        self.age += resampled_share(rows, self.shape)

    def observe(self, weights: Tensor, last: bool) -> None:
        if self.age < _BLOCK and not last:
            return
        weights = (weights / weights.sum(1, keepdim=True)).flatten()
        recent = torch.zeros_like(weights).index_add_(0, self.recent, weights)
        earlier = torch.zeros_like(weights).index_add_(0, self.earlier, recent)
        near, far = (
            -(1 - each.view(self.shape).square().sum(1)).clamp(min=1e-3).log()
            for each in (recent, earlier)
        )
        # A block that has one ancestor left hides what was lost before it.
        self.blocks.append(far if last else torch.where(near > 1, far, far - near))
        self.earlier, self.recent, self.age = self.recent, self.own, 0.0

    @property
    def variances(self) -> Tensor:
        """``[populations, blocks]``."""
        return torch.stack(self.blocks, 1)


def resampled_share(rows: Tensor, shape: tuple[int, int]) -> float:
    """The share of the populations in which ``rows`` has a copy."""
    rows = rows.view(shape)[:, :64]
    return float((rows[:, 1:] != rows[:, :-1] + 1).any(1).double().mean())


class Filter(Stages):
    """One stage for each observation."""

    def __init__(
        self, space: StateSpace, plan: Plan, weigher: Callable[[int, int], Weigher] = Weigher
    ) -> None:
        self.threshold = Stages.threshold if space.resample else 0.0
        self.space, self.plan, self.make = space, plan, partial(weigher, plan.total)
        self.genealogy, self.time = Genealogy(plan), 0
        self.mixed = False  #: whether the model has float32 tensors of its own
        self.sums: dict[str, list[Tensor]] = {}
        self.totals: list[Tensor] = []
        self.static: set[str] = set()  #: the keys that no step has changed

    def reweight(self, log_weights: Tensor) -> Tensor:
        with self.space.precision(self.mixed or self.time < _PROBED) as mode:
            if self.time:
                self.weigher.clear()
                self._step()
            else:
                with_nesting(self._begin, self.make, self.space.model, self.space.guide)
                self.sums = {key: [] for key in self.state}
        self.time, self.mixed = self.time + 1, self.mixed or getattr(mode, "needed", False)
        self.bar.update()
        increment = self.weigher.total()
        return log_weights.new_zeros(()) if increment is None else increment.view(self.plan.shape)

    def _begin(self, weigher: Weigher) -> None:
        space, self.weigher, self.state = self.space, weigher, State(self.plan.total)
        weigher.call(space.model, space.guide, "init", self.state, *space.args, **space.kwargs)
        self.static = set(self.state)
        self._step()

    def _step(self) -> None:
        space, state = self.space, self.state
        before = {key: (state[key], state[key]._version) for key in self.static}
        for arguments in space.steps[self.time : self.time + 1]:
            self.weigher.call(space.model, space.guide, "step", state, *arguments)
        self.static = {k for k, (v, n) in before.items() if state.get(k) is v and v._version == n}

    def observe(self, weights: Tensor, totals: Tensor) -> None:
        self.sums = {key: sums for key, sums in self.sums.items() if key in self.state}
        weights = weights.double()  # a float32 sum would misplace a mean that is far from zero
        self.totals.append(weights.sum(1))
        for key, sums in self.sums.items():
            sums.append(weighted_sums(weights, self.state[key]))
        self.genealogy.observe(weights, not self.unfinished())

    @property
    def width(self) -> int:
        """The numbers in one particle's state."""
        return max(sum(value[0].numel() for value in self.state.values()), 1)

    def unfinished(self) -> bool:
        return self.time < len(self.space.steps)

    def resample(self, rows: Tensor) -> None:
        self.state.update({key: value.index_select(0, rows) for key, value in self.state.items()})
        self.genealogy.resample(rows)

    def blame(self, population: int) -> str:
        count = self.plan.particles
        return self.weigher.blame(slice(population * count, (population + 1) * count))

    def run(self) -> Outcome:
        label = f"{self.plan.total:,} particles"
        with (
            ticking(len(self.space.steps), label) as self.bar,
            torch.no_grad(),
            default_device(self.plan.device),
            pyro.validation_enabled(False),
        ):
            return loop.run(self, self.plan)

    def means(self, shares: Tensor) -> dict[str, Tensor]:
        """Each key's filtered means, given each population's ``[steps, populations]`` share."""
        scales, found = (shares / torch.stack(self.totals))[..., None], {}
        for key, sums in self.sums.items():
            if all(each.shape == sums[0].shape for each in sums):
                means = (torch.stack(sums) * scales).where(scales > 0, 0.0).sum(1)
                found[str(key)] = means.view(len(sums), *self.state[key].shape[1:]).cpu()
        return found


def weighted_sums(weights: Tensor, value: Tensor) -> Tensor:
    """``[populations, elements]``."""
    value = value.reshape(*weights.shape, value.numel() // weights.numel()).double()
    sums = torch.bmm(weights.unsqueeze(1), value)
    if math.isnan(sums.sum()):  # a particle without weight may hold anything
        sums = torch.bmm(weights.unsqueeze(1), value.where(weights[..., None] > 0, 0.0))
    return sums[:, 0]
