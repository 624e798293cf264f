"""Operations along one axis."""

from collections.abc import Sequence

from hal.base.sizes import Size
from hal.graph import ops
from hal.graph.node import Node
from hal.graph.shapes import as_axis


def narrow(x: Node, axis: int, start: Size, length: Size, step: int = 1) -> Node:
    """`length` elements of the axis, from `start` on."""
    axis = as_axis(axis, x.ndim)
    before, after = x.shape[:axis], x.shape[axis + 1 :]
    starts = (*[0] * len(before), start, *[0] * len(after))
    return ops.slice(x, starts, (*before, length, *after), (*[1] * len(before), step, *[1] * len(after)))


def select(x: Node, axis: int, position: Size) -> Node:
    """One position of the axis, which the result lacks."""
    axis = as_axis(axis, x.ndim)
    return ops.reshape(narrow(x, axis, position, 1), x.shape[:axis] + x.shape[axis + 1 :])


def along(x: Node, axis: int, rank: int) -> Node:
    """x, shaped so that it broadcasts with its first axis on `axis` of an array of `rank` dimensions."""
    return ops.reshape(x, (*x.shape, *[1] * (rank - as_axis(axis, rank) - x.ndim)))


def top_k(x: Node, k: Size, axis: int = -1, largest: bool = True) -> tuple[Node, Node]:
    """The k greatest or least values in order, and their positions. Ties keep their order."""
    positions = narrow(ops.sort(x, axis, descending=largest, positions=True), axis, 0, k)
    return ops.take_along_axis(x, positions, axis, mode="clip"), positions


def tile(x: Node, counts: Sequence[Size]) -> Node:
    """x, repeated whole along each axis. There is a count for each."""
    pairs = list(zip(counts, x.shape, strict=True))
    spread = ops.reshape(x, [n for extent in x.shape for n in (1, extent)])
    return ops.reshape(ops.broadcast(spread, [n for pair in pairs for n in pair]), [a * b for a, b in pairs])
