"""Which objects in different particles are the same object.

A scene is a set, so slot 3 means nothing from one particle to the next. Objects are matched, one
to one, to reference objects: a match must lie within the reference's own half-width in the image,
and among those the most alike wins.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from programs.batch import Rows, Scenes, take
from programs.scene import Scene
from renderers.hashing import hash_rows

_OTHER_LABELS = 0.5  # what differing labels cost, where one half-width of distance costs 1
_OTHER_SIZES = 0.25  # what one prior sd of any continuous site costs
_PAIRS = 2**19  # compared at a time
_CANDIDATES = 48


@dataclass
class Matched(Rows):
    """M objects, each followed through P particles."""

    reference: Tensor  #: ``[M, D]``
    found: Tensor  #: ``[M, P]``: whether the particle has a match
    same: Tensor  #: ``[M, P]``: whether that match has the reference's labels too
    slots: Tensor  #: ``[M, P]``: where, if it has one
    values: Tensor  #: ``[M, P, D]``: the match, or the reference where there is none
    pixels: Tensor  #: ``[M, P, 2]``, likewise


class Matcher:
    """Matches the objects of weighted particles, which are on the CPU."""

    def __init__(self, scene: Scene, scenes: Scenes, weights: Tensor) -> None:
        self.scene, self.prior, self.weights = scene, scene.prior(weights.device), weights
        order = scenes.paint_order()[:, : max(int(scenes.count.max()), 1)]
        self.present, self.world = take(scenes.present, order), scenes.world
        self.objects = take(scenes.objects, order).where(self.present[..., None], 0.0)
        rows, slots = self.present.nonzero(as_tuple=True)
        self.pixels = torch.zeros(*order.shape, 2, device=weights.device)
        located = self.prior.locate(self.objects[rows, slots], self.world[rows])
        self.pixels[rows, slots] = located.float()

        columns, layout = self.prior.columns, self.prior.each.layout
        #: The columns that hold labels: those with few values, other than a position on a grid.
        self.labels = [
            column
            for column, options in columns.options.items()
            if options and layout.names[int(columns.site[column])] != "position"
        ]
        self.keys = hash_rows(self.objects[..., self.labels].long())
        graded = (columns.period == 0).index_fill(0, order.new_tensor(self.labels), False)
        scaled = (self.objects - columns.typical) / columns.spread
        self.features = _OTHER_SIZES * (scaled * graded).float()

    def _radii(self, row: int, slots: Tensor) -> Tensor:
        """How far a match may lie from each of these objects, in pixels."""
        side = max(self.scene.shape[1:])
        if not hasattr(self.scene.renderer, "boxes") or not len(slots):
            return self.pixels.new_full(slots.shape, side / 16)
        objects = self.prior.each.layout.unpack(self.objects[row, slots])
        world = self.prior.world_record(self.world[row].expand(len(slots), -1))
        boxes = self.scene.renderer.boxes(objects, world)
        return ((boxes[:, 2:] - boxes[:, :2]).amin(1) / 2).clamp(max=side / 8).clamp(min=0.5)

    def central(self, count: int) -> int:
        """The particle with ``count`` objects that is nearest to the others that have as many."""
        rows = (self.present.sum(1) == count).nonzero()[:, 0]
        draws = max(min(_CANDIDATES, int(_PAIRS**0.5) // max(count, 1)), 2)
        comb = (torch.arange(draws, device=rows.device) + 0.5) / draws
        totals = self.weights[rows].cumsum(0)
        rows, copies = rows[torch.searchsorted(totals, comb * totals[-1])].unique(
            return_counts=True
        )
        if len(rows) == 1 or not count:
            return int(rows[self.weights[rows].argmax()])
        radius = self._radii(int(rows[0]), torch.arange(count, device=rows.device)).median()
        pixels, keys = self.pixels[rows, :count], self.keys[rows, :count].flatten()
        points = torch.cat([pixels / radius, self.features[rows, :count]], -1).flatten(0, 1)
        # Each object pays for the nearest one like it in each other particle, up to a miss.
        cost = torch.cdist(points, points).add_(keys[:, None] != keys)
        nearest = cost.view(len(rows), count, len(points)).amin(1).clamp_(max=1)
        return int(rows[(copies.float() @ nearest).view(len(rows), count).sum(1).argmin()])

    def follow(self, row: int, free: Tensor | None = None) -> Matched:
        """Follow one particle's objects, bottom first. Only those that are ``free`` take part."""
        free = self.present if free is None else free
        own = free[row].nonzero()[:, 0]
        radii, size = self._radii(row, own), max(_PAIRS // max(len(own) * free.shape[1], 1), 1)
        parts = []
        for start in range(0, len(free), size):
            rows = slice(start, start + size)
            apart = torch.cdist(self.pixels[row, own], self.pixels[rows].flatten(0, 1))
            apart = apart / radii[:, None]
            cost = apart + torch.cdist(self.features[row, own], self.features[rows].flatten(0, 1))
            cost += _OTHER_LABELS * (self.keys[row, own, None] != self.keys[rows].flatten())
            cost.masked_fill_((apart > 1) | ~free[rows].flatten(), torch.inf)
            parts.append(pair_off(cost.unflatten(1, free[rows].shape).transpose(0, 1)))
        slots = torch.cat(parts).T
        slots[:, row] = own
        found, everyone = slots >= 0, torch.arange(len(free), device=free.device)

        def gathered(values: Tensor) -> Tensor:
            return values[everyone, slots].where(found[..., None], values[row, own, None])

        same = found & (self.keys[everyone, slots] == self.keys[row, own, None])
        values, pixels = gathered(self.objects), gathered(self.pixels)
        return Matched(self.objects[row, own], found, same, slots, values, pixels)

    def others(self, known: Matched, least: float, rounds: int = 32) -> Matched:
        """``known``, then the objects that it leaves out, while they could reach ``least``."""
        parts, free = [known], self.present.clone()
        for _ in range(rounds):
            index, rows = parts[-1].found.nonzero(as_tuple=True)
            free[rows, parts[-1].slots[index, rows]] = False
            left = self.weights * free.any(1)
            if not left.any() or left.sum() < least:
                break
            parts.append(self._likeliest_labels(self.follow(int(left.argmax()), free)))
        return Matched.cat(parts)

    def _likeliest_labels(self, matched: Matched) -> Matched:
        """The same matches, each with a reference that has their commonest labels."""
        for index, (found, values) in enumerate(zip(matched.found, matched.values)):
            kinds = hash_rows(values[:, self.labels].long()).unique(return_inverse=True)[1]
            same = found & (kinds == kinds.bincount(self.weights * found).argmax())
            matched.same[index] = same
            matched.reference[index] = values[(self.weights * same).argmax()]
        return matched


def pair_off(cost: Tensor) -> Tensor:
    """Greedy one-to-one matching in each of ``[P, M, N]``: the column for each row, or -1.

    Pairs that are each other's cheapest are taken together, so few rounds are needed.
    """
    chosen = torch.full(cost.shape[:2], -1, device=cost.device)
    index = torch.arange(cost.shape[1], device=cost.device)
    waiting = torch.arange(len(cost), device=cost.device)
    while cost.numel():
        lowest, column = cost.min(2)
        possible = lowest < torch.inf
        mutual = possible & (cost.min(1).indices.gather(1, column) == index)
        chosen[waiting] = column.where(mutual, chosen[waiting])
        again = (possible & ~mutual).any(1).nonzero()[:, 0]
        mutual, column, cost, waiting = mutual[again], column[again], cost[again], waiting[again]
        taken = column.new_zeros(len(cost), cost.shape[2]).scatter_add_(1, column, mutual.long())
        cost = cost.masked_fill(mutual[..., None] | (taken[:, None] > 0), torch.inf)
    return chosen
