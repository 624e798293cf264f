"""Normalisation layers. Those that train a batch's statistics, and all gradients, are decompositions."""

from typing import Any

from hal.aten.operands import reshaped, typed
from hal.aten.table import Call, lowers
from hal.base import dtypes
from hal.base.sizes import Shape, Size
from hal.graph.node import Node
from hal.layers import normalization
from hal.layers.floats import widen
from hal.layers.normalization import scaled_and_shifted, standardize

Statistics = tuple[Node, Node, Node]  # the result, the mean and the inverse deviation


def _epsilon(eps: Any, x: Node) -> Node:
    return typed(eps, dtypes.widened(x.dtype))


@lowers("native_layer_norm")
def _layer_norm(
    call: Call, x: Node, shape: Shape, weight: Node | None, bias: Node | None, eps: Any
) -> Statistics:
    found = standardize(x, range(-len(shape), 0), _epsilon(eps, x))
    result = scaled_and_shifted(found.values, weight, bias, x.shape[-len(shape) :])
    return result, found.mean, found.inverse_deviation


@lowers("_fused_rms_norm")
def _rms_norm(call: Call, x: Node, shape: Shape, weight: Node | None, eps: Any) -> tuple[Node, Node]:
    eps = 2.0 ** (-52 if x.dtype == dtypes.float64 else -23) if eps is None else eps
    found = standardize(x, range(-len(shape), 0), _epsilon(eps, x), centre=False)
    return scaled_and_shifted(found.values, weight, None, x.shape[-len(shape) :]), found.inverse_deviation


@lowers("native_group_norm")
def _group_norm(
    call: Call,
    x: Node,
    weight: Node | None,
    bias: Node | None,
    n: Size,
    c: Size,
    hw: Size,
    groups: int,
    eps: Any,
) -> Statistics:
    grouped = reshaped(x, (n, groups, c // groups, *x.shape[2:]))
    found = standardize(grouped, range(2, grouped.ndim), _epsilon(eps, x))
    result = scaled_and_shifted(reshaped(found.values, x.shape), weight, bias, x.shape[1:2], x.ndim - 2)
    return result, found.mean, found.inverse_deviation


@lowers("_native_batch_norm_legit_no_training")
def _batch_norm(
    call: Call,
    x: Node,
    weight: Node | None,
    bias: Node | None,
    mean: Node,
    var: Node,
    momentum: Any,
    eps: Any,
) -> Statistics:
    result = normalization.batch_norm(x, mean, var, weight, bias, _epsilon(eps, x))
    return result, mean, normalization.inverse_root(widen(var), _epsilon(eps, var))
