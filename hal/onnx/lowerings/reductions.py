"""Reductions, running totals and the softmax family."""

from collections.abc import Callable

from hal.base import dtypes, sizes
from hal.graph import ops
from hal.graph.node import Node
from hal.graph.ops import elementwise
from hal.graph.ops.reductions import identity
from hal.graph.shapes import as_axes, as_axis
from hal.layers import activations
from hal.layers.arithmetic import add, div, equal, mul, sub
from hal.layers.axes import along
from hal.layers.floats import average, like, widen
from hal.onnx.lowerings.shapes import flattened
from hal.onnx.site import Site
from hal.onnx.table import lowers

# name: (what is done to each element, how they are combined, what is done to the result)
_REDUCTIONS = {
    "ReduceSum": ("", "add", ""),
    "ReduceProd": ("", "mul", ""),
    "ReduceMax": ("", "max", ""),
    "ReduceMin": ("", "min", ""),
    "ReduceL1": ("abs", "add", ""),
    "ReduceL2": ("square", "add", "sqrt"),
    "ReduceSumSquare": ("square", "add", ""),
    "ReduceLogSum": ("", "add", "log"),
}


def _axes(site: Site, x: Node, axes: Node | None) -> tuple[int, ...]:
    given = site.integers(axes, "axes")
    if not given:
        return () if site["noop_with_empty_axes"] else tuple(range(x.ndim))
    return as_axes({as_axis(axis, x.ndim) for axis in given}, x.ndim)


def _as_float(site: Site, x: Node) -> Node:
    return widen(x) if x.dtype in dtypes.FLOATS else ops.cast(x, site.widest_float)


@lowers(*_REDUCTIONS)
def reduce(site: Site, x: Node, axes: Node | None = None) -> Node:
    before, kind, after = _REDUCTIONS[site.type]
    y = _as_float(site, x) if after else widen(x)
    y = mul(y, y) if before == "square" else elementwise(before, y) if before else y
    y = ops.reduce(kind, y, _axes(site, x, axes), site["keepdims"])
    return ops.cast(elementwise(after, y) if after else y, x.dtype)


@lowers("ReduceMean")
def mean(site: Site, x: Node, axes: Node | None = None) -> Node:
    return ops.cast(average(_as_float(site, x), _axes(site, x, axes), site["keepdims"]), x.dtype)


@lowers("ReduceLogSumExp")
def logsumexp(site: Site, x: Node, axes: Node | None = None) -> Node:
    return ops.cast(
        activations.logsumexp(_as_float(site, x), _axes(site, x, axes), site["keepdims"]), x.dtype
    )


@lowers("ArgMax", "ArgMin")
def position(site: Site, x: Node) -> Node:
    kind, axis = site.type[3:].lower(), site["axis"]
    if not site["select_last_index"]:
        return ops.arg_reduce(kind, x, axis, site["keepdims"])
    return sub(x.shape[axis] - 1, ops.arg_reduce(kind, ops.flip(x, axis), axis, site["keepdims"]))


@lowers("CumSum", "CumProd")
def running(site: Site, x: Node, given_axis: Node) -> Node:
    kind, axis = "add" if site.type == "CumSum" else "mul", as_axis(site.integer(given_axis), x.ndim)
    y = ops.flip(widen(x), axis) if site["reverse"] else widen(x)
    if site["exclusive"]:
        y = ops.pad(y, [(1, -1) if i == axis else (0, 0) for i in range(x.ndim)], identity(kind, y.dtype))
    y = ops.scan(kind, y, axis)
    return ops.cast(ops.flip(y, axis) if site["reverse"] else y, x.dtype)


def _log_of_sum(terms: Node, axes: tuple[int, ...], keepdims: bool) -> Node:
    """Of exponentials. The peak's 1 is summed apart, or it would swallow the log of a probability near 1."""
    is_one = equal(terms, 1)
    rest, ones = (
        ops.reduce("add", y, axes, keepdims) for y in (ops.where(is_one, 0, terms), like(is_one, terms))
    )
    return ops.where(equal(ones, 0), elementwise("log", rest), elementwise("log1p", add(rest, sub(ones, 1))))


@lowers("Log")
def log(site: Site, x: Node) -> Node:
    def source(y: Node) -> Node:
        """What y is, apart from its shape and from being held narrow."""
        is_same = y.op == "reshape" or (y.op == "cast" and widen(y).dtype == widen(y.inputs[0]).dtype)
        return source(y.inputs[0]) if is_same else y

    total = source(x)
    if total.op == "reduce" and total.attr[0] == "add" and source(total.inputs[0]).op == "exp":
        return like(ops.reshape(_log_of_sum(widen(total.inputs[0]), total.attr[1], False), x.shape), x)
    return elementwise("log", x)


def _half_softmax(x: Node, axis: int) -> Node:
    """Rounded where the standard's definition rounds it."""
    weights = widen(like(elementwise("exp", activations.below_peak(widen(x), axis)), x))
    return like(div(weights, widen(like(ops.reduce("add", weights, axis, keepdims=True), x))), x)


def _log_softmax(x: Node, axis: int) -> Node:
    shifted = activations.below_peak(widen(x), axis)
    return like(sub(shifted, _log_of_sum(elementwise("exp", shifted), (axis,), keepdims=True)), x)


def _hardmax(x: Node, axis: int) -> Node:
    first = ops.arg_reduce("max", x, axis, keepdims=True)
    return ops.cast(equal(first, along(ops.iota(x.shape[axis]), axis, x.ndim)), x.dtype)


_OVER_AN_AXIS: dict[str, Callable[[Node, int], Node]] = {
    "Softmax": activations.softmax,
    "LogSoftmax": _log_softmax,
    "Hardmax": _hardmax,
}


@lowers(*_OVER_AN_AXIS)
def softmax(site: Site, x: Node) -> Node:
    function, axis = _OVER_AN_AXIS[site.type], as_axis(site["axis"], x.ndim)
    is_plain = site.version >= 13 or sizes.product(x.shape[axis + 1 :]) == 1  # it used to take later axes too
    y, axis = (x, axis) if is_plain else (flattened(x, axis), 1)
    if site.type == "Softmax" and x.dtype == dtypes.float16 and site.symbols.at_least(65504, y.shape[axis]):
        function = _half_softmax  # whose sum can't overflow
    return ops.reshape(function(y, axis), x.shape)
