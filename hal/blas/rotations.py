"""Swaps, and Givens rotations. The parameters of those are arrays, with an element for each of a batch."""

from __future__ import annotations

import hal.array_api as xp
from hal.base import dtypes
from hal.blas.calls import last, read, require_kind, routine
from hal.blas.results import Result, Scalar, write_both
from hal.graph import ops
from hal.graph.node import Node
from hal.graph.ops import elementwise
from hal.layers.complex_parts import parts
from hal.lazy.array import Array, node_of

_GAMMA = 4096.0  # modified rotations keep their weights between its inverse square and its square


def _pair(x: Array, y: Array) -> tuple[Result, Result]:
    last("x", x, 1)
    if x.shape != y.shape:
        raise ValueError(f"y must have x's shape {x.shape}, not {y.shape}")
    return Result(x, 1), Result(y, 1)


def _widened(**arrays: Array) -> list[Array]:
    (first, like), *_ = arrays.items()
    for name, x in arrays.items():
        if x.shape != like.shape:
            raise ValueError(f"{name} must have {first}'s shape {like.shape}, not {x.shape}")
    return [x.astype(dtypes.widened(x.dtype)) for x in arrays.values()]


@routine("x", "y")
def swap(x: Array, y: Array, /) -> tuple[Array, Array]:
    """Exchanges x and y."""
    first, second = both = _pair(x, y)
    write_both(both, _instead(first.stored, second.stored), _instead(second.stored, first.stored))
    return x, y


def _instead(old: Node, new: Node) -> Node:
    """The bits of `new`, made from both. So two such values are one pass in place, not two copies."""
    if old.dtype.kind == "c":
        return elementwise("complex", *map(_instead, parts(old), parts(new)))
    a, b = (ops.bitcast(x, dtypes.unsigned_of(x.dtype)) for x in (old, new))
    return ops.bitcast(elementwise("xor", a, elementwise("xor", a, b)), old.dtype)


@routine("x", "y")
def rot(x: Array, y: Array, /, c: Scalar, s: Scalar) -> tuple[Array, Array]:
    """x, y = c x + s y, c y - conj(s) x, for a real c."""
    first, second = both = _pair(x, y)
    cosine, sine = first.factor("c", c, real=True), first.factor("s", s)
    new = elementwise("add", cosine.times(first.old), sine.times(second.old))
    write_both(both, new, elementwise("sub", cosine.times(second.old), sine.conjugated().times(first.old)))
    return x, y


@routine()
def rotg(a: Array, b: Array, /) -> tuple[Array, ...]:
    """The rotation that takes (a, b) to (r, 0): (c, s, r, z), where z encodes it; if complex, (c, s, r)."""
    f, g = _widened(a=a, b=b)
    size, other = abs(f), abs(g)
    norm = xp.hypot(size, other)
    if a.dtype.kind == "c":
        phase = xp.where(size == 0, 1, _divided(f, size))
        sine = xp.where(other == 0, 0, phase * xp.conj(_divided(g, norm)))
        return xp.where(other == 0, 1, size / norm), sine, xp.where(other == 0, f, phase * norm)
    r = xp.copysign(norm, xp.where(size > other, f, g))
    c, s = xp.where(norm == 0, 1, f / r), xp.where(norm == 0, 0, g / r)
    z = xp.where((size > other) | (norm == 0), s, xp.where(c == 0, 1, 1 / c))
    return tuple(x.astype(a.dtype) for x in (c, s, r, z))


def _divided(z: Array, by: Array) -> Array:
    return xp.real(z) / by + 1j * (xp.imag(z) / by)


@routine("x", "y")
def rotm(x: Array, y: Array, param: Array, /) -> tuple[Array, Array]:
    """Applies the modified rotation that `rotmg` describes as (flag, h11, h21, h12, h22)."""
    require_kind("x", x, False, "rot")
    first, second = _pair(x, y)
    read("param", param, x.shape[:-1], 5)
    u, v, flag, h11, h21, h12, h22 = (
        z.astype(first.old.dtype) for z in (x, y, *(param[..., i : i + 1] for i in range(5)))
    )
    h11, h22 = (xp.where(flag == 0, 1, h) for h in (h11, h22))
    h21, h12 = xp.where(flag > 0, -1, h21), xp.where(flag > 0, 1, h12)
    new = [node_of(xp.where(flag == -2, old, u * p + v * q)) for old, p, q in ((u, h11, h12), (v, h21, h22))]
    write_both((first, second), *new)
    return x, y


@routine()
def rotmg(d1: Array, d2: Array, x1: Array, y1: Array, /) -> tuple[Array, ...]:
    """The modified rotation that zeroes the second of (√d1 x1, √d2 y1): the new (d1, d2, x1), and `param`.
    The elements of `param` that its flag implies are 0."""
    require_kind("d1", d1, False, "rotg")
    dtype, (d1, d2, x1, y1) = d1.dtype, _widened(d1=d1, d2=d2, x1=x1, y1=y1)
    p1, p2 = d1 * x1, d2 * y1
    q1, q2 = p1 * x1, p2 * y1
    keeps = abs(q1) > abs(q2)  # the order of the two
    h11, h22 = xp.where(keeps, 1, p1 / p2), xp.where(keeps, 1, x1 / y1)
    h21, h12 = xp.where(keeps, -y1 / x1, -1), xp.where(keeps, p2 / p1, 1)
    u = h11 * h22 - h12 * h21
    e1, up = _in_range(xp.where(keeps, d1, d2) / u)
    e2, down = _in_range(xp.where(keeps, d2, d1) / u)
    same = (d1 >= 0) & (p2 == 0)
    void = (d1 < 0) | (~same & xp.where(keeps, u <= 0, q2 < 0))
    full = (up != 1) | (down != 1)
    flag = xp.where(same, -2, xp.where(void | full, -1, xp.where(keeps, 0, xp.ones_like(u))))
    stated = ((h11 * up, ~keeps), (h21 * down, keeps), (h12 * up, keeps), (h22 * down, ~keeps))
    param = xp.stack(
        [flag, *(xp.where((shown | full) & ~void & ~same, h, 0) for h, shown in stated)], axis=-1
    )
    news = e1, e2, xp.where(keeps, x1, y1) * u * up
    results = (xp.where(same, old, xp.where(void, 0, new)) for old, new in zip((d1, d2, x1), news))
    return tuple(x.astype(dtype) for x in (*results, param))


def _in_range(d: Array) -> tuple[Array, Array]:
    """A weight times as few even powers of gamma as bring it into range, and the factor for its row."""
    factor, usable = xp.ones_like(d), (d != 0) & xp.isfinite(d)
    for steps in (16, 16, 8, 4, 2, 1)[0 if d.dtype == dtypes.float64 else 3 :]:
        root, size = _GAMMA**steps, abs(d)
        change = xp.where(
            size * root * root <= 1, root, xp.where(size / root / root >= 1, 1 / root, xp.ones_like(d))
        )
        change = xp.where(usable, change, 1)
        d, factor = d * change * change, factor / change
    return d, factor
