"""What a lowering sees of its operator and of the trace."""

from __future__ import annotations

import functools
import itertools
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from hal.base import dtypes
from hal.base.dtypes import DType
from hal.base.sizes import Size
from hal.graph import ops
from hal.graph.node import Node
from hal.onnx.errors import UnsupportedError, without_seed
from hal.onnx.folding import Facts, evaluated
from hal.onnx.graphs import Name, Op
from hal.onnx.symbols import Formula, Symbols
from hal.onnx.values import Traced
from hal.runtime.device import Device


@dataclass
class Session:
    """What all the traces of a model share."""

    device: Device
    seeds: random.Random | None  # None refuses operators that draw random numbers
    generators: dict[Name | None, random.Random] = field(default_factory=dict)


class Inline(NamedTuple):
    """What a lowering gives to have other operators take its place."""

    ops: list[Op]


class Pause(Exception):
    """The trace can't go on until the device has run. It ends a stage, and the lowering starts again.

    The host then calls `function` on the arguments. Without one, it reads their elements.
    """

    def __init__(
        self, key: Any, function: Callable[..., Sequence[Any]] | None, arguments: Sequence[Traced]
    ) -> None:
        self.key, self.function, self.arguments = key, function, arguments


class Site:
    def __init__(
        self, op: Op, session: Session, symbols: Symbols, facts: Facts, known: dict[Any, Any]
    ) -> None:
        self.op, self.session, self.symbols, self.facts = op, session, symbols, facts
        self.type, self.version = op.type, op.version
        self._known, self._questions = known, itertools.count()

    def __getitem__(self, attribute: str) -> Any:
        """An attribute, its default, or None."""
        return self.op.attributes.get(attribute)

    def choice(self, attribute: str, *allowed: str) -> str:
        """A string attribute, which is the first of `allowed` in opsets that lack it."""
        value: str = self.op.attributes.get(attribute, allowed[0])
        if value not in allowed:
            raise ValueError(f"its {attribute} must be one of {', '.join(allowed)}, not {value!r}")
        return value

    @property
    def widest_float(self) -> DType:
        return dtypes.float64 if "float64" in self.session.device.info.dtypes else dtypes.float32

    def wants(self, output: int) -> bool:
        return output < len(self.op.outputs) and self.op.outputs[output] is not None

    def defined(self, operands: Sequence[Traced]) -> Inline:
        """The operators by which the standard defines this one."""
        assert self.op.expand is not None
        return Inline(self.op.expand(operands))

    def lookup(self, name: Name | None) -> Traced:
        return None if name is None else self._known.get(name, name.constant)

    def sizes(self, node: Node) -> list[Size]:
        """The elements of an integer or bool node. Those that are data are read from the device."""
        if node.dtype not in dtypes.INTEGERS and node.dtype != dtypes.bool_:
            raise TypeError(f"expected integers, not {node.dtype}")
        key = self.op, next(self._questions)
        node = self._known.get(key, node)
        node = self.symbols.fit(node, [self.symbols.fixed(n) for n in node.shape])
        if (value := self.facts.value(node)) is not None:
            return list(value.flat)
        if (key, "read") in self._known:  # too many for `Facts`
            return list(self._known[key, "read"])
        if not self.facts.is_data(node) and (numbers := evaluated(node, self.symbols.values)) is not None:
            pattern = tuple(map(self.symbols.new, numbers))
            self.symbols.checks[Formula(functools.partial(evaluated, node), pattern)] = None
            return list(pattern)
        self._known[key] = node
        raise Pause(key, None, self.facts.pieces([node], lambda x: self.facts.value(x) is None))

    def size(self, node: Node) -> Size:
        values = self.sizes(node)
        if len(values) != 1:
            raise ValueError(f"expected one number, not {len(values)}")
        return values[0]

    def integer(self, node: Node) -> int:
        return self.symbols.fixed(self.size(node))

    def listed(self, node: Node | None, attribute: str) -> list[Size] | None:
        """Sizes that are an input in some opsets, and an attribute in earlier ones."""
        return self[attribute] if node is None else self.sizes(node)

    def integers(self, node: Node | None, attribute: str) -> list[int] | None:
        values = self.listed(node, attribute)
        return None if values is None else list(map(self.symbols.fixed, values))

    def number(self, node: Node) -> Any:
        """The value of a node that is one known number, or else None."""
        value = self.facts.value(node)
        return value.item() if value is not None and value.size == 1 else None

    def on_host(self, function: Callable[..., Sequence[Any]], *arguments: Traced) -> list[Any]:
        """The results of a function that each run calls with the arguments' tensors and lists."""
        key = self.op, next(self._questions)
        if key not in self._known:
            raise Pause(key, function, arguments)
        return list(self._known[key])

    def random_key(self) -> Node:
        """A key for `hal.layers.random` that is new in each run."""
        seeds, generators = self.session.seeds, self.session.generators
        if seeds is None:
            raise UnsupportedError([without_seed(self.type)])
        if (name := self.op.outputs[0]) not in generators:
            generators[name] = random.Random(seeds.getrandbits(64) if self["seed"] is None else self["seed"])
        return Node("scalar", (), (), dtypes.uint64, generators[name])

    def scalar(self, node: Node) -> Node:
        """A node of one element, without its axes."""
        return self.symbols.reshape(node, ())

    def elementwise(self, name: str, *nodes: Node) -> Node:
        return ops.elementwise(name, *self.symbols.broadcastable(*nodes))
