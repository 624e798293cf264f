"""Results whose size depends on a mask."""

from collections.abc import Callable

from hal.base import dtypes, sizes
from hal.base.sizes import Size
from hal.graph import ops
from hal.graph.node import Node


def nonzero(mask: Node, read_count: Callable[[Node], Size]) -> list[Node]:
    """For each axis, the positions at which a mask holds. Only their count comes to the host."""
    count = read_count(ops.reduce("add", ops.cast(mask, dtypes.int64)))
    flat = ops.reshape(mask, sizes.product(mask.shape))
    ranks = ops.elementwise("sub", ops.scan("add", ops.cast(flat, dtypes.int64), 0), 1)
    slots = ops.where(flat, ranks, count)
    rest = ops.scatter(ops.const(0, dtypes.int64, (count,)), [slots], ops.iota(flat.shape), mode="fill")
    positions = []
    for extent in mask.shape[:0:-1]:
        positions.append(ops.elementwise("mod", rest, extent))
        rest = ops.elementwise("floor_div", rest, extent)
    return [rest, *positions[::-1]]
