"""Online softmax over wgmma's accumulators, where a lane has part of two rows and four lanes share a row."""

import math
from collections.abc import Callable
from functools import reduce

import numpy as np

from hal.plugin import Builder, Value
from hal_cuda.hopper import ptx
from hal_cuda.hopper.fragments import across_lanes, spread
from hal_cuda.hopper.ptx import float32

_HEADROOM = 8  # weights may reach 2**8 before their row's peak is raised
_HUGE = 2.0**26  # from here on, rounding an exponent could move it by more than 2


def _within_lane(k: Builder, x: Value, combine: Callable[[Value, Value], Value]) -> Value:
    four = reduce(combine, (k.shuffle(x, x, range(i, i + 4)) for i in range(0, x.width, 4)))
    return combine(k.shuffle(four, four, (0, 2)), k.shuffle(four, four, (1, 3)))


class Softmax:
    """The running state of softmax(scale * scores). A weight is 2 ** (score * slope - offset).

    The offset follows a row's peak only when it has to. That is rare, so most tiles need no exchange
    between lanes and no rescaling of the sums.
    """

    def __init__(self, k: Builder, scale: float) -> None:
        self.k, self.base_two = k, scale * math.log2(math.e)
        self.power_of_two = 2.0 ** math.floor(math.log2(self.base_two))
        self.peak, self.slope, self.offset, self.total = (k.var(k.const(0, float32, 2)) for _ in range(4))

    def start(self, scores: Value) -> None:
        """Begins new rows, from their first tile."""
        k = self.k
        # A finite peak gives a tile of -inf the weights 0, not NaN.
        lowest = float(np.finfo(float32).min) / max(self.power_of_two, 1)
        self._set_peak(k.max(across_lanes(k, _within_lane(k, scores, k.max), k.max), lowest))
        self.total.value = 0

    def follow(self, scores: Value) -> tuple[Value, Value]:
        """Makes room for a tile. Gives whether the warp's earlier weights shrink, and by what factors."""
        k = self.k
        highest, factor = _within_lane(k, scores, k.max), k.var(k.const(1, float32, 2))
        shrinks = ptx.any_lane(k, k.any(self._exponents(highest) > _HEADROOM))
        with k.when(shrinks):
            old, old_exponent = self.peak.value, self._exponents(self.peak.value)
            new = k.max(old, across_lanes(k, highest, k.max))
            self._set_peak(new)
            factor.value = ptx.exp2(k, k.fma(old - new, self.base_two, self._exponents(new) - old_exponent))
            self.total.value *= factor.value
        return shrinks, factor.value

    def weigh(self, scores: Value) -> Value:
        """The weights of a tile that `start` or `follow` has seen."""
        k = self.k
        slope, offset = (spread(k, x, scores.width) for x in (self.slope.value, -self.offset.value))
        weights = ptx.exp2(k, k.fma(scores, slope, offset))
        self.total.value += _within_lane(k, weights, Value.__add__)
        return weights

    def total_weight(self) -> Value:
        return across_lanes(self.k, self.total.value, Value.__add__)

    def peak_weight(self) -> Value:
        """Not quite 1, since the offset is rounded."""
        return ptx.exp2(self.k, self._exponents(self.peak.value))

    def _set_peak(self, peak: Value) -> None:
        """With a power of two as its slope, a huge peak's offset is exact. Only its ties have any weight."""
        k = self.k
        slope = k.select(
            abs(peak) < _HUGE / self.base_two, k.const(self.base_two, float32), self.power_of_two
        )
        self.peak.value, self.slope.value, self.offset.value = peak, slope, peak * slope

    def _exponents(self, rows: Value) -> Value:
        return self.k.fma(rows, self.slope.value, -self.offset.value)
