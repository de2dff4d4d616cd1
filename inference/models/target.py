"""The particles of a plain model, and the densities that they are tempered between."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from inference.models.mixtures import Mixture
from inference.models.unconstrained import Space
from programs.batch import Rows
from programs.densities import total
from programs.vectorized import Run

_PRIOR_SHARE = 0.05  #: of a fitted start, so that no weight can exceed 20 times the likelihood


@dataclass
class Particles(Rows):
    values: Tensor
    log_probs: Tensor  #: the prior's, by site
    log_start: Tensor
    log_ratio: Tensor  #: ``log prior + log likelihood - log start``

    def log_target(self, beta: Tensor | float) -> Tensor:
        return self.log_start + beta * self.log_ratio


@dataclass(frozen=True)
class Target:
    """``start^(1-b) * (prior * likelihood)^b``. The start is the prior, or mostly ``mixture``.

    As in Stan, a point whose density is undefined has none: a solver may fail far from the data.
    """

    space: Space
    mixture: Mixture | None = None

    def sample(self, count: int) -> Particles:
        """Draws from the start."""
        program = self.space.program
        if self.mixture is None:
            return self.scored(program.sample(count))
        kept = torch.rand(count, 1, device=program.device) < _PRIOR_SHARE
        rows = self.mixture.sample(count).masked_fill(kept, torch.nan)
        return self.scored(program.run(rows, mode="draw"))

    def score(self, rows: Tensor) -> Particles:
        return self.scored(self.space.program.run(rows))

    def scored(self, run: Run) -> Particles:
        start, ratio = _defined(run.log_prior), total(run.log_likelihoods)
        ratio = _defined(ratio.masked_fill(start == -torch.inf, -torch.inf))
        if self.mixture is not None:
            prior, fitted = start, self.mixture.log_prob(run.values) + math.log1p(-_PRIOR_SHARE)
            start = torch.logaddexp(prior + math.log(_PRIOR_SHARE), fitted)
            ratio = _defined(ratio + prior - start)
        return Particles(run.values, run.log_probs, start, ratio)

    def free(self, particles: Particles) -> Tensor:
        """The continuous coordinates."""
        return particles.values[:, self.space.columns]

    def moved(self, particles: Particles, free: Tensor) -> Particles:
        return self.score(particles.values.index_copy(1, self.space.columns, free))

    def gradient(self, rows: Tensor, beta: Tensor) -> tuple[Particles, Tensor]:
        """Also the log target's gradient, chunk by chunk, since its graph holds every term."""

        def one(chunk: Tensor, power: Tensor) -> tuple[Tensor, ...]:
            with torch.enable_grad():
                position = chunk.detach().requires_grad_()
                scored = self.score(position)
                gradient = torch.autograd.grad(scored.log_target(power).sum(), position)
            return *gradient, *(value.detach() for value in vars(scored).values())

        gradient, *fields = self.space.program.by_chunks(one, rows, beta)
        return Particles(*fields), gradient[:, self.space.columns].nan_to_num(0.0, 0.0, 0.0)


def _defined(log_density: Tensor) -> Tensor:
    return log_density.nan_to_num(-torch.inf, torch.inf, -torch.inf)
