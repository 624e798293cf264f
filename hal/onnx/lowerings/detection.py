"""Boxes: suppressing those that overlap, and pooling what lies in them."""

import functools
import itertools
import math

from hal.base import dtypes
from hal.base.sizes import Size
from hal.graph import control, ops
from hal.graph.node import Node
from hal.graph.ops import elementwise
from hal.layers.arithmetic import add, both, clip, div, equal, less, mul, sub, within
from hal.layers.axes import along, narrow, select
from hal.layers.floats import like, widen
from hal.layers.masks import nonzero
from hal.onnx.site import Site
from hal.onnx.table import lowers


@lowers("NonMaxSuppression")
def suppress(site: Site, boxes: Node, scores: Node, *optional: Node | None) -> Node:
    """Each step takes the best box that is left, for every image and class at once."""
    most, overlap, floor = (None if x is None else site.scalar(x) for x in [*optional, None, None, None][:3])
    batch, classes, count = scores.shape
    steps = site.symbols.minimum(site.symbols.maximum(site.size(most) if most is not None else 0, 0), count)
    boxes = site.symbols.reshape(boxes, (batch, 1, count, 4))
    a, b = narrow(boxes, -1, 0, 2), narrow(boxes, -1, 2, 2)
    if site["center_point_box"]:
        a, b = sub(a, mul(b, 0.5)), add(a, mul(b, 0.5))
    low, high = elementwise("min", a, b), elementwise("max", a, b)
    zero = ops.const(0, dtypes.int64)

    def area(start: Node, end: Node) -> Node:
        return ops.reduce("mul", elementwise("max", sub(end, start), 0), -1)

    def step(i: Node, is_left: Node, picks: Node) -> list[Node]:
        offered = ops.where(is_left, scores, -math.inf)
        is_best = both(is_left, equal(offered, ops.reduce("max", offered, -1, keepdims=True)))
        best = ops.reduce("min", ops.where(is_best, ops.iota(count), count), -1, keepdims=True)
        start, end = (ops.take_along_axis(x, along(best, 0, 4), 2, "clip") for x in (low, high))
        shared = area(elementwise("max", low, start), elementwise("min", high, end))
        ratio = div(shared, sub(add(area(low, high), area(start, end)), shared))
        is_gone = elementwise(
            "or", less(0 if overlap is None else overlap, ratio), equal(ops.iota(count), best)
        )
        return [both(is_left, elementwise("not", is_gone)), ops.update_slice(picks, best, [zero, zero, i])]

    if steps == 0:
        return ops.const(0, dtypes.int64, (0, 3))
    eligible = less(floor, scores) if floor is not None else equal(scores, scores)
    _, picks = control.loop(steps, step, [eligible, ops.const(0, dtypes.int64, (batch, classes, steps))])
    image, kind, rank = nonzero(less(picks, count), site.size)
    box = ops.gather(picks, [image, kind, rank], image.shape, "clip")
    return ops.concat([along(x, 0, 2) for x in (image, kind, box)], 1)


def _samples(
    site: Site, start: Node, end: Node, bins: int, extent: Size
) -> tuple[list[tuple[Node, Node]], Node, Node]:
    """Along one axis, as [boxes, bins, samples]: the two taps of each sample, and whether it is one.

    Boxes that are larger have more samples. The last result is their number."""
    size = sub(end, start)
    if site["coordinate_transformation_mode"] != "half_pixel":
        size = elementwise("max", size, 1)
    size = div(size, bins)
    count = like(site["sampling_ratio"], size) if site["sampling_ratio"] > 0 else elementwise("ceil", size)
    most = site.size(elementwise("max", ops.cast(ops.reduce("max", count), dtypes.int64), 1))
    i = ops.iota(most, 0, size.dtype)
    at = add(add(start, mul(ops.iota((bins, 1), 0, size.dtype), size)), div(mul(add(i, 0.5), size), count))
    is_inside, at = within(at, -1, extent), clip(at, 0, extent - 1)
    below = elementwise("floor", at)
    pairs = [(below, sub(1, sub(at, below))), (add(below, 1), sub(at, below))]
    taps = [(ops.cast(place, dtypes.int64), ops.where(is_inside, weight, 0)) for place, weight in pairs]
    return taps, less(i, count), count


@lowers("RoiAlign")
def roi_align(site: Site, x: Node, boxes: Node, images: Node) -> Node:
    shift = 0.5 if site["coordinate_transformation_mode"] == "half_pixel" else 0
    left, top, right, bottom = (
        along(sub(mul(widen(select(boxes, 1, i)), site["spatial_scale"]), shift), 0, 3) for i in range(4)
    )
    rows, is_row, height = _samples(site, top, bottom, site["output_height"], x.shape[2])
    columns, is_column, width = _samples(site, left, right, site["output_width"], x.shape[3])

    def placed(y: Node, axis: int) -> Node:
        """Among [boxes, channels, rows, their samples, columns, their samples]."""
        n, bins, samples = (1, 1, 1, *y.shape)[-3:]
        return ops.reshape(y, (n, 1, bins, samples, 1, 1) if axis == 0 else (n, 1, 1, 1, bins, samples))

    terms, images = [], ops.take(ops.iota(x.shape[0]), site.symbols.fit(images, boxes.shape[:1]))
    for (row, a), (column, b) in itertools.product(rows, columns):
        weight = mul(placed(a, 0), placed(b, 1))
        at: list[Node | int] = [along(images, 0, 6), 1, placed(row, 0), placed(column, 1)]
        terms.append(
            mul(widen(ops.gather(x, at, (weight.shape[0], x.shape[1], *weight.shape[2:]), "clip")), weight)
        )
    counts = both(placed(is_row, 0), placed(is_column, 1))
    total = along(elementwise("max", mul(height, width), 1), 0, 4)
    if site.choice("mode", "avg", "max") == "avg":
        return like(
            div(ops.reduce("add", ops.where(counts, functools.reduce(add, terms), 0), (3, 5)), total), x
        )
    peaks = ops.where(counts, functools.reduce(functools.partial(elementwise, "max"), terms), -math.inf)
    return like(ops.where(ops.reduce("max", counts, (3, 5)), ops.reduce("max", peaks, (3, 5)), 0), x)
