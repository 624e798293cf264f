"""Primitives that make or move elements."""

import itertools
from collections.abc import Sequence

from hal.graph import ops
from hal.graph.node import Node
from hal.jax.lowering import Equation, Rule
from hal.layers.axes import narrow, select, tile

# These say how to differentiate, place or schedule a value, and leave it as it is.
_ANNOTATIONS = (
    "copy device_put layout_constraint name optimization_barrier pvary random_clone reshard "
    "sharding_constraint stop_gradient"
)


def inverse(permutation: Sequence[int]) -> list[int]:
    """The positions that would sort it."""
    return sorted(range(len(permutation)), key=permutation.__getitem__)


def _broadcast(e: Equation, x: Node) -> Node:
    axes = e.ints("broadcast_dimensions")
    own = dict(zip(axes, x.shape))
    x = ops.reshape(ops.transpose(x, inverse(axes)), [own.get(i, 1) for i in range(len(e.shape))])
    return ops.broadcast(x, e.shape)


def _reshape(e: Equation, x: Node) -> Node:
    order = e.params.get("dimensions")
    return ops.reshape(x if order is None else ops.transpose(x, order), e.shape)


def _pad(e: Equation, x: Node, fill: Node) -> Node:
    config = e.params["padding_config"]
    return ops.pad(x, [widths[:2] for widths in config], fill, [int(gap) + 1 for *_, gap in config])


def _split(e: Equation, x: Node) -> list[Node]:
    lengths = e.ints("sizes")
    return [narrow(x, e.params["axis"], *span) for span in zip([0, *itertools.accumulate(lengths)], lengths)]


def _stack(e: Equation, *pieces: Node) -> Node:
    axis = e.params["axis"]
    return ops.concat([ops.reshape(x, (*x.shape[:axis], 1, *x.shape[axis:])) for x in pieces], axis)


def _zeros(e: Equation, *like: Node) -> Node:
    return ops.const(0, e.dtype, e.shape)


RULES: dict[str, Rule] = {
    **dict.fromkeys(_ANNOTATIONS.split(), lambda e, *operands: operands),
    "broadcast_in_dim": _broadcast,
    "concatenate": lambda e, *pieces: ops.concat(pieces, e.params["dimension"]),
    "dynamic_slice": lambda e, x, *corner: ops.dynamic_slice(x, corner, e.shape),
    "dynamic_update_slice": lambda e, x, block, *corner: ops.update_slice(x, block, corner),
    "empty": _zeros,
    "empty2": _zeros,
    "iota": lambda e: ops.iota(e.shape, e.params["dimension"], e.dtype),
    "pad": _pad,
    "reshape": _reshape,
    "rev": lambda e, x: ops.flip(x, e.ints("dimensions")),
    "slice": lambda e, x: ops.slice(x, e.ints("start_indices"), e.shape, e.params["strides"]),
    "split": _split,
    "squeeze": lambda e, x: ops.reshape(x, e.shape),
    "stack": _stack,
    "tile": lambda e, x: tile(x, e.ints("reps")),
    "transpose": lambda e, x: ops.transpose(x, e.ints("permutation")),
    "unstack": lambda e, x: [select(x, e.params["axis"], i) for i in range(len(e.results))],
    "zeros_like": _zeros,
}
