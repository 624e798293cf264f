"""A run of operators on one device, which becomes one hal computation."""

import functools
import operator
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from hal.aten import Call, Spec, lower
from hal.aten.layouts import Layout, in_memory_order, read, stored, written
from hal.aten.movement import converted
from hal.aten.operands import Number, dtype_of, neg, not_, relabelled
from hal.base import dtypes, sizes
from hal.base.dtypes import DType
from hal.base.sizes import Poly, Symbol
from hal.dynamo.symbols import SYMBOLIC, Symbols
from hal.graph import ops
from hal.graph.computation import Computation
from hal.graph.node import Node, ordered, rewrite
from hal.layers import random
from hal.layers.arithmetic import either
from hal.layers.complex_parts import conjugated

aten = torch.ops.aten
KEY = "new_key()"  # in generated code

_KINDS = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}


def is_view(node: fx.Node) -> bool:
    if node.target is operator.getitem:
        return is_view(operand(node))
    return getattr(node.target, "is_view", False) or node.target is aten._unsafe_view.default


def operand(node: fx.Node) -> fx.Node:
    assert isinstance(node.args[0], fx.Node)
    return node.args[0]


def base_of(node: fx.Node) -> fx.Node:
    """What a view is a view of."""
    return base_of(operand(node)) if is_view(node) else node


def _storage(node: fx.Node) -> int:
    return int(node.meta["val"].untyped_storage()._cdata)


class Result(NamedTuple):
    """A tensor that a run makes."""

    layout: Layout
    dtype: torch.dtype


class Check(NamedTuple):
    """What to raise if a run's flag is false."""

    error: type[Exception]
    message: str


class Finished(NamedTuple):
    """The outputs are the results, which end with the checks' flags, and then the inputs' new values."""

    computation: Computation
    inputs: list[fx.Node]
    scalars: list[str | fx.Node]  # Python expressions, or 0-d tensors on the host
    results: list[Result]
    checks: list[Check]


class Segment:
    def __init__(self, device: torch.device, symbols: Symbols, redone: set[fx.Node]) -> None:
        """`redone` are the views that any segment makes for itself, from their bases."""
        self.device, self._symbols, self._redone = device, symbols, redone
        self.own: dict[fx.Node, None] = {}
        self._values: dict[fx.Node, Any] = {}
        self._memory: dict[fx.Node, Node] = {}
        self._sharers: dict[int, list[fx.Node]] = defaultdict(list)  # the inputs in each storage
        self._scalars: dict[tuple[str | fx.Node, DType], Node] = {}
        self._writes: dict[fx.Node, Node] = {}
        self._flags: list[tuple[Node, Check]] = []
        self._draws = 0

    def add(self, node: fx.Node) -> None:
        """Raises one of `DECLINED`, and changes nothing that matters, if hal can't run the node."""
        if node.target is aten.copy_.default:
            self._write(*node.args[:2])
        elif node.target in (aten._assert_async.msg, aten._assert_async.default):
            flag = ops.reshape(ops.cast(self.value(operand(node)), dtypes.bool_), ())
            self._flags.append((flag, Check(RuntimeError, str((*node.args, "an assertion failed")[1]))))
        else:
            self._values[node] = self._lowered(node)
        self.own[node] = None

    def value(self, node: fx.Node) -> Any:
        if node not in self._values:
            self._values[node] = self._lowered(node) if node in self._redone else self._input(node)
        return self._values[node]

    def _input(self, node: fx.Node) -> Node:
        example = node.meta["val"]
        if type(example) not in (torch.Tensor, torch.nn.Parameter, torch._subclasses.FakeTensor):
            raise NotImplementedError(f"hal can't take a {type(example).__name__}")
        dtype = dtype_of(example.dtype)
        if example.device != self.device:
            if example.ndim or example.device.type != "cpu" or dtype in dtypes.COMPLEX:
                raise NotImplementedError("its tensors are on several devices")
            return self._scalar(node, dtype)
        layout = self._symbols.layout(example)
        self._memory[node] = Node("input", (), layout.memory_shape, dtype)
        self._sharers[_storage(node)].append(node)
        value = read(self._memory[node], layout)
        value = conjugated(value) if example.is_conj() else value
        return neg(value) if example.is_neg() else value

    def _scalar(self, source: str | fx.Node, dtype: DType) -> Node:
        return self._scalars.setdefault((source, dtype), Node("scalar", (), (), dtype))

    def _key(self) -> Node:
        self._draws += 1
        return random.derive(self._scalar(KEY, dtypes.uint64), self._draws)

    def _argument(self, given: Any, takes_numbers: bool) -> Any:
        if isinstance(given, (list, tuple)):
            return [self._argument(x, takes_numbers) for x in given]
        if not isinstance(given, fx.Node):
            return given
        example = given.meta.get("val")
        if isinstance(example, (int, float)):
            return example
        if not isinstance(example, SYMBOLIC):
            return self.value(given)
        kind = _KINDS[type(example)]
        if not example.node.expr.free_symbols:
            return kind(example.node.expr)
        if kind is int and not takes_numbers:
            return self._symbols.size(example)
        if kind is bool and not takes_numbers:
            raise NotImplementedError("an option must not vary between calls")
        return Number(kind, functools.partial(self._scalar, self._symbols.source(example)))

    def _spec(self, example: torch.Tensor | None) -> Spec | None:
        return None if example is None else Spec(self._symbols.layout(example).shape, dtype_of(example.dtype))

    def _lowered(self, node: fx.Node) -> Any:
        if node.target is operator.getitem:
            return self.value(operand(node))[node.args[1]]
        example, args = node.meta["val"], node.args
        several = isinstance(example, (list, tuple))
        call = Call([self._spec(x) for x in (example if several else [example])], self._key)
        if node.target is aten.as_strided.default:
            args = self._in_memory(node, *args[:3])
        elif node.target is aten.as_strided_scatter.default:
            if not self._is_whole(operand(node)) or not operand(node).meta["val"].is_contiguous():
                raise NotImplementedError("its operand is not all of its memory, in order")
            args = (*args[:4], (*args, None)[4] or 0)
        nodes = lower(node.target, args, node.kwargs, call, self._argument)
        return nodes if several else nodes[0]

    def _is_whole(self, node: fx.Node) -> bool:
        example = node.meta["val"]
        layout = self._symbols.layout(example)
        nbytes = self._symbols.size(example.untyped_storage().nbytes())
        return layout.is_dense and nbytes == layout.span * example.itemsize

    def _in_memory(self, node: fx.Node, x: Any, shape: Any, strides: Any) -> tuple[Any, ...]:
        base, example = base_of(x), node.meta["val"]
        if not self._is_whole(base) or base.meta["val"].dtype != example.dtype or example.is_conj():
            raise NotImplementedError("it may reach memory outside its operand")
        memory = in_memory_order(self.value(base), self._symbols.layout(base.meta["val"]))
        return memory, shape, strides, self._symbols.size(example.storage_offset())

    def _write(self, target: Any, source: Any) -> None:
        value, old = self.value(source), self.value(target)
        example = target.meta["val"]
        if target not in self._memory or example.is_conj() or example.is_neg():
            raise NotImplementedError("it writes to something other than a plain input")
        targets = [target, *([base_of(source)] if base_of(source) in self._writes else [])]
        if any(self._may_overlap(x, other) for x in targets for other in self._aliases(x)):
            raise NotImplementedError("it writes to memory that another input may lie in")
        value = ops.broadcast(relabelled(converted(value, old.dtype), old.shape), old.shape)
        memory = self._memory[target]
        self._writes[target] = ops.reshape(
            written(memory, self._symbols.layout(example), value), memory.shape
        )

    def _aliases(self, node: fx.Node) -> list[fx.Node]:
        return [other for other in self._sharers[_storage(node)] if other is not node]

    def _may_overlap(self, *inputs: fx.Node) -> bool:
        """AOTAutograd merges arguments that have an element in common, but not those that interleave."""
        return not all(x.op == "placeholder" and self._symbols.layout(x.meta["val"]).is_dense for x in inputs)

    def finish(
        self, wanted: Sequence[fx.Node], extra: Sequence[Node], is_frozen: Callable[[fx.Node], bool]
    ) -> Finished:
        """`extra` are 0-d integers, which follow the wanted results."""
        results = [Result(self._symbols.layout(x.meta["val"]), x.meta["val"].dtype) for x in wanted]
        memories = [stored(self._values[x], result.layout) for x, result in zip(wanted, results)]
        results += [Result(Layout((), ()), torch.int64)] * len(extra)
        first = [*memories, *extra, *(flag for flag, _ in self._flags)]
        checks = [check for _, check in self._flags]
        used = ordered([*first, *self._writes.values(), *(self._memory[x] for x in self._writes)])
        if bad := [node.inputs[1] for node in used if node.op == "check"]:
            first.append(not_(functools.reduce(either, bad)))
            checks.append(Check(IndexError, "an index is out of range"))
        results += [Result(Layout((), ()), torch.bool)] * len(checks)
        present = set(used)
        inputs = {x: memory for x, memory in self._memory.items() if memory in present}
        scalars = {key: scalar for key, scalar in self._scalars.items() if scalar in present}
        for leaves in (inputs.values(), scalars.values()):
            for position, leaf in enumerate(leaves):
                leaf.attr = position
        symbols = _symbols_in(used) | {
            x for r in results for n in r.layout.shape + r.layout.strides for x in sizes.leaves(n)
        }
        computation = Computation(
            tuple(inputs.values()),
            tuple(rewrite([*first, *self._writes.values()], _unchecked)),
            tuple(symbol for symbol in self._symbols.sources if symbol in symbols),
            tuple(scalars.values()),
            frozenset(i for i, x in enumerate(inputs) if is_frozen(x) and x not in self._writes),
            {i: inputs[x].attr for i, x in enumerate(self._writes, len(first))},
            growing=_growing(used),
        )
        return Finished(computation, list(inputs), [source for source, _ in scalars], results, checks)


def _unchecked(node: Node, inputs: list[Node]) -> Node:
    return inputs[0] if node.op == "check" else node.on(inputs) if inputs else node


def _symbols_in(nodes: Sequence[Node], shapes_only: bool = False) -> set[Any]:
    found = (n for node in nodes for n in (node.shape if shapes_only else node.shape + node.sizes))
    return {symbol for n in found for symbol in sizes.leaves(n)}


def _growing(nodes: Sequence[Node]) -> frozenset[Symbol]:
    """Positions, and all the sizes of a graph that appends a few elements to a cache."""
    lengths = (
        [isinstance(x.shape[node.attr], Poly) for x in node.inputs] for node in nodes if node.op == "concat"
    )
    appends = [True, False] in lengths
    return frozenset(_symbols_in(nodes) - (set() if appends else _symbols_in(nodes, shapes_only=True)))
