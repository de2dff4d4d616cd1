"""Tempered SMC and importance sampling for any Pyro model with a fixed set of sites."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import pyro.distributions as dist
import torch
from torch import Tensor
from tqdm import tqdm

from inference.diagnostics.posterior import Calibration, Posterior
from inference.models import checks
from inference.models.collapsing import Collapsed
from inference.models.gibbs import Entangled
from inference.models.guided import PRIOR, PROPOSAL
from inference.models.posterior import ModelPosterior
from inference.models.preparing import Problem
from inference.models.rare import rare_sites
from inference.models.rejuvenation import ROUNDS, Move, Rejuvenation, Sweep
from inference.models.starts import KEEP, fitted_start
from inference.models.target import Particles, Target
from inference.models.unconstrained import Space
from inference.particles import loop
from inference.particles.loop import Plan
from inference.particles.tempering import Tempering, calibrated_outcome
from programs.densities import total
from programs.sites import innermost
from programs.vectorized import Vectorized

_KEEP_IN_FUNNEL = 0.8  #: of the ESS, at each stage
_STUCK = 0.9  #: a correlation between the particles before and after a stage's moves
_MISSED = 0.2  #: nats by which a start's bound may exceed the evidence
_PRECISE = 0.4  #: the sd of the runs' log evidence, above which the default particles are too few
_GROWTH = 4
_HASTY = 3  #: rounds of moves in a pilot, whose result is only a proposal


class ModelTempering(Tempering):
    """Tunes its moves to the particles at each stage, or repeats a ``script`` of tuned moves."""

    def __init__(
        self,
        target: Target,
        twin: Target | None,
        particles: Particles,
        plan: Plan,
        bar: tqdm,
        schedule: Sequence[float] | None = None,
        script: list[list[Move]] | None = None,
        rounds: int = ROUNDS,
    ) -> None:
        super().__init__(plan, KEEP, schedule)
        self.space, self.particles, self.bar = target.space, particles, bar
        self.rejuvenation = Rejuvenation(target, twin, rounds) if script is None else None
        self.script, self.stuck, self.fitted = script or [], False, target.mixture is not None

    def log_ratio(self) -> Tensor:
        return self.particles.log_ratio

    def resample(self, rows: Tensor) -> None:
        self.particles = self.particles[rows]

    def unfinished(self) -> list[bool]:
        """A fitted start may have thinner tails than the posterior, and its share of the prior
        leaves particles with no weight. One more stage of moves mends both."""
        more = super().unfinished()
        if any(more) or not self.fitted:
            return more
        self.fitted = False
        return [True] * len(more)

    def move(self) -> None:
        if (self.beta < 1).any():
            super().move()
        else:
            self.acceptance.append(
                self.mutate(torch.arange(len(self.beta), device=self.beta.device))
            )

    def mutate(self, populations: Tensor) -> Tensor:
        self.bar.set_postfix_str(f"stages, at power {float(self.beta.min()):.2g}", refresh=False)
        self.bar.update()
        rows = self.plan.rows(populations)
        beta = self.beta[rows // self.plan.particles]
        sweep = Sweep(self.particles[rows], beta, len(populations))
        if self.rejuvenation is None:
            for move in self.script[len(self.betas) - 1]:
                with suppress(Entangled):
                    sweep.apply(move)
        else:
            self.stuck |= self.rejuvenation(sweep) > _STUCK
            self.target = _KEEP_IN_FUNNEL if self.rejuvenation.in_funnel else KEEP
            self.script.append(sweep.moves)
        self.particles[rows] = sweep.particles
        return sweep.acceptance()

    def blame(self, population: int) -> str:
        rows = self.particles.values.view(*self.plan.shape, -1)[population]
        return checks.blame(self.space.program, rows)

    def warnings(self, populations: slice) -> list[str]:
        return (
            super().warnings(populations) + ["the moves could not mix the particles"] * self.stuck
        )


@dataclass
class _Sampler:
    problem: Problem
    collapsed: Collapsed
    bar: tqdm

    def finish(self, stages: ModelTempering, outcome: loop.Outcome) -> ModelPosterior:
        rows = self.collapsed.restore(stages.space.constrain(stages.particles.values))
        return ModelPosterior.of(self.problem, rows, outcome, stages)

    def run(
        self, target: Target, twin: Target | None, plan: Plan, draws: Particles | None = None
    ) -> ModelPosterior:
        draws = target.sample(plan.total) if draws is None else draws
        stages = ModelTempering(target, twin, draws, plan, self.bar)
        return self.finish(stages, loop.run(stages, plan))


def temper(
    problem: Problem, plan: Plan, bar: tqdm, schedule: Sequence[float] | None, grows: bool
) -> Posterior:
    """With ``grows``, a result that is doubtful or imprecise is made again with more particles."""
    checks.check_runs(problem.program)
    sampler = _Sampler(problem, Collapsed.of(problem.program), bar)
    program = sampler.collapsed.program
    space = Space(program, rare_sites(program) if schedule is None else ())
    twin = Target(Space(program, space.rare, centred=False)) if space.dependent else None
    target, run = Target(space), space.program.sample(plan.total)
    checks.check_defined(space.program, run)
    draws = target.scored(run)

    if schedule is not None:
        # Moves tuned on the particles that they move would bias the evidence, so a rehearsal
        # tunes them, and the real runs repeat its moves.
        small = replace(plan, runs=1, particles=max(plan.particles, 500))
        rehearsal = ModelTempering(target, twin, target.sample(small.total), small, bar, schedule)
        loop.run(rehearsal, small)
        stages = ModelTempering(target, twin, draws, plan, bar, schedule, rehearsal.script)
        return sampler.finish(stages, loop.run(stages, plan))

    def pilot(fitted: Target, count: int) -> Tensor:
        small = replace(plan, runs=1, particles=count)
        stages = ModelTempering(fitted, None, fitted.sample(count), small, bar, rounds=_HASTY)
        loop.run(stages, small)
        return stages.particles.values

    coordinates = [target] if twin is None else [target, twin]
    start = None if problem.guided else fitted_start(coordinates, draws, pilot)
    if start is not None and start.trusted:
        target, twin = start.target, None
    posterior = sampler.run(target, twin, plan, draws if target.mixture is None else None)
    if start and not start.trusted and start.log_bound > posterior.log_evidence + _MISSED:
        target, twin = start.target, None  # the search found mass that tempering missed
        posterior = sampler.run(target, twin, plan)
    if grows and (posterior.doubts or posterior.diagnostics.log_evidence_sd > _PRECISE):
        posterior = sampler.run(target, twin, replace(plan, particles=_GROWTH * plan.particles))
    return posterior


def weigh(problem: Problem, plan: Plan, bar: tqdm, fraction: float | None) -> Posterior:
    checks.check_speed(problem.program)
    target = Target(Space(problem.program))
    program, sampler = target.space.program, _Sampler(problem, Collapsed(problem.program), bar)
    run = program.sample(plan.total)
    checks.check_defined(program, run)
    stages = ModelTempering(target, None, target.scored(run), plan, bar, [1.0])
    outcome = loop.run(stages, plan)
    if fraction is None:
        return sampler.finish(stages, outcome)
    terms = run.log_likelihoods.masked_fill(run.log_likelihoods.isnan(), -torch.inf)
    names = [name for name in program.observed if not name.endswith((PRIOR, PROPOSAL))]
    is_data = torch.tensor([name in names for name in program.observed], device=plan.device).bool()
    outcome, power, reached = calibrated_outcome(
        outcome, total(terms[:, ~is_data]), total(terms[:, is_data]), fraction, 1.0
    )
    posterior = sampler.finish(stages, outcome)
    scale = _shared_scale(problem.program, names)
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
