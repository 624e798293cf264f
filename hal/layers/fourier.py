"""Fourier transforms of complex nodes, as products with small matrices of roots of unity. None is scaled."""

import math
import operator
from typing import Any

from hal.base import dtypes
from hal.graph import ops
from hal.graph.node import Node
from hal.graph.ops import elementwise
from hal.layers.arithmetic import add, less, mul, sub, within
from hal.layers.axes import along, narrow

_RADIX = 32  # the longest transform that is one product, unless its length has no smaller factor
_LONGEST_PRODUCT = 256


def transform(x: Node, axis: int, inverse: bool = False) -> Node:
    """Along one axis, whose length is not symbolic."""
    return _swapped(_along_last(_swapped(x, axis), 1 if inverse else -1), axis)


def inverse_of_half(x: Node, axis: int, length: int) -> Node:
    """The real signal whose spectrum starts with x, and goes on with its mirrored conjugate."""
    half = length // 2 + 1
    mirrored = along(within(ops.iota(half), 1, (length - 1) // 2), axis, x.ndim)
    x = narrow(x, axis, 0, half)
    widths = [(0, (length - half) * (i == axis)) for i in range(x.ndim)]
    return elementwise("real", transform(ops.pad(ops.where(mirrored, add(x, x), x), widths), axis, True))


def _swapped(x: Node, axis: int) -> Node:
    """x with an axis and its last exchanged."""
    return ops.transpose(x, [{axis: x.ndim - 1, x.ndim - 1: axis}.get(i, i) for i in range(x.ndim)])


def _roots(steps: Node, period: int, sign: int, dtype: dtypes.DType) -> Node:
    angle = mul(
        ops.cast(elementwise("mod", steps, period), dtypes.real_of(dtype)), sign * 2 * math.pi / period
    )
    return elementwise("complex", elementwise("cos", angle), elementwise("sin", angle))


def _along_last(x: Node, sign: int) -> Node:
    """By Cooley and Tukey's factorisation."""
    extent: Any = x.shape[-1]
    length, lead = operator.index(extent), x.shape[:-1]
    radix = next((n for n in range(min(_RADIX, length), 1, -1) if length % n == 0), length)
    if radix > _LONGEST_PRODUCT:
        return _by_convolution(x, length, sign)
    rest, rows = length // radix, ops.iota((radix, 1))
    matrix = _roots(mul(rows, ops.iota(radix)), radix, sign, x.dtype)
    first = ops.matmul(matrix, ops.reshape(x, (*lead, radix, rest)))
    if rest > 1:
        first = _along_last(mul(first, _roots(mul(rows, ops.iota(rest)), length, sign, x.dtype)), sign)
    return ops.reshape(_swapped(first, len(lead)), x.shape)


def _by_convolution(x: Node, length: int, sign: int) -> Node:
    """Bluestein's: jk = (j² + k² - (k - j)²) / 2 makes it a convolution, padded to a power of two."""
    padded = 1 << (2 * length - 1).bit_length()
    own, all_ = ops.iota(length), ops.iota(padded)
    chirp = _roots(mul(own, own), 2 * length, sign, x.dtype)
    distance = ops.where(less(all_, length), all_, sub(padded, all_))
    kernel = _along_last(_roots(mul(distance, distance), 2 * length, -sign, x.dtype), -1)
    signal = _along_last(ops.pad(mul(x, chirp), [*[(0, 0)] * (x.ndim - 1), (0, padded - length)]), -1)
    return mul(narrow(_along_last(mul(signal, kernel), 1), -1, 0, length), mul(chirp, 1 / padded))
