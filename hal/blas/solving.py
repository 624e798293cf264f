"""Triangular solves, by substitution.

A block of rows at a time: a product finds what the solved rows contribute, and then a kernel, or the same
again in smaller blocks, solves the block's own triangle. A band is one block, since each row needs only the
last few.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from hal.base import sizes
from hal.base.sizes import Size
from hal.blas import simd_solves, simt_solves
from hal.blas.matrices import Matrix
from hal.blas.substitution import Substitution
from hal.blas.triangles import as_triangle, deferred
from hal.graph import ops
from hal.graph.call import call
from hal.graph.control import sweep
from hal.graph.node import Node
from hal.graph.ops import elementwise
from hal.kir.target import Target
from hal.layers.floats import widen

_ROWS = {"simd": 128, "simt": 256}  # of a block
_ROWS_OF_A_VECTOR = 512
_ONE_CORE = 1024  # rows of a vector, up to which sharing products between cores gains nothing
_LARGE = 512  # rows and columns, from which a GPU's products reach their full speed


def solved(matrix: Matrix, sides: Node, lower: bool, unit: bool) -> Node:
    """The x for which the triangular matrix times x is `sides`."""
    return deferred(_solved, matrix, [sides], lower, unit)


def _solved(target: Target, matrix: Matrix, sides: Node, lower: bool, unit: bool) -> Node:
    return _Solver(target, matrix, lower, unit).solved(sides, 0, _block_rows(target, matrix, sides.shape[-1]))


def _block_rows(target: Target, matrix: Matrix, columns: Size) -> list[int]:
    """For each level of blocks, from the largest."""
    n, on_cores = sizes.estimate(matrix.rows), target.family == "simd"
    if matrix.storage == "band":
        return []
    if columns == 1:
        return [] if on_cores and n <= _ONE_CORE else [_ROWS_OF_A_VECTOR]
    large = not on_cores and n > 2 * _LARGE and sizes.estimate(columns) >= _LARGE
    return [_LARGE] * large + [_ROWS[target.family]]


class _Solver:
    def __init__(self, target: Target, matrix: Matrix, lower: bool, unit: bool) -> None:
        self._target, (self._base, self._triangle) = target, as_triangle(matrix, lower, unit)
        # A loop takes a plain view with no copy. Off the diagonal, every element of a full matrix is stored.
        flat, place = ops.reshape(self._base, sizes.product(self._base.shape)), self._triangle.place
        array = Node("strided", (flat,), matrix.array.shape, flat.dtype, None, (place.offset, *place.strides))
        matrix = replace(matrix, below=None, above=None) if matrix.storage == "full" else matrix
        self._matrix = replace(matrix, array=array)

    def solved(self, sides: Node, corner: Size, levels: Sequence[int]) -> Node:
        """For the triangle of as many rows as `sides` that starts at this `corner` of the diagonal."""
        (*batch, n, columns), base = sides.shape, self._base
        if not levels or sizes.nonnegative(levels[0] - n):
            return call(self._kernel(corner, n, columns, None), [sides, base])[0]
        rows, *smaller = levels

        def by_kernel(x: Node, taken: Node | None, top: Size, count: Size) -> Node:
            taken = ops.empty((*batch, rows, columns), x.dtype) if taken is None else taken
            arguments = [x, base, taken, ops.size_value(top), ops.size_value(count)]
            return call(self._kernel(corner, n, columns, rows), arguments)[0]

        def by_blocks(x: Node, taken: Node | None, top: Size, count: Size) -> Node:
            rest = _rows_of(x, top, count)
            rest = rest if taken is None else elementwise("sub", rest, taken)
            return ops.update_slice(x, self.solved(rest, corner + top, smaller), (*[0] * len(batch), top, 0))

        return self._in_blocks(sides, corner, rows, by_blocks if smaller else by_kernel)

    def _in_blocks(
        self, sides: Node, corner: Size, rows: int, solve: Callable[[Node, Node | None, Size, Size], Node]
    ) -> Node:
        """`solve` takes x, what to take off a block of it, and the block's first row and count of rows."""
        n, lower = sides.shape[-2], self._triangle.lower
        later = (n - 1) // rows
        first = sizes.maximum(
            n - later * rows, 1
        )  # the short block goes first, so that the products are alike

        def step(i: Size, x: Node) -> Node:
            done = first + (i - 1) * rows
            top, left = (done, 0) if lower else (n - done - rows, n - done)
            factors = widen(self._matrix.dense(corner + top, corner + left, (rows, done)))
            return solve(x, ops.matmul(factors, _rows_of(x, left, done)), top, rows)

        return sweep(later, step, solve(sides, None, 0 if lower else n - first, first))

    def _kernel(self, corner: Size, n: Size, columns: Size, rows: int | None) -> Substitution:
        on_a_core = simd_solves.one_column if columns == 1 else simd_solves.many_columns
        code = on_a_core if self._target.family == "simd" else simt_solves.by_lanes
        return Substitution(code, self._triangle.part(corner, n), columns, rows)


def _rows_of(x: Node, top: Size, count: Size) -> Node:
    *batch, _, columns = x.shape
    return ops.slice(x, (*[0] * len(batch), top, 0), (*batch, count, columns))
