"""Freezing what the pilot found into a proposal: how often each component gives an object."""

import torch
from torch import Tensor

from inference.scenes import components, stacking, widths
from inference.scenes.appraisal import Spots
from inference.scenes.haze import PLAIN, Haze
from inference.scenes.pilot import Pilot
from inference.scenes.proposal import Proposal
from inference.scenes.residuals import could_hide

_RAREST = 2e-4  # no component is surer than this of its count
_SURVEYED = 256
_TELLING = 20.0  # nats: objects that gain less than this in all leave the scene wide open


def freeze(pilot: Pilot) -> Proposal:
    explorer, scenes, prior, present = (
        pilot.explorer,
        pilot.scenes,
        pilot.prior,
        pilot.scenes.present,
    )
    live = present | (pilot.notes.live & (pilot.notes.evidence > -torch.inf))
    component = live.cumsum(1) * live
    size, owners = max(int(component.max()), 1) + 1, (live.nonzero()[:, 0], component[live])

    def by_component(values: Tensor) -> Tensor:
        """From one row for each live slot to ``[B, C, ...]``, with zeros for the rest."""
        return values.new_zeros(len(live), size, *values.shape[1:]).index_put_(owners, values)

    jointly = []
    if prior.has_world or explorer.traits.smooth:
        jointly = [
            widths.of_scene(explorer, scenes[row : row + 1], pilot.polished.get(row))
            for row in range(len(scenes))
        ]
    variants = components.gather(pilot, live, jointly)
    atoms, shear = components.object_atoms(
        pilot, variants, component[variants.rows, variants.slots]
    )
    slot = variants.rows * live.shape[1] + variants.slots
    evidence = components.sum_logs(variants.mass, slot, live.numel()).view(live.shape)

    hidden = could_hide(explorer.traits, pilot.scorer.weights(pilot.view))
    rate, price = _rate(pilot, hidden), pilot.price[scenes.count]
    if (haze := Haze.of(pilot, hidden, rate)) is not None:
        rate = haze.rate
    # The pilot has not seen every other way to explain an object, so it is doubted the more.
    odds = (evidence + _price(pilot, evidence)) * torch.where(present, 0.6, 0.9)
    chance = by_component(odds[live].sigmoid().clamp(_RAREST, 1 - _RAREST))
    chance[:, 0] = (rate * price.exp()).clamp(1e-3, prior.slots)
    repeat = (pilot.found.cost + price[:, None]).sigmoid().nan_to_num(0.0) / 2
    gain = (evidence - pilot.found.cost).where(present, 0.0).sum(1).nan_to_num(0.0)
    extents = by_component(explorer.extents(scenes.objects, scenes.world, scenes.boxes)[live])
    strides = by_component(variants.stride[variants.leading])
    extents[:, 0], strides[:, 0] = pilot.scorer.frame, (explorer.traits.steps * 4).diag()
    under = stacking.preferences(pilot.scorer, scenes)
    return Proposal(
        scorer=pilot.scorer,
        atoms=atoms,
        chance=chance,
        repeat=by_component(repeat[live]).clamp(min=_RAREST),
        rate=rate,
        vague=(0.5 - gain / (4 * _TELLING)).clamp(max=0.5) * (hidden & (gain < _TELLING)),
        hidden=hidden,
        strides=strides,
        extents=extents,
        under=None if under is None else by_component(by_component(under[live]).mT[live]).mT,
        worlds=components.world_atoms(pilot, jointly) if prior.has_world else None,
        shear=by_component(shear[variants.leading]) if prior.has_world else None,
        noise_profile=pilot.profile,
        haze=haze,
    )


def _price(pilot: Pilot, evidence: Tensor) -> Tensor:
    """``[B, S]``: each slot's log prior odds. Where a limit on the count decided the pilot's
    scene, they are at the level that parts its objects from its ghosts."""
    present, count = pilot.scenes.present, pilot.scenes.count[:, None]
    # A ghost may outweigh an object where the pilot has not settled, so the ranking decides.
    ranked = evidence.nan_to_num(-torch.inf, neginf=-torch.inf).sort(1, descending=True).values
    ranked = torch.cat([torch.full_like(ranked[:, :1], torch.inf), ranked], 1)
    weakest, strongest = ranked.gather(1, count), ranked.gather(1, count + 1)
    price, margin = pilot.price[count - present.long()], ((weakest - strongest) / 2).clamp(max=15)
    counts = pilot.prior.log_set_counts
    fewest = (count > 0) & (counts[count - 1] == -torch.inf)
    price = price.maximum(margin - weakest).where(fewest & present, price)
    most = counts[count + 1] == -torch.inf
    level = torch.where(evidence >= weakest, margin - weakest, -margin - strongest)
    return price.minimum(level).where(most, price)


def _rate(pilot: Pilot, hidden: Tensor) -> Tensor:
    """The mean likelihood ratio of one more object from the prior, where one could hide."""
    scenes, prior, rows = pilot.scenes, pilot.prior, hidden.nonzero()[:, 0]
    rate = pilot.profile.new_zeros(len(scenes))
    if len(rows):
        each = rows.repeat_interleave(_SURVEYED)
        objects = prior.draw(scenes.world[each])
        spots = Spots(each, torch.full_like(each, -1), torch.rand_like(objects[:, 0]).float())
        tried = pilot.explorer.appraise(scenes, spots, objects[:, None])
        ratios = (tried.score - tried.log_prior).nan_to_num(-torch.inf).clamp(max=PLAIN).exp()
        rate[rows] = ratios.view(len(rows), -1).mean(1)
    room = prior.log_normalisers.diff()[scenes.count.clamp(max=prior.slots - 1)].clamp(max=0).exp()
    return rate.maximum(0.01 / prior.slots * room)
