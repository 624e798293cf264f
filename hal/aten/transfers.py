"""Copies between PyTorch's memory and a device's."""

import torch

from hal.aten.layouts import Layout
from hal.aten.operands import dtype_of
from hal.base import sizes
from hal.runtime.buffer import Buffer
from hal.runtime.device import Device


def span_of(tensor: torch.Tensor) -> torch.Tensor:
    """The memory from a tensor's first element to its last, as it is stored."""
    span = sizes.estimate(Layout(tuple(tensor.shape), tensor.stride()).span)
    empty = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
    return empty.set_(tensor.untyped_storage(), tensor.storage_offset(), (span,), (1,))


def upload(tensor: torch.Tensor, device: Device) -> Buffer:
    """A flat buffer with a snapshot of the tensor's span."""
    memory = span_of(tensor.clone() if tensor._is_zerotensor() else tensor).cpu()
    return device.upload(memory.view(torch.uint8).numpy().view(dtype_of(tensor.dtype)))


def download(buffer: Buffer, tensor: torch.Tensor) -> torch.Tensor:
    """Fills the tensor's span, once the buffer is ready."""
    memory = span_of(tensor)
    if memory.nbytes != buffer.nbytes:
        raise ValueError(f"{buffer!r} doesn't fit a tensor of {memory.nbytes} bytes")
    host = memory if memory.is_cpu else torch.empty_like(memory, device="cpu")
    buffer.synchronize()
    buffer.device.queue.transfer(buffer, host.view(torch.uint8).numpy(), upload=False)
    if host is not memory:
        memory.copy_(host)
    return tensor
