"""DLPack without copies.

A capsule's deleter may run without the GIL, so it has to be native. NumPy has one: both directions go through
an ndarray that only describes the memory, and the capsule's dtype and device are patched on the way.
"""

import ctypes
import itertools
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from hal.base import dtypes, sizes
from hal.runtime.buffer import Buffer
from hal.runtime.device import Device
from hal.runtime.discovery import each_device

_HOST = (1, 0)
_DEFAULT_STREAMS = {2: 1, 10: 0}  # by device type, how `__dlpack__` names CUDA's and ROCm's default stream
_UNSIGNED = 1  # a DLDataTypeCode
_CODES = {dtypes.bfloat16: 4, dtypes.float8_e4m3fn: 10, dtypes.float8_e5m2: 12}  # those that NumPy lacks
_READ_ONLY = 1  # a bit of DLManagedTensorVersioned.flags


class _Tensor(ctypes.Structure):
    """The start of a DLTensor."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
    )


class _Versioned(ctypes.Structure):
    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("context", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _Tensor),
    )


_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class Layout(NamedTuple):
    """Where a view's elements are in its buffer, counted in elements."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int


def dense_layout(shape: tuple[int, ...]) -> Layout:
    return Layout(shape, tuple(map(sizes.estimate, sizes.dense_strides(shape))), 0)


def _open(capsule: Any) -> tuple[_Tensor, int]:
    """The capsule's tensor and flags."""
    name = _capsule_name(capsule)
    if name == b"dltensor":
        return _Tensor.from_address(_capsule_pointer(capsule, name)), 0
    if name != b"dltensor_versioned":
        raise BufferError(f"expected an unused DLPack capsule, got one named {name!r}")
    versioned = _Versioned.from_address(_capsule_pointer(capsule, name))
    if versioned.version[0] != 1:
        raise BufferError(f"hal reads DLPack 1, not {versioned.version[0]}")
    return versioned.tensor, versioned.flags


def dlpack_device(device: Device) -> tuple[int, int]:
    if device.info.dlpack is None:
        raise BufferError(f"{device.name} can't share its memory through DLPack; copy with .numpy()")
    return device.info.dlpack


def check_destination(device: Device, dl_device: tuple[int, int] | None) -> None:
    """Refuses a consumer that asks for memory on another device, and a device that has no DLPack."""
    if dlpack_device(device) != tuple(dl_device or dlpack_device(device)):
        raise BufferError(f"the memory is on {device.name}, not on DLPack device {dl_device}")


def lend(buffer: Buffer, layout: Layout, readonly: bool) -> dict[str, Any]:
    """Readies a buffer for another library, and describes it as NumPy's array interface does."""
    size = buffer.dtype.itemsize
    buffer.synchronize()
    if buffer.device.foreign_queue is not None:
        buffer.device.foreign_queue.use(buffer)  # the consumer may let go while its work is pending
    return {
        "version": 3,
        "shape": layout.shape,
        "strides": tuple(stride * size for stride in layout.strides),
        "typestr": (dtypes.unsigned_of(buffer.dtype) if buffer.dtype in _CODES else buffer.dtype).str,
        "data": (buffer.allocation + layout.offset * size, readonly),
    }


def export(buffer: Buffer, layout: Layout, readonly: bool, max_version: tuple[int, int] | None) -> Any:
    """A capsule that keeps `buffer` alive. All work on it is done, so no stream has to wait."""
    where, interface = dlpack_device(buffer.device), lend(buffer, layout, readonly)
    described = np.asarray(SimpleNamespace(__array_interface__=interface, buffer=buffer))
    capsule = described.__dlpack__(max_version=max_version)
    tensor, _ = _open(capsule)
    tensor.device[:] = where
    tensor.code = _CODES.get(buffer.dtype, tensor.code)
    return capsule


def adopt(producer: Any, device: Device | None = None) -> tuple[Buffer, Layout]:
    """A flat buffer over the memory that `producer` shares, and where its elements are in it."""
    if not hasattr(producer, "__dlpack__"):
        raise TypeError(f"{type(producer).__name__} doesn't support DLPack: it has no __dlpack__ method")
    where = tuple(map(int, producer.__dlpack_device__()))
    device = next((d for d in itertools.chain([device], each_device()) if d and d.info.dlpack == where), None)
    if device is None:
        raise BufferError(f"the memory is on DLPack device {where}, which no hal device can reach")
    # The producer puts the default stream after its pending work, and `Queue.start_with` follows that stream.
    ordering = {"stream": _DEFAULT_STREAMS[where[0]]} if where[0] in _DEFAULT_STREAMS else {}
    try:
        capsule = producer.__dlpack__(max_version=(1, 0), **ordering)
    except TypeError:  # a producer from before DLPack 1
        capsule = producer.__dlpack__(**ordering)
    tensor, flags = _open(capsule)
    disguised = [d for d, code in _CODES.items() if (tensor.code, tensor.bits) == (code, 8 * d.itemsize)]
    tensor.device[:] = _HOST
    if disguised:
        tensor.code = _UNSIGNED
    try:
        described = np.from_dlpack(SimpleNamespace(__dlpack__=lambda **_: capsule))
    except RuntimeError as error:
        kind = f"type code {tensor.code}, {tensor.bits} bits"
        raise BufferError(f"hal can't import this {type(producer).__name__} ({kind}): {error}") from None
    dtype = disguised[0] if disguised else dtypes.as_dtype(described.dtype)
    strides = tuple(stride // dtype.itemsize for stride in described.strides)
    readonly = bool(flags & _READ_ONLY)
    return borrow(device, described, described.ctypes.data, dtype, described.shape, strides, readonly)


def borrow(
    device: Device,
    owner: object,
    address: int,
    dtype: dtypes.DType,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    readonly: bool,
) -> tuple[Buffer, Layout]:
    """A flat buffer that keeps `owner` alive, around a view whose first element is at `address`."""
    reach = [0] if 0 in shape else [(n - 1) * stride for n, stride in zip(shape, strides)]
    offset = -sum(min(step, 0) for step in reach)
    count = 0 if 0 in shape else sum(map(abs, reach)) + 1
    buffer = Buffer(device, (count,), dtype, address - offset * dtype.itemsize, _keep)
    buffer.owner, buffer.shared, buffer.readonly = owner, True, readonly
    return buffer, Layout(shape, strides, offset)


def _keep(allocation: int) -> None:
    """The owner frees imported memory."""
