"""Convolution and pooling, on arrays of [batch, channels, spatial axes...]."""

import operator
from collections.abc import Sequence
from typing import Any, TypeAlias

from hal.graph import ops
from hal.graph.node import Node
from hal.layers import windows
from hal.layers.normalization import scaled_and_shifted
from hal.lazy.array import Array
from hal.nn.building import float_layer, layer

PerAxis: TypeAlias = int | Sequence[int]
Padding: TypeAlias = int | Sequence[int | tuple[int, int]]


def _listed(name: str, given: Any, x: Node) -> list[Any]:
    if x.ndim < 3:
        raise ValueError(f"expected an array of [batch, channels, spatial axes...], not of shape {x.shape}")
    values = list(given) if isinstance(given, (list, tuple)) else [given] * (x.ndim - 2)
    if len(values) != x.ndim - 2:
        raise ValueError(
            f"{name} {given} needs a value for each of the {x.ndim - 2} spatial axes of {x.shape}"
        )
    return values


def _at_least(least: int, name: str, given: Any) -> int:
    if not hasattr(given, "__index__") or given < least:
        raise ValueError(f"{name} must be an integer of at least {least}, not {given!r}")
    return operator.index(given)


def _per_axis(name: str, given: PerAxis, x: Node, least: int = 1) -> list[int]:
    return [_at_least(least, name, n) for n in _listed(name, given, x)]


def _widths(padding: Padding, x: Node) -> list[tuple[int, int]]:
    pairs = [n if isinstance(n, (list, tuple)) else (n, n) for n in _listed("padding", padding, x)]
    return [(_at_least(0, "padding", before), _at_least(0, "padding", after)) for before, after in pairs]


def _biased(x: Node, bias: Node | None) -> Node:
    return scaled_and_shifted(x, None, bias, x.shape[1:2], x.ndim - 2)


def conv(
    x: Array,
    weight: Array,
    bias: Array | None = None,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
) -> Array:
    """Cross-correlates x with a weight of [outputs, channels / groups, window...]."""

    def build(x: Node, weight: Node, bias: Node | None) -> Node:
        steps, dilations = _per_axis("stride", stride, x), _per_axis("dilation", dilation, x)
        return _biased(
            ops.conv(x, weight, steps, _widths(padding, x), dilations, operator.index(groups)), bias
        )

    return layer(build, x, weight, bias)


def conv_transpose(
    x: Array,
    weight: Array,
    bias: Array | None = None,
    stride: PerAxis = 1,
    padding: Padding = 0,
    output_padding: PerAxis = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
) -> Array:
    """The adjoint of `conv`, for a weight of [channels, outputs / groups, window...]."""

    def build(x: Node, weight: Node, bias: Node | None) -> Node:
        spacing, dilations = _per_axis("stride", stride, x), _per_axis("dilation", dilation, x)
        count = _at_least(1, "groups", groups)
        extras = _per_axis("output_padding", output_padding, x, least=0)
        return _biased(
            windows.conv_transpose(x, weight, spacing, _widths(padding, x), dilations, count, extras), bias
        )

    return layer(build, x, weight, bias)


def _pooling(
    x: Node, window: PerAxis, stride: PerAxis | None, padding: Padding, dilation: PerAxis
) -> windows.Pooling:
    extents, steps = (
        _per_axis("window", window, x),
        _per_axis("stride", window if stride is None else stride, x),
    )
    return windows.Pooling(extents, steps, _widths(padding, x), _per_axis("dilation", dilation, x))


def max_pool(
    x: Array, window: PerAxis, stride: PerAxis | None = None, padding: Padding = 0, dilation: PerAxis = 1
) -> Array:
    """The maximum of each window. The stride defaults to the window."""
    return layer(lambda x: _pooling(x, window, stride, padding, dilation).reduce("max", x), x)


def avg_pool(
    x: Array,
    window: PerAxis,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    count_include_pad: bool = True,
) -> Array:
    """The mean of each window. The stride defaults to the window."""
    return float_layer(
        lambda x: windows.avg_pool(x, _pooling(x, window, stride, padding, 1), count_include_pad), x
    )
