"""Moves arrays between JAX and a hal device, with no copy where both can reach the memory."""

import hashlib
import weakref
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import jax
import numpy as np

from hal.base import dtypes, sizes
from hal.base.dtypes import DType
from hal.runtime import dlpack
from hal.runtime.buffer import Buffer
from hal.runtime.device import Device

_HOST = (1, 0)
_FEW_BYTES = 1 << 16  # which a jitted function copies sooner than `device_put` shares them
_copied: Any = jax.jit(lambda values: values)

# JAX's arrays never change, so the copy on a device serves for as long as its array lives.
_copies: dict[tuple[Device, int], tuple[weakref.ref[Any], Buffer]] = {}


def is_key(x: Any) -> bool:
    """Whether an array, or its abstract value, holds random keys."""
    dtype = getattr(x, "dtype", dtypes.bool_)
    return not isinstance(dtype, np.dtype) and jax.numpy.issubdtype(dtype, jax.dtypes.prng_key)


class Memory:
    """The arrays of one function."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self._on_host = device.info.dlpack == _HOST
        self._shared = not self._on_host and _jax_reaches(device)
        self._kept: dict[Any, tuple[Any, Buffer]] = {}

    def read(self, x: Any, dtype: DType) -> Buffer:
        """A buffer for an argument, which is good until the call returns."""
        if is_key(x):
            x = jax.random.key_data(x)
        if self._on_host:
            values = _dense(x, dtype)
            buffer = dlpack.borrow(
                self.device, values, values.ctypes.data, dtype, (values.size,), (1,), True
            )[0]
            buffer.shape = values.shape
            return buffer
        if not isinstance(x, jax.Array) or x.dtype != dtype:
            return self.device.upload(_dense(x, dtype))
        if self._shared and _lies_on(x, self.device):
            buffer, layout = dlpack.adopt(x, self.device)
            dense = zip(layout.shape, layout.strides, sizes.dense_strides(layout.shape))
            if all(n == 1 or stride == wanted for n, stride, wanted in dense):
                buffer.shape = layout.shape
                return buffer
        known = _copies.get((self.device, id(x)))
        return known[1] if known and not x.is_deleted() else self._remember(x, self.device.upload(x))

    def keep(self, x: Any, dtype: DType) -> Buffer:
        """A buffer for a constant, the same for each trace. Only JAX's own arrays are sure not to change."""
        if isinstance(x, jax.Array):
            if id(x) not in self._kept:
                with jax.ensure_compile_time_eval():
                    self._kept[id(x)] = x, self.read(x, dtype)
            return self._kept[id(x)][1]
        values = _dense(x, dtype)
        key = values.shape, dtype, hashlib.sha256(values.reshape(-1).view(np.uint8)).digest()
        if key not in self._kept:
            self._kept[key] = None, self.device.upload(values)
        return self._kept[key][1]

    def give(self, buffers: Sequence[Buffer]) -> list[Any]:
        """JAX arrays for new buffers, which nothing writes to again."""
        if self._shared:
            return [jax.dlpack.from_dlpack(buffer) for buffer in buffers]
        values = [_view(x) if self._on_host else x.numpy() for x in buffers]
        arrays: list[Any] = (_copied if sum(x.nbytes for x in values) <= _FEW_BYTES else jax.device_put)(
            values
        )
        for array, buffer in zip(() if self._on_host else arrays, buffers):
            self._remember(array, buffer)
        return arrays

    def _remember(self, x: Any, buffer: Buffer) -> Buffer:
        key, copies = (self.device, id(x)), _copies
        copies[key] = weakref.ref(x, lambda _: copies.pop(key, None)), buffer
        return buffer


def _lies_on(x: Any, device: Device) -> bool:
    return len(x.devices()) == 1 and bool(x.__dlpack_device__() == device.info.dlpack)


def _jax_reaches(device: Device) -> bool:
    """Whether JAX's default device is this one."""
    if device.info.dlpack is None or jax.default_backend() == "cpu":
        return False
    with jax.ensure_compile_time_eval():
        return _lies_on(jax.device_put(np.zeros(1, np.uint8)), device)


def _dense(x: Any, dtype: DType) -> Any:
    if dtype == dtypes.bool_ and getattr(x, "dtype", None) == jax.dtypes.float0:
        return np.zeros(x.shape, dtype)
    values = np.asarray(x, dtype, order="C")
    return values if values.flags.aligned else values.copy()


def _view(buffer: Buffer) -> Any:
    strides: Any = sizes.dense_strides(buffer.shape)
    interface = dlpack.lend(buffer, dlpack.Layout(buffer.shape, strides, 0), readonly=True)
    return np.asarray(SimpleNamespace(__array_interface__=interface, buffer=buffer)).view(buffer.dtype)
