"""Reductions, scans and sorts."""

import math
from typing import Any

from hal.aten.operands import axis_of, unequal, with_axis
from hal.aten.table import Call, lowers
from hal.base import dtypes
from hal.graph import ops
from hal.graph.node import Node
from hal.graph.ops import elementwise
from hal.layers import activations
from hal.layers.arithmetic import either, equal, mul, sub
from hal.layers.axes import select, top_k
from hal.layers.floats import average, widen


def _axes(x: Node, dims: Any) -> list[int]:
    """None and an empty list mean all."""
    if dims is None or dims == [] or not x.shape:
        return list(range(x.ndim))
    return [axis_of(dim, x.ndim) for dim in ([dims] if isinstance(dims, int) else dims)]


def _reduction(names: str, kind: str) -> None:
    lowers(names)(lambda call, x, dims=None, *_: ops.reduce(kind, ops.cast(x, call.dtype), _axes(x, dims)))


def _truth(names: str, kind: str) -> None:
    lowers(names)(
        lambda call, x, dims=None, *_: ops.reduce(
            kind, ops.cast(x, dtypes.bool_), [] if dims == [] else _axes(x, dims)
        )
    )


def _extreme(kind: str) -> None:
    def place(call: Call, x: Node, dim: int | None, keepdim: bool) -> Node:
        return ops.arg_reduce(kind, ops.reshape(x, -1) if dim is None else with_axis(x), dim or 0)

    def running(call: Call, x: Node, dim: int) -> tuple[Node, Node]:
        x = with_axis(x)
        peaks = ops.scan(kind, x, dim)
        hit = either(equal(x, peaks), unequal(x, x))
        return peaks, ops.scan("max", ops.where(hit, ops.iota(x.shape, dim), 0), dim)

    lowers(f"cum{kind}")(running)
    _reduction(f"a{kind} {kind}.default", kind)
    lowers(f"arg{kind}")(place)
    lowers(f"{kind}.dim")(
        lambda call, x, dim, keepdim: (ops.reduce(kind, x, _axes(x, dim)), place(call, x, dim, keepdim))
    )


_reduction("sum prims::sum", "add")
_reduction("prod", "mul")
_truth("any", "max")
_truth("all", "min")
_extreme("max")
_extreme("min")
lowers("cumsum")(lambda call, x, dim: ops.scan("add", ops.cast(with_axis(x), call.dtype), dim))
lowers("cumprod")(lambda call, x, dim: ops.scan("mul", ops.cast(with_axis(x), call.dtype), dim))


@lowers("mean")
def _mean(call: Call, x: Node, dims: Any = None, keepdim: bool = False) -> Node:
    return average(widen(ops.cast(x, call.dtype)), _axes(x, dims), keepdims=False)


def _squared(x: Node) -> Node:
    x = elementwise("abs", x) if x.dtype in dtypes.COMPLEX else x
    return mul(x, x)


@lowers("var_mean.correction")
def _var_mean(call: Call, x: Node, dims: Any, correction: Any, keepdim: bool = False) -> tuple[Node, Node]:
    axes, x = _axes(x, dims), widen(x)
    mean = average(x, axes, keepdims=True)
    return average(_squared(sub(x, mean)), axes, False, 1 if correction is None else correction), mean


lowers("var.correction prims::var")(lambda *given: _var_mean(*given)[0])
lowers("std.correction")(lambda *given: elementwise("sqrt", _var_mean(*given)[0]))


def norm(x: Node, order: float, axes: list[int]) -> Node:
    if order == 2:
        return elementwise("sqrt", ops.reduce("add", _squared(x), axes))
    x = elementwise("abs", x)
    if abs(order) == math.inf:
        peak = ops.reduce("max" if order > 0 else "min", x, axes)
        return elementwise("max", peak, 0)  # of no elements
    if order in (0, 1):
        return ops.reduce("add", x if order else ops.cast(elementwise("ne", x, 0), x.dtype), axes)
    return elementwise("pow", ops.reduce("add", elementwise("pow", x, order), axes), 1 / order)


@lowers("linalg_vector_norm")
def _vector_norm(call: Call, x: Node, order: float, dims: Any, keepdim: bool) -> Node:
    x = x if x.dtype in dtypes.COMPLEX else ops.cast(x, dtypes.widened(call.dtype))
    return norm(x, order, _axes(x, dims))


@lowers("_softmax")
def _softmax(call: Call, x: Node, dim: int, half_to_float: bool) -> Node:
    return activations.softmax(ops.cast(x, call.dtype), _axes(x, dim))


@lowers("_log_softmax")
def _log_softmax(call: Call, x: Node, dim: int, half_to_float: bool) -> Node:
    return activations.log_softmax(ops.cast(x, call.dtype), _axes(x, dim))


@lowers("_safe_softmax")
def _safe_softmax(call: Call, x: Node, dim: int, dtype: Any) -> Node:
    """A row of only -inf gives zeros."""
    x, axes = ops.cast(x, call.dtype), _axes(x, dim)
    blind = elementwise("eq", ops.reduce("max", widen(x), axes, keepdims=True), -math.inf)
    return ops.where(blind, 0, activations.softmax(x, axes))


@lowers("sort.default")
def _sort(call: Call, x: Node, dim: int, descending: bool) -> list[Node]:
    return [ops.sort(with_axis(x), dim, descending, positions) for positions in (False, True)]


lowers("sort.stable")(lambda call, x, stable, dim, descending: _sort(call, x, dim, descending))


lowers("topk")(lambda call, x, count, dim, largest, ordered: top_k(with_axis(x), count, dim, largest))


@lowers("kthvalue")
def _kth_value(call: Call, x: Node, k: Any, dim: int, keepdim: bool) -> list[Node]:
    return [select(part, dim, k - 1) for part in _sort(call, x, dim, False)]
