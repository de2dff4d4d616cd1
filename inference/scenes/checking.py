"""Whether a scene explains its image: a predictive check on the worst local residual.

A global χ² cannot serve, since inferred noise grows until it absorbs a missed object. It cannot
hide that the residual is in one place, though. Each pixel becomes a normal score, by the randomised
probability integral transform, which is exact for counts and for clipped pixels. Scores are summed
over boxes of a few sizes, and held to a Bonferroni bound. A box that fails must also be off by more
than the renderer is allowed to be.
"""

import math
from dataclasses import dataclass
from functools import reduce
from statistics import NormalDist

import torch
from torch import Tensor
from torch.nn import functional

from inference.scenes.observations import Observation
from programs.batch import Scenes
from programs.context import seeded
from programs.likelihoods import Given
from programs.scene import Scene

#: The most that the check rejects of images that the program itself made.
FALSE_ALARMS = 0.01
SIDES = (1, 3, 7, 15)
_QUIET = 0.75  # the least share of its variance that the noise of counts may have
_BLOOM = 7  # the pixels across which a highlight spreads
_OUTLANDISH = 100.0  # nats by which a world may be less likely than any draw from its prior
# Compression and resizing shift flat colours a little, and bright ones more, and correlate noise.
_SHIFT, _TINT, _CORRELATION = 0.03, 0.08, 2.0
# They also smear edges, ring across a JPEG's block, and bleed colour across two. Each is a share of
# the contrast within so many pixels.
_SMEARS = {3: 0.45, 8: 0.22, 16: 0.14}


@dataclass(frozen=True)
class Misfit:
    """The worst patch that a scene leaves unexplained."""

    pixel: list[float]  #: its centre (x, y), in the file's pixels
    side: int  #: in the scene's pixels
    residual: float  #: its mean, in the worst channel
    score: float  #: how many standard deviations that is from what the noise would give
    cause: str = ""  #: where it is the whole image's, and known


def masked(observation: Observation, values: Tensor, fill: float = 0.0) -> Tensor:
    return values if observation.seen is None else values.where(observation.seen, fill)


def worst_misfit(
    scene: Scene,
    observation: Observation,
    particle: Scenes,
    mean: Tensor,
    given: Given,
    textured: bool,
) -> Misfit | None:
    """Check one particle, whose rendering is ``mean``. ``None`` means that it passes.

    Where the likelihood has found the residuals ``textured``, edges may be smeared.
    """
    rendering, mean = mean, scene.likelihood.to_pixels(mean, given)
    gap = masked(observation, observation.pixels - (mean.clamp(0, 1) if observation.step else mean))
    centre = observation.letterbox.to_source([size / 2 for size in gap.shape[:0:-1]])
    if (excess := _outlandishness(scene, particle)) > _OUTLANDISH:
        return Misfit(centre, max(gap.shape[1:]), float(gap.mean()), math.sqrt(2 * excess))
    ladder = scene.ladder(observation.step)
    # Rounding is never a misfit. Floats are given the rounding that their noise's floor stands for.
    rounding = observation.step / 2 or (ladder.rungs > 1) * ladder.lowest * math.sqrt(3)
    tolerance = max(scene.likelihood.tolerance, 1.001 * rounding)
    if textured:
        # Smoothing spreads clipped noise into a haze. Only roughness shows that it was noise.
        roughness = float((gap - gap.roll(2, -1)).abs().median())
        tolerance = max(tolerance, _SHIFT + min(float(given.scale.median()), 2 * roughness))
    if (level := scene.windowed.glare) is not None:
        glare = functional.max_pool2d(mean.amax(0, keepdim=True), _BLOOM, 1, _BLOOM // 2) > level
        gap = gap.masked_fill(glare & (gap > 0), 0.0)
    if gap.abs().max() <= tolerance and not scene.likelihood.counts:
        return None

    with seeded(0, gap.device):
        low, high = scene.likelihood.quantiles(observation.pixels[None], rendering[None], given)
        uniform = low.lerp(high, torch.rand_like(low))[0]
    scores = torch.erfinv((2 * uniform - 1).clamp(-1 + 1e-15, 1 - 1e-15)) * math.sqrt(2)
    seen = torch.ones_like(gap[:1]) if observation.seen is None else observation.seen.float()
    plain = seen.expand_as(gap) if given.light is None else seen * (given.light == 0)
    count = float(plain.sum())
    variance = float((scores * plain).square().sum()) / max(count, 1)
    shortfall = (1 - variance) * math.sqrt(count / 2)
    if scene.likelihood.counts and variance < _QUIET and shortfall > 5:
        cause = (
            f"the noise has {variance:.2g} of the variance that photons would give it, so the gain "
            "or the offset is wrong; programs.Camera takes both"
        )
        return Misfit(centre, max(gap.shape[1:]), float(gap.mean()), shortfall, cause)
    sides = [side for side in SIDES if side <= min(gap.shape[1:])]
    bound = -NormalDist().inv_cdf(FALSE_ALARMS / (2 * len(sides) * gap.numel()))
    allowed = tolerance * seen
    if textured:
        sides, bound = sides[1:] or sides, _CORRELATION * bound
        smears = [share * _contrast(mean, radius) for radius, share in _SMEARS.items()]
        smear = reduce(torch.maximum, smears, _TINT * mean.abs().amax(0))
        allowed = allowed.maximum((_SHIFT + smear) * seen)

    tables = [_integral(planes) for planes in (scores * seen, seen, gap, allowed)]
    worst = None
    for side in sides:
        areas = _box_sums(tables[1], side).clamp(min=1)
        surprise = _box_sums(tables[0], side).abs_().div_(areas.sqrt())
        if surprise.max() <= bound:
            continue
        gaps = _box_sums(tables[2], side)
        surprise *= gaps.abs() > _box_sums(tables[3], side)
        if (score := float(surprise.max())) > (worst.score if worst else bound):
            channel, y, x = map(int, torch.unravel_index(surprise.argmax(), surprise.shape))
            centre = observation.letterbox.to_source([x + side / 2, y + side / 2])
            worst = Misfit(centre, side, float(gaps[channel, y, x] / areas[0, y, x]), score)
    return worst


def _outlandishness(scene: Scene, particle: Scenes) -> float:
    """By how many nats the world is less likely than any of many draws from its prior. A world
    with no bounds can explain a blank image, by putting its lamps where they never are."""
    prior = scene.prior(particle.world.device)
    if not prior.has_world:
        return 0.0
    log_priors = prior.world.run(torch.cat([particle.world, prior.survey_worlds])).log_prior
    return float(log_priors[1:].min() - log_priors[0])


def _contrast(pixels: Tensor, radius: int) -> Tensor:
    """``[1, H, W]``: the widest range of any channel within ``radius`` of each pixel."""
    extremes = functional.pad(torch.stack([pixels, -pixels]), (radius,) * 4, value=-torch.inf)
    for dim in (-2, -1):
        extremes = reduce(torch.maximum, extremes.unfold(dim, 2 * radius + 1, 1).unbind(-1))
    return extremes.sum(0).amax(-3, keepdim=True)


def _integral(planes: Tensor) -> Tensor:
    return functional.pad(planes.double(), (1, 0, 1, 0)).cumsum_(2).cumsum_(1)


def _box_sums(integral: Tensor, side: int) -> Tensor:
    strips = integral[:, side:] - integral[:, :-side]
    return strips[..., side:] - strips[..., :-side]
