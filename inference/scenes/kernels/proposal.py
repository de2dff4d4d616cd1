"""Where new objects come from: a mixture of components, with an exact density.

In a component each coordinate is logistic given those before it, and cut off at two bounds. A label
is its likeliest one, or with some chance any. Component 0 is fitted to the prior and gives full
support; the others are the guide's slots and the search's Laplace fits.
"""

import math
from typing import Any

from inference.scenes.kernels.native import inline, integer, kernel, uniform
from inference.scenes.kernels.prior import difference, read, write
from inference.scenes.kernels.state import (
    DEPTH,
    DERIVED,
    LOG_PROPOSAL,
    SOURCE,
    X,
    Y,
    neighbour,
)
from renderers.lanes import floor

#: A component is ``[LINKS + axes, axes]``. A label's WIDTH is its chance of being drawn afresh, and
#: an infinite one is uniform. Row ``LINKS + j`` regresses coordinate j on those before it.
CENTRE, WIDTH, LOW, HIGH, LINKS = range(5)
#: Beside its one likely object, a component of the evidence's proposal has this many on average.
EXTRA = 0.01
_BROAD, _BROAD_NEARBY = 0.5, 0.1  # the prior's share of births, and of an object's replacements


@inline
def _below(z: float) -> float:
    return 1 / (1 + math.exp(-z))


@kernel
def _mass(low: float, high: float, centre: float, width: float) -> float:
    """A logistic's mass between two bounds, up to a factor for an infinite width."""
    if width == math.inf:
        return high - low
    side = math.copysign(width, centre - low)  # the lower tail keeps its precision
    return abs(_below((high - centre) / side) - _below((low - centre) / side))


@kernel
def visit(
    component: Any, axes: Any, rows: Any, slot: int, tile: Any, drawn: bool, boxed: bool, held: int
) -> float:
    """The log density of a row under a component, after drawing the row if that is asked for.

    If ``boxed``, the first two coordinates are kept inside the tile. Those whose bits are set in
    ``held`` are left alone, and have no share in the density.
    """
    total, density = 0.0, 1.0
    for index in range(len(axes)):
        axis, centre, width = axes[index], component[CENTRE, index], component[WIDTH, index]
        if index < 63 and held >> index & 1:
            continue
        if axis.labels:
            if drawn:
                fresh = uniform(tile) < width
                rows[slot, axis.column] = axis.low + integer(tile, axis.labels) if fresh else centre
            density *= width / axis.labels + (1 - width) * (rows[slot, axis.column] == centre)
            continue
        low, high = component[LOW, index], component[HIGH, index]
        if boxed and index < 2:
            low = max(low, tile.top if index else tile.left)
            high = min(high, tile.bottom if index else tile.right)
        for other in range(index):
            link = component[LINKS + index, other]
            if link:
                gap = difference(
                    axes[other], read(rows, slot, axes[other]), component[CENTRE, other]
                )
                centre += link * gap
        whole = _mass(low, high, centre, width) * (low < high)
        if not whole > 0:
            return -math.inf
        if drawn:
            value = low + uniform(tile) * whole
            if width < math.inf:
                side = math.copysign(width, centre - low)
                share = _below((low - centre) / side) + math.copysign(uniform(tile) * whole, side)
                value = centre + side * math.log(share / (1 - share))
            if axis.cell:
                value = (floor(value / axis.cell) + uniform(tile) * (1 - axis.whole)) * axis.cell
            write(rows, slot, axis, value)
        value = read(rows, slot, axis)
        if axis.period:
            value = (low + high) / 2 + difference(axis, value, (low + high) / 2)
        if axis.cell:
            start = floor(value / axis.cell) * axis.cell
            start, stop = max(start, low), min(start + axis.cell, high)
            density *= _mass(start, stop, centre, width) * (start < stop) / (axis.cell * whole)
        elif not low <= value <= high:
            return -math.inf
        elif width < math.inf:
            tail = math.exp(-abs(value - centre) / width)
            density *= tail / (width * whole * (1 + tail) ** 2)
        else:
            density /= whole
        if not 1e-100 < density < 1e100:
            total, density = total + math.log(density), 1.0
    return total + math.log(density)


@inline
def _reaches(chain: Any, member: int, slot: int) -> bool:
    components, x, y = chain.components, chain.rows[slot, X], chain.rows[slot, Y]
    return chain.status[0].placement == DERIVED or (
        (components[member, LOW, 0] - 1 <= x <= components[member, HIGH, 0] + 1)
        and (components[member, LOW, 1] - 1 <= y <= components[member, HIGH, 1] + 1)
    )


@inline
def _weight(chain: Any, member: int, anchor: int) -> float:
    """A component's weight. With an ``anchor`` row, only those near it have any."""
    if anchor >= 0:
        across = chain.components[member, CENTRE, 0] - chain.rows[anchor, X]
        down = chain.components[member, CENTRE, 1] - chain.rows[anchor, Y]
        if across * across + down * down > chain.status[0].radius ** 2:
            return 0.0
    return chain.weights[member, 0]


@kernel
def _shares(chain: Any, tile: Any, anchor: int) -> tuple[float, float]:
    """Component 0's share of the tile's mixture, and the others' total weight."""
    weight = tile.weight * (anchor < 0)
    for at in range(tile.components * (anchor >= 0)):
        weight += _weight(chain, chain.members[tile.first_component + at], anchor)
    return 1.0 if weight == 0 else _BROAD if anchor < 0 else _BROAD_NEARBY, weight


@kernel
def draw_from(chain: Any, tile: Any, slot: int, member: int, held: int) -> float:
    """Draw a row and its depth from one component, and return their log density."""
    chain.rows[slot, DEPTH] = uniform(tile)
    boxed = member == 0 and chain.status[0].placement != DERIVED
    return visit(chain.components[member], chain.axes, chain.rows, slot, tile, True, boxed, held)


@kernel
def draw_mixture(chain: Any, tile: Any, slot: int, anchor: int) -> bool:
    """Draw a row from the tile's mixture. It fails where the prior has no mass in the tile."""
    (broad, weight), chosen = _shares(chain, tile, anchor), 0
    left = uniform(tile) * weight * (uniform(tile) > broad)
    for at in range(tile.first_component, tile.first_component + tile.components):
        if left <= 0:
            break
        chosen = chain.members[at]
        left -= _weight(chain, chosen, anchor)
    return draw_from(chain, tile, slot, chosen, 0) > -math.inf


@kernel
def log_mixture(chain: Any, tile: Any, slot: int, anchor: int) -> float:
    (broad, weight), axes, rows = _shares(chain, tile, anchor), chain.axes, chain.rows
    boxed = chain.status[0].placement != DERIVED
    density = broad * math.exp(visit(chain.components[0], axes, rows, slot, tile, False, boxed, 0))
    for at in range(tile.first_component, tile.first_component + tile.components):
        member = chain.members[at]
        share = _weight(chain, member, anchor) if _reaches(chain, member, slot) else 0.0
        if share:
            own = visit(chain.components[member], axes, rows, slot, tile, False, False, 0)
            density += (1 - broad) * share / weight * math.exp(own)
    return math.log(density)


@kernel
def attribute(chain: Any, tile: Any, slot: int, source: int) -> None:
    """Give a row its log intensity under the whole frame's mixture, and its SOURCE.

    A negative ``source`` is drawn, in proportion to each component's share of that intensity.
    """
    axes, rows, chosen = chain.axes, chain.rows, 0
    total = chain.status[0].clutter
    total *= math.exp(visit(chain.components[0], axes, rows, slot, tile, False, False, 0))
    for turn in range(9):
        index = neighbour(chain, tile, turn)
        if index < 0:
            continue
        other = chain.tiles[index]
        for at in range(other.first_component, other.first_component + other.components):
            member = chain.members[at]
            if _reaches(chain, member, slot):
                own = visit(chain.components[member], axes, rows, slot, tile, False, False, 0)
                share = chain.weights[member, 0] * math.exp(own)
                total += share
                chosen = member if uniform(tile) * total < share else chosen
    rows[slot, LOG_PROPOSAL], rows[slot, SOURCE] = math.log(total), chosen if source < 0 else source


@kernel
def log_occupancy(chain: Any, member: int) -> float:
    """``log(P(m) m! / weight^m)``, for the m objects that have this component as their SOURCE.

    The proposal gives it one with its chance, and a Poisson number more. With the objects' log
    intensities, these terms sum to ``log q(set, sources) - log P(sources | set)``.
    """
    if not member:
        return -chain.status[0].clutter
    count, chance = chain.occupancy[member], chain.weights[member, 1]
    odds = 1 - chance + chance * count / EXTRA
    return math.log(odds) - EXTRA + count * math.log(EXTRA / chain.weights[member, 0])
