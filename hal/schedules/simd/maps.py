"""Stages with no inner loop."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from hal.base import sizes
from hal.base.sizes import Axis, Size, estimate
from hal.fusion import expr
from hal.fusion.expr import Expr, Tensor
from hal.fusion.region import Stage
from hal.kir.ir import Value
from hal.kir.target import Target
from hal.schedules.points import KernelBuilder, Point, Where, lane
from hal.schedules.simd import loops
from hal.schedules.simd.coverage import Coverage
from hal.schedules.spans import Box, below, held, span_of
from hal.schedules.work import operations

_TRANSPOSED_COST = 5
_WIDEST_TRANSPOSE = 16
_LINE, _AHEAD = 64, 4096  # bytes


class Map(NamedTuple):
    """Vectors run `along` one axis. The `turned` values, whose memory runs `across` another, are read in
    square tiles and transposed in registers."""

    stage: Stage
    width: int
    along: Axis | None = None
    across: Axis | None = None
    turned: tuple[Expr, ...] = ()
    unroll: int = 1

    @property
    def granules(self) -> dict[Axis, int]:
        return {axis: self.width for axis in (self.along, self.across) if axis is not None}

    def emit(self, k: KernelBuilder, box: Box, streamed: frozenset[Tensor] = frozenset()) -> None:
        stage, along, coverage = self.stage, self.along, Coverage(self.stage)
        outer = [axis for axis in stage.axes if axis not in (along, self.across)]
        ahead = self._ahead(k.target, outer[-1] if coverage.skips and outer else None)
        for where in loops.walk(k, outer, box, {}, stage.exprs):
            if along is None:
                Point(k, where).store(stage.stores)
            elif self.across is not None:
                self._emit_tiles(k, box, where, along, self.across)
            else:
                if coverage.skips:  # a packed triangle's positions have the square of the line's number
                    where = {axis: held(k, at) for axis, at in where.items()}
                axis, span, known = coverage.clipped(k, where, along, span_of(box, along))
                tiles = loops.vectors(k, axis, span, self.width, self.unroll)
                for vector in itertools.chain.from_iterable(tiles):
                    point = Point(k, {**where, along: vector.at}, self.width, vector.mask, dict(known))
                    for tensor, at in ahead:
                        point.prefetch(tensor, at, 1)
                    point.store(stage.stores, streamed)

    def _ahead(self, target: Target, rows: Axis | None) -> list[tuple[Tensor, Size]]:
        """The cache lines for a vector to prefetch. A processor's own prefetchers lose their stream at the
        end of each row of a large matrix. What lies ahead in a triangle is mostly skipped, so it takes the
        next of its `rows`."""
        if self.along is None or len(self.stage.axes) < 2:
            return []
        found: dict[Tensor, list[Size]] = {}
        for x in self.stage.loads:
            step, each = sizes.stride_of(x.at, self.along), x.attr.dtype.itemsize
            is_large = 2 * estimate(x.attr.size) * each > target.cache_bytes[2]
            if is_large and step in (1, 2) and not expr.indirections(x.at):
                lines = range(0, estimate(step) * self.width * each, _LINE)
                at = x.at + _AHEAD // each if rows is None else sizes.substitute(x.at, {rows: rows.size + 1})
                found.setdefault(x.attr, [at + line // each for line in lines])
        return [(tensor, at) for tensor, places in found.items() for at in places]

    def _emit_tiles(self, k: KernelBuilder, box: Box, where: Where, along: Axis, across: Axis) -> None:
        width, tiles = self.width, {x: k.private(x.dtype, self.width**2) for x in self.turned}
        for top, rows in loops.pieces(k, across, span_of(box, across), width):
            for left, columns in loops.pieces(k, along, span_of(box, along), width):
                line = {**where, across: top + lane(width).size}
                places = [
                    left + (j if columns == width else sizes.minimum(j, columns - 1)) for j in range(width)
                ]
                points = [Point(k, {**line, along: at}, width, below(k, rows, width)) for at in places]
                for x, tile in tiles.items():
                    for i, vector in enumerate(transposed(k, [point.vector(x) for point in points])):
                        k.store(tile, i * width, vector)
                mask = below(k, columns, width)
                for row in loops.counted(k, rows, width if self.stage.stores[0].value in tiles else 1):
                    known = {x: k.load(tile, row * width, width) for x, tile in tiles.items()}
                    here = {**where, across: top + row, along: left + lane(width).size}
                    Point(k, here, width, mask, known).store(self.stage.stores)


def transposed(k: KernelBuilder, rows: Sequence[Value]) -> list[Value]:
    """A square of vectors, transposed by exchanging ever smaller blocks across the diagonal."""
    rows, width = list(rows), len(rows)
    block = width // 2
    while block:
        low = [j if not j & block else width + j - block for j in range(width)]
        high = [j + block if not j & block else width + j for j in range(width)]
        for i in range(width):
            if not i & block:
                pair = rows[i], rows[i + block]
                rows[i], rows[i + block] = k.shuffle(*pair, low), k.shuffle(*pair, high)
        block //= 2
    return rows


def _load_cost(x: Expr, axis: Axis, width: int) -> float:
    return 1 if loops.is_contiguous(x, axis, width) else loops.access_cost(x.at, axis, width)


def _is_dense(x: Expr, axis: Axis, width: int) -> bool:
    """Or with gaps of one, as a part of complex numbers."""
    return loops.is_contiguous(x, axis, width) or loops.lane_step(x.at, axis, width) == 2


def _turning_the_result(
    stage: Stage, box: Box, width: int, along: Axis, across: Axis, fixed: float
) -> list[tuple[Map, float]]:
    """Maps that dequantise along the memory of the bytes and then transpose, with their costs."""
    options = []
    for tile in dict.fromkeys([min(width, _WIDEST_TRANSPOSE), min(width, _WIDEST_TRANSPOSE // 2)]):
        if any(x.attr.dtype.itemsize == 1 and loops.is_contiguous(x, across, tile) for x in stage.loads):
            cost = fixed + _TRANSPOSED_COST + sum(_load_cost(x, across, tile) for x in stage.loads)
            shares = [loops.vectors_per_point(span_of(box, axis).length, tile) for axis in (along, across)]
            plan = Map(stage, tile, along, across, (stage.stores[0].value,))
            options.append((plan, cost * tile * shares[0] * shares[1]))
    return options


def plan_map(stage: Stage, target: Target, box: Box) -> Map:
    """The cheapest way to vectorise the stage over a box of about this size."""
    width, arithmetic = loops.vector_width(stage, target), operations(stage)
    best, least = Map(stage, 1), float(arithmetic)
    for along in stage.axes:
        costs = {x: _load_cost(x, along, width) for x in stage.loads}
        fixed = arithmetic - len(costs) + sum(loops.access_cost(s.at, along, width) for s in stage.stores)
        share = loops.vectors_per_point(span_of(box, along).length, width)
        options = [(Map(stage, width, along), (fixed + sum(costs.values())) * share)]
        for across in stage.axes:
            turned = tuple(x for x, c in costs.items() if c >= width and _is_dense(x, across, width))
            if turned and estimate(span_of(box, across).length) > 2:
                tile = min(width, _WIDEST_TRANSPOSE)
                waste = tile * loops.vectors_per_point(span_of(box, across).length, tile)
                cost = fixed + sum(_TRANSPOSED_COST * waste if x in turned else c for x, c in costs.items())
                share = loops.vectors_per_point(span_of(box, along).length, tile)
                options.append((Map(stage, tile, along, across, turned), cost * share))
            if across != along and len(stage.stores) == 1:
                options += _turning_the_result(stage, box, width, along, across, fixed)
        for option, cost in options:
            if cost <= least:
                best, least = option, cost
    return best
