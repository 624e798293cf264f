"""Sorting by several keys, and searching what is sorted."""

from collections.abc import Sequence

from hal.base import dtypes, sizes
from hal.graph import ops
from hal.graph.node import Node


def order_by(keys: Sequence[Node], axis: int, descending: bool = False) -> Node:
    """The positions that sort stably by the first key, and equal ones by the next, and so on."""
    order = ops.sort(keys[-1], axis, descending, positions=True)
    for key in reversed(keys[:-1]):
        further = ops.sort(ops.take_along_axis(key, order, axis, "clip"), axis, descending, positions=True)
        order = ops.take_along_axis(order, further, axis, "clip")
    return order


def _precedes(a: Node, b: Node) -> Node:
    """a < b in the order of sorting."""
    if a.dtype not in dtypes.FLOATS:
        return ops.elementwise("lt", a, b)
    return ops.elementwise(
        "and", ops.elementwise("eq", a, a), ops.elementwise("not", ops.elementwise("le", b, a))
    )


def bisect(ordered: Node, values: Node, right: bool) -> Node:
    """A binary search of the last axis, with no branch: each step settles one bit of the answer."""
    count = sizes.estimate(ordered.shape[-1])
    take = ops.take if ordered.ndim == 1 else ops.take_along_axis
    found = ops.const(0, dtypes.int64, values.shape)
    for bit in reversed(range(count.bit_length())):
        tried = ops.elementwise("min", ops.elementwise("add", found, 1 << bit), count)
        last = take(ordered, ops.elementwise("sub", tried, 1), -1, "clip")
        if right:
            found = ops.where(_precedes(values, last), found, tried)
        else:
            found = ops.where(_precedes(last, values), tried, found)
    return found
