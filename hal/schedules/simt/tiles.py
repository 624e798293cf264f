"""What the tiled matrix products share: a group's tile, and its epilogue."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple, Protocol

from hal.base.sizes import Axis, Size
from hal.fusion import expr
from hal.fusion.expr import Expr
from hal.fusion.region import step_along
from hal.kir.ir import Value
from hal.schedules.points import KernelBuilder, Point, Where, lane, store_together
from hal.schedules.product import Product
from hal.schedules.spans import Span, below

_TOGETHER = 16  # results whose epilogue's loads are in flight at once


class Tile(NamedTuple):
    """A group's part of a product. `rows` and `columns` start at its corner, and reach to the box's edge."""

    where: Where
    rows: Span
    columns: Span
    depth: Span


class Sums(NamedTuple):
    """A vector along the columns for each of a product's sums, and its place in the tile."""

    row: Size
    column: Size
    values: list[Value]


class Multiplier(Protocol):
    """A way for a group to compute a tile of `height` by `width`."""

    @property
    def height(self) -> int: ...
    @property
    def width(self) -> int: ...
    def steps(self, product: Product) -> int:
        """Of the depth, in a slice."""

    def multiply(self, k: KernelBuilder, product: Product, tile: Tile) -> Iterable[Sums]:
        """This lane's share of the tile."""


def runs_along_depth(x: Expr, across: Axis, depth: Axis) -> bool:
    """Whether an operand's neighbours in memory are neighbours in depth."""
    places = [y.at for y in expr.loads([x]) if {across, depth} <= y.leaves]
    return sum(step_along(at, depth) - step_along(at, across) for at in places) < 0


def finish(
    k: KernelBuilder, product: Product, tile: Tile, results: Sequence[Sums], height: int, width: int
) -> None:
    """Runs the epilogue on the part of a tile of `height` by `width` that lies inside. Without branches,
    which a tile at an edge needs, its loads can all be in flight together."""

    def point(sums: Sums, mask: Value | None) -> Point:
        count = sums.values[0].width
        along = tile.columns.start + sums.column + (lane(count).size if count > 1 else 0)
        where = {**tile.where, product.m: tile.rows.start + sums.row, product.n: along}
        return Point(k, where, count, mask, dict(zip(product.sums, sums.values)))

    with k.when((k.value(tile.rows.length) >= height) & (k.value(tile.columns.length) >= width)):
        step = max(_TOGETHER // results[0].values[0].width, 1)
        for first in range(0, len(results), step):
            store_together([point(sums, None) for sums in results[first : first + step]], product.stores)
    if tile.rows.length % height == tile.columns.length % width == 0:
        return
    with k.otherwise():
        for sums in results:
            count, room = sums.values[0].width, tile.columns.length - sums.column
            with k.when((k.value(sums.row) < tile.rows.length) & (k.value(room) > 0)):
                mask = None if tile.columns.length % count == 0 else below(k, room, count)
                point(sums, mask).store(product.stores)
