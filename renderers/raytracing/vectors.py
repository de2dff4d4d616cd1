"""Small arithmetic for the kernels. A vector or a colour is a tuple of three values.

A value is one float on a GPU, and a tile's worth of :mod:`lanes` on a CPU. So a branch on a value
asks whether a condition holds ``anywhere``, and may only skip work that would change nothing.
"""

import math
from typing import Any

from numba import types
from numba.extending import overload

from renderers import caching, lanes

Value = Any
Vector = Any

anywhere = bool
_OPTIONS = {"fastmath": True, "error_model": "numpy", "_nrt": False}
# A function left apart would round differently in the process that compiled it than from the cache.
inline = caching.part(forceinline=True, fastmath=True)


def _for_numbers(function: Any) -> Any:
    """Compiles ``function`` for two plain numbers."""

    @overload(function, jit_options=_OPTIONS | {"forceinline": True}, strict=False)
    def choose(a: Any, b: Any) -> Any:
        return function if isinstance(a, types.Number) and isinstance(b, types.Number) else None

    return function


@_for_numbers
def minimum(a: Value, b: Value) -> Value:
    return a if a < b else b


@_for_numbers
def maximum(a: Value, b: Value) -> Value:
    return a if a > b else b


@_for_numbers
def copysign(a: Value, b: Value) -> Value:
    return -abs(a) if b < 0 else abs(a)


lanes.define(minimum, 2, lambda emit, a, b: emit.call("minnum", a, b))
lanes.define(maximum, 2, lambda emit, a, b: emit.call("maxnum", a, b))
lanes.define(copysign, 2, lambda emit, a, b: emit.call("copysign", a, b))


@inline
def triple(array: Any) -> Vector:
    return array[0], array[1], array[2]


@inline
def dot(a: Vector, b: Vector) -> Value:
    return a[0] * b[0] + a[1] * b[1] + a[2] * b[2]


@inline
def scaled(a: Vector, factor: Value) -> Vector:
    return a[0] * factor, a[1] * factor, a[2] * factor


@inline
def along(start: Vector, direction: Vector, distance: Value) -> Vector:
    return (
        start[0] + direction[0] * distance,
        start[1] + direction[1] * distance,
        start[2] + direction[2] * distance,
    )


@inline
def minus(a: Vector, b: Vector) -> Vector:
    return a[0] - b[0], a[1] - b[1], a[2] - b[2]


@inline
def unit(a: Vector) -> Vector:
    return scaled(a, 1 / math.sqrt(dot(a, a) + 1e-12))


@inline
def turned(a: Vector, cos: Value, sin: Value) -> Vector:
    """Rotated about the vertical."""
    return cos * a[0] - sin * a[1], sin * a[0] + cos * a[1], a[2]


@inline
def saturate(x: Value) -> Value:
    return minimum(maximum(x, 0.0), 1.0)


@inline
def ease(x: Value) -> Value:
    """A smooth step from 0 at -1 to 1 at 1."""
    x = minimum(maximum(x, -1.0), 1.0)
    return 0.5 + x * (0.75 - 0.25 * x * x)
