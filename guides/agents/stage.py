"""What a fixed camera always sees: an empty backdrop, its noise, and the sprites that recur.

The median of many frames still holds whatever stood still, and goals usually do. Walls, grids,
stripes and gradients repeat from row to row, whereas entities do not, so a median over like rows
lifts them off. A backdrop that many clips share is found once, and recognised from one frame.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from guides.agents import kernels
from guides.agents.collage import compose
from guides.agents.kernels import Pixels
from guides.agents.sprites import (
    FAINTEST,
    LARGEST,
    SAME,
    SIMILAR,
    Blob,
    Sprite,
    contrast,
    find_blobs,
    longest_side,
    regions,
    to_pixels,
)
from renderers.files.videos import Frame

MOST_SPRITES = 128
_MOST_FIXTURES = 16


@dataclass(eq=False)
class Stage:
    backdrop: Pixels
    noise: float = FAINTEST
    sprites: list[Sprite] = field(default_factory=list)

    def blobs(self, frame: Frame) -> list[Blob]:
        return find_blobs(to_pixels(frame), self.backdrop, self.noise)

    def specimens(self, frames: Sequence[Frame], most: int) -> Iterator[Blob]:
        """The blobs of a few of the frames, but for those that a screen may have cut."""
        for frame in frames[:: -(-len(frames) // most)]:
            yield from (blob for blob in self.blobs(frame) if self.behind_walls(blob) is None)

    @cached_property
    def walls(self) -> NDArray[np.bool_]:
        """Where the backdrop is unlike the floor, which is its usual colour away from the edges."""
        height, width, _ = self.backdrop.shape
        middle = self.backdrop[height // 6 : -(height // 6), width // 6 : -(width // 6)]
        floor: Pixels = np.median(middle, (0, 1)).astype(np.float32)
        return kernels.magnitude(self.backdrop - floor) > 0.2

    @cached_property
    def slope(self) -> Pixels:
        """``[height, width, 2]``: the (x, y) direction of nearby walls, longer for nearer ones."""
        walls, reach = self.walls.astype(np.float32), max(self.walls.shape) / 16
        orders = (0, 1), (1, 0)
        slopes = [ndimage.gaussian_filter(walls, reach, each, mode="nearest") for each in orders]
        return np.stack(slopes, -1) * np.float32(4 * reach)

    def slope_at(self, places: NDArray[np.floating]) -> Pixels:
        x, y = np.moveaxis(places.round().astype(int), -1, 0)
        return self.slope[y.clip(0, len(self.walls) - 1), x.clip(0, len(self.walls.T) - 1)]

    @cached_property
    def screens(self) -> NDArray[np.bool_]:
        """The walls with floor on both sides, and thick enough for an entity to pass behind."""
        solid = ndimage.binary_opening(self.walls, np.ones((3, 3), bool))
        between = [
            np.logical_or.accumulate(~self.walls, axis)
            & np.flip(np.logical_or.accumulate(np.flip(~self.walls, axis), axis), axis)
            for axis in (0, 1)
        ]
        edges = ndimage.morphological_gradient(self.backdrop, (3, 3, 1)).max(-1) > 0.15
        rim = solid & ndimage.binary_dilation(~solid)
        sharp = rim.any() and edges[rim].mean() > 0.7
        return solid & (between[0] | between[1]) & sharp

    def behind_walls(self, blob: Blob) -> Blob | None:
        """The blob in a wider window with the screens in front, if it ends where one begins."""
        height, width = blob.mask.shape
        near = self.screens[blob.top : blob.top + height, blob.left : blob.left + width]
        if not (near & blob.mask).any():
            return None
        top, left = max(blob.top - 4, 0), max(blob.left - 4, 0)
        window = slice(top, blob.top + height + 4), slice(left, blob.left + width + 4)
        backdrop, alpha = self.backdrop[window].copy(), self.screens[window][..., None]
        target, mask = backdrop.copy(), np.zeros(alpha.shape[:2], bool)
        row, column = blob.top - top, blob.left - left
        inner = slice(row, row + height), slice(column, column + width)
        target[inner], mask[inner] = blob.target, blob.mask
        front = np.concatenate([backdrop * alpha, alpha], -1, dtype=np.float32)
        return replace(
            blob, left=left, top=top, target=target, backdrop=backdrop, mask=mask, front=front
        )


def survey(frames: Sequence[Frame], shared: Stage | None = None, learn: bool = True) -> Stage:
    """The stage of one clip, from some of its frames and from what other clips have shown."""
    plate = to_pixels(np.median(np.stack(frames), 0))
    noise = _noise(frames, plate)
    usual = None
    if shared is not None and shared.backdrop.shape == plate.shape:
        difference = contrast(plate, shared.backdrop)
        if np.mean(difference > noise) < 0.3 and np.median(difference) < noise / 2:
            usual = shared.backdrop
    stage = Stage(_emptied(plate, usual, noise), noise, shared.sprites[:] if shared else [])
    if learn and len(frames) > 1:
        stage.sprites += recurring(stage.specimens(frames, 10), stage.sprites)
    return stage


def common_ground(frames: Sequence[Frame]) -> Stage:
    """The backdrop that frames from many clips share, as yet with no sprites."""
    return Stage(_emptied(to_pixels(np.median(np.stack(frames), 0)), None, FAINTEST))


def recurring(blobs: Iterable[Blob], known: Sequence[Sprite] = (), least: int = 2) -> list[Sprite]:
    """The new sprites that are seen ``least`` times, leaving out those made of smaller ones."""
    counts, first, seen = Counter[Sprite](), {}, list(known)
    for blob in blobs:
        if max(blob.mask.shape) > LARGEST:
            continue
        sprite, worst = blob.closest(seen)
        if sprite is None or worst >= blob.tolerance(SAME):
            sprite = blob.whole.sprite
            first[sprite] = blob
        else:
            seen.remove(sprite)
        seen = [sprite, *seen[: 2 * MOST_SPRITES]]
        counts[sprite] += 1
    common = [s for s, n in counts.most_common() if n >= least and s in first][: 2 * MOST_SPRITES]
    for order in (lambda sprite: -counts[sprite]), (lambda sprite: sprite.area):
        kept: list[Sprite] = []
        for sprite in sorted(common, key=order):
            # A rare sprite may be a fragment, and must not break up the whole that it came from.
            parts = [*known, *(part for part in kept if 8 * counts[part] >= counts[sprite])]
            if not _is_compound(first[sprite], parts):
                kept.append(sprite)
        common = kept
    return sorted(common, key=lambda sprite: -counts[sprite])[:MOST_SPRITES]


def _is_compound(blob: Blob, parts: list[Sprite]) -> bool:
    """Small discs can roughly fill a larger one, so parts of one colour must fit it closely."""
    collage = compose(
        blob, [part for part in parts if part.area < 1.1 * blob.whole.sprite.area], []
    )
    if not collage.matches(SIMILAR) and collage.split():
        return True
    if len(collage.pieces) < 2:
        return False
    mixed = np.ptp([piece.sprite.colour for piece in collage.pieces], axis=0).max() > 0.2
    return collage.matches(SIMILAR if mixed and collage.overlap < 1.25 else SAME)


def _noise(frames: Sequence[Frame], plate: Pixels) -> float:
    """The contrast that compression or a sensor reaches where nothing is passing."""
    levels = []
    for frame in frames[:: -(-len(frames) // 6)]:
        strength = contrast(to_pixels(frame), plate)
        passing = strength > max(0.35 * strength.max(), 5 * np.median(strength))
        quiet = strength[~ndimage.maximum_filter(passing, 7)]
        levels.append(np.quantile(quiet, 0.9) if quiet.size else 0.0)
    return max(FAINTEST, 2.5 * float(np.median(levels)))


def _emptied(plate: Pixels, usual: Pixels | None, noise: float) -> Pixels:
    """The plate with its fixtures, the small things that stand out, painted over."""
    plain = _consensus(plate) if usual is None else usual
    strength = contrast(plate, plain)
    level = max(noise, 2 * float(np.median(strength)))
    labels, boxes = regions(strength, level)
    peaks = {
        label: strength[box][labels[box] == label].max()
        for label, box in enumerate(boxes, 1)
        if longest_side(box) <= LARGEST
    }
    strongest = sorted(peaks, key=lambda label: -peaks[label])[:_MOST_FIXTURES]
    least = max(2 * noise, 1.7 * level)
    chosen = [label for label in strongest if peaks[label] > least]
    if usual is None and chosen:  # a gap in a wall stands out too, but has no outline of its own
        outline = ndimage.morphological_gradient(plate, (5, 5, 1)).max(-1) > level
        rims = np.where(ndimage.minimum_filter(labels, 3) > 0, 0, labels)
        chosen = [label for label in chosen if outline[rims == label].mean() > 0.7]
    fixtures = np.isin(labels, chosen)
    return np.where(ndimage.maximum_filter(fixtures, 3)[..., None], plain, plate)


def _consensus(image: Pixels) -> Pixels:
    """Each row as the median of the rows that are mostly like it, or of all if few are."""
    coarse = image[:, :: -(-image.shape[1] // 64)]
    levels = np.median(coarse, 1, keepdims=True)
    detail, rows = image - levels, np.arange(len(image))
    medians: dict[bytes, Pixels] = {}
    plain = np.empty_like(image)
    for row in rows:
        alike = np.flatnonzero((kernels.magnitude(coarse - coarse[row]) > 0.1).mean(1) < 0.4)
        alike = alike if np.ptp(alike) > len(image) / 3 else rows
        key = alike.tobytes()
        if key not in medians:
            medians[key] = np.median(detail[alike[:: -(-len(alike) // 40)]], 0)
        plain[row] = levels[row] + medians[key]
    return plain + np.median(image - plain, 1, keepdims=True)
