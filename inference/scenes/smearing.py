"""Edges that compression or resizing has smeared.

A renderer of hard edges could follow them only by adding slivers of hidden objects. So where such
a renderer meets such an image, and the noise is inferred, its scale is stretched near every edge.
"""

from functools import reduce

import torch
from torch import Tensor
from torch.nn import functional

from inference.scenes.observations import Observation
from programs.scene import Scene

_FLAT = 0.03  # the contrast at which there is an edge
_SHARED = 4.0  # errors along a strong edge are alike, so they count for still less
_SMEAR = 0.25  # of the contrast nearby


def is_smeared(scene: Scene, observation: Observation) -> bool:
    hard_edged = getattr(scene.renderer, "hard_edged", False)
    return observation.blurred and hard_edged and scene.ladder().rungs > 1


def stretch(pixels: Tensor) -> Tensor:
    """``[..., 1, H, W]``: each pixel's scale, as a multiple of the noise level."""
    near = contrast(pixels, 3)
    return (1 + (near * (1 + _SHARED * near) / _FLAT).square()).sqrt()


def slack(pixels: Tensor) -> Tensor:
    """``[..., 1, H, W]``: a misfit that smearing could cause, and that is not worth a search."""
    return _SMEAR * contrast(pixels, 8)


def contrast(pixels: Tensor, radius: int) -> Tensor:
    """``[..., 1, H, W]``: the widest range of any channel within ``radius`` of each pixel."""
    extremes = functional.pad(torch.stack([pixels, -pixels]), (radius,) * 4, value=-torch.inf)
    for dim in (-2, -1):
        extremes = reduce(torch.maximum, extremes.unfold(dim, 2 * radius + 1, 1).unbind(-1))
    return extremes.sum(0).amax(-3, keepdim=True)
