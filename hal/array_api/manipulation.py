"""Functions that rearrange elements. Those that give a view in NumPy give one here."""

import functools
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from hal.array_api.conversion import as_arrays, asarray, compute
from hal.base import dtypes, sizes
from hal.graph import ops, shapes
from hal.graph.node import Node
from hal.graph.shapes import as_axes, as_axis, as_shape, padded
from hal.layers.axes import tile as tiled
from hal.lazy.array import Array

Axes = int | Iterable[int]


def along(axis: int, item: Any) -> tuple[Any, ...]:
    """The key that indexes one axis."""
    return (*[slice(None)] * axis, item, ...)


def reshape(x: Array, /, shape: Any, *, copy: bool | None = None) -> Array:
    return asarray(x).reshape(shape, copy=copy)


def permute_dims(x: Array, /, axes: Iterable[int]) -> Array:
    return asarray(x).transpose(axes)


def broadcast_to(x: Array, /, shape: Any) -> Array:
    return asarray(x).broadcast_to(shape)


def broadcast_shapes(*given: Any) -> tuple[int, ...]:
    return tuple(map(sizes.estimate, shapes.broadcast_shapes(*(as_shape(s, dtypes.bool_) for s in given))))


def broadcast_arrays(*arrays: Array) -> tuple[Array, ...]:
    given = as_arrays(*arrays)
    shape = broadcast_shapes(*(x.shape for x in given))
    return tuple(x.broadcast_to(shape) for x in given)


def expand_dims(x: Array, /, axis: Axes = 0) -> Array:
    x = asarray(x)
    given = tuple(axis) if isinstance(axis, Iterable) else (axis,)
    rank, extents = x.ndim + len(given), iter(x.shape)
    new = as_axes(given, rank)
    return x.reshape([1 if i in new else next(extents) for i in range(rank)])


def squeeze(x: Array, /, axis: Axes | None = None) -> Array:
    x = asarray(x)
    dropped = [i for i, n in enumerate(x.shape) if n == 1] if axis is None else as_axes(axis, x.ndim)
    if any(x.shape[i] != 1 for i in dropped):
        raise ValueError(f"cannot squeeze out axis {axis} of shape {x.shape}: its size is not 1")
    return x.reshape([n for i, n in enumerate(x.shape) if i not in dropped])


def moveaxis(x: Array, source: Axes, destination: Axes, /) -> Array:
    x = asarray(x)
    old, new = as_axes(source, x.ndim), as_axes(destination, x.ndim)
    if len(old) != len(new):
        raise ValueError(f"source {source} and destination {destination} must have as many axes")
    moved, others = dict(zip(new, old)), (i for i in range(x.ndim) if i not in old)
    return x.transpose([moved[i] if i in moved else next(others) for i in range(x.ndim)])


def flip(x: Array, /, axis: Axes | None = None) -> Array:
    x = asarray(x)
    flipped = as_axes(axis, x.ndim)
    return x[(*[slice(None, None, -1 if i in flipped else 1) for i in range(x.ndim)], ...)]


def unstack(x: Array, /, *, axis: int = 0) -> tuple[Array, ...]:
    x = asarray(x)
    axis = as_axis(axis, x.ndim)
    return tuple(x[along(axis, i)] for i in range(x.shape[axis]))


def concat(arrays: Sequence[Array], /, axis: int | None = 0) -> Array:
    pieces = as_arrays(*arrays)
    if not pieces:
        raise ValueError("need at least one array to concatenate")
    if axis is None:
        return concat([x.reshape(x.size) for x in pieces])
    return compute(lambda *nodes: ops.concat(nodes, axis), *pieces)


def stack(arrays: Sequence[Array], /, axis: int = 0) -> Array:
    pieces = as_arrays(*arrays)
    if len({x.shape for x in pieces}) > 1:
        raise ValueError(f"all input arrays must have the same shape, not {[x.shape for x in pieces]}")
    return concat([expand_dims(x, axis) for x in pieces], axis)


def roll(x: Array, /, shift: Axes, axis: Axes | None = None) -> Array:
    x = asarray(x)
    if axis is None:
        return roll(x.reshape(x.size), shift, 0).reshape(x.shape)
    shifts, axes = (tuple(given) if isinstance(given, Iterable) else (given,) for given in (shift, axis))
    moves = [(int(n), as_axis(int(i), x.ndim)) for n, i in np.broadcast(shifts, axes)]
    return functools.reduce(lambda rolled, move: _rolled(rolled, *move), moves, x.copy())


def _rolled(x: Array, shift: int, axis: int) -> Array:
    cut = -shift % max(x.shape[axis], 1)
    return concat([x[along(axis, slice(cut, None))], x[along(axis, slice(cut))]], axis) if cut else x


def tile(x: Array, repetitions: Any, /) -> Array:
    def build(x: Node) -> Node:
        counts = as_shape(repetitions, dtypes.bool_)
        return tiled(ops.reshape(x, padded(x.shape, len(counts))), padded(counts, x.ndim))

    return compute(build, x)


def diff(x: Array, /, n: int = 1, axis: int = -1, prepend: Any = None, append: Any = None) -> Array:
    x = asarray(x)
    if n < 0:
        raise ValueError(f"order must be non-negative but got {n}")
    if not x.ndim:
        raise ValueError("diff requires input that is at least one dimensional")
    axis = as_axis(axis, x.ndim)
    pieces = as_arrays(*(piece for piece in (prepend, x, append) if piece is not None))
    if n and len(pieces) > 1:
        edge = (*x.shape[:axis], 1, *x.shape[axis + 1 :])
        x = concat([piece if piece.ndim else piece.broadcast_to(edge) for piece in pieces], axis)
    for _ in range(n):
        later, earlier = x[along(axis, slice(1, None))], x[along(axis, slice(-1))]
        x = later != earlier if x.dtype == dtypes.bool_ else later - earlier
    return x
