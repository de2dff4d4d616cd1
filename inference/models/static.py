"""A sequence's static parameters, by importance sampling squared (Tran et al., 2014).

A filter cannot renew a value that ``init`` drew and no step changes, so it soon has only one. Here
each draw of such sites gets a filter of its own, whose evidence is an unbiased likelihood for it.
The draws come from a t distribution, which is moved to the posterior by tempering its weights.
"""

from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from pyro.ops.provenance import detach_provenance, get_provenance, track_provenance
from torch import Tensor

from inference.models.filter import Filter, StateSpace
from inference.models.mixtures import Mixture
from inference.models.stepping import Weigher
from inference.models.unconstrained import Free, has_bijection
from inference.particles.loop import Outcome, Plan
from inference.particles.resampling import systematic
from inference.particles.tempering import solve_step
from programs.densities import log_density

_PASSES = 12
_DRAWS, _DRAWS_BY_DIMENSION = 256, 64  #: in a pass that adapts; the last has four times as many
_KEEP = 0.2  #: of the draws, effective after their weights are tempered
_FIRST_PARTICLES = 64
_NOISE = 0.5  #: the variance of a draw's log likelihood that its particles aim at
_PROBES = 1024


@dataclass(frozen=True)
class Draws:
    """Values of the static sites, one row for each population."""

    columns: dict[str, slice]
    free: Tensor  #: unconstrained
    log_proposal: Tensor

    def __getitem__(self, rows: slice) -> "Draws":
        return replace(self, free=self.free[rows], log_proposal=self.log_proposal[rows])

    def weigher(self, particles: int, nesting: int) -> Weigher:
        return _Tied(particles, nesting, self)


class _Tied(Weigher):
    def __init__(self, particles: int, nesting: int, draws: Draws) -> None:
        super().__init__(particles, nesting)
        self.draws, self.left = draws, dict(draws.columns)

    def choose(self, name: str, fn: Any) -> Tensor:
        if (columns := self.left.pop(name, None)) is None:
            return super().choose(name, fn)
        site, copies = Free.of(fn), self.particles // len(self.draws.free)
        free = self.draws.free[:, columns].repeat_interleave(copies, 0).view(site.shape())
        value = site.constrain(free.to(torch.get_default_dtype()))
        self.add(name, site.log_prob(free))
        if not self.left:
            self.add(name, -self.draws.log_proposal.repeat_interleave(copies))
        if self.proposing:  # the guide's density stood in for the model's, which follows
            self.proposed[name] = value
            self.add(name, -log_density(fn, value, masked=False)[0])
        return value


class _Probe(Weigher):
    """Keeps each continuous site's unconstrained draws, and marks what is computed from them."""

    def __init__(self, particles: int, nesting: int) -> None:
        super().__init__(particles, nesting)
        self.free: dict[str, Tensor] = {}

    def choose(self, name: str, fn: Any) -> Tensor:
        if not has_bijection(fn):
            return super().choose(name, fn)
        site = Free.of(fn)
        free = detach_provenance(site.sample())
        self.free[name], value = free.view(len(free), -1), detach_provenance(site.constrain(free))
        if self.proposing:
            self.proposed[name] = value
        return track_provenance(value, frozenset({name}))


def prior_draws(space: StateSpace, done: Filter) -> dict[str, Tensor]:
    """Draws of each continuous site of ``init`` from which a static key is computed."""
    if not done.static:
        return {}
    probe = Filter(replace(space.copy(), steps=[]), Plan(_PROBES, 1, done.plan.device))
    weigher = _Probe(_PROBES, done.weigher.nesting)
    with space.precision(), suppress(TypeError):  # provenance cannot follow every operation
        probe._begin(weigher)
        sites = set().union(*(get_provenance(probe.state[key]) for key in done.static))
        return {name: free for name, free in weigher.free.items() if name in sites}
    return weigher.free


@dataclass(frozen=True)
class Pass:
    """A filter for each draw."""

    draws: Draws
    stages: Filter
    outcome: Outcome

    @property
    def running(self) -> Tensor:
        """``[steps, draws]``: each draw's log weight so far."""
        return self.outcome.log_increments.cumsum(1).T

    @property
    def noise(self) -> float:
        """The variance of the log likelihood, among the draws that matter."""
        return float(self.running[-1].softmax(0) @ self.stages.genealogy.variances.sum(1))


def adapt(space: StateSpace, prior: dict[str, Tensor], plan: Plan, most: int) -> list[Pass]:
    """Passes whose draws come ever nearer the posterior, each with ``most`` particles at most."""
    ends = torch.tensor([free.shape[1] for free in prior.values()]).cumsum(0).tolist()
    columns = dict(zip(prior, map(slice, [0, *ends], ends)))
    points = torch.cat(list(prior.values()), 1)
    count = -(-max(_DRAWS, _DRAWS_BY_DIMENSION * ends[-1]) // plan.runs) * plan.runs
    run = partial(_run, space, columns, plan, most)
    passes, particles = [], _FIRST_PARTICLES
    for _ in range(_PASSES):
        passes.append(latest := run(points, count, particles))
        weights = latest.running[-1:]
        goal = _KEEP * weights.isfinite().sum(1).double()
        power = solve_step(torch.zeros_like(weights), weights, goal, torch.ones_like(goal))
        points = latest.draws.free[systematic((power * weights).softmax(1), 4 * count)[0]]
        wanted = round(latest.outcome.log_weights.shape[1] * latest.noise / _NOISE)
        if power == 1:
            break
        particles = max(min(wanted // 2, 2 * particles), _FIRST_PARTICLES)
    return [*passes, run(points, 4 * count, max(wanted // 2, _FIRST_PARTICLES))]


def _run(
    space: StateSpace,
    columns: dict[str, slice],
    plan: Plan,
    most: int,
    points: Tensor,
    count: int,
    particles: int,
) -> Pass:
    # A parameter's sign is often lost on the data, so there may be more than one mode.
    components = min(len(points) // (256 * points.shape[1]), 3)
    proposal = Mixture.fit(points, max(components, 1)).defended(0.3)
    free = proposal.sample(count)
    draws = Draws(columns, free, proposal.log_prob(free))
    particles = min(particles, max(most // count, _FIRST_PARTICLES))
    stages = Filter(space.copy(), replace(plan, particles=particles, runs=count), draws.weigher)
    return Pass(draws, stages, stages.run())
