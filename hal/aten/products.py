"""Matrix products, and distances between rows."""

from typing import Any

from hal.aten.operands import positions, relabelled, reshaped, typed
from hal.aten.reductions import norm
from hal.aten.table import Call, lowers
from hal.base import dtypes, sizes
from hal.graph import ops
from hal.graph.node import Node
from hal.layers.arithmetic import add, less, mul, sub
from hal.layers.floats import widen


def _unflattened(x: Node, kept: int) -> Node:
    """PyTorch flattens leading axes for a product. Fusion does better if its stages keep the same axes."""
    source = x.inputs[0] if x.op == "reshape" else x
    return source if source.ndim > x.ndim and source.shape[-kept:] == x.shape[-kept:] else x


def _unbroadcast(x: Node) -> Node:
    """A contraction shares an operand between batches only if it sees that it lacks their axes."""
    return x.inputs[0] if x.op == "broadcast" and x.inputs[0].shape[-2:] == x.shape[-2:] else x


def _product(a: Node, b: Node, dtype: dtypes.DType) -> Node:
    """a @ b, with its leading axes maybe split."""
    if a.dtype != b.dtype:  # PyTorch then raises its own error
        raise NotImplementedError(f"its operands are {a.dtype} and {b.dtype}")
    a, b = ops.cast(a, dtype), ops.cast(b, dtype)
    b = relabelled(b, (*a.shape[:-2], a.shape[-1], *b.shape[-1:])[: b.ndim])
    if a.ndim == b.ndim == 2:
        return ops.matmul(_unflattened(a, 1), b)
    left, right = _unflattened(a, 2), _unflattened(b, 2)
    if a.ndim == 3 and (left is a or right is b or left.shape[:-2] == right.shape[:-2]):
        batch = (right if left is a else left).shape[:-2]
        a, b = (reshaped(x, (*batch, *x.shape[-2:])) for x in (a, b))
        return ops.broadcast(ops.matmul(_unbroadcast(a), _unbroadcast(b)), (*a.shape[:-1], b.shape[-1]))
    return ops.matmul(a, b)


@lowers("mm.default bmm.default mv _int_mm")
def _matmul(call: Call, a: Node, b: Node) -> Node:
    return reshaped(_product(a, b, call.dtype), call.shape)


@lowers("addmm.default baddbmm.default addmv")
def _add_product(call: Call, x: Node, a: Node, b: Node, beta: Any, alpha: Any) -> Node:
    result = _product(a, b, call.dtype)
    if x.ndim > 1:
        result = reshaped(result, call.shape)
    x = relabelled(ops.cast(x, call.dtype), result.shape)
    if alpha != 1 or beta not in (0, 1):
        wide = dtypes.widened(call.dtype)
        result, x = mul(widen(result), typed(alpha, wide)), mul(widen(x), typed(beta, wide))
    return reshaped(result if beta == 0 else add(result, x), call.shape)


@lowers("_cdist_forward")
def _distances(call: Call, a: Node, b: Node, order: float, *mode: Any) -> Node:
    rows = reshaped(widen(a), (*a.shape[:-1], 1, a.shape[-1]))
    differences = sub(rows, reshaped(widen(b), (*b.shape[:-2], 1, *b.shape[-2:])))
    return norm(differences, order, [differences.ndim - 1])


@lowers("_pdist_forward")
def _pairwise_distances(call: Call, x: Node, order: float) -> Node:
    square = _distances(call, x, x, order)
    row, column = positions(square.shape, 0), positions(square.shape, 1)
    twice = mul(row, sub(2 * x.shape[0] - 3, row))
    place = sub(add(ops.elementwise("shr", twice, 1), column), 1)
    place = ops.where(less(row, column), place, sizes.product(call.shape))
    return ops.scatter(ops.const(0, square.dtype, call.shape), [place], square, mode="fill")
