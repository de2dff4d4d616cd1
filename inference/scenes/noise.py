"""What a chain's residuals say: how noisy the image is, and how many independent pixels it has."""

import math

import numpy as np

from inference.scenes.chain import Chain
from inference.scenes.kernels import jobs
from inference.scenes.kernels.state import MEAN, NOISE, SCALE, SLOPES, WEIGHTS
from programs.likelihoods import RUNG, Gaussian, Scatter

_BLOCKS = 5  # sides of 1 to 16 pixels
_RARE = 9.0  # white noise passes for texture with a probability under exp(-9), at each side
_FAINT = 0.1  # of the objects' greatest contrast: fainter pixels are not theirs


def _residual(chain: Chain) -> float:
    """Its root mean square."""
    gaps = chain.target.frame(chain.target.image) - chain.plane(MEAN)
    if chain.target.observation.seen is not None:
        np.nan_to_num(gaps, copy=False)
    return math.sqrt(
        float(np.einsum("chw,chw->h", gaps, gaps).sum(dtype=float)) / max(chain.target.seen, 1)
    )


def soften(chain: Chain) -> None:
    """Take the noise to be as large as the residual. A search has fewer local optima then."""
    if isinstance(chain.target.scene.likelihood, Scatter):
        chain.world[SCALE] = max(_residual(chain), chain.target.ladder.lowest)


def log_likelihood(chain: Chain, rung: float) -> float:
    """Move the chain to this rung of the noise ladder."""
    chain.world[NOISE], chain.world[SCALE] = (
        rung,
        chain.target.ladder.lowest * math.exp(RUNG * int(rung)),
    )
    return chain.do([(jobs.SCORE, 0, 0)])


def fit(chain: Chain) -> None:
    """Climb to the likeliest rung. Clipping can put it well above the residual's own size."""
    target = chain.target
    rung, step = target.rung(_residual(chain)), 0
    if target.ladder.rungs > 1 and (
        target.step or not isinstance(target.scene.likelihood, Gaussian)
    ):
        step = 32 if rung > 1 else 2
    scores = {rung: log_likelihood(chain, rung)} if step else {}
    while step:
        for tried in (rung + step, rung - step):
            if 0 < tried < target.ladder.rungs and tried not in scores:
                scores[tried] = log_likelihood(chain, tried)
        best = max(scores, key=scores.__getitem__)
        rung, step = best, step if best != rung else step // 4
    chain.world[NOISE], chain.world[SCALE] = rung, target.ladder.lowest * math.exp(RUNG * int(rung))


def power(chain: Chain) -> float:
    """The share of pixels that are independent, on the objects, by the method of batch means.

    The likelihood's slopes have mean 0 and variance at most 1, in units of the noise. So the sum
    over a block has at most its area as its variance, unless they are correlated or larger there.
    """
    if not chain.target.scene.likelihood.calibrated or not chain.tiles.count.any():
        return 1.0
    target, mean = chain.target, chain.plane(MEAN)
    known = hasattr(target.scene.windowed, "background")
    empty = chain.plane(chain.status.backdrop) if known else np.median(mean, (1, 2), keepdims=True)
    contrast = np.abs(mean - empty).max(0)
    covered = contrast > _FAINT * contrast.max()
    if not ((np.abs(target.frame(target.image) - mean) > target.step / 2) & covered).any():
        return 1.0  # clipped pixels have a slope even then
    chain.do([(jobs.PULL, 0, 0)])
    sums, longest = chain.plane(SLOPES) / np.sqrt(chain.plane(WEIGHTS) + np.float32(1e-30)), 1.0
    sums -= sums[:, covered].mean(1)[:, None, None]  # an even error is the world's to mend
    sums, areas = sums * covered, covered.astype("f4")
    for _ in range(_BLOCKS):
        if total := float(areas.sum()):
            count = len(sums) * total**2 / float(np.square(areas).sum())  # of blocks, in effect
            variance = float(np.square(sums).sum(dtype=float)) / len(sums) / total
            if variance > 1 + 2 * math.sqrt(_RARE / count) + 2 * _RARE / count:
                longest = max(longest, variance)
        sums, areas = _pooled(sums), _pooled(areas)
    return 1 / longest


def _pooled(planes: np.ndarray) -> np.ndarray:
    rows = planes[..., :-1:2, :] + planes[..., 1::2, :]
    return rows[..., :-1:2] + rows[..., 1::2]
