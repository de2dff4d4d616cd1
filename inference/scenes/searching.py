"""The pilot's whole search: improve a first guess, then shake it wherever it may be stuck."""

import torch
from torch import Tensor
from torch.nn import functional

from guides.guide import Guide
from inference.scenes import polishing
from inference.scenes.appraisal import Spots
from inference.scenes.exploring import Explorer
from inference.scenes.pilot import Pilot
from inference.scenes.scoring import enclose, overlap
from inference.scenes.seeding import seed

_SHAKES, _PLACES = 4, 3
_SLIVER = 0.15  # of a neighbour's evidence: an object worth less may only patch that one's misfit
_PATCH, _NEIGHBOURS = 5, 2
_CLEAR, _FORCE, _DROP = range(3)


def search(explorer: Explorer, guide: Guide | None) -> Pilot:
    scorer = explorer.scorer
    with scorer.softened(polishing.search_softness(scorer)):
        pilot = Pilot.start(explorer, *seed(explorer, guide))
        pilot.improve()
        if explorer.approximate:
            _look_again(pilot)
        rows = pilot.everyone
        for _ in range(0 if explorer.approximate else _SHAKES):
            rows = _shake(pilot, rows)
            if not len(rows):
                break
            pilot.fit_scenes(rows)
            pilot.tried[rows] = torch.inf
            pilot.improve(rows)
        pilot.conclude()
    for row in range(len(pilot.scenes) if polishing.applies(scorer) else 0):
        here = slice(row, row + 1)
        pilot.scenes[here], pilot.polished[row] = polishing.finish(explorer, pilot.scenes[here])
    return pilot


def _look_again(pilot: Pilot) -> None:
    """Explore thoroughly the objects round each scene's worst patch, if that is far off.

    Where windows are not exact a first look is brief, and whole trials would cost too much.
    """
    scenes, view, explorer = pilot.scenes, pilot.view, pilot.explorer
    limit = pilot.scorer.likelihood.tolerance
    gap = view.masked(view.observed - view.mean).clamp(-1.5 * limit, 1.5 * limit)
    patches = functional.avg_pool2d(gap, _PATCH, 1, _PATCH // 2).abs().amax(1)
    worst, index = patches.flatten(1).max(1)
    pixel = torch.stack([index % gap.shape[3], index // gap.shape[3]], 1) + 0.5
    worlds = scenes.world.repeat_interleave(scenes.present.shape[1], 0)
    places = pilot.prior.locate(scenes.objects.flatten(0, 1), worlds).view(len(scenes), -1, 2)
    distances = (places - pixel[:, None]).norm(dim=2).masked_fill(~scenes.present, torch.inf)
    nearest = distances <= distances.kthvalue(_NEIGHBOURS, 1, keepdim=True).values
    suspects = nearest & (distances < explorer.traits.side) & (worst > limit / 2)[:, None]
    if suspects.any():
        pilot.notes.stale |= suspects
        pilot.settle(thoroughly=True)


def _slivers(pilot: Pilot, rows: Tensor, extents: Tensor) -> Tensor:
    """``[R, S]``: a few objects that may only be part of a larger neighbour."""
    scenes, evidence, traits = pilot.scenes[rows], pilot.notes.evidence[rows], pilot.explorer.traits
    touching = overlap(extents[:, :, None], extents[:, None]) & scenes.present[:, None]
    # An object of any size may be two that abut, where sizes are free.
    share = _SLIVER if traits.gridded else 1.0
    lesser = touching & (evidence[:, :, None] < share * evidence[:, None].clamp(min=0))
    lesser &= (scenes.present & (evidence > 0))[..., None]
    if traits.smooth:  # fits are good here, and where light adds the sampler merges such pairs
        labels = scenes.objects[..., pilot.prior.columns.discrete]
        lesser &= (labels[:, :, None] == labels[:, None]).all(3) & pilot.scorer.ordered
    centres = extents.unflatten(2, (2, 2)).float().mean(2)
    gaps = torch.cdist(centres, centres).masked_fill(~lesser, torch.inf).amin(2)
    return gaps.isfinite() & (gaps.argsort(dim=1, stable=True).argsort(1) < _PLACES)


def _plan(pilot: Pilot, rows: Tensor, extents: Tensor) -> tuple[Tensor, ...]:
    """Each trial's scene, kind, pixel and the slot that it drops."""
    scenes = pilot.scenes[rows]
    troubled = pilot.trouble[rows, :, 0].isfinite()
    # Misfits everywhere are the program's, and no search would mend them.
    mendable = (troubled.sum(1) <= 8 + scenes.count // 4)[:, None]
    row, peak = (troubled & mendable)[:, :_PLACES].nonzero(as_tuple=True)
    pixels = pilot.trouble[rows[row], peak]

    owner, slot = (_slivers(pilot, rows, extents[rows]) & mendable).nonzero(as_tuple=True)
    centres = extents[rows[owner], slot].view(-1, 2, 2).float().mean(1)
    kinds = [torch.full_like(each, kind) for kind, each in enumerate((row, row, owner))]
    return (
        rows[torch.cat([row, row, owner])],
        torch.cat(kinds),
        torch.cat([pixels, pixels, centres]),
        torch.cat([row * 0, row * 0, slot]),
    )


def _shake(pilot: Pilot, rows: Tensor) -> Tensor:
    """Rebuild parts of these scenes, and keep each one's best trial. Returns those that gained.

    A trial clears a misfit's place, forces one more object into it, or drops a sliver.
    """
    explorer = pilot.explorer
    extents = explorer.extents(pilot.scenes.objects, pilot.scenes.world, pilot.scenes.boxes)
    origin, kind, pixels, dropped = _plan(pilot, rows, extents)
    if not len(origin):
        return origin
    scenes, notes, extents = pilot.scenes[origin], pilot.notes[origin], extents[origin]
    spot = torch.cat([pixels - explorer.traits.side / 2, pixels + explorer.traits.side / 2], 1)
    near = overlap(extents, spot[:, None]) & scenes.present
    focus = enclose(
        torch.cat([extents, spot[:, None]], 1), functional.pad(near, (0, 1), value=True)
    )
    sliver = functional.one_hot(dropped, near.shape[1]).bool() & (kind == _DROP)[:, None]
    cleared = (near & (kind == _CLEAR)[:, None]) | sliver
    scenes.present &= ~cleared
    notes.live &= ~cleared
    notes.stale, notes.zoom = near & ~cleared, notes.zoom + 3 * explorer.traits.rough
    trial = Pilot(explorer, scenes, notes, pilot.found[origin], focus)
    forced = ((kind == _FORCE) & (scenes.count < pilot.prior.slots)).nonzero()[:, 0]
    if len(forced):
        slots = (notes.live.byte() + scenes.present)[forced].argmin(1)
        trial.conjure(Spots(forced, slots, torch.ones_like(pixels[forced, 0])), pixels[forced])
        scenes.present[forced, slots] = notes.live[forced, slots]
        trial.fit_scenes(forced)
    trial.improve()

    gain = (_worth(trial, trial.everyone) - _worth(pilot, origin)).nan_to_num(0.0)
    best = gain.new_ones(len(pilot.scenes)).scatter_reduce_(0, origin, gain, "amax")
    winners = torch.full_like(pilot.everyone, -1)
    winners.scatter_reduce_(0, origin, trial.everyone.where(gain == best[origin], -1), "amax")
    rows = (winners >= 0).nonzero()[:, 0]
    for name in ("scenes", "notes", "found"):
        getattr(pilot, name)[rows] = getattr(trial, name)[winners[rows]]
    return rows


def _worth(pilot: Pilot, rows: Tensor) -> Tensor:
    """Each scene's log posterior mass, by Laplace's method, less the world's part."""
    scenes, prior = pilot.scenes[rows], pilot.prior
    worth = pilot.scorer.score(scenes, scenes.image) + prior.log_set_counts[scenes.count]
    if prior.interaction:
        worth = worth + prior.interaction.total(scenes.objects, scenes.present, scenes.depth)
    return worth + pilot.found.cost[rows].where(scenes.present, 0.0).sum(1)
