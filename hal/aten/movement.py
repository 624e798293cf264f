"""Views, copies and rearrangements. A node has no strides, so a view and a copy of it are the same."""

import itertools
from collections.abc import Iterator
from typing import Any

from hal.aten.layouts import Layout, read
from hal.aten.operands import axis_of, fixed, relabelled, replaced, reshaped, typed
from hal.aten.table import Call, lowers
from hal.base import dtypes, sizes
from hal.base.sizes import Shape, Size
from hal.graph import ops
from hal.graph.node import Node
from hal.layers.arithmetic import mul, sub
from hal.layers.axes import along, narrow, tile
from hal.layers.floats import widen
from hal.layers.padding import folded


@lowers("alias detach clone lift_fresh lift_fresh_copy _to_copy prims::convert_element_type")
def _same(call: Call, x: Node, *options: Any) -> Node:
    return converted(x, call.dtype)


def converted(x: Node, dtype: dtypes.DType) -> Node:
    """PyTorch's cast: a float becomes a short integer by way of a long one, so -1.0 is 255 in uint8."""
    wraps = x.dtype in dtypes.FLOATS and dtype in dtypes.INTEGERS and dtype.itemsize < 4
    return ops.cast(ops.cast(x, dtypes.int32) if wraps else x, dtype)


@lowers("copy.default")
def _copy(call: Call, x: Node, source: Any, non_blocking: bool) -> Node:
    return _spread(
        converted(source, call.dtype) if isinstance(source, Node) else typed(source, call.dtype), x.shape
    )


def _spread(x: Node, shape: Shape) -> Node:
    return ops.broadcast(relabelled(x, shape), shape)


lowers("view.default _unsafe_view _reshape_alias squeeze unsqueeze")(
    lambda call, x, *_: reshaped(x, call.shape)
)
lowers("expand")(lambda call, x, *_: _spread(x, call.shape))
lowers("permute")(lambda call, x, dims: ops.transpose(x, dims))
lowers("t")(lambda call, x: ops.transpose(x, range(x.ndim)[::-1]))
lowers("flip")(lambda call, x, dims: ops.flip(x, dims) if x.shape else x)


@lowers("transpose.int")
def _transpose(call: Call, x: Node, first: int, second: int) -> Node:
    a, b = axis_of(first, x.ndim), axis_of(second, x.ndim)
    return ops.transpose(x, [{a: b, b: a}.get(i, i) for i in range(x.ndim)])


@lowers("prims::broadcast_in_dim")
def _broadcast_in_dim(call: Call, x: Node, shape: Shape, dims: list[int]) -> Node:
    extents = dict(zip(dims, x.shape))
    return _spread(reshaped(x, [extents.get(i, 1) for i in range(len(shape))]), call.shape)


def _as_real(x: Node) -> Node:
    return ops.concat([reshaped(ops.elementwise(part, x), (*x.shape, 1)) for part in ("real", "imag")], -1)


def _as_complex(x: Node) -> Node:
    return ops.elementwise("complex", *(narrow(x, x.ndim - 1, i, 1) for i in range(2)))


def reinterpreted(x: Node, dtype: dtypes.DType) -> Node:
    """The same little-endian bytes in C order, as elements of `dtype`. Zeros fill up the last one."""
    if x.dtype == dtype:
        return x
    if x.dtype in dtypes.COMPLEX or x.dtype == dtypes.bool_:
        return reinterpreted(ops.cast(x, dtypes.uint8) if x.dtype == dtypes.bool_ else _as_real(x), dtype)
    if dtype in dtypes.COMPLEX:
        return _as_complex(_in_rows(reinterpreted(x, dtypes.real_of(dtype)), 2))
    words, word = ops.bitcast(x, dtypes.unsigned_of(x.dtype)), dtypes.unsigned_of(dtype)
    if word.itemsize < x.dtype.itemsize:
        shifts = mul(ops.iota(x.dtype.itemsize // word.itemsize, 0, words.dtype), 8 * word.itemsize)
        words = ops.cast(ops.elementwise("shr", _in_rows(words, 1), shifts), word)
    elif word.itemsize > x.dtype.itemsize:
        parts = ops.cast(_in_rows(words, word.itemsize // x.dtype.itemsize), word)
        shifts = mul(ops.iota(parts.shape[1], 0, word), 8 * x.dtype.itemsize)
        words = ops.reduce("add", ops.elementwise("shl", parts, shifts), 1)
    return ops.cast(words, dtype) if dtype == dtypes.bool_ else ops.bitcast(words, dtype)


def _in_rows(x: Node, length: int) -> Node:
    count = sizes.product(x.shape)
    rows = sizes.ceil_div(count, length)
    return reshaped(ops.pad(reshaped(x, [count]), [(0, rows * length - count)]), (rows, length))


lowers("view.dtype")(lambda call, x, dtype: reshaped(reinterpreted(x, call.dtype), call.shape))
lowers("view_as_real")(lambda call, x: _as_real(x))
lowers("view_as_complex")(lambda call, x: _as_complex(x))


def _from_start(index: Size | None, extent: Size) -> Size:
    """PyTorch guards the sign of a symbolic index, so its example's holds."""
    if index is None or sizes.estimate(index) >= 0:
        return index or 0
    return sizes.maximum(index + extent, 0)


@lowers("slice.Tensor")
def _slice(call: Call, x: Node, dim: int, start: Size | None, end: Size | None, step: int) -> Node:
    axis = axis_of(dim, x.ndim)
    return narrow(x, axis, _from_start(start, x.shape[axis]), call.shape[axis], *fixed([step]))


@lowers("select.int")
def _select(call: Call, x: Node, dim: int, index: Size) -> Node:
    axis = axis_of(dim, x.ndim)
    return narrow(x, axis, _from_start(index, x.shape[axis]), 1)


@lowers("split_with_sizes split.Tensor")
def _split(call: Call, x: Node, lengths: Any, dim: int) -> list[Node]:
    axis = axis_of(dim, x.ndim)
    extents = [spec.shape[axis] for spec in call.results if spec]
    return [narrow(x, axis, start, n) for start, n in zip(itertools.accumulate([0, *extents]), extents)]


def _overwritten(x: Node, axis: int, start: Size | None, step: int, value: Node) -> Node:
    strides = sizes.dense_strides(x.shape)
    offset = _from_start(start, x.shape[axis]) * strides[axis]
    return ops.assign(x, ops.cast(value, x.dtype), replaced(strides, axis, strides[axis] * step), offset)


@lowers("slice_scatter")
def _slice_scatter(call: Call, x: Node, value: Node, dim: int, start: Any, end: Any, step: int) -> Node:
    return _overwritten(x, axis_of(dim, x.ndim), start, step, value)


@lowers("select_scatter")
def _select_scatter(call: Call, x: Node, value: Node, dim: int, index: Size) -> Node:
    axis = axis_of(dim, x.ndim)
    return _overwritten(x, axis, index, 1, reshaped(value, replaced(x.shape, axis, 1)))


def _diagonal(shape: Shape, length: Size, offset: int, first: int, second: int) -> Layout:
    a, b, strides = axis_of(first, len(shape)), axis_of(second, len(shape)), sizes.dense_strides(shape)
    others = [i for i in range(len(shape)) if i not in (a, b)]
    return Layout(
        (*(shape[i] for i in others), length),
        (*(strides[i] for i in others), strides[a] + strides[b]),
        offset * strides[b] if offset >= 0 else -offset * strides[a],
    )


lowers("diagonal.default")(
    lambda call, x, *where: ops.strided(x, *_diagonal(x.shape, call.shape[-1], *where))
)


@lowers("diagonal_scatter")
def _diagonal_scatter(call: Call, x: Node, value: Node, *where: int) -> Node:
    return ops.assign(x, ops.cast(value, x.dtype), *_diagonal(x.shape, value.shape[-1], *where)[1:])


@lowers("unfold")
def _unfold(call: Call, x: Node, dim: int, size: int, step: int) -> Node:
    strides, axis = sizes.dense_strides(x.shape), axis_of(dim, x.ndim)
    if not strides:
        return x
    return ops.strided(x, call.shape, (*replaced(strides, axis, strides[axis] * step), strides[axis]))


# These two take the memory that their operand lies in, and an offset that is given.
lowers("as_strided")(
    lambda call, x, shape, strides, offset: read(x, Layout(call.shape, tuple(strides), offset))
)
lowers("as_strided_scatter")(
    lambda call, x, value, shape, strides, offset: ops.assign(x, value, strides, offset)
)


@lowers("cat.default")
def _cat(call: Call, pieces: list[Node], dim: int) -> Node:
    axis = axis_of(dim, len(call.shape))
    kept = [ops.cast(x, call.dtype) for x in pieces if x.shape != (0,)]
    return ops.concat([relabelled(x, replaced(call.shape, axis, x.shape[axis])) for x in kept], axis)


@lowers("constant_pad_nd")
def _pad(call: Call, x: Node, widths: list[Size], fill: Any) -> Node:
    pairs = list(zip(widths[::2], widths[1::2]))[::-1]
    return ops.pad(x, [(0, 0)] * (x.ndim - len(pairs)) + pairs, typed(fill, x.dtype))


def _padding(name: str, mode: str) -> None:
    def sources(x: Node, padded: Shape, widths: list[Size]) -> Iterator[tuple[int, Node]]:
        """For each padded axis, the element that each position repeats."""
        for axis, before in zip(reversed(range(x.ndim)), widths[::2]):
            yield axis, folded(sub(ops.iota(padded[axis]), before), x.shape[axis], mode)

    def forward(call: Call, x: Node, widths: list[Size]) -> Node:
        for axis, places in sources(x, call.shape, widths):
            x = ops.take(x, places, axis, "clip")
        return x

    def backward(call: Call, grad: Node, x: Node, widths: list[Size]) -> Node:
        grad = widen(grad)
        for axis, places in sources(x, grad.shape, widths):
            zeros = ops.const(0, grad.dtype, replaced(grad.shape, axis, x.shape[axis]))
            at = replaced(range(x.ndim), axis, along(places, axis, x.ndim))
            grad = ops.scatter(zeros, at, grad, "add", "fill")
        return grad

    for rank in (1, 2, 3):
        lowers(f"{name}_pad{rank}d")(forward)
        lowers(f"{name}_pad{rank}d_backward")(backward)


_padding("reflection", "reflect")
_padding("replication", "edge")


@lowers("repeat")
def _repeat(call: Call, x: Node, counts: list[Size]) -> Node:
    return reshaped(tile(reshaped(x, (1,) * (len(counts) - x.ndim) + x.shape), counts), call.shape)


@lowers("resize")
def _resize(call: Call, x: Node, shape: Shape) -> Node:
    count = sizes.product(x.shape)
    return reshaped(ops.pad(reshaped(x, [count]), [(0, sizes.product(call.shape) - count)]), call.shape)
