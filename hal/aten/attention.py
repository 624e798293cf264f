"""Attention, in place of the kernels that PyTorch would choose between for each device."""

import math
from typing import Any

import torch

from hal.aten.operands import relabelled, reshaped, typed, unequal, with_axis
from hal.aten.table import Call, lowers
from hal.base import dtypes
from hal.graph import ops
from hal.graph.node import Node
from hal.layers.arithmetic import at_most, both
from hal.layers.attention import attention

Tensor = torch.Tensor


def _spelled_out(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    causal: bool,
    scale: float | None,
    dropout: float = 0,
) -> Tensor:
    if q.ndim > 2:
        k, v = (
            x.repeat_interleave(q.shape[-3] // x.shape[-3], -3)
            if x.ndim > 2 and 1 < x.shape[-3] < q.shape[-3]
            else x
            for x in (k, v)
        )
    factor = 1 / torch.sym_sqrt(torch.sym_max(q.shape[-1], 1)) if scale is None else scale  # type: ignore[no-untyped-call]
    scores = (q @ k.mT).to(torch.promote_types(q.dtype, torch.float32)) * factor
    if causal:
        rows, columns = (torch.arange(x.shape[-2], device=q.device) for x in (q, k))
        scores = scores.masked_fill(columns > rows[:, None], -math.inf)
    if mask is None:
        weights = scores.softmax(-1)
    else:
        scores = scores.masked_fill(~mask, -math.inf) if mask.dtype == torch.bool else scores + mask
        weights = torch._safe_softmax(scores, -1)
    return (torch.dropout(weights, dropout, True) if dropout else weights).to(v.dtype) @ v


_library = torch.library.Library("hal", "DEF")  # type: ignore[no-untyped-call]
_library.define("attention(Tensor q, Tensor k, Tensor v, Tensor? mask, bool causal, float? scale) -> Tensor")  # type: ignore[no-untyped-call]
_library.impl("attention", _spelled_out, "CompositeExplicitAutograd")  # type: ignore[no-untyped-call]


def _result(q: Tensor, k: Tensor, v: Tensor, *options: Any) -> Tensor:
    batch = torch.broadcast_shapes(q.shape[:-2], *((*x.shape[:-3], 1)[: x.ndim - 2] for x in (k, v)))  # type: ignore[no-untyped-call]
    heads = [x.shape[-3] for x in (q, k, v) if x.ndim > 2 and x.shape[-3] != 1][:1] or batch[-1:]
    return q.new_empty((*batch[:-1], *heads, q.shape[-2], v.shape[-1]))


torch.library.register_fake("hal::attention", _result, lib=_library)


def scaled_dot_product_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """One operator, or, for autograd and dropout, the operators that it is made of."""
    operands = [x for x in (q, k, v, attn_mask) if x is not None]
    torch._check(q.dtype == k.dtype == v.dtype, lambda: "query, key and value must have one dtype")  # type: ignore[no-untyped-call]
    if not enable_gqa:
        torch.broadcast_shapes(*(x.shape[:-2] for x in (q, k, v)))  # type: ignore[no-untyped-call]
    if dropout_p or k.shape[-2] == 0 or (torch.is_grad_enabled() and any(x.requires_grad for x in operands)):
        with torch._C._DisableAutocast():
            return _spelled_out(q, k, v, attn_mask, is_causal, scale, dropout_p)
    result: Tensor = torch.ops.hal.attention(q, k, v, attn_mask, is_causal, scale)
    return result


def _unrepeated(x: Node) -> Node:
    """Keys or values, without the copies that a model made for each run of query heads."""
    runs = x.inputs[0] if x.op == "reshape" else x
    if x.ndim != 4 or runs.op != "broadcast" or runs.ndim != 5 or runs.shape[-2:] != x.shape[-2:]:
        return x
    batch, groups, _, *last = runs.shape
    if batch != x.shape[0] or runs.inputs[0].shape != (batch, groups, 1, *last):
        return x
    return reshaped(runs.inputs[0], (batch, groups, *last))


@lowers("hal::attention")
def _attention(call: Call, q: Node, k: Node, v: Node, mask: Node | None, causal: bool, scale: Any) -> Node:
    mask = None if mask is None else relabelled(mask, (*call.shape[:-1], k.shape[-2]))
    v = relabelled(v, (*v.shape[:-2], k.shape[-2], v.shape[-1]))
    if (
        q.shape[:-2] == k.shape[:-2] == v.shape[:-2]
        and _unrepeated(k).shape[:-2] == _unrepeated(v).shape[:-2]
    ):
        k, v = _unrepeated(k), _unrepeated(v)
    factor = None if scale is None else typed(scale, dtypes.widened(q.dtype))
    result = attention(q, k, v, mask, causal, factor)
    if mask is None:
        return result
    # A query that sees no key gives zeros. Telling that from the mask leaves the softmax free to run online.
    seen = mask if mask.dtype == dtypes.bool_ else unequal(mask, -math.inf)
    if causal:
        seen = both(seen, at_most(ops.iota(k.shape[-2]), ops.iota((q.shape[-2], 1))))
    return ops.where(ops.reduce("max", with_axis(seen), -1, keepdims=True), result, 0)
