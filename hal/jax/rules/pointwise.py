"""Arithmetic, with XLA's results where they differ from NumPy's."""

import math
from collections.abc import Callable

from jax import lax

from hal.base import dtypes
from hal.graph import ops
from hal.graph.node import Node
from hal.graph.ops import elementwise
from hal.jax.lowering import Equation, Rule
from hal.layers import special
from hal.layers.arithmetic import add, clip, div, equal, less, mul, sub
from hal.layers.complex_parts import conjugated
from hal.layers.floats import widen

_SAME_NAME = (
    "abs acos acosh add and asin asinh atan atan2 atanh ceil complex cos cosh eq erf erfc exp exp2 expm1 "
    "floor imag le log log1p log2 lt max min ne neg nextafter not or real rsqrt sin sinh sqrt sub tan "
    "tanh xor"
)


def _plain(name: str) -> Rule:
    return lambda e, *operands: elementwise(name, *operands)


def _of_operands(function: Callable[..., Node]) -> Rule:
    return lambda e, *operands: function(*operands)


def _div(a: Node, b: Node) -> Node:
    if a.dtype not in dtypes.INTEGERS:
        return div(a, b)
    return ops.where(equal(b, 0), dtypes.literal(-1, a.dtype), elementwise("trunc_div", a, b))


def _rem(a: Node, b: Node) -> Node:
    rest = elementwise("fmod", a, b)
    return ops.where(equal(b, 0), a, rest) if a.dtype in dtypes.INTEGERS else rest


def _round(e: Equation, x: Node) -> Node:
    if e.params["rounding_method"] == lax.RoundingMethod.TO_NEAREST_EVEN:
        return elementwise("rint", x)
    size = elementwise("abs", x)
    whole = elementwise("floor", size)
    return elementwise("copysign", ops.where(less(sub(size, whole), 0.5), whole, add(whole, 1)), x)


def _integer_pow(e: Equation, x: Node) -> Node:
    power, result = int(e.params["y"]), x
    for bit in f"{abs(power):b}"[1:]:
        result = mul(mul(result, result), x) if bit == "1" else mul(result, result)
    return result if power > 0 else div(1, result) if power else ops.const(1, x.dtype, x.shape)


def _pow(x: Node, y: Node) -> Node:
    """The exponent may be an integer, whose parity a half type would lose."""
    return ops.cast(elementwise("pow", widen(x), ops.cast(y, dtypes.widened(x.dtype))), x.dtype)


def _select(e: Equation, which: Node, *cases: Node) -> Node:
    result = cases[-1]
    for i in reversed(range(len(cases) - 1)):
        if which.dtype == dtypes.bool_:
            result = ops.where(which, result, cases[i])
        else:
            result = ops.where(less(i, which), result, cases[i])
    return result


RULES: dict[str, Rule] = {
    **{name: _plain(name) for name in _SAME_NAME.split()},
    "add_any": _plain("add"),
    "cbrt": _of_operands(special.cbrt),
    "clamp": lambda e, low, x, high: clip(x, low, high),
    "conj": lambda e, x: ops.cast(conjugated(x), e.dtype),
    "convert_element_type": lambda e, x: ops.cast(x, e.dtype),
    "digamma": lambda e, x: ops.where(equal(x, 0), math.nan, special.digamma(x)),
    "div": _of_operands(_div),
    "erf_inv": _of_operands(special.erfinv),
    "ge": lambda e, a, b: elementwise("le", b, a),
    "gt": lambda e, a, b: less(b, a),
    "integer_pow": _integer_pow,
    "is_finite": lambda e, x: less(elementwise("abs", widen(x)), math.inf),
    "lgamma": _of_operands(special.lgamma),
    "logistic": _plain("sigmoid"),
    "mul": lambda e, a, b: mul(ops.cast(a, e.dtype), ops.cast(b, e.dtype)),
    "one_minus_square": lambda e, x: mul(sub(1, x), add(1, x)),
    "pow": _of_operands(_pow),
    "rem": _of_operands(_rem),
    "round": _round,
    "select_n": _select,
    "sign": lambda e, x: ops.where(equal(x, 0), x, elementwise("sign", x)),
    "square": lambda e, x: mul(x, x),
}
