"""From clips to tracks. It learns a working size, a usual backdrop and an album of looks."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from weakref import WeakKeyDictionary

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from guides.agents import camera, kernels
from guides.agents.detection import Detector
from guides.agents.hindsight import revised
from guides.agents.sprites import Sprite, to_pixels
from guides.agents.stage import Stage, common_ground, recurring, survey
from guides.agents.tracking import SEEN, Trail, follow
from programs.agents.picture import Stills
from programs.agents.tracks import Tracks
from renderers.files.videos import Clip, Frame, Size, sample_evenly

MOST_CELLS = 20_000_000  #: frames × entities in one clip
_SURVEYED = 48  # frames of a clip from which its backdrop is found
_MOST_LOOKS = 512
_ALIKE = 0.2  # the worst residual between two sprites of one kind, as a share of their contrast


@dataclass
class Sighting:
    """One clip as slots, with all that it takes to draw them again."""

    tracks: Tracks
    looks: Tensor  #: ``[frames, entities]``, into ``sprites``
    sprites: list[Sprite]
    stage: Stage
    source: Size  #: of the user's frames

    @property
    def size(self) -> Size:
        return self.stage.backdrop.shape[1], self.stage.backdrop.shape[0]

    def to_source(self, position: Tensor) -> Tensor:
        """Positions in the pixels of the user's file."""
        return (position + 0.5) * position.new_tensor(np.divide(self.source, self.size)) - 0.5


@dataclass
class Perception:
    size: Size
    stage: Stage

    @classmethod
    def fit(cls, clips: Sequence[Clip]) -> "Perception":
        """Find what these clips have in common, from some frames of up to 300 of them."""
        clips = clips[:: -(-len(clips) // 300)]
        size = camera.working_size(clips[:: -(-len(clips) // 6)])
        most = max(6, _SURVEYED // len(clips))
        clips = [clip for clip in clips if camera.fitted(clip.size, size) == size]
        samples = [sample_evenly(clip.resized(size), 2 * most) for clip in clips]
        every = [frame for frames in samples for frame in frames]
        ground = common_ground(every[:: -(-len(every) // 150)])
        stages = [survey(frames, ground, learn=False) for frames in samples]
        blobs = [b for stage, frames in zip(stages, samples) for b in stage.specimens(frames, most)]
        ground.sprites = recurring(blobs, least=max(2, len(blobs) // 2500))
        for kind, sprite in enumerate(ground.sprites, 1):
            sprite.kind = kind
        return cls(size, ground)

    def see(self, clip: Clip, *, causal: bool = False) -> Sighting:
        """Track a clip, or raise a ValueError that says why that cannot be done.

        Args:
            causal: Let nothing in a frame's slots depend on later frames. Otherwise the whole clip
                is used to find the backdrop, to tell twins apart and to bridge occlusions.
        """
        source = clip.size
        size = camera.fitted(source, self.size)
        opening: list[Frame] = list(islice(clip.resized(size), 2 * _SURVEYED))
        whole = len(opening) < 2 * _SURVEYED  # a short clip is decoded only once
        frames = opening[:1]
        if not causal:
            frames = sample_evenly(opening if whole else clip.resized(size), _SURVEYED)
            camera.check(clip.name, frames)
        stage, album = survey(frames, self.stage), _Album(self.stage.sprites)
        trails, count = follow(opening if whole else clip.resized(size), stage, album.index)
        if not causal:
            trails = revised(trails, count)
        if count * len(trails) > MOST_CELLS:
            raise ValueError(
                f"{clip.name}: {count:,} frames × {len(trails):,} entities is over the limit of "
                f"{MOST_CELLS:,}; cut it into shorter clips"
            )
        tracks, looks = _tabulate(trails, count, stage, album)
        if not causal:
            camera.check_tracks(clip.name, tracks)
        return Sighting(tracks, looks, album.sprites, stage, source)

    def stills(self, clips: Sequence[Clip], most: int = 64) -> Stills | None:
        """Frames in which every entity has a known look, or None if there are none."""
        rows, clips = [], clips[:: -(-len(clips) // (most // 4))]
        for clip in (each for each in clips if camera.fitted(each.size, self.size) == self.size):
            frames = sample_evenly(clip.resized(self.size), max(8, most // len(clips)))
            stage = survey(frames, self.stage, learn=False)
            for frame in frames:
                pieces = Detector(stage)(frame)
                if pieces and all(piece.sprite.kind for piece in pieces):
                    slots = torch.tensor([(sprite.kind, x, y) for sprite, x, y in pieces]).float()
                    rows.append((to_pixels(frame), stage.backdrop, slots))
        if not rows:
            return None
        images, backdrops, found = zip(*rows)
        planes = (torch.from_numpy(np.stack(each)).movedim(-1, 1) for each in (images, backdrops))
        slots = torch.nn.utils.rnn.pad_sequence(list(found), batch_first=True)
        return Stills(next(planes), next(planes), slots[..., 0].long(), slots[..., 1:])

    def tensors(self) -> dict[str, Tensor]:
        sprites = {f"sprite/{sprite.kind}": sprite.pixels for sprite in self.stage.sprites}
        arrays = {"backdrop": self.stage.backdrop, **sprites}
        return {name: torch.from_numpy(array) for name, array in arrays.items()}

    @classmethod
    def from_tensors(cls, tensors: dict[str, Tensor]) -> "Perception":
        kinds = range(1, 1 + sum(name.startswith("sprite/") for name in tensors))
        sprites = [Sprite(tensors[f"sprite/{kind}"].numpy(), kind) for kind in kinds]
        height, width, _ = tensors["backdrop"].shape
        return cls((width, height), Stage(tensors["backdrop"].numpy(), sprites=sprites))

    def album(self) -> Tensor:
        """The known sprites as glimpses, by kind. That of kind 0, the unknown, is blank."""
        known = glimpses(self.stage.sprites)
        return torch.cat([known.new_zeros(1, *known.shape[1:]), known])


def glimpses(sprites: Sequence[Sprite]) -> Tensor:
    """``[sprites, 4, side, side]``: premultiplied RGBA, with each centroid in the middle."""
    half = max((max(sprite.pixels.shape[:2]) * 2 // 3 + 1 for sprite in sprites), default=1)
    canvases = np.zeros((len(sprites), 2 * half + 1, 2 * half + 1, 4), np.float32)
    for canvas, sprite in zip(canvases, sprites):
        kernels.paint(canvas, sprite.pixels, half - sprite.x, half - sprite.y)
    return torch.from_numpy(canvases).permute(0, 3, 1, 2)


class _Album:
    """The looks of one clip: first those from training, then a bounded number of new ones."""

    def __init__(self, known: list[Sprite]) -> None:
        self.known, self.sprites = known, known[:]
        self.kinds = [sprite.kind for sprite in known]
        self.indices = WeakKeyDictionary({sprite: index for index, sprite in enumerate(known)})

    def index(self, sprite: Sprite) -> int:
        if sprite not in self.indices:
            if len(self.sprites) < _MOST_LOOKS:
                self.indices[sprite] = len(self.sprites)
                self.sprites.append(sprite)
                self.kinds.append(self._kind(sprite))
            else:
                mine = np.array([np.log(sprite.area), *sprite.colour])
                gaps = [abs(mine - [np.log(s.area), *s.colour]).sum() for s in self.sprites]
                self.indices[sprite] = int(np.argmin(gaps))
        return self.indices[sprite]

    def _kind(self, sprite: Sprite) -> int:
        """That of the nearest known sprite, if noise could be all that sets the two apart."""
        height, width, _ = sprite.pixels.shape

        def drawn(other: Sprite) -> NDArray[np.float32]:
            canvas = np.zeros((height + 4, width + 4, 4), np.float32)
            kernels.paint(canvas, other.pixels, 2 + sprite.x - other.x, 2 + sprite.y - other.y)
            return kernels.blur(canvas)

        own = drawn(sprite)
        gaps = [(abs(own - drawn(s)).max(), s.kind) for s in self.known if s.resembles(sprite)]
        gap, kind = min(gaps, default=(np.inf, 0))
        return kind if gap < _ALIKE * own.max() else 0


def _tabulate(
    trails: list[Trail], frames: int, stage: Stage, album: _Album
) -> tuple[Tracks, Tensor]:
    shape = frames, len(trails)
    position, radius = np.zeros((*shape, 2), np.float32), np.zeros(shape, np.float32)
    present, seen, opening = np.zeros((3, *shape), bool)
    looks = np.zeros(shape, np.int64)
    for index, trail in enumerate(trails):
        span = slice(trail.start, trail.stop), index
        position[span], looks[span], seen[span] = trail.places, trail.looks, trail.status == SEEN
        present[span] = opening[trail.start, index] = True
        radius[span] = np.sqrt(album.sprites[trail.looks[0]].area / np.pi)
    kind = np.array(album.kinds, np.int64)[looks] * present
    arrays = position, present, seen, kind, radius, stage.slope_at(position), opening
    return Tracks(*map(torch.from_numpy, arrays)), torch.from_numpy(looks)
