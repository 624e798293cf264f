"""Fourier transforms."""

import math

from hal.aten.operands import fixed
from hal.aten.table import Call, lowers
from hal.graph import ops
from hal.graph.node import Node
from hal.layers import fourier
from hal.layers.arithmetic import mul
from hal.layers.axes import narrow


def _scaled(x: Node, axes: list[int], normalization: int) -> Node:
    """`normalization` is the power of the root of the length that divides the result."""
    count = math.prod(fixed([x.shape[axis] for axis in axes]))
    return mul(x, count ** (-normalization / 2)) if normalization else x


@lowers("_fft_c2c")
def _complex(call: Call, x: Node, axes: list[int], normalization: int, forward: bool) -> Node:
    fixed([x.shape[axis] for axis in axes])
    for axis in axes:
        x = fourier.transform(x, axis, not forward)
    return _scaled(x, axes, normalization)


@lowers("_fft_r2c")
def _from_real(call: Call, x: Node, axes: list[int], normalization: int, one_sided: bool) -> Node:
    result = _complex(call, ops.cast(x, call.dtype), axes, normalization, True)
    return narrow(result, axes[-1], 0, call.shape[axes[-1]])


@lowers("_fft_c2r")
def _to_real(call: Call, x: Node, axes: list[int], normalization: int, length: int) -> Node:
    x, last = _complex(call, x, axes[:-1], normalization, False), axes[-1]
    return _scaled(fourier.inverse_of_half(x, last, *fixed([length])), [last], normalization)
