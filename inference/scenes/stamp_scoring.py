"""Scoring sprites without drawing them.

Sprites use a few flat colours. For each image and noise level, a table holds how much each colour
would add to the log likelihood at each pixel, summed along rows. A run of one colour then costs
two lookups, and only the pixels that another object hides are visited singly, to take them out.
"""

from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.nn import functional

from inference.scenes.observations import Observation
from inference.scenes.scoring import Hypotheses, Scorer, enclose, overlap
from programs.batch import Scenes
from programs.likelihoods import Given
from programs.prior import Prior
from programs.scene import Scene
from renderers import Sprites
from renderers.atlas import Stamps
from renderers.hashing import first_of_each
from renderers.windowed import crop

_MOST_ENTRIES = 2**24  # 128 MB of tables
_WORTH_A_TABLE = 16  # candidates
_BACKDROPS: WeakKeyDictionary[Prior, Tensor] = WeakKeyDictionary()


def make_scorer(scene: Scene, observations: list[Observation], device: torch.device) -> Scorer:
    stamped = isinstance(scene.renderer, Sprites) and scene.world is None and scene.likelihood.local
    return (StampScorer if stamped else Scorer)(scene, observations, device)


def _sum_runs(tables: Tensor, origin: Tensor, stamp: Tensor, stamps: Stamps) -> Tensor:
    """What each stamp adds, with its top left corner at this flat index of the tables."""
    runs, (height, width) = stamps.runs, tables.shape[-2:]
    line = ((runs[..., 0] - 1).clamp(min=0) * height + runs[..., 1]) * width
    ends = torch.stack([line + runs[..., 2], line + runs[..., 3]], 1).index_select(0, stamp)
    ends = tables.take(ends.add_(origin[:, None, None]))
    return (ends[:, 1] - ends[:, 0]).sum(1)


def _covers(stamps: Stamps, stamp: Tensor, shift: Tensor) -> Tensor:
    """``[R, side * side]``: a window at ``shift`` on each stamp's padded mask."""
    side = stamps.pixels.shape[1]
    lines = functional.pad(stamps.pixels > 0, (side,) * 4).view(-1).unfold(0, side, 1)
    rows = (stamp * 3 * side + shift[:, 1])[:, None] + torch.arange(side, device=stamp.device)
    return lines.index_select(0, (rows * 3 * side + shift[:, :1]).view(-1)).view(len(stamp), -1)


def _union(masks: Tensor, group: Tensor) -> Tensor:
    """Each group's union. Most groups have one mask, and copying is far cheaper than adding."""
    first = first_of_each(group)[0]
    rest = torch.ones_like(group, dtype=torch.bool).index_fill_(0, first, False).nonzero()[:, 0]
    return masks.index_select(0, first).index_add_(0, group[rest], masks.index_select(0, rest))


class StampScorer(Scorer):
    def __init__(self, scene: Scene, observations: list[Observation], device: torch.device) -> None:
        super().__init__(scene, observations, device)
        assert isinstance(scene.renderer, Sprites)
        self.sprites = scene.renderer
        if self.prior not in _BACKDROPS:
            nothing = self.prior.survey.new_zeros(1, 1)
            parts = nothing.bool(), nothing, nothing[:, :0], nothing[0].long()
            _BACKDROPS[self.prior] = scene.render(Scenes(self.prior.survey[None, :1], *parts))[0]
        self.backdrop = _BACKDROPS[self.prior]
        self._built_for: tuple[int, ...] = ()

    def _reset(self, stamps: Stamps) -> None:
        side, colours = stamps.pixels.shape[1], max(len(stamps.colours) - 1, 1)
        self._built_for = (len(stamps.colours), side)
        self._shape = (colours, self.height + 2 * side, self.width + 2 * side + 1)
        self._tables = self.constant.new_empty(0, *self._shape)
        self._empty_scores = self.constant[:0]
        self._table_of = self.frame.new_full((len(self.pixels) * self.ladder.rungs,), -1)

    def _find_tables(self, stamps: Stamps, image: Tensor, noise: Tensor) -> Tensor | None:
        """Each scene's table, made if it is new; ``None`` if they would not fit in memory."""
        if self._built_for != (len(stamps.colours), stamps.pixels.shape[1]):
            self._reset(stamps)
        keys = image * self.ladder.rungs + noise
        found = self._table_of[keys]
        if found.min() >= 0:
            return found
        room = _MOST_ENTRIES // (self._shape[0] * self._shape[1] * self._shape[2])
        new = keys[found < 0].unique()
        if len(self._empty_scores) + len(new) > room:
            new = keys.unique()
            if len(new) > room:
                return None
            self._reset(stamps)
        start, stop = len(self._empty_scores), len(self._empty_scores) + len(new)
        if stop > len(self._tables):
            grown = self._tables.new_empty(min(max(2 * stop, 8), room), *self._shape)
            grown[:start], self._tables = self._tables[:start], grown
        self._table_of[new] = torch.arange(start, stop, device=self.device)
        for chunk in new.split(max(self.budget // (self.pixels[0].numel() * self._shape[0]), 1)):
            self._fill(stamps, chunk)
        return self._table_of[keys]

    def _fill(self, stamps: Stamps, keys: Tensor) -> None:
        image, scale = keys // self.ladder.rungs, self.ladder.scale(keys % self.ladder.rungs)
        stretch = 1.0 if self.stretch is None else self.stretch[image, None]
        given = Given(scale.view(-1, 1, 1, 1, 1) * stretch, self.censoring, None)
        seen = None if self.seen is None else self.seen[image, None]
        flat = self.backdrop[:, :1, :1]
        if (self.backdrop == flat).all():
            # Colours share channel values, as red and green share their blue: score each once.
            colours = torch.cat([flat.view(1, -1), stamps.colours[1:]])
            values, which = colours.unique(return_inverse=True)
            means = values.view(-1, 1, 1, 1)
        else:
            colours = stamps.colours[1:, :, None, None].expand(-1, *self.backdrop.shape)
            means, which = torch.cat([self.backdrop[None], colours]), None
        terms = self.likelihood.log_prob(self.pixels[image, None], means, given)
        terms = (terms if seen is None else terms.where(seen, 0.0)).double()
        if which is not None:
            mixing = functional.one_hot(which, len(means)).mT.flatten(1).double()
            terms = (mixing @ terms.flatten(1, 2).flatten(2)).unflatten(2, self.backdrop.shape[1:])
        else:
            terms = terms.sum(2)
        start, side = len(self._empty_scores), stamps.pixels.shape[1]
        self._empty_scores = torch.cat([self._empty_scores, terms[:, 0].sum((1, 2))])
        tables = self._tables[start : start + len(keys)].zero_()
        inner = tables[:, : terms.shape[1] - 1, side:-side, side + 1 :]
        inner[..., :-side] = terms[:, 1:] - terms[:, :1]
        inner.cumsum_(-1)

    def _place(self, objects: Tensor) -> tuple[Tensor, Tensor, Stamps]:
        """Each object's stamp, and where in a table that stamp's top left corner is."""
        stamp, pixel, stamps = self.sprites.place(self.prior.each.layout.unpack(objects), None)
        side = stamps.pixels.shape[1]
        return (
            stamp,
            (pixel + (side - side // 2)).clamp(min=0).minimum(self.frame[2:] + side),
            stamps,
        )

    def gains(
        self, around: Hypotheses, objects: Tensor, possible: Tensor, depth: Tensor, boxes: Tensor
    ) -> Tensor:
        """Many candidates for one place share a small table, which allows for what is there."""
        if objects.shape[1] < _WORTH_A_TABLE:
            return super().gains(around, objects, possible, depth, boxes)
        rows, slots = around.present.nonzero(as_tuple=True)
        stamp, corner, stamps = self._place(
            torch.cat([objects.flatten(0, 1), around.objects[rows, slots]])
        )
        table = self._find_tables(stamps, around.image, around.noise)
        count, side = possible.numel(), stamps.pixels.shape[1]
        corners = corner[:count].view(*possible.shape, 2)
        low, high = enclose(torch.cat([corners, corners + side], 2), possible).tensor_split(2, 1)
        size = (high - low).amax(0)
        width, height = size.tolist()
        if table is None or len(table) * self._shape[0] * width * height > _MOST_ENTRIES:
            return super().gains(around, objects, possible, depth, boxes)
        low = low.minimum(self.frame[2:] + 2 * side - size)
        sums = crop(self._tables, table, low, height, width + 1)
        if len(rows):
            # Each pixel keeps the colour painted last, and whether that lies over the candidate.
            shift = (low[rows] - corner[count:] + size).clamp(min=0).minimum(size + side)
            padded = functional.pad(
                stamps.pixels[stamp[count:], None], (width, width, height, height)
            )
            inks = crop(
                padded, torch.arange(len(rows), device=self.device), shift, height, width
            ).long()
            ranks = around.depth.argsort(1).argsort(1)[rows, slots]
            ranks = ranks + around.depth.shape[1] * (around.depth[rows, slots] > depth[rows])
            colours = len(stamps.colours)
            layers = (inks + colours * ranks.view(-1, 1, 1, 1)) * (inks > 0)
            top = inks.new_zeros(len(table), 1, height, width)
            top.scatter_reduce_(0, rows.view(-1, 1, 1, 1).expand_as(layers), layers, "amax")
            lifts = functional.pad(sums.diff(), (0, 0, 0, 0, 1, 0))
            lifts = (lifts[:, 1:] - lifts.gather(1, top % colours)) * (
                top < colours * around.depth.shape[1]
            )
            sums = functional.pad(lifts.cumsum(-1), (1, 0))
        x, y = ((corners - low[:, None]) * possible[..., None]).unbind(2)
        first = torch.arange(len(table), device=self.device)[:, None] * self._shape[0] * height
        origin = ((first + y) * (width + 1) + x).flatten()
        return _sum_runs(sums.contiguous(), origin, stamp[:count], stamps).view(possible.shape)

    def _lift(self, scenes: Scenes, image: Tensor) -> tuple[Tensor, Tensor] | None:
        """What each scene's objects add to the empty frame's log likelihood, and its table."""
        rows, slots = scenes.present.nonzero(as_tuple=True)
        stamp, corner, stamps = self._place(scenes.objects[rows, slots])
        table = self._find_tables(stamps, image, scenes.noise)
        if table is None:
            return None
        (_, height, width), side = self._shape, stamps.pixels.shape[1]
        origin = (table[rows] * (self._shape[0] * height) + corner[:, 1]) * width + corner[:, 0]
        sums, lifts = self._tables.view(-1), _sum_runs(self._tables, origin, stamp, stamps)

        lower, upper = self._stacked(scenes, rows, slots, stamps.boxes[stamp] + corner.repeat(1, 2))
        if len(lower):
            shift = corner[lower] - corner[upper] + side
            covered, which = lower.unique(return_inverse=True)
            hidden = _union(_covers(stamps, stamp[upper], shift), which)
            inks = stamps.pixels.flatten(1).index_select(0, stamp[covered]).mul_(hidden)
            owner, spot = inks.nonzero(as_tuple=True)
            within = torch.arange(side * side, device=self.device)
            within = within // side * width + within % side - height * width
            place = (
                origin[covered][owner] + inks[owner, spot].long() * (height * width) + within[spot]
            )
            lifts.index_add_(0, covered[owner], sums.take(place) - sums.take(place + 1))
        return lifts.new_zeros(len(image)).index_add_(0, rows, lifts), table

    @staticmethod
    def _stacked(
        scenes: Scenes, rows: Tensor, slots: Tensor, boxes: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The pairs of objects whose boxes overlap: the lower one, and the one painted over it."""
        # Objects are listed scene by scene, so those that share a scene are neighbours in the list.
        later = scenes.count.cumsum(0)[rows] - torch.arange(len(rows), device=rows.device) - 1
        a = torch.repeat_interleave(later)
        b = a + 1 + torch.arange(len(a), device=a.device) - (later.cumsum(0) - later)[a]
        boxes = boxes.short()
        touching = overlap(boxes.index_select(0, a), boxes.index_select(0, b)).nonzero()[:, 0]
        a, b, depth = a[touching], b[touching], scenes.depth[rows, slots]
        under = depth[a] <= depth[b]
        return a.where(under, b), b.where(under, a)

    def _in_chunks(self, scenes: Scenes, image: Tensor, whole: bool) -> Tensor | None:
        size = max(self.budget // (8 * max(scenes.present.shape[1], 4)), 1)
        parts = []
        for start in range(0, len(image), size):
            rows = slice(start, start + size)
            result = self._lift(scenes[rows], image[rows])
            if result is None:
                return None
            parts.append(result[0] + self._empty_scores[result[1]] if whole else result[0])
        return torch.cat([self.constant[:0], *parts])

    def score(self, scenes: Scenes, image: Tensor) -> Tensor:
        scores = self._in_chunks(scenes, image, whole=True)
        return super().score(scenes, image) if scores is None else scores + self.constant[image]

    def compare(self, lineup: Hypotheses, box: Tensor) -> Tensor:
        lifts = self._in_chunks(lineup, lineup.image, whole=False)
        return super().compare(lineup, box) if lifts is None else lifts.view(len(box), -1)
