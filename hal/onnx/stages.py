"""The part of a trace that the device runs without the host's help."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

from hal.base import sizes
from hal.base.sizes import Poly
from hal.compiler.plan import Plan
from hal.compiler.program import Program
from hal.compiler.variants import Variants
from hal.graph.computation import Computation
from hal.graph.control import with_bodies
from hal.graph.node import Node, rewrite
from hal.onnx.folding import Facts
from hal.onnx.symbols import Symbols, Values
from hal.onnx.values import Held, Traced, Weight, on_device
from hal.runtime.buffer import Buffer
from hal.runtime.device import Device


class Stage:
    """Takes the run's state, a list of tensors and sequences. Gives the `results`, and the next state."""

    def __init__(
        self,
        device: Device,
        symbols: Symbols,
        facts: Facts,
        results: Sequence[Traced],
        kept: Sequence[Node | Held],
    ) -> None:
        self._device, self.checks = device, list(symbols.checks)
        computed: dict[Node, int] = {}
        self._constants: list[Any] = []

        def source(value: Traced) -> Any:
            """Where a run finds it: (in the state, the outputs or the constants; the position there)."""
            if value is None or isinstance(value, list):
                return value and [source(x) for x in value]
            if isinstance(value, Held):
                return 0, value.position
            if value.op == "input" and isinstance(value.attr, int):
                return 0, value.attr
            known = facts.value(value)
            if known is None or any(isinstance(x, Poly) for x in known.flat):
                return 1, computed.setdefault(value, len(computed))
            self._constants.append(known.astype(value.dtype))
            return 2, len(self._constants) - 1

        self._sources = [[source(x) for x in values] for values in (results, kept)]
        self._prepared: dict[Program, list[Buffer]] = {}
        self._variants = Variants(self._computation(list(computed), symbols), device) if computed else None

    def _computation(self, outputs: list[Node], symbols: Symbols) -> Computation:
        sources: dict[str, dict[Any, Node]] = {"input": {}, "scalar": {}}

        def settled(node: Node, inputs: list[Node]) -> Node:
            shape, others = (tuple(map(symbols.simplified, part)) for part in (node.shape, node.sizes))

            if (found := sources.get(node.op)) is not None:
                return found.setdefault(node.attr, Node(node.op, (), shape, node.dtype, len(found)))
            return Node(node.op, tuple(inputs), shape, node.dtype, node.attr, others)

        results = tuple(rewrite(outputs, settled))
        inputs, scalars = sources.values()
        self._inputs = [x.buffer(self._device) if isinstance(x, Weight) else x for x in inputs]
        self._from_state = [(i, x) for i, x in enumerate(inputs) if isinstance(x, int)]
        self._generators = list(scalars)
        frozen = frozenset(itertools.compress(itertools.count(), (isinstance(x, Weight) for x in inputs)))
        used = {x for node in with_bodies(results) for n in node.shape + node.sizes for x in sizes.leaves(n)}
        order = tuple(symbol for symbol in symbols.values if symbol in used)
        return Computation(tuple(inputs.values()), results, order, tuple(scalars.values()), frozen)

    def _plan(self, variants: Variants, values: Values) -> Plan:
        return variants.plan(tuple([values[symbol] for symbol in variants.computation.symbols]))

    def run(self, state: list[Any], values: Values) -> list[list[Any]]:
        outputs: list[Buffer] = []
        if self._variants:
            plan, inputs = self._plan(self._variants, values), self._inputs.copy()
            for i, position in self._from_state:
                inputs[i] = on_device(state[position], self._device)
            if plan.program not in self._prepared:
                self._prepared[plan.program] = plan.prepare(inputs)
            keys = [generator.getrandbits(64) for generator in self._generators]
            outputs = plan.run(inputs, self._prepared[plan.program], keys, self._device.queue)
        places = state, outputs, self._constants

        def find(source: Any) -> Any:
            if isinstance(source, tuple):
                return places[source[0]][source[1]]
            return None if source is None else [find(x) for x in source]

        return [[find(source) for source in part] for part in self._sources]
