"""Torch's operators on whole tensors, for arrays of symbols: reductions, products and lookups."""

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial, reduce
from itertools import accumulate, product
from typing import Any

import numpy as np

from programs.lowering import functions, matrices
from programs.lowering.functions import clamp, div, eq, floor, le, lt, maximum, minimum, where
from programs.lowering.symbols import Array, NotLowerable, Symbol, Value, each

_MOST_CHOICES = 256  # in a lookup among values that are not constants


def _along(function: Callable[[list[Value]], Value], x: Array, dim: Any = None, *_: Any) -> Array:
    """``function`` of each list of values along ``dim``. The caller restores any kept dimension."""
    dims = range(x.ndim) if dim in (None, [], ()) or not x.ndim else np.atleast_1d(dim).tolist()
    moved = np.moveaxis(x, dims, range(-len(dims), 0))
    kept = moved.shape[: x.ndim - len(dims)]
    results = [function(list(row)) for row in moved.reshape(math.prod(kept), -1)]
    return np.array(results, object).reshape(kept)


def _reduction(function: Callable[[list[Value]], Value]) -> Callable[..., Array]:
    return lambda x, dim=None, keepdim=False: _along(function, x, dim)


def _logsumexp(values: list[Value]) -> Value:
    peak = reduce(maximum, values)
    peak = where(eq(abs(peak), math.inf), 0.0, peak)
    return peak + functions.log(sum(functions.exp(value - peak) for value in values))


def _log_softmax(x: Array, dim: int, _: bool = False) -> Array:
    return each(operator.sub, x, np.expand_dims(_along(_logsumexp, x, dim), dim))


def _norm(x: Array, ord: float = 2, dim: Any = None, keepdim: bool = False) -> Array:
    def length(values: list[Value]) -> Value:
        if math.isinf(ord):
            return reduce(maximum if ord > 0 else minimum, map(abs, values))
        return functions.power(sum(functions.power(abs(v), ord) for v in values), 1 / ord)

    return _along(length, x, dim)


def _index_of(pick: Callable[..., Value], values: list[Value]) -> Value:
    best, found = reduce(pick, values), 0.0
    for index in reversed(range(len(values))):
        found = where(eq(values[index], best), float(index), found)
    return found


def _extreme(pick: Callable[..., Value], x: Array, dim: Any = None, keepdim: bool = False) -> Any:
    values = _along(partial(reduce, pick), x, dim)
    return values if dim is None else (values, _along(partial(_index_of, pick), x, dim))


def _lookup(options: Array, place: Value) -> Value:
    """One of these values. An index out of range, as for an impossible label, is brought inside."""
    if not isinstance(place, Symbol):
        return options[int(place)]
    if options.dtype != object or not any(isinstance(option, Symbol) for option in options):
        inside = where(le(0.0, place), minimum(place, len(options) - 1.0), 0.0)
        return Symbol("table", inside, options)
    if len(options) > _MOST_CHOICES:
        raise NotLowerable(f"it picks among {len(options)} values that are not constants")
    found = options[0]
    for index in range(1, len(options)):
        found = where(eq(place, float(index)), options[index], found)
    return found


def _constant(x: Array) -> Array:
    """As floats if it can be, so that a large table is checked only once."""
    return x if any(isinstance(value, Symbol) for value in x.flat) else x.astype(float)


def index(x: Array, indices: Sequence[Array | None]) -> Array:
    """``x[indices]``, where ``None`` takes a whole dimension."""
    given = {dim: values for dim, values in enumerate(indices) if values is not None}
    dims, place = list(given), np.array(0.0, object)
    for dim, values in given.items():
        size = float(x.shape[dim])
        place = each(lambda p, i, size=size: p * size + i + size * lt(i, 0.0), place, values)
    table = np.moveaxis(_constant(x), dims, range(-len(dims), 0))
    rest = table.shape[: x.ndim - len(dims)]
    rows = table.reshape(math.prod(rest), -1)
    found = np.stack([each(partial(_lookup, row), place) for row in rows], -1)
    found = found.reshape(place.shape + rest)
    start = dims[0] if dims[-1] - dims[0] == len(dims) - 1 else 0  # numpy's rule, and torch's
    return np.moveaxis(found, range(place.ndim), range(start, start + place.ndim))


def _gather(x: Array, dim: int, places: Array, sparse_grad: bool = False) -> Array:
    x, places = (np.moveaxis(np.atleast_1d(array), dim, -1) for array in (x, places))
    found = np.empty(places.shape, object)
    for at in np.ndindex(*places.shape):
        found[at] = _lookup(x[at[:-1]], places[at])
    return np.moveaxis(found, -1, dim)


def _scatter(x: Array, dim: int, places: Array, values: Any, reduce: Any = None) -> Array:
    if reduce is not None:
        return NotImplemented
    values = values if np.ndim(values) else np.full(places.shape, 1.0 * values, object)
    found, places, values = (np.moveaxis(a, dim, -1) for a in (x.copy(), places, values))
    for at in np.ndindex(*places.shape):
        for slot, old in enumerate(row := found[at[:-1]]):
            row[slot] = where(eq(places[at], float(slot)), values[at], old)
    return np.moveaxis(found, -1, dim)


def _search(
    knots: Array, x: Array, out_int32: bool = False, right: bool = False, side: str | None = None
) -> Array:
    """How many of the sorted knots lie before each value."""
    if knots.ndim > 1:
        return NotImplemented
    before = le if right or side == "right" else lt
    return each(lambda value: sum(before(knot, value) for knot in knots), x)


def _cubic(t: Value) -> list[Value]:
    """The weights of Keys' cubic convolution, with torch's parameter of -0.75."""
    inner = [(1.25 * gap - 2.25) * gap * gap + 1.0 for gap in (t, 1.0 - t)]
    outer = [-0.75 * gap * (1.0 - gap) * (1.0 - gap) for gap in (t, 1.0 - t)]
    return [outer[0], *inner, outer[1]]


def _grid_sample(image: Array, grid: Array, mode: int, padding: int, align: bool) -> Array:
    """``mode`` is bilinear, nearest or bicubic, and ``padding`` zeros, border or reflection."""
    image, sizes = _constant(image), [float(size) for size in image.shape[:1:-1]]

    def padded(spot: Value, size: float) -> Value:
        if padding == 2:
            edge, span = (0.0, max(size - 1, 1.0)) if align else (0.5, size)
            turns = (spot + edge) * (0.5 / span)
            spot = 2 * span * abs(turns - floor(turns + 0.5)) - edge
        return clamp(spot, 0.0, size - 1) if padding else spot

    def taps(unit: Value, size: float) -> list[tuple[Value, Value]]:
        spot = (unit + 1.0) * ((size - align) / 2) - (not align) / 2
        spot = spot if mode == 2 else padded(spot, size)
        first = functions.rounded(spot) if mode == 1 else floor(spot)
        pairs = [(first, first + 1.0 - spot), (first + 1.0, spot - first)]
        if mode == 1:
            pairs = [(first, 1.0)]
        elif mode == 2:
            places = [functions.rounded(padded(first + k, size)) for k in (-1.0, 0.0, 1.0, 2.0)]
            pairs = list(zip(places, _cubic(spot - first)))
        return [(at, where(le(0.0, at) * lt(at, size), share, 0.0)) for at, share in pairs]

    found = np.empty(image.shape[:2] + grid.shape[1:3], object)
    for batch, channel, *at in np.ndindex(*found.shape):
        corners = product(*map(taps, grid[batch, *at], sizes))
        found[batch, channel, *at] = sum(
            a * b * _lookup(image[batch, channel].ravel(), y * sizes[0] + x)
            for (x, a), (y, b) in corners
        )
    return found


def _cumsum(x: Array, dim: int) -> Array:
    return np.stack(list(accumulate(x.take([at], dim) for at in range(x.shape[dim]))), dim)


#: By the name of the torch operator. A result is reshaped to the shape that torch gave.
OPERATORS: dict[str, Callable[..., Any]] = {
    "sum": _reduction(sum),
    "prod": _reduction(math.prod),
    "mean": _reduction(lambda values: div(sum(values), float(len(values)))),
    "amax": _reduction(partial(reduce, maximum)),
    "amin": _reduction(partial(reduce, minimum)),
    "argmax": _reduction(partial(_index_of, maximum)),
    "argmin": _reduction(partial(_index_of, minimum)),
    "any": _reduction(partial(reduce, maximum)),
    "all": _reduction(partial(reduce, minimum)),
    "logsumexp": _reduction(_logsumexp),
    "max": partial(_extreme, maximum),
    "min": partial(_extreme, minimum),
    "linalg_vector_norm": _norm,
    "_log_softmax": _log_softmax,
    "_softmax": lambda *arguments: each(functions.exp, _log_softmax(*arguments)),
    "cumsum": _cumsum,
    **dict.fromkeys(("mm", "bmm", "mv", "dot"), np.matmul),
    "addmm": lambda x, a, b, beta=1.0, alpha=1.0: x * beta + np.matmul(a, b) * alpha,
    "linalg_cross": matrices.cross,
    "linalg_solve_triangular": matrices.solve_triangular,
    "linalg_cholesky_ex": matrices.cholesky,
    "_linalg_det": matrices.determinant,
    "linalg_inv_ex": matrices.inverse,
    "_linalg_solve_ex": matrices.solve,
    "cat": lambda parts, dim=0: np.concatenate([part for part in parts if part.size], dim),
    "stack": lambda parts, dim=0: np.stack(parts, dim),
    "flip": np.flip,
    "repeat": np.tile,
    "clone": lambda x: x,
    "index": index,
    "index_select": lambda x, dim, places: index(x, [None] * (dim % x.ndim) + [places]),
    "embedding": lambda x, places, *_: index(x, [places]),
    "take": lambda x, places: index(x.ravel(), [places]),
    "gather": _gather,
    "scatter": _scatter,
    "searchsorted": _search,
    "bucketize": lambda x, knots, **options: _search(knots, x, **options),
    "grid_sampler_2d": _grid_sample,
}
