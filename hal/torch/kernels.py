"""The kernels that are not lowerings: allocation, views, copies, and what waits for data."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from hal.aten import Call, Spec, lower
from hal.aten.indexing import count_nonzero
from hal.aten.layouts import Layout
from hal.aten.movement import converted
from hal.aten.operands import dtype_of
from hal.aten.table import Operator
from hal.base import dtypes, sizes
from hal.graph import ops
from hal.lazy.storage import lock
from hal.torch import recording, tensors
from hal.torch.tensors import NAME, is_lazy, layout_of, memory_of, new_tensor, node_of

aten = torch.ops.aten
Kernel = TypeVar("Kernel", bound=Callable[..., Any])

KERNELS: dict[Operator, Callable[..., Any]] = {}


def _kernel(*operators: Operator) -> Callable[[Kernel], Kernel]:
    def enter(kernel: Kernel) -> Kernel:
        KERNELS.update(dict.fromkeys(operators, kernel))
        return kernel

    return enter


def _as_on_host(op: Operator) -> None:
    KERNELS[op] = lambda *args: op.redispatch(tensors.ON_HOST, *args)


for _op in (
    aten.as_strided.default,
    aten.view.default,
    aten._reshape_alias.default,
    aten.unfold.default,
    aten.view_as_real.default,
    aten.view_as_complex.default,
    aten.set_.source_Storage_storage_offset,
    aten.is_set_to.default,
):
    _as_on_host(_op)


@_kernel(aten.empty_strided.default)
def _empty_strided(shape: Sequence[int], strides: Sequence[int], **options: Any) -> Tensor:
    device, dtype = options.get("device"), options.get("dtype") or torch.get_default_dtype()
    if device is not None and device.index not in (None, 0):
        raise RuntimeError(f"there is only {NAME}:0, which HAL_DEVICE chooses, and no {device}")
    if min((*shape, *strides), default=0) < 0 or len(shape) != len(strides):
        raise RuntimeError(f"a tensor can't have the size {list(shape)} and the strides {list(strides)}")
    dtype_of(dtype)
    return new_tensor(Layout(tuple(shape), tuple(strides)), dtype)


def _strides(shape: Sequence[int], memory_format: torch.memory_format | None) -> tuple[int, ...]:
    return torch.empty(shape, device="meta", memory_format=memory_format).stride()


@_kernel(aten.empty.memory_format)
def _empty(shape: Sequence[int], memory_format: torch.memory_format | None = None, **options: Any) -> Tensor:
    return _empty_strided(shape, _strides(shape, memory_format), **options)


@_kernel(aten.resize_.default)
def _resize(x: Tensor, shape: Sequence[int], memory_format: torch.memory_format | None = None) -> Tensor:
    if tuple(shape) == x.shape and memory_format is None:
        return x
    layout, memory = Layout(tuple(shape), _strides(shape, memory_format), layout_of(x).offset), memory_of(x)
    count = sizes.estimate(layout.offset + layout.span)
    if count * x.itemsize <= memory.nbytes:
        return tensors.place_on(x, x.untyped_storage(), layout)
    with lock:  # its other views go on sharing it
        old = ops.reshape(memory.value(dtype_of(x.dtype)), sizes.ceil_div(memory.nbytes, x.itemsize))
        memory.nbytes, memory.lazy = count * x.itemsize, None
        memory.write(ops.pad(old, [(0, count - old.shape[0])]))
    return tensors.place_on(x, memory.as_storage(), layout)


@_kernel(aten.set_.source_Storage)
def _set_storage(x: Tensor, memory: Any) -> Tensor:
    return tensors.place_on(x, memory, Layout((memory.nbytes() // x.itemsize,), (1,)))


_kernel(aten.set_.source_Tensor)(
    lambda x, other: tensors.place_on(x, other.untyped_storage(), layout_of(other))
)
_kernel(aten.set_.default)(lambda x: _set_storage(x, tensors.Memory(0).as_storage()))


@_kernel(aten.copy_.default)
def _copy(target: Tensor, source: Any, non_blocking: bool = False) -> Tensor:
    if not is_lazy(target):
        return target.copy_(tensors.to_host(source))
    if not is_lazy(source):  # laid out on the host, so that an upload takes no kernel
        staged = torch.empty_like(target, device="cpu").copy_(source)
        source, memory = tensors.from_host(staged), memory_of(target)
        if (
            target.nbytes == memory.nbytes
            and staged.stride() == target.stride()
            and not (target.is_conj() or target.is_neg())
        ):
            memory.lazy = memory_of(source).lazy
            return target
    with lock:
        tensors.assign(target, converted(node_of(source.expand(target.shape)), dtype_of(target.dtype)))
    return target


@_kernel(aten._to_copy.default)
def _to_copy(x: Tensor, non_blocking: bool = False, **options: Any) -> Any:
    if is_lazy(x) and str(options.get("device") or NAME) in (NAME, f"{NAME}:0"):
        return recording.pure(aten._to_copy.default, x, **options | {"device": None, "pin_memory": None})
    return torch.empty_like(x, **options | {"pin_memory": None}).copy_(x)


_kernel(aten._copy_from.default)(lambda source, target, non_blocking=False: _copy(target, source))
_kernel(aten._local_scalar_dense.default)(lambda x: tensors.to_host(x).item())
_kernel(aten._assert_async.msg)(lambda x, message: torch._assert_async(tensors.to_host(x), message))
# There are no nested tensors here, and this answer keeps nn.TransformerEncoder from making one.
_kernel(aten._nested_tensor_from_mask_left_aligned.default)(lambda x, mask: False)
_kernel(aten.equal.default)(lambda a, b: a.shape == b.shape and bool((a == b).all()))


@_kernel(aten.nonzero.default)
def _nonzero(x: Tensor) -> Any:
    with lock:
        count = int(*tensors.new_tensors([(Layout((), ()), torch.int64)], [count_nonzero(node_of(x))]))
        call = Call([Spec((count, x.ndim), dtypes.int64)], recording.key)
        nodes = lower(aten.nonzero.default, [x], {}, call, lambda given, _: node_of(given))
        return tensors.new_tensors([(Layout(call.shape, (x.ndim, 1)), torch.int64)], nodes)[0]


def _positions(x: Tensor, indices: Sequence[Tensor | None]) -> list[Tensor | None]:
    """Indices on the device, with each mask as the positions that it selects."""
    found: list[Tensor | None] = []
    for index in indices:
        if index is None or index.dtype not in (torch.bool, torch.uint8):
            found.append(None if index is None else index.to(NAME))
            continue
        if index.shape != x.shape[len(found) : len(found) + index.ndim]:
            raise IndexError(
                f"a mask of shape {list(index.shape)} doesn't fit a tensor of shape {list(x.shape)}"
            )
        found += index.nonzero().to(NAME).unbind(1)
    return found


@_kernel(aten.index.Tensor)
def _index(x: Tensor, indices: Sequence[Tensor | None]) -> Any:
    return recording.pure(aten.index.Tensor, x.to(NAME), _positions(x, indices)).to(x.device)


@_kernel(aten.index_put_.default, aten._index_put_impl_.default)
def _index_put(
    x: Tensor, indices: Sequence[Any], values: Tensor, accumulate: bool = False, *unsafe: bool
) -> Tensor:
    (first, *others) = indices
    fills = (
        not others and is_lazy(first) and first.dtype == torch.bool and first.shape == x.shape[: first.ndim]
    )
    indices = indices if fills and values.numel() == 1 else _positions(x, indices)
    return recording.in_place(aten.index_put.default, x, indices, values.to(NAME), accumulate)


_kernel(aten.index_put.default)(lambda x, *args: _index_put(x.clone(), *args))


@_kernel(aten.masked_select.default)
def _masked_select(x: Tensor, mask: Tensor) -> Tensor:
    x, mask = torch.broadcast_tensors(x, mask)  # type: ignore[no-untyped-call]
    return x.reshape(-1)[mask.reshape(-1)]


@_kernel(aten.repeat_interleave.Tensor)
def _repeat_interleave(counts: Tensor, output_size: int | None = None) -> Tensor:
    if output_size is None and bool((counts < 0).any()):
        raise RuntimeError("repeats can not be negative")
    places = torch.arange(int(counts.sum()) if output_size is None else output_size, device=NAME)
    return torch.searchsorted(counts.cumsum(0), places, right=True).to(counts.dtype)
