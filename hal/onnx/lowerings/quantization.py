"""Quantised tensors, and integer products."""

from onnx.helper import tensor_dtype_to_np_dtype

from hal.base import dtypes, sizes
from hal.base.dtypes import DType, float32, int8, int32, uint8
from hal.graph import ops
from hal.graph.node import Node
from hal.graph.ops import elementwise
from hal.graph.shapes import as_axis
from hal.layers.arithmetic import add, div, equal, mul, sub
from hal.layers.axes import along, narrow
from hal.layers.floats import like, widen
from hal.onnx.lowerings.pointwise import converted
from hal.onnx.lowerings.products import matmul
from hal.onnx.lowerings.windows import conv
from hal.onnx.site import Site
from hal.onnx.table import lowers


def _on_axis(parameter: Node, x: Node, axis: int) -> Node:
    """One number, a vector along `axis`, or something that broadcasts as it is."""
    if sizes.product(parameter.shape) == 1:
        return ops.reshape(parameter, ())
    return along(parameter, axis, x.ndim) if parameter.ndim == 1 else parameter


def _spread(site: Site, parameter: Node, x: Node) -> Node:
    block = site["block_size"]
    if not block or sizes.product(parameter.shape) == 1:
        return _on_axis(parameter, x, 1 if site["axis"] is None else site["axis"])
    axis = as_axis(site["axis"], x.ndim)
    before, after = parameter.shape[: axis + 1], parameter.shape[axis + 1 :]
    blocks = ops.broadcast(ops.reshape(parameter, (*before, 1, *after)), (*before, block, *after))
    return narrow(ops.reshape(blocks, (*before[:-1], before[-1] * block, *after)), axis, 0, x.shape[axis])


def _codes(levels: Node, zero_point: Node) -> Node:
    """The nearest integers of the zero point's dtype. A cast saturates."""
    return ops.cast(
        add(elementwise("rint", widen(levels)), like(zero_point, widen(levels))), zero_point.dtype
    )


@lowers("QuantizeLinear")
def quantize(site: Site, x: Node, scale: Node, zero_point: Node | None = None) -> Node:
    dtype = uint8 if site["output_dtype"] is None else site["output_dtype"]
    zero = _spread(site, zero_point, x) if zero_point is not None else ops.const(0, dtype)
    precision = scale.dtype if scale.dtype in dtypes.FLOATS else float32
    precision = tensor_dtype_to_np_dtype(site["precision"]) if site["precision"] else precision
    dividend, divisor = (widen(ops.cast(y, precision)) for y in (x, _spread(site, scale, x)))
    levels = ops.cast(div(dividend, divisor), precision)
    if zero.dtype in dtypes.INTEGERS:
        return _codes(levels, zero)
    return converted(sub(levels, elementwise("neg", like(zero, levels))), zero.dtype, site["saturate"] != 0)


@lowers("DequantizeLinear")
def dequantize(site: Site, x: Node, scale: Node, zero_point: Node | None = None) -> Node:
    levels = ops.cast(x, float32)
    if zero_point is not None:
        levels = sub(levels, like(_spread(site, zero_point, x), levels))
    dtype = scale.dtype if site["output_dtype"] is None else site["output_dtype"]
    return ops.cast(mul(levels, like(_spread(site, scale, x), levels)), dtype)


@lowers("DynamicQuantizeLinear")
def quantize_by_range(site: Site, x: Node) -> tuple[Node, ...]:
    low, high = (elementwise(kind, ops.reduce(kind, x), 0) for kind in ("min", "max"))
    scale = ops.where(equal(high, low), 1, div(sub(high, low), 255))
    zero_point = ops.cast(elementwise("rint", div(elementwise("neg", low), scale)), uint8)
    return _codes(div(x, scale), zero_point), scale, zero_point


def _levels(x: Node, zero_point: Node | None, axis: int) -> Node:
    wide = ops.cast(x, int32 if x.dtype in dtypes.INTEGERS else float32)
    return sub(wide, like(_on_axis(zero_point, x, axis), wide)) if zero_point is not None else wide


def _signed(x: Node | None, dtype: DType) -> Node:
    """8-bit codes or their zero point, shifted to fit an int8, as int32."""
    x = ops.const(0, dtype) if x is None else x
    return ops.cast(ops.bitcast(elementwise("xor", x, 128), int8) if x.dtype == uint8 else x, int32)


def _is_zero(zero_point: Node | None, dtype: DType) -> bool:
    """Whether `_signed` evidently makes 0 of it."""
    zero_point = ops.const(0, dtype) if zero_point is None else zero_point
    return zero_point.op == "const" and zero_point.attr == (128 if dtype == uint8 else 0)


@lowers("MatMulInteger")
def integer_matmul(
    site: Site, a: Node, b: Node, a_zero: Node | None = None, b_zero: Node | None = None
) -> Node:
    """The zero points are taken off afterwards, so that the product can use 8-bit instructions."""
    if min(a.ndim, b.ndim) < 2 or not {a.dtype, b.dtype} <= {int8, uint8}:
        a, b = _levels(a, a_zero, -2), _levels(b, b_zero, -1)
        return matmul(site, *(x if a.dtype == b.dtype else ops.cast(x, float32) for x in (a, b)))
    left, right = _signed(a, a.dtype), _signed(b, b.dtype)
    left_zero = _on_axis(_signed(a_zero, a.dtype), a, -2)
    y = matmul(site, left, right)
    if not _is_zero(a_zero, a.dtype):
        y = sub(y, mul(left_zero, ops.reduce("add", right, -2, keepdims=True)))
    if not _is_zero(b_zero, b.dtype):
        rows = ops.reduce("add", sub(left, left_zero), -1, keepdims=True)
        y = sub(y, mul(rows, _on_axis(_signed(b_zero, b.dtype), b, -1)))
    return y


@lowers("ConvInteger")
def integer_conv(
    site: Site, x: Node, weight: Node, x_zero: Node | None = None, w_zero: Node | None = None
) -> Node:
    return conv(site, _levels(x, x_zero, 1), _levels(weight, w_zero, 0))


def _requantized(sums: Node, scales: list[Node], zero_point: Node) -> Node:
    left, right, result = (ops.cast(x, float32) for x in scales)
    levels = mul(ops.cast(sums, float32), div(mul(left, right), result))
    if zero_point.dtype in dtypes.INTEGERS:
        return _codes(levels, zero_point)
    return converted(add(levels, like(zero_point, levels)), zero_point.dtype, saturate=True)


@lowers("QLinearMatMul")
def quantized_matmul(site: Site, *operands: Node) -> Node:
    a, a_scale, a_zero, b, b_scale, b_zero, scale, zero_point = operands
    y = integer_matmul(site, a, b, a_zero, b_zero)
    scales = [_on_axis(a_scale, y, -2), _on_axis(b_scale, y, -1), _on_axis(scale, y, -2)]
    return _requantized(y, scales, _on_axis(zero_point, y, -2))


@lowers("QLinearConv")
def quantized_conv(site: Site, *operands: Node) -> Node:
    x, x_scale, x_zero, weight, w_scale, w_zero, scale, zero_point, *bias = operands
    y = conv(site, _levels(x, x_zero, 1), _levels(weight, w_zero, 0), *bias)
    return _requantized(y, [_on_axis(s, y, 1) for s in (x_scale, w_scale, scale)], _on_axis(zero_point, y, 1))
