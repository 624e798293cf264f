"""Routines on vectors, which lie along the last axis."""

from __future__ import annotations

import functools
import math

import numpy as np

from hal.base import dtypes
from hal.blas.calls import last, read, require_kind, routine
from hal.blas.positions import magnitudes, position
from hal.blas.results import Result, Scalar, scaled
from hal.graph import ops
from hal.graph.node import Node
from hal.graph.ops import elementwise
from hal.layers.complex_parts import conjugated, parts
from hal.lazy.array import Array, from_node


def _vector(name: str, x: Array) -> Node:
    return read(name, x, x.shape[:-1], *last(name, x, 1))


def _like(name: str, x: Array, other: str, y: Array) -> Node:
    return read(name, x, y.shape[:-1], *last(other, y, 1))


def _total(terms: Node, like: Array) -> Array:
    dtype = like.dtype if terms.dtype.kind == "c" else dtypes.real_of(like.dtype)
    return from_node(ops.cast(ops.reduce("add", terms, -1), dtype), like.device)


@routine("x")
def scal(x: Array, /, alpha: Scalar) -> Array:
    """x = alpha x"""
    result = Result(x, len(last("x", x, 1)))
    result.write(result.factor("alpha", alpha).times(result.old))
    return x


@routine("y")
def copy(x: Array, y: Array, /) -> Array:
    """y = x"""
    value = _like("x", x, "y", y)
    Result(y, 1).write(value)
    return y


@routine("y")
def axpy(x: Array, y: Array, /, alpha: Scalar = 1.0) -> Array:
    """y += alpha x"""
    value, result = _like("x", x, "y", y), Result(y, 1)
    result.update(scaled(result.factor("alpha", alpha), value))
    return y


@routine("z")
def had(x: Array, y: Array, z: Array, /, alpha: Scalar = 1.0, beta: Scalar = 0.0) -> Array:
    """z = alpha x y + beta z, element by element."""
    product, result = elementwise("mul", _like("x", x, "z", z), _like("y", y, "z", z)), Result(z, 1)
    result.update(scaled(result.factor("alpha", alpha), product), result.factor("beta", beta))
    return z


@routine()
def dot(x: Array, y: Array, /) -> Array:
    """The sum of x y, for real vectors."""
    require_kind("x", x, False, "dotu or dotc")
    return _total(elementwise("mul", _vector("x", x), _like("y", y, "x", x)), x)


@routine()
def dotu(x: Array, y: Array, /) -> Array:
    """The sum of x y."""
    return _total(elementwise("mul", _vector("x", x), _like("y", y, "x", x)), x)


@routine()
def dotc(x: Array, y: Array, /) -> Array:
    """The sum of conj(x) y."""
    return _total(elementwise("mul", conjugated(_vector("x", x)), _like("y", y, "x", x)), x)


@routine()
def sum(x: Array, /) -> Array:
    """The sum of x."""
    return _total(_vector("x", x), x)


@routine()
def asum(x: Array, /) -> Array:
    """The sum of |re(x)| + |im(x)|."""
    return _total(magnitudes(_vector("x", x)), x)


@routine()
def nrm2(x: Array, /) -> Array:
    """The Euclidean norm. It overflows or underflows only if the result does."""
    values = parts(_vector("x", x))
    info = np.finfo(values[0].dtype)
    # Three sums, of the squares as they are and scaled each way. One of them has lost nothing.
    scale = 2.0 ** math.ceil((info.nmant - info.minexp) / 2 + info.nmant / 2)

    def norm(factor: float) -> tuple[Node, Node]:
        squares = (
            elementwise("mul", y, y)
            for y in (elementwise("mul", z, factor) if factor != 1 else z for z in values)
        )
        total = ops.reduce("add", functools.reduce(lambda a, b: elementwise("add", a, b), squares), -1)
        return total, elementwise("mul", elementwise("sqrt", total), 1 / factor)

    (total, plain), (_, small), (_, large) = map(norm, (1, scale, 1 / scale))
    tiny = elementwise("lt", total, float(info.tiny) * 2.0**info.nmant * 2**8)
    result = ops.where(elementwise("eq", total, math.inf), large, ops.where(tiny, small, plain))
    return from_node(ops.cast(result, dtypes.real_of(x.dtype)), x.device)


def _position(kind: str, x: Array, absolute: bool) -> Array:
    if last("x", x, 1) == (0,):
        raise ValueError("x has no elements, so none is the greatest or the least")
    return from_node(position(kind, _vector("x", x), absolute), x.device)


@routine()
def iamax(x: Array, /) -> Array:
    """The position, from 0, of the first greatest |re(x)| + |im(x)|, or of the first NaN."""
    return _position("max", x, absolute=True)


@routine()
def iamin(x: Array, /) -> Array:
    """As `iamax`, for the least."""
    return _position("min", x, absolute=True)


@routine()
def imax(x: Array, /) -> Array:
    """The position of the first greatest element; of complex ones, by their real parts."""
    return _position("max", x, absolute=False)


@routine()
def imin(x: Array, /) -> Array:
    """As `imax`, for the least."""
    return _position("min", x, absolute=False)
