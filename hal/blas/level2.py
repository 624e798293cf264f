"""Products of a matrix and a vector, and triangular solves for a vector."""

from __future__ import annotations

from dataclasses import replace

from hal.blas import matrices, one_pass
from hal.blas.calls import integer, last, read, require_kind, routine, runs_down
from hal.blas.matrices import Matrix, as_column
from hal.blas.results import Result, Scalar, scaled
from hal.blas.solving import solved
from hal.graph import ops
from hal.graph.node import Node
from hal.graph.ops import elementwise
from hal.layers.complex_parts import conjugated, parts
from hal.lazy.array import Array


def _full(a: Array, name: str, x: Array, lower: bool) -> Matrix:
    (n,) = last(name, x, 1)
    return matrices.full_triangle(read("a", a, x.shape[:-1], n, n), lower)


def _band(a: Array, name: str, x: Array, lower: bool) -> Matrix:
    (n,), rows = last(name, x, 1), max(last("a", a, 2)[0], 1)
    return replace(
        matrices.band_triangle(read("a", a, x.shape[:-1], rows, n), lower), by_columns=runs_down(a)
    )


def _packed(a: Array, name: str, x: Array, lower: bool, row_major: bool) -> Matrix:
    (n,) = last(name, x, 1)
    return matrices.packed_triangle(
        read("a", a, x.shape[:-1], n * (n + 1) // 2), n, bool(lower), bool(row_major)
    )


def _update(y: Array, product: Node, alpha: Scalar, beta: Scalar, depth: int) -> Array:
    result = Result(y, 1)
    result.update(scaled(result.factor("alpha", alpha), product, depth), result.factor("beta", beta))
    return y


@routine("y")
def gemv(
    a: Array, x: Array, y: Array, /, alpha: Scalar = 1.0, beta: Scalar = 0.0, *, conj: bool = False
) -> Array:
    """y = alpha a x + beta y. With `conj`, a is conjugated."""
    (m,), (n,), batch = last("y", y, 1), last("x", x, 1), y.shape[:-1]
    matrix, vector = read("a", a, batch, m, n), read("x", x, batch, n)
    labels = range(len(batch))
    product = ops.contract(
        conjugated(matrix) if conj else matrix, [*labels, *"ij"], vector, [*labels, "j"], [*labels, "i"]
    )
    return _update(y, product, alpha, beta, n)


@routine("y")
def gbmv(
    a: Array,
    x: Array,
    y: Array,
    /,
    below: int,
    alpha: Scalar = 1.0,
    beta: Scalar = 0.0,
    *,
    transpose: bool = False,
    conj: bool = False,
) -> Array:
    """`gemv` for a band matrix, with so many diagonals `below` the main one."""
    (m,), (n,), batch = last("y", y, 1), last("x", x, 1), y.shape[:-1]
    (rows, columns), count, below = (
        (n, m) if transpose else (m, n),
        last("a", a, 2)[0],
        integer("below", below),
    )
    if not 0 <= below < count:
        raise ValueError(f"below must be from 0 to {count - 1}, since a has {count} diagonals; not {below}")
    above = count - 1 - below
    matrix = Matrix(read("a", a, batch, count, columns), "band", rows, columns, below, above, above)
    matrix = replace(matrix, by_columns=runs_down(a))
    return _update(y, matrix.transposed(transpose, conj).times(read("x", x, batch, n)), alpha, beta, n)


def _symmetric(
    stored: Matrix, lower: bool, x: Array, y: Array, alpha: Scalar, beta: Scalar, hermitian: bool
) -> Array:
    vector = read("x", x, y.shape[:-1], y.shape[-1])
    if stored.storage == "band":
        product = _symmetric_band(stored, lower, vector, hermitian)
    else:
        product = one_pass.product(stored, vector, bool(lower), "hermitian" if hermitian else "symmetric")
    return _update(y, product, alpha, beta, y.shape[-1])


def _symmetric_band(stored: Matrix, lower: bool, vector: Node, hermitian: bool) -> Node:
    strict, diagonal = stored.strict(lower), stored.diagonal()
    if hermitian:
        own = elementwise(
            "complex", *(elementwise("mul", parts(diagonal)[0], part) for part in parts(vector))
        )
    else:
        own = elementwise("mul", diagonal, vector)
    sums = elementwise("add", strict.times(vector), strict.transposed(conjugate=hermitian).times(vector))
    return elementwise("add", sums, own)


@routine("y")
def symv(
    a: Array, x: Array, y: Array, /, alpha: Scalar = 1.0, beta: Scalar = 0.0, *, lower: bool = False
) -> Array:
    """`gemv` for a symmetric matrix, of which only the upper or the `lower` triangle is read."""
    return _symmetric(_full(a, "y", y, lower), lower, x, y, alpha, beta, False)


@routine("y")
def sbmv(
    a: Array, x: Array, y: Array, /, alpha: Scalar = 1.0, beta: Scalar = 0.0, *, lower: bool = False
) -> Array:
    """`symv` for a triangle in bands."""
    return _symmetric(_band(a, "y", y, lower), lower, x, y, alpha, beta, False)


@routine("y")
def spmv(
    a: Array,
    x: Array,
    y: Array,
    /,
    alpha: Scalar = 1.0,
    beta: Scalar = 0.0,
    *,
    lower: bool = False,
    row_major: bool = False,
) -> Array:
    """`symv` for a packed triangle."""
    return _symmetric(_packed(a, "y", y, lower, row_major), lower, x, y, alpha, beta, False)


@routine("y")
def hemv(
    a: Array,
    x: Array,
    y: Array,
    /,
    alpha: Scalar = 1.0,
    beta: Scalar = 0.0,
    *,
    lower: bool = False,
    conj: bool = False,
) -> Array:
    """`symv` for a Hermitian matrix. The imaginary parts of its diagonal count as 0."""
    require_kind("a", a, True, "symv")
    return _symmetric(_full(a, "y", y, lower).transposed(False, conj), lower, x, y, alpha, beta, True)


@routine("y")
def hbmv(
    a: Array,
    x: Array,
    y: Array,
    /,
    alpha: Scalar = 1.0,
    beta: Scalar = 0.0,
    *,
    lower: bool = False,
    conj: bool = False,
) -> Array:
    """`hemv` for a triangle in bands."""
    require_kind("a", a, True, "sbmv")
    return _symmetric(_band(a, "y", y, lower).transposed(False, conj), lower, x, y, alpha, beta, True)


@routine("y")
def hpmv(
    a: Array,
    x: Array,
    y: Array,
    /,
    alpha: Scalar = 1.0,
    beta: Scalar = 0.0,
    *,
    lower: bool = False,
    row_major: bool = False,
) -> Array:
    """`hemv` for a packed triangle."""
    require_kind("a", a, True, "spmv")
    return _symmetric(_packed(a, "y", y, lower, row_major), lower, x, y, alpha, beta, True)


def _triangular(
    stored: Matrix, x: Array, solve: bool, lower: bool, unit: bool, transpose: bool, conj: bool
) -> Array:
    matrix, lower, result = stored.transposed(transpose, conj), bool(lower) != bool(transpose), Result(x, 1)
    if solve:
        value = ops.reshape(solved(matrix, as_column(result.old), lower, bool(unit)), x.shape)
    elif matrix.storage != "band":
        value = one_pass.product(matrix, result.old, lower, "unit" if unit else "triangular")
    else:
        own = result.old if unit else elementwise("mul", matrix.diagonal(), result.old)
        value = elementwise("add", matrix.strict(lower).times(result.old), own)
    result.write(value)
    return x


@routine("x")
def trmv(a: Array, x: Array, /, *, lower: bool = False, unit: bool = False, conj: bool = False) -> Array:
    """x = a x, for the upper or the `lower` triangle of a. With `unit`, the diagonal counts as 1, unread."""
    return _triangular(_full(a, "x", x, lower), x, False, lower, unit, False, conj)


@routine("x")
def trsv(a: Array, x: Array, /, *, lower: bool = False, unit: bool = False, conj: bool = False) -> Array:
    """The inverse of `trmv`."""
    return _triangular(_full(a, "x", x, lower), x, True, lower, unit, False, conj)


@routine("x")
def tbmv(
    a: Array,
    x: Array,
    /,
    *,
    lower: bool = False,
    unit: bool = False,
    transpose: bool = False,
    conj: bool = False,
) -> Array:
    """`trmv` for a triangle in bands. `lower` describes it before it is transposed."""
    return _triangular(_band(a, "x", x, lower), x, False, lower, unit, transpose, conj)


@routine("x")
def tbsv(
    a: Array,
    x: Array,
    /,
    *,
    lower: bool = False,
    unit: bool = False,
    transpose: bool = False,
    conj: bool = False,
) -> Array:
    """The inverse of `tbmv`."""
    return _triangular(_band(a, "x", x, lower), x, True, lower, unit, transpose, conj)


@routine("x")
def tpmv(
    a: Array,
    x: Array,
    /,
    *,
    lower: bool = False,
    unit: bool = False,
    transpose: bool = False,
    conj: bool = False,
    row_major: bool = False,
) -> Array:
    """`tbmv` for a packed triangle."""
    return _triangular(_packed(a, "x", x, lower, row_major), x, False, lower, unit, transpose, conj)


@routine("x")
def tpsv(
    a: Array,
    x: Array,
    /,
    *,
    lower: bool = False,
    unit: bool = False,
    transpose: bool = False,
    conj: bool = False,
    row_major: bool = False,
) -> Array:
    """The inverse of `tpmv`."""
    return _triangular(_packed(a, "x", x, lower, row_major), x, True, lower, unit, transpose, conj)
