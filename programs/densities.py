"""A site's log density, with its support checked and its masks applied."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from pyro.distributions import Bernoulli, MaskedDistribution, Normal
from torch import Tensor
from torch.distributions import Independent, Multinomial, constraints
from torch.nn.functional import softplus

from programs.sites import elementwise_support

_LOG_PEAK = -math.log(math.tau) / 2
_COUNTS = constraints.independent(constraints.nonnegative_integer, 1)


class ProgramError(ValueError):
    """A mistake in a program. The message names the site and the fix."""


def total(terms: Tensor) -> Tensor:
    """Sum log densities. One impossible term settles it, even if it left later ones undefined."""
    return terms.sum(-1).masked_fill((terms == -torch.inf).any(-1), -torch.inf)


def own_mask(fn: Any) -> Tensor | bool | None:
    """What ``fn.mask(...)`` was given, if it was called."""
    while isinstance(fn, Independent):
        fn = fn.base_dist
    return fn._mask if isinstance(fn, MaskedDistribution) else None


def log_density(
    fn: Any, value: Tensor, spare: Tensor | None = None, masked: bool = True
) -> tuple[Tensor, Tensor]:
    """The log density by batch element, and the value with ``spare`` wherever it is invalid.

    With validation off, torch gives a finite density to some values outside the support.
    Without ``masked``, a mask on ``fn`` is ignored.
    """
    if type(fn) is Normal:
        return _normal(fn, value), value
    if own_mask(fn) is not None:
        terms, value = log_density(fn.base_dist, value, spare, masked)
        if isinstance(fn, Independent):
            return terms[..., None].flatten(-1 - fn.reinterpreted_batch_ndims).sum(-1), value
        return scaled_and_masked(terms, {"scale": 1, "mask": fn._mask if masked else None}), value
    support = fn.support
    if constraints.is_dependent(support) or elementwise_support(fn) is constraints.real:
        return fn.log_prob(value), value
    if isinstance(fn, Multinomial):  # as in torch, the counts' own sum stands for total_count
        return _multinomial(fn, value).where(_COUNTS.check(value), -torch.inf), value
    if support is constraints.simplex:  # torch's tolerance is below the rounding of a long sum
        valid = (value >= 0).all(-1) & ((value.sum(-1) - 1).abs() < 1e-4)
    else:
        valid = support.check(value)
    if type(fn) is Bernoulli and value.is_floating_point():  # torch's own is four times slower
        signs = torch.where(valid, 1 - 2 * value, 0.0)
        return torch.where(valid, 0.0, -torch.inf) - softplus(signs * fn.logits), value.where(
            valid, 0.0
        )
    if support.is_discrete:
        lowest = getattr(elementwise_support(fn), "lower_bound", 0)
        spare = torch.as_tensor(lowest, device=value.device).to(value.dtype)
    if spare is not None:
        value = torch.where(valid.reshape(valid.shape + (1,) * support.event_dim), value, spare)
    return torch.where(valid, fn.log_prob(value), -torch.inf), value


def _normal(fn: Normal, value: Tensor) -> Tensor:
    """Torch's own takes the log of every copy of a broadcast scale, and is five times slower."""
    scale = fn.scale
    strides = scale.stride()
    if 0 in strides:
        scale = scale[tuple([slice(None if stride else 1) for stride in strides])]
    standard = (value - fn.loc) / scale
    return torch.addcmul(_LOG_PEAK - scale.log(), standard, standard, value=-0.5)


def _multinomial(fn: Multinomial, counts: Tensor) -> Tensor:
    """Torch's own assigns through a boolean mask, which vmap cannot do."""
    terms = torch.where(counts > 0, counts * fn.logits, 0.0) - (counts + 1).lgamma()
    return (counts.sum(-1) + 1).lgamma() + terms.sum(-1)


def scaled_and_masked(log_prob: Tensor, message: Mapping[str, Any]) -> Tensor:
    """Apply ``poutine.scale`` and ``poutine.mask``."""
    scale, mask = message["scale"], message["mask"]
    if isinstance(scale, Tensor) or scale != 1:
        log_prob = log_prob * scale
    if mask is not None and mask is not True:
        log_prob = torch.where(torch.as_tensor(mask, device=log_prob.device), log_prob, 0.0)
    return log_prob
