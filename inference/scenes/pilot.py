"""The pilot: a search for each image's best scene, and for every object that might be in it.

It optimises and need not be exact, since it only shapes the proposal. Besides the present objects,
a scene holds ghosts: candidates that do not pay for themselves, but nearly do. Each round refits
the slots whose surroundings changed, and lets the best change in each neighbourhood through.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from inference.scenes import polishing, stacking, worlds
from inference.scenes.appraisal import Spots
from inference.scenes.exploring import NEGLIGIBLE, Explorer, Findings
from inference.scenes.residuals import find_peaks, noise_bound, noise_profile
from inference.scenes.scoring import Hypotheses, overlap, union
from programs.batch import Rows

_ROUND_COST = 3  # refitting a scene, in explored slots
_COARSE = 4.0  # the zoom at which a newly scouted object is first fitted
_SETTLING = 12


@dataclass
class Notes(Rows):
    """What is known of each slot, ``[B, S]``."""

    live: Tensor  #: it holds an object or a ghost
    stale: Tensor  #: it has to be explored again
    zoom: Tensor
    evidence: Tensor  #: the log of its variants' total mass


class Pilot:
    """
    Args:
        focus: For a trial, the box round which it works. It keeps its world and noise.
    """

    def __init__(
        self,
        explorer: Explorer,
        scenes: Hypotheses,
        notes: Notes,
        found: Findings,
        focus: Tensor | None = None,
    ) -> None:
        self.explorer, self.scorer, self.prior = explorer, explorer.scorer, explorer.prior
        self.scenes, self.notes, self.found, self.focus = scenes, notes, found, focus
        self.everyone = torch.arange(len(scenes), device=scenes.image.device)
        self.view = self.scorer.view(scenes, scenes.image)
        self.view.mean = self.view.mean.clone()
        self.profile = self.scorer.constant.new_zeros(len(scenes), self.scorer.ladder.rungs)
        self.tried = self.view.mean.new_zeros(len(scenes), 0, 2)
        self.trouble, self.eager = self.tried, True
        #: By image, the quadratic at the optimum, where that has been found on whole frames.
        self.polished: dict[int, worlds.Joint] = {}
        #: The slots that each image may still explore, where that is costly. One that the program
        #: cannot explain would otherwise go on gaining for long.
        self.effort = torch.full_like(self.everyone, 30 + 4 * self.prior.slots)
        counts = self.prior.log_set_counts
        #: What one more object adds to the log prior, or a plain guess where a count is impossible.
        self.price = counts.diff().where(
            counts.diff().isfinite(), torch.arange(1, len(counts), device=counts.device).log()
        )

    @staticmethod
    def start(explorer: Explorer, scenes: Hypotheses, live: Tensor) -> "Pilot":
        shape, free = live.shape, len(explorer.traits.free)
        evidence = explorer.scorer.constant.new_full(shape, -torch.inf)
        zoom = torch.full_like(scenes.depth, 1.0 + explorer.traits.rough)
        found = Findings(
            scenes.objects[:, :, None].repeat(1, 1, explorer.kept, 1),
            evidence[..., None].repeat(1, 1, explorer.kept),
            evidence.new_zeros(*shape, explorer.kept, free, free),
            scenes.boxes.clone(),
            *evidence.new_zeros(2, *shape),
        )
        pilot = Pilot(explorer, scenes, Notes(live, live.clone(), zoom, evidence), found)
        pilot._fit_noise(pilot.everyone)
        pilot.fit_scenes(pilot.everyone, polishing.FROM_AFAR)
        if polishing.applies(pilot.scorer):
            pilot.effort *= ~polishing.hopeless(pilot.scorer, pilot.view)
        return pilot

    def conclude(self) -> None:
        """Settle at the likeliest noise, which the search may have stayed below."""
        self.eager = False
        self._set_noise(self.everyone, self.profile.argmax(1))
        self.settle()

    def improve(self, rows: Tensor | None = None) -> None:
        """Settle, and try objects where the residual peaks, for as long as that adds any."""
        rows = self.everyone if rows is None else rows
        self.settle()
        for _ in range(8 + self.prior.slots // 4):
            rows, before = rows[self.effort[rows] > 0], self.scenes.clone()
            if not len(rows):
                break
            self._scout(rows)
            self.settle()
            rows = (self.scenes.present != before.present).any(1).nonzero()[:, 0]
            if not len(rows):
                break

    def settle(self, thoroughly: bool = False) -> None:
        """Explore the stale slots until there are none; the first time ``thoroughly``."""
        for turn in range(_SETTLING):
            self.explorer.thorough = thoroughly and not turn
            notes, found = self.notes, self.found
            spots = Spots.of(self.scenes, notes.stale & notes.live)
            if self.explorer.approximate:
                notes.stale &= self.effort[:, None] > 0
                spots = Spots.of(self.scenes, notes.stale & notes.live)
                explored = spots.rows.bincount(minlength=len(self.effort))
                self.effort -= explored + _ROUND_COST * (explored > 0)
            if not len(spots):
                break
            at = spots.rows, spots.slots
            found.gain.zero_()
            found[at] = self.explorer.explore(self.scenes, spots, notes.zoom[at])
            notes.evidence[at], notes.zoom[at] = found.masses[at].logsumexp(1), 1.0
            changed = self._decide(notes.stale & notes.live) | self._restack()
            if changed.any():
                self.fit_scenes(changed.nonzero()[:, 0])

    def _decide(self, explored: Tensor) -> Tensor:
        """Apply what was found, and return which scenes changed."""
        scenes, notes, found, traits = self.scenes, self.notes, self.found, self.explorer.traits
        present = scenes.present
        best = found.variants[:, :, 0].where(explored[..., None], scenes.objects)
        boxes = found.box.where(explored[..., None], scenes.boxes)
        odds = notes.evidence + self.price[scenes.count][:, None]
        toggling = self._select(notes.live, torch.zeros_like(present)) != present
        relabelled = (best != scenes.objects)[..., self.prior.columns.discrete].any(-1)
        # Where windows are not exact, their small gains are no gain for the whole frame.
        trusted = not polishing.applies(self.scorer)
        notable = 1 + 0.01 * notes.evidence.abs() if trusted else 20 + 0.05 * notes.evidence.abs()
        large = found.gain > (notable if traits.smooth else 0.5 * traits.rough)
        urge = torch.where(
            toggling,
            odds.abs().nan_to_num(posinf=1e18) + 1,
            found.gain * (present & (large | relabelled)),
        )
        before = self.explorer.extents(scenes.objects, scenes.world, scenes.boxes)
        extents = union(before, self.explorer.extents(best, scenes.world, boxes))
        touching = overlap(extents[:, :, None], extents[:, None])
        rank = urge.argsort(1).argsort(1)
        winning = (urge > 0) & ~(touching & (rank[:, None] > rank[:, :, None])).any(2)
        free = winning & toggling
        scenes.present = self._select(free | present, present & ~free)
        changed = (winning & ~toggling) | (scenes.present != present)
        moving = ~present | winning | ((urge == 0) & trusted)
        scenes.objects = best.where(moving[..., None], scenes.objects)
        scenes.boxes = boxes.where(moving[..., None], scenes.boxes)
        itself = torch.eye(present.shape[1], dtype=torch.bool, device=present.device)
        notes.stale = (touching & ~itself & changed[:, None]).any(2) | ((urge > 0) & ~winning)
        if not traits.gridded:
            notes.stale |= (relabelled | (large & traits.rough)) & scenes.present
        self._drop_ghosts(odds)
        return changed.any(1) | (((found.gain * scenes.present).sum(1) > 1) & trusted)

    def _select(self, allowed: Tensor, forced: Tensor) -> Tensor:
        """The set of slots with the most evidence, counting the prior on its size."""
        evidence = self.notes.evidence.masked_fill(~allowed, -torch.inf).masked_fill(
            forced, torch.inf
        )
        ranked, order = evidence.sort(dim=1, descending=True, stable=True)
        ranked = ranked[:, : self.prior.slots]
        sums = torch.cat(
            [torch.zeros_like(ranked[:, :1]), ranked.nan_to_num(0, 0, -torch.inf)], 1
        ).cumsum(1)
        sizes = torch.arange(sums.shape[1], device=sums.device)
        totals = sums + self.prior.log_set_counts[sizes]
        top, size = totals.masked_fill(sizes < forced.sum(1, keepdim=True), -torch.inf).max(1)
        size = size.where(top > -torch.inf, (ranked > -torch.inf).sum(1))
        return order.argsort(1) < size[:, None]

    def _drop_ghosts(self, odds: Tensor) -> None:
        """Forget those that have no chance, and those that repeat a better one."""
        scenes, notes = self.scenes, self.notes
        ghosts = notes.live & ~scenes.present & ~notes.stale
        if ghosts.any():
            world = scenes.world.repeat_interleave(ghosts.shape[1], 0)
            pixels = (
                self.prior.locate(scenes.objects.flatten(0, 1), world)
                .view(*ghosts.shape, 2)
                .float()
            )
            rank = odds.argsort(1).argsort(1)
            close = torch.cdist(pixels, pixels) < self.explorer.traits.side / 5
            repeated = (close & ghosts[:, None] & (rank[:, None] > rank[:, :, None])).any(2)
            notes.live &= ~(ghosts & (repeated | (odds < -NEGLIGIBLE)))

    def _restack(self) -> Tensor:
        """Reverse each scene's worst pair, if any is the wrong way round."""
        scenes, changed = self.scenes, torch.zeros_like(self.everyone, dtype=torch.bool)
        for _ in range(self.prior.slots):
            pairs, gain, depths = stacking.swaps(self.scorer, scenes)
            if not (gain > 0.5).any():
                break
            best = gain.new_zeros(len(scenes)).scatter_reduce_(0, pairs[:, 0], gain, "amax")
            chosen = (gain == best[pairs[:, 0]]) & (gain > 0.5)
            rows, lower, upper = pairs[chosen].unbind(1)
            scenes.depth[rows] = stacking.spaced(depths[chosen])
            self.notes.stale[rows, lower] = self.notes.stale[rows, upper] = changed[rows] = True
        return changed

    def fit_scenes(
        self, rows: Tensor, passes: tuple[polishing.Pass, ...] = polishing.NEARBY
    ) -> None:
        """Refit the worlds, the objects that share pixels, and the noise."""
        with_world = self.prior.has_world and self.focus is None
        for row in rows.tolist() if with_world or self.explorer.traits.smooth else []:
            here = slice(row, row + 1)
            if polishing.applies(self.scorer):
                self.scenes[here], gain = polishing.fit(self.explorer, self.scenes[here], passes)
            else:
                self.scenes[here], gain = worlds.fit(self.explorer, self.scenes[here], with_world)
            worth = self.notes.evidence[here][self.scenes.present[here]]
            if with_world and len(worth) and gain > 5 + 0.1 * worth.median():
                self.notes.stale[here] = True
        self.view.mean[rows] = self.scorer.view(self.scenes[rows], self.scenes.image[rows]).mean
        if self.focus is None:
            self._fit_noise(rows)

    def _fit_noise(self, rows: Tensor) -> None:
        self.profile[rows] = noise_profile(self.scorer, self.view[rows], self.scenes.image[rows])
        level = self.profile[rows].argmax(1)
        if self.eager:
            level = level.minimum(noise_bound(self.scorer, self.view[rows]))
        self._set_noise(rows, level)

    def _set_noise(self, rows: Tensor, level: Tensor) -> None:
        self.notes.stale[rows] |= ((level - self.scenes.noise[rows]).abs() > 15)[:, None]
        self.scenes.noise[rows] = level
        frame = self.scorer.height, self.scorer.width
        self.view.given = self.scorer.given(self.scenes, self.scenes.image, self.view.corner, frame)

    def _scout(self, rows: Tensor) -> None:
        """Put ghosts at the residual's peaks: one over all, and one under what it touches."""
        scenes, traits = self.scenes, self.explorer.traits
        most = max(4, self.prior.slots // 2)
        pixels, worthy, strong = find_peaks(
            self.scorer, traits, self.view[rows], scenes.image[rows], 2 * most + 4
        )
        self.trouble = _widened(self.trouble, pixels.shape[1])
        self.trouble[rows] = _widened(
            pixels.where(strong[..., None], torch.inf), self.trouble.shape[1]
        )
        worthy &= ~((pixels[:, :, None] - self.tried[rows, None]).norm(dim=-1) < 1.5).any(2)
        spot = torch.cat([pixels - traits.side / 2, pixels + traits.side / 2], -1)
        if self.focus is not None:
            worthy &= overlap(spot, self.focus[rows, None])
        worthy &= worthy.cumsum(1) <= most
        if not worthy.any():
            return
        known = self.tried.shape[1]
        self.tried = _widened(self.tried, known + pixels.shape[1])
        self.tried[rows, known:] = pixels.where(worthy[..., None], torch.inf)
        covered = (
            overlap(spot[:, :, None], scenes.boxes[rows, None]) & scenes.present[rows, None]
        ).any(2)
        wanted = torch.stack([worthy, worthy & covered & self.scorer.ordered], 2).flatten(1)
        wanted &= wanted.cumsum(1) <= (~scenes.present[rows]).sum(1, keepdim=True)
        row, index = wanted.nonzero(as_tuple=True)
        worth = self.notes.evidence.masked_fill(~self.notes.live, -torch.inf).masked_fill(
            scenes.present, torch.inf
        )
        slots = worth[rows].argsort(1)[row, wanted.cumsum(1)[row, index] - 1]
        self.conjure(Spots(rows[row], slots, 1.0 - index % 2), pixels[row, index // 2])

    def conjure(self, spots: Spots, pixels: Tensor) -> None:
        scenes, notes, at = self.scenes, self.notes, (spots.rows, spots.slots)
        best = self.explorer.scout(scenes, spots, pixels)
        scenes.objects[at], scenes.boxes[at] = best.objects, best.boxes
        scenes.depth[at] = spots.depth
        scenes.depth = stacking.spaced(scenes.depth)
        notes.live[at] = notes.stale[at] = best.score > -torch.inf
        notes.zoom[at], notes.evidence[at] = _COARSE, -torch.inf


def _widened(pixels: Tensor, size: int) -> Tensor:
    """``[B, n, 2]`` padded with infinities to at least ``size`` places."""
    return functional.pad(pixels, (0, 0, 0, max(size - pixels.shape[1], 0)), value=torch.inf)
