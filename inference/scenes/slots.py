"""The guide's slots as a distribution over whole scenes, with an exact density and full support.

Each slot holds an object with its own probability. A faint Poisson number of strays from the prior
joins them, and a few particles ignore the guide altogether, so a guide that is sure and wrong hides
no scene.

A scene is a set, and its density is a sum over every way of assigning objects to slots. In place of
that sum the assignment ``a`` is part of the particle, and the target is extended by a normalised
``r(a | scene)``, which leaves the evidence and the posterior as they are::

    weight = prior(scene) * likelihood(scene) * r(a | scene) / q(scene, a)

``r`` goes through the objects, and gives each a free slot or none in proportion to its odds under
q. Where slots are distinct, that is q's own conditional, and the weight is that of the exact sum.
A particle that ignores the guide draws its assignment from ``r``, which bounds every weight.
"""

import math
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from guides.guide import Guide
from inference.particles.loop import Plan
from inference.scenes.scoring import Scorer
from programs.batch import Scenes, take

_ROWS = 2**14  # objects drawn at a time
_NEARBY = 3  # slots whose density is computed for each object
_FAR = 12.0  # how many nats less likely than straying r takes any other slot to be


class Doubt(NamedTuple):
    """How far a proposal distrusts its guide."""

    full: float  #: the least probability that a slot holds an object
    empty: float  #: the least probability that it does not
    strays: float  #: the expected number of objects from the prior
    sceptics: float  #: the share of particles that are drawn from the prior alone


class SlotProposal:
    """Scenes whose first ``size`` slots are the guide's, likeliest first; any others hold strays.

    With no guide, there is a slot for each possible object, and it draws from the prior.
    """

    def __init__(self, scorer: Scorer, guide: Guide | None, plan: Plan, doubt: Doubt) -> None:
        self.prior, self.guide, self.doubt = scorer.prior, guide, doubt
        images, most = len(scorer.pixels), self.prior.slots
        self.image = torch.arange(plan.total, device=plan.device) // (plan.total // images)
        presence = torch.full((images, most), 0.5, dtype=torch.float64, device=plan.device)
        if guide is not None:
            slots = self.slots = guide(scorer.pixels, most)
            presence, order = slots.presence.double().sort(descending=True)
            slots.features, slots.anchors, slots.modes = (
                take(values, order) for values in (slots.features, slots.anchors, slots.modes)
            )
        presence = presence.clamp(doubt.full, 1 - doubt.empty)
        # A guide that sees more than the scene allows must still propose some scenes that fit.
        spare = presence[:, int(self.prior.log_counts.isfinite().nonzero().max()) :]
        spare /= (2 * spare.sum(1, keepdim=True)).clamp(min=1)
        self.presence, self.size = presence, presence.shape[1]

        # [n, total]: strays bring n objects to a total that the prior allows.
        totals = torch.arange(most + 1, device=plan.device)
        strays = totals - torch.arange(self.size + 1, device=plan.device)[:, None]
        odds = strays * math.log(doubt.strays) - (strays.clamp(min=0) + 1).double().lgamma()
        self._totals = odds.masked_fill((strays < 0) | self.prior.log_counts.isinf(), -torch.inf)

    def start(self) -> tuple[Scenes, Tensor]:
        """Empty scenes with their worlds, and which particles are to ignore the guide."""
        count, device = len(self.image), self.image.device
        sceptical = torch.rand(count, device=device) < self.doubt.sceptics
        world = self.prior.world.sample(count).values
        if self.guide is not None and self.guide.world_heads:
            drawn = self.guide.world_heads.draw(self.slots.summary[self.image])
            world = world.where(sceptical[:, None], drawn.to(world.dtype))
        depth = torch.rand(count, self.size, device=device)
        objects = self.prior.survey[0].repeat(count, self.size, 1)
        present = torch.zeros_like(depth, dtype=torch.bool)
        return Scenes(objects, present, depth, world, torch.zeros_like(self.image)), sceptical

    def world_terms(self, world: Tensor) -> tuple[Tensor, Tensor]:
        """Each world's log density under the prior, and under the guide."""
        log_prior = self.prior.world.run(world).log_prior
        if self.guide is None or not self.guide.world_heads:
            return log_prior, log_prior
        log_q = self.guide.world_heads.log_prob(self.slots.summary[self.image], world)
        return log_prior, log_q.double()

    def usable(self, world: Tensor) -> Tensor:
        """The worlds, with a stand-in for any that is impossible, so that no user code sees it."""
        possible = self.prior.world.run(world).log_prior > -torch.inf
        return world.where(possible[:, None], self.prior.survey_worlds[0])

    def flip(self, slots: slice = slice(None)) -> Tensor:
        """Whether each of these slots holds an object, for each particle."""
        presence = self.presence[self.image, slots]
        return torch.rand_like(presence) < presence

    def draw(self, rows: Tensor, slots: Tensor, world: Tensor) -> Tensor:
        """An object from ``slots[r]`` for particle ``rows[r]``, whose world is ``world[r]``."""
        if self.guide is None or not len(rows):
            return self.prior.draw(world)
        parts = []
        for image, slot, own in zip(*(x.split(_ROWS) for x in (self.image[rows], slots, world))):
            values = self.guide.heads.draw(self.slots.features[image, slot])
            anchors = self.slots.anchors[image, slot]
            parts.append(self.guide.objects(self.prior, values, anchors, own))
        return torch.cat(parts)

    def log_prior(self, objects: Tensor, world: Tensor) -> Tensor:
        return self.prior.each.run(objects, world).log_prior.nan_to_num(
            -torch.inf, None, -torch.inf
        )

    def log_q(self, rows: Tensor, slots: Tensor, objects: Tensor, world: Tensor) -> Tensor:
        """``[R, k]``: the density of each object, which must be possible, under ``slots[r]``."""
        if self.guide is None or not len(rows):
            return self.log_prior(objects, world)[:, None].expand_as(slots)
        parts = []
        for chunk in torch.arange(len(rows), device=rows.device).split(_ROWS):
            own = self.image[rows[chunk], None], slots[chunk]
            chosen = replace(
                self.slots, features=self.slots.features[own], anchors=self.slots.anchors[own]
            )
            index = chunk - chunk[0]
            parts.append(
                self.guide.log_prob(self.prior, chosen, index, objects[chunk], world[chunk])
            )
        return torch.cat(parts)

    def _odds(self, rows: Tensor, slots: Tensor, objects: Tensor, world: Tensor) -> Tensor:
        """What it adds to a scene's log q that these slots hold the objects, and are not empty."""
        logits = self.presence.logit()[self.image[rows, None], slots]
        return logits + self.log_q(rows, slots, objects, world)

    def _nearby(self, rows: Tensor, objects: Tensor, world: Tensor) -> Tensor:
        """``[R, k]``: the slots that each object is likeliest to have come from."""
        if self.guide is None or self.size <= _NEARBY or not self.guide.location:
            return torch.arange(self.size, device=rows.device).expand(len(rows), -1)
        centres = self.slots.anchors + self.slots.modes[..., self.guide.location]
        gaps = centres[self.image[rows]] - self.prior.locate(objects, world)[:, None]
        return gaps.square().sum(2).topk(_NEARBY, largest=False).indices

    def with_strays(self, scenes: Scenes, sceptical: Tensor) -> Scenes:
        """The scenes with more slots, that hold objects from the prior."""
        counts = scenes.count
        odds = self._totals[counts].where(~sceptical[:, None], self.prior.log_counts)
        totals = torch.multinomial(odds.softmax(1).nan_to_num(1.0), 1)[:, 0]
        strays = (totals - counts).clamp(min=0)
        present = torch.arange(int(strays.max()), device=counts.device) < strays[:, None]
        objects = self.prior.survey[0].repeat(*present.shape, 1)
        objects[present] = self.prior.draw(self.usable(scenes.world)[present.nonzero()[:, 0]])
        depth = torch.rand(present.shape, device=counts.device)
        return scenes.replace(
            objects=torch.cat([scenes.objects, objects], 1),
            present=torch.cat([scenes.present, present], 1),
            depth=torch.cat([scenes.depth, depth], 1),
        )

    def log_ratio(self, scenes: Scenes, sceptical: Tensor) -> Tensor:
        """``log prior + log r - log q`` of finished scenes."""
        prior, world = self.prior, self.usable(scenes.world)
        scenes_world = world
        order = scenes.paint_order()[:, : int(scenes.count.max())]
        present, objects = take(scenes.present, order), take(scenes.objects, order)
        rows, places = present.nonzero(as_tuple=True)
        each = self.log_prior(objects[rows, places], world[rows])
        log_each = each.new_zeros(len(scenes)).index_add_(0, rows, each)
        possible = (log_each > -torch.inf)[rows]
        rows, places, stray = rows[possible], places[possible], each[possible, None]
        objects, world, stray = (
            objects[rows, places],
            world[rows],
            stray + math.log(self.doubt.strays),
        )

        # r needs only to be normalised, so it guesses the odds of slots that are far away.
        near = self._nearby(rows, objects, world)
        guessed = (stray - _FAR).expand(-1, self.size)
        guessed = guessed.scatter(1, near, self._odds(rows, near, objects, world))
        odds = each.new_zeros(*present.shape, self.size + 1)
        odds[rows, places] = torch.cat([guessed, stray], 1)
        source = order.clamp(max=self.size).masked_fill(sceptical[:, None], -1)
        log_odds, source = _assign(odds, present, source)
        own, guided = source[rows, places, None], (source < self.size).sum(1)
        far = ((own != near).all(1) & (own[:, 0] < self.size)).nonzero()[:, 0]
        error = self._odds(rows[far], own[far], objects[far], world[far]) - (stray[far] - _FAR)
        log_odds.index_add_(0, rows[far], error[:, 0])

        world_prior, world_q = self.world_terms(scenes.world)
        log_prior = world_prior + log_each + prior.log_set_count(scenes.count, scenes_world)
        log_q = world_q + log_odds + (-self.presence).log1p().sum(1)[self.image]
        log_q -= self._totals.logsumexp(1)[guided]
        if share := self.doubt.sceptics:  # who ignore the interaction
            unguided = log_prior + prior.log_normaliser(scenes.count, scenes_world)
            log_q = (unguided + math.log(share)).logaddexp(log_q + math.log1p(-share))
        possible = log_prior > -torch.inf
        if prior.interaction:
            counted = scenes.present & possible[:, None]
            log_prior += prior.interaction.total(scenes.objects, counted, scenes.depth)
        return (log_prior - log_q).where(possible, -torch.inf)


def _assign(odds: Tensor, present: Tensor, source: Tensor) -> tuple[Tensor, Tensor]:
    """The log of an assignment's odds divided by its ``r``, and the assignment.

    ``odds[p, n, s]`` are those of object n coming from slot s, or being a stray if s is the last.
    ``source`` says which it was; where that is -1, it is drawn from ``r``.
    """
    stray = odds.shape[2] - 1
    source = source.where(present, stray)
    total, closed = odds.new_zeros(len(odds)), odds.new_zeros(len(odds), stray + 1)
    for options, there, slot in zip(odds.unbind(1), present.T, source.T):
        options = options + closed
        total += options.logsumexp(1).where(there, 0.0)
        if (blank := slot < 0).any():
            slot[blank] = torch.multinomial(options[blank].softmax(1), 1)[:, 0]
        closed.scatter_(1, slot[:, None], -torch.inf)[:, stray] = 0.0
    return total, source
