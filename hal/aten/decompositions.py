"""The operators that PyTorch's own Python definitions take apart into those in the table."""

from collections.abc import Callable
from typing import Any

import torch
from torch._decomp import core_aten_decompositions, decomposition_table

from hal.aten.attention import scaled_dot_product_attention
from hal.aten.blocks import BLOCKS
from hal.aten.table import LOWERINGS, Operator, is_composite, overloads

_BEYOND_CORE = """
    _addmm_activation _batch_norm_no_update _batch_norm_with_update_functional _native_batch_norm_legit
    _native_batch_norm_legit_functional as_strided_copy batch_norm_backward bucketize cauchy dist geometric
    ldexp log_normal mish_backward narrow_copy native_batch_norm permute_copy silu_backward tril_indices
    triu_indices unbind_copy view_copy hann_window
"""
# Their gradients have no lowering, so autograd is shown the parts.
_DIFFERENTIATED = """
    _upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d grid_sampler_2d hardshrink
    multi_margin_loss softshrink upsample_bicubic2d upsample_bilinear2d upsample_linear1d upsample_nearest1d
    upsample_nearest2d upsample_nearest3d upsample_trilinear3d _thnn_fused_gru_cell _thnn_fused_lstm_cell
"""
_FOR_EACH = """
    abs add addcdiv addcmul clamp_max clamp_min div exp lerp log maximum minimum mul neg pow reciprocal rsqrt
    sign sqrt sub
"""


def _for_each(name: str) -> Callable[..., list[torch.Tensor]]:
    """An optimiser's operator on lists, one tensor at a time."""

    def each(*args: Any, **kwargs: Any) -> list[torch.Tensor]:
        count = next(len(x) for x in args if isinstance(x, (list, tuple)))
        rows = zip(*(x if isinstance(x, (list, tuple)) else [x] * count for x in args))
        if name.startswith("addc"):
            return [getattr(torch, name)(*row[:3], value=(*row, 1)[3]) for row in rows]
        function = {"maximum": "clamp_min", "minimum": "clamp_max"}.get(name, name)
        return [getattr(torch, function)(*row, **kwargs) for row in rows]

    return each


def _multinomial(chances: torch.Tensor, count: int, replacement: bool = False, **options: Any) -> Any:
    """The winners of a race between exponential clocks, as in PyTorch's own kernels."""
    if options.get("generator") is not None or (replacement and count > 1):
        return NotImplemented
    speeds = chances / torch.ops.aten.exponential(chances.float())
    return speeds.argmax(-1, keepdim=True) if count == 1 else speeds.topk(count).indices


def _table() -> dict[Operator, Callable[..., Any]]:
    table: dict[Operator, Callable[..., Any]] = dict(core_aten_decompositions().items())  # type: ignore[no-untyped-call]
    beyond = (op for name in (_BEYOND_CORE + _DIFFERENTIATED).split() for op in overloads(name))
    table |= {op: decomposition_table[op] for op in beyond if op in decomposition_table}
    for name in _FOR_EACH.split():
        listed = overloads(f"_foreach_{name}")
        table |= {op: _for_each(name) for op in listed if "addc" not in name or op._overloadname != "Tensor"}
    aten = torch.ops.aten
    table[aten._foreach_norm.Scalar] = lambda xs, order=2, dtype=None: [
        torch.linalg.vector_norm(x, order, dtype=dtype) for x in xs
    ]
    table[aten._foreach_copy.default] = lambda xs, ys, *_: [aten.copy(x, y) for x, y in zip(xs, ys)]
    table[aten.multinomial.default] = _multinomial
    table |= BLOCKS
    return {
        op: rule
        for op, rule in table.items()
        if op not in LOWERINGS and torch._C._dispatch_has_kernel(op.name())
    }


DECOMPOSITIONS = _table()
# These take the place of an operator before autograd sees it.
COMPOSITES: dict[Operator, Callable[..., Any]] = {
    **{
        op: DECOMPOSITIONS[op]
        for name in _DIFFERENTIATED.split()
        for op in overloads(name)
        if op in DECOMPOSITIONS and not is_composite(op)
    },
    torch.ops.aten.scaled_dot_product_attention.default: scaled_dot_product_attention,
}
