"""Tempered SMC for scenes: from the frozen proposal to the posterior."""

from collections.abc import Sequence

import torch
from torch import Tensor

from guides.guide import Guide
from inference import engine
from inference.engine import Plan
from inference.scenes.exploring import Explorer
from inference.scenes.fitting import freeze
from inference.scenes.moves import Mover
from inference.scenes.observations import Observation
from inference.scenes.pilot import Pilot
from inference.scenes.posterior import ScenePosterior, collect
from inference.scenes.proposal import Proposal
from inference.scenes.scoring import Scorer
from inference.scenes.traits import traits_of
from inference.tempering import Tempering

_MOST_STAGES = 40
_MOST_COSTLY_STAGES = 12  # where every move redraws whole frames


class SceneTempering(Tempering):
    def __init__(
        self, proposal: Proposal, plan: Plan, schedule: Sequence[float] | None = None
    ) -> None:
        super().__init__(plan, schedule=schedule)
        self.proposal, self.scorer, self.traits = (
            proposal,
            proposal.scorer,
            traits_of(proposal.scorer),
        )
        image = torch.arange(plan.total, device=plan.device) // (plan.runs * plan.particles)
        self.particles, self.start = proposal.sample(image)
        self.boxed = False
        self.max_stages = _MOST_STAGES if self.scorer.exact else _MOST_COSTLY_STAGES

    def initial_log_weights(self) -> Tensor:
        return self.start.view(self.plan.shape)

    def log_ratio(self) -> Tensor:
        return self.proposal.log_densities(self.particles)[1]

    def resample(self, rows: Tensor) -> None:
        self.particles = self.particles[rows]

    def blame(self, population: int) -> str:
        particles = self.particles[self.plan.rows(self.particles.image.new_tensor([population]))]
        if (particles.potential == -torch.inf).all():
            return "the interaction forbids every scene that was proposed"
        return "site 'image' is impossible, or undefined, under every scene that was proposed"

    def mutate(self, populations: Tensor) -> Tensor:
        self._make_room()
        rows, prior, traits = self.plan.rows(populations), self.scorer.prior, self.traits
        beta = self.beta[populations].repeat_interleave(self.plan.particles)
        mover = Mover(self.proposal, self.particles[rows], beta)
        mover.shuffle(walk=False)
        mover.exchange()
        if prior.has_world:
            mover.step_world(walk=len(self.betas) % 2 == 0)
        if not traits.gridded:
            mover.shuffle(walk=True)
        if self.scorer.exact or len(self.betas) % 3 == 0:
            mover.roam(
                (
                    traits.steps if traits.lattice is None else traits.steps * 0 + traits.lattice
                ).diag()
            )
        if self.scorer.ladder.rungs > 1 and len(self.betas) % 2 == 0:
            levels = torch.arange(self.scorer.ladder.rungs, device=beta.device)
            chances = self.proposal.noise_profile.softmax(1)
            spread = (
                (chances * (levels - (chances * levels).sum(1, keepdim=True)).square())
                .sum(1)
                .sqrt()
            )
            mover.step_noise(spread.clamp(min=1)[mover.now.image])
        self.particles[rows] = mover.now
        return (mover.accepted / mover.attempts).view(len(populations), -1).mean(1)

    def _make_room(self) -> None:
        """Give the particles their boxes, and a free slot for a birth."""
        particles = self.particles
        if not self.boxed:
            particles.boxes, self.boxed = (
                self.scorer.hypotheses(particles, particles.image).boxes,
                True,
            )
        if particles.present.all(1).any() and particles.present.shape[1] < self.scorer.prior.slots:
            for name in ("objects", "present", "depth", "boxes", "source", "log_own", "excess"):
                values = getattr(particles, name)
                setattr(particles, name, torch.cat([values, values[:, :1]], 1))
            particles.present[:, -1] = False


def sample(
    scorer: Scorer,
    observations: list[Observation],
    guide: Guide | None,
    plan: Plan,
    schedule: Sequence[float] | None = None,
) -> list[ScenePosterior]:
    stages = SceneTempering(freeze(Pilot.run(Explorer(scorer), guide)), plan, schedule)
    outcome = engine.run(stages, plan)
    starts = range(0, plan.populations, plan.runs)
    warnings = [stages.warnings(slice(start, start + plan.runs)) for start in starts]
    return collect(
        scorer, observations, stages.particles.plain(), outcome, plan, stages.history(), warnings
    )
