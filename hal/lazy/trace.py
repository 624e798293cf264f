"""One run of a Python function on stand-ins, and the executable that it gives."""

from __future__ import annotations

import contextlib
import weakref
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np

from hal.base import dtypes
from hal.base.counters import counters
from hal.base.errors import DeviceMismatchError
from hal.compiler.plan import Plan
from hal.graph.node import CHECKED, Node, ordered
from hal.graph.ops.pointwise import const_bits
from hal.lazy import storage, trees
from hal.lazy.array import Array, Signature, default_device, node_of
from hal.lazy.scalars import Assumptions, Formula, Number
from hal.lazy.storage import Storage
from hal.lazy.templates import Recording, Templates, record
from hal.runtime.buffer import Buffer, entangled, raise_faults
from hal.runtime.device import Device

Source = (
    int | Storage
)  # an argument, by its position among the leaves, or a storage that the function captured


class Trace:
    """Runs `function` with a stand-in for each array among `leaves`, and for the numbers at `varying`."""

    def __init__(
        self,
        function: Callable[..., Any],
        tree: trees.Tree,
        leaves: Sequence[Any],
        varying: Collection[int],
        device: Device | None,
    ) -> None:
        self.device = device
        self.assumed = Assumptions()
        self._proxy = weakref.proxy(self)  # a cycle through the stand-ins would keep captured memory
        self.inputs: dict[Node, Source] = {}
        self.stand_ins: dict[Source, Storage] = {}
        first: dict[Storage, int] = {}
        given = list(leaves)
        for i, leaf in enumerate(leaves):
            if isinstance(leaf, Array):
                source = first.setdefault(leaf._storage.visible(), i)
                if source == i:
                    self._add(i, leaf._signature[3], leaf.dtype, leaf._storage.readonly)
                given[i] = Array(self.stand_ins[source], leaf._signature)
            elif i in varying:
                given[i] = Number(leaf, lambda values, i=i: values[i], frozenset({i}), self.assumed)  # type: ignore[misc]
        args, kwargs = trees.unflatten(tree, iter(given))
        token = storage.tracer.set(self._proxy)
        try:
            counters.traces += 1
            self.results: list[Any] = []
            self.tree = trees.flatten(function(*args, **kwargs), self.results)
            arrays = [x for x in self.results if isinstance(x, Array)]
            self.outputs = [node_of(x) for x in arrays]
            for x in arrays:
                self._meet(x.device)
            self.device = default_device()
        finally:
            storage.tracer.reset(token)

    def _add(self, source: Source, shape: tuple[int, ...], dtype: dtypes.DType, readonly: bool) -> None:
        stand_in = self.stand_ins[source] = Storage(None)
        stand_in.node, stand_in.readonly = Node("input", (), shape, dtype), readonly
        stand_in.trace = self._proxy
        self.inputs[stand_in.node] = source

    def _meet(self, device: Device) -> None:
        if self.device not in (None, device):
            raise DeviceMismatchError(
                f"a jitted function runs on one device, but uses {self.device} and {device}"
            )
        self.device = device

    def stand_in(self, captured: Storage) -> Storage:
        if captured not in self.stand_ins:
            buffer = storage.finished(captured)
            self._meet(buffer.device)
            self._add(captured, buffer.shape, buffer.dtype, buffer.readonly)
        return self.stand_ins[captured]


class _Prepared(list[Buffer]):
    """What a program made of frozen buffers, which it keeps so that their ids stay theirs."""

    frozen: list[Buffer]


_prepared: weakref.WeakValueDictionary[Any, _Prepared] = weakref.WeakValueDictionary()


def prepare(plan: Plan, inputs: Sequence[Buffer], frozen: Collection[Buffer]) -> list[Buffer]:
    """`plan.prepare`, once for all the plans of a program, for as long as someone keeps the result."""
    key = (plan.program, *map(id, frozen))
    prepared = _prepared.get(key)
    if prepared is None:
        prepared = _prepared[key] = _Prepared(plan.prepare(inputs))
        prepared.frozen = list(frozen)
    return prepared


def recorded(
    trace: Trace, donated: Collection[int], shared: Collection[Source]
) -> tuple[Recording, list[Source]]:
    """The trace's graph, and the sources that it writes, whose new values follow the function's results."""
    written = [(node, source) for node, source in trace.inputs.items() if trace.stand_ins[source].written]
    outputs = trace.outputs + [trace.stand_ins[source].value() for _, source in written]
    replaced = {len(trace.outputs) + i: node for i, (node, _) in enumerate(written)}
    spare = [
        node for node, source in trace.inputs.items() if source in donated and node not in replaced.values()
    ]
    for i, output in enumerate(trace.outputs):
        fits = [node for node in spare if (node.shape, node.dtype) == (output.shape, output.dtype)]
        if fits and trace.inputs[fits[0]] not in shared:
            replaced[i] = fits[0]
            spare.remove(fits[0])
    if any(node.marks & CHECKED for node in outputs):
        replaced = {}  # a bad index must leave every argument as it was
    into = {i: node for i, node in replaced.items() if trace.inputs[node] in shared}
    frozen = frozenset(
        node
        for node, source in trace.inputs.items()
        if isinstance(source, Storage)
        and source.ready
        and not source.written
        and not trace.stand_ins[source].written
    )
    nodes = ordered([*outputs, *replaced.values()])
    optional = {i: node for i, node in replaced.items() if i not in into}
    return record(nodes, outputs, frozen, into, optional), [source for _, source in written]


class Compiled:
    """A trace with its plan. It stays `valid` until a captured array that it took as constant is written."""

    def __init__(
        self,
        trace: Trace,
        templates: Templates,
        donated: Collection[int],
        shared: Collection[Source],
        probes: Sequence[Trace],
    ) -> None:
        assert trace.device is not None
        self.device, self.tree, self.guards = trace.device, trace.tree, trace.assumed.guards
        shared = {*shared, *(s for s in trace.stand_ins if isinstance(s, Storage) and storage.is_shared(s))}
        recording, self.written = recorded(trace, donated, shared)
        others = [recorded(probe, donated, shared)[0] for probe in probes]
        self.plan: Plan
        self.plan, self.constants = templates.plan(recording, self.device, others)
        self.sources = [trace.inputs[leaf] for leaf in recording.leaves]
        self.shared, self.touched = bool(shared), list(trace.stand_ins)
        self.scalars = [(node.attr.formula, node.dtype) for node in recording.scalars]
        self.results = [_described(x) for x in trace.results]
        self.valid = True
        self._targets = [(s, s in shared) for s in self.written if isinstance(s, Storage)]
        flags = [entry[1] for entry in recording.structure[0] if entry[0] == "input"]
        self.frozen = {
            s: storage.finished(s) for s, flag in zip(self.sources, flags) if flag and isinstance(s, Storage)
        }
        for captured in self.frozen:
            storage.watch(captured, self)
        self.prepared: list[Buffer] | None = None

    def applies(self, leaves: Sequence[Any]) -> bool:
        if any(storage.is_shared(s) != shared for s, shared in self._targets):
            return False
        return self.valid and all(formula(leaves) == expected for formula, expected in self.guards)

    def scalar_bits(self, leaves: Sequence[Any]) -> list[int]:
        return [const_bits(formula(leaves), dtype) for formula, dtype in self.scalars]

    def misses_an_alias(self, leaves: Sequence[Any]) -> bool:
        """Whether the function writes to memory that it also reaches through a seemingly separate array."""
        if not self.written:
            return False
        owners = [_storage_of(source, leaves) for source in self.touched]
        repeated = {s for s, count in Counter(owners).items() if count > 1}
        overlapping = entangled([s.buffer for s in owners if s.buffer is not None and s.buffer.shared])
        targets = (_storage_of(source, leaves) for source in self.written)
        return any(s in repeated or s.buffer in overlapping for s in targets)

    def run(self, leaves: Sequence[Any]) -> Any:
        # Another thread may be writing other elements of the same storage.
        with storage.lock if self.written or self.plan.overwritten else contextlib.nullcontext():
            fresh = iter(self._launch(leaves))
        results = (x(leaves) if callable(x) else Array(storage.holding(next(fresh)), x) for x in self.results)
        return trees.unflatten(self.tree, results)

    def _launch(self, leaves: Sequence[Any]) -> list[Buffer]:
        plan, scalars = self.plan, self.scalar_bits(leaves) + self.constants
        owners = [_storage_of(source, leaves) for source in self.sources]
        if waiting := [owner.visible() for owner in owners if owner.buffer is None]:
            storage.run(dict.fromkeys(waiting, self.device))
        for i in plan.overwritten:
            storage.run_readers(owners[i])
            storage.unwatch(owners[i])
        inputs = [storage.finished(owner) for owner in owners]
        if self.prepared is None:
            self.prepared = prepare(plan, inputs, self.frozen.values())
        if plan.overwritten:
            raise_faults(inputs)

        def commit(buffers: list[Buffer]) -> None:
            count = len(buffers) - len(self.written)
            if self.written:
                raise_faults(buffers)
            for source, buffer in zip(self.written, buffers[count:]):
                storage.replace(_storage_of(source, leaves), buffer)
            for taken in plan.outputs[:count]:
                if isinstance(taken, int):
                    storage.give_up(owners[taken])

        return plan.run(inputs, self.prepared, scalars, self.device.queue, commit)


def _storage_of(source: Source, leaves: Sequence[Any]) -> Storage:
    return leaves[source]._storage if isinstance(source, int) else source


def _described(result: Any) -> Signature | Formula:
    """How to make one leaf of a function's results again: an array by its signature, else by a formula."""
    if isinstance(result, Array):
        return result.shape, result.dtype, result.device, result.shape, ()
    if isinstance(result, np.ndarray):
        snapshot = result.copy()
        return lambda leaves: snapshot.copy()
    return result.formula if type(result) is Number else lambda leaves: result
