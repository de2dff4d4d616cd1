"""A numba type that holds one float for each of several pixels, in SIMD registers.

Arithmetic and the usual functions of ``math`` act on every lane, a comparison gives 0 or 1 in each,
and ``bool`` asks whether any lane is non-zero. So code that is written for one pixel computes many
on a CPU, and is left as it is for a GPU thread. The functions here are that one-pixel form.
"""

import math
import operator
from collections.abc import Callable
from functools import reduce
from itertools import product
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

LANES = 16  #: pixels in a strip of one row
TILE = 4  #: the side of the ray tracer's square of pixels
_WHOLE = ir.IntType(32)


class Lanes(types.Type):
    def __init__(self, name: str, width: int, flags: tuple[str, ...]) -> None:
        self.width, self.flags = width, flags
        self.vector = ir.VectorType(ir.FloatType(), width)
        super().__init__(name)


_TILE = Lanes("Tile", TILE * TILE, ("fast",))
_STRIP = Lanes(
    "Strip", LANES, ("contract", "arcp", "nsz")
)  # users' code relies on NaN and infinity


@register_model(Lanes)
class _Model(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Lanes) -> None:
        super().__init__(manager, kind, kind.vector)


def where(condition: Any, a: Any, b: Any) -> Any:
    return a if condition else b


def floor(x: Any) -> Any:
    """As a float, so that it takes any."""
    return x // 1.0


def ramp() -> Any:
    """Each lane's column within its strip."""
    return 0.0


def load(pixels: Any, index: int) -> Any:
    """The strip that starts at ``index`` of a flat float32 array."""
    return pixels[index]


def store(pixels: Any, index: int, strip: Any) -> None:
    pixels[index] = strip


def gather(table: Any, index: Any) -> Any:
    """``table[index]``, for an index that is a whole float."""
    return table[int(index)]


def total(strip: Any) -> float:
    return strip


class _Emitter:
    """Builds LLVM instructions on vectors of one kind. Python numbers become constants."""

    def __init__(self, builder: Any, kind: Lanes) -> None:
        self.builder, self.kind = builder, kind
        self.wholes = ir.VectorType(_WHOLE, kind.width)

    def value(self, x: Any) -> Any:
        if isinstance(x, int | float):
            vector = self.wholes if isinstance(x, int) else self.kind.vector
            return ir.Constant(vector, [x] * self.kind.width)
        return x

    def do(self, name: str, *values: Any) -> Any:
        flags = self.kind.flags if name.startswith("f") else ()
        return getattr(self.builder, name)(*map(self.value, values), flags=flags)

    def call(self, name: str, *values: Any) -> Any:
        vector = self.kind.vector
        function = cgutils.get_or_insert_function(
            self.builder.module,
            ir.FunctionType(vector, [vector] * len(values)),
            f"llvm.{name}.v{self.kind.width}f32",
        )
        return self.builder.call(function, [*map(self.value, values)], fastmath=self.kind.flags)

    def test(self, symbol: str, a: Any, b: Any) -> Any:
        compare = self.builder.fcmp_unordered if symbol == "!=" else self.builder.fcmp_ordered
        return compare(symbol, self.value(a), self.value(b))

    def select(self, condition: Any, a: Any, b: Any) -> Any:
        return self.builder.select(condition, self.value(a), self.value(b))

    def pick(self, vector: Any, indices: list[int]) -> Any:
        mask = ir.Constant(ir.VectorType(_WHOLE, len(indices)), indices)
        return self.builder.shuffle_vector(vector, vector, mask)

    def by_lane(self, function: Callable[..., Any], *values: Any) -> Any:
        result = ir.Constant(self.kind.vector, None)
        for lane in map(_WHOLE, range(self.kind.width)):
            one = function(*(self.builder.extract_element(value, lane) for value in values))
            result = self.builder.insert_element(result, one, lane)
        return result

    def libm(self, name: str, *values: Any) -> Any:
        kind = ir.FunctionType(ir.FloatType(), [ir.FloatType()] * len(values))
        function = cgutils.get_or_insert_function(self.builder.module, kind, f"{name}f")
        return self.by_lane(lambda *ones: self.builder.call(function, ones), *values)

    def polynomial(self, x: Any, *coefficients: float) -> Any:
        """The highest power comes first."""
        return reduce(lambda sum_, c: self.do("fadd", self.do("fmul", sum_, x), c), coefficients)

    def exp(self, x: Any) -> Any:
        """``2^k e^r`` with a Taylor series in r, since LLVM cannot vectorise libm's. It is zero
        below -60, so that products with it are never denormal, which is slow."""
        capped = self.select(self.test(">", x, 88.0), 88.0, x)
        k = self.call("rint", self.do("fmul", capped, 1 / math.log(2)))
        r = self.do("fsub", capped, self.do("fmul", k, 0.693359375))
        r = self.do("fadd", r, self.do("fmul", k, 0.693359375 - math.log(2)))
        series = self.polynomial(r, *(1 / math.factorial(n) for n in range(6, -1, -1)))
        bits = self.do("shl", self.do("add", self.builder.fptosi(k, self.wholes), 127), 23)
        value = self.do("fmul", series, self.builder.bitcast(bits, self.kind.vector))
        return self.select(self.test("<", x, -60.0), 0.0, value)

    def log(self, x: Any) -> Any:
        """``k log 2 + 2 atanh((m - 1) / (m + 1))``, for ``x = 2^k m`` with m near 1."""
        bits = self.builder.bitcast(x, self.wholes)
        k = self.do("ashr", self.do("sub", bits, 0x3F3504F3), 23)  # the bits of sqrt(1/2)
        m = self.builder.bitcast(self.do("sub", bits, self.do("shl", k, 23)), self.kind.vector)
        s = self.do("fdiv", self.do("fsub", m, 1.0), self.do("fadd", m, 1.0))
        series = self.polynomial(self.do("fmul", s, s), 2 / 9, 2 / 7, 2 / 5, 2 / 3, 2.0)
        whole = self.do("fmul", self.builder.sitofp(k, self.kind.vector), math.log(2))
        value = self.do("fadd", self.do("fmul", s, series), whole)
        beyond = self.select(self.test("==", x, 0.0), -math.inf, math.nan)
        return self.select(self.test(">", x, 0.0), value, beyond)

    def anywhere(self, value: Any) -> Any:
        bits = self.builder.bitcast(self.test("!=", value, 0.0), ir.IntType(self.kind.width))
        return self.builder.icmp_unsigned("!=", bits, bits.type(0))


def _widen(context: Any, emit: _Emitter, value: Any, kind: Any) -> Any:
    if isinstance(kind, Lanes):
        return value
    single = context.cast(emit.builder, value, kind, types.float32)
    first = emit.builder.insert_element(ir.Constant(emit.kind.vector, None), single, _WHOLE(0))
    return emit.pick(first, [0] * emit.kind.width)


def _lanes_among(kinds: Any) -> Any:
    return next((kind for kind in kinds if isinstance(kind, Lanes)), None)


def define(function: Any, arity: int, build: Callable[..., Any], result: Any = None) -> None:
    """Teach numba ``function`` for any mix of lanes and numbers."""

    def resolve(*kinds: Any) -> Any:
        known = all(isinstance(kind, Lanes | types.Number) for kind in kinds)
        return (result or _lanes_among(kinds)) if known and _lanes_among(kinds) else None

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        emit = _Emitter(builder, _lanes_among(signature.args))
        return build(emit, *(_widen(context, emit, *pair) for pair in zip(values, signature.args)))

    typers = lambda a: resolve(a), lambda a, b: resolve(a, b), lambda a, b, c: resolve(a, b, c)
    type_callable(function)(lambda context: typers[arity - 1])
    for kinds in product((Lanes, types.Number), repeat=arity):
        if Lanes in kinds:
            lower_builtin(function, *kinds)(lower)


def _method(method: str, name: str) -> Callable[..., Any]:
    return lambda emit, *values: getattr(emit, method)(name, *values)


def _comparison(symbol: str) -> Callable[..., Any]:
    return lambda emit, a, b: emit.select(emit.test(symbol, a, b), 1.0, 0.0)


def _sum(emit: _Emitter, value: Any) -> Any:
    for half in (8, 4, 2, 1):
        value = emit.do("fadd", value, emit.pick(value, [lane ^ half for lane in range(LANES)]))
    return emit.builder.fpext(emit.builder.extract_element(value, _WHOLE(0)), ir.DoubleType())


for _name, _code in {"add": "fadd", "sub": "fsub", "mul": "fmul", "truediv": "fdiv"}.items():
    define(getattr(operator, _name), 2, _method("do", _code))
    define(getattr(operator, f"i{_name}"), 2, _method("do", _code))
for _name, _code in {"lt": "<", "le": "<=", "gt": ">", "eq": "==", "ne": "!="}.items():
    define(getattr(operator, _name), 2, _comparison(_code))
define(math.sqrt, 1, _method("call", "sqrt"))
define(floor, 1, _method("call", "floor"))
for _name in ("sin", "cos", "lgamma"):
    define(getattr(math, _name), 1, _method("libm", _name))
define(math.exp, 1, _Emitter.exp)
define(math.log, 1, _Emitter.log)
define(operator.neg, 1, _method("do", "fneg"))
define(abs, 1, _method("call", "fabs"))
define(bool, 1, _Emitter.anywhere, types.boolean)
define(total, 1, _sum, types.float64)
define(where, 3, lambda emit, flag, a, b: emit.select(emit.test("!=", flag, 0.0), a, b))


@type_callable(where)
def _type_where(context: Any) -> Any:
    return lambda flag, a, b: None if _lanes_among((flag, a, b)) else types.float64


@lower_builtin(where, types.Number, types.Number, types.Number)
def _where(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    flag, a, b = (
        context.cast(builder, v, k, types.float64) for v, k in zip(values, signature.args)
    )
    return builder.select(builder.fcmp_unordered("!=", flag, flag.type(0)), a, b)


type_callable(floor)(lambda context: lambda x: _lanes_among([x]) or types.float64)


@lower_builtin(floor, types.Number)
def _floor(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    value = context.cast(builder, values[0], signature.args[0], types.float64)
    return builder.call(builder.module.declare_intrinsic("llvm.floor", [value.type]), [value])


def address(context: Any, builder: Any, value: Any, kind: Any) -> Any:
    """The data of an array, or a pointer as it is."""
    if isinstance(kind, types.Array):
        return context.make_array(kind)(context, builder, value).data
    return value


def _strip_at(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    start = builder.gep(address(context, builder, values[0], signature.args[0]), [values[1]])
    return builder.bitcast(start, _STRIP.vector.as_pointer())


type_callable(ramp)(lambda context: lambda: _STRIP)
type_callable(load)(lambda context: lambda pixels, index: _STRIP)
type_callable(store)(lambda context: lambda pixels, index, strip: types.void)
type_callable(gather)(lambda context: lambda table, index: _lanes_among([index]) or types.float64)
lower_builtin(ramp)(lambda *_: ir.Constant(_STRIP.vector, list(map(float, range(LANES)))))


@lower_builtin(load, types.Any, types.Integer)
def _load(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    return builder.load(_strip_at(context, builder, signature, values), align=4)


@lower_builtin(store, types.Any, types.Integer, types.Any)
def _store(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    strip = _widen(context, _Emitter(builder, _STRIP), values[2], signature.args[2])
    builder.store(strip, _strip_at(context, builder, signature, values), align=4)
    return context.get_dummy_value()


@lower_builtin(gather, types.Any, types.Any)
def _gather(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    table, kind = address(context, builder, values[0], signature.args[0]), signature.args[1]
    if not isinstance(kind, Lanes):
        return builder.load(
            builder.gep(table, [context.cast(builder, values[1], kind, types.intp)])
        )
    emit = _Emitter(builder, kind)
    return emit.by_lane(
        lambda index: builder.fptrunc(builder.load(builder.gep(table, [index])), ir.FloatType()),
        builder.fptosi(values[1], emit.wholes),
    )


@intrinsic
def tile_offsets(typing: Any) -> Any:
    """Each lane's column and row within its tile."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        rows, columns = zip(*product(map(float, range(TILE)), repeat=2))
        parts = [ir.Constant(_TILE.vector, list(each)) for each in (columns, rows)]
        return context.make_tuple(builder, signature.return_type, parts)

    return types.UniTuple(_TILE, 2)(), emit


@intrinsic
def store_tile(typing: Any, pixels: Any, start: Any, stride: Any, tile: Any) -> Any:
    """Write a tile to a contiguous float32 array, at flat index ``start``. Rows are strided."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        array, index, step, vector = values
        data = address(context, builder, array, signature.args[0])
        for row in range(TILE):
            part = _Emitter(builder, _TILE).pick(vector, list(range(row * TILE, (row + 1) * TILE)))
            builder.store(
                part, builder.bitcast(builder.gep(data, [index]), part.type.as_pointer()), 4
            )
            index = builder.add(index, step)

    return types.void(pixels, types.intp, types.intp, _TILE), emit
