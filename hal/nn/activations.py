"""Pointwise activations, and the softmax family."""

from hal.graph import ops
from hal.graph.ops import elementwise
from hal.layers import activations
from hal.layers.floats import Axes, widen
from hal.lazy.array import Array
from hal.nn.building import float_layer, layer, wide_number


def _function(name: str, x: Array) -> Array:
    return float_layer(lambda x: ops.cast(elementwise(name, widen(x)), x.dtype), x)


def erf(x: Array) -> Array:
    return _function("erf", x)


def erfc(x: Array) -> Array:
    return _function("erfc", x)


def rsqrt(x: Array) -> Array:
    return _function("rsqrt", x)


def sigmoid(x: Array) -> Array:
    return _function("sigmoid", x)


def silu(x: Array) -> Array:
    return float_layer(activations.silu, x)


def softplus(x: Array) -> Array:
    return float_layer(activations.softplus, x)


def relu(x: Array) -> Array:
    return layer(lambda x: elementwise("max", x, 0), x)


def leaky_relu(x: Array, negative_slope: float = 0.01) -> Array:
    return float_layer(lambda x: activations.leaky_relu(x, wide_number(negative_slope, x)), x)


def elu(x: Array, alpha: float = 1.0) -> Array:
    return float_layer(lambda x: activations.elu(x, wide_number(alpha, x)), x)


def gelu(x: Array, approximate: bool | str = False) -> Array:
    """x·Φ(x), or its tanh approximation. PyTorch's "none" and "tanh" stand for False and True."""
    if approximate not in (False, True, "none", "tanh"):
        raise ValueError(f"approximate must be a bool, 'none' or 'tanh', not {approximate!r}")
    return float_layer(lambda x: activations.gelu(x, approximate in (True, "tanh")), x)


def softmax(x: Array, axis: Axes = -1) -> Array:
    return float_layer(lambda x: activations.softmax(x, axis), x)


def log_softmax(x: Array, axis: Axes = -1) -> Array:
    return float_layer(lambda x: activations.log_softmax(x, axis), x)


def logsumexp(x: Array, axis: Axes = -1, keepdims: bool = False) -> Array:
    return float_layer(lambda x: activations.logsumexp(x, axis, keepdims), x)
