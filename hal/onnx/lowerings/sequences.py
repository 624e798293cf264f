"""Sequences and optionals. A sequence is a list of nodes, or `Held` if only the run knows its length."""

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from hal.base import dtypes
from hal.graph import ops
from hal.graph.node import Node
from hal.graph.shapes import as_axis
from hal.layers.axes import select
from hal.onnx.lowerings.shapes import concatenated, pieces_of
from hal.onnx.site import Site
from hal.onnx.table import lowers
from hal.onnx.values import Held, Traced, on_host, stacked


@lowers("SequenceConstruct", "SequenceEmpty")
def construct(site: Site, *tensors: Node) -> list[Node]:
    return list(tensors)


def _edited(
    site: Site, edit: Callable[..., Any], sequence: Traced, position: Node | None, *more: Node
) -> Any:
    """`edit(the items, a position or None, *more)`, now or in each run."""
    if isinstance(sequence, list):
        return edit(sequence, None if position is None else site.integer(position), *more)
    if not isinstance(sequence, Held):
        raise TypeError("its first input must be a sequence")

    def run(items: list[Any], at: Any, *rest: Any) -> list[Any]:
        return [edit(items, None if at is None else on_host(at).item(), *rest)]

    return site.on_host(run, sequence, position, *more)[0]


def _position(items: list[Any], at: int, room: int = 0) -> int:
    if not -len(items) <= at < len(items) + room:
        raise IndexError(f"position {at} is outside a sequence of {len(items)} tensors")
    return at if at >= 0 else at + len(items)


@lowers("SequenceAt")
def item(site: Site, sequence: Traced, position: Node) -> Any:
    return _edited(site, lambda items, at: items[_position(items, at)], sequence, position)


@lowers("SequenceInsert")
def insert(site: Site, sequence: Traced, tensor: Node, position: Node | None = None) -> Any:
    def edit(items: list[Any], at: int | None, new: Any) -> list[Any]:
        at = len(items) if at is None else _position(items, at, room=1)
        return [*items[:at], new, *items[at:]]

    return _edited(site, edit, sequence, position, tensor)


@lowers("SequenceErase")
def erase(site: Site, sequence: Traced, position: Node | None = None) -> Any:
    def edit(items: list[Any], at: int | None) -> list[Any]:
        at = _position(items, -1 if at is None else at)
        return items[:at] + items[at + 1 :]

    return _edited(site, edit, sequence, position)


@lowers("SequenceLength")
def length(site: Site, sequence: Traced) -> Any:
    if isinstance(sequence, list):
        return ops.const(len(sequence), dtypes.int64)
    return _edited(site, lambda items, _: np.array(len(items), np.int64), sequence, None)


@lowers("SplitToSequence")
def split(site: Site, x: Node, lengths: Node | None = None) -> list[Node]:
    axis, s = as_axis(site["axis"], x.ndim), site.symbols
    if lengths is not None and lengths.ndim:
        return pieces_of(site, x, site.sizes(lengths))
    each, extent = site.size(lengths) if lengths is not None else 1, x.shape[axis]
    if not s.at_least(each, 1):
        raise ValueError(f"a piece can't have {s.value(each)} elements")
    count = s.fixed((extent + each - 1) // each)
    pieces = pieces_of(site, x, [each if i < count - 1 else extent - i * each for i in range(count)])
    return pieces if lengths is not None or site["keepdims"] else [select(piece, axis, 0) for piece in pieces]


@lowers("ConcatFromSequence")
def concat(site: Site, sequence: Traced) -> Node:
    device = site.session.device

    def in_stacks(items: list[Any]) -> list[Any]:
        """Adjacent tensors of one shape become one, whose count can then be a symbol."""
        return [stacked(list(run), device) for _, run in itertools.groupby(items, lambda x: x.shape)]

    if isinstance(sequence, list):
        stacks = [ops.reshape(x, (1, *x.shape)) for x in sequence]
    else:
        stacks = site.on_host(in_stacks, sequence)
    if not stacks:
        raise ValueError("the sequence is empty")
    rank = stacks[0].ndim
    axis = as_axis(site["axis"], rank if site["new_axis"] else rank - 1)
    pieces = [ops.transpose(x, [*range(1, axis + 1), 0, *range(axis + 1, rank)]) for x in stacks]
    if not site["new_axis"]:
        pieces = [
            ops.reshape(x, (*x.shape[:axis], x.shape[axis] * x.shape[axis + 1], *x.shape[axis + 2 :]))
            for x in pieces
        ]
    return concatenated(site, pieces, axis)


@lowers("Optional")
def optional(site: Site, x: Traced = None) -> Traced:
    return x


@lowers("OptionalHasElement")
def has_element(site: Site, x: Traced = None) -> Node:
    return ops.const(x is not None, dtypes.bool_)


@lowers("OptionalGetElement")
def element(site: Site, x: Traced) -> Traced:
    if x is None:
        raise ValueError("the optional is empty")
    return x
