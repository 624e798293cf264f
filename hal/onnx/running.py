"""Runs a graph: a tree of stages, which grows where a run fits none that was traced before."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from hal.base.locks import fork_safe_lock
from hal.base.sizes import Size
from hal.onnx.graphs import Graph, Name
from hal.onnx.site import Pause, Session
from hal.onnx.stages import Stage
from hal.onnx.symbols import Symbols, Values, bind
from hal.onnx.tracing import Point, Tracer
from hal.onnx.values import Traced, on_host

# For each value: its dtype and its shape or elements. A sequence is (list, ()), and a gap (None, ()).
Arrived: TypeAlias = tuple[tuple[Any, tuple[int, ...]], ...]

_MOST_BRANCHES = 64  # of one fork; the oldest is dropped
_MOST_REMEMBERED = 1024
_lock = fork_safe_lock()


class _Branch(NamedTuple):
    kinds: list[tuple[Any, int]]
    pattern: list[Size]
    stage: Stage
    then: _Fork | None


class _History:
    """The sizes that have arrived at one place of a graph, by (value, axis), along whatever branches."""

    def __init__(self, labels: Mapping[tuple[int, int], Any] | None = None) -> None:
        self.first: dict[tuple[int, int], int] = {}
        self.labels = dict(labels or {})  # of those that vary; equal sizes of one label share a symbol


class _Fork:
    """Where values arrive from the host, and decide which stage comes next."""

    def __init__(self, point: Point, session: Session, histories: defaultdict[Any, _History]) -> None:
        self._point, self._session, self._histories = point, session, histories
        self._seen = histories[point.awaited.key if isinstance(point.awaited, Pause) else None]
        self.function = point.awaited.function if isinstance(point.awaited, Pause) else None
        self._reads = isinstance(point.awaited, Pause) and self.function is None
        self._branches: list[_Branch] = []
        self._chosen: dict[Any, tuple[_Branch, Values]] = {}

    def choose(self, arrived: Arrived, values: Values) -> tuple[_Branch, Values]:
        """The branch for this run, and the values of the symbols up to its end."""
        key = arrived, *values.values()
        if (found := self._chosen.get(key)) is None:
            with _lock:
                if len(self._chosen) >= _MOST_REMEMBERED:
                    self._chosen = {}
                found = self._chosen[key] = self._fitting(arrived, values) or self._traced(arrived, values)
        return found

    def _fitting(self, arrived: Arrived, given: Values) -> tuple[_Branch, Values] | None:
        kinds, numbers = _kinds(arrived), [n for _, part in arrived for n in part]
        for branch in self._branches:
            values = dict(given)
            fits = branch.kinds == kinds and bind(branch.pattern, numbers, values)
            if fits and all(check.holds(values) for check in branch.stage.checks):
                return branch, values
        return None

    def _traced(self, arrived: Arrived, values: Values) -> tuple[_Branch, Values]:
        symbols, shared = Symbols(values, self._point.same), dict[Any, Size]()

        def size(place: tuple[int, int], n: int) -> Size:
            if self._reads or self._seen.first.setdefault(place, n) != n:
                self._seen.labels.setdefault(place, place)
            if place not in self._seen.labels:
                return n
            if (key := (self._seen.labels[place], n)) not in shared:
                shared[key] = symbols.new(n)
            return shared[key]

        parts = [
            (kind, tuple(size((i, j), n) for j, n in enumerate(part)))
            for i, (kind, part) in enumerate(arrived)
        ]
        stage, point = Tracer(self._point, self._session, symbols, parts).run()
        pattern = [n for _, part in parts for n in part]
        branch = _Branch(
            _kinds(arrived), pattern, stage, point and _Fork(point, self._session, self._histories)
        )
        if len(self._branches) == _MOST_BRANCHES:
            self._branches, self._chosen = self._branches[1:], {}
        self._branches.append(branch)
        return branch, symbols.values


def _kinds(arrived: Arrived) -> list[tuple[Any, int]]:
    return [(None if kind is None else str(kind), len(part)) for kind, part in arrived]


def _described(values: Sequence[Any]) -> Arrived:
    return tuple(
        [(None, ()) if x is None else (list, ()) if type(x) is list else (x.dtype, x.shape) for x in values]
    )


class Runner:
    """A graph as a function of tensors and sequences, which leaves its results on the device."""

    def __init__(
        self,
        graph: Graph,
        session: Session,
        inputs: Sequence[Name],
        constants: Mapping[Name, Traced],
        labels: Mapping[tuple[int, int], Any],
    ) -> None:
        start = Point(graph.ops[::-1], graph.outputs, dict(constants), [], {}, inputs)
        self._entry = _Fork(start, session, defaultdict(_History, {None: _History(labels)}))

    def __call__(self, *arguments: Any) -> list[Any]:
        fork, state, arrived, values = self._entry, list(arguments), _described(arguments), Values()
        while True:
            branch, values = fork.choose(arrived, values)
            results, state = branch.stage.run(state, values)
            if branch.then is None:
                return results
            fork = branch.then
            if fork.function is None:
                arrived = tuple([(x.dtype, tuple(on_host(x).ravel().tolist())) for x in results])
            else:
                results = list(fork.function(*results))
                state, arrived = state + results, _described(results)
