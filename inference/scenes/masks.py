"""Where each object is in the frame: its box, and a label image. Each is drawn alone for that."""

import math
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from programs.prior import Prior
from renderers.files.images import Letterbox
from renderers.windowed import Windows

_FAINT = 0.05  # of an object's greatest contrast: fainter pixels are outside its box
_EDGE = 1 / math.e  # and fainter than this, outside its mask
_CHUNK = 2**20  # pixels


def alone(prior: Prior, objects: Tensor, world: Tensor) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Some objects at a time, each drawn alone in a window: their indices; the windows' corners,
    ``[R, 2]``; and each pixel's contrast with the empty frame, ``[R, h, w]``."""
    if not len(objects):
        return
    renderer, frame, layout = prior.renderer, torch.tensor(prior.size), prior.each.layout
    objects, worlds = objects.to(prior.survey.dtype), world.expand(len(objects), -1)
    reach = renderer.boxes(layout.unpack(objects), prior.world_record(worlds))
    sizes = (reach[:, 2:] - reach[:, :2]).minimum(frame).clamp(min=1)
    octaves = sizes.amax(1).log2().ceil()  # so that one large object does not widen every window
    for octave in octaves.unique():
        alike = (octaves == octave).nonzero()[:, 0]
        size = sizes[alike].amax(0)
        for index in alike.split(max(_CHUNK // int(size.prod()), 1)):
            corner, first = reach[index, :2].minimum(frame - size).clamp(min=0), 0 * index
            sites, shared = layout.unpack(objects[index, None]), prior.world_record(world)
            drawn, empty = (
                renderer.paint(Windows(sites, shown, shared, first, corner, *size.flip(0).tolist()))
                for shown in (first[:, None] == 0, first[:, None] > 0)
            )
            yield index, corner, (drawn - empty).abs().amax(1)


def _peaks(prior: Prior, objects: Tensor, world: Tensor) -> Tensor:
    """The greatest contrast that each object beyond the frame would have at its edge, or else 0."""
    objects, peaks = objects.to(prior.survey.dtype), torch.zeros(len(objects))
    worlds = world.expand(len(objects), -1)
    places = prior.locate(objects, worlds)
    nearest = places.clamp(min=0).minimum(torch.tensor(prior.size))
    beyond = (nearest != places).any(1).nonzero()[:, 0]
    moved = prior.place(objects[beyond], worlds[beyond], nearest[beyond])
    for index, _, contrast in alone(prior, moved, world):
        peaks[beyond[index]] = contrast.amax((1, 2)).float()
    return peaks


def boxes(prior: Prior, objects: Tensor, world: Tensor) -> Tensor:
    """``[count, 4]``: the box of each object in the frame."""
    objects, worlds = objects.to(prior.survey.dtype), world.expand(len(objects), -1)
    if not len(objects):
        return objects.new_zeros(0, 4)
    known = prior.renderer.extents(prior.each.layout.unpack(objects), prior.world_record(worlds))
    if known is not None:
        return known
    found = prior.locate(objects, worlds).repeat(1, 2)  # all that an invisible one has
    for index, corner, contrast in alone(prior, objects, world):
        visible = contrast > _FAINT * contrast.amax((1, 2), keepdim=True)
        lines = [visible.any(dim).byte() for dim in (1, 2)]
        starts = [line.argmax(1) for line in lines]
        ends = [line.shape[1] - line.flip(1).argmax(1) for line in lines]
        box, shows = torch.stack(starts + ends, 1) + corner.repeat(1, 2), lines[0].amax(1) > 0
        found[index[shows]] = box[shows].to(found.dtype)
    return found


def labels(prior: Prior, objects: Tensor, depths: Tensor, world: Tensor) -> np.ndarray:
    """``[H, W]``: the number, from 1, of the object that has each pixel of the frame, or 0."""
    (width, height), ranks = prior.size, depths.argsort().argsort()
    # A claim has its strength in the high bits and its number in the low, so a maximum finds both.
    claims = torch.zeros(height * width, dtype=torch.int64)
    peaks = _peaks(prior, objects, world)
    for index, corner, contrast in alone(prior, objects, world):
        share = contrast / contrast.amax((1, 2)).maximum(peaks[index])[:, None, None]
        window, y, x = (share > _EDGE).nonzero(as_tuple=True)
        owner, pixel = index[window], (corner[window, 1] + y) * width + corner[window, 0] + x
        strength = ranks[owner] if prior.renderer.ordered else (2**24 * share[window, y, x]).long()
        claims.scatter_reduce_(0, pixel, (strength << 32) + owner + 1, "amax")
    return claims.bitwise_and_(2**32 - 1).int().view(height, width).numpy()


def to_source(frame: np.ndarray, box: Letterbox) -> np.ndarray:
    """A label image of the frame, at the centre of each of the file's pixels."""
    if box.source == box.frame:
        return frame
    columns, rows = (
        ((np.arange(source) + 0.5) * inner / source).astype(int) + corner
        for source, inner, corner in zip(box.source, box.inner, box.corner)
    )
    return frame[np.ix_(rows, columns)]
