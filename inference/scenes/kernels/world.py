"""Changes to the world, which redraw the whole frame.

While the world changes, objects keep their place in the image. A camera is then told apart from the
objects by what really distinguishes them, and not by the difference of two large slopes. Objects
may also follow it along the ridge of a joint Laplace fit, by a shear, whose Jacobian is 1.
"""

import math
from typing import Any

from inference.scenes.kernels import moves, native, proposal, windows
from inference.scenes.kernels.native import call, integer, kernel, normal, uniform
from inference.scenes.kernels.prior import admit, difference, log_jacobian, potential, read, write
from inference.scenes.kernels.state import (
    LOG_PRIOR,
    LOG_PROPOSAL,
    MEAN,
    NOISE,
    SCALE,
    TRIAL,
    X,
    Y,
    collect,
    copy_row,
    end,
)
from programs.likelihoods import RUNG

CURRENT, START, LAST = range(3)  # the rows of ``worlds``
AXES, DUALS, FIT = range(3)  # the parts of ``directions``
_LOOSE = 0.9  # the likelihood's share of an axis's precision, below which the prior matters
_STIFF, _TRIES = 4, 5  # other axes in one surrogate transition, and its steps along each
_WALK = 2.4  # standard deviations: the best step of a random walk in one dimension


@kernel
def begin(chain: Any) -> None:
    """Note the world and the objects, so that :func:`finish` can go back to them."""
    collect(chain)
    copy_row(chain.worlds, CURRENT, chain.worlds, START)


@kernel
def _restore(chain: Any, shifted: bool) -> None:
    count = 0
    for index in range(len(chain.tiles)):
        for slot in range(chain.tiles[index].start, end(chain.tiles[index])):
            copy_row(chain.spare, count, chain.rows, slot)
            for at in range(chain.status[0].smooth * shifted):
                axis = chain.axes[at]
                write(
                    chain.rows, slot, axis, read(chain.rows, slot, axis) + chain.shifts[count, at]
                )
            count += 1


@kernel
def recount(chain: Any) -> None:
    if chain.status[0].crowded:
        call(
            chain.hooks[native.COUNT], chain.constants[native.COUNT], chain.worlds[0], chain.counts
        )


@kernel
def log_prior(chain: Any) -> float:
    """That of the current world's coordinates and its noise."""
    status, world, hook = chain.status[0], chain.worlds[CURRENT], native.LOG_WORLD
    total = call(chain.hooks[hook], chain.constants[hook], world, world) - math.log(status.rungs)
    total += log_jacobian(chain.worlds, CURRENT, chain.world_axes)
    return total if abs(total) < math.inf and 0 <= world[NOISE] < status.rungs else -math.inf


@kernel
def log_densities(chain: Any, shifted: bool) -> tuple[float, float]:
    """Put the objects from :func:`begin` in the current world, and return the scene's log prior and
    log q. The second lacks the occupancy's terms, and is computed only while tempering."""
    status, rows, total = chain.status[0], chain.rows, log_prior(chain)
    if total == -math.inf:
        return total, 0.0
    recount(chain)
    _restore(chain, shifted)
    total, log_q = total + chain.counts[status.count], 0.0
    for index in range(len(chain.tiles)):
        tile = chain.tiles[index]
        for slot in range(tile.start, end(tile)):
            if not admit(chain, tile, slot):
                return -math.inf, 0.0
            total, log_q = total + rows[slot, LOG_PRIOR], log_q + rows[slot, LOG_PROPOSAL]
    for index in range(len(chain.tiles) * status.interacts):
        tile = chain.tiles[index]
        for slot in range(tile.start, end(tile)):
            total += potential(chain, tile, slot, end(tile)) / 2
    if status.beta == 1:
        return total, 0.0
    axes, tile = chain.world_axes, chain.tiles[0]
    own = proposal.visit(chain.world_component, axes, chain.worlds, CURRENT, tile, False, False, 0)
    return total, log_q + own


@kernel
def redraw(chain: Any, boxes: bool) -> bool:
    """Draw the current world's frame in TRIAL, on the other backdrop. It fails if a box is too
    big."""
    status, hook, fits = chain.status[0], native.BACKDROP, True
    if status.varying_backdrop:
        status.backdrop = 1 - status.backdrop
        call(
            chain.hooks[hook], chain.constants[hook], chain.worlds[0], chain.planes[status.backdrop]
        )
    for index in range(len(chain.tiles) * boxes):
        fits &= windows.enclose(chain, chain.tiles[index].start, chain.tiles[index].count)
    windows.repaint(chain)
    return fits


@kernel
def likelihood_change(chain: Any) -> float:
    """From the world at :func:`begin` to the current one. A likelihood may read the world
    itself."""
    status, worlds = chain.status[0], chain.worlds
    if not redraw(chain, status.exact > 0):
        return -math.inf
    change = windows.score(chain, windows.whole_frame(chain), 1)
    if status.likelihood_reads_world:
        change += windows.score(chain, chain.tiles[0], 0)
        copy_row(worlds, CURRENT, worlds, LAST)
        copy_row(worlds, START, worlds, CURRENT)
        change -= windows.score(chain, chain.tiles[0], 0)
        copy_row(worlds, LAST, worlds, CURRENT)
    return change


@kernel
def finish(chain: Any, drawn: bool, keep: bool) -> None:
    """Keep the current world, which has been ``drawn``, or go back to the one at :func:`begin`."""
    status = chain.status[0]
    if keep:
        windows.copy_window(chain, windows.whole_frame(chain), TRIAL, MEAN)
        windows.enclose(chain, chain.tiles[0].start, chain.tiles[0].count * (1 - status.exact))
        return
    status.backdrop ^= drawn and status.varying_backdrop > 0
    copy_row(chain.worlds, START, chain.worlds, CURRENT)
    recount(chain)
    _restore(chain, False)


@kernel
def _anchor(chain: Any, rows: Any, slot: int) -> int:
    """The fitted object that is nearest to this row."""
    nearest, least = 0, math.inf
    for at in range(len(chain.anchors)):
        gap = abs(rows[slot, X] - chain.anchors[at, 0]) + abs(rows[slot, Y] - chain.anchors[at, 1])
        nearest, least = (at, gap) if gap < least else (nearest, least)
    return nearest


@kernel
def _log_target(chain: Any, surrogate: bool) -> tuple[float, float]:
    """The current world's log target without the likelihood, and the Laplace fit's stand-in
    for it."""
    status, worlds, fit = chain.status[0], chain.worlds, chain.directions[FIT]
    sheared = status.beta == 1 and status.sheared > 0
    for count in range(status.count * sheared):
        shear = chain.shear[_anchor(chain, chain.spare, count)]
        for at in range(status.smooth):
            chain.shifts[count, at] = 0.0
            for other in range(status.world_smooth):
                axis = chain.world_axes[other]
                gap = difference(axis, read(worlds, CURRENT, axis), read(worlds, START, axis))
                chain.shifts[count, at] += shear[at, other] * gap
    log_p, log_q = log_densities(chain, sheared)
    for count in range(status.count * sheared):  # or the reverse would have another shear
        if _anchor(chain, chain.rows, count) != _anchor(chain, chain.spare, count):
            log_p = -math.inf
    stand_in = 0.0
    for at in range(status.world_smooth * surrogate):
        along = 0.0
        for other in range(status.world_smooth):
            axis = chain.world_axes[other]
            gap = difference(axis, read(worlds, CURRENT, axis), fit[0, other])
            along += chain.directions[DUALS, at, other] * gap
        stand_in += along * (fit[1, at] - fit[2, at] * along / 2)
    return status.beta * log_p + (1 - status.beta) * log_q, status.beta * stand_in


@kernel
def _slide(chain: Any, index: int, length: float) -> None:
    for other in range(chain.status[0].world_smooth):
        axis, shift = chain.world_axes[other], length * chain.directions[AXES, index, other]
        if not axis.logarithmic or abs(shift) <= moves.LONGEST_LOG_STEP:
            write(chain.worlds, CURRENT, axis, read(chain.worlds, CURRENT, axis) + shift)


@kernel
def _walk(chain: Any, index: int, stretch: float) -> None:
    """A symmetric step along one principal axis, or in one of the discrete coordinates."""
    status, axis = chain.status[0], chain.world_axes[index]
    if axis.labels:
        moves.relabel(chain.worlds, CURRENT, axis, status)
        return
    length = stretch * _WALK * normal(status)
    if index >= status.world_smooth:
        length *= math.exp(axis.log_width)
        length = math.copysign(float(int(abs(length) + 1)), length) if axis.whole else length
        chain.worlds[CURRENT, axis.column] += length
    else:
        _slide(chain, index, length)


@kernel
def probe(chain: Any, index: int, length: float) -> float:
    """What so long a step along a principal axis would add to the log likelihood; or NaN."""
    begin(chain)
    _slide(chain, index, length)
    drawn = _log_target(chain, False)[0] > -math.inf
    change = likelihood_change(chain) if drawn else math.nan
    finish(chain, drawn, False)
    return change


@kernel
def set_scale(chain: Any) -> None:
    rung = float(int(chain.worlds[CURRENT, NOISE]))
    chain.worlds[CURRENT, SCALE] = chain.status[0].lowest_scale * math.exp(RUNG * rung)


@kernel
def step_noise(chain: Any) -> None:
    """A random walk on the ladder of noise levels, which is the world's last coordinate."""
    status, worlds, last = chain.status[0], chain.worlds, len(chain.world_axes) - 1
    copy_row(worlds, CURRENT, worlds, START)
    _walk(chain, last, 1.0)
    ratio, axes = 0.0 if 0 <= worlds[CURRENT, NOISE] < status.rungs else -math.inf, chain.world_axes
    tile = windows.whole_frame(chain)
    for row, sign in ((START, -1.0), (CURRENT, 1.0)):
        if status.beta < 1:
            own = proposal.visit(chain.world_component, axes, worlds, row, tile, False, False, 0)
            ratio += sign * (1 - status.beta) * own
    if ratio > -math.inf and int(worlds[CURRENT, NOISE]) != int(worlds[START, NOISE]):
        ratio -= status.beta * windows.score(chain, tile, 0)
        set_scale(chain)
        ratio += status.beta * windows.score(chain, tile, 0)
    if not math.log(uniform(status)) < ratio:
        copy_row(worlds, START, worlds, CURRENT)


@kernel
def step_world(chain: Any) -> None:
    """One Metropolis-Hastings move of the world's sites, at the cost of at most one frame.

    It is a random walk in one of them; or else many, against the true prior and the Laplace fit of
    the likelihood, which the frame then corrects (Liu's surrogate transitions).
    """
    status, worlds = chain.status[0], chain.worlds
    sites = len(chain.world_axes) - (status.rungs > 1)
    surrogate = uniform(status) < status.surrogate
    begin(chain)
    target, stand_in = _log_target(chain, surrogate)
    first, steps, moved = stand_in, 1, False
    chosen, loose = integer(status, sites), 0
    if surrogate:  # the axes that the image hardly informs come first; a few others join them
        sites = status.world_smooth
        for index in range(sites):
            loose = index + 1 if chain.directions[FIT, 2, index] < _LOOSE else loose
        steps = _TRIES * (loose + _STIFF)
    for _ in range(steps):
        copy_row(worlds, CURRENT, worlds, LAST)
        turn = integer(status, loose + _STIFF) * surrogate
        index = turn if turn < loose else (chosen + turn - loose) % sites
        _walk(chain, index, math.exp(native.logistic(status) / (1 + 3 * (turn >= loose))))
        new_target, new_stand_in = _log_target(chain, surrogate)
        if math.log(uniform(status)) < new_target + new_stand_in - target - stand_in:
            target, stand_in, moved = new_target, new_stand_in, True
        else:
            copy_row(worlds, LAST, worlds, CURRENT)
    keep = False
    if moved:
        _log_target(chain, surrogate)
        ratio = status.beta * likelihood_change(chain) - (stand_in - first)
        keep = math.log(uniform(status)) < ratio
    finish(chain, moved, keep)
