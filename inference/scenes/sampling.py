"""Tempered SMC for scenes: from the frozen proposal to the posterior."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from guides.guide import Guide
from inference.particles import loop
from inference.particles.loop import Plan
from inference.particles.tempering import Tempering
from inference.scenes import polishing
from inference.scenes.exploring import Explorer
from inference.scenes.freezing import freeze
from inference.scenes.moves import Mover
from inference.scenes.observations import Observation
from inference.scenes.posterior import ScenePosterior, collect
from inference.scenes.proposal import Particles, Proposal
from inference.scenes.scoring import Scorer
from inference.scenes.searching import search
from inference.scenes.splitting import split_or_merge
from inference.scenes.traits import traits_of

_MOST_STAGES = 40
_MOST_FRUGAL_STAGES = 8
_MOST_COSTLY_STAGES = 12  # where every move redraws whole frames
_SPARE_SLOTS = 6
_WALL = -1e11  # beyond any likelihood, yet a double still holds its sum with one to 1e-4 nats


class SceneTempering(Tempering):
    def __init__(self, proposal: Proposal, plan: Plan, schedule: Sequence[float] | None) -> None:
        super().__init__(plan, schedule=schedule)
        self.proposal, self.scorer = proposal, proposal.scorer
        self.traits, self.boxed = traits_of(self.scorer), False
        self.particles, self.start = proposal.sample(plan.runs * plan.particles)
        allowed = (self.particles.potential > -torch.inf).view(plan.problems, -1).double().mean(1)
        if allowed.min() < 0.25:
            # Objects that touch make most draws forbidden. Tempering can wear down a finite wall.
            proposal.wall = _WALL
            self.particles, self.start = proposal.sample(plan.runs * plan.particles)
        self.max_stages = _MOST_STAGES if self.scorer.exact else _MOST_COSTLY_STAGES
        if polishing.applies(self.scorer):
            self.max_stages = _MOST_FRUGAL_STAGES

    def initial_log_weights(self) -> Tensor:
        return self.start.view(self.plan.shape)

    def log_ratio(self) -> Tensor:
        return self.proposal.log_densities(self.particles)[1]

    def resample(self, rows: Tensor) -> None:
        self.particles = self.particles[rows]

    def blame(self, population: int) -> str:
        if (self.particles.potential.view(self.plan.shape)[population] == -torch.inf).all():
            return "the interaction forbids every scene that was proposed"
        return "site 'image' is impossible, or undefined, under every scene that was proposed"

    @contextmanager
    def moving(self, rows: Tensor) -> Iterator[Mover]:
        """A mover for these particles, which then have their boxes and slots for births."""
        particles = self.particles
        if not self.boxed:
            particles.boxes = self.scorer.hypotheses(particles, particles.image).boxes
            self.boxed = True
        wanted = min(int(particles.count.max()) + _SPARE_SLOTS, self.scorer.prior.slots)
        if (more := wanted - particles.present.shape[1]) > 0:
            for name in Particles.BY_SLOT:
                values = getattr(particles, name)
                setattr(particles, name, torch.cat([values, *[values[:, :1]] * more], 1))
            particles.present[:, -more:] = False
        mover = Mover(self.proposal, particles[rows], self.beta[rows // self.plan.particles])
        yield mover
        particles[rows] = mover.now

    def mutate(self, populations: Tensor) -> Tensor:
        stage = len(self.betas)
        with self.moving(self.plan.rows(populations)) as mover:
            if polishing.applies(self.scorer):
                self._move_frugally(mover, stage)
            else:
                self._move(mover, stage)
            if self.scorer.ladder.rungs > 1 and stage % 3 == 0:
                mover.step_noise()
        return (mover.accepted / mover.attempts).view(len(populations), -1).mean(1)

    def _move(self, mover: Mover, stage: int) -> None:
        mover.shuffle(walk=False)
        mover.exchange()
        if not self.traits.gridded:
            for walk in (True, False, True) if self.scorer.exact else (True,):
                mover.shuffle(walk)
        if self.scorer.exact or stage % 3 == 0:
            mover.roam()
        if self.scorer.prior.has_world and (stage % 2 or not self.scorer.exact):
            mover.step_world(walk=stage % 4 > 1)

    def _move_frugally(self, mover: Mover, stage: int) -> None:
        """Each move costs a whole frame, and the proposal is close, so each redraws much."""
        mover.redraw()
        if self.scorer.prior.has_world:
            mover.step_world(walk=False)
        if stage % 4 == 2:
            mover.exchange()
        if stage % 4 == 0:
            mover.roam()

    def diversify(self, log_weights: Tensor) -> None:
        """Frugal stages leave copies among few particles, so these move on at the posterior."""
        alive = (log_weights.flatten() > -torch.inf).nonzero()[:, 0]
        with self.moving(alive) as mover:
            for _ in range(2 * self.scorer.prior.has_world):
                mover.step_world(walk=False)
        hidden = alive[self.proposal.hidden[self.particles.image[alive]]]
        if len(hidden):
            with self.moving(hidden) as mover:
                for _ in range(6):
                    mover.roam()
                    mover.redraw()

    def settle_counts(self, log_weights: Tensor) -> None:
        """Where an object could hide in noise or in another's light, keep moving at the posterior.

        The proposal has next to no mass on such scenes, so the stages reach them only at the end.
        """
        adds = self.traits.amplitude is not None
        doubtful = self.proposal.hidden | (adds and not self.scorer.prior.interaction)
        doubtful = doubtful[self.particles.image] & (log_weights.flatten() > -torch.inf)
        if not doubtful.any() or (self.scorer.windowed and not self.scorer.exact):
            return
        # Each object needs a few tries at a split.
        counts = self.particles.count.view(self.plan.problems, -1).float().mean(1)
        rounds = (1 + adds * counts / 2)[self.particles.image].long() * doubtful
        for done in range(int(rounds.max())):
            with self.moving((rounds > done).nonzero()[:, 0]) as mover:
                for turn in range(6):
                    if adds:
                        split_or_merge(mover)
                    if turn % 2 or not adds:
                        mover.exchange()
                if done % 2 == 0:
                    mover.shuffle(walk=not self.traits.gridded)


def sample(
    scorer: Scorer,
    observations: list[Observation],
    guide: Guide | None,
    plan: Plan,
    schedule: Sequence[float] | None = None,
) -> list[ScenePosterior]:
    pilot = search(Explorer(scorer), guide)
    stages, frugal = SceneTempering(freeze(pilot), plan, schedule), polishing.applies(scorer)
    if frugal and polishing.hopeless(scorer, pilot.view).all():  # nothing to be exact about
        stages.max_stages, frugal = 1, False
    outcome = loop.run(stages, plan)
    stages.settle_counts(outcome.log_weights)
    if frugal:
        stages.diversify(outcome.log_weights)
    starts = range(0, plan.populations, plan.runs)
    warnings = [stages.warnings(slice(start, start + plan.runs)) for start in starts]
    scenes = stages.particles.plain()
    return collect(scorer, observations, scenes, outcome, plan, stages.history(), warnings)
