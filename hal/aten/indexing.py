"""Reads and writes at positions that are data."""

from typing import Any

from hal.aten.operands import (
    Number,
    axis_of,
    maximum,
    minimum,
    positions,
    relabelled,
    reshaped,
    typed,
    unequal,
    with_axis,
)
from hal.aten.table import Call, lowers
from hal.base import dtypes, sizes
from hal.base.sizes import Shape, Size
from hal.graph import ops
from hal.graph.node import Node
from hal.graph.ops.reductions import identity
from hal.graph.shapes import broadcast_shapes
from hal.layers.arithmetic import add, div, equal, less, mul, sub, within
from hal.layers.axes import along, narrow
from hal.layers.floats import widen
from hal.layers.sorting import bisect

_COMBINATIONS = {
    "sum": "add",
    "add": "add",
    "mean": "add",
    "prod": "mul",
    "multiply": "mul",
    "amax": "max",
    "amin": "min",
}


def _unsigned(index: Node, extent: Size) -> Node:
    """Most operators refuse a negative index."""
    index = ops.cast(index, dtypes.int64)
    return ops.where(less(index, 0), extent, index)


@lowers("index_select")
def _index_select(call: Call, x: Node, dim: int, index: Node) -> Node:
    x = with_axis(x)
    return ops.take(x, _unsigned(index, x.shape[dim]), dim)


lowers("embedding")(lambda call, weight, index, *_: _index_select(call, weight, 0, index))


def _along(x: Node, dim: int, index: Node) -> list[Node | int]:
    """`index` along one axis. Along the others it may be shorter than x."""
    axis = axis_of(dim, x.ndim)
    return [
        _unsigned(index, n) if i == axis else i if n == m else positions(index.shape, i)
        for i, (n, m) in enumerate(zip(x.shape, index.shape, strict=True))
    ]


@lowers("gather")
def _gather(call: Call, x: Node, dim: int, index: Node, sparse_grad: bool) -> Node:
    x, index = with_axis(x), with_axis(index)
    return ops.gather(x, _along(x, dim, index), index.shape)


@lowers("scatter scatter_reduce")
def _scatter(
    call: Call, x: Node, dim: int, index: Node, source: Any, how: str = "", with_own: bool = True
) -> Node:
    if 0 in index.shape:
        return x
    x, index, source = with_axis(x), with_axis(index), typed(source, x.dtype)
    at, combine = _along(x, dim, index), _COMBINATIONS[how] if how else "set"
    updates = (
        ops.slice(source, [0] * x.ndim, index.shape) if source.shape else ops.broadcast(source, index.shape)
    )
    if not with_own:
        x = ops.scatter(x, at, ops.const(identity(combine, x.dtype), x.dtype, index.shape))
    result = _scattered(x, at, updates, combine)
    if how != "mean":
        return result
    counts = ops.scatter(
        ops.const(with_own, dtypes.int32, x.shape), at, ops.const(1, dtypes.int32, index.shape), "add"
    )
    divisor = ops.cast(maximum(counts, 1), result.dtype)
    return ops.elementwise("div" if x.dtype in dtypes.INEXACT else "floor_div", result, divisor)


def _scattered(x: Node, at: list[Node | int], updates: Node, combine: str) -> Node:
    """Narrow floats accumulate in float32."""
    return (
        ops.scatter(x, at, updates)
        if combine == "set"
        else ops.scatter(widen(x), at, widen(updates), combine)
    )


lowers("scatter_add")(lambda call, x, dim, index, source: _scatter(call, x, dim, index, source, "add"))


def _is_mask(index: Node | None) -> bool:
    return index is not None and index.dtype in (dtypes.bool_, dtypes.uint8)


def _advanced(x: Node, indices: list[Node | None]) -> tuple[list[Node | int], Shape]:
    """The positions that `x[indices]` reads, and its shape."""
    if any(map(_is_mask, indices)):
        raise NotImplementedError("the number of elements that a mask selects depends on its values")
    given = {i: index for i, index in enumerate(indices) if index is not None}
    common = broadcast_shapes(*(index.shape for index in given.values()))
    first = min(given) if max(given) - min(given) == len(given) - 1 else 0
    others = [i for i in range(x.ndim) if i not in given]
    shape = (*(x.shape[i] for i in others[:first]), *common, *(x.shape[i] for i in others[first:]))
    ones = (1,) * (len(others) - first)
    places = {i: j if j < first else j + len(common) for j, i in enumerate(others)}
    return [
        reshaped(given[i], given[i].shape + ones) if i in given else places[i] for i in range(x.ndim)
    ], shape


lowers("index.Tensor")(lambda call, x, indices: ops.gather(x, *_advanced(x, indices)))
lowers("_unsafe_index")(lambda call, x, indices: ops.gather(x, *_advanced(x, indices), mode="clip"))


@lowers("index_put _unsafe_index_put _index_put_impl")
def _index_put(
    call: Call, x: Node, indices: list[Node | None], given: Any, accumulate: bool, *_: bool
) -> Node:
    values, (*before, last) = typed(given, x.dtype), indices
    if last is not None and _is_mask(last) and set(before) <= {None} and sizes.product(values.shape) == 1:
        mask = reshaped(ops.cast(last, dtypes.bool_), last.shape + (1,) * (x.ndim - len(before) - last.ndim))
        value = reshaped(values, ())
        return ops.where(relabelled(mask, x.shape), add(x, value) if accumulate else value, x)
    at, shape = _advanced(x, indices)
    values = reshaped(values, values.shape[max(values.ndim - len(shape), 0) :])
    return _scattered(x, at, ops.broadcast(relabelled(values, shape), shape), "add" if accumulate else "set")


def _ranks(mask: Node) -> Node:
    """For each true element in C order, how many come before it."""
    return sub(ops.scan("add", ops.cast(ops.reshape(mask, -1), dtypes.int64), 0), 1)


@lowers("masked_scatter")
def _masked_scatter(call: Call, x: Node, mask: Node, source: Node) -> Node:
    if 0 in source.shape:
        source = ops.const(0, x.dtype, (1,))
    mask = ops.broadcast(relabelled(mask, call.shape), call.shape)
    place = ops.where(mask, reshaped(_ranks(mask), call.shape), 0)
    return ops.where(mask, ops.take(ops.reshape(source, -1), place), x)


def count_nonzero(x: Node) -> Node:
    return ops.reduce("add", ops.cast(ops.cast(x, dtypes.bool_), dtypes.int64))


@lowers("nonzero")
def _nonzero(call: Call, x: Node) -> Node:
    """Its caller has counted them."""
    mask, count = ops.reshape(ops.cast(x, dtypes.bool_), -1), call.shape[0]
    place = ops.where(mask, _ranks(mask), count)
    flat = ops.scatter(ops.const(0, dtypes.int64, (count,)), [place], ops.iota(mask.shape), mode="fill")
    columns = (
        ops.elementwise("mod", ops.elementwise("floor_div", reshaped(flat, (count, 1)), stride), n)
        for n, stride in zip(x.shape, sizes.dense_strides(x.shape))
    )
    return ops.concat(list(columns), 1)


def _bags(index: Node, offsets: Node) -> Node:
    """The bag that each index is in."""
    ones = ops.const(1, dtypes.int64, offsets.shape)
    starts = ops.scatter(ops.const(0, dtypes.int64, index.shape), [offsets], ones, "add", "fill")
    return sub(ops.scan("add", starts, 0), 1)


@lowers("_embedding_bag _embedding_bag_forward_only")
def _embedding_bag(
    call: Call,
    weight: Node,
    index: Node,
    offsets: Node,
    by_frequency: bool,
    mode: int,
    sparse: bool,
    scales: Node | None,
    with_end: bool,
    padding: int,
) -> list[Node | None]:
    """The result; each index's bag; each bag's size; and the row that gave each maximum."""
    bag = _bags(index, offsets)
    counted = ops.where(equal(index, padding), offsets.shape[0], bag)
    at: list[Node | int] = [reshaped(counted, (*index.shape, 1)), 1]
    rows = widen(_index_select(call, weight, 0, index))
    if scales is not None:
        rows = mul(rows, reshaped(widen(scales), (*index.shape, 1)))
    counts = ops.const(0, dtypes.int64, offsets.shape)
    counts = ops.scatter(counts, [counted], ops.const(1, dtypes.int64, index.shape), "add", "fill")
    size = ops.slice(reshaped(counts, (*counts.shape, 1)), (0, 0), (call.shape[0], 1))
    kind, winners = "max" if mode == 2 else "add", None
    total = ops.scatter(ops.const(identity(kind, rows.dtype), rows.dtype, call.shape), at, rows, kind, "fill")
    if mode == 1:
        total = div(total, ops.cast(maximum(size, 1), total.dtype))
    elif mode == 2:
        wins = equal(rows, ops.gather(total, at, rows.shape, "clip"))
        place = ops.where(wins, positions(rows.shape, 0), index.shape[0])
        first = ops.scatter(ops.const(2**62, dtypes.int64, call.shape), at, place, "min", "fill")
        total, winners = ops.where(unequal(size, 0), total, 0), ops.take(index, first, mode="fill")
    extras = [spec.shape if spec else () for spec in call.results[1:3]]
    return [total, *(_to_length(x, shape) for x, shape in zip((bag, counts), extras)), winners]


@lowers("_embedding_bag_backward")
def _embedding_bag_gradient(call: Call, grad: Node, index: Node, offsets: Node, *others: Any) -> Node:
    _, counts, winners, rows, by_frequency, mode, sparse, scales, padding = others
    if by_frequency or sparse:
        raise NotImplementedError("hal's gradients are dense, and not scaled by frequency")
    grad, bag = widen(grad), _bags(index, offsets)
    zeros = ops.const(0, grad.dtype, call.shape)
    size = reshaped(narrow(counts, 0, 0, grad.shape[0]), (grad.shape[0], 1)) if mode else None
    if mode == 2 and size is not None:
        return ops.scatter(zeros, [winners, 1], ops.where(equal(size, 0), 0, grad), "add", "fill")
    shares = grad if size is None else div(grad, ops.cast(maximum(size, 1), grad.dtype))
    shares = ops.take(shares, bag, mode="fill")
    if scales is not None:
        shares = mul(shares, along(widen(scales), 0, 2))
    index = ops.where(equal(index, padding), rows, index)
    return ops.scatter(zeros, [along(index, 0, 2), 1], shares, "add", "fill")


@lowers("histc")
def _histogram(call: Call, x: Node, bins: int, low: Any, high: Any) -> Node:
    if low == high or isinstance(low, Number) or isinstance(high, Number):
        raise NotImplementedError("hal takes a histogram's range only if it is given and fixed")
    if x.dtype in dtypes.NARROW_FLOATS:
        raise NotImplementedError("PyTorch rounds the positions of narrow floats in a histogram")
    x = ops.reshape(x if x.dtype in dtypes.FLOATS else ops.cast(x, dtypes.float64), -1)
    place = minimum(ops.cast(div(mul(sub(x, low), bins), high - low), dtypes.int64), bins - 1)
    place, ones = ops.where(within(x, low, high), place, bins), ops.const(1, dtypes.int64, x.shape)
    return ops.scatter(ops.const(0, dtypes.int64, call.shape), [place], ones, "add", "fill")


def _to_length(x: Node, shape: Shape) -> Node:
    """Devices differ in how much of an auxiliary result they give."""
    return ops.pad(x, [(0, shape[0] - x.shape[0])])


@lowers("searchsorted.Tensor")
def _searchsorted(
    call: Call, edges: Node, x: Node, short: bool, right: bool, side: str | None, order: Any
) -> Node:
    if not isinstance(edges.shape[-1], int) or order is not None or edges.dtype != x.dtype:
        raise NotImplementedError("hal searches a fixed number of sorted edges of the values' dtype")
    return bisect(edges, x, right or side == "right")
