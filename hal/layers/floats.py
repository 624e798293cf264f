"""The precision in which layers compute: narrow floats are widened, and the result is rounded once."""

from collections.abc import Iterable
from typing import TypeAlias

from hal.base import dtypes, sizes
from hal.base.dtypes import DType
from hal.base.sizes import Poly
from hal.graph import ops
from hal.graph.node import Node
from hal.graph.ops import elementwise
from hal.graph.ops.pointwise import Operand, as_node
from hal.graph.shapes import as_axes

Axes: TypeAlias = int | Iterable[int] | None


def widen(x: Node) -> Node:
    return ops.cast(x, dtypes.widened(x.dtype))


def like(operand: Operand, x: Node) -> Node:
    """A number, a size or a node, in x's dtype."""
    return ops.cast(as_node(operand, x.dtype), x.dtype)


def good_for(dtype: DType, node: Node) -> Node:
    """An elementwise node whose error matters only as far as `dtype` can show it."""
    return Node(node.op, node.inputs, node.shape, node.dtype, 16 if dtype in dtypes.HALVES else None)


def average(x: Node, axis: Axes, keepdims: bool, correction: float = 0) -> Node:
    """The sum of a float or complex node, over its count less `correction`."""
    axes = as_axes(axis, x.ndim)
    count = sizes.product([x.shape[i] for i in axes])
    if not isinstance(count, Poly):
        divisor = ops.const(max(count - correction, 0), x.dtype)
    else:
        divisor = ops.size_value(count, dtypes.real_of(x.dtype))
        if correction:
            divisor = elementwise("max", elementwise("sub", divisor, correction), 0)
    return elementwise("div", ops.reduce("add", x, axes, keepdims), ops.cast(divisor, x.dtype))
