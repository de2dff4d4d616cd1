"""Where tempering starts: at the prior, or at a mixture that is fitted to the posterior.

A fitted start spares most stages, but no run can find what it leaves out. So it is trusted only if
the search for modes seems complete, and if its weights show that it is near the posterior.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from inference.models import laplace
from inference.models.mixtures import Mixture, affordable_components
from inference.models.target import Particles, Target
from inference.particles.loop import effective_size
from inference.particles.tempering import solve_step

KEEP = 0.6  #: of the ESS, at each stage
#: A start is near the posterior if its first step in b is this long. From a fitted start that is
#: not, the path must widen, which the ESS does not see: a Gaussian process lost 0.6 nats so.
_NEAR = 0.25
_SEARCHED = 4000  #: the prior's draws, at least, among which modes are sought
_TRIAL = 512  #: draws that try a start
_PILOT = 2000  #: particles, whose covariance is of no use beyond about 120 dimensions
_STRETCH = 3.0  #: of the prior's draws, to look in its tails


@dataclass(frozen=True)
class Start:
    target: Target
    complete: bool  #: whether the search seems to have found every mode
    step: float
    log_bound: float  #: an importance estimate of the log evidence, less its error

    @property
    def trusted(self) -> bool:
        return self.complete and self.step > _NEAR

    @staticmethod
    def tried(target: Target, mixture: Mixture, complete: bool) -> "Start":
        target = replace(target, mixture=mixture)
        ratios = target.sample(_TRIAL).log_ratio
        error = min(3 / max(float(effective_size(ratios)), 1.0) ** 0.5, 1.0)
        bound = float(ratios.logsumexp(0)) - math.log(_TRIAL) - error
        return Start(target, complete, _first_step(ratios), bound)


def fitted_start(
    coordinates: list[Target], draws: Particles, pilot: Callable[[Target, int], Tensor]
) -> Start | None:
    """The best fit, unless the model has none or the prior is near enough.

    Args:
        coordinates: The centred target, and the non-centred one if that differs.
        draws: From the prior, in the first of those.
        pilot: Tempers so many particles from a target's start, and returns them.
    """
    target, found = coordinates[0], []
    space, width = target.space, len(target.space.columns)
    smooth = not space.others and not space.model.mappers["score"].loops
    if not smooth or not 0 < width <= laplace.MOST_DIMENSIONS:
        return None
    far, matters = _tails(target, draws)
    if _first_step(draws.log_ratio) > _NEAR and not matters:
        return None
    for each in coordinates:
        own = [draws, far] if each is target else []
        if (lacking := _SEARCHED - sum(map(len, own))) > 0:
            own.append(each.sample(lacking))
        if fit := laplace.fit(each, Particles.cat(own)):
            found.append(Start.tried(each, *fit))
            if found[-1].trusted:
                return found[-1]
    complete = [start for start in found if start.complete]
    if complete and width**2 < 8 * _PILOT:
        # The modes are known, but a Gaussian at a mode is not the posterior's shape.
        first = max(complete, key=lambda start: start.log_bound).target
        rows = pilot(first, _PILOT)
        for each in coordinates:
            points = rows if each.space is first.space else first.space.switch(rows)
            mixture = Mixture.fit(points, affordable_components(points))
            found.append(Start.tried(each, mixture.defended(laplace.WIDE_SHARE), True))
    if trusted := [start for start in found if start.trusted]:
        return max(trusted, key=lambda start: start.step)
    return max(found, key=lambda start: start.log_bound, default=None)


def _first_step(log_ratio: Tensor) -> float:
    ratio = log_ratio[log_ratio.isfinite()][None]
    if not ratio.numel():
        return 0.0
    ess = ratio.new_full((1,), KEEP * ratio.numel())
    return float(solve_step(torch.zeros_like(ratio), ratio, ess, torch.ones_like(ess)))


def _tails(target: Target, draws: Particles) -> tuple[Particles, bool]:
    """Stretched draws that are less likely than any of the prior's own, and whether by importance
    sampling they hold over a twentieth as much of the posterior as the rest."""
    own, centre = draws[:_TRIAL], draws.values.median(0).values
    far = target.score(centre + _STRETCH * (own.values - centre))
    weights = far.log_target(1.0) - own.log_start + len(centre) * math.log(_STRETCH)
    beyond = far.log_start < own.log_start.min()
    mass = weights[beyond].logsumexp(0) - math.log(len(own))
    return far[beyond], bool(mass > draws.log_ratio.logsumexp(0) - math.log(20 * len(draws)))
