"""A tile on plain multiply-adds.

A group's lanes form a square, and each holds a small tile of sums. A slice of each operand passes through
shared memory, while the next is already on its way into registers.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from hal.base import dtypes, sizes
from hal.base.sizes import Axis, Size
from hal.fusion import expr
from hal.fusion.expr import Expr
from hal.kir.builder import Var
from hal.kir.ir import Value
from hal.schedules.points import KernelBuilder, Point, lane
from hal.schedules.product import Product
from hal.schedules.simt.lanes import LANES, power_of_two, vector_width
from hal.schedules.simt.tiles import Sums, Tile, runs_along_depth
from hal.schedules.spans import Span, held

SIDE = 16  # lanes along each edge of the square
_RUN = 4  # neighbouring rows or columns that a lane reads from shared memory at once
_UNROLLED = 512  # multiply-adds of a lane
_SLICE_BYTES = 24 << 10


class _Operand:
    """One operand's slices on their way through shared memory, where they lie as [depth][across]."""

    def __init__(
        self,
        k: KernelBuilder,
        x: Expr,
        across: Axis,
        depth: Axis,
        tile: Tile,
        span: Span,
        each: int,
        steps: int,
    ) -> None:
        self._k, self._x, self._across, self._depth, self._span, self._each = k, x, across, depth, span, each
        self._tile, self._steps = tile, steps
        self._pitch = SIDE * each + _RUN  # so that a column of it spreads over the banks
        self._memory = k.shared(x.dtype, steps * self._pitch)
        self._by_depth, count = runs_along_depth(x, across, depth), each * SIDE * steps // LANES
        along, part = (depth, tile.depth) if self._by_depth else (across, span)
        width = min(vector_width([(y.attr, y.at) for y in expr.loads([x])], along, k.target), _RUN, count)
        self._width = width if part.start % width == part.length % width == 0 else 1
        self._ahead = [k.var(k.const(0, x.dtype, self._width)) for _ in range(count // self._width)]

    def _vectors(self) -> Iterator[tuple[Var, Size, Size]]:
        """This lane's part of a slice. Neighbouring lanes fetch neighbours in the operand's memory."""
        k, fast = self._k, (self._steps if self._by_depth else SIDE * self._each) // self._width
        near, far = k.size(k.lane() % fast) * self._width, k.size(k.lane() // fast)
        for i, var in enumerate(self._ahead):
            other = far + i * (LANES // fast)
            yield (var, other, near) if self._by_depth else (var, near, other)

    def fetch(self, first: Size, whole: bool) -> None:
        """Past the edge it repeats the last row, whose sums nobody stores; past the depth it has zeros."""
        k, span, width = self._k, self._span, self._width
        wide, vector = 1 if self._by_depth else width, lane(width).size if width > 1 else 0
        for var, across, step in self._vectors():
            if span.length % (SIDE * self._each) != 0:
                across = held(k, sizes.minimum(across // wide, span.length // wide - 1)) * wide
            at = {self._across: span.start + across, self._depth: first + step}
            at[self._depth if self._by_depth else self._across] += vector
            if not whole:
                var.value = 0
            with k.when(
                k.const(True, dtypes.bool_) if whole else k.value(first + step) < self._tile.depth.end
            ):
                var.value = Point(k, {**self._tile.where, **at}, width).vector(self._x)

    def publish(self) -> None:
        k = self._k
        for var, across, step in self._vectors():
            if self._by_depth or self._width == 1:
                for i in range(self._width):
                    k.store(self._memory, (step + i) * self._pitch + across, k.extract(var.value, i))
            else:
                k.store(self._memory, step * self._pitch + across, var.value, None, "aligned")

    def read(self, step: Size, position: Size) -> list[Value]:
        width = min(self._each, _RUN)
        places = [step * self._pitch + first for first in _runs(position, self._each)]
        return [self._k.load(self._memory, at, width, None, *["aligned"] * (width > 1)) for at in places]


def _runs(position: Size, each: int) -> list[Size]:
    """Where the runs of a lane's `each` rows or columns start. Those of neighbouring lanes are adjacent."""
    width = min(each, _RUN)
    return [(position + i * SIDE) * width for i in range(each // width)]


def multiply_add(k: KernelBuilder, a: Value, b: Value, total: Value) -> Value:
    return k.fma(a, b, total) if b.dtype in dtypes.FLOATS else a * b + total


class Plain(NamedTuple):
    height: int
    width: int

    def steps(self, product: Product, room: int = _SLICE_BYTES) -> int:
        """Of the depth, in a slice. A small tile has little to do while one arrives, so takes deep ones."""
        nbytes = (self.height + len(product.rights) * self.width + 3 * _RUN) * product.left.dtype.itemsize
        steps = power_of_two(sizes.estimate(product.k.extent), 64)
        while steps > SIDE and steps * nbytes > min(room, _SLICE_BYTES):
            steps //= 2
        return (
            8 if min(self.height, self.width) >= 128 else max(steps, SIDE)
        )  # the largest is short of registers

    def multiply(self, k: KernelBuilder, product: Product, tile: Tile) -> Iterator[Sums]:
        down, across = self.height // SIDE, self.width // SIDE
        steps = self.steps(product, k.target.max_shared_bytes - sizes.estimate(k.shared_bytes))
        # A subgroup of 32 covers 4 by 8 of the square, in pairs that share their reads.
        own = k.lane()
        y, x = k.size(own & 1 | own >> 3 & 2 | own >> 4 & 12), k.size(own >> 1 & 7 | own >> 2 & 8)
        rows, columns = (
            [first + i for first in _runs(y, down) for i in range(min(down, _RUN))],
            _runs(x, across),
        )
        zero = k.const(0, product.left.dtype, min(across, _RUN))
        sums = [[[k.var(zero) for _ in columns] for _ in rows] for _ in product.sums]
        left = _Operand(k, product.left, product.m, product.k, tile, tile.rows, down, steps)
        rights = [
            _Operand(k, b, product.n, product.k, tile, tile.columns, across, steps) for b in product.rights
        ]
        is_needed = (k.value(rows[0]) < tile.rows.length) & (k.value(columns[0]) < tile.columns.length)
        if tile.rows.length % self.height == tile.columns.length % self.width == 0:
            is_needed = k.const(True, dtypes.bool_)

        def fetch(first: Size) -> None:
            with k.when(k.value(first + steps) <= tile.depth.end):
                for operand in (left, *rights):
                    operand.fetch(first, whole=True)
            if tile.depth.length % steps != 0:
                with k.otherwise():
                    for operand in (left, *rights):
                        operand.fetch(first, whole=False)

        fetch(tile.depth.start)
        for number in k.range(sizes.ceil_div(tile.depth.length, steps)):
            k.barrier()  # the last slice has been read
            for operand in (left, *rights):
                operand.publish()
            k.barrier()
            fetch(tile.depth.start + (k.size(number) + 1) * steps)
            with k.when(is_needed):
                for step in k.range(steps, unroll=min(steps, max(_UNROLLED // (down * across), 1))):
                    runs = left.read(k.size(step), y)
                    factors = [k.extract(run, i) for run in runs for i in range(run.width)]
                    for right, own_sums in zip(rights, sums):
                        runs = right.read(k.size(step), x)
                        for a, totals in zip(factors, own_sums):
                            for b, total in zip(runs, totals):
                                total.value = multiply_add(k, a, b, total.value)
        for i, row in enumerate(rows):
            for j, column in enumerate(columns):
                yield Sums(row, column, [own[i][j].value for own in sums])
