"""Fourier transforms, as products with small matrices of roots of unity."""

import math

from hal.aten.operands import fixed, positions, reshaped
from hal.aten.pointwise import conjugate
from hal.aten.table import Call, lowers
from hal.base import dtypes
from hal.graph import ops
from hal.graph.node import Node
from hal.graph.ops import elementwise
from hal.layers.arithmetic import mul
from hal.layers.axes import narrow

_RADIX = 32  # the longest transform that is one product, unless its length has no smaller factor


def _roots(rows: int, columns: int, period: int, sign: int, dtype: dtypes.DType) -> Node:
    steps = elementwise("mod", mul(positions((rows, columns), 0), positions((rows, columns), 1)), period)
    angle = mul(ops.cast(steps, dtypes.real_of(dtype)), sign * 2 * math.pi / period)
    return elementwise("complex", elementwise("cos", angle), elementwise("sin", angle))


def _transform(x: Node, sign: int) -> Node:
    """Along the last axis, by Cooley and Tukey's factorisation."""
    (length,), lead = fixed(x.shape[-1:]), x.shape[:-1]
    radix = next((n for n in range(min(_RADIX, length), 1, -1) if length % n == 0), length)
    rest = length // radix
    first = ops.matmul(_roots(radix, radix, radix, sign, x.dtype), reshaped(x, (*lead, radix, rest)))
    if rest > 1:
        first = _transform(mul(first, _roots(radix, rest, length, sign, x.dtype)), sign)
    return reshaped(_swapped(first, len(lead)), x.shape)


def _swapped(x: Node, axis: int) -> Node:
    """x with an axis and its last exchanged."""
    return ops.transpose(x, [{axis: x.ndim - 1, x.ndim - 1: axis}.get(i, i) for i in range(x.ndim)])


@lowers("_fft_c2c")
def _complex(call: Call, x: Node, axes: list[int], normalization: int, forward: bool) -> Node:
    """`normalization` is the power of the root of the length that divides the result."""
    for axis in axes:
        x = _swapped(_transform(_swapped(x, axis), -1 if forward else 1), axis)
    count = math.prod(fixed([x.shape[axis] for axis in axes]))
    return mul(x, count ** (-normalization / 2)) if normalization else x


@lowers("_fft_r2c")
def _from_real(call: Call, x: Node, axes: list[int], normalization: int, one_sided: bool) -> Node:
    result = _complex(call, ops.cast(x, call.dtype), axes, normalization, True)
    return narrow(result, axes[-1], 0, call.shape[axes[-1]])


@lowers("_fft_c2r")
def _to_real(call: Call, x: Node, axes: list[int], normalization: int, length: int) -> Node:
    x, last = _complex(call, x, axes[:-1], normalization, False), axes[-1]
    mirrored = conjugate(ops.flip(narrow(x, last, 1, (length - 1) // 2), last))
    whole = ops.concat([narrow(x, last, 0, length // 2 + 1), mirrored], last)
    return elementwise("real", _complex(call, whole, [last], normalization, False))
