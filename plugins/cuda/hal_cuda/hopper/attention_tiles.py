"""How attention is cut into tiles, and which group takes which."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from hal.plugin import Builder, Value
from hal.plugin.scheduling import Attention, Collector, Size, sizes
from hal_cuda.hopper.ptx import int32, uint32


@dataclass(frozen=True)
class Tiling:
    queries: int  # of a tile: 64 for each of up to three consumers
    keys: int  # of a step: a multiple of 16
    stages: int  # of keys, and of values


def choose_tiling(features: int, heads: int, queries: int, cores: int, loads: bool) -> Tiling:
    """With few features a softmax takes longer than its products, and it takes a third consumer to hide it.
    A score function that `loads` needs the registers that the third would take, and more."""
    if queries <= 64:
        return Tiling(64, 64 if loads else 128, stages=3 if features > 64 and not loads else 4)
    if features > 64:
        return Tiling(128, 64 if loads else 128, stages=4 if loads else 2)
    waves = [math.ceil(heads * math.ceil(queries / rows) / cores) * rows for rows in (128, 192)]
    if loads or waves[0] < 0.85 * waves[1]:
        return Tiling(128, 64 if loads else 128, stages=4)
    return Tiling(192, 96, stages=4)


def tuned_tiling(out: Collector, work: Attention, tiling: Tiling, features: int, loads: bool) -> Tiling:
    """A tuning record may name any tile that fits the registers, with the stages that fit shared memory."""
    tiles = [(queries, keys) for queries in (64, 128) for keys in (64, 128)[: 2 - loads]]
    tiles += [(192, 96)] * (not loads and features <= 64)

    def fits(x: Tiling) -> bool:
        most_keys = 512 if features <= 64 else 384 if x.queries == 64 else 256
        return (x.queries, x.keys) in tiles and x.stages * x.keys <= most_keys

    space = {"queries": (64, 128, 192), "keys": (64, 96, 128), "stages": (2, 3, 4)}
    return out.choose("hopper.attention", work, tiling, space, fits)


class Tile(NamedTuple):
    """The queries that a group works on together, in int32."""

    head: Value
    top: Value  # the first query; may be negative
    steps: Value  # that reach all the keys they see
    first: Value  # of the steps, where the keys are split
    is_spare: Value


class Tiles:
    """Numbers the tiles. Those that run together are in few heads, whose keys and values stay in L2."""

    def __init__(
        self, k: Builder, tiling: Tiling, heads: Size, queries: Size, keys: Size, sight: Size | None
    ) -> None:
        self.k, self.tiling, self.heads, self.queries, self.keys = k, tiling, heads, queries, keys
        self.sight, self.down = sight, sizes.ceil_div(queries, tiling.queries)
        self.count = heads * self.down
        self.groups = sizes.minimum(self.count, k.target.cores)

    def numbers(self, group: Value) -> Iterator[tuple[Value, Value]]:
        """The loop over a group's tiles, from number `group` on. Gives each number, and the one after it.

        Tiles are dealt forwards and backwards by turns, so that sorted tiles give all groups equal work.
        """
        k, lap = self.k, self.k.value(2 * self.groups, uint32)
        number = k.var(k.cast(group, uint32))
        stride = k.var(lap - 1 - 2 * number.value)
        with k.repeat(lambda: number.value < self.count):
            this = number.value
            number.value += stride.value
            stride.value = lap - stride.value
            yield this, number.value

    def tile(self, number: Value) -> Tile:
        k, tiling = self.k, self.tiling
        head, place = (k.cast(x, int32) for x in self._place(k.cast(number, uint32)))
        top, keys = place * tiling.queries, k.value(self.keys, int32)
        if self.sight is not None:
            # The rows that fill up the last tile cost less above the first, if the diagonal stays as aligned.
            unit = math.gcd(tiling.queries, tiling.keys)
            top -= (self.down * tiling.queries - self.queries) // unit * unit
            keys = k.max(k.min(k.min(top + tiling.queries, self.queries) + self.sight, keys), 1)
        return Tile(head, top, (keys + (tiling.keys - 1)) // tiling.keys, *[k.const(0, int32)] * 2)

    def _place(self, number: Value) -> tuple[Value, Value]:
        """A tile's head, and its place in that head.

        Causal tiles are sorted by length within bands of heads that have two tiles for each core. Lengths
        rise and fall by turns, and fall in the last band, which also takes the heads that are left over.
        """
        k = self.k
        all_heads, down = k.value(self.heads, uint32), k.value(self.down, uint32)
        if self.sight is None:
            return number // down, number % down
        band_heads = (2 * k.target.cores + down - 1) // down
        last = k.max(all_heads // band_heads, 1) - 1
        band = k.min(number // (band_heads * down), last)
        first_head = band * band_heads
        heads = k.select(band == last, all_heads - first_head, band_heads)
        within = number - first_head * down
        place = k.select((last - band) % 2 == 0, down - 1 - within // heads, within // heads)
        return first_head + within % heads, place
