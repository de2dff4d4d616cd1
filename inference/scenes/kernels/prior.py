"""The prior of a set of objects, and what an edit does to it.

A set of n objects, each with a depth, has density ``count(n) n! prod(each) exp(sum(U)) / Z_n``. It
is taken over the *coordinates* in which moves work: an object's place in the image, the logarithms
of some sites, and the others as they are.
"""

import math
from typing import Any

from inference.scenes.kernels import native
from inference.scenes.kernels.native import (
    call_locate,
    call_log_each,
    call_log_pair,
    inline,
    kernel,
)
from inference.scenes.kernels.state import (
    DEPTH,
    DERIVED,
    DIRECT,
    LOG_PRIOR,
    SOLVED,
    X,
    Y,
    end,
    holds,
    neighbour,
)
from renderers.lanes import floor

_NEWTON_STEPS = 12
_LARGEST = 40.0  # log of a site, past which its square would overflow the float32 of pixels
_CLOSE = 1e-3  # pixels, before a last step


@inline
def read(rows: Any, slot: int, axis: Any) -> float:
    value = rows[slot, axis.column]
    return math.log(value) if axis.logarithmic else value


@kernel
def write(rows: Any, slot: int, axis: Any, value: float) -> None:
    if axis.period:
        value -= axis.period * floor((value - axis.low) / axis.period)
    rows[slot, axis.column] = math.exp(value) if axis.logarithmic else value


@inline
def difference(axis: Any, a: float, b: float) -> float:
    """``a - b``, the short way round a circle."""
    return a - b - axis.period * floor((a - b) / axis.period + 0.5) if axis.period else a - b


@kernel
def log_jacobian(rows: Any, slot: int, axes: Any) -> float:
    total = 0.0
    for index in range(len(axes)):
        if axes[index].logarithmic:
            value = read(rows, slot, axes[index])
            total += value if abs(value) < _LARGEST else -math.inf
    return total


@kernel
def _project(chain: Any, slot: int, across: float, down: float) -> tuple[float, float]:
    status, row = chain.status[0], chain.rows[slot]
    if status.placement == SOLVED:
        row[status.across], row[status.down] = across, down
    call_locate(chain.hooks[native.LOCATE], chain.constants[native.LOCATE], row, chain.worlds[0])
    return row[X], row[Y]


@kernel
def _solve(chain: Any, slot: int) -> float:
    """Set the two sites that put an object at its X and Y. Returns the log of their Jacobian."""
    status, rows = chain.status[0], chain.rows
    x, y, a, b = rows[slot, X], rows[slot, Y], status.across_start, status.down_start
    log_area = -math.inf
    for _ in range(_NEWTON_STEPS):
        xa, ya = _project(chain, slot, a + status.across_step, b)
        xb, yb = _project(chain, slot, a, b + status.down_step)
        here_x, here_y = _project(chain, slot, a, b)
        area = (xa - here_x) * (yb - here_y) - (xb - here_x) * (ya - here_y)
        a += (
            status.across_step
            * ((x - here_x) * (yb - here_y) - (y - here_y) * (xb - here_x))
            / area
        )
        b += status.down_step * ((y - here_y) * (xa - here_x) - (x - here_x) * (ya - here_y)) / area
        if abs(x - here_x) + abs(y - here_y) < _CLOSE:
            log_area = math.log(abs(status.across_step * status.down_step / area))
            break
    rows[slot, X], rows[slot, Y], rows[slot, status.across], rows[slot, status.down] = x, y, a, b
    return log_area


@kernel
def admit(chain: Any, tile: Any, slot: int) -> bool:
    """Complete a row from its coordinates, and say whether it is possible and in the tile."""
    status, row = chain.status[0], chain.rows[slot]
    total = log_jacobian(chain.rows, slot, chain.axes)
    if status.placement != DERIVED and not holds(tile, row[X], row[Y]):
        return False
    if status.placement == DIRECT:
        row[status.across], row[status.down] = row[X], row[Y]
    elif status.placement == SOLVED:
        total += _solve(chain, slot)
    hook = native.LOG_EACH
    total += call_log_each(chain.hooks[hook], chain.constants[hook], row, chain.worlds[0])
    row[LOG_PRIOR] = total
    if status.placement == DERIVED and abs(total) < math.inf:
        _project(chain, slot, 0.0, 0.0)
    return abs(total) < math.inf


@kernel
def _potential(chain: Any, slot: int, first: int, last: int) -> float:
    """The sum of U between one row and those from ``first`` up to ``last``."""
    status, rows, total = chain.status[0], chain.rows, 0.0
    for other in range(first, last):
        apart = max(abs(rows[other, X] - rows[slot, X]), abs(rows[other, Y] - rows[slot, Y]))
        if other != slot and apart <= status.range:
            lower, upper = (
                (other, slot) if rows[other, DEPTH] < rows[slot, DEPTH] else (slot, other)
            )
            hook = native.LOG_PAIR
            value = call_log_pair(
                chain.hooks[hook], chain.constants[hook], rows[lower], rows[upper]
            )
            total += value if value > status.wall else status.wall
    return total


@kernel
def potential(chain: Any, tile: Any, slot: int, kept: int) -> float:
    """The sum of U between a row and the objects round it. The tile's own end at ``kept``."""
    total = 0.0
    for turn in range(9 * chain.status[0].interacts):
        index = neighbour(chain, tile, turn)
        if index >= 0:
            other = chain.tiles[index]
            total += _potential(chain, slot, other.start, kept if turn == 4 else end(other))
    return total


@kernel
def prior_change(chain: Any, tile: Any, gone: int, fresh: int) -> float:
    """What an edit adds to the log prior, but for the count's share. Fresh rows are admitted
    here."""
    first, change = end(tile), 0.0
    for slot in range(first, first + fresh):
        if not admit(chain, tile, slot):
            return -math.inf
    for slot in range(first - gone, first + fresh):
        term = chain.rows[slot, LOG_PRIOR]
        if chain.status[0].interacts:
            term += potential(chain, tile, slot, first - gone)
            term += _potential(chain, slot, first - gone if slot < first else first, slot)
        change += -term if slot < first else term
    return change


@inline
def count_change(chain: Any, more: int) -> float:
    """The count's share. Given a Poisson rate it is the same for every object, so that tiles are
    independent."""
    status = chain.status[0]
    if status.independent:
        return more * status.price
    return chain.counts[status.count + more] - chain.counts[status.count]


@kernel
def draw_price(chain: Any) -> None:
    """Gibbs updates of the variables, given which each object adds ``price`` to the log prior.

    One is the Poisson rate. The other is normal, and stands for the virial term in ``Z_n``, since
    ``exp(c n² / 2)`` is the mean of ``exp(g n)`` for g of variance c.
    """
    status = chain.status[0]
    rate, virial = status.rate, status.exclusion
    if not rate:
        rate = native.gamma(status, status.count + 1.0) / (1 + 1 / status.mean_count)
    slope = virial * status.count + math.sqrt(virial) * native.normal(status)
    status.price = math.log(rate) + slope - virial / 2
