"""What an observed site gives to a predictive check: its data, new data and each point's fit."""

from typing import Any

import numpy
import pyro.distributions as dist
import torch
from torch import Tensor

from programs.densities import log_density, own_mask, scaled_and_masked
from programs.sampling import draw
from programs.sites import innermost


def is_factor(message: dict[str, Any]) -> bool:
    return isinstance(innermost(message["fn"], "base_dist"), dist.Unit)


def pointwise(message: dict[str, Any], value: Tensor) -> Tensor:
    """The log likelihood by batch element. Data that ``to_event`` made one element of is opened
    along its first dimension, since nothing can be left out of a single point."""
    fn = message["fn"]
    if not isinstance(fn, dist.Independent) or fn.batch_shape.numel() > 1:
        return scaled_and_masked(log_density(fn, value)[0], message)
    terms = log_density(fn.base_dist, value)[0]
    if fn.reinterpreted_batch_ndims > 1:
        terms = terms.flatten(1 - fn.reinterpreted_batch_ndims).sum(-1)
    return scaled_and_masked(terms, message)


def replicate(message: dict[str, Any], value: Tensor) -> dict[str, Tensor]:
    """New data of the observation's shape, unless the site has no sampler."""
    fn = message["fn"]
    batch = numpy.broadcast_shapes(fn.batch_shape, value.shape[: value.ndim - fn.event_dim])
    if is_factor(message):
        return {}
    try:
        drawn = draw(fn.expand(batch))
    except (NotImplementedError, AssertionError):
        return {}
    return {"replicate": drawn.long() if _is_discrete(fn) else drawn}


def seen(message: dict[str, Any], value: Tensor) -> Tensor:
    """The observation, with NaN where it is masked."""
    fn = message["fn"]
    if is_factor(message):
        return torch.full(fn.batch_shape, torch.nan, device=value.device)
    missing = torch.zeros((), dtype=torch.bool, device=value.device)
    own_dims = len(innermost(fn, "base_dist").event_shape)
    for mask, dims in ((message["mask"], fn.event_dim), (own_mask(fn), own_dims)):
        if mask is not None:
            missing = missing | ~torch.as_tensor(mask, device=value.device)[(..., *[None] * dims)]
    if missing.any():
        return torch.where(missing, torch.nan, value.double())
    return value.long() if _is_discrete(fn) else value


def _is_discrete(fn: Any) -> bool:
    try:
        return bool(fn.support.is_discrete)
    except NotImplementedError:
        return False
