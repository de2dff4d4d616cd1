"""Analysis by synthesis for one blob: which sprites, where, and in what order, would paint it?

Sprites are added greedily and then each is refitted with the others held still. This is what
separates entities that touch or cross, even when they look exactly alike.
"""

import numpy as np
from scipy import ndimage

from guides.agents import kernels
from guides.agents.kernels import Pixels
from guides.agents.sprites import SAME, SIMILAR, Blob, Piece, Sprite

MOST_PIECES = 10
_WORTH = 0.04  # a piece must explain this share of what it would explain if it stood alone


class Collage:
    """Pieces in a blob's window, from back to front, and the residual that they leave."""

    def __init__(self, blob: Blob, pieces: list[Piece]) -> None:
        self.blob, self.pieces = blob, pieces
        self.picture = _painted(blob.backdrop, pieces)
        if blob.front is not None:
            self.picture = blob.front[..., :3] + (1 - blob.front[..., 3:]) * self.picture
        self.left = kernels.blur(blob.target - self.picture)
        self.cost, self.worst = kernels.sizes(self.left)

    @property
    def overlap(self) -> float:
        """The pieces' total area over the blob's: above 1 when parts of them are hidden."""
        return sum(piece.sprite.area for piece in self.pieces) / self.blob.whole.sprite.area

    def matches(self, share: float) -> bool:
        return self.worst < self.blob.tolerance(share)

    def without(self, index: int) -> "Collage":
        return Collage(self.blob, self.pieces[:index] + self.pieces[index + 1 :])

    def completed(self, sprites: list[Sprite]) -> "Collage":
        """Add pieces for as long as each is worth having."""
        collage = self
        while len(collage.pieces) < MOST_PIECES and not collage.matches(SAME):
            larger = collage._extended(sprites)
            if larger is collage:
                break
            collage = larger
        return collage.pruned()

    def reconsidered(self, sprites: list[Sprite]) -> "Collage":
        """Try another sprite in each piece's stead, since an early choice was made half blind."""
        collage = self
        for index in range(len(self.pieces)):
            if collage.matches(SAME):
                break
            old = collage.pieces[index]
            rest = collage.without(index)
            options = [old._replace(sprite=s) for s in sprites if s.resembles(old.sprite)]
            if len(options) > 1:
                collage = min(collage, rest._inserted(index, options), key=lambda each: each.cost)
        for piece in collage.pieces:
            if len(collage.pieces) > 1 and piece in collage.pieces and not collage.matches(SIMILAR):
                other = collage.without(collage.pieces.index(piece))._extended(sprites)
                collage = min(collage, other, key=lambda each: each.cost)
        return collage.pruned()

    def pruned(self) -> "Collage":
        collage = self
        for index in reversed(range(len(self.pieces))):
            smaller = collage.without(index)
            if smaller.cost - collage.cost < self._worth(collage.pieces[index]):
                collage = smaller.polished() if smaller.pieces else smaller
        return collage

    def polished(self) -> "Collage":
        """Refit the place of every piece in turn, until that stops helping."""
        collage = self
        for _ in range(4):
            pieces = collage.pieces[:]
            for index, piece in enumerate(pieces):
                layers = self._layers(pieces[:index], pieces[index + 1 :])
                pieces[index] = _refined(layers, piece)[1]
            before, collage = collage.cost, Collage(self.blob, pieces)
            if collage.cost > 0.8 * before or len(pieces) == 1 or collage.matches(SAME / 2):
                break
        return collage

    def split(self) -> list[Piece]:
        """The sound pieces and new ones beside them, if that is much the better account."""
        sound = self.sound()
        leftovers = sound._leftovers() if sound.pieces else []
        pieces = sound.pieces + leftovers
        return pieces if leftovers and Collage(self.blob, pieces).cost < self.cost / 2 else []

    def sound(self) -> "Collage":
        """Only the pieces beneath which the residual is small."""
        wrong = kernels.magnitude(self.left) > self.blob.tolerance(SAME)
        kept = []
        for piece in self.pieces:
            alpha = _painted(self.blob.clear, [piece])[..., 3]
            if (alpha * wrong).sum() < 0.1 * piece.sprite.area:
                kept.append(piece)
        return Collage(self.blob, kept)

    def _leftovers(self) -> list[Piece]:
        """New sprites for whatever stands out beside the pieces, rather than on them."""
        strength, found = kernels.magnitude(self.left), []
        labels, count = ndimage.label((strength > self.blob.tolerance(SAME)) & self.blob.mask)
        for label in range(1, count + 1):
            mask = labels == label
            if mask.sum() >= 12 and strength[mask].max() > self.blob.tolerance(SIMILAR):
                new = self.blob.cut(self.picture, mask)
                gaps = [
                    abs(np.subtract(new[1:], old[1:])) - old.sprite.extent for old in self.pieces
                ]
                if all(gap.max() > 1.5 for gap in gaps):
                    found.append(new)
        return found

    def _worth(self, piece: Piece) -> float:
        alone = kernels.blur(_painted(self.blob.backdrop, [piece]) - self.blob.backdrop)
        return max(_WORTH * kernels.sizes(alone)[0], 12 * self.blob.noise**2)

    def _layers(self, below: list[Piece], above: list[Piece]) -> tuple[Pixels, Pixels, Pixels]:
        blob, cover = self.blob, _painted(self.blob.clear, above)
        if blob.front is not None:
            cover = blob.front + (1 - blob.front[..., 3:]) * cover
        return blob.target, _painted(blob.backdrop, below), cover

    def _inserted(self, depth: int, options: list[Piece]) -> "Collage":
        below, above = self.pieces[:depth], self.pieces[depth:]
        layers = self._layers(below, above)
        if len(options) > 3:
            options = sorted(options, key=lambda each: _cost(layers, each))[:3]
        _, piece = min((_refined(layers, each) for each in options), key=lambda pair: pair[0])
        return Collage(self.blob, [*below, piece, *above])

    def _extended(self, sprites: list[Sprite]) -> "Collage":
        """With the best piece added at the back or the front; itself if none is worth adding."""
        found = []
        wrong = kernels.magnitude(self.left) > max(self.worst / 3, self.blob.noise)
        wanted = self.blob.solid
        if self.pieces:
            wanted = wanted & (ndimage.maximum_filter(wrong, 7) | ~self.blob.mask)
        if self.blob.front is not None:
            wanted = ndimage.maximum_filter(wanted, 7)
        for depth in {0, len(self.pieces)}:
            layers = self._layers(self.pieces[:depth], self.pieces[depth:])
            for sprite in sprites:
                gain, x, y = kernels.scan(*layers, sprite.pixels, wanted)
                found.append((gain, depth, Piece(sprite, x + sprite.x, y + sprite.y)))
        found.sort(key=lambda each: -each[0])
        promising = [each for each in found[:3] if each[0] >= 0.7 * found[0][0] - 0.5]
        options = [(self._inserted(depth, [piece]), piece) for _, depth, piece in promising]
        if not options:
            return self
        best, piece = min(options, key=lambda pair: pair[0].cost)
        best = best.polished() if self.pieces else best
        return best if self.cost - best.cost > self._worth(piece) else self


def _painted(canvas: Pixels, pieces: list[Piece]) -> Pixels:
    canvas = canvas.copy() if pieces else canvas
    for sprite, x, y in pieces:
        kernels.paint(canvas, sprite.pixels, x - sprite.x, y - sprite.y)
    return canvas


def _cost(layers: tuple[Pixels, Pixels, Pixels], piece: Piece) -> float:
    sprite, x, y = piece
    return kernels.sizes(kernels.residual(*layers, sprite.pixels, x - sprite.x, y - sprite.y))[0]


def _refined(layers: tuple[Pixels, Pixels, Pixels], piece: Piece) -> tuple[float, Piece]:
    sprite, x, y = piece
    cost, x, y = kernels.refine(*layers, sprite.pixels, x - sprite.x, y - sprite.y)
    return cost, Piece(sprite, x + sprite.x, y + sprite.y)


def compose(blob: Blob, sprites: list[Sprite], earlier: list[Piece]) -> Collage:
    """The best collage found. ``earlier`` are the last frame's pieces, which are tried first."""
    collage = Collage(blob, [piece for piece in earlier if blob.holds(piece)])
    if collage.pieces:
        collage = collage.polished()
    if earlier and not collage.matches(SIMILAR):
        collage = collage.sound().completed(list(dict.fromkeys(piece.sprite for piece in earlier)))
    else:
        collage = collage.pruned()
    if collage.matches(SAME):
        return collage
    sprites = _plausible(blob, sprites)
    collage = collage.reconsidered(sprites)
    if collage.matches(SIMILAR) and collage.overlap < 0.9:  # something faint is left over
        collage = collage.completed(sprites)
    if not collage.matches(SIMILAR):
        afresh = Collage(blob, []).completed(sprites).reconsidered(sprites).completed(sprites)
        collage = min(collage, afresh, key=lambda each: each.cost)
    return collage


def _plausible(blob: Blob, sprites: list[Sprite], most: int = 24) -> list[Sprite]:
    """The sprites that are small enough, and whose colour comes nearest to one in the blob."""
    room = blob.mask.sum() if blob.front is None and not blob.clipped else blob.mask.size
    fitting = [sprite for sprite in sprites if sprite.area < room]
    if not fitting:
        return []
    colours = np.array([sprite.colour for sprite in fitting])
    gaps = abs(kernels.blur(blob.target)[blob.mask][:, None] - colours).max(-1).min(0)
    return [fitting[index] for index in gaps.argsort(kind="stable")[:most] if gaps[index] < 0.6]
