"""A mixture of Laplace approximations, from which tempering has only a short way to go.

Newton's method climbs from many prior draws at once. Its Hessians are differences of gradients,
which are more rows of the same pass, so an iteration costs two runs of the model's Python.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from inference.models.mixtures import Mixture
from inference.models.target import Particles, Target
from programs.batch import Rows

MOST_DIMENSIONS = 512
_SEARCHES, _GENERATIONS = 3, 6
_ITERATIONS = 50
_PATIENCE = 10  #: iterations for the other climbs, once several have settled at the top
_CANDIDATES = 1024  #: the best prior draws, among which peaks are sought
_DIFFERENCE = 1e-5  #: in conditional sds
_LENGTHS = (4.0, 2.0, 1.0, 0.5, 0.2, 0.05)  #: multiples of Newton's step, all tried at once
_DAMPINGS = (1e-4, 1e-3, 1e-2, 0.1, 1.0, 10.0, 1e2, 1e4)  #: as are Levenberg's steps
_SETTLED = 1e-3  #: nats gained by a step
_NEGLIGIBLE = 12.0  #: nats below the heaviest mode
_HITS = 3  #: modes that were reached less often suggest others that never were
WIDE_SHARE = 0.2  #: of a start, in components with heavy tails


@dataclass
class _Climbs(Rows):
    points: Tensor
    heights: Tensor
    scales: Tensor  #: conditional sds, in which the Hessian has a unit diagonal
    curvatures: Tensor  #: the eigenvalues of minus that Hessian
    axes: Tensor
    gains: Tensor  #: of the last step


def fit(target: Target, draws: Particles) -> tuple[Mixture, bool] | None:
    """The modes that matter, and whether the search seems to have found them all.

    It has if each was reached several times, or if a further search finds no new one.
    """
    draws = draws[draws.log_target(1.0).isfinite()]
    if len(draws) < 4 * _HITS:
        return None
    quartiles = draws.values[:_CANDIDATES].quantile(draws.values.new_tensor([0.25, 0.75]), 0)
    spread = (quartiles[1] - quartiles[0]).clamp(min=1e-30)
    rows = min(max(target.space.program.chunk, 256), 1024)  # in one pass
    count = min(max(rows // (len(spread) + 1) // 3, _HITS), 40)
    best, searches, known = _best(draws), [], None
    peaks = _peaks(best, spread, _SEARCHES * count)
    for search in range(_SEARCHES):
        best = _evolved(target, best)
        random = draws.values[torch.randint(len(draws), (count,), device=spread.device)]
        starts = torch.cat([peaks[search * count :][:count], _peaks(best, spread, count), random])
        try:
            searches.append(_climb(target, starts, spread))
        except (RuntimeError, NotImplementedError):  # the model has no gradient
            return None
        if (found := _modes(_Climbs.cat(searches))) is None:
            return None
        modes, hits, strays = found
        old = known is not None and bool((known.distances(modes.centres) < 1).any(0).all())
        if strays or old or hits >= _HITS:
            return modes.defended(WIDE_SHARE), not strays
        known = modes
    return modes.defended(WIDE_SHARE), False


def _best(draws: Particles) -> Particles:
    return draws[draws.log_target(1.0).topk(min(_CANDIDATES, len(draws) // 2)).indices]


def _evolved(target: Target, best: Particles) -> Particles:
    """The cross-entropy method, which sees past the small hills of a rough density."""
    components = min(max(len(best) // (20 + 12 * best.values.shape[1]), 1), 8)
    for _ in range(_GENERATIONS):
        rows = Mixture.fit(best.values, components).defended(WIDE_SHARE).sample(len(best))
        best = _best(Particles.cat([best, target.score(rows)]))
    return best


def _peaks(best: Particles, spread: Tensor, count: int) -> Tensor:
    """Of draws in falling order, those farthest from any better one (Preuss, 2010)."""
    standard = ((best.values - best.values[0]) / spread).asinh()
    later = torch.ones(len(best), len(best), dtype=torch.bool, device=spread.device).triu()
    isolation = torch.cdist(standard, standard).masked_fill(later, torch.inf).amin(1)
    return best.values[isolation.argsort(descending=True)[:count]]


def _climb(target: Target, starts: Tensor, spread: Tensor) -> _Climbs:
    climbs, left = _step(target, starts, spread.expand_as(starts), spread), _ITERATIONS
    while (left := left - 1) > 0:
        # A climb is given up once it could not catch the best at its present pace.
        top, climbing = climbs.heights.max(), climbs.gains > _SETTLED
        hopeful = climbs.heights + left * climbs.gains > top - 2 * _NEGLIGIBLE
        if not (active := climbing & (hopeful | (climbs.gains > 1))).any():
            break
        if (~climbing & (climbs.heights > top - 1)).sum() >= _HITS:
            left = min(left, _PATIENCE)
        climbs[active] = _step(target, climbs.points[active], climbs.scales[active], spread)
    return climbs


def _step(target: Target, points: Tensor, scales: Tensor, spread: Tensor) -> _Climbs:
    """One step of saddle-free Newton (Dauphin et al., 2014), at the best of several lengths."""
    (count, width), epsilon = points.shape, torch.finfo(points.dtype).eps
    nudges = (
        points + max(_DIFFERENCE, epsilon**0.4) * scales + 1e3 * epsilon * points.abs()
    ) - points
    rows = torch.cat([points[:, None], points[:, None] + nudges.diag_embed()], 1).flatten(0, 1)
    scored, gradients = target.gradient(rows, torch.ones_like(rows[:, 0]))
    heights, gradients = scored.log_target(1.0)[:: width + 1], gradients.view(count, -1, width)
    precisions = ((gradients[:, :1] - gradients[:, 1:]) / nudges[..., None]).nan_to_num(0, 0, 0)
    scales = precisions.diagonal(dim1=1, dim2=2).abs().rsqrt().minimum(10 * spread)
    scaled = (precisions * scales[:, None] * scales[..., None]).clamp(-1e12, 1e12)
    curvatures, axes = torch.linalg.eigh((scaled + scaled.mT) / 2)

    lengths = points.new_tensor([*_LENGTHS, *[1.0] * len(_DAMPINGS)])[:, None]
    dampings = points.new_tensor([*[1e-12] * len(_LENGTHS), *_DAMPINGS])[:, None]
    slopes = (gradients[:, :1] * scales[:, None]) @ axes
    steps = (lengths * slopes / (curvatures.abs()[:, None] + dampings)) @ axes.mT
    tried = points[:, None] + steps * scales[:, None]
    reached = target.score(tried.flatten(0, 1)).log_target(1.0).view(count, -1)
    best, choice = reached.nan_to_num(-torch.inf, -torch.inf, -torch.inf).max(1)
    points = tried.take_along_dim(choice[:, None, None], 1)[:, 0].where(
        (best > heights)[:, None], points
    )
    gains = (best - heights).clamp(min=0.0)
    return _Climbs(points, best.maximum(heights), scales, curvatures, axes, gains)


def _modes(climbs: _Climbs) -> tuple[Mixture, int, bool] | None:
    """Also the fewest climbs that reached one, and whether any as high is not at a mode."""
    peaks = climbs[(climbs.gains <= _SETTLED) & (climbs.curvatures > 0).all(1)]
    halves = peaks.scales[..., None] * peaks.axes / peaks.curvatures.sqrt()[:, None]
    roots, failed = torch.linalg.cholesky_ex(halves @ halves.mT)
    peaks, roots = peaks[failed == 0], roots[failed == 0]
    if not len(peaks):
        return None
    masses = peaks.heights + roots.diagonal(dim1=1, dim2=2).log().sum(1)
    order = peaks.heights.argsort(descending=True)
    found = Mixture.around(masses.to(roots.dtype), peaks.points, roots)[order]
    near = found.distances(found.centres) < 1
    found = found[~(near & near.T).triu(1).any(0)]
    modes = found[found.weights > found.weights.max() - _NEGLIGIBLE]
    # Laplace's masses are rough, so the start is nearer to equal shares than they are.
    modes.weights = (modes.weights / 2).softmax(0)

    members = modes.distances(climbs.points) < 1 + math.sqrt(roots.shape[1])
    lowest = peaks.heights[masses > masses.max() - _NEGLIGIBLE].min()
    strays = ~members.any(0) & (climbs.heights > lowest - 1)
    strays &= (climbs.gains > _SETTLED) | (climbs.curvatures <= 0).any(1)
    return modes, int(members.sum(1).min()), bool(strays.any())
