"""NumPy's advanced indexing. A key's items are ints, slices, None, Ellipsis, nodes and NumPy arrays."""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from hal.base import dtypes, sizes
from hal.base.sizes import Shape
from hal.graph import ops
from hal.graph.node import Node
from hal.graph.ops.indexing import Mode
from hal.graph.shapes import broadcast_shapes, padded
from hal.layers.masks import nonzero
from hal.lazy import views

Key = tuple[Any, ...]


class Host(NamedTuple):
    """The ways to and from the array's device."""

    upload: Callable[[Any], Node]
    read: Callable[[Node], int]  # takes a node that no array has


class _Run(NamedTuple):
    """A slice of one axis, and the result's axis that runs along it."""

    positions: range
    axis: int


class _Selection(NamedTuple):
    picks: list[Node | _Run]  # for each axis of the array
    shape: Shape
    mode: Mode


def as_item(given: Any) -> Any:
    """A host value as an item of a key."""
    if given is None or given is ... or isinstance(given, slice):
        return given
    if isinstance(given, (int, np.integer)) and not isinstance(given, bool):
        return operator.index(given)
    array = np.asarray(given)
    if array.dtype.kind not in "biu" and (array.size or isinstance(given, np.ndarray)):
        raise IndexError(
            f"only integers, slices, ..., None and integer or bool arrays are indices, not {given!r}"
        )
    return array if array.dtype.kind in "biu" else array.astype(np.int64)


def is_advanced(key: Key) -> bool:
    return any(map(_is_array, key))


def fitted(value: Node, shape: Shape) -> Node:
    """`value` broadcast to `shape`, as an assignment does it: leading axes of size 1 may be dropped."""
    return ops.broadcast(_trimmed(value, len(shape)), shape)


def _trimmed(value: Node, rank: int) -> Node:
    extra = value.ndim - rank
    return ops.reshape(value, value.shape[extra:]) if extra > 0 and set(value.shape[:extra]) == {1} else value


def read(x: Node, key: Key, host: Host) -> Node:
    """A new node for `x[key]`."""
    picks, shape, mode = _select(x.shape, key, host)
    runs = [range(_extent(n)) if isinstance(p, Node) else p.positions for p, n in zip(picks, x.shape)]
    if any(run != range(_extent(n)) for run, n in zip(runs, x.shape)):
        starts, steps = [run.start if run else 0 for run in runs], [_step(run) for run in runs]
        x = ops.slice(x, starts, map(len, runs), steps)
    return ops.gather(x, [p if isinstance(p, Node) else p.axis for p in picks], shape, mode)


def write(x: Node, key: Key, value: Node, host: Host) -> Node:
    """The value of `x` after `x[key] = value`."""
    if (blended := _write_under_mask(x, key, value, host)) is not None:
        return blended
    picks, shape, mode = _select(x.shape, key, host)

    # A slice becomes computed indices, so that the scatter works on all of x, in place.
    def index(run: _Run, extent: int) -> Node | int:
        if run.positions == range(extent):
            return run.axis
        counter = ops.iota((len(run.positions), *[1] * (len(shape) - run.axis - 1)))
        return ops.elementwise(
            "add", ops.elementwise("mul", counter, _step(run.positions)), run.positions.start
        )

    at = [p if isinstance(p, Node) else index(p, _extent(n)) for p, n in zip(picks, x.shape)]
    return ops.scatter(x, at, fitted(value, shape), "set", mode)


def _write_under_mask(x: Node, key: Key, value: Node, host: Host) -> Node | None:
    """The write as a `where`, if the key's only array is a mask and the value is the same all along it."""
    arrays = [item for item in key if _is_array(item)]
    if len(arrays) != 1 or not _is_mask(mask := arrays[0]) or 0 in mask.shape:
        return None
    items = _expanded(x.shape, key)
    before, kept = _axes_before(items, _is_array), sum(map(_gives_an_axis, items))
    value = _trimmed(value, kept + 1)
    extents = list(padded(value.shape, kept + 1))
    if value.ndim > kept + 1 or extents.pop(_block_position(key, items)) != 1:
        return None
    value = ops.reshape(value, (*extents[:before], *[1] * mask.ndim, *extents[before:]))
    whole = tuple(map(_extent, x.shape))
    basic = [part for item in items for part in ([slice(None)] * mask.ndim if item is mask else [item])]
    steps = tuple(views.basic_index(whole, tuple(basic)))
    old, layout = views.read(x, steps), views.layout_of(whole, steps)
    assert layout is not None
    chosen = ops.reshape(_on_device(mask, host), (*mask.shape, *[1] * (kept - before)))
    new = ops.where(chosen, ops.broadcast(value, old.shape), old)
    return ops.assign(x, new, layout.strides, layout.offset) if steps else new


def _select(source: Shape, key: Key, host: Host) -> _Selection:
    items = _expanded(source, key)
    found: list[Any] = []  # for each axis: a range, an int, a NumPy array or a node
    shapes: list[Shape] = []
    extents: list[int] = []  # of the axes that slices and None give
    axes: dict[int, int] = {}
    for item in items:
        if item is None:
            extents.append(1)
        elif isinstance(item, slice):
            axes[len(found)] = len(extents)
            found.append(range(*item.indices(_extent(source[len(found)]))))
            extents.append(len(found[-1]))
        elif _is_mask(item):
            positions = nonzero(item, host.read) if isinstance(item, Node) else np.atleast_1d(item).nonzero()
            shapes.append(positions[0].shape)
            found += positions[: item.ndim]
        else:
            shapes.append(getattr(item, "shape", ()))
            found.append(item)
    try:
        block = broadcast_shapes(*shapes)
    except ValueError:
        listed = " ".join(map(str, shapes))
        message = f"shape mismatch: indexing arrays could not be broadcast together with shapes {listed}"
        raise IndexError(message) from None
    start = _block_position(key, items)

    def pick(axis: int, index: Any) -> Node | _Run:
        if isinstance(index, range):
            return _Run(index, axes[axis] + (len(block) if axes[axis] >= start else 0))
        if not isinstance(index, Node) and (0 not in block or not np.ndim(index)):
            _check_bounds(np.asarray(index), axis, _extent(source[axis]))
        node = _on_device(index, host)
        return ops.reshape(node, (*node.shape, *[1] * (len(extents) - start))) if node.shape else node

    unchecked = any(isinstance(item, Node) and not _is_mask(item) for item in items)
    shape = (*extents[:start], *block, *extents[start:])
    return _Selection([pick(*pair) for pair in enumerate(found)], shape, "raise" if unchecked else "clip")


def _expanded(source: Shape, key: Key) -> list[Any]:
    """The key with slices for the axes that it leaves out. Checks that its masks fit."""
    items = views.expand_ellipsis(key, len(source), sum(map(_axes_taken, key)))
    first = 0
    for item in items:
        for axis, extent in enumerate(item.shape if _is_mask(item) else (), first):
            if extent not in (0, source[axis]):
                raise IndexError(
                    f"boolean index did not match indexed array along axis {axis}; size of axis is "
                    f"{source[axis]} but size of corresponding boolean axis is {extent}"
                )
        first += _axes_taken(item)
    return items


def _block_position(key: Key, items: list[Any]) -> int:
    """Where the index arrays' axes go in the result: in their place if they are adjacent, else first."""
    advanced = [i for i, item in enumerate(key) if item is not ... and not _gives_an_axis(item)]
    adjacent = advanced[-1] - advanced[0] < len(advanced)
    return _axes_before(items, lambda item: not _gives_an_axis(item)) if adjacent else 0


def _axes_before(items: list[Any], wanted: Callable[[Any], bool]) -> int:
    return sum(map(_gives_an_axis, items[: [*map(wanted, items)].index(True)]))


def _check_bounds(index: Any, axis: int, extent: int) -> None:
    outside = index[(index < -extent) | (index >= extent)]
    if outside.size:
        raise IndexError(f"index {outside[0]} is out of bounds for axis {axis} with size {extent}")


def _on_device(index: Any, host: Host) -> Node:
    return index if isinstance(index, Node) else host.upload(index)


def _is_array(item: Any) -> bool:
    return isinstance(item, (Node, np.ndarray))


def _is_mask(item: Any) -> bool:
    return _is_array(item) and item.dtype == dtypes.bool_


def _gives_an_axis(item: Any) -> bool:
    return item is None or isinstance(item, slice)


def _axes_taken(item: Any) -> int:
    return int(item.ndim if _is_mask(item) else item is not None and item is not ...)


def _step(run: range) -> int:
    return run.step if len(run) > 1 else 1


_extent = sizes.estimate  # an array's sizes are never symbolic
