"""The tiles of a matrix product, and the choice between them."""

import itertools
import math
from typing import NamedTuple

from hal.plugin import Target
from hal.plugin.scheduling import Collector, Product
from hal_cuda.hopper.ptx import BOX, LINE

_MOST_STAGES = 8
_BANDS = [4, 8, 16]
_SCALES = (1, 0.75, 0.5, 0.35)  # of the typical sizes, at which a triangle whose sizes vary is weighed
_RESERVED_BYTES = 2048  # of shared memory, for barriers and alignment


class Tiling(NamedTuple):
    rows: int  # of a tile: 64 for each consumer
    columns: int  # a multiple of 16; products that share an operand lie side by side in them
    down: int = 1  # a cluster's tiles lie one below the other, and share their loads of the right operand
    across: int = 1  # or side by side, and share those of the left one
    band: int = 8  # clusters go down so many of their tiles before they move right, to share in L2
    buffers: int = 2  # boxes of results that a warp may have on their way out

    @property
    def cluster(self) -> int:
        return self.down * self.across

    @property
    def stage_bytes(self) -> int:
        """A narrow box leaves gaps."""
        return (self.rows + -(-self.columns // BOX) * BOX) * LINE

    def stages(self, target: Target, pieces: int) -> int:
        room = target.max_shared_bytes - _RESERVED_BYTES - self.buffers * self.rows * LINE
        return min(room // (pieces * self.stage_bytes), _MOST_STAGES)


# For each height of a tile, the widths. Three consumers have fewer registers each.
_COLUMNS = {
    64: (16, 32, 64, 96, 128, 192, 256),
    128: (16, 32, 48, 64, 80, 96, 112, 128, 160, 192, 224, 256),
    192: (32, 64, 96, 128, 160),
}
TILINGS = tuple(
    Tiling(rows, columns, down, across, band=16 // down)
    for rows, widths in _COLUMNS.items()
    for columns in widths
    for down, across in ((1, 1), (2, 1), (1, 2))
    if columns >= BOX or down == across == 1
)


class Problem(NamedTuple):
    """Typical sizes. A step is one line of the depth."""

    batch: int
    m: int
    n: int
    steps: int
    products: int
    pieces: int = 1  # of each operand
    effort: float = 1  # the time of a step's arithmetic, where that of bfloat16 is 1
    registers: int = 1  # that each sum takes
    promoted: bool = False  # the sums move to totals of their own after every step
    span: int = BOX  # elements in a line
    straddling: tuple[bool, bool] = (False, False)  # whether each operand's lines cross those of L2
    halved: bool = False  # only a triangle of the results is needed
    varies: bool = False  # m or n does


def choose_tiling(target: Target, problem: Problem) -> tuple[Tiling, int]:
    """The tiling, and the number of parts of the depth, that a model of an H100 expects to be quickest. Its
    unit is the time of one step for one sum."""
    batch, m, n, steps, products, pieces, effort, registers, _, span, straddling, halved, varies = problem
    left, right = (174 if x else 100 for x in straddling)  # for each line that is loaded

    def time(choice: tuple[Tiling, int], m: int, n: int) -> float:
        (rows, columns, down, across, *_), parts = choice
        tiles = batch * parts * _tile_count(m, n, rows * down, columns * across / products, halved)
        waves = math.ceil(tiles / (target.cores // (down * across)))
        busy = tiles * down * across / (waves * target.cores)
        arithmetic = effort * max(rows, 72 * (effort > 1)) * (columns + 9)
        lines = (columns + math.ceil(columns / span) * span) / 2
        loads = pieces * busy * (left * min(rows, m) / across + right * lines / down)
        step = math.hypot(arithmetic, loads) + 3900 * (down * across > 1) / (1 if effort == 1 else waves**2)
        ending = 0 if parts == 1 else 60_000 + parts * batch * m * n * products * registers / 4
        return waves * (math.ceil(steps / parts) * step + 6.3 * rows * columns) + ending

    def overall(choice: tuple[Tiling, int]) -> float:
        scales = _SCALES if halved and varies else (1,)
        return math.prod(time(choice, math.ceil(m * x), math.ceil(n * x)) for x in scales)

    return min(itertools.product(_fitting(target, problem), _part_counts(target, problem)), key=overall)


def _tile_count(m: int, n: int, height: int, width: float, halved: bool) -> int:
    down, across = math.ceil(m / height), math.ceil(n / width)
    if not halved:
        return down * across
    return sum(min(math.ceil((row + 1) * height / width), across) for row in range(down))


def tuned_tiling(
    out: Collector, product: Product, problem: Problem, tiling: Tiling, parts: int
) -> tuple[Tiling, int]:
    """A tuning record may name any tiling that the cost model weighs, with any band."""
    fitting = {x._replace(band=0) for x in _fitting(out.target, problem)}
    space = {field: sorted({getattr(x, field) for x in fitting}) for field in Tiling._fields} | {
        "band": _BANDS
    }
    tiling = out.choose("hopper.tiling", product, tiling, space, lambda x: x._replace(band=0) in fitting)
    return tiling, out.choose_one("hopper.parts", product, parts, _part_counts(out.target, problem))


def _fitting(target: Target, problem: Problem) -> list[Tiling]:
    def fits(x: Tiling) -> bool:
        most = 256 if x.rows <= 128 else 96 if problem.promoted and problem.registers == 1 else 192
        side_by_side = problem.products == 1 or x.columns % (problem.products * min(problem.span, BOX)) == 0
        return side_by_side and x.columns * problem.registers <= most and x.stages(target, problem.pieces) > 1

    def buffered(x: Tiling) -> Tiling:
        """A second buffer isn't worth a stage."""
        options = [x._replace(buffers=n) for n in ((0,) if problem.effort > 1 else (2, 1))]
        return max(options, key=lambda y: y.stages(target, 1))

    return list(filter(fits, map(buffered, TILINGS)))


def _part_counts(target: Target, problem: Problem) -> list[int]:
    counts = {1, 2, 3, 4, 6, 8, 12, 16, 32, target.cores // 2, target.cores}
    return sorted(x for x in counts if x == 1 or 4 * x <= problem.steps)
