"""Metropolis-Hastings moves on scenes, each invariant for ``q * ratio ** beta``.

A move's ``correction`` is the log of its reverse's density over its own, with any Jacobian.
"""

import torch
from torch import Tensor
from torch.nn import functional

from inference.particles.tempering import accept
from inference.scenes.proposal import Particles, Proposal
from inference.scenes.scoring import Hypotheses, enclose, overlap, union
from inference.scenes.traits import traits_of
from programs.batch import take


class Mover:
    """Holds some particles at their temperatures, and moves them."""

    def __init__(self, proposal: Proposal, particles: Particles, beta: Tensor) -> None:
        self.proposal, self.scorer, self.prior = proposal, proposal.scorer, proposal.prior
        self.now, self.beta, self.traits = particles, beta, traits_of(proposal.scorer)
        self.everyone = torch.arange(len(beta), device=beta.device)
        self.log_target = self._log_target(particles)
        self.accepted, self.attempts = torch.zeros_like(beta), 0

    def _log_target(self, particles: Particles) -> Tensor:
        log_q, ratio = self.proposal.log_densities(particles)
        return log_q + self.beta * ratio

    def judge(
        self, new: Particles, correction: Tensor | float, share: Tensor | float = 1.0
    ) -> Tensor:
        log_target = self._log_target(new)
        kept = accept(log_target - self.log_target + correction)
        self.now, self.log_target = (
            new.where(kept, self.now),
            log_target.where(kept, self.log_target),
        )
        self.accepted, self.attempts = self.accepted + kept * share, self.attempts + 1
        return kept

    def finish(self, new: Particles, changed: Tensor, correction: Tensor) -> None:
        """Score and judge particles that differ from the present ones in the ``changed`` slots."""
        new.log_likelihood[~changed.any(1)] = -torch.inf
        rows = self.proposal.rescore(new, score=not self.scorer.exact)
        self._box(new, changed & new.present & (new.log_likelihood[:, None] > -torch.inf))
        if self.scorer.exact and len(rows):
            both = Hypotheses.cat([new.plain()[rows], self.now.plain()[rows]])
            boxes = torch.cat(both.boxes.tensor_split(2), 1)
            window = enclose(
                boxes, torch.cat((both.present & changed[rows].repeat(2, 1)).tensor_split(2), 1)
            )
            pairs = torch.arange(len(both), device=rows.device).view(2, -1).T.flatten()
            lineup = both.near(pairs, window.repeat_interleave(2, 0), torch.full_like(pairs, -1))
            scores = self.scorer.compare(lineup, window)
            new.log_likelihood[rows] += scores[:, 0] - scores[:, 1]
        self.judge(new, correction)

    def _box(self, particles: Particles, chosen: Tensor) -> None:
        at = chosen.nonzero(as_tuple=True)
        particles.boxes[at] = self.scorer.boxes(particles.objects[at], particles.world[at[0]])

    def one_of(self, eligible: Tensor) -> Tensor:
        """A mask with a uniformly chosen one of each particle's eligible slots, if it has any."""
        chosen = (torch.rand_like(self.now.depth) + eligible).argmax(1)
        return eligible & functional.one_hot(chosen, eligible.shape[1]).bool()

    def _walk(self, objects: Tensor, strides: Tensor) -> Tensor:
        objects = objects.clone()
        objects[:, self.traits.free] += _steps(strides).to(objects.dtype)
        return self.prior.wrap(objects)

    def shuffle(self, walk: bool) -> None:
        """Redraw each object from its component, or let it take a random step.

        Objects that share no pixels and no potential, before or after, all move at once, each with
        its own decision. What else couples them is then judged once for all: a delayed acceptance.
        """
        old, new, proposal = self.now, self.now.clone(), self.proposal
        chosen = old.present if self.scorer.exact else self.one_of(old.present)
        at = chosen.nonzero(as_tuple=True)
        image, source = old.image[at[0]], old.source[at]
        if walk:
            objects = self._walk(old.objects[at], proposal.strides[image, source])
        else:
            objects = proposal.draw_objects(image, source, old.world[at[0]])
        proposal.fill(new, at, objects)
        own = (new.log_own - old.log_own).where(chosen, 0.0)
        if not self.scorer.exact:
            self.finish(new, chosen, own.sum(1) * (walk - 1))
            return
        self._box(new, chosen)
        # Which objects move may depend on each one's old and new value only as an unordered pair.
        chosen = chosen & (new.excess > -torch.inf) & (own > -torch.inf)
        boxes = union(old.boxes, new.boxes)
        linked, strain = self._interactions(new)
        chosen = _apart(overlap(boxes[:, :, None], boxes[:, None]) | linked, chosen)
        change = torch.zeros_like(own).masked_scatter_(chosen, self._changes(new, chosen))
        gain = self.beta[:, None] * (change + strain + new.excess - old.excess)
        kept = chosen & accept(gain + own * walk)
        for name in Particles.BY_SLOT:
            mine = getattr(new, name)
            setattr(
                new,
                name,
                mine.where(kept.view(*kept.shape, *[1] * (mine.ndim - 2)), getattr(old, name)),
            )
        new.log_likelihood += change.where(kept, 0.0).sum(1)
        proposal.rescore(new, score=False)
        self.judge(
            new, -(gain + own).where(kept, 0.0).sum(1), kept.sum(1) / chosen.sum(1).clamp(min=1)
        )

    def _interactions(self, new: Particles) -> tuple[Tensor | bool, Tensor | float]:
        """Which slots interact, old or new; and the potential that each one's change would add."""
        if not self.prior.interaction:
            return False, 0.0
        old, slots = self.now, new.present.shape[1]
        both = (
            torch.cat([old.objects, new.objects], 1),
            old.present.repeat(1, 2),
            old.depth.repeat(1, 2),
        )
        table = self.prior.interaction.table(*both).clamp(min=self.proposal.wall)
        table = (table + table.mT).view(-1, 2, slots, 2, slots)
        return table.any(3).any(1), table[:, 1, :, 0].sum(2) - table[:, 0, :, 0].sum(2)

    def _changes(self, new: Particles, chosen: Tensor) -> Tensor:
        """The log likelihood that each chosen slot's change would add by itself."""
        old, at = self.now, chosen.nonzero(as_tuple=True)
        if not len(at[0]):
            return self.beta[:0]
        objects = torch.stack([new.objects[at], old.objects[at]], 1)
        boxes = torch.stack([new.boxes[at], old.boxes[at]], 1)
        present = torch.ones_like(boxes[..., 0], dtype=torch.bool)
        window = enclose(boxes, present)
        lineup = old.near(at[0], window, at[1]).lineup(
            objects, present, old.depth[at][:, None], boxes
        )
        scores = self.scorer.compare(lineup, window)
        return scores[:, 0] - scores[:, 1]

    def redraw(self) -> None:
        """Redraw a random half of the objects from their components, with one decision for all."""
        old, new = self.now, self.now.clone()
        chosen = old.present & (torch.rand_like(old.depth) < 0.5)
        rows, _ = at = chosen.nonzero(as_tuple=True)
        objects = self.proposal.draw_objects(old.image[rows], old.source[at], old.world[rows])
        self.proposal.fill(new, at, objects)
        self.finish(new, chosen, (old.log_own - new.log_own).where(chosen, 0.0).sum(1))

    def exchange(self) -> None:
        """A birth, a death, or one component's object in place of a neighbour's."""
        old, new, proposal = self.now, self.now.clone(), self.proposal
        nobody, image = proposal.size, old.image
        pair = torch.multinomial(self._pairs().flatten(1), len(image), True)[image, self.everyone]
        dying, born = (pair // (nobody + 1))[:, None], (pair % (nobody + 1))[:, None]
        changed = self.one_of(
            (old.present & (old.source == dying)) | (~old.present & (dying == nobody))
        )
        births = changed & (born < nobody)
        new.present, new.source = (old.present & ~changed) | births, born.where(births, old.source)
        new.depth = torch.rand_like(old.depth).where(births, old.depth)
        rows, _ = at = births.nonzero(as_tuple=True)
        proposal.fill(new, at, proposal.draw_objects(image[rows], new.source[at], old.world[rows]))

        def log_choice(particles: Particles, component: Tensor) -> Tensor:
            """``log(n f)``: drawing the slot's object, over picking it among its component's."""
            peers = (particles.present & (particles.source == component)).sum(1, keepdim=True)
            own = particles.log_own - proposal.log_chance[image].gather(1, particles.source)
            return (own + peers.log()).where(changed & particles.present, 0.0).sum(1)

        self.finish(new, changed, log_choice(old, dying) - log_choice(new, born))

    def _pairs(self) -> Tensor:
        """``[B, C + 1, C + 1]``, symmetric: how often to try each exchange. Index C is nobody."""
        chance, extents = self.proposal.chance, self.proposal.extents
        doubt = (chance * (1 - chance)).clamp(min=0).sqrt() + 0.02 * (chance > 0)
        doubt[:, 0] = 0.2 + doubt[:, 1:].sum(1) / 3
        touching = overlap(extents[:, :, None], extents[:, None])
        table = functional.pad(
            touching * doubt[:, :, None].minimum(doubt[:, None]) / 4, (0, 1, 0, 1)
        )
        table[:, -1, :-1] = table[:, :-1, -1] = doubt
        return table

    def roam(self) -> None:
        """One object changes a label, steps or takes a new depth, and is credited afresh."""
        old, new, traits, options = (
            self.now,
            self.now.clone(),
            self.traits,
            self.prior.columns.options,
        )
        changed = self.one_of(old.present)
        at = changed.nonzero(as_tuple=True)
        kinds = [*["step"] * bool(traits.free), *["depth"] * self.scorer.ordered, *options]
        kind, objects = torch.randint_like(at[0], len(kinds)), old.objects[at]
        for index, what in enumerate(kinds):
            here = kind == index
            if isinstance(what, int):
                objects[:, what] = _other(objects[:, what], options[what]).where(
                    here, objects[:, what]
                )
            elif what == "step":
                steps = (
                    torch.full_like(traits.steps, traits.lattice)
                    if traits.lattice
                    else traits.steps
                )
                walked = self._walk(objects, steps.diag().expand(len(objects), -1, -1))
                objects = walked.where(here[:, None], objects)
            else:
                new.depth[at] = torch.rand_like(old.depth[at]).where(here, old.depth[at])
        self.proposal.fill(new, at, objects, recredit=True)
        self.finish(new, changed, (old.log_credit - new.log_credit).where(changed, 0.0).sum(1))

    def step_noise(self) -> None:
        new, chances = self.now.clone(), self.proposal.noise_profile.softmax(1)
        levels = torch.arange(chances.shape[1], device=chances.device)
        gaps = levels - (chances * levels).sum(1, keepdim=True)
        width = (chances * gaps.square()).sum(1).sqrt().clamp(min=1)[new.image]
        shift = _steps(2 * width[:, None, None])[:, 0].round().long()
        moving = (shift != 0) & (new.noise + shift >= 0) & (new.noise + shift < len(levels))
        new.noise += shift * moving
        new.log_likelihood[~moving] = -torch.inf
        self.proposal.rescore(new)
        self.judge(new, 0.0)

    def step_world(self, walk: bool) -> None:
        """Redraw the world or step it. Objects follow, as the proposal says that they do."""
        old, new, proposal, chart = self.now, self.now.clone(), self.proposal, self.proposal.chart
        assert proposal.worlds is not None
        if walk:
            free, tril = ~self.prior.world_columns.discrete, proposal.worlds.tril[old.image, 0]
            room = self.prior.world_columns.spread[free] / tril.diagonal(dim1=1, dim2=2)
            worlds = old.world.clone()
            worlds[:, free] += _steps(tril * room.clamp(max=1)[:, None]).to(worlds.dtype)
            proposal.fill_worlds(new, self.prior.wrap(worlds, world=True))
        else:
            proposal.fill_worlds(new, proposal.draw_worlds(old.image))
        rows, _ = at = old.present.nonzero(as_tuple=True)
        before, ends = old.objects[at], (old.world[rows], new.world[rows])
        shifts = proposal.shifts(old.image, new.world) - proposal.shifts(old.image, old.world)  # type: ignore[operator]
        values = chart.forward(before, ends[0]) + take(shifts, old.source)[at]
        after = self.prior.wrap(chart.back(values, before, ends[1]))
        proposal.fill(new, at, after)
        proposal.rescore(new)
        stretch = chart.log_jacobian(before, ends[0]) - chart.log_jacobian(after, ends[1])
        correction = torch.zeros_like(self.beta).index_add_(0, rows, stretch)
        kept = self.judge(new, correction + (0 if walk else old.world_own - new.world_own))
        self._box(self.now, self.now.present & kept[:, None])


def _steps(tril: Tensor) -> Tensor:
    """Gaussian steps whose lengths spread over a factor of ten, shorter in more dimensions."""
    count, size = tril.shape[:2]
    lengths = 10 ** tril.new_empty(count, 1).uniform_(-0.5, 0.5) * 1.2 / max(size, 1) ** 0.5
    return (tril * tril.new_empty(count, 1, size).normal_()).sum(2) * lengths


def _other(values: Tensor, options: range | None) -> Tensor:
    """A symmetric proposal for a discrete column."""
    if options is None:
        return values + torch.randint_like(values, 1, 3) * (2 * torch.randint_like(values, 2) - 1)
    shift = torch.randint_like(values, 1, max(len(options), 2))
    return (values - options.start + shift) % len(options) + options.start


def _apart(touching: Tensor, eligible: Tensor) -> Tensor:
    """A random subset of the eligible slots of which no two are ``touching``."""
    chosen = torch.zeros_like(eligible)
    priority = torch.rand(eligible.shape, device=eligible.device).argsort(1)
    ahead = touching & (priority[:, None] > priority[:, :, None])
    for _ in range(2):
        chosen = chosen | (eligible & ~(ahead & eligible[:, None]).any(2))
        eligible = eligible & ~chosen & ~(touching & chosen[:, None]).any(2)
    return chosen
