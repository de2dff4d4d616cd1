"""The default backbone: a small convolutional net with one proposal for each 8×8 cell.

In training, the four cells round an object share its one unit of presence, and each learns to
describe it, so the loss needs no matching. In use, cells that point at the same place are merged.
"""

from itertools import product

import torch
from torch import Tensor, nn
from torch.nn import functional

from guides.backbone import Backbone, Block, Slots, Targets, low_precision
from guides.heads import Heads

CELL = 8
_MERGE_PIXELS = 3.0
_FAINTEST = 0.005
#: At each level, twice the last: the side of a part of a frame, and the context round it.
_PART, _CONTEXT = 192, 32


class Cells(Backbone):
    """
    Args:
        width: Features for each cell.
        levels: Coarser grids of context. Each doubles the size of object that a cell can see.
        placed: Whether a cell knows where it is. If not, a frame may be taken in parts.
    """

    def __init__(
        self, channels: int, width: int = 64, levels: int = 0, placed: bool = True
    ) -> None:
        super().__init__()
        self.features = width
        self.stem = nn.Sequential(Block(channels, width // 2, 4, 4), Block(width // 2, width, 4, 2))
        self.coordinates = nn.Linear(2, width, bias=False) if placed else None
        self.levels = levels
        self.before, self.after = Block(width, width), Block(width, width)
        self.down = nn.ModuleList(
            nn.Sequential(Block(width, width, 3, 2), Block(width, width), Block(width, width))
            for _ in range(levels)
        )
        self.presence = nn.Linear(width, 1)
        nn.init.constant_(self.presence.bias, -4.0)

    def _grid(self, images: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Features ``[B, rows, columns, F]``, presence logits, and the cells' centres."""
        height, width = images.shape[-2:]
        if height % CELL or width % CELL or min(height, width) < 2 * CELL:
            right, below = (max(-size % CELL, 2 * CELL - size) for size in (width, height))
            images = functional.pad(images, (0, right, 0, below))
        with low_precision(images.device, self.training):
            grid = self.stem(images.contiguous(memory_format=torch.channels_last))
            axes = [(torch.arange(n, device=grid.device) + 0.5) * CELL for n in grid.shape[:1:-1]]
            centres = torch.stack(torch.meshgrid(*axes, indexing="xy"), -1)
            if self.coordinates is not None:
                grid = grid + self.coordinates(centres / centres[-1, -1] * 2 - 1).permute(2, 0, 1)
            pyramid = [grid + self.before(grid)]
            for level in self.down:
                pyramid.append(level(pyramid[-1]))
            grid = pyramid.pop()
            for finer in reversed(pyramid):
                grid = finer + functional.interpolate(grid, finer.shape[2:])
            grid = grid + self.after(grid)
        features = grid.permute(0, 2, 3, 1).float()
        return features, self.presence(features)[..., 0], centres

    def loss(self, images: Tensor, targets: Targets, heads: Heads) -> tuple[Tensor, Tensor]:
        features, logits, centres = self._grid(images)
        rows, slots = targets.present.nonzero(as_tuple=True)
        limit = centres.new_tensor(centres.shape[1::-1]) - 1
        spot = (targets.pixels[rows, slots] / CELL - 0.5).clamp(min=0).minimum(limit - 1e-3)
        corners = spot.floor()[:, None] + spot.new_tensor([[0, 0], [0, 1], [1, 0], [1, 1]])
        # Cubing favours the nearest cell, so that close neighbours seldom share their best one.
        shares = (1 - (corners - spot[:, None]).abs()).prod(-1).pow(3)
        shares = shares / shares.sum(1, keepdim=True)
        cells = (rows[:, None].expand(-1, 4), corners[..., 1].long(), corners[..., 0].long())
        presence = torch.zeros_like(logits).index_put_(cells, shares, accumulate=True).clamp(max=1)
        loss = functional.binary_cross_entropy_with_logits(logits, presence, reduction="sum")
        values = targets.relative(targets.values[rows, slots, None], centres[cells[1:]])
        loss = loss - (shares * heads.log_prob(features[cells], values)).sum()
        return loss, features.mean((1, 2))

    def propose(self, images: Tensor, heads: Heads, location: list[int], most: int) -> Slots:
        """A large frame is taken in overlapping parts, so the net's memory is fixed."""
        part, context = _PART << self.levels, _CONTEXT << self.levels
        if self.coordinates is not None or max(images.shape[2:]) <= part + 2 * context:
            return self._propose(images, heads, location, most)
        found, summaries = [], []
        for y, x in product(*(range(0, side, part) for side in images.shape[2:])):
            left, top = max(x - context, 0), max(y - context, 0)
            window = images[..., top : y + part + context, left : x + part + context]
            slots = self._propose(window, heads, location, most)
            anchors = slots.anchors + slots.anchors.new_tensor([left, top])
            inside = anchors - anchors.new_tensor([x, y])
            presence = slots.presence * ((inside >= 0) & (inside < part)).all(-1)
            found.append(_likeliest(presence, most, slots.features, anchors, slots.modes))
            summaries.append(slots.summary)
        presence, *rest = (torch.cat(each, 1) for each in zip(*found))
        presence, features, anchors, modes = _likeliest(presence, most, *rest)
        return Slots(presence, features, anchors, modes, torch.stack(summaries).mean(0))

    def _propose(self, images: Tensor, heads: Heads, location: list[int], most: int) -> Slots:
        features, logits, centres = self._grid(images)
        presence = logits.flatten(1).sigmoid()
        count = max(min(int((presence > _FAINTEST).sum(1).max()), 6 * most), 1)
        presence, cells = presence.topk(count)
        rows = torch.arange(len(images), device=images.device)[:, None]
        chosen, anchors = features.flatten(1, 2)[rows, cells], centres.flatten(0, 1)[cells]
        modes = heads.draw(chosen, greedy=True)
        pixels = anchors + modes[..., location] if location else anchors
        # Each cell hands its presence to the likeliest one that points at the same place.
        leader = (torch.cdist(pixels, pixels) < _MERGE_PIXELS).byte().argmax(-1)
        merged = torch.zeros_like(presence).scatter_add_(1, leader.gather(1, leader), presence)
        merged, chosen, anchors, modes = _likeliest(merged, most, chosen, anchors, modes)
        return Slots(merged.clamp(max=1), chosen, anchors, modes, features.mean((1, 2)))


def _likeliest(presence: Tensor, most: int, *others: Tensor) -> list[Tensor]:
    """The slots that may hold one of ``most`` objects: their presence, and their other values."""
    presence, kept = presence.topk(max(min(int((presence > _FAINTEST).sum(1).max()), 2 * most), 1))
    rows = torch.arange(len(presence), device=presence.device)[:, None]
    return [presence, *(each[rows, kept] for each in others)]
