"""The standard's `fft` extension. The transforms run on the host, and count as fallbacks."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from hal.array_api.conversion import DeviceLike, asarray
from hal.array_api.creation import arange
from hal.array_api.host import on_host
from hal.array_api.manipulation import roll
from hal.base import dtypes
from hal.graph.shapes import as_axes
from hal.lazy.array import Array

__all__ = [
    "fft", "fftfreq", "fftn", "fftshift", "hfft", "ifft", "ifftn", "ifftshift", "ihfft", "irfft", "irfftn",
    "rfft", "rfftfreq", "rfftn",
]  # fmt: skip

Ints = Sequence[int] | None


def _along_one(name: str) -> Callable[..., Array]:
    def function(x: Array, /, n: int | None = None, axis: int = -1, norm: str = "backward") -> Array:
        return on_host(getattr(np.fft, name), x, n=n, axis=axis, norm=norm)[0]

    return function


def _along_several(name: str) -> Callable[..., Array]:
    def function(x: Array, /, s: Ints = None, axes: Ints = None, norm: str = "backward") -> Array:
        axes = range(-len(s), 0) if axes is None and s is not None else axes
        return on_host(getattr(np.fft, name), x, s=s, axes=axes, norm=norm)[0]

    return function


fft, ifft, rfft, irfft, hfft, ihfft = map(_along_one, ["fft", "ifft", "rfft", "irfft", "hfft", "ihfft"])
fftn, ifftn, rfftn, irfftn = map(_along_several, ["fftn", "ifftn", "rfftn", "irfftn"])


def _frequencies(n: int, d: float, dtype: Any, device: DeviceLike, real: bool) -> Array:
    dtype = dtypes.as_dtype(dtype)
    if operator.index(n) < 1:
        raise ValueError(f"n must be positive, not {n}")
    if dtype not in dtypes.FLOATS:
        raise TypeError(f"frequencies have a real floating dtype, not {dtype}")
    cycles = arange(n // 2 + 1, device=device) if real else (arange(n, device=device) + n // 2) % n - n // 2
    return (cycles.astype(dtypes.widened(dtype)) * (1 / (n * d))).astype(dtype)


def fftfreq(n: int, /, d: float = 1.0, *, dtype: Any = None, device: DeviceLike = None) -> Array:
    return _frequencies(n, d, dtype, device, real=False)


def rfftfreq(n: int, /, d: float = 1.0, *, dtype: Any = None, device: DeviceLike = None) -> Array:
    return _frequencies(n, d, dtype, device, real=True)


def _shifted(x: Array, axes: int | Ints, direction: int) -> Array:
    found = as_axes(axes, x.ndim)
    return roll(x, [direction * (x.shape[i] // 2) for i in found], found)


def fftshift(x: Array, /, axes: int | Ints = None) -> Array:
    return _shifted(asarray(x), axes, 1)


def ifftshift(x: Array, /, axes: int | Ints = None) -> Array:
    return _shifted(asarray(x), axes, -1)
