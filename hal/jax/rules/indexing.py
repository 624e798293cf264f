"""XLA's general gather and scatter. A negative index is out of range, and a window moves or drops whole."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

from jax.lax import GatherScatterMode

from hal.base import dtypes
from hal.graph import ops
from hal.graph.node import Node
from hal.graph.ops.movement import as_position
from hal.jax.lowering import Equation, Rule, extents, number
from hal.layers.arithmetic import add, both, clip, within
from hal.layers.axes import along, select


class _Axes(NamedTuple):
    """The dimension numbers of either primitive. The "values" are the gather's result, or the updates."""

    window: Sequence[int]  # of the values: those that run through a window
    collapsed: Sequence[int]  # of the operand: those along which a window has one element and no axis
    indexed: Sequence[int]  # of the operand: the one for each entry of an index vector
    batched: Sequence[int]  # of the operand: those that pair up with...
    index_batched: Sequence[int]  # ...these of the indices


def _locate(
    e: Equation, x: Node, indices: Node, shape: tuple[int, ...]
) -> tuple[list[Node | int], list[Node]]:
    """Where in x each of the values lies, as `ops.gather` takes it, and whether its window fits unmoved."""
    axes = _Axes(*e.params["dimension_numbers"])
    batch = [i for i in range(len(shape)) if i not in axes.window]
    spanned = [i for i in range(x.ndim) if i not in (*axes.collapsed, *axes.batched)]
    running = dict(zip(spanned, axes.window)) | {
        i: batch[j] for i, j in zip(axes.batched, axes.index_batched)
    }
    spread = [1 if i in axes.window else n for i, n in enumerate(shape)]
    at: list[Node | int] = []
    fits = []
    for axis, extent in enumerate(extents(x)):
        own = running.get(axis)
        length = 1 if own is None else shape[own]
        position = ops.const(0, "int64") if own is None else along(ops.iota(length), own, len(shape))
        if axis in axes.indexed:
            start = ops.reshape(as_position(select(indices, -1, axes.indexed.index(axis))), spread)
            fits.append(within(start, 0, extent - length))
            start = clip(start, 0, extent - length)
            position = start if own is None else add(position, start)
        at.append(own if own is not None and length == extent else position)
    return at, fits


def _mode(e: Equation) -> GatherScatterMode:
    mode: GatherScatterMode = e.params["mode"]
    if mode.name not in ("CLIP", "FILL_OR_DROP", "PROMISE_IN_BOUNDS"):
        raise NotImplementedError(f"the mode {mode.name}")
    return mode


def _gather(e: Equation, x: Node, indices: Node) -> Node:
    at, fits = _locate(e, x, indices, e.shape)
    found = ops.gather(x, at, e.shape, "clip")
    if _mode(e) != GatherScatterMode.FILL_OR_DROP or not fits:
        return found
    return ops.where(functools.reduce(both, fits), found, number(e.params["fill_value"], x.dtype))


def _scatter(combine: str, e: Equation, x: Node, indices: Node, updates: Node) -> Node:
    if 0 in updates.shape:
        return x
    if x.dtype in dtypes.COMPLEX and combine not in ("set", "add"):
        raise NotImplementedError(f"of {x.dtype}")
    at, fits = _locate(e, x, indices, extents(updates))
    if combine == "set" and e.params["update_jaxpr"] is not None:
        if not e.params["unique_indices"]:
            raise NotImplementedError("a function of the old values, at indices that may repeat")
        old = ops.gather(x, at, updates.shape, "clip")
        (updates,) = e.lowering.each(e.params["update_jaxpr"], old, updates)
    if not x.ndim:
        x, at = ops.reshape(x, 1), [ops.const(0, "int64")]
    if _mode(e) != GatherScatterMode.CLIP and fits:  # one index past the end drops the update
        axis = next((i for i, index in enumerate(at) if isinstance(index, Node)), 0)
        index = at[axis]
        index = index if isinstance(index, Node) else along(ops.iota(x.shape[axis]), index, updates.ndim)
        at[axis] = ops.where(functools.reduce(both, fits), index, x.shape[axis])
    return ops.reshape(ops.scatter(x, at, updates, combine, "fill"), e.shape)


RULES: dict[str, Rule] = {
    "gather": _gather,
    "scatter": functools.partial(_scatter, "set"),
    **{f"scatter-{kind}": functools.partial(_scatter, kind) for kind in ("add", "mul", "min", "max")},
    "scatter-sub": lambda e, x, at, updates: _scatter("add", e, x, at, ops.elementwise("neg", updates)),
}
