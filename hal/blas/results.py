"""alpha · product + beta · result, by Netlib's rules, and its way into the result's array."""

from __future__ import annotations

import copy
import numbers
from collections.abc import Callable
from typing import Any, TypeAlias

from hal.base import dtypes
from hal.base.dtypes import DType
from hal.base.sizes import Shape
from hal.blas.matrices import Matrix, Whole, real_on_diagonal
from hal.graph import ops
from hal.graph.node import Node
from hal.graph.ops import elementwise
from hal.graph.ops.patterns import place
from hal.layers.complex_parts import conjugated, parts
from hal.layers.floats import widen
from hal.lazy import storage, views
from hal.lazy.arithmetic import number_node
from hal.lazy.array import Array, from_node, node_of, overwrite
from hal.runtime.dlpack import dense_layout

Scalar: TypeAlias = complex | Array  # an array holds one for each member of a batch, or one for all


class Factor:
    """A scalar for a result of this dtype, whose own axes follow a batch. It may have to be `real`."""

    def __init__(
        self, name: str, given: Any, dtype: DType, batch: Shape, rank: int, real: bool = False
    ) -> None:
        self.given, wide = given, dtypes.widened(dtype)
        is_array = isinstance(given, Array)
        if not is_array and not isinstance(given, numbers.Complex):
            raise TypeError(f"{name} must be a number or a hal array, not {type(given).__name__}")
        is_complex = given.dtype.kind == "c" if is_array else not isinstance(given, numbers.Real)
        if is_complex and (real or wide.kind != "c"):
            raise TypeError(f"{name} must be real, not complex")
        wanted = wide if is_complex else dtypes.real_of(wide)
        if not is_array:
            self.node = number_node(given, wanted)
        elif given.shape in ((), batch):
            self.node = ops.reshape(
                ops.cast(node_of(given), wanted), given.shape + (1,) * rank * bool(given.shape)
            )
        else:
            raise ValueError(f"{name} must have shape () or the batch's {batch}, not {given.shape}")

    def equals(self, number: int) -> bool:
        return not isinstance(self.given, Array) and self.given == number

    def conjugated(self) -> Factor:
        mirror = copy.copy(self)
        mirror.node = conjugated(self.node)
        return mirror

    def times(self, x: Node) -> Node:
        """A real factor scales each part of a complex x by itself."""
        if self.node.dtype == x.dtype:
            return elementwise("mul", self.node, x)
        return elementwise("complex", *(elementwise("mul", self.node, part) for part in parts(x)))

    def unless_zero(self, x: Node) -> Node:
        """The product; but 0, whatever x holds, for a factor that turns out to be 0."""
        if not isinstance(self.given, Array):
            return self.times(x)
        return ops.where(elementwise("eq", self.node, 0), ops.const(0, x.dtype), self.times(x))


class Result:
    """An array to write: all of it, or the `part` of a matrix that it stores."""

    def __init__(self, array: Array, rank: int, part: Callable[[Node], Matrix] | None = None) -> None:
        self.array, self.rank, self.batch = (
            array,
            rank + (part is not None and rank == 1),
            array.shape[: array.ndim - rank],
        )
        self.layout, base = array._layout(), array._storage.visible().value()
        self.is_plain = array._is_whole() and self.layout == dense_layout(array.shape)
        # Read with the numbers that it is written with, a view is evidently updated point for point.
        steps = (views.strided_step(self.layout),) if array._signature[4] else ()
        self.stored = views.read(base, steps)
        self.old = widen(self.stored)
        self.part = part and part(self.old)

    def factor(self, name: str, given: Scalar, real: bool = False) -> Factor:
        return Factor(name, given, self.array.dtype, self.batch, self.rank, real)

    def update(self, term: Node | None, beta: Factor | None = None, hermitian: bool = False) -> None:
        """Adds the term to beta times the old value, which is not read for a beta of 0."""
        old = self.part.dense() if self.part else self.old
        if beta is not None and beta.equals(0):
            value = ops.const(0, old.dtype, old.shape) if term is None else term
        elif beta is None or beta.equals(1):
            if term is None:
                return
            value = elementwise("add", term, old)
        else:
            value = beta.unless_zero(old) if term is None else elementwise("add", term, beta.unless_zero(old))
        self.write(real_on_diagonal(value) if hermitian else value)

    def write(self, value: Node) -> None:
        array, value = self.array, ops.cast(value, self.array.dtype)
        if self.part is None and (array.dtype.kind != "c" or self.is_plain):
            return overwrite(array, value)
        pattern, others = self.part.pattern() if self.part else (Whole(), ())
        with storage.lock:
            owner = array._storage.visible()
            new = place(owner.value(), value, self.layout.strides, self.layout.offset, pattern, others)
            storage.write({owner: new}, array.device)


def write_both(results: tuple[Result, Result], first: Node, second: Node) -> None:
    """Writes two values that each read both old ones."""
    if not all(result.array._is_whole() for result in results):
        # Set aside first, or all the memory behind one view would be copied for the other to read.
        shape = (1, *first.shape)
        both = ops.concat([ops.reshape(value, shape) for value in (first, second)])
        first, second = (
            ops.reshape(ops.slice(both, (i, *[0] * first.ndim), shape), shape[1:]) for i in (0, 1)
        )
    held = from_node(second, results[1].array.device)  # as a write to shared memory may run at once
    results[0].write(first)
    results[1].write(node_of(held))


def scaled(alpha: Factor, product: Node, depth: int = 1) -> Node | None:
    """None if alpha or the product's depth is 0, so that its operands are never read."""
    return None if alpha.equals(0) or depth == 0 else alpha.unless_zero(product)
