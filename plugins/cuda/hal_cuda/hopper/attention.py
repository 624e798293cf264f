"""Attention, with any score function.

Each group works through tiles of queries. The producer streams their keys and values through two rings,
last keys first. Each consumer has 64 of the queries. In one step it starts the scores of the next keys and
the weighted sum of the values before, and begins the softmax of those scores while that sum runs. The
consumers take turns to start their products, so that one's products run during another's softmax.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from hal.plugin import Target, Value, dtypes
from hal.plugin.scheduling import (
    Attention,
    Collector,
    KernelBuilder,
    KeySplit,
    Where,
    coordinates,
    emit_stage,
    expr,
    sizes,
    split_keys,
    volume,
)
from hal_cuda.hopper import ptx
from hal_cuda.hopper.attention_tiles import Tile, Tiles, Tiling, choose_tiling, tuned_tiling
from hal_cuda.hopper.fragments import Corner, offsets, place, points, spread
from hal_cuda.hopper.operands import Matrices, Source, as_operands
from hal_cuda.hopper.outputs import output_for, square_row
from hal_cuda.hopper.pipeline import Cursor, Ring, specialise
from hal_cuda.hopper.ptx import (
    BOX,
    LINE,
    MMA_DEPTH,
    MMA_ROWS,
    WARP,
    WARP_ROWS,
    WARPGROUP,
    float32,
    int32,
    uint32,
)
from hal_cuda.hopper.softmax import Softmax

_MOST_FEATURES = 128


def plan_attention(work: Attention, target: Target) -> Callable[[Collector], None] | None:
    scores, mixing = work.scores, work.mixing
    sources = [
        Source([expr.narrowed(scores.left)], scores.batch, scores.m, scores.k),
        Source([expr.narrowed(scores.rights[0])], scores.batch, scores.n, scores.k),
        Source([expr.narrowed(mixing.rights[0])], scores.batch, scores.n, mixing.n),
    ]
    kinds = {expr.narrowed(mixing.left).dtype, *(source.pieces[0].dtype for source in sources)}
    features = [x for x in (scores.k.extent, mixing.n.extent) if isinstance(x, int) and x <= _MOST_FEATURES]
    if len(kinds) > 1 or not kinds <= dtypes.HALVES or len(features) < 2:
        return None
    m, n = scores.m.extent, scores.n.extent
    if not all(map(Source.is_usable, sources, (m, n, n), (n, m, m))):
        return None
    own = expr.postorder([work.score], lambda x: x in scores.sums)
    loads = any(x.op == "load" and scores.n in x.leaves for x in own)
    heads, queries = sizes.estimate(volume(scores.batch)), sizes.estimate(scores.m.extent)
    default = choose_tiling(max(features), heads, queries, target.cores, loads)

    def emit(out: Collector) -> None:
        tiling = tuned_tiling(out, work, default, max(features), loads)
        operands = as_operands(out, sources)
        whole, cut = split_keys(out, work, tiling.queries, tiling.keys, target.cores)
        with out.kernel() as k:
            Kernel(k, whole, cut, operands, tiling).build()
        if cut:
            emit_stage(out, cut.ending)

    return emit


class Kernel:
    """The kernel's parameters, its shared memory and its producer."""

    def __init__(
        self,
        k: KernelBuilder,
        work: Attention,
        cut: KeySplit | None,
        operands: Sequence[Matrices],
        tiling: Tiling,
    ) -> None:
        self.k, self.work, self.cut, self.tiling, scores = k, work, cut, tiling, work.scores
        self.operands, self.dtype = dict(zip("qkv", operands)), operands[0].tensor.dtype
        self.consumers = tiling.queries // MMA_ROWS
        # Features past an operand's own read as 0.
        self.depth = -(-sizes.estimate(scores.k.extent) // MMA_DEPTH) * MMA_DEPTH
        self.width = -(-sizes.estimate(work.mixing.n.extent) // 32) * 32
        self.rows = {"q": tiling.queries, "k": tiling.keys, "v": tiling.keys}
        self.boxes = {name: -(-(self.width if name == "v" else self.depth) // BOX) for name in self.rows}
        self.maps = {name: x.tensor_map(k, self.rows[name], BOX) for name, x in self.operands.items()}
        self.tiles = Tiles(k, tiling, volume(scores.batch), scores.m.extent, scores.n.extent, work.sight)
        # One stage of queries is enough, because the consumers move them to registers at once.
        self.rings = {
            name: Ring(
                k, 1 if name == "q" else tiling.stages, count * self.boxes[name] * LINE, self.consumers
            )
            for name, count in self.rows.items()
        }
        self.output = output_for(k, work.mixing, self.width, tiling.queries // WARP_ROWS, self.boxes["v"])

    def where(self, tile: Tile) -> Where:
        batch = self.work.scores.batch
        return dict(zip(batch, coordinates(self.k, self.k.size(tile.head), [axis.extent for axis in batch])))

    def tile(self, number: Value) -> Tile:
        tile = self.tiles.tile(number)
        if not self.cut:
            return tile
        first, steps, is_spare = self.cut.steps(self.k, self.where(tile), tile.steps)
        return tile._replace(first=first, steps=steps, is_spare=self.k.cast(is_spare, int32))

    def lefts(self, tile: Tile, steps: Value) -> Iterator[Value]:
        """A loop that gives the first key of a tile's first so many steps, from the last down."""
        k, keys = self.k, self.tiling.keys
        left, end = k.var(self.left(tile, steps)), tile.first * keys if self.cut else 0
        with k.repeat(lambda: left.value > end):
            left.value -= keys
            yield left.value

    def left(self, tile: Tile, step: Value) -> Value:
        return (tile.first + step if self.cut else step) * self.tiling.keys

    def build(self) -> None:
        k, rings = self.k, list(self.rings.values())
        for group in k.groups(self.tiles.groups):
            specialise(k, group, self.consumers, rings, self.produce, self.consume)

    def produce(self, group: Value) -> None:
        k, cursors = self.k, {name: Cursor(ring) for name, ring in self.rings.items()}

        def load(name: str, where: Where, row: Value) -> None:
            stage, filled = cursors[name].fill(self.rings[name].nbytes)
            for number in range(self.boxes[name]):
                box = k.offset(stage, number * self.rows[name] * LINE)
                ptx.load_box(
                    k, box, self.maps[name], self.operands[name].corner(where, row, number * BOX), filled
                )

        for number, _ in self.tiles.numbers(group):
            tile = self.tile(number)
            where = self.where(tile)
            load("q", where, tile.top)
            for left in self.lefts(tile, tile.steps):
                load("k", where, left)
                load("v", where, left)

    def consume(self, group: Value, warp: Value) -> None:
        Consumer(self, self.k.cast(warp, int32)).run(group)


class Consumer:
    """One warpgroup's registers and code."""

    def __init__(self, kernel: Kernel, warp: Value) -> None:
        k, keys = kernel.k, kernel.tiling.keys
        self.k, self.kernel, self.warp, self.number = k, kernel, warp, warp // 4
        self.cursors = {name: Cursor(ring) for name, ring in kernel.rings.items()}
        self.softmax = Softmax(k, kernel.work.scale)
        self.tile = [k.var(k.const(0, int32)) for _ in Tile._fields]
        self.q = [k.var(k.const(0, uint32, 4)) for _ in range(kernel.depth // MMA_DEPTH)]
        self.scores = k.var(k.const(0, float32, keys // 2))
        self.weights = k.var(k.const(0, uint32, keys // 4))  # pairs
        self.sums = k.var(k.const(0, float32, kernel.width // 2))

    def run(self, group: Value) -> None:
        k, kernel = self.k, self.kernel
        with k.when(self.number == kernel.consumers - 1):
            self.pass_turn()
        self.change_tile(None, group)
        for _, following in kernel.tiles.numbers(group):
            tile = Tile(*(x.value for x in self.tile))
            for left in kernel.lefts(tile, tile.steps - 1):
                self.step(tile, left)
            with k.when(following < kernel.tiles.count):
                self.change_tile(tile, following)
            with k.otherwise():
                self.change_tile(tile, None)
        with k.when(self.number == 0):
            self.await_turn()  # the last one passed, so that no barrier is left half way
        kernel.output.close()

    def step(self, tile: Tile, left: Value) -> None:
        """Weighs the keys from `left` on, while the values of the step before are added."""
        k = self.k
        with self.turn():
            keys, values = self.start_scores(), self.start_sums()
        scores = self.finish_scores(keys, tile, left, may_hide=self.kernel.work.sight is not None, pending=1)
        shrinks, factor = self.softmax.follow(scores)
        self.scores.value = self.softmax.weigh(scores)
        self.finish_sums(values)
        self.round_weights()
        with k.when(shrinks):  # differs between warps, so the wait for the sums can't be in here
            self.sums.value *= spread(k, factor, self.sums.declaration.width)

    def change_tile(self, old: Tile | None, number: Value | None) -> None:
        """The step that adds the last values of one tile, and weighs the first keys of tile `number`."""
        k = self.k
        if number is not None:
            self.take_queries()
        with self.turn():
            if number is not None:
                keys = self.start_scores()
            if old:
                values = self.start_sums()
        if old:
            peak, total = self.softmax.peak.value, self.softmax.total_weight()
            factor = ptx.reciprocal(k, self.softmax.peak_weight() if self.kernel.cut else total)
        if number is not None:
            new = self.kernel.tile(number)
            for variable, field in zip(self.tile, new):
                variable.value = field
            left = self.kernel.left(new, new.steps - 1)
            scores = self.finish_scores(keys, new, left, may_hide=True, pending=1 if old else 0)
            self.softmax.start(scores)
            self.scores.value = self.softmax.weigh(scores)
        if old:
            self.finish_sums(values)
            self.write(old, self.sums.value * spread(k, factor, self.sums.declaration.width))
            if self.kernel.cut:
                self.write_weights(self.kernel.cut, old, peak, total * factor)
            self.sums.value = 0
        if number is not None:
            self.round_weights()

    # Turns

    @contextmanager
    def turn(self) -> Iterator[None]:
        self.await_turn()
        yield
        self.pass_turn()

    def await_turn(self) -> None:
        if self.kernel.consumers > 1:
            ptx.named_barrier(self.k, 1 + self.number, 2 * WARPGROUP, wait=True)

    def pass_turn(self) -> None:
        following = self.k.select(self.number == self.kernel.consumers - 1, 0, self.number + 1)
        if self.kernel.consumers > 1:
            ptx.named_barrier(self.k, 1 + following, 2 * WARPGROUP, wait=False)

    # The parts of a step

    def take_queries(self) -> None:
        k, ring, stage = self.k, self.kernel.rings["q"], self.cursors["q"].next_full()
        for i, variable in enumerate(self.q):
            box, square = divmod(i, BOX // MMA_DEPTH)
            row = k.cast(self.warp, dtypes.int64) * WARP_ROWS + box * self.kernel.tiling.queries
            rows = k.offset(ring.buffer(stage), row * LINE)
            variable.value = ptx.load_matrices(k, square_row(k, rows, square))
        ptx.fence_async(k)  # all lanes must have read before the TMA writes again
        ptx.warp_barrier(k)
        ring.release(stage)

    def start_scores(self) -> Value:
        """Starts q @ k.T, and gives the stage that it reads."""
        k, keys = self.k, self.kernel.tiling.keys
        stage = self.cursors["k"].next_full()
        ptx.begin_mma(k, self.scores, *self.q)
        for i, a in enumerate(self.q):
            box, column = divmod(i * MMA_DEPTH, BOX)
            b = ptx.matrix_descriptor(k, self.kernel.rings["k"].buffer(stage), box * keys * LINE + 2 * column)
            ptx.mma(
                k, self.scores, a.value, b, self.kernel.dtype.name, accumulate=i > 0, by_depth=(True, True)
            )
        ptx.commit_mma(k)
        return stage

    def finish_scores(self, stage: Value, tile: Tile, left: Value, may_hide: bool, pending: int) -> Value:
        """Waits for q @ k.T and applies the score function. Only if `may_hide` can keys be out of sight."""
        k, kernel = self.k, self.kernel
        ptx.wait_mma(k, self.scores, pending=pending)
        kernel.rings["k"].release(stage)
        if not may_hide:
            return self.score(tile, left, edge=False)
        sight = k.value(kernel.tiles.keys, int32)
        if kernel.work.sight is not None:
            sight = k.min(sight, tile.top + self.number * MMA_ROWS + (kernel.work.sight + 1))
        with k.when(left + kernel.tiling.keys > sight):
            self.scores.value = self.score(tile, left, edge=True)
        with k.otherwise():
            self.scores.value = self.score(tile, left, edge=False)
        return self.scores.value

    def score(self, tile: Tile, left: Value, edge: bool) -> Value:
        """The score function's results. At an edge, keys out of sight get -inf."""
        k, work, width = self.k, self.kernel.work, self.scores.declaration.width
        ragged = edge and work.scores.n.extent % self.kernel.tiling.keys != 0
        corner = self.corner(tile, k.size(left // ptx.CHUNK) * ptx.CHUNK)
        found = points(k, work.scores, corner, [self.scores.value], ragged)
        scores = k.join([point.vector(work.score) for point in found])
        if not edge:
            return scores
        lane, last = k.cast(k.lane(), int32) % WARP, k.splat(k.value(work.scores.n.extent - 1, int32), 2)
        if work.sight is not None:
            rows = tile.top + self.warp * WARP_ROWS + lane // 4 + k.vector((0, 8), int32)
            last = k.min(rows + work.sight, last)
        return k.select(
            offsets(k, width) <= spread(k, last - (left + lane % 4 * 2), width), scores, -math.inf
        )

    def corner(self, tile: Tile, left: sizes.Size) -> Corner:
        return Corner(self.kernel.where(tile), self.k.size(tile.top + self.warp * WARP_ROWS), left)

    def round_weights(self) -> None:
        self.weights.value = self.k.bitcast(self.k.cast(self.scores.value, self.kernel.dtype), uint32)

    def start_sums(self) -> Value:
        """Starts sums += weights @ v, and gives the stage that it reads."""
        k, keys = self.k, self.kernel.tiling.keys
        stage = self.cursors["v"].next_full()
        ptx.begin_mma(k, self.sums, self.weights)
        for depth in range(0, keys, MMA_DEPTH):
            a = ptx.square(k, self.weights.value, depth // MMA_DEPTH)
            b = ptx.matrix_descriptor(k, self.kernel.rings["v"].buffer(stage), depth * LINE, keys)
            ptx.mma(k, self.sums, a, b, self.kernel.dtype.name, accumulate=True, by_depth=(True, False))
        ptx.commit_mma(k)
        return stage

    def finish_sums(self, stage: Value) -> None:
        ptx.wait_mma(self.k, self.sums, self.scores, pending=0)
        self.kernel.rings["v"].release(stage)

    def write(self, tile: Tile, results: Value) -> None:
        output = self.kernel.output
        output.open(self.warp)
        output.take(self.corner(tile, 0), [results])
        for box in range(output.boxes):
            output.send(box)

    def write_weights(self, cut: KeySplit, tile: Tile, peak: Value, total: Value) -> None:
        k, rows, (where, top, _) = self.k, self.kernel.work.scores.m, self.corner(tile, 0)
        for i in (0, 1):
            row = top + place(k, 2 * i)[0]
            with k.when((k.lane() % 4 == 0) & (k.value(row) >= 0) & (k.value(row) < rows.extent)):
                cut.store(
                    k, {**where, rows: row}, k.extract(peak, i), k.extract(total, i), tile.is_spare != 0
                )
