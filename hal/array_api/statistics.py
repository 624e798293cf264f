"""Reductions and running totals."""

import functools
from typing import Any

from hal.array_api.conversion import compute
from hal.base import dtypes, sizes
from hal.base.dtypes import DType, as_dtype
from hal.graph import ops
from hal.graph.node import Node
from hal.graph.ops.reductions import identity
from hal.graph.shapes import as_axes, as_axis
from hal.layers.complex_parts import parts
from hal.layers.floats import Axes, average, widen
from hal.lazy.array import Array


def _total_dtype(x: Node, dtype: Any) -> DType:
    if dtype is not None:
        return as_dtype(dtype)
    return (
        x.dtype
        if x.dtype in dtypes.INEXACT
        else dtypes.uint64
        if x.dtype in dtypes.UNSIGNED
        else dtypes.int64
    )


def _total(kind: str, x: Node, axis: Axes, dtype: Any, keepdims: bool) -> Node:
    x = ops.cast(x, _total_dtype(x, dtype))
    return ops.cast(ops.reduce(kind, widen(x), axis, keepdims), x.dtype)


def sum(x: Array, /, axis: Axes = None, dtype: Any = None, *, keepdims: bool = False) -> Array:
    return compute(lambda x: _total("add", x, axis, dtype, keepdims), x)


def prod(x: Array, /, axis: Axes = None, dtype: Any = None, *, keepdims: bool = False) -> Array:
    return compute(lambda x: _total("mul", x, axis, dtype, keepdims), x)


def _running(kind: str, x: Node, axis: int | None, dtype: Any, include_initial: bool) -> Node:
    if axis is None and x.ndim > 1:
        raise ValueError(f"an array of shape {x.shape} needs an axis: only one of 1 dimension doesn't")
    x = ops.cast(x if x.ndim else ops.reshape(x, 1), _total_dtype(x, dtype))
    axis = as_axis(axis or 0, x.ndim)
    totals = ops.cast(ops.scan(kind, widen(x), axis), x.dtype)
    widths = [(int(include_initial and i == axis), 0) for i in range(x.ndim)]
    return ops.pad(totals, widths, identity(kind, x.dtype))


def cumulative_sum(
    x: Array, /, axis: int | None = None, dtype: Any = None, *, include_initial: bool = False
) -> Array:
    return compute(lambda x: _running("add", x, axis, dtype, include_initial), x)


def cumulative_prod(
    x: Array, /, axis: int | None = None, dtype: Any = None, *, include_initial: bool = False
) -> Array:
    return compute(lambda x: _running("mul", x, axis, dtype, include_initial), x)


def _count(x: Node, axis: Axes) -> int:
    return sizes.estimate(sizes.product([x.shape[i] for i in as_axes(axis, x.ndim)]))


def _extreme(kind: str, x: Node, axis: Axes, keepdims: bool) -> Node:
    if not _count(x, axis):
        raise ValueError(f"zero-size array to reduction operation {kind}imum which has no identity")
    return ops.reduce(kind, x, axis, keepdims)


def max(x: Array, /, axis: Axes = None, *, keepdims: bool = False) -> Array:
    return compute(lambda x: _extreme("max", x, axis, keepdims), x)


def min(x: Array, /, axis: Axes = None, *, keepdims: bool = False) -> Array:
    return compute(lambda x: _extreme("min", x, axis, keepdims), x)


def _position(kind: str, x: Node, axis: int | None, keepdims: bool) -> Node:
    if axis is not None:
        return ops.arg_reduce(kind, x, axis, keepdims)
    return ops.reshape(ops.arg_reduce(kind, ops.reshape(x, _count(x, None)), 0), [1] * x.ndim * keepdims)


def argmax(x: Array, /, axis: int | None = None, *, keepdims: bool = False) -> Array:
    return compute(lambda x: _position("max", x, axis, keepdims), x)


def argmin(x: Array, /, axis: int | None = None, *, keepdims: bool = False) -> Array:
    return compute(lambda x: _position("min", x, axis, keepdims), x)


def all(x: Array, /, axis: Axes = None, *, keepdims: bool = False) -> Array:
    return compute(lambda x: ops.reduce("min", ops.cast(x, dtypes.bool_), axis, keepdims), x)


def any(x: Array, /, axis: Axes = None, *, keepdims: bool = False) -> Array:
    return compute(lambda x: ops.reduce("max", ops.cast(x, dtypes.bool_), axis, keepdims), x)


def count_nonzero(x: Array, /, axis: Axes = None, *, keepdims: bool = False) -> Array:
    return compute(lambda x: _total("add", ops.cast(x, dtypes.bool_), axis, None, keepdims), x)


def _inexact(x: Node) -> Node:
    return x if x.dtype in dtypes.INEXACT else ops.cast(x, dtypes.float64)


def mean(x: Array, /, axis: Axes = None, *, keepdims: bool = False) -> Array:
    return compute(lambda x: ops.cast(average(widen(_inexact(x)), axis, keepdims), _inexact(x).dtype), x)


def _spread(x: Node, axis: Axes, correction: float, keepdims: bool, root: bool) -> Node:
    wide = widen(x)
    deviations = ops.elementwise("sub", wide, average(wide, axis, keepdims=True))
    squares = [ops.elementwise("mul", part, part) for part in parts(deviations)]
    variance = average(
        functools.reduce(functools.partial(ops.elementwise, "add"), squares), axis, keepdims, correction
    )
    return ops.cast(ops.elementwise("sqrt", variance) if root else variance, dtypes.real_of(x.dtype))


def var(x: Array, /, axis: Axes = None, *, correction: float = 0.0, keepdims: bool = False) -> Array:
    return compute(lambda x: _spread(_inexact(x), axis, correction, keepdims, root=False), x)


def std(x: Array, /, axis: Axes = None, *, correction: float = 0.0, keepdims: bool = False) -> Array:
    return compute(lambda x: _spread(_inexact(x), axis, correction, keepdims, root=True), x)
