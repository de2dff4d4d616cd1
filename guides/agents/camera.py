"""Whether a clip can be used at all, and at what size to look at it."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from scipy import fft, ndimage

from guides.agents.sprites import FAINTEST, contrast, regions, to_pixels
from programs.agents.tracks import Tracks
from renderers.files.videos import Clip, Frame, Size, sample_evenly

LONGEST = 256  #: the working size's longest side, at most
_RADIUS = 3.0  # frames are halved for as long as the movers keep this radius
STILL = "nothing moves in it that can be tracked"
_MOVING = "the camera moves, or the whole picture changes; it must be fixed"


def check_tracks(name: str, tracks: Tracks) -> None:
    """Over a blank floor, a moving camera shows as things that travel as one, with none at rest."""
    start = tracks.window(0, 300)[0]
    for stride in (1, 5):
        steps, seen = start.position[stride:] - start.position[:-stride], start.seen
        known = seen[stride:] & seen[:-stride]
        lengths = steps.norm(dim=-1)
        adrift = ~(known & (lengths < 0.25)).any(1)
        alike = (torch.cdist(steps, steps) < 0.25 + 0.1 * lengths[..., None]) & known[:, None]
        pairs = (alike & known[..., None])[adrift].float().mean(0).fill_diagonal_(0)
        if adrift.sum() >= max(8, len(steps) / 3) and (pairs > 0.8).any() and len(pairs) > 2:
            raise ValueError(f"{name}: {_MOVING}")


def check(name: str, frames: Sequence[Frame]) -> None:
    """Raise a ValueError if the camera moves. ``frames`` are spread over the clip."""
    count = len(frames)
    pairs = {
        (a, min(a + max(count // 4, 1), count - 1)) for a in range(0, count - 1, -(-count // 3))
    }
    if 2 * sum(_view_changes(frames[a], frames[b]) for a, b in pairs) > len(pairs):
        raise ValueError(f"{name}: {_MOVING}")


def screen(clip: Clip) -> None:
    """Raise a ValueError if a clip is unreadable, filmed by a moving camera, or still."""
    shrink = max(max(clip.size) / LONGEST, 1)
    size = max(round(clip.size[0] / shrink), 8), max(round(clip.size[1] / shrink), 8)
    frames = sample_evenly(clip.resized(size), 16)
    check(clip.name, frames)
    first = to_pixels(frames[0])
    if not any(contrast(to_pixels(frame), first).max() > 2 * FAINTEST for frame in frames[1:]):
        raise ValueError(f"{clip.name}: {STILL}")


def _view_changes(before: Frame, after: Frame) -> bool:
    """Whether a shift brings widespread edges into line, or edges all over the frame are lost."""
    one, other = _edges(before), _edges(after)
    if min(one.sum(), other.sum()) < 20:
        return False
    shape = [fft.next_fast_len(side * 3 // 2, True) for side in one.shape]
    spectra = [fft.rfft2(edges.astype(np.float32), shape) for edges in (one, other)]
    overlap = fft.irfft2(spectra[1] * spectra[0].conj(), shape)
    peak = np.array(np.unravel_index(overlap.argmax(), overlap.shape))
    shift = (peak + np.array(shape) // 2) % shape - np.array(shape) // 2
    changed = contrast(to_pixels(before), to_pixels(after)) > 0.08
    aligned = shift.any() and overlap.max() > max(1.15 * overlap[0, 0], 0.4 * one.sum())
    if aligned and _spread(np.roll(other, -shift, (0, 1)) & one) > 0.5:
        return True
    return _spread(changed) > 0.85 and overlap[0, 0] < 0.6 * one.sum()


def _edges(frame: Frame) -> NDArray[np.bool_]:
    grey = ndimage.uniform_filter(frame.sum(-1, dtype=np.float32), 2)
    strength = np.hypot(*np.gradient(grey))
    return strength > max(10, np.quantile(strength, 0.75), strength.max() / 12)


def _spread(mask: NDArray[np.bool_], cells: int = 8) -> float:
    """The share of a coarse grid's cells that the mask touches."""
    rows, columns = np.nonzero(mask)
    touched = rows * cells // mask.shape[0] * cells + columns * cells // mask.shape[1]
    return len(np.unique(touched)) / cells**2


def working_size(clips: Sequence[Clip]) -> Size:
    """The first clip's size, halved until the things that move are a few pixels across."""
    width, height = clips[0].size
    factor = 2 ** max(math.ceil(math.log2(max(width, height) / (2 * LONGEST))), 0)
    size = width // factor, height // factor
    if max(size) >= 128:
        radii = [r for clip in clips for r in _radii(sample_evenly(clip.resized(size), 12))]
        radius = float(np.median(radii)) if radii else math.inf
        while max(size) > LONGEST or (max(size) >= 128 and radius >= 2 * _RADIUS):
            size, radius = (size[0] // 2, size[1] // 2), radius / 2
    return size


def _radii(frames: Sequence[Frame]) -> list[float]:
    plate, found = to_pixels(np.median(np.stack(frames), 0)), []
    for frame in frames[::3]:
        strength = contrast(to_pixels(frame), plate)
        labels, _ = regions(strength, max(2 * FAINTEST, strength.max() / 3))
        areas = np.bincount(labels.ravel())[1:]
        found += np.sqrt(areas[areas > areas.max(initial=0) / 6] / math.pi).tolist()
    return found


def fitted(source: Size, model: Size) -> Size:
    """The size with the source's shape and about the model's area."""
    scale = math.sqrt(model[0] * model[1] / (source[0] * source[1]))
    size = max(round(source[0] * scale), 8), max(round(source[1] * scale), 8)
    return model if max(abs(a - b) for a, b in zip(size, model)) <= 1 else size
