"""The pilot's variants and worlds as atoms: each with a centre, a width and a box."""

import math
from dataclasses import dataclass
from itertools import product

import torch
from torch import Tensor

from inference.scenes import widths, worlds
from inference.scenes.appraisal import Spots, stencil
from inference.scenes.atoms import Atoms, Chart
from inference.scenes.exploring import NEGLIGIBLE, relabel
from inference.scenes.pilot import Pilot
from programs.batch import Rows
from programs.columns import Columns
from programs.vectorized import Vectorized

_REACH = 12.0  # an atom's box, in standard deviations
_WEAK = 25.0  # nats of likelihood: below this, a Gaussian is a poor picture of an object
_FLAT = 10.0  # a stretch beyond this means that the pixels say nothing of a column
_LABELLINGS = 256
_HALO = 2.5


@dataclass
class Variants(Rows):
    """Every variant of every live slot, scene by scene and slot by slot."""

    rows: Tensor
    slots: Tensor
    leading: Tensor  #: whether it is its slot's best
    objects: Tensor
    mass: Tensor
    tril: Tensor
    stride: Tensor  #: a random walk's scale, which holds the other objects still
    shear: Tensor  #: ``[R, F, continuous world columns]``


def gather(pilot: Pilot, live: Tensor, jointly: list[widths.Together]) -> Variants:
    scenes, found, prior, traits = pilot.scenes, pilot.found, pilot.prior, pilot.explorer.traits
    masses = found.masses.masked_fill(~live[..., None], -torch.inf)
    masses[..., 0] = masses[..., 0].nan_to_num(neginf=0.0).where(live, -torch.inf)
    rows, slots, index = at = (masses > -torch.inf).nonzero(as_tuple=True)
    spread = prior.columns.spread[traits.free].double()
    tril = spread.diag().repeat(len(rows), 1, 1)
    shear = tril.new_zeros(*tril.shape[:2], int((~prior.world_columns.discrete).sum()))
    variants = Variants(rows, slots, index == 0, found.variants[at], masses[at], tril, tril, shear)
    if traits.gridded or not len(rows):
        return variants

    # Variants follow their slot, which joint fits have moved since it was explored.
    moved = prior.columns.difference(scenes.objects, found.variants[:, :, 0])[rows, slots]
    objects = variants.objects + moved * ~prior.columns.discrete
    precision = found.precision[at]
    precision = precision.where(precision[:, :1, :1] > 0, spread.pow(-2).diag())
    spots = Spots(rows, slots, scenes.depth[rows, slots])
    tril, stretch, shift = widths.of_objects(pilot.explorer, scenes, spots, objects, precision)
    # What was polished on whole frames is known better than a window can measure it.
    settled = (variants.leading & scenes.present[rows, slots] & bool(pilot.polished))[:, None]
    objects[:, traits.free] += (shift * ~settled).to(objects.dtype)
    scale = tril.diagonal(dim1=1, dim2=2)
    within = (scale * stretch).minimum(spread)
    variants.objects, variants.stride = prior.wrap(objects), tril * (within / scale)[:, None]
    variants.mass = variants.mass + within.log().sum(1) + precision.slogdet()[1] / 2
    for row, together in enumerate(jointly):
        own = (rows == row) & scenes.present[rows, slots]
        shear[own] = together.shear[torch.searchsorted(together.slots, slots[own])]
        if together.covariance is not None:
            tril[own & variants.leading] = widths.factor(together.covariance)
    variants.tril = tril * stretch.masked_fill(settled & (stretch < _FLAT), 1.0)[:, None]
    if pilot.explorer.approximate:
        variants = _with_labellings(pilot, variants)
    return _with_halos(variants, variants.mass - found.cost[variants.rows, variants.slots] < _WEAK)


def _with_labellings(pilot: Pilot, variants: Variants) -> Variants:
    """Where a slot's labels are in doubt, every likely labelling joins it, at its best pose.

    Moves would find them too, but not in the few that whole frames leave time for.
    """
    scenes, options = pilot.scenes, pilot.prior.columns.options
    columns = [column for column, choices in options.items() if choices]
    if not columns or math.prod(len(options[column] or ()) for column in columns) > _LABELLINGS:
        return variants
    table = variants.objects.new_tensor([*product(*(options[column] or () for column in columns))])
    slot, parts = variants.rows * scenes.present.shape[1] + variants.slots, [variants]
    for index in (variants.leading & (slot.bincount()[slot] > 1)).nonzero()[:, 0].tolist():
        known = variants.objects[slot == slot[index]][:, columns]
        fresh = table[~(table[:, None] == known).all(2).any(1)]
        copies = variants[slot.new_full((1 + len(fresh),), index)]
        copies.objects[1:, columns] = fresh
        rows, slots = copies.rows[:1], copies.slots[:1]
        spot = Spots(rows, slots, scenes.depth[rows, slots])
        tried = pilot.explorer.appraise(scenes, spot, copies.objects[None])[0]
        gain = (tried.score - tried.score[0]).nan_to_num(-torch.inf, 0.0)
        copies = copies.replace(
            objects=tried.objects, mass=copies.mass + gain, leading=~copies.leading
        )
        parts.append(copies[1:][gain[1:] > -NEGLIGIBLE])
    joined = Variants.cat(parts)
    return joined[(joined.rows * scenes.present.shape[1] + joined.slots).argsort(stable=True)]


def _with_halos(variants: Variants, weak: Tensor) -> Variants:
    """A weak object hands a third of its mass to a wider copy of itself."""
    copies = 1 + (weak & variants.leading).long()
    variants = variants[torch.repeat_interleave(copies)]
    halos = (copies.cumsum(0) - 1)[copies > 1]
    variants.tril[halos] *= _HALO
    variants.leading[halos] = False
    variants.mass[halos] -= 1.1
    variants.mass[halos - 1] -= 0.4
    return variants


def object_atoms(pilot: Pilot, variants: Variants, component: Tensor) -> tuple[Atoms, Tensor]:
    """The table of atoms, and each variant's shear in the chart, ``[R, D, W]``."""
    prior, traits, chart = pilot.prior, pilot.explorer.traits, Chart(pilot.prior)
    objects, world, tril = variants.objects, pilot.scenes.world[variants.rows], variants.tril
    low, high, shear = torch.zeros_like(objects), torch.zeros_like(objects), variants.shear
    if len(objects) and len(traits.free) > (2 if traits.lattice else 0):
        low, high = _box(prior.each, prior.columns, objects, world, tril)
    if traits.lattice:
        place = prior.each.layout["position"].columns
        low[:, place], high[:, place], tril = -traits.lattice / 2, traits.lattice / 2, tril * 1e3
    if chart.active and len(objects):
        slopes = chart.slopes(objects, world)
        tril, shear = widths.factor(slopes @ tril @ tril.mT @ slopes.mT), slopes @ shear
        location = [traits.free.index(column) for column in prior.location]
        reach = _REACH * tril.norm(dim=2)[:, location].to(low.dtype)
        low[:, prior.location], high[:, prior.location] = -reach, reach

    # Masses are rough, so the shares are a little flatter than they are.
    slot = variants.rows * pilot.scenes.present.shape[1] + variants.slots
    shares = 0.8 * variants.mass
    shares = shares - sum_logs(shares, slot, pilot.scenes.present.numel())[slot]
    atoms = Atoms(shares, component, objects, chart.forward(objects, world), low, high, tril)
    full = objects.new_zeros(*objects.shape, world.shape[1])
    both = ~prior.columns.discrete[:, None] & ~prior.world_columns.discrete
    full[:, both] = shear.flatten(1).to(full.dtype)
    return _padded(atoms, variants.rows, len(pilot.scenes)), full


def sum_logs(values: Tensor, group: Tensor, groups: int) -> Tensor:
    """Each group's ``logsumexp``."""
    peak = values.new_full((groups,), -torch.inf).scatter_reduce_(0, group, values, "amax")
    return peak + torch.zeros_like(peak).index_add_(0, group, (values - peak[group]).exp()).log()


def world_atoms(pilot: Pilot, jointly: list[widths.Together]) -> Atoms:
    """For each image, the pilot's world and its other labellings."""
    prior, scenes, columns = pilot.prior, pilot.scenes, pilot.prior.world_columns
    anchors = relabel(scenes.world, columns)[0]
    count, size = anchors.shape[:2]
    masses = pilot.profile.new_zeros(count, size)
    for row in range(count if size > 1 else 0):
        scene = scenes[row : row + 1]
        objects = scene.objects[:, scene.present[0]].expand(size, -1, -1)
        masses[row] = worlds.judge(pilot.explorer, scene, objects, anchors[row])[1]
    shares = (0.6 * masses.nan_to_num(-1e30, -1e30, -1e30)).log_softmax(1).flatten()
    tril = torch.stack([together.world_tril for together in jointly]).repeat_interleave(size, 0)
    shifts = torch.stack([together.world_shift for together in jointly])
    centres = anchors.clone()
    centres[..., ~columns.discrete] += shifts[:, None].to(centres.dtype)
    centres = prior.wrap(centres.flatten(0, 1), world=True)
    low = high = torch.zeros_like(centres)
    if tril.numel():
        low, high = _box(prior.world, columns, centres, centres[:, :0], tril)
    component = torch.ones_like(shares, dtype=torch.long)
    atoms = Atoms(shares, component, anchors.flatten(0, 1), centres, low, high, tril)
    return Atoms(*(value.unflatten(0, (count, size)) for value in vars(atoms).values()))


def _box(
    program: Vectorized, columns: Columns, values: Tensor, context: Tensor, tril: Tensor
) -> tuple[Tensor, Tensor]:
    """How far each column reaches either way: some deviations, within the prior's support."""
    free = (~columns.discrete).nonzero()[:, 0].tolist()
    reach = (_REACH * tril.norm(dim=2)).to(values.dtype)
    points = stencil(values, free, reach)[:, 1:]
    run = program.run(points.flatten(0, 1), context.repeat_interleave(points.shape[1], 0), "clamp")
    allowed = (run.values.view_as(points) - values[:, None])[..., free]
    up, down = (half.diagonal(dim1=1, dim2=2) for half in allowed.tensor_split(2, 1))
    half_turn = (columns.period[free] / 2).minimum(reach)
    low, high = torch.zeros_like(values), torch.zeros_like(values)
    high[:, free] = torch.where(half_turn > 0, half_turn, up)
    low[:, free] = torch.where(half_turn > 0, -half_turn, down.minimum(up - 1e-6 * reach))
    return low, high


def _padded(atoms: Atoms, rows: Tensor, images: int) -> Atoms:
    """Atoms that are listed image by image, as ``[images, most]``."""
    place = torch.arange(len(rows), device=rows.device) - torch.searchsorted(rows, rows)
    shape = images, int(place.max()) + 1 if len(rows) else 1
    table = Atoms(*(value.new_zeros(*shape, *value.shape[1:]) for value in vars(atoms).values()))
    table.log_weight.fill_(-torch.inf)
    table.tril.diagonal(dim1=2, dim2=3).fill_(1.0)
    table[rows, place] = atoms
    return table
