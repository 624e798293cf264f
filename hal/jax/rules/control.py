"""Calls, branches and loops. They stay on the device, unless a loop's count is data."""

import functools
from collections.abc import Callable, Sequence

import jax

from hal.base import dtypes
from hal.graph import control, ops
from hal.graph.node import Node
from hal.jax.lowering import Equation, Rule
from hal.jax.program import Body, needs_host, repeat
from hal.layers.arithmetic import add, equal, less, sub
from hal.layers.axes import along

# For each kind of call, the parameter that holds its jaxpr.
_CALLS = {
    "closed_call": "call_jaxpr",
    "composite": "jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
    "custom_vmap_call": "call",
    "eval_jaxpr": "jaxpr",
    "jit": "jaxpr",
    "remat2": "jaxpr",
    "xla_metadata_call": "jaxpr",
}
_BATCH = 1024  # steps of a long scan that are recorded together; the record has each launch


def _call(parameter: str, e: Equation, *operands: Node) -> list[Node]:
    return e.lowering.call(e.params[parameter], *operands)


def _expanded(e: Equation, *operands: Node) -> list[Node]:
    """A high-level primitive, which spells itself out in the others."""
    expand = functools.partial(e.source.primitive.to_lojax, **e.params)
    return e.lowering.call(jax.make_jaxpr(expand)(*(x.aval for x in e.source.invars)), *operands)


def _linear_solve(e: Equation, *operands: Node) -> list[Node]:
    """The operands are the constants of four functions, then the right side."""
    lengths = e.params["const_lengths"]
    start = lengths.matvec + lengths.vecmat
    constants = operands[start : start + lengths.solve]
    return e.lowering.call(e.params["jaxprs"].solve, *constants, *operands[sum(lengths) :])


def _platform(e: Equation) -> Node:
    """Takes the code for any platform, or else that for a CPU."""
    platforms = e.params["platforms"]
    fitting = [i for i, names in enumerate(platforms) if names is None]
    fitting += [i for i, names in enumerate(platforms) if names and "cpu" in names]
    if not fitting:
        raise NotImplementedError(f"code only for {platforms}")
    return ops.const(fitting[0], e.dtype)


def _cond(e: Equation, index: Node, *operands: Node) -> list[Node]:
    """The index is in range, as `lax.switch` clamps it."""
    branches = [functools.partial(e.lowering.call, jaxpr) for jaxpr in e.params["branches"]]
    if index.op == "const":
        return branches[int(dtypes.from_bits(index.attr, index.dtype))](*operands)
    if any(needs_host(branch, operands) for branch in branches):
        results = e.results
        for i, branch in enumerate(branches):
            results = _once(equal(index, i), functools.partial(branch, *operands), results)
        return results

    def starting_at(i: int) -> list[Node]:
        if i == len(branches) - 1:
            return branches[i](*operands)
        return control.cond(equal(index, i), lambda: branches[i](*operands), lambda: starting_at(i + 1))

    return starting_at(0)


def _once(condition: Node, function: Callable[[], Sequence[Node]], otherwise: Sequence[Node]) -> list[Node]:
    done = ops.const(False, dtypes.bool_)
    return repeat(lambda flag, *_: flag, lambda *_: [done, *function()], [condition, *otherwise])[1:]


def _while(e: Equation, *operands: Node) -> list[Node]:
    first = e.params["cond_nconsts"]
    second = first + e.params["body_nconsts"]

    def test(*values: Node) -> Node:
        return e.lowering.call(e.params["cond_jaxpr"], *operands[:first], *values)[0]

    def body(going: Node, *values: Node) -> list[Node]:
        new = e.lowering.call(e.params["body_jaxpr"], *operands[first:second], *values)
        if going.shape:  # under vmap, each item of the batch stops by itself
            new = [ops.where(along(going, 0, x.ndim), x, old) for x, old in zip(new, values)]
        return [test(*new), *new]

    initial = operands[second:]
    return repeat(lambda going, *_: ops.reduce("max", going), body, [test(*initial), *initial])[1:]


def _scan(e: Equation, *operands: Node) -> list[Node]:
    if "ft_in" in e.params:  # from JAX 0.11 on
        fixed, carried, _ = map(len, e.params["ft_in"].unpack())
    else:
        fixed, carried = e.params["num_consts"], e.params["num_carry"]
    length, zero = int(e.params["length"]), ops.const(0, dtypes.int64)

    def step(i: Node, *values: Node) -> list[Node]:
        """`values` are the carry, then the stacked results."""
        at = sub(length - 1, i) if e.params["reverse"] else i
        rows = [
            ops.reshape(ops.dynamic_slice(x, [at, *[zero] * (x.ndim - 1)], (1, *x.shape[1:])), x.shape[1:])
            for x in operands[fixed + carried :]
        ]
        new = e.lowering.call(e.params["jaxpr"], *operands[:fixed], *values[:carried], *rows)
        return new[:carried] + [
            ops.update_slice(stack, ops.reshape(y, (1, *y.shape)), [at, *[zero] * y.ndim])
            for stack, y in zip(values[carried:], new[carried:])
        ]

    values = [*operands[fixed : fixed + carried], *e.results[carried:]]
    if not length:
        return values
    if needs_host(step, [zero, *values]):
        return _counted(length, 1, step, values)
    done = length - length % _BATCH if length > 4 * _BATCH else 0
    if done:
        values = _counted(done, _BATCH, functools.partial(_steps, _BATCH, step), values)
    return _steps(length - done, step, ops.const(done, dtypes.int64), *values)


def _steps(count: int, step: Body, start: Node, *values: Node) -> list[Node]:
    return control.loop(count, lambda i, *values: step(add(start, i), *values), values)


def _counted(stop: int, stride: int, body: Body, values: Sequence[Node]) -> list[Node]:
    initial = [ops.const(0, dtypes.int64), *values]
    return repeat(lambda i, *_: less(i, stop), lambda i, *rest: [add(i, stride), *body(i, *rest)], initial)[
        1:
    ]


RULES: dict[str, Rule] = {
    **{name: functools.partial(_call, parameter) for name, parameter in _CALLS.items()},
    "call_hi_primitive": _expanded,
    "cond": _cond,
    "custom_linear_solve": _linear_solve,
    "platform_index": _platform,
    "scan": _scan,
    "while": _while,
}
