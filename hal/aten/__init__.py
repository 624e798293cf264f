"""PyTorch's operators as nodes: the table of lowerings that `torch.compile` and the lazy device share."""

from hal.aten import (  # noqa: F401  # each adds its lowerings to the table
    attention,
    fourier,
    indexing,
    movement,
    normalization,
    pointwise,
    products,
    reductions,
    sources,
    windows,
)
from hal.aten.decompositions import DECOMPOSITIONS
from hal.aten.fallbacks import count_fallback, fallbacks
from hal.aten.table import DECLINED, LOWERINGS, Call, Spec, lower

__all__ = ["DECLINED", "DECOMPOSITIONS", "LOWERINGS", "Call", "Spec", "count_fallback", "fallbacks", "lower"]
