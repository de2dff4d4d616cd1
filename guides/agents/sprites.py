"""Blobs of foreground, and the sprites that are cut from them."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from guides.agents import kernels
from guides.agents.kernels import Pixels

LARGEST = 48  #: the longest side of a sprite, in pixels
FAINTEST = 0.05  #: the least difference from the backdrop that is foreground

SAME, SIMILAR = 0.12, 0.3  # the worst residual of a match, as a share of the blob's contrast
_MARGIN = 1


@dataclass(eq=False)
class Sprite:
    """One look of one entity. Those that were common in training have a ``kind`` from 1."""

    pixels: Pixels  #: ``[height, width, 4]``, premultiplied
    kind: int = 0
    #: The sprite that this one is a slight variant of. Variants of variants would drift.
    original: "Sprite | None" = None

    def __post_init__(self) -> None:
        self.area, self.x, self.y, xx, yy, *self.colour = kernels.moments(self.pixels)
        #: Half the sides of the box that has the same second moments.
        self.extent = math.sqrt(3 * xx + 0.25), math.sqrt(3 * yy + 0.25)

    def resembles(self, other: "Sprite") -> bool:
        return 0.7 < self.area / other.area < 1 / 0.7 and math.dist(self.colour, other.colour) < 0.3


class Piece(NamedTuple):
    """A sprite with its centroid at ``(x, y)``."""

    sprite: Sprite
    x: float
    y: float

    def shifted(self, x: float, y: float) -> "Piece":
        return Piece(self.sprite, self.x + x, self.y + y)


@dataclass(eq=False)
class Blob:
    """A connected patch of foreground, in a window from which all other foreground is erased."""

    left: int
    top: int
    target: Pixels
    backdrop: Pixels
    mask: NDArray[np.bool_]
    contrast: float  #: its largest blurred difference from the backdrop
    noise: float
    clipped: bool  #: whether it reaches the frame's edge
    front: Pixels | None = None  #: RGBA scenery that stands in front of every entity

    @cached_property
    def whole(self) -> Piece:
        """The blob as a single new sprite."""
        return self.cut(self.backdrop, self.mask)

    @cached_property
    def clear(self) -> Pixels:
        return np.zeros((*self.mask.shape, 4), np.float32)

    @cached_property
    def solid(self) -> NDArray[np.bool_]:
        """The mask with its holes filled, since a ring's centre lies in one."""
        outside, _ = ndimage.label(~self.mask)
        rim = np.concatenate([outside[0], outside[-1], outside[:, 0], outside[:, -1]])
        enclosed = np.bincount(rim, minlength=outside.max() + 1) == 0
        return self.mask | enclosed[outside]

    def holds(self, piece: Piece) -> bool:
        row, column = round(piece.y), round(piece.x)
        inside = 0 <= row < len(self.mask) and 0 <= column < len(self.mask.T)
        return inside and bool(
            self.mask[row, column] or self.front is not None or self.solid[row, column]
        )

    def tolerance(self, share: float) -> float:
        return max(share * self.contrast, self.noise)

    def cut(self, under: Pixels, mask: NDArray[np.bool_]) -> Piece:
        """The sprite that turns ``under`` into the target within ``mask``."""
        pixels, left, top = kernels.cut(self.target, under, mask, self.noise)
        sprite = Sprite(pixels)
        return Piece(sprite, left + sprite.x, top + sprite.y)

    def closest(self, sprites: list[Sprite], new: int = -1) -> tuple[Sprite | None, float]:
        """The sprite most like the whole blob, and the worst residual that it leaves.

        Of those with no kind, only the first ``new`` candidates are tried: noise makes many.
        """
        (own, x, y), best, least = self.whole, None, np.inf
        for sprite in sprites:
            if not (new or sprite.kind) or not own.resembles(sprite):
                continue
            new -= not sprite.kind
            left = kernels.residual(
                self.target, self.backdrop, self.clear, sprite.pixels, x - sprite.x, y - sprite.y
            )
            _, worst = kernels.sizes(left)
            if worst < least:
                best, least = sprite, worst
            if worst < self.tolerance(SAME) / 2:
                break
        return best, least


def to_pixels(frame: NDArray[np.uint8]) -> Pixels:
    return np.multiply(frame, 1 / 255, dtype=np.float32, order="C")


def contrast(image: Pixels, backdrop: Pixels) -> Pixels:
    return kernels.magnitude(kernels.blur(image - backdrop))


def regions(strength: Pixels, noise: float) -> tuple[NDArray[np.int32], list[tuple[slice, slice]]]:
    """Label what stands out from the noise; the box of label ``n`` is entry ``n - 1``."""
    labels, _ = ndimage.label(strength > noise)
    return labels, ndimage.find_objects(labels)


def longest_side(box: tuple[slice, slice]) -> int:
    return max(side.stop - side.start for side in box)


def find_blobs(image: Pixels, backdrop: Pixels, noise: float) -> list[Blob]:
    """The blobs whose peak is twice the noise, strongest first."""
    strength = contrast(image, backdrop)
    labels, boxes = regions(strength, noise)
    blobs = []
    for label, (rows, columns) in enumerate(boxes, 1):
        if longest_side((rows, columns)) > 2 * LARGEST:
            continue
        peak = float(strength[rows, columns].max(where=labels[rows, columns] == label, initial=0))
        if peak >= 2 * noise:
            top, left = max(rows.start - _MARGIN, 0), max(columns.start - _MARGIN, 0)
            box = top, rows.stop + _MARGIN, left, columns.stop + _MARGIN
            target, under, mask = kernels.isolate(image, backdrop, labels, label, box)
            room = rows.start, columns.start, len(labels) - rows.stop, len(labels.T) - columns.stop
            blobs.append(Blob(left, top, target, under, mask, peak, noise, clipped=0 in room))
    return sorted(blobs, key=lambda blob: -blob.contrast)
