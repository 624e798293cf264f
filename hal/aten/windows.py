"""Convolution and pooling, and their gradients."""

from collections.abc import Sequence
from typing import Any

from hal.aten.operands import fixed, positions, relabelled, replaced, reshaped, unequal
from hal.aten.table import Call, lowers
from hal.base import sizes
from hal.base.sizes import Shape, Size
from hal.graph import ops
from hal.graph.node import Node
from hal.graph.ops.reductions import identity
from hal.layers import gradients, windows
from hal.layers.arithmetic import at_most, both, div, either, equal, less, mul, sub
from hal.layers.floats import average, widen
from hal.layers.normalization import scaled_and_shifted
from hal.layers.windows import Pooling

Ints = Sequence[int]


def _geometry(
    rank: int, steps: Ints, padding: Ints, dilations: Ints
) -> tuple[Ints, list[tuple[int, int]], Ints]:
    return fixed(steps, rank), [(n, n) for n in fixed(padding, rank)], fixed(dilations, rank)


@lowers("convolution convolution_overrideable")
def _convolution(call: Call, x: Node, weight: Node, bias: Node | None, *options: Any) -> Node:
    *placing, transposed, extra, groups = options
    geometry = _geometry(x.ndim - 2, *placing)
    fixed([groups, *weight.shape[2:]])
    if transposed:
        result = windows.conv_transpose(x, weight, *geometry, groups, fixed(extra, x.ndim - 2))
    else:
        result = ops.conv(x, weight, *geometry, groups)
    return scaled_and_shifted(result, None, bias, result.shape[1:2], x.ndim - 2)


@lowers("convolution_backward_overrideable")
def _convolution_gradients(call: Call, grad: Node, x: Node, weight: Node, *options: Any) -> list[Node]:
    *placing, transposed, _, groups, _ = options
    geometry, window = _geometry(x.ndim - 2, *placing), fixed(weight.shape[2:])
    if transposed:
        of_input = ops.slice(ops.conv(grad, weight, *geometry, groups), [0] * x.ndim, x.shape)
    else:
        of_input = gradients.conv_input(grad, weight, x.shape, *geometry, groups)
    small, large = (x, grad) if transposed else (grad, x)
    of_weight = gradients.conv_weight(small, large, window, *geometry, groups)
    return [of_input, of_weight, ops.reduce("add", grad, [0, *range(2, grad.ndim)])]


lowers("convolution_backward")(
    lambda call, grad, x, weight, bias_shape, *rest: _convolution_gradients(call, grad, x, weight, *rest)
)


def _pooling(
    rank: int, window: Ints, steps: Ints, padding: Ints, dilations: Ints, ceil_mode: bool
) -> Pooling:
    return Pooling(fixed(window, rank), *_geometry(rank, steps or window, padding, dilations), ceil_mode)


def _max_pool(rank: int, x: Node, *options: Any) -> tuple[Node, Node]:
    pooling = _pooling(rank, *options)
    return pooling.reduce("max", x), windows.max_pool_positions(x, pooling)


def _averaging(rank: int, x: Node, *options: Any) -> tuple[Pooling, Node]:
    """The windows, and what each one's sum is divided by."""
    window, steps, padding, ceil_mode, count_padding, divisor = options
    pooling, wide = _pooling(rank, window, steps, padding, [1], ceil_mode), widen(x)
    return pooling, ops.const(divisor, wide.dtype) if divisor else windows.pool_counts(
        wide, pooling, count_padding
    )


def _avg_pool(rank: int, x: Node, *options: Any) -> Node:
    pooling, counts = _averaging(rank, x, *options)
    return div(pooling.reduce("add", widen(x)), counts)


def _avg_pool_gradient(rank: int, grad: Node, x: Node, *options: Any) -> Node:
    pooling, counts = _averaging(rank, x, *options)
    return gradients.sum_pool(div(widen(grad), relabelled(counts, grad.shape)), x.shape, pooling)


def _bins(shape: Shape, axis: int, extent: Size, count: Size) -> tuple[Node, Node]:
    """Over [..., bins, elements, ...]: whether each bin holds each element, and each bin's size."""
    shape = (*shape[:axis], count, extent, *shape[axis + 1 :])
    scaled, element = mul(positions(shape, axis), extent), positions(shape, axis + 1)
    start = ops.elementwise("floor_div", scaled, count)
    end = ops.elementwise("floor_div", ops.elementwise("add", scaled, extent + count - 1), count)
    return both(at_most(start, element), less(element, end)), sub(end, start)


def _adaptive_avg_pool(call: Call, x: Node, counts: Shape) -> Node:
    x, first = widen(x), x.ndim - len(counts)
    if all(n % count == 0 for n, count in zip(x.shape[first:], counts)):
        split = [m for n, count in zip(x.shape[first:], counts) for m in (count, n // count)]
        x = reshaped(x, (*x.shape[:first], *split))
        return average(x, range(first + 1, x.ndim, 2), keepdims=False)
    for axis, count in enumerate(counts, first):
        inside, size = _bins(x.shape, axis, x.shape[axis], count)
        terms = ops.where(inside, reshaped(x, (*x.shape[:axis], 1, *x.shape[axis:])), 0)
        means = div(ops.reduce("add", terms, axis + 1, keepdims=True), ops.cast(size, x.dtype))
        x = reshaped(means, replaced(x.shape, axis, count))
    return x


def _adaptive_avg_pool_gradient(rank: int, grad: Node, x: Node) -> Node:
    grad = widen(grad)
    for axis in range(x.ndim - rank, x.ndim):
        inside, size = _bins(grad.shape, axis, x.shape[axis], grad.shape[axis])
        shares = reshaped(grad, (*grad.shape[: axis + 1], 1, *grad.shape[axis + 1 :]))
        grad = ops.reduce("add", ops.where(inside, div(shares, ops.cast(size, grad.dtype)), 0), axis)
    return grad


def _adaptive_max_pool(call: Call, x: Node, counts: Shape) -> tuple[Node, Node]:
    """From the last axis to the first, so that ties go to the first position."""
    first = x.ndim - len(counts)
    places = ops.broadcast(reshaped(ops.iota(sizes.product(x.shape[first:])), x.shape[first:]), x.shape)
    for axis, count in reversed(list(enumerate(counts, first))):
        inside, _ = _bins(x.shape, axis, x.shape[axis], count)
        x, places = (reshaped(y, (*y.shape[:axis], 1, *y.shape[axis:])) for y in (x, places))
        peak = ops.reduce("max", ops.where(inside, x, identity("max", x.dtype)), axis + 1, keepdims=True)
        hit = both(inside, either(equal(x, peak), unequal(x, x)))
        places = ops.reduce("min", ops.where(hit, places, 2**63 - 1), axis + 1)
        x = reshaped(peak, places.shape)
    return x, places


def _max_pool_gradient(rank: int, grad: Node, x: Node, *options: Any) -> Node:
    lead, places = grad.shape[:-rank], options[-1]
    zeros = ops.const(0, widen(grad).dtype, (*lead, sizes.product(x.shape[-rank:])))
    return reshaped(ops.scatter(zeros, [*range(len(lead)), places], widen(grad), "add", "fill"), x.shape)


def _pools(rank: int) -> None:
    for names, lowering in {
        f"max_pool{rank}d_with_indices": _max_pool,
        f"max_pool{rank}d_with_indices_backward adaptive_max_pool{rank}d_backward": _max_pool_gradient,
        f"avg_pool{rank}d": _avg_pool,
        f"avg_pool{rank}d_backward": _avg_pool_gradient,
        f"_adaptive_avg_pool{rank}d_backward": _adaptive_avg_pool_gradient,
    }.items():
        lowers(names)(lambda call, *given, lowering=lowering: lowering(rank, *given))
    lowers(f"_adaptive_avg_pool{rank}d")(_adaptive_avg_pool)
    lowers(f"adaptive_max_pool{rank}d")(_adaptive_max_pool)


_pools(2)
_pools(3)
