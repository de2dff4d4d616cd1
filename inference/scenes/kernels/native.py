"""How kernels are compiled, how they call a program, and their random numbers."""

import math
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.typing.templates import AttributeTemplate
from numba.extending import (
    infer_getattr,
    intrinsic,
    lower_getattr_generic,
    models,
    register_model,
)

from renderers import lanes
from renderers.caching import part

kernel, inline = part(), part(forceinline=True)


class _Reference(types.Type):
    """A pointer to a named tuple. Passed by value, each of its arrays would be several
    arguments."""

    def __init__(self, target: Any) -> None:
        self.target = target
        super().__init__(f"Reference({target.instance_class.__name__})")

    @property
    def key(self) -> Any:
        return self.target


@register_model(_Reference)
class _Model(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: _Reference) -> None:
        super().__init__(manager, kind, manager.lookup(kind.target).get_value_type().as_pointer())


@infer_getattr
class _Fields(AttributeTemplate):
    key = _Reference

    def generic_resolve(self, kind: _Reference, name: str) -> Any:
        return kind.target.types[kind.target.fields.index(name)]


@lower_getattr_generic(_Reference)
def _field(context: Any, builder: Any, kind: _Reference, value: Any, name: str) -> Any:
    return builder.load(cgutils.gep_inbounds(builder, value, 0, kind.target.fields.index(name)))


@intrinsic
def reference(typing: Any, value: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return cgutils.alloca_once_value(builder, values[0])

    return _Reference(value)(value), emit


@intrinsic
def _call(typing: Any, *arguments: Any) -> Any:
    """Call the C function at the first argument with all of them. An array becomes a pointer."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        pairs = zip(cgutils.unpack_tuple(builder, values[0]), arguments)
        passed = [lanes.address(context, builder, *pair) for pair in pairs]
        kind = ir.FunctionType(ir.DoubleType(), [value.type for value in passed])
        return builder.call(builder.inttoptr(passed[0], kind.as_pointer()), passed)

    return types.float64(types.StarArgTuple.from_types(arguments)), emit


#: What each hook takes after its own address and constants: "d" is an array of doubles, "f" one of
#: floats, "i" one of integers, and "n" an integer. Each returns a double.
HOOKS = {
    "log_each": "dd",  # an object and the world
    "log_world": "dd",  # the world, twice
    "log_pair": "dd",  # the lower object and the upper
    "locate": "dd",  # writes an object's X and Y, given the world
    "count": "dd",  # fills the table of counts, given the world
    "backdrop": "df",  # draws the world's empty frame
    "enclose": "dnd",  # writes the boxes of so many rows, given the world
    "paint": "dindffi",  # rows, a lineup and its length, the world, backdrop, frame and window
    "score": "dfffin",  # see windows.score
    "pull": "dffffi",  # the world, image and mean; writes slopes and weights in a window
    "deviate": "dffffi",  # the same, but writes deviance residuals
}
LOG_EACH, LOG_WORLD, LOG_PAIR, LOCATE, COUNT, BACKDROP, ENCLOSE, PAINT, SCORE, PULL, DEVIATE = (
    range(len(HOOKS))
)
# A GPU has no pointers to functions, so there these names are bound to the functions themselves.
call_log_each = call_log_pair = call_locate = call_enclose = call_paint = call_score = call = _call

_GOLDEN, _FIRST, _SECOND = map(
    np.uint64, (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB)
)
_11, _27, _30, _31 = map(np.uint64, (11, 27, 30, 31))


@inline
def random_bits(stream: Any) -> Any:
    """SplitMix64: a hash of a counter. Each tile has its own, so threads change no result."""
    stream.counter += _GOLDEN
    bits = (stream.counter ^ (stream.counter >> _30)) * _FIRST
    bits = (bits ^ (bits >> _27)) * _SECOND
    return bits ^ (bits >> _31)


@inline
def uniform(stream: Any) -> float:
    """Strictly between 0 and 1."""
    return (float(np.int64(random_bits(stream) >> _11) | 1)) * 2.0**-53


@inline
def integer(stream: Any, count: int) -> int:
    return int(uniform(stream) * count)


@kernel
def logistic(stream: Any) -> float:
    share = uniform(stream)
    return math.log(share / (1 - share))


@kernel
def log_logistic(value: float, scale: float) -> float:
    """The log density of ``scale`` times a logistic draw."""
    size = abs(value / scale)
    return -size - math.log(scale * (1 + math.exp(-size)) ** 2)


@kernel
def normal(stream: Any) -> float:
    return math.sqrt(-2 * math.log(uniform(stream))) * math.cos(math.tau * uniform(stream))


@kernel
def gamma(stream: Any, shape: float) -> float:
    """By Marsaglia and Tsang's method, for a shape of at least 1."""
    mode = shape - 1 / 3
    while True:
        z = normal(stream)
        cube = (1 + z / math.sqrt(9 * mode)) ** 3
        if cube > 0 and math.log(uniform(stream)) < z * z / 2 + mode * (1 - cube + math.log(cube)):
            return mode * cube
