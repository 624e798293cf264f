"""Scaled dot-product attention, on [..., heads, tokens, features]."""

import math
from typing import Any

from hal.base import dtypes, sizes
from hal.base.sizes import Size
from hal.graph import ops
from hal.graph.node import Node
from hal.graph.ops import elementwise
from hal.graph.ops.pointwise import Operand
from hal.graph.shapes import broadcast_shapes, check_broadcasts_to
from hal.layers.activations import below_peak
from hal.layers.floats import like, widen


def attention(
    q: Node,
    k: Node,
    v: Node,
    mask: Node | None = None,
    causal: bool = False,
    scale: Operand | None = None,
    blind_gives_zero: bool = False,
) -> Node:
    """softmax(scale · q @ k.mT + mask) @ v, as `hal.nn.attention` describes it.

    A query that sees no key gives NaN, or zeros with `blind_gives_zero`.
    """
    if q.dtype in dtypes.FLOAT8:  # too narrow for scores and weights
        halves = [ops.cast(x, dtypes.bfloat16) for x in (q, k, v)]
        return ops.cast(
            attention(halves[0], halves[1], halves[2], mask, causal, scale, blind_gives_zero), q.dtype
        )
    _check_attention(q, k, v)
    groups = _groups(q, k, v)
    heads = q.shape[-3:-2] if groups else ()
    batch = (*broadcast_shapes(*(x.shape[: -3 if groups else -2] for x in (q, k, v))), *heads)
    shared = ["run"] if groups else []

    def labels(x: Node, *last: str) -> list[Any]:
        return [*range(len(last) - x.ndim, 0), *last]

    queries = _grouped(q, groups)
    outer = [*range(-len(batch), 0), *shared]
    inner = [*range(2 - max(q.ndim, k.ndim), 0), *shared]
    products = widen(
        ops.contract(queries, labels(queries, *shared, *"qe"), k, labels(k, *"ke"), [*inner, *"qk"])
    )
    scores = elementwise("mul", products, like(_default_scale(q) if scale is None else scale, products))
    if mask is not None:
        check_broadcasts_to(mask.shape, (*batch, q.shape[-2], k.shape[-2]))
        scores = masked(scores, _grouped(mask, groups))
    if causal:
        scores = masked(scores, elementwise("le", ops.iota(k.shape[-2]), ops.iota((q.shape[-2], 1))))
    weights = elementwise("exp", below_peak(scores, -1))
    left = ops.cast(weights, v.dtype)
    mixed = ops.contract(left, labels(left, *shared, *"qk"), v, labels(v, *"kf"), [*outer, *"qf"])
    result = elementwise("div", widen(mixed), ops.reduce("add", weights, -1, keepdims=True))
    if blind_gives_zero:
        result = ops.where(
            elementwise("eq", ops.reduce("max", scores, -1, keepdims=True), -math.inf), 0, result
        )
    return ops.reshape(ops.cast(result, v.dtype), (*batch, *result.shape[-2:]))


def _default_scale(q: Node) -> Operand:
    features = q.shape[-1]
    if isinstance(features, int):
        return 1 / math.sqrt(features or 1)
    return elementwise("rsqrt", ops.size_value(sizes.maximum(features, 1), dtypes.widened(q.dtype)))


def _check_attention(q: Node, k: Node, v: Node) -> None:
    if q.dtype not in dtypes.FLOATS:
        raise TypeError(f"attention takes floats, not {q.dtype}")
    if min(q.ndim, k.ndim, v.ndim) < 2 or q.shape[-1] != k.shape[-1] or k.shape[-2] != v.shape[-2]:
        raise ValueError(
            "attention needs q [..., queries, features], k [..., keys, features] and v [..., keys, outputs], "
            f"not shapes {q.shape}, {k.shape} and {v.shape}"
        )


def _groups(q: Node, k: Node, v: Node) -> Size:
    """The number of key heads if each serves several query heads, or 0 if broadcasting pairs them up."""
    heads, keys, values = (x.shape[-3] if x.ndim > 2 else 1 for x in (q, k, v))
    groups = values if keys == 1 else keys
    if 1 in (heads, groups) or heads == groups:
        return 0
    if not groups or heads % groups != 0:
        raise ValueError(f"{heads} query heads can't be shared out among {groups} key and value heads")
    return groups


def _grouped(x: Node, groups: Size) -> Node:
    """x with its heads split into [groups, the heads of a group]."""
    if not groups or x.ndim < 3:
        return x
    heads = (1, 1) if x.shape[-3] == 1 else (groups, x.shape[-3] // groups)
    return ops.reshape(x, (*x.shape[:-3], *heads, *x.shape[-2:]))


def masked(scores: Node, mask: Node) -> Node:
    if mask.dtype == dtypes.bool_:
        return ops.where(mask, scores, -math.inf)
    if mask.dtype not in dtypes.FLOATS:
        raise TypeError(f"a mask is bool (true to attend) or float (added to the scores), not {mask.dtype}")
    return elementwise("add", scores, ops.cast(mask, scores.dtype))
