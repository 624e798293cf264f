"""What the layers share."""

from collections.abc import Callable
from typing import Any

from hal.array_api.conversion import as_arrays
from hal.base import dtypes
from hal.graph import ops
from hal.graph.node import Node
from hal.lazy.arithmetic import number_node
from hal.lazy.array import Array, apply
from hal.lazy.promotion import operand_dtype, promote


def apply_with_gaps(build: Callable[..., Node], *operands: Any) -> Array:
    """The array that `build` makes of the operands' nodes. One that is None stays None."""

    def with_gaps(*nodes: Node) -> Node:
        given = iter(nodes)
        return build(*(None if x is None else next(given) for x in operands))

    return apply(with_gaps, *as_arrays(*(x for x in operands if x is not None)))


def layer(build: Callable[..., Node], *operands: Any, dtype: Any = None) -> Array:
    """As `apply_with_gaps`, with the operands cast to `dtype`, or else to their common one."""

    def cast(*nodes: Node | None) -> Node:
        common = promote(*{x.dtype for x in nodes if x is not None}) if dtype is None else dtype
        return build(*(None if x is None else ops.cast(x, common) for x in nodes))

    return apply_with_gaps(cast, *operands)


def float_layer(build: Callable[..., Node], *operands: Any) -> Array:
    """A `layer` on floats."""

    def on_floats(first: Node, *others: Node | None) -> Node:
        dtype = operand_dtype("erf", first.dtype)
        if dtype not in dtypes.FLOATS:
            raise TypeError(f"this function takes real numbers, not {dtype}")
        return build(*(None if x is None else ops.cast(x, dtype) for x in (first, *others)))

    return layer(on_floats, *operands)


def wide_number(number: float, x: Node) -> Node:
    """A Python number in the dtype that arithmetic on x is done in."""
    return number_node(number, dtypes.widened(x.dtype))
