"""One Markov chain's memory: its objects, the tiles that hold them, and its frames.

An object is a row of doubles. The frame is cut into square tiles, wider than an object's reach or
an interaction's range, and each owns a run of rows. So an object's neighbours are in nine tiles,
and tiles that do not touch can be worked on at once. The cuts move in each round.

Every change is an *edit* of one tile: its last ``gone`` objects give way to the ``fresh`` rows that
lie just after them.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from inference.scenes.kernels.native import inline, kernel, random_bits, uniform

# An object's row. X and Y are its place in the image, and DEPTH is uniform a priori.
X, Y, DEPTH, LEFT, TOP, RIGHT, BOTTOM = range(7)
LOG_PRIOR, LOG_PROPOSAL, SOURCE = range(7, 10)  # SOURCE is the component that proposed it
VOLUME, STALE = range(10, 12)  # for the search: its log posterior volume; whether to look again
SITES = 12
# A world's row, whose sites also start at SITES. NOISE is a place on the ladder of noise levels.
NOISE, SCALE = range(2)
# The frames. The backdrop is one of the first two, and an edit is drawn in TRIAL.
MEAN, TRIAL, SLOPES, WEIGHTS, PLANES = range(2, 7)
# How X and Y stand to the sites: they follow from them, are two of them, or are solved for two.
DERIVED, DIRECT, SOLVED = range(3)
# Why work stopped.
INTERRUPTED, TOO_MANY, UNDEFINED = range(1, 4)
SLACK = 32  #: a tile has room for twice its objects, and this many more


def stride_of(width: int) -> int:
    """The floats in a frame's row: room for a strip to overrun, and an odd number of cache
    lines."""
    return 16 * ((width + 31) // 16 | 1)


def _record(**kinds: str) -> np.dtype:
    fields = [(name, kind) for kind, names in kinds.items() for name in names.split()]
    return np.dtype(fields, align=True)


#: One number that moves may change. ``coordinates.py`` says what the fields mean.
AXIS = _record(
    i8="column logarithmic labels whole",
    f8="low high period cell spread step stride log_width gain",
)
TILE = _record(
    u8="counter",
    i8="index start count room lineup first_component components focused found",
    f8="left top right bottom weight presence gain spent accepted tried pressure presses",
)
STATUS = _record(
    u8="counter",
    i8=" ".join([
        "width height channels stride side columns rows halo",  # the frame and its tiles
        "placement across down smooth numeric world_smooth mass",  # the coordinates
        "additive ordered exact rough interacts crowded",  # the program
        "varying_backdrop likelihood_reads_world",
        "count most independent backdrop sheared components",  # the chain
        "thorough recording central scouts neighbours patience spacing",  # the search
        "recorded filled done",  # progress
    ]),
    f8=" ".join([
        "radius range mass_rate mass_centre across_start down_start across_step down_step",
        "lowest_scale rungs mean_count exclusion rate price offset_x offset_y",
        "beta power wall clutter idle surrogate budget overhead zoom significance wanted result",
    ]),
)  # fmt: skip


class Chain(NamedTuple):
    status: Any  #: one STATUS
    stop: Any  #: one integer, shared by all chains: why to stop, or 0
    hooks: Any  #: their addresses
    constants: Any  #: a tuple, with an array for each hook
    axes: Any
    world_axes: Any
    counts: Any  #: ``log(count(n) n! / Z_n)``
    image: Any  #: flat, with ``stride`` floats in a row, and NaN where it is not seen
    planes: Any  #: ``[PLANES, ...]``, each laid out like the image
    rows: Any
    spare: Any  #: all the objects, with no gaps, as :func:`collect` left them
    worlds: Any  #: the current world, then two rows to work in
    tiles: Any
    windows: (
        Any  #: for each tile: a box; the search's focus; the frame's height, stride and channels
    )
    lineups: Any  #: the rows that each tile is painting
    tuning: Any  #: ``[tiles, axes, 2]``: steps tried and accepted
    shares: Any  #: how often each kind of move is tried
    # The proposal.
    components: Any
    weights: Any  #: ``[components, 2]``: its share of births, and its chance of an object
    occupancy: Any  #: how many objects have each component as their SOURCE
    members: Any  #: components, by tile
    world_component: Any
    # The world's Laplace fit.
    directions: (
        Any  #: ``[3, axes, axes]``: principal axes; their duals; centre, slope and stiffness
    )
    anchors: Any  #: ``[objects, 2]``: where the fitted objects were
    shear: Any  #: ``[objects, axes, world axes]``: how each follows the world
    shifts: Any  #: ``[objects, axes]``: how far each row of ``spare`` is to move with the world
    # Draws.
    draws: Any  #: rows
    draw_worlds: Any
    draw_facts: Any  #: ``[draws, 4]``: first row, count, log likelihood, and log prior less log q


@inline
def copy_row(source: Any, row: int, target: Any, at: int) -> None:
    """``target[at] = source[row]``."""
    for column in range(source.shape[1]):
        target[at, column] = source[row, column]


@inline
def swap_rows(rows: Any, a: int, b: int) -> None:
    for column in range(rows.shape[1]):
        rows[a, column], rows[b, column] = rows[b, column], rows[a, column]


@inline
def end(tile: Any) -> int:
    """The first row after the tile's objects."""
    return tile.start + tile.count


@inline
def holds(tile: Any, x: float, y: float) -> bool:
    return (tile.left <= x) & (x < tile.right) & (tile.top <= y) & (y < tile.bottom)


@inline
def neighbour(chain: Any, tile: Any, turn: int) -> int:
    """The index of one of the nine tiles at and round this one, or -1 if there is none."""
    status = chain.status[0]
    column = tile.index % status.columns + turn % 3 - 1
    row = tile.index // status.columns + turn // 3 - 1
    inside = (column >= 0) & (column < status.columns) & (row >= 0) & (row < status.rows)
    return row * status.columns + column if inside else -1


@kernel
def _tile_at(status: Any, x: float, y: float) -> int:
    column = min(max((x + status.offset_x) / status.side, 0.0), status.columns - 1.0)
    row = min(max((y + status.offset_y) / status.side, 0.0), status.rows - 1.0)
    return int(row) * status.columns + int(column) if status.columns * status.rows > 1 else 0


@kernel
def collect(chain: Any) -> None:
    """Copy the objects to ``spare``, tile by tile, and count them."""
    count = 0
    for index in range(len(chain.tiles)):
        tile = chain.tiles[index]
        for slot in range(tile.start, end(tile)):
            copy_row(chain.rows, slot, chain.spare, count)
            count += 1
    chain.status[0].count = count


@kernel
def scatter(chain: Any) -> None:
    """Cut the frame afresh, and share the objects in ``spare`` and the components among the
    tiles."""
    status, tiles, spare = chain.status[0], chain.tiles, chain.spare
    if status.count > len(chain.counts) - SLACK:
        chain.stop[0], status.count = TOO_MANY, 0
    status.offset_x = float(int(uniform(status) * status.side))
    status.offset_y = float(int(uniform(status) * status.side))
    for index in range(len(tiles)):
        tile, column, row = tiles[index], index % status.columns, index // status.columns
        left, top = column * status.side - status.offset_x, row * status.side - status.offset_y
        tile.left, tile.top = left if column else -math.inf, top if row else -math.inf
        tile.right = left + status.side if column + 1 < status.columns else math.inf
        tile.bottom = top + status.side if row + 1 < status.rows else math.inf
        tile.index, tile.counter = index, random_bits(status)
        tile.count, tile.components, tile.weight, tile.presence = 0, 0, 0.0, 0.0
    for at in range(status.count):
        tiles[_tile_at(status, spare[at, X], spare[at, Y])].count += 1
    place, down = chain.components[:, 0], int(status.placement != DERIVED)
    for at in range(1, status.components):
        tiles[_tile_at(status, place[at, 0], place[at, down])].components += 1
    start = first = 0
    for index in range(len(tiles)):
        tile = tiles[index]
        tile.room = 2 * tile.count + SLACK if len(tiles) > 1 else len(chain.rows)
        tile.start, tile.first_component = start, first
        start, first = start + tile.room, first + tile.components
        tile.count = tile.components = 0
    start = 0
    for index in range(len(tiles)):
        tiles[index].lineup = start
        for turn in range(9):
            other = neighbour(chain, tiles[index], turn)
            if other >= 0:
                start += tiles[other].room
    for at in range(status.count):
        tile = tiles[_tile_at(status, spare[at, X], spare[at, Y])]
        copy_row(spare, at, chain.rows, end(tile))
        tile.count += 1
    for at in range(1, status.components):
        tile = tiles[_tile_at(status, place[at, 0], place[at, down])]
        chain.members[tile.first_component + tile.components] = at
        tile.components += 1
        tile.weight += chain.weights[at, 0]
        tile.presence += chain.weights[at, 1]
