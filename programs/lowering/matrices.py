"""Linear algebra on small matrices of symbols, such as a covariance. Batches come first."""

import numpy as np

from programs.lowering.functions import div, sqrt
from programs.lowering.symbols import Array, NotLowerable, each

_LARGEST = 4  # cofactors need no pivot, and so no branch, but there are n! terms


def cross(a: Array, b: Array, dim: int = -1) -> Array:
    return np.roll(a, -1, dim) * np.roll(b, 1, dim) - np.roll(a, 1, dim) * np.roll(b, -1, dim)


def _cofactor(a: Array, row: int, column: int) -> Array:
    minor = determinant(np.delete(np.delete(a, row, -2), column, -1))
    return np.asarray(minor * (-1.0) ** (row + column), object)


def determinant(a: Array) -> Array:
    if (size := a.shape[-1]) > _LARGEST:
        raise NotLowerable(f"it inverts a matrix of {size} rows, or takes its determinant")
    if not size:
        return np.full(a.shape[:-2], 1.0, object)
    return np.asarray(sum(a[..., 0, at] * _cofactor(a, 0, at) for at in range(size)), object)


def inverse(a: Array, check_errors: bool = False) -> Array:
    every, whole = range(a.shape[-1]), determinant(a)[..., None, None]
    rows = [np.stack([_cofactor(a, column, row) for column in every], -1) for row in every]
    return each(div, np.stack(rows, -2), whole)


def solve(a: Array, b: Array, left: bool = True, check_errors: bool = False) -> Array:
    if not left:
        return np.matmul(b, inverse(a))
    return np.matmul(inverse(a), b[..., None] if b.ndim == 1 or b.shape == a.shape[:-1] else b)


def cholesky(a: Array, upper: bool = False, check_errors: bool = False) -> Array:
    root = np.full(a.shape, 0.0, object)
    for row, column in zip(*np.tril_indices(a.shape[-1])):
        rest = a[..., row, column] - sum(
            root[..., row, at] * root[..., column, at] for at in range(column)
        )
        value = each(sqrt, rest) if row == column else each(div, rest, root[..., column, column])
        root[..., row, column] = value[()]
    return root.swapaxes(-1, -2) if upper else root


def solve_triangular(
    a: Array, b: Array, upper: bool, left: bool = True, unitriangular: bool = False
) -> Array:
    if upper or unitriangular or not left:
        return NotImplemented
    rows: list[Array] = []
    for row in range(a.shape[-1]):
        known = sum(a[..., row, column, None] * rows[column] for column in range(row))
        rows.append(each(div, b[..., row, :] - known, a[..., row, row, None]))
    return np.stack(rows, -2)
