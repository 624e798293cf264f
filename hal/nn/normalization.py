"""Normalisation layers."""

import operator

from hal.graph.node import Node
from hal.layers import normalization
from hal.lazy.array import Array
from hal.nn.building import float_layer, wide_number


def _over_last_axes(x: Node, weight: Node | None, bias: Node | None, eps: float, centre: bool) -> Node:
    rank = max([1, *(parameter.ndim for parameter in (weight, bias) if parameter is not None)])
    return normalization.layer_norm(x, rank, weight, bias, wide_number(eps, x), centre)


def layer_norm(x: Array, weight: Array | None = None, bias: Array | None = None, eps: float = 1e-5) -> Array:
    """Normalises over the last axis, or as many last axes as the weight or bias has."""
    return float_layer(lambda x, w, b: _over_last_axes(x, w, b, eps, centre=True), x, weight, bias)


def rms_norm(x: Array, weight: Array | None = None, eps: float = 1e-5) -> Array:
    """As `layer_norm`, without subtracting the mean."""
    return float_layer(lambda x, w: _over_last_axes(x, w, None, eps, centre=False), x, weight)


def group_norm(
    x: Array, groups: int, weight: Array | None = None, bias: Array | None = None, eps: float = 1e-5
) -> Array:
    """Normalises each sample of [batch, channels, ...] over each group of its channels."""

    def build(x: Node, weight: Node | None, bias: Node | None) -> Node:
        return normalization.group_norm(x, operator.index(groups), weight, bias, wide_number(eps, x))

    return float_layer(build, x, weight, bias)


def batch_norm(
    x: Array,
    mean: Array,
    var: Array,
    weight: Array | None = None,
    bias: Array | None = None,
    eps: float = 1e-5,
) -> Array:
    """Normalises [batch, channels, ...] with each channel's given statistics, as at inference."""

    def build(x: Node, mean: Node, var: Node, weight: Node | None, bias: Node | None) -> Node:
        return normalization.batch_norm(x, mean, var, weight, bias, wide_number(eps, x))

    return float_layer(build, x, mean, var, weight, bias)
