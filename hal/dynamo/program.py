"""Splits a graph of operators into segments, and generates the Python that runs them and all between them."""

import itertools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from hal.aten import DECLINED, count_fallback
from hal.aten.indexing import count_nonzero
from hal.aten.sources import new_key
from hal.base import dtypes
from hal.dynamo.runners import runner
from hal.dynamo.segment import Segment, base_of, is_view, operand
from hal.dynamo.symbols import SYMBOLIC, Symbols
from hal.graph.node import Node
from hal.runtime.device import Device

aten = torch.ops.aten

_PROVEN = (aten._assert_tensor_metadata.default, aten.sym_constrain_range_for_size.default)


class Options(NamedTuple):
    device: Device | None
    weights: frozenset[int]  # the positions of the inputs that are parameters and buffers
    freeze: bool
    backward: bool


def compile_graph(module: fx.GraphModule, options: Options) -> Callable[[list[Any]], Any]:
    """A function of one list of arguments, which it empties."""
    program = _Program(module, options)
    exec("\n  ".join(["def run(args):", *program.lines]), program.values)
    run: Any = program.values.pop("run")
    run._boxed_call = True
    return run  # type: ignore[no-any-return]


def _example(node: fx.Node) -> Any:
    return node.meta.get("val")


def _tensors(example: Any) -> list[torch.Tensor]:
    return [
        x
        for x in (example if isinstance(example, (list, tuple)) else [example])
        if isinstance(x, torch.Tensor)
    ]


def _guests(graph: fx.Graph) -> dict[fx.Node, torch.device]:
    """The 0-d tensors of the host that only one other device reads. It computes them, in its own segment."""
    guests: dict[fx.Node, torch.device] = {}
    for node in reversed(graph.nodes):
        tensors = [x for each in (node, *node.all_input_nodes) for x in _tensors(_example(each))]
        if all(x.device.type == "cpu" and not x.ndim for x in tensors) and not node.is_impure():
            readers = {guests.get(user) or getattr(_example(user), "device", None) for user in node.users}
            if len(readers) == 1 and (device := readers.pop()) is not None and device.type != "cpu":
                guests[node] = device
    return guests


def _with_strides(tensor: torch.Tensor, strides: tuple[int, ...]) -> torch.Tensor:
    """PyTorch's kernels, and hooks on saved tensors, don't always give the strides that tracing foresaw."""
    found = tensor.stride()
    if found == strides or all(a == b or n < 2 for a, b, n in zip(found, strides, tensor.shape)):
        return tensor
    distinct = tensor[tuple(slice(None if stride else 1) for stride in strides)]
    return tensor.new_empty_strided(distinct.shape, strides).copy_(distinct).expand(tensor.shape)


class _Program:
    """Values reach the generated text only as names, so nothing of a user's is ever code."""

    def __init__(self, module: fx.GraphModule, options: Options) -> None:
        self.lines: list[str] = []
        self.values: dict[str, Any] = {"math": math, "torch": torch, "new_key": new_key}
        self._module, self._options, self._symbols = module, options, Symbols()
        self._fresh = (f"v{i}" for i in itertools.count())
        self._names: dict[fx.Node, str] = {}
        self._redone: set[fx.Node] = set()
        self._segment: Segment | None = None
        self._guests = _guests(module.graph)
        inputs = module.graph.find_nodes(op="placeholder")
        self._weights = {inputs[i] for i in options.weights}
        self.lines.append(f"{self._new(inputs)} = args; args.clear()")
        for node in sorted(inputs, key=lambda x: isinstance(_example(x), torch.Tensor)):
            self.lines += self._symbols.bind(self._names[node], _example(node))
        for node in inputs if options.backward else ():  # no guard has looked at them
            self._conform(node)
        for node in module.graph.nodes:
            if node.op == "get_attr":
                self._constant(node)
            elif node.op == "call_function" and node.target not in _PROVEN:
                self._operator(node)
            elif node.op == "output":
                self._close()
                self.lines.append(f"return {self._source(node.args[0])}")

    def _new(self, nodes: Sequence[fx.Node]) -> str:
        self._names.update(zip(nodes, self._fresh))
        return f"[{', '.join(self._names[node] for node in nodes)}]"

    def _name(self, value: Any) -> str:
        name = next(self._fresh)
        self.values[name] = value
        return name

    def _constant(self, node: fx.Node) -> None:
        value = operator.attrgetter(str(node.target))(self._module)
        self._names[node] = self._name(value)
        if isinstance(value, torch.Tensor):
            node.meta["val"] = value
            self._weights.add(node)

    def _is_formula(self, node: fx.Node) -> bool:
        """Whether it is a number that follows from the symbols."""
        example = _example(node)
        return isinstance(example, (*SYMBOLIC, int)) and self._symbols.knows(example)

    def _source(self, given: Any) -> str:
        """A Python expression for an argument. A view that is needed outside a segment is made now."""
        if isinstance(given, (list, tuple)):
            items = "".join(f"{self._source(x)}, " for x in given)
            return f"[{items}]" if isinstance(given, list) else f"({items})"
        if not isinstance(given, fx.Node):
            return self._name(given)
        if given not in self._names:
            if self._is_formula(given):
                return self._symbols.source(given.meta["val"])
            self._in_torch(given)
        return self._names[given]

    def _in_torch(self, node: fx.Node) -> None:
        keywords = (f"**{{{self._name(key)}: {self._source(x)}}}" for key, x in node.kwargs.items())
        call = f"{self._name(node.target)}({', '.join([*map(self._source, node.args), *keywords])})"
        self._names[node] = next(self._fresh)
        self.lines.append(f"{self._names[node]} = {call}")

    def _operator(self, node: fx.Node) -> None:
        example = _example(node)
        if self._is_formula(node):
            return
        if node.target is operator.getitem and operand(node) in self._names:
            return self._outside(node, None)
        if node.target is operator.getitem and example is None:
            self._names[node] = "None"
            return
        if isinstance(node.target, torch._ops.HigherOrderOperator):
            return self._outside(node, "it has no lowering")
        tensors = _tensors(example) or [x for a in node.all_input_nodes for x in _tensors(_example(a))]
        if not tensors or tensors[0].device.type == "hal" or node.target is aten._local_scalar_dense.default:
            return self._outside(node, None)
        try:
            if node.target is aten.nonzero.default:
                self._count(node)
            self._open(self._guests.get(node, tensors[0].device)).add(node)
        except DECLINED as error:
            moves = node.target is aten._to_copy.default and _example(operand(node)).device != example.device
            return self._outside(node, None if moves or is_view(node) else str(error))
        if is_view(node):
            self._redone.add(node)
        elif node.target is aten.copy_.default:
            self._names[node] = self._names[operand(node)]

    def _open(self, device: torch.device) -> Segment:
        if self._segment is None or self._segment.device != device:
            self._close()
            self._segment = Segment(device, self._symbols, self._redone)
        return self._segment

    def _count(self, node: fx.Node) -> None:
        """Waits for the number of rows in the result of `nonzero`."""
        example = node.meta["val"]
        if not self._symbols.knows(example.shape[0]):
            (count,) = self._close([count_nonzero(self._open(example.device).value(operand(node)))])
            self.lines += self._symbols.bind(f"{count}.item()", example.shape[0])

    def _outside(self, node: fx.Node, reason: str | None) -> None:
        """Runs a node in PyTorch. With a reason, that counts as a fallback."""
        own = self._segment.own if self._segment else {}
        if node.is_impure() or any(base_of(x) in own for x in node.all_input_nodes):
            self._close()
        if reason is not None:
            self.lines.append(
                f"{self._name(count_fallback)}({self._name(str(node.target))}, {self._name(reason)})"
            )
        self._in_torch(node)
        self.lines += self._symbols.bind(self._names[node], _example(node))
        if not is_view(node):
            self._conform(node)

    def _conform(self, node: fx.Node) -> None:
        name, example = self._names[node], _example(node)
        is_plain = isinstance(example, torch.Tensor) and example.layout == torch.strided
        if is_plain and example.device.type != "hal" and all(map(self._symbols.knows, example.stride())):
            strides = "".join(f"{self._symbols.source(n)}, " for n in example.stride())
            self.lines.append(f"{name} = {self._name(_with_strides)}({name}, ({strides}))")

    def _readers(self, node: fx.Node) -> Iterator[fx.Node]:
        """The nodes that need its elements, directly or through views."""
        for user in node.users:
            if user in self._redone:
                yield from self._readers(user)
            elif user.target not in _PROVEN and not self._is_formula(user):
                yield user

    def _close(self, extra: Sequence[Node] = ()) -> list[str]:
        """Runs the open segment. Gives the names of `extra`."""
        segment, self._segment = self._segment, None
        if segment is None:
            return []
        wanted = [
            node
            for node in segment.own
            if isinstance(_example(node), torch.Tensor)
            and node not in self._redone
            and node not in self._names
            and any(reader not in segment.own for reader in self._readers(node))
        ]
        finished = segment.finish(wanted, extra, lambda x: self._options.freeze and x in self._weights)
        computation, names = finished.computation, [next(self._fresh) for _ in extra]
        if computation.outputs:
            weights = [x in self._weights for x in finished.inputs]
            run = self._name(runner(finished, segment.device, self._options.device, weights))
            values = "".join(f"{self._symbols.sources[symbol]}, " for symbol in computation.symbols)
            numbers = (x if isinstance(x, str) else f"{self._source(x)}.item()" for x in finished.scalars)
            scalars = "".join(
                f"{self._name(dtypes.to_bits)}({number}, {self._name(scalar.dtype)}), "
                for number, scalar in zip(numbers, computation.scalars)
            )
            call = f"{run}({self._source(tuple(finished.inputs))}, ({values}), ({scalars}))"
            self._new(wanted)
            self.lines.append(f"[{', '.join([*map(self._source, wanted), *names])}] = {call}")
        return names
