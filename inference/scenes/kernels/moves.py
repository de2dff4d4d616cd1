"""Reversible moves on the objects of one tile, and the Metropolis-Hastings driver that applies
them.

A move arranges an edit. It returns how many objects go and come, and the log of
``P(reverse move) |Jacobian| / P(move)``, which is ``-inf`` if it cannot be made. Each is tried
exactly as often as its reverse. The target is ``q^(1 - beta) (prior likelihood^power)^beta``.
"""

import math
from typing import Any

import numpy as np

from inference.scenes.kernels import proposal, windows
from inference.scenes.kernels.native import inline, integer, kernel, log_logistic, logistic, uniform
from inference.scenes.kernels.prior import count_change, prior_change, read, write
from inference.scenes.kernels.state import (
    DEPTH,
    DERIVED,
    LOG_PROPOSAL,
    SLACK,
    SOURCE,
    X,
    Y,
    copy_row,
    end,
    swap_rows,
)

Edit = tuple[int, int, float]
STEP, STEP_ONE, RELABEL, RESTACK, REDRAW, BIRTH, DEATH, SPLIT, MERGE, KINDS = range(10)
_NOTHING = 0, 0, -math.inf
_LOGISTIC = math.sqrt(3) / math.pi  # the scale that gives a logistic draw unit variance
_SPLIT_WIDTH = 0.4  # the logistic scale of a split's separation, in object radii
_SPLIT_ODDS = 1.3  # and of the log ratio of the two masses; 1 would make the shares uniform
_FARTHEST = 2.5  # radii between two objects that can merge
#: Steps have heavy tails, and a longer one in a logarithm may overflow the frame's float32.
LONGEST_LOG_STEP = 15.0
_LONGEST_GAP = 8  # between two counts that the prior allows


@inline
def _pick(chain: Any, tile: Any) -> int:
    """Make a random object the tile's last, and copy it to the first fresh row."""
    last = end(tile) - 1
    swap_rows(chain.rows, tile.start + integer(tile, tile.count), last)
    copy_row(chain.rows, last, chain.rows, last + 1)
    return last


@kernel
def log_mass(chain: Any, slot: int) -> float:
    """The log of an object's light or area, relative to a typical one's."""
    status = chain.status[0]
    if status.mass < 0:
        return 0.0
    return status.mass_rate * (read(chain.rows, slot, chain.axes[status.mass]) - status.mass_centre)


@kernel
def step(chain: Any, tile: Any, first: int, last: int, stretch: float) -> Edit:
    """A random walk in these coordinates, whose widths follow the object's mass."""
    rows, old = chain.rows, _pick(chain, tile)
    before, ratio = log_mass(chain, old), 0.0
    for index in range(first, last):
        axis = chain.axes[index]
        width = stretch * min(math.exp(axis.log_width + axis.gain * before), axis.spread)
        shift = width * logistic(tile)
        if axis.whole:
            shift = math.copysign(float(int(abs(shift) + 1)), shift)
        if axis.logarithmic and abs(shift) > LONGEST_LOG_STEP:
            return _NOTHING
        write(rows, old + 1, axis, read(rows, old, axis) + shift)
        rows[old + 2, index] = shift
    after = log_mass(chain, old + 1)
    for index in range(first, last * (after != before)):
        axis, shift = chain.axes[index], rows[old + 2, index]
        for mass, sign in ((after, 1.0), (before, -1.0)):
            width = stretch * min(math.exp(axis.log_width + axis.gain * mass), axis.spread)
            ratio += sign * log_logistic(shift, width)
    return 1, 1, ratio


@kernel
def relabel(rows: Any, slot: int, axis: Any, stream: Any) -> None:
    """Any other label, at random."""
    turned = rows[slot, axis.column] - axis.low + 1 + integer(stream, axis.labels - 1)
    rows[slot, axis.column] = axis.low + int(turned) % axis.labels


@kernel
def redraw(chain: Any, tile: Any) -> Edit:
    """Replace an object with a draw from the components near it, or now and then from them all."""
    old = _pick(chain, tile)
    nearby = chain.status[0].placement != DERIVED and uniform(tile) < 0.8
    if not proposal.draw_mixture(chain, tile, old + 1, old if nearby else -1):
        return _NOTHING
    if uniform(tile) < 0.8:
        chain.rows[old + 1, DEPTH] = chain.rows[old, DEPTH]
    back = proposal.log_mixture(chain, tile, old, old + 1 if nearby else -1)
    return 1, 1, back - proposal.log_mixture(chain, tile, old + 1, old if nearby else -1)


@kernel
def _gap(chain: Any, way: int) -> int:
    """How many objects up or down the next count is that the prior allows."""
    status = chain.status[0]
    for gap in range(1, _LONGEST_GAP * (not status.independent)):
        if status.count + way * gap >= 0 and chain.counts[status.count + way * gap] > -math.inf:
            return gap
    return 1


@kernel
def birth(chain: Any, tile: Any) -> Edit:
    """``1 / ((n + 1) q(new))`` for each new object: the reverse picks it among n + 1."""
    ratio, fresh = 0.0, _gap(chain, 1)
    for more in range(fresh):
        if not proposal.draw_mixture(chain, tile, end(tile) + more, -1):
            return _NOTHING
        ratio -= math.log(tile.count + more + 1.0)
        ratio -= proposal.log_mixture(chain, tile, end(tile) + more, -1)
    return 0, fresh, ratio


@kernel
def death(chain: Any, tile: Any) -> Edit:
    """``n q(old)`` for each object that goes."""
    ratio, gone = 0.0, _gap(chain, -1)
    if gone > tile.count:
        return _NOTHING
    for fewer in range(gone):
        last = end(tile) - 1 - fewer
        swap_rows(chain.rows, tile.start + integer(tile, tile.count - fewer), last)
        ratio += math.log(tile.count - fewer) + proposal.log_mixture(chain, tile, last, -1)
    return gone, 0, ratio


@inline
def _closeness(rows: Any, a: int, b: int, radius: float) -> float:
    across, down = rows[a, X] - rows[b, X], rows[a, Y] - rows[b, Y]
    square = across * across + down * down
    return 1 / (1 + 2 * square / radius**2) ** 2 if square < (_FARTHEST * radius) ** 2 else 0.0


@kernel
def _crowd(chain: Any, tile: Any, slot: int, kept: int) -> tuple[float, Any]:
    """The total closeness of a row to the tile's objects before ``kept``, and one of them, drawn
    in proportion to it."""
    rows, radius, total, chosen = chain.rows, chain.status[0].radius, 0.0, np.int64(-1)
    for other in range(np.uint64(tile.start), np.uint64(kept)):
        close = _closeness(rows, np.uint64(slot), other, radius)
        if close:
            total += close
            chosen = np.int64(other) if uniform(tile) * total < close else chosen
    return total, chosen


@kernel
def _log_split(chain: Any, tile: Any, heir: int, child: int, kept: int, crowd: float) -> float:
    """A split's log ratio, for these two rows beside the objects before ``kept``.

    It picks one of n objects, and draws a separation, the ratio of the masses, and the child's
    other coordinates. The merge picks the heir among n + 1, and then the child by its closeness.
    """
    status, rows, count = chain.status[0], chain.rows, kept - tile.start + 1
    width = _SPLIT_WIDTH * status.radius
    ratio = math.log(_closeness(rows, heir, child, status.radius) / crowd * count / (count + 1))
    ratio -= log_logistic(rows[child, X] - rows[heir, X], width)
    ratio -= log_logistic(rows[child, Y] - rows[heir, Y], width)
    if status.mass >= 0:
        odds = log_mass(chain, heir) - log_mass(chain, child)
        ratio -= log_logistic(odds, _SPLIT_ODDS) + math.log(abs(status.mass_rate))
    base, held = chain.components[0], conserved(status)
    return ratio - proposal.visit(base, chain.axes, rows, child, tile, False, False, held)


@inline
def conserved(status: Any) -> int:
    """The bits of the coordinates that a split shares out: the place, and the mass if there is
    one."""
    return 3 | (1 << status.mass if status.mass >= 0 else 0)


@kernel
def divide(chain: Any, tile: Any) -> None:
    """Split the tile's last object into two fresh rows, with its mass and its centre of mass.

    The heir keeps the other coordinates. If objects have no mass, it stays as it is.
    """
    status, rows, heir, share = chain.status[0], chain.rows, end(tile), 1.0
    copy_row(rows, heir - 1, rows, heir)
    proposal.draw_from(chain, tile, heir + 1, 0, conserved(status))
    if status.mass >= 0:
        axis, share = chain.axes[status.mass], 1 / (1 + math.exp(-_SPLIT_ODDS * logistic(tile)))
        whole = read(rows, heir, axis)
        write(rows, heir, axis, whole + math.log(share) / status.mass_rate)
        write(rows, heir + 1, axis, whole + math.log(1 - share) / status.mass_rate)
    for column in (X, Y):
        apart = _SPLIT_WIDTH * status.radius * logistic(tile)
        rows[heir + 1, column] = rows[heir, column] + share * apart
        rows[heir, column] -= (1 - share) * apart


@kernel
def unite(chain: Any, tile: Any) -> None:
    """The inverse: join the tile's last two objects, of which the heir is the last."""
    status, rows, whole = chain.status[0], chain.rows, end(tile)
    copy_row(rows, whole - 1, rows, whole)
    if status.mass >= 0:
        axis = chain.axes[status.mass]
        share = 1 / (1 + math.exp(log_mass(chain, whole - 2) - log_mass(chain, whole - 1)))
        write(rows, whole, axis, read(rows, whole, axis) - math.log(share) / status.mass_rate)
        for column in (X, Y):
            rows[whole, column] += (1 - share) * (rows[whole - 2, column] - rows[whole, column])


@kernel
def split(chain: Any, tile: Any) -> Edit:
    old = _pick(chain, tile)
    divide(chain, tile)
    close = _closeness(chain.rows, old + 1, old + 2, chain.status[0].radius)
    if not close:
        return _NOTHING
    crowd = close + _crowd(chain, tile, old + 1, old)[0]
    return 1, 2, _log_split(chain, tile, old + 1, old + 2, old, crowd)


@kernel
def merge(chain: Any, tile: Any) -> Edit:
    heir = _pick(chain, tile)
    crowd, child = _crowd(chain, tile, heir, heir)
    if child < 0:
        return _NOTHING
    swap_rows(chain.rows, child, heir - 1)
    unite(chain, tile)
    return 2, 1, -_log_split(chain, tile, heir, heir - 1, heir - 1, crowd)


@kernel
def _occupy(chain: Any, tile: Any, gone: int, fresh: int, way: int) -> float:
    """Count an edit in the proposal's occupancy, or uncount it. Returns the change in log q."""
    change = 0.0
    for slot in range(end(tile) - gone, end(tile) + fresh):
        member, sign = int(chain.rows[slot, SOURCE]), way if slot >= end(tile) else -way
        change += sign * chain.rows[slot, LOG_PROPOSAL] - proposal.log_occupancy(chain, member)
        chain.occupancy[member] += sign
        change += proposal.log_occupancy(chain, member)
    return change


@kernel
def _judge(chain: Any, tile: Any, gone: int, fresh: int, ratio: float) -> bool:
    """Accept or reject an edit, given its ratio but for the likelihood.

    Where a window is not exact, it screens the edit and the whole frame then corrects it (delayed
    acceptance). An edit that only the cap forbids is weighed, to see how hard the count presses.
    """
    status, first = chain.status[0], end(tile)
    if not (ratio > -math.inf and windows.enclose(chain, first, fresh)):
        return False
    windows.cover(chain, tile, first - gone, first + fresh)
    windows.paint(chain, tile, gone, fresh)
    change = status.beta * windows.score(chain, tile, 1)
    if not status.independent and status.count + fresh - gone > status.most:
        tile.pressure += math.exp(min(ratio + change, 3.0))
        return False
    if not math.log(uniform(tile)) < ratio + change:
        return False
    if not status.exact:
        windows.paint(chain, windows.whole_frame(chain), gone, fresh)
        return math.log(uniform(tile)) < status.beta * windows.score(chain, tile, 1) - change
    return True


@kernel
def metropolis(chain: Any, tile: Any, gone: int, fresh: int, ratio: float) -> bool:
    status = chain.status[0]
    change = prior_change(chain, tile, gone, fresh) if ratio > -math.inf else -math.inf
    if change == -math.inf:
        return False
    beyond = not status.independent and status.count + fresh - gone > status.most
    change += math.log(status.count + 1.0) if beyond else count_change(chain, fresh - gone)
    ratio += status.beta * change
    if status.beta < 1:
        for slot in range(end(tile), end(tile) + fresh):
            proposal.attribute(chain, tile, slot, -1)
        ratio += (1 - status.beta) * _occupy(chain, tile, gone, fresh, 1)
    if _judge(chain, tile, gone, fresh, ratio):
        windows.commit(chain, tile, gone, fresh)
        return True
    if status.beta < 1:
        _occupy(chain, tile, gone, fresh, -1)
    return False


@kernel
def sweep(chain: Any, tile: Any, effort: float) -> None:
    """``effort`` moves for each object that the proposal expects in the tile.

    Their number cannot follow the objects that are there, since the moves change that.
    """
    status, axes = chain.status[0], chain.axes
    across = min(tile.right, status.width) - max(tile.left, 0.0)
    down = min(tile.bottom, status.height) - max(tile.top, 0.0)
    expected = tile.presence + status.idle * max(across, 1.0) * max(down, 1.0)
    for _ in range(int(effort * expected + uniform(tile))):
        if chain.stop[0]:
            break
        kind, left, index = 0, uniform(tile), 0
        while kind + 1 < KINDS and left > chain.shares[kind]:
            kind, left = kind + 1, left - chain.shares[kind]
        if (kind != BIRTH and not tile.count) or tile.count + SLACK // 2 > tile.room:
            continue
        gone, fresh, ratio = 1, 1, 0.0
        if kind == STEP:
            stretch = _LOGISTIC * (0.5 + uniform(tile)) / math.sqrt(status.smooth)
            gone, fresh, ratio = step(chain, tile, 0, status.smooth, stretch)
        elif kind == STEP_ONE:
            index, stretch = integer(tile, status.numeric), _LOGISTIC * math.exp(logistic(tile) / 2)
            gone, fresh, ratio = step(chain, tile, index, index + 1, stretch)
        elif kind == RELABEL:
            slot = _pick(chain, tile) + 1
            for _ in range(1 + (uniform(tile) < 0.5)):  # two labels may only change together
                index = status.numeric + integer(tile, len(axes) - status.numeric)
                relabel(chain.rows, slot, axes[index], tile)
        elif kind == RESTACK:
            slot = _pick(chain, tile) + 1
            chain.rows[slot, DEPTH] = uniform(tile)
        elif kind == REDRAW:
            gone, fresh, ratio = redraw(chain, tile)
        elif kind == BIRTH:
            gone, fresh, ratio = birth(chain, tile)
        elif kind == DEATH:
            gone, fresh, ratio = death(chain, tile)
        elif kind == SPLIT:
            gone, fresh, ratio = split(chain, tile)
        else:
            gone, fresh, ratio = merge(chain, tile)
        tile.presses += kind in (BIRTH, SPLIT) and status.count == status.most
        accepted = metropolis(chain, tile, gone, fresh, ratio)
        tile.tried, tile.accepted = tile.tried + 1, tile.accepted + accepted
        if kind == STEP_ONE:
            chain.tuning[tile.index, index, 0] += 1
            chain.tuning[tile.index, index, 1] += accepted
