"""Runs a segment on PyTorch's tensors: in their own memory, or on copies that another device holds."""

import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._C._dynamo.guards import _empty_strided_cpu  # type: ignore[attr-defined]

from hal.aten.transfers import download, span_of, upload
from hal.base import dtypes, sizes
from hal.base.counters import counters
from hal.base.errors import DeviceNotFoundError
from hal.base.settings import read_settings
from hal.compiler.plan import Plan, observers
from hal.compiler.variants import Variants
from hal.dynamo.kept import Kept, versions
from hal.dynamo.segment import Finished
from hal.runtime import discovery, dlpack
from hal.runtime.buffer import Buffer
from hal.runtime.device import Device
from hal.runtime.pool import block_size

Tensors = Sequence[torch.Tensor]
Ints = tuple[int, ...]

_DLPACK_TYPES = {"cpu": 1, "cuda": 10 if torch.version.hip else 2}
_POOLED = 1 << 18  # bytes; malloc gives larger blocks back to the system, and each run would fault them in
_address = torch.Tensor.data_ptr
_copies = Kept[tuple[Buffer, torch.Tensor | None]]()  # of weights, on another device and to compare with


def runner(
    finished: Finished, place: torch.device, chosen: Device | None, weights: Sequence[bool]
) -> Callable[[Tensors, Ints, Ints], Tensors]:
    """A function of the inputs, the symbols' values and the scalars' bits."""
    where = _DLPACK_TYPES.get(place.type), place.index or 0
    if chosen is None and read_settings().device is not None:
        chosen = discovery.device()
    device = chosen or next((x for x in discovery.each_device() if x.info.dlpack == where), None)
    if device is None:
        raise DeviceNotFoundError(
            f"no hal device can reach tensors on {place}: see `hal devices`, or set the option 'device'"
        )
    if device.info.dlpack != where:
        return _Copying(finished, place, device, weights).run
    return (_OnHost if place.type == "cpu" else _OnStream)(finished, place, device).run


def _with_memory(tensors: Tensors) -> Tensors:
    """Autograd may give a gradient of zeros that has none."""
    return [x.clone() if x._is_zerotensor() else x for x in tensors]


def _words(memory: torch.Tensor) -> torch.Tensor:
    """As integers, which equal themselves, and as wide as may be."""
    is_aligned = memory.nbytes % 8 == memory.storage_offset() * memory.itemsize % 8 == 0
    return memory.view(torch.uint8).view(torch.int64 if is_aligned else torch.uint8)


class _Runner:
    def __init__(self, finished: Finished, place: torch.device, device: Device) -> None:
        self._place, self._device, self._checks = place, device, finished.checks
        self._computation = computation = finished.computation
        self._variants = Variants(computation, device)
        self._frozen = sorted(computation.frozen)
        self._prepared = Kept[list[Buffer]]()
        made = [(x, dtype, x.span) for x, dtype in finished.results]

        @functools.lru_cache(256)
        def results(values: Ints) -> list[tuple[Ints, Ints, torch.dtype, int]]:
            """The shape, strides, dtype and bytes of each new tensor."""
            value = functools.partial(sizes.evaluate, values=dict(zip(computation.symbols, values)))
            return [
                (
                    tuple(map(value, x.shape)),
                    tuple(map(value, x.strides)),
                    dtype,
                    value(span) * dtype.itemsize,
                )
                for x, dtype, span in made
            ]

        @functools.lru_cache(256)
        def input_bytes(values: Ints) -> list[int]:
            known = dict(zip(computation.symbols, values))
            return [
                sizes.evaluate(sizes.product(x.shape), known) * x.dtype.itemsize for x in computation.inputs
            ]

        self._results, self._input_bytes = results, input_bytes

    def _raise_failures(self, outputs: list[torch.Tensor]) -> None:
        """Takes the flags off the end of the outputs."""
        for error, message in reversed(self._checks):
            if not outputs.pop():
                raise error(message)


class _InPlace(_Runner):
    def _separated(self, plan: Plan, tensors: Tensors, values: Ints) -> Tensors:
        """With a copy of each input that overlaps a written one. Dynamo has no guard against that."""
        places = enumerate(zip(map(_address, tensors), self._input_bytes(values)))
        spans = sorted([(at, at + nbytes, i) for i, (at, nbytes) in places if at and nbytes])
        if all(first[1] <= second[0] for first, second in itertools.pairwise(spans)):
            return tensors
        written, copied, unended = set(plan.overwritten), set[int](), list[tuple[int, int]]()
        for start, end, i in spans:
            unended = [(stop, j) for stop, j in unended if stop > start]
            for _, j in unended:
                if {i, j} <= written:
                    raise RuntimeError(
                        "the compiled function writes to two inputs that overlap, unlike when it was traced"
                    )
                copied |= {i, j} - written if {i, j} & written else set()
            unended.append((end, i))
        return (
            [span_of(x).clone() if i in copied else x for i, x in enumerate(tensors)] if copied else tensors
        )

    def _borrowed(self, tensors: Tensors) -> list[Buffer]:
        return [
            dlpack.borrow(self._device, x, _address(x), node.dtype, tuple(x.shape), x.stride(), False)[0]
            for x, node in zip(tensors, self._computation.inputs)
        ]

    def _prepare(self, plan: Plan, given: Tensors, tensors: Tensors) -> list[int]:
        """The addresses of what the plan makes once from frozen weights. `tensors` are `given`, aligned."""
        weights = [given[i] for i in self._frozen]
        key, stamp = (plan.program, *map(_address, weights)), versions(weights)
        buffers = self._prepared.get(key, stamp)
        if buffers is None:
            buffers = self._prepared.put(key, stamp, plan.prepare(self._borrowed(tensors)), weights)
            (self._device.foreign_queue or self._device.queue).use(*buffers)
            self._device.queue.synchronize()
        return [buffer.allocation for buffer in buffers]

    def _announce(self, plan: Plan, tensors: Tensors, scalars: Ints) -> None:
        for observer in observers:
            observer(plan, self._borrowed(tensors), scalars, self._device.queue)


class _OnHost(_InPlace):
    _unfinished: Any = None  # what a run still uses, after Ctrl-C cut the wait for it short

    def _pooled(self, shape: Ints, strides: Ints, dtype: torch.dtype, nbytes: int) -> torch.Tensor:
        buffer = self._device.allocate(nbytes, dtypes.uint8)
        memory: Any = torch._C._construct_storage_from_data_pointer(buffer.allocation, self._place, nbytes)
        memory.owner = buffer
        tensor: torch.Tensor = _empty_strided_cpu((0,), (1,), dtype)
        return tensor.set_(memory, 0, shape, strides)

    def run(self, tensors: Tensors, values: Ints, scalars: Ints) -> Tensors:
        plan, queue, pool = self._variants.plan(values), self._device.queue, self._device.pool
        tensors = self._separated(plan, tensors, values) if plan.overwritten else tensors
        if observers:
            self._announce(plan, tensors, scalars)
        addresses = [*map(_address, tensors)]
        if 0 in addresses:
            tensors = _with_memory(tensors)
            addresses = [*map(_address, tensors)]
        prepared = self._prepare(plan, tensors, tensors) if self._frozen else ()
        outputs = [
            _empty_strided_cpu(shape, strides, dtype)
            if nbytes < _POOLED
            else self._pooled(shape, strides, dtype, nbytes)
            for shape, strides, dtype, nbytes in self._results(values)
        ]
        size = block_size(plan.arena_bytes)
        arena = pool.take(size)
        try:
            block = plan.block.pack(arena, *addresses, *prepared, *map(_address, outputs), *scalars)
            plan.replay(queue.handle, block)
            queue.synchronize()
        except BaseException:
            _OnHost._unfinished = self, plan, tensors, outputs, _OnHost._unfinished
            raise
        finally:
            pool.free[size].append(arena)
        _OnHost._unfinished = None
        counters.launches += plan.launches
        if self._checks:
            self._raise_failures(outputs)
        return outputs


class _OnStream(_InPlace):
    """Runs on the default stream, in PyTorch's order and in its allocator's memory. The host never waits."""

    def run(self, tensors: Tensors, values: Ints, scalars: Ints) -> Tensors:
        plan, place, queue = self._variants.plan(values), self._place, self._device.foreign_queue
        assert queue is not None
        tensors = self._separated(plan, tensors, values) if plan.overwritten else tensors
        given, addresses, alignment = tensors, [*map(_address, tensors)], self._device.info.target.alignment
        if functools.reduce(operator.or_, addresses, 0) % alignment or 0 in addresses:
            tensors = [span_of(x).clone() if _address(x) % alignment else x for x in _with_memory(given)]
            addresses = [*map(_address, tensors)]
        outputs = [
            torch.empty_strided(n, strides, dtype=dtype, device=place)
            for n, strides, dtype, _ in self._results(values)
        ]
        arena = torch.empty(plan.arena_bytes, dtype=torch.uint8, device=place) if plan.arena_bytes else None
        aside = torch._C._cuda_getCurrentRawStream(place.index) != 0
        if aside:
            self._order(first=torch.cuda.current_stream(place), then=torch.cuda.default_stream(place))
        if observers:
            self._announce(plan, tensors, scalars)
        prepared = self._prepare(plan, given, tensors) if self._frozen else ()
        start = 0 if arena is None else _address(arena)
        plan.replay(
            queue.handle, plan.block.pack(start, *addresses, *prepared, *map(_address, outputs), *scalars)
        )
        counters.launches += plan.launches
        if aside:
            self._order(first=torch.cuda.default_stream(place), then=torch.cuda.current_stream(place))
        for i in plan.overwritten if tensors is not given else ():
            if tensors[i] is not given[i]:
                span_of(given[i]).copy_(tensors[i])
        for check in reversed(self._checks):  # as PyTorch's own kernels report a bad index
            torch._assert_async(outputs.pop(), check.message)
        return outputs

    def _order(self, first: torch.cuda.Stream, then: torch.cuda.Stream) -> None:
        if torch.cuda.is_current_stream_capturing():
            raise RuntimeError("hal's work can't be captured in a CUDA graph; it replays graphs of its own")
        then.wait_stream(first)


class _Copying(_Runner):
    def __init__(
        self, finished: Finished, place: torch.device, device: Device, weights: Sequence[bool]
    ) -> None:
        super().__init__(finished, place, device)
        self._weights = weights

    def _uploaded(self, position: int, tensor: torch.Tensor) -> Buffer:
        if position in self._computation.into.values():
            return upload(tensor, self._device)
        memory = span_of(tensor)
        key = self._device, self._place, _address(tensor), memory.nbytes
        if not self._weights[position] and key not in _copies:
            return upload(tensor, self._device)
        # The version misses writes through `.data`, and batch norm's to its statistics.
        is_trusted, stamp = position in self._frozen and tensor.ndim > 1, versions([tensor])
        buffer, earlier = _copies.get(key, stamp) or (None, None)
        if buffer is not None and (
            is_trusted or (earlier is not None and torch.equal(earlier, _words(memory)))
        ):
            return buffer
        snapshot = None if is_trusted else _words(memory).clone()
        return _copies.put(key, stamp, (upload(tensor, self._device), snapshot), [tensor])[0]

    def run(self, tensors: Tensors, values: Ints, scalars: Ints) -> Tensors:
        plan, prepared = self._variants.plan(values), list[Buffer]()
        buffers = [self._uploaded(i, tensor) for i, tensor in enumerate(tensors)]
        if self._frozen:
            weights, stamp = [tensors[i] for i in self._frozen], [buffers[i] for i in self._frozen]
            key = plan.program, *map(_address, weights)
            found = self._prepared.get(key, stamp)
            prepared = (
                self._prepared.put(key, stamp, plan.prepare(buffers), weights) if found is None else found
            )
        results = plan.run(buffers, prepared, scalars, self._device.queue)
        outputs = [
            download(buffer, torch.empty_strided(shape, strides, dtype=dtype, device=self._place))
            for buffer, (shape, strides, dtype, _) in zip(results, self._results(values))
        ]
        self._raise_failures(outputs)
        for i in plan.overwritten:
            download(buffers[i], tensors[i])
        return outputs
