"""Pointwise activations, and the softmax family. Each takes floats, and keeps their dtype."""

import math

from hal.graph import ops
from hal.graph.node import Node
from hal.graph.ops import elementwise
from hal.graph.ops.pointwise import Operand
from hal.layers.floats import Axes, good_for, like, widen


def silu(x: Node) -> Node:
    y = widen(x)
    return ops.cast(elementwise("mul", y, good_for(x.dtype, elementwise("sigmoid", y))), x.dtype)


def softplus(x: Node) -> Node:
    return ops.cast(elementwise("logaddexp", widen(x), 0), x.dtype)


def _scaled_below_zero(x: Node, factor: Operand, below: Node) -> Node:
    scaled = elementwise("mul", below, like(factor, below))
    return ops.cast(ops.where(elementwise("lt", 0, widen(x)), widen(x), scaled), x.dtype)


def leaky_relu(x: Node, slope: Operand) -> Node:
    return _scaled_below_zero(x, slope, widen(x))


def elu(x: Node, alpha: Operand) -> Node:
    return _scaled_below_zero(x, alpha, elementwise("expm1", widen(x)))


def gelu(x: Node, approximate: bool = False) -> Node:
    """x·Φ(x), or its tanh approximation."""
    y = widen(x)
    if approximate:  # (1 + tanh(u)) / 2 is sigmoid(2u), which is cheaper and doesn't cancel
        scale = 2 * math.sqrt(2 / math.pi)
        factor = elementwise("add", elementwise("mul", elementwise("mul", y, y), 0.044715 * scale), scale)
        share = good_for(x.dtype, elementwise("sigmoid", elementwise("mul", y, factor)))
        return ops.cast(elementwise("mul", y, share), x.dtype)
    erf = good_for(x.dtype, elementwise("erf", elementwise("mul", y, math.sqrt(0.5))))
    return ops.cast(elementwise("mul", elementwise("mul", y, 0.5), elementwise("add", erf, 1)), x.dtype)


def below_peak(x: Node, axis: Axes) -> Node:
    return elementwise("sub", x, ops.reduce("max", x, axis, keepdims=True))


def _log_total(x: Node, axis: Axes, keepdims: bool) -> Node:
    return elementwise("log", ops.reduce("add", elementwise("exp", x), axis, keepdims))


def softmax(x: Node, axis: Axes = -1) -> Node:
    weights = good_for(x.dtype, elementwise("exp", below_peak(widen(x), axis)))
    shares = elementwise("div", weights, ops.reduce("add", weights, axis, keepdims=True))
    return ops.cast(good_for(x.dtype, shares), x.dtype)


def log_softmax(x: Node, axis: Axes = -1) -> Node:
    shifted = below_peak(widen(x), axis)
    return ops.cast(elementwise("sub", shifted, _log_total(shifted, axis, keepdims=True)), x.dtype)


def logsumexp(x: Node, axis: Axes = -1, keepdims: bool = False) -> Node:
    y = widen(x)
    peak = ops.reduce("max", y, axis, keepdims=True)
    shift = ops.where(elementwise("lt", elementwise("abs", peak), math.inf), peak, 0)
    rest = _log_total(elementwise("sub", y, shift), axis, keepdims)
    return ops.cast(elementwise("add", rest, ops.reshape(shift, rest.shape)), x.dtype)
