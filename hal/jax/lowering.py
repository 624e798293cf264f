"""Reads a jaxpr, and builds its nodes with a table of rules."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Literal, jaxpr_as_fun

from hal.base import dtypes
from hal.base.dtypes import DType
from hal.base.errors import TraceError
from hal.graph import ops
from hal.graph.node import Node
from hal.graph.ops.random import halves
from hal.jax.arrays import is_key
from hal.jax.program import constant

Rule = Callable[..., Node | Sequence[Node]]  # takes an Equation, and a node for each operand


class Equation(NamedTuple):
    """One use of a primitive. `results` have the shapes and dtypes that a rule must give, and no values."""

    source: Any  # the jaxpr's own equation
    results: list[Node]
    lowering: Lowering

    @property
    def params(self) -> Mapping[str, Any]:
        params: Mapping[str, Any] = self.source.params
        return params

    @property
    def shape(self) -> tuple[int, ...]:
        return extents(self.results[0])

    @property
    def dtype(self) -> DType:
        return self.results[0].dtype

    def ints(self, name: str) -> list[int]:
        return [int(n) for n in self.params[name]]


def extents(x: Node) -> tuple[int, ...]:
    """The shape of a node from a jaxpr, which is never symbolic."""
    shape: Any = x.shape
    return tuple(shape)


def dtype_of(aval: Any) -> DType:
    """In a graph a key is one uint64, which moves as any element does, and a float0 is a bool."""
    dtype = getattr(aval, "dtype", None)
    if dtype is None or not isinstance(aval, jax.core.ShapedArray):
        raise NotImplementedError(f"values of type {aval}")
    if is_key(aval) and dtype.name == "key<fry>":
        return dtypes.uint64
    if dtype == jax.dtypes.float0:
        return dtypes.bool_
    if dtype not in dtypes.ALL:
        raise NotImplementedError(f"the dtype {dtype}")
    return dtypes.as_dtype(dtype)


def to_keys(words: Node) -> Node:
    """Keys from their data, a last axis of two uint32s."""
    shifts = ops.elementwise("mul", ops.iota(2, 0, dtypes.uint64), 32)
    return ops.reduce("add", ops.elementwise("shl", ops.cast(words, dtypes.uint64), shifts), -1)


def to_words(keys: Node) -> Node:
    return ops.where(ops.iota(2, 0, dtypes.bool_), *halves(ops.reshape(keys, (*keys.shape, 1)))[::-1])


def stored(aval: Any) -> tuple[tuple[int, ...], DType]:
    """The shape and dtype of a value in memory."""
    dtype = dtype_of(aval)
    return ((*aval.shape, 2), dtypes.uint32) if is_key(aval) else (tuple(aval.shape), dtype)


class Lowering:
    """Goes on past what it can't lower, so that `missing` names all of it."""

    def __init__(self, rules: Mapping[str, Rule]) -> None:
        self._rules = rules
        self.missing: set[str] = set()

    def call(self, function: Any, *operands: Node) -> list[Node]:
        """The results of a jaxpr, closed or not."""
        jaxpr = getattr(function, "jaxpr", function)
        constants = zip(jaxpr.constvars, getattr(function, "consts", ()), strict=True)
        values = {name: _constant(x, name.aval) for name, x in constants}
        values.update(zip(jaxpr.invars, operands, strict=True))

        def read(names: Sequence[Any]) -> list[Node]:
            return [_constant(x.val, x.aval) if isinstance(x, Literal) else values[x] for x in names]

        for equation in jaxpr.eqns:
            values.update(zip(equation.outvars, self._apply(equation, read(equation.invars))))
        return read(jaxpr.outvars)

    def trace(self, function: Callable[..., Any], *operands: Node) -> list[Node]:
        """The results of a function that is written in JAX."""
        wide = any(dtypes.real_of(x.dtype).itemsize == 8 for x in operands)
        shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in operands]  # type: ignore[no-untyped-call]
        with jax.enable_x64(True) if wide else contextlib.nullcontext():
            return self.call(jax.make_jaxpr(function)(*shapes), *operands)

    def each(self, jaxpr: Any, *operands: Node) -> list[Node]:
        """Applies a jaxpr of scalars to each element of arrays of one shape."""
        closed = jaxpr if hasattr(jaxpr, "consts") else ClosedJaxpr(jaxpr, ())
        flat = [ops.reshape(x, math.prod(extents(x))) for x in operands]
        return [ops.reshape(x, operands[0].shape) for x in self.trace(jax.vmap(jaxpr_as_fun(closed)), *flat)]

    def _apply(self, equation: Any, operands: list[Node]) -> list[Node]:
        name = equation.primitive.name
        try:
            expected = [ops.empty(x.aval.shape, dtype_of(x.aval)) for x in equation.outvars]
        except (NotImplementedError, AttributeError):
            kinds = ", ".join(str(x.aval) for x in equation.outvars)
            raise NotImplementedError(f"{name}, which gives {kinds}") from None
        if expected and not equation.effects and all(0 in x.shape for x in expected):
            return expected
        if name not in self._rules:
            self.missing.add(name)
            return expected
        try:
            with equation.ctx.manager:  # the settings that it was traced with
                found = self._rules[name](Equation(equation, expected, self), *operands)
        except (NotImplementedError, TypeError) as error:  # the second is how nodes refuse a dtype
            if isinstance(error, TraceError):
                raise
            self.missing.add(f"{name} ({error})")
            return expected
        results = [found] if isinstance(found, Node) else list(found)
        if [(x.shape, x.dtype) for x in results] != [(x.shape, x.dtype) for x in expected]:
            self.missing.add(f"{name} (from {operands} to {expected})")
            return expected
        return results


def _constant(value: Any, aval: Any) -> Node:
    if isinstance(value, jax.core.Tracer):
        raise TraceError(
            "the function uses a value that an outer JAX transformation is tracing; pass it as an argument, "
            "or make hal.jax.jit the outermost"
        )
    shape, dtype = stored(aval)
    if is_key(aval):
        return to_keys(constant(value, shape, dtype))
    if aval.dtype == jax.dtypes.float0:
        return ops.const(False, dtype, shape)
    return constant(value, shape, dtype) if shape else number(value, dtype)


def number(value: Any, dtype: DType) -> Node:
    """One element, which may be a key."""
    if is_key(value):
        return to_keys(constant(value, (2,), dtypes.uint32))
    return ops.const(np.asarray(value).astype(dtype).item(), dtype)
