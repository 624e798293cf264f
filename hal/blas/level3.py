"""Products of matrices, and triangular solves for a matrix."""

from __future__ import annotations

from hal.base.dtypes import DType
from hal.blas.calls import last, read, require_kind, routine, runs_down
from hal.blas.matrices import Matrix, full_triangle, on_diagonal, real_on_diagonal, triangle, turned
from hal.blas.mending import mended
from hal.blas.results import Result, Scalar, scaled
from hal.blas.solving import solved
from hal.graph import ops
from hal.graph.node import Node
from hal.graph.ops import elementwise
from hal.layers.complex_parts import conjugated
from hal.layers.floats import widen
from hal.lazy.array import Array


def _product(down: bool, a: Node, b: Node, weights: tuple[int, int, int] = (0, 0, 0)) -> Node:
    """Its memory may run `down` the columns. `weights` are for the row, the column and the depth: a term
    whose weighted sum is negative is spare."""
    row, column, depth = weights
    node = ops.matmul(turned(b), turned(a)) if down else ops.matmul(a, b)
    factors = (*[0] * (node.ndim - 2), *((column, row) if down else (row, column)), depth)
    node = Node(node.op, node.inputs, node.shape, node.dtype, node.attr, factors if any(weights) else ())
    return turned(node) if down else node


def _conjugated_if(conj: bool, x: Node) -> Node:
    return conjugated(x) if conj else x


@routine("c")
def gemm(
    a: Array,
    b: Array,
    c: Array,
    /,
    alpha: Scalar = 1.0,
    beta: Scalar = 0.0,
    *,
    conj_a: bool = False,
    conj_b: bool = False,
) -> Array:
    """c = alpha a b + beta c. Either operand may be conjugated."""
    (m, n), (_, k), batch = last("c", c, 2), last("a", a, 2), c.shape[:-2]
    left, right = (
        _conjugated_if(conj_a, read("a", a, batch, m, k)),
        _conjugated_if(conj_b, read("b", b, batch, k, n)),
    )
    result = Result(c, 2)
    result.update(
        scaled(result.factor("alpha", alpha), _product(runs_down(c), left, right), k),
        result.factor("beta", beta),
    )
    return c


@routine("b")
def omatcopy(a: Array, b: Array, /, alpha: Scalar = 1.0, *, conj: bool = False) -> Array:
    """b = alpha a. Pass `a.mT` to transpose."""
    value, result = _conjugated_if(conj, read("a", a, b.shape[:-2], *last("b", b, 2))), Result(b, 2)
    factor = result.factor("alpha", alpha)
    result.update(value if factor.equals(1) else scaled(factor, value), result.factor("beta", 0))
    return b


def _symmetric(
    a: Array, b: Array, c: Array, alpha: Scalar, beta: Scalar, lower: bool, right: bool, hermitian: bool
) -> Array:
    (m, n), batch = last("c", c, 2), c.shape[:-2]
    order, other = n if right else m, read("b", b, batch, m, n)
    stored = full_triangle(read("a", a, batch, order, order), lower)
    mirror = stored.strict(lower).transposed(conjugate=hermitian).dense()
    whole = ops.where(triangle((order, order), lower, strict=False), stored.dense(), mirror)
    whole = widen(ops.cast(real_on_diagonal(whole) if hermitian else whole, a.dtype))
    product, result = (
        _product(runs_down(c), other, whole) if right else _product(runs_down(c), whole, other),
        Result(c, 2),
    )
    result.update(scaled(result.factor("alpha", alpha), product, order), result.factor("beta", beta))
    return c


@routine("c")
def symm(
    a: Array,
    b: Array,
    c: Array,
    /,
    alpha: Scalar = 1.0,
    beta: Scalar = 0.0,
    *,
    lower: bool = False,
    right: bool = False,
) -> Array:
    """`gemm` for a symmetric a, given by its upper or `lower` triangle. With `right`, the product is b a."""
    return _symmetric(a, b, c, alpha, beta, lower, right, False)


@routine("c")
def hemm(
    a: Array,
    b: Array,
    c: Array,
    /,
    alpha: Scalar = 1.0,
    beta: Scalar = 0.0,
    *,
    lower: bool = False,
    right: bool = False,
) -> Array:
    """`symm` for a Hermitian a. The imaginary parts of its diagonal count as 0."""
    require_kind("a", a, True, "symm")
    return _symmetric(a, b, c, alpha, beta, lower, right, True)


def _rank_k(
    a: Array, b: Array | None, c: Array, alpha: Scalar, beta: Scalar, lower: bool, conj: bool, hermitian: bool
) -> Array:
    (n, _), (_, k), batch = last("c", c, 2), last("a", a, 2), c.shape[:-2]
    read("c", c, batch, n, n)
    first = _conjugated_if(conj, read("a", a, batch, n, k))
    second = first if b is None else _conjugated_if(conj, read("b", b, batch, n, k))
    result, weights = Result(c, 2, lambda old: full_triangle(old, lower)), (1, -1, 0) if lower else (-1, 1, 0)
    factor = result.factor("alpha", alpha, real=hermitian and b is None)
    term = scaled(
        factor, _product(runs_down(c), first, _conjugated_if(hermitian, turned(second)), weights), k
    )
    if b is not None and term is not None:
        other = _product(runs_down(c), second, _conjugated_if(hermitian, turned(first)), weights)
        term = elementwise("add", term, (factor.conjugated() if hermitian else factor).unless_zero(other))
    result.update(term, result.factor("beta", beta, real=hermitian), hermitian)
    return c


@routine("c")
def syrk(a: Array, c: Array, /, alpha: Scalar = 1.0, beta: Scalar = 0.0, *, lower: bool = False) -> Array:
    """c = alpha a aᵀ + beta c, in its upper or its `lower` triangle only."""
    return _rank_k(a, None, c, alpha, beta, lower, False, False)


@routine("c")
def syr2k(
    a: Array, b: Array, c: Array, /, alpha: Scalar = 1.0, beta: Scalar = 0.0, *, lower: bool = False
) -> Array:
    """c = alpha a bᵀ + alpha b aᵀ + beta c, in one triangle."""
    return _rank_k(a, b, c, alpha, beta, lower, False, False)


@routine("c")
def herk(
    a: Array, c: Array, /, alpha: Scalar = 1.0, beta: Scalar = 0.0, *, lower: bool = False, conj: bool = False
) -> Array:
    """c = alpha a aᴴ + beta c, in one triangle, for real scalars. With `conj`, a is conjugated first."""
    require_kind("a", a, True, "syrk")
    return _rank_k(a, None, c, alpha, beta, lower, conj, True)


@routine("c")
def her2k(
    a: Array,
    b: Array,
    c: Array,
    /,
    alpha: Scalar = 1.0,
    beta: Scalar = 0.0,
    *,
    lower: bool = False,
    conj: bool = False,
) -> Array:
    """c = alpha a bᴴ + conj(alpha) b aᴴ + beta c, as `herk`."""
    require_kind("a", a, True, "syr2k")
    return _rank_k(a, b, c, alpha, beta, lower, conj, True)


def _triangular_product(
    matrix: Matrix, other: Node, dtype: DType, lower: bool, unit: bool, down: bool
) -> Node:
    dense, sign = (matrix.strict(lower) if unit else matrix).dense(), 1 if lower else -1
    dense = ops.where(on_diagonal(matrix.rows), ops.const(1, dense.dtype), dense) if unit else dense
    product = _product(down, widen(ops.cast(dense, dtype)), other, (sign, 0, -sign))
    return mended(matrix, other, product, lower, unit, down)


def _triangular(
    a: Array, b: Array, alpha: Scalar, solve: bool, lower: bool, unit: bool, right: bool, conj: bool
) -> Array:
    """From the right, it is the transpose of the same with both transposed."""
    order = last("b", b, 2)[right]
    matrix = full_triangle(read("a", a, b.shape[:-2], order, order), lower).transposed(right, conj)
    result, lower = Result(b, 2), lower != right
    factor, other = result.factor("alpha", alpha), turned(result.old) if right else result.old
    if solve:
        value = solved(matrix, other, lower, unit)
    else:
        value = _triangular_product(matrix, other, a.dtype, lower, unit, runs_down(b) != right)
    value = turned(value) if right else value
    result.update(value if factor.equals(1) else scaled(factor, value), result.factor("beta", 0))
    return b


@routine("b")
def trmm(
    a: Array,
    b: Array,
    /,
    alpha: Scalar = 1.0,
    *,
    lower: bool = False,
    unit: bool = False,
    right: bool = False,
    conj: bool = False,
) -> Array:
    """b = alpha a b, or with `right` alpha b a, for the upper or the `lower` triangle of a. With `unit`, the
    diagonal counts as 1, unread."""
    return _triangular(a, b, alpha, False, lower, unit, right, conj)


@routine("b")
def trsm(
    a: Array,
    b: Array,
    /,
    alpha: Scalar = 1.0,
    *,
    lower: bool = False,
    unit: bool = False,
    right: bool = False,
    conj: bool = False,
) -> Array:
    """`trmm` with the inverse of a."""
    return _triangular(a, b, alpha, True, lower, unit, right, conj)
