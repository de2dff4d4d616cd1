"""A chain's warm-up: rounds of the search, and then the proposal that its Laplace fits make."""

import math
from statistics import NormalDist

import numpy as np
import torch

from inference.scenes import components, coordinates, noise
from inference.scenes.chain import JOINT, Chain
from inference.scenes.components import Guess
from inference.scenes.kernels import jobs, moves, world
from inference.scenes.kernels.gauss_newton import PULL
from inference.scenes.kernels.misfits import TRIED
from inference.scenes.kernels.state import LOG_PROPOSAL, NOISE, STALE, X, Y
from inference.scenes.target import softened

_MOST_ROUNDS = 40
#: A search may spend so many moves for each object, up to so many microseconds.
_MOVES, _MICROSECONDS = 4000, 60_000
_RETRIES = 3  # of a misfit that stays, where luck decides whether an attempt mends it
_STARTS = 4  # random worlds that are tried, beside the typical one
_FINE = 0.03  # pixels, or the like: the shortest finite difference, where pixels change smoothly
_WIDER = 1.2  # than its Laplace fit, so that a proposal covers the posterior


def search(chain: Chain, guess: Guess | None) -> None:
    """Take a new chain to a good scene, with its noise and the likelihood's power."""
    status, program = chain.status, chain.target.program
    cost, pixels = program.cost(program.window), status.width * status.height
    per_pixel = (program.cost(pixels + 1) - program.cost(pixels)) or 1.0
    status.overhead, status.budget = program.cost(0) / per_pixel, math.inf
    if len(chain.tiles) == 1:
        status.budget = min(_MOVES * cost, _MICROSECONDS) / per_pixel
    status.central, status.patience = status.rough, 3 * status.smooth * status.rough
    apart = len(chain.tiles) > 1 and not status.additive  # many objects, which meet at their rims
    neighbours = 1 if apart else 2 + status.additive
    status.neighbours = 0 if status.rough or not status.exact else neighbours
    status.scouts = min(4 + 2 * len(chain.axes), 16) if status.exact else 12
    status.significance = (
        NormalDist().inv_cdf(0.05 / max(pixels / status.radius**2, 1)) ** 2 + 3 * status.channels
    )
    _start(chain, guess)
    counts, crowded, status.crowded = chain.state.counts, status.crowded, 0
    chain.replace(counts=softened(counts, True))
    if guess is not None:
        chain.propose(guess.components, guess.weights)
        chain.do([(jobs.RETILE, 0, 0)], chain.on_tiles(jobs.GUESS))

    settled = False  # the world, whose fit draws the whole frame many times

    def go_round(turn: int) -> bool:
        """One round, and whether it gained much."""
        nonlocal settled
        status.zoom = (2.0 if turn == 0 else 1.0) if status.rough else max(0.3 ** (1 + turn), _FINE)
        gained = 0.0 if settled else fit_world(chain, 6 if turn or guess else 20)
        settled = apart and gained < chain.tiles.count.sum()
        if gained > (2 + status.count) * (10 if _jointly(chain) else 1):
            chain.state.rows[: int(chain.tiles.start[-1] + chain.tiles.count[-1]), STALE] = 1
        chain.tiles.gain, status.thorough, status.wanted = 0, turn > 0, 0
        chain.do(chain.on_tiles(jobs.SEARCH), [(jobs.REPAINT, 0, 0)] * status.additive)
        chain.progress = 0.3 * (1 - 0.85**turn)
        return gained + chain.tiles.gain.sum() > 3 + 0.3 * chain.tiles.count.sum()

    retries, quiet, tried = (
        _RETRIES * (len(chain.tiles) == 1),
        0,
        chain.scratches[0].strengths[TRIED],
    )
    for turn in range(_MOST_ROUNDS):
        noise.soften(chain)
        status.power = noise.power(chain) if turn else 1.0
        quiet = 0 if go_round(turn) else quiet + 1
        if chain.tiles.spent[0] > status.budget * (status.count + 2):
            break
        if quiet >= min(len(chain.tiles), 2) and (turn or not tried.any()):
            if not (retries and tried.any() and (status.rough or len(chain.axes) > 3)):
                break
            retries, tried[:] = retries - 1, 0
    chain.replace(counts=softened(counts, False))
    noise.fit(chain)
    chain.tiles.spent = chain.tiles.spent.clip(max=0.75 * status.budget * (status.count + 2))
    status.recording, tried[:] = 1, np.where(tried > 0, np.inf, 0)
    for turn in range(1, 4):
        status.power = noise.power(chain)
        if not go_round(turn + 2) or status.power == 1:
            break
        noise.fit(chain)
    _reach_count(chain, counts)
    chain.replace(counts=counts)
    status.crowded = crowded


def _reach_count(chain: Chain, counts: np.ndarray) -> None:
    """Where the prior demands objects that the image does not show, births from it supply them."""
    shares, status = chain.state.shares, chain.status
    chain.replace(shares=np.isin(np.arange(moves.KINDS), (moves.BIRTH, moves.DEATH)) / 2)
    status.idle = 1 / (status.width * status.height)
    for _ in range(_MOST_ROUNDS):
        gap = np.abs(np.flatnonzero(np.isfinite(counts)) - chain.tiles.count.sum()).min()
        if not gap:
            return chain.replace(shares=shares)
        chain.do(chain.on_tiles(jobs.SWEEP, 20.0 * gap))
    raise ValueError("the search found no scene with a count that the prior allows")


def _start(chain: Chain, guess: Guess | None) -> None:
    """An empty scene, in one of the guide's worlds, or else in the best of a few from the prior."""
    target, prior = chain.target, chain.target.prior
    worlds = prior.survey_worlds[chain.random.permutation(len(prior.survey_worlds))[:_STARTS]]
    worlds = torch.cat([prior.world_columns.typical[None], worlds])[: 1 + _STARTS * prior.has_world]
    guided = 0 if guess is None or not prior.has_world else len(guess.worlds)
    if guess is not None and guided:
        worlds = torch.cat([guess.worlds[chain.random.permutation(guided)].to(worlds), worlds])
    rows = coordinates.as_rows(worlds.where(target.held.isnan(), target.held))
    rows[:, NOISE] = target.ladder.rungs // 2 + 0.5
    chain.hold(chain.state.draws[:0], np.zeros(len(rows), int), rows)
    scores = {}
    for index in range(len(rows)):
        if chain.do([(jobs.LOAD, 1, index)]):
            if index < guided or len(rows) == 1:
                return
            scores[index] = chain.do([(jobs.SCORE, 0, 0)])
    if not scores:
        raise ValueError(
            "the world's prior gives no probability to the values that it is conditioned on"
        )
    chain.do([(jobs.LOAD, 1, max(scores, key=scores.__getitem__))])


def _jointly(chain: Chain) -> bool:
    return len(chain.tiles) == 1 and 0 < int(chain.tiles.count[0]) * chain.status.smooth <= JOINT


def fit_world(chain: Chain, steps: int) -> float:
    if len(chain.world_axes) == (chain.status.rungs > 1):
        return 0.0
    return chain.do([(jobs.FIT_WORLD, _jointly(chain) and not chain.status.rough, steps)])


def fit_proposal(chain: Chain, guess: Guess | None) -> None:
    """Components for what the search found or nearly kept, and the widths of random steps."""
    status, axes, scratch, program = (
        chain.status,
        chain.axes,
        chain.scratches[0],
        chain.target.program,
    )
    slots = np.concatenate(
        [np.arange(a, a + n) for a, n in zip(chain.tiles.start, chain.tiles.found)]
    )
    rows, smooth, numbers = scratch.found[slots], status.smooth, status.numeric
    centres, chances = (
        coordinates.read(rows, axes),
        1 / (1 + np.exp(-rows[:, LOG_PROPOSAL].clip(-30, 30))),
    )
    covariances = np.zeros((len(rows), numbers, numbers)) + np.eye(numbers)
    covariances[:, :smooth, :smooth] = _inverse(scratch.found_precision[slots])
    floor = (
        axes.step[:smooth] * 0.1 * status.rough
    )  # a secant across a jump makes a width too small
    covariances[:, :smooth, :smooth] += np.diag(np.maximum(floor, 0.2 * axes.cell[:smooth]) ** 2)
    reach = program.halo * bool(status.placement)
    found = components.gaussians(axes, centres, _WIDER**2 * covariances, 0.1, reach)
    weights = np.stack([0.3 + 2 * np.sqrt(chances * (1 - chances)), chances], 1)
    if guess is not None:
        found = np.concatenate([found, guess.components])
        weights = np.concatenate([weights, guess.weights * [0.2, 0.0] + [0.05, 0.0]])
    chain.propose(found, weights)
    if len(rows):
        precisions = np.diagonal(np.linalg.inv(covariances), axis1=1, axis2=2)
        widths = np.log(2.4 * precisions**-0.5)
        masses = status.mass_rate * (centres[:, status.mass] - status.mass_centre)
        gaps = masses - masses.mean()
        axes.gain[:smooth] = (gaps @ widths / (gaps @ gaps + 1))[:smooth]
        axes.log_width[:numbers] = widths.mean(0) - axes.gain[:numbers] * masses.mean()


def _inverse(precision: np.ndarray) -> np.ndarray:
    """A covariance, even where rounding has left the precision slightly indefinite."""
    scale = np.diagonal(precision, axis1=-2, axis2=-1) ** -0.5
    outer = scale[..., None] * scale[..., None, :]
    values, vectors = np.linalg.eigh(precision * outer)
    return (vectors / values.clip(1e-6)[..., None, :]) @ vectors.swapaxes(-1, -2) * outer


def _match_steps(chain: Chain, own: int) -> None:
    """Make each finite difference about one sd long. Two coordinates that undo each other then
    have columns that cancel, where a longer step would bend and a shorter one would be rounded."""
    status, smooth, count = chain.status, chain.status.smooth, chain.status.world_smooth
    chain.do([(jobs.FIT_WORLD, 1, 0)])
    precisions = np.diagonal(chain.scratches[0].precision)[: own + count].copy()
    parts = precisions[:own].reshape(-1, smooth).max(0), precisions[own:]
    for axes, precision in zip((chain.axes[:smooth], chain.world_axes[:count]), parts):
        axes["step"] = 1.5 / np.sqrt(precision + (10 / axes["spread"]) ** 2)
    status.zoom = 1.0


def fit_directions(chain: Chain) -> None:
    """The world's Laplace fit, as principal axes for its moves, and how the objects follow them."""
    status, scratch, count = chain.status, chain.scratches[0], chain.status.world_smooth
    if status.rungs > 1:
        pixels = max(chain.target.seen * status.power, 1e-3)
        chain.world_axes.log_width[-1] = math.log(
            min(max(100 / math.sqrt(2 * pixels), 0.5), status.rungs / 3)
        )
    if not count:
        return
    jointly, axes = _jointly(chain) and not status.rough, chain.world_axes[:count]
    own, status.zoom = status.count * status.smooth * jointly, 1.0 if status.rough else _FINE
    if jointly and not status.exact:
        _match_steps(chain, own)
    status.central = 1
    chain.do([(jobs.FIT_WORLD, jointly, 0)])
    precision, slope = (
        scratch.precision[: own + count, : own + count],
        scratch.vectors[PULL, : own + count],
    )
    objects = precision[:own, :own] + np.diag(
        np.tile(chain.axes.spread[: status.smooth] ** -2, own // max(status.smooth, 1))
    )
    shear = -_inverse(objects) @ precision[:own, own:]
    marginal = (precision[own:, own:] + precision[own:, :own] @ shear) * np.outer(
        axes.spread, axes.spread
    )
    values, vectors = np.linalg.eigh(marginal)
    status.sheared, status.surrogate = jointly, 0.75 * (jointly and count > 1)
    if jointly:
        anchors = chain.state.rows[: status.count, [X, Y]]
        chain.replace(anchors=anchors, shear=shear.reshape(status.count, status.smooth, count))
    directions, vectors = chain.state.directions, (vectors * axes.spread[:, None]).T
    values, pulls = values.clip(0), vectors @ (slope[own:] + slope[:own] @ shear)
    directions[world.AXES, :count] = vectors
    for index in range(count * jointly):
        values[index], pulls[index] = _parabola(chain, index, values[index], pulls[index])
    sds = (values + 1) ** -0.5
    directions[world.AXES, :count] *= sds[:, None]
    directions[world.DUALS, :count] = np.linalg.inv(directions[world.AXES, :count].T)
    centre = coordinates.read(chain.world, axes)
    directions[world.FIT, :3] = centre, (pulls * sds).clip(-3, 3), values * sds**2


def _parabola(chain: Chain, index: int, curvature: float, slope: float) -> tuple[float, float]:
    """The log likelihood's own curvature and slope along an axis, over the posterior's width. Least
    squares overstates it under heavy tails, and rounding makes a flat axis seem curved."""
    for _ in range(3):
        length = (curvature + 1) ** -0.5
        ahead, behind = (chain.do([(jobs.PROBE, index, way * length)]) for way in (1, -1))
        if not math.isfinite(ahead + behind):
            break
        curvature, slope = max(-ahead - behind, 0.02) / length**2, (ahead - behind) / (2 * length)
        if (curvature + 1) * length**2 > 0.25:
            break
    return curvature, slope
