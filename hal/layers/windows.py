"""Transposed convolution and pooling, over the trailing axes."""

import math
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

from hal.base import dtypes, sizes
from hal.base.sizes import Size
from hal.graph import ops
from hal.graph.node import Node
from hal.graph.ops import elementwise
from hal.graph.ops.reductions import identity
from hal.layers.floats import widen

Widths: TypeAlias = Sequence[tuple[Size, Size]]


def conv_transpose(
    x: Node,
    weight: Node,
    steps: Sequence[int],
    padding: Widths,
    dilations: Sequence[int],
    groups: int = 1,
    output_padding: Sequence[Size] = (),
) -> Node:
    """The adjoint of `ops.conv`, for a weight of [channels, outputs / groups, window...]."""
    if weight.ndim != x.ndim or weight.shape[0] != x.shape[1] or x.shape[1] % groups != 0:
        raise ValueError(f"a weight of shape {weight.shape} in {groups} groups doesn't fit x of {x.shape}")
    channels, outputs, *window = weight.shape
    extras = output_padding or [0] * len(window)
    if max(steps) > 1 and all(
        step == 1 or (gap == 1 and n % step == 0)
        for n, step, gap in zip(window, steps, dilations, strict=True)
    ):
        whole = _by_phases(x, weight, steps, dilations, groups)
        return ops.pad(
            whole,
            [
                (0, 0),
                (0, 0),
                *((-before, extra - after) for (before, after), extra in zip(padding, extras, strict=True)),
            ],
        )
    widths = [
        (gap * (n - 1) - before, gap * (n - 1) - after + extra)
        for n, gap, (before, after), extra in zip(window, dilations, padding, extras, strict=True)
    ]
    weight = ops.reshape(ops.flip(weight, range(2, x.ndim)), (groups, channels // groups, outputs, *window))
    weight = ops.transpose(weight, (0, 2, 1, *range(3, weight.ndim)))
    weight = ops.reshape(weight, (groups * outputs, channels // groups, *window))
    return ops.conv(x, weight, [1] * len(window), widths, dilations, groups, steps)


def _by_phases(x: Node, weight: Node, steps: Sequence[int], dilations: Sequence[int], groups: int) -> Node:
    """Without padding. Each position within a step is a channel of its own, so no zeros are multiplied."""
    (channels, outputs, *window), rank = weight.shape, len(steps)
    taps = [n // step for n, step in zip(window, steps)]
    weight = ops.reshape(weight, (channels, outputs, *(n for pair in zip(taps, steps) for n in pair)))
    weight = ops.transpose(weight, (0, 1, *range(3, weight.ndim, 2), *range(2, weight.ndim, 2)))
    weight = ops.reshape(weight, (channels, outputs * math.prod(steps), *taps))
    y = conv_transpose(x, weight, [1] * rank, [(0, 0)] * rank, dilations, groups)
    batch, counts = x.shape[0], y.shape[2:]
    y = ops.reshape(y, (batch, groups * outputs, *steps, *counts))
    y = ops.transpose(y, (0, 1, *(axis for i in range(2, 2 + rank) for axis in (i + rank, i))))
    return ops.reshape(y, (batch, groups * outputs, *(n * step for n, step in zip(counts, steps))))


class Pooling(NamedTuple):
    """Where the windows lie. With `ceil_mode`, a last one may overhang, unless it starts in the padding."""

    window: Sequence[int]
    steps: Sequence[int]
    padding: Widths
    dilations: Sequence[int]
    ceil_mode: bool = False

    def widths(self, x: Node) -> Widths:
        """The padding, with the overhang."""
        if not self.ceil_mode:
            return self.padding
        widths = []
        for n, extent, step, (before, after), gap in zip(x.shape[-len(self.window) :], *self[:4]):
            span = (extent - 1) * gap + 1
            last = sizes.minimum((n + before + after - span + step - 1) // step, (n + before - 1) // step)
            widths.append((before, last * step + span - n - before))
        return widths

    def reduce(self, kind: str, x: Node) -> Node:
        return ops.reduce_window(kind, x, self.window, self.steps, self.widths(x), self.dilations)

    def windows(self, x: Node, fill: float) -> Node:
        """[..., positions..., window...]"""
        padded = ops.pad(x, [*[(0, 0)] * (x.ndim - len(self.window)), *self.widths(x)], fill)
        return ops.windows(padded, self.window, self.steps, self.dilations)


def max_pool_positions(x: Node, pooling: Pooling) -> Node:
    """Where each window's first maximum or NaN lies, counted through the pooled axes in C order."""
    rank = len(pooling.window)
    space = x.shape[-rank:]
    values = pooling.windows(x, identity("max", x.dtype))
    places = pooling.windows(ops.reshape(ops.iota(sizes.product(space)), space), 2**63 - 1)
    hit = elementwise("eq", values, ops.reduce("max", values, range(-rank, 0), keepdims=True))
    if x.dtype in dtypes.FLOATS:
        hit = elementwise("or", hit, elementwise("ne", values, values))
    return ops.reduce("min", ops.where(hit, places, 2**63 - 1), range(-rank, 0))


def pool_counts(x: Node, pooling: Pooling, count_padding: bool) -> Node:
    """What an average divides each window's sum by, in x's dtype. An overhang never counts."""
    if count_padding and not pooling.ceil_mode:
        return ops.const(math.prod(pooling.window), x.dtype)
    inside, widths = ops.const(1, x.dtype, x.shape[-len(pooling.window) :]), pooling.widths(x)
    if count_padding:
        inside = ops.pad(inside, pooling.padding, 1)
        widths = [(0, whole - after) for (_, whole), (_, after) in zip(widths, pooling.padding)]
    return ops.reduce_window("add", inside, pooling.window, pooling.steps, widths, pooling.dilations)


def avg_pool(x: Node, pooling: Pooling, count_padding: bool = True) -> Node:
    y = widen(x)
    return ops.cast(
        elementwise("div", pooling.reduce("add", y), pool_counts(y, pooling, count_padding)), x.dtype
    )
