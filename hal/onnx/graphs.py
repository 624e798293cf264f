"""A model's graphs, with every name resolved and every attribute a Python value."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from hal.base.dtypes import DType
from hal.graph.node import Node


class Declared(NamedTuple):
    """The type that a model gives for an input or an output. What it leaves open is None."""

    dtype: DType | None = None
    shape: tuple[int | str | None, ...] | None = None  # a string is the name of a dynamic axis
    is_sequence: bool = False
    is_optional: bool = False


@dataclass(eq=False)
class Name:
    """One value. Two scopes may use the same text for different ones."""

    text: str
    constant: Node | None = None
    widened_from: str | None = None  # the type of a constant whose integers are narrower than a byte


@dataclass(eq=False)
class Op:
    type: str
    version: int  # the opset that last changed this operator
    name: str
    inputs: Sequence[Name | None]
    outputs: Sequence[Name | None]
    attributes: dict[str, Any] = field(default_factory=dict)
    # Where ONNX defines the operator by others: those, given its operands.
    expand: Callable[[Sequence[Any]], list[Op]] | None = None

    def __str__(self) -> str:
        known_as = self.name or next((name.text for name in self.outputs if name), "")
        return f"{self.type} node {known_as!r}"

    @cached_property
    def needs(self) -> list[Name]:
        """Its inputs, and what its subgraphs take from outside."""
        graphs = [x for x in self.attributes.values() if isinstance(x, Graph)]
        return [*filter(None, self.inputs), *(name for graph in graphs for name in graph.captured)]


def aliases(names: Sequence[Name | None], values: Sequence[Name | None]) -> list[Op]:
    return [Op("Identity", 1, "", [value], [name]) for name, value in zip(names, values) if name]


@dataclass(eq=False)
class Graph:
    inputs: dict[Name, Declared]
    outputs: list[Name]
    output_types: list[Declared]
    ops: list[Op]  # each after those that it needs
    captured: list[Name]
