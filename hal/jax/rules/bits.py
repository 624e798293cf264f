"""Primitives that work on the bits of numbers."""

import math

import ml_dtypes

from hal.base import dtypes
from hal.graph import ops
from hal.graph.node import Node
from hal.graph.ops import elementwise
from hal.jax.lowering import Equation, Rule
from hal.layers.arithmetic import add, both, either, equal, less, mul
from hal.layers.floats import widen


def _width(x: Node) -> int:
    return 8 * x.dtype.itemsize


def _unsigned(x: Node) -> Node:
    return ops.bitcast(x, dtypes.unsigned_of(x.dtype))


def _signed(x: Node) -> Node:
    return ops.bitcast(x, dtypes.signed_of(x.dtype))


def _logical_shift(name: str) -> Rule:
    return lambda e, x, count: ops.bitcast(elementwise(name, _unsigned(x), _unsigned(count)), x.dtype)


def _arithmetic_shift(e: Equation, x: Node, count: Node) -> Node:
    count = elementwise("min", _unsigned(count), _width(x) - 1)
    return ops.bitcast(elementwise("shr", _signed(x), _signed(count)), x.dtype)


def _ones(x: Node) -> Node:
    """The number of set bits, summed in fields that double in width."""
    for span in (1 << i for i in range(_width(x).bit_length() - 1)):
        mask = (2 ** _width(x) - 1) // (2**span + 1)
        x = add(both(x, mask), both(elementwise("shr", x, span), mask))
    return x


def _leading_zeros(e: Equation, x: Node) -> Node:
    smeared = _unsigned(x)
    for i in range(_width(x).bit_length() - 1):
        smeared = either(smeared, elementwise("shr", smeared, 1 << i))
    return ops.bitcast(_ones(elementwise("not", smeared)), x.dtype)


def _bitcast(e: Equation, x: Node) -> Node:
    """Between widths, the narrow side has one more axis, with the low bits first."""
    if x.dtype.itemsize == e.dtype.itemsize:
        return x if x.dtype == e.dtype else ops.bitcast(x, e.dtype)
    narrow, wide = sorted(map(dtypes.unsigned_of, (x.dtype, e.dtype)), key=lambda dtype: dtype.itemsize)
    shifts = mul(ops.iota(wide.itemsize // narrow.itemsize, 0, wide), 8 * narrow.itemsize)
    if x.dtype.itemsize == wide.itemsize:
        bits = ops.cast(elementwise("shr", ops.reshape(_unsigned(x), (*x.shape, 1)), shifts), narrow)
    else:
        bits = ops.reduce("add", elementwise("shl", ops.cast(_unsigned(x), wide), shifts), -1)
    return ops.bitcast(bits, e.dtype)


def _reduce_precision(e: Equation, given: Node) -> Node:
    """Rounds to nearest even. With a shorter exponent, what would be subnormal becomes 0."""
    own, x = ml_dtypes.finfo(given.dtype), widen(given)  # type: ignore[no-untyped-call]
    exponent_bits, mantissa_bits = e.params["exponent_bits"], e.params["mantissa_bits"]
    if mantissa_bits < own.nmant:
        dropped, bits = (52 if x.dtype == dtypes.float64 else 23) - mantissa_bits, _unsigned(x)
        bits = add(bits, add(both(elementwise("shr", bits, dropped), 1), (1 << dropped - 1) - 1))
        x = ops.where(equal(x, x), ops.bitcast(both(bits, 2 ** _width(x) - (1 << dropped)), x.dtype), x)
    if exponent_bits < own.nexp:
        size, bias = elementwise("abs", x), 2 ** (exponent_bits - 1) - 1
        size = ops.where(elementwise("le", 2.0 ** (bias + 1), size), math.inf, size)
        x = elementwise("copysign", ops.where(less(size, 2.0 ** (1 - bias)), 0, size), x)
    return ops.cast(x, given.dtype)


def total_order(x: Node) -> Node:
    """Integers that compare as the floats do, with -0 below 0, and NaNs outside the infinities."""
    if x.dtype not in dtypes.FLOATS:
        return x
    bits = _signed(x)
    return ops.where(less(bits, 0), elementwise("xor", bits, dtypes.extremes(bits.dtype)[1]), bits)


def _in_total_order(name: str) -> Rule:
    return lambda e, a, b: elementwise(name, total_order(a), total_order(b))


RULES: dict[str, Rule] = {
    "bitcast_convert_type": _bitcast,
    "clz": _leading_zeros,
    "eq_to": _in_total_order("eq"),
    "le_to": _in_total_order("le"),
    "lt_to": _in_total_order("lt"),
    "population_count": lambda e, x: ops.bitcast(_ones(_unsigned(x)), x.dtype),
    "reduce_precision": _reduce_precision,
    "shift_left": _logical_shift("shl"),
    "shift_right_arithmetic": _arithmetic_shift,
    "shift_right_logical": _logical_shift("shr"),
}
