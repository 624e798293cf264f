"""Groups stages that run over the same rows, so that values pass between them in cache.

This one rule gives softmax and norms in one trip to memory, a reduction after a contraction, attention with
any score function, and a chain of small kernels as one.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from hal.base import sizes
from hal.base.sizes import Axis, Size, estimate
from hal.fusion import loops
from hal.fusion.clustering import cluster
from hal.fusion.expr import Tensor
from hal.fusion.region import CallStep, Region, Stage, step_along, volume
from hal.graph.shapes import MAX_RANK
from hal.kir.target import Target

_MOST_STAGES = 24
_MOST_EXPRESSIONS = 800  # in one kernel; compilers take more than linear time in the size of a function
_SMALL_STAGE = 1 << 10  # points; one group runs such a stage in about the time that a launch takes
_SMALL_CHAIN = 1 << 16  # points for each lane of a subgroup; too few to share between cores
_MOST_OPERAND_BYTES = 1 << 20  # that every block of rows reads again
_THIN = 128  # a contraction this short or this narrow moves more than it computes

Rows = tuple[Axis, ...]


@dataclass(frozen=True)
class _Chain:
    stages: tuple[Stage, ...]
    rows: tuple[Rows, ...] | None = None  # each stage's own names for them; undecided for one stage

    @cached_property
    def reads(self) -> tuple[Tensor, ...]:
        return tuple(dict.fromkeys(t for stage in self.stages for t in stage.reads))

    @cached_property
    def writes(self) -> tuple[Tensor, ...]:
        return tuple(t for stage in self.stages for t in stage.writes)


def group(
    steps: Sequence[Stage | CallStep], outputs: Sequence[Tensor], target: Target
) -> list[Region | CallStep]:
    writers = Counter(tensor for step in steps for tensor in step.writes)

    def join(first: _Chain | CallStep, second: _Chain | CallStep) -> _Chain | None:
        if not isinstance(first, _Chain) or not isinstance(second, _Chain):
            return None
        stages = first.stages + second.stages
        if len(stages) > _MOST_STAGES or set(first.writes).isdisjoint(second.reads):
            return None
        if sum(len(stage.exprs) for stage in stages) > _MOST_EXPRESSIONS:
            return None
        if any(s.copied or s.anchor in ("scan", "sort", "scatter") for s in stages):
            return None
        if any(writers[tensor] > 1 for tensor in first.writes + second.writes):
            return None
        rows = _shared_rows(first, second)
        if rows and _pays(_Chain(stages, rows), target):
            return _Chain(stages, rows)
        small = all(_points(s) <= _SMALL_STAGE and s.anchor != "contraction" for s in stages)
        return _Chain(stages, ((),) * len(stages)) if small else None

    chains = cluster((_Chain((s,)) if isinstance(s, Stage) else s for s in steps), join)
    users = Counter([*outputs, *(tensor for chain in chains for tensor in {*chain.reads, *chain.writes})])
    return [_region(chain, users) if isinstance(chain, _Chain) else chain for chain in chains]


def _points(stage: Stage) -> int:
    return estimate(volume(stage.axes + stage.inner))


def _shared_rows(first: _Chain, second: _Chain) -> tuple[Rows, ...] | None:
    """The leading axes along which `second` reads only what `first` wrote for the same point."""
    ours, theirs = first.rows, second.rows
    count = min(len(rows[0]) if rows else MAX_RANK for rows in (ours, theirs))
    for i, producer in enumerate(first.stages):
        for store in producer.stores:
            for j, consumer in enumerate(second.stages):
                for x in consumer.loads:
                    if x.attr != store.tensor:
                        continue
                    pairs = [] if x.args else _leading_axes(store.tensor, store.at, producer, x.at, consumer)
                    ours = ours or (tuple(a for a, _ in pairs),)
                    theirs = theirs or (tuple(b for _, b in pairs),)
                    agree = [pair == known for pair, known in zip(pairs, zip(ours[i], theirs[j]))]
                    count = min(count, [*agree, False].index(False))
    return tuple(rows[:count] for rows in ours + theirs) if ours and theirs and count else None


def _leading_axes(
    tensor: Tensor, at: Size, producer: Stage, read: Size, consumer: Stage
) -> list[tuple[Axis, Axis]]:
    """Pairs of axes that both step through the tensor's leading dimensions.

    Both sides stay in bounds for every row, so the rest of each position stays inside its row.
    """
    pairs, span = [], tensor.size
    theirs = {(axis.extent, sizes.stride_of(read, axis)): axis for axis in consumer.axes}
    for axis, stride in loops.by_stride(at, producer.axes) or ():
        if axis.extent * stride != span or (axis.extent, stride) not in theirs:
            break
        pairs.append((axis, theirs[axis.extent, stride]))
        span = stride
    return pairs


def _pays(chain: _Chain, target: Target) -> bool:
    """Whether a schedule that shares out only the rows loses nothing against separate kernels."""
    assert chain.rows is not None
    count = estimate(volume(chain.rows[0]))
    needed, may_split = target.cores, False
    operand_bytes = 0
    for stage, rows in zip(chain.stages, chain.rows):
        if contraction := stage.contraction:
            if rows[-1] not in contraction.rows or set(rows) != {*contraction.batch, *contraction.rows}:
                return False
            depth, width = estimate(volume(stage.inner)), estimate(volume(contraction.columns))
            nbytes = depth * width * len(contraction.rights) * contraction.left.dtype.itemsize
            many = estimate(rows[-1].extent) >= 32 and count >= 32 * target.cores
            if min(depth, width) <= _THIN and (many or target.family == "simt"):
                # Every block of rows reads the other operand again, but many rows share that. With few, a
                # SIMT schedule can share out the keys of attention, or part the stages.
                may_split = target.family == "simt"
                continue
            operand_bytes += nbytes
            needed = max(needed, 4 * target.cores)
        elif any(
            step_along(x.at, rows[-1]) == 1 and not x.leaves.isdisjoint(stage.inner) for x in stage.loads
        ):
            needed = max(needed, 64 * target.cores)  # its vectors run across the rows
    small = sum(map(_points, chain.stages)) <= _SMALL_CHAIN * target.subgroup_lanes
    return operand_bytes <= min(target.cache_bytes[1] // 2, _MOST_OPERAND_BYTES) and (
        count >= needed or small or may_split
    )


def _region(chain: _Chain, users: Counter[Tensor]) -> Region:
    if chain.rows is None:
        return Region((loops.tidy(chain.stages[0]),))
    stages = [
        loops.renumbered(stage, [*rows, *(axis for axis in stage.axes if axis not in rows)])
        for stage, rows in zip(chain.stages, chain.rows)
    ]
    stages, rows = loops.join_axes(stages, stages[0].axes[: len(chain.rows[0])])
    stages = [loops.tidy(stage, rows) for stage in stages]
    local = tuple(tensor for tensor in chain.writes if users[tensor] == 1)
    return Region(tuple(stages), stages[0].axes[: len(rows)], local)
