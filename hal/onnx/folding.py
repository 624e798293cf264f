"""Shape arithmetic on the host: the values of small nodes, as arrays of Python numbers and symbolic sizes."""

import functools
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from hal.base import dtypes, sizes
from hal.base.dtypes import DType
from hal.base.sizes import Poly, Size
from hal.graph import ops
from hal.graph.node import Node, ordered
from hal.onnx.symbols import Symbols, Values
from hal.onnx.values import SMALL, Weight, constant

Known: TypeAlias = NDArray[Any]
_WHOLE = dtypes.INTEGERS | {dtypes.bool_}


def _floor_div(s: Symbols, a: Size, b: Size) -> Size:
    return a // b if s.at_least(b, 1) else -a // -b if s.at_least(-1, b) else 0


def _trunc_div(s: Symbols, a: Size, b: Size) -> Size:
    return _floor_div(s, a, b) if s.at_least(a, 0) == s.at_least(b, 0) else -_floor_div(s, -a, b)


_ARITHMETIC: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg")},
    "where": lambda condition, a, b: a if condition else b,
}
_ON_SIZES: dict[str, Callable[..., Any]] = {
    "eq": Symbols.equal,
    "ne": lambda s, a, b: not s.equal(a, b),
    "le": lambda s, a, b: s.at_least(b, a),
    "lt": lambda s, a, b: not s.at_least(a, b),
    "min": Symbols.minimum,
    "max": Symbols.maximum,
    "abs": lambda s, a: s.maximum(a, -a),
    "floor_div": _floor_div,
    "trunc_div": _trunc_div,
    "mod": lambda s, a, b: 0 if s.equal(b, 0) else a - b * _floor_div(s, a, b),
    "fmod": lambda s, a, b: 0 if s.equal(b, 0) else a - b * _trunc_div(s, a, b),
}
_ON_BOOLS: dict[str, Callable[..., Any]] = {
    name: getattr(operator, f"__{name}__") for name in ("and", "or", "xor", "not")
}
_ON_FLOATS: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in ("floor", "ceil", "trunc", "rint", "abs")},
    **{name: getattr(operator, name) for name in ("eq", "ne", "lt", "le")},
    **{"div": operator.truediv, "sqrt": math.sqrt, "pow": math.pow, "min": np.minimum, "max": np.maximum},
}


def is_small(node: Node) -> bool:
    return all(isinstance(n, int) for n in node.shape) and sizes.estimate(sizes.product(node.shape)) <= SMALL


def _function(name: str, dtype: DType, s: Symbols) -> Callable[..., Any]:
    if name in _ARITHMETIC:
        return _ARITHMETIC[name]
    if dtype in dtypes.FLOATS:
        return _ON_FLOATS[name]
    return (
        _ON_BOOLS[name]
        if dtype == dtypes.bool_ and name in _ON_BOOLS
        else functools.partial(_ON_SIZES[name], s)
    )


def _as(value: Any, dtype: DType, s: Symbols) -> Any:
    """The value as `dtype` holds it."""
    if isinstance(value, Poly):
        if dtype == dtypes.bool_:
            return not s.equal(value, 0)
        if dtype == dtypes.int64 or (
            dtype == dtypes.int32 and s.at_least(2**31 - 1, s.maximum(value, -value))
        ):
            return value
        raise ArithmeticError("only integers can be symbolic")
    held = dtypes.literal(value, dtype)
    if isinstance(value, float) and dtype in dtypes.INTEGERS and held != int(value):
        raise ArithmeticError("the device saturates")
    return held


def _computed(node: Node, inputs: Sequence[Known], s: Symbols) -> Any:
    shape = s.described(node.shape)
    match node.op:
        case "const":
            return dtypes.from_bits(node.attr, node.dtype)
        case "input":
            return node.attr.small.tolist() if math.prod(shape) else np.empty(shape)
        case "size":
            return node.sizes[0]
        case "iota":
            return np.indices(shape)[node.attr]
        case "broadcast" | "demand":
            return inputs[0]
        case "check" if not inputs[1].item():
            return inputs[0]
        case "reshape":
            return inputs[0].reshape(shape)
        case "transpose":
            return inputs[0].transpose(node.attr)
        case "concat":
            return np.concatenate(inputs, node.attr)
        case "slice" if len(inputs) == 1:
            runs = zip(node.sizes, shape, node.attr)
            return inputs[0][np.ix_(*(operator.index(i) + step * np.arange(n) for i, n, step in runs))]  # type: ignore[arg-type]
        case "gather":
            indices, grid = iter(inputs[1:]), np.indices(shape)
            return inputs[0][tuple(next(indices).astype(int) if i is None else grid[i] for i in node.attr)]
        case "reduce" if node.dtype in _WHOLE:
            kind, axes = node.attr
            moved = np.moveaxis(inputs[0], axes, range(len(axes))).reshape(-1, *shape)
            combine = np.frompyfunc(_function(kind, node.dtype, s), 2, 1)
            return np.frompyfunc(lambda x: _as(x, node.dtype, s), 1, 1)(combine.reduce(moved))
    function: Callable[..., Any] = (
        (lambda x: x) if node.op == "cast" else _function(node.op, node.inputs[-1].dtype, s)
    )
    return np.frompyfunc(lambda *xs: _as(function(*xs), node.dtype, s), len(inputs), 1)(*inputs)


def _value(node: Node, inputs: Sequence[Known | None], s: Symbols) -> Known | None:
    """None where the host can't tell, or where the result is an error that the device must report."""
    is_data = (
        not node.inputs and node.op not in ("const", "size", "iota") and not isinstance(node.attr, Weight)
    )
    known = [x for x in inputs if x is not None]
    if is_data or len(known) < len(inputs) or node.dtype in dtypes.COMPLEX or not is_small(node):
        return None
    try:
        with np.errstate(all="ignore"):
            return np.broadcast_to(np.array(_computed(node, known, s), object), s.described(node.shape))
    except (ArithmeticError, LookupError, TypeError, ValueError):
        return None


def evaluated(node: Node, values: Values) -> list[int] | None:
    """The elements of a node that depends on nothing but sizes and constants."""
    s, known = Symbols(values, {}), dict[Node, Known | None]()
    for x in ordered([node]):
        plain = x if x.op != "size" else ops.const(s.value(x.sizes[0]), x.dtype)
        known[x] = _value(plain, [known[y] for y in x.inputs], s)
    result = known[node]
    return None if result is None else list(result.flat)


def as_node(value: Known, dtype: DType) -> Node:
    if not any(isinstance(x, Poly) for x in value.flat):
        return constant(value.astype(dtype))
    pieces = [ops.size_value(x, dtype) if isinstance(x, Poly) else ops.const(x, dtype) for x in value.flat]
    return (
        ops.reshape(ops.concat([ops.reshape(x, 1) for x in pieces]), value.shape) if value.ndim else pieces[0]
    )


class Facts:
    """What is known of each node before the device runs."""

    def __init__(self, symbols: Symbols) -> None:
        self._symbols = symbols
        self._values: dict[Node, Known | None] = {}
        self._sized: set[Node] = set()  # depend on symbols
        self._data: set[Node] = set()  # depend on the run's tensors
        self._assembled: set[Node] = set()  # shapes, of which only some pieces may be data

    def value(self, node: Node) -> Known | None:
        self._study(node)
        return self._values[node]

    def is_data(self, node: Node) -> bool:
        self._study(node)
        return node in self._data

    def is_constant(self, node: Node) -> bool:
        return not self.is_data(node) and node not in self._sized

    def folded(self, node: Node) -> Node:
        """The node, or its value if that is known."""
        value = self.value(node)
        if value is None or not node.inputs:
            return node
        result = as_node(value, node.dtype)
        self._study(result)
        return result

    def pieces(self, nodes: Iterable[Node], wanted: Callable[[Node], bool]) -> list[Node]:
        """The `wanted` ones, with each assembled shape taken apart, so that its known sizes stay known."""
        found, seen, stack = [], set(), list(nodes)
        while stack:
            if (node := stack.pop()) not in seen and wanted(node):
                seen.add(node)
                if node in self._assembled:
                    stack += node.inputs
                else:
                    found.append(node)
        return found[::-1]

    def _study(self, root: Node) -> None:
        for node in ancestors([root], self._values.__contains__):
            self._values[node] = _value(node, [self._values[x] for x in node.inputs], self._symbols)
            is_source = node.op in ("input", "scalar") and not isinstance(node.attr, Weight)
            if is_source or not self._data.isdisjoint(node.inputs):
                self._data.add(node)
            is_sized = any(isinstance(n, Poly) for n in node.shape + node.sizes)
            if is_sized or not self._sized.isdisjoint(node.inputs):
                self._sized.add(node)
            if node.op == "concat" or not self._assembled.isdisjoint(node.inputs):
                is_plain = node.op in ("reshape", "concat", "where", "eq") or (
                    node.op == "slice" and node not in self._sized
                )
                if is_plain and all(x.dtype in _WHOLE and is_small(x) for x in (node, *node.inputs)):
                    self._assembled.add(node)


def ancestors(roots: Iterable[Node], is_done: Callable[[Node], bool]) -> list[Node]:
    """The roots and what they depend on, short of the nodes that are done, in the order of creation."""
    found, stack = set(), list(roots)
    while stack:
        if (node := stack.pop()) not in found and not is_done(node):
            found.add(node)
            stack += node.inputs
    return sorted(found, key=lambda node: node.serial)
