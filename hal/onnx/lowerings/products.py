"""Matrix products and determinants."""

from hal.base import dtypes
from hal.graph import control, ops
from hal.graph.node import Node
from hal.graph.ops import elementwise
from hal.layers.arithmetic import add, div, equal, less, mul, sub
from hal.layers.einsum import einsum
from hal.layers.floats import widen
from hal.onnx.site import Site
from hal.onnx.table import lowers


@lowers("MatMul")
def matmul(site: Site, a: Node, b: Node) -> Node:
    s = site.symbols
    if a.ndim and b.ndim:
        left, right = s.broadcast_shapes(a.shape[:-2], b.shape[:-2])
        inner = b.shape[-2:][0]
        if not s.equal(a.shape[-1], inner):
            raise ValueError("the inner dimensions differ")
        a, b = s.fit(a, (*left, *a.shape[-2:-1], inner)), s.fit(b, (*right, *b.shape[-2:]))
    return ops.matmul(a, b)


@lowers("Gemm")
def gemm(site: Site, a: Node, b: Node, c: Node | None = None) -> Node:
    if b.ndim != 2:
        raise ValueError("B must be a matrix")
    a = ops.transpose(a, [*range(a.ndim - 2), -1, -2]) if site["transA"] and a.ndim > 1 else a
    b = ops.transpose(b, (1, 0)) if site["transB"] else b
    is_plain = a.dtype in dtypes.FLOATS or (site["alpha"] == 1 and site["beta"] in (0, 1))

    def scaled(x: Node, factor: float) -> Node:
        x = widen(x) if is_plain else ops.cast(x, site.widest_float)
        return x if factor == 1 else mul(x, factor)

    result = scaled(matmul(site, a, b), site["alpha"])
    if c is not None and site["beta"]:
        result = add(result, ops.broadcast(scaled(c, site["beta"]), result.shape))
    return ops.cast(result, a.dtype)


@lowers("Einsum")
def contraction(site: Site, *operands: Node) -> Node:
    return einsum(site["equation"], operands)


@lowers("Det")
def determinant(site: Site, x: Node) -> Node:
    """Gaussian elimination with partial pivoting."""
    batch, n = x.shape[:-2], x.shape[-1]
    rows = ops.iota((n, 1))

    def eliminate(i: Node, matrix: Node, product: Node) -> list[Node]:
        def column(of: Node) -> Node:
            return ops.take(of, ops.reshape(i, 1), -1, "clip")

        best = ops.arg_reduce(
            "max", ops.where(less(rows, i), -1, elementwise("abs", column(matrix))), -2, True
        )
        swapped = ops.where(equal(rows, i), best, ops.where(equal(rows, best), i, rows))
        matrix = ops.take_along_axis(matrix, swapped, -2, "clip")
        pivot_row = ops.take(matrix, ops.reshape(i, 1), -2, "clip")
        pivot = column(pivot_row)
        factors = div(column(matrix), ops.where(equal(pivot, 0), 1, pivot))
        signed = ops.where(equal(best, i), pivot, elementwise("neg", pivot))
        return [ops.where(less(i, rows), sub(matrix, mul(factors, pivot_row)), matrix), mul(product, signed)]

    matrix = widen(site.symbols.fit(x, (*batch, n, n)))
    _, product = control.loop(n, eliminate, [matrix, ops.const(1, matrix.dtype, (*batch, 1, 1))])
    return ops.cast(ops.reshape(product, batch), x.dtype)
