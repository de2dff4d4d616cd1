"""How an image scatters round its rendering. Pixels are independent given the scene.

Where the scale is left out, it is the latent site ``noise``: uniform over a ladder of levels 1%
apart, from the rounding error of the image's depth up to four times full brightness. That is a
log-uniform prior, on a ladder so that particles with the same noise can share their work.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import pyro.distributions as dist
import torch
from torch import Tensor

from programs.vectorized import log_density
from renderers.batching import Rowwise
from renderers.record import Record, select

RUNG = 0.01
_LOG_ROOT_TAU = 0.5 * math.log(math.tau)


@dataclass(frozen=True)
class Ladder:
    """The noise levels that a scene may have. A fixed scale is a ladder of one rung."""

    lowest: float
    rungs: int

    def scale(self, level: Tensor) -> Tensor:
        return (level.double() * RUNG).exp().mul(self.lowest).float()


@dataclass
class Given:
    """What the likelihood of R windows depends on, beside their means."""

    scale: Tensor  #: ``[R, 1, 1, 1]``
    step: float  #: the quantisation of an integer image, which is censored; 0 for floats
    world: Record | None


def side_and_value(observed: Tensor, step: float) -> tuple[Tensor | None, Tensor]:
    """-1 or 1 where a pixel is clipped at black or white, and then the bound that it passed."""
    if not step:
        return None, observed
    value = observed.clamp(step / 2, 1 - step / 2)
    return (observed - value).sign(), value


def _clipped(observed: Tensor, step: float) -> tuple[Tensor | slice, ...] | None:
    """An index of the pixels that are black or white, if any is. One image may be repeated."""
    if not step or not observed.numel():
        return None
    repeated = observed.ndim > 1 and observed.stride(0) == 0
    pixels = observed[0] if repeated else observed
    low, high = pixels.aminmax()
    if low > step / 2 and high < 1 - step / 2:
        return None
    at = ((pixels - 0.5).abs_() > 0.5 - step / 2).nonzero(as_tuple=True)
    return (slice(None), *at) if repeated else at


class Likelihood(ABC):
    #: Whether integer pixels are counts, rather than fractions of full brightness.
    counts = False
    #: Whether a window can be scored without the rest of the frame.
    local = True
    #: A local misfit smaller than this is put down to the renderer, and does not count in ``fits``.
    tolerance = 0.0

    def ladder(self, step: float, peak: float) -> Ladder:
        return Ladder(1.0, 1)

    @abstractmethod
    def distribution(self, mean: Tensor, scale: Tensor, world: Record | None) -> Any:
        """The distribution of one image before it is clipped."""

    def sample(self, mean: Tensor, given: Given) -> Tensor:
        return self.distribution(mean, given.scale, given.world).sample()

    @abstractmethod
    def log_prob(self, observed: Tensor, mean: Tensor, given: Given) -> Tensor:
        """Each pixel's log density, less :meth:`constant`."""

    def constant(self, observed: Tensor) -> Tensor:
        """The part of each pixel's log density that no scene changes."""
        return observed.new_zeros(())

    @abstractmethod
    def weight(self, observed: Tensor, mean: Tensor, given: Given) -> Tensor:
        """Each pixel's weight in a least-squares step."""

    def curvature(self, observed: Tensor, mean: Tensor, given: Given) -> Tensor:
        """Minus the second derivative of each pixel's log density, where that is not its weight.
        Weights make a step safe, and curvatures give the posterior's width."""
        return self.weight(observed, mean, given)

    @abstractmethod
    def quantiles(self, observed: Tensor, mean: Tensor, given: Given) -> tuple[Tensor, Tensor]:
        """P(pixel < observed) and P(pixel <= observed)."""

    def slope(self, observed: Tensor, mean: Tensor, given: Given) -> Tensor:
        """The derivative of each pixel's log density in its mean."""
        with torch.enable_grad():
            mean = mean.detach().requires_grad_()
            log_prob = self.log_prob(observed, mean, given).sum()
            if not log_prob.requires_grad:
                return (observed - mean.detach()) * self.weight(observed, mean.detach(), given)
            return torch.autograd.grad(log_prob, mean)[0].nan_to_num(0.0, 0.0, 0.0)


class Scatter(Likelihood):
    """Noise of one scale, added to the rendering."""

    def __init__(self, scale: float | None = None, tolerance: float = 0.0) -> None:
        if scale is not None and not 0 < scale < math.inf:
            raise ValueError(f"a likelihood's scale must be positive, or None to infer it: {scale}")
        self.scale, self.tolerance = scale and float(scale), tolerance

    def ladder(self, step: float, peak: float) -> Ladder:
        if self.scale is not None:
            return Ladder(self.scale, 1)
        lowest = min(step or 1 / 255, 1 / 255) / math.sqrt(12)
        return Ladder(lowest, math.ceil(math.log(4 * max(peak, 1.0) / lowest) / RUNG))

    @abstractmethod
    def log_pdf(self, z: Tensor) -> Tensor: ...

    @abstractmethod
    def log_cdf(self, z: Tensor) -> Tensor: ...

    def of_residual(self, residual: Tensor, side: Tensor | None, scale: Tensor) -> Tensor:
        z = residual / scale
        inside = self.log_pdf(z) - scale.log()
        return inside if side is None else torch.where(side == 0, inside, self.log_cdf(-side * z))

    def log_prob(self, observed: Tensor, mean: Tensor, given: Given) -> Tensor:
        side, value = side_and_value(observed, given.step)
        return self.of_residual(value - mean, side, given.scale)

    def quantiles(self, observed: Tensor, mean: Tensor, given: Given) -> tuple[Tensor, Tensor]:
        low, high = (
            self.log_cdf(((observed + half - mean) / given.scale).double()).exp()
            for half in (-given.step / 2, given.step / 2)
        )
        side, _ = side_and_value(observed, given.step)
        if side is None:
            return low, high
        return low.masked_fill(side < 0, 0.0), high.masked_fill(side > 0, 1.0)


class Gaussian(Scatter):
    """Gaussian noise of standard deviation ``scale``, which is inferred if it is left out."""

    def distribution(self, mean: Tensor, scale: Tensor, world: Record | None) -> Any:
        return dist.Normal(mean, scale, validate_args=False)

    def sample(self, mean: Tensor, given: Given) -> Tensor:
        return torch.randn_like(mean).mul_(given.scale).add_(mean)

    def log_pdf(self, z: Tensor) -> Tensor:
        return -0.5 * z * z - _LOG_ROOT_TAU

    def log_cdf(self, z: Tensor) -> Tensor:
        # As torch.special.log_ndtr, from calls that vectorise. Past -10 a series takes over.
        far = z.clamp(max=-10.0)
        series = 50 - 0.5 * far * far + (1 / 100 - 1 / (far * far))
        return (torch.erfc(z.clamp(-10.0, 9.0) * -math.sqrt(0.5)) * (-5 / far)).log() + series

    def weight(self, observed: Tensor, mean: Tensor, given: Given) -> Tensor:
        return given.scale.pow(-2).expand_as(mean)

    def slope(self, observed: Tensor, mean: Tensor, given: Given) -> Tensor:
        side, value = side_and_value(observed, given.step)
        z = (value - mean) / given.scale
        if side is None:
            return z / given.scale
        beyond = -side * z
        near = beyond.clamp(-5.0, 9.0)
        hazard = self.log_pdf(near).exp() * 2 / torch.erfc(near * -math.sqrt(0.5))
        return torch.where(side == 0, z, side * torch.maximum(hazard, -beyond)) / given.scale


class Cauchy(Scatter):
    """Heavy-tailed noise, for real images that the renderer only approximates.

    Args:
        scale: Its half-width, which is inferred if it is left out.
        tolerance: How far a patch may be off, on average, before ``fits`` holds it against the
            scene. A renderer's errors are not independent between pixels, so some must be allowed.
    """

    def __init__(self, scale: float | None = None, tolerance: float = 0.1) -> None:
        super().__init__(scale, tolerance)

    def distribution(self, mean: Tensor, scale: Tensor, world: Record | None) -> Any:
        return dist.Cauchy(mean, scale, validate_args=False)

    def sample(self, mean: Tensor, given: Given) -> Tensor:
        angle = torch.rand_like(mean).sub_(0.5).mul_(math.pi * (1 - 1e-7))
        return angle.tan_().mul_(given.scale).add_(mean)

    def log_pdf(self, z: Tensor) -> Tensor:
        return (z * z).add(1).log().neg() - math.log(math.pi)

    def log_prob(self, observed: Tensor, mean: Tensor, given: Given) -> Tensor:
        if mean.requires_grad:
            return super().log_prob(observed, mean, given)
        terms = (observed - mean).square_().add_(given.scale.square()).log_()
        terms = torch.sub((given.scale / math.pi).log(), terms, out=terms)
        if (at := _clipped(observed.expand_as(terms), given.step)) is not None:
            observed, mean, scale = (x.expand_as(terms)[at] for x in (observed, mean, given.scale))
            terms[at] = super().log_prob(observed, mean, Given(scale, given.step, None))
        return terms

    def slope(self, observed: Tensor, mean: Tensor, given: Given) -> Tensor:
        slopes = (observed - mean).mul_(self.weight(observed, mean, given))
        if (at := _clipped(observed.expand_as(slopes), given.step)) is not None:
            observed, mean, scale = (x.expand_as(slopes)[at] for x in (observed, mean, given.scale))
            slopes[at] = super().slope(observed, mean, Given(scale, given.step, None))
        return slopes

    def log_cdf(self, z: Tensor) -> Tensor:
        return torch.atan2(torch.ones_like(z), -z).log() - math.log(math.pi)

    def weight(self, observed: Tensor, mean: Tensor, given: Given) -> Tensor:
        return (observed - mean).square_().add_(given.scale.square()).reciprocal_().mul_(2)

    def curvature(self, observed: Tensor, mean: Tensor, given: Given) -> Tensor:
        weight = self.weight(observed, mean, given)
        return weight * (weight * given.scale.square() - 1)


class Poisson(Likelihood):
    """Photon counts. The renderer gives each pixel's expected count."""

    counts = True
    _FAINTEST = 1e-9

    def distribution(self, mean: Tensor, scale: Tensor, world: Record | None) -> Any:
        return dist.Poisson(mean.clamp(min=self._FAINTEST), validate_args=False)

    def log_prob(self, observed: Tensor, mean: Tensor, given: Given) -> Tensor:
        rate = mean.double().clamp(min=self._FAINTEST)
        return observed * rate.log() - rate

    def constant(self, observed: Tensor) -> Tensor:
        return -(observed.double() + 1).lgamma()

    def weight(self, observed: Tensor, mean: Tensor, given: Given) -> Tensor:
        return 1 / mean.clamp(min=0.01)

    def slope(self, observed: Tensor, mean: Tensor, given: Given) -> Tensor:
        return (observed - mean) * self.weight(observed, mean, given)

    def quantiles(self, observed: Tensor, mean: Tensor, given: Given) -> tuple[Tensor, Tensor]:
        counts, rate = observed.double(), mean.double().clamp(min=self._FAINTEST)
        return torch.special.gammaincc(counts, rate), torch.special.gammaincc(counts + 1, rate)


class Custom(Likelihood):
    """A user's ``(mean, world) -> Distribution`` for one whole, uncensored image."""

    local = False
    _REPLICAS = 199

    def __init__(self, fn: Callable[..., Any]) -> None:
        self.fn = fn
        self._log_probs = Rowwise(self._log_prob)

    def distribution(self, mean: Tensor, scale: Tensor | None, world: Record | None) -> Any:
        fn = self.fn(mean, world)
        if not isinstance(fn, torch.distributions.Distribution) or (
            fn.batch_shape + fn.event_shape != mean.shape
        ):
            raise ValueError(
                "the likelihood of site 'image' must be a distribution over its pixels"
            )
        while isinstance(fn, torch.distributions.Independent):
            fn = fn.base_dist
        return fn

    def _log_prob(self, observed: Tensor, mean: Tensor, world: Record | None = None) -> Tensor:
        terms = log_density(self.distribution(mean, None, world), observed)[0]
        shared = mean.numel() // terms.numel()
        return (terms.reshape(terms.shape + (1,) * (3 - terms.ndim)) / shared).expand_as(mean)

    def _each(self, mean: Tensor, given: Given) -> list[Any]:
        worlds = [given.world and select(given.world, row) for row in range(len(mean))]
        return [self.distribution(frame, None, world) for frame, world in zip(mean, worlds)]

    def log_prob(self, observed: Tensor, mean: Tensor, given: Given) -> Tensor:
        return self._log_probs(
            observed.expand_as(mean), mean, *([given.world] if given.world else [])
        )

    def sample(self, mean: Tensor, given: Given) -> Tensor:
        return torch.stack([fn.sample() for fn in self._each(mean, given)]).float()

    def weight(self, observed: Tensor, mean: Tensor, given: Given) -> Tensor:
        # The mean squared slope at replicas estimates the Fisher information.
        with torch.enable_grad():
            mean = mean.detach().requires_grad_()
            total = self.log_prob(self.sample(mean.detach(), given), mean, given).sum()
            slope = (
                torch.autograd.grad(total, mean)[0]
                if total.requires_grad
                else torch.ones_like(mean)
            )
        return (
            slope.nan_to_num(0.0, 0.0, 0.0).square().mean((1, 2, 3), keepdim=True).expand_as(mean)
        )

    def quantiles(self, observed: Tensor, mean: Tensor, given: Given) -> tuple[Tensor, Tensor]:
        below, within = torch.zeros_like(mean), torch.ones_like(mean)
        for _ in range(self._REPLICAS):
            replica = self.sample(mean, given)
            below, within = below + (replica < observed), within + (replica <= observed)
        return below.double() / (self._REPLICAS + 1), within.double() / (self._REPLICAS + 1)
