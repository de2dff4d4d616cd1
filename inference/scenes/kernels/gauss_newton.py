"""Damped Gauss-Newton on finite differences, so that no renderer has to be differentiable.

It refits the last few objects of a tile, the world, or both. A column of the Jacobian covers only
its object's box. The prior adds its slope and its curvature along each coordinate.
"""

import math
from typing import Any, NamedTuple

from inference.scenes.kernels import native, windows, world
from inference.scenes.kernels.native import kernel
from inference.scenes.kernels.prior import count_change, prior_change, read, write
from inference.scenes.kernels.state import (
    LOG_PRIOR,
    MEAN,
    SLOPES,
    TRIAL,
    VOLUME,
    WEIGHTS,
    copy_row,
    end,
    swap_rows,
)
from renderers.lanes import LANES, load, ramp, store, total, where

#: The rows of ``Scratch.vectors``: the likelihood's slope, the prior's and its curvature, the step.
PULL, PRIOR_SLOPE, PRIOR_CURVATURE, STEP = range(4)
PAD = 4  #: pixels by which a hard-edged object's column extends past its box
_DAMPING = 3e-3
_LEAST_COST = (
    3.0  # nats for an object, or in a crowd the search would add ones that explain nothing
)
_SETTLED = 0.1  # nats


class Scratch(NamedTuple):
    """One thread's memory for the search."""

    jacobian: Any  #: flat
    boxes: Any  #: for each column: left, top, right, bottom, and its start in ``jacobian``
    precision: Any  #: the likelihood's
    factor: Any
    vectors: Any
    saved: Any  #: rows
    sums: Any  #: an integral image
    bias: Any  #: each channel's mean residual
    # These are shared by the threads.
    strengths: Any  #: ``[3, rows, columns]`` on a grid: of each misfit; when last tried; to work in
    found: Any  #: rows that could be objects, in each tile's own run
    found_precision: Any


@kernel
def gain(chain: Any, tile: Any, gone: int, fresh: int) -> float:
    """What an edit adds to the log posterior. Unless that is ``-inf``, it can then be committed."""
    change, first = prior_change(chain, tile, gone, fresh), end(tile)
    if not change > -math.inf:
        return -math.inf
    if tile.focused:
        box = chain.windows[tile.index]
        windows.set_window(chain, tile, float(box[4]), float(box[5]), float(box[6]), float(box[7]))
    elif windows.enclose(chain, first, fresh):
        windows.cover(chain, tile, first - gone, first + fresh)
    else:
        return -math.inf
    windows.paint(chain, tile, gone, fresh)
    return change + count_change(chain, fresh - gone) + windows.score(chain, tile, 1)


@kernel
def nudge(rows: Any, slot: int, axis: Any, shift: float) -> float:
    """Move along an axis, up to its bounds, and return how far that was."""
    start = read(rows, slot, axis)
    goal = start + shift
    if not axis.period:
        goal = min(max(goal, axis.low + 1e-5 * axis.spread), axis.high - 1e-5 * axis.spread)
    write(rows, slot, axis, goal)
    return goal - start


@kernel
def _probe(
    chain: Any, tile: Any, axis: Any, shared: bool, shift: float, draw: bool
) -> tuple[float, float]:
    """Shift the tile's last object or the ``shared`` world. Returns how far, and the log prior."""
    status = chain.status[0]
    if shared:
        copy_row(chain.worlds, world.START, chain.worlds, world.CURRENT)
        shift = nudge(chain.worlds, world.CURRENT, axis, shift)
        value = world.log_densities(chain, False)[0]
        if status.likelihood_reads_world and value > -math.inf:
            value += windows.score(chain, windows.whole_frame(chain), 0)
        if draw:
            world.redraw(chain, status.exact > 0)
            status.backdrop ^= status.varying_backdrop
    else:
        copy_row(chain.rows, end(tile) - 1, chain.rows, end(tile))
        shift = nudge(chain.rows, end(tile), axis, shift)
        value = prior_change(chain, tile, 1, 1)
        if draw:
            windows.enclose(chain, end(tile), status.exact)
            windows.paint(chain, tile, 1, 1)
    return shift if value > -math.inf else 0.0, value


@kernel
def _accumulate(chain: Any, scratch: Any, column: int, factor: float, first: bool) -> None:
    """Add ``factor * (TRIAL - MEAN)`` to a column."""
    status, box, jacobian = chain.status[0], scratch.boxes[column], scratch.jacobian
    trial, mean, at = chain.planes[TRIAL], chain.planes[MEAN], box[4]
    for channel in range(status.channels):
        for y in range(channel * status.height + box[1], channel * status.height + box[3]):
            for pixel in range(y * status.stride + box[0], y * status.stride + box[2], LANES):
                change = (load(trial, pixel) - load(mean, pixel)) * factor
                store(jacobian, at, change if first else change + load(jacobian, at))
                at += LANES


@kernel
def _product(chain: Any, scratch: Any, a: int, b: int) -> float:
    """Two columns' product under the pixels' weights; or, if b is -1, a's with their slopes."""
    status, jacobian, one, other = (
        chain.status[0],
        scratch.jacobian,
        scratch.boxes[a],
        scratch.boxes[b if b >= 0 else a],
    )
    left, right = max(one[0], other[0]), min(one[2], other[2])
    wide, other_wide = (
        -((one[0] - one[2]) // LANES) * LANES,
        -((other[0] - other[2]) // LANES) * LANES,
    )
    plane, result = chain.planes[WEIGHTS if b >= 0 else SLOPES], 0.0
    for channel in range(status.channels * (left < right)):
        strip = ramp() * 0.0
        for y in range(max(one[1], other[1]), min(one[3], other[3])):
            here = one[4] + (channel * (one[3] - one[1]) + y - one[1]) * wide - one[0]
            there = (
                other[4] + (channel * (other[3] - other[1]) + y - other[1]) * other_wide - other[0]
            )
            pixel = (channel * status.height + y) * status.stride
            for x in range(left, right, LANES):
                terms = load(jacobian, here + x) * load(plane, pixel + x)
                if b >= 0:
                    terms *= load(jacobian, there + x)
                strip += where(ramp() < right - x, terms, 0.0)
        result += total(strip)
    return status.power * result


@kernel
def _differentiate(
    chain: Any, scratch: Any, tile: Any, axis: Any, shared: bool, column: int
) -> None:
    """One column, over the tile's window, and the prior's slope and curvature along it."""
    status, box, vectors = chain.status[0], scratch.boxes[column], scratch.vectors
    length = max(axis.step * status.zoom, axis.cell)
    here = _probe(chain, tile, axis, shared, 0.0, False)[1] if shared else 0.0
    up, above = _probe(chain, tile, axis, shared, length, False)
    down, below = _probe(chain, tile, axis, shared, -length, False)
    up, down = up * (up > 0.01 * length), down * (down < -0.01 * length)
    rise, fall = (above - here) / up if up else 0.0, (below - here) / down if down else 0.0
    bend = 2 * (fall - rise) / (up - down) if up and down else 0.0
    vectors[PRIOR_SLOPE, column] = (rise + fall) / 2 if up and down else rise + fall
    vectors[PRIOR_CURVATURE, column] = max(bend, 0.0) + 1 / axis.spread**2
    vectors[STEP, column] = (up > 0) - (down < 0)  # the only way that it can go, if not 0
    if up and down and not status.central:  # alternate sides, whose errors are opposite
        up, down = (up, 0.0) if native.uniform(tile) < 0.5 else (0.0, down)
    if shared:
        windows.whole_frame(chain)
    for side in range(4):
        box[side] = chain.windows[tile.index, side]
    size = status.channels * (box[3] - box[1]) * -((box[0] - box[2]) // LANES) * LANES
    if up == down or box[4] + size + LANES > len(scratch.jacobian):
        box[2], size, up, down = box[0], 0, 0.0, 0.0
    scratch.boxes[column + 1, 4] = box[4] + size
    for side in range(2):
        shift = down if side else up
        if shift:
            _probe(chain, tile, axis, shared, shift, True)
            factor = math.copysign(1 / (up - down), shift)
            _accumulate(chain, scratch, column, factor, not (side and up))


@kernel
def _cover(chain: Any, tile: Any, first: int, last: int) -> None:
    windows.cover(chain, tile, first, last)
    box, pad = chain.windows[tile.index], float(PAD * chain.status[0].rough)
    windows.set_window(chain, tile, box[0] - pad, box[1] - pad, box[2] + pad, box[3] + pad)


@kernel
def linearise(chain: Any, scratch: Any, tile: Any, size: int, shared: bool) -> int:
    """Fill in the quadratic of the last ``size`` objects and then the world, and count its
    columns."""
    status, count, last = chain.status[0], 0, end(tile) - 1
    scratch.boxes[0, 4] = 0
    for slot in range(last + 1 - size, last + 1):
        swap_rows(chain.rows, slot, last)
        _cover(chain, tile, last, last + 1)
        if shared and status.central and not status.exact:
            windows.whole_frame(chain)
        for index in range(status.smooth):
            _differentiate(chain, scratch, tile, chain.axes[index], False, count)
            count += 1
        swap_rows(chain.rows, slot, last)
    _cover(chain, tile, last + 1 - size, last + 1)
    if shared:
        world.begin(chain)
        for index in range(status.world_smooth):
            _differentiate(chain, scratch, tile, chain.world_axes[index], True, count)
            count += 1
        world.finish(chain, False, False)
        windows.whole_frame(chain)
    windows.measure(chain, tile, native.PULL)
    for a in range(count):
        scratch.vectors[PULL, a] = _product(chain, scratch, a, -1)
        for b in range(a + 1):
            scratch.precision[a, b] = scratch.precision[b, a] = _product(chain, scratch, a, b)
    return count


@kernel
def _cholesky(scratch: Any, first: int, last: int, damped: bool) -> float:
    """Factor a block of the posterior's precision, and return the log volume of its Gaussian.

    In a ``damped`` one, a coordinate that is pulled against its bound is held still.
    """
    factor, vectors, volume = scratch.factor, scratch.vectors, 0.0
    for a in range(first, last):
        held = damped and vectors[STEP, a] * (vectors[PULL, a] + vectors[PRIOR_SLOPE, a]) < 0
        for b in range(first, a + 1):
            value = scratch.precision[a, b]
            if a == b:
                value += _DAMPING * damped * value + vectors[PRIOR_CURVATURE, a]
            for k in range(first, b):
                value -= factor[a, k] * factor[b, k]
            if a == b:
                factor[a, a] = (
                    math.inf if held else math.sqrt(max(value, vectors[PRIOR_CURVATURE, a]))
                )
            else:
                factor[a, b] = 0.0 if held else value / factor[b, b]
        volume += math.log(math.sqrt(math.tau) / factor[a, a])
    return volume


@kernel
def _solve(chain: Any, scratch: Any, own: int, count: int) -> float:
    """Find the step, within a trust region, and return the gain that the quadratic foretells."""
    status, factor, vectors = chain.status[0], scratch.factor, scratch.vectors
    _cholesky(scratch, 0, count, True)
    foretold, longest = 0.0, 1.0
    for a in range(count):
        value = vectors[PULL, a] + vectors[PRIOR_SLOPE, a]
        for b in range(a):
            value -= factor[a, b] * vectors[STEP, b]
        vectors[STEP, a] = value / factor[a, a]
        foretold += vectors[STEP, a] ** 2 / 2
    for a in range(count - 1, -1, -1):
        for b in range(a + 1, count):
            vectors[STEP, a] -= factor[b, a] * vectors[STEP, b]
        vectors[STEP, a] /= factor[a, a]
        axis = chain.axes[a % status.smooth] if a < own else chain.world_axes[a - own]
        longest = max(longest, abs(vectors[STEP, a]) / axis.stride)
    for a in range(count):
        vectors[STEP, a] /= longest
    return foretold * (2 - 1 / longest) / longest


@kernel
def _advance(chain: Any, scratch: Any, tile: Any, size: int, shared: bool, length: float) -> float:
    """Take so many times the step if that is better, and return what it gains."""
    status, step, first = chain.status[0], scratch.vectors[STEP], end(tile)
    for member in range(size):
        copy_row(chain.rows, first - size + member, chain.rows, first + member)
        for index in range(status.smooth):
            shift = length * step[member * status.smooth + index]
            shift = nudge(chain.rows, first + member, chain.axes[index], shift)
            if shared:
                chain.shifts[member, index] = shift
    if not shared:
        change = gain(chain, tile, size, size)
        if change > 0:
            windows.commit(chain, tile, size, size)
        return change
    world.begin(chain)
    change = -world.log_densities(chain, False)[0]
    for index in range(status.world_smooth):
        shift = length * step[size * status.smooth + index]
        nudge(chain.worlds, world.CURRENT, chain.world_axes[index], shift)
    change += world.log_densities(chain, size > 0)[0]
    drawn = change > -math.inf
    if drawn:
        change += world.likelihood_change(chain)
    world.finish(chain, drawn, change > 0)
    return change


@kernel
def refit(
    chain: Any, scratch: Any, tile: Any, size: int, shared: bool, steps: int, debt: float
) -> float:
    """Climb for up to so many steps, and return the nats gained. It gives up early where they will
    not pay off ``debt``. Each object is given the VOLUME of its Laplace fit."""
    status, gained = chain.status[0], 0.0
    price = min(count_change(chain, 1), math.log(status.count + 1.0) + _LEAST_COST)
    for _ in range(steps):
        count = linearise(chain, scratch, tile, size, shared)
        for member in range(size):
            volume = _cholesky(scratch, member * status.smooth, (member + 1) * status.smooth, False)
            row = chain.rows[end(tile) - size + member]
            row[VOLUME] = min(volume, -_LEAST_COST - row[LOG_PRIOR] - price)
        foretold = _solve(chain, scratch, size * status.smooth, count)
        if not foretold > _SETTLED or chain.stop[0]:
            break
        length, stepped = 1.0, 0.0
        for _ in range(5):
            change = _advance(chain, scratch, tile, size, shared, length)
            if change > 0:  # go further only where the quadratic was too cautious
                stepped += change
                if length < 1 or change < 1.2 * foretold * (stepped == change):
                    break
                length = 1.0 if stepped == change else 2 * length
            elif stepped or length < 0.1:
                break
            else:
                length *= 0.3
        gained += stepped
        if stepped < _SETTLED * (1 + shared * count / 4) or debt - gained > 5 * (stepped + 1):
            break
    return gained
