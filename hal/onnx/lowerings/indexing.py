"""Reads and writes at positions that are data."""

from hal.base import dtypes, sizes
from hal.graph import control, ops
from hal.graph.node import Node
from hal.graph.ops import elementwise
from hal.graph.ops.indexing import Mode
from hal.graph.shapes import as_axis
from hal.layers.arithmetic import add, equal, less, sub
from hal.layers.axes import along, narrow, select, top_k
from hal.layers.masks import nonzero
from hal.onnx.site import Site
from hal.onnx.table import lowers


@lowers("Gather")
def gather(site: Site, x: Node, indices: Node) -> Node:
    s, axis, known = site.symbols, as_axis(site["axis"], x.ndim), site.facts.value(indices)
    extent = x.shape[axis]
    if known is not None and indices.dtype in dtypes.INTEGERS:
        for i in known.flat:
            if s.at_least(i, extent) or not s.at_least(i, -extent):
                raise IndexError(f"index {s.value(i)} is out of bounds for axis {axis}")
        if known.size == 1:
            one = narrow(x, axis, i if s.at_least(i := known.item(), 0) else i + extent, 1)
            return ops.reshape(one, (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]))
    return ops.take(x, indices, axis, "raise" if known is None else "clip")


def _element_positions(site: Site, x: Node, indices: Node) -> list[Node | int]:
    """Along the other axes the indices may be shorter than x."""
    axis = as_axis(site["axis"], x.ndim)
    if indices.ndim != x.ndim:
        raise ValueError("the indices must have as many axes as the data")
    return [
        indices if i == axis else i if n == x.shape[i] else along(ops.iota(n), i, x.ndim)
        for i, n in enumerate(indices.shape)
    ]


@lowers("GatherElements")
def gather_elements(site: Site, x: Node, indices: Node) -> Node:
    return ops.gather(x, _element_positions(site, x, indices), indices.shape)


def _scattered(site: Site, x: Node, at: list[Node | int], updates: Node) -> Node:
    reduction = site.choice("reduction", "none", "add", "mul", "max", "min", "mean")
    if reduction != "mean":
        return ops.scatter(x, at, updates, "set" if reduction == "none" else reduction)
    wide = (
        dtypes.int64 if x.dtype in dtypes.INTEGERS and x.dtype != dtypes.uint64 else dtypes.widened(x.dtype)
    )
    totals = ops.scatter(ops.cast(x, wide), at, ops.cast(updates, wide), "add")
    counts = ops.scatter(ops.const(1, wide, x.shape), at, ops.const(1, wide, updates.shape), "add")
    return ops.cast(elementwise("div" if wide in dtypes.FLOATS else "floor_div", totals, counts), x.dtype)


@lowers("ScatterElements", "Scatter")
def scatter_elements(site: Site, x: Node, indices: Node, updates: Node) -> Node:
    updates = site.symbols.fit(updates, indices.shape)
    return _scattered(site, x, _element_positions(site, x, indices), updates)


def _tuples(site: Site, x: Node, indices: Node, batch: int) -> tuple[list[Node | int], sizes.Shape]:
    """The positions that the last axis of `indices` gives, and the shape of what they pick."""
    depth = site.symbols.fixed(indices.shape[-1])
    shape = (*indices.shape[:-1], *x.shape[batch + depth :])
    columns = [
        along(select(indices, -1, i), 0, len(shape)) if shape else select(indices, -1, i)
        for i in range(depth)
    ]
    return [*range(batch), *columns, *range(indices.ndim - 1, len(shape))], shape


@lowers("GatherND")
def gather_nd(site: Site, x: Node, indices: Node) -> Node:
    return ops.gather(x, *_tuples(site, x, indices, site["batch_dims"] or 0))


@lowers("ScatterND")
def scatter_nd(site: Site, x: Node, indices: Node, updates: Node) -> Node:
    at, shape = _tuples(site, x, indices, 0)
    return _scattered(site, x, at, site.symbols.fit(updates, shape))


@lowers("TensorScatter")
def tensor_scatter(site: Site, cache: Node, update: Node, starts: Node | None = None) -> Node:
    axis = as_axis(site["axis"], cache.ndim)
    at = along(ops.iota(update.shape[axis]), axis, cache.ndim)
    if starts is not None:
        at = add(at, along(starts, 0, cache.ndim))
    if site.choice("mode", "linear", "circular") == "circular":
        at = elementwise("mod", at, cache.shape[axis])
    return ops.scatter(cache, [at if i == axis else i for i in range(cache.ndim)], update)


@lowers("OneHot")
def one_hot(site: Site, indices: Node, depth: Node, values: Node) -> Node:
    axis, count = as_axis(site["axis"], indices.ndim + 1), site.size(ops.cast(depth, dtypes.int64))
    at = ops.reshape(ops.cast(indices, dtypes.int64), (*indices.shape[:axis], 1, *indices.shape[axis:]))
    hot = equal(ops.where(less(at, 0), add(at, count), at), along(ops.iota(count), axis, at.ndim))
    return ops.where(hot, select(values, 0, 1), select(values, 0, 0))


@lowers("ReverseSequence")
def reverse_sequence(site: Site, x: Node, lengths: Node) -> Node:
    time = as_axis(site["time_axis"], x.ndim)
    steps, ends = along(ops.iota(x.shape[time]), time, x.ndim), along(lengths, site["batch_axis"], x.ndim)
    return ops.take_along_axis(x, ops.where(less(steps, ends), sub(sub(ends, 1), steps), steps), time)


@lowers("TopK")
def top(site: Site, x: Node, k: Node | None = None) -> tuple[Node, Node]:
    count = site.size(k) if k is not None else site["k"]
    if not site.symbols.at_least(x.shape[site["axis"]], count):
        raise ValueError(f"k = {site.symbols.value(count)} is more than axis {site['axis']} holds")
    return top_k(x, count, site["axis"], site["largest"] != 0)


@lowers("NonZero")
def positions(site: Site, x: Node) -> Node:
    mask = ops.cast(x if x.ndim else ops.reshape(x, 1), dtypes.bool_)
    rows = [ops.reshape(row, (1, *row.shape)) for row in nonzero(mask, site.size)]
    return narrow(ops.concat(rows), 0, 0, x.ndim)


def _along_axis(site: Site, x: Node) -> tuple[Node, int]:
    if site["axis"] is None:
        return ops.reshape(x, [sizes.product(x.shape)]), 0
    return x, as_axis(site["axis"], x.ndim)


@lowers("Compress")
def compress(site: Site, x: Node, condition: Node) -> Node:
    (x, axis), (at,) = _along_axis(site, x), nonzero(condition, site.size)
    return ops.take(x, at, axis)


@lowers("Unique")
def unique(site: Site, x: Node) -> tuple[Node, ...]:
    x, axis = _along_axis(site, x)
    count, others = x.shape[axis], [i for i in range(x.ndim) if i != axis]
    width = sizes.product(x.shape[i] for i in others)
    keys = ops.reshape(ops.transpose(x, [*others, axis]), (width, count))
    inside: Mode = "clip"

    def sort_by_column(i: Node, order: Node) -> list[Node]:
        column = ops.gather(keys, [sub(width - 1, i), order], [count], inside)
        return [ops.take(order, ops.sort(column, positions=True), 0, inside)]

    (order,) = control.loop(width, sort_by_column, [ops.iota(count)])
    here, before = (
        ops.take(keys, at, 1, inside) for at in (order, ops.take(order, sub(ops.iota(count), 1), 0, inside))
    )
    is_new = elementwise(
        "or", ops.reduce("max", elementwise("ne", here, before), 0), equal(ops.iota(count), 0)
    )
    (starts,) = nonzero(is_new, site.size)
    first = ops.take(order, starts, 0, inside)
    counts = sub(ops.take(starts, add(ops.iota(starts.shape), 1), 0, "fill", count), starts)
    groups = sub(ops.scan("add", ops.cast(is_new, dtypes.int64), 0), 1)
    inverse = ops.scatter(ops.const(0, dtypes.int64, [count]), [order], groups, mode=inside)
    if not site["sorted"]:
        seen = ops.sort(first, positions=True)
        first, counts = ops.take(first, seen, 0, inside), ops.take(counts, seen, 0, inside)
        inverse = ops.take(ops.sort(seen, positions=True), inverse, 0, inside)
    return ops.take(x, first, axis, inside), first, inverse, counts
