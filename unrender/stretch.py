"""From pixel values to shades, so that faint and bright objects both show.

Counts get the asinh stretch (Lupton et al., 2004): linear near the background, and logarithmic far
from it. An ordinary picture in 0..1 is left as it is.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

_SD_PER_MAD = 1.4826  # for a Gaussian
_HEADROOM = 30  # linear ranges up to white; past that, a few bright cores would dim all the rest
_MOST_PIXELS = 1_000_000  # that the quantiles are taken from


@dataclass(frozen=True)
class Stretch:
    low: float  #: the value that shows as black
    high: float  #: and as white
    residual: float  #: the residual at either end of its own, linear scale
    background: float = 0.0
    softening: float = 1e3  #: the distance from the background within which it is linear

    def forward(self, values: Any) -> Any:
        return np.arcsinh((values - self.background) / self.softening)

    def inverse(self, values: Any) -> Any:
        return np.sinh(values) * self.softening + self.background

    def shade(self, values: np.ndarray) -> np.ndarray:
        """In 0..1."""
        black, white = self.forward(self.low), self.forward(self.high)
        return ((self.forward(values) - black) / (white - black)).clip(0, 1)


def choose(posterior: Any) -> Stretch:
    """One stretch for a posterior's image and its reconstruction."""
    image, residual = _sample(posterior.image), abs(_sample(posterior.residual))
    model = colours(posterior.reconstruction)
    # The tails keep a hot pixel from setting the scale. The reconstruction has the rare objects.
    low, tenth, middle, ninetieth, bright = np.quantile(
        image, [1e-3, 0.1, 0.5, 0.9, 0.995]
    ).tolist()
    low, high = min(low, float(model.min())), max(bright, float(model.max()))
    noise = _SD_PER_MAD * float(np.median(residual))
    limit = max(4 * noise, float(np.quantile(residual, 0.99)))
    if model.min() >= -0.5 and model.max() <= 1.5 and (model.shape[2] == 3 or high - low > 0.5):
        return Stretch(0.0, 1.0, max(limit, 0.1))
    span = high - low or 1.0
    # Objects that cover a tenth of the image, as cells do, stay in the linear part.
    softening = max(3 * noise, ninetieth - middle, middle - tenth, 1e-3 * span)
    white = min(low + span, max(bright, middle + _HEADROOM * softening))
    return Stretch(low, white, limit or 0.1 * span, middle, softening)


def colours(planes: Tensor) -> np.ndarray:
    """``[C, H, W]`` as ``[H, W, 1 or 3]``, without alpha."""
    return planes[: 3 if len(planes) > 2 else 1].float().movedim(0, -1).numpy(force=True)


def _sample(planes: Tensor) -> np.ndarray:
    values = colours(planes).ravel()
    return values[:: values.size // _MOST_PIXELS + 1]
