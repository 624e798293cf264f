"""A program at concrete sizes: an arena's layout, and launches recorded for replay."""

from __future__ import annotations

import functools
import itertools
import struct
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from hal.base import dtypes, sizes
from hal.base.counters import counters
from hal.base.errors import LaunchError
from hal.base.interrupts import uninterrupted
from hal.base.sizes import Size, Symbol
from hal.compiler.launches import Step
from hal.compiler.program import Program, nbytes_of
from hal.fusion.expr import Expr, Tensor
from hal.graph.computation import Computation
from hal.kir.ir import Type
from hal.runtime.buffer import Buffer, Fault, combined_faults, entangled
from hal.runtime.device import Device
from hal.runtime.interface import Address, Descriptor, Launch, Replay, Slot
from hal.runtime.module import check_launch
from hal.runtime.queue import Queue
from hal.schedules.collector import Described

_ALIGNMENT = 256
_SHARED_BUFFER = 64 << 20  # bytes; a device may limit the size of one allocation
_MOST_LAUNCHES = 1 << 20

# Told of each run before it starts: its plan, inputs, scalars and queue. The tuner listens here.
observers: list[Callable[[Plan, Sequence[Buffer], Sequence[int], Queue], None]] = []


class Plan:
    """The argument block holds, in order: the arena, inputs, prepared buffers, new outputs and scalars."""

    def __init__(self, computation: Computation, program: Program, values: Mapping[Symbol, int]) -> None:
        self.program, self.device, self.values = program, program.device, values
        fused = program.fused
        positions = {tensor: i for i, tensor in fused.inputs.items()}
        specs = [(tuple(map(self._value, node.shape)), node.dtype) for node in computation.outputs]
        specs += [((), dtypes.bool_)] * len(fused.messages)
        # For each output: the position of the input that it replaces, or the shape and dtype to allocate.
        self.outputs = [positions.get(tensor, spec) for tensor, spec in zip(fused.outputs, specs)]
        self.overwritten = [output for output in self.outputs if isinstance(output, int)]
        self._slots = {tensor: Slot(1 + i) for tensor, i in positions.items()}
        # Prepared tensors share buffers, which are large enough for huge pages where they are not.
        self._prepared_bytes: list[int] = []
        for tensor in program.prepared:
            nbytes = self._value(sizes.round_up(nbytes_of(tensor), _ALIGNMENT))
            if not self._prepared_bytes or self._prepared_bytes[-1] + nbytes > _SHARED_BUFFER:
                self._prepared_bytes.append(0)
            self._slots[tensor] = Slot(
                len(computation.inputs) + len(self._prepared_bytes), self._prepared_bytes[-1]
            )
            self._prepared_bytes[-1] += nbytes
        first = 1 + len(computation.inputs) + len(self._prepared_bytes)
        new = [tensor for tensor in fused.outputs if tensor not in positions]
        self._first_scalar = first + len(new)
        self._slots.update({tensor: Slot(first + i) for i, tensor in enumerate(new)})
        self.block = struct.Struct(f"<{self._first_scalar + len(computation.scalars)}Q")
        self.arena_bytes, self.launches, self.replay = self._record(program.steps, program.blocks)

    def _value(self, size: Size) -> int:
        return sizes.evaluate(size, self.values)

    def _record(self, steps: Sequence[Step], blocks: Sequence[Sequence[Tensor]]) -> tuple[int, int, Replay]:
        slots, arena, runs = (
            dict(self._slots),
            0,
            list(itertools.islice(_unrolled(steps, self.values), _MOST_LAUNCHES + 1)),
        )
        if len(runs) > _MOST_LAUNCHES:
            raise LaunchError(f"with its loops counted out, the graph has over {_MOST_LAUNCHES:,} launches")
        nbytes: dict[Tensor, int] = {}  # the most, since a size may follow the counter of a loop
        for step, value in runs:
            for tensor in step.tensors:
                nbytes[tensor] = max(value(tensor.size) * tensor.dtype.itemsize, nbytes.get(tensor, 0))
        for block in blocks:
            slots.update(dict.fromkeys(block, Slot(0, arena)))
            arena += -(-max(nbytes.get(tensor, 0) for tensor in block) // _ALIGNMENT) * _ALIGNMENT

        def argument(arg: Any, value: Callable[[Size], int]) -> Slot | Descriptor | int:
            if isinstance(arg, Described):
                slot, itemsize = slots[arg.tensor], arg.tensor.dtype.itemsize
                start = Slot(slot.position, slot.offset + value(arg.offset) * itemsize)
                extents, strides = (tuple(map(value, part)) for part in (arg.extents, arg.strides))
                return Descriptor(start, itemsize, extents, strides, arg.box)
            if isinstance(arg, Expr):
                return Slot(self._first_scalar + arg.attr) if arg.op == "scalar" else arg.attr
            return slots[arg] if isinstance(arg, Tensor) else value(arg) % (1 << 64)

        launches, work = list[Launch](), 0
        for step, value in runs:
            work += value(step.work)
            x, y, z = map(value, (*step.code.grid, 1, 1)[:3])
            shared, args = value(step.code.shared_bytes), tuple([argument(x, value) for x in step.args])
            launch = Launch(self.program.kernels[step.code], (x, y, z), step.code.lanes, shared, args)
            check_launch(self.device, launch.grid, launch.lanes, shared, launch.kernel)
            if x * y * z:
                launches.append(launch)
        return arena, len(launches), _replay(self.device, launches, work)

    def prepare(self, inputs: Sequence[Buffer]) -> list[Buffer]:
        """Computes the prepared tensors from the frozen inputs, on the default queue."""
        device, program = self.device, self.program
        prepared = [device.allocate(nbytes, dtypes.uint8) for nbytes in self._prepared_bytes]
        if program.setup:
            arena_bytes, launches, replay = self._record(program.setup, program.setup_blocks)
            buffers = [device.allocate(arena_bytes, dtypes.uint8), *inputs, *prepared]
            device.queue.start_with(*inputs)
            replay(device.queue.handle, struct.pack(f"<{len(buffers)}Q", *(b.allocation for b in buffers)))
            counters.launches += launches
        return prepared

    def run(
        self,
        inputs: Sequence[Buffer],
        prepared: Sequence[Buffer],
        scalars: Sequence[int],
        queue: Queue,
        commit: Callable[[list[Buffer]], None] | None = None,
    ) -> list[Buffer]:
        """Enqueues one run, on buffers that fit, and with each scalar as its bits.

        `commit` gets the outputs. If the run overwrites inputs, Ctrl-C can't come between the two.
        """
        device, given = self.device, inputs
        for observer in observers:
            observer(self, inputs, scalars, queue)
        if self.overwritten:
            inputs = self._without_overlap(inputs, queue)
        if (alignment := device.info.target.alignment) > 1:  # imported memory may lack it
            inputs = [self._copy(x, queue) if x.shared and x.allocation % alignment else x for x in inputs]
        outputs = [given[x] if isinstance(x, int) else device.allocate(*x) for x in self.outputs]
        new = [buffer for buffer, x in zip(outputs, self.outputs) if not isinstance(x, int)]
        buffers = [device.allocate(self.arena_bytes, dtypes.uint8), *inputs, *prepared, *new]
        if queue is not device.queue:
            queue.use(*buffers)
        else:
            queue.start_with(*inputs)
        results = outputs[: len(self.program.fused.checks)]

        def launch() -> None:
            self.replay(queue.handle, self.block.pack(*[buffer.allocation for buffer in buffers], *scalars))
            counters.launches += self.launches
            for i in self.overwritten:
                if inputs[i] is not given[i]:
                    queue.copy(given[i], inputs[i])
            self._pass_on_faults(given, outputs)
            if commit:
                commit(results)

        try:
            uninterrupted(launch) if commit and self.overwritten else launch()
        finally:
            queue.finish_with(*inputs)
        return results

    def _pass_on_faults(self, inputs: Sequence[Buffer], outputs: Sequence[Buffer]) -> None:
        fused = self.program.fused
        inherits = any(buffer.faults for buffer in inputs)
        if fused.messages or inherits:
            faults = [Fault(*pair) for pair in zip(outputs[len(fused.checks) :], fused.messages)]
            needs = self.program.inputs_needed if inherits else [()] * len(fused.checks)
            holders: dict[Fault, set[int]] = {}  # a model's weights all hold the same few
            for i, buffer in enumerate(inputs):
                for fault in buffer.faults:
                    holders.setdefault(fault, set()).add(i)
            inherited = [[f for f, held in holders.items() if not held.isdisjoint(x)] for x in needs]
            for buffer, checks, earlier in zip(outputs, fused.checks, inherited):
                buffer.faults = combined_faults([*earlier, *(faults[i] for i in sorted(checks))])

    def _without_overlap(self, inputs: Sequence[Buffer], queue: Queue) -> list[Buffer]:
        """The inputs, with a copy in place of each that lies in memory which the run overwrites."""
        result, suspects = list(inputs), entangled(inputs)
        for i in self.overwritten:
            inputs[i].check_writable()
            for j, other in enumerate(inputs if inputs[i] in suspects else ()):
                if j != i and inputs[i].overlaps(other):
                    if j in self.overwritten:
                        raise ValueError(f"inputs {i} and {j} are both written to, and their memory overlaps")
                    result[j] = self._copy(other, queue)
        return result

    def _copy(self, buffer: Buffer, queue: Queue) -> Buffer:
        copy = self.device.allocate(buffer.shape, buffer.dtype)
        queue.copy(copy, buffer)
        return copy


def _unrolled(
    steps: Sequence[Step], values: Mapping[Symbol, int], depth: int = 0
) -> Iterator[tuple[Step, Callable[[Size], int]]]:
    """Each launch in order, with what evaluates its sizes, given the counters of the loops around it."""
    value = functools.cache(functools.partial(sizes.evaluate, values=values))  # layers repeat their sizes
    for loops, run in itertools.groupby(steps, lambda step: step.loops[depth : depth + 1]):
        inside = list(run)
        if not loops:
            yield from ((step, value) for step in inside)
            continue
        for i in range(sizes.evaluate(loops[0].runs, values)):
            yield from _unrolled(inside, {**values, loops[0].counter: i + 1}, depth + 1)


def _replay(device: Device, launches: Sequence[Launch], work: int) -> Replay:
    recorded = device.driver.record(launches, work) if launches else None
    if recorded is not None and device.info.survives_fork:
        return recorded

    def replay(queue: Any, block: bytes) -> None:
        driver = device.driver  # raises after a fork
        if recorded is not None:
            return recorded(queue, block)
        slots = memoryview(block).cast("Q")
        for launch in launches:
            args = tuple(_resolved(arg, type, slots) for arg, type in zip(launch.args, launch.kernel.params))
            driver.launch(queue, launch._replace(args=args))

    return replay


def _resolved(arg: Any, type: Type, slots: Sequence[int]) -> Any:
    if isinstance(arg, Descriptor):
        return arg._replace(start=_resolved(arg.start, type, slots))
    if not isinstance(arg, Slot):
        return arg
    return Address(slots[arg.position], arg.offset) if type.space else slots[arg.position]
