"""Schedules for devices that run many lanes in step. A group is a block of lanes with shared memory."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace

from hal.base.choices import Choose
from hal.fusion.loops import tidy
from hal.fusion.region import Region, Stage
from hal.kir.ir import Function
from hal.kir.target import Target
from hal.schedules.collector import Collector, OwnSchedules
from hal.schedules.simt.attention import online_attention
from hal.schedules.simt.contractions import contraction
from hal.schedules.simt.maps import map_kernel
from hal.schedules.simt.reductions import reduction
from hal.schedules.simt.registers import rows_in_registers
from hal.schedules.simt.rows import rows, rows_fill_the_device
from hal.schedules.simt.scans import scan
from hal.schedules.simt.scatters import scatter
from hal.schedules.simt.sorts import sort
from hal.schedules.streams import Attention, find_streams

_BY_ANCHOR: dict[str, Callable[[Collector, Stage], None]] = {
    "map": map_kernel,
    "reduce": reduction,
    "contraction": contraction,
    "scan": scan,
    "sort": sort,
    "scatter": scatter,
}


def schedule(region: Region, target: Target, choose: Choose, own: OwnSchedules) -> list[Function]:
    out = Collector(region, target, choose, own)
    _emit_region(out, region)
    return out.kernels


def emit_stage(out: Collector, stage: Stage) -> None:
    """Adds the kernels for one stage by itself."""
    _BY_ANCHOR[stage.anchor](out, tidy(stage))


def emit_maps(out: Collector, stages: Sequence[Stage]) -> None:
    """Adds one kernel for stages that have no inner loop, and don't depend on each other."""
    map_kernel(out, *map(tidy, stages))


def _emit_region(out: Collector, region: Region) -> None:
    if len(region.stages) > 1:
        for before, work, after in find_streams(region, out.target):
            emits = [out.own(work, out.target)]
            emits += online_attention(work, out.target) if isinstance(work, Attention) else []
            count = len(out.kernels)
            if any(emits):
                _emit_region(out, _part(region, before))
                if any(map(out.attempt, emits)):
                    return _emit_region(out, _part(region, after))
                del out.kernels[count:]
        if emit := rows_in_registers(region, out.target):
            return emit(out)
        if rows_fill_the_device(region, out.target) and any(map(out.attempt, rows(region))):
            return
        runs = [list(run) for _, run in itertools.groupby(region.stages, lambda x: x.contraction and x)]
        if len(runs) > 1:  # what lies between the products may still make one kernel
            for run in runs:
                _emit_region(out, _part(region, run))
            return
    for stage in region.stages:
        emit_stage(out, stage)


def _part(region: Region, stages: Sequence[Stage]) -> Region:
    """Some of a region's stages. A local tensor that the others touch too becomes a temporary."""
    outside = {t for stage in region.stages if stage not in stages for t in stage.reads + stage.writes}
    written = {tensor for stage in stages for tensor in stage.writes}
    return replace(
        region, stages=tuple(stages), local=tuple(t for t in region.local if t in written - outside)
    )
