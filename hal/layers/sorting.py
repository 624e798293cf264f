"""Sorting by several keys."""

from collections.abc import Sequence

from hal.graph import ops
from hal.graph.node import Node


def order_by(keys: Sequence[Node], axis: int, descending: bool = False) -> Node:
    """The positions that sort stably by the first key, and equal ones by the next, and so on."""
    order = ops.sort(keys[-1], axis, descending, positions=True)
    for key in reversed(keys[:-1]):
        further = ops.sort(ops.take_along_axis(key, order, axis, "clip"), axis, descending, positions=True)
        order = ops.take_along_axis(order, further, axis, "clip")
    return order
