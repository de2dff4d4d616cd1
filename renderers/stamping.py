"""A Pillow drawing as stamps, on any device."""

from typing import Any

import torch
from torch import Tensor

from renderers.atlas import Atlas, Stamps
from renderers.drawing import Pillow, arguments
from renderers.hashing import first_of_each, hash_rows
from renderers.record import Record, labels_of, select
from renderers.windowed import Windows


class Sprites(Pillow):
    """Runs ``draw`` once for each discrete appearance, and stamps the result at ``position``.

    It takes the arguments of :class:`renderers.Pillow` and gives the same pixels, many times
    faster. ``position`` is the only continuous site that ``draw`` may read.
    """

    painter = "stamps"

    def _prepare(self) -> None:
        super()._prepare()
        self.atlas = Atlas(self.draw, self.size, self.mode)
        self._discrete: list[list[str]] | None = None
        self._keys = torch.zeros(0, dtype=torch.long, device="cpu")
        self._sorted: dict[torch.device, Any] = {}

    @property
    def lattice(self) -> float:  # type: ignore[override]
        return 1 / self.atlas.phases

    def _looks(self, objects: Record, world: Record | None) -> Tensor:
        """Each object's index among the atlas's looks, which grow as new ones turn up."""
        records = [objects, world] if world else [objects]
        if self._discrete is None:
            self._discrete = [
                [n for n in each if n != "position" and not each[n].float().frac().any()]
                for each in records
            ]
        position = objects.position
        parts = [
            Record({n: r[n] for n in names}, labels_of(r))
            for r, names in zip(records, self._discrete)
        ]
        columns = [part[name].reshape(len(position), -1) for part in parts for name in part]
        keys = hash_rows(torch.cat([position[:, :1].float() * 0, *columns], 1))
        if len(self._keys):
            if keys.device not in self._sorted:
                self._sorted[keys.device] = self._keys.to(keys.device).sort()
            known, order = self._sorted[keys.device]
            spot = torch.searchsorted(known, keys).clamp_(max=len(known) - 1)
            new = known[spot] != keys
            if not new.any():
                return order[spot]
        rows = first_of_each(keys)[0]
        rows = rows[~torch.isin(keys[rows], self._keys.to(keys.device))]
        # `position` comes along so that there is a site to count rows by; the atlas replaces it.
        first = Record(vars(parts[0]) | {"position": position}, labels_of(objects))
        shared = select(parts[1], rows) if world else None
        looks = arguments(select(first, rows), shared if shared and list(shared) else None)
        try:
            self.atlas.add([(*look, Record({}))[: len(records)] for look in looks])
        except AttributeError as error:
            raise ValueError(
                f"Sprites gives `draw` only the discrete sites and 'position': {error}. "
                "Use renderers.Pillow to draw from a continuous site."
            ) from error
        self._keys, self._sorted = torch.cat([self._keys, keys[rows].cpu()]), {}
        return self._looks(objects, world)

    def place(self, objects: Record, world: Record | None) -> tuple[Tensor, Tensor, Stamps]:
        """Each object's stamp, the (x, y) pixel under the stamp's centre, and the atlas."""
        atlas, position = self.atlas, objects.position
        if not len(position) and not atlas.looks:
            raise ValueError("Sprites must see an object before it can draw an empty scene")
        looks = self._looks(objects, world) if len(position) else position[:, 0].long()
        lattice = (position * atlas.phases).floor().long()
        entry = (looks, *atlas.cell(lattice).unbind(1))
        stamp = atlas.on(position.device).table[entry]
        if (stamp < 0).any():
            atlas.fill(torch.stack(entry, 1)[stamp < 0].unique(dim=0).tolist())
            stamp = atlas.on(position.device).table[entry]
        return stamp, lattice // atlas.phases, atlas.on(position.device)

    def boxes(self, objects: Record, world: Record | None) -> Tensor:
        stamp, pixel, stamps = self.place(objects, world)
        return stamps.boxes[stamp] + pixel.repeat(1, 2)

    def extents(self, objects: Record, world: Record | None) -> Tensor:
        return self.boxes(objects, world)

    def paint(self, windows: Windows) -> Tensor:
        rows, slots, objects, world = windows.drawn()
        backdrop = self.backdrop(windows)
        if not len(rows):
            return backdrop
        stamp, pixel, stamps = self.place(objects, world)
        # Each pixel keeps the largest of slot * V + colour, which is the colour painted last.
        owner, down, across = stamps.pixels[stamp].nonzero(as_tuple=True)
        origin = pixel - self.atlas.reach - windows.corner[rows]
        x, y = origin[owner, 0] + across, origin[owner, 1] + down
        inside = (x >= 0) & (x < windows.width) & (y >= 0) & (y < windows.height)
        count, area = len(stamps.colours), windows.height * windows.width
        spot = (rows[owner] * area + y * windows.width + x)[inside]
        ink = (slots[owner] * count + stamps.pixels[stamp[owner], down, across])[inside].int()
        top = ink.new_zeros(len(backdrop) * area).scatter_reduce_(0, spot, ink, "amax")
        frames = backdrop.clone(memory_format=torch.contiguous_format).flatten(2)
        frames[spot // area, :, spot % area] = stamps.colours[top[spot] % count]
        return frames.view(backdrop.shape)
