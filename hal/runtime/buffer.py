"""Device memory."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from hal.base.dtypes import DType, as_dtype

if TYPE_CHECKING:
    from hal.runtime.device import Device
    from hal.runtime.queue import Queue

_MOST_FAULTS = 32  # unread, that one buffer inherits


class Buffer:
    """A dense array in C order on one device. Get one from `Device.allocate` or `Device.upload`.

    Its memory goes back to the pool when the last reference is gone and no queue needs it.
    """

    faults: tuple[Fault, ...] = ()  # checks that its contents depend on, and that nobody has read yet
    queues: frozenset[Queue] = frozenset()  # that have used it, besides the device's default
    owner: object = None  # keeps imported memory alive
    shared = False  # someone outside hal can reach its memory
    readonly = False

    def __init__(
        self,
        device: Device,
        shape: tuple[int, ...],
        dtype: DType,
        allocation: int,
        release: Callable[[int], Any],
    ) -> None:
        self.device = device
        self.shape = shape
        self.dtype = dtype
        self.allocation = allocation
        self.release = release

    def __del__(self) -> None:
        self.release(self.allocation)

    def __reduce__(self) -> Any:
        raise TypeError("a Buffer can't be copied or pickled: use Queue.copy or Buffer.numpy")

    def __repr__(self) -> str:
        return f"<Buffer {self.dtype.name}{list(self.shape)} on {self.device.name}>"

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def overlaps(self, other: Buffer) -> bool:
        if not (self.shared and other.shared):
            return self is other
        return self.allocation - other.nbytes < other.allocation < self.allocation + self.nbytes

    def synchronize(self) -> None:
        """Waits for all work that uses the buffer. Raises IndexError if it depends on a bad index."""
        for queue in self.queues:
            queue.synchronize()
        self.device.queue.synchronize()
        if self.faults:
            for fault in self.faults:
                fault.raise_if_set()
            self.faults = ()

    def numpy(self) -> NDArray[Any]:
        """Waits, and copies the contents to the host."""
        self.synchronize()
        result = np.empty(self.shape, self.dtype)
        self.device.queue.transfer(self, result, upload=False)
        return result

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        if copy is False:
            raise ValueError("converting a hal.Buffer copies it")
        return np.asarray(self.numpy(), dtype)

    def __dlpack_device__(self) -> tuple[int, int]:
        from hal.runtime import dlpack  # which imports this module

        return dlpack.dlpack_device(self.device)

    def __dlpack__(
        self,
        /,
        *,
        stream: Any = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        """Waits, and shares the memory. From then on, work that touches it is ordered with the consumer."""
        from hal.runtime import dlpack

        dlpack.check_destination(self.device, dl_device)
        self.synchronize()
        source = self.device.allocate(self.shape, self.dtype) if copy else self
        if copy:
            self.device.queue.copy(source, self)
        source.shared = True
        return dlpack.export(source, dlpack.dense_layout(self.shape), source.readonly, max_version)

    def write(self, values: ArrayLike, queue: Queue | None = None) -> None:
        """Replaces the contents, after the work now on `queue`. `values` may change once this returns."""
        array = np.asarray(values)
        if as_dtype(array.dtype) != self.dtype:
            raise TypeError(f"can't write {array.dtype} values to {self!r}")
        if array.shape != self.shape:
            raise ValueError(f"can't write shape {array.shape} to {self!r}")
        self.check_writable()
        (queue or self.device.queue).transfer(self, np.asarray(array, self.dtype, order="C"), upload=True)
        self.faults = ()

    def check_writable(self) -> None:
        if self.readonly:
            raise ValueError(f"{self!r} is read-only")


def entangled(buffers: Sequence[Buffer]) -> set[Buffer]:
    """Those that are given twice, or overlap another. Takes time n log n."""
    found: set[Buffer] = set()
    if len(set(buffers)) < len(buffers):
        found.update(buffer for buffer, count in Counter(buffers).items() if count > 1)
    shared = sorted((buffer for buffer in buffers if buffer.shared), key=lambda buffer: buffer.allocation)
    furthest = itertools.accumulate(shared, lambda *pair: max(pair, key=lambda b: b.allocation + b.nbytes))
    for earlier, buffer in zip(furthest, shared[1:]):
        if buffer.overlaps(earlier):
            found.update((earlier, buffer))
    return found


class Fault:
    """One run's error word for one check of indices."""

    def __init__(self, word: Buffer, message: str) -> None:
        self._word: Buffer | None = word
        self._message = message
        self._set = False

    def is_set(self) -> bool:
        word = self._word
        if word is not None:
            self._set = bool(word.numpy())
            self._word = None
        return self._set

    def raise_if_set(self) -> None:
        if self.is_set():
            raise IndexError(self._message)


def raise_faults(buffers: Iterable[Buffer]) -> None:
    """Raises IndexError if a buffer depends on a bad index. Waits only for those that may."""
    for buffer in buffers:
        if buffer.faults:
            buffer.synchronize()


def combined_faults(faults: Iterable[Fault]) -> tuple[Fault, ...]:
    """The distinct ones; in a long chain of unread results, only the first that is set."""
    distinct = tuple(dict.fromkeys(faults))
    return distinct if len(distinct) <= _MOST_FAULTS else tuple(f for f in distinct if f.is_set())[:1]
