"""A frame's entities, as sprites at places. Nothing here knows which entity is which."""

import pyro
import pyro.distributions as dist
import torch
from torch import nn

from guides.agents import kernels
from guides.agents.collage import Collage, compose
from guides.agents.sprites import LARGEST, SAME, SIMILAR, Blob, Piece, Sprite
from guides.agents.stage import MOST_SPRITES, Stage
from programs.agents.picture import Stills
from programs.agents.tracks import MOST_ENTITIES
from renderers.files.videos import Frame


class Detector:
    """Explains one frame after another, and learns the sprites that the stage did not have."""

    def __init__(self, stage: Stage) -> None:
        self.stage = stage
        self.sprites = stage.sprites[:]  # the most recently seen first
        self.earlier: list[tuple[Blob, list[Piece]]] = []

    def __call__(self, frame: Frame) -> list[Piece]:
        blobs = self.stage.blobs(frame)[:MOST_ENTITIES]
        self.earlier = [self._unchanged(blob) or (blob, self._explained(blob)) for blob in blobs]
        pieces = [piece for _, each in self.earlier for piece in each][:MOST_ENTITIES]
        recent = dict.fromkeys([piece.sprite for piece in pieces] + self.sprites)
        self.sprites = [s for n, s in enumerate(recent) if n < MOST_SPRITES // 2 or s.kind]
        return pieces

    @property
    def originals(self) -> list[Sprite]:
        return list(dict.fromkeys(sprite.original or sprite for sprite in self.sprites))

    def _unchanged(self, blob: Blob) -> tuple[Blob, list[Piece]] | None:
        for old, pieces in self.earlier:
            placed = (old.left, old.top, old.mask.shape) == (blob.left, blob.top, blob.mask.shape)
            if placed and kernels.sizes(old.target - blob.target)[1] < blob.noise:
                return old, pieces
        return None

    def _explained(self, blob: Blob) -> list[Piece]:
        nearest, worst = blob.closest(self.sprites, new=4)
        # A faint neighbour adds little to the residual, so it is looked for whenever area is added.
        original = nearest and (nearest.original or nearest)
        grown = original is None or blob.whole.sprite.area > 1.1 * original.area
        similar = not grown and worst < blob.tolerance(SIMILAR)
        if nearest is not None and worst < blob.tolerance(SAME):
            pieces = [blob.whole._replace(sprite=nearest)]
        elif behind := self._behind_walls(blob):
            blob, pieces = behind.blob, behind.pieces
        elif similar:
            blob.whole.sprite.original = original
            pieces = self._new(blob)
        else:
            pieces = self._several(blob) or self._new(blob)
        return [piece.shifted(blob.left, blob.top) for piece in pieces]

    def _behind_walls(self, blob: Blob) -> Collage | None:
        wider = self.stage.behind_walls(blob)
        if wider is None:
            return None
        collage = compose(wider, self.originals, self._nearby(wider))
        return collage if collage.matches(SIMILAR) and collage.overlap > 1.1 else None

    def _several(self, blob: Blob) -> list[Piece]:
        """The blob as more than one entity, or as part of one; nothing if that is far-fetched."""
        nearby = self._nearby(blob)
        collage = compose(blob, self.originals, nearby)
        count = len(collage.pieces)
        # A heap of sprites can imitate anything, so one needs a close fit or a history.
        credible = count > (not blob.clipped) and (collage.overlap < 1.25 or count <= len(nearby))
        if collage.matches(SIMILAR if credible else SAME):
            return collage.pieces
        if pieces := collage.split():
            return pieces
        roughly = credible and count > 1 and collage.cost < 0.15 * Collage(blob, []).cost
        return collage.pieces if roughly else []

    @staticmethod
    def _new(blob: Blob) -> list[Piece]:
        return [blob.whole] if max(blob.mask.shape) <= LARGEST else []

    def _nearby(self, blob: Blob) -> list[Piece]:
        """The last frame's pieces that were in the blob's window or at its edge."""
        height, width = blob.mask.shape
        return [
            Piece(piece.sprite.original or piece.sprite, piece.x - blob.left, piece.y - blob.top)
            for _, pieces in self.earlier
            for piece in pieces
            if abs(piece.x - blob.left - width / 2) < width / 2 + 2 * piece.sprite.extent[0]
            and abs(piece.y - blob.top - height / 2) < height / 2 + 2 * piece.sprite.extent[1]
        ]


class Placement(nn.Module):
    """The guide of :class:`programs.agents.picture.Picture`: Normal, about the detections."""

    def __init__(self) -> None:
        super().__init__()
        self.log_scale = nn.Parameter(torch.tensor(-3.0))

    def forward(self, stills: Stills) -> None:
        near = dist.Normal(stills.position, self.log_scale.exp())
        with pyro.plate("frames", len(stills.kind)):
            pyro.sample("position", near.mask(stills.kind[..., None] > 0).to_event(2))
