"""Operators on each element by itself."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch._inductor.inductor_prims  # noqa: F401  # defines prims::fma, which Dynamo traces optimisers with

from hal.aten.operands import (
    common_dtype,
    maximum,
    minimum,
    neg,
    not_,
    relabelled,
    typed,
    unequal,
    working_dtype,
)
from hal.aten.table import Call, lowers
from hal.base import dtypes
from hal.base.dtypes import DType
from hal.graph import ops
from hal.graph.node import Node
from hal.graph.ops import elementwise, where
from hal.layers import activations
from hal.layers.arithmetic import add, at_most, both, div, either, equal, less, mul, sub
from hal.layers.complex_parts import conjugated
from hal.layers.floats import widen


def _operands(call: Call, *given: Any, dtype: DType | None = None) -> list[Node]:
    """In `dtype`, or else in the one that arithmetic for the result takes."""
    dtype = working_dtype(call.dtype, given) if dtype is None else dtype
    return [relabelled(typed(x, dtype), call.shape) for x in given]


def _arithmetic(names: str, function: Callable[..., Node]) -> None:
    lowers(names)(lambda call, *given: function(*_operands(call, *given)))


def _predicate(names: str, function: Callable[..., Node]) -> None:
    lowers(names)(lambda call, a, b: function(*_operands(call, a, b, dtype=common_dtype(a, b))))


def _logical(names: str, function: Callable[..., Node]) -> None:
    lowers(names)(lambda call, *given: function(*_operands(call, *given, dtype=dtypes.bool_)))


def _rounding(name: str, x: Node) -> Node:
    return elementwise(name, x) if x.dtype in dtypes.INEXACT else x


def _sign(x: Node) -> Node:
    """NaN gives 0."""
    return x if x.dtype == dtypes.bool_ else sub(ops.cast(less(0, x), x.dtype), ops.cast(less(x, 0), x.dtype))


def _ignoring_nan(name: str, a: Node, b: Node) -> Node:
    return where(unequal(a, a), b, where(unequal(b, b), a, elementwise(name, a, b)))


def _lerp(start: Node, end: Node, weight: Node) -> Node:
    """Exact at both ends."""
    near = less(elementwise("abs", weight), 0.5)
    return add(mul(where(near, weight, sub(weight, 1)), sub(end, start)), where(near, start, end))


_SAME_NAMES = """
    acos acosh asin asinh atan atanh cos cosh sin sinh tan tanh exp exp2 expm1 log log2 log10 log1p sqrt rsqrt
    erf erfc sigmoid neg atan2 hypot copysign nextafter logaddexp fmod
"""
for _name in _SAME_NAMES.split():
    _arithmetic(_name, partial(elementwise, _name))
for _name, _ours in {
    "maximum clamp_min": "max",
    "minimum clamp_max": "min",
    "remainder": "mod",
    "floor_divide": "floor_div",
    "bitwise_and": "and",
    "bitwise_or": "or",
    "bitwise_xor": "xor",
    "bitwise_not": "not",
    "bitwise_left_shift __lshift__": "shl",
    "bitwise_right_shift __rshift__": "shr",
}.items():
    _arithmetic(_name, partial(elementwise, _ours))
for _name, _ours in {"ceil": "ceil", "floor": "floor", "trunc": "trunc", "round.default": "rint"}.items():
    _arithmetic(_name, partial(_rounding, _ours))
_arithmetic("_neg_view", neg)
_arithmetic("reciprocal", partial(div, 1))
_arithmetic("sign", _sign)
_arithmetic("fmax", partial(_ignoring_nan, "max"))
_arithmetic("fmin", partial(_ignoring_nan, "min"))
_arithmetic("relu", lambda x: maximum(x, 0))
_arithmetic("hardtanh", lambda x, low, high: minimum(maximum(x, low), high))
_arithmetic("silu", activations.silu)
_arithmetic("leaky_relu", activations.leaky_relu)
_arithmetic("lerp", lambda *given: _lerp(*map(widen, given)))
_arithmetic("prims::fma", lambda a, b, c: add(mul(a, b), c))
_arithmetic("addcmul", lambda x, a, b, value: add(x, mul(mul(value, a), b)))
_arithmetic("addcdiv", lambda x, a, b, value: add(x, div(mul(value, a), b)))
_arithmetic("threshold_backward", lambda grad, x, threshold: where(at_most(x, threshold), 0, grad))
_predicate("eq", equal)
_predicate("ne", unequal)
_predicate("lt", less)
_predicate("le", at_most)
_predicate("gt", lambda a, b: less(b, a))
_predicate("ge", lambda a, b: at_most(b, a))
_logical("logical_and", both)
_logical("logical_or", either)
_logical("logical_xor", unequal)
_logical("logical_not", not_)


def _binary(call: Call, name: str, a: Any, b: Any) -> Node:
    """Fusion widens each operand by itself, so a float32 number may meet a half with no cast that rounds."""
    nodes = _operands(call, a, b)
    halves = [isinstance(x, Node) and x.dtype == call.dtype for x in (a, b)]
    if nodes[0].dtype == call.dtype or call.dtype not in dtypes.HALVES or not any(halves):
        return elementwise(name, *nodes)
    mixed = tuple(node.inputs[0] if half and node.op == "cast" else node for half, node in zip(halves, nodes))
    return Node(name, mixed, elementwise(name, *nodes).shape, call.dtype)


def _with_alpha(call: Call, name: str, a: Any, b: Any, alpha: Any) -> Node:
    if alpha == 1:
        return _binary(call, name, a, b)
    a, b, alpha = _operands(call, a, b, alpha)
    return elementwise(name, a, mul(b, alpha))


lowers("mul")(lambda call, a, b: _binary(call, "mul", a, b))
lowers("add")(lambda call, a, b, alpha: _with_alpha(call, "add", a, b, alpha))
lowers("sub")(lambda call, a, b, alpha: _with_alpha(call, "sub", a, b, alpha))
lowers("rsub")(lambda call, a, b, alpha: _with_alpha(call, "sub", b, a, alpha))


@lowers("div")
def _divide(call: Call, a: Any, b: Any, rounding: str | None = None) -> Node:
    if rounding is None:
        return _binary(call, "div", a, b)
    a, b = _operands(call, a, b)
    if rounding == "trunc":
        return elementwise("trunc", div(a, b)) if a.dtype in dtypes.FLOATS else elementwise("trunc_div", a, b)
    return elementwise("floor_div", a, b)


_POWERS: dict[float, Callable[[Node], Node]] = {
    1: lambda x: x,
    2: lambda x: mul(x, x),
    3: lambda x: mul(mul(x, x), x),
    0.5: partial(elementwise, "sqrt"),
    -0.5: lambda x: div(1, elementwise("sqrt", x)),
    -1: partial(div, 1),
    -2: lambda x: div(1, mul(x, x)),
}


@lowers("pow")
def _power(call: Call, base: Any, exponent: Any) -> Node:
    a, b = _operands(call, base, exponent)
    return _POWERS[exponent](a) if exponent in _POWERS else elementwise("pow", a, b)


@lowers("round.decimals")
def _round(call: Call, x: Node, decimals: int) -> Node:
    there, back = (mul, div) if decimals >= 0 else (div, mul)
    return back(elementwise("rint", there(widen(x), 10.0 ** abs(decimals))), 10.0 ** abs(decimals))


@lowers("clamp")
def _clamp(call: Call, x: Node, low: Any, high: Any) -> Node:
    for bound, limit in ((low, maximum), (high, minimum)):
        x = x if bound is None else limit(*_operands(call, x, bound, dtype=call.dtype))
    return x


@lowers("where.self")
def _where(call: Call, condition: Node, a: Any, b: Any) -> Node:
    (mask,) = _operands(call, condition, dtype=dtypes.bool_)
    return where(mask, *_operands(call, a, b, dtype=call.dtype))


lowers("masked_fill")(lambda call, x, mask, value: _where(call, mask, value, x))
lowers("abs")(lambda call, x: x if x.dtype == dtypes.bool_ else elementwise("abs", x))
lowers("isnan")(lambda call, x: unequal(x, x))
lowers("gelu")(lambda call, x, approximate: activations.gelu(x, approximate == "tanh"))
lowers("polar")(
    lambda call, size, angle: elementwise(
        "complex", *(mul(size, elementwise(f, angle)) for f in ("cos", "sin"))
    )
)
lowers("complex")(lambda call, *parts: elementwise("complex", *parts))


@lowers("isinf")
def _is_infinite(call: Call, x: Node) -> Node:
    if x.dtype in dtypes.COMPLEX:
        return either(*(_is_infinite(call, elementwise(part, x)) for part in ("real", "imag")))
    return (
        equal(elementwise("abs", widen(x)), math.inf)
        if x.dtype in dtypes.FLOATS
        else typed(False, call.dtype)
    )


@lowers("angle")
def _angle(call: Call, x: Node) -> Node:
    if x.dtype in dtypes.COMPLEX:
        return elementwise("atan2", elementwise("imag", x), elementwise("real", x))
    return where(unequal(x, x), typed(x, call.dtype), where(less(x, 0), typed(math.pi, call.dtype), 0))


@lowers("signbit")
def _signbit(call: Call, x: Node) -> Node:
    return elementwise("signbit", x) if x.dtype in dtypes.FLOATS else less(x, 0)


@lowers("elu")
def _elu(call: Call, x: Node, *factors: Any) -> Node:
    x, alpha, scale, input_scale = _operands(call, x, *factors, dtype=dtypes.widened(call.dtype))
    return mul(where(less(0, x), x, mul(elementwise("expm1", mul(x, input_scale)), alpha)), scale)


_arithmetic("_conj _conj_physical", conjugated)
