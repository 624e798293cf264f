"""Plain tensors whose storage holds a lazy hal storage. Views are PyTorch's own strides and offsets."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Sequence
from typing import Any

import torch

from hal.aten import layouts, transfers
from hal.aten.layouts import Layout
from hal.aten.movement import reinterpreted
from hal.aten.operands import dtype_of, neg, reshaped
from hal.base import dtypes, sizes
from hal.base.dtypes import DType
from hal.graph import ops
from hal.graph.node import Node
from hal.layers.complex_parts import conjugated
from hal.lazy import storage
from hal.runtime import discovery
from hal.runtime.buffer import Buffer

NAME = "hal"
PLACE = torch.device("privateuseone", 0)  # which is hal:0 once the device has its name
ON_HOST = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)  # whose kernels for views touch no memory

Results = list[tuple[Layout, torch.dtype] | None]

_set = torch.ops.aten.set_.source_Storage_storage_offset
# PyTorch and its users tell storages apart by address. These are distinct, and nothing lies at them.
_addresses = itertools.count(1 << 56, 1 << 16)
_memories: weakref.WeakValueDictionary[int, Memory] = weakref.WeakValueDictionary()


class Memory:
    """The bytes of one of PyTorch's storages, as elements of whichever dtype was last written."""

    def __init__(self, nbytes: int) -> None:
        self.nbytes = nbytes
        self.lazy: storage.Storage | None = None  # until the first write

    def value(self, dtype: DType) -> Node:
        if self.lazy is None:
            return ops.const(0, dtype, (-(-self.nbytes // dtype.itemsize),))
        return reinterpreted(self.lazy.value(), dtype)

    def buffer(self) -> Buffer:
        if self.lazy is None:
            self.write(ops.const(0, dtypes.uint8, (self.nbytes,)))
        assert self.lazy is not None
        if self.lazy.buffer is None:
            flush()
        return storage.finished(self.lazy)

    def write(self, node: Node) -> None:
        write({self: node})

    def clone(self) -> torch.UntypedStorage:
        copy = Memory(self.nbytes)
        with storage.lock:
            if self.lazy is not None:
                copy.write(self.lazy.value())
        return copy.as_storage()

    def as_storage(self) -> torch.UntypedStorage:
        _memories[address := next(_addresses)] = self
        made: Any = torch._C._construct_storage_from_data_pointer(address, PLACE, self.nbytes)
        # `deepcopy` calls this, as PyTorch has no allocator for the device. It also keeps the memory alive.
        made.clone = self.clone
        return made  # type: ignore[no-any-return]


def write(values: dict[Memory, Node]) -> None:
    """Lowerings look through a storage's node, to memory that a run may overwrite. So the record must not run
    between reading an operator's operands and writing all of its results: `storage.lock` is held throughout.
    """
    nodes = {}
    for memory, node in values.items():
        if memory.lazy is None or memory.lazy.value().dtype != node.dtype:
            memory.lazy, shape = storage.Storage(None), node.shape
        else:
            shape = memory.lazy.value().shape
        nodes[memory.lazy] = Node(
            "reshape", node.inputs if node.op == "reshape" else (node,), shape, node.dtype
        )
    storage.write(nodes, discovery.device(), keep_if_bad=False)


def flush() -> None:
    """Enqueues all that is recorded, without waiting for it."""
    storage.run_all()


def is_lazy(x: Any) -> bool:
    return isinstance(x, torch.Tensor) and x.device == PLACE


def memory_of(tensor: torch.Tensor) -> Memory:
    return _memories[tensor.untyped_storage().data_ptr()]


def layout_of(tensor: torch.Tensor) -> Layout:
    return Layout(tuple(tensor.shape), tensor.stride(), tensor.storage_offset())  # type: ignore[arg-type]


def place_on(tensor: torch.Tensor, memory: torch.UntypedStorage, layout: Layout) -> torch.Tensor:
    _set.redispatch(ON_HOST, tensor, memory, layout.offset, layout.shape, layout.strides)
    return tensor


def new_tensor(layout: Layout, dtype: torch.dtype) -> torch.Tensor:
    memory = Memory(sizes.estimate(layout.span) * dtype.itemsize)
    return place_on(torch._C._acc.create_empty_tensor((), dtype), memory.as_storage(), layout)


def new_tensors(results: Results, nodes: Sequence[Node | None]) -> list[Any]:
    made, values = [result and new_tensor(*result) for result in results], {}
    for tensor, result, node in zip(made, results, nodes):
        if isinstance(tensor, torch.Tensor) and result and node is not None and 0 not in node.shape:
            values[memory_of(tensor)] = layouts.stored(node, result[0])
    write(values)
    return made


def node_of(tensor: torch.Tensor) -> Node:
    memory = memory_of(tensor)
    value = memory.value(dtype_of(tensor.dtype))
    if tensor.nbytes == memory.nbytes and tensor.is_contiguous():
        return _signed(tensor, value if value.shape == tensor.shape else reshaped(value, tensor.shape))
    return _signed(tensor, layouts.read(value, layout_of(tensor)))


def _signed(tensor: torch.Tensor, value: Node) -> Node:
    value = conjugated(value) if tensor.is_conj() else value
    return neg(value) if tensor.is_neg() else value


def assign(tensor: torch.Tensor, value: Node) -> None:
    """Writes a node of the tensor's shape and dtype through it."""
    if 0 in value.shape:
        return
    layout, memory = layout_of(tensor), memory_of(tensor)
    if tensor.nbytes == memory.nbytes and tensor.is_contiguous():
        return memory.write(_signed(tensor, value))
    if len(layout.order) < sum(n != 1 for n in layout.shape):
        raise RuntimeError(
            "more than one element of the written-to tensor refers to a single memory location"
        )
    if tensor.nbytes == memory.nbytes and layout.is_dense:
        return memory.write(layouts.in_memory_order(_signed(tensor, value), layout))
    memory.write(ops.assign(memory.value(value.dtype), _signed(tensor, value), layout.strides, layout.offset))


def from_host(tensor: torch.Tensor) -> torch.Tensor:
    """A snapshot, with the same strides if it is dense."""
    tensor = tensor.resolve_conj().resolve_neg()
    tensor = tensor if layout_of(tensor).is_dense else tensor.contiguous()
    result = new_tensor(layout_of(tensor)._replace(offset=0), tensor.dtype)
    if tensor.numel():
        buffer = transfers.upload(tensor, discovery.device())
        buffer.shape = tuple(map(sizes.estimate, layout_of(tensor).memory_shape))
        memory_of(result).lazy = storage.holding(buffer)
    return result


def to_host(tensor: torch.Tensor) -> torch.Tensor:
    """Runs what is recorded and waits for it. It takes no kernel, whatever the tensor is a view of."""
    host = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="cpu")
    if host.numel():
        part = whole = memory_of(tensor).buffer()
        if (nbytes := host.untyped_storage().nbytes()) != whole.nbytes:
            part = whole.device.allocate(nbytes, dtypes.uint8)
            whole.device.queue.copy(part, whole, nbytes, 0, int(tensor.storage_offset()) * tensor.itemsize)
        transfers.download(part, host)
    host = host.conj() if tensor.is_conj() else host
    return torch._neg_view(host) if tensor.is_neg() else host
