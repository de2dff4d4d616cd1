"""The one loop: reweight, resample when the ESS is low, move.

It knows nothing of models or images. A :class:`Stages` object owns the particles and supplies a
sequence of targets. Each log weight is ``log new target - log old target - log proposal``, so the
product of the stages' mean weights estimates the last target's normalising constant. Importance
sampling is the case of one stage.

Many populations advance together: ``runs`` independent ones for each of several problems. Log
weights have shape ``[populations, K]``. They, the cumulative sums and the evidence are float64.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch
from torch import Tensor

from inference.particles.resampling import SCHEMES


class Stages(ABC):
    """A sequence of targets, and the particles that follow it."""

    #: A population is resampled when its ESS is below this fraction of K.
    threshold = 0.5

    @abstractmethod
    def reweight(self, log_weights: Tensor) -> Tensor:
        """Step to the next target, and return each particle's log weight increment."""

    @abstractmethod
    def unfinished(self) -> list[bool] | bool:
        """Whether another target follows, for each population or for all."""

    @abstractmethod
    def resample(self, rows: Tensor) -> None:
        """Replace the particles, flattened over populations, with those at ``rows``."""

    @abstractmethod
    def blame(self, population: int) -> str:
        """Name the site that gave this population zero or undefined weights."""

    def observe(self, weights: Tensor, totals: Tensor) -> None:  # noqa: B027
        """See the weights, the largest of which is 1, and each population's sum of them."""

    def move(self) -> None:  # noqa: B027
        """Apply a Markov kernel that leaves the current target invariant."""


@dataclass
class Outcome:
    """The final weights, and what happened on the way."""

    log_weights: Tensor  #: ``[populations, K]``, normalised; uniform where the evidence is zero
    ancestors: Tensor  #: ``[populations, K]``: the first-stage particle that each descends from
    ess: Tensor  #: ``[populations, stages]``, before resampling; NaN after a population's last
    log_increments: Tensor  #: ``[populations, stages]``: their sum is the log evidence

    @property
    def log_evidence(self) -> Tensor:
        return self.log_increments.sum(-1)

    def __getitem__(self, populations: slice | Tensor) -> "Outcome":
        stages = int((~self.ess[populations].isnan()).sum(-1).max())
        return Outcome(
            self.log_weights[populations].cpu().clone(),
            self.ancestors[populations].cpu().clone(),
            self.ess[populations, :stages].cpu().clone(),
            self.log_increments[populations, :stages].cpu().clone(),
        )


@dataclass(frozen=True)
class Plan:
    """How many particles, and where."""

    particles: int
    runs: int
    device: torch.device
    resampling: str = "systematic"
    problems: int = 1

    @property
    def populations(self) -> int:
        return self.problems * self.runs

    @property
    def shape(self) -> tuple[int, int]:
        return self.populations, self.particles

    @property
    def total(self) -> int:
        return self.populations * self.particles

    def rows(self, populations: Tensor) -> Tensor:
        """The flat indices of these populations' particles."""
        within = torch.arange(self.particles, device=self.device)
        return (populations[:, None] * self.particles + within).flatten()


def effective_size(log_weights: Tensor) -> Tensor:
    """``(sum w)^2 / sum w^2`` along the last dimension; 0 where every weight is zero."""
    weights = (log_weights - log_weights.amax(-1, keepdim=True)).exp()
    return (weights.sum(-1).square() / weights.square().sum(-1)).nan_to_num(0.0)


def run(stages: Stages, plan: Plan) -> Outcome:
    """Take the particles through every stage."""
    # Once it has freed one large block, glibc keeps smaller ones instead of unmapping each.
    # Page faults otherwise take half of the time.
    torch.empty(31 * 2**20, dtype=torch.uint8, device="cpu")
    count, scheme = plan.particles, SCHEMES[plan.resampling]
    log_weights = torch.zeros(plan.shape, dtype=torch.float64, device=plan.device)
    rows = torch.arange(plan.total, device=plan.device).view(plan.shape)
    ancestors, firsts = rows.flatten(), rows[:, :1]
    # Per-population bookkeeping stays in Python, where it costs less than a tensor call.
    before = [math.log(count)] * plan.populations
    active, dead = [True] * plan.populations, [False] * plan.populations
    sizes: list[list[float]] = []
    increments: list[list[float]] = []
    while any(active):
        log_weights += stages.reweight(log_weights)
        peaks = log_weights.amax(-1, keepdim=True)
        offsets = peaks.flatten().tolist()
        if not all(map(math.isfinite, offsets)):
            _bury(stages, plan, offsets, dead, len(sizes))
            log_weights[peaks[:, 0].isinf()] = 0.0
            peaks = peaks.nan_to_num(neginf=0.0)
        weights = log_weights.sub_(peaks).float().exp_()
        totals = weights.sum(-1)
        sums, norms = totals.tolist(), torch.linalg.vector_norm(weights, dim=-1).tolist()
        stages.observe(weights, totals)
        after = list(map(math.log, sums))
        increments.append([offset + a - b for offset, a, b in zip(offsets, after, before)])
        sizes.append([(s / n) ** 2 if on else math.nan for s, n, on in zip(sums, norms, active)])

        more = stages.unfinished()
        active = [more] * plan.populations if isinstance(more, bool) else more
        low = [on and size < stages.threshold * count for on, size in zip(active, sizes[-1])]
        before = [math.log(count) if reset else value for reset, value in zip(low, after)]
        if any(low):
            if all(low):
                parents = scheme(weights) if len(low) == 1 else scheme(weights).add_(firsts)
                log_weights.zero_()
            else:
                chosen = torch.tensor(low, device=plan.device).nonzero()[:, 0]
                parents = rows.index_copy(0, chosen, scheme(weights[chosen]).add_(firsts[chosen]))
                log_weights.index_fill_(0, chosen, 0.0)
            parents = parents.flatten()
            ancestors = ancestors.index_select(0, parents)
            stages.resample(parents)
        if any(active):
            stages.move()

    def table(values: list[list[float]]) -> Tensor:
        return torch.tensor(values, dtype=torch.float64, device=plan.device).T

    return Outcome(
        log_weights.log_softmax(-1),
        ancestors.view(plan.shape) % count,
        table(sizes),
        table(increments),
    )


def _bury(stages: Stages, plan: Plan, peaks: list[float], dead: list[bool], stage: int) -> None:
    """A run with no weight left counts as evidence zero. A problem with no run left is an error."""
    for population, peak in enumerate(peaks):
        if math.isnan(peak) or peak == math.inf:
            raise ValueError(f"a weight is {peak} at stage {stage}: {stages.blame(population)}")
        dead[population] |= peak == -math.inf
    for first in range(0, plan.populations, plan.runs):
        if all(dead[first : first + plan.runs]):
            culprit = peaks.index(-math.inf, first)
            raise ValueError(
                f"every particle has zero weight at stage {stage}: {stages.blame(culprit)}"
            )
