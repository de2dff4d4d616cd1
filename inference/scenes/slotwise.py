"""Score-resample, the ICSA paper's ICSA-SR: add one object, score the whole image, resample.

Particles must agree on which object a stage adds. There are two alignments.

``"slots"``
    Stage s draws from the guide's slot s. Every slot has its turn in every particle, so no object
    is lost, and the last stage brings the weights to the exact posterior.
``"distance"``
    The paper's Equation 1. Each particle draws a whole scene and offers, at stage s, the object
    that is s-th nearest to the origin. Two objects at about the same distance change places
    between particles, and a missed or invented one shifts all that follow, so an object can be
    offered twice or never. The weights ignore the sorting, so they are not exact.

Until the last stage, partial scenes are scored at the noise that the guide's best guess leaves.
"""

import torch
from torch import Tensor

from guides.guide import Guide
from inference.particles import loop
from inference.particles.loop import Plan
from inference.scenes.posterior import ScenePosterior
from inference.scenes.scoring import Scorer
from inference.scenes.slots import Doubt, SlotProposal
from inference.scenes.weighting import DOUBT, Weighing, collect

ALIGNMENTS = ("slots", "distance")
# Resampling soon drops a wrong choice, so slots can afford to doubt the guide.
_DOUBTS = {
    "slots": Doubt(full=0.1, empty=0.1, strays=0.2, sceptics=0.0),
    "distance": DOUBT._replace(sceptics=0.0),
}
_INEXACT = 'with align="distance", the weights and the evidence are not exact'


class ByObject(Weighing):
    """A stage for each slot, whose target is the posterior of a scene that ends there."""

    def __init__(self, scorer: Scorer, guide: Guide | None, plan: Plan, align: str) -> None:
        super().__init__(scorer, plan)
        self.proposal, self.align = SlotProposal(scorer, guide, plan, _DOUBTS[align]), align
        self.stage = 0
        level = self._working_level()
        self.scenes, self.sceptical = self.proposal.start()
        self.scenes.noise = level[self.image]
        log_prior, log_q = self.proposal.world_terms(self.scenes.world)
        #: ``log prior - log q`` so far, but for the count's share.
        self.running = (log_prior - log_q).where(log_prior > -torch.inf, -torch.inf)
        #: What the stages so far have added to each log weight.
        self.weighed = torch.zeros_like(self.running)

    def _working_level(self) -> Tensor:
        """The noise left by the best of a separate set of draws, so that it biases no weight."""
        proposal = self.proposal
        if self.scorer.ladder.rungs == 1:
            return self.image.new_zeros(self.plan.problems)
        self.scenes = scenes = proposal.start()[0]
        scenes.world = proposal.usable(scenes.world)
        scenes.present = proposal.presence[self.image] > 0.5
        scenes.present[:, self.scorer.prior.slots :] = False
        rows, slots = scenes.present.nonzero(as_tuple=True)
        objects = scenes.objects[rows, slots] = proposal.draw(rows, slots, scenes.world[rows])
        scenes.present[rows, slots] = proposal.log_prior(objects, scenes.world[rows]) > -torch.inf
        self.log_ratio = scenes.depth.new_zeros(len(scenes), dtype=torch.float64)
        scores = self.score(torch.full_like(self.image, self.scorer.ladder.rungs // 2))
        return self.profile(scores).argmax(1)

    def reweight(self, log_weights: Tensor) -> Tensor:
        prior = self.scorer.prior
        if self.stage < self.proposal.size:
            self._add_object()
            # Any count may still grow into one that the prior allows, until it passes them all.
            reachable = prior.log_counts.flip(0).cummax(0).values.flip(0)
            counts = self.scenes.count
            within = counts.clamp(max=prior.slots)
            by_count = reachable[within] + (counts + 1).double().lgamma()
            by_count -= prior.log_normaliser(counts, self.proposal.usable(self.scenes.world))
            self.log_ratio = (self.running + by_count).masked_fill(counts > prior.slots, -torch.inf)
            weighed = self.log_ratio + self.score(self.scenes.noise)
        else:
            if self.align == "slots":
                self.scenes = self.proposal.with_strays(self.scenes, self.sceptical)
                self.log_ratio = self.proposal.log_ratio(self.scenes, self.sceptical)
            weighed = super().reweight(log_weights).flatten()
        alive = self.weighed > -torch.inf
        increment, self.weighed = (weighed - self.weighed).where(alive, -torch.inf), weighed
        self.stage += 1
        return increment.view(self.plan.shape)

    def _add_object(self) -> None:
        proposal, scenes, stage = self.proposal, self.scenes, self.stage
        world = proposal.usable(scenes.world)
        if self.align == "slots":
            full = proposal.flip(slice(stage, stage + 1))[:, 0]
            presence = proposal.presence[self.image, stage]
            self.running = self.running - presence.where(full, 1 - presence).log()
            rows = full.nonzero()[:, 0]
            slots = torch.full_like(rows, stage)
            objects = proposal.draw(rows, slots, world[rows])
        else:
            rows, slots, objects = self._nearest(world)
        change = proposal.log_prior(objects, world[rows])
        ok = (change > -torch.inf).nonzero()[:, 0]
        change[ok] -= proposal.log_q(rows[ok], slots[ok, None], objects[ok], world[rows[ok]])[:, 0]
        if interaction := self.scorer.prior.interaction:
            counted = scenes.present[rows] & (self.running[rows] + change > -torch.inf)[:, None]
            on_top = scenes.depth[rows, stage, None] > scenes.depth[rows]
            change += interaction.against(objects, scenes.objects[rows], counted, on_top).sum(1)
        self.running = self.running.index_add(0, rows, change)
        scenes.objects[rows, stage] = objects
        scenes.present[:, stage].index_fill_(0, rows, True)

    def _nearest(self, world: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """From a fresh scene for each particle, the object whose rank by distance is this stage's.

        Returns the particles whose scene has that many, with the object's slot and the object.
        """
        full = self.proposal.flip()
        full &= full.sum(1, keepdim=True) > self.stage
        rows, slots = full.nonzero(as_tuple=True)
        objects = self.scenes.objects.clone()
        objects[rows, slots] = self.proposal.draw(rows, slots, world[rows])
        pixels = self.scorer.prior.locate(objects[rows, slots], world[rows])
        distances = torch.full_like(self.scenes.depth, torch.inf)
        distances[rows, slots] = pixels.float().norm(dim=1)
        rows = full.any(1).nonzero()[:, 0]
        slots = distances[rows].argsort(1)[:, self.stage]
        return rows, slots, objects[rows, slots]

    def unfinished(self) -> bool:
        return self.stage <= self.proposal.size

    def resample(self, rows: Tensor) -> None:
        super().resample(rows)
        self.running, self.weighed = self.running[rows], self.weighed[rows]
        self.log_ratio = self.log_ratio[rows]


def resample_by_object(
    scorer: Scorer,
    guide: Guide | None,
    plan: Plan,
    align: str = "slots",
) -> list[ScenePosterior]:
    if align not in ALIGNMENTS:
        raise ValueError(f"align must be one of {list(ALIGNMENTS)}, not {align!r}")
    stages = ByObject(scorer, guide, plan, align)
    outcome = loop.run(stages, plan)
    return collect(scorer, stages.scenes, outcome, plan, [_INEXACT] * (align == "distance"))
