"""Operators that make tensors, or only move their elements."""

import itertools
from collections.abc import Sequence
from typing import Any

from hal.base import dtypes, sizes
from hal.base.sizes import Size
from hal.graph import ops
from hal.graph.node import Node
from hal.graph.ops import elementwise
from hal.graph.ops.pointwise import as_node
from hal.graph.shapes import as_axes, as_axis
from hal.layers.arithmetic import add, at_most, div, equal, mul, sub
from hal.layers.axes import narrow, tile
from hal.layers.floats import widen
from hal.layers.padding import pad_by_mode
from hal.onnx.site import Site
from hal.onnx.table import lowers


@lowers("Identity")
def identity(site: Site, x: Any) -> Any:
    return x


@lowers("Shape")
def shape_of(site: Site, x: Node) -> Node:
    pieces = [ops.reshape(as_node(n, dtypes.int64), 1) for n in x.shape[site["start"] : site["end"]]]
    return ops.concat(pieces) if pieces else ops.const(0, dtypes.int64, (0,))


@lowers("Size")
def size_of(site: Site, x: Node) -> Node:
    return as_node(sizes.product(x.shape), dtypes.int64)


def _extents(site: Site, shape: Sequence[Size]) -> tuple[Size, ...]:
    if not all(site.symbols.at_least(n, 0) for n in shape):
        raise ValueError(f"the shape {site.symbols.described(shape)} has a negative size")
    return tuple(shape)


@lowers("ConstantOfShape")
def filled(site: Site, shape: Node) -> Node:
    value = site["value"]
    number, dtype = (0, dtypes.float32) if value is None else (value.item(), value.dtype)
    return ops.const(number, dtype, _extents(site, site.sizes(shape)))


@lowers("Range")
def arange(site: Site, *bounds: Node) -> Node:
    s, (start, limit, delta) = site.symbols, map(site.scalar, bounds)
    dtype = start.dtype
    if dtype in dtypes.INTEGERS:
        known = [site.number(x) for x in (start, limit, delta)]
        if None in known[::2]:  # only the count need come to the host
            wide = [ops.cast(x, dtypes.int64) for x in (start, limit, delta)]
            count = -site.size(elementwise("floor_div", sub(wide[0], wide[1]), wide[2]))
        else:
            count = -((known[0] - site.size(limit)) // s.fixed(known[2]))
    else:
        start, limit, delta = widen(start), widen(limit), widen(delta)
        count = site.size(ops.cast(elementwise("ceil", div(sub(limit, start), delta)), dtypes.int64))
    return ops.cast(add(start, mul(ops.iota(s.maximum(count, 0), 0, start.dtype), delta)), dtype)


def _diagonals(x: Node) -> Node:
    """How far each element of a matrix is above the main diagonal."""
    return sub(ops.iota(x.shape[-1]), ops.iota((x.shape[-2], 1)))


@lowers("EyeLike")
def eye(site: Site, x: Node) -> Node:
    return ops.cast(equal(_diagonals(x), site["k"]), x.dtype if site["dtype"] is None else site["dtype"])


@lowers("Trilu")
def triangle(site: Site, x: Node, k: Node | None = None) -> Node:
    edge, above = site.scalar(k) if k is not None else 0, _diagonals(x)
    return ops.where(at_most(edge, above) if site["upper"] else at_most(above, edge), x, 0)


@lowers("Reshape")
def reshape(site: Site, x: Node, shape: Node) -> Node:
    s, given = site.symbols, site.sizes(shape)
    given = [n if s.at_least(n, 1) else s.fixed(n) for n in given]
    given = [x.shape[i] if n == 0 and not site["allowzero"] else n for i, n in enumerate(given)]
    known = sizes.product(_extents(site, [n for n in given if n != -1]))
    if given.count(-1) > 1 or (-1 in given and s.equal(known, 0)):
        raise ValueError(f"the shape {s.described(given)} doesn't settle its -1")
    if -1 in given:
        given[given.index(-1)] = s.simplified(sizes.product(x.shape)) // s.simplified(known)
    return s.reshape(x, given)


def flattened(x: Node, axis: int) -> Node:
    return ops.reshape(x, (sizes.product(x.shape[:axis]), sizes.product(x.shape[axis:])))


@lowers("Flatten")
def flatten(site: Site, x: Node) -> Node:
    return flattened(x, x.ndim if site["axis"] == x.ndim else as_axis(site["axis"], x.ndim))


@lowers("Squeeze")
def squeeze(site: Site, x: Node, axes: Node | None = None) -> Node:
    s, given = site.symbols, site.integers(axes, "axes")
    gone = as_axes(given, x.ndim) if given else [i for i, n in enumerate(x.shape) if s.equal(n, 1)]
    if not all(s.equal(x.shape[i], 1) for i in gone):
        raise ValueError(f"the axes {given} must have size 1")
    return s.reshape(x, [n for i, n in enumerate(x.shape) if i not in gone])


@lowers("Unsqueeze")
def unsqueeze(site: Site, x: Node, axes: Node | None = None) -> Node:
    given, extents = site.integers(axes, "axes") or [], iter(x.shape)
    new = as_axes(given, x.ndim + len(given))
    return ops.reshape(x, [1 if i in new else next(extents) for i in range(x.ndim + len(new))])


@lowers("Transpose")
def transpose(site: Site, x: Node) -> Node:
    return ops.transpose(x, site["perm"])


@lowers("Expand")
def expand(site: Site, x: Node, shape: Node) -> Node:
    x, model = site.symbols.broadcastable(x, ops.empty(_extents(site, site.sizes(shape)), x.dtype))
    return ops.broadcast(x, equal(x, model).shape)


@lowers("Tile")
def tiled(site: Site, x: Node, repeats: Node) -> Node:
    return tile(x, _extents(site, site.sizes(repeats)))


def concatenated(site: Site, pieces: Sequence[Node], axis: int) -> Node:
    axis = as_axis(axis, pieces[0].ndim)
    pieces = [x for x in pieces if x.shape[axis] != 0] or pieces
    before, after = pieces[0].shape[:axis], pieces[0].shape[axis + 1 :]
    pieces = [site.symbols.fit(x, (*before, x.shape[axis], *after)) for x in pieces]
    return ops.concat(pieces, axis) if len(pieces) > 1 else pieces[0]


@lowers("Concat")
def concat(site: Site, *pieces: Node) -> Node:
    return concatenated(site, pieces, site["axis"])


def pieces_of(site: Site, x: Node, lengths: Sequence[Size]) -> list[Node]:
    if not site.symbols.equal(sum(_extents(site, lengths)), x.shape[site["axis"]]):
        raise ValueError(f"the lengths {site.symbols.described(lengths)} don't add up to axis {site['axis']}")
    starts = itertools.accumulate(lengths, initial=0)
    return [narrow(x, site["axis"], start, length) for start, length in zip(starts, lengths)]


@lowers("Split")
def split(site: Site, x: Node, lengths: Node | None = None) -> tuple[Node, ...]:
    given, count, extent = site.listed(lengths, "split"), len(site.op.outputs), x.shape[site["axis"]]
    if not given:
        most = extent // count if site.version < 18 else (extent + count - 1) // count
        ends = [
            i * most if site.version < 18 else site.symbols.minimum(i * most, extent)
            for i in range(count + 1)
        ]
        given = [b - a for a, b in itertools.pairwise(ends)]
    return tuple(pieces_of(site, x, given))


@lowers("Slice")
def sliced(site: Site, x: Node, *given: Node | None) -> Node:
    s, nodes = site.symbols, [*given, None, None, None, None]
    starts, ends = site.listed(nodes[0], "starts") or [], site.listed(nodes[1], "ends") or []
    axes = as_axes(site.integers(nodes[2], "axes") or range(len(starts)), x.ndim)
    steps = site.integers(nodes[3], "steps") or [1] * len(starts)
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        extent = x.shape[axis]
        start, end = (n if s.at_least(n, 0) else n + extent for n in (start, end))
        if step > 0:
            start, end = (s.minimum(s.maximum(n, 0), extent) for n in (start, end))
            span = end - start
        elif step < 0:
            start, end = s.minimum(s.maximum(start, 0), extent - 1), s.minimum(s.maximum(end, -1), extent - 1)
            span = start - end
        else:
            raise ValueError("a step can't be 0")
        count = (span + abs(step) - 1) // abs(step) if s.at_least(span, 1) else 0
        x = narrow(x, axis, start if count else 0, count, 1 if count in (0, 1) else step)
    return x


@lowers("Pad")
def pad(
    site: Site, x: Node, pads: Node | None = None, fill: Node | None = None, axes: Node | None = None
) -> Node:
    given, chosen = site.listed(pads, "pads") or [], as_axes(site.integers(axes, "axes"), x.ndim)
    if len(given) != 2 * len(chosen):
        raise ValueError(f"{len(chosen)} axes need {2 * len(chosen)} pads, not {len(given)}")
    pairs = dict(zip(chosen, zip(given, given[len(chosen) :])))
    widths = [pairs.get(axis, (0, 0)) for axis in range(x.ndim)]
    mode = site.choice("mode", "constant", "edge", "reflect", "wrap", "symmetric")
    if mode == "constant":
        return ops.pad(
            x, widths, site.scalar(fill) if fill is not None and 0 not in fill.shape else site["value"] or 0
        )
    s = site.symbols
    settled = [[n if s.at_least(n, 0) else s.fixed(n) for n in pair] for pair in widths]
    return pad_by_mode(x, [(before, after) for before, after in settled], mode)


@lowers("DepthToSpace")
def depth_to_space(site: Site, x: Node) -> Node:
    (batch, channels, height, width), b = x.shape, site["blocksize"]
    depth = channels // (b * b)
    if site.choice("mode", "DCR", "CRD") == "DCR":
        x = ops.transpose(ops.reshape(x, (batch, b, b, depth, height, width)), (0, 3, 4, 1, 5, 2))
    else:
        x = ops.transpose(ops.reshape(x, (batch, depth, b, b, height, width)), (0, 1, 4, 2, 5, 3))
    return ops.reshape(x, (batch, depth, height * b, width * b))


@lowers("SpaceToDepth")
def space_to_depth(site: Site, x: Node) -> Node:
    (batch, channels, height, width), b = x.shape, site["blocksize"]
    x = site.symbols.reshape(x, (batch, channels, height // b, b, width // b, b))
    order = (0, 3, 5, 1, 2, 4) if site.choice("mode", "DCR", "CRD") == "DCR" else (0, 1, 3, 5, 2, 4)
    return ops.reshape(ops.transpose(x, order), (batch, channels * b * b, height // b, width // b))
