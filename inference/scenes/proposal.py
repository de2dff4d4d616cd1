"""The proposal over whole scenes, and the particles that are drawn from it.

It is a union of components. Each of the pilot's objects and ghosts is one, which most often gives
one object or none. Component 0 is the prior, so every scene has some density.

A set's density would sum over which component gave which object. Instead each object keeps its
``source``, and the target is extended by ``r(source | object) = w f / lambda``, where ``lambda``
sums ``w f`` over components. That leaves the posterior and the evidence as they are.
"""

import math
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from inference.scenes import stacking
from inference.scenes.atoms import Atoms, Chart
from inference.scenes.scoring import Hypotheses, Scorer

_DEFENCE = 1e-3  # the share of worlds and noise levels that come from the prior


@dataclass
class Particles(Hypotheses):
    source: Tensor  #: ``[P, N]``: the component that each object is credited to
    log_own: Tensor  #: ``[P, N]``: ``log(w f)`` under that component
    excess: Tensor  #: ``[P, N]``: ``log(prior / lambda)``
    log_likelihood: Tensor
    potential: Tensor
    world_own: Tensor  #: the world's log proposal density
    world_excess: Tensor  #: its log prior, less that

    def plain(self) -> Hypotheses:
        parts = self.objects, self.present, self.depth, self.world, self.noise, self.boxes
        return Hypotheses(*parts, self.image)


@dataclass
class Proposal:
    """Tables are by image, and by component where they have a second dimension."""

    scorer: Scorer
    atoms: Atoms
    chance: Tensor  #: ``[B, C]``: that a component gives an object. Entry 0 is its mean count
    repeat: Tensor  #: ``[B, C]``: that it then gives one more
    rate: Tensor  #: ``[B]``: the mean likelihood ratio of one more object from the prior
    strides: Tensor  #: ``[B, C, F, F]``: a random walk's scale, in the program's own sites
    extents: Tensor  #: ``[B, C, 4]``
    under: Tensor | None  #: ``[B, C, C]``: a log factor for one component lying under another
    worlds: Atoms | None
    shear: Tensor | None  #: ``[B, C, D, W]``: how a component follows the world, in the chart
    noise_profile: Tensor  #: ``[B, rungs]``

    def __post_init__(self) -> None:
        self.prior, self.chart = self.scorer.prior, Chart(self.scorer.prior)
        self.size, self.log_chance = self.chance.shape[1], self.chance.log()
        flat = _DEFENCE / self.noise_profile.shape[1]
        self.noise = (0.8 * self.noise_profile).softmax(1) * (1 - _DEFENCE) + flat

    @cached_property
    def log_extra(self) -> Tensor:
        """``[B, n, k]``: that the prior adds k objects to the other components' n."""
        sizes = torch.arange(self.prior.slots + 2, device=self.rate.device)
        counts = self.prior.log_set_counts[(sizes[:, None] + sizes).clamp(max=len(sizes) - 1)]
        logits = counts + sizes * self.rate.log()[:, None, None] - (sizes + 1).double().lgamma()
        return logits.log_softmax(2).where(
            counts.amax(1, keepdim=True) > -torch.inf, (sizes == 0).log()
        )

    def shifts(self, image: Tensor, world: Tensor) -> Tensor | None:
        """``[R, C, D]``: how far each component lies from where the pilot's world has it."""
        if self.shear is None or self.worlds is None:
            return None
        gap = self.prior.world_columns.difference(world, self.worlds.anchor[image, 0])
        return (self.shear[image] @ gap[:, None, :, None].to(self.shear.dtype))[..., 0]

    def draw_objects(self, image: Tensor, source: Tensor, world: Tensor) -> Tensor:
        atoms = self.atoms.pick(image, self.atoms.choose(image, source))
        values = atoms.draw(self.prior.columns)
        if (shifts := self.shifts(image, world)) is not None:
            values = values + shifts[torch.arange(len(image), device=image.device), source]
        objects = self.prior.wrap(self.chart.back(values, atoms.anchor, world))
        rows = (source == 0).nonzero()[:, 0]
        if len(rows):
            objects[rows] = self.prior.draw(world[rows])
        return objects

    def weigh_objects(self, objects: Tensor, image: Tensor, world: Tensor) -> tuple[Tensor, Tensor]:
        """``log(w f)`` for each component, ``[R, C]``, and ``log(prior / lambda)``."""
        log_prior = self.prior.each.run(objects, world).log_prior.nan_to_num(
            -torch.inf, -torch.inf, -torch.inf
        )
        values, shifts = self.chart.forward(objects, world), self.shifts(image, world)
        table = self.atoms.mixtures(values, image, self.prior.columns, self.size, shifts)
        table = table + self.chart.log_jacobian(objects, world)[:, None]
        table[:, 0] = log_prior
        table = table + self.log_chance[image]
        return table, (log_prior - table.logsumexp(1)).nan_to_num(
            -torch.inf, -torch.inf, -torch.inf
        )

    def draw_worlds(self, image: Tensor) -> Tensor:
        if self.worlds is None:
            return self.prior.survey_worlds[:1].repeat(len(image), 1)
        atoms = self.worlds.pick(image, self.worlds.choose(image, torch.ones_like(image)))
        worlds = self.prior.wrap(atoms.draw(self.prior.world_columns), world=True)
        rows = (torch.rand_like(worlds[:, 0]) < _DEFENCE).nonzero()[:, 0]
        if len(rows):
            worlds[rows] = self.prior.world.sample(len(rows)).values
        return worlds

    def weigh_worlds(self, worlds: Tensor, image: Tensor) -> tuple[Tensor, Tensor]:
        """The log proposal density, and the log prior less that."""
        if self.worlds is None:
            return self.rate.new_zeros(len(image)), self.rate.new_zeros(len(image))
        log_prior = self.prior.world.run(worlds).log_prior
        fitted = self.worlds.mixtures(worlds, image, self.prior.world_columns, 2)[:, 1]
        own = torch.logaddexp(fitted + math.log(1 - _DEFENCE), log_prior + math.log(_DEFENCE))
        return own, (log_prior - own).nan_to_num(-torch.inf, -torch.inf, -torch.inf)

    def sample(self, image: Tensor) -> tuple[Particles, Tensor]:
        """One particle for each entry of ``image``, and log weights that make them a sample of q."""
        prior, chance = self.prior, self.chance[image]
        more = (torch.rand_like(chance).log() / self.repeat[image].log()).floor()
        counts = ((torch.rand_like(chance) < chance) * (1 + more)).long()
        fitted = counts[:, 1:].sum(1).clamp(max=prior.slots + 1)
        counts[:, 0] = torch.multinomial(self.log_extra[image, fitted].exp(), 1)[:, 0]
        ends = counts.cumsum(1)
        possible = ends[:, -1] <= prior.slots
        slots = torch.arange(min(max(int(ends[:, -1].max()), 1), prior.slots), device=image.device)
        present = slots < ends[:, -1:]
        source = torch.searchsorted(ends, slots.repeat(len(image), 1), right=True) * present

        world = self.draw_worlds(image)
        world_own, world_excess = self.weigh_worlds(world, image)
        world = world.where(world_excess[:, None] > -torch.inf, prior.survey_worlds[0])
        noise = torch.multinomial(
            self.noise, len(image) // len(self.noise), replacement=True
        ).flatten()
        depth, log_weights = (
            torch.rand(present.shape, device=image.device),
            torch.zeros_like(world_own),
        )
        if self.under is not None:
            depth, log_weights = stacking.stack(self._factors(image, source), present)
        zeros = world_own.new_zeros(present.shape)
        particles = Particles(
            prior.survey[0].repeat(*present.shape, 1),
            present,
            depth,
            world,
            noise,
            image.new_zeros(*present.shape, 4),
            image,
            source,
            zeros,
            zeros.clone(),
            torch.where(possible, torch.zeros_like(world_own), -torch.inf),
            torch.zeros_like(world_own),
            world_own,
            world_excess,
        )
        rows, slots = present.nonzero(as_tuple=True)
        self.fill(
            particles, rows, slots, self.draw_objects(image[rows], source[rows, slots], world[rows])
        )
        self.rescore(particles)
        return particles, log_weights

    def fill(
        self,
        particles: Particles,
        rows: Tensor,
        slots: Tensor,
        objects: Tensor,
        recredit: bool = False,
    ) -> Tensor:
        """Put objects into slots, and return their ``log lambda``. One that the prior rules out
        is marked, and not stored."""
        table, excess = self.weigh_objects(objects, particles.image[rows], particles.world[rows])
        at = rows, slots
        if recredit:
            particles.source[at] = (table - torch.empty_like(table).exponential_().log()).argmax(1)
        particles.objects[at] = objects.where(excess[:, None] > -torch.inf, particles.objects[at])
        particles.log_own[at] = table.gather(1, particles.source[at][:, None])[:, 0]
        particles.excess[at] = excess
        return table.logsumexp(1)

    def rescore(self, particles: Particles) -> None:
        """Work out the potentials, and the likelihood of every particle that is still possible."""
        particles.potential = self.potential(particles)
        terms = particles.excess.where(particles.present, 0.0).sum(1) + particles.world_excess
        rows = (terms + particles.potential + particles.log_likelihood > -torch.inf).nonzero()[:, 0]
        scores = self.scorer.score(particles.plain()[rows], particles.image[rows])
        particles.log_likelihood = torch.full_like(terms, -torch.inf).index_put_((rows,), scores)

    def potential(self, particles: Particles) -> Tensor:
        if not self.prior.interaction:
            return particles.potential
        return self.prior.interaction.total(particles.objects, particles.present, particles.depth)

    def _factors(self, image: Tensor, source: Tensor) -> Tensor:
        assert self.under is not None
        return self.under[image[:, None, None], source[:, :, None], source[:, None]]

    def counts(self, particles: Particles) -> Tensor:
        """``[P, C]``: the objects that are credited to each component."""
        counts = particles.source.new_zeros(len(particles), self.size)
        return counts.scatter_add_(1, particles.source, particles.present.long())

    def log_densities(self, particles: Particles) -> tuple[Tensor, Tensor]:
        """``log q``, and ``log(prior * likelihood * r / q)``."""
        image, present, counts = particles.image, particles.present, self.counts(particles)
        chance, repeat, total = self.chance[image], self.repeat[image], counts.sum(1)
        terms = torch.where(
            counts == 0,
            (-chance).log1p(),
            (1 - counts) * (chance / repeat).log() + (-repeat).log1p(),
        )
        extra = self.log_extra[image, total - counts[:, 0], counts[:, 0]]
        terms[:, 0] = extra - counts[:, 0] * self.log_chance[image, 0]
        shared = (terms + (counts + 1).double().lgamma()).sum(1) + self.noise[
            image, particles.noise
        ].log()
        if self.under is not None:
            below = (particles.depth[:, :, None] < particles.depth[:, None]) & present[:, None]
            shared = shared + (
                self._factors(image, particles.source) * (below & present[:, :, None])
            ).sum((1, 2))
        log_q = shared + particles.log_own.where(present, 0.0).sum(1) + particles.world_own
        ratio = particles.excess.where(present, 0.0).sum(1) + particles.world_excess - shared
        ratio = ratio + self.prior.log_set_counts[total] - math.log(self.noise.shape[1])
        ratio = ratio + particles.potential + particles.log_likelihood
        return log_q, ratio.masked_fill(particles.log_likelihood == -torch.inf, -torch.inf)
