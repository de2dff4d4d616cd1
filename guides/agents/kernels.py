"""The inner loops of sprite fitting, compiled: they work on windows of a few hundred pixels.

A sprite is premultiplied RGBA with a clear border, and ``(x, y)`` is where its top left pixel lands
in a window. ``under`` is the picture beneath a sprite, and ``cover`` the RGBA above it.
"""

import numpy as np
from numba import njit
from numpy.typing import NDArray

from renderers import caching

Pixels = NDArray[np.float32]
Single = np.float32

_compiled = caching.jit(fastmath=True, nogil=True)


@_compiled
def blur(image: Pixels) -> Pixels:
    """A 3×3 binomial filter. It cancels what resampling and compression do to an edge."""
    height, width, depth = image.shape
    flat, length = image.reshape(height, width * depth), width * depth
    across, out = np.empty(length + 2 * depth, np.float32), np.empty_like(flat)
    left, middle, right = across[:length], across[depth:-depth], across[2 * depth :]
    for row in range(height):
        above, here, below = flat[max(row - 1, 0)], flat[row], flat[min(row + 1, height - 1)]
        for i in range(length):
            middle[i] = above[i] + here[i] + here[i] + below[i]
        for i in range(depth):
            left[i], right[length - 1 - i] = middle[i], middle[length - 1 - i]
        for i in range(length):
            out[row, i] = (left[i] + middle[i] + middle[i] + right[i]) * np.float32(1 / 16)
    return out.reshape(height, width, depth)


@_compiled
def magnitude(image: Pixels) -> Pixels:
    """The largest absolute value among each pixel's three channels."""
    out = np.empty(image.shape[:2], np.float32)
    for row in range(image.shape[0]):
        for column in range(image.shape[1]):
            red, green = abs(image[row, column, 0]), abs(image[row, column, 1])
            out[row, column] = max(red, green, abs(image[row, column, 2]))
    return out


@_compiled
def paint(canvas: Pixels, sprite: Pixels, x: float, y: float) -> None:
    """Lay a sprite over an RGB or RGBA canvas, shifted bilinearly."""
    left, top = int(np.floor(x)), int(np.floor(y))
    across, down = np.float32(x - left), np.float32(y - top)
    for row in range(max(1, -top), min(sprite.shape[0], canvas.shape[0] - top)):
        for column in range(max(1, -left), min(sprite.shape[1], canvas.shape[1] - left)):
            through = np.float32(1) - _between(sprite, row, column, 3, across, down)
            if through < 1:
                for channel in range(canvas.shape[2]):
                    below = through * canvas[top + row, left + column, channel]
                    own = _between(sprite, row, column, channel, across, down)
                    canvas[top + row, left + column, channel] = own + below


@njit(inline="always")
def _between(image: Pixels, row: int, column: int, channel: int, x: Single, y: Single) -> Single:
    lower, upper = image[row, column, channel], image[row - 1, column, channel]
    lower += x * (image[row, column - 1, channel] - lower)
    upper += x * (image[row - 1, column - 1, channel] - upper)
    return lower + y * (upper - lower)


@_compiled
def cut(
    target: Pixels, under: Pixels, mask: NDArray[np.bool_], noise: float
) -> tuple[Pixels, int, int]:
    """The sprite that turns ``under`` into ``target`` within ``mask``, and where it lies.

    A pixel is as opaque as its difference is large beside the largest of its neighbours'.
    """
    height, width = mask.shape
    strength = magnitude(target - under) * mask
    peak = strength.max()
    pixels = np.zeros((height + 2, width + 2, 4), np.float32)
    top, bottom, left, right = height, 0, width, 0
    for row in range(height):
        for column in range(width):
            if strength[row, column] < min(noise, peak):
                continue
            solid = peak / 2
            for y in range(max(row - 1, 0), min(row + 2, height)):
                for x in range(max(column - 1, 0), min(column + 2, width)):
                    solid = max(solid, strength[y, x])
            alpha = pixels[row + 1, column + 1, 3] = strength[row, column] / solid
            for channel in range(3):
                behind = (1 - alpha) * under[row, column, channel]
                pixels[row + 1, column + 1, channel] = target[row, column, channel] - behind
            top, bottom = min(top, row), max(bottom, row)
            left, right = min(left, column), max(right, column)
    return pixels[top : bottom + 3, left : right + 3].copy(), left - 1, top - 1


@_compiled
def moments(sprite: Pixels) -> tuple[float, ...]:
    """Area, centroid (x, y), variance along x and y, and mean red, green and blue."""
    area = x = y = xx = yy = red = green = blue = 0.0
    for row in range(sprite.shape[0]):
        for column in range(sprite.shape[1]):
            alpha = sprite[row, column, 3]
            area, x, y = area + alpha, x + alpha * column, y + alpha * row
            xx, yy = xx + alpha * column**2, yy + alpha * row**2
            red, green = red + sprite[row, column, 0], green + sprite[row, column, 1]
            blue += sprite[row, column, 2]
    x, y = x / area, y / area
    return area, x, y, xx / area - x * x, yy / area - y * y, red / area, green / area, blue / area


@_compiled
def isolate(
    image: Pixels, backdrop: Pixels, labels: NDArray[np.int32], label: int, box: tuple[int, ...]
) -> tuple[Pixels, Pixels, NDArray[np.bool_]]:
    """The window ``(top, bottom, left, right)`` with one label's pixels, bare, and as a mask."""
    top, bottom, left, right = box
    under, mask = backdrop[top:bottom, left:right].copy(), labels[top:bottom, left:right] == label
    target = under.copy()
    for row in range(mask.shape[0]):
        for column in range(mask.shape[1]):
            if mask[row, column]:
                for channel in range(3):
                    target[row, column, channel] = image[top + row, left + column, channel]
    return target, under, mask


@_compiled
def sizes(image: Pixels) -> tuple[float, float]:
    """The sum of squares, and the largest absolute value."""
    total = peak = np.float32(0)
    for value in image.ravel():
        total, peak = total + value * value, max(peak, abs(value))
    return float(total), float(peak)


@_compiled
def residual(
    target: Pixels, under: Pixels, cover: Pixels, sprite: Pixels, x: float, y: float
) -> Pixels:
    """What is left of ``target``, blurred, with the sprite between ``under`` and ``cover``."""
    canvas = under.copy()
    paint(canvas, sprite, x, y)
    for row in range(canvas.shape[0]):
        for column in range(canvas.shape[1]):
            through = np.float32(1) - cover[row, column, 3]
            for channel in range(3):
                seen = cover[row, column, channel] + through * canvas[row, column, channel]
                canvas[row, column, channel] = target[row, column, channel] - seen
    return blur(canvas)


@_compiled
def scan(
    target: Pixels, under: Pixels, cover: Pixels, sprite: Pixels, wanted: NDArray[np.bool_]
) -> tuple[float, float, float]:
    """The most that a sprite can cut the squared error, and where, centred on a wanted pixel."""
    height, width, _ = sprite.shape
    best = (-np.inf, 0.0, 0.0)
    for top in range(-(height // 2), target.shape[0] - height // 2):
        for left in range(-(width // 2), target.shape[1] - width // 2):
            if not wanted[top + height // 2, left + width // 2]:
                continue
            gain = np.float32(0)
            for row in range(max(top, 0), min(top + height, target.shape[0])):
                for column in range(max(left, 0), min(left + width, target.shape[1])):
                    alpha = sprite[row - top, column - left, 3]
                    if alpha == 0:
                        continue
                    through = np.float32(1) - cover[row, column, 3]
                    for channel in range(3):
                        below = under[row, column, channel]
                        error = target[row, column, channel] - cover[row, column, channel]
                        change = through * (
                            sprite[row - top, column - left, channel] - alpha * below
                        )
                        gain += change * (np.float32(2) * (error - through * below) - change)
            if gain > best[0]:
                best = (float(gain), float(left), float(top))
    return best


@_compiled
def refine(
    target: Pixels, under: Pixels, cover: Pixels, sprite: Pixels, x: float, y: float
) -> tuple[float, float, float]:
    """Gauss-Newton on a sprite's place: the squared residual that it reaches, and where."""
    here = residual(target, under, cover, sprite, x, y).ravel()
    by_x = residual(target, under, cover, sprite, x + 0.25, y).ravel() - here
    by_y = residual(target, under, cover, sprite, x, y + 0.25).ravel() - here
    xx, xy, yy = _dot(by_x, by_x) + 1e-4, _dot(by_x, by_y), _dot(by_y, by_y) + 1e-4
    best, gain = (_dot(here, here), x, y), 0.25 / (xx * yy - xy * xy)
    for _ in range(6):
        slope_x, slope_y = _dot(by_x, here), _dot(by_y, here)
        step_x, step_y = gain * (xy * slope_y - yy * slope_x), gain * (xy * slope_x - xx * slope_y)
        if abs(step_x) + abs(step_y) < 0.03:
            break
        x, y = x + min(max(step_x, -1.5), 1.5), y + min(max(step_y, -1.5), 1.5)
        here = residual(target, under, cover, sprite, x, y).ravel()
        if _dot(here, here) >= best[0]:
            break
        best = (_dot(here, here), x, y)
    return best


@_compiled
def _dot(one: Pixels, other: Pixels) -> float:
    total = np.float32(0)
    for i in range(len(one)):
        total += one[i] * other[i]
    return float(total)
