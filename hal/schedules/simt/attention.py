"""Attention with an online softmax, on any multiplier.

A group takes a block of queries through the keys, a tile at a time. The scores pass through shared memory,
where a team of lanes turns each row of them into weights, and tells by how much the earlier sums shrink.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Iterable
from dataclasses import replace

import numpy as np

from hal.base import sizes
from hal.base.sizes import Size, estimate
from hal.fusion import expr
from hal.fusion.expr import Tensor
from hal.fusion.loops import tidy
from hal.fusion.region import volume
from hal.kir import functions
from hal.kir.ir import Value
from hal.kir.target import Target
from hal.schedules.collector import Collector
from hal.schedules.points import KernelBuilder, Point, Where, lane
from hal.schedules.simt import lanes
from hal.schedules.simt.contractions import multiplier_for
from hal.schedules.simt.key_splits import KeySplit, split_keys
from hal.schedules.simt.lanes import LANES, Team
from hal.schedules.simt.maps import map_kernel
from hal.schedules.simt.tiles import Sums, Tile, finish
from hal.schedules.spans import Span, below
from hal.schedules.streams import Attention

_KEYS = 64  # in a tile
_WIDEST = 128  # values' features
# With fewer queries and more values for each core, separate kernels keep memory busier.
_FEW_QUERIES, _MANY_VALUES = 16, 1 << 17
_RESIDENT = 2  # groups on a core


def online_attention(work: Attention, target: Target) -> list[Callable[[Collector], None]]:
    """The ways to do it. Each needs less shared memory than the one before."""
    features = work.mixing.n.extent
    if not isinstance(features, int) or features > _WIDEST:
        return []

    queries, keys = estimate(work.scores.m.extent), volume((*work.scores.batch, work.scores.n))
    if queries < _FEW_QUERIES and estimate(keys) * features > _MANY_VALUES * target.cores:
        return []

    def emit(height: int, out: Collector) -> None:
        whole, cut = split_keys(out, work, height, _KEYS, _RESIDENT * target.cores)
        scores = whole.scores
        counts = *(axis.extent for axis in scores.batch), sizes.ceil_div(scores.m.extent, height)
        with out.kernel() as k:
            for *index, down in lanes.grid(k, *counts):
                _Block(k, out, whole, cut, dict(zip(scores.batch, index)), down * height, height).run()
        if cut:
            map_kernel(out, tidy(cut.ending))

    is_tall = queries > 32 and work.score.dtype.itemsize <= 4
    return [functools.partial(emit, height) for height in ((64, 32) if is_tall else (32,))]


class _Block:
    def __init__(
        self,
        k: KernelBuilder,
        out: Collector,
        work: Attention,
        cut: KeySplit | None,
        where: Where,
        top: Size,
        height: int,
    ) -> None:
        self.k, self.work, self.cut, self.where, self.height = k, work, cut, where, height
        self.rows, self.dtype = Span(top, work.scores.m.extent - top), work.score.dtype
        self.team, self.pitch = Team(LANES // height), _KEYS + 8  # so that rows start in different banks
        narrow = expr.narrowed(work.mixing.left).dtype
        self.scores, self.factors = k.shared(self.dtype, height * self.pitch), k.shared(self.dtype, height)
        self.weights = self.scores if narrow == self.dtype else k.shared(narrow, height * self.pitch)
        self.weights_tensor: Tensor = out.new_tensor(narrow, height * self.pitch)
        at = work.scores.m.size * self.pitch + work.scores.n.size
        self.mixing = replace(work.mixing, left=expr.cast(expr.load(self.weights_tensor, at), self.dtype))
        # A finite peak gives a tile of -inf the weights 0, not NaN.
        self.peak = k.var(k.const(np.finfo(self.dtype).min, self.dtype))
        self.total = k.var(k.const(0, self.dtype))

    def run(self) -> None:
        k, scores, mixing = self.k, self.work.scores, self.mixing
        first = multiplier_for(scores, k.target, self.height, _KEYS)
        second = multiplier_for(
            mixing, k.target, self.height, lanes.power_of_two(estimate(mixing.n.extent), _WIDEST)
        )
        sums = [k.var(k.const(0, self.dtype)) for _ in range(self.height * second.width // LANES)]
        seen = scores.n.extent
        if self.work.sight is not None:
            seen = sizes.minimum(seen, sizes.maximum(self.rows.start + self.height + self.work.sight, 1))
        start: Size = 0
        steps = k.value(sizes.ceil_div(seen, _KEYS))
        if self.cut:
            first_step, steps, self.is_spare = self.cut.steps(k, self.where, steps)
            start = k.size(first_step)
        for step in k.range(steps):
            left = (start + k.size(step)) * _KEYS
            keys = Span(left, scores.n.extent - left)
            floor = k.shared_bytes
            tile = Tile(self.where, self.rows, keys, Span(0, scores.k.extent))
            self.publish_scores(keys, list(first.multiply(k, scores, tile)))
            k.barrier()
            ceiling, k.shared_bytes = k.shared_bytes, floor
            self.weigh()
            k.barrier()
            k.place(self.weights_tensor, self.weights, self.rows.start * self.pitch + left)
            length = _KEYS if scores.n.extent % _KEYS == 0 else sizes.minimum(keys.length, _KEYS)
            tile = Tile(self.where, self.rows, Span(0, mixing.n.extent), Span(left, length))
            results, variables = [], iter(sums)
            for row, column, (new,) in second.multiply(k, mixing, tile):
                own = [next(variables) for _ in range(new.width)]
                total = k.fma(k.join([x.value for x in own]), k.load(self.factors, row), new)
                for i, x in enumerate(own):
                    x.value = k.extract(total, i)
                results.append(Sums(row, column, [total]))
            k.barrier()
            with k.when(step == steps - 1):
                self.write(tile, results, second.width)
            k.shared_bytes = sizes.maximum(ceiling, k.shared_bytes)

    def publish_scores(self, keys: Span, results: Iterable[Sums]) -> None:
        k, work, scores = self.k, self.work, self.work.scores
        for row, column, (values,) in results:
            width, room = values.width, keys.length - column
            query = k.size(k.min(self.rows.start + row, scores.m.extent - 1))
            mask = None if scores.n.extent % _KEYS == 0 else below(k, room, width)
            where = {**self.where, scores.m: query, scores.n: keys.start + column + lane(width).size}
            score = Point(k, where, width, mask, {scores.sums[0]: values}).vector(work.score)
            if work.sight is not None:
                visible = below(k, sizes.maximum(query + work.sight + 1 - keys.start - column, 0), width)
                mask = visible if mask is None or visible is None else visible & mask
            score = score if mask is None else k.select(mask, score, -math.inf)
            k.store(self.scores, row * self.pitch + column, score, None, "aligned")

    def weigh(self) -> None:
        k, team = self.k, self.team
        row, width = team.number(k), _KEYS // team.size
        at = row * self.pitch + team.member(k) * width
        scores, old = k.load(self.scores, at, width, None, "aligned"), self.peak.value
        peak = self.peak.value = k.max(old, team.combine(k, k.fold(scores, k.max), k.max))
        weights, factor = self.exp(scores - peak), self.exp(old - peak)
        self.total.value = k.fma(self.total.value, factor, k.fold(weights, operator.add))
        k.store(self.weights, at, k.cast(weights, self.weights.dtype), None, "aligned")
        with k.when(team.member(k) == 0):
            k.store(self.factors, row, factor)

    def exp(self, x: Value) -> Value:
        """Of the scaled x. Weights that are about to be rounded to a half type need few bits."""
        x *= self.work.scale
        fast = None if self.weights is self.scores else functions.approximate(self.k, "exp", 16, x)
        return functions.apply(self.k, "exp", x) if fast is None else fast

    def write(self, tile: Tile, results: list[Sums], width: int) -> None:
        k, total = self.k, self.team.combine(self.k, self.total.value, operator.add)
        row, is_first = self.team.number(k), self.team.member(k) == 0
        if self.cut:
            with k.when(is_first & (row < self.rows.length)):
                where = {**self.where, self.mixing.m: self.rows.start + k.size(row)}
                self.cut.store(k, where, self.peak.value, total, self.is_spare)
        else:
            with k.when(is_first):
                k.store(self.factors, row, total)
            k.barrier()
            results = [Sums(at, column, [x / k.load(self.factors, at)]) for at, column, (x,) in results]
        finish(k, self.mixing, tile, results, self.height, width)
