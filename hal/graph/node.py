"""The immutable nodes of a graph, and the table of primitives."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from hal.base.dtypes import ALL, COMPLEX, FLOATS, INEXACT, INTEGERS, DType, bool_
from hal.base.errors import TraceError
from hal.base.sizes import Shape

_NUMBERS, _REAL, _BITS = INTEGERS | INEXACT, INTEGERS | FLOATS, INTEGERS | {bool_}

# name: (operand count, dtypes taken). Operands share a dtype, and broadcast as in NumPy.
# A node's attr, if it has one, is how many bits of the result must be right.
ELEMENTWISE: dict[str, tuple[int, frozenset[DType]]] = {
    name: (count, frozenset(allowed))
    for names, count, allowed in [
        ("add mul eq ne", 2, ALL),
        ("max min lt le", 2, ALL - COMPLEX),
        ("sub pow", 2, _NUMBERS),
        ("neg abs sign", 1, _NUMBERS),
        ("div", 2, INEXACT),
        ("floor_div mod fmod", 2, _REAL),
        ("trunc_div shl shr", 2, INTEGERS),
        ("and or xor", 2, _BITS),
        ("not", 1, _BITS),
        ("copysign nextafter atan2 hypot logaddexp", 2, FLOATS),
        ("fma", 3, FLOATS),
        ("signbit floor ceil trunc rsqrt exp2 erf erfc sigmoid", 1, FLOATS),
        ("rint sqrt exp expm1 log log2 log10 log1p", 1, INEXACT),
        ("sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh", 1, INEXACT),
        ("real imag", 1, COMPLEX),
        ("complex", 2, FLOATS),
    ]
    for name in names.split()
}
POINTWISE = frozenset(ELEMENTWISE) | {"where", "cast", "bitcast"}

# The other primitives, as op: what `inputs`, `attr` and `sizes` hold.
SOURCES = {
    "input": "attr: whatever identifies it to the graph's owner.",
    "scalar": "attr: its name. A 0-d value that each run passes.",
    "const": "attr: the bits of the value that fills the shape.",
    "empty": "Undefined contents.",
    "size": "sizes: (the value,). 0-d.",
    "iota": "attr: the axis that counts up.",
}
VIEWS = {
    "reshape": "(x)",
    "transpose": "(x), attr: the permutation.",
    "broadcast": "(x)",
    "slice": "(x, run-time offsets...), sizes: the starts, attr: the steps, which may be negative.",
    "strided": "(flat x), sizes: (offset, strides...), in elements.",
    "windows": "(x), attr: (step, dilation) of each trailing axis. The result appends the windows' axes.",
}
OTHERS = {
    "pad": "(x, fill), sizes: the padding before each axis, attr: the spacing of x's elements along each.",
    "mapped": "(x), attr: a Pattern, sizes: its numbers.",
    "place": "(base, value), attr: (a Pattern, the view's rank), sizes: (offset, strides..., numbers...).",
    "composite": "(inputs...), attr: (a function that builds it, options), sizes: its numbers.",
    "concat": "(pieces...), attr: the axis.",
    "gather": "(x, indices...), attr: for each axis of x, the result's axis, or None for the next index.",
    "scatter": "(base, updates, indices...), attr: (as gather, how to combine). Bad indices are dropped.",
    "assign": "(base, value[, run-time offset]), sizes: (offset, strides...) of the elements replaced.",
    "reduce": "(x), attr: (add, mul, max or min; the axes, which the result lacks).",
    "contract": "(a, b), attr: the axes of each, as numbers: first the result's, then those summed over."
    " sizes, if any: a factor for each axis. A term whose weighted indices sum below 0 may be left out.",
    "scan": "(x), attr: (add, mul, max or min; the axis). Inclusive.",
    "sort": "(x), attr: (the axis, descending, whether to give positions). Stable; NaN is greatest.",
    "check": "(x, bad), attr: a message. Is x; what depends on it raises IndexError if the 0-d `bad` holds.",
    "demand": "(x), sizes: (a, b), attr: (error, message). Is x; a run where a < 1 and b > 0 is refused.",
    "call": "(arguments...), attr: a Call or Subgraph, sizes: its sizes. Has no value itself.",
    "result": "(call), attr: the position of the written argument whose new value this is.",
}

# Marks, which a node inherits from its inputs.
CHECKED = 1  # a run may find a bad index on the way here
SHARED = 2  # it reads memory that someone else may change

_serials = itertools.count()


class Node:
    """A value in a graph. Build nodes with `hal.graph.ops`, which checks operands and infers shapes."""

    __slots__ = ("attr", "dtype", "inputs", "marks", "op", "serial", "shape", "sizes")
    __array_ufunc__ = None

    def __init__(
        self,
        op: str,
        inputs: tuple[Node, ...],
        shape: Shape,
        dtype: DType,
        attr: Any = None,
        sizes: Shape = (),
    ) -> None:
        self.op, self.inputs, self.shape, self.dtype = op, inputs, shape, dtype
        self.attr, self.sizes = attr, sizes
        self.serial = next(_serials)
        marks = CHECKED if op == "check" else 0
        for node in inputs:
            marks |= node.marks
        self.marks: int = marks

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def on(self, inputs: Sequence[Node]) -> Node:
        """The same operation on other inputs."""
        return Node(self.op, tuple(inputs), self.shape, self.dtype, self.attr, self.sizes)

    def __bool__(self) -> bool:
        raise TraceError(
            f"{self} has no value until its graph runs, so Python can't branch on it; "
            "use Graph.where or Graph.cond, or test for a missing node with `is None`"
        )

    def __repr__(self) -> str:
        return f"<{self.op} {self.dtype.name}{list(self.shape)}>"


def ordered(outputs: Iterable[Node]) -> list[Node]:
    """All that `outputs` depend on, in the order of creation."""
    seen = set(outputs)
    stack = list(seen)
    while stack:
        for node in stack.pop().inputs:
            if node not in seen:
                seen.add(node)
                stack.append(node)
    return sorted(seen, key=lambda node: node.serial)


def rewrite(outputs: Sequence[Node], rule: Callable[[Node, list[Node]], Node]) -> list[Node]:
    """Rebuilds a graph from its sources on. `rule` gets each old node, and its new inputs."""
    new: dict[Node, Node] = {}
    for node in ordered(outputs):
        new[node] = rule(node, [new[x] for x in node.inputs])
    return [new[node] for node in outputs]
