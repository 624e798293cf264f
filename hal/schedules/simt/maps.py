"""Stages with no inner loop: neighbouring lanes take neighbouring vectors."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import NamedTuple

from hal.base import sizes
from hal.base.sizes import Axis, Size, estimate
from hal.fusion.region import Stage, volume
from hal.kir.target import Target
from hal.schedules.collector import Collector
from hal.schedules.points import KernelBuilder, Point, lane, store_together
from hal.schedules.simt import lanes, transposes
from hal.schedules.simt.lanes import LANES, Space
from hal.schedules.simt.peeling import Peeled, peeled
from hal.schedules.spans import Box, below, span_of

_NARROW_POINTS = 4  # for each lane, where one scalar in flight wouldn't keep memory busy
_LIGHT = 24  # operations; a lane that has more takes two vectors, to have more in flight
_HEAVY = 64
_STRIP, _WIDE_STRIP = 8, 2  # rows, of scalars and of vectors
_PEELED_POINTS = 32  # for each lane of the device, at least
_COUNTS = (1, 2, 4, 8, 16)  # of rows or points, for the tuner


class _Work(NamedTuple):
    groups: Size
    emit: Callable[[KernelBuilder, Size], None]  # for one of them


def _space(target: Target, stage: Stage, box: Box) -> Space:
    if not stage.axes or stage.axes[-1] in box:
        return Space(stage.axes, box)
    last, places = stage.axes[-1], lanes.accesses(stage)
    width, points = lanes.vector_width(places, last, target), estimate(volume(stage.axes))
    if len(stage.exprs) > _HEAVY and points <= LANES * target.cores:  # it takes as long as one lane does
        return Space(stage.axes, box)
    for tensor, at in places:
        # A misaligned vector moves an element at a time, and those of neighbouring lanes should be close.
        if last in sizes.leaves(at) and (at - last.size) % width != 0 and 2 * estimate(tensor.size) > points:
            width = min(width, max(4 // min(t.dtype.itemsize for t, _ in places), 1))
    return Space(stage.axes, box, width)


def each_point(k: KernelBuilder, space: Space) -> Iterator[Point]:
    """The loop over the grid, with a lane for each point of the space."""
    for (group,) in lanes.grid(k, sizes.ceil_div(space.total, LANES)):
        yield from _own_points(k, space, group)


def _own_points(k: KernelBuilder, space: Space, group: Size) -> Iterator[Point]:
    flat = k.lane() + group * LANES
    with k.when(flat < space.total):
        yield from _points(k, space, k.size(flat))


def _points(k: KernelBuilder, space: Space, flat: Size) -> Iterator[Point]:
    """The point at `flat`; twice if the last vector may be ragged, as only that one needs a mask."""
    where, width = space.where(k, flat), space.width
    if width == 1 or span_of(space.box, space.axes[-1]).length % width == 0:
        yield Point(k, where, width)
        return
    last = space.axes[-1]
    room = last.extent - (where[last] - lane(width).size)
    with k.when(k.value(room) >= width):
        yield Point(k, where, width)
    with k.otherwise():
        yield Point(k, where, width, below(k, room, width))


def emit_map(k: KernelBuilder, stage: Stage, box: Box) -> None:
    """One group does all of the box."""
    space = _space(k.target, stage, box)
    for flat in k.range(k.lane(), space.total, LANES, unroll=2):
        for point in _points(k, space, k.size(flat)):
            point.store(stage.stores)


def _plainly(stage: Stage, space: Space) -> _Work:
    def emit(k: KernelBuilder, group: Size) -> None:
        for point in _own_points(k, space, group):
            point.store(stage.stores)

    return _Work(sizes.ceil_div(space.total, LANES), emit)


def _in_strips(stage: Stage, width: int, height: int) -> _Work:
    """A lane goes down a few rows, which share a stencil's loads."""
    *others, rows, columns = stage.axes
    strips = Axis(rows.number, sizes.ceil_div(rows.extent, height))
    space = Space((*others, strips, columns), {}, width)

    def emit(k: KernelBuilder, group: Size) -> None:
        for point in _own_points(k, space, group):
            where = {axis: point.where[axis] for axis in (*others, columns)}
            top = point.where[strips] * height
            with k.when(k.value(0 if rows.extent % height == 0 else top + height) <= rows.extent):
                points = [Point(k, {**where, rows: top + i}, width, point.mask) for i in range(height)]
                store_together(points, stage.stores)
            with k.otherwise():
                for row in k.range(top, rows.extent):
                    Point(k, {**where, rows: k.size(row)}, width, point.mask).store(stage.stores)

    return _Work(sizes.ceil_div(space.total, LANES), emit)


def _in_runs(stage: Stage, space: Space, count: int) -> _Work:
    def emit(k: KernelBuilder, group: Size) -> None:
        first = k.lane() + group * LANES * count
        with k.when(first + (count - 1) * LANES < space.total):
            points = [Point(k, space.where(k, k.size(first + i * LANES)), space.width) for i in range(count)]
            store_together(points, stage.stores)
        with k.otherwise():
            for flat in k.range(first, space.total, LANES):
                Point(k, space.where(k, k.size(flat)), space.width).store(stage.stores)

    return _Work(sizes.ceil_div(space.total, LANES * count), emit)


def _plan(out: Collector, stage: Stage) -> list[_Work]:
    if turning := transposes.plan(stage, out.target):
        return [_Work(turning.groups, turning.emit)]
    if row := _peeled(stage, out.target):
        *others, last = stage.axes
        along, end = Axis(last.number, row.vectors * row.width), Axis(last.number, row.ends)
        body = stage.over((*others, along), (), {last: row.head + along.size})
        ends = stage.over((*others, end), (), {last: row.end(end.size)})
        return [_plainly(ends, Space(ends.axes, {})), _dealt(out, body, Space(body.axes, {}, row.width))]
    return [_dealt(out, stage, _space(out.target, stage, {}))]


def _peeled(stage: Stage, target: Target) -> Peeled | None:
    """Little work is bound by its launch, and masked accesses are never wide."""
    points = volume(stage.axes)
    if len(stage.axes) < 2 or estimate(points) < _PEELED_POINTS * LANES * target.cores:
        return None
    if any(x.args for x in stage.loads) or any(store.mask for store in stage.stores):
        return None
    row = peeled(lanes.accesses(stage), stage.axes[-1], points, target)
    return row if row and row.head != 0 else None


def _dealt(out: Collector, stage: Stage, space: Space) -> _Work:
    narrow = space.width * max(tensor.dtype.itemsize for tensor, _ in lanes.accesses(stage)) < 16
    needed = space.total // (LANES * _NARROW_POINTS)
    many = lanes.parts_to_fill(out.target, needed, 2) == 1
    if len(stage.axes) > 1 and min(estimate(axis.extent) for axis in stage.axes[-2:]) >= 4 * _STRIP:
        if many or (narrow and estimate(needed) >= out.target.cores):
            height = _STRIP if narrow or space.width == 1 else _WIDE_STRIP
            return _in_strips(stage, space.width, out.choose_one("simt.strip.rows", stage, height, _COUNTS))
    elif many and stage.axes[-1].extent % space.width == 0:
        count = _NARROW_POINTS if space.width == 1 else 1 + (len(stage.exprs) > _LIGHT)
        return _in_runs(stage, space, out.choose_one("simt.run.points", stage, count, _COUNTS))
    return _plainly(stage, space)


def map_kernel(out: Collector, *stages: Stage) -> None:
    """One kernel for stages that don't depend on each other."""
    works = [work for stage in stages for work in _plan(out, stage)]
    with out.kernel() as k:
        for (group,) in lanes.grid(k, sum(work.groups for work in works)):
            if len(works) == 1:
                works[0].emit(k, group)
                continue
            for work in works:
                with k.when((k.value(group) >= 0) & (k.value(group) < work.groups)):
                    work.emit(k, group)
                group -= work.groups
