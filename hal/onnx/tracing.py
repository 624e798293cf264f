"""Lowers a graph's operators, from one point where the host must look at a result to the next."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from hal.base.counters import counters
from hal.base.sizes import Poly, Shape, Size, Symbol
from hal.graph.node import Node
from hal.onnx.folding import Facts, ancestors, as_node, is_small
from hal.onnx.graphs import Name, Op
from hal.onnx.site import Inline, Pause, Session, Site
from hal.onnx.stages import Stage
from hal.onnx.symbols import Symbols
from hal.onnx.table import LOWERINGS
from hal.onnx.values import Held


class Point(NamedTuple):
    """Where a trace starts, or goes on. Each run that fails the earlier ones' guards takes it up anew."""

    todo: Sequence[Op]  # the next one last
    outputs: Sequence[Name]
    known: dict[Any, Any]  # the value of each name, and the answers to the next operator's questions
    kept: Sequence[Node | Held]  # what the run's state holds
    same: dict[Symbol, Size]
    awaited: Sequence[Name] | Pause  # the graph's inputs, or what was asked of the host


def _leaves(values: Iterable[Any]) -> Iterator[Node | Held]:
    for value in values:
        if isinstance(value, (list, tuple)):
            yield from _leaves(value)
        elif isinstance(value, (Node, Held)):
            yield value


def _replaced(value: Any, new: dict[Any, Any]) -> Any:
    if isinstance(value, (list, tuple)):
        return [_replaced(x, new) for x in value]
    return new.get(value, value) if isinstance(value, (Node, Held)) else value


class Tracer:
    """Takes up a trace with what has arrived: each tensor's dtype, and its shape or its elements."""

    def __init__(
        self, point: Point, session: Session, symbols: Symbols, arrived: Sequence[tuple[Any, Shape]]
    ) -> None:
        counters.traces += 1
        self._point, self._session, self._symbols, self._facts = point, session, symbols, Facts(symbols)
        self._todo = list(point.todo)
        new: dict[Any, Any] = {
            x: Held(i) if isinstance(x, Held) else Node("input", (), x.shape, x.dtype, i)
            for i, x in enumerate(point.kept)
        }
        awaited, answers = point.awaited, dict[Any, Any]()
        if isinstance(awaited, Pause) and awaited.function is None:
            for node, (dtype, elements) in zip(awaited.arguments, arrived):
                assert isinstance(node, Node)
                if is_small(node):
                    new[node] = as_node(
                        np.array(elements, object).reshape(symbols.described(node.shape)), dtype
                    )
                else:
                    answers[awaited.key, "read"] = elements
        else:
            values = [
                None if kind is None else Held(i) if kind is list else Node("input", (), shape, kind, i)
                for i, (kind, shape) in enumerate(arrived, len(point.kept))
            ]
            answers = {awaited.key: values} if isinstance(awaited, Pause) else dict(zip(awaited, values))
        roots = [x for x in _leaves(point.known.values()) if isinstance(x, Node)]
        for node in ancestors(roots, new.__contains__):
            new[node] = node.on([new[x] for x in node.inputs]) if node.inputs else node
        self._known = {key: _replaced(value, new) for key, value in point.known.items()} | answers

    def run(self) -> tuple[Stage, Point | None]:
        while self._todo:
            op = self._todo[-1]
            try:
                results = self._lowered(op)
            except Pause as pause:
                return self._paused(op, pause.with_traceback(None))
            self._todo.pop()
            if isinstance(results, Inline):
                self._todo += reversed(results.ops)
                continue
            results = results if isinstance(results, tuple) else (results,)
            if any(op.outputs[len(results) :]):
                raise ValueError(f"{op}: it has {len(op.outputs)} outputs, but gives {len(results)}")
            for name, value in zip(op.outputs, results):
                if name:
                    self._known[name] = self._facts.folded(value) if isinstance(value, Node) else value
        outputs = [self._known.get(name, name.constant) for name in self._point.outputs]
        return Stage(self._session.device, self._symbols, self._facts, outputs, []), None

    def _lowered(self, op: Op) -> Any:
        """A lowering that can't see that sizes agree is tried again, with more and more of them settled."""
        operands: list[Any] = [name and self._known.get(name, name.constant) for name in op.inputs]
        attempts: list[Callable[[list[Any]], list[Any]]] = [self._fixed, self._matched]
        while True:
            try:
                site = Site(op, self._session, self._symbols, self._facts, self._known)
                return LOWERINGS[op.type](site, *operands) if op.type in LOWERINGS else site.defined(operands)
            except (ValueError, TypeError, IndexError, AttributeError, ArithmeticError) as error:
                nodes = [x for x in operands if isinstance(x, Node)]
                if not attempts or not any(isinstance(n, Poly) for x in nodes for n in x.shape):
                    kind = next(
                        (k for k in (ValueError, IndexError, TypeError) if isinstance(error, k)), ValueError
                    )
                    given = ", ".join(f"{x.dtype}{list(self._symbols.described(x.shape))}" for x in nodes)
                    raise kind(f"{op}, given {given or 'no tensors'}: {error}") from error
                operands = attempts.pop()(operands)

    def _matched(self, operands: list[Any]) -> list[Any]:
        """The operands, with the sizes that are equal in this run spelled alike."""
        s = self._symbols
        extents = [n for x in operands if isinstance(x, Node) for n in x.shape]
        spelling = {s.value(n): n for n in (*extents, 0, 1, *(n for n in extents if isinstance(n, int)))}
        return [
            s.fit(x, [spelling[s.value(n)] for n in x.shape]) if isinstance(x, Node) else x for x in operands
        ]

    def _fixed(self, operands: list[Any]) -> list[Any]:
        s = self._symbols
        return [s.fit(x, s.described(x.shape)) if isinstance(x, Node) else x for x in operands]

    def _paused(self, op: Op, pause: Pause) -> tuple[Stage, Point]:
        needed = {*self._point.outputs, *(name for later in self._todo for name in later.needs)}
        known = {key: x for key, x in self._known.items() if key in needed or _asker(key) is op}
        leaves = list(dict.fromkeys(_leaves(known.values())))
        kept: list[Node | Held] = [x for x in leaves if isinstance(x, Held)]
        kept += self._facts.pieces([x for x in leaves if isinstance(x, Node)], self._facts.is_data)
        stage = Stage(self._session.device, self._symbols, self._facts, pause.arguments, kept)
        return stage, Point(self._todo, self._point.outputs, known, kept, self._symbols.same, pause)


def _asker(key: Any) -> Any:
    return _asker(key[0]) if isinstance(key, tuple) else key
