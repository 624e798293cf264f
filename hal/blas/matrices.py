"""Matrices as BLAS stores them: whole, as a triangle, in bands or packed."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Literal

from hal.base import sizes
from hal.base.sizes import Shape, Size
from hal.graph import ops
from hal.graph.node import Node
from hal.graph.ops import elementwise
from hal.graph.ops.patterns import Pattern, mapped
from hal.layers.complex_parts import conjugated, parts

Storage = Literal["full", "band", "packed"]

_STEP = 16  # rows of a band that are multiplied together


@dataclass(frozen=True)
class Whole:
    def __call__(self, index: Shape, numbers: Shape) -> tuple[Shape, Shape]:
        return index, ()


@dataclass(frozen=True)
class _Stored:
    """Its numbers are a block's corner, then a Matrix's `extra`, `below` and `above`."""

    storage: Storage
    turned: bool
    limits: tuple[bool, bool]  # whether the diagonals end below, and above

    def __call__(self, index: Shape, numbers: Shape) -> tuple[Shape, Shape]:
        (*batch, i, j), (top, left, extra, below, above) = index, numbers
        i, j = (j + left, i + top) if self.turned else (i + top, j + left)
        margins = tuple(margin for margin, ends in zip((below + j - i, above + i - j), self.limits) if ends)
        if self.storage != "packed":
            return (*batch, i if self.storage == "full" else extra + i - j, j), margins
        return (*batch, i + (j * (j + 1) if self.limits[0] else j * (2 * extra - j - 1)) // 2), margins


@dataclass(frozen=True)
class _Skewed:
    """Element (i, d) is in column i + d - below, of a matrix or of a `vector`."""

    vector: bool

    def __call__(self, index: Shape, numbers: Shape) -> tuple[Shape, Shape]:
        (*batch, i, d), (below, columns) = index, numbers
        j = i + d - below
        return (*batch, j) if self.vector else (*batch, i, j), (j, columns - 1 - j)


@dataclass(frozen=True)
class _Stepped:
    """Element (block, t, i) is in row `_STEP` block + i and column `_STEP` block + t - below."""

    vector: bool

    def __call__(self, index: Shape, numbers: Shape) -> tuple[Shape, Shape]:
        (*batch, block, t, i), (below, rows, columns) = index, numbers
        row, j = _STEP * block + i, _STEP * block + t - below
        if self.vector:
            return (*batch, j), (j, columns - 1 - j)
        return (*batch, row, j), (j, columns - 1 - j, rows - 1 - row)


@dataclass(frozen=True)
class _Diagonal:
    def __call__(self, index: Shape, numbers: Shape) -> tuple[Shape, Shape]:
        return (*index, index[-1]), ()


@dataclass(frozen=True)
class Matrix:
    """The stored diagonals of a matrix: so many `below` the main one and `above` it, or with None all. The
    fields describe it as it is stored; it stands for that with zeros elsewhere, maybe `turned` and
    `conjugate`.

    Bands are as in LAPACK, with element (i, j) in row `extra + i - j` of column j. A packed triangle of order
    `extra` has one column after the other.
    """

    array: Node
    storage: Storage
    rows: Size
    columns: Size
    below: Size | None = None
    above: Size | None = None
    extra: Size = 0
    turned: bool = False
    conjugate: bool = False
    by_columns: bool = False  # a hint for bands: each column is dense in memory

    @property
    def batch(self) -> Shape:
        return self.array.shape[: -1 if self.storage == "packed" else -2]

    @property
    def shape(self) -> Shape:
        return (self.columns, self.rows) if self.turned else (self.rows, self.columns)

    @property
    def widths(self) -> tuple[Size | None, Size | None]:
        """`below` and `above` of what it stands for."""
        return (self.above, self.below) if self.turned else (self.below, self.above)

    def transposed(self, transpose: bool = True, conjugate: bool = False) -> Matrix:
        return replace(
            self, turned=self.turned != bool(transpose), conjugate=self.conjugate != bool(conjugate)
        )

    def strict(self, lower: bool) -> Matrix:
        """Without the diagonal, of what stands for a lower or an upper triangle."""
        return replace(self, above=-1) if lower != self.turned else replace(self, below=-1)

    def pattern(self, top: Size = 0, left: Size = 0) -> tuple[Pattern, Shape]:
        limits = self.below is not None, self.above is not None
        numbers = top, left, self.extra, self.below or 0, self.above or 0
        return _Stored(self.storage, self.turned, limits), numbers

    def dense(self, top: Size = 0, left: Size = 0, shape: Shape | None = None) -> Node:
        """All of it, or a block."""
        node = mapped(self.array, (*self.batch, *(shape or self.shape)), *self.pattern(top, left))
        return conjugated(node) if self.conjugate else node

    def diagonal(self) -> Node:
        return mapped(self.dense(), (*self.batch, self.rows), _Diagonal())

    def times(self, x: Node) -> Node:
        """A band's product with vectors. An element that isn't stored meets nothing, not even an infinity."""
        below, above = self.widths
        assert below is not None and above is not None
        in_steps = self.by_columns and not self.turned and below + above + 1 != 0
        return (_band_in_steps if in_steps else _band_by_rows)(self.dense(), x, below, above)


def _sum_where(inside: Node, terms: Node, axis: int) -> Node:
    return ops.reduce("add", ops.where(inside, terms, ops.const(0, terms.dtype)), axis)


def _between(low: Size, x: Node, high: Size) -> Node:
    return elementwise(
        "and", elementwise("le", ops.size_value(low), x), elementwise("le", x, ops.size_value(high))
    )


def _band_by_rows(dense: Node, x: Node, below: Size, above: Size) -> Node:
    *batch, rows, columns = dense.shape
    shape = (*batch, rows, below + above + 1)
    bands, windows = (mapped(y, shape, _Skewed(y is x), (below, columns)) for y in (dense, x))
    j = elementwise("add", ops.iota((rows, 1)), ops.iota(shape[-1]))
    return _sum_where(_between(below, j, below + columns - 1), elementwise("mul", bands, windows), -1)


def _band_in_steps(dense: Node, x: Node, below: Size, above: Size) -> Node:
    """A few rows at a time, which are neighbours in memory, through all the columns that they reach."""
    (*batch, rows, columns), width = dense.shape, below + above + _STEP
    blocks, numbers = sizes.ceil_div(rows, _STEP), (below, rows, columns)
    steps = mapped(dense, (*batch, blocks, width, _STEP), _Stepped(False), numbers)
    terms = elementwise("mul", steps, mapped(x, (*batch, blocks, width, 1), _Stepped(True), numbers))
    d = elementwise("sub", ops.iota((width, 1)), ops.iota(_STEP))
    sums = _sum_where(_between(0, d, below + above), terms, -2)
    return ops.slice(ops.reshape(sums, (*batch, blocks * _STEP)), [0] * (len(batch) + 1), (*batch, rows))


def full_triangle(array: Node, lower: bool) -> Matrix:
    n = array.shape[-1]
    return Matrix(array, "full", n, n, *((None, 0) if lower else (0, None)))


def band_triangle(array: Node, lower: bool) -> Matrix:
    width, n = array.shape[-2] - 1, array.shape[-1]
    return Matrix(array, "band", n, n, *((width, 0, 0) if lower else (0, width, width)))


def packed_triangle(array: Node, n: Size, lower: bool, row_major: bool) -> Matrix:
    """Row after row, a triangle is its transpose column after column."""
    below, above = (None, 0) if lower != row_major else (0, None)
    return Matrix(array, "packed", n, n, below, above, extra=n, turned=row_major)


def triangle(shape: Shape, lower: bool, strict: bool) -> Node:
    i, j = (ops.iota(shape, axis) for axis in (0, 1))
    return elementwise("lt" if strict else "le", *((j, i) if lower else (i, j)))


def on_diagonal(n: Size) -> Node:
    return elementwise("and", *(triangle((n, n), lower, strict=False) for lower in (False, True)))


def real_on_diagonal(x: Node) -> Node:
    re, im = parts(x)
    return elementwise("complex", re, ops.where(on_diagonal(x.shape[-1]), 0, im))


def as_row(x: Node) -> Node:
    return ops.reshape(x, (*x.shape[:-1], 1, x.shape[-1]))


def as_column(x: Node) -> Node:
    return ops.reshape(x, (*x.shape, 1))


def turned(x: Node) -> Node:
    order = (*range(x.ndim - 2), x.ndim - 1, x.ndim - 2)
    return x.inputs[0] if x.op == "transpose" and x.attr == order else ops.transpose(x, order)
