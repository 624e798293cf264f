"""The standard's `linalg` extension. Factorisations run on the host, and count as fallbacks."""

import functools
import math
import operator
from typing import Any, NamedTuple

import numpy as np
from numpy.linalg import LinAlgError

from hal.array_api import statistics
from hal.array_api.conversion import as_arrays, asarray
from hal.array_api.creation import eye
from hal.array_api.dtypes import finfo
from hal.array_api.elementwise import conj, sqrt, where
from hal.array_api.host import on_host
from hal.array_api.linear_algebra import matmul, matrix_transpose, tensordot, vecdot
from hal.array_api.manipulation import moveaxis, roll
from hal.base import dtypes, sizes
from hal.graph import ops
from hal.graph.shapes import as_axes
from hal.lazy.array import Array, apply

__all__ = [
    "LinAlgError", "cholesky", "cross", "det", "diagonal", "eig", "eigh", "eigvals", "eigvalsh", "inv",
    "matmul", "matrix_norm", "matrix_power", "matrix_rank", "matrix_transpose", "outer", "pinv", "qr",
    "slogdet", "solve", "svd", "svdvals", "tensordot", "trace", "vecdot", "vector_norm",
]  # fmt: skip


class EigResult(NamedTuple):
    eigenvalues: Array
    eigenvectors: Array


class QRResult(NamedTuple):
    Q: Array
    R: Array


class SlogdetResult(NamedTuple):
    sign: Array
    logabsdet: Array


class SVDResult(NamedTuple):
    U: Array
    S: Array
    Vh: Array


# On the host


def cholesky(x: Array, /, *, upper: bool = False) -> Array:
    return on_host(np.linalg.cholesky, x, upper=upper)[0]


def det(x: Array, /) -> Array:
    return on_host(np.linalg.det, x)[0]


def slogdet(x: Array, /) -> SlogdetResult:
    return SlogdetResult(*on_host(np.linalg.slogdet, x))


def _as_complex(x: Array) -> Array:
    """NumPy gives real eigenvalues if they happen to be real, while the standard's are always complex."""
    return asarray(x, dtypes.complex128 if dtypes.real_of(x.dtype) == dtypes.float64 else dtypes.complex64)


def eig(x: Array, /) -> EigResult:
    return EigResult(*map(_as_complex, on_host(np.linalg.eig, x)))


def eigvals(x: Array, /) -> Array:
    return _as_complex(on_host(np.linalg.eigvals, x)[0])


def eigh(x: Array, /) -> EigResult:
    return EigResult(*on_host(np.linalg.eigh, x))


def eigvalsh(x: Array, /) -> Array:
    return on_host(np.linalg.eigvalsh, x)[0]


def inv(x: Array, /) -> Array:
    return on_host(np.linalg.inv, x)[0]


def solve(x1: Array, x2: Array, /) -> Array:
    return on_host(np.linalg.solve, x1, x2)[0]


def qr(x: Array, /, mode: str = "reduced") -> QRResult:
    if mode not in ("reduced", "complete"):
        raise ValueError(f"mode must be 'reduced' or 'complete', not {mode!r}")
    return QRResult(*on_host(np.linalg.qr, x, mode=mode))


def svd(x: Array, /, full_matrices: bool = True) -> SVDResult:
    return SVDResult(*on_host(np.linalg.svd, x, full_matrices=full_matrices))


def svdvals(x: Array, /) -> Array:
    return on_host(np.linalg.svdvals, x)[0]


# On the device, apart from the factorisations that they call


def _matrices(x: Array, square: bool = False) -> Array:
    x = asarray(x)
    if x.ndim < 2 or (square and x.shape[-1] != x.shape[-2]):
        raise LinAlgError(f"expected a stack of {'square ' * square}matrices, not shape {x.shape}")
    return x


def _significant(values: Array, shape: tuple[int, ...], rtol: Any) -> Array:
    """Which singular values, in descending order, are above the tolerance."""
    rtol = max(shape[-2:]) * finfo(values).eps if rtol is None else rtol
    return values > values[..., :1] * (
        rtol if isinstance(rtol, float) else as_arrays(rtol, values)[0][..., None]
    )


def matrix_rank(x: Array, /, *, rtol: Any = None) -> Array:
    x = _matrices(x)
    return statistics.count_nonzero(_significant(svdvals(x), x.shape, rtol), -1)


def pinv(x: Array, /, *, rtol: Any = None) -> Array:
    x = _matrices(x)
    u, values, vh = svd(x, full_matrices=False)
    inverses = where(_significant(values, x.shape, rtol), 1 / values, 0)
    return conj(vh.mT) @ (inverses[..., None] * conj(u.mT))


def matrix_power(x: Array, n: int, /) -> Array:
    x, n = _matrices(x, square=True), operator.index(n)
    if n == 0:
        return eye(x.shape[-1], dtype=x.dtype, device=x.device).broadcast_to(x.shape).copy()
    result = x = inv(x) if n < 0 else x.copy()
    for bit in f"{abs(n):b}"[1:]:
        result = result @ result @ x if bit == "1" else result @ result
    return result


def cross(x1: Array, x2: Array, /, *, axis: int = -1) -> Array:
    a, b = (moveaxis(x, axis, -1) for x in as_arrays(x1, x2))
    if (a.shape[-1], b.shape[-1]) != (3, 3):
        raise ValueError(f"cross needs vectors of 3 elements, not {a.shape[-1]} and {b.shape[-1]}")
    return moveaxis(roll(a, -1, -1) * roll(b, 1, -1) - roll(a, 1, -1) * roll(b, -1, -1), -1, axis)


def outer(x1: Array, x2: Array, /) -> Array:
    a, b = as_arrays(x1, x2)
    if (a.ndim, b.ndim) != (1, 1):
        raise ValueError(f"outer needs two vectors, not shapes {a.shape} and {b.shape}")
    return a[:, None] * b


def diagonal(x: Array, /, *, offset: int = 0) -> Array:
    x, offset = _matrices(x), operator.index(offset)
    *batch, rows, columns = x.shape
    top, left = max(-offset, 0), max(offset, 0)
    count = max(min(rows - top, columns - left), 0)
    strides = (*sizes.dense_strides(x.shape)[:-2], columns + 1)
    return apply(lambda x: ops.strided(x, (*batch, count), strides, (top * columns + left) * bool(count)), x)


def trace(x: Array, /, *, offset: int = 0, dtype: Any = None) -> Array:
    return statistics.sum(diagonal(x, offset=offset), -1, dtype)


def _magnitudes(x: Array) -> tuple[Array, dtypes.DType]:
    """Absolute values in the dtype to work in, and the dtype of a norm."""
    x = asarray(x, x.dtype if x.dtype in dtypes.INEXACT else dtypes.float64)
    return abs(asarray(x, dtypes.widened(x.dtype))), dtypes.real_of(x.dtype)


def _greatest(x: Array, axes: Any, keepdims: bool = False) -> Array:
    """Of magnitudes, so that none give 0."""
    empty = any(x.shape[i] == 0 for i in as_axes(axes, x.ndim))
    return statistics.sum(x, axes, keepdims=keepdims) if empty else statistics.max(x, axes, keepdims=keepdims)


def vector_norm(x: Array, /, *, axis: Any = None, keepdims: bool = False, ord: float = 2) -> Array:
    if isinstance(ord, str):
        raise ValueError(f"the order of a vector norm is a number, not {ord!r}")
    x, dtype = _magnitudes(asarray(x))
    total = functools.partial(statistics.sum, axis=axis, keepdims=keepdims)
    if ord == math.inf:
        norm = _greatest(x, axis, keepdims)
    elif ord == -math.inf:
        norm = statistics.min(x, axis, keepdims=keepdims)
    elif ord in (0, 1):
        norm = total(x if ord else (x != 0).astype(x.dtype))
    else:
        norm = sqrt(total(x * x)) if ord == 2 else total(x ** float(ord)) ** (1 / float(ord))
    return asarray(norm, dtype)


def matrix_norm(x: Array, /, *, keepdims: bool = False, ord: float | str | None = "fro") -> Array:
    x = _matrices(x)
    if ord in ("fro", None):
        norm = vector_norm(x, axis=(-2, -1))
    elif ord in ("nuc", 2, -2):
        norm = vector_norm(svdvals(x), axis=-1, ord={"nuc": 1, 2: math.inf, -2: -math.inf}[ord])
    elif not isinstance(ord, str) and ord is not None and abs(ord) in (1, math.inf):
        magnitudes, dtype = _magnitudes(x)
        sums = statistics.sum(magnitudes, -2 if abs(ord) == 1 else -1)
        norm = asarray(vector_norm(sums, axis=-1, ord=ord * math.inf), dtype)
    else:
        raise ValueError(f"the order of a matrix norm is 'fro', 'nuc', ±1, ±2 or ±inf, not {ord!r}")
    return norm[..., None, None] if keepdims else norm
