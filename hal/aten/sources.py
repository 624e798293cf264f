"""Operators that make tensors: constants, ranges and random numbers."""

from typing import Any

import torch

from hal.aten.operands import neg, typed
from hal.aten.table import Call, lowers
from hal.base import dtypes
from hal.graph import ops
from hal.graph.node import Node
from hal.layers import random
from hal.layers.arithmetic import add, div, mul, sub
from hal.layers.floats import widen


def new_key() -> int:
    """From PyTorch's default generator, so that `torch.manual_seed` decides hal's numbers too."""
    return int(torch.empty((), dtype=torch.int64, device="cpu").random_())


def _filled(call: Call, value: Any) -> Node:
    return ops.broadcast(typed(value, call.dtype), call.shape)


# Zeros, because a program may compute with what it later ignores.
lowers("empty.memory_format empty_strided empty_permuted empty_like new_empty new_empty_strided")(
    lambda call, *_: _filled(call, 0)
)
lowers("zeros.default zeros_like new_zeros zero _efficientzerotensor")(lambda call, *_: _filled(call, 0))
lowers("ones.default ones_like new_ones")(lambda call, *_: _filled(call, 1))
lowers("full.default full_like new_full scalar_tensor fill")(lambda call, *given: _filled(call, given[-1]))


def _range(call: Call, start: Any, step: Any) -> Node:
    dtype = dtypes.widened(call.dtype)
    counts = ops.iota(call.shape, 0, dtype)
    counts = counts if step == 1 else mul(counts, typed(step, dtype))
    return counts if start == 0 else add(counts, typed(start, dtype))


lowers("arange.default")(lambda call, end: _range(call, 0, 1))
lowers("arange.start arange.start_step")(lambda call, start, end, step=1: _range(call, start, step))
lowers("prims::iota")(lambda call, length, start, step, requires_grad: _range(call, start, step))


def _uniform(call: Call) -> Node:
    return random.uniform(call.key(), call.shape, call.dtype)


def _normal(call: Call, mean: Any, deviation: Any) -> Node:
    draws = random.normal(call.key(), call.shape, dtypes.widened(call.dtype))
    return add(mul(draws, typed(deviation, draws.dtype)), typed(mean, draws.dtype))


lowers("rand.default rand_like.default")(lambda call, *_: _uniform(call))
lowers("randn.default randn_like.default")(lambda call, *_: random.normal(call.key(), call.shape, call.dtype))
lowers("normal")(lambda call, mean, deviation, *_: _normal(call, mean, deviation))
lowers("normal_functional")(lambda call, x, mean, deviation: _normal(call, mean, deviation))


@lowers("uniform")
def _uniform_between(call: Call, x: Node, *bounds: Any) -> Node:
    draws = widen(_uniform(call))
    low, high = (typed(bound, draws.dtype) for bound in bounds)
    return add(mul(draws, sub(high, low)), low)


@lowers("exponential")
def _exponential(call: Call, x: Node, rate: Any) -> Node:
    """Never 0, since sampling divides by it."""
    draws = random.uniform(call.key(), call.shape, dtypes.widened(call.dtype))
    return div(neg(ops.elementwise("log", ops.elementwise("max", draws, 2.0**-25))), typed(rate, draws.dtype))


@lowers("bernoulli")
def _bernoulli(call: Call, x: Node, chance: Any = None) -> Node:
    chance = x if chance is None else chance if isinstance(chance, Node) else typed(chance, dtypes.float32)
    return random.bernoulli(call.key(), call.shape, chance)


lowers("randint.default")(lambda call, high, shape: random.integers(call.key(), call.shape, 0, high))
lowers("randint.low")(lambda call, low, high, shape: random.integers(call.key(), call.shape, low, high))
lowers("randint_like.default")(lambda call, x, high: random.integers(call.key(), call.shape, 0, high))
lowers("randint_like.low_dtype")(
    lambda call, x, low, high: random.integers(call.key(), call.shape, low, high)
)
lowers("randperm.default")(lambda call, n: ops.sort(ops.random_bits(call.key(), call.shape), positions=True))


@lowers("native_dropout")
def _dropout(call: Call, x: Node, chance: Any, training: bool | None) -> tuple[Node, Node]:
    if training is False:
        return x, ops.const(True, dtypes.bool_)
    share = sub(1, typed(chance, dtypes.widened(x.dtype)))
    kept = random.bernoulli(call.key(), x.shape, share)
    return mul(widen(x), ops.where(kept, div(1, share), 0)), kept
