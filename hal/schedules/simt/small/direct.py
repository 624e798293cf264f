"""Batches of small products whose sizes vary, or that have several sums. Each lane has a small tile of one
product and reads its operands through the cache, so no lane waits for another and few are idle."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable

from hal.base import sizes
from hal.base.sizes import Axis, Size, estimate
from hal.fusion import expr
from hal.fusion.expr import Expr
from hal.fusion.region import step_along, volume
from hal.kir.ir import Value
from hal.kir.target import Target
from hal.schedules.collector import Collector
from hal.schedules.points import KernelBuilder, Point, Where, lane, store_together
from hal.schedules.product import Product
from hal.schedules.simt import lanes
from hal.schedules.simt.fragments import find_instruction
from hal.schedules.simt.lanes import LANES
from hal.schedules.simt.plain import multiply_add
from hal.schedules.spans import held

_LARGEST, _DEEPEST = 64, 256  # rows or columns, and steps
_LITTLE_WORK = 1 << 16  # multiply-adds; with more, a tile on matrix instructions is quicker
_EDGE = 4  # of a lane's tile
_UNROLLED = 4  # steps


def direct_products(product: Product, target: Target) -> Callable[[Collector], None] | None:
    m, n, depth = (estimate(axis.extent) for axis in (product.m, product.n, product.k))
    if max(m, n) > _LARGEST or depth > _DEEPEST or len(product.rights) > 2:
        return None
    if m * n * depth > _LITTLE_WORK and find_instruction(product, target):
        return None
    return functools.partial(_emit, product) if estimate(volume(product.batch)) >= target.cores else None


def _emit(product: Product, out: Collector) -> None:
    down, across = (sizes.ceil_div(axis.extent, _EDGE) for axis in (product.m, product.n))
    counts = (*(axis.extent for axis in product.batch), down, across)
    with out.kernel() as k:
        k.resident = 2
        for (group,) in lanes.grid(k, sizes.ceil_div(sizes.product(counts), LANES)):
            flat = k.lane() + group * LANES
            with k.when(flat < sizes.product(counts)):
                *index, top, left = lanes.coordinates(k, k.size(flat), counts)
                _tile(k, product, dict(zip(product.batch, index)), (top, down), (left, across))


def _tile(
    k: KernelBuilder, product: Product, where: Where, down: tuple[Size, Size], across: tuple[Size, Size]
) -> None:
    """The tile's rows and its columns each have a first and a step, so neighbouring lanes take neighbours.
    Past the edge it repeats the last."""
    rows, columns = (
        [
            held(k, sizes.minimum(first + i * step, axis.extent - 1))
            if axis.extent % _EDGE != 0
            else first + i * step
            for i in range(_EDGE)
        ]
        for axis, (first, step) in ((product.m, down), (product.n, across))
    )
    zero = k.const(0, product.left.dtype, _EDGE)
    sums = [[k.var(zero) for _ in rows] for _ in product.sums]
    steps = 2 if product.k.extent % 2 == 0 else 1  # such as the parts of a complex number
    for number in k.range(product.k.extent // steps, unroll=_UNROLLED // steps):
        read = functools.partial(_read, k, {**where, product.k: k.size(number) * steps}, product.k, steps)
        factors = [read(product.left, product.m, row) for row in rows]
        for right, totals in zip(product.rights, sums):
            values = [read(right, product.n, column) for column in columns]
            for step, (own, total) in itertools.product(range(steps), zip(factors, totals)):
                total.value = multiply_add(k, own[step], k.join([x[step] for x in values]), total.value)
    points, inside = [], k.iota(_EDGE) * across[1] + across[0] < product.n.extent
    for i, row in enumerate(rows):
        whole = product.m.extent % _EDGE == product.n.extent % _EDGE == 0
        mask = None if whole else inside & (k.value(down[0] + i * down[1]) < product.m.extent)
        at = {**where, product.m: row, product.n: across[0] + lane(_EDGE).size * across[1]}
        points.append(Point(k, at, _EDGE, mask, {x: own[i].value for x, own in zip(product.sums, sums)}))
    store_together(points, product.stores)


def _read(
    k: KernelBuilder, where: Where, depth: Axis, steps: int, x: Expr, axis: Axis, line: Size
) -> list[Value]:
    """An operand's values in one row or column, for so many steps of the depth."""
    where = {**where, axis: line}
    if steps > 1 and all(step_along(y.at, depth) < 2 for y in expr.loads([x])):
        run = Point(k, {**where, depth: where[depth] + lane(steps).size}, steps).vector(x)
        return [k.extract(run, i) for i in range(steps)]
    return [Point(k, {**where, depth: where[depth] + i}).value(x) for i in range(steps)]
