"""The likelihood of a real detector: photon noise, read noise, a gain, an offset and a full well.

Electrons plus the variance of all other noise are taken to be Poisson, which matches the first two
moments, and is exact where there is no other noise.
"""

import math
from collections.abc import Callable
from typing import Any, Self

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import constraints

from programs.likelihoods import Gaussian, Given, Likelihood
from renderers.batching import map_leaves
from renderers.record import Record

Number = float | Callable[[Any], Any]
_FAINTEST = 1e-4  # electrons
_NORMAL = Gaussian()


def _gain(world: Any) -> Tensor:
    return pyro.param("gain", torch.tensor(1.0), constraint=constraints.positive)


def _offset(world: Any) -> Tensor:
    return pyro.param("offset", torch.tensor(0.0))


class Camera(Likelihood):
    """Raw pixels. The renderer gives electrons, which are ``(pixel - offset) * gain``.

    Any number may be a function of the world that returns a ``pyro.param``, for ``inference.fit``.

    Args:
        gain: Electrons for each pixel value. ``None`` is fitted to the images, as is an ``offset``.
        read_noise: Its sd, in the renderer's units.
        saturation: The pixel value at which the detector is full. Such pixels are censored.
        error: The share of an object's light by which its rendering may be wrong in each pixel. A
            few percent keeps a bright star whole under an imperfect point-spread function.
        patch: The distance over which those errors are alike, as an sd in pixels.
        hot_pixels: Whether to leave out lone pixels that stand far above or below their neighbours.
        electrons: If false, the renderer gives pixel values, and the gain only sets their noise.
    """

    counts = True
    functions = "gain", "offset", "read_noise", "saturation", "error", "patch"

    def __init__(
        self,
        gain: Number | None = 1.0,
        offset: Number | None = 0.0,
        read_noise: Number = 0.0,
        saturation: Number | None = None,
        *,
        error: Number = 0.0,
        patch: Number = 1.6,
        hot_pixels: bool = False,
        electrons: bool = True,
    ) -> None:
        for name, value in {"gain": gain, "read_noise": read_noise, "error": error}.items():
            if isinstance(value, int | float) and not (0 <= value < math.inf and gain != 0):
                raise ValueError(f"a camera's {name} must be positive and finite, not {value}")
        self.unknown = [name for name, x in (("gain", gain), ("offset", offset)) if x is None]
        self.gain, self.offset = (
            _gain if gain is None else gain,
            _offset if offset is None else offset,
        )
        self.saturation = math.inf if saturation is None else saturation
        self.read_noise, self.error, self.patch = read_noise, error, patch
        self.hot_pixels, self.electrons = hot_pixels, electrons
        self._fixed: Camera | None = None

    def wrapped(self, wrap: Callable[[Any], Any], fixed: Likelihood | None = None) -> Self:
        """While the gain and offset are being fitted they only set the noise, and ``fixed``
        converts the rendering. Or else no flux could stay as it is (parameter expansion)."""
        other = super().wrapped(wrap)
        other._fixed = fixed if isinstance(fixed, Camera) else None
        return other

    def _number(self, name: str, world: Record | None) -> Any:
        value = getattr(self, name)
        if not callable(value):
            return value
        return value(world and map_leaves(lambda site: site[0], world))

    def full(self, world: Record | None) -> float:
        return float((self._fixed or self)._number("saturation", world))

    def patch_in(self, world: Record | None) -> float:
        return float((self._fixed or self)._number("patch", world)) if self.error else 0.0

    def measure(self, images: list[Tensor], empty: Tensor) -> dict[str, float]:
        """From the photon transfer curve, where the variance rises by 1 / gain with the pixel."""
        if not self.unknown:
            return {}
        from programs import measuring  # this imports SciPy

        gain, offset, read = (
            None if name in self.unknown else self._number(name, None)
            for name in ("gain", "offset", "read_noise")
        )
        found = measuring.photon_transfer(images, gain, offset, float(read or 0), empty)
        return {name: found[name] for name in self.unknown}

    def usable(self, pixels: Tensor) -> Tensor | None:
        from programs import measuring

        return ~measuring.hot_pixels(pixels).any(0, keepdim=True) if self.hot_pixels else None

    def to_pixels(self, mean: Tensor, given: Given) -> Tensor:
        if not self.electrons:
            return mean
        gain, offset = ((self._fixed or self)._number(n, given.world) for n in ("gain", "offset"))
        return mean / gain + offset

    def expected(self, mean: Tensor, given: Given) -> Tensor:
        return self.to_pixels(mean, given).clamp(max=self.full(given.world))

    def _law(self, mean: Tensor, given: Given) -> tuple[Tensor, Tensor, Any]:
        """The mean in pixel values, the Poisson rate, and the gain."""
        gain, offset = (self._number(name, given.world) for name in ("gain", "offset"))
        pixels, floor = self.to_pixels(mean, given), self._read(given) ** 2
        rate = ((pixels - offset) * gain + floor).maximum(torch.as_tensor(0.1 * floor + _FAINTEST))
        if given.variance is not None:
            rate = rate + given.variance * gain**2
        if given.light is not None:
            # While the error is being fitted, it has its own size.
            fitting = self._fixed and callable(self.error)
            area = 1 if fitting else math.tau * self.patch_in(given.world) ** 2
            rate = rate + area * (self._number("error", given.world) * given.light * gain) ** 2
        return pixels, rate, gain

    def _read(self, given: Given) -> Any:
        """The read noise in electrons."""
        unit = 1 if self.electrons else self._number("gain", given.world)
        return self._number("read_noise", given.world) * unit

    def _censored(
        self, observed: Tensor, given: Given, full: Callable[[], Any], own: Tensor
    ) -> Tensor:
        limit = self.full(given.world)
        if not given.full or limit == math.inf:
            return own
        return torch.where(observed >= limit, full(), own)

    def log_prob(self, observed: Tensor, mean: Tensor, given: Given) -> Tensor:
        pixels, rate, gain = self._law(mean, given)
        gap = (observed - pixels) * gain
        saddle = math.tau * ((rate + gap).clamp(min=0) + 1 / 6) / gain**2  # Stirling's formula

        def beyond() -> Tensor:
            return _NORMAL.log_cdf((pixels - self.full(given.world)) * gain / rate.sqrt())

        return self._censored(observed, given, beyond, -0.5 * (_deviance(gap, rate) + saddle.log()))

    def deviance(self, observed: Tensor, mean: Tensor, given: Given) -> Tensor:
        pixels, rate, gain = self._law(mean, given)
        own = _deviance((observed - pixels) * gain, rate)
        return self._censored(observed, given, lambda: own * (pixels < observed), own)

    def _per_pixel(self, given: Given) -> Any:
        """The slope of :meth:`to_pixels`."""
        return 1 / (self._fixed or self)._number("gain", given.world) if self.electrons else 1.0

    def weight(self, observed: Tensor, mean: Tensor, given: Given) -> Tensor:
        pixels, rate, gain = self._law(mean, given)
        own = (gain * self._per_pixel(given)) ** 2 / rate.clamp(min=0.01)
        return self._censored(observed, given, lambda: own * (pixels < observed), own)

    def slope(self, observed: Tensor, mean: Tensor, given: Given) -> Tensor:
        gap = (observed - self.to_pixels(mean, given)) / self._per_pixel(given)
        return gap * self.weight(observed, mean, given)

    def distribution(self, mean: Tensor, scale: Tensor, world: Record | None) -> Any:
        """The normal with its mean and variance."""
        worlds = world and map_leaves(lambda site: site[None], world)
        pixels, rate, gain = self._law(mean, Given(scale, 0.0, worlds))
        return dist.Normal(pixels, rate.sqrt() / gain, validate_args=False)

    def sample(self, mean: Tensor, given: Given) -> Tensor:
        pixels, rate, gain = self._law(mean, given)
        photons = (rate - self._read(given) ** 2).clamp(min=0)
        noise = torch.poisson(photons) - photons + (rate - photons).sqrt() * torch.randn_like(mean)
        return (pixels + noise / gain).clamp(max=self.full(given.world))

    def quantiles(self, observed: Tensor, mean: Tensor, given: Given) -> tuple[Tensor, Tensor]:
        pixels, rate, gain = self._law(mean, given)
        counts = ((observed - pixels).double() * gain + rate).clamp(min=0)
        low, high = (torch.special.gammaincc(counts + more, rate.double()) for more in (1e-9, 1))
        return low, high.masked_fill(observed >= self.full(given.world), 1.0)


def _deviance(gap: Tensor, rate: Tensor) -> Tensor:
    """Poisson's, for a count that is ``gap`` over its rate. Below no count it has a normal tail."""
    excess, negative = (gap / rate).clamp(min=-1 + 1e-5), (gap + rate).clamp(max=0)
    series = excess * excess * (0.5 + excess * (excess / 12 - 1 / 6))  # float32 would cancel
    half = torch.where(excess.abs() < 0.05, series, (1 + excess) * (1 + excess).log() - excess)
    return 2 * rate * half + negative**2 / (rate.clamp(max=1) + 1 / 6)
