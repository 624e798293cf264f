"""Wide accesses to misaligned rows. Each row has a body of aligned vectors, and a few elements around it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from hal.base import sizes
from hal.base.sizes import Axis, Size, estimate
from hal.fusion.expr import Tensor
from hal.kir.target import Target
from hal.schedules.simt import lanes

_FEWEST_VECTORS = 24  # in a row; with fewer, the elements around them take as long


class Peeled(NamedTuple):
    """Every row has as many `vectors` and `ends`. Only the number of elements before the body differs."""

    length: Size
    head: Size
    vectors: Size
    width: int

    @property
    def ends(self) -> Size:
        return self.length - self.vectors * self.width

    def end(self, number: Size) -> Size:
        """The place in the row of one of the elements around the body."""
        is_after = sizes.minimum(sizes.maximum(number + 1 - self.head, 0), 1)
        return number + is_after * self.vectors * self.width


def peeled(places: Sequence[tuple[Tensor, Size]], axis: Axis, points: Size, target: Target) -> Peeled | None:
    """For work of so many points, if its large tensors have dense rows that are all misaligned alike."""
    moving = [(tensor, at) for tensor, at in places if axis in sizes.leaves(at)]
    large = [
        (tensor, at - axis.size) for tensor, at in moving if 2 * estimate(tensor.size) > estimate(points)
    ]
    if not large or any(sizes.stride_of(at, axis) != 1 for _, at in moving):
        return None
    width, start = lanes.widest([tensor for tensor, _ in moving], target), large[0][1]
    if start % width == axis.extent % width == 0 or estimate(axis.extent) < _FEWEST_VECTORS * width:
        return None
    if any(isinstance(leaf, sizes.Opaque) for leaf in sizes.leaves(start)):
        return None
    if any((other - start) % width != 0 for _, other in large):
        return None
    vectors = sizes.maximum(axis.extent - (width - 1), 0) // width
    return Peeled(axis.extent, sizes.round_up(start, width) - start, vectors, width)
