"""Random numbers, as pure functions of a key: a 0-d uint64 node.

Make the key a run-time value, such as `Graph.scalar` or an input, so that a new seed needs no compile. A key
always gives the same numbers, on every device, so each draw needs its own: see `derive`.
"""

import math
from typing import Any

import ml_dtypes

from hal.base import dtypes
from hal.base.dtypes import DType, as_dtype, uint64
from hal.graph.node import Node
from hal.graph.ops import cast, const, elementwise, random_bits
from hal.graph.ops.pointwise import Operand, as_node
from hal.graph.ops.random import encrypt, halves


def derive(key: Node, number: Operand) -> Node:
    """An independent key for each integer `number`."""
    # Counting down from the top keeps clear of the positions that `random_bits` encrypts.
    return encrypt(key, elementwise("not", cast(as_node(number, uint64), uint64)))


def uniform(key: Node, shape: Any, dtype: Any = dtypes.float32) -> Node:
    """Evenly spaced floats from 0 up to, and never at, 1."""
    dtype = _float(dtype)
    bits = random_bits(key, shape)
    return cast(_fraction(bits if dtype == dtypes.float64 else halves(bits)[0], dtype), dtype)


def normal(key: Node, shape: Any, dtype: Any = dtypes.float32) -> Node:
    """Standard normal floats, by the Box-Muller transform. Devices may differ in the last bits."""
    dtype = _float(dtype)
    wide, bits = dtypes.widened(dtype), random_bits(key, shape)
    first, second = (bits, random_bits(derive(key, 0), shape)) if wide == dtypes.float64 else halves(bits)
    # All the bits count near 0, which makes the tails long, and the half keeps the logarithm finite.
    tail = elementwise("mul", elementwise("add", cast(first, wide), 0.5), 2.0 ** (-8 * wide.itemsize))
    radius = elementwise("sqrt", elementwise("mul", elementwise("log", tail), -2))
    angle = elementwise("mul", _fraction(second, wide), 2 * math.pi)
    return cast(elementwise("mul", radius, elementwise("cos", angle)), dtype)


def bernoulli(key: Node, shape: Any, probability: Operand) -> Node:
    """Bools that are true with `probability`, a number or a float array that broadcasts to `shape`."""
    chance = as_node(probability, dtypes.float32)
    wide = dtypes.widened(_float(chance.dtype))
    return elementwise("lt", uniform(key, shape, wide), cast(chance, wide))


def integers(key: Node, shape: Any, low: Operand, high: Operand, dtype: Any = dtypes.int64) -> Node:
    """Integers from `low` up to, and never at, `high`. The bounds are ints, sizes or integer arrays."""
    if isinstance(low, int) and isinstance(high, int):
        if low >= high:
            raise ValueError(f"low must be less than high, and they are {low} and {high}")
        short = high - low <= 2**32
    else:
        short = False
    start = _wrapped(low)
    last = elementwise("sub", elementwise("sub", _wrapped(high), start), 1)

    def scaled(bits: Node) -> tuple[Node, Node]:
        """The two words of bits * (last + 1), whose second factor may be 2**64."""
        upper, lower = _wide_product(bits, last)
        lower = elementwise("add", lower, bits)
        return _carried(upper, lower, bits), lower

    # A fraction of 64 bits times a short range, or one of 128 bits times any, is even to 1 part in 2**32.
    offset, rest = scaled(random_bits(key, shape))
    if not short:
        more, _ = scaled(random_bits(derive(key, 0), shape))
        offset = _carried(offset, elementwise("add", rest, more), more)
    return cast(elementwise("add", start, offset), dtype)


def _float(given: Any) -> DType:
    dtype = as_dtype(given)
    if dtype not in dtypes.FLOATS:
        raise TypeError(f"expected a real floating dtype, not {dtype}")
    return dtype


def _fraction(bits: Node, dtype: DType) -> Node:
    """As many leading bits as `dtype` holds, as a fraction of its widened dtype."""
    digits = ml_dtypes.finfo(dtype).nmant + 1  # type: ignore[no-untyped-call]
    leading = cast(elementwise("shr", bits, 8 * bits.dtype.itemsize - digits), dtypes.signed_of(bits.dtype))
    return elementwise("mul", cast(leading, dtypes.widened(dtype)), 2.0**-digits)


def _wrapped(bound: Operand) -> Node:
    return (
        const(bound % 2**64, uint64) if isinstance(bound, int) else cast(as_node(bound, dtypes.int64), uint64)
    )


def _carried(upper: Node, total: Node, term: Node) -> Node:
    """`upper`, plus 1 where the sum `total` wrapped as `term` was added to it."""
    return elementwise("add", upper, cast(elementwise("lt", total, term), uint64))


def _wide_product(a: Node, b: Node) -> tuple[Node, Node]:
    """The high and the low word of a product of uint64s."""
    (a0, a1), (b0, b1) = ([cast(half, uint64) for half in halves(x)] for x in (a, b))
    first = elementwise("add", elementwise("mul", a1, b0), elementwise("shr", elementwise("mul", a0, b0), 32))
    second = elementwise("add", elementwise("mul", a0, b1), elementwise("and", first, 2**32 - 1))
    carries = elementwise("add", elementwise("shr", first, 32), elementwise("shr", second, 32))
    return elementwise("add", elementwise("mul", a1, b1), carries), elementwise("mul", a, b)
