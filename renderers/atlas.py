"""The stamps behind :class:`renderers.Sprites`: each appearance, drawn once by Pillow.

A stamp is a square of palette indices, with 0 for untouched. An appearance has one stamp for each
sub-pixel phase that its drawing tells apart. Pillow truncates coordinates towards zero, so a shape
that crosses the top or left edge may come out a pixel different; such placements get their own.
"""

from dataclasses import dataclass
from itertools import pairwise, product

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from renderers.drawing import Canvas, Draw
from renderers.record import Record

_LARGEST = 512  # pixels from an object's position to the edge of its drawing
_PHASES = (1, 2, 4)
_FRACTIONS = (0.01, 0.24, 0.26, 0.49, 0.51, 0.74, 0.76, 0.99)

Look = tuple[Record, ...]  # an object without its position, then the world if there is one


@dataclass
class Stamps:
    """The atlas as tensors on one device. ``side`` is twice the reach, plus one."""

    colours: Tensor  #: ``[V, C]``; entry 0 is unused
    pixels: Tensor  #: ``[S, side, side]`` palette indices
    boxes: Tensor  #: ``[S, 4]``, relative to the pixel that holds the object's position
    runs: Tensor  #: ``[S, most, 4]``: the colour, row, start and end of each run of one colour
    table: Tensor  #: ``[looks, cells, cells]``: the stamp for a placement; -1 if not yet drawn


class Atlas:
    def __init__(self, draw: Draw, size: tuple[int, int], mode: str) -> None:
        self.draw, self.mode = draw, mode
        self.centre = min(max(size), _LARGEST) + 1
        self.canvas = Canvas((2 * self.centre + 2,) * 2, mode)
        self.looks: list[Look] = []
        self.palette = {-1: 0}
        self.reach, self.phases, self.edgy = 0, 1, False
        self._clear()

    def _clear(self) -> None:
        self.images: list[np.ndarray] = []
        self.table = np.zeros((0, self.cells, self.cells), np.int64)
        self._tensors: dict[torch.device, Stamps] = {}

    @property
    def margin(self) -> int:
        """How many lattice cells below zero an object can be and still show."""
        return (self.reach + 2) * self.phases

    @property
    def inland(self) -> int:
        """Placements below this lattice cell are drawn where they stand."""
        return self.margin * self.edgy

    @property
    def cells(self) -> int:
        return self.margin + self.inland + self.phases

    def _ink(self, look: Look, x: float, y: float, reach: int) -> np.ndarray:
        """The packed colours within ``reach`` of (x, y); -1 where untouched or off the canvas."""
        left, top = int(np.floor(x)) - reach, int(np.floor(y)) - reach
        region = np.s_[
            max(top, 0) : max(top + 2 * reach + 1, 0), max(left, 0) : max(left + 2 * reach + 1, 0)
        ]
        layers = []
        for level in (0, 255):
            self.canvas.pixels[region] = level
            self.draw(self.canvas.pen, Record(vars(look[0]) | {"position": (x, y)}), *look[1:])
            pixels = self.canvas.pixels[region]
            word = pixels.view("<u4") & 0xFFFFFF if self.mode == "RGB" else pixels
            layers.append(word[..., 0].astype(np.int32))
        dark, light = layers
        untouched = light - dark == 256 ** len(self.mode) - 1
        if not (untouched | (dark == light)).all():
            raise ValueError("Sprites cannot stamp a translucent drawing; use renderers.Pillow")
        ink = np.full((2 * reach + 1,) * 2, -1, np.int32)
        ink[len(ink) - dark.shape[0] :, len(ink) - dark.shape[1] :] = np.where(untouched, -1, dark)
        return ink

    def _survey(self, look: Look) -> tuple[int, int, bool]:
        """A look's reach and phases, and whether it changes at the edge."""
        centre = self.centre
        touched = np.argwhere(self._ink(look, centre + 0.5, centre + 0.5, centre) >= 0)
        wide = min(int(np.abs(touched - centre).max(initial=0)) + 2, centre)
        inks = {f: self._ink(look, centre + f, centre + f, wide) for f in _FRACTIONS}
        reach = max(int(np.abs(np.argwhere(i >= 0) - wide).max(initial=0)) for i in inks.values())
        steps = [b for a, b in pairwise(_FRACTIONS) if (inks[a] != inks[b]).any()]
        phases = next(
            (p for p in _PHASES if all(round(s * 100 - 1) * p % 100 == 0 for s in steps)), 0
        )
        elsewhere = self._ink(look, wide + 0.01, wide + 1.01, wide)
        if not phases or (elsewhere != inks[0.01]).any():
            raise ValueError(
                "Sprites needs a drawing that moves with 'position' in steps of whole, half or "
                "quarter pixels. Draw from int(x) and int(y), or use renderers.Pillow."
            )
        edgy = False
        for pixel, fraction in product({0, max(reach - 1, 0)}, (0.24, 0.76)):
            near = self._ink(look, pixel + fraction, pixel + fraction, wide)
            inside = np.s_[wide - pixel :, wide - pixel :]
            edgy |= bool((near[inside] != inks[fraction][inside]).any())
        return reach, phases, edgy

    def add(self, looks: list[Look]) -> None:
        before = self.reach, self.phases, self.edgy
        self.reach, self.phases, self.edgy = map(max, zip(before, *map(self._survey, looks)))
        self.looks += looks
        if before != (self.reach, self.phases, self.edgy):
            self._clear()
        fresh = range(len(self.table), len(self.looks))
        self.table = np.concatenate([self.table, np.full((len(fresh), self.cells, self.cells), -1)])
        inner = range(self.margin + self.inland, self.cells)
        self.fill(list(product(fresh, inner, inner)))

    def cell(self, lattice: Tensor) -> Tensor:
        """The table's index for a coordinate, given in lattice cells."""
        folded = torch.where(lattice < self.inland, lattice, self.inland + lattice % self.phases)
        return (folded + self.margin).clamp(min=0)

    def fill(self, placements: list[tuple[int, int, int]]) -> None:
        """Draw these entries of the table."""
        for look, column, row in placements:
            x, y = (
                (cell - self.margin + 0.5) / self.phases
                + self.centre * (cell >= self.cells - self.phases)
                for cell in (column, row)
            )
            packed, where = np.unique(
                self._ink(self.looks[look], x, y, self.reach), return_inverse=True
            )
            indices = [self.palette.setdefault(word, len(self.palette)) for word in packed.tolist()]
            self.table[look, column, row] = len(self.images)
            self.images.append(np.array(indices, np.int16)[where])

    def on(self, device: torch.device) -> Stamps:
        """The tensors, extended by whatever was drawn since they were last asked for."""
        known = self._tensors.get(device)
        done = len(known.pixels) if known else 0
        if known and done == len(self.images):
            return known
        pixels = np.stack(self.images[done:])
        colours = (np.array(list(self.palette))[:, None] >> 8 * np.arange(len(self.mode))) & 255
        touched = np.stack([(pixels > 0).any(1), (pixels > 0).any(2)], 1)
        boxes = touched.argmax(2) - self.reach, self.reach + 1 - touched[..., ::-1].argmax(2)
        arrays = colours, pixels, np.hstack(boxes), _runs(pixels), self.table
        stamps = Stamps(*(torch.from_numpy(array).to(device) for array in arrays))
        stamps.colours = stamps.colours.float() / 255
        if known:
            most = max(known.runs.shape[1], stamps.runs.shape[1])
            runs = [
                functional.pad(s.runs, (0, 0, 0, most - s.runs.shape[1])) for s in (known, stamps)
            ]
            stamps.runs = torch.cat(runs)
            stamps.pixels = torch.cat([known.pixels, stamps.pixels])
            stamps.boxes = torch.cat([known.boxes, stamps.boxes])
        self._tensors[device] = stamps
        return stamps


def _runs(pixels: np.ndarray) -> np.ndarray:
    padded = np.pad(pixels, ((0, 0), (0, 0), (1, 1)))
    stamp, row, start = np.nonzero((pixels > 0) & (pixels != padded[..., :-2]))
    end = np.nonzero((pixels > 0) & (pixels != padded[..., 2:]))[2] + 1
    rank = np.arange(len(stamp)) - np.searchsorted(stamp, stamp)
    runs = np.zeros((len(pixels), rank.max(initial=0) + 1, 4), np.int64)
    runs[stamp, rank] = np.stack([pixels[stamp, row, start], row, start, end], 1)
    return runs
