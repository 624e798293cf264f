"""Fourier transforms; and factorisations and solves, as loops written in JAX that take a column a step."""

import functools
import math
from typing import Any

import jax.numpy as jnp
from jax import lax

from hal.graph import ops
from hal.graph.node import Node
from hal.jax.lowering import Equation, Rule
from hal.layers import fourier
from hal.layers.arithmetic import mul


def _fft(e: Equation, x: Node) -> Node:
    kind, lengths = lax.FftType(e.params["fft_type"]).name, e.ints("fft_lengths")
    inverse, last = kind.startswith("I"), x.ndim - 1
    x = ops.cast(x, e.dtype) if kind == "RFFT" else x
    for axis in range(x.ndim - len(lengths), x.ndim):
        if kind == "IRFFT" and axis == last:
            x = fourier.inverse_of_half(x, axis, lengths[-1])
        else:
            x = fourier.transform(x, axis, inverse)
    return mul(x, 1 / math.prod(lengths)) if inverse else ops.slice(x, [0] * x.ndim, e.shape)


def _column(x: Any, i: Any) -> Any:
    return lax.dynamic_slice_in_dim(x, i, 1, x.ndim - 1)


def _row(x: Any, i: Any) -> Any:
    return lax.dynamic_slice_in_dim(x, i, 1, x.ndim - 2)


def _positions(x: Any) -> list[Any]:
    """The number of each element's row, and of its column."""
    return [lax.broadcasted_iota(jnp.int32, x.shape, x.ndim - i) for i in (2, 1)]


def _cholesky(x: Any) -> Any:
    """A matrix that is not positive definite gives NaNs, as in JAX."""
    rows, columns = _positions(x)

    def eliminate(i: Any, x: Any) -> Any:
        column = _column(x, i)
        pivot = _row(column, i).real
        column = column / jnp.sqrt(jnp.where(pivot > 0, pivot, jnp.nan)).astype(x.dtype)
        return jnp.where(columns > i, x - column * column.mT.conj(), jnp.where(columns == i, column, x))

    factor = jnp.tril(lax.fori_loop(0, x.shape[-1], eliminate, x))
    failed = jnp.isnan(factor).any((-2, -1), keepdims=True)
    return jnp.where(rows < columns, 0, jnp.where(failed, jnp.nan, factor))


def _lu(x: Any) -> Any:
    """Partial pivoting. The pivots and the permutation are held as columns, so that they move as rows do."""
    rows, columns = _positions(x)
    numbers, count = rows[..., :1], min(x.shape[-2:])

    def eliminate(i: Any, state: Any) -> Any:
        x, pivots, order = state
        sizes = abs(_column(x, i).real) + abs(_column(x, i).imag)  # LAPACK's measure
        best = jnp.argmax(jnp.where(numbers >= i, sizes, -1), -2, keepdims=True).astype(jnp.int32)
        swap = jnp.where(numbers == i, best, jnp.where(numbers == best, i, numbers)).astype(jnp.int32)
        x, order = (jnp.take_along_axis(y, swap, -2, mode="clip") for y in (x, order))
        pivot = _column(_row(x, i), i)
        ratios = _column(x, i) / jnp.where(pivot == 0, 1, pivot)
        below = jnp.where(columns > i, x - ratios * _row(x, i), jnp.where(columns == i, ratios, x))
        return jnp.where(rows > i, below, x), jnp.where(numbers == i, best, pivots), order

    x, pivots, order = lax.fori_loop(0, count, eliminate, (x, numbers, numbers))
    return x, pivots[..., :count, 0], order[..., 0]


def _triangular_solve(
    a: Any, b: Any, left_side: bool, lower: bool, transpose_a: bool, conjugate_a: bool, unit_diagonal: bool
) -> Any:
    a = a.conj() if conjugate_a else a
    if transpose_a == left_side:  # x a = b is aᵀ xᵀ = bᵀ
        a, lower = a.mT, not lower
    b = b if left_side else b.mT
    (rows, _), count = _positions(b), a.shape[-1]

    def substitute(step: Any, b: Any) -> Any:
        i = step if lower else count - 1 - step
        column = _column(a, i)
        solved = _row(b, i) if unit_diagonal else _row(b, i) / _row(column, i)
        return jnp.where(
            rows > i if lower else rows < i, b - column * solved, jnp.where(rows == i, solved, b)
        )

    b = lax.fori_loop(0, count, substitute, b)
    return b if left_side else b.mT


def _written_in_jax(function: Any, e: Equation, *operands: Node) -> list[Node]:
    return e.lowering.trace(functools.partial(function, **e.params), *operands)


RULES: dict[str, Rule] = {
    "cholesky": functools.partial(_written_in_jax, _cholesky),
    "fft": _fft,
    "lu": functools.partial(_written_in_jax, _lu),
    "triangular_solve": functools.partial(_written_in_jax, _triangular_solve),
}
