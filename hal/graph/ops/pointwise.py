"""Constants, and operations on each element by itself."""

import numbers
from typing import Any, TypeAlias

import numpy as np

from hal.base import dtypes
from hal.base.dtypes import DType, as_dtype
from hal.base.sizes import Poly, Size
from hal.graph.node import ELEMENTWISE, Node
from hal.graph.shapes import as_axis, as_shape, broadcast_shapes, within_limits

Operand: TypeAlias = Node | Poly | bool | int | float | complex

_PREDICATES = frozenset({"eq", "ne", "lt", "le", "signbit"})


def const(value: Any, dtype: Any, shape: Any = ()) -> Node:
    """An array filled with one number."""
    dtype = as_dtype(dtype)
    if dtype in dtypes.COMPLEX:
        number, part = complex(value), dtypes.real_of(dtype)
        return elementwise("complex", const(number.real, part, shape), const(number.imag, part))
    return Node("const", (), () if shape == () else as_shape(shape, dtype), dtype, const_bits(value, dtype))


def const_bits(value: Any, dtype: DType) -> int:
    bits = dtypes.to_bits(value, dtype)
    if dtype in dtypes.INTEGERS and dtypes.from_bits(bits, dtype) != int(value):
        raise OverflowError(f"Python integer {int(value)} out of bounds for {dtype}")
    return bits


def empty(shape: Any, dtype: Any) -> Node:
    """An array whose contents are undefined."""
    return Node("empty", (), as_shape(shape, as_dtype(dtype)), as_dtype(dtype))


def size_value(size: Size, dtype: Any = dtypes.int64) -> Node:
    """A size, maybe symbolic, as a 0-d array."""
    return cast(Node("size", (), (), dtypes.int64, None, (size,)), dtype)


def iota(shape: Any, axis: int = 0, dtype: Any = dtypes.int64) -> Node:
    """An array that holds each element's position along `axis`."""
    shape = as_shape(shape, dtypes.int64)
    return cast(Node("iota", (), shape, dtypes.int64, as_axis(axis, len(shape))), dtype)


def as_node(operand: Operand, dtype: DType) -> Node:
    """A node as it is, or a number or size as a 0-d array of `dtype`."""
    if isinstance(operand, Node):
        return operand
    if isinstance(operand, Poly):
        return size_value(operand, dtype)
    if not isinstance(operand, (numbers.Number, np.generic)) and getattr(operand, "shape", None) != ():
        raise TypeError(
            f"an operand is a node or a number, not {type(operand).__name__}; "
            "Graph.input and Graph.constant make nodes of arrays"
        )
    if dtype not in dtypes.INEXACT and operand != int(operand.real):
        raise TypeError(f"{operand!r} is not a value of {dtype}: cast the other operand first")
    return const(operand, dtype)


def same_dtype(name: str, *operands: Operand) -> tuple[Node, ...]:
    """The operands as nodes of one dtype, which numbers adopt."""
    found = {x.dtype for x in operands if isinstance(x, Node)}
    if len(found) != 1:
        listed = " and ".join(sorted(dtype.name for dtype in found)) or "only numbers"
        raise TypeError(f"{name} needs operands of one dtype, and got {listed}")
    dtype = found.pop()
    return tuple([as_node(x, dtype) for x in operands])


def elementwise(name: str, *operands: Operand) -> Node:
    """One of the functions in `hal.graph.node.ELEMENTWISE`, such as "add" or "exp"."""
    if name not in ELEMENTWISE:
        raise ValueError(f"there is no elementwise function {name!r}; there are {', '.join(ELEMENTWISE)}")
    count, allowed = ELEMENTWISE[name]
    if len(operands) != count:
        raise TypeError(f"{name} takes {count} operands, not {len(operands)}")
    nodes = same_dtype(name, *operands)
    dtype = nodes[0].dtype
    if dtype not in allowed:
        raise TypeError(f"{name} is not defined for {dtype}")
    if name in _PREDICATES:
        dtype = dtypes.bool_
    elif name in ("abs", "real", "imag"):
        dtype = dtypes.real_of(dtype)
    elif name == "complex":
        dtype = dtypes.complex128 if dtype == dtypes.float64 else dtypes.complex64
        nodes = tuple(cast(x, dtypes.real_of(dtype)) for x in nodes)
    return _pointwise(name, nodes, dtype)


def where(condition: Node, a: Operand, b: Operand) -> Node:
    if condition.dtype != dtypes.bool_:
        raise TypeError(f"the condition of where must be bool, not {condition.dtype}")
    nodes = same_dtype("where", a, b)
    return _pointwise("where", (condition, *nodes), nodes[0].dtype)


def _pointwise(name: str, nodes: tuple[Node, ...], dtype: DType) -> Node:
    shape = broadcast_shapes(*[x.shape for x in nodes])
    return Node(name, nodes, shape if shape is nodes[0].shape else within_limits(shape, dtype), dtype)


def cast(x: Node, dtype: Any) -> Node:
    """Rounds to nearest. Float to int truncates and saturates, and NaN gives 0."""
    dtype = as_dtype(dtype)
    return x if x.dtype == dtype else Node("cast", (x,), x.shape, dtype)


def bitcast(x: Node, dtype: Any) -> Node:
    """The same bits as another real dtype of the same width."""
    dtype = as_dtype(dtype)
    if dtype.itemsize != x.dtype.itemsize or not {dtype, x.dtype} <= dtypes.INTEGERS | dtypes.FLOATS:
        raise TypeError(
            f"can't reinterpret {x.dtype} as {dtype}: both must be integers or floats of one width"
        )
    return x if x.dtype == dtype else Node("bitcast", (x,), x.shape, dtype)
