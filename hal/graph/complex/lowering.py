"""Rewrites each node that takes or gives complex values."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from hal.base import dtypes, sizes
from hal.base.dtypes import COMPLEX
from hal.base.sizes import Shape
from hal.graph import ops
from hal.graph.complex.functions import FUNCTIONS
from hal.graph.complex.numbers import Complex, Real
from hal.graph.complex.products import products
from hal.graph.node import Node, ordered

# These work on memory, where the parts are interleaved, so that they can work in place.
_IN_MEMORY = frozenset({"input", "empty", "result", "assign", "scatter"})
# These treat both parts alike, and take them interleaved if that is how they come.
_EITHER_WAY = frozenset(
    ["reshape", "slice", "strided", "gather", "concat", "reduce", "scan", "add", "sub", "neg", "rint", "cast"]
)
_FEW = 8  # rows or columns, up to which a product is more like a few of a matrix and a vector


class _Value:
    """A complex node's value: as two real `parts`, or `interleaved` along a last axis. One form is given, and
    the other is made if something needs it. It is `paired` if an interleaved form costs no more to read."""

    def __init__(self, shape: Shape, given: Node | Sequence[Node], paired: Node | None = None) -> None:
        self._shape, self._given = shape, given
        self.is_interleaved = isinstance(given, Node)
        self.paired = given if isinstance(given, Node) else paired

    @cached_property
    def parts(self) -> list[Node]:
        given, shape = self._given, self._shape
        if not isinstance(given, Node):
            return [ops.broadcast(part, shape) for part in given]
        return [ops.reshape(ops.slice(given, (0,) * len(shape) + (i,), (*shape, 1)), shape) for i in (0, 1)]

    @cached_property
    def interleaved(self) -> Node:
        if isinstance(self._given, Node):
            return self._given
        return ops.concat([_with_last_axis(part) for part in self.parts], -1)


def lower_complex(outputs: Sequence[Node]) -> list[Node]:
    """An equal graph with no complex node. A complex input or output becomes real, with a last axis of 2."""
    nodes = ordered(outputs)
    if all(node.dtype.kind != "c" for node in nodes):
        return list(outputs)
    new: dict[Node, Node | _Value] = {}
    for node in nodes:
        inputs = [new[x] for x in node.inputs]
        if node.dtype in COMPLEX:
            new[node] = _Value(node.shape, _complex_result(node, inputs), _paired(node, new))
        elif node.op != "call" and any(isinstance(x, _Value) for x in inputs):
            new[node] = ops.broadcast(_real_result(node, inputs), node.shape)
        else:
            new[node] = node.on([_interleaved(x) for x in inputs])
    return [_interleaved(new[node]) for node in outputs]


def _paired(node: Node, new: Mapping[Node, Node | _Value]) -> Node | None:
    """Sees through transposes and conjugates."""
    if node.op == "transpose":
        source = node.inputs[0]
    elif node.op == "complex" and [x.op for x in node.inputs] == ["real", "neg"]:
        (source,), (negated,) = (x.inputs for x in node.inputs)
        if negated.op != "imag" or negated.inputs[0] is not source:
            return None
    else:
        return None
    value = new[source]
    if not isinstance(value, _Value) or value.paired is None:
        return None
    if node.op == "complex":
        return _conjugate(value.paired)
    return ops.transpose(value.paired, (*node.attr, node.ndim))


def _conjugate(x: Node) -> Node:
    return ops.where(ops.elementwise("lt", ops.iota(2), 1), x, ops.elementwise("neg", x))


def _interleaved(x: Node | _Value) -> Node:
    return x.interleaved if isinstance(x, _Value) else x


def _with_last_axis(x: Node) -> Node:
    return ops.reshape(x, (*x.shape, 1))


def _function(name: str, inputs: Sequence[Node | _Value]) -> list[Node]:
    result = FUNCTIONS[name](*(Complex(*map(Real, x.parts)) for x in inputs if isinstance(x, _Value)))
    return [result.node] if isinstance(result, Real) else [part.node for part in result]


def _real_result(node: Node, inputs: Sequence[Node | _Value]) -> Node:
    if node.op != "cast":
        return _function(node.op, inputs)[0]
    re, im = (ops.cast(_function(part, inputs)[0], node.dtype) for part in ("real", "imag"))
    return ops.elementwise("or", re, im) if node.dtype == dtypes.bool_ else re


def _complex_result(node: Node, inputs: Sequence[Node | _Value]) -> Node | Sequence[Node]:
    values, real = [x for x in inputs if isinstance(x, _Value)], dtypes.real_of(node.dtype)

    def on_parts(*which: int) -> Node:
        chosen = iter(which)
        operands = tuple(x.parts[next(chosen)] if isinstance(x, _Value) else x for x in inputs)
        return Node(node.op, operands, node.shape, real, node.attr, node.sizes)

    if node.op in FUNCTIONS:
        return _function(node.op, inputs)
    if node.op == "complex":
        return [_interleaved(x) for x in inputs]
    if node.op == "cast" and not values:
        return [_cast(_interleaved(inputs[0]), real), ops.const(0, real)]
    if node.op == "place":  # a part for each half of an element
        return Node(
            "place", (values[0].interleaved, *values[1].parts), (*node.shape, 2), real, node.attr, node.sizes
        )
    if node.op == "contract":
        a, b = (x.paired for x in values)
        if a is not None and b is not None and _is_matrix_product(node):
            return _in_twice_the_depth(node, a, b)
        re = ops.elementwise("sub", on_parts(0, 0), on_parts(1, 1))
        return [re, ops.elementwise("add", on_parts(0, 1), on_parts(1, 0))]
    if node.op in ("reduce", "scan") and node.attr[0] == "mul":
        running = node.op == "scan"
        return products(values[0].parts, [node.attr[1]] if running else node.attr[1], running)
    broadcasts = node.op in ("add", "sub") and node.inputs[0].shape != node.inputs[1].shape
    if node.op in _IN_MEMORY or (
        node.op in _EITHER_WAY and not broadcasts and all(x.is_interleaved for x in values)
    ):
        return _on_interleaved(node, [_interleaved(x) for x in inputs])
    return [on_parts(*[i] * len(values)) for i in (0, 1)]


def _is_matrix_product(node: Node) -> bool:
    """With every step of the depth, which is last in the left operand, next to its parts."""
    left, right = node.attr
    batch, (rows, columns, depth) = tuple(range(node.ndim - 2)), range(node.ndim - 2, node.ndim + 1)
    plain = node.ndim >= 2 and (left, right) == ((*batch, rows, depth), (*batch, depth, columns))
    return plain and not any(node.sizes[-1:]) and min(map(sizes.estimate, node.shape[-2:])) > _FEW


def _in_twice_the_depth(node: Node, a: Node, b: Node) -> list[Node]:
    """Two real products that also sum over the parts. Sharing their left operand, they make one pass."""
    axes = tuple((*own, node.ndim + 1) for own in node.attr)
    factors = (*node.sizes, 0) if node.sizes else ()
    return [
        Node("contract", (a, x), node.shape, a.dtype, axes, factors) for x in (_conjugate(b), ops.flip(b, -1))
    ]


def _cast(x: Node, dtype: dtypes.DType) -> Node:
    """A constant stays one, so that a power can see its exponent."""
    if x.op == "const" and x.dtype in dtypes.FLOATS:
        return ops.const(dtypes.from_bits(x.attr, x.dtype), dtype, x.shape)
    return ops.cast(x, dtype)


def _on_interleaved(node: Node, inputs: list[Node]) -> Node:
    """The same operation, with the last axis carried along."""
    attr: Any = node.attr
    numbers = node.sizes
    match node.op:
        case "slice":
            attr, numbers = (*attr, 1), (*numbers, 0)
            inputs += [ops.const(0, dtypes.int64)] * (len(inputs) > 1)
        case "strided":
            numbers = (*(2 * n for n in numbers), 1)
            inputs = [ops.reshape(inputs[0], sizes.product(inputs[0].shape))]
        case "assign":
            numbers = (*(2 * n for n in numbers), 1)
            inputs[2:] = [ops.elementwise("add", offset, offset) for offset in inputs[2:]]
        case "gather":
            attr = (*attr, node.ndim)
            inputs[1:] = map(_with_last_axis, inputs[1:])
        case "scatter":
            attr = (*attr[0], node.inputs[1].ndim), attr[1]
            inputs[2:] = map(_with_last_axis, inputs[2:])
    return Node(node.op, tuple(inputs), (*node.shape, 2), dtypes.real_of(node.dtype), attr, numbers)
