"""The particles of a plain Pyro model, and moves for its discrete sites.

Each move leaves ``prior * likelihood^b`` invariant. A site is redrawn from its prior, all of a
plate at once where that is valid. An integer with a wide range also takes random steps.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from inference.particles.tempering import accept
from programs.batch import Rows
from programs.densities import total
from programs.sites import Site
from programs.vectorized import Run, Vectorized


@dataclass
class Particles(Rows):
    """Particles of a plain model, one for each row."""

    values: Tensor
    log_probs: Tensor  #: the prior's, by site
    log_prior: Tensor
    log_likelihood: Tensor

    @staticmethod
    def of(run: Run) -> "Particles":
        log_prior = run.log_prior
        likelihood = total(run.log_likelihoods).masked_fill(log_prior == -torch.inf, -torch.inf)
        return Particles(
            run.values,
            run.log_probs,
            log_prior,
            likelihood.masked_fill(log_prior.isnan(), torch.nan),
        )

    def log_target(self, beta: Tensor) -> Tensor:
        return self.log_prior + beta * self.log_likelihood


@dataclass(frozen=True)
class Redraw:
    """Propose a random ``share`` of a site's batch elements, or each of them ``separately``.

    They come from the prior or, given a ``stride``, from a rounded Gaussian step of that scale.
    """

    program: Vectorized
    site: Site
    share: float = 1.0
    separately: bool = False
    stride: float | None = None

    def __call__(self, swarm: Particles, beta: Tensor) -> tuple[Particles, Tensor]:
        site, count = self.site, len(beta)
        elements = site.fn.batch_shape.numel()
        chosen = torch.rand(count, elements, device=beta.device).argsort(1) < self.share * elements
        if self.stride is None:
            blanked = self._mix(torch.full_like(swarm.values, torch.nan), swarm.values, chosen)
            proposed = self.program.run(blanked, mode="draw")
        else:
            noise = torch.randn_like(swarm.values)
            stepped = swarm.values + (noise.abs() * self.stride).ceil() * noise.sign()
            proposed = self.program.run(self._mix(stepped, swarm.values, chosen))
        if not self.separately:
            moved = Particles.of(proposed)
            accepted = accept(self._others(moved, beta) - self._others(swarm, beta))
            return moved.where(accepted, swarm), accepted
        before, after = (
            self.program.run(v, mode="detail") for v in (swarm.values, proposed.values)
        )
        gains = self._by_element(after, beta) - self._by_element(before, beta)
        chosen = accept(gains)
        moved = Particles.of(self.program.run(self._mix(proposed.values, swarm.values, chosen)))
        # The elements' gains add up to the whole's only if they act apart.
        start = self._others(swarm, beta)
        surplus = self._others(moved, beta) - start - gains.where(chosen, 0.0).sum(1)
        if not (surplus.abs() <= 1e-3 + 1e-6 * start.abs())[start > -torch.inf].all():
            raise Entangled
        return moved, chosen

    def _mix(self, new: Tensor, old: Tensor, chosen: Tensor) -> Tensor:
        mask = torch.zeros_like(old, dtype=torch.bool)
        mask[:, self.site.columns] = chosen.repeat_interleave(self.site.fn.event_shape.numel(), 1)
        return torch.where(mask, new, old)

    def _others(self, swarm: Particles, beta: Tensor) -> Tensor:
        """The log target, less this site's prior if that cancels against the proposal."""
        own = swarm.log_probs[:, self.program.layout.names.index(self.site.name)]
        return swarm.log_target(beta) - (own if self.stride is None else 0.0)

    def _by_element(self, run: Run, beta: Tensor) -> Tensor:
        """The terms that belong to each of the site's batch elements, ``[K, elements]``."""
        shape = self.site.fn.batch_shape
        result = beta.new_zeros(len(beta), *shape)
        for name, terms in run.elements.items():
            own = terms.shape[1:]
            aligned = len(own) >= len(shape) and all(
                a in (1, b) for a, b in zip(shape[::-1], own[::-1])
            )
            if aligned and (name != self.site.name or self.stride is not None):
                terms = terms.double().sum_to_size(
                    len(beta), *[1] * (len(own) - len(shape)), *shape
                )
                power = beta if name in self.program.observed else torch.ones_like(beta)
                result += (terms.flatten(1) * power[:, None]).view(result.shape)
        return result.view(len(beta), -1)


class Entangled(Exception):
    """A site's batch elements act on the density together, so cannot be accepted one by one."""
