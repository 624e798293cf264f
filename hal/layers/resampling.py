"""Values between an array's elements: resizing an axis, and sampling at a grid of points."""

import functools
import itertools
from collections.abc import Sequence

from hal.base import dtypes
from hal.base.sizes import Size
from hal.graph import ops
from hal.graph.node import Node
from hal.graph.ops import elementwise
from hal.graph.ops.pointwise import Operand
from hal.graph.shapes import as_axis
from hal.layers.arithmetic import add, at_most, clip, div, equal, less, mul, sub, within
from hal.layers.axes import along, select
from hal.layers.floats import like, widen
from hal.layers.padding import folded

RADIUS = {"linear": 1, "cubic": 2}  # of each filter, in elements


def filter_weights(distance: Node, mode: str, a: float = -0.75) -> Node:
    """The "linear" filter, or Keys's "cubic" one with the parameter `a`."""
    t = elementwise("abs", distance)
    if mode == "linear":
        return elementwise("max", sub(1, t), 0)
    near = add(mul(mul(sub(mul(t, a + 2), a + 3), t), t), 1)
    far = mul(sub(mul(add(mul(sub(t, 5), t), 8), t), 4), a)
    return ops.where(at_most(t, 1), near, ops.where(less(t, 2), far, 0))


def resample(
    x: Node,
    axis: int,
    positions: Node,
    mode: str,
    a: float = -0.75,
    exclude_outside: bool = False,
    antialias: tuple[Operand, Size] | None = None,
) -> Node:
    """x at a vector of float `positions` along an axis, as a widened float.

    Past its ends x repeats its edges, or with `exclude_outside` has no weight. `antialias` widens the filter:
    it is the scale of at most 1 by which the axis shrinks, and how many elements the filter then reaches.
    """
    axis = as_axis(axis, x.ndim)
    x = widen(x) if x.dtype in dtypes.FLOATS else ops.cast(x, dtypes.float32)
    scale, reach = antialias or (1, RADIUS[mode])
    centres = ops.reshape(positions, (*positions.shape, 1))
    taps = add(ops.cast(elementwise("floor", centres), dtypes.int64), sub(ops.iota(2 * reach), reach - 1))
    weights = filter_weights(mul(sub(like(taps, centres), centres), like(scale, centres)), mode, a)
    if exclude_outside:
        weights = ops.where(within(taps, 0, x.shape[axis] - 1), weights, 0)
    if exclude_outside or antialias:
        total = ops.reduce("add", weights, -1, keepdims=True)
        weights = div(weights, ops.where(equal(total, 0), 1, total))
    values = ops.take(x, elementwise("max", taps, 0), axis, "clip")
    return ops.reduce("add", mul(values, along(like(weights, x), axis, values.ndim)), axis + 1)


def _taps(at: Node, extent: Size, mode: str, padding: str, align_corners: bool) -> list[tuple[Node, Node]]:
    """The positions and weights that give the value at a position along one axis."""
    at = clip(at, -(2.0**40), 2.0**40)
    if padding == "border" and mode != "cubic":
        at = clip(at, 0, extent - 1)
    if mode == "nearest":
        pairs = [(elementwise("rint", at), like(1, at))]
    else:
        places = [add(elementwise("floor", at), i) for i in range(1 - RADIUS[mode], RADIUS[mode] + 1)]
        pairs = [(place, filter_weights(sub(at, place), mode)) for place in places]
    taps = [(ops.cast(place, dtypes.int64), weight) for place, weight in pairs]
    if padding == "zeros":
        return [(ops.where(less(place, 0), extent, place), weight) for place, weight in taps]
    fold = "edge" if padding == "border" else "reflect" if align_corners else "symmetric"
    return [(folded(place, extent, fold), weight) for place, weight in taps]


def grid_sample(x: Node, grid: Node, mode: str, padding: str, align_corners: bool) -> Node:
    """x [batch, channels, space...] at the points of grid [batch, points..., coordinates], last axis first.

    `mode` is "nearest", "linear" or "cubic", and `padding` is "zeros", "border" or "reflection".
    """
    if mode not in ("nearest", *RADIUS) or padding not in ("zeros", "border", "reflection"):
        raise ValueError(f"a grid can't be sampled with mode {mode!r} and padding {padding!r}")
    if x.ndim < 3 or grid.ndim < 2 or (grid.shape[0], grid.shape[-1]) != (x.shape[0], x.ndim - 2):
        raise ValueError(f"a grid of shape {grid.shape} doesn't fit x of shape {x.shape}")
    shares = [mul(add(widen(select(grid, -1, x.ndim - 3 - i)), 1), 0.5) for i in range(x.ndim - 2)]
    points = [mul(at, n - 1) if align_corners else sub(mul(at, n), 0.5) for at, n in zip(shares, x.shape[2:])]
    return sample(x, points, mode, padding, align_corners)


def sample(x: Node, points: Sequence[Node], mode: str, padding: str, align_corners: bool = False) -> Node:
    """As `grid_sample`, with the positions along each spatial axis, in elements, as [batch, points...]."""
    shape = (*x.shape[:2], *points[0].shape[1:])
    axes = [
        _taps(ops.reshape(at, (shape[0], 1, *shape[2:])), extent, mode, padding, align_corners)
        for at, extent in zip(points, x.shape[2:], strict=True)
    ]

    def read(corner: Sequence[tuple[Node, Node]]) -> Node:
        return ops.gather(x, [0, 1, *(place for place, _ in corner)], shape, "fill")

    corners = list(itertools.product(*axes))
    if mode == "nearest":
        return read(corners[0])
    wide = dtypes.widened(x.dtype) if x.dtype in dtypes.FLOATS else points[0].dtype
    terms = [
        mul(ops.cast(read(corner), wide), ops.cast(functools.reduce(mul, [w for _, w in corner]), wide))
        for corner in corners
    ]
    return ops.cast(functools.reduce(add, terms), x.dtype)
