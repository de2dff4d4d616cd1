"""From a proposal to the posterior through ``q^(1-b) * (prior * likelihood)^b``.

The same solver picks each step in ``b`` for :func:`inference.smc`, and the likelihood's width for
calibrated :func:`inference.importance`. It works on cached log ratios and never reruns a model.
"""

import math
from abc import abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from inference.particles.loop import Outcome, Plan, Stages, effective_size

MAX_STAGES = 200
_RANGE = 48.0  # the solver looks this many nats below the largest step
_PRECISION = 1e-3


def checked_schedule(schedule: Iterable[float]) -> list[float]:
    """The powers after 0, as floats."""
    powers = [float(value) for value in schedule] if isinstance(schedule, Iterable) else []
    powers = powers[1:] if powers[:1] == [0.0] else powers
    if powers[-1:] != [1.0] or not all(a < b for a, b in zip([0.0, *powers], powers)):
        raise ValueError(f"a schedule must increase from 0 and end at 1, not {schedule}")
    return powers


def solve_step(
    log_weights: Tensor,
    log_ratio: Tensor,
    ess: Tensor,
    most: Tensor,
    measure: Callable[[Tensor], Tensor] = effective_size,
) -> Tensor:
    """The largest step up to ``most`` at which ``log_weights + step * log_ratio`` keeps ``ess``.

    Weights are ``[populations, K]``; ``ess``, ``most`` and the result are ``[populations]``.
    Where no step does, the result is the smallest one tried.
    """

    def keeps(steps: Tensor) -> Tensor:
        sizes = measure(log_weights[:, None] + steps[..., None] * log_ratio[:, None])
        return sizes >= ess[:, None]

    whole = keeps(most[:, None])[:, 0]
    if whole.all():
        return most
    # Small populations try many steps at once, as a tensor call then costs more than its work.
    points = max(2, min(32, 2**16 // log_weights.numel()))
    grid = torch.arange(points, dtype=torch.float64, device=most.device)
    low, width = most.log() - _RANGE, _RANGE
    while width > _PRECISION:
        width /= points
        kept = keeps((low[:, None] + grid[1:] * width).exp())
        low = low + (kept * grid[1:]).amax(-1) * width
    return torch.where(whole, most, low.exp())


class Tempering(Stages):
    """Stages in ``b``, each as long as the ESS allows. Subclasses hold and move the particles.

    Args:
        target: The fraction of the ESS that each stage keeps.
        schedule: Increasing values of ``b`` that end at 1, in place of the ESS rule. Only a fixed
            schedule gives an exactly unbiased evidence; ``[1.0]`` is importance sampling.
    """

    threshold = math.inf  # moves want equally weighted particles

    def __init__(
        self, plan: Plan, target: float = 0.5, schedule: Sequence[float] | None = None
    ) -> None:
        self.plan, self.target = plan, target
        self.schedule = None if schedule is None else checked_schedule(schedule)
        self.beta = torch.zeros(plan.populations, dtype=torch.float64, device=plan.device)
        self.stalled = torch.zeros_like(self.beta, dtype=torch.bool)
        self.betas: list[Tensor] = []
        self.acceptance: list[Tensor] = []
        self.max_stages = MAX_STAGES

    @abstractmethod
    def log_ratio(self) -> Tensor:
        """``log prior + log likelihood - log q`` of every particle, flattened."""

    @abstractmethod
    def mutate(self, populations: Tensor) -> Tensor:
        """Move these populations at their ``beta``, and return each one's acceptance rate."""

    def initial_log_weights(self) -> Tensor | float:
        """Nonzero where the first particles are a weighted sample of q."""
        return 0.0

    def reweight(self, log_weights: Tensor) -> Tensor:
        ratio, left = self.log_ratio().view(self.plan.shape), 1 - self.beta
        start = 0.0 if self.betas else self.initial_log_weights()
        if self.schedule is not None:
            step = self.schedule[len(self.betas)] - self.beta
        else:
            # Any step at all loses the impossible particles, so the target is a share of the rest.
            alive = (log_weights + start).masked_fill(ratio == -torch.inf, -torch.inf)
            goal = torch.where(left > 0, self.target * effective_size(alive), 0.0)
            step = solve_step(alive, ratio, goal, left)
            if len(self.betas) + 1 >= self.max_stages:
                self.stalled, step = step < left, left
        self.beta = torch.where(step >= left, 1.0, self.beta + step)
        self.betas.append(self.beta)
        return torch.where(left[:, None] > 0, step[:, None] * ratio, 0.0) + start

    def unfinished(self) -> list[bool]:
        return (self.beta < 1).tolist()

    def move(self) -> None:
        populations = (self.beta < 1).nonzero()[:, 0]
        rates = torch.full_like(self.beta, torch.nan)
        self.acceptance.append(rates.index_put((populations,), self.mutate(populations).double()))

    def history(self) -> dict[str, Tensor]:
        """``beta`` and ``acceptance``, each ``[populations, stages]``."""
        rates = [*self.acceptance, torch.full_like(self.beta, torch.nan)]
        return {"beta": torch.stack(self.betas, 1), "acceptance": torch.stack(rates, 1)}

    def warnings(self, populations: slice) -> list[str]:
        if self.stalled[populations].any():
            return [
                f"tempering stalled, and jumped to the posterior after {self.max_stages} stages"
            ]
        return []


def calibrated_outcome(
    outcome: Outcome, log_weights: Tensor, log_ratio: Tensor, fraction: float, most: float
) -> tuple[Outcome, float, bool]:
    """Reweight one problem by ``log_weights + power * log_ratio``, so that ESS/K is ``fraction``.

    Returns the outcome, whose evidence is still the untempered one, the power, and whether the
    fraction was reached. If the weights fall short even with no likelihood at all, a power of zero
    would come nearest, by ignoring the data. The power is then set on the likelihood's ESS alone.
    """
    shape = outcome.log_weights.shape
    log_weights = log_weights.reshape(shape)
    log_ratio = log_ratio.reshape(shape).masked_fill(log_weights == -torch.inf, -torch.inf)
    goal, limit = log_weights.new_full((1,), fraction * shape[1]), log_weights.new_full((1,), most)

    def mean_ess(weights: Tensor) -> Tensor:
        return effective_size(weights.unflatten(-1, shape)).mean(-1)

    flat = log_weights.view(1, -1), log_ratio.view(1, -1)
    power = solve_step(*flat, goal, limit, mean_ess)
    if mean_ess(flat[0] + power * flat[1]) < goal:
        alive = torch.where(flat[1] > -torch.inf, 0.0, flat[1])
        power = solve_step(alive, flat[1], goal.minimum(mean_ess(alive) / 2), limit, mean_ess)
    weights = log_weights + power * log_ratio
    sizes = effective_size(weights)
    weights = weights.log_softmax(-1).nan_to_num(-math.log(shape[1]), neginf=-math.inf)
    reached = abs(float(sizes.mean() / goal) - 1) < 0.02
    return replace(outcome, log_weights=weights, ess=sizes[:, None]), float(power), reached


def accept(log_ratio: Tensor) -> Tensor:
    """Metropolis-Hastings decisions. An undefined ratio is a rejection."""
    return torch.rand_like(log_ratio).log() < log_ratio
