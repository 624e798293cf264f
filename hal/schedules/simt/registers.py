"""Several passes over rows that stay in registers: a team of lanes for each row, and one trip to memory."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

from hal.base import sizes
from hal.base.sizes import Axis, Size, estimate
from hal.fusion.expr import Expr
from hal.fusion.region import Region, Store, volume
from hal.kir.ir import Value
from hal.kir.target import Target
from hal.schedules import accumulators
from hal.schedules.chains import Chain
from hal.schedules.collector import Collector
from hal.schedules.points import KernelBuilder, Point, Where, lane
from hal.schedules.simt import lanes
from hal.schedules.simt.lanes import LANES, Space, Team
from hal.schedules.simt.peeling import Peeled, peeled
from hal.schedules.spans import held

_USUAL_ELEMENTS, _MOST_ELEMENTS = 16, 64  # of a row, in one lane
_USUAL_VECTORS = 8
_FILLED = 0.75  # the least share of a team's places that a row should take


class _HeldRows(NamedTuple):
    rows: tuple[Axis, ...]
    along: Axis
    passes: list[tuple[Expr, ...]]  # of reductions
    stores: list[Store]
    row: Peeled
    team: Team

    def emit(self, out: Collector) -> None:
        space, teams = Space(self.rows, {}), LANES // self.team.size
        with out.kernel() as k:
            for (group,) in lanes.grid(k, sizes.ceil_div(space.total, teams)):
                row, exists = _clamped(k, self.team.number(k) + group * teams, space.total, teams)
                self._row(k, space.where(k, row), exists)

    def _share(self, k: KernelBuilder, count: Size) -> Iterator[tuple[Size, Value]]:
        """This lane's numbers below `count`, and whether each is more than a repeat of the last."""
        size, member = self.team.size, self.team.member(k)
        for first in range(0, estimate(count), size):
            yield _clamped(k, member + first, count, 1 if first + size <= estimate(count) else size)

    def _row(self, k: KernelBuilder, where: Where, exists: Value) -> None:
        row, member = self.row._replace(head=sizes.substitute(self.row.head, where)), self.team.member(k)
        first = row.head + (lane(row.width).size if row.width > 1 else 0)
        body = [(first + number * row.width, inside) for number, inside in self._share(k, row.vectors)]
        ends = [(held(k, row.end(number)), inside) for number, inside in self._share(k, row.ends)]
        known: dict[Expr, Value] = {}

        def points(places: list[tuple[Size, Value]], width: int) -> list[tuple[Point, Value]]:
            return [(Point(k, {**where, self.along: at}, width, known=known), new) for at, new in places]

        for reductions in self.passes:
            vectors, scalars = points(body, row.width), points(ends, 1)
            for x in reductions:
                combine = functools.partial(accumulators.combine, k, x)
                total = _accumulated(x, accumulators.start(k, x, row.width), vectors)
                known[x] = self.team.combine(k, _accumulated(x, k.fold(total, combine), scalars), combine)
        wide = [store for store in self.stores if self.along in sizes.leaves(store.at)]
        for point, inside in points(body, row.width) + points(ends, 1):
            with k.when(exists & inside):
                point.store(wide)
        with k.when(exists & (member == 0)):
            Point(k, where, known=known).store(store for store in self.stores if store not in wide)


def _accumulated(reduction: Expr, total: Value, points: list[tuple[Point, Value]]) -> Value:
    for point, counts in points:
        total = point.k.select(counts, accumulators.accumulate(point, reduction, total, masked=False), total)
    return total


def _clamped(k: KernelBuilder, number: Value, count: Size, step: int) -> tuple[Size, Value]:
    """`number`, which stays below `count` rounded up to `step`, kept below `count`; and whether it was."""
    if count % step == 0:
        return k.size(number), k.op("eq", 0, 0)
    return k.size(k.min(number, count - 1)), number < count


def rows_in_registers(region: Region, target: Target) -> Callable[[Collector], None] | None:
    """For stages that all run along the same short, dense rows."""
    first = next((stage for stage in region.stages if stage.inner), None)
    if first is None or not region.rows or not isinstance(length := first.inner[0].extent, int):
        return None
    chain = Chain(region.rows, first.inner[0])
    passes, stores, places = [], [], []
    for stage in region.stages:
        # Every lane of a team would read a value that one of them overwrites.
        overwrites = len(stage.axes) == len(region.rows) and not set(stage.reads).isdisjoint(stage.writes)
        if overwrites or (link := chain.link(stage)) is None:
            return None
        passes.append(link.reductions)
        stores += [store for store in link.stores if store.tensor not in region.local]
        places += [(x.attr, x.at) for x in link.loads]
    places = [*dict.fromkeys(places), *((store.tensor, store.at) for store in stores)]
    if any(sizes.stride_of(at, chain.along) not in (0, 1) for _, at in places):
        return None
    width = lanes.vector_width(places, chain.along, target)
    width = width if length % width == 0 else 1
    points = volume((*region.rows, chain.along))
    row = peeled(places, chain.along, points, target) or Peeled(length, 0, length // width, width)
    vectors, width = estimate(row.vectors), row.width
    usual = -(-vectors // min(_USUAL_ELEMENTS // width, _USUAL_VECTORS))
    to_fill = target.cores * 4 * LANES // estimate(volume(region.rows))
    size = lanes.power_of_two(min(max(usual, to_fill, 8), vectors), LANES)
    fewest = -(-vectors // min(_MOST_ELEMENTS // width, accumulators.RUN))
    if size < fewest:
        return None
    while size // 2 >= max(fewest, to_fill, 8) and vectors < _FILLED * -(-vectors // size) * size:
        size //= 2

    def emit(out: Collector) -> None:
        space = {"size": [n for n in lanes.TEAM_SIZES if fewest <= n < 2 * vectors]}
        team = out.choose("simt.rows.team", region, Team(size), space)
        _HeldRows(region.rows, chain.along, passes, stores, row, team).emit(out)

    return emit
