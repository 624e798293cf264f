"""The parts of complex nodes."""

from hal.base import dtypes
from hal.graph import ops
from hal.graph.node import Node


def parts(x: Node) -> list[Node]:
    """The real and imaginary parts of a complex node; any other node by itself."""
    return [ops.elementwise(part, x) for part in ("real", "imag")] if x.dtype in dtypes.COMPLEX else [x]


def conjugated(x: Node) -> Node:
    first, *second = parts(x)
    return ops.elementwise("complex", first, ops.elementwise("neg", *second)) if second else x
