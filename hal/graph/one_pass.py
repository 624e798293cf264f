"""Variances in one pass, for float32 data that would otherwise come from memory twice.

With y = x - x[0] in float64, the sum of (x - c)² is Σy² - 2 e Σy + n e², where e = c - x[0]. It is at least
1 / (n + 1) of Σy², so for any n here the 29 spare bits cover what cancels.
"""

from collections.abc import Sequence

from hal.base import sizes
from hal.base.dtypes import float32, float64
from hal.graph import ops
from hal.graph.node import Node, rewrite
from hal.graph.ops import elementwise
from hal.kir.target import Target

_LONGEST = 1 << 24  # terms
_CACHED_ROW = 1 << 16  # terms; the second pass over a shorter, dense row finds it close by
_NEAR = 6  # nodes between a sum and the mean that is made of it


def with_one_pass_variances(outputs: Sequence[Node], target: Target) -> list[Node]:
    def rule(node: Node, inputs: list[Node]) -> Node:
        node = node.on(inputs)
        found = _in_one_pass(node, target.cache_bytes[2]) if node.op == "reduce" else None
        return node if found is None else found

    return rewrite(outputs, rule) if "float64" in target.native else list(outputs)


def _in_one_pass(node: Node, cache_bytes: int) -> Node | None:
    (square,), (kind, axes) = node.inputs, node.attr
    if (
        kind != "add"
        or node.dtype != float32
        or square.op != "mul"
        or square.inputs[0] is not square.inputs[1]
    ):
        return None
    deviation = square.inputs[0]
    if deviation.op != "sub" or deviation.inputs[0].shape != square.shape:
        return None
    x, centre = deviation.inputs
    kept = tuple(1 if i in axes else n for i, n in enumerate(x.shape))
    count = sizes.product(x.shape[i] for i in axes)
    cached = x.ndim - 1 in axes and sizes.estimate(count) <= _CACHED_ROW
    if cached or 4 * sizes.estimate(sizes.product(x.shape)) <= cache_bytes or not _is_short(count):
        return None
    if (1,) * (x.ndim - centre.ndim) + centre.shape != kept or not _follows_a_sum(centre, x):
        return None
    first = ops.cast(ops.slice(x, [0] * x.ndim, kept), float64)
    y, e = (elementwise("sub", ops.cast(z, float64), first) for z in (x, centre))
    squares, total = (ops.reduce("add", z, axes, keepdims=True) for z in (elementwise("mul", y, y), y))
    spread = elementwise("fma", e, elementwise("fma", e, count, elementwise("mul", total, -2)), squares)
    return ops.reshape(ops.cast(spread, float32), node.shape)


def _is_short(count: sizes.Size) -> bool:
    """The hint of the last bucket of sizes says nothing of how large they get."""
    return sizes.estimate(count) <= (_LONGEST if isinstance(count, int) else _CACHED_ROW)


def _follows_a_sum(centre: Node, x: Node) -> bool:
    for _ in range(_NEAR):
        if centre.op == "reduce" or not centre.inputs:
            break
        centre = centre.inputs[0]
    return centre.op == "reduce" and centre.inputs[0] is x
