"""Normalisation layers. A result has x's dtype, and the parameters may have any."""

from typing import NamedTuple

from hal.base.sizes import Shape, Size
from hal.graph import ops
from hal.graph.node import Node
from hal.graph.ops import elementwise
from hal.graph.ops.pointwise import Operand
from hal.layers.floats import Axes, average, like, widen


class Standardized(NamedTuple):
    """All widened. The statistics keep the axes that they were taken over."""

    values: Node
    mean: Node
    variance: Node
    inverse_deviation: Node


def shaped(name: str, parameter: Node, shape: Shape, trailing: int = 0) -> Node:
    """A parameter that must have `shape`, with axes of size 1 after it."""
    if parameter.shape != shape:
        raise ValueError(f"{name} must have shape {shape}, not {parameter.shape}")
    return ops.reshape(parameter, (*shape, *[1] * trailing))


def scaled_and_shifted(
    x: Node, weight: Node | None, bias: Node | None, shape: Shape, trailing: int = 0
) -> Node:
    if weight is not None:
        x = elementwise("mul", x, like(shaped("weight", weight, shape, trailing), x))
    return x if bias is None else elementwise("add", x, like(shaped("bias", bias, shape, trailing), x))


def inverse_root(variance: Node, eps: Operand) -> Node:
    return elementwise("rsqrt", elementwise("add", variance, like(eps, variance)))


def standardize(x: Node, axes: Axes, eps: Operand, centre: bool = True) -> Standardized:
    """x with a mean square of 1 over `axes`, and with `centre` a mean of 0."""
    x = widen(x)
    mean = average(x, axes, keepdims=True)
    if centre:
        x = elementwise("sub", x, mean)
    variance = average(elementwise("mul", x, x), axes, keepdims=True)
    factor = inverse_root(variance, eps)
    return Standardized(elementwise("mul", x, factor), mean, variance, factor)


def layer_norm(
    x: Node, rank: int, weight: Node | None, bias: Node | None, eps: Operand, centre: bool = True
) -> Node:
    """Over the last `rank` axes. Without `centre`, an RMS norm."""
    values = standardize(x, range(-rank, 0), eps, centre).values
    return ops.cast(scaled_and_shifted(values, weight, bias, x.shape[-rank:]), x.dtype)


def _channels(x: Node) -> Size:
    if x.ndim < 2:
        raise ValueError(f"expected an array of [batch, channels, ...], not of shape {x.shape}")
    return x.shape[1]


def group_norm(x: Node, groups: Size, weight: Node | None, bias: Node | None, eps: Operand) -> Node:
    """Normalises each sample of [batch, channels, ...] over each group of its channels."""
    channels = _channels(x)
    if (isinstance(groups, int) and groups < 1) or channels % groups != 0:
        raise ValueError(f"{channels} channels can't be split into {groups} groups")
    grouped = ops.reshape(x, (x.shape[0], groups, channels // groups, *x.shape[2:]))
    result = ops.reshape(standardize(grouped, range(2, grouped.ndim), eps).values, x.shape)
    return ops.cast(scaled_and_shifted(result, weight, bias, (channels,), x.ndim - 2), x.dtype)


def batch_norm(x: Node, mean: Node, var: Node, weight: Node | None, bias: Node | None, eps: Operand) -> Node:
    """Normalises [batch, channels, ...] with each channel's given statistics."""
    shape, trailing, y = (_channels(x),), x.ndim - 2, widen(x)
    scale = scaled_and_shifted(inverse_root(like(shaped("var", var, shape), y), eps), weight, None, shape)
    centred = elementwise("sub", y, like(shaped("mean", mean, shape, trailing), y))
    return ops.cast(scaled_and_shifted(centred, scale, bias, shape, trailing), x.dtype)
