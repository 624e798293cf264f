"""PyTorch's dtypes and promotion, and arithmetic on nodes by name."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from hal.base import dtypes, sizes
from hal.base.dtypes import DType
from hal.base.sizes import Shape
from hal.graph import ops
from hal.graph.node import Node

TORCH_DTYPES: dict[DType, torch.dtype] = {dtype: getattr(torch, dtype.name) for dtype in dtypes.ALL}
_DTYPES = {theirs: ours for ours, theirs in TORCH_DTYPES.items()}

neg, maximum, minimum, unequal, not_ = (
    functools.partial(ops.elementwise, name) for name in ("neg", "max", "min", "ne", "not")
)


@dataclass(frozen=True)
class Number:
    """A Python number whose value each run passes. `node` makes a 0-d node of it in a given real dtype."""

    kind: type
    node: Callable[[DType], Node]


def dtype_of(dtype: torch.dtype) -> DType:
    if dtype not in _DTYPES:
        raise TypeError(f"hal has no {dtype}")
    return _DTYPES[dtype]


def typed(x: Any, dtype: DType) -> Node:
    """A node, number or size as a node of `dtype`. Integers wrap."""
    if isinstance(x, Node):
        return ops.cast(x, dtype)
    if isinstance(x, Number):
        return ops.cast(x.node(dtypes.real_of(dtype)), dtype)
    if isinstance(x, sizes.Poly):
        return ops.size_value(x, dtype)
    return ops.const(dtypes.literal(x, dtype), dtype)


def common_dtype(*operands: Any) -> DType:
    """PyTorch's promotion: 0-d tensors, and then numbers, count only if they are of a higher kind."""
    return _promoted(
        *[
            (x.dtype, bool(x.shape)) if isinstance(x, Node) else x.kind if isinstance(x, Number) else type(x)
            for x in operands
        ],
        default=torch.get_default_dtype(),
    )


@functools.cache
def _promoted(a: Any, b: Any, default: torch.dtype) -> DType:
    examples = (
        torch.empty((1,) * x[1], dtype=TORCH_DTYPES[x[0]], device="meta") if isinstance(x, tuple) else x(1)
        for x in (a, b)
    )
    return dtype_of(torch.result_type(*examples))


def working_dtype(dtype: DType, operands: Sequence[Any]) -> DType:
    """Arithmetic on narrow floats sees numbers in float32. If they lose nothing, nodes may stay narrow."""
    if dtype not in dtypes.NARROW_FLOATS:
        return dtype
    exact = (x.dtype == dtype or bool(x.shape) if isinstance(x, Node) else _holds(dtype, x) for x in operands)
    return dtype if all(exact) else dtypes.float32


def _holds(dtype: DType, number: Any) -> bool:
    return isinstance(number, (int, float)) and dtypes.literal(number, dtype) == number


def relabelled(x: Node, shape: Shape) -> Node:
    """x, with its extents other than 1 spelled as the last of `shape`, which PyTorch knows to be equal."""
    wanted = shape[len(shape) - x.ndim :]
    if wanted == x.shape or len(wanted) != x.ndim:
        return x
    same = tuple(
        m if n != 1 and sizes.estimate(n) == sizes.estimate(m) else n for n, m in zip(x.shape, wanted)
    )
    return x if same == x.shape else ops.slice(x, (0,) * x.ndim, same)


def reshaped(x: Node, shape: Sequence[Any]) -> Node:
    """`ops.reshape`, for symbolic shapes whose products are equal only under PyTorch's guards."""
    shape = tuple(shape)
    if sizes.estimate(sizes.product(shape)) != sizes.estimate(sizes.product(x.shape)):
        raise ValueError(f"shape {x.shape} doesn't have the elements of shape {shape}")
    source = x.inputs[0] if x.op == "reshape" else x
    return source if source.shape == shape else Node("reshape", (source,), shape, x.dtype)


def axis_of(dim: int, rank: int) -> int:
    """A 0-d tensor has an axis 0."""
    if not -max(rank, 1) <= dim < max(rank, 1):
        raise IndexError(f"dimension {dim} is out of range for {rank} dimensions")
    return dim % max(rank, 1)


def with_axis(x: Node) -> Node:
    return x if x.shape else ops.reshape(x, (1,))


def replaced(values: Sequence[Any], axis: int, value: Any) -> tuple[Any, ...]:
    return (*values[:axis], value, *values[axis + 1 :])


def positions(shape: Shape, axis: int) -> Node:
    """0, 1, 2 and so on along one axis of `shape`, with extent 1 along the others."""
    return ops.iota(replaced([1] * len(shape), axis, shape[axis]), axis)


def fixed(values: Sequence[Any], count: int = 0) -> list[int]:
    """Integers that shape a kernel. One stands for `count` of them."""
    if not all(isinstance(n, int) for n in values):
        raise NotImplementedError(f"{list(values)} must not vary between calls")
    return list(values) * count if count and len(values) == 1 else list(values)
