"""Matrix products: picks a tile, and deals tiles to groups."""

from __future__ import annotations

import itertools
from functools import partial

from hal.base import dtypes, sizes
from hal.base.sizes import Size, estimate
from hal.fusion import expr
from hal.fusion.region import Stage, volume
from hal.kir.target import Target
from hal.schedules.collector import Collector
from hal.schedules.points import KernelBuilder
from hal.schedules.product import Product, as_product
from hal.schedules.simt import lanes, matrix
from hal.schedules.simt.fragments import find_instruction
from hal.schedules.simt.plain import SIDE, Plain
from hal.schedules.simt.reductions import reduction
from hal.schedules.simt.skinny import skinny_product
from hal.schedules.simt.small import small_products
from hal.schedules.simt.small.direct import direct_products
from hal.schedules.simt.tiles import Multiplier, Tile, finish
from hal.schedules.spans import Box, Span, span_of
from hal.schedules.splitting import split_depth
from hal.schedules.triangles import needed_depth

_SUM_BYTES = 64 << 10  # of a group's registers
_EDGES = (SIDE, 32, 64, 128)  # of tiles
_LATENCY = 190_000  # of memory, in the time of a plain multiply-add
_SHORTEST_PART = 128  # steps of the depth
_GRANULE = 64  # steps; parts start at multiples of a slice


def _candidates(product: Product, target: Target, rows: int) -> list[Multiplier]:
    """The tiles that fit the registers, and that the product fills at least half of."""
    tallest, widest = (
        max(lanes.power_of_two(n, _EDGES[-1]), SIDE) for n in (rows, estimate(product.n.extent))
    )
    each = sum(x.dtype.itemsize for x in product.sums)
    edges = [(h, w) for h in _EDGES for w in _EDGES if h <= tallest and w <= widest]
    fitting = [(h, w) for h, w in edges if h * w * each <= _SUM_BYTES] or edges[:1]
    if rows <= SIDE and product.left.dtype == dtypes.float32 and _is_misaligned(product, target):
        return [
            Plain(h, w) for h, w in fitting
        ]  # the loads bound it, and these are quicker with single elements
    return list(dict.fromkeys(multiplier_for(product, target, h, w) for h, w in fitting))


def _is_misaligned(product: Product, target: Target) -> bool:
    """Whether the right operand is read as it is, but only an element at a time."""
    x = expr.narrowed(product.rights[0])
    axes = product.n, product.k
    return x.op == "load" and all(lanes.vector_width([(x.attr, x.at)], axis, target) == 1 for axis in axes)


def _step_time(tile: Multiplier) -> float:
    """For one step of the depth, in the time of a plain multiply-add."""
    arithmetic = tile.height * tile.width / (8 if isinstance(tile, matrix.Matrix) else 1)
    return arithmetic + 24 * (tile.height + tile.width) + 1500


def _resident(tile: Multiplier, product: Product) -> int:
    """The groups on a core, of which some multiply while others wait for their slices."""
    nbytes = tile.height * tile.width * sum(x.dtype.itemsize for x in product.sums)
    return 3 if 4 * nbytes <= _SUM_BYTES else 2


def choose_tile(product: Product, target: Target) -> tuple[Multiplier, int]:
    """The tile, and the number of parts of the depth, that a rough model expects to be quickest."""
    batch, m, n, depth = map(
        estimate, (volume(product.batch), product.m.extent, product.n.extent, product.k.extent)
    )

    # A small gain isn't worth a split's memory, least of all for a result that may be much larger.
    doubt = 1.1 if isinstance(product.m.extent * product.n.extent, int) else 1.5

    def time(choice: tuple[Multiplier, int]) -> float:
        tile, parts = choice
        groups = batch * parts * -(-m // tile.height) * -(-n // tile.width)
        rounds = -(-groups // target.cores)
        whole = -(-batch * parts * (m // tile.height) * (n // tile.width) // target.cores)
        edge = max(m % tile.height / tile.height, n % tile.width / tile.width, 0.5)  # those go last
        busy = (whole + (rounds - whole) * edge) * _step_time(tile)
        waiting = -(-groups // (target.cores * _resident(tile, product))) * _LATENCY / tile.steps(product)
        ending = 0 if parts == 1 else 600_000 + 128 * parts * batch * m * n / target.cores
        total = float((busy**4 + waiting**4) ** 0.25) * (depth / parts + 32) + ending
        return total if parts == 1 else doubt * total

    counts = {1, 2, 3, 4, 6, 8, 12, 16, 32, *(n * target.cores // 2 for n in (1, 2, 3, 4, 6))}
    counts = {x for x in counts if 0 < x <= depth // _SHORTEST_PART} if depth >= 8 * _SHORTEST_PART else {1}
    return min(itertools.product(_candidates(product, target, m), sorted(counts)), key=time)


def multiplier_for(product: Product, target: Target, height: int, width: int) -> Multiplier:
    """For tiles of at least these edges, which are powers of two."""
    if instruction := find_instruction(product, target):
        lowest, narrowest = matrix.smallest_tile(instruction, target)
        return matrix.Matrix(instruction, max(height, lowest), max(width, narrowest))
    return Plain(max(height, SIDE), max(width, SIDE))


def _tuned_multiplier(out: Collector, product: Product, default: Multiplier) -> Multiplier:
    def fits(tile: Multiplier) -> bool:
        nbytes = tile.height * tile.width * sum(x.dtype.itemsize for x in product.sums)
        return nbytes <= _SUM_BYTES and (
            isinstance(tile, Plain) or tile == multiplier_for(product, out.target, tile.height, tile.width)
        )

    space = dict.fromkeys(("height", "width"), _EDGES)
    return out.choose("simt.tile", product, default, space, fits)


def _tile(
    k: KernelBuilder, product: Product, multiplier: Multiplier, box: Box, down: Size, across: Size
) -> None:
    rows, columns, depth = (span_of(box, axis) for axis in (product.m, product.n, product.k))
    top, left = down * multiplier.height, across * multiplier.width
    where = {axis: box[axis].start for axis in product.batch}
    edges = Span(rows.start + top, multiplier.height), Span(columns.start + left, multiplier.width)
    depth = needed_depth(k, product, *edges, depth, _GRANULE)
    tile = Tile(
        where,
        Span(rows.start + top, rows.length - top),
        Span(columns.start + left, columns.length - left),
        depth,
    )
    finish(k, product, tile, list(multiplier.multiply(k, product, tile)), multiplier.height, multiplier.width)


def _place(k: KernelBuilder, product: Product, tile: Multiplier, number: Size) -> tuple[Size, ...]:
    """A tile's row and column. Those at the edges have less to do, so they come last and fill the gaps."""
    rows, columns = product.m.extent // tile.height, product.n.extent // tile.width
    across = sizes.ceil_div(product.n.extent, tile.width)
    if columns == across or not isinstance(columns, int) or not columns:
        return lanes.coordinates(k, number, (sizes.ceil_div(product.m.extent, tile.height), across))
    inside, beside = k.value(number) < rows * columns, k.value(number) < rows * across
    row = k.select(inside, k.value(number) // columns, k.min(number - rows * columns, rows))
    column = k.select(inside, k.value(number) % columns, k.select(beside, columns, number - rows * across))
    return k.size(row), k.size(column)


def emit_contraction(k: KernelBuilder, product: Product, box: Box, rows: int) -> None:
    """One group does all of a box of at most so many rows, whose batch axes are single points."""
    multiplier = _candidates(product, k.target, rows)[-1]
    for down in k.range(-(-rows // multiplier.height)):
        for across in k.range(sizes.ceil_div(product.n.extent, multiplier.width)):
            _tile(k, product, multiplier, box, k.size(down), k.size(across))


def contraction(out: Collector, stage: Stage) -> None:
    product = as_product(stage, out.target)
    plans = small_products, direct_products, out.own, skinny_product
    if any(out.attempt(plan(product, out.target)) for plan in plans):
        return
    multiplier, parts = choose_tile(product, out.target)
    tuned = _tuned_multiplier(out, product, multiplier)
    candidates = _candidates(product, out.target, estimate(product.m.extent))
    smaller = [x for x in candidates[::-1] if x.height + x.width < multiplier.height + multiplier.width]
    if not any(out.attempt(partial(_in_tiles, product, x, parts)) for x in (tuned, multiplier, *smaller)):
        reduction(out, stage)


def _in_tiles(product: Product, multiplier: Multiplier, parts: int, out: Collector) -> None:
    tiles = (
        sizes.ceil_div(product.m.extent, multiplier.height),
        sizes.ceil_div(product.n.extent, multiplier.width),
    )
    groups = volume(product.batch) * tiles[0] * tiles[1]
    counts = lanes.part_counts(out.target, 2 * groups, estimate(product.k.extent) // _GRANULE)
    parts = out.choose_one("simt.product.parts", product, parts, counts)
    product, cut = split_depth(product, parts, out.new_tensor)
    with out.kernel() as k:
        k.resident = _resident(multiplier, product)
        for *index, number in lanes.grid(k, *(axis.extent for axis in product.batch), tiles[0] * tiles[1]):
            box = {axis: Span(i, 1) for axis, i in zip(product.batch, index)}
            down, across = _place(k, product, multiplier, number)
            _tile(k, product, multiplier, box | (cut.box(k, index[0], _GRANULE) if cut else {}), down, across)
    if cut:
        reduction(out, cut.ending, may_split=False)
