"""The kernel for a region of several stages: each group takes one block of rows through all of them."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence

from hal.base import sizes
from hal.base.sizes import Axis, estimate
from hal.fusion import expr
from hal.fusion.expr import Tensor
from hal.fusion.region import Region, Stage, step_along, volume
from hal.kir.target import Target
from hal.schedules.collector import Collector
from hal.schedules.locals import local_bytes, place_locals
from hal.schedules.points import KernelBuilder
from hal.schedules.product import as_product
from hal.schedules.simt import lanes
from hal.schedules.simt.contractions import emit_contraction
from hal.schedules.simt.lanes import LANES
from hal.schedules.simt.maps import emit_map
from hal.schedules.simt.plain import SIDE
from hal.schedules.simt.reductions import plan_reduction
from hal.schedules.spans import Box, Span, block_of
from hal.schedules.work import work_of

_BLOCK_POINTS = 16 * LANES
_LINE_BYTES = 64
_SHORT_WORK = 8 << 20  # takes one core about as long as a few launches
_SHORT_READ = 256 << 10  # bytes; likewise
_MOST_LOCAL_BYTES = 40 << 10  # in shared memory; more would leave room for too few groups


def rows_fill_the_device(region: Region, target: Target) -> bool:
    """Or else there is so little work that the launches of separate kernels would cost more."""
    blocks = estimate(volume(region.rows)) // _block_rows(region, target)
    rights = (x for stage in region.stages if stage.contraction for x in stage.contraction.rights)
    nbytes = sum(estimate(t.size) * t.dtype.itemsize for t in {x.attr for x in expr.loads(rights)})
    share = max(estimate(work_of(region)) / _SHORT_WORK, nbytes / _SHORT_READ)
    return 2 * blocks >= target.cores or share <= max(blocks, 1)


def rows(region: Region) -> list[Callable[[Collector], None]]:
    """The ways to do it. Each keeps less in shared memory than the one before."""
    return [functools.partial(_emit, region, room) for room in (_MOST_LOCAL_BYTES, _MOST_LOCAL_BYTES // 4, 0)]


def _emit(region: Region, room: int, out: Collector) -> None:
    size = _block_rows(region, out.target)
    near = _in_shared_memory(region, size, room)
    touched = [stage.reads + stage.writes for stage in region.stages]
    counts = [axis.extent for axis in region.rows]
    counts[-1:] = [sizes.ceil_div(n, size) for n in counts[-1:]]
    with out.kernel() as k:
        for index in lanes.grid(k, *counts):
            box = {axis: Span(i, 1) for axis, i in zip(region.rows, index)}
            box |= {axis: block_of(axis, index[-1], size) for axis in region.rows[-1:]}
            place_locals(k, region.rows, touched, near, box, size)
            for tensor in region.local:
                if tensor not in near:
                    k.place(tensor, *k.locate(out.new_tensor(tensor.dtype, tensor.size), 0))
            if estimate(sizes.product(counts)) <= out.target.cores:
                _prefetch_shared_operands(k, region)
            _stages(k, region.stages, region.rows, box, size)


def _prefetch_shared_operands(k: KernelBuilder, region: Region) -> None:
    """Few groups would each wait for memory at every slice of every product."""
    rights = [x for stage in region.stages if stage.contraction for x in stage.contraction.rights]
    for tensor in dict.fromkeys(x.attr for x in expr.loads(rights) if x.leaves.isdisjoint(region.rows)):
        step = _LINE_BYTES // tensor.dtype.itemsize
        if tensor not in region.local and isinstance(tensor.size, int) and tensor.size <= 8 * LANES * step:
            for i in k.range(k.lane() * step, tensor.size, LANES * step):
                k.prefetch(*k.locate(tensor, k.size(i)), level=2)


def _in_shared_memory(region: Region, size: int, room: int) -> list[Tensor]:
    """The smallest local tensors, as far as they fit. The others go through the outer cache."""
    known = {t: n for t, n in local_bytes(region.rows, region.local, size).items() if isinstance(n, int)}
    ordered = sorted(known, key=known.__getitem__)
    totals = itertools.accumulate(known[tensor] for tensor in ordered)
    return [tensor for tensor, total in zip(ordered, totals) if total <= room]


def _stages(k: KernelBuilder, stages: Sequence[Stage], axes: Sequence[Axis], box: Box, size: int) -> None:
    """Each stage has the shared memory above the local tensors to itself."""
    floor = ceiling = k.shared_bytes
    typical = {axis: Span(0, size if axis == axes[-1] else 1) for axis in axes}
    for stage in stages:
        k.shared_bytes = floor
        with k.scope():  # a stage may overwrite what it has loaded
            if stage.contraction:
                emit_contraction(k, as_product(stage, k.target, axes[-1]), box, size)
            elif stage.inner:
                plan_reduction(stage, k.target, typical).emit(k, box)
            else:
                emit_map(k, stage, box)
        k.barrier()
        ceiling = sizes.maximum(ceiling, k.shared_bytes)
    k.shared_bytes = ceiling


def _block_rows(region: Region, target: Target) -> int:
    if not region.rows:
        return 1
    last, count = region.rows[-1], estimate(volume(region.rows))
    if any(stage.contraction for stage in region.stages):
        return SIDE * lanes.power_of_two(min(count // target.cores, estimate(last.extent)) // SIDE, 4)
    points = max(estimate(volume(stage.axes + stage.inner)) for stage in region.stages) // count
    across = any(
        step_along(x.at, last) == 1 and len(x.leaves & {*s.axes, *s.inner}) > len(region.rows)
        for s in region.stages
        for x in s.loads
    )
    size = min(_BLOCK_POINTS // max(points, 1), -(-count // target.cores), LANES)
    return lanes.power_of_two(max(size, target.subgroup_lanes if across else 1), LANES)
