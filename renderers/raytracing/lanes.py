"""A numba type that holds one float for each pixel of a 4×4 tile, in SIMD registers.

Arithmetic, ``abs``, ``minimum``, ``maximum``, ``sqrt`` and ``copysign`` act on every lane, a
comparison gives 0 or 1 in each, and ``bool`` asks whether any lane is non-zero. So code that is
written for one ray traces sixteen on a CPU, and is left as it is for a GPU thread.
"""

import math
import operator
from collections.abc import Callable
from itertools import product
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from renderers.raytracing.vectors import copysign, maximum, minimum

TILE = 4
_WIDTH = TILE * TILE
_VECTOR = ir.VectorType(ir.FloatType(), _WIDTH)
_FAST = ("fast",)


class Lanes(types.Type):
    def __init__(self) -> None:
        super().__init__("Lanes")


lanes = Lanes()


@register_model(Lanes)
class _Model(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, _VECTOR)


def _pick(builder: Any, vector: Any, indices: list[int]) -> Any:
    mask = ir.Constant(ir.VectorType(ir.IntType(32), len(indices)), indices)
    return builder.shuffle_vector(vector, vector, mask)


def _widen(context: Any, builder: Any, value: Any, kind: Any) -> Any:
    if kind == lanes:
        return value
    single = context.cast(builder, value, kind, types.float32)
    first = builder.insert_element(ir.Constant(_VECTOR, None), single, ir.IntType(32)(0))
    return _pick(builder, first, [0] * _WIDTH)


def _define(function: Any, arity: int, emit: Callable[..., Any], result: Any = lanes) -> None:
    """Teach numba ``function`` for any mix of lanes and numbers."""

    def resolve(*kinds: Any) -> Any:
        known = all(isinstance(kind, Lanes | types.Number) for kind in kinds)
        return result if known and lanes in kinds else None

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        pairs = zip(values, signature.args)
        return emit(builder, *(_widen(context, builder, *pair) for pair in pairs))

    typer = (lambda a: resolve(a)) if arity == 1 else (lambda a, b: resolve(a, b))
    type_callable(function)(lambda context: typer)
    for kinds in product((Lanes, types.Number), repeat=arity):
        if Lanes in kinds:
            lower_builtin(function, *kinds)(lower)


def _instruction(name: str) -> Callable[..., Any]:
    return lambda builder, *values: getattr(builder, name)(*values, flags=_FAST)


def _call(name: str) -> Callable[..., Any]:
    def emit(builder: Any, *values: Any) -> Any:
        kind = ir.FunctionType(_VECTOR, [_VECTOR] * len(values))
        function = cgutils.get_or_insert_function(builder.module, kind, f"llvm.{name}.v{_WIDTH}f32")
        return builder.call(function, values, fastmath=_FAST)

    return emit


def _compare(symbol: str) -> Callable[..., Any]:
    return lambda builder, a, b: builder.uitofp(builder.fcmp_ordered(symbol, a, b), _VECTOR)


def _any(builder: Any, value: Any) -> Any:
    flags = builder.fcmp_ordered("!=", value, ir.Constant(_VECTOR, None))
    bits = builder.bitcast(flags, ir.IntType(_WIDTH))
    return builder.icmp_unsigned("!=", bits, bits.type(0))


for _name, _code in {"add": "fadd", "sub": "fsub", "mul": "fmul", "truediv": "fdiv"}.items():
    _define(getattr(operator, _name), 2, _instruction(_code))
    _define(getattr(operator, f"i{_name}"), 2, _instruction(_code))
_define(operator.neg, 1, _instruction("fneg"))
_define(operator.lt, 2, _compare("<"))
_define(operator.gt, 2, _compare(">"))
_define(abs, 1, _call("fabs"))
_define(minimum, 2, _call("minnum"))
_define(maximum, 2, _call("maxnum"))
_define(math.sqrt, 1, _call("sqrt"))
_define(copysign, 2, _call("copysign"))
_define(bool, 1, _any, types.boolean)


@intrinsic
def tile_offsets(typing: Any) -> Any:
    """Each lane's column and row within its tile."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        rows, columns = zip(*product(map(float, range(TILE)), repeat=2))
        parts = [ir.Constant(_VECTOR, list(each)) for each in (columns, rows)]
        return context.make_tuple(builder, signature.return_type, parts)

    return types.UniTuple(lanes, 2)(), emit


@intrinsic
def store_tile(typing: Any, pixels: Any, start: Any, stride: Any, tile: Any) -> Any:
    """Write a tile to a contiguous float32 array, at flat index ``start``. Rows are strided."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        array, index, step, vector = values
        data = context.make_array(signature.args[0])(context, builder, array).data
        for row in range(TILE):
            part = _pick(builder, vector, list(range(row * TILE, (row + 1) * TILE)))
            builder.store(
                part, builder.bitcast(builder.gep(data, [index]), part.type.as_pointer()), 4
            )
            index = builder.add(index, step)

    return types.void(pixels, types.intp, types.intp, lanes), emit
