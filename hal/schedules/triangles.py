"""Leaves out the terms of a triangular product that are known to be 0, or whose sums nobody needs."""

from hal.base import sizes
from hal.base.sizes import Axis, Size
from hal.kir.builder import Builder
from hal.schedules.product import Product
from hal.schedules.spans import Span


def is_triangular(product: Product) -> bool:
    margin, *others = {x.at for x in product.sums}
    axes = {product.m, product.n, product.k}
    linear = all(sizes.stride_of(margin, axis) in (-1, 0, 1) for axis in axes)
    return not others and margin != 0 and linear and all(x in axes for x in sizes.leaves(margin))


def needs_half_its_results(product: Product) -> bool:
    return is_triangular(product) and sizes.stride_of(product.sums[0].at, product.k) == 0


def needed_depth(k: Builder, product: Product, rows: Span, columns: Span, depth: Span, granule: int) -> Span:
    """The part of `depth` that a tile needs, which may be empty. It is cut at multiples of `granule`, as
    `depth` must be too, except at the end of its axis."""
    if not is_triangular(product):
        return depth
    margin = product.sums[0].at

    def furthest(axis: Axis, span: Span) -> Size:
        return span.end - 1 if sizes.stride_of(margin, axis) == 1 else span.start

    corner = {product.m: furthest(product.m, rows), product.n: furthest(product.n, columns), product.k: 0}
    room, slope = k.value(sizes.substitute(margin, corner)), sizes.stride_of(margin, product.k)
    first, end = k.value(depth.start) // granule, k.value(depth.end + granule - 1) // granule
    if slope == 1:
        first = k.min(k.max(first, -room // granule), end)
    else:
        end = k.select(room < 0, first, k.max(k.min(end, room // granule + 1), first) if slope else end)
    start, length = k.size(first) * granule, k.size(end - first) * granule
    if product.k.extent % granule != 0:
        length = k.size(k.max(k.min(length, depth.end - start), 0))
    return Span(start, length)
