"""How the points of a stage are dealt to groups and lanes."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from hal.base import sizes
from hal.base.dtypes import int32
from hal.base.sizes import Axis, Size, estimate
from hal.fusion.expr import Tensor
from hal.fusion.region import Stage, volume
from hal.kir.ir import Value
from hal.kir.target import Target
from hal.schedules.points import KernelBuilder, lane
from hal.schedules.spans import Box, held, span_of

LANES = 256  # in a group
TEAM_SIZES = tuple(1 << i for i in range(LANES.bit_length()))
_WIDEST = 8  # elements that one lane takes at a time
_FAN_IN = 8  # values that a lane combines from shared memory between two barriers
_GROUPS_PER_CORE = 4  # enough loads in flight to keep memory busy


def grid(k: KernelBuilder, *counts: Size, lanes: int = LANES) -> Iterator[tuple[Size, ...]]:
    """The loop over groups, one for each point of a space of these extents."""
    k.lane_count = lanes
    for group in k.groups(sizes.product(counts)):
        yield coordinates(k, k.size(group), counts)


def coordinates(k: KernelBuilder, flat: Size, counts: Sequence[Size]) -> tuple[Size, ...]:
    found = iter(sizes.unflatten(flat, tuple(n for n in counts if n != 1)))
    return tuple(0 if n == 1 else held(k, next(found)) for n in counts)


def parts_to_fill(target: Target, groups: Size, most: int) -> int:
    """Into how many parts, up to `most`, to cut the work of each of so many groups."""
    return max(min(_GROUPS_PER_CORE * target.cores // max(estimate(groups), 1), most), 1)


def part_counts(target: Target, groups: Size, most: int) -> list[int]:
    """The counts of parts, up to `most`, that are worth trying for the work of each of so many groups."""
    most = min(4 * parts_to_fill(target, groups, most), most)
    return [n for n in (1, 2, 3, 4, 6, 8, 12, 16, 32, 64, 128, 256, 512, 1024) if n <= most]


def power_of_two(count: int, most: int) -> int:
    """The least one that is at least `count`, up to `most`."""
    return min(1 << (max(count, 1) - 1).bit_length(), most)


class Space(NamedTuple):
    """Some axes of a box in C order, the last of them in vectors of `width`."""

    axes: tuple[Axis, ...]
    box: Box
    width: int = 1

    @property
    def counts(self) -> list[Size]:
        lengths = [span_of(self.box, axis).length for axis in self.axes]
        return lengths[:-1] + [sizes.ceil_div(n, self.width) for n in lengths[-1:]]

    @property
    def total(self) -> Size:
        return sizes.product(self.counts)

    def where(self, k: KernelBuilder, flat: Size) -> dict[Axis, Size]:
        index = list(coordinates(k, flat, self.counts))
        if self.width > 1:
            index[-1] = index[-1] * self.width + lane(self.width).size
        return {axis: span_of(self.box, axis).start + i for axis, i in zip(self.axes, index)}


def accesses(stage: Stage) -> list[tuple[Tensor, Size]]:
    return [(x.attr, x.at) for x in stage.loads] + [(store.tensor, store.at) for store in stage.stores]


def large(tensors: Iterable[Tensor], target: Target) -> frozenset[Tensor]:
    """Those that would push much else out of the last cache."""
    return frozenset(t for t in tensors if 2 * estimate(t.size) * t.dtype.itemsize > target.cache_bytes[2])


def read_once(stage: Stage, target: Target) -> frozenset[Tensor]:
    points = estimate(volume(stage.axes + stage.inner))
    return large((t for t in stage.reads if t not in stage.writes and 2 * estimate(t.size) > points), target)


def widest(tensors: Iterable[Tensor], target: Target) -> int:
    """The elements for one wide access to the narrowest of the tensors."""
    return min(target.vector_bytes // min(tensor.dtype.itemsize for tensor in tensors), _WIDEST)


def vector_width(places: Iterable[tuple[Tensor, Size]], axis: Axis, target: Target) -> int:
    """How many points of `axis` a lane should take together: enough for one wide access, where most of the
    accesses along it are contiguous and aligned."""
    moving = [(tensor, at) for tensor, at in places if axis in sizes.leaves(at)]
    if not moving or any(sizes.stride_of(at, axis) != 1 for _, at in moving):
        return 1
    width = widest((tensor for tensor, _ in moving), target)
    aligned = sum((at - axis.size) % width == 0 for _, at in moving)
    return width if 2 * aligned >= len(moving) and estimate(axis.extent) >= width else 1


class Team(NamedTuple):
    """Lanes that work on one result: `size` of them, `step` apart. Both are powers of two."""

    size: int
    step: int = 1

    def member(self, k: KernelBuilder) -> Value:
        return k.lane() // self.step % self.size

    def number(self, k: KernelBuilder) -> Value:
        """Which of the group's teams this lane is in."""
        return k.lane() // (self.step * self.size) * self.step + k.lane() % self.step

    def combine(self, k: KernelBuilder, x: Value, function: Callable[[Value, Value], Value]) -> Value:
        """The members' values combined in a fixed order; at least the first member gets the result. Every
        lane of the group must take part."""
        subgroup, distance = k.target.subgroup_lanes, self.step
        while distance < min(self.step * self.size, subgroup):
            partner = k.cast(k.lane(), int32) % subgroup ^ distance
            x = function(x, k.join([k.exchange(k.extract(x, i), partner) for i in range(x.width)]))
            distance *= 2
        if distance >= self.step * self.size:
            return x
        memory = k.shared(x.dtype, LANES * x.width)
        while (count := min(self.step * self.size // distance, _FAN_IN)) > 1:
            k.barrier()  # the last round's readers are done
            k.store(memory, k.lane() * x.width, x)
            k.barrier()
            first = k.lane() - k.lane() // distance % count * distance
            values = [k.load(memory, (first + i * distance) * x.width, x.width) for i in range(count)]
            while len(values) > 1:
                values = [function(a, b) for a, b in zip(values[::2], values[1::2])]
            x, distance = values[0], distance * count
        return x
