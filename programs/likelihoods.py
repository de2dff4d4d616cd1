"""How an image scatters round its rendering. Pixels are independent given the scene.

Where the scale is left out, it is the latent site ``noise``: uniform over a ladder of levels 1%
apart, from the rounding error of the image's depth up to four times full brightness. That is a
log-uniform prior, on a ladder so that particles with the same noise can share their work.
"""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import pyro.distributions as dist
import torch
from torch import Tensor

from programs.vectorized import log_density
from renderers.batching import Rowwise, map_leaves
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
    full: bool = True  #: false if no pixel is saturated
    variance: Tensor | None = None  #: each pixel's, from the user, beside the likelihood's own
    light: Tensor | None = None  #: how much of the objects' light the image has near each pixel

    @property
    def spread(self) -> Tensor:
        return self.scale if self.variance is None else (self.scale.square() + self.variance).sqrt()


def side_and_value(observed: Tensor, step: float) -> tuple[Tensor | None, Tensor]:
    """-1 or 1 where a pixel is clipped at black or white, and then the bound that it passed."""
    if not step:
        return None, observed
    value = observed.clamp(step / 2, 1 - step / 2)
    return (observed - value).sign(), value


class Likelihood(ABC):
    #: Whether integer pixels are counts, rather than fractions of full brightness.
    counts = False
    #: A local misfit smaller than this is put down to the renderer, and does not count in ``fits``.
    tolerance = 0.0
    #: Whether it is raised to the power that the residuals' effective number of pixels sets.
    calibrated = False
    #: The attributes that may hold a user's functions, in which a scene looks for ``pyro.param``.
    functions: tuple[str, ...] = ()
    #: Parameters that :meth:`measure` must find before it can be used.
    unknown: Sequence[str] = ()

    def wrapped(self, wrap: Callable[[Any], Any], fixed: "Likelihood | None" = None) -> Self:
        """With ``wrap`` of each of the user's functions. While they are being fitted, ``fixed`` is
        this likelihood as it was."""
        other = copy.copy(self)
        vars(other).update({n: wrap(f) for n in self.functions if callable(f := getattr(self, n))})
        return other

    def measure(self, images: list[Tensor], empty: Tensor) -> dict[str, float]:
        """First values of its parameters, given the levels of some ``empty`` frames of the
        prior."""
        return {}

    def usable(self, pixels: Tensor) -> Tensor | None:
        """``[1, H, W]``: false at any pixels that it cannot speak for."""
        return None

    def full(self, world: Record | None) -> float:
        """The pixel value at which it is saturated."""
        return math.inf

    def patch_in(self, world: Record | None) -> float:
        """If it wants ``Given.light``, the sd of the patch over which that is taken; or else 0."""
        return 0.0

    def to_pixels(self, mean: Tensor, given: Given) -> Tensor:
        """A rendering, in the image's units."""
        return mean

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
    def quantiles(self, observed: Tensor, mean: Tensor, given: Given) -> tuple[Tensor, Tensor]:
        """P(pixel < observed) and P(pixel <= observed)."""

    def expected(self, mean: Tensor, given: Given) -> Tensor:
        """The image's mean. It differs from the rendering where black or white clips the noise."""
        return mean.clamp(0, 1) if given.step else mean

    def deviance(self, observed: Tensor, mean: Tensor, given: Given) -> Tensor:
        """Twice what each pixel would gain from a perfect mean: for a Gaussian, its χ²."""
        best, own = (self.log_prob(observed, each, given) for each in (observed, mean))
        return 2 * (best - own).clamp(min=0)

    def residual(self, observed: Tensor, mean: Tensor, given: Given) -> Tensor:
        """In units of the noise, with a mean near 0 where the scene is right."""
        size = self.deviance(observed, mean, given).sqrt()
        return torch.where(observed < self.to_pixels(mean, given), -size, size)

    def weight(self, observed: Tensor, mean: Tensor, given: Given) -> Tensor:
        """Each pixel's weight in a least-squares step. By default the deviance is taken to be
        quadratic, through a point that is far enough from the pixel for rounding not to matter."""
        gap = mean - observed
        gap = gap + torch.where(gap < 0, -1e-3, 1e-3) * (observed.abs() + 0.01)
        return self.deviance(observed, observed + gap, given) / gap.square()

    def slope(self, observed: Tensor, mean: Tensor, given: Given) -> Tensor:
        """The derivative of each pixel's log density in its mean, as a least-squares step sees
        it."""
        return (observed - mean) * self.weight(observed, mean, given)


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

    @abstractmethod
    def partial_moment(self, z: Tensor) -> Tensor:
        """The integral of the CDF, up to a constant."""

    def expected(self, mean: Tensor, given: Given) -> Tensor:
        if not given.step:
            return mean
        above, beyond = (
            self.partial_moment((mean.double() - end) / given.spread) for end in (0, 1)
        )
        clipped = mean.clamp(0, 1)
        return (
            clipped
            + ((given.spread * (above - beyond) - clipped) / given.step).round().float()
            * given.step
        )

    def of_residual(self, residual: Tensor, side: Tensor | None, scale: Tensor) -> Tensor:
        z = residual / scale
        inside = self.log_pdf(z) - scale.log()
        return inside if side is None else torch.where(side == 0, inside, self.log_cdf(-side * z))

    def log_prob(self, observed: Tensor, mean: Tensor, given: Given) -> Tensor:
        side, value = side_and_value(observed, given.step)
        return self.of_residual(value - mean, side, given.spread)

    def quantiles(self, observed: Tensor, mean: Tensor, given: Given) -> tuple[Tensor, Tensor]:
        low, high = (
            self.log_cdf(((observed + half - mean) / given.spread).double()).exp()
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
        return torch.randn_like(mean).mul_(given.spread).add_(mean)

    def log_pdf(self, z: Tensor) -> Tensor:
        return -0.5 * z * z - _LOG_ROOT_TAU

    def partial_moment(self, z: Tensor) -> Tensor:
        return z * self.log_cdf(z).exp() + self.log_pdf(z).exp()

    def log_cdf(self, z: Tensor) -> Tensor:
        # As torch.special.log_ndtr, from calls that vectorise. Past -10 a series takes over.
        far = z.clamp(max=-10.0)
        series = 50 - 0.5 * far * far + (1 / 100 - 1 / (far * far))
        return (torch.erfc(z.clamp(-10.0, 9.0) * -math.sqrt(0.5)) * (-5 / far)).log() + series

    def residual(self, observed: Tensor, mean: Tensor, given: Given) -> Tensor:
        return self.slope(observed, mean, given) * given.spread  # unbiased even where clipped

    def weight(self, observed: Tensor, mean: Tensor, given: Given) -> Tensor:
        return given.spread.pow(-2).expand_as(mean)

    def slope(self, observed: Tensor, mean: Tensor, given: Given) -> Tensor:
        side, value = side_and_value(observed, given.step)
        z = (value - mean) / given.spread
        if side is None:
            return z / given.spread
        beyond = -side * z
        near = beyond.clamp(-5.0, 9.0)
        hazard = self.log_pdf(near).exp() * 2 / torch.erfc(near * -math.sqrt(0.5))
        return torch.where(side == 0, z, side * torch.maximum(hazard, -beyond)) / given.spread


class Textured(Gaussian):
    """A Gaussian for images whose residuals may be correlated, by texture, blur or compression.

    Such an image holds fewer independent pixels than it has, and the likelihood is raised to the
    power of that fraction, which the posterior reports. Under white noise the power is exactly 1.
    """

    calibrated = True


class Cauchy(Scatter):
    """Heavy-tailed noise, for real images that the renderer only approximates.

    As in :class:`Textured`, correlated residuals lower its power.

    Args:
        scale: Its half-width, which is inferred if it is left out.
        tolerance: How far a patch may be off, on average, before ``fits`` holds it against the
            scene. A renderer's errors are not independent between pixels, so some must be allowed.
    """

    calibrated = True

    def __init__(self, scale: float | None = None, tolerance: float = 0.1) -> None:
        super().__init__(scale, tolerance)

    def distribution(self, mean: Tensor, scale: Tensor, world: Record | None) -> Any:
        return dist.Cauchy(mean, scale, validate_args=False)

    def sample(self, mean: Tensor, given: Given) -> Tensor:
        angle = torch.rand_like(mean).sub_(0.5).mul_(math.pi * (1 - 1e-7))
        return angle.tan_().mul_(given.spread).add_(mean)

    def log_pdf(self, z: Tensor) -> Tensor:
        return (z * z).add(1).log().neg() - math.log(math.pi)

    def partial_moment(self, z: Tensor) -> Tensor:
        return z * self.log_cdf(z).exp() - z.square().log1p() / math.tau

    def log_cdf(self, z: Tensor) -> Tensor:
        return torch.atan2(torch.ones_like(z), -z).log() - math.log(math.pi)

    def weight(self, observed: Tensor, mean: Tensor, given: Given) -> Tensor:
        return (observed - mean).square_().add_(given.spread.square()).reciprocal_().mul_(2)


class Poisson(Likelihood):
    """Photon counts. The renderer gives each pixel's expected count."""

    counts = True
    _FAINTEST = 1e-9

    def distribution(self, mean: Tensor, scale: Tensor, world: Record | None) -> Any:
        return dist.Poisson(mean.clamp(min=self._FAINTEST), validate_args=False)

    def log_prob(self, observed: Tensor, mean: Tensor, given: Given) -> Tensor:
        # Relative to a perfect mean, and with the ratio's rounding put back, float32 is enough.
        rate, inverse = mean.clamp(min=self._FAINTEST), 1 / observed.clamp(min=1)
        ratio, excess = rate * inverse, rate - observed
        lost = torch.where(ratio < 2, excess * inverse - (ratio - 1), 0.0)
        return observed * (ratio.log() + lost) - excess

    def constant(self, observed: Tensor) -> Tensor:
        counts = observed.double()
        return counts.xlogy(counts) - counts - (counts + 1).lgamma()

    def weight(self, observed: Tensor, mean: Tensor, given: Given) -> Tensor:
        return 1 / mean.clamp(min=0.01)

    def quantiles(self, observed: Tensor, mean: Tensor, given: Given) -> tuple[Tensor, Tensor]:
        counts, rate = observed.double(), mean.double().clamp(min=self._FAINTEST)
        return torch.special.gammaincc(counts, rate), torch.special.gammaincc(counts + 1, rate)


class Custom(Likelihood):
    """A user's ``(mean, world) -> Distribution`` for one whole, uncensored image."""

    _REPLICAS = 199
    functions = ("fn",)

    def __init__(self, fn: Callable[..., Any]) -> None:
        self.fn = fn
        self._log_probs = Rowwise(self._log_prob)

    def wrapped(self, wrap: Callable[[Any], Any], fixed: Likelihood | None = None) -> Self:
        return type(self)(wrap(self.fn))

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
        parts: Any = observed.expand_as(mean), mean, *([given.world] if given.world else [])
        if len(mean) == 1:  # with no vmap, which cannot be lowered
            return self._log_prob(*map_leaves(lambda part: part[0], parts))[None]
        return self._log_probs(*parts)

    def sample(self, mean: Tensor, given: Given) -> Tensor:
        return torch.stack([fn.sample() for fn in self._each(mean, given)]).float()

    def quantiles(self, observed: Tensor, mean: Tensor, given: Given) -> tuple[Tensor, Tensor]:
        below, within = torch.zeros_like(mean), torch.ones_like(mean)
        for _ in range(self._REPLICAS):
            replica = self.sample(mean, given)
            below, within = below + (replica < observed), within + (replica <= observed)
        return below.double() / (self._REPLICAS + 1), within.double() / (self._REPLICAS + 1)
