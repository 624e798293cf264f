"""Convolution, reductions over windows, and their gradients."""

import functools
import math

from hal.base import dtypes
from hal.graph import ops
from hal.graph.node import Node
from hal.graph.ops import elementwise
from hal.graph.ops.pointwise import Operand
from hal.graph.ops.reductions import identity
from hal.jax.lowering import Equation, Rule, extents
from hal.jax.rules.movement import inverse
from hal.jax.rules.reductions import factors, fold
from hal.layers.floats import widen
from hal.layers.windows import Pooling, max_pool_positions


def _conv(e: Equation, x: Node, weight: Node) -> Node:
    if 0 in x.shape or 0 in weight.shape:
        return ops.const(0, e.dtype, e.shape)
    x_axes, weight_axes, result_axes = e.params["dimension_numbers"]
    x, weight = factors(e, ops.transpose(x, x_axes), ops.transpose(weight, weight_axes))
    groups = e.params["feature_group_count"]
    if (parts := e.params["batch_group_count"]) > 1:  # each part of the batch becomes a group of channels
        batch, channels, *space = extents(x)
        x = ops.transpose(ops.reshape(x, (parts, batch // parts, -1)), (1, 0, 2))
        x, groups = ops.reshape(x, (batch // parts, parts * channels, *space)), parts
    if x.ndim == 2:
        x, weight = (ops.reshape(y, (*y.shape, 1)) for y in (x, weight))
        result = ops.reshape(ops.conv(x, weight, [1], [(0, 0)], [1], groups), (x.shape[0], -1))
    else:
        steps, dilations, spacing = map(e.ints, ("window_strides", "rhs_dilation", "lhs_dilation"))
        result = ops.conv(x, weight, steps, e.params["padding"], dilations, groups, spacing)
    return ops.cast(ops.transpose(result, inverse(result_axes)), e.dtype)


def _pooling(e: Equation) -> Pooling:
    window = e.ints("window_dimensions")
    dilations = e.ints("window_dilation") if "window_dilation" in e.params else [1] * len(window)
    return Pooling(window, e.ints("window_strides"), e.params["padding"], dilations)


def _spread(e: Equation, x: Node, fill: Operand) -> Node:
    return ops.pad(x, [(0, 0)] * x.ndim, fill, e.ints("base_dilation"))


def _reduce_window(kind: str, e: Equation, x: Node) -> Node:
    wide = widen(x)
    return ops.cast(_pooling(e).reduce(kind, _spread(e, wide, identity(kind, wide.dtype))), x.dtype)


def _reduce_by_function(e: Equation, *operands: Node) -> list[Node]:
    pooling, count = _pooling(e), len(e.results)
    arrays, initial = operands[:count], operands[count:]
    padded = [ops.pad(x, pooling.padding, fill, e.ints("base_dilation")) for x, fill in zip(arrays, initial)]
    windows = [ops.windows(x, pooling.window, pooling.steps, pooling.dilations) for x in padded]
    rank = len(pooling.window)
    return fold(
        functools.partial(e.lowering.each, e.params["jaxpr"]), windows, initial, range(rank, 2 * rank)
    )


def _scores(e: Equation, x: Node) -> Node:
    """Values whose first maximum in each window is the element to select."""
    name = e.params["select_prim"].name
    if name not in ("ge", "le") or x.dtype not in dtypes.FLOATS:
        raise NotImplementedError(f"selecting {x.dtype} by {name}")
    return widen(x) if name == "ge" else elementwise("neg", widen(x))


def _scatter_to_selected(e: Equation, source: Node, x: Node) -> Node:
    zeros = ops.const(0, dtypes.widened(x.dtype), math.prod(e.shape))
    positions = max_pool_positions(_scores(e, x), _pooling(e))
    return ops.cast(
        ops.reshape(ops.scatter(zeros, [positions], widen(source), "add", "fill"), e.shape), e.dtype
    )


def _gather_selected(e: Equation, tangents: Node, x: Node) -> Node:
    positions = max_pool_positions(_spread(e, _scores(e, x), -math.inf), _pooling(e))
    return ops.take(ops.reshape(_spread(e, tangents, 0), -1), positions, mode="fill")


RULES: dict[str, Rule] = {
    "conv_general_dilated": _conv,
    "reduce_window": _reduce_by_function,
    "reduce_window_max": functools.partial(_reduce_window, "max"),
    "reduce_window_min": functools.partial(_reduce_window, "min"),
    "reduce_window_sum": functools.partial(_reduce_window, "add"),
    "select_and_gather_add": _gather_selected,
    "select_and_scatter_add": _scatter_to_selected,
}
