"""Seeded random numbers, which are made on the device and agree between devices."""

import operator
import secrets
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

from hal.array_api.conversion import DeviceLike, as_arrays, asarray
from hal.array_api.indexing import take
from hal.array_api.manipulation import broadcast_shapes
from hal.array_api.sorting import argsort
from hal.base import dtypes
from hal.base.errors import TraceError
from hal.graph import ops
from hal.graph.node import Node
from hal.graph.shapes import as_axis
from hal.layers import random
from hal.lazy import storage
from hal.lazy.array import Array, apply, node_of, overwrite

__all__ = ["Generator", "default_rng"]


@dataclass(frozen=True, eq=False)
class Generator:
    """Each draw advances `state`, a 0-d uint64 array, in place. So it does in each call of a jitted function.

    A `size` is a shape, to which the other arguments broadcast. By default it is their common shape.
    """

    state: Array

    def _draw(self, build: Callable[..., Node], *operands: Array) -> Array:
        with storage.lock:
            overwrite(self.state, ops.elementwise("add", node_of(self.state), 1))
            return apply(build, self.state, *operands)

    def _parameters(self, size: Any, dtype: Any, *given: Any) -> tuple[tuple[int, ...], list[Array]]:
        self.state.device.check_dtype(dtypes.as_dtype(dtype))
        arrays = [
            asarray(x, dtype, device=None if isinstance(x, Array) else self.state.device) for x in given
        ]
        shape = broadcast_shapes(*(x.shape for x in arrays)) if size is None else broadcast_shapes(size)
        return shape, [x.broadcast_to(shape) for x in arrays]

    def random(self, size: Any = None, dtype: Any = dtypes.float64) -> Array:
        """Floats from 0 up to, and never at, 1."""
        shape, _ = self._parameters(size, dtype)
        return self._draw(lambda key: random.uniform(key, shape, dtype))

    def uniform(
        self, low: Any = 0.0, high: Any = 1.0, size: Any = None, dtype: Any = dtypes.float64
    ) -> Array:
        """Floats from `low` to `high`, which rounding may reach."""
        shape, (low, high) = self._parameters(size, dtype, low, high)
        return asarray(low + (high - low) * self.random(shape, dtype))

    def standard_normal(self, size: Any = None, dtype: Any = dtypes.float64) -> Array:
        shape, _ = self._parameters(size, dtype)
        return self._draw(lambda key: random.normal(key, shape, dtype))

    def normal(
        self, loc: Any = 0.0, scale: Any = 1.0, size: Any = None, dtype: Any = dtypes.float64
    ) -> Array:
        if isinstance(scale, Real) and scale < 0:
            raise ValueError(f"scale must not be negative, unlike {scale}")
        shape, (loc, scale) = self._parameters(size, dtype, loc, scale)
        return asarray(loc + scale * self.standard_normal(shape, dtype))

    def bernoulli(self, p: Any = 0.5, size: Any = None) -> Array:
        """Bools that are true with probability `p`, to the precision of float32."""
        if isinstance(p, Real) and not 0 <= float(p) <= 1:
            raise ValueError(f"a probability is from 0 to 1, unlike {p}")
        shape, (p,) = self._parameters(size, dtypes.float32, p)
        return self._draw(lambda key, p: random.bernoulli(key, shape, p), p)

    def integers(
        self, low: int, high: int | None = None, size: Any = None, dtype: Any = dtypes.int64
    ) -> Array:
        """Integers from `low` up to, and never at, `high`. One bound alone is `high`."""
        start, stop = map(operator.index, (0, low) if high is None else (low, high))
        dtype = dtypes.as_dtype(dtype)
        if dtype not in dtypes.INTEGERS:
            raise TypeError(f"expected an integer dtype, not {dtype}")
        least, greatest = dtypes.extremes(dtype)
        if start < least or stop - 1 > greatest:
            raise ValueError(f"the integers from {start} up to {stop} are out of bounds for {dtype}")
        shape, _ = self._parameters(size, dtype)
        return self._draw(lambda key: random.integers(key, shape, start, stop, dtype))

    def permutation(self, x: Any, axis: int = 0) -> Array:
        """A copy of an array, shuffled along `axis`. An int stands for `arange` of it."""
        if isinstance(x, Integral):
            return argsort(self._draw(lambda key: ops.random_bits(key, operator.index(x))))
        x = as_arrays(x, self.state)[0]
        return take(x, self.permutation(x.shape[as_axis(axis, x.ndim)]), axis, mode="clip")


def default_rng(seed: Any = None, *, device: DeviceLike = None) -> Generator:
    """`seed` is an int from 0 to 2**64 - 1, or a 0-d integer array. With none, the system picks one."""
    if seed is None and storage.tracer.get() is not None:
        raise TraceError("inside hal.jit every call would get the same seed; make the generator outside")
    seed = secrets.randbits(64) if seed is None else seed
    if isinstance(seed, int) and not 0 <= seed < 2**64:
        raise ValueError(f"a seed is from 0 to 2**64 - 1, unlike {seed}")
    start = asarray(seed, dtypes.uint64 if isinstance(seed, int) else None, device=device)
    if start.shape or start.dtype not in dtypes.INTEGERS:
        raise TypeError(f"a seed is one integer, not {start.dtype} of shape {start.shape}")
    # Encrypted, seeds that are close start their counts far apart.
    return Generator(apply(lambda x: random.derive(ops.cast(x, dtypes.uint64), 0), start))
