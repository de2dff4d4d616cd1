"""Tempered SMC and importance sampling for any Pyro model with a fixed set of sites."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import compress
from typing import Any

import pyro.distributions as dist
import torch
from torch import Tensor

from inference.diagnostics.posterior import Calibration, Posterior
from inference.models.collapsing import Labels
from inference.models.gibbs import Entangled, Particles, Redraw
from inference.models.guided import PRIOR, PROPOSAL
from inference.models.kernels import (
    DifferentialEvolution,
    Hamiltonian,
    Independence,
    RandomWalk,
    Shape,
    Unconstrained,
)
from inference.particles import loop
from inference.particles.loop import Plan
from inference.particles.tempering import Tempering, calibrated_outcome
from programs.context import seeded
from programs.densities import ProgramError, total
from programs.sites import Site, elementwise_support, innermost
from programs.vectorized import Vectorized

Move = Callable[[Particles, Tensor], tuple[Particles, Tensor]]

_KEEP, _KEEP_IN_FUNNEL = 0.6, 0.8  # of the ESS, at each stage
_MOST_ROUNDS = 12
_INNER = (0.5, 0.2, 0.07, 0.025)  # the best-fitting shares of the particles that shape a mixture
_MOST_JUMP_DIMENSIONS = 40


class ModelTempering(Tempering):
    """Tunes its moves to the particles at each stage, or repeats a ``script`` of tuned moves."""

    def __init__(
        self,
        program: Vectorized,
        plan: Plan,
        schedule: Sequence[float] | None = None,
        script: list[list[Move]] | None = None,
    ) -> None:
        super().__init__(plan, _KEEP, schedule)
        self.program, self.space = program, Unconstrained(program)
        self.swarm = Particles.of(program.sample(plan.total))
        self.replaying, self.script = script is not None, script or []
        self.step, self.stride, self.jump_rate, self.smooth = 0.7, 0.5, 0.0, True
        self.redraws = []
        for site in self.space.others:
            move = Redraw(program, site, separately=site.fn.batch_shape.numel() > 1)
            self.redraws += [move, replace(move, stride=3.0)] if _is_wide(site) else [move]
        self.stuck = False

    def log_ratio(self) -> Tensor:
        return self.swarm.log_likelihood

    def resample(self, rows: Tensor) -> None:
        self.swarm = self.swarm[rows]

    def mutate(self, populations: Tensor) -> Tensor:
        rows = self.plan.rows(populations)
        self._moving, self._beta = self.swarm[rows], self.beta[rows // self.plan.particles]
        self._rates: list[Tensor] = []
        if self.replaying:
            for move in self.script[len(self.betas) - 1]:
                with suppress(Entangled):
                    self._apply(move)
        else:
            self.script.append([])
            self._tune_and_move()
        self.swarm[rows] = self._moving
        rates = torch.stack(self._rates or [torch.ones_like(self._beta)]).mean(0)
        return rates.view(len(populations), -1).mean(1)

    def _apply(self, move: Move) -> float:
        """Returns the acceptance rate, or that of the leading particles if it is lower."""
        leading = self._leading()
        self._moving, accepted = move(self._moving, self._beta)
        self._rates.append(accepted.double().view(len(accepted), -1).mean(1))
        if not self.replaying:
            self.script[-1].append(move)
        return float(self._rates[-1].mean().minimum(self._rates[-1][leading].mean()))

    def _leading(self) -> Tensor:
        """Each run's best-fitting twentieth. The next stages descend from them, and in the neck of
        a funnel they can be stuck while the rest mix well."""
        fits = self._moving.log_likelihood.view(-1, self.plan.particles).nan_to_num(-torch.inf)
        least = fits.topk(math.ceil(self.plan.particles / 20)).values[:, -1:]
        return (fits >= least).flatten()

    def _fits(self) -> Tensor:
        return torch.stack([self._moving.log_likelihood, self._leading().double()], 1)

    def _tune_and_move(self) -> None:
        """Move until the particles have forgotten most of where they started."""
        start, first = self._coordinates(), self._fits()
        for turn in range(_MOST_ROUNDS):
            if self.space.parts:
                self._glide(turn)
            self.redraws = [self._redraw(move) for move in self.redraws]
            memory = _correlation(start, self._coordinates())
            # The likelihood is what the next weights are made of, and is often the slowest to mix.
            fit = float(_correlation(first, self._fits()).max())
            if memory.mean() < 0.3 and memory.max() < 0.6 and fit < 0.3:
                return
        # Particles that stay in their own modes, but mix within them, are as they should be.
        self.stuck |= bool(memory.mean() > 0.9 and fit > 0.9)

    def _coordinates(self) -> Tensor:
        values = self._moving.values
        free = [self.space.release(values)] if self.space.parts else []
        others = [values[:, site.columns] for site in self.space.others]
        return torch.cat([values[:, :0], *free, *others], 1)

    def _glide(self, turn: int) -> None:
        """A jump is the cheapest move and the longest, so the rest wait until jumps fail."""
        free, fits = self.space.release(self._moving.values), self._moving.log_likelihood
        shape, least = Shape.fit(free, fits), 20 + 8 * free.shape[1]
        if turn == 0 or self.jump_rate > 0.5:
            self.jump_rate = self._apply(Independence(self.space, shape))
            narrows = self.jump_rate < 0.4 * self._rates[-1].mean() - 0.01
            self.target = _KEEP_IN_FUNNEL if narrows else _KEEP
            if self.jump_rate > 0.5 and turn < 4:
                return
        shares = [share for share in _INNER if share * len(free) >= least]
        if shares and free.shape[1] <= _MOST_JUMP_DIMENSIONS:
            inner = tuple(Shape.fit(free, fits, share) for share in shares)
            rates = [self._apply(Independence(self.space, shape, inner=inner)) for _ in range(3)]
            if rates[-1] > 0.3 and turn < 4:
                return
        self.smooth &= not self.program.mappers["score"].loops
        if self.smooth:
            try:
                rate = self._apply(Hamiltonian(self.space, shape, self.step))
            except (RuntimeError, NotImplementedError):  # the model has no gradient
                self.smooth = False
            else:
                self.step = min(self.step * math.exp(1.5 * (rate - 0.75)), 1.3)
        # A model that steps or kinks has gradients, but they mislead.
        if not self.smooth or turn > 2:
            rate = self._apply(RandomWalk(self.space, shape, self.stride))
            self.stride = min(self.stride * math.exp(2 * (rate - 0.3)), 2.0)
            self._apply(DifferentialEvolution(self.space, shape))

    def _redraw(self, move: Redraw) -> Redraw:
        """Apply the move, and return it tuned to how often it was accepted."""
        elements = move.site.fn.batch_shape.numel()
        for _ in range(min(math.ceil(1 / move.share), 32)):
            try:
                change = math.exp(self._apply(move) - 0.35)
            except Entangled:
                return self._redraw(replace(move, separately=False, share=1 / elements))
            if move.stride is not None:
                move = replace(move, stride=max(move.stride * change**2, 0.5))
            elif not move.separately:
                move = replace(move, share=min(max(move.share * change, 1 / elements), 1.0))
        return move

    def blame(self, population: int) -> str:
        run = self.program.run(self.swarm.values.view(*self.plan.shape, -1)[population])
        terms = torch.cat([run.log_probs, run.log_likelihoods], 1)
        undefined = (terms.isnan() | (terms == torch.inf)) & (total(terms) != -torch.inf)[:, None]
        faults = undefined if undefined.any() else terms == -torch.inf
        name = [*self.program.layout.names, *self.program.observed][int(faults.sum(0).argmax())]
        problem = (
            "an undefined density; check its parameters" if undefined.any() else "zero density"
        )
        return f"site {name.removesuffix(PRIOR)!r} has {problem}"

    def posterior(self, outcome: loop.Outcome, labels: Labels | None = None) -> Posterior:
        program, rows = self.program, self.swarm.values
        if labels is not None:
            program, rows = labels.program, labels.restore(program, rows)
        layout, record = program.layout, program.layout.unpack(rows)
        hidden = [n for n, m in program.messages.items() if m["infer"].get("is_auxiliary")]
        values = {name: record[name] for name in record if name not in hidden}
        if program.deterministic:
            values |= program.run(rows).recorded
        values = {k: v.cpu().unflatten(0, self.plan.shape) for k, v in values.items()}
        dims = {name: _dims(program.messages[name]) for name in values}
        history = {name: value.cpu() for name, value in self.history().items()}
        warnings = self.warnings(slice(None))
        if self.stuck:
            warnings.append("the moves could not mix the particles")
        return Posterior(values, outcome[:], history, dims, layout.labels, warnings=warnings)


def _is_wide(site: Site) -> bool:
    """Whether the site holds integers with too many values for the prior to propose well."""
    support = elementwise_support(site.fn)
    ordered = hasattr(support, "lower_bound") and site.discrete and not site.labels
    top = torch.as_tensor(getattr(support, "upper_bound", math.inf), device=site.example.device)
    return ordered and bool((top > 20).any())


def _dims(message: dict[str, Any]) -> list[str]:
    """A plate lends its name to its dimension."""
    value, event = message["value"], len(message["fn"].event_shape)
    plates = {f.dim: f for f in message["cond_indep_stack"] if f.vectorized}
    frames = [plates.get(index + event - value.ndim) for index in range(value.ndim)]
    return [f.name if f and f.size == size else "" for f, size in zip(frames, value.shape)]


def _correlation(before: Tensor, after: Tensor) -> Tensor:
    before, after = before - before.mean(0), after - after.mean(0)
    values = (before * after).sum(0) / (before.norm(dim=0) * after.norm(dim=0))
    return torch.cat([values.nan_to_num(0.0, 0.0, 0.0), values.new_zeros(1)[: not len(values)]])


def temper(program: Vectorized, plan: Plan, schedule: Sequence[float] | None) -> Posterior:
    _check_repeatable(program)
    labels, script = Labels.find(program), None
    if labels is not None:
        program = labels.summed_out()
    if schedule is not None and len(schedule) > 1:
        # Moves tuned on the particles that they move would bias the evidence, so a rehearsal
        # tunes them, and the real runs repeat its moves.
        small = replace(plan, runs=1, particles=max(plan.particles, 500))
        rehearsal = ModelTempering(program, small, schedule)
        loop.run(rehearsal, small)
        script = rehearsal.script
    stages = ModelTempering(program, plan, schedule, script)
    return stages.posterior(loop.run(stages, plan), labels)


def _check_repeatable(program: Vectorized) -> None:
    """Moves would favour lucky draws of any randomness that is not a site."""
    with seeded(0, program.device):
        runs = [program.sample(4)]
        runs.append(program.run(runs[0].values))
    first, again = (torch.cat([run.log_probs, run.log_likelihoods], 1) for run in runs)
    differs = ~first.isclose(again, 1e-4, 1e-4, equal_nan=True).all(0)
    for name in compress([*program.layout.names, *program.observed], differs.tolist()):
        raise ProgramError(
            f"site {name.removesuffix(PRIOR)!r} has another density each time that the model runs. "
            "Draw every random number with pyro.sample, and put networks in eval mode."
        )


def weigh(program: Vectorized, plan: Plan, fraction: float | None) -> Posterior:
    stages = ModelTempering(program, plan, [1.0])
    outcome = loop.run(stages, plan)
    if fraction is None:
        return stages.posterior(outcome)
    terms = program.run(stages.swarm.values).log_likelihoods
    names = [name for name in program.observed if not name.endswith((PRIOR, PROPOSAL))]
    is_data = torch.tensor([name in names for name in program.observed], device=plan.device).bool()
    outcome, power, reached = calibrated_outcome(
        outcome, total(terms[:, ~is_data]), total(terms[:, is_data]), fraction, 1.0
    )
    posterior = stages.posterior(outcome)
    scale = _shared_scale(program, names)
    sigma = None if scale is None else scale / math.sqrt(power)
    posterior.calibration = Calibration(fraction, reached, power, sigma)
    return posterior


def _shared_scale(program: Vectorized, names: list[str]) -> float | None:
    """The one constant scale of these sites, if they are all Normal and have one."""
    traces = program.messages, program.trace()
    fns = [innermost(trace[name]["fn"], "base_dist") for trace in traces for name in names]
    if not fns or not all(isinstance(fn, dist.Normal) for fn in fns):
        return None
    scales = torch.cat([fn.scale.flatten() for fn in fns]).unique()
    return float(scales) if len(scales) == 1 else None
