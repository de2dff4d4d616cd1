"""The image model: what an edit does to the log likelihood, within the window that it touches."""

import math
from typing import Any

from inference.scenes.kernels import native
from inference.scenes.kernels.native import call_enclose, call_paint, call_score, inline, kernel
from inference.scenes.kernels.state import (
    BOTTOM,
    DEPTH,
    LEFT,
    MEAN,
    RIGHT,
    SLOPES,
    TOP,
    TRIAL,
    UNDEFINED,
    WEIGHTS,
    X,
    Y,
    copy_row,
    end,
    neighbour,
)
from renderers.lanes import LANES, load, ramp, store, where


@kernel
def set_window(chain: Any, tile: Any, left: float, top: float, right: float, bottom: float) -> None:
    """The tile's window becomes this box, within the frame."""
    status, window = chain.status[0], chain.windows[tile.index]
    window[0], window[1] = min(max(left, 0.0), status.width), min(max(top, 0.0), status.height)
    window[2] = max(min(right, status.width), window[0])
    window[3] = max(min(bottom, status.height), window[1])


@kernel
def cover(chain: Any, tile: Any, first: int, last: int) -> None:
    """The tile's window becomes the box round these rows."""
    rows, left, top, right, bottom = chain.rows, math.inf, math.inf, -math.inf, -math.inf
    for slot in range(first, last):
        if rows[slot, LEFT] < rows[slot, RIGHT]:
            left, top = min(left, rows[slot, LEFT]), min(top, rows[slot, TOP])
            right, bottom = max(right, rows[slot, RIGHT]), max(bottom, rows[slot, BOTTOM])
    set_window(chain, tile, left, top, right, bottom)


@kernel
def enclose(chain: Any, first: int, count: int) -> bool:
    """Find the boxes of these rows, and say whether each is within the reach that tiles allow."""
    rows, hook, farthest = chain.rows, native.ENCLOSE, 0.0
    if count:
        call_enclose(chain.hooks[hook], chain.constants[hook], rows[first:], count, chain.worlds[0])
    for slot in range(first, first + count * (len(chain.tiles) > 1)):
        if rows[slot, LEFT] < rows[slot, RIGHT]:
            x, y = rows[slot, X], rows[slot, Y]
            farthest = max(farthest, x - rows[slot, LEFT], rows[slot, RIGHT] - x)
            farthest = max(farthest, y - rows[slot, TOP], rows[slot, BOTTOM] - y)
    return farthest <= chain.status[0].halo


@kernel
def copy_window(chain: Any, tile: Any, source: int, target: int) -> None:
    status, window = chain.status[0], chain.windows[tile.index]
    here, there = chain.planes[source], chain.planes[target]
    left, top, right, bottom, stride = window[0], window[1], window[2], window[3], status.stride
    whole = right - (right - left) % LANES
    inside = ramp() < right - whole
    for channel in range(status.channels):
        for y in range(channel * status.height + top, channel * status.height + bottom):
            for at in range(y * stride + left, y * stride + whole, LANES):
                store(there, at, load(here, at))
            if whole < right:
                at = y * stride + whole
                store(there, at, where(inside, load(here, at), load(there, at)))


@kernel
def paint(chain: Any, tile: Any, gone: int, fresh: int) -> None:
    """Draw the tile's window, as it would be after the edit, in TRIAL."""
    status, rows, window = chain.status[0], chain.rows, chain.windows[tile.index]
    lineup, count, first = chain.lineups[tile.lineup :], 0, end(tile)
    if window[0] == window[2] or window[1] == window[3]:
        return
    if status.additive and gone + fresh:
        copy_window(chain, tile, MEAN, TRIAL)
        for slot in range(first - gone, first + fresh):
            lineup[count] = slot if slot >= first else -1 - slot  # its light is taken away
            count += 1
    else:
        copy_window(chain, tile, status.backdrop, TRIAL)
        for turn in range(9):
            index = neighbour(chain, tile, turn)
            if index < 0:
                continue
            for slot in range(
                chain.tiles[index].start, end(chain.tiles[index]) + fresh * (turn == 4)
            ):
                shows = (rows[slot, LEFT] < window[2]) & (rows[slot, RIGHT] > window[0])
                shows &= (rows[slot, TOP] < window[3]) & (rows[slot, BOTTOM] > window[1])
                if (shows or not status.exact) and not first - gone <= slot < first:
                    at, depth = count, rows[slot, DEPTH]
                    while status.ordered and at and rows[lineup[at - 1], DEPTH] > depth:
                        lineup[at], at = lineup[at - 1], at - 1
                    lineup[at], count = slot, count + 1
    hook, planes = native.PAINT, chain.planes
    tile.spent += (window[2] - window[0]) * (window[3] - window[1]) + status.overhead
    call_paint(
        chain.hooks[hook], chain.constants[hook], rows, lineup, count, chain.worlds[0],
        planes[status.backdrop], planes[TRIAL], window,
    )  # fmt: skip


@kernel
def score(chain: Any, tile: Any, changed: int) -> float:
    """Over the window: TRIAL's log likelihood less MEAN's, or if nothing ``changed``, MEAN's
    own."""
    hook, planes = native.SCORE, chain.planes
    value = call_score(
        chain.hooks[hook], chain.constants[hook], chain.worlds[0], chain.image,
        planes[TRIAL if changed else MEAN], planes[MEAN], chain.windows[tile.index], changed,
    )  # fmt: skip
    if value != value and not chain.stop[0]:
        chain.stop[0] = UNDEFINED
    return chain.status[0].power * value


@kernel
def measure(chain: Any, tile: Any, hook: int) -> None:
    """Fill the window of SLOPES and WEIGHTS from MEAN, by the hook "pull" or "deviate"."""
    planes, window = chain.planes, chain.windows[tile.index]
    native.call(
        chain.hooks[hook], chain.constants[hook], chain.worlds[0], chain.image, planes[MEAN],
        planes[SLOPES], planes[WEIGHTS], window,
    )  # fmt: skip


@kernel
def commit(chain: Any, tile: Any, gone: int, fresh: int) -> None:
    """Make the edit that was painted last."""
    copy_window(chain, tile, TRIAL, MEAN)
    for slot in range(end(tile), end(tile) + fresh * (gone > 0)):
        copy_row(chain.rows, slot, chain.rows, slot - gone)
    tile.count += fresh - gone
    if not chain.status[0].independent:
        chain.status[0].count += fresh - gone


@inline
def whole_frame(chain: Any) -> Any:
    """The first tile, with the frame as its window."""
    set_window(chain, chain.tiles[0], 0.0, 0.0, math.inf, math.inf)
    return chain.tiles[0]


@kernel
def repaint(chain: Any) -> Any:
    """Draw the whole frame in TRIAL, and return :func:`whole_frame`."""
    for index in range(len(chain.tiles)):
        tile = chain.tiles[index]
        set_window(chain, tile, tile.left, tile.top, tile.right, tile.bottom)
        paint(chain, tile, 0, 0)
    return whole_frame(chain)
