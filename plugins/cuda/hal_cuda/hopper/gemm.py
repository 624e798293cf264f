"""Matrix products.

Each group stays on its core and works through tiles. One lane, the producer, keeps a ring of stages in shared
memory filled through the TMA. Each consumer, a warpgroup, multiplies 64 rows of the tile with wgmma, and
sends its results out while it multiplies the next tile. The groups of a cluster take neighbouring tiles,
and share their loads of one operand.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from hal.plugin import Target, Value, dtypes
from hal.plugin.scheduling import (
    Axis,
    Collector,
    Expr,
    KernelBuilder,
    Product,
    ReducedProduct,
    Size,
    Span,
    Where,
    coordinates,
    emit_stage,
    expr,
    is_triangular,
    large,
    needed_depth,
    needs_half_its_results,
    runs_along_depth,
    sizes,
    split_depth,
    volume,
)
from hal_cuda.hopper import pieces, ptx
from hal_cuda.hopper.engines import Doubles, Engine, Layout, Promoting
from hal_cuda.hopper.fragments import Corner
from hal_cuda.hopper.operands import PIECE, Matrices, Source, as_operands
from hal_cuda.hopper.outputs import Output, RowOutput, output_for
from hal_cuda.hopper.pipeline import Cursor, Ring, specialise
from hal_cuda.hopper.ptx import LINE, MMA_ROWS, WARP_ROWS, uint32
from hal_cuda.hopper.tilings import Problem, Tiling, choose_tiling, tuned_tiling

_LEAST_WORK = 1 << 22  # multiply-adds; below this the pipeline takes longer to start than to run
_LEAST_SPLIT_DEPTH = 128
_FEW_ROWS = 32
_FOR_ROWS = Tiling(192, 128, buffers=0)  # three consumers, since a reduction takes longer than its products


class Method(NamedTuple):
    """How a product is multiplied. The last two are as in `Problem`."""

    pieces: Callable[[Expr], list[Expr]]
    engine: type[Engine]
    effort: float = 1
    registers: int = 1


def _innermost(x: Expr) -> Expr:
    return expr.narrowed(expr.narrowed(x))


def _operand_type(operands: Iterable[Expr], total: dtypes.DType) -> dtypes.DType | None:
    """That of them all, if wgmma multiplies it into sums of this dtype."""
    dtype, *others = {x.dtype for x in operands}
    known = dtype.name in ptx.OPERANDS and ptx.OPERANDS[dtype.name].total == total.name
    return dtype if known and not others else None


def _method(product: Product) -> Method | None:
    operands, total = (product.left, *product.rights), product.left.dtype
    if total == dtypes.float64:
        return Method(lambda x: [x], Doubles, effort=3.6, registers=2)
    # The float8 tensor cores keep fewer bits of a sum than a float32 result would show.
    rounds = bool(product.stores) and all(store.tensor.dtype.itemsize <= 2 for store in product.stores)
    if rounds and _operand_type(map(_innermost, operands), total) in dtypes.FLOAT8:
        return Method(lambda x: [_innermost(x)], Promoting)
    if _operand_type(map(expr.narrowed, operands), total) in dtypes.HALVES | dtypes.INTEGERS:
        return Method(lambda x: [expr.narrowed(x)], Engine)
    if total == dtypes.float32 and sizes.estimate(product.k.extent) >= _LEAST_SPLIT_DEPTH:
        return Method(pieces.pieces_of, Promoting, effort=6, registers=2)
    return None


def _sources(product: Product, method: Method) -> list[Source] | None:
    """The operands, left first, if the TMA can read them."""

    def source(x: Expr, across: Axis, like: Expr) -> Source:
        parts = method.pieces(x)
        by_depth = runs_along_depth(like, across, product.k) or parts[0].dtype.itemsize == 1
        return Source(parts, product.batch, *((across, product.k) if by_depth else (product.k, across)))

    if sizes.estimate(volume((*product.batch, product.m, product.n, product.k))) < _LEAST_WORK:
        return None
    left = source(product.left, product.m, product.left)
    rights = [source(x, product.n, product.rights[0]) for x in product.rights]
    m, n = product.m.extent, product.n.extent
    usable = left.is_usable(m, n) and all(x.is_usable(n, m) for x in rights)
    return [left, *rights] if usable else None


def _wide_side_down(product: Product) -> Product:
    """A tile has 64 rows at least, but may have few columns."""
    m, n = (sizes.estimate(axis.extent) for axis in (product.m, product.n))
    return product.turned() if product.can_turn and m <= _FEW_ROWS and n > 2 * m else product


def plan_product(product: Product, target: Target) -> Callable[[Collector], None] | None:
    product = _wide_side_down(product)
    if (method := _method(product)) is None or (sources := _sources(product, method)) is None:
        return None
    parts, span = sources[0].pieces, LINE // sources[0].pieces[0].dtype.itemsize
    extents = (
        volume(product.batch),
        product.m.extent,
        product.n.extent,
        sizes.ceil_div(product.k.extent, span),
    )
    kind = len(product.rights), len(parts), method.effort, method.registers, method.engine is Promoting
    straddling = sources[0].straddles, sources[1].straddles
    shape = needs_half_its_results(product), not isinstance(product.m.extent * product.n.extent, int)
    problem = Problem._make((*map(sizes.estimate, extents), *kind, span, straddling, *shape))

    def emit(out: Collector) -> None:
        tiling, cuts = tuned_tiling(out, product, problem, *choose_tiling(target, problem))
        operands = as_operands(out, sources)
        whole, cut = split_depth(product, cuts, out.new_tensor)
        with out.kernel() as k:
            columns = tiling.columns // len(product.rights)
            output = output_for(k, whole, columns, tiling.rows // WARP_ROWS, tiling.buffers, tiling.across)
            Gemm(k, whole, operands, tiling, method.engine, output, cut and cut.part).build()
        if cut:
            emit_stage(out, cut.ending)

    return emit


def plan_reduced_product(work: ReducedProduct, target: Target) -> Callable[[Collector], None] | None:
    product, tiling, method = work.product, _FOR_ROWS, _method(work.product)
    blocks = sizes.estimate(volume(product.batch) * sizes.ceil_div(product.m.extent, tiling.rows))
    if 2 * blocks < target.cores or method is None or method.engine is not Engine:
        return None
    if (sources := _sources(product, method)) is None:
        return None

    def emit(out: Collector) -> None:
        operands = as_operands(out, sources)
        with out.kernel() as k:
            output = RowOutput(k, work, tiling.columns // len(product.rights))
            Gemm(k, product, operands, tiling, Engine, output).build()

    return emit


class _Boxes:
    """How an operand's part of a stage is loaded and found. So many groups each load a share of it."""

    def __init__(
        self, k: KernelBuilder, matrices: Matrices, depth: Axis, count: int, groups: int, once: bool
    ) -> None:
        self.once = once and bool(large([matrices.tensor], k.target))
        self.k, self.matrices, self.groups = k, matrices, groups
        self.by_depth, span = matrices.axes[-1] == depth, LINE // matrices.tensor.dtype.itemsize
        self.share = (count if self.by_depth else span) // groups  # of each box's lines
        # For the first row or column of each box, the length of its lines.
        self.widths = {0: span} if self.by_depth else {x: min(span, count - x) for x in range(0, count, span)}
        self.maps = {x: matrices.tensor_map(k, self.share, x) for x in sorted(set(self.widths.values()))}

    def load(self, memory: Value, where: Where, across: Size, depth: Size, rank: Size, filled: Value) -> None:
        first = rank * self.share
        for left, width in self.widths.items():
            corner = (across + first, depth) if self.by_depth else (depth + first, across + left)
            box = self.k.offset(memory, (left + first) * LINE)
            ptx.load_box(
                self.k,
                box,
                self.maps[width],
                self.matrices.corner(where, *corner),
                filled,
                self.groups,
                self.once,
            )


class Gemm:
    """The kernel's parameters and shared memory, and the code of its two roles. The batch axis `part`, if
    there is one, chooses a part of the depth."""

    def __init__(
        self,
        k: KernelBuilder,
        product: Product,
        operands: Sequence[Matrices],
        tiling: Tiling,
        engine: type[Engine],
        output: Output,
        part: Axis | None = None,
    ) -> None:
        self.k, self.product, self.tiling, self.output, self.part = k, product, tiling, output, part
        self.engine, self.piece = (
            engine,
            next((a for a in operands[0].axes if a.number == PIECE), Axis(PIECE, 1)),
        )
        self.pieces = sizes.estimate(self.piece.extent)
        self.dtype, self.consumers = operands[0].tensor.dtype, tiling.rows // MMA_ROWS
        one_row, one_column = (
            sizes.estimate(x.extent) <= n for x, n in ((product.m, tiling.rows), (product.n, output.columns))
        )
        self.left = _Boxes(k, operands[0], product.k, tiling.rows, tiling.across, one_column)
        self.rights = [_Boxes(k, x, product.k, output.columns, tiling.down, one_row) for x in operands[1:]]
        stages = tiling.stages(k.target, self.pieces)
        self.ring = Ring(k, stages, self.pieces * tiling.stage_bytes, self.consumers, tiling.cluster)
        self.span = LINE // self.dtype.itemsize  # of the depth, in a step
        self.steps = sizes.ceil_div(product.k.extent, self.span * (part.extent if part else 1))
        self.down = sizes.ceil_div(product.m.extent, tiling.rows * tiling.down)
        self.across = sizes.ceil_div(product.n.extent, output.columns * tiling.across)
        self.whole_rows = isinstance(output, RowOutput)
        self.count = volume(product.batch) * self.down * (1 if self.whole_rows else self.across)
        # The fewest clusters that need no extra wave. A triangle's tiles differ, so the hardware deals them.
        waves = 1 if is_triangular(product) else sizes.ceil_div(self.count, k.target.cores // tiling.cluster)
        self.clusters = sizes.ceil_div(self.count, waves)

    def build(self) -> None:
        k = self.k
        k.cluster = self.tiling.cluster
        for group in k.groups(self.clusters * k.cluster):
            specialise(k, group, self.consumers, [self.ring], self.produce, self.consume)

    def tiles(self, group: Value) -> Iterator[Corner]:
        """The loop over this group's tiles. Coordinates have 32 bits, in which a division is quick."""
        k, tiling, batch = self.k, self.tiling, self.product.batch
        down, across = k.value(self.down, uint32), k.value(1 if self.whole_rows else self.across, uint32)
        for number in k.range(group // tiling.cluster, self.count, self.clusters):
            tile = k.cast(number, uint32)
            where = dict(
                zip(batch, coordinates(k, k.size(tile // (down * across)), [a.extent for a in batch]))
            )
            tile = tile % (down * across) if batch else tile
            top, place = tile // (across * tiling.band) * tiling.band, tile % (across * tiling.band)
            height = k.min(down - top, tiling.band)
            row = k.size(top + place % height) * tiling.down + self.rank(group, tiling.down)
            for number in k.range(self.across) if self.whole_rows else [place // height]:
                column = k.size(number) * tiling.across + self.rank(group, tiling.across)
                yield Corner(where, row * tiling.rows, column * self.output.columns)

    def rank(self, group: Value, count: int) -> Size:
        """The group's place along an axis on which its cluster has so many."""
        return self.k.size(group % count) if count > 1 else 0

    def depth(self, corner: Corner) -> tuple[Size, Size]:
        """Where a tile's steps start, and how many there are. Past the product's depth, all reads as 0."""
        k, start = self.k, corner.where[self.part] * self.steps * self.span if self.part else 0
        if not is_triangular(self.product):
            return start, self.steps
        # The groups of a cluster must agree.
        height, width = self.tiling.rows * self.tiling.down, self.output.columns * self.tiling.across
        rows, columns = Span(corner.top // height * height, height), Span(corner.left // width * width, width)
        needed = needed_depth(k, self.product, rows, columns, Span(start, self.steps * self.span), self.span)
        # One step at least, which sets the sums, and stays inside this part.
        first = k.min(k.value(needed.start), start + (self.steps - 1) * self.span)
        return k.size(first), k.size(k.max(k.value(sizes.ceil_div(needed.length, self.span)), 1))

    def produce(self, group: Value) -> None:
        k, tiling, cursor = self.k, self.tiling, Cursor(self.ring)
        for corner in self.tiles(group):
            (where, top, left), (start, steps) = corner, self.depth(corner)
            for step in k.range(steps):
                stage, filled = cursor.fill(self.pieces * (tiling.rows + tiling.columns) * LINE)
                depth = start + k.size(step) * self.span
                for piece in range(self.pieces):
                    here, first = {**where, self.piece: piece}, piece * tiling.stage_bytes
                    self.left.load(
                        k.offset(stage, first), here, top, depth, self.rank(group, tiling.across), filled
                    )
                    for i, right in enumerate(self.rights):
                        memory = k.offset(stage, first + (tiling.rows + i * self.output.columns) * LINE)
                        right.load(memory, here, left, depth, self.rank(group, tiling.down), filled)
        if tiling.cluster > 1:  # a group must outlive the arrivals that its neighbours send it
            for _ in k.range(self.ring.stages):
                cursor.next_empty()

    def consume(self, group: Value, warp: Value) -> None:
        k, product, tiling, output, cursor = self.k, self.product, self.tiling, self.output, Cursor(self.ring)
        depth, by_depth = product.k.extent, (self.left.by_depth, self.rights[0].by_depth)
        used = min(depth * self.dtype.itemsize, LINE) if isinstance(depth, int) else LINE
        layout = Layout(
            self.ring,
            self.dtype,
            tiling.rows,
            tiling.columns,
            by_depth,
            used,
            tiling.stage_bytes,
            len(self.rights),
        )
        engine = self.engine(k, layout, warp, product.left.dtype)
        # Where there are registers to hold a tile's results, each of the next one's first steps hides a box.
        hidden = output.boxes if self.engine is Engine else 0
        output.open(warp)
        for corner in self.tiles(group):
            (where, top, left), (start, steps) = corner, self.depth(corner)
            engine.step(cursor.next_full(), first=True)
            for box in range(hidden):
                if box:
                    with k.when(k.value(steps) > box):
                        engine.step(cursor.next_full(), first=False)
                output.send(box)
            for _ in k.range(max(hidden, 1), steps):
                engine.step(cursor.next_full(), first=False)
            for row, column, sums in engine.results():
                corner = Corner(where, top + row, left + column)
                if self.pieces > 1:
                    sums = pieces.restored(k, product, corner, Span(start, steps * self.span), sums)
                output.take(corner, sums)
            for box in range(hidden, output.boxes):
                output.send(box)
        for box in range(hidden):
            output.send(box)
        output.close()
