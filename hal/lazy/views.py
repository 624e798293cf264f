"""Views of a storage. They stay a list of steps, not strides, so that fusion can see through them."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from hal.base import sizes
from hal.graph.node import Node
from hal.runtime.dlpack import Layout, dense_layout

Ints = tuple[int, ...]
_MOST_STEPS = 8  # a longer list becomes one strided step


class Step(NamedTuple):
    """The fields of a reshape, transpose, broadcast, slice or strided node."""

    op: str
    shape: Ints
    attr: Any = None
    sizes: Ints = ()


Steps = tuple[Step, ...]


def strided_step(layout: Layout) -> Step:
    return Step("strided", layout.shape, None, (layout.offset, *layout.strides))


def read(base: Node, steps: Steps) -> Node:
    for op, shape, attr, others in steps:
        if op == "strided" and base.ndim != 1:
            base = Node("reshape", (base,), (sizes.product(base.shape),), base.dtype)
        base = Node(op, (base,), shape, base.dtype, attr, others)
    return base


def extended(base: Ints, steps: Steps, step: Step) -> Steps | None:
    """The steps and one more, or None for a reshape that NumPy could only do by copying."""
    if step.op == "reshape" and steps and steps[-1].op == "reshape":
        steps = steps[:-1]
    if not steps:
        return (step,)
    found = layout_of(base, (*steps, step)) if step.op == "reshape" or len(steps) >= _MOST_STEPS else True
    if found is None:
        return None
    return (
        (strided_step(found),) if isinstance(found, Layout) and len(steps) >= _MOST_STEPS else (*steps, step)
    )


@functools.lru_cache(1024)
def layout_of(base: Ints, steps: Steps) -> Layout | None:
    if not steps:
        return dense_layout(base)
    before, (op, shape, attr, others) = layout_of(base, steps[:-1]), steps[-1]
    assert before is not None
    match op:
        case "transpose":
            return Layout(shape, tuple(before.strides[i] for i in attr), before.offset)
        case "broadcast":
            kept = [0 if n == 1 else stride for n, stride in zip(before.shape, before.strides)]
            return Layout(shape, (0,) * (len(shape) - len(kept)) + tuple(kept), before.offset)
        case "slice":
            offset = before.offset + sum(start * stride for start, stride in zip(others, before.strides))
            strides = tuple(stride * step for stride, step in zip(before.strides, attr))
            return Layout(shape, strides, 0 if 0 in shape else offset)
        case "strided":
            return Layout(shape, others[1:], others[0])
    described = as_strided(np.empty(1, np.uint8), before.shape, before.strides)  # never read
    try:
        return Layout(shape, described.reshape(shape, copy=False).strides, before.offset)
    except ValueError:
        return None


def from_layout(count: int, layout: Layout) -> tuple[Ints, Steps]:
    """A shape for `count` flat elements, and the simplest steps from it to `layout`."""
    order = sorted(range(len(layout.shape)), key=lambda i: -layout.strides[i])
    base = tuple(layout.shape[i] for i in order)
    dense = all(n == 1 or layout.strides[i] == s for i, n, s in zip(order, base, dense_layout(base).strides))
    if not count or (dense and order == sorted(order)):
        return layout.shape, ()
    if dense:
        return base, (Step("transpose", layout.shape, tuple(map(order.index, range(len(order))))),)
    return (count,), (strided_step(layout),)


def basic_index(shape: Ints, key: tuple[Any, ...]) -> list[Step]:
    """The steps for a key of ints, slices, None and at most one Ellipsis."""
    starts, extents, steps, result = (list[int]() for _ in range(4))
    for item in expand_ellipsis(key, len(shape), sum(item is not None and item is not ... for item in key)):
        if item is None:
            result.append(1)
            continue
        n = shape[len(starts)]
        if isinstance(item, slice):
            chosen = range(*item.indices(n))
            result.append(len(chosen))
        elif -n <= item < n:
            chosen = range(item % n, item % n + 1)
        else:
            raise IndexError(f"index {item} is out of bounds for axis {len(starts)} with size {n}")
        starts.append(chosen.start if chosen else 0)
        extents.append(len(chosen))
        steps.append(chosen.step if len(chosen) > 1 else 1)
    found = [Step("slice", tuple(extents), tuple(steps), tuple(starts))]
    if tuple(extents) == shape and set(steps) <= {1}:
        found = []
    return found if result == extents else [*found, Step("reshape", tuple(result))]


def expand_ellipsis(key: tuple[Any, ...], rank: int, indexed: int) -> list[Any]:
    """The key with full slices for the axes that it leaves out, given how many axes it indexes."""
    dots = [i for i, item in enumerate(key) if item is ...] or [len(key)]
    if len(dots) > 1:
        raise IndexError("an index can only have a single ellipsis ('...')")
    if indexed > rank:
        raise IndexError(
            f"too many indices for array: array is {rank}-dimensional, but {indexed} were indexed"
        )
    return [*key[: dots[0]], *[slice(None)] * (rank - indexed), *key[dots[0] + 1 :]]
