"""Updates of a matrix by outer products of vectors."""

from __future__ import annotations

from hal.blas import matrices
from hal.blas.calls import last, read, require_kind, routine
from hal.blas.matrices import as_column, as_row
from hal.blas.results import Factor, Result, Scalar
from hal.graph.node import Node
from hal.graph.ops import elementwise
from hal.layers.complex_parts import conjugated
from hal.lazy.array import Array


def _outer(alpha: Factor, x: Node, y: Node) -> Node:
    return alpha.unless_zero(elementwise("mul", as_column(x), as_row(y)))


def _general(x: Array, y: Array, a: Array, alpha: Scalar, conj: bool) -> Array:
    (m, n), batch = last("a", a, 2), a.shape[:-2]
    column, row, result = read("x", x, batch, m), read("y", y, batch, n), Result(a, 2)
    factor = result.factor("alpha", alpha)
    result.update(None if factor.equals(0) else _outer(factor, column, conjugated(row) if conj else row))
    return a


@routine("a")
def ger(x: Array, y: Array, a: Array, /, alpha: Scalar = 1.0) -> Array:
    """a += alpha x yᵀ, for real arrays."""
    require_kind("x", x, False, "geru or gerc")
    return _general(x, y, a, alpha, False)


@routine("a")
def geru(x: Array, y: Array, a: Array, /, alpha: Scalar = 1.0) -> Array:
    """a += alpha x yᵀ"""
    return _general(x, y, a, alpha, False)


@routine("a")
def gerc(x: Array, y: Array, a: Array, /, alpha: Scalar = 1.0) -> Array:
    """a += alpha x yᴴ"""
    return _general(x, y, a, alpha, True)


def _symmetric(
    x: Array, y: Array | None, a: Array, alpha: Scalar, lower: bool, row_major: bool | None, hermitian: bool
) -> Array:
    """A `row_major` of None means that the matrix isn't packed."""
    (n,) = last("x", x, 1)
    extents = (n, n) if row_major is None else (n * (n + 1) // 2,)
    batch = a.shape[: a.ndim - len(last("a", a, len(extents)))]
    read("a", a, batch, *extents)
    if row_major is None:
        result = Result(a, 2, lambda old: matrices.full_triangle(old, lower))
    else:
        result = Result(a, 1, lambda old: matrices.packed_triangle(old, n, bool(lower), bool(row_major)))
    factor, first = result.factor("alpha", alpha, real=hermitian and y is None), read("x", x, batch, n)
    second = first if y is None else read("y", y, batch, n)
    term = _outer(factor, first, conjugated(second) if hermitian else second)
    if y is not None:
        mirror = factor.conjugated() if hermitian else factor
        term = elementwise("add", term, _outer(mirror, second, conjugated(first) if hermitian else first))
    result.update(None if factor.equals(0) else term, hermitian=hermitian)
    return a


@routine("a")
def syr(x: Array, a: Array, /, alpha: Scalar = 1.0, *, lower: bool = False) -> Array:
    """a += alpha x xᵀ, in its upper or its `lower` triangle only."""
    return _symmetric(x, None, a, alpha, lower, None, False)


@routine("a")
def spr(x: Array, a: Array, /, alpha: Scalar = 1.0, *, lower: bool = False, row_major: bool = False) -> Array:
    """`syr` for a packed triangle."""
    return _symmetric(x, None, a, alpha, lower, bool(row_major), False)


@routine("a")
def syr2(x: Array, y: Array, a: Array, /, alpha: Scalar = 1.0, *, lower: bool = False) -> Array:
    """a += alpha x yᵀ + alpha y xᵀ, in one triangle."""
    return _symmetric(x, y, a, alpha, lower, None, False)


@routine("a")
def spr2(
    x: Array, y: Array, a: Array, /, alpha: Scalar = 1.0, *, lower: bool = False, row_major: bool = False
) -> Array:
    """`syr2` for a packed triangle."""
    return _symmetric(x, y, a, alpha, lower, bool(row_major), False)


@routine("a")
def her(x: Array, a: Array, /, alpha: Scalar = 1.0, *, lower: bool = False) -> Array:
    """a += alpha x xᴴ, in one triangle, for a real alpha. The diagonal becomes real."""
    require_kind("x", x, True, "syr")
    return _symmetric(x, None, a, alpha, lower, None, True)


@routine("a")
def hpr(x: Array, a: Array, /, alpha: Scalar = 1.0, *, lower: bool = False, row_major: bool = False) -> Array:
    """`her` for a packed triangle."""
    require_kind("x", x, True, "spr")
    return _symmetric(x, None, a, alpha, lower, bool(row_major), True)


@routine("a")
def her2(x: Array, y: Array, a: Array, /, alpha: Scalar = 1.0, *, lower: bool = False) -> Array:
    """a += alpha x yᴴ + conj(alpha) y xᴴ, in one triangle. The diagonal becomes real."""
    require_kind("x", x, True, "syr2")
    return _symmetric(x, y, a, alpha, lower, None, True)


@routine("a")
def hpr2(
    x: Array, y: Array, a: Array, /, alpha: Scalar = 1.0, *, lower: bool = False, row_major: bool = False
) -> Array:
    """`her2` for a packed triangle."""
    require_kind("x", x, True, "spr2")
    return _symmetric(x, y, a, alpha, lower, bool(row_major), True)
