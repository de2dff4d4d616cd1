"""Where a tile is fitted worst: box sums of the deviance residuals, on a grid over the frame."""

from typing import Any

from inference.scenes.kernels import native, windows
from inference.scenes.kernels.native import kernel
from inference.scenes.kernels.state import SLOPES

STRENGTH, TRIED, _FINE = range(3)  # the planes of ``Scratch.strengths``
_BIASED = 2.0  # a residual counts towards the mean only up to this size
_AGAIN = 1.5  # a place is tried again once its misfit has grown this many times


@kernel
def _span(chain: Any, tile: Any, x: float, y: float, reach: float) -> tuple[int, int, int, int]:
    """The grid's columns and rows within ``reach`` of a point, and inside the tile."""
    status, spacing = chain.status[0], chain.status[0].spacing
    left, top = max(x - reach, tile.left, 0.0), max(y - reach, tile.top, 0.0)
    right = min(x + reach, tile.right, float(status.width))
    bottom = min(y + reach, tile.bottom, float(status.height))
    return (
        int(left + spacing - 1) // spacing, int(top + spacing - 1) // spacing,
        int(right + spacing - 1) // spacing, int(bottom + spacing - 1) // spacing,
    )  # fmt: skip


@kernel
def survey(
    chain: Any, scratch: Any, tile: Any, x: float, y: float, reach: float, anew: bool
) -> None:
    """Measure the misfits within ``reach`` of a point, as a χ² with a term for each channel.

    Each is the greater of two, for a box as large as an object and for a third of that. The tile's
    mean residual is no object, so it is taken off; it is measured ``anew`` if asked.
    """
    status, grid, sums, planes = chain.status[0], scratch.strengths, scratch.sums, chain.planes
    left, top, right, bottom = _span(chain, tile, x, y, reach)
    spacing, half, window = (
        status.spacing,
        max(int(0.6 * status.radius), 1),
        chain.windows[tile.index],
    )
    windows.set_window(
        chain, tile, float(left * spacing - half), float(top * spacing - half),
        float((right - 1) * spacing + half + 1), float((bottom - 1) * spacing + half + 1),
    )  # fmt: skip
    x0, y0, wide, high = window[0], window[1], window[2] - window[0], window[3] - window[1]
    windows.measure(chain, tile, native.DEVIATE)
    for channel in range(status.channels):
        clipped = 0.0
        for column in range(wide + 1):
            sums[column] = 0.0
        for row in range(high):
            pixels = planes[SLOPES][(channel * status.height + y0 + row) * status.stride + x0 :]
            at, running = (row + 1) * (wide + 1), 0.0
            sums[at] = 0.0
            for column in range(wide):
                running += pixels[column]
                clipped += min(max(pixels[column], -_BIASED), _BIASED)
                sums[at + column + 1] = sums[at + column - wide] + running
        if anew:
            scratch.bias[channel] = clipped / max(wide * high, 1)
        for plane, side in ((STRENGTH, half), (_FINE, half // 3)):
            for row in range(top, bottom):
                low, up = (
                    max(row * spacing - side - y0, 0),
                    min(row * spacing + side + 1 - y0, high),
                )
                for column in range(left, right):
                    a, b = (
                        max(column * spacing - side - x0, 0),
                        min(column * spacing + side + 1 - x0, wide),
                    )
                    area = (b - a) * (up - low)
                    value = sums[up * (wide + 1) + b] - sums[up * (wide + 1) + a]
                    value += sums[low * (wide + 1) + a] - sums[low * (wide + 1) + b]
                    value = status.power * (value - area * scratch.bias[channel]) ** 2 / area
                    grid[plane, row, column] = value + (
                        grid[plane, row, column] if channel else 0.0
                    )
    for row in range(top, bottom):
        for column in range(left, right):
            value = max(grid[STRENGTH, row, column], grid[_FINE, row, column])
            grid[STRENGTH, row, column] = value * (value > _AGAIN * grid[TRIED, row, column])


@kernel
def worst(chain: Any, scratch: Any, tile: Any) -> tuple[float, float, float]:
    """The x, y and strength of the tile's worst misfit that has not been tried."""
    left, top, right, bottom = _span(chain, tile, 0.0, 0.0, 1e9)
    x, y, strongest, grid = 0, 0, 0.0, scratch.strengths[STRENGTH]
    for row in range(top, bottom):
        for column in range(left, right):
            if grid[row, column] > strongest:
                x, y, strongest = column, row, grid[row, column]
    return x * chain.status[0].spacing + 0.5, y * chain.status[0].spacing + 0.5, strongest


@kernel
def is_small(chain: Any, scratch: Any, x: float, y: float) -> bool:
    """Whether a misfit is strongest in the smaller box."""
    row, column = int(y) // chain.status[0].spacing, int(x) // chain.status[0].spacing
    return scratch.strengths[_FINE, row, column] >= scratch.strengths[STRENGTH, row, column]


@kernel
def dismiss(chain: Any, scratch: Any, tile: Any, x: float, y: float, tried: float) -> None:
    """Pass over the misfits round a point, and remember at what strength they were ``tried``."""
    left, top, right, bottom = _span(chain, tile, x, y, 0.8 * chain.status[0].radius + 1)
    grid = scratch.strengths
    for row in range(top, bottom):
        for column in range(left, right):
            grid[STRENGTH, row, column] = 0.0
            grid[TRIED, row, column] = max(grid[TRIED, row, column], tried)
