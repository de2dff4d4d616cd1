"""Many scenes as tensors."""

from dataclasses import dataclass, fields, replace
from typing import Any, Self

import torch
from torch import Tensor


@dataclass
class Rows:
    """Tensors that share their first dimension."""

    def __len__(self) -> int:
        return len(next(iter(vars(self).values())))

    def __getitem__(self, rows: Any) -> Self:
        if isinstance(rows, Tensor) and rows.dtype == torch.bool:
            rows = rows.nonzero()[:, 0]
        if isinstance(rows, Tensor):
            return type(self)(*(value.index_select(0, rows) for value in vars(self).values()))
        return type(self)(*(value[rows] for value in vars(self).values()))

    def __setitem__(self, rows: Any, other: Self) -> None:
        for mine, theirs in zip(vars(self).values(), vars(other).values()):
            mine[rows] = theirs

    def replace(self, **changes: Tensor) -> Self:
        return replace(self, **changes)

    def clone(self) -> Self:
        return type(self)(*(value.clone() for value in vars(self).values()))

    def to(self, device: torch.device | str) -> Self:
        return type(self)(*(value.to(device) for value in vars(self).values()))

    def where(self, keep: Tensor, other: Self) -> Self:
        """These rows where ``keep``, and the other's elsewhere."""
        return type(self)(*(
            mine.where(keep.view(-1, *[1] * (mine.ndim - 1)), theirs)
            for mine, theirs in zip(vars(self).values(), vars(other).values())
        ))  # fmt: skip

    @classmethod
    def cat(cls, parts: list[Self]) -> Self:
        return cls(*(torch.cat([getattr(part, f.name) for part in parts]) for f in fields(cls)))


@dataclass
class Scenes(Rows):
    """P scenes with N slots each.

    Slots have no order. Objects are painted by increasing ``depth``, which is uniform on (0, 1) a
    priori, so a list of n objects has density ``count(n) * prod(each)`` and the set of
    (object, depth) pairs has n! times that.
    """

    objects: Tensor  #: ``[P, N, D]``: each object's sites, packed
    present: Tensor  #: ``[P, N]``
    depth: Tensor  #: ``[P, N]``
    world: Tensor  #: ``[P, W]``
    noise: Tensor  #: ``[P]``: the rung of the noise ladder

    @property
    def count(self) -> Tensor:
        return self.present.sum(1)

    def paint_order(self) -> Tensor:
        """Slots from the bottom up, with the empty ones last."""
        return self.depth.masked_fill(~self.present, 2.0).argsort(1)


def take(values: Tensor, slots: Tensor) -> Tensor:
    """``values[row, slots[row]]`` for each row, for values of shape ``[P, N, ...]``."""
    index = slots.view(*slots.shape, *[1] * (values.ndim - 2))
    return values.gather(1, index.expand(*slots.shape, *values.shape[2:]))
