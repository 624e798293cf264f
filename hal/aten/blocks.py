"""Layers for which PyTorch has one fused kernel and no decomposition, as the operators that they equal."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

aten = torch.ops.aten


def _multi_head_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    width: int,
    heads: int,
    weight: Tensor,
    bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    mask: Tensor | None = None,
    need_weights: bool = True,
    average_attn_weights: bool = True,
    mask_type: int | None = None,
) -> tuple[Tensor, Tensor | None]:
    """The mask hides where it is not zero. One of type 1 is [batch, keys]."""
    q, k, v = (
        torch.unflatten(functional.linear(*part), -1, (heads, -1)).transpose(1, 2)
        for part in zip((query, key, value), weight.chunk(3), bias.chunk(3))
    )
    seen = None if mask is None else (mask[:, None, None] if mask_type == 1 else mask) == 0
    mixed, shares = torch.ops.hal.attention(q, k, v, seen, False, None), None
    if need_weights:
        scores = q @ k.mT / math.sqrt(width // heads)
        shares = (scores if seen is None else scores.where(seen, -math.inf)).softmax(-1)
        shares = shares.mean(1) if average_attn_weights else shares
    return functional.linear(mixed.transpose(1, 2).flatten(2), out_weight, out_bias), shares


def _encoder_layer(x: Tensor, *given: Any, mask: Any = None, mask_type: Any = None) -> Tensor:
    attention, (gelu, norm_first, eps), norms, layers = given[:6], given[6:9], given[9:13], given[13:17]
    mask, mask_type = given[17:] + (mask, mask_type)[len(given) - 17 :]

    def attend(x: Tensor) -> Tensor:
        return _multi_head_attention(x, x, x, *attention, mask, False, False, mask_type)[0]  # type: ignore[call-arg]

    def feed(x: Tensor) -> Tensor:
        hidden = functional.linear(x, *layers[:2])
        return functional.linear(functional.gelu(hidden) if gelu else hidden.relu(), *layers[2:])

    for block, (scale, shift) in ((attend, norms[:2]), (feed, norms[2:])):
        if norm_first:
            x = x + block(functional.layer_norm(x, scale.shape, scale, shift, eps))
        else:
            x = functional.layer_norm(x + block(x), scale.shape, scale, shift, eps)
    return x


def _biased(gates: Tensor, bias: Tensor | None) -> Tensor:
    return gates if bias is None else gates + bias


def _lstm_cell(
    from_input: Tensor,
    from_state: Tensor,
    cell: Tensor,
    bias: Tensor | None = None,
    state_bias: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """The last result is a workspace that only PyTorch's own gradient reads."""
    gates = _biased(from_input, bias) + _biased(from_state, state_bias)
    write, keep, new, read = gates.chunk(4, 1)
    cell = keep.sigmoid() * cell + write.sigmoid() * new.tanh()
    return read.sigmoid() * cell.tanh(), cell, gates


def _gru_cell(
    from_input: Tensor,
    from_state: Tensor,
    state: Tensor,
    bias: Tensor | None = None,
    state_bias: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    ours, theirs = _biased(from_input, bias).chunk(3, 1), _biased(from_state, state_bias).chunk(3, 1)
    new = (ours[2] + (ours[0] + theirs[0]).sigmoid() * theirs[2]).tanh()
    return new + (ours[1] + theirs[1]).sigmoid() * (state - new), new


BLOCKS: dict[Any, Callable[..., Any]] = {
    aten._native_multi_head_attention.default: _multi_head_attention,
    aten._transformer_encoder_layer_fwd.default: _encoder_layer,
    aten._thnn_fused_lstm_cell.default: _lstm_cell,
    aten._thnn_fused_gru_cell.default: _gru_cell,
}
