"""The search: replace a few objects where the fit is worst, refit them, and keep what is better.

It is not exact, and only warms a chain up. Scenes with different counts are compared by their
Laplace approximations: the log posterior, plus each object's log VOLUME.
"""

import math
from typing import Any

from inference.scenes.kernels import misfits, moves, proposal, windows
from inference.scenes.kernels.gauss_newton import PRIOR_CURVATURE, gain, nudge, refit
from inference.scenes.kernels.native import inline, integer, kernel, logistic, uniform
from inference.scenes.kernels.prior import read
from inference.scenes.kernels.state import (
    BOTTOM,
    DEPTH,
    DERIVED,
    LEFT,
    LOG_PROPOSAL,
    MEAN,
    RIGHT,
    SLACK,
    STALE,
    TOP,
    TRIAL,
    VOLUME,
    X,
    Y,
    copy_row,
    end,
    swap_rows,
)

# The kinds of attempt. GUESS adds one of the guide's objects, and RIVAL changes labels and pose.
REFIT, GUESS, ADD, DROP, MERGE, RIVAL, REPLACE, SPLIT = range(8)
_GONE, _FRESH = (0, 0, 0, 1, 2, 1, 1, 1), (0, 1, 1, 0, 1, 1, 1, 2)
_SCOUTS = 0.0, 0.25, 1.0, 0.01, 0.25, 0.4, 1.0, 1.0  # first guesses, as shares of the most
#: What the search charges for each object by which a count is from one that the prior allows.
RULED_OUT = -1e12
GROUP = 5  #: the most objects in one attempt
_NOTABLE = 2.0  # nats: a smaller gain sends no neighbour back to be looked at
_NEAR_MISS = -8.0  # nats: an object that loses no more is still worth proposing
_WEAK = 6.0  # the χ² from which a misfit might be a faint object, plus 2 for each channel
_DUE, _LATER = 1.0, 2.0  # STALE: look again in this round, or the next; -1 is only to be recorded
_DWARF = 4.5  # the most by which a first guess's log mass is lowered
_LARGE = 0.2  # the log mass, over a typical one's, from which an object may be two
_STEPS = 12  # of Gauss-Newton


@inline
def _spent(chain: Any, tile: Any) -> bool:
    return tile.spent > chain.status[0].budget * (tile.count + 2)


@inline
def _covers(rows: Any, slot: int, x: float, y: float, pad: int) -> bool:
    across = rows[slot, LEFT] - pad <= x < rows[slot, RIGHT] + pad
    return across and rows[slot, TOP] - pad <= y < rows[slot, BOTTOM] + pad


@kernel
def _gather(chain: Any, tile: Any, x: float, y: float, most: int) -> int:
    """Bring up to so many of the objects at a point to the tile's end, the nearest last.

    Distances are jittered, so that another try may pick others.
    """
    rows, reach = chain.rows, 2.5 * chain.status[0].radius
    for size in range(most):
        nearest, least = -1, math.inf
        for slot in range(tile.start, end(tile) - size):
            square = (rows[slot, X] - x) ** 2 + (rows[slot, Y] - y) ** 2
            inside = _covers(rows, slot, x, y, 0)
            if inside or square < reach * reach:
                square *= math.exp(logistic(tile) / 2) * (1.0 if inside else 4.0)
                nearest, least = (slot, square) if square < least else (nearest, least)
        if nearest < 0:
            return size
        swap_rows(rows, nearest, end(tile) - 1 - size)
    return most


@kernel
def _halve(chain: Any, tile: Any) -> None:
    """Two equal fresh rows side by side, in the last object's place. Each of their other
    coordinates is its own or a typical one, since a fit to a pair has a shape that neither has."""
    status, rows, slot = chain.status[0], chain.rows, end(tile)
    angle, length = math.tau * uniform(tile), status.radius * (0.5 + 0.5 * uniform(tile))
    for fresh in range(slot, slot + 2):
        copy_row(rows, slot - 1, rows, fresh)
        rows[fresh, X] += length * math.cos(angle)
        rows[fresh, Y] += length * math.sin(angle)
        length = -length
        for index in range(2, status.smooth):
            axis, typical = chain.axes[index], chain.components[0, proposal.CENTRE, index]
            if index == status.mass:
                nudge(rows, fresh, axis, -math.log(2) / status.mass_rate)
            elif uniform(tile) < 0.7:
                nudge(rows, fresh, axis, typical - read(rows, fresh, axis))


@kernel
def _scout(chain: Any, tile: Any, kind: int, x: float, y: float, member: int) -> None:
    """A random first guess at an attempt's fresh rows.

    For a RIVAL, ``member`` picks an axis of labels, and the odd or the even steps along it. For an
    ADD it is 1 if the misfit is small, since no fit would shrink an object of the usual size to it.
    For a SPLIT it is 1 to cut the object in half.
    """
    status, rows, axes, slot = chain.status[0], chain.rows, chain.axes, end(tile)
    if kind == GUESS:
        proposal.draw_from(chain, tile, slot, member, 0)
    elif kind == MERGE:
        if uniform(tile) < 0.5:
            swap_rows(rows, slot - 1, slot - 2)
        moves.unite(chain, tile)
    elif kind == SPLIT and member:
        _halve(chain, tile)
    elif kind == SPLIT:
        moves.divide(chain, tile)
        for index in range(len(axes) * (uniform(tile) < 0.5)):  # a twin, or else a stranger
            if not moves.conserved(status) >> min(index, 62) & 1:
                rows[slot + 1, axes[index].column] = rows[slot, axes[index].column]
    elif kind == RIVAL:
        proposal.draw_from(chain, tile, slot + 1, 0, 0)
        copy_row(rows, slot - 1, rows, slot)
        for index in range(2 * (status.placement != DERIVED), len(axes)):
            if uniform(tile) < (0.7 if axes[index].period else 0.15):
                rows[slot, axes[index].column] = rows[slot + 1, axes[index].column]
        axis, odd = axes[status.numeric + member // 2], member % 2
        turn = 1 + odd + 2 * integer(tile, (axis.labels - odd) // 2)
        rows[slot, axis.column] = (
            axis.low + (rows[slot - 1, axis.column] - axis.low + turn) % axis.labels
        )
        for index in range(2 * (status.placement != DERIVED and uniform(tile) < 0.5)):
            nudge(rows, slot, axes[index], 0.1 * status.radius * logistic(tile))
    elif kind != DROP:
        rows[slot + 1, X], rows[slot + 1, Y] = x, y
        proposal.draw_mixture(chain, tile, slot, slot + 1)
        if (
            status.placement != DERIVED
            and abs(rows[slot, X] - x) + abs(rows[slot, Y] - y) > status.radius
        ):
            rows[slot, X], rows[slot, Y] = x, y
            width = 0.4 * status.radius * uniform(tile) ** 2
            if member and status.mass >= 0 and uniform(tile) < 0.6:
                less = _DWARF * (0.3 + 0.7 * uniform(tile))
                nudge(rows, slot, axes[status.mass], -less / status.mass_rate)
                width *= math.exp(-less / 2)
            for index in range(2):
                nudge(rows, slot, axes[index], width * logistic(tile))


@kernel
def _take(chain: Any, tile: Any) -> float:
    """Let the fresh row replace the last object if it is better, and return the gain."""
    change = gain(chain, tile, 1, 1)
    if change > 1e-6:
        windows.commit(chain, tile, 1, 1)
        return change
    return 0.0


@kernel
def _sort_out(chain: Any, tile: Any) -> float:
    """Try each other label for the last object, and each other place in the paint order."""
    status, rows, last, gained = chain.status[0], chain.rows, end(tile) - 1, 0.0
    for index in range(status.smooth, len(chain.axes)):
        axis = chain.axes[index]
        for option in range(axis.labels or 2):
            copy_row(rows, last, rows, last + 1)
            own = rows[last, axis.column]
            rows[last + 1, axis.column] = axis.low + option if axis.labels else own + 2 * option - 1
            gained += _take(chain, tile) if rows[last + 1, axis.column] != own else 0.0
    for other in range(tile.start, last * status.ordered):
        across = min(rows[other, RIGHT], rows[last, RIGHT]) - max(
            rows[other, LEFT], rows[last, LEFT]
        )
        down = min(rows[other, BOTTOM], rows[last, BOTTOM]) - max(rows[other, TOP], rows[last, TOP])
        if across > 0 and down > 0:
            depth = rows[other, DEPTH]
            copy_row(rows, last, rows, last + 1)
            beyond = (1.0 if rows[last, DEPTH] < depth else 0.0) - depth
            rows[last + 1, DEPTH] = depth + 0.1 * uniform(tile) * beyond
            gained += _take(chain, tile)
    return gained


@kernel
def _jiggle(chain: Any, tile: Any, patience: int) -> float:
    """A random search in one or two coordinates at a time, for pixels that change in jumps."""
    status, rows, last, gained, left = chain.status[0], chain.rows, end(tile) - 1, 0.0, patience
    for _ in range(8 * patience):
        copy_row(rows, last, rows, last + 1)
        length = math.exp(1 - 3 * uniform(tile))
        for _ in range(1 + (uniform(tile) < 0.6)):
            axis = chain.axes[integer(tile, status.smooth)]
            shift = max(length * axis.step, axis.cell)
            nudge(rows, last + 1, axis, math.copysign(shift, uniform(tile) - 0.5))
        change = _take(chain, tile)
        gained, left = gained + change, patience if change > 1 else left - 1
        if not left or chain.stop[0]:
            break
    return gained


@kernel
def _polish(chain: Any, scratch: Any, tile: Any, size: int, new: int, debt: float) -> float:
    """Refit the last ``size`` objects, of which the last ``new`` also try other labels."""
    status, gained, last = chain.status[0], 0.0, end(tile) - 1
    for turn in range(3):
        gained += refit(chain, scratch, tile, size, False, _STEPS, debt - gained)
        changed = 0.0
        for slot in range(last + 1 - new, last + 1):
            if debt - gained < 2 * (gained - _NEAR_MISS) or turn:
                swap_rows(chain.rows, slot, last)
                changed += _sort_out(chain, tile)
                changed += _jiggle(chain, tile, status.patience)
                swap_rows(chain.rows, slot, last)
        gained += changed
        if changed < _NOTABLE:
            break
    return gained


@kernel
def _note(chain: Any, scratch: Any, tile: Any, size: int, log_odds: float) -> None:
    """Keep the last object of ``size`` that were refitted, with its precision, for the proposal."""
    smooth, at = chain.status[0].smooth, tile.start + tile.found
    if tile.found < tile.room:
        tile.found += 1
        copy_row(chain.rows, end(tile) - 1, scratch.found, at)
        scratch.found[at, LOG_PROPOSAL], first = log_odds, (size - 1) * smooth
        for a in range(smooth):
            for b in range(smooth):
                scratch.found_precision[at, a, b] = scratch.precision[first + a, first + b]
            scratch.found_precision[at, a, a] += scratch.vectors[PRIOR_CURVATURE, first + a]


@kernel
def _focus(chain: Any, tile: Any, size: int, x: float, y: float) -> None:
    """Where windows are not exact, a whole attempt is judged on one, so that its steps agree."""
    box, reach = chain.windows[tile.index], 2 * chain.status[0].radius
    windows.cover(chain, tile, end(tile) - size, end(tile))
    if size:
        box[4], box[5], box[6], box[7] = box[0], box[1], box[2], box[3]
    else:
        box[4], box[5], box[6], box[7] = x - reach, y - reach, x + reach, y + reach
    tile.focused = 1


@kernel
def attempt(
    chain: Any, scratch: Any, tile: Any, kind: int, x: float, y: float, member: int, least: float
) -> float:
    """Make one kind of change at a point, and return what it gained; if nothing, it is undone.

    It ends early if no first guess gains at ``least`` so much. A REFIT tries other labels too if
    ``member`` is 1.
    """
    status, rows, saved = chain.status[0], chain.rows, scratch.saved
    gone, fresh = _GONE[kind], _FRESH[kind]
    own = max(gone, kind == REFIT)
    size = _gather(chain, tile, x, y, min(own + status.neighbours * (kind != GUESS), GROUP - 1))
    if size < own or tile.count + SLACK // 2 > tile.room or _spent(chain, tile):
        return 0.0
    if not status.exact:
        _focus(chain, tile, size, x, y)
    first, best, gained = end(tile), -math.inf if kind else 0.0, 0.0
    for _ in range(math.ceil(status.scouts * _SCOUTS[kind])):
        _scout(chain, tile, kind, x, y, member)
        for slot in range(first, first + fresh * tile.focused):
            for side in range(4):
                rows[slot, LEFT + side] = chain.windows[tile.index, 4 + side]
        change = gain(chain, tile, gone, fresh)
        if change > best:
            best = change
            for at in range(fresh):
                copy_row(rows, first + at, saved, GROUP + at)
    if not best > least:
        tile.focused = 0
        return 0.0
    for at in range(size):
        copy_row(rows, first - size + at, saved, at)
        gained -= saved[at, VOLUME] * (at >= size - gone)
    if kind != REFIT:
        for at in range(fresh):
            copy_row(saved, GROUP + at, rows, first + at)
            rows[first + at, VOLUME] = 0.0
        gained += gain(chain, tile, gone, fresh)
        windows.commit(chain, tile, gone, fresh)
    now = size - gone + fresh
    if now and kind != GUESS:
        gained += _polish(chain, scratch, tile, now, fresh if kind else member, -gained)
    for slot in range(end(tile) - fresh, end(tile)):
        gained += rows[slot, VOLUME]
    if status.recording and kind in (REFIT, ADD, RIVAL) and gained > _NEAR_MISS:
        _note(chain, scratch, tile, now, gained if kind else math.inf)
    if not status.independent and status.count > status.most:
        status.wanted, gained = max(status.wanted, gained), -math.inf
    elif kind == GUESS:
        gained = max(gained, _NOTABLE)
    if tile.focused and gained > 0:
        gained += windows.score(chain, windows.repaint(chain), 1) if kind != GUESS else 0.0
    kept = gained > (0.1 if kind else 0.0)
    if kept:
        for slot in range(end(tile) - now, end(tile)):
            rows[slot, STALE] = (
                _LATER if kind and gained >= _NOTABLE else rows[slot, STALE] * (not kind)
            )
        if tile.focused:
            windows.enclose(chain, end(tile) - now, now)
            windows.copy_window(
                chain, windows.repaint(chain) if kind == GUESS else tile, TRIAL, MEAN
            )
    elif kind != REFIT or tile.focused:
        for at in range(size):
            copy_row(saved, at, rows, end(tile) + at)
        gain(chain, tile, now, size)
        windows.commit(chain, tile, now, size)
    tile.focused = 0
    tile.gain += min(gained, 1e9) if kept else 0.0
    return gained if kept else 0.0


@kernel
def _inland(chain: Any, tile: Any, x: float, y: float) -> bool:
    """Whether a point is far enough from the tile's cuts. If not, a later round will serve."""
    return (
        min(x - tile.left, tile.right - x, y - tile.top, tile.bottom - y)
        > 0.7 * chain.status[0].radius
    )


@kernel
def _rearrange(
    chain: Any, scratch: Any, tile: Any, x: float, y: float, first: int, last: int
) -> float:
    """Try these kinds of attempt on the objects at a point, until one gains."""
    status, labels = chain.status[0], chain.axes[chain.status[0].numeric :]
    for kind in range(first, last + 1):
        tries = int(status.placement != DERIVED or kind not in (SPLIT, MERGE))
        gained = 0.0
        for member in range(2 * len(labels) if kind == RIVAL else tries):
            if kind != RIVAL or labels[member // 2].labels > 1 + member % 2:
                gained += attempt(chain, scratch, tile, kind, x, y, member, -math.inf)
        if gained > _NOTABLE:
            return gained
    return 0.0


@kernel
def _mend(chain: Any, scratch: Any, tile: Any, x: float, y: float, strength: float) -> float:
    """Attempts at a misfit, until most of it is gone. An object that is already there comes first,
    or else its faults would be patched with new objects, which no one attempt could undo."""
    status, gained, last = chain.status[0], 0.0, end(tile) - 1
    small = int(misfits.is_small(chain, scratch, x, y))
    if strength <= status.significance:
        return attempt(chain, scratch, tile, ADD, x, y, small, 2 * _NEAR_MISS)
    if (
        not status.neighbours
        and _gather(chain, tile, x, y, 1)
        and _covers(chain.rows, last, x, y, 3)
    ):
        gained += attempt(chain, scratch, tile, REFIT, x, y, 1, -math.inf)
        if gained < strength / 8:
            gained += _rearrange(chain, scratch, tile, x, y, MERGE, RIVAL)
        if gained < strength / 8:
            gained += _rearrange(chain, scratch, tile, x, y, REPLACE, REPLACE)
    if gained < strength / 8:
        gained += attempt(chain, scratch, tile, ADD, x, y, small, -math.inf)
    if gained < strength / 8 and status.thorough:
        gained += _rearrange(
            chain, scratch, tile, x, y, DROP if status.neighbours else SPLIT, SPLIT
        )
    return gained


@kernel
def search(chain: Any, scratch: Any, tile: Any) -> None:
    """One round: look again at the stale objects, and then at each misfit, the worst first."""
    status, rows = chain.status[0], chain.rows
    # One object over a touching pair may leave no misfit, so in a crowd each large one is halved.
    halving = len(chain.tiles) > 1 and status.neighbours > 0 and not status.additive
    tile.found = 0
    for slot in range(tile.start, end(tile)):
        rows[slot, STALE] = _DUE if rows[slot, STALE] > 0 else -status.recording
    slot = tile.start
    while slot < end(tile) and not chain.stop[0]:
        x, y, mark, slot = rows[slot, X], rows[slot, Y], rows[slot, STALE], slot + 1
        if abs(mark) == _DUE:
            large = halving and moves.log_mass(chain, slot - 1) > _LARGE
            later = mark > 0 and not _inland(chain, tile, x, y)
            rows[slot - 1, STALE], slot = _LATER * later, tile.start
            attempt(chain, scratch, tile, REFIT, x, y, int(mark > 0), -math.inf)
            if large and mark > 0:
                attempt(chain, scratch, tile, SPLIT, x, y, 1, -math.inf)
            # Where windows are not exact, a wrong label may hide among the renderer's own misfits.
            last = REFIT if mark < 0 else MERGE if status.exact else RIVAL
            _rearrange(chain, scratch, tile, x, y, DROP, last)
    misfits.survey(chain, scratch, tile, 0.0, 0.0, 1e9, True)
    weakest = _WEAK + 2 * status.channels if status.recording else status.significance
    while not chain.stop[0] and not _spent(chain, tile):
        x, y, strength = misfits.worst(chain, scratch, tile)
        if strength <= weakest or tile.count + SLACK // 2 > tile.room:
            break
        inland = _inland(chain, tile, x, y) or status.recording > 0
        gained = _mend(chain, scratch, tile, x, y, strength) if inland else 0.0
        if gained > _NOTABLE:
            misfits.survey(chain, scratch, tile, x, y, float(status.halo) + status.radius, False)
        else:
            misfits.dismiss(chain, scratch, tile, x, y, strength * inland)
    for _ in range(0 if status.independent else 4 * SLACK):
        if chain.counts[status.count] > RULED_OUT / 2:
            break
        kind, slot, tile.spent = ADD + integer(tile, 2), tile.start + integer(tile, tile.count), 0.0
        x, y = status.width * uniform(tile), status.height * uniform(tile)
        if kind == DROP and tile.count:
            x, y = rows[slot, X], rows[slot, Y]
        attempt(chain, scratch, tile, kind, x, y, 0, -math.inf)
