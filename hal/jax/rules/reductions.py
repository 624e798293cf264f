"""Reductions, running totals, sorting and products."""

import functools
import math
from collections.abc import Callable, Sequence

from hal.base import dtypes
from hal.base.dtypes import DType
from hal.graph import ops
from hal.graph.node import Node
from hal.jax.lowering import Equation, Rule, extents
from hal.jax.rules.bits import total_order
from hal.layers.axes import narrow, select, top_k
from hal.layers.complex_parts import parts
from hal.layers.floats import widen
from hal.layers.sorting import order_by


def _reduce(kind: str, e: Equation, x: Node) -> Node:
    return ops.cast(ops.reduce(kind, widen(x), e.ints("axes")), x.dtype)


def fold(
    combine: Callable[..., Sequence[Node]],
    arrays: Sequence[Node],
    initial: Sequence[Node],
    axes: Sequence[int],
) -> list[Node]:
    """Reduces by any associative function, in rounds that each combine neighbours."""
    shape = extents(arrays[0])
    kept = [i for i in range(len(shape)) if i not in axes]
    count, rest = math.prod(shape[i] for i in axes), [shape[i] for i in kept]
    rows = [ops.reshape(ops.transpose(x, [*sorted(axes), *kept]), (count, *rest)) for x in arrays]
    while count > 1:
        half, odd = divmod(count, 2)
        pairs = combine(*(narrow(x, 0, start, half, 2) for start in (0, 1) for x in rows))
        rows = [ops.concat([new, narrow(x, 0, count - 1, 1)]) if odd else new for new, x in zip(pairs, rows)]
        count = half + odd
    starts = [ops.broadcast(x, rest) for x in initial]
    return list(combine(*starts, *(select(x, 0, 0) for x in rows))) if count else starts


def _reduce_bits(name: str, e: Equation, x: Node) -> Node:
    axes = e.ints("axes")
    if x.dtype == dtypes.bool_ and name == "xor":
        return ops.cast(
            ops.elementwise("and", ops.reduce("add", ops.cast(x, dtypes.int32), axes), 1), x.dtype
        )
    if x.dtype == dtypes.bool_:
        return ops.reduce("min" if name == "and" else "max", x, axes)
    start = ops.const(dtypes.literal(-(name == "and"), x.dtype), x.dtype)
    return fold(lambda a, b: [ops.elementwise(name, a, b)], [x], [start], axes)[0]


def _reduce_by_function(e: Equation, *operands: Node) -> list[Node]:
    combine, count = functools.partial(e.lowering.each, e.params["jaxpr"]), len(e.results)
    return fold(combine, operands[:count], operands[count:], e.ints("dimensions"))


def _position(kind: str, e: Equation, x: Node) -> Node:
    return ops.cast(ops.arg_reduce(kind, x, e.ints("axes")[0]), e.dtype)


def _running_logsumexp(x: Node, axis: int) -> Node:
    """Each round doubles the run of elements that a total covers."""
    for i in range((extents(x)[axis] - 1).bit_length()):
        widths = [(1 << i, -(1 << i)) if j == axis else (0, 0) for j in range(x.ndim)]
        x = ops.elementwise("logaddexp", x, ops.pad(x, widths, -math.inf))
    return x


def _running(scan: Callable[[Node, int], Node], e: Equation, x: Node) -> Node:
    axis = int(e.params["axis"])
    if e.params["reverse"]:
        return ops.cast(ops.flip(scan(ops.flip(widen(x), axis), axis), axis), x.dtype)
    return ops.cast(scan(widen(x), axis), x.dtype)


def _sort(e: Equation, *operands: Node) -> list[Node]:
    axis = e.params["dimension"]
    if len(operands) == 1 and e.dtype not in dtypes.COMPLEX:
        return [ops.sort(operands[0], axis)]
    order = order_by([part for x in operands[: e.params["num_keys"]] for part in parts(x)], axis)
    return [ops.take_along_axis(x, order, axis, "clip") for x in operands]


def _top(e: Equation, x: Node, axis: int, largest: bool = True) -> list[Node]:
    _, positions = top_k(total_order(x), e.shape[axis], axis, largest)
    return [ops.take_along_axis(x, positions, axis, "clip"), ops.cast(positions, e.results[1].dtype)]


def factors(e: Equation, a: Node, b: Node) -> list[Node]:
    """The operands of a product, in the dtype of its result unless that would round them."""
    dtype: DType = e.dtype
    if any(
        x.dtype != dtype and x.dtype.itemsize >= dtype.itemsize and x.dtype in dtypes.FLOATS for x in (a, b)
    ):
        dtype = dtypes.float64 if dtypes.float64 in (a.dtype, b.dtype) else dtypes.float32
        dtype = e.dtype if e.dtype in dtypes.COMPLEX else dtype
    return [ops.cast(x, dtype) for x in (a, b)]


def _dot(e: Equation, a: Node, b: Node) -> Node:
    (a_summed, b_summed), (a_batch, b_batch) = e.params["dimension_numbers"]
    paired = dict(zip([*b_summed, *b_batch], [*a_summed, *a_batch]))
    labels = [paired.get(i, a.ndim + i) for i in range(b.ndim)]
    free = [i for i in (*range(a.ndim), *labels) if i not in paired.values()]
    a, b = factors(e, a, b)
    return ops.cast(ops.contract(a, range(a.ndim), b, labels, [*a_batch, *free]), e.dtype)


_KINDS = {"sum": "add", "prod": "mul", "max": "max", "min": "min"}

RULES: dict[str, Rule] = {
    **{f"reduce_{name}": functools.partial(_reduce, kind) for name, kind in _KINDS.items()},
    **{f"reduce_{name}": functools.partial(_reduce_bits, name) for name in ("and", "or", "xor")},
    **{f"arg{kind}": functools.partial(_position, kind) for kind in ("max", "min")},
    **{
        f"cum{name}": functools.partial(_running, functools.partial(ops.scan, kind))
        for name, kind in _KINDS.items()
    },
    "approx_top_k": lambda e, x: _top(e, x, e.params["reduction_dimension"], e.params["is_max_k"]),
    "cumlogsumexp": functools.partial(_running, _running_logsumexp),
    "dot_general": _dot,
    "reduce": _reduce_by_function,
    "sort": _sort,
    "top_k": lambda e, x: _top(e, x, e.params.get("axis", -1)),
}
