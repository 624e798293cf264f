"""Graphs with loops whose count is data. The host drives those, and runs one executable between each two.

Such a loop is a node with the op "repeat", which only this module reads. The compiler never meets one.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from hal.base import dtypes
from hal.base.dtypes import DType
from hal.base.locks import fork_safe_lock
from hal.graph.node import SOURCES, VIEWS, Node, ordered
from hal.jax.arrays import Memory
from hal.lazy.templates import Templates, record
from hal.lazy.trace import prepare
from hal.runtime.buffer import Buffer

Body = Callable[..., Sequence[Node]]

_lock = fork_safe_lock()


@dataclass(frozen=True, eq=False)
class _Constant:
    values: Any


@dataclass(frozen=True, eq=False)
class _Repeat:
    """The inputs are the carried values, then those captured. The last output says whether to go on."""

    inputs: list[Node]
    outputs: list[Node]


def constant(values: Any, shape: tuple[int, ...], dtype: DType) -> Node:
    return Node("input", (), shape, dtype, _Constant(values))


def placeholder(like: Node) -> Node:
    return Node("input", (), like.shape, like.dtype)


def repeat(test: Callable[..., Node], body: Body, initial: Sequence[Node]) -> list[Node]:
    """`while test(*values): values = body(*values)`. Both may use other nodes of the graph."""
    first = test(*initial)
    values = [placeholder(x) for x in initial]
    start = placeholder(first).serial
    results = list(body(*values))
    outputs = [*results, test(*results)]
    inside = [node for node in ordered(outputs) if node.serial > start]
    used = dict.fromkeys([*(x for node in inside for x in node.inputs), *outputs])
    captured = [x for x in used if x.serial < start and x not in values and x.op != "const"]
    step = Node("repeat", (first, *initial, *captured), (), dtypes.bool_, _Repeat(values + captured, outputs))
    return [Node("result", (step,), x.shape, x.dtype, i) for i, x in enumerate(initial)]


def needs_host(body: Body, operands: Sequence[Node]) -> bool:
    """Whether the function calls `repeat`, so that it can't be part of a loop or a branch on the device."""
    start = Node("empty", (), (), dtypes.bool_).serial
    return any(x.op == "repeat" and x.serial > start for x in ordered(body(*map(placeholder, operands))))


def _between(known: Collection[Node], outputs: Iterable[Node]) -> list[Node]:
    """What must be computed to get from `known` to `outputs`, in order."""
    found, stack = set(), list(outputs)
    while stack:
        if (node := stack.pop()) not in known and node not in found:
            found.add(node)
            stack += node.inputs
    return sorted(found, key=lambda node: node.serial)


class _Executable:
    """Computes `targets` from `sources`. The i-th target may take the memory of the i-th of `spare`."""

    def __init__(
        self, program: Program, known: set[Node], targets: list[Node], spare: Sequence[Node]
    ) -> None:
        nodes = _between(known, targets)
        used = [*(x for node in nodes for x in node.inputs), *targets, *spare]
        new = {x: placeholder(x) for x in dict.fromkeys(used) if x in known}
        self.sources, self.targets = list(new), targets
        frozen = frozenset(new[x] for x in self.sources if x in program.constants)
        for node in nodes:
            new[node] = node.on([new[x] for x in node.inputs])
        donated = {i: new[x] for i, x in enumerate(spare)}
        recording = record(list(new.values()), [new[x] for x in targets], frozen, {}, donated)
        with _lock:
            self._plan, self._scalars = program.templates.plan(recording, program.memory.device)
        self._frozen = [program.constants[x] for x in self.sources if x in program.constants]
        self._prepared: list[Buffer] | None = None

    def run(self, buffers: list[Buffer]) -> list[Buffer]:
        plan = self._plan
        if self._prepared is None:
            self._prepared = prepare(plan, buffers, self._frozen)
        return plan.run(buffers, self._prepared, self._scalars, plan.device.queue)


class _Loop:
    def __init__(self, program: Program, step: Node, results: list[Node]) -> None:
        self.sources, self.targets = list(step.inputs), results
        self._count = len(step.attr.outputs) - 1
        inputs, outputs = step.attr.inputs, step.attr.outputs
        self._body = Program(inputs, outputs, program.memory, program.templates, inputs[: self._count])

    def run(self, buffers: list[Buffer]) -> list[Buffer]:
        again, *operands = buffers
        device, captured = again.device, operands[self._count :]
        values = [device.allocate(x.shape, x.dtype) for x in operands[: self._count]]
        for own, given in zip(values, operands):  # the body updates them in place
            device.queue.copy(own, given)
        while again.numpy():
            *values, again = self._body.run([*values, *captured])
        return [values[x.attr] for x in self.targets]


class Program:
    """Computes `outputs` from `inputs`, into new buffers or those of `spare`."""

    def __init__(
        self,
        inputs: Sequence[Node],
        outputs: Sequence[Node],
        memory: Memory,
        templates: Templates,
        spare: Sequence[Node] = (),
    ) -> None:
        self.memory, self.templates, self._inputs = memory, templates, inputs
        nodes = _between(set(inputs), outputs)
        self.constants = {
            x: memory.keep(x.attr.values, x.dtype) for x in nodes if isinstance(x.attr, _Constant)
        }
        known = {*inputs, *self.constants}
        self._steps: list[_Executable | _Loop] = []
        for step in (node for node in nodes if node.op == "repeat"):
            if targets := _targets(known, step, nodes, outputs):
                self._steps.append(_Executable(self, known, targets, ()))
            results = [node for node in nodes if node.inputs == (step,)]
            self._steps.append(_Loop(self, step, results))
            known.update(targets, results)
        self._last = _Executable(self, known, list(outputs), spare)

    def run(self, inputs: Sequence[Buffer]) -> list[Buffer]:
        values = dict(zip(self._inputs, inputs))
        values.update(self.constants)
        for step in self._steps:
            values.update(zip(step.targets, step.run([values[x] for x in step.sources])))
        return self._last.run([values[x] for x in self._last.sources])


def _targets(known: set[Node], step: Node, nodes: list[Node], outputs: Sequence[Node]) -> list[Node]:
    """The operands of a loop, and what is computed on the way to them and needed again later."""
    before = set(_between(known, step.inputs))
    before.update([x for x in nodes if x.op == "result" and x.inputs[0] in before])
    costly = {x for x in before if x.op not in VIEWS and x.op not in SOURCES}
    later = {*outputs, *(x for node in _between(known | costly, outputs) for x in node.inputs)}
    return [x for x in nodes if x in before and (x in step.inputs or (x in costly and x in later))]
