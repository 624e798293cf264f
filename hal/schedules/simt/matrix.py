"""A tile on matrix instructions, which the target describes as data."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from hal.base import sizes
from hal.base.sizes import Size
from hal.fusion.expr import narrowed
from hal.kir.target import MatrixInstruction, Target
from hal.schedules.points import KernelBuilder, Point
from hal.schedules.product import Product
from hal.schedules.simt.fragments import multiply_add, position, sharers
from hal.schedules.simt.lanes import LANES
from hal.schedules.simt.slices import READ, Slices, TurnedSlices
from hal.schedules.simt.tiles import Sums, Tile, runs_along_depth

_SUBGROUPS_DOWN = 2
_FEW_SUMS = 16 << 10  # bytes; they leave a tile's lanes the registers for two slices at a time
_DEEP = 256  # steps
_LINE_BYTES, _LARGE_BYTES = 64, 4 << 20
_FEW_USES = 128
_AHEAD = 3  # slices


def smallest_tile(instruction: MatrixInstruction, target: Target) -> tuple[int, int]:
    rows, columns, _ = instruction.shape
    return _SUBGROUPS_DOWN * rows, LANES // target.subgroup_lanes // _SUBGROUPS_DOWN * columns


class Matrix(NamedTuple):
    instruction: MatrixInstruction
    height: int
    width: int

    def steps(self, product: Product) -> int:
        return (
            READ
            // narrowed(product.left).dtype.itemsize
            * sharers(self.instruction.left)
            * self._count(product)
        )

    def _count(self, product: Product) -> int:
        """The slices between two barriers."""
        nbytes = self.height * self.width * sum(x.dtype.itemsize for x in product.sums)
        return (
            2
            if nbytes <= _FEW_SUMS
            and self.height + self.width * len(product.rights) <= 128
            and sizes.estimate(product.k.extent) >= _DEEP
            else 1
        )

    def _operands(self, k: KernelBuilder, product: Product, tile: Tile) -> list[Slices]:
        instruction = self.instruction
        left, right = (
            Slices if runs_along_depth(x, axis, product.k) else TurnedSlices
            for x, axis in ((product.left, product.m), (product.rights[0], product.n))
        )
        return [
            left(k, product.left, product.m, product.k, tile.rows, self.height, instruction.left),
            *(
                right(k, x, product.n, product.k, tile.columns, self.width, instruction.right)
                for x in product.rights
            ),
        ]

    def multiply(self, k: KernelBuilder, product: Product, tile: Tile) -> Iterator[Sums]:
        instruction, (m, n, _) = self.instruction, self.instruction.shape
        lowest, narrowest = smallest_tile(instruction, k.target)
        down, across = self.height // lowest, self.width // narrowest  # instructions, for one subgroup
        subgroup = k.lane() // k.target.subgroup_lanes
        top, edge = (
            k.size(subgroup % _SUBGROUPS_DOWN) * down * m,
            k.size(subgroup // _SUBGROUPS_DOWN) * across * n,
        )
        elements = instruction.result.elements
        run = len({column for _, column in elements})  # a lane's neighbouring columns in one result
        zero = k.const(0, product.left.dtype, len(elements))
        sums = [[[k.var(zero) for _ in range(across)] for _ in range(down)] for _ in product.sums]
        slices = [self._operands(k, product, tile)]
        if self._count(product) > 1 and 2 * sizes.estimate(k.shared_bytes) <= k.target.max_shared_bytes:
            slices.append(self._operands(k, product, tile))
        left, right, *_ = slices[0]
        each, steps = left.steps, len(slices) * left.steps

        def fetch(first: Size, inside: bool) -> None:
            for i, operands in enumerate(slices):
                for operand in operands:
                    operand.fetch(tile, first + i * each, inside)

        def fetch_next(first: Size) -> None:
            inside = (k.value(tile.rows.length) >= self.height) & (k.value(tile.columns.length) >= self.width)
            with k.when(inside & (k.value(first + steps) <= tile.depth.end)):
                fetch(first, inside=True)
            lengths = (tile.rows, self.height), (tile.columns, self.width), (tile.depth, steps)
            if any(span.length % size != 0 for span, size in lengths):
                with k.otherwise():
                    fetch(first, inside=False)

        k.barrier()  # an earlier tile's last slice has been read
        fetch_next(tile.depth.start)
        for number in k.range(sizes.ceil_div(tile.depth.length, steps)):
            buffer = k.size(number & 1)
            for operand in itertools.chain(*slices):
                operand.publish(buffer)
            k.barrier()
            fetch_next(tile.depth.start + (k.size(number) + 1) * steps)
            _prefetch(k, product, tile, self, tile.depth.start + k.size(number) * steps)
            for first, *others in slices:
                columns = [other.read(buffer, edge, across, run) for other in others]
                for i, parts in enumerate(first.read(buffer, top, down, m)):
                    for (step, a), (own, b), j in itertools.product(
                        enumerate(parts), zip(sums, columns), range(across)
                    ):
                        multiply_add(k, instruction, a, b[j][step], own[i][j])
        row, group = (
            k.size(position(k, instruction.result, 0)),
            k.size(position(k, instruction.result, 1) // run),
        )
        order = sorted(
            itertools.product(range(across), range(run)),
            key=lambda x: sizes.estimate(right.line(x[0], x[1], across, run)),
        )
        for i, offset in itertools.product(range(down), dict.fromkeys(offset for offset, _ in elements)):
            values = [
                k.join([k.extract(own[i][j].value, elements.index((offset, c))) for j, c in order])
                for own in sums
            ]
            yield Sums(top + left.line(i, row + offset, down, m), edge + group * run * across, values)


def _prefetch(k: KernelBuilder, product: Product, tile: Tile, multiplier: Matrix, first: Size) -> None:
    """Sends for a later slice of each large operand that few tiles read. With only the next one in flight,
    a group would wait for memory at every slice."""
    steps = multiplier.steps(product)
    sides = [(product.left, product.m, tile.rows, multiplier.height, product.n)]
    sides += [(x, product.n, tile.columns, multiplier.width, product.m) for x in product.rights]
    for operand, across, span, count, other in sides:
        x = narrowed(operand)
        if x.op != "load" or x.children or sizes.estimate(other.extent) > _FEW_USES:
            continue
        if sizes.estimate(across.extent * product.k.extent) * x.dtype.itemsize < _LARGE_BYTES:
            continue
        each, by_depth = _LINE_BYTES // x.dtype.itemsize, runs_along_depth(x, across, product.k)
        lines, length = (count, steps) if by_depth else (steps, count)
        pieces = -(-length // each)
        for number in k.range(k.lane(), lines * pieces, k.lane_count):
            line, piece = k.size(number // pieces), k.size(number % pieces) * each
            own, step = (line, piece) if by_depth else (piece, line)
            at = {across: span.start + own, product.k: first + _AHEAD * steps + step}
            with k.when((k.value(own) < span.length) & (k.value(at[product.k]) < tile.depth.end)):
                Point(k, {**tile.where, **at}).prefetch(x.attr, x.at, 2)
