"""The position of a vector's extreme. A long vector is read once, where `arg_reduce` would read it twice."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from hal.base import dtypes, sizes
from hal.base.dtypes import int32, int64
from hal.base.sizes import Shape, Size
from hal.blas import numbers
from hal.blas.elements import Elements, Place, dense, located, members, vector_width
from hal.graph import ops
from hal.graph.call import Argument, Call, call
from hal.graph.node import Node
from hal.graph.ops import elementwise
from hal.graph.ops.patterns import composite
from hal.kir.ir import Function, Value
from hal.kir.target import Target
from hal.layers.complex_parts import parts
from hal.schedules.points import KernelBuilder, lane
from hal.schedules.simt.lanes import LANES, Team
from hal.schedules.spans import below

_SHORT = 1 << 16  # elements, which a second pass finds in a cache
_GROUPS_PER_CORE = {"simd": 4, "simt": 8}
_LONGEST = 1 << 30  # elements for each group, which counts its steps in 32 bits


def magnitudes(x: Node) -> Node:
    """BLAS takes |re| + |im| for a complex number's."""
    return functools.reduce(lambda a, b: elementwise("add", a, b), (elementwise("abs", y) for y in parts(x)))


def position(kind: str, x: Node, absolute: bool) -> Node:
    """Of the first "max" or "min" of the real parts, or of the `absolute` magnitudes; or of the first NaN."""
    return composite(_position, (x,), (), (kind, absolute), x.shape[:-1], int64)


def _position(x: Node, _: Shape, options: tuple[str, bool], target: Target) -> Node:
    (kind, absolute), (*batch, n), real = options, x.shape, dtypes.real_of(x.dtype)
    if sizes.estimate(n) <= _SHORT or 0 in batch:
        return ops.arg_reduce(kind, magnitudes(x) if absolute else parts(x)[0], -1)
    wanted = -(-_GROUPS_PER_CORE[target.family] * target.cores // sizes.estimate(sizes.product(batch)))
    groups, (base, place) = sizes.maximum(wanted, sizes.ceil_div(n, _LONGEST)), located(x)

    def winners(search: _Search, *arrays: Node) -> list[Node]:
        return call(
            search, [*(ops.empty((*batch, search.groups), dtype) for dtype in (real, int64)), *arrays]
        )

    keys, found = winners(_Search(kind, absolute, place, x.shape, groups, False), base)
    final = _Search(kind, False, dense(real, keys.shape), keys.shape, 1, True)
    return ops.reshape(winners(final, keys, found)[1], batch)


@dataclass(frozen=True)
class _Search(Call):
    """Each of a member's `groups` searches a stretch of it. The arguments are the winners' keys and
    positions, the vectors, and if those are `renumbered`, a position for each of their elements."""

    kind: str
    absolute: bool
    place: Place
    shape: Shape
    groups: Size
    renumbered: bool
    writes = (0, 1)

    def work(self, shapes: Sequence[Shape]) -> Size:
        return 8 * sizes.product(self.shape) * self.place.dtype.itemsize

    def code(self, target: Target, shapes: Sequence[Shape], _: Shape) -> Function:
        k, (*batch, n), real = KernelBuilder(target), self.shape, numbers.part_dtype(self.place.dtype)
        is_simt = target.family == "simt"
        k.lane_count, width = (
            (LANES, 1) if is_simt else (1, target.vector_registers // 4 * vector_width(target, real))
        )
        step, own = k.lane_count * width, k.lane() if is_simt else k.value(0)
        keys, positions = (k.param(Argument(i), dtype, "global") for i, dtype in enumerate((real, int64)))
        for member, part in members(k, tuple(batch), self.groups):
            share, number = (
                k.value(sizes.ceil_div(n, self.groups * step) * step),
                sizes.flatten(member, batch),
            )
            first = share * part
            best, found = self._scan(
                k, Elements(k, 2, self.place, member), first, k.min(n - first, share), width
            )
            extreme = _combined(k, best, functools.partial(k.op, self.kind))
            hit = (best == extreme) | (best != best)
            winner = first + k.cast(_combined(k, k.select(hit, found, _LONGEST), k.min), int64)
            with k.when(own == 0):
                if self.renumbered:
                    winner = k.load(k.param(Argument(3), int64, "global"), winner + number * n)
                k.store(keys, number * self.groups + part, extreme)
                k.store(positions, number * self.groups + part, winner)
        return k.finish("search")

    def _scan(
        self, k: KernelBuilder, x: Elements, first: Value, count: Value, width: int
    ) -> tuple[Value, Value]:
        """Each lane's best key among `count` elements, and where it first is among them."""
        is_simt, worst = k.target.family == "simt", -math.inf if self.kind == "max" else math.inf
        best = k.var(k.const(worst, numbers.part_dtype(self.place.dtype), width))
        steps = (
            int32 if is_simt else np.dtype(f"i{best.value.dtype.itemsize}")
        )  # so that one mask serves both
        found = k.var(k.const(0, steps, width))

        def compare(i: Value, mask: Value | None = None) -> None:
            number = x.load(k.size(first + i) + lane(width).size, mask=mask)
            key, old = (
                functools.reduce(operator.add, map(abs, number)) if self.absolute else number[0],
                best.value,
            )
            wins = ~(key <= old if self.kind == "max" else old <= key) & (old == old)
            wins = wins if mask is None else wins & mask
            best.value, found.value = k.select(wins, key, old), k.select(wins, k.cast(i, steps), found.value)

        whole = k.max(count, 0) // width * width
        for i in k.range(k.lane() if is_simt else 0, whole, k.lane_count * width, unroll=8 if is_simt else 1):
            compare(i)
        for i in k.range(whole, count, width) if width > 1 else ():
            compare(i, below(k, k.size(count - i), width))
        return best.value, found.value + k.iota(width, steps)


def _combined(k: KernelBuilder, x: Value, function: Callable[[Value, Value], Value]) -> Value:
    """Over the vector and the group's lanes."""
    return Team(k.lane_count).combine(k, k.fold(x, function), function)
