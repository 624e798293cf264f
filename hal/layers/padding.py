"""Padding that repeats an array's own elements."""

from collections.abc import Sequence

from hal.base import sizes
from hal.base.sizes import Size
from hal.graph import ops
from hal.graph.node import Node
from hal.graph.ops import elementwise
from hal.layers.arithmetic import clip, sub
from hal.layers.axes import narrow


def folded(positions: Node, extent: Size, mode: str) -> Node:
    """Integer positions, brought into `range(extent)`. The modes are those of `numpy.pad`."""
    if mode == "edge":
        return clip(positions, 0, extent - 1)
    if mode == "wrap":
        return elementwise("mod", positions, extent)
    if mode not in ("reflect", "symmetric"):
        raise ValueError(f"the mode of padding is 'edge', 'wrap', 'reflect' or 'symmetric', not {mode!r}")
    period = 2 * extent if mode == "symmetric" else sizes.maximum(2 * extent - 2, 1)
    phase = elementwise("mod", positions, period)
    return elementwise("min", phase, sub(period - (mode == "symmetric"), phase))


def pad_by_mode(x: Node, widths: Sequence[tuple[Size, Size]], mode: str) -> Node:
    """Adds (before, after) elements to each axis, as `numpy.pad` does. Negative ints crop first."""
    if len(widths) != x.ndim:
        raise ValueError(f"an array of shape {x.shape} needs {x.ndim} pairs of widths, not {len(widths)}")
    for axis, pair in enumerate(widths):
        cuts = [max(-n, 0) if isinstance(n, int) else 0 for n in pair]
        before, after = (n + cut for n, cut in zip(pair, cuts))
        extent = x.shape[axis] - sum(cuts)
        x = narrow(x, axis, cuts[0], extent) if any(cuts) else x
        if (before, after) != (0, 0):
            x = ops.take(
                x, folded(sub(ops.iota(before + extent + after), before), extent, mode), axis, "clip"
            )
    return x
