"""What a name in a model can stand for, while it is traced and while it runs."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from hal.base import dtypes
from hal.graph import ops
from hal.graph.node import Node
from hal.runtime.buffer import Buffer, combined_faults
from hal.runtime.device import Device

SMALL = 64  # elements: a tensor of so few may describe a shape, and is worth knowing on the host
_MOST_COMPARED = 1 << 16  # elements, up to which a constant that repeats one value is found out


@dataclass(frozen=True)
class Held:
    """A sequence that only the run has, at this position of its state. So its length causes no new trace."""

    position: int


# None is an optional that is empty, or an input that is left out.
Traced: TypeAlias = Node | list[Node] | Held | None
Tensor: TypeAlias = Buffer | NDArray[Any]


class Weight:
    """The `attr` of a constant's node. It is uploaded once, for all the programs that use it."""

    def __init__(self, array: NDArray[Any]) -> None:
        self.small = array if array.size <= SMALL else None
        self._data: Tensor = array

    def buffer(self, device: Device) -> Buffer:
        self._data = buffer = on_device(self._data, device)
        return buffer


def constant(array: NDArray[Any]) -> Node:
    dtype = dtypes.as_dtype(array.dtype)
    if 0 < array.size <= _MOST_COMPARED and dtype not in dtypes.COMPLEX:
        first = array.ravel()[:1]
        if array.tobytes() == first.tobytes() * array.size:
            return ops.const(first.item(), dtype, array.shape)
    return Node("input", (), array.shape, dtype, Weight(array))


def on_device(tensor: Tensor, device: Device) -> Buffer:
    return tensor if isinstance(tensor, Buffer) else device.upload(tensor)


def on_host(tensor: Tensor) -> NDArray[Any]:
    return tensor.numpy() if isinstance(tensor, Buffer) else tensor


def stacked(tensors: list[Tensor], device: Device) -> Buffer:
    """Tensors of one shape and dtype, along a new first axis."""
    first = tensors[0]
    for tensor in tensors:
        if (tensor.shape, tensor.dtype) != (first.shape, first.dtype):
            found = " and ".join(f"{x.dtype}{list(x.shape)}" for x in (first, tensor))
            raise ValueError(f"the steps of a loop give {found}, which can't be stacked")
    if not any(isinstance(tensor, Buffer) for tensor in tensors):
        return device.upload(np.stack([on_host(tensor) for tensor in tensors]))
    result, buffers = device.allocate((len(tensors), *first.shape), first.dtype), []
    for i, tensor in enumerate(tensors):
        buffers.append(on_device(tensor, device))
        device.queue.copy(result, buffers[-1], first.nbytes, i * first.nbytes)
    result.faults = combined_faults(fault for buffer in buffers for fault in buffer.faults)
    return result


def row(tensor: Tensor, i: int, device: Device) -> Tensor:
    """`tensor[i]`."""
    if not isinstance(tensor, Buffer):
        return tensor[i, ...]
    result = device.allocate(tensor.shape[1:], tensor.dtype)
    device.queue.copy(result, tensor, result.nbytes, 0, i * result.nbytes)
    result.faults = tensor.faults
    return result
