"""Where light adds, an object that the pilot missed is a dim one, and few of the prior's are.

So most spare objects take their brightness from the part of its prior that the noise could hide.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from inference.scenes.traits import Amplitude
from programs.prior import Prior
from programs.vectorized import Run

_SHARE = 0.8
_LOUDNESS = 12.0  # the squared signal-to-noise ratio over which an object's weight falls by e
_NARROWEST = 0.15


@dataclass
class Dimmer:
    """For each image, a logistic over the log of an object's light."""

    amplitude: Amplitude
    site: int
    centre: Tensor  #: ``[B]``
    scale: Tensor

    @staticmethod
    def of(prior: Prior, amplitude: Amplitude | None, weight: Tensor) -> "Dimmer | None":
        """``weight`` is each image's mean precision of a pixel."""
        if amplitude is None:
            return None
        light = amplitude.of(prior.survey[:, amplitude.column].double())
        if not (light > 0).all():
            return None
        shares = (-weight[:, None] * amplitude.energy * light.square() / _LOUDNESS).softmax(1)
        centre = shares @ light.log()
        spread = (shares * (light.log() - centre[:, None]).square()).sum(1).sqrt()
        site = int(prior.columns.site[amplitude.column])
        return Dimmer(amplitude, site, centre, (0.6 * spread).clamp(min=_NARROWEST))

    def fill(self, objects: Tensor, image: Tensor) -> None:
        """Set the brightness of most of these objects, and leave the rest to the prior."""
        choice, point = self.centre.new_empty(2, len(image)).uniform_()
        light = (self.centre[image] + self.scale[image] * point.logit(1e-12)).exp()
        values = self.amplitude.value(light).where(choice < _SHARE, torch.nan)
        objects[:, self.amplitude.column] = values.to(objects.dtype)

    def log_tilt(self, run: Run, image: Tensor) -> Tensor:
        """The log of the brightness's density here, over its density under the prior."""
        light = self.amplitude.of(run.values[:, self.amplitude.column].double())
        z, slope = (
            (light.log() - self.centre[image]) / self.scale[image],
            self.amplitude.slope(light),
        )
        own = logsigmoid(z) + logsigmoid(-z) + (slope.abs() / (light * self.scale[image])).log()
        ratio = (own - run.log_probs[:, self.site]).nan_to_num(-torch.inf) + math.log(_SHARE)
        return torch.logaddexp(ratio, torch.full_like(ratio, math.log(1 - _SHARE)))
