"""A user's image, checked and put into a scene's frame and units."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from programs.batch import Scenes
from programs.scene import Scene
from renderers.files import images
from renderers.files.images import Letterbox


@dataclass
class Observation:
    pixels: Tensor  #: ``[C, H, W]``
    seen: Tensor | None  #: ``[1, H, W]``: false where a pixel is masked or in a letterbox's bar
    step: float  #: the quantisation of an integer image; 0 for floats and counts
    letterbox: Letterbox
    blurred: bool  #: whether compression or resizing may have changed it


def observe(scene: Scene, source: Any, mask: Any = None) -> Observation:
    """``source`` is anything that :func:`images.read` takes, or is observed already."""
    if isinstance(source, Observation):
        return source
    if source is None:
        raise ValueError("a scene needs an image as its observation")
    picture = images.read(source)
    channels, height, width = scene.shape
    counts = scene.likelihood.counts
    if counts and picture.narrowed:
        raise ValueError("16-bit colour is read at 8 bits, which changes counts; pass an array")
    pixels = picture.pixels if counts else picture.pixels.div_(picture.depth or 1)
    if picture.alpha is not None and len(pixels) + 1 == channels:
        pixels, picture.alpha = torch.cat([pixels, picture.alpha]), None
    box = Letterbox((pixels.shape[2], pixels.shape[1]), (width, height))
    resized = box.source != box.inner
    if counts and resized:
        raise ValueError(f"counts cannot be resized from {box.source} to the scene's {box.frame}")

    seen = None if mask is None else _mask(mask, pixels.shape[1:])
    if seen is not None:
        pixels = pixels.where(seen, 0.0)
    _check_values(scene, pixels, picture.depth)
    pixels = images.with_channels(pixels, channels)
    if picture.alpha is not None and (picture.alpha < 1).any():
        pixels = box.fit(pixels * picture.alpha) + box.fit(1 - picture.alpha) * _empty(scene)
    else:
        pixels = box.fit(pixels)
    if seen is not None or box.inner != box.frame:
        inside = picture.pixels[:1].new_ones(1).expand(1, *box.source[::-1])
        seen = box.fit(inside if seen is None else seen.float()) > 0.999
        # No likelihood sees these pixels, but a guide does, and a black bar may pass for an object.
        pixels = pixels.where(seen, _empty(scene).round() if counts else _empty(scene))
    step = 0.0 if counts or picture.depth is None else 1 / max(picture.depth, 255)
    return Observation(pixels.contiguous(), seen, step, box, picture.lossy or resized)


def _mask(mask: Any, shape: torch.Size) -> Tensor:
    seen = torch.as_tensor(mask if isinstance(mask, Tensor) else np.array(mask), device="cpu") != 0
    if seen.shape not in (shape, (1, *shape)):
        raise ValueError(
            f"the mask has shape {tuple(seen.shape)}; it must be the image's {tuple(shape)}, "
            "and true where a pixel is to be used"
        )
    return seen.reshape(1, *shape)


def _check_values(scene: Scene, pixels: Tensor, depth: int | None) -> None:
    if not pixels.sum().isfinite():
        raise ValueError("the image has NaN or infinite pixels; pass mask= to leave them out")
    low, high = map(float, pixels.aminmax())
    if scene.likelihood.counts:
        if low < 0 or pixels.frac().any():
            raise ValueError("under Poisson, site 'image' takes whole, non-negative counts")
    elif depth is not None:
        if low < 0 or high > 1:
            raise ValueError("integer pixels must be in 0..255 or 0..65535; pass others as floats")
    elif scene.peak <= 1.5 and high > 2:
        # Noise strays both ways, while a wrong scale only goes up.
        far = 16 + 4 * scene.ladder().lowest
        if not pixels.frac().any() or (pixels > far).sum() > 3 * (pixels < 1 - far).sum() + 3:
            raise ValueError(
                f"the image is floats up to {high:.0f}, but the scene draws in 0..1. Floats are "
                "never rescaled: divide by 255, or pass integer pixels."
            )


def _empty(scene: Scene) -> Tensor:
    """What shows through a transparent pixel: a typical world with no objects."""
    prior = scene.prior(torch.device("cpu"))
    objects = prior.survey[None, : scene.max_objects]
    nothing = torch.zeros_like(objects[..., 0])
    world = prior.world_columns.typical[None]
    return scene.render(Scenes(objects, nothing.bool(), nothing, world, nothing[:, 0].long()))[0]
