"""Metropolis-within-Gibbs moves for a plain model's discrete sites.

Each move leaves ``prior * likelihood^b`` invariant. A site is redrawn from its prior, all of a
plate at once where that is valid. An integer with a wide range also takes random steps.
"""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from inference.models.target import Particles, Target
from inference.particles.tempering import accept
from programs.sites import Site, elementwise_support
from programs.vectorized import Run, Vectorized


@dataclass(frozen=True)
class Redraw:
    """Propose a random ``share`` of a site's batch elements, or each of them ``separately``.

    They come from the prior or, given a ``stride``, from a rounded Gaussian step of that scale.
    """

    target: Target
    site: Site
    share: float = 1.0
    separately: bool = False
    stride: float | None = None

    @property
    def program(self) -> Vectorized:
        return self.target.space.program

    def __call__(self, particles: Particles, beta: Tensor) -> tuple[Particles, Tensor]:
        site, count = self.site, len(beta)
        elements = site.fn.batch_shape.numel()
        chosen = torch.rand(count, elements, device=beta.device).argsort(1) < self.share * elements
        if self.stride is None:
            blanked = self._mix(
                torch.full_like(particles.values, torch.nan), particles.values, chosen
            )
            proposed = self.program.run(blanked, mode="draw")
        else:
            noise = torch.randn_like(particles.values)
            stepped = particles.values + (noise.abs() * self.stride).ceil() * noise.sign()
            proposed = self.program.run(self._mix(stepped, particles.values, chosen))
        if not self.separately:
            moved = self.target.scored(proposed)
            accepted = accept(self._others(moved, beta) - self._others(particles, beta))
            return moved.where(accepted, particles), accepted
        before, after = (
            self.program.run(v, mode="detail") for v in (particles.values, proposed.values)
        )
        gains = self._by_element(after, beta) - self._by_element(before, beta)
        chosen = accept(gains)
        moved = self.target.scored(
            self.program.run(self._mix(proposed.values, particles.values, chosen))
        )
        # The elements' gains add up to the whole's only if they act apart.
        start = self._others(particles, beta)
        surplus = self._others(moved, beta) - start - gains.where(chosen, 0.0).sum(1)
        if not (surplus.abs() <= 1e-3 + 1e-6 * start.abs())[start > -torch.inf].all():
            raise Entangled
        return moved, chosen

    def _mix(self, new: Tensor, old: Tensor, chosen: Tensor) -> Tensor:
        mask = torch.zeros_like(old, dtype=torch.bool)
        mask[:, self.site.columns] = chosen.repeat_interleave(self.site.fn.event_shape.numel(), 1)
        return torch.where(mask, new, old)

    def _others(self, particles: Particles, beta: Tensor) -> Tensor:
        """The log target, less this site's prior if that cancels against the proposal."""
        own = particles.log_probs[:, self.program.layout.names.index(self.site.name)]
        return particles.log_target(beta) - (own if self.stride is None else 0.0)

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


def redraws(target: Target) -> list[Redraw]:
    """The moves of the sites that have no unconstrained coordinates."""
    moves = []
    for site in target.space.others:
        move = Redraw(target, site, separately=site.fn.batch_shape.numel() > 1)
        wide = _is_wide(target.space.model.layout[site.name])
        moves += [move, replace(move, stride=3.0)] if wide else [move]
    return moves


def _is_wide(site: Site) -> bool:
    """Whether the site holds integers with too many values for the prior to propose well."""
    support = elementwise_support(site.fn)
    ordered = hasattr(support, "lower_bound") and site.discrete and not site.labels
    top = torch.as_tensor(getattr(support, "upper_bound", math.inf), device=site.example.device)
    return ordered and bool((top > 20).any())


class Entangled(Exception):
    """A site's batch elements act on the density together, so cannot be accepted one by one."""
