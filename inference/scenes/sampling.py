"""The posterior of a scene: a search, and then a long chain of exact moves, for each run."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from inference.scenes import threads, warmup
from inference.scenes.chain import Chain, Job
from inference.scenes.components import Guess
from inference.scenes.kernels import jobs
from inference.scenes.kernels.state import DEPTH, SCALE, SITES
from inference.scenes.renewal import INTERVAL, Renewal
from inference.scenes.target import Target
from programs.likelihoods import Scatter

#: The microseconds of moves for each object between two draws, and the bounds on their number.
_MICROSECONDS, _FEWEST, _MOST = 8.0, 2.0, 60.0
_BLENDING = 4.0  # times as many where light adds, since neighbours then trade light and count
#: Where a faint object's χ² is under this, the count is in doubt; they grow, up to so many times.
_EVIDENT, _DOUBTFUL = 400.0, 16.0
_CROWD = 200  # objects, past which the effort for each falls, to a quarter
_CENSORED = 3.5  # how many times the cost of a pixel that may be clipped
_COSTLY = 100.0  # microseconds: moves that cost more are fewer still
_WORLD_SHARE, _NOISE_SHARE = 0.4, 0.15  # of the time that the objects take
_WARM_ROUNDS = 32
_FEW = 30  # objects, past which whole scenes are not compared
_SEARCHES, _HOPELESS = 4, 3.0  # the most that a run makes; and how far behind it then gives up
_BLOCK = 2**22  # numbers in the draws that a chain keeps at full precision, before handing them on


@dataclass
class Draws:
    """One run's scenes."""

    objects: np.ndarray  #: every scene's in turn: their sites, and then their depth
    counts: np.ndarray
    worlds: np.ndarray  #: rows
    axes: np.recarray  #: with their tuned widths
    world_axes: np.recarray
    directions: np.ndarray
    power: float
    acceptance: float
    #: How much likelier one object more than the cap would be than the cap, where the chain was
    #: there.
    pressure: float
    followed: bool = False  #: whether it started from another run's scene


def move_cost(target: Target) -> float:
    """In microseconds. Where windows are not exact, a good share of moves cost a whole frame."""
    program = target.program
    whole = 0.0 if program.renderer.exact else 0.3 * program.cost(math.prod(target.prior.size))
    return program.cost(program.window * (_CENSORED if target.step else 1)) + whole


def is_costly(target: Target) -> bool:
    return move_cost(target) > _COSTLY


def frame_cost(target: Target, count: float) -> float:
    program = target.program
    drawing = count * program.cost(program.window) / 2 if program.renderer.exact else 0.0
    return (
        drawing
        + program.cost(math.prod(target.prior.size))
        + 60 * target.status["varying_backdrop"][0]
    )


def round_of_moves(chain: Chain, count: float, share: float = 1.0) -> list[Job]:
    """The jobs between two draws, for a scene of about ``count`` objects."""
    target, status, cost = chain.target, chain.status, move_cost(chain.target)
    budget = _MICROSECONDS * (_BLENDING if status.additive else 1)
    if isinstance(target.scene.likelihood, Scatter) and not is_costly(target):
        evident = target.program.coordinates.energy * status.power / chain.world[SCALE] ** 2
        budget = max(budget, _MICROSECONDS * min(_EVIDENT / max(evident, 1), _DOUBTFUL))
    whole = len(chain.tiles) == 1 or status.additive  # or else objects are many, and nearly apart
    fewest = _FEWEST * min(max(_COSTLY / cost, 0.3), 1 if whole else 0.5)
    effort = share * min(max(budget / cost, fewest), _MOST)
    effort *= min(max(math.sqrt(_CROWD / (count + 1)), 0.25), 1)
    expected = chain.state.weights[:, 1].sum()
    status.idle = (max(count - expected, 0) + 0.1 * count + 1) / (status.width * status.height)
    time, found = effort * cost * (count + 1), chain.on_tiles(jobs.SWEEP, effort)
    if sites := len(chain.world_axes) - (status.rungs > 1):
        steps = _WORLD_SHARE * time / frame_cost(target, count)
        fewest = 1 + (sites > 1) if whole else 0.3
        found += [(jobs.STEP_WORLD, 0, min(max(steps, fewest), 4 * sites))]
    if status.rungs > 1:
        steps = _NOISE_SHARE * time / (0.002 * target.seen + 1)
        found += [(jobs.STEP_NOISE, 0, min(max(steps, 0.1), 4))]
    return found


def warm_up(chain: Chain, guess: Guess | None, rounds: int, later: int = 0) -> list[Job]:
    """After the search, tune the moves for so many rounds, and return the jobs of one more."""
    warmup.fit_proposal(chain, guess)
    chain.do([(jobs.RETILE, 0, 0), (jobs.REPAINT, 0, 0)])
    chain.progress, chain.status.done = 0.3, 0
    warmup.fit_directions(chain)
    for rate in (3.0, 1.5):
        moves = round_of_moves(chain, chain.tiles.count.sum())
        chain.job_share = 0.7 / ((rounds + later) * (len(moves) + 1))
        chain.do([*moves, (jobs.TUNE, 0, rate)] * (rounds // 2))
    return round_of_moves(chain, chain.tiles.count.sum())


def _draw(chain: Chain, guess: Guess | None, draws: int, renew: Renewal | None) -> Draws:
    target, status, total = chain.target, chain.status, 0
    rounds = _WARM_ROUNDS // (
        1 if status.additive else 4 if is_costly(target) or target.program.renderer.lattice else 2
    )
    moves, count = warm_up(chain, guess, rounds, draws), chain.tiles.count.sum()
    chain.tiles.tried = chain.tiles.accepted = chain.tiles.pressure = chain.tiles.presses = 0
    parts, block = [], max(_BLOCK // ((count + 1) * chain.state.rows.shape[1]), 1)
    block = min(block, INTERVAL) if renew else block
    while total < draws:
        status.filled = status.recorded = 0
        chain.do(
            np.tile([*moves, (jobs.RECORD, 0, 0)], (min(block, draws - total), 1)),
            [(jobs.REPAINT, 0, 0)],
        )
        rows, counts, worlds = chain.held()
        objects = np.concatenate([rows[:, SITES:], rows[:, DEPTH, None]], 1)
        parts.append((objects.astype(target.prior.survey.numpy().dtype), counts, worlds.copy()))
        total += len(counts)
        if renew:
            renew(chain)
    tiles = chain.tiles
    pressure = (status.most + 1) * tiles.pressure.sum() / max(tiles.presses.sum(), 1)
    pressure = max(pressure, math.expm1(min(status.wanted, 30)))
    objects, counts, worlds = map(np.concatenate, zip(*parts))
    tuning = chain.axes, chain.world_axes, chain.state.directions
    acceptance = tiles.accepted.sum() / max(tiles.tried.sum(), 1)
    return Draws(objects, counts, worlds, *tuning, status.power, acceptance, pressure)


def _lagging(chains: list[Chain], margin: float) -> tuple[Chain, list[int]]:
    """The chain with the best scene, and those with other objects that are worse by so many times
    the scatter that chance gives a search."""
    power = max(
        chain.status.power for chain in chains
    )  # the best fit's, so that all share a target
    for chain in chains:
        chain.status.power = power
    if len(chains[0].tiles) > 1 or chains[0].status.count > _FEW:  # each is best somewhere
        return chains[0], []
    scores = [chain.do([(jobs.ASSESS, 0, 0)]) for chain in chains]
    leader = chains[int(np.argmax(scores))]
    least = max(scores) - margin * (6 + leader.status.count)
    behind = [index for index, score in enumerate(scores) if score < least]
    return leader, [index for index in behind if chains[index].census() != leader.census()]


def sample(
    chains: list[Chain],
    guess: Guess | None,
    draws: int,
    workers: int,
    renewals: Sequence[Renewal | None],
) -> list[Draws]:
    """Independent runs, each with its own search.

    One that ends far behind another starts again, knowing nothing of it. If it never comes close,
    its scene has no weight to speak of: it takes the leader's, and the posterior has a doubt.
    """
    target, waiting = chains[0].target, list(range(len(chains)))
    for attempt in range(1 if is_costly(target) else _SEARCHES):
        for index in waiting * (attempt > 0):
            chains[index] = chains[index].anew()
        threads.spread(
            lambda index: warmup.search(chains[index], guess), waiting, workers, target.stop
        )
        if not (waiting := _lagging(chains, 1)[1]):
            break
    leader, lost = _lagging(chains, _HOPELESS) if waiting else (chains[0], [])
    for index in lost:
        chains[index].follow(leader)
    found = threads.spread(
        lambda run: _draw(chains[run], guess, draws, renewals[run]),
        range(len(chains)),
        workers,
        target.stop,
    )
    for index in lost:
        found[index].followed = True
    return found
