"""`torch.autocast("hal")`. Lowerings compute in float32 anyway, so only a few results need to stay wide."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from hal.aten.table import Operator, overloads
from hal.torch.tensors import NAME, is_lazy

_NARROW = """
    addmm addmv baddbmm bmm conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d
    convolution linear matmul mm mv scaled_dot_product_attention
"""
_WIDE = """
    binary_cross_entropy_with_logits cross_entropy_loss cumsum group_norm huber_loss kl_div l1_loss layer_norm
    log_softmax.int logsumexp.default mse_loss nll_loss_nd smooth_l1_loss softmax.int
"""
_AUTOCAST = torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastPrivateUse1)  # type: ignore[attr-defined]


def _with_casts(op: Operator, narrow: bool, *args: Any, **kwargs: Any) -> Any:
    dtype = torch.get_autocast_dtype(NAME) if narrow else torch.float32
    with torch._C._ExcludeDispatchKeyGuard(_AUTOCAST):
        casts = (
            x.to(dtype) if is_lazy(x) and x.is_floating_point() and x.dtype != torch.float64 else x
            for x in args
        )
        return op(*casts, **kwargs)


def kernels() -> Iterator[tuple[Operator, Callable[..., Any]]]:
    for names, narrow in ((_NARROW, True), (_WIDE, False)):
        for op in (op for name in names.split() for op in overloads(name)):
            yield op, functools.partial(_with_casts, op, narrow)
