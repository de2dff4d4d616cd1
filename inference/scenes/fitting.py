"""Freezing what the pilot found into a proposal."""

import torch
from torch import Tensor

from inference.scenes import stacking, widths, worlds
from inference.scenes.appraisal import Spots, stencil
from inference.scenes.atoms import Atoms, Chart
from inference.scenes.exploring import relabel
from inference.scenes.pilot import Pilot
from inference.scenes.proposal import Proposal
from inference.scenes.residuals import could_hide
from programs.columns import Columns
from programs.vectorized import Vectorized

_RAREST = 2e-4  # no component is surer than this of its count
_REACH = 12.0  # an atom's box, in standard deviations
_SURVEYED = 256


def freeze(pilot: Pilot) -> Proposal:
    explorer, scenes, prior = pilot.explorer, pilot.scenes, pilot.prior
    traits, chart = explorer.traits, Chart(prior)
    live = scenes.present | (pilot.notes.live & (pilot.notes.evidence > -torch.inf))
    component = live.cumsum(1) * live
    masses = pilot.found.masses.masked_fill(~live[..., None], -torch.inf)
    masses[..., 0] = masses[..., 0].nan_to_num(neginf=0.0).where(live, -torch.inf)
    rows, slots, index = at = (masses > -torch.inf).nonzero(as_tuple=True)
    objects, world = pilot.found.variants[at], scenes.world[rows]
    if not traits.gridded:  # the variants follow their slot, which joint fits have since moved
        moved = prior.columns.difference(scenes.objects, pilot.found.variants[:, :, 0])
        objects = prior.wrap(objects + moved[rows, slots] * ~prior.columns.discrete)

    each_image = [scenes[row : row + 1] for row in range(len(scenes))]
    jointly = (
        [widths.of_scene(explorer, s) for s in each_image]
        if prior.has_world or traits.smooth
        else []
    )
    tril = prior.columns.spread[traits.free].double().diag().repeat(len(rows), 1, 1)
    shear = tril.new_zeros(
        *live.shape, len(traits.free), int((~prior.world_columns.discrete).sum())
    )
    strides = tril.new_zeros(*live.shape, *tril.shape[1:])
    if len(rows) and not traits.gridded:
        spots, precision = Spots(rows, slots, scenes.depth[rows, slots]), pilot.found.precision[at]
        precision = precision.where(precision[:, :1, :1] > 0, tril.pow(-2).nan_to_num(posinf=0.0))
        tril, stretch, shift = widths.of_objects(explorer, scenes, spots, objects, precision)
        objects[:, traits.free] += shift.to(objects.dtype)
        within = (tril.diagonal(dim1=1, dim2=2) * stretch).minimum(
            prior.columns.spread[traits.free]
        )
        masses[at] += within.log().sum(1) + precision.slogdet()[1] / 2
        strides[rows[index == 0], slots[index == 0]] = (
            tril * (within / tril.diagonal(dim1=1, dim2=2))[:, None]
        )[index == 0]
        for row, together in enumerate(jointly):
            shear[row, together.slots] = together.shear
            if together.covariance is not None:
                tril[(rows == row) & (index == 0) & scenes.present[rows, slots]] = widths.factor(
                    together.covariance
                )
        tril = tril * stretch[:, None]

    low, high = _box(prior.each, prior.columns, objects, world, tril, traits.lattice is not None)
    if traits.lattice:
        place = prior.each.layout["position"].columns
        low[:, place], high[:, place] = -traits.lattice / 2, traits.lattice / 2
        tril = tril * 1e3
    if chart.active and len(rows):
        slopes = _chart_slopes(pilot, chart, objects, world)
        tril = widths.factor(slopes @ tril @ tril.mT @ slopes.mT)
        shear[rows[index == 0], slots[index == 0]] = (slopes @ shear[rows, slots])[index == 0]
        reach = _REACH * tril.norm(dim=2)[:, [traits.free.index(c) for c in prior.location]].to(
            low.dtype
        )
        low[:, prior.location], high[:, prior.location] = -reach, reach
    evidence = masses.logsumexp(2)
    atoms = Atoms(
        _shares(masses)[at],
        component[rows, slots],
        objects,
        chart.forward(objects, world),
        low,
        high,
        tril,
    )

    def by_component(values: Tensor) -> Tensor:
        """From ``[B, S, ...]`` to ``[B, C, ...]``, with zeros for the prior and for padding."""
        table = values.new_zeros(len(live), max(int(component.max()), 1) + 1, *values.shape[2:])
        table[live.nonzero()[:, 0], component[live]] = values[live]
        return table

    price, rate = _price(pilot, evidence), _rate(pilot)
    chance = by_component((evidence + price).sigmoid().clamp(_RAREST, 1 - _RAREST))
    chance[:, 0] = (rate * pilot.price[scenes.count].exp()).clamp(1e-3, prior.slots)
    repeat = by_component((pilot.found.cost + pilot.price[scenes.count, None]).sigmoid() / 2)
    extents = by_component(explorer.extents(scenes.objects, scenes.world, scenes.boxes))
    extents[:, 0] = pilot.scorer.frame
    strides = by_component(strides)
    strides[:, 0] = (traits.steps * 4).diag()
    under = stacking.preferences(pilot.scorer, scenes)
    full_shear = None
    if prior.has_world:
        full_shear = objects.new_zeros(*live.shape, objects.shape[1], scenes.world.shape[1])
        both = ~prior.columns.discrete[:, None] & ~prior.world_columns.discrete
        full_shear[:, :, both] = shear.flatten(2).to(objects.dtype)
    return Proposal(
        pilot.scorer,
        _padded(atoms, rows, len(live)),
        chance,
        repeat.nan_to_num(0.0).clamp(min=_RAREST),
        rate,
        strides,
        extents,
        None if under is None else by_component(by_component(under).mT).mT,
        _world_atoms(pilot, jointly) if prior.has_world else None,
        None if full_shear is None else by_component(full_shear),
        pilot.profile,
    )


def _shares(masses: Tensor) -> Tensor:
    """Log shares along the last dimension, a little flatter than the masses since those are rough."""
    return (0.8 * masses).log_softmax(-1)


def _box(
    program: Vectorized,
    columns: Columns,
    values: Tensor,
    context: Tensor | None,
    tril: Tensor,
    sprites: bool = False,
) -> tuple[Tensor, Tensor]:
    """How far each column reaches either way: some deviations, within the prior's support."""
    free = (~columns.discrete).nonzero()[:, 0].tolist()
    low, high = torch.zeros_like(values), torch.zeros_like(values)
    if not len(values) or len(free) <= 2 * sprites:
        return low, high
    reach = (_REACH * tril.norm(dim=2)).to(values.dtype)
    points = stencil(values, free, reach)[:, 1:]
    context = None if context is None else context.repeat_interleave(points.shape[1], 0)
    allowed = (
        program.run(points.flatten(0, 1), context, "clamp").values.view_as(points) - values[:, None]
    )
    up, down = (half.diagonal(dim1=1, dim2=2) for half in allowed[..., free].tensor_split(2, 1))
    half_turn = (columns.period[free] / 2).minimum(reach)
    high[:, free] = torch.where(half_turn > 0, half_turn, up)
    low[:, free] = torch.where(half_turn > 0, -half_turn, down.minimum(up - 1e-6 * reach))
    return low, high


def _chart_slopes(pilot: Pilot, chart: Chart, objects: Tensor, world: Tensor) -> Tensor:
    """``[R, F, F]``: the derivative of the chart's continuous columns in the program's."""
    free = pilot.explorer.traits.free
    steps = 0.01 * pilot.prior.columns.spread[free]
    points = stencil(objects, free, steps.expand(len(objects), -1))[:, 1:]
    values = chart.forward(points.flatten(0, 1), world.repeat_interleave(points.shape[1], 0))
    ahead, behind = values.view_as(points)[..., free].double().tensor_split(2, 1)
    return (ahead - behind).mT / (2 * steps)


def _padded(atoms: Atoms, rows: Tensor, images: int) -> Atoms:
    """Atoms listed image by image, as ``[images, most]``."""
    place = torch.arange(len(rows), device=rows.device) - torch.searchsorted(rows, rows)
    most = int(place.max()) + 1 if len(rows) else 1
    table = Atoms(
        *(value.new_zeros(images, most, *value.shape[1:]) for value in vars(atoms).values())
    )
    table.log_weight.fill_(-torch.inf)
    table.tril.diagonal(dim1=2, dim2=3).fill_(1.0)
    table[rows, place] = atoms
    return table


def _price(pilot: Pilot, evidence: Tensor) -> Tensor:
    """``[B, 1]``: the log prior odds of one more object. Where the prior on the count decided the
    pilot's scene, it is the level that parts the objects from the ghosts."""
    present, count = pilot.scenes.present, pilot.scenes.count
    weakest = evidence.masked_fill(~present, torch.inf).amin(1)
    strongest = evidence.masked_fill(present, -torch.inf).amax(1)
    price, counts = pilot.price[count], pilot.prior.log_set_counts
    between = -(weakest.minimum(strongest + 20) + strongest.maximum(weakest - 20)) / 2
    crossed = (weakest + price < -2) | (strongest + price > 2)
    full = (counts[count + 1] == -torch.inf) & (strongest + price > 0)
    between = between.where(
        between.isfinite() & (weakest - strongest < 20),
        -(weakest - 10).where(weakest.isfinite(), strongest + 10),
    )
    return between.where(crossed | full, price)[:, None]


def _rate(pilot: Pilot) -> Tensor:
    """The mean likelihood ratio of one more object from the prior, where one could hide."""
    scenes, prior = pilot.scenes, pilot.prior
    rate = pilot.profile.new_zeros(len(scenes))
    weight = pilot.scorer.weights(pilot.view)
    rows = could_hide(pilot.explorer.traits, weight).nonzero()[:, 0]
    if len(rows):
        each = rows.repeat_interleave(_SURVEYED)
        objects = prior.draw(scenes.world[each])
        spots = Spots(each, torch.full_like(each, -1), torch.rand_like(objects[:, 0]).float())
        tried = pilot.explorer.appraise(scenes, spots, objects[:, None])
        ratios = (tried.score - tried.log_prior).nan_to_num(-torch.inf).clamp(max=2).exp()
        rate[rows] = ratios.view(len(rows), -1).mean(1)
    return rate.clamp(min=0.01 / prior.slots)


def _world_atoms(pilot: Pilot, jointly: list[widths.Together]) -> Atoms:
    """For each image, the pilot's world and its other labellings."""
    prior, scenes = pilot.prior, pilot.scenes
    columns = prior.world_columns
    anchors = relabel(scenes.world, columns)[0]
    count, size = anchors.shape[:2]
    masses = pilot.profile.new_zeros(count, size)
    for row in range(count if size > 1 else 0):
        scene = scenes[row : row + 1]
        objects = scene.objects[:, scene.present[0]].expand(size, -1, -1)
        masses[row] = worlds.judge(pilot.explorer, scene, objects, anchors[row])[1]
    tril = torch.stack([together.world_tril for together in jointly]).repeat_interleave(size, 0)
    centres = anchors.clone()
    centres[..., ~columns.discrete] += torch.stack([t.world_shift for t in jointly])[:, None].to(
        centres.dtype
    )
    centres = prior.wrap(centres.flatten(0, 1), world=True)
    low, high = _box(prior.world, columns, centres, None, tril)
    shares = _shares(masses.nan_to_num(-1e30, -1e30, -1e30)).flatten()
    atoms = Atoms(
        shares, torch.ones_like(shares).long(), anchors.flatten(0, 1), centres, low, high, tril
    )
    return Atoms(*(value.unflatten(0, (count, size)) for value in vars(atoms).values()))
