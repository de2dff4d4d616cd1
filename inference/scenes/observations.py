"""A user's image, checked and put into a scene's frame and units."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from programs import measuring
from programs.batch import Scenes
from programs.likelihoods import Custom, Likelihood, Poisson
from programs.scene import Scene
from renderers.files import images
from renderers.files.images import Letterbox


@dataclass
class Observation:
    pixels: Tensor  #: ``[C, H, W]``
    seen: Tensor | None  #: ``[1, H, W]``: false where a pixel is masked or in a letterbox's bar
    step: float  #: the quantisation of an integer image; 0 for floats and counts
    letterbox: Letterbox
    variance: Tensor | None = None  #: like ``pixels``

    def maps(self, likelihood: Likelihood) -> dict[str, Tensor]:
        """The further planes that the likelihood is given."""
        found = {} if self.variance is None else {"variance": self.variance}
        if (patch := likelihood.patch_in(None)) and patch not in self._lights:
            self._lights[patch] = measuring.light(self.gapped, patch)
        return found | ({"light": self._lights[patch]} if patch else {})

    @cached_property
    def _lights(self) -> dict[float, Tensor]:
        return {}

    @property
    def gapped(self) -> Tensor:
        """The pixels, with NaN where they are not seen."""
        return self.pixels if self.seen is None else self.pixels.where(self.seen, torch.nan)


def sources(
    observation: Any, mask: Any, most: int | None = None
) -> tuple[bool, int, Iterator[Any]]:
    """Whether there may be several images; how many; and each with its mask, or up to ``most`` of
    them that are evenly spaced."""
    if observation is None:
        raise ValueError("a scene needs an image as its observation")
    listed = isinstance(observation, Sequence) and not isinstance(observation, str | bytes)
    single = isinstance(observation, Observation | Mapping)
    total = len(observation) if listed else 1 if single else images.page_count(observation)
    many = listed or total > 1
    masks = list(mask) if many and isinstance(mask, list | tuple) else [mask] * total
    if len(masks) != total:
        raise ValueError(f"there are {len(masks)} masks for {total} images")
    chosen = np.linspace(0, total - 1, min(most or total, total)).round().astype(int).tolist()

    def each() -> Iterator[Any]:
        if listed or not many:
            yield from ((observation[i] if listed else observation, masks[i]) for i in chosen)
            return
        with images.open_stack(observation) as stack:
            yield from ((stack.page(index), masks[index]) for index in chosen)

    return many, total, each()


def observe(scene: Scene, source: Any, mask: Any = None) -> Observation:
    """``source`` is anything that :func:`images.read` takes, or is observed already."""
    if isinstance(source, Observation):
        return source
    if isinstance(source, Mapping):
        return _with_variance(scene, source, mask)
    picture = images.read(source)
    scene = scene.sized(
        (picture.pixels.shape[2], picture.pixels.shape[1]) if scene.sizeless else None
    )
    (channels, height, width), counts = scene.shape, scene.renders_counts
    pixels = picture.pixels if counts else picture.pixels.div_(picture.depth or 1)
    if picture.alpha is not None and len(pixels) + 1 == channels:
        pixels, picture.alpha = torch.cat([pixels, picture.alpha]), None
    box = Letterbox((pixels.shape[2], pixels.shape[1]), (width, height))
    resized = box.source != box.inner
    if counts and resized:
        raise ValueError(f"counts cannot be resized from {box.source} to the scene's {box.frame}")

    seen = picture.seen
    if mask is not None:
        seen = _mask(mask, pixels.shape[1:]) & (True if seen is None else seen)
    if seen is not None:
        pixels = pixels.where(seen, 0.0)
    _check_values(scene, pixels, picture.depth)
    pixels = images.with_channels(pixels, channels)
    usable = scene.likelihood.usable(pixels if seen is None else pixels.where(seen, torch.nan))
    if usable is not None and not usable.all():
        seen = usable & (True if seen is None else seen)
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
    return Observation(pixels.contiguous(), seen, step, box)


def _with_variance(scene: Scene, given: Mapping[str, Any], mask: Any) -> Observation:
    """A pixel whose variance is not a finite, non-negative number is masked."""
    if given.keys() != {"image", "variance"}:
        raise ValueError(f"an image as a dict has 'image' and 'variance', not {list(given)}")
    if isinstance(scene.likelihood, Poisson | Custom):
        raise ValueError("a variance map needs a Gaussian, Textured, Cauchy or Camera likelihood")
    image, variance = images.read(given["image"]), images.read(given["variance"])
    if variance.pixels.shape not in (image.pixels.shape, image.pixels[:1].shape):
        sizes = f"{tuple(variance.pixels.shape)}, but the image has {tuple(image.pixels.shape)}"
        raise ValueError(f"the variance has shape {sizes}")
    usable = ((variance.pixels >= 0) & variance.pixels.isfinite()).all(0, keepdim=True)
    for other in (variance.seen, None if mask is None else _mask(mask, usable.shape[1:])):
        usable = usable if other is None else usable & other
    unit = 1 if scene.renders_counts else image.depth or 1
    found = observe(scene, image, usable)
    if found.pixels.shape[1:] != usable.shape[1:] or len(variance.pixels) > len(found.pixels):
        raise ValueError("an image with a variance map must have the scene's size and channels")
    return replace(
        found, variance=variance.pixels.where(usable, 0.0).expand_as(found.pixels) / unit**2
    )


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
        raise ValueError("the image has infinite pixels; pass mask= to leave them out")
    low, high = map(float, pixels.aminmax())
    if isinstance(scene.likelihood, Poisson) and (low < 0 or pixels.frac().any()):
        raise ValueError("under Poisson, site 'image' takes whole, non-negative counts; see Camera")
    if scene.renders_counts:
        return
    if depth is not None:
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
    objects = prior.survey[None, : min(scene.max_objects or 1, 8)]
    nothing = torch.zeros_like(objects[..., 0])
    world = prior.world_columns.typical[None]
    scenes = Scenes(objects, nothing.bool(), nothing, world, nothing[:, 0].long())
    return scene.likelihood.to_pixels(scene.render(scenes), scene.given(scenes))[0]
