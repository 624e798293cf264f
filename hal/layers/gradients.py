"""The gradients of convolution and pooling."""

from collections.abc import Sequence

from hal.base.sizes import Shape
from hal.graph import ops
from hal.graph.node import Node
from hal.layers.windows import Pooling, Widths, conv_transpose


def conv_input(
    grad: Node,
    weight: Node,
    shape: Shape,
    steps: Sequence[int],
    padding: Widths,
    dilations: Sequence[int],
    groups: int,
) -> Node:
    """The gradient of `ops.conv` for an input of `shape`, whose end the last window may not reach."""
    axes = zip(shape[2:], grad.shape[2:], weight.shape[2:], steps, padding, dilations)
    unreached = [n + sum(widths) - (m - 1) * step - (k - 1) * gap - 1 for n, m, k, step, widths, gap in axes]
    return conv_transpose(grad, weight, steps, padding, dilations, groups, unreached)


def conv_weight(
    grad: Node,
    x: Node,
    window: Sequence[int],
    steps: Sequence[int],
    padding: Widths,
    dilations: Sequence[int],
    groups: int,
) -> Node:
    """The gradient of `ops.conv` for its weight."""
    rank = len(window)
    grad, x = (ops.reshape(y, (y.shape[0], groups, y.shape[1] // groups, *y.shape[2:])) for y in (grad, x))
    patches = ops.windows(ops.pad(x, [(0, 0)] * 3 + list(padding)), window, steps, dilations)
    patches = ops.slice(patches, [0] * patches.ndim, (*x.shape[:3], *grad.shape[3:], *window))
    places, taps = range(rank), range(rank, 2 * rank)
    result = ops.contract(grad, [*"bgo", *places], patches, [*"bgc", *places, *taps], [*"goc", *taps])
    return ops.reshape(result, (groups * grad.shape[2], *result.shape[2:]))


def sum_pool(grad: Node, shape: Shape, pooling: Pooling) -> Node:
    """The gradient of the windows' sums for an input of `shape`: each element gets those that cover it."""
    rank, lead = len(pooling.window), grad.ndim - len(pooling.window)
    widths = [
        ((k - 1) * gap - before, n + before - (m - 1) * step - 1)
        for n, m, k, step, (before, _), gap in zip(shape[-rank:], grad.shape[-rank:], *pooling[:4])
    ]
    spread = ops.pad(grad, [*[(0, 0)] * lead, *widths], 0, [*[1] * lead, *pooling.steps])
    return ops.reduce_window("add", spread, pooling.window, [1] * rank, [], pooling.dilations)
