"""`hal.Array`, and the functions that front ends build arrays with."""

from __future__ import annotations

import importlib
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hal.base import dtypes
from hal.base.dtypes import DType
from hal.base.errors import DeviceMismatchError, TraceError
from hal.graph import ops
from hal.graph.node import CHECKED, Node
from hal.graph.ops.movement import as_permutation, resolve_shape
from hal.graph.shapes import as_shape, check_broadcasts_to
from hal.lazy import arithmetic, fancy, storage, views
from hal.lazy.promotion import can_cast_in_place, python_kind
from hal.lazy.scalars import Number
from hal.lazy.storage import Storage
from hal.lazy.views import Ints, Step, Steps
from hal.runtime import array_interface, discovery, dlpack
from hal.runtime.buffer import Buffer
from hal.runtime.device import Device, observers

Signature = tuple[Ints, DType, Device, Ints, Steps]  # shape, dtype, device, the storage's shape, the view

_API_VERSIONS = ("2021.12", "2022.12", "2023.12", "2024.12", "2025.12")


def _binary(name: str, swap: bool = False) -> Callable[[Array, Any], Array]:
    def method(self: Array, other: Any) -> Array:
        if not isinstance(other, (Array, int, float, complex, np.generic, np.ndarray, list, tuple)):
            return NotImplemented  # type: ignore[no-any-return]
        a, b = (other, self) if swap else (self, other)
        return matmul(a, b) if name == "matmul" else elementwise(name, a, b)

    return method


def _in_place(name: str) -> Callable[[Array, Any], Array]:
    compute = _binary(name)

    def method(self: Array, other: Any) -> Array:
        result = compute(self, other)
        if result is NotImplemented:
            return NotImplemented  # type: ignore[no-any-return]
        if not can_cast_in_place(result.dtype, self.dtype):
            raise TypeError(f"can't write the {result.dtype} result of {name} to an array of {self.dtype}")
        if result.shape != self.shape:
            raise ValueError(
                f"can't write the result of {name}, of shape {result.shape}, to shape {self.shape}"
            )
        overwrite(self, ops.cast(node_of(result), self.dtype))
        return self

    return method


class Array:
    """An array on a device, with NumPy's views and in-place writes. Make one with `hal.array_api`.

    Operations are recorded, and run fused when a value is read or `hal.sync` is called.
    """

    __slots__ = ("__weakref__", "_signature", "_storage")
    __array_ufunc__ = None  # NumPy's operators defer to ours
    __hash__ = None  # type: ignore[assignment]

    def __init__(self, storage: Storage, signature: Signature) -> None:
        self._storage = storage
        self._signature = signature

    @property
    def shape(self) -> Ints:
        return self._signature[0]

    @property
    def dtype(self) -> DType:
        return self._signature[1]

    @property
    def device(self) -> Device:
        return self._signature[2]

    @property
    def ndim(self) -> int:
        return len(self._signature[0])

    @property
    def size(self) -> int:
        return math.prod(self._signature[0])

    # Views and copies

    @property
    def T(self) -> Array:
        return self.transpose()

    @property
    def mT(self) -> Array:
        if self.ndim < 2:
            raise ValueError(f"a matrix transpose needs at least 2 dimensions, not shape {self.shape}")
        return self.transpose([*range(self.ndim - 2), -1, -2])

    def transpose(self, *axes: Any) -> Array:
        """Takes the axes one by one or as a sequence. With none, it reverses them."""
        order = as_permutation(axes[0] if len(axes) == 1 else axes or None, self.ndim)
        return self._view(Step("transpose", tuple([self.shape[i] for i in order]), order))

    def reshape(self, *shape: Any, copy: bool | None = None) -> Array:
        """A view where NumPy's would be one, else a copy."""
        new = _ints(resolve_shape(self.shape, shape[0] if len(shape) == 1 else shape))
        steps = None if copy else views.extended(*self._signature[3:], Step("reshape", new))
        if steps is not None:
            return Array(self._storage, (new, *self._signature[1:4], steps))
        if copy is False:
            raise ValueError(f"this view of shape {self.shape} can't be reshaped to {new} without a copy")
        return from_node(Node("reshape", (node_of(self),), new, self.dtype), self.device)

    def broadcast_to(self, shape: Any) -> Array:
        """A view that can't be written to."""
        new = _ints(as_shape(shape, self.dtype))
        check_broadcasts_to(self.shape, new)
        return self._view(Step("broadcast", new))

    def _view(self, step: Step) -> Array:
        steps = views.extended(*self._signature[3:], step)
        assert steps is not None
        return Array(self._storage, (step.shape, *self._signature[1:4], steps))

    def astype(self, dtype: Any) -> Array:
        return apply(lambda x: ops.cast(x, dtype), self)

    def copy(self) -> Array:
        return apply(lambda x: x, self)

    __copy__ = copy

    def __deepcopy__(self, memo: Any) -> Array:
        return self.copy()

    def __reduce__(self) -> Any:
        return from_host, (self.numpy(), self.device.name)

    def to_device(self, device: Device | str, /, *, stream: None = None) -> Array:
        return self if discovery.device(device) is self.device else from_host(self.numpy(), device)

    # Indexing

    def __getitem__(self, key: Any) -> Array:
        items = _key_items(key, self.device)
        if fancy.is_advanced(items):
            return from_node(fancy.read(node_of(self), items, host_of(self.device)), self.device)
        result = Array(self._storage, self._signature)
        for step in views.basic_index(self.shape, items):
            result = result._view(step)
        # NumPy gives a scalar here, which later writes to the array don't change.
        return result.copy() if not result.ndim and not any(item is ... for item in items) else result

    def __setitem__(self, key: Any, value: Any) -> None:
        items = _key_items(key, self.device)
        if isinstance(value, (list, tuple)):
            value = np.array(value, self.dtype)
        given = _operand(value, self.device)
        if python_kind(given) is not None and type(given) is not Number:
            given = np.array(given, self.dtype).item()
        node = arithmetic.as_node(given, self.dtype)
        if fancy.is_advanced(items):
            with storage.lock:  # the elements that it leaves alone are read, and written back
                return overwrite(self, fancy.write(node_of(self), items, node, host_of(self.device)))
        target = self[items if any(item is ... for item in items) else (*items, ...)]
        if isinstance(value, Array) and (value._storage, value._signature) == (
            target._storage,
            target._signature,
        ):
            return None  # the second half of `x[i] += y`
        return overwrite(target, fancy.fitted(node, target.shape))

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("len() of a 0-d array")
        return self.shape[0]

    def __iter__(self) -> Iterator[Array]:
        return (self[i] for i in range(len(self)))

    # Reading

    def numpy(self) -> NDArray[Any]:
        """Waits for the value, and copies it to the host."""
        if storage.tracer.get() is not None:
            raise TraceError(
                f"inside hal.jit an array (of shape {self.shape}) has no value yet, so Python can't read "
                "it or branch on it; use hal.array_api.where, or move this out of the function"
            )
        source = self.copy() if self._signature[4] else self
        return storage.finished(source._storage).numpy().reshape(self.shape)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        if copy is False:
            raise ValueError("converting a hal array copies it; numpy.from_dlpack shares its memory")
        return np.asarray(self.numpy(), dtype)

    def item(self) -> Any:
        return self.numpy().item()

    def tolist(self) -> Any:
        return self.numpy().tolist()

    def __bool__(self) -> bool:
        return bool(self.numpy())

    def __int__(self) -> int:
        return int(self.numpy())

    def __float__(self) -> float:
        return float(self.numpy())

    def __complex__(self) -> complex:
        return complex(self.numpy())

    def __index__(self) -> int:
        if self.shape or self.dtype not in dtypes.INTEGERS:
            raise TypeError("only a 0-d integer array can be used as an index")
        return int(self)

    def __repr__(self) -> str:
        if storage.tracer.get() is not None or self._storage.trace is not None:
            return f"Array(traced, shape={self.shape}, dtype={self.dtype})"
        if self._storage.buffer is None and self._storage.node is None:
            return f"Array(donated, shape={self.shape}, dtype={self.dtype})"
        text = np.array2string(self.numpy(), separator=", ", prefix="Array(")
        return f"Array({text}, dtype={self.dtype}, device={self.device.name!r})"

    def __format__(self, spec: str) -> str:
        return format(self.numpy(), spec) if spec else repr(self)

    def __array_namespace__(self, /, *, api_version: str | None = None) -> Any:
        if api_version not in (None, *_API_VERSIONS):
            raise ValueError(
                f"hal has the array API's versions {', '.join(_API_VERSIONS)}, not {api_version!r}"
            )
        return importlib.import_module("hal.array_api")

    def __dlpack_device__(self) -> tuple[int, int]:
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
        """Shares the memory. From then on, work that touches it is never deferred."""
        dlpack.check_destination(self.device, dl_device)
        source = self.copy() if copy else self
        buffer = storage.share(source._storage)
        return dlpack.export(buffer, source._layout(), source._why_readonly() is not None, max_version)

    def _layout(self) -> dlpack.Layout:
        layout = views.layout_of(*self._signature[3:])
        assert layout is not None
        return layout

    def _is_whole(self) -> bool:
        """Whether it has each element of its storage once."""
        return self.size == math.prod(self._signature[3]) and self._why_readonly() is None

    def _why_readonly(self) -> str | None:
        if self._storage.visible().readonly:
            return "its memory was imported as read-only"
        layout = self._layout()
        repeats = any(stride == 0 and n > 1 for n, stride in zip(layout.shape, layout.strides))
        return "it is a broadcast view" if repeats and 0 not in layout.shape else None

    # Operators

    __add__, __radd__, __iadd__ = _binary("add"), _binary("add", True), _in_place("add")
    __sub__, __rsub__, __isub__ = _binary("sub"), _binary("sub", True), _in_place("sub")
    __mul__, __rmul__, __imul__ = _binary("mul"), _binary("mul", True), _in_place("mul")
    __truediv__, __rtruediv__, __itruediv__ = _binary("div"), _binary("div", True), _in_place("div")
    __floordiv__, __rfloordiv__ = _binary("floor_div"), _binary("floor_div", True)
    __ifloordiv__ = _in_place("floor_div")
    __mod__, __rmod__, __imod__ = _binary("mod"), _binary("mod", True), _in_place("mod")
    __pow__, __rpow__, __ipow__ = _binary("pow"), _binary("pow", True), _in_place("pow")
    __matmul__, __rmatmul__, __imatmul__ = _binary("matmul"), _binary("matmul", True), _in_place("matmul")
    __and__, __rand__, __iand__ = _binary("and"), _binary("and", True), _in_place("and")
    __or__, __ror__, __ior__ = _binary("or"), _binary("or", True), _in_place("or")
    __xor__, __rxor__, __ixor__ = _binary("xor"), _binary("xor", True), _in_place("xor")
    __lshift__, __rlshift__, __ilshift__ = _binary("shl"), _binary("shl", True), _in_place("shl")
    __rshift__, __rrshift__, __irshift__ = _binary("shr"), _binary("shr", True), _in_place("shr")
    __lt__, __gt__, __le__, __ge__ = _binary("lt"), _binary("lt", True), _binary("le"), _binary("le", True)
    __eq__, __ne__ = _binary("eq"), _binary("ne")  # type: ignore[assignment]

    def __divmod__(self, other: Any) -> tuple[Array, Array]:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> tuple[Array, Array]:
        return other // self, other % self

    def __contains__(self, value: Any) -> bool:
        hits = self == value
        return isinstance(hits, Array) and bool(apply(lambda x: ops.reduce("max", x), hits))

    def __neg__(self) -> Array:
        return elementwise("neg", self)

    def __pos__(self) -> Array:
        return self.copy()

    def __abs__(self) -> Array:
        return self.copy() if self.dtype == dtypes.bool_ else elementwise("abs", self)

    def __invert__(self) -> Array:
        return elementwise("not", self)


def _offer_interface(device: Device) -> None:
    """Gives arrays the attribute that the device names. A `__getattr__` would slow down all their others."""
    name = device.info.array_interface

    def describe(x: Array) -> dict[str, Any]:
        """Shares the memory, as `__dlpack__` does."""
        if x.device.info.array_interface != name:
            raise AttributeError(f"an array on {x.device} has no {name}")
        if x.dtype == dtypes.bfloat16:
            raise AttributeError(f"{name} can't describe bfloat16; use DLPack")
        return array_interface.export(storage.share(x._storage), x._layout(), x._why_readonly() is not None)

    if name is not None:
        setattr(Array, name, property(describe))


observers.append(_offer_interface)


def _ints(shape: Any) -> Ints:
    return tuple(map(operator.index, shape))


def _key_items(key: Any, device: Device) -> fancy.Key:
    items = key if isinstance(key, tuple) else (key,)
    return tuple([_operand(x, device) if isinstance(x, Array) else fancy.as_item(x) for x in items])


def host_of(device: Device) -> fancy.Host:
    def read(count: Node) -> int:
        if storage.tracer.get() is not None:
            raise TraceError(
                "inside hal.jit a shape can't depend on data, as those of x[mask], nonzero, unique_* and "
                "repeat by an array do; use hal.array_api.where, or move this out of the function"
            )
        return int(from_node(count, device))

    return fancy.Host(lambda values: node_of(from_host(values, device)), read)


def node_of(x: Array) -> Node:
    """The array's value now, as a node."""
    node = x._storage.visible().value()
    steps = x._signature[4]
    return views.read(node, steps) if steps else node


def from_node(node: Node, device: Device) -> Array:
    """An array for a node that no other array has."""
    shape: Any = node.shape
    return Array(storage.computed_by(node, device), (shape, node.dtype, device, shape, ()))


def from_host(values: Any, device: Device | str | None = None) -> Array:
    """A snapshot of anything that `numpy.asarray` takes."""
    array, found = np.asarray(values), default_device(device)
    if array.shape == ():
        return from_node(ops.const(array.item(), array.dtype), found)
    buffer = found.upload(array)
    found.check_dtype(buffer.dtype)
    return Array(storage.holding(buffer), (buffer.shape, buffer.dtype, found, buffer.shape, ()))


def from_dlpack(producer: Any, device: Device | str | None = None) -> Array:
    """An array over the producer's own memory."""
    if isinstance(producer, Array):
        return producer[...]
    return _over(*dlpack.adopt(producer, None if device is None else discovery.device(device)))


def from_interface(producer: Any, device: Device | str | None = None) -> Array:
    """An array over the memory that the producer describes in a device's array interface."""
    return _over(*array_interface.adopt(producer, None if device is None else discovery.device(device)))


def _over(buffer: Buffer, layout: dlpack.Layout) -> Array:
    buffer.shape, steps = views.from_layout(buffer.shape[0], layout)
    return Array(storage.holding(buffer), (layout.shape, buffer.dtype, buffer.device, buffer.shape, steps))


def default_device(device: Device | str | None = None) -> Device:
    """The named device; with no name, that of the trace under way, or hal's default."""
    active = storage.tracer.get()
    return discovery.device(active.device if device is None and active is not None else device)


def overwrite(x: Array, value: Node) -> None:
    """Replaces the array's elements with a node of its shape and dtype."""
    overwrite_all([x], [value], x.device)


def overwrite_all(arrays: Sequence[Array], values: Sequence[Node], device: Device) -> None:
    """As `overwrite` on each in turn, but nothing runs in between."""
    new: dict[Storage, Node] = {}
    with storage.lock:  # another thread may be writing other elements of the same storage
        for x, value in zip(arrays, values):
            if reason := x._why_readonly():
                raise ValueError(f"assignment destination is read-only: {reason}")
            owner, layout = x._storage.visible(), x._layout()
            old = new[owner] if owner in new else owner.value()
            if old.marks & CHECKED and x._is_whole():  # nothing is left that depends on the index
                old = ops.empty(old.shape, old.dtype)
            new[owner] = ops.assign(old, value, layout.strides, layout.offset)
        storage.write(new, device)


def apply(build: Callable[..., Node], *arrays: Array) -> Array:
    """The array that `build` makes of the arrays' nodes. It shares no memory with them."""
    device = common_device(arrays)
    nodes = [node_of(x) for x in arrays]
    node = build(*nodes)
    return from_node(Node("reshape", (node,), node.shape, node.dtype) if node in nodes else node, device)


def common_device(operands: Iterable[Any]) -> Device:
    found = {x._signature[2] for x in operands if isinstance(x, Array)}
    if len(found) > 1:
        names = " and ".join(sorted(device.name for device in found))
        raise DeviceMismatchError(f"the operands are on {names}; move one with .to_device(...)")
    return found.pop() if found else default_device()


def _operand(x: Any, device: Device) -> Any:
    """A Python number as it is, and anything else as a node on `device`."""
    if not isinstance(x, Array):
        return x if python_kind(x) else node_of(from_host(x, device))
    if x._signature[2] is not device:
        raise DeviceMismatchError(f"the operands are on {device} and {x.device}; use .to_device(...)")
    return node_of(x)


def promoted(*operands: Any) -> tuple[list[Node], Device]:
    """Arrays and numbers as nodes of their common dtype."""
    device = common_device(operands)
    return arithmetic.promote("where", [_operand(x, device) for x in operands]), device


def elementwise(name: str, *operands: Any) -> Array:
    """One of the graph's elementwise functions, on arrays and numbers, with NumPy's promotion."""
    device = common_device(operands)
    return from_node(arithmetic.elementwise(name, [_operand(x, device) for x in operands]), device)


def matmul(a: Any, b: Any) -> Array:
    nodes, device = promoted(a, b)
    return from_node(ops.matmul(*nodes), device)
