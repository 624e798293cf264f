"""Special functions of real floats, composed of the elementary ones."""

import functools
import math
from collections.abc import Callable, Sequence

from hal.base import dtypes
from hal.graph import ops
from hal.graph.complex.numbers import Real, apply, where
from hal.graph.node import Node
from hal.layers.floats import widen

# The Bernoulli numbers B2, B4, ..., for asymptotic series that are used from _SHIFT on.
_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510)
_SHIFT = 10

# From "Approximating the erfinv function" (Giles, 2010), the highest power first.
_CENTRE = (
    2.81022636e-08, 3.43273939e-07, -3.5233877e-06, -4.39150654e-06, 0.00021858087, -0.00125372503,
    -0.00417768164, 0.246640727, 1.50140941,
)  # fmt: skip
_TAIL = (
    -0.000200214257, 0.000100950558, 0.00134934322, -0.00367342844, 0.00573950773, -0.0076224613,
    0.00943887047, 1.00167406, 2.83297682,
)  # fmt: skip


def _on_nodes(function: Callable[..., Real]) -> Callable[..., Node]:
    @functools.wraps(function)
    def rounded(*nodes: Node) -> Node:
        return ops.cast(function(*(Real(widen(x)) for x in nodes)).node, nodes[0].dtype)

    return rounded


def _polynomial(coefficients: Sequence[float], x: Real) -> Real:
    return functools.reduce(lambda total, c: total * x + c, coefficients[1:], x.constant(coefficients[0]))


@_on_nodes
def cbrt(x: Real) -> Real:
    size = abs(x)
    rough = apply("exp2", apply("log2", size) / 3)
    root = rough + (size / (rough * rough) - rough) / 3
    return where(x.is_finite & (size > 0), root.with_sign(x), x)


@_on_nodes
def erfinv(x: Real) -> Real:
    size = abs(x)
    w = -apply("log", (1 - size) * (1 + size))
    y = size * where(w < 5, _polynomial(_CENTRE, w - 2.5), _polynomial(_TAIL, apply("sqrt", w) - 3))
    if x.node.dtype == dtypes.float64:  # Halley's method, from an asymptote where float32 doesn't reach
        t = w + math.log(2)
        y = where(w < 16, y, apply("sqrt", t - 0.5 * apply("log", math.pi * t)))
        for _ in range(2):
            error = where(size < 0.5, apply("erf", y) - size, (1 - size) - apply("erfc", y))
            step = error * (math.sqrt(math.pi) / 2) * apply("exp", y * y)
            y = y - step / (1 + y * step)
    return where(size.equals(1), math.inf, y).with_sign(x)


@_on_nodes
def lgamma(x: Real) -> Real:
    """The logarithm of the gamma function's magnitude. Near its zeros the error is absolute."""
    size = abs(x)
    near = size < _SHIFT
    z = where(near, size + _SHIFT, size)
    series = [b / (2 * k * (2 * k - 1)) for k, b in enumerate(_BERNOULLI, 1)]
    rest = _polynomial(series[::-1], 1 / (z * z)) / z + (math.log(2 * math.pi) - 1) / 2
    # The rising product undoes the shift. Its quotient by a power of z keeps large terms from cancelling.
    rising = math.prod(((size + i) / z for i in range(1, _SHIFT)), start=z.constant(1))
    logarithm = apply("log", z)
    shifted = (size + 0.5) * logarithm - (z - 0.5) - apply("log", rising) - apply("log", size)
    above = rest + where(near, shifted, (z - 0.5) * (logarithm - 1))
    sine = abs(apply("sin", math.pi * (x - apply("rint", x))))
    below = math.log(math.pi) - apply("log", sine) - apply("log", size) - above
    value = where(x.equals(1) | x.equals(2), 0, where(x < 0, below, above))
    return where(x.is_infinite, math.inf, value)


@_on_nodes
def digamma(x: Real) -> Real:
    """NaN at the negative integers, and an infinity at either zero."""
    size = where(x < 0, 1 - x, x)
    z = size + _SHIFT
    series = [b / (2 * k) for k, b in enumerate(_BERNOULLI, 1)]
    value = apply("log", z) - 0.5 / z - _polynomial([*series[::-1], 0], 1 / (z * z))
    for i in reversed(range(_SHIFT)):
        value = value - 1 / (size + i if i else size)
    reflected = value - math.pi / apply("tan", math.pi * (x - apply("rint", x)))
    return where(x < 0, where(x.equals(apply("floor", x)), math.nan, reflected), value)
