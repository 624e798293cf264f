"""A watched call, compiled with other records and run on scratch buffers."""

from __future__ import annotations

import time
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hal.base import dtypes
from hal.base.choices import Choice
from hal.compiler.plan import Plan
from hal.compiler.program import Program
from hal.records.lookup import Chooser, Index
from hal.records.record import Hardware, Subject
from hal.runtime.buffer import Buffer
from hal.tuning.checking import agrees, telling
from hal.tuning.watching import Call

_NAMED_INPUTS = 3


class Case:
    """The buffers that all trials of a call share, so that none is favoured by where its data lie."""

    def __init__(self, call: Call) -> None:
        self.call, self.device = call, call.plan.device
        self._reference: list[NDArray[Any]] = []
        self._initial: dict[int, Buffer] = {}  # of the inputs that a run overwrites
        for i, buffer in enumerate(call.inputs):
            buffer.write(telling(buffer.numpy(), i in call.plan.overwritten))
            if i in call.plan.overwritten:
                self._initial[i] = self.device.upload(buffer.numpy())
        self.new = [self.device.allocate(*x) for x in call.plan.outputs if not isinstance(x, int)]

    @property
    def title(self) -> str:
        call = self.call
        inputs = [f"{x.dtype.name}{list(x.shape)}".replace(" ", "") for x in call.inputs[:_NAMED_INPUTS]]
        more = ["..."] * (len(call.inputs) > _NAMED_INPUTS) + ["(sizes vary)"] * bool(call.plan.values)
        return " ".join([call.title, *inputs, *more])

    def reference(self) -> list[NDArray[Any]]:
        self._reference = self._reference or Trial(self, []).results()
        return self._reference

    def restore(self) -> None:
        for i, initial in self._initial.items():
            self.device.queue.copy(self.call.inputs[i], initial)


class Trial:
    def __init__(self, case: Case, records: Sequence[Index]) -> None:
        call, device, seen = case.call, case.device, case.call.plan.program
        self.case, self.chooser = case, Chooser(device, records)
        program = Program(seen.computation, seen.values, device, self.chooser)
        self._plan = plan = Plan(seen.computation, program, call.plan.values)
        self._prepared = plan.prepare(call.inputs)

    @cached_property
    def choices(self) -> dict[Subject, Choice]:
        hardware = Hardware.of(self.case.device)
        return {(hardware, choice.name, choice.key): choice for choice in self.chooser.answered}

    def is_same(self, other: Trial) -> bool:
        """Whether it has the same launches. Equal source gives the very same loaded kernels."""

        def launches(program: Program) -> list[Any]:
            codes = [step.code for step in program.setup + program.steps]
            return [(id(program.kernels[x]), x.grid, x.lanes, x.shared_bytes) for x in codes]

        return launches(self._plan.program) == launches(other._plan.program)

    def is_right(self) -> bool:
        reference = self.case.reference()
        return all(map(agrees, self.results(), reference))

    def results(self) -> list[NDArray[Any]]:
        """Of one run on poisoned memory, in which no earlier trial's results can pass for its own."""
        case, arena = self.case, self._arena()
        for buffer in (arena, *case.new):
            buffer.write(np.full(buffer.nbytes, 0xFF, np.uint8).view(buffer.dtype).reshape(buffer.shape))
        self._run(arena, 1)
        return [x.numpy() for x in (*case.new, *(case.call.inputs[i] for i in self._plan.overwritten))]

    def seconds(self, calls: int) -> float:
        """Of each of so many calls in a row."""
        arena = self._arena()
        if calls > 1:
            self._run(arena, 1)  # brings its code and data into the caches
        return self._run(arena, calls) / calls

    def _arena(self) -> Buffer:
        return self.case.device.allocate(self._plan.arena_bytes, dtypes.uint8)

    def _run(self, arena: Buffer, calls: int) -> float:
        case, plan, queue = self.case, self._plan, self.case.device.queue
        buffers = [arena, *case.call.inputs, *self._prepared, *case.new]
        block = plan.block.pack(*(buffer.allocation for buffer in buffers), *case.call.scalars)
        case.restore()
        queue.synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            plan.replay(queue.handle, block)
        queue.synchronize()
        return time.perf_counter() - start
