"""Sorting, and the searches and set functions that rest on it."""

from typing import Any, NamedTuple

from hal.array_api.conversion import as_arrays, asarray, compute
from hal.array_api.creation import arange
from hal.array_api.manipulation import diff
from hal.array_api.statistics import cumulative_sum
from hal.base import dtypes, sizes
from hal.graph import ops
from hal.graph.node import Node
from hal.layers import masks
from hal.layers.complex_parts import parts
from hal.layers.sorting import bisect, order_by
from hal.lazy.array import Array, apply, from_node, host_of, node_of

_FEW = 32  # up to this many values are compared directly, rather than sorted and searched


def argsort(x: Array, /, axis: int = -1, *, descending: bool = False, stable: bool = True) -> Array:
    """Always stable. NaN is the greatest value, and complex numbers go by their real parts first."""
    return compute(lambda x: order_by(parts(x), axis, descending), x)


def sort(x: Array, /, axis: int = -1, *, descending: bool = False, stable: bool = True) -> Array:
    """The elements in the order of `argsort`."""

    def build(x: Node) -> Node:
        if x.dtype in dtypes.COMPLEX:
            return ops.take_along_axis(x, order_by(parts(x), axis, descending), axis, "clip")
        return ops.sort(x, axis, descending)

    return compute(build, x)


def searchsorted(x1: Array, x2: Any, /, side: str = "left", sorter: Array | None = None) -> Array:
    x1, x2 = as_arrays(x1, x2)
    if side not in ("left", "right"):
        raise ValueError(f"side must be 'left' or 'right', not {side!r}")
    if x1.ndim != 1:
        raise ValueError(f"searchsorted searches an array of 1 dimension, not of shape {x1.shape}")
    ordered = x1 if sorter is None else x1[sorter]
    if ordered.shape != x1.shape:
        raise ValueError(f"the sorter has shape {ordered.shape}, but the array has shape {x1.shape}")
    return compute(lambda ordered, values: bisect(ordered, values, side == "right"), ordered, x2)


def isin(x1: Any, x2: Any, /, *, invert: bool = False) -> Array:
    def build(x: Node, pool: Node) -> Node:
        count = sizes.estimate(sizes.product(pool.shape))
        pool = ops.reshape(pool, count)
        if count <= _FEW or x.dtype in dtypes.COMPLEX:
            found = ops.reduce("max", ops.elementwise("eq", ops.reshape(x, (*x.shape, 1)), pool), -1)
        else:
            pool = ops.sort(pool)
            found = ops.elementwise("eq", x, ops.take(pool, bisect(pool, x, right=False), mode="clip"))
        return ops.elementwise("not", found) if invert else found

    x1, x2 = as_arrays(x1, x2)
    kinds = {x1.dtype, x2.dtype}
    if dtypes.uint64 in kinds and not kinds.isdisjoint(dtypes.SIGNED):
        # No dtype holds both, and they can be equal only where neither has its top bit set.
        a, b = x1.astype(dtypes.int64), x2.astype(dtypes.int64)
        found: Array = (isin(a, b) & (a >= 0)) ^ bool(invert)
        return found
    return compute(build, x1, x2)


def nonzero(x: Array, /) -> tuple[Array, ...]:
    x = asarray(x, dtypes.bool_)
    if not x.ndim:
        raise ValueError("Calling nonzero on 0d arrays is not allowed")
    return tuple(from_node(node, x.device) for node in masks.nonzero(node_of(x), host_of(x.device).read))


class UniqueAll(NamedTuple):
    values: Array
    indices: Array
    inverse_indices: Array
    counts: Array


class UniqueCounts(NamedTuple):
    values: Array
    counts: Array


class UniqueInverse(NamedTuple):
    values: Array
    inverse_indices: Array


def _pick(x: Array, positions: Array) -> Array:
    return apply(lambda x, positions: ops.take(x, positions, mode="clip"), x, positions)


def _runs(ordered: Array) -> tuple[Array, Array]:
    """Whether each element of a sorted vector starts a run of equal ones, and the positions that do."""
    if not ordered.size:
        return ordered != ordered, arange(0, device=ordered.device)
    starts = apply(lambda changes: ops.pad(changes, [(1, 0)], True), ordered[1:] != ordered[:-1])
    return starts, nonzero(starts)[0]


def unique_values(x: Array, /) -> Array:
    """In ascending order. Each NaN counts as distinct."""
    return unique_counts(x).values


def unique_counts(x: Array, /) -> UniqueCounts:
    x = asarray(x)
    ordered = sort(x.reshape(x.size))
    _, firsts = _runs(ordered)
    return UniqueCounts(_pick(ordered, firsts), diff(firsts, append=x.size))


def unique_inverse(x: Array, /) -> UniqueInverse:
    found = unique_all(x)
    return UniqueInverse(found.values, found.inverse_indices)


def unique_all(x: Array, /) -> UniqueAll:
    x = asarray(x)
    flat = x.reshape(x.size)
    order = argsort(flat)
    ordered = _pick(flat, order)
    starts, firsts = _runs(ordered)
    labels = cumulative_sum(starts) - 1
    inverse = apply(
        lambda at, labels: ops.scatter(ops.empty(at.shape, at.dtype), [at], labels, mode="clip"),
        order,
        labels,
    )
    counts = diff(firsts, append=x.size)
    return UniqueAll(_pick(ordered, firsts), _pick(order, firsts), inverse.reshape(x.shape), counts)
