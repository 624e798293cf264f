"""Arithmetic, comparisons, casts and activations."""

import functools
import math

import ml_dtypes

from hal.base import dtypes
from hal.base.dtypes import DType
from hal.graph import ops
from hal.graph.node import Node
from hal.graph.ops import elementwise
from hal.layers import activations
from hal.layers.arithmetic import add, clip, div, either, equal, less, mul
from hal.layers.floats import widen
from hal.onnx.site import Site
from hal.onnx.table import lowers

_SAME_NAME = """Abs Neg Sign Floor Ceil Sqrt Exp Expm1 Log1p Erf Sigmoid Sin Cos Tan Asin Acos Atan Sinh Cosh
    Tanh Asinh Acosh Atanh Add Sub Mul And Or Xor Not"""
_FUNCTIONS = {
    **{name: name.lower() for name in _SAME_NAME.split()},
    **{f"Bitwise{name}": name.lower() for name in ("And", "Or", "Xor", "Not")},
    **{"Round": "rint", "Equal": "eq", "Less": "lt", "LessOrEqual": "le"},
}


@lowers(*_FUNCTIONS)
def function(site: Site, *operands: Node) -> Node:
    return site.elementwise(_FUNCTIONS[site.type], *operands)


@lowers("Greater", "GreaterOrEqual")
def greater(site: Site, a: Node, b: Node) -> Node:
    return site.elementwise("lt" if site.type == "Greater" else "le", b, a)


@lowers("Sum", "Max", "Min", "Mean")
def combine(site: Site, *operands: Node) -> Node:
    kind = {"Max": "max", "Min": "min"}.get(site.type, "add")
    result = functools.reduce(functools.partial(site.elementwise, kind), operands)
    return div(result, len(operands)) if site.type == "Mean" else result


@lowers("Div")
def divide(site: Site, a: Node, b: Node) -> Node:
    return site.elementwise("trunc_div" if a.dtype in dtypes.INTEGERS else "div", a, b)


@lowers("Reciprocal")
def reciprocal(site: Site, x: Node) -> Node:
    return div(1, x)


@lowers("Mod")
def modulo(site: Site, a: Node, b: Node) -> Node:
    return site.elementwise("fmod" if site["fmod"] else "mod", a, b)


@lowers("Pow")
def power(site: Site, x: Node, exponent: Node) -> Node:
    known = site.number(exponent)
    if known in (1, 2, 3) and exponent.ndim <= x.ndim:
        return ops.cast(functools.reduce(mul, [widen(x)] * int(known)), x.dtype)
    dtype = dtypes.widened(x.dtype)
    if x.dtype in dtypes.INTEGERS and exponent.dtype in dtypes.FLOATS:
        dtype = site.widest_float
    return ops.cast(site.elementwise("pow", ops.cast(x, dtype), ops.cast(exponent, dtype)), x.dtype)


@lowers("BitShift")
def shift(site: Site, x: Node, amount: Node) -> Node:
    return site.elementwise(
        "shl" if site.choice("direction", "LEFT", "RIGHT") == "LEFT" else "shr", x, amount
    )


@lowers("IsNaN")
def is_nan(site: Site, x: Node) -> Node:
    return elementwise("ne", x, x)


@lowers("IsInf")
def is_infinite(site: Site, x: Node) -> Node:
    above, below = (math.inf if site[f"detect_{side}"] else math.nan for side in ("positive", "negative"))
    return either(equal(widen(x), above), equal(widen(x), -below))


@lowers("Where")
def where(site: Site, condition: Node, a: Node, b: Node) -> Node:
    return ops.where(*site.symbols.broadcastable(condition, a, b))


@lowers("Clip")
def clipped(site: Site, x: Node, low: Node | None = None, high: Node | None = None) -> Node:
    for kind, node, attribute in (("max", low, site["min"]), ("min", high, site["max"])):
        if node is not None or attribute is not None:
            x = elementwise(kind, x, site.scalar(node) if node is not None else attribute)
    return x


def converted(x: Node, dtype: DType, saturate: bool) -> Node:
    if saturate and dtype in dtypes.FLOAT8:
        most = float(ml_dtypes.finfo(dtype).max)  # type: ignore[no-untyped-call]
        x = clip(widen(x) if x.dtype in dtypes.FLOATS else ops.cast(x, dtypes.float32), -most, most)
    return ops.cast(x, dtype)


def _element_type(site: Site) -> DType:
    if site["to"] is None:
        raise ValueError("its attribute 'to' names no type")
    return dtypes.as_dtype(site["to"])


@lowers("Cast", "CastLike")
def cast(site: Site, x: Node, model: Node | None = None) -> Node:
    return converted(x, model.dtype if model is not None else _element_type(site), site["saturate"] != 0)


@lowers("BitCast")
def bitcast(site: Site, x: Node) -> Node:
    dtype = _element_type(site)
    x = ops.cast(x, dtypes.uint8) if x.dtype == dtypes.bool_ else x
    return ops.cast(ops.bitcast(x, dtypes.uint8 if dtype == dtypes.bool_ else dtype), dtype)


@lowers("Relu")
def relu(site: Site, x: Node) -> Node:
    return elementwise("max", x, 0)


@lowers("LeakyRelu")
def leaky_relu(site: Site, x: Node) -> Node:
    return activations.leaky_relu(x, site["alpha"])


@lowers("PRelu")
def prelu(site: Site, x: Node, slope: Node) -> Node:
    x, slope = site.symbols.broadcastable(x, slope)
    return ops.where(less(x, 0), mul(x, slope), x)


@lowers("Elu")
def elu(site: Site, x: Node) -> Node:
    return activations.elu(x, site["alpha"])


@lowers("Selu")
def selu(site: Site, x: Node) -> Node:
    return mul(activations.elu(x, site["alpha"]), site["gamma"])


@lowers("Gelu")
def gelu(site: Site, x: Node) -> Node:
    return activations.gelu(x, site.choice("approximate", "none", "tanh") == "tanh")


@lowers("Softplus")
def softplus(site: Site, x: Node) -> Node:
    return activations.softplus(x)


def hard_sigmoid(x: Node, alpha: float, beta: float) -> Node:
    return clip(add(mul(x, alpha), beta), 0, 1)


@lowers("HardSigmoid")
def hard_sigmoid_of(site: Site, x: Node) -> Node:
    return hard_sigmoid(x, site["alpha"], site["beta"])
