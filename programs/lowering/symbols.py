"""Scalar expressions over a few primitives, and their source code.

Every value is a float: an index is a whole one, and a truth value is 0 or 1. A value that depends
on no input stays a Python float.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

#: Each primitive's source, and its value for constants.
_PRIMITIVES: dict[str, tuple[str, Callable[..., Any]]] = {
    "add": ("{} + {}", np.add),
    "sub": ("{} - {}", np.subtract),
    "mul": ("{} * {}", np.multiply),
    "div": ("{} / {}", np.divide),
    "abs": ("abs({})", np.abs),
    "lt": ("1.0 * ({} < {})", np.less),
    "le": ("1.0 * ({} <= {})", np.less_equal),
    "eq": ("1.0 * ({} == {})", np.equal),
    "where": ("where({}, {}, {})", np.where),
    "floor": ("floor({})", np.floor),
    "sqrt": ("math.sqrt({})", np.sqrt),
    "exp": ("math.exp({})", np.exp),
    "log": ("math.log({})", np.log),
    "sin": ("math.sin({})", np.sin),
    "cos": ("math.cos({})", np.cos),
    "lgamma": ("math.lgamma({})", lambda x: math.lgamma(x) if x > 0 or x % 1 else math.inf),
}
#: Other numbers are read from a table, so programs that differ only in them share compiled code.
_LITERALS = {0.0: "0.0", 1.0: "1.0", -1.0: "-1.0", 2.0: "2.0", 0.5: "0.5"}
_LITERALS |= {math.inf: "math.inf", -math.inf: "-math.inf"}


class NotLowerable(Exception):
    """The function does something that straight-line code cannot. The message says what."""


class Symbol:
    """The result of ``operator`` on ``arguments``.

    Besides the primitives there are "input", whose arguments are its source and its possible values
    if they are few; "pixel", an input that differs between pixels; "table", which holds an index
    and the constants that it picks from; and "literal".
    """

    __slots__ = ("arguments", "operator")

    def __init__(self, operator: str, *arguments: Any) -> None:
        self.operator, self.arguments = operator, arguments

    def __add__(self, other: Any) -> Any:
        return self if _is(other, 0) else apply("add", self, other)

    def __sub__(self, other: Any) -> Any:
        return self if _is(other, 0) else apply("sub", self, other)

    def __rsub__(self, other: Any) -> Any:
        return apply("sub", other, self)

    def __mul__(self, other: Any) -> Any:
        return self if _is(other, 1) else apply("mul", self, other)

    def __truediv__(self, other: Any) -> Any:
        return self * (1 / other) if _exactly_invertible(other) else apply("div", self, other)

    def __rtruediv__(self, other: Any) -> Any:
        return apply("div", other, self)

    def __neg__(self) -> Any:
        return self * -1.0

    def __abs__(self) -> Any:
        return apply("abs", self)

    __radd__, __rmul__ = __add__, __mul__


Value = Any  #: a Symbol or a float
Array = np.ndarray  #: of such values


def each(function: Callable[..., Value], *arrays: Any) -> Array:
    """``function`` of each element, with broadcasting."""
    return np.asarray(np.frompyfunc(function, len(arrays), 1)(*arrays), object)


def _is(value: Value, number: float) -> bool:
    return not isinstance(value, Symbol) and value == number


def _exactly_invertible(value: Value) -> bool:
    return not isinstance(value, Symbol) and abs(math.frexp(value)[0]) == 0.5


def apply(operator: str, *arguments: Value) -> Value:
    if operator == "where" and not isinstance(arguments[0], Symbol):
        return arguments[1] if arguments[0] else arguments[2]
    if operator == "where" and arguments[1] is arguments[2]:
        return arguments[1]
    if any(isinstance(argument, Symbol) for argument in arguments):
        return Symbol(operator, *arguments)
    with np.errstate(all="ignore"):
        return float(_PRIMITIVES[operator][1](*arguments))


@dataclass
class Code:
    """Statements that compute ``outputs`` from the inputs and an array called ``constants``."""

    uniform: list[str]  #: those that are the same for every pixel
    varying: list[str]
    outputs: list[str]
    constants: list[float]

    def __eq__(self, other: Any) -> bool:
        mine, theirs = ((code.uniform, code.varying, code.outputs) for code in (self, other))
        return mine == theirs and np.array_equal(self.constants, other.constants, equal_nan=True)


def generate(outputs: Sequence[Value], after: Code | None = None) -> Code:
    """Source for these values, in which each distinct expression is computed once. It can share a
    function with the code that it comes ``after``, whose constants it extends."""
    code, letter = Code([], [], [], list(after.constants) if after else []), "w" if after else "v"
    variables: dict[str, str] = {}
    offsets: dict[bytes, int] = {}
    names: dict[Symbol, str] = {}
    varies: set[str] = set()

    def assign(expression: str, varying: bool) -> str:
        if expression not in variables:
            name = variables[expression] = f"{letter}{len(variables)}"
            (code.varying if varying else code.uniform).append(f"{name} = {expression}")
            varies.update([name] * varying)
        return variables[expression]

    def stored(numbers: Any) -> int:
        numbers = np.asarray(numbers, float).ravel()
        if (key := numbers.tobytes()) not in offsets:
            offsets[key] = len(code.constants)
            code.constants += numbers.tolist()
        return offsets[key]

    def name_of(value: Value) -> str:
        if isinstance(value, Symbol):
            return names[value]
        return _LITERALS.get(value) or assign(f"constants[{stored(value)}]", False)

    def define(symbol: Symbol) -> str:
        if symbol.operator == "literal":
            return repr(symbol.arguments[0])
        if symbol.operator in ("input", "pixel"):
            return assign(symbol.arguments[0], symbol.operator == "pixel")
        if symbol.operator == "table":
            index = names[symbol.arguments[0]]
            start = stored(symbol.arguments[1])
            return assign(f"gather(constants, {index} + {start})", index in varies)
        parts = [name_of(argument) for argument in symbol.arguments]
        return assign(_PRIMITIVES[symbol.operator][0].format(*parts), not varies.isdisjoint(parts))

    waiting = [value for value in reversed(outputs) if isinstance(value, Symbol)]
    while waiting:  # depth first, with no recursion, since a long sum is deep
        symbol = waiting[-1]
        missing = [a for a in symbol.arguments if isinstance(a, Symbol) and a not in names]
        if missing:
            waiting += reversed(missing)
        else:
            names[waiting.pop()] = names.get(symbol) or define(symbol)
    code.outputs = [name_of(value) for value in outputs]
    return code
