"""The best ways to fill one slot: other labels are tried, and the pose is refitted for each."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from inference.scenes.appraisal import Appraiser, Spots, Tried
from inference.scenes.rivalry import RIVALS, rivals
from inference.scenes.scoring import Hypotheses
from programs.batch import Rows
from programs.columns import Columns

NEGLIGIBLE = 9.0  # nats below the best at which a variant no longer matters
_JOINT_LABELS = 24  # up to this many combinations are all tried; beyond, one site changes at a time
_THOROUGH_LABELS = 128  # the same, on a second look
_MOST_ITERATIONS = 16
_SCOUTS = 64
_BLUR = 6.0


@dataclass
class Findings(Rows):
    """Variants of the object in each spot, the best first."""

    variants: Tensor  #: ``[R, A, D]``
    masses: Tensor  #: ``[R, A]``: each one's log evidence over that of an empty slot
    precision: Tensor  #: ``[R, A, F, F]``
    box: Tensor  #: of the best
    cost: Tensor  #: the best one's log prior mass
    gain: Tensor  #: how far the best outscores what the slot held


def relabel(values: Tensor, columns: Columns, joint: int = _JOINT_LABELS) -> tuple[Tensor, Tensor]:
    """``[R, L, D]``: each row and then its other labellings; and the column that each changes."""
    options = columns.options
    counts = [len(choices) if choices else math.inf for choices in options.values()]
    shifts = values.new_zeros(1, values.shape[1])
    for column, count in zip(options, counts):
        moves = values.new_tensor([-2, -1, 1, 2] if count == math.inf else range(1, int(count)))
        base = shifts if math.prod(counts) <= joint else shifts[:1]
        changed = base.repeat(len(moves), 1)
        changed[:, column] = moves.repeat_interleave(len(base))
        shifts = torch.cat([shifts, changed])
    result = values[:, None] + shifts
    for column, choices in options.items():
        if choices:
            result[..., column] = (result[..., column] - choices.start) % len(
                choices
            ) + choices.start
    return result, (shifts != 0).byte().argmax(1)


class Explorer(Appraiser):
    thorough = False  #: whether to try far more labellings and rivals than usual

    @property
    def approximate(self) -> bool:
        """Whether a window misses some of what an object does."""
        return self.scorer.windowed is not None and not self.scorer.exact

    @property
    def kept(self) -> int:
        """The most variants that a slot keeps."""
        return 48 if self.traits.gridded else 5

    def scout(self, scenes: Hypotheses, spots: Spots, pixels: Tensor) -> Tried:
        """For each spot, the best of many draws from the prior near a pixel."""
        prior, count = (
            self.prior,
            _SCOUTS * (4 if self.traits.gridded else 1 + 2 * self.approximate),
        )
        world = scenes.world[spots.rows]
        if prior.location:
            chosen = torch.randint(len(prior.survey), (len(spots) * count,), device=world.device)
            targets = pixels.repeat_interleave(count, 0)
            scatter = self.traits.side / 3 * torch.rand_like(targets[:, :1])
            targets = targets + torch.randn_like(targets) * scatter
            objects = prior.place(prior.survey[chosen], world.repeat_interleave(count, 0), targets)
        else:
            places = prior.locate(prior.survey, prior.survey_worlds).float()
            distances = torch.cdist(pixels, places)
            chosen = (distances + torch.rand_like(distances)).topk(count, largest=False).indices
            objects = prior.survey[chosen]
        # Under sharp noise a draw that is wholly hidden would beat one that is roughly right.
        with self.scorer.softened(self.scorer.softness * (_BLUR if self.approximate else 1)):
            tried = self.appraise(scenes, spots, objects.view(len(spots), count, -1))
        return tried.pick(tried.score.argmax(1))

    def explore(self, scenes: Hypotheses, spots: Spots, zoom: Tensor) -> Findings:
        """``zoom`` is above 1 for an object that may be far from its best pose."""
        objects = scenes.objects[spots.rows, spots.slots]
        if self.traits.gridded:
            return self._climb(scenes, spots, objects)
        return self._fit(scenes, spots, objects, zoom)

    def _labellings(self, objects: Tensor, world: Tensor) -> tuple[Tensor, Tensor]:
        """Other labels for each object, at the same place in the image."""
        joint = _THOROUGH_LABELS if self.thorough else _JOINT_LABELS
        variants, changed = relabel(objects, self.prior.columns, joint)
        size = variants.shape[1]
        if size > 1 and self.prior.location:
            pixels = self.prior.locate(objects, world).repeat_interleave(size, 0)
            placed = self.prior.place(
                variants.flatten(0, 1), world.repeat_interleave(size, 0), pixels
            )
            variants = torch.cat([objects[:, None], placed.view_as(variants)[:, 1:]], 1)
        return variants, changed

    def _climb(self, scenes: Hypotheses, spots: Spots, objects: Tensor) -> Findings:
        """Every labelling in the nearby cells, and further out wherever that is not clear-cut."""
        found, open_ = self._enumerate(scenes, spots, objects, 1)
        for _ in range(4 if self.traits.lattice else 0):
            rows = open_.nonzero()[:, 0]
            if not len(rows):
                break
            wider, _ = self._enumerate(scenes, spots[rows], found.variants[rows, 0], 3)
            open_[rows] = wider.gain > 0
            found[rows] = wider.replace(gain=wider.gain + found.gain[rows])
        return found

    def _enumerate(
        self, scenes: Hypotheses, spots: Spots, objects: Tensor, radius: int
    ) -> tuple[Findings, Tensor]:
        columns, free, cell = self.prior.columns, self.traits.free, self.traits.lattice
        variants, widths = relabel(objects, columns)[0], columns.spread * math.sqrt(math.tau)
        if cell:
            place = self.prior.each.layout["position"].columns
            line = objects.new_tensor(sorted(range(-radius, radius + 1), key=abs))
            offsets = torch.cartesian_prod(line, line).repeat(variants.shape[1], 1)
            variants = variants.repeat_interleave(len(line) ** 2, 1)
            variants[..., place] = ((variants[..., place] / cell).floor() + 0.5 + offsets) * cell
            widths[place] = cell
        tried = self.appraise(scenes, spots, variants)
        if cell:  # a candidate that was moved into the support repeats another
            moved = ((tried.objects - variants)[..., place].abs() > cell / 2 - 1e-3).any(-1)
            tried.score = tried.score - 2 * NEGLIGIBLE * moved
        ahead = tried.score.clone()
        ahead[:, 0] += 1e-6  # ties go to what the slot holds
        top = tried.pick(ahead.topk(min(self.kept, ahead.shape[1])).indices)
        volume = widths[free].log().sum()
        precision = columns.spread[free].double().pow(-2).diag().expand(*top.score.shape, -1, -1)
        found = self._findings(top, precision, volume.expand_as(top.score), tried.score[:, 0])
        shows = top.score[:, 0] > top.log_prior[:, 0] + 1
        return found, shows & ((found.gain > 0) | (found.masses[:, 1] > -torch.inf))

    def _fit(self, scenes: Hypotheses, spots: Spots, objects: Tensor, zoom: Tensor) -> Findings:
        variants, changed = self._labellings(objects, scenes.world[spots.rows])
        period = self.prior.columns.period
        if period.any():  # an angle has many optima, so it also starts from elsewhere
            turned = objects[:, None] + period * objects.new_tensor([[0.25], [0.5], [0.75]])
            variants = torch.cat([variants, turned], 1)
            changed = torch.cat([changed, changed.new_full((3,), len(period))])
        if self.approximate:  # each rival is a kind of its own
            bred = rivals(self, scenes, spots, objects, RIVALS, 1 + 2 * self.thorough)
            variants = torch.cat([variants, bred], 1)
            changed = torch.cat(
                [changed, len(period) + 1 + torch.arange(RIVALS, device=changed.device)]
            )
        tried = self.appraise(scenes, spots, variants)
        # The slot's own object is refitted, then the best change of each site, then the runners-up.
        rank = tried.score.argsort(1).argsort(1)
        rank[:, 0] = 3 * len(changed)
        kinds = changed[1:].expand(len(rank), -1)
        best = rank.new_zeros(len(rank), len(period) + 1 + RIVALS).scatter_reduce_(
            1, kinds, rank[:, 1:], "amax"
        )
        rank[:, 1:] += len(changed) * (rank[:, 1:] == best.gather(1, kinds))
        start = tried.pick(rank.topk(min(self.kept, len(changed))).indices)
        fitted, precision = self._refine(scenes, spots, start, zoom)

        order = fitted.score.argsort(dim=1, descending=True, stable=True)
        fitted, precision = fitted.pick(order), precision.take_along_dim(order[..., None, None], 1)
        gaps = self.prior.columns.difference(fitted.objects[:, :, None], fitted.objects[:, None])
        apart = gaps[..., self.traits.free].double()
        close = ((apart @ precision) * apart).sum(-1) < 4 * len(self.traits.free)
        close |= (apart.abs() <= 2 * self.traits.steps).all(-1)
        same = close & (gaps[..., self.prior.columns.discrete] == 0).all(-1)
        fitted.score = fitted.score.masked_fill(same.tril(-1).any(2), -torch.inf)
        volume = -0.5 * (precision / math.tau).slogdet()[1]
        return self._findings(fitted, precision, volume, tried.score[:, 0])

    def _refine(
        self, scenes: Hypotheses, spots: Spots, start: Tried, zoom: Tensor
    ) -> tuple[Tried, Tensor]:
        """Gauss-Newton with a line search on every variant, until it settles or is hopeless."""
        (count, size), free = start.score.shape, self.traits.free
        now = Tried(*(value.flatten(0, 1).clone() for value in vars(start).values()))
        owner = torch.arange(count, device=zoom.device).repeat_interleave(size)
        tries = 3 if self.traits.rough else 1
        zoom, patience = zoom[owner], torch.full_like(owner, tries)
        precision = self.prior.columns.spread[free].double().pow(-2).diag().repeat(len(owner), 1, 1)
        active = (now.score > -torch.inf).nonzero()[:, 0]
        fine = 2e-3 if self.approximate else 1e-5 * self.traits.smooth
        for _ in range(_MOST_ITERATIONS):
            if not len(active):
                break
            own, objects = spots[owner[active]], now.objects[active]
            quadratic = self.quadratic(scenes, own, objects, zoom[active])
            precision[active] = quadratic.precision
            step = quadratic.step()
            promise = (step * quadratic.gradient).sum(1) / 2
            going = (promise > (1.0 if self.traits.rough else 0.05)) | (zoom[active] > 1)
            active, own, objects = active[going], own[going], objects[going]
            if not len(active):
                break
            candidates = self._candidates(objects, step[going].to(objects.dtype), zoom[active])
            if self.approximate:  # scores depend on their window, so only a gain within one counts
                tried = self.appraise(scenes, own, torch.cat([objects[:, None], candidates], 1))
                tried.score = tried.score - tried.score[:, :1] + now.score[active, None]
            else:
                tried = self.appraise(scenes, own, candidates)
            best = tried.pick(tried.score.argmax(1))
            gain = best.score - now.score[active]
            # A tie moves too: finite differences of a rough renderer may see more from there.
            now[active], gain = best.where(gain >= 0, now[active]), gain.clamp(min=0)
            coarse = zoom[active] > 1
            stalled = gain < 0.1 + best.score.abs() * torch.where(coarse, 0.03, fine)
            zoom[active] = torch.where(stalled, zoom[active] / 2, zoom[active]).clamp(min=1)
            patience[active] = (patience[active] - 1).where(stalled & ~coarse, tries)
            # A rival is the slot's best variant, or leaving the slot empty.
            rival = now.score.view(count, size).amax(1)[owner[active]]
            rival = torch.where(coarse, rival, rival.clamp(min=-NEGLIGIBLE))
            hopeful = now.score[active] + 4 * gain + NEGLIGIBLE > rival
            active = active[hopeful & (patience[active] > 0)]
        shaped = Tried(*(value.unflatten(0, (count, size)) for value in vars(now).values()))
        return shaped, precision.unflatten(0, (count, size))

    def _candidates(self, objects: Tensor, step: Tensor, zoom: Tensor) -> Tensor:
        """Points along the Gauss-Newton step and, where pixels change in jumps, all round it."""
        free = self.traits.free
        shifts = step[:, None] * step.new_tensor([[0.3], [1.0], [1.7], [3.0]])
        if self.traits.rough:
            shape = len(step), 3 * len(free), len(free)
            chosen = step.new_empty(shape).uniform_() < 1.5 / len(free)
            scatter = step.new_empty(shape).normal_() * chosen * self.traits.steps / 2
            along = step[:, None] * step.new_empty(shape).uniform_(0, 2)
            scatter = (along + scatter * zoom[:, None, None]).to(step.dtype)
            shifts = torch.cat([shifts, step.diag_embed(), scatter], 1)
        candidates = objects[:, None].repeat(1, shifts.shape[1], 1)
        spread = self.prior.columns.spread[free]
        limit = 2 * spread + (objects[:, free] - self.prior.columns.typical[free]).abs()[:, None]
        candidates[..., free] += shifts.clamp(-limit, limit)
        return candidates

    def _findings(self, top: Tried, precision: Tensor, volume: Tensor, before: Tensor) -> Findings:
        masses = top.score + volume
        masses = masses.masked_fill(masses < masses.amax(1, keepdim=True) - NEGLIGIBLE, -torch.inf)
        masses[:, 0] = top.score[:, 0] + volume[:, 0]
        index = torch.arange(self.kept, device=masses.device)
        padded = index.clamp(max=masses.shape[1] - 1)
        return Findings(
            top.objects[:, padded],
            masses[:, padded].masked_fill(index != padded, -torch.inf),
            precision[:, padded],
            top.boxes[:, 0].clone(),
            top.log_prior[:, 0] + volume[:, 0],
            (top.score[:, 0] - before).nan_to_num(0.0, 1e9),
        )
