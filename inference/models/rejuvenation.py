"""Choosing and tuning the moves that follow each resampling of a plain model's particles.

The cheapest move that works is used: an independent draw from one t distribution, then from a
mixture, and only then steps along the gradient. Moves go on until the particles have forgotten
most of where they started.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from inference.models.gibbs import Entangled, Redraw, redraws
from inference.models.kernels import (
    DifferentialEvolution,
    Hamiltonian,
    Independence,
    RandomWalk,
    Shape,
    Switch,
)
from inference.models.mixtures import affordable_components
from inference.models.target import Particles, Target

Move = Callable[[Particles, Tensor], tuple[Particles, Tensor | None]]

ROUNDS = 12  #: of moves, at most, in a stage


@dataclass
class Sweep:
    """One stage's particles, and the moves that they have been through."""

    particles: Particles
    beta: Tensor
    runs: int
    moves: list[Move] = field(default_factory=list)
    accepted: list[Tensor] = field(default_factory=list)

    def apply(self, move: Move) -> float:
        """Returns the acceptance rate, or that of the leading particles if it is lower."""
        leading = self.leading()
        self.particles, accepted = move(self.particles, self.beta)
        self.moves.append(move)
        if accepted is None:
            return 1.0
        self.accepted.append(accepted.double().view(len(accepted), -1).mean(1))
        return float(self.accepted[-1].mean().minimum(self.accepted[-1][leading].mean()))

    def leading(self) -> Tensor:
        """Each run's best-fitting twentieth. The next stages descend from them, and in the neck of
        a funnel they can be stuck while the rest mix well."""
        fits = self.particles.log_ratio.view(self.runs, -1)
        return (fits >= fits.topk(math.ceil(fits.shape[1] / 20)).values[:, -1:]).flatten()

    def fits(self) -> Tensor:
        return torch.stack([self.particles.log_ratio, self.leading().double()], 1)

    def acceptance(self) -> Tensor:
        rates = torch.stack(self.accepted or [torch.ones_like(self.beta)])
        return rates.mean(0).view(self.runs, -1).mean(1)


class _Tuner:
    """The moves in one system of coordinates."""

    def __init__(self, target: Target) -> None:
        self.target, self.redraws = target, redraws(target)
        self.step, self.stride, self.jump_rate = 0.7, 0.5, 0.0
        self.smooth, self.narrows = True, False

    def move(self, sweep: Sweep, turn: int) -> None:
        if len(self.target.space.columns):
            self._continuous(sweep, turn)
        self.redraws = [self._redraw(sweep, move) for move in self.redraws]

    def _continuous(self, sweep: Sweep, turn: int) -> None:
        target, free = self.target, self.target.free(sweep.particles)
        shape = Shape.fit(free)
        if turn == 0 or self.jump_rate > 0.5:
            self.jump_rate = sweep.apply(Independence(target, shape))
            self.narrows = self.jump_rate < 0.4 * float(sweep.accepted[-1].mean()) - 0.01
            if self.jump_rate > 0.5 and turn < 4:
                return
        if (components := affordable_components(free)) > 1:
            shape = Shape.fit(target.free(sweep.particles), components)
        for _ in range(3):
            if (rate := sweep.apply(Independence(target, shape))) < 0.05:
                break
        if rate > 0.25 and turn < 4:
            return
        self.smooth &= not target.space.program.mappers["score"].loops
        if self.smooth:
            try:
                rate = sweep.apply(Hamiltonian(target, shape, self.step))
            except (RuntimeError, NotImplementedError):  # the model has no gradient
                self.smooth = False
            else:
                self.step = min(self.step * math.exp(1.5 * (rate - 0.7)), 1.3)
        # A model that steps or kinks has gradients, but they mislead.
        if not self.smooth or turn > 2:
            rate = sweep.apply(RandomWalk(target, shape, self.stride))
            self.stride = min(self.stride * math.exp(2 * (rate - 0.3)), 2.0)
            sweep.apply(DifferentialEvolution(target, shape))

    def _redraw(self, sweep: Sweep, move: Redraw) -> Redraw:
        """Apply the move, and return it tuned to how often it was accepted."""
        elements = move.site.fn.batch_shape.numel()
        for _ in range(min(math.ceil(1 / move.share), 32)):
            try:
                change = math.exp(sweep.apply(move) - 0.35)
            except Entangled:
                return self._redraw(sweep, replace(move, separately=False, share=1 / elements))
            if move.stride is not None:
                move = replace(move, stride=max(move.stride * change**2, 0.5))
            elif not move.separately:
                move = replace(move, share=min(max(move.share * change, 1 / elements), 1.0))
        return move


class Rejuvenation:
    """Moves for ``target``, interwoven where needed with moves for its ``twin``, which is the same
    distribution in other coordinates."""

    def __init__(self, target: Target, twin: Target | None, rounds: int) -> None:
        self.rounds = rounds
        self.own, self.twin = _Tuner(target), None if twin is None else _Tuner(twin)

    @property
    def in_funnel(self) -> bool:
        return self.own.narrows

    def __call__(self, sweep: Sweep) -> float:
        """Returns how much the next weights still remember of the last: 0 to 1."""
        start, first = sweep.particles.values, sweep.fits()
        for turn in range(self.rounds):
            self.own.move(sweep, turn)
            if self.twin is not None and (self.own.jump_rate < 0.5 or self.own.redraws):
                sweep.apply(Switch(self.own.target, self.twin.target))
                self.twin.move(sweep, turn)
                sweep.apply(Switch(self.twin.target, self.own.target))
            memory = _correlation(start, sweep.particles.values)
            # The likelihood is what the next weights are made of, and is often the slowest to mix.
            fit = float(_correlation(first, sweep.fits()).max())
            if memory.mean() < 0.3 and memory.max() < 0.6 and fit < 0.3:
                break
        # Particles that stay in their own modes, but mix within them, are as they should be.
        return min(float(memory.mean()), fit)


def _correlation(before: Tensor, after: Tensor) -> Tensor:
    before, after = before - before.mean(0), after - after.mean(0)
    values = (before * after).sum(0) / (before.norm(dim=0) * after.norm(dim=0))
    return torch.cat([values.nan_to_num(0.0, 0.0, 0.0), values.new_zeros(1)[: not len(values)]])
