"""Kernels that record an operator through its lowering, its decomposition, or else run it on the CPU."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from hal.aten import DECLINED, DECOMPOSITIONS, LOWERINGS, Call, Spec, count_fallback, lower
from hal.aten.operands import Number, dtype_of
from hal.aten.sources import new_key
from hal.aten.table import Operator, parameters
from hal.base import dtypes
from hal.base.dtypes import DType
from hal.graph import ops
from hal.graph.node import Node
from hal.lazy.storage import lock
from hal.torch import tensors
from hal.torch.tensors import NAME, Results, is_lazy, layout_of

Args = Sequence[Any]
Keywords = dict[str, Any]

_MOST_SIGNATURES = 1 << 14
_signatures: dict[Any, tuple[type | None, Results, Call]] = {}


class Schedule:
    """While an optimiser steps, its numbers are arguments of the kernels, since they will vary."""

    stepping = False


def _scalar(value: Any, dtype: DType) -> Node:
    return Node("scalar", (), (), dtype, dtypes.to_bits(value, dtype))


def key() -> Node:
    return _scalar(new_key(), dtypes.uint64)


def _operand(given: Any, takes_numbers: bool, varies: bool = False) -> Any:
    if isinstance(given, torch.Tensor):
        if is_lazy(given):
            return tensors.node_of(given)
        dtype = dtype_of(given.dtype)
        return ops.const(given.item(), dtype) if dtype in dtypes.COMPLEX else _scalar(given.item(), dtype)
    if isinstance(given, (list, tuple)):
        return [_operand(x, takes_numbers) for x in given]
    if varies and takes_numbers and type(given) in (int, float):
        return Number(type(given), functools.partial(_scalar, given))
    return given


def _described(given: Any, by_type: bool = False) -> Any:
    if isinstance(given, torch.Tensor):
        return given.shape, given.stride(), given.dtype, given.is_cpu
    if isinstance(given, (list, tuple)):
        return tuple([_described(x) for x in given])
    return type(given) if by_type else (type(given), given)


def _on_meta(given: Any) -> Any:
    if not isinstance(given, torch.Tensor):
        return torch.device("meta") if isinstance(given, torch.device) else given
    if not is_lazy(given) and (given.ndim or not given.is_cpu):
        raise RuntimeError(
            f"Expected all tensors to be on the same device, but found {NAME}:0 and {given.device}"
        )
    return torch.empty_strided(given.shape, given.stride(), dtype=given.dtype, device="meta")


def _signature(op: Operator, args: Args, kwargs: Keywords) -> tuple[type | None, Results, Call]:
    """The type that holds the results, if there are several, and what each is like."""
    on_tensor, taken = bool(args) and isinstance(args[0], torch.Tensor), parameters(op)
    numbers = {x.name for x in taken if x.takes_numbers} if on_tensor and kwargs else ()
    seen = (
        op,
        torch.get_default_dtype(),
        *[_described(x, on_tensor and parameter.takes_numbers) for x, parameter in zip(args, taken)],
        *[(name, _described(x, name in numbers)) for name, x in kwargs.items()],
    )
    if seen not in _signatures:
        if len(_signatures) >= _MOST_SIGNATURES:
            _signatures.clear()
        found = op(*tree_map(_on_meta, args), **tree_map(_on_meta, kwargs))
        kind = None if isinstance(found, torch.Tensor) else type(found)
        results = [
            None if x is None else (layout_of(x)._replace(offset=0), x.dtype)
            for x in (found if kind else [found])
        ]
        return _signatures.setdefault(
            seen, (kind, results, Call([x and Spec(x[0].shape, dtype_of(x[1])) for x in results], key))
        )
    return _signatures[seen]


def _lowered(op: Operator, args: Args, kwargs: Keywords) -> tuple[type | None, Results, list[Node | None]]:
    if kwargs.get("generator") is not None:
        raise NotImplementedError("hal draws from PyTorch's default generator only")
    kind, results, call = _signature(op, args, kwargs)
    varies = (
        Schedule.stepping and torch.Tag.pointwise in op.tags and op.overloadpacket is not torch.ops.aten.pow
    )
    return (
        kind,
        results,
        lower(op, args, kwargs, call, functools.partial(_operand, varies=True) if varies else _operand),
    )


def pure(op: Operator, *args: Any, **kwargs: Any) -> Any:
    if op not in LOWERINGS:
        return _decomposed(op, args, kwargs)
    with lock:
        try:
            kind, results, nodes = _lowered(op, args, kwargs)
        except DECLINED as error:
            return on_cpu(op, args, kwargs, str(error))
        made = tensors.new_tensors(results, nodes)
    return kind(made) if kind else made[0]


def _decomposed(op: Operator, args: Args, kwargs: Keywords) -> Any:
    result = DECOMPOSITIONS[op](*args, **kwargs)
    if result is NotImplemented:
        return on_cpu(op, args, kwargs, "no decomposition covers these arguments")
    taken = {tensors.memory_of(x) for x in tree_leaves((args, kwargs)) if is_lazy(x)}

    def own(x: torch.Tensor) -> torch.Tensor:
        """A decomposition may give a view where the operator gives new memory."""
        x = x.clone() if tensors.memory_of(x) in taken or not layout_of(x).is_dense else x
        taken.add(tensors.memory_of(x))
        return x

    return tree_map_only(torch.Tensor, own, result)


def _check_target(target: torch.Tensor, shape: Any, dtype: torch.dtype) -> None:
    if tuple(target.shape) != tuple(shape):
        raise RuntimeError(
            f"output with shape {list(target.shape)} doesn't match the broadcast shape {list(shape)}"
        )
    if dtype != target.dtype and not torch.can_cast(dtype, target.dtype):
        raise RuntimeError(f"result type {dtype} can't be cast to the desired output type {target.dtype}")


def in_place(op: Operator, target: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    """`op` is the pure operator, whose result replaces its first operand."""
    if op in LOWERINGS and is_lazy(target):
        with lock:
            try:
                _, (result,), (node,) = _lowered(op, (target, *args), kwargs)
            except DECLINED:
                result = node = None
            if result is not None and node is not None:
                _check_target(target, node.shape, result[1])
                tensors.assign(target, ops.cast(node, dtype_of(target.dtype)))
                return target
    value = op(target, *args, **kwargs)
    _check_target(target, value.shape, value.dtype)
    return target.copy_(value)


def with_outputs(op: Operator, names: Sequence[str], *args: Any, **kwargs: Any) -> Any:
    """`op` is the pure operator, whose results go to the keyword arguments in `names`."""
    targets = [kwargs.pop(name) for name in names]
    if any(x.name == "dtype" and x.kwarg_only for x in op._schema.arguments) and kwargs.get("dtype") is None:
        kwargs["dtype"] = targets[0].dtype
    if not any(isinstance(x, torch.Tensor) for x in tree_leaves(args)):
        kwargs["device"] = targets[0].device
    found = op(*args, **kwargs)
    for target, value in zip(targets, found if len(targets) > 1 else [found]):
        _check_target(
            target if target.shape == value.shape else target.resize_(value.shape), value.shape, value.dtype
        )
        target.copy_(value)
    return tuple(targets) if len(targets) > 1 else targets[0]


def on_cpu(op: Operator, args: Args, kwargs: Keywords, reason: str) -> Any:
    """The counted fallback. What the operator writes is copied back."""
    schema = op._schema
    if any(x.alias_info and not x.alias_info.is_write for x in schema.returns):
        raise NotImplementedError(f"the device {NAME} doesn't have the view {op}")
    copies = {id(x): (x, tensors.to_host(x)) for x in tree_leaves((args, kwargs)) if is_lazy(x)}

    def moved(x: Any) -> Any:
        return copies[id(x)][1] if is_lazy(x) else torch.device("cpu") if isinstance(x, torch.device) else x

    found = op(*tree_map(moved, args), **tree_map(moved, kwargs))
    count_fallback(str(op), reason)
    given = {x.name: value for x, value in zip(schema.arguments, args)} | kwargs
    written = [given.get(x.name) for x in schema.arguments if x.alias_info and x.alias_info.is_write]
    originals = {id(host): x for x, host in (copies[id(x)] for x in tree_leaves(written) if is_lazy(x))}
    for x in originals.values():
        (x if x.shape == moved(x).shape else x.resize_(moved(x).shape)).copy_(moved(x))
    return tree_map_only(
        torch.Tensor, lambda x: originals[id(x)] if id(x) in originals else tensors.from_host(x), found
    )
