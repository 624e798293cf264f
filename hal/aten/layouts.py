"""Between a tensor's elements and the memory that its strides place them in."""

import itertools
from typing import NamedTuple

from hal.aten.operands import reshaped
from hal.base import sizes
from hal.base.sizes import Shape, Size
from hal.graph import ops
from hal.graph.node import Node


class Layout(NamedTuple):
    """Counted in elements. No stride is negative."""

    shape: Shape
    strides: Shape
    offset: Size = 0

    @property
    def order(self) -> list[int]:
        """The axes that move through memory, from the slowest on."""
        moving = [i for i, (n, stride) in enumerate(zip(self.shape, self.strides)) if n != 1 and stride != 0]
        return sorted(moving, key=lambda i: -sizes.estimate(self.strides[i]))

    @property
    def span(self) -> Size:
        """The elements from the first to the last."""
        return (
            0 if 0 in self.shape else 1 + sum((n - 1) * stride for n, stride in zip(self.shape, self.strides))
        )

    @property
    def is_packed(self) -> bool:
        """Whether it leaves no gaps. It may be broadcast."""
        order = self.order
        extents = tuple(self.shape[i] for i in order)
        return 0 in self.shape or tuple(self.strides[i] for i in order) == sizes.dense_strides(extents)

    @property
    def is_dense(self) -> bool:
        """Whether it leaves no gaps and repeats nothing."""
        return self.is_packed and (0 in self.shape or len(self.order) == sum(n != 1 for n in self.shape))

    @property
    def memory_shape(self) -> Shape:
        """A shape for the span, in which the view is as plain as can be."""
        if self.is_dense and self.order == sorted(self.order):
            return self.shape
        return tuple(self.shape[i] for i in self.order) if self.is_packed and self.span != 0 else (self.span,)


def read(memory: Node, layout: Layout) -> Node:
    """A view of the memory's elements in C order. Slices and transposes fuse better than strides do."""
    if 0 in layout.shape:
        return ops.empty(layout.shape, memory.dtype)
    order = layout.order
    block = _block(memory, layout, order)
    if block is None:
        return ops.strided(memory, layout.shape, layout.strides, layout.offset)
    if order != sorted(order):
        block = ops.transpose(
            reshaped(block, [layout.shape[i] for i in order]), map(order.index, sorted(order))
        )
    block = reshaped(block, [n if i in order else 1 for i, n in enumerate(layout.shape)])
    return ops.broadcast(block, layout.shape)


def _block(memory: Node, layout: Layout, order: list[int]) -> Node | None:
    """The view's elements in the memory's order, if they are a block of the memory in some shape."""
    count, extents = sizes.product(memory.shape), [layout.shape[i] for i in order]
    if layout.offset == 0 and sizes.product(extents) == count and layout.is_packed:
        return memory
    pitches = [count, *(layout.strides[i] for i in order), 1]
    if not all(isinstance(n, int) for n in (*pitches, *extents, layout.offset)):
        return None
    if any(outer % inner for outer, inner in itertools.pairwise(pitches)):
        return None
    whole = tuple(outer // inner for outer, inner in itertools.pairwise(pitches))
    starts, extents = sizes.unflatten(layout.offset, whole), [*extents, 1]
    if not all(sizes.nonnegative(n - start - extent) for n, start, extent in zip(whole, starts, extents)):
        return None
    rank = len(whole) - (whole[-1] == 1)
    return ops.slice(reshaped(memory, whole[:rank]), starts[:rank], extents[:rank])


def in_memory_order(value: Node, layout: Layout) -> Node:
    """The memory of a dense tensor."""
    order = layout.order
    if order == sorted(order):
        return value
    return ops.transpose(
        reshaped(value, [layout.shape[i] for i in sorted(order)]), map(sorted(order).index, order)
    )


def written(memory: Node, layout: Layout, value: Node) -> Node:
    """The memory, with `value` in the view."""
    if layout.offset == 0 and sizes.product(layout.shape) == sizes.product(memory.shape) and layout.is_dense:
        return in_memory_order(value, layout)
    return ops.assign(memory, value, layout.strides, layout.offset)


def stored(value: Node, layout: Layout) -> Node:
    """The memory of a new tensor, in whichever shape it was computed."""
    if not layout.is_dense:
        kept = [1 if stride == 0 else n for n, stride in zip(layout.shape, layout.strides)]
        value = ops.slice(value, [0] * value.ndim, kept)
        return ops.assign(ops.const(0, value.dtype, (layout.span,)), value, layout.strides)
    memory = in_memory_order(value, layout)
    return memory.inputs[0] if memory.op == "reshape" else memory
