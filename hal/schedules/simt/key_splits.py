"""Shares out the keys of an attention that has too few queries to fill the device, as in decoding."""

from __future__ import annotations

import functools
import math
from dataclasses import replace
from typing import NamedTuple

from hal.base import sizes
from hal.base.dtypes import bool_
from hal.base.sizes import Axis, Size, estimate
from hal.fusion import expr
from hal.fusion.expr import Expr, Tensor
from hal.fusion.region import Stage, Store, flat_index, volume
from hal.kir.ir import Value
from hal.schedules.collector import Collector
from hal.schedules.points import KernelBuilder, Point, Where
from hal.schedules.streams import Attention

_COUNTS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64)  # of parts
_LAUNCH = 256  # keys that a group weighs in the time of the kernel that joins the parts


class KeySplit(NamedTuple):
    """Each `part` stores its rows' weighted sums, their total weights, and the finite scores, or peaks, whose
    weight is 1. `ending` joins them."""

    part: Axis
    rows: tuple[Axis, ...]
    peaks: Tensor
    totals: Tensor
    ending: Stage

    def steps(self, k: KernelBuilder, where: Where, count: Value) -> tuple[Value, Value, Value]:
        """A part's first step out of `count`, its number of steps, and whether it is spare. One that would
        have no step repeats another's."""
        part, parts = k.value(where[self.part], count.dtype), estimate(self.part.extent)
        first, end = part * count // parts, (part + 1) * count // parts
        return first, k.max(end - first, 1), end == first

    def store(self, k: KernelBuilder, where: Where, peak: Value, total: Value, is_spare: Value) -> None:
        at = Point(k, where).position(flat_index(self.rows))
        k.store(*k.locate(self.peaks, at), k.select(is_spare, -math.inf, peak))
        k.store(*k.locate(self.totals, at), total)


def split_keys(
    out: Collector, work: Attention, height: int, step: int, slots: int
) -> tuple[Attention, KeySplit | None]:
    """For tiles of `height` queries, of which the device runs `slots` at a time, `step` keys after another.
    With several parts, the attention that stores their sums. Its first batch axis is the part."""
    scores, mixing, dtype = work.scores, work.mixing, work.score.dtype
    tiles, keys = estimate(volume(scores.batch) * sizes.ceil_div(scores.m.extent, height)), scores.n.extent
    steps = -(-estimate(keys) // step)

    def time(parts: int) -> float:
        stores = 1 if parts == 1 else 1 + 4 * min(estimate(scores.m.extent) / height, 1)
        return -(-tiles * parts // slots) * (-(-steps // parts) + stores) + (parts > 1) * _LAUNCH / step

    counts = [n for n in _COUNTS if n == 1 or (n <= steps and (n - 1) * tiles < 8 * slots)]
    best = min(counts, key=lambda n: time(n) * (1 if n == 1 else 1.15))
    if (parts := out.choose_one("simt.attention.parts", work, best, counts)) == 1:
        return work, None
    part = Axis(-4, parts)
    rows, batch = (part, *scores.batch, scores.m), (part, *scores.batch)
    peaks, totals, sums = (out.new_tensor(dtype, volume(x)) for x in (rows, rows, (*rows, mixing.n)))
    store = Store(sums, flat_index((*rows, mixing.n)), mixing.sums[0])

    def each(tensor: Tensor, at: Size) -> list[Expr]:
        return [expr.load(tensor, sizes.substitute(at, {part: i})) for i in range(parts)]

    found = [each(tensor, flat_index(rows)) for tensor in (peaks, totals)]
    result = _joined(found[0], found[1], each(sums, store.at), work.scale)
    ending = Stage((*scores.batch, scores.m, mixing.n), (), mixing.stores)
    ending = ending.over(ending.axes, (), {}, lambda x: result if x is mixing.sums[0] else x)
    work = work._replace(
        scores=replace(scores, batch=batch), mixing=replace(mixing, batch=batch, stores=(store,))
    )
    return work, KeySplit(part, rows, peaks, totals, ending)


def _joined(peaks: list[Expr], totals: list[Expr], sums: list[Expr], scale: float) -> Expr:
    dtype = peaks[0].dtype

    def op(name: str, *args: Expr) -> Expr:
        return expr.make(name, args, dtype)

    highest = functools.reduce(functools.partial(op, "max"), peaks)
    factors = [op("exp", op("mul", op("sub", x, highest), expr.const(scale, dtype))) for x in peaks]
    are_spare = [expr.make("eq", (x, expr.const(-math.inf, dtype)), bool_) for x in peaks]

    def weighted(values: list[Expr]) -> Expr:
        terms = (
            op("where", is_spare, expr.const(0, dtype), op("mul", factor, x))
            for is_spare, factor, x in zip(are_spare, factors, values)
        )
        return functools.reduce(functools.partial(op, "add"), terms)

    return op("div", weighted(sums), weighted(totals))
