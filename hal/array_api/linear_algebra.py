"""Products of matrices and tensors."""

from typing import Any

import numpy as np

from hal.array_api.conversion import as_arrays, asarray, compute
from hal.array_api.manipulation import moveaxis
from hal.graph import ops
from hal.graph.node import Node
from hal.graph.shapes import as_axes
from hal.layers.complex_parts import conjugated
from hal.layers.einsum import einsum as contracted
from hal.lazy.array import Array, apply


def matmul(x1: Array, x2: Array, /, *, dtype: Any = None) -> Array:
    """With `dtype`, the operands are cast to it as they are read: int8 can sum into int32, for example."""
    if dtype is None:
        return compute(ops.matmul, x1, x2)
    return apply(lambda a, b: ops.matmul(ops.cast(a, dtype), ops.cast(b, dtype)), *as_arrays(x1, x2))


def matrix_transpose(x: Array, /) -> Array:
    return asarray(x).mT


def tensordot(x1: Array, x2: Array, /, axes: Any = 2) -> Array:
    def build(a: Node, b: Node) -> Node:
        left, right = (range(-axes, 0), range(axes)) if isinstance(axes, (int, np.integer)) else axes
        left, right = as_axes(left, a.ndim), as_axes(right, b.ndim)
        if [a.shape[i] for i in left] != [b.shape[i] for i in right]:
            raise ValueError(f"shape-mismatch for sum: axes {left} of {a.shape} and {right} of {b.shape}")
        paired = dict(zip(right, left))
        labels = [paired.get(i, a.ndim + i) for i in range(b.ndim)]
        kept = [label for label in (*range(a.ndim), *labels) if label not in left]
        return ops.contract(a, range(a.ndim), b, labels, kept)

    return compute(build, x1, x2)


def vecdot(x1: Array, x2: Array, /, *, axis: int = -1) -> Array:
    def build(a: Node, b: Node) -> Node:
        if a.shape[-1] != b.shape[-1]:
            raise ValueError(f"vecdot needs vectors of one length, not {a.shape[-1]} and {b.shape[-1]}")
        kept = range(-max(a.ndim, b.ndim), -1)
        return ops.contract(conjugated(a), range(-a.ndim, 0), b, range(-b.ndim, 0), kept)

    return compute(build, *(moveaxis(x, axis, -1) for x in as_arrays(x1, x2)))


def einsum(subscripts: str, /, *operands: Array) -> Array:
    """NumPy's einsum, as a new array. The operands are contracted from left to right."""
    return compute(lambda *nodes: contracted(subscripts, nodes), *operands)
