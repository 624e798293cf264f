"""`hal.jax.jit`."""

from __future__ import annotations

import contextvars
import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from hal.base.counters import counters
from hal.base.errors import TraceError
from hal.graph.node import Node
from hal.jax.arrays import Memory, is_key
from hal.jax.lowering import Lowering, stored, to_keys, to_words
from hal.jax.program import Program
from hal.jax.rules import RULES
from hal.lazy.templates import Templates
from hal.runtime import discovery
from hal.runtime.device import Device

_tracing = contextvars.ContextVar("tracing", default=False)


@jax.tree_util.register_static
@dataclass(frozen=True)
class _Position:
    """What JAX caches for a signature. The compiled function itself would outlive its owner there."""

    index: int


class _Compiled:
    """A function for one signature. `traced` has the positions of the leaves that are not static."""

    def __init__(
        self, function: Callable[..., Any], arguments: Any, memory: Memory, templates: Templates
    ) -> None:
        leaves, tree = jax.tree.flatten(arguments)
        self.traced = [i for i, x in enumerate(leaves) if isinstance(x, jax.core.Tracer)]
        given = [leaves[i] for i in self.traced]
        statics = [None if isinstance(x, jax.core.Tracer) else x for x in leaves]

        def flat(*values: Any) -> Any:
            known = dict(zip(self.traced, values))
            args, kwargs = jax.tree.unflatten(tree, [known.get(i, x) for i, x in enumerate(statics)])
            return function(*args, **kwargs)

        self._flat, self._memory = flat, memory
        counters.traces += 1
        token = _tracing.set(True)
        try:
            jaxpr, shapes = jax.make_jaxpr(flat, return_shape=True)(*given)
        finally:
            _tracing.reset(token)
        inputs, outputs = _lower(jaxpr, getattr(function, "__name__", "the function"))
        self._program = Program(inputs, outputs, memory, templates)
        self._dtypes, self._tree = [x.dtype for x in inputs], jax.tree.structure(shapes)
        self._special = [
            (i, x) for i, x in enumerate(jaxpr.out_avals) if is_key(x) or x.dtype == jax.dtypes.float0
        ]

    def run(self, *values: Any) -> Any:
        if any(isinstance(x, jax.core.Tracer) for x in values):
            raise TraceError(
                "only jax.grad and jax.vjp can go around a hal.jax.jit function; put other transformations "
                "inside, as in hal.jax.jit(jax.vmap(f))"
            )
        results = self._memory.give(self._program.run(list(map(self._memory.read, values, self._dtypes))))
        for i, aval in self._special:
            if is_key(aval):
                results[i] = jax.random.wrap_key_data(results[i], impl="threefry2x32")
            else:
                results[i] = np.zeros(aval.shape, aval.dtype)
        return jax.tree.unflatten(self._tree, results)

    @functools.cached_property
    def differentiable(self) -> Callable[..., Any]:
        """For `jax.grad` from outside: the forward and the backward pass are hal functions too."""
        function, device = jax.custom_vjp(self.run), self._memory.device
        forward = jit(lambda *values: jax.vjp(self._flat, *values), device=device)
        function.defvjp(forward, jit(lambda pullback, cotangent: pullback(cotangent), device=device))
        return function


def _lower(jaxpr: Any, name: str) -> tuple[list[Node], list[Node]]:
    """The nodes of the arguments and the results, as they are in memory."""
    lowering = Lowering(RULES)
    try:
        inputs = [Node("input", (), *stored(aval)) for aval in jaxpr.in_avals]
        results = lowering.call(
            jaxpr, *(to_keys(x) if is_key(aval) else x for x, aval in zip(inputs, jaxpr.in_avals))
        )
    except NotImplementedError as error:
        lowering.missing.add(str(error))
    if lowering.missing:
        raise NotImplementedError(f"hal can't run {name}, which uses: {', '.join(sorted(lowering.missing))}")
    return inputs, [to_words(x) if is_key(aval) else x for x, aval in zip(results, jaxpr.out_avals)]


def jit(
    function: Callable[..., Any] | None = None,
    /,
    *,
    device: Device | str | None = None,
    static_argnums: int | Sequence[int] | None = None,
    static_argnames: str | Iterable[str] | None = None,
) -> Any:
    """As `jax.jit`, but the function runs on a hal device: by default, on `hal.device()`.

    A function that uses what hal can't run raises NotImplementedError, which names all of it.
    """
    statics: dict[str, Any] = {"static_argnums": static_argnums, "static_argnames": static_argnames}
    if function is None:
        return functools.partial(jit, device=device, **statics)
    if not callable(function):
        raise TypeError(f"hal.jax.jit takes a function, not {type(function).__name__}")
    templates, known, numbers = Templates(), dict[int, _Compiled](), itertools.count()
    memory = functools.cache(lambda: Memory(discovery.device(device)))

    @functools.wraps(function, updated=())
    def compile(*args: Any, **kwargs: Any) -> _Position:
        index = next(numbers)
        known[index] = _Compiled(function, (args, kwargs), memory(), templates)
        return _Position(index)

    # JAX's own cache knows all that a trace depends on. The result has no arrays, so XLA computes nothing.
    find = jax.jit(compile, **statics)

    @functools.wraps(function, updated=())
    def jitted(*args: Any, **kwargs: Any) -> Any:
        if _tracing.get() or jax.config.jax_disable_jit:  # type: ignore[attr-defined]
            return function(*args, **kwargs)
        compiled, leaves = known[find(*args, **kwargs).index], jax.tree.leaves((args, kwargs))
        values = [leaves[i] for i in compiled.traced]
        outer = any(isinstance(x, jax.core.Tracer) for x in values)
        return compiled.differentiable(*values) if outer else compiled.run(*values)

    return jitted
