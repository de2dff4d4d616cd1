"""What a residual says: how noisy the image is, and where something is missing."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from inference.scenes.scoring import Scorer, View
from inference.scenes.traits import Traits
from programs.likelihoods import Gaussian, Poisson, Scatter, side_and_value

_STRIDE = 28  # rungs between the coarse levels
_MOST_SLACK = 0.05  # a patch that is further off is worth a try, whatever the renderer is allowed
_FAINT = 60.0  # nats: an object that adds less can hide in the noise


def noise_profile(scorer: Scorer, view: View, image: Tensor | slice = slice(None)) -> Tensor:
    """``[B, rungs]``: the log likelihood of each noise level, exact near its peak.

    Residuals are pooled by their leading 16 bits, so the cost hardly depends on the image's size.
    """
    likelihood, ladder, count = scorer.likelihood, scorer.ladder, len(view.mean)
    if ladder.rungs == 1 or not isinstance(likelihood, Scatter):
        return scorer.constant.new_zeros(count, ladder.rungs)
    side, value = side_and_value(view.observed, scorer.step)
    residual = value - view.mean
    if scorer.stretch is not None:
        residual = residual / scorer.stretch[image]
    clipped = torch.zeros_like(residual) if side is None else side.abs()
    residual = residual.abs() if side is None else residual.abs() * (1 - clipped) - side * residual
    keys = (residual.view(torch.int32) >> 16) + 2**15 + (clipped.int() << 16)
    keys = keys + (torch.arange(count, device=keys.device, dtype=keys.dtype) << 17).view(
        -1, 1, 1, 1
    )
    if view.seen is not None:
        keys, residual = keys.masked_select(view.seen), residual.masked_select(view.seen)
    counts = keys.flatten().bincount()
    used = counts.nonzero()[:, 0]
    counts = counts[used]
    means = keys.flatten().bincount(residual.flatten().double())[used].div(counts).float()
    owner, sides = used >> 17, -((used >> 16) & 1)

    def at(levels: Tensor) -> Tensor:
        terms = likelihood.of_residual(means[:, None], sides[:, None], ladder.scale(levels)[owner])
        return (
            levels.new_zeros(levels.shape)
            .double()
            .index_add_(0, owner, terms.double() * counts[:, None])
        )

    rungs = torch.arange(ladder.rungs, device=keys.device)
    coarse = at(rungs[::_STRIDE].expand(count, -1))
    near = coarse.argmax(1, keepdim=True) * _STRIDE + torch.arange(
        -_STRIDE, _STRIDE + 1, device=keys.device
    )
    near = near.clamp(0, ladder.rungs - 1)
    nearest = ((rungs + _STRIDE // 2) // _STRIDE).clamp(max=coarse.shape[1] - 1)
    return coarse[:, nearest].scatter_(1, near, at(near))


def noise_bound(scorer: Scorer, view: View) -> Tensor:
    """``[B]``: the highest noise level to search at.

    Under clipping, the likeliest noise for an unfinished scene can be so high that nothing more is
    worth adding, though the plain residual is small.
    """
    squares = view.masked((view.observed - view.mean).square()).mean((1, 2, 3))
    if view.seen is not None:
        squares = squares / view.seen.float().mean((1, 2, 3))
    levels = torch.arange(scorer.ladder.rungs, device=squares.device)
    return torch.searchsorted(scorer.ladder.scale(levels), 3 * squares.sqrt())


def could_hide(traits: Traits, weight: Tensor) -> Tensor:
    """``[B]``: whether noise or a mask could hide an object."""
    return (traits.faintest * weight.mean((1, 2, 3)) / 2 < _FAINT) | (weight == 0).flatten(1).any(1)


def find_peaks(
    scorer: Scorer, traits: Traits, view: View, image: Tensor, most: int
) -> tuple[Tensor, Tensor, Tensor]:
    """The worst places in each residual, the worst first: pixels ``[B, most, 2]``; whether each is
    worth trying an object at; and whether it is beyond what noise would explain."""
    residual = view.masked(view.observed - view.mean)
    if not residual.abs().max() > scorer.step / 2:
        nothing = residual.new_zeros(len(residual), 0, dtype=torch.bool)
        return residual.new_zeros(len(residual), 0, 2), nothing, nothing
    slope, weight = _pulls(scorer, view, residual)
    places: list[Tensor] = []
    strengths = []
    for width in (traits.side / 2.7, traits.side / 8):
        if places and width < 0.7:
            break
        stride = max(int(width / 1.5), 1)
        down, across = (_kernels(size, stride, max(width, 0.5), slope) for size in slope.shape[2:])
        variance = down.square() @ weight @ across.square().T
        strength = ((down @ slope @ across.T).square() / variance.clamp(min=1e-20)).sum(1)
        slack: Tensor | float = min(scorer.likelihood.tolerance / 2, _MOST_SLACK)
        if scorer.slack is not None:
            slack = scorer.slack[image, 0, ::stride, ::stride].clamp(min=slack)
        if scorer.likelihood.tolerance or scorer.slack is not None:
            strength = strength * ((down @ residual @ across.T).abs().amax(1) > slack)
        strength = strength * (strength == functional.max_pool2d(strength, 3, 1, 1))
        top, index = strength.flatten(1).topk(min(2 * most, strength[0].numel()))
        places.append(torch.stack([index % len(across), index // len(across)], -1) * stride + 0.5)
        strengths.append(top)
    strength, order = torch.cat(strengths, 1).sort(1, descending=True)
    pixels = torch.cat(places, 1).take_along_dim(order[..., None], 1)
    repeated = (torch.cdist(pixels, pixels) < traits.side / 2).tril(-1).any(2)
    strength, order = strength.masked_fill(repeated, 0.0).topk(min(most, strength.shape[1]))
    chance = 5 + 2 * scorer.channels
    strong = strength > chance + 2 * math.log(scorer.height * scorer.width) + 4
    weak = (strength > chance) & could_hide(traits, weight)[:, None]
    return pixels.take_along_dim(order[..., None], 1), strong | weak, strong


def _pulls(scorer: Scorer, view: View, residual: Tensor) -> tuple[Tensor, Tensor]:
    """How strongly each pixel asks for a change, and that pull's variance under the noise."""
    slope, weight = scorer.slopes(view)
    seen = view.masked(torch.ones_like(slope[:, :1]))

    def mean(values: Tensor) -> Tensor:
        return seen * values.sum((2, 3), keepdim=True) / seen.sum((2, 3), keepdim=True).clamp(min=1)

    approximate = scorer.windowed is not None and not scorer.exact
    if not (approximate or isinstance(scorer.likelihood, Gaussian | Poisson)):
        # A heavy tail takes a missing object for outliers, and hardly pulls at all.
        scale = mean(weight).clamp(min=1e-20).rsqrt()
        clipped = residual.clamp(-4 * scale, 4 * scale)
        weight = seen / mean(clipped.square()).maximum(scale.square())
        slope = clipped * weight
    # A pull that is the same everywhere is no object. Clipped pixels give one in a clean image.
    return slope - mean(slope), weight


def _kernels(size: int, stride: int, width: float, like: Tensor) -> Tensor:
    """A Gaussian blur along one axis, as a matrix that keeps every ``stride``-th pixel."""
    pixels = torch.arange(size, device=like.device, dtype=like.dtype)
    exponent = ((pixels[::stride, None] - pixels) / width).square() / 2
    kernels = (-exponent.clamp(max=12)).exp() * (exponent < 12)
    return kernels / kernels.sum(1, keepdim=True)
