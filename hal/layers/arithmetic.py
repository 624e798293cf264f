"""Short names for the commonest elementwise functions, so that formulas read as formulas."""

from functools import partial

from hal.graph.node import Node
from hal.graph.ops import elementwise
from hal.graph.ops.pointwise import Operand

add = partial(elementwise, "add")
sub = partial(elementwise, "sub")
mul = partial(elementwise, "mul")
div = partial(elementwise, "div")
less = partial(elementwise, "lt")
at_most = partial(elementwise, "le")
equal = partial(elementwise, "eq")
both = partial(elementwise, "and")
either = partial(elementwise, "or")


def clip(x: Node, low: Operand, high: Operand) -> Node:
    return elementwise("min", elementwise("max", x, low), high)


def within(x: Node, low: Operand, high: Operand) -> Node:
    return both(at_most(low, x), at_most(x, high))
