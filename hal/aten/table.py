"""The table of lowerings, and how one is called."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import torch

from hal.aten.operands import relabelled, reshaped
from hal.base import sizes
from hal.base.dtypes import DType
from hal.base.sizes import Shape
from hal.graph import ops
from hal.graph.node import Node

Operator = Any  # a torch._ops.OpOverload
Lowering = TypeVar("Lowering", bound=Callable[..., Any])

LOWERINGS: dict[Operator, Callable[..., Any]] = {}
# What a lowering raises for a case that it doesn't cover. PyTorch then runs the operator, or refuses it too.
DECLINED = (NotImplementedError, TypeError, ValueError, IndexError, OverflowError)

# The results' specs say all that these do.
_OPTIONS = frozenset(
    {"dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking", "generator"}
)


class Spec(NamedTuple):
    shape: Shape
    dtype: DType


class Call(NamedTuple):
    """What PyTorch says of an operator's results, and a source of keys for random numbers."""

    results: Sequence[Spec | None]
    key: Callable[[], Node]

    @property
    def shape(self) -> Shape:
        return next(filter(None, self.results)).shape

    @property
    def dtype(self) -> DType:
        return next(filter(None, self.results)).dtype


def is_composite(op: Operator) -> bool:
    """Whether PyTorch takes it apart by itself, before autograd."""
    has_kernel = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, op.name())
    return has_kernel("CompositeImplicitAutograd") and not (has_kernel("CPU") or has_kernel("CUDA"))


def overloads(name: str) -> Iterator[Operator]:
    """The pure operators that "add", "max.dim" or "prims::var" names. Some exist only in some versions."""
    namespace, _, name = name.rpartition("::")
    name, _, overload = name.partition(".")
    packet = getattr(getattr(torch.ops, namespace or "aten"), name, None)
    for op in (getattr(packet, x) for x in (packet.overloads() if packet else ()) if overload in ("", x)):
        if torch._C._dispatch_has_kernel(op.name()) and not op._schema.is_mutable:
            yield op


def lowers(names: str) -> Callable[[Lowering], Lowering]:
    """Enters a function in the table. It takes a Call, and then every argument in the schema's order.

    Tensors are nodes, and sizes may be symbolic. Its results are cast and shaped as the Call says.
    """

    def enter(lowering: Lowering) -> Lowering:
        for op in (op for name in names.split() for op in overloads(name)):
            if not is_composite(op):
                LOWERINGS[op] = lowering
        return lowering

    return enter


class Parameter(NamedTuple):
    name: str
    default: Any
    takes_numbers: bool  # a Python number here is a value, and not a size or an option


@functools.cache
def parameters(op: Operator) -> list[Parameter]:
    return [
        Parameter(x.name, x.default_value, str(x.type) in ("Tensor", "number", "Optional[number]"))
        for x in op._schema.arguments
        if not (x.kwarg_only and x.name in _OPTIONS)
    ]


def lower(
    op: Operator,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    call: Call,
    convert: Callable[[Any, bool], Any],
) -> list[Node | None]:
    """The nodes of an operator's results. `convert` gets each argument, and whether it takes numbers."""
    if op not in LOWERINGS:
        raise NotImplementedError("it has no lowering")
    if kwargs.get("generator") is not None:
        raise NotImplementedError("hal draws from PyTorch's default generator only")
    operands = [
        convert(args[i] if i < len(args) else kwargs.get(name, default), takes_numbers)
        for i, (name, default, takes_numbers) in enumerate(parameters(op))
    ]
    if all(spec is None or 0 in spec.shape for spec in call.results):
        return [spec and ops.empty(*spec) for spec in call.results]
    found = LOWERINGS[op](call, *operands)
    nodes = [found] if isinstance(found, Node) else found
    return [spec and _fitted(node, spec) for node, spec in zip(nodes, call.results, strict=True)]


def _fitted(node: Node | None, spec: Spec) -> Node:
    """Adds or drops axes of 1, or else broadcasts."""
    if node is None or 0 in spec.shape:
        return ops.const(0, spec.dtype, spec.shape)
    node = ops.cast(node, spec.dtype)
    if node.shape == spec.shape:
        return node
    ours, theirs = ([sizes.estimate(n) for n in shape if n != 1] for shape in (node.shape, spec.shape))
    if ours == theirs and [n == 1 for n in node.shape] != [n == 1 for n in spec.shape]:
        return reshaped(node, spec.shape)
    return ops.broadcast(relabelled(node, spec.shape), spec.shape)
