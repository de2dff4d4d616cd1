"""The one entry to the kernels: a list of jobs, done in order on one chain."""

import math
from pathlib import Path
from typing import Any

from inference.scenes.kernels import gauss_newton, moves, native, proposal, search, windows, world
from inference.scenes.kernels.native import kernel, reference, uniform
from inference.scenes.kernels.prior import admit, draw_price
from inference.scenes.kernels.state import (
    MEAN,
    SOURCE,
    TRIAL,
    VOLUME,
    collect,
    copy_row,
    end,
    scatter,
)
from renderers import caching

#: A job is a kind, a colour and an amount. These work on the tiles of one of four colours, which
#: never touch; SWEEP's amount is its effort.
SWEEP, SEARCH, GUESS = range(3)
#: These work on the whole chain. The amount is a number of moves or steps, or a draw's index.
#: In the colour's place FIT_WORLD takes whether objects move too, and PROBE a principal axis.
RETILE, REPAINT, SCORE, PULL, FIT_WORLD, STEP_WORLD, STEP_NOISE, TUNE = range(3, 11)
RECORD, WEIGH, LOAD, COMPARE, DRAW, ASSESS, PROBE = range(11, 18)
FIRST, COUNT, LOG_LIKELIHOOD, LOG_RATIO = range(4)  # the columns of ``draw_facts``
_ACCEPTANCE = 0.44  # the best for a random walk in one dimension


@kernel
def colour_of(chain: Any, index: int) -> int:
    return index % chain.status[0].columns % 2 + index // chain.status[0].columns % 2 * 2


@kernel
def _guess(chain: Any, scratch: Any, tile: Any) -> None:
    """Put in each of the guide's objects, with its chance."""
    for at in range(tile.first_component, tile.first_component + tile.components):
        member, place = chain.members[at], chain.components[chain.members[at], proposal.CENTRE]
        if 0.25 + uniform(tile) / 2 < chain.weights[member, 1]:
            x, y = place[0], place[min(1, len(place) - 1)]
            search.attempt(chain, scratch, tile, search.GUESS, x, y, member, -math.inf)


@kernel
def _repaint(chain: Any) -> None:
    world.redraw(chain, True)
    windows.copy_window(chain, chain.tiles[0], TRIAL, MEAN)


@kernel
def _fit_world(chain: Any, scratch: Any, steps: int, jointly: bool) -> None:
    """Try each of the world's labels, and refit its other sites, perhaps with all the objects.

    With no steps, it only leaves their quadratic in ``scratch``.
    """
    status, tile, gained = chain.status[0], chain.tiles[0], 0.0
    for index in range(
        status.world_smooth, (len(chain.world_axes) - (status.rungs > 1)) * (steps > 0)
    ):
        axis = chain.world_axes[index]
        for option in range(axis.labels or 2):
            world.begin(chain)
            change, own = -world.log_densities(chain, False)[0], chain.worlds[0, axis.column]
            chain.worlds[0, axis.column] = (
                axis.low + option if axis.labels else own + 2 * option - 1
            )
            change += world.log_densities(chain, False)[0]
            drawn = change > -math.inf
            if drawn:
                change += world.likelihood_change(chain)
            world.finish(chain, drawn, change > 0)
            gained += max(change, 0.0)
    if not steps:
        gauss_newton.linearise(chain, scratch, tile, tile.count * jointly, True)
    elif status.world_smooth:
        gained += gauss_newton.refit(chain, scratch, tile, tile.count * jointly, True, steps, 0.0)
    status.result = gained


@kernel
def _assess(chain: Any) -> float:
    """The log of the posterior's mass round the scene that the search found, by Laplace's
    method."""
    world.begin(chain)
    total = world.log_densities(chain, False)[0] + windows.score(
        chain, windows.whole_frame(chain), 0
    )
    for at in range(chain.status[0].count):
        total += chain.spare[at, VOLUME]
    return total


@kernel
def _tune(chain: Any, rate: float) -> None:
    """A Robbins-Monro step in each coordinate's width, from its own steps since the last."""
    for index in range(chain.status[0].numeric):
        tried = accepted = 0.0
        for tile in range(len(chain.tiles)):
            tried, accepted = (
                tried + chain.tuning[tile, index, 0],
                accepted + chain.tuning[tile, index, 1],
            )
            chain.tuning[tile, index, 0] = chain.tuning[tile, index, 1] = 0.0
        chain.axes[index].log_width += rate * (accepted - _ACCEPTANCE * tried) / (tried + 3)


@kernel
def _record(chain: Any) -> bool:
    """Keep the scene as a draw, if there is room."""
    status = chain.status[0]
    collect(chain)
    if status.filled + status.count > len(chain.draws) or status.recorded == len(chain.draw_facts):
        return False
    for at in range(status.count):
        copy_row(chain.spare, at, chain.draws, status.filled + at)
    copy_row(chain.worlds, world.CURRENT, chain.draw_worlds, status.recorded)
    facts = chain.draw_facts[status.recorded]
    facts[FIRST], facts[COUNT] = status.filled, status.count
    status.filled, status.recorded = status.filled + status.count, status.recorded + 1
    return True


@kernel
def _weigh(chain: Any) -> None:
    """Give the last draw its log likelihood, and its log prior less log q."""
    status, facts = chain.status[0], chain.draw_facts[chain.status[0].recorded - 1]
    facts[LOG_LIKELIHOOD] = windows.score(chain, windows.whole_frame(chain), 0)
    world.begin(chain)
    log_prior, log_q = world.log_densities(chain, False)
    for member in range(status.components):
        log_q += proposal.log_occupancy(chain, member)
    facts[LOG_RATIO] = log_prior - log_q if status.result else -math.inf


@kernel
def _load(chain: Any, draw: int) -> None:
    status, facts = chain.status[0], chain.draw_facts[draw]
    status.count = facts[COUNT]
    for at in range(status.count):
        copy_row(chain.draws, int(facts[FIRST]) + at, chain.spare, at)
    copy_row(chain.draw_worlds, draw, chain.worlds, world.CURRENT)
    status.result = world.log_prior(chain) > -math.inf


@kernel
def _compare(chain: Any, draw: int) -> None:
    """Give a draw its log likelihood less MEAN's, which costs only the pixels where they differ."""
    _load(chain, draw)
    scatter(chain)
    world.set_scale(chain)
    drawn = world.redraw(chain, True)
    change = windows.score(chain, chain.tiles[0], 1)
    chain.draw_facts[draw, LOG_LIKELIHOOD] = change if drawn else -math.inf


@kernel
def _settle(chain: Any) -> None:
    """Take up the scene in ``spare`` and the current world, with its occupancy and its frame."""
    for member in range(chain.status[0].components):
        chain.occupancy[member] = 0
    for at in range(chain.status[0].count):
        chain.occupancy[int(chain.spare[at, SOURCE])] += 1
    scatter(chain)
    world.set_scale(chain)
    world.recount(chain)
    _repaint(chain)


@kernel
def _draw(chain: Any) -> bool:
    """A whole scene from the proposal. An impossible one is left empty, and the result is false."""
    status, tile, count = chain.status[0], chain.tiles[0], 0
    tile.left, tile.top, tile.right, tile.bottom = -math.inf, -math.inf, math.inf, math.inf
    copy_row(chain.worlds, world.CURRENT, chain.worlds, world.START)
    proposal.visit(chain.world_component, chain.world_axes, chain.worlds, 0, tile, True, False, 0)
    possible = world.log_prior(chain) > -math.inf
    for member in range(status.components * possible):
        left = (proposal.EXTRA if member else status.clutter) + math.log(uniform(tile))
        number = int(member > 0 and uniform(tile) < chain.weights[member, 1])
        while left > 0:
            number, left = number + 1, left + math.log(uniform(tile))
        for _ in range(number):
            proposal.draw_from(chain, tile, 0, member, 0)
            possible &= admit(chain, tile, 0) and count < status.most
            chain.rows[0, SOURCE] = member
            copy_row(chain.rows, 0, chain.spare, count)
            count += possible
    status.count = count * possible
    if not possible:
        copy_row(chain.worlds, world.START, chain.worlds, world.CURRENT)
    _settle(chain)
    for index in range(len(chain.tiles)):
        tile = chain.tiles[index]
        for slot in range(tile.start, end(tile)):
            proposal.attribute(chain, tile, slot, int(chain.rows[slot, SOURCE]))
    return possible


@kernel
def _do(chain: Any, scratch: Any, kind: int, colour: int, amount: float) -> bool:
    status = chain.status[0]
    if kind == RETILE:
        collect(chain)
        scatter(chain)
        if status.independent:
            draw_price(chain)
    elif kind == REPAINT:
        _repaint(chain)
    elif kind == SCORE:
        status.result = windows.score(chain, windows.whole_frame(chain), 0)
    elif kind == ASSESS:
        status.result = _assess(chain)
    elif kind == PROBE:
        status.result = world.probe(chain, colour, amount)
    elif kind == PULL:
        windows.measure(chain, windows.whole_frame(chain), native.PULL)
    elif kind == FIT_WORLD:
        _fit_world(chain, scratch, int(amount), colour > 0)
    elif kind == TUNE:
        _tune(chain, amount)
    elif kind == RECORD:
        return _record(chain)
    elif kind == WEIGH:
        _weigh(chain)
    elif kind == LOAD:
        _load(chain, int(amount))
        if status.result:
            _settle(chain)
    elif kind == COMPARE:
        _compare(chain, int(amount))
    elif kind == DRAW:
        status.result = _draw(chain)
    else:
        for _ in range(int(amount + uniform(status))):
            if kind == STEP_WORLD:
                world.step_world(chain)
            else:
                world.step_noise(chain)
    return True


@kernel
def _work(state: Any, memory: Any, jobs: Any, worker: int, workers: int) -> int:
    """Do this worker's share of the jobs, and return how many were done: fewer than all if work
    was stopped, or if a draw found no room."""
    chain, scratch = reference(state), reference(memory)
    for done in range(len(jobs)):
        kind, colour, amount, turn = int(jobs[done, 0]), int(jobs[done, 1]), jobs[done, 2], 0
        if chain.stop[0] or (kind >= RETILE and not _do(chain, scratch, kind, colour, amount)):
            return done
        for index in range(len(chain.tiles) * (kind < RETILE)):
            turn += colour_of(chain, index) == colour
            if colour_of(chain, index) == colour and turn % workers == worker:
                if kind == SWEEP:
                    moves.sweep(chain, chain.tiles[index], amount)
                elif kind == SEARCH:
                    search.search(chain, scratch, chain.tiles[index])
                else:
                    _guess(chain, scratch, chain.tiles[index])
        chain.status[0].done += worker == 0
    return len(jobs)


work = caching.entry_point(
    _work, caching.fingerprint(*Path(__file__).parent.glob("*.py")), _nrt=False
)
