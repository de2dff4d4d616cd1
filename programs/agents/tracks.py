"""The compact slots: where each entity is in each frame, and which known look it has."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from typing import Any, Self

import torch
from torch import Tensor

MOST_ENTITIES = 24  #: in one frame


@dataclass
class Table:
    """Tensors that share their leading dimensions, and are indexed together."""

    def map(self, function: Callable[[Tensor], Tensor]) -> Self:
        return type(self)(**{name: function(value) for name, value in self.items()})

    def items(self) -> list[tuple[str, Tensor]]:
        return [(field.name, getattr(self, field.name)) for field in fields(self)]

    def __getitem__(self, index: Any) -> Self:
        return self.map(lambda value: value[index])

    def to(self, device: torch.device) -> Self:
        return self.map(lambda value: value.to(device))

    @classmethod
    def join(cls, tables: Sequence[Self], dim: int = 0) -> Self:
        names = [field.name for field in fields(cls)]
        return cls(**{name: torch.cat([getattr(t, name) for t in tables], dim) for name in names})


@dataclass
class Tracks(Table):
    """Each field is ``[frames, entities, ...]``. Lengths are in pixels at the working size."""

    position: Tensor  #: (x, y)
    present: Tensor
    seen: Tensor  #: false where the position is a guess, because the entity is hidden
    kind: Tensor  #: which look from training it has, from 1; 0 for any other
    radius: Tensor
    wall: Tensor  #: a vector towards the scenery nearby
    opening: Tensor  #: true in an entity's first frame

    def __len__(self) -> int:
        return len(self.position)

    @property
    def entities(self) -> int:
        return self.position.shape[1]

    def moves(self) -> Tensor:
        """``[entities]``: whether each is ever seen well away from where it was first seen."""
        first = self.seen.byte().argmax(0)
        origin = self.position[first, torch.arange(self.entities, device=first.device)]
        away = (self.position - origin).norm(dim=-1) > (self.radius / 2).clamp(min=1.5)
        return (away & self.seen).any(0)

    def widened(self, entities: int) -> "Tracks":
        """With absent entities added, to make this many."""

        def pad(value: Tensor) -> Tensor:
            extra = value.new_zeros(len(value), entities - self.entities, *value.shape[2:])
            return torch.cat([value, extra], 1)

        return self.map(pad)

    def window(self, start: int, stop: int) -> tuple["Tracks", Tensor]:
        """These frames, with only the entities that are in them; and those entities' indices."""
        part = self[start:stop]
        frames = part.present.sum(0)
        kept = frames.argsort(descending=True, stable=True)[: min(2 * MOST_ENTITIES, len(frames))]
        kept = kept[frames[kept] > 0].sort().values
        return part[:, kept], kept
