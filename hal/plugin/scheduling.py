"""What a plugin needs for schedules of its own. See `Compiler.schedule`."""

from hal.base import sizes
from hal.base.sizes import Axis, Size
from hal.fusion import expr
from hal.fusion.expr import Expr, Tensor
from hal.fusion.region import Stage, Store, volume
from hal.kir import functions
from hal.schedules import accumulators
from hal.schedules.collector import Collector, Described
from hal.schedules.points import KernelBuilder, Point, Where, lane
from hal.schedules.product import Product
from hal.schedules.simt import emit_maps, emit_stage
from hal.schedules.simt.key_splits import KeySplit, split_keys
from hal.schedules.simt.lanes import coordinates, large
from hal.schedules.simt.tiles import Sums, Tile, finish, runs_along_depth
from hal.schedules.spans import Span
from hal.schedules.splitting import split_depth
from hal.schedules.streams import Attention, ReducedProduct
from hal.schedules.triangles import is_triangular, needed_depth, needs_half_its_results

__all__ = [
    "Attention", "Axis", "Collector", "Described", "Expr", "KernelBuilder", "KeySplit", "Point", "Product",
    "ReducedProduct", "Size", "Span", "Stage", "Store", "Sums", "Tensor", "Tile", "Where", "accumulators",
    "coordinates", "emit_maps", "emit_stage", "expr", "finish", "functions", "is_triangular", "lane", "large",
    "needed_depth", "needs_half_its_results", "runs_along_depth", "sizes", "split_depth", "split_keys",
    "volume",
]  # fmt: skip
