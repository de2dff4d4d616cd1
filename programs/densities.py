"""A site's log density, with its support checked and its masks applied."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import constraints
from torch.nn.functional import softplus

from programs.sites import elementwise_support

_LOG_PEAK = -math.log(math.tau) / 2
_COUNTS = constraints.independent(constraints.nonnegative_integer, 1)


class ProgramError(ValueError):
    """A mistake in a program. The message names the site and the fix."""


@contextmanager
def naming(name: str) -> Iterator[None]:
    """Put the site's name to a sampler's complaint."""
    try:
        yield
    except (RuntimeError, AssertionError) as error:
        cause = str(error) or "if it is an HMM, give it duration="
        raise ProgramError(f"site {name!r} cannot be sampled: {cause}") from error


def total(terms: Tensor) -> Tensor:
    """Sum log densities. One impossible term settles it, even if it left later ones undefined."""
    return terms.sum(-1).masked_fill((terms == -torch.inf).any(-1), -torch.inf)


def own_mask(fn: Any) -> Tensor | bool | None:
    """What ``fn.mask(...)`` was given, if it was called."""
    while isinstance(fn, dist.Independent):
        fn = fn.base_dist
    return fn._mask if isinstance(fn, dist.MaskedDistribution) else None


def log_density(
    fn: Any, value: Tensor, spare: Tensor | None = None, masked: bool = True, rounded: bool = False
) -> tuple[Tensor, Tensor]:
    """The log density by batch element, and the value with ``spare`` wherever it is invalid.

    With validation off, torch gives a finite density to some values outside the support. It also
    raises a probability of 0 to 1e-7, which a sharp likelihood can outweigh.

    Args:
        masked: Whether a mask on ``fn`` counts.
        rounded: A Bernoulli's 0 or 1 may be a saturated sigmoid, so it is not taken as certain.
    """
    kind = type(fn)
    if kind is dist.Normal:
        return _normal(fn, value), value
    if kind is dist.Independent:
        terms, value = log_density(fn.base_dist, value, spare, masked, rounded)
        dims = fn.reinterpreted_batch_ndims
        return terms.sum(tuple(range(-dims, 0))) if dims else terms, value
    if kind is dist.MaskedDistribution:
        terms, value = log_density(fn.base_dist, value, spare, masked, rounded)
        return scaled_and_masked(terms, {"scale": 1, "mask": fn._mask if masked else None}), value
    if kind is dist.Multinomial:  # as in torch, the counts' own sum stands for total_count
        return _multinomial(fn, value).where(_COUNTS.check(value), -torch.inf), value
    if kind is dist.DiscreteHMM:
        return _forward(fn, value), value
    support = fn.support
    if constraints.is_dependent(support) or elementwise_support(fn) is constraints.real:
        return fn.log_prob(value), value
    if support is constraints.simplex:  # torch's tolerance is below the rounding of a long sum
        valid = (value >= 0).all(-1) & ((value.sum(-1) - 1).abs() < 1e-4)
    else:
        valid = support.check(value)
    if support.is_discrete:
        lowest = getattr(elementwise_support(fn), "lower_bound", 0)
        spare = torch.as_tensor(lowest, device=value.device).to(value.dtype)
    if spare is not None:
        value = torch.where(valid.reshape(valid.shape + (1,) * support.event_dim), value, spare)
    if kind is dist.Bernoulli:
        return _bernoulli(fn, value, rounded) + torch.where(valid, 0.0, -torch.inf), value
    if kind is dist.OneHotCategorical:
        terms = _categorical(fn._categorical, value.argmax(-1))
    elif kind.log_prob is dist.Categorical.log_prob:
        terms = _categorical(fn, value.long())
    else:
        terms = fn.log_prob(value)
    return torch.where(valid, terms, -torch.inf), value


def _bernoulli(fn: Any, value: Tensor, rounded: bool) -> Tensor:
    if fn._param is not vars(fn).get("probs"):
        return -softplus(torch.where(value > 0, -1.0, 1.0) * fn.logits)
    chance = torch.where(value > 0, fn.probs, 1 - fn.probs)
    terms = chance.clamp(min=torch.finfo(chance.dtype).eps) if rounded else chance
    return terms.log().where((chance >= 0) & (chance <= 1), torch.nan)


def _categorical(fn: Any, value: Tensor) -> Tensor:
    table, index = torch.broadcast_tensors(fn._param, value.unsqueeze(-1))
    chosen = table.gather(-1, index[..., :1]).squeeze(-1)
    return chosen.log() if fn._param is vars(fn).get("probs") else chosen


def _normal(fn: Any, value: Tensor) -> Tensor:
    """Torch's own takes the log of every copy of a broadcast scale, and is five times slower."""
    scale = fn.scale
    strides = scale.stride()
    if 0 in strides:
        scale = scale[tuple([slice(None if stride else 1) for stride in strides])]
    standard = (value - fn.loc) / scale
    return torch.addcmul(_LOG_PEAK - scale.log(), standard, standard, value=-0.5)


def _multinomial(fn: Any, counts: Tensor) -> Tensor:
    """Torch's own assigns through a boolean mask, which vmap cannot do."""
    given = fn._categorical._param is vars(fn._categorical).get("probs")
    logits = fn.probs.where(counts > 0, 1.0).log() if given else fn.logits
    terms = torch.where(counts > 0, counts * logits, 0.0) - (counts + 1).lgamma()
    return (counts.sum(-1) + 1).lgamma() + terms.sum(-1)


def _forward(fn: Any, value: Tensor) -> Tensor:
    """The forward algorithm. Pyro's scan cannot be mapped, and underflows in silence."""
    seen = fn.observation_dist
    emissions = log_density(seen, value.unsqueeze(-1 - seen.event_dim))[0]
    moves = fn.transition_logits
    moves = moves.expand(*moves.shape[:-3], emissions.shape[-2], *moves.shape[-2:])
    forward = fn.initial_logits
    for move, emission in zip(moves.unbind(-3), emissions.unbind(-2)):
        forward = (forward[..., None] + move).logsumexp(-2) + emission
    return forward.logsumexp(-1)


def scaled_and_masked(log_prob: Tensor, message: Mapping[str, Any]) -> Tensor:
    """Apply ``poutine.scale`` and ``poutine.mask``."""
    scale, mask = message["scale"], message["mask"]
    if isinstance(scale, Tensor) or scale != 1:
        log_prob = log_prob * scale
    if mask is not None and mask is not True:
        log_prob = torch.where(torch.as_tensor(mask, device=log_prob.device), log_prob, 0.0)
    return log_prob
