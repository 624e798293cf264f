"""Functions of each element by itself."""

import math
from collections.abc import Callable
from typing import Any

from hal.array_api.conversion import as_arrays, asarray, compute
from hal.array_api.creation import zeros_like
from hal.base import dtypes
from hal.graph import ops
from hal.graph.node import Node
from hal.layers.complex_parts import conjugated, parts
from hal.lazy.array import Array, elementwise, from_node, node_of, promoted

Unary = Callable[[Any], Array]
Binary = Callable[[Any, Any], Array]


def _unary(name: str) -> Unary:
    def function(x: Any, /) -> Array:
        return elementwise(name, x)

    return function


def _binary(name: str, swap: bool = False) -> Binary:
    def function(x1: Any, x2: Any, /) -> Array:
        return elementwise(name, x2, x1) if swap else elementwise(name, x1, x2)

    return function


def _rounding(name: str) -> Unary:
    def function(x: Any, /) -> Array:
        return compute(lambda x: ops.elementwise(name, x) if x.dtype in dtypes.INEXACT else x, x)

    return function


def _logical(name: str) -> Binary:
    def function(x1: Any, x2: Any, /) -> Array:
        return elementwise(name, *(asarray(x, dtypes.bool_) for x in as_arrays(x1, x2)))

    return function


sin, cos, tan, asin, acos, atan = map(_unary, ["sin", "cos", "tan", "asin", "acos", "atan"])
sinh, cosh, tanh, asinh, acosh, atanh = map(_unary, ["sinh", "cosh", "tanh", "asinh", "acosh", "atanh"])
exp, expm1, log, log1p, log2, log10 = map(_unary, ["exp", "expm1", "log", "log1p", "log2", "log10"])
sqrt, negative, sign, signbit, bitwise_invert = map(_unary, ["sqrt", "neg", "sign", "signbit", "not"])
ceil, floor, trunc, round = map(_rounding, ["ceil", "floor", "trunc", "rint"])
add, subtract, multiply, divide, pow = map(_binary, ["add", "sub", "mul", "div", "pow"])
floor_divide, remainder, maximum, minimum = map(_binary, ["floor_div", "mod", "max", "min"])
atan2, hypot, logaddexp = map(_binary, ["atan2", "hypot", "logaddexp"])
copysign, nextafter = map(_binary, ["copysign", "nextafter"])
bitwise_and, bitwise_or, bitwise_xor = map(_binary, ["and", "or", "xor"])
bitwise_left_shift, bitwise_right_shift = map(_binary, ["shl", "shr"])
equal, not_equal, less, less_equal = map(_binary, ["eq", "ne", "lt", "le"])
greater, greater_equal = _binary("lt", swap=True), _binary("le", swap=True)
logical_and, logical_or, logical_xor = map(_logical, ["and", "or", "xor"])


def logical_not(x: Any, /) -> Array:
    return compute(lambda x: ops.elementwise("not", ops.cast(x, dtypes.bool_)), x)


def abs(x: Any, /) -> Array:
    return asarray(x).__abs__()


def positive(x: Any, /) -> Array:
    return +asarray(x)


def _as_number(x: Node) -> Node:
    return ops.cast(x, dtypes.int8) if x.dtype == dtypes.bool_ else x


def square(x: Any, /) -> Array:
    return compute(lambda x: ops.elementwise("mul", _as_number(x), _as_number(x)), x)


def reciprocal(x: Any, /) -> Array:
    def build(x: Node) -> Node:
        return ops.elementwise("div" if x.dtype in dtypes.INEXACT else "trunc_div", 1, _as_number(x))

    return compute(build, x)


def real(x: Any, /) -> Array:
    x = asarray(x)
    return elementwise("real", x) if x.dtype in dtypes.COMPLEX else x[...]


def imag(x: Any, /) -> Array:
    x = asarray(x)
    return elementwise("imag", x) if x.dtype in dtypes.COMPLEX else zeros_like(x)


def conj(x: Any, /) -> Array:
    return compute(lambda x: conjugated(_as_number(x)), x)


def isnan(x: Any, /) -> Array:
    return compute(lambda x: ops.elementwise("ne", x, x), x)


def _against_infinity(x: Node, comparison: str, join: str) -> Node:
    if x.dtype not in dtypes.INEXACT:
        return ops.const(comparison == "lt", dtypes.bool_, x.shape)
    wide = ops.cast(x, dtypes.widened(x.dtype))  # not every float8 has an infinity
    answers = [ops.elementwise(comparison, ops.elementwise("abs", part), math.inf) for part in parts(wide)]
    return ops.elementwise(join, *answers) if len(answers) > 1 else answers[0]


def isinf(x: Any, /) -> Array:
    return compute(lambda x: _against_infinity(x, "eq", "or"), x)


def isfinite(x: Any, /) -> Array:
    return compute(lambda x: _against_infinity(x, "lt", "and"), x)


def clip(x: Any, /, min: Any = None, max: Any = None) -> Array:
    x = asarray(x)
    if x.dtype in dtypes.INTEGERS:  # a bound that the dtype can't reach clips nothing
        lowest, highest = dtypes.extremes(x.dtype)
        min = None if isinstance(min, int) and min < lowest else min
        max = None if isinstance(max, int) and max > highest else max
    bounds = {name: bound for name, bound in (("max", min), ("min", max)) if bound is not None}
    if not bounds:
        return positive(x)
    (result, *limits), device = promoted(x, *bounds.values())
    for name, limit in zip(bounds, limits):
        result = ops.elementwise(name, result, limit)
    return from_node(result, device)


def where(condition: Any, x1: Any, x2: Any, /) -> Array:
    given = [x for x in (x1, x2) if isinstance(x, Array)]
    chooser = as_arrays(condition, *given)[0]
    choices = [
        x if isinstance(x, (Array, int, float, complex)) else as_arrays(x, chooser)[0] for x in (x1, x2)
    ]
    return from_node(
        ops.where(ops.cast(node_of(chooser), dtypes.bool_), *promoted(*choices)[0]), chooser.device
    )
