"""The proposal over whole scenes, and the particles that are drawn from it.

It is a union of components. Each of the pilot's objects and ghosts is one, which most often gives
one object or none. Component 0 covers the prior, so every scene has some density. Where an image
says little, some whole scenes come from the prior too.

A set's density would sum over which component gave which object. Instead each object keeps its
``source``, and the target is extended by ``r(source | object) = w f / lambda``, where ``lambda``
sums ``w f`` over components. That leaves the posterior and the evidence as they are.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from inference.scenes import stacking
from inference.scenes.atoms import Atoms, Chart
from inference.scenes.haze import Haze
from inference.scenes.scoring import Hypotheses, Scorer
from inference.scenes.traits import traits_of

_DEFENCE = 1e-3  # the share of worlds and noise levels that come from the prior


@dataclass
class Particles(Hypotheses):
    source: Tensor  #: ``[P, N]``: the component that each object is credited to
    log_own: Tensor  #: ``[P, N]``: ``log(w f)`` under that component
    log_credit: Tensor  #: ``[P, N]``: ``log r``
    excess: Tensor  #: ``[P, N]``: ``log(prior / lambda)``
    log_likelihood: Tensor
    potential: Tensor
    world_own: Tensor  #: the world's log proposal density
    world_excess: Tensor  #: its log prior, less that

    BY_SLOT = ("objects", "present", "depth", "boxes", "source", "log_own", "log_credit", "excess")

    def plain(self) -> Hypotheses:
        parts = self.objects, self.present, self.depth, self.world, self.noise, self.boxes
        return Hypotheses(*parts, self.image)

    def total(self, values: Tensor) -> Tensor:
        """The sum over each particle's objects."""
        return values.where(self.present, 0.0).sum(1)


@dataclass
class Proposal:
    """Tables are by image, and by component where they have a second dimension."""

    scorer: Scorer
    atoms: Atoms
    chance: Tensor  #: ``[B, C]``: w, that a component gives an object. Entry 0 is a mean count
    repeat: Tensor  #: ``[B, C]``: that it then gives one more
    rate: Tensor  #: ``[B]``: the mean likelihood ratio of one more object from the prior
    vague: Tensor  #: ``[B]``: the share of scenes that come wholly from the prior
    hidden: Tensor  #: ``[B]``: whether noise or a mask could hide an object
    strides: Tensor  #: ``[B, C, F, F]``: a random walk's scale, in the program's own sites
    extents: Tensor  #: ``[B, C, 4]``
    under: Tensor | None  #: ``[B, C, C]``: a log factor for one component lying under another
    worlds: Atoms | None
    shear: Tensor | None  #: ``[B, C, D, W]``: how a component follows the world, in the chart
    noise_profile: Tensor  #: ``[B, rungs]``
    haze: Haze | None = None  #: where an object could hide, component 0 leans to likely places

    def __post_init__(self) -> None:
        self.prior, self.chart = self.scorer.prior, Chart(self.scorer.prior)
        self.size, self.log_chance = self.chance.shape[1], self.chance.log()
        # A site that shows in no pixel comes from the prior, given the sites before it.
        self.blind_sites = traits_of(self.scorer).blind
        self.blind = torch.isin(self.prior.columns.site, self.rate.new_tensor(self.blind_sites))
        if self.blind_sites:
            self.atoms = self.atoms.without(self.blind, self.prior.columns)
            self.shear = None if self.shear is None else self.shear * ~self.blind[:, None]
        self.wall = -math.inf  #: the potential of a forbidden pair
        self.any_vague = bool(self.vague.any())
        sharpness = 0.8 - self.vague[:, None]
        self.noise = (sharpness * self.noise_profile).softmax(1) * (1 - _DEFENCE)
        self.noise += _DEFENCE / self.noise.shape[1]
        sizes = torch.arange(self.prior.slots + 2, device=self.rate.device)
        counts = self.prior.log_set_counts[(sizes[:, None] + sizes).clamp(max=len(sizes) - 1)]
        logits = counts + sizes * self.rate.log()[:, None, None] - _log_factorial(sizes)
        room = counts.amax(1, keepdim=True) > -torch.inf
        #: ``[B, n, k]``: that the prior adds k objects to the other components' n.
        self.log_extra = logits.log_softmax(2).where(room, (sizes == 0).log())

    def shifts(self, image: Tensor, world: Tensor) -> Tensor | None:
        """``[R, C, D]``: how far each component lies from where the pilot's world has it."""
        if self.shear is None or self.worlds is None:
            return None
        gap = self.prior.world_columns.difference(world, self.worlds.anchor[image, 0])
        shear = self.shear[image] if len(self.shear) > 1 else self.shear
        return (shear * gap[:, None, None].to(shear.dtype)).sum(3)

    def draw_objects(self, image: Tensor, source: Tensor, world: Tensor) -> Tensor:
        objects = self.prior.survey[:1].repeat(len(image), 1)
        rows = (source == 0).nonzero()[:, 0]
        if len(rows) and self.haze is not None:
            objects[rows] = self.haze.draw(image[rows], world[rows])
        elif len(rows):
            objects[rows] = self.prior.draw(world[rows])
        rows = source.nonzero()[:, 0]
        image, source, world = image[rows], source[rows], world[rows]
        atoms = self.atoms.pick(image, self.atoms.choose(image, source))
        values = atoms.draw(self.prior.columns)
        if (shifts := self.shifts(image, world)) is not None:
            values = values + shifts[torch.arange(len(rows), device=rows.device), source]
        values = self.prior.wrap(self.chart.back(values, atoms.anchor, world))
        if self.blind_sites:
            values = self.prior.each.run(
                values.masked_fill(self.blind, torch.nan), world, "draw"
            ).values
        objects[rows] = values
        return objects

    def fill(
        self,
        particles: Particles,
        at: tuple[Tensor, ...],
        objects: Tensor,
        recredit: Tensor | bool = False,
    ) -> None:
        """Put objects into slots. One that the prior rules out is marked, and not stored.

        With ``recredit`` an object's source is drawn from r.
        """
        image, world = particles.image[at[0]], particles.world[at[0]]
        values, shifts = self.chart.forward(objects, world), self.shifts(image, world)
        values = values.masked_fill(self.blind, 0.0)
        table = self.atoms.mixtures(values, image, self.prior.columns, self.size, shifts)
        table += self.chart.log_jacobian(objects, world)[:, None]
        run = self.prior.each.run(objects, world)
        if self.blind_sites:
            table += _possible(run.log_probs[:, self.blind_sites].sum(1, keepdim=True))
        table[:, 0] = log_prior = _possible(run.log_prior)
        if self.haze is not None:
            table[:, 0] = _possible(self.haze.log_density(run, image))
        table += self.log_chance[image]
        source, log_lambda = particles.source[at], table.logsumexp(1)
        if recredit is not False:
            drawn = (table - torch.empty_like(table).exponential_().log()).argmax(1)
            particles.source[at] = source = (
                drawn if recredit is True else drawn.where(recredit, source)
            )
        particles.excess[at] = excess = _possible(log_prior - log_lambda)
        particles.objects[at] = objects.where(excess[:, None] > -torch.inf, particles.objects[at])
        particles.log_own[at] = own = table.gather(1, source[:, None])[:, 0]
        particles.log_credit[at] = own - log_lambda

    def draw_worlds(self, image: Tensor, vague: Tensor | bool = False) -> Tensor:
        if self.worlds is None:
            return self.prior.survey_worlds[:1].repeat(len(image), 1)
        atoms = self.worlds.pick(image, self.worlds.choose(image, torch.ones_like(image)))
        worlds = self.prior.wrap(atoms.draw(self.prior.world_columns), world=True)
        rows = ((torch.rand_like(worlds[:, 0]) < _DEFENCE) | vague).nonzero()[:, 0]
        if len(rows):
            worlds[rows] = self.prior.world.sample(len(rows)).values
        return worlds

    def fill_worlds(self, particles: Particles, worlds: Tensor) -> None:
        """As :meth:`fill`. The objects' densities are then out of date."""
        if self.worlds is None:
            return
        log_prior = self.prior.world.run(worlds).log_prior
        fitted = self.worlds.mixtures(worlds, particles.image, self.prior.world_columns, 2)[:, 1]
        own = torch.logaddexp(fitted + math.log(1 - _DEFENCE), log_prior + math.log(_DEFENCE))
        particles.world_own, particles.world_excess = own, _possible(log_prior - own)
        particles.world = worlds.where(
            particles.world_excess[:, None] > -torch.inf, particles.world
        )

    def _draw_counts(self, image: Tensor, vague: Tensor) -> Tensor:
        chance = self.chance[image]
        more = (torch.rand_like(chance).log() / self.repeat[image].log()).floor()
        counts = ((torch.rand_like(chance) < chance) * (1 + more)).long() * ~vague[:, None]
        log_extra = self.log_extra[image, counts[:, 1:].sum(1).clamp(max=self.prior.slots + 1)]
        log_extra[vague] = torch.cat([self.prior.log_counts, self.prior.log_set_counts[-1:]])
        counts[:, 0] = torch.multinomial(log_extra.exp(), 1)[:, 0]
        return counts

    def sample(self, each: int) -> tuple[Particles, Tensor]:
        """This many particles for each image, and log weights that make them a sample of q."""
        prior, device = self.prior, self.rate.device
        image = torch.arange(len(self.rate), device=device).repeat_interleave(each)
        vague = torch.rand_like(self.vague[image]) < self.vague[image]
        ends = self._draw_counts(image, vague).cumsum(1)
        slots = torch.arange(min(max(int(ends[:, -1].max()), 1), prior.slots), device=device)
        present = slots < ends[:, -1:]
        by_slot, by_row = self.rate.new_zeros(3, *present.shape), self.rate.new_zeros(4, len(image))
        particles = Particles(
            prior.survey[0].repeat(*present.shape, 1),
            present,
            torch.rand(present.shape, device=device),
            prior.survey_worlds[:1].repeat(len(image), 1),
            torch.multinomial(self.noise, each, replacement=True).flatten(),
            image.new_zeros(*present.shape, 4),
            image,
            torch.searchsorted(ends, slots.repeat(len(image), 1), right=True) * present,
            *by_slot,
            *by_row,
        )
        particles.log_likelihood[ends[:, -1] > prior.slots] = -torch.inf
        log_weights = torch.zeros_like(particles.potential)
        if self.under is not None:
            particles.depth, log_weights = stacking.stack(self._factors(particles), present)
        self.fill_worlds(particles, self.draw_worlds(image, vague))
        rows, _ = at = present.nonzero(as_tuple=True)
        objects = self.draw_objects(image[rows], particles.source[at], particles.world[rows])
        if self.any_vague and self.haze is not None:
            objects[vague[rows]] = prior.draw(particles.world[rows[vague[rows]]])
        self.fill(particles, at, objects, self.any_vague and vague[rows])
        self.rescore(particles)
        return particles, log_weights

    def rescore(self, particles: Particles, score: bool = True) -> Tensor:
        """Work out the potentials and return the rows that are still possible. With ``score``,
        work out their likelihoods too; the others' become ``-inf``."""
        if interaction := self.prior.interaction:
            table = interaction.table(particles.objects, particles.present, particles.depth)
            particles.potential = table.clamp(min=self.wall).sum((1, 2))
        terms = particles.total(particles.excess) + particles.world_excess + particles.potential
        possible = (
            terms + self.prior.log_set_counts[particles.count] + particles.log_likelihood
            > -torch.inf
        )
        particles.log_likelihood = particles.log_likelihood.masked_fill(~possible, -torch.inf)
        rows = possible.nonzero()[:, 0]
        if score:
            particles.log_likelihood[rows] = self.scorer.score(
                particles.plain()[rows], particles.image[rows]
            )
        return rows

    def _factors(self, particles: Particles) -> Tensor:
        assert self.under is not None
        source = particles.source
        return self.under[particles.image[:, None, None], source[:, :, None], source[:, None]]

    def log_densities(self, particles: Particles) -> tuple[Tensor, Tensor]:
        """``log q``, and ``log(prior * likelihood * r / q)``."""
        image, present = particles.image, particles.present
        counts = image.new_zeros(len(image), self.size).scatter_add_(
            1, particles.source, present.long()
        )
        chance, repeat, total = self.chance[image], self.repeat[image], counts.sum(1)
        # `rest` is q over the product of the objects' `w f` and the world's density.
        terms = (1 - counts) * (chance / repeat).log() + (-repeat).log1p()
        terms = terms.where(counts > 0, (-chance).log1p())
        terms[:, 0] = self.log_extra[image, total - counts[:, 0], counts[:, 0]]
        terms[:, 0] -= counts[:, 0] * self.log_chance[image, 0]
        rest = (terms + _log_factorial(counts)).sum(1)
        if self.under is not None:
            pairs = (particles.depth[:, :, None] < particles.depth[:, None]) & present[:, None]
            rest += (self._factors(particles) * (pairs & present[:, :, None])).sum((1, 2))
        excess = particles.total(particles.excess) + particles.world_excess
        if self.any_vague:
            share = self.vague[image]
            from_prior = excess + self.prior.log_counts[total] + _log_factorial(total)
            rest = torch.logaddexp(rest + (-share).log1p(), from_prior + share.log())
        rest += self.noise[image, particles.noise].log()
        ratio = excess + self.prior.log_set_counts[total] - math.log(self.noise.shape[1]) - rest
        ratio = ratio + particles.potential + particles.log_likelihood
        log_q = rest + particles.total(particles.log_own) + particles.world_own
        return log_q, ratio.masked_fill(particles.log_likelihood == -torch.inf, -torch.inf)


def _log_factorial(counts: Tensor) -> Tensor:
    return (counts + 1).double().lgamma()


def _possible(log_density: Tensor) -> Tensor:
    return log_density.nan_to_num(-torch.inf, -torch.inf, -torch.inf)
