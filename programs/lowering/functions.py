"""Torch's elementwise functions, written in the primitives of :mod:`symbols`."""

import math
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np

from programs.lowering.symbols import Symbol, Value, apply

where, lt, le, eq, div, floor, sqrt, exp, log, sin, cos = (
    partial(apply, name)
    for name in ("where", "lt", "le", "eq", "div", "floor", "sqrt", "exp", "log", "sin", "cos")
)


def _chebyshev(function: Callable[..., Any], degree: int, low: float) -> Callable[[Value], Value]:
    """A polynomial that matches ``function`` from ``low`` to 1. Unlike libm, it vectorises."""
    fit = np.polynomial.Chebyshev.interpolate(np.vectorize(function), degree, (low, 1.0))
    terms = [Symbol("literal", float(c)) for c in fit.convert(kind=np.polynomial.Polynomial).coef]
    return lambda x: reduce(lambda sum_, term: sum_ * x + term, reversed(terms))


# Each is good to about 1e-7. With t = 1 / (1 + z / 2), erfc(z) is t exp(_ERFC(t) - z²).
_ERFC = _chebyshev(lambda t: math.log(math.erfc(2 / t - 2) / t) + (2 / t - 2) ** 2, 9, 0.09)
_ATAN = _chebyshev(lambda square: math.atan(square**0.5) / square**0.5, 8, 0.0)


def minimum(a: Value, b: Value) -> Value:
    return where(lt(b, a), b, a)


def maximum(a: Value, b: Value) -> Value:
    return where(lt(a, b), b, a)


def clamp(x: Value, low: Value = None, high: Value = None) -> Value:
    x = x if low is None else maximum(x, low)
    return x if high is None else minimum(x, high)


def truth(x: Value) -> Value:
    return 1.0 - eq(x, 0.0)


def sign(x: Value) -> Value:
    return lt(0.0, x) - lt(x, 0.0)


def trunc(x: Value) -> Value:
    return floor(abs(x)) * sign(x)


def rounded(x: Value) -> Value:
    """To the nearest whole number, and to the even one at a tie."""
    up = floor(x + 0.5)
    return up - eq(up - x, 0.5) * (up - 2.0 * floor(up * 0.5))


def power(x: Value, exponent: Value) -> Value:
    if isinstance(exponent, Symbol) or exponent * 2 % 1 or abs(exponent) > 64:
        size = where(eq(exponent, 0.0), 1.0, exp(exponent * log(abs(x))))
        odd = exponent - 2.0 * floor(exponent * 0.5)
        return where(
            lt(x, 0.0), where(eq(odd, 0.0), size, where(eq(odd, 1.0), -size, math.nan)), size
        )
    if exponent < 0:
        return div(1.0, power(x, -exponent))
    if exponent % 1:
        return sqrt(x) * power(x, exponent - 0.5)
    if exponent < 2:
        return x if exponent else 1.0
    return power(x * x, exponent // 2) * power(x, exponent % 2)


def log1p(x: Value) -> Value:
    """With what rounding ``1 + x`` lost put back."""
    rounded_sum = 1.0 + x
    return log(rounded_sum) + where(lt(abs(x), 0.5), x - (rounded_sum - 1.0), 0.0)


def expm1(x: Value) -> Value:
    return where(lt(abs(x), 0.01), x + x * x * (0.5 + x * (1 / 6 + x * (1 / 24))), exp(x) - 1.0)


def softplus(x: Value) -> Value:
    return maximum(x, 0.0) + log1p(exp(-abs(x)))


def tanh(x: Value) -> Value:
    less_one = expm1(-2.0 * abs(x))
    return -sign(x) * div(less_one, 2.0 + less_one)


def erfc(x: Value) -> Value:
    t = div(1.0, 1.0 + 0.5 * abs(x))
    tail = t * exp(_ERFC(t) - x * x)
    return where(lt(x, 0.0), 2.0 - tail, tail)


def atan2(y: Value, x: Value) -> Value:
    ratio = div(minimum(abs(x), abs(y)), maximum(maximum(abs(x), abs(y)), 1e-30))
    angle = ratio * _ATAN(ratio * ratio)
    angle = where(lt(abs(x), abs(y)), math.pi / 2 - angle, angle)
    angle = where(lt(x, 0.0), math.pi - angle, angle)
    return where(lt(y, 0.0), -angle, angle)


def bessel(order: int, x: Value) -> Value:
    """J0 or J1: Bessel's integral by the midpoint rule up to 8, and Hankel's expansion beyond."""
    nodes = [math.sin((node + 0.5) * math.pi / 12) for node in range(6)]
    near = sum(node * sin(node * x) if order else cos(node * x) for node in nodes) * (1 / 6)
    size = maximum(abs(x), 8.0)
    phase, inverse = size - (order + 0.5) * math.pi / 2, div(0.125, size)
    waves, term, far = (cos(phase), sin(phase)), 1.0, 0.0
    for k in range(8):
        far = far + term * waves[k % 2] * (-1.0) ** ((k + 1) // 2)
        term = term * inverse * ((4 * order - (2 * k + 1) ** 2) / (k + 1))
    far = far * sqrt(inverse * (16 / math.pi)) * (sign(x) if order else 1.0)
    return where(lt(abs(x), 8.0), near, far)


def logaddexp(a: Value, b: Value) -> Value:
    return where(eq(a, b), a + math.log(2), maximum(a, b) + log1p(exp(-abs(a - b))))


def divide(a: Value, b: Value, rounding_mode: str | None = None) -> Value:
    ratio = div(a, b)
    return (
        ratio if not rounding_mode else floor(ratio) if rounding_mode == "floor" else trunc(ratio)
    )


def nan_to_num(x: Value, nan: Value = None, posinf: Value = None, neginf: Value = None) -> Value:
    largest = float(np.finfo(np.float32).max)
    x = where(eq(x, math.inf), largest if posinf is None else posinf, x)
    x = where(eq(x, -math.inf), -largest if neginf is None else neginf, x)
    return where(eq(x, x), x, nan or 0.0)


def _both(a: Value, b: Value) -> Value:
    return truth(a) * truth(b)


def _either(a: Value, b: Value) -> Value:
    return maximum(truth(a), truth(b))


#: By the name of the torch operator, with its arguments.
ELEMENTWISE: dict[str, Callable[..., Any]] = {
    "add": lambda a, b, alpha=1.0: a + alpha * b,
    "sub": lambda a, b, alpha=1.0: a - alpha * b,
    "rsub": lambda a, b, alpha=1.0: b - alpha * a,
    "mul": lambda a, b: a * b,
    "div": divide,
    "floor_divide": partial(divide, rounding_mode="floor"),
    "remainder": lambda a, b: a - b * floor(div(a, b)),
    "fmod": lambda a, b: a - b * trunc(div(a, b)),
    "addcmul": lambda x, a, b, value=1.0: x + value * a * b,
    "lerp": lambda a, b, weight: a + weight * (b - a),
    "neg": lambda x: -x,
    "abs": abs,
    "sign": sign,
    "sgn": sign,
    "reciprocal": partial(div, 1.0),
    "pow": power,
    "sqrt": sqrt,
    "rsqrt": lambda x: div(1.0, sqrt(x)),
    "hypot": lambda a, b: sqrt(a * a + b * b),
    "floor": floor,
    "ceil": lambda x: -floor(-x),
    "trunc": trunc,
    "frac": lambda x: x - trunc(x),
    "round": rounded,
    "exp": exp,
    "exp2": lambda x: exp(x * math.log(2)),
    "expm1": expm1,
    "log": log,
    "log2": lambda x: log(x) * (1 / math.log(2)),
    "log10": lambda x: log(x) * (1 / math.log(10)),
    "log1p": log1p,
    "xlogy": lambda x, y: where(eq(x, 0.0), 0.0, x * log(y)),
    "logaddexp": logaddexp,
    "lgamma": partial(apply, "lgamma"),
    "erfc": erfc,
    "erf": lambda x: 1.0 - erfc(x),
    "sigmoid": lambda x: div(1.0, 1.0 + exp(-x)),
    "softplus": lambda x, beta=1.0, threshold=20.0: div(softplus(x * beta), beta),
    "log_sigmoid_forward": lambda x: -softplus(-x),
    "relu": lambda x: maximum(x, 0.0),
    "sin": sin,
    "cos": cos,
    "tan": lambda x: div(sin(x), cos(x)),
    "sinc": lambda x: where(eq(x, 0.0), 1.0, div(sin(math.pi * x), math.pi * x)),
    "atan2": atan2,
    "atan": lambda x: atan2(x, 1.0),
    "asin": lambda x: atan2(x, sqrt(1.0 - x * x)),
    "acos": lambda x: atan2(sqrt(1.0 - x * x), x),
    "sinh": lambda x: 0.5 * (expm1(x) - expm1(-x)),
    "cosh": lambda x: 0.5 * (exp(x) + exp(-x)),
    "tanh": tanh,
    "asinh": lambda x: sign(x) * log(abs(x) + sqrt(x * x + 1.0)),
    "acosh": lambda x: log(x + sqrt(x * x - 1.0)),
    "atanh": lambda x: 0.5 * (log1p(x) - log1p(-x)),
    "special_bessel_j0": partial(bessel, 0),
    "special_bessel_j1": partial(bessel, 1),
    "deg2rad": lambda x: x * (math.pi / 180),
    "rad2deg": lambda x: x * (180 / math.pi),
    "minimum": minimum,
    "maximum": maximum,
    "clamp": clamp,
    "clamp_min": maximum,
    "clamp_max": minimum,
    "nan_to_num": nan_to_num,
    "where": where,
    "masked_fill": lambda x, mask, value: where(mask, value, x),
    "fill": lambda x, value: value,
    "zero": lambda x: 0.0,
    "lt": lt,
    "le": le,
    "gt": lambda a, b: lt(b, a),
    "ge": lambda a, b: le(b, a),
    "eq": eq,
    "ne": lambda a, b: 1.0 - eq(a, b),
    "isnan": lambda x: 1.0 - eq(x, x),
    "isinf": lambda x: eq(abs(x), math.inf),
    "logical_and": _both,
    "logical_or": _either,
    "logical_xor": lambda a, b: abs(truth(a) - truth(b)),
    "logical_not": lambda x: eq(x, 0.0),
}
#: These are the same as their namesakes above for truth values, but not for other integers.
ON_TRUTHS: dict[str, Callable[..., Any]] = {
    "bitwise_and": lambda a, b: a * b,
    "bitwise_or": maximum,
    "bitwise_xor": lambda a, b: abs(a - b),
    "bitwise_not": lambda x: 1.0 - x,
    "add": maximum,
}
