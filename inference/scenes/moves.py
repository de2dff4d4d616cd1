"""Metropolis-Hastings moves on scenes, each invariant for ``q * ratio ** beta``."""

import torch
from torch import Tensor
from torch.nn import functional

from inference.scenes.proposal import Particles, Proposal
from inference.scenes.scoring import overlap, union
from inference.tempering import accept
from programs.batch import take


class Mover:
    """Holds some particles at their temperatures, and moves them in place."""

    def __init__(self, proposal: Proposal, particles: Particles, beta: Tensor) -> None:
        self.proposal, self.scorer, self.prior = proposal, proposal.scorer, proposal.prior
        self.now, self.beta = particles, beta
        self.everyone = torch.arange(len(beta), device=beta.device)
        self.free = ~self.prior.columns.discrete
        self.accepted, self.attempts = torch.zeros_like(beta), 0

    def _log_target(self, particles: Particles) -> Tensor:
        log_q, ratio = self.proposal.log_densities(particles)
        return log_q + self.beta * ratio

    def _judge(self, new: Particles, correction: Tensor | float) -> Tensor:
        """``correction`` is the log of the reverse move's density over the forward one's."""
        kept = accept(self._log_target(new) - self._log_target(self.now) + correction)
        self.now = new.where(kept, self.now)
        self.accepted, self.attempts = self.accepted + kept, self.attempts + 1
        return kept

    def _change(self, new: Particles, rows: Tensor, slots: Tensor) -> Tensor:
        """The log likelihood that one slot's change adds, for each of these slots alone."""
        if not len(rows):
            return self.beta[:0]
        at, old = (rows, slots), self.now
        objects, present, depth, boxes = (
            torch.stack([getattr(new, name)[at], getattr(old, name)[at]], 1)
            for name in ("objects", "present", "depth", "boxes")
        )
        window = union(*boxes.where(present[..., None], boxes.flip(1)).unbind(1))
        lineup = old.near(rows, window, slots).lineup(objects, present, depth, boxes)
        scores = self.scorer.compare(lineup, window)
        return scores[:, 0] - scores[:, 1]

    def _box(self, new: Particles, rows: Tensor, slots: Tensor) -> None:
        new.boxes[rows, slots] = self.scorer.boxes(new.objects[rows, slots], new.world[rows])

    def _finish(self, new: Particles, moved: Tensor, slots: Tensor, correction: Tensor) -> None:
        """Score and judge particles that differ from the present ones in one slot."""
        new.potential = self.proposal.potential(new)
        moved = moved & (new.excess.where(new.present, 0.0).sum(1) + new.potential > -torch.inf)
        rows = (moved & (self.prior.log_set_counts[new.count] > -torch.inf)).nonzero()[:, 0]
        self._box(new, rows, slots[rows])
        new.log_likelihood = torch.full_like(self.beta, -torch.inf)
        if self.scorer.exact:
            new.log_likelihood[rows] = self.now.log_likelihood[rows] + self._change(
                new, rows, slots[rows]
            )
        else:
            new.log_likelihood[rows] = self.scorer.score(new.plain()[rows], new.image[rows])
        self._judge(new, correction)

    def _any(self, eligible: Tensor) -> Tensor:
        """A uniformly chosen one of each particle's eligible slots."""
        return (torch.rand_like(self.now.depth) + eligible).argmax(1)

    def _walk(self, rows: Tensor, slots: Tensor, strides: Tensor) -> Tensor:
        objects = self.now.objects[rows, slots]
        noise = (
            strides.new_empty(*strides.shape[:2], 1).normal_() * _lengths(strides)[:, None, None]
        )
        objects[:, self.free] += (strides @ noise)[..., 0].to(objects.dtype)
        return self.prior.wrap(objects)

    def shuffle(self, walk: bool) -> None:
        """Redraw each object from its component, or let it take a random step.

        Objects that share no pixels before or after are independent, so they all move at once,
        each with its own decision. What couples them beyond pixels is then judged once for all.
        """
        old, new, proposal = self.now, self.now.clone(), self.proposal
        chosen = old.present
        if not self.scorer.exact:
            chosen = chosen & functional.one_hot(self._any(chosen), chosen.shape[1]).bool()
        rows, slots = at = chosen.nonzero(as_tuple=True)
        image, source = old.image[rows], old.source[at]
        if walk:
            objects = self._walk(rows, slots, proposal.strides[image, source])
        else:
            objects = proposal.draw_objects(image, source, old.world[rows])
        proposal.fill(new, rows, slots, objects)
        own = new.log_own - old.log_own
        if not self.scorer.exact:
            correction = 0 * self.beta if walk else -own.where(chosen, 0.0).sum(1)
            self._finish(new, chosen.any(1), chosen.byte().argmax(1), correction)
            return
        self._box(new, rows, slots)
        # The choice may depend on the old and new objects only as an unordered pair.
        chosen = chosen & (new.excess > -torch.inf) & (new.log_own > -torch.inf)
        chosen = _apart(union(old.boxes, new.boxes), chosen)
        change = torch.zeros_like(own)
        change[chosen] = self._change(new, *chosen.nonzero(as_tuple=True))
        kept = chosen & accept(
            self.beta[:, None] * (change + new.excess - old.excess) + (own if walk else 0)
        )
        for name in ("objects", "boxes", "log_own", "excess"):
            getattr(new, name)[~kept] = getattr(old, name)[~kept]
        new.log_likelihood = old.log_likelihood + change.where(kept, 0.0).sum(1)
        new.potential = proposal.potential(new)
        whole = accept(self.beta * (new.potential - old.potential))
        self.now = new.where(whole, old)
        self.accepted = self.accepted + whole * kept.sum(1) / chosen.sum(1).clamp(min=1)
        self.attempts += 1

    def exchange(self) -> None:
        """A birth, a death, or one component's object in place of a neighbour's."""
        old, new, proposal = self.now, self.now.clone(), self.proposal
        size, image = proposal.size, old.image
        table = self._pairs().flatten(1)
        pair = torch.multinomial(table, len(image), replacement=True)[image, self.everyone]
        dying, born = pair // (size + 1), pair % (size + 1)
        dies, births = dying < size, born < size
        victims = old.present & (old.source == dying[:, None])
        eligible = torch.where(dies[:, None], victims, ~old.present)
        slots, moved = self._any(eligible), eligible.any(1)
        at = self.everyone, slots
        new.present[at], new.source[at] = births, born * births
        new.depth[at] = torch.rand_like(new.depth[:, 0])
        rows = (births & moved).nonzero()[:, 0]
        proposal.fill(
            new, rows, slots[rows], proposal.draw_objects(image[rows], born[rows], old.world[rows])
        )

        def log_choice(particles: Particles, component: Tensor) -> Tensor:
            """``log(n f)``: drawing this slot's object, over picking it among its component's."""
            peers = (particles.present & (particles.source == component[:, None])).sum(1)
            own = particles.log_own[at] - proposal.log_chance[image, component.clamp(max=size - 1)]
            return (own + peers.log()).where(component < size, 0.0)

        self._finish(new, moved, slots, log_choice(old, dying) - log_choice(new, born))

    def _pairs(self) -> Tensor:
        """``[B, C + 1, C + 1]``, symmetric: how often to try each exchange. Index C is nobody."""
        proposal = self.proposal
        chance, extents = proposal.chance, proposal.extents
        doubt = (chance * (1 - chance)).clamp(min=0).sqrt() + 0.02 * (chance > 0)
        doubt[:, 0] = 0.2 + doubt[:, 1:].sum(1) / 3
        table = (
            overlap(extents[:, :, None], extents[:, None])
            * doubt[:, :, None].minimum(doubt[:, None])
            / 4
        )
        table = functional.pad(table, (0, 1, 0, 1))
        table[:, -1, :-1] = table[:, :-1, -1] = doubt
        return table

    def roam(self, strides: Tensor) -> None:
        """One object changes a label, steps or takes a new depth, and is credited afresh."""
        old, new, columns = self.now, self.now.clone(), self.prior.columns
        slots, moved = self._any(old.present), old.present.any(1)
        at = self.everyone, slots
        kinds = (
            ["step"] * bool(strides.numel())
            + ["depth"] * self.scorer.ordered
            + list(columns.options)
        )
        kind = torch.randint_like(slots, len(kinds))
        objects = old.objects[at]
        for index, what in enumerate(kinds):
            here = kind == index
            if what == "step":
                objects[here] = self._walk(*at, strides.expand(len(slots), -1, -1))[here]
            elif what == "depth":
                new.depth[at] = torch.rand_like(old.depth[:, 0]).where(here, old.depth[at])
            else:
                objects[here, what] = _other(objects[here, what], columns.options[what])
        rows = moved.nonzero()[:, 0]
        credits = self.proposal.fill(new, rows, slots[rows], objects[rows], recredit=True)
        table, _ = self.proposal.weigh_objects(
            old.objects[at][rows], old.image[rows], old.world[rows]
        )
        # r(source | object) is the forward density of the new credit, and the reverse of the old.
        correction = old.log_own[at] - new.log_own[at]
        correction[rows] += credits - table.logsumexp(1)
        self._finish(new, moved, slots, correction)

    def step_noise(self, width: Tensor) -> None:
        new = self.now.clone()
        shift = (torch.randn_like(self.beta) * width * _lengths(self.beta) * 2).round().long()
        new.noise = new.noise + shift
        inside = (new.noise >= 0) & (new.noise < self.scorer.ladder.rungs) & (shift != 0)
        new.noise = new.noise.where(inside, self.now.noise)
        new.log_likelihood = new.log_likelihood.masked_fill(~inside, -torch.inf)
        self.proposal.rescore(new)
        self._judge(new, 0.0)

    def step_world(self, walk: bool) -> None:
        """Redraw the world or step it. Objects follow, as the proposal says that they do."""
        old, new, proposal, columns = (
            self.now,
            self.now.clone(),
            self.proposal,
            self.prior.world_columns,
        )
        assert proposal.worlds is not None
        if walk:
            tril = proposal.worlds.tril[old.image, 0]
            tril = (
                tril
                * (columns.spread[~columns.discrete] / tril.diagonal(dim1=1, dim2=2)).clamp(max=1)[
                    :, None
                ]
            )
            noise = tril.new_empty(*tril.shape[:2], 1).normal_() * _lengths(tril)[:, None, None]
            new.world[:, ~columns.discrete] += (tril @ noise)[..., 0].to(new.world.dtype)
            new.world = self.prior.wrap(new.world, world=True)
        else:
            new.world = proposal.draw_worlds(old.image)
        new.world_own, new.world_excess = proposal.weigh_worlds(new.world, old.image)
        new.world = new.world.where(new.world_excess[:, None] > -torch.inf, old.world)
        rows, slots = old.present.nonzero(as_tuple=True)
        before, chart = old.objects[rows, slots], proposal.chart
        shifts = proposal.shifts(old.image, new.world) - proposal.shifts(old.image, old.world)  # type: ignore[operator]
        values = chart.forward(before, old.world[rows]) + take(shifts, old.source)[rows, slots]
        after = self.prior.wrap(chart.back(values, before, new.world[rows]))
        proposal.fill(new, rows, slots, after)
        proposal.rescore(new)
        stretch = chart.log_jacobian(before, old.world[rows]) - chart.log_jacobian(
            after, new.world[rows]
        )
        correction = torch.zeros_like(self.beta).index_add_(0, rows, stretch)
        kept = self._judge(new, correction + (0 if walk else old.world_own - new.world_own))
        self._box(self.now, *(self.now.present & kept[:, None]).nonzero(as_tuple=True))


def _lengths(like: Tensor) -> Tensor:
    """Step lengths spread over a factor of ten, shorter in more dimensions."""
    dimensions = like.shape[1] if like.ndim > 1 else 1
    return 10 ** like.new_empty(len(like)).uniform_(-0.5, 0.5) * 1.2 / max(dimensions, 1) ** 0.5


def _other(values: Tensor, options: range | None) -> Tensor:
    """A symmetric proposal for a discrete column."""
    if options is None:
        return values + torch.randint_like(values, 1, 3) * (2 * torch.randint_like(values, 2) - 1)
    shift = torch.randint_like(values, 1, max(len(options), 2))
    return (values - options.start + shift) % len(options) + options.start


def _apart(boxes: Tensor, eligible: Tensor) -> Tensor:
    """A random subset of the eligible slots whose boxes do not overlap."""
    touching, chosen = overlap(boxes[:, :, None], boxes[:, None]), torch.zeros_like(eligible)
    priority = torch.rand(eligible.shape, device=eligible.device).argsort(1)
    ahead = touching & (priority[:, None] > priority[:, :, None])
    for _ in range(2):
        chosen = chosen | (eligible & ~(ahead & eligible[:, None]).any(2))
        eligible = eligible & ~chosen & ~(touching & chosen[:, None]).any(2)
    return chosen
