"""Normalisation layers."""

from hal.base import dtypes
from hal.graph import ops
from hal.graph.node import Node
from hal.graph.ops import elementwise
from hal.graph.shapes import as_axis
from hal.layers import normalization
from hal.layers.arithmetic import add, div, equal, mul
from hal.layers.floats import like, widen
from hal.onnx.lowerings.shapes import flattened
from hal.onnx.site import Site
from hal.onnx.table import lowers


@lowers("LayerNormalization", "RMSNormalization")
def layer_norm(site: Site, x: Node, scale: Node, bias: Node | None = None) -> tuple[Node, ...]:
    axes, centre = range(as_axis(site["axis"], x.ndim), x.ndim), site.type == "LayerNormalization"
    standard = normalization.standardize(x, axes, site["epsilon"], centre)
    y = site.elementwise("mul", standard.values, like(scale, standard.values))
    y = site.elementwise("add", y, like(bias, y)) if bias is not None else y
    stash = dtypes.bfloat16 if site["stash_type"] == 16 else dtypes.float32
    return (
        ops.cast(y, scale.dtype),
        ops.cast(standard.mean, stash),
        ops.cast(standard.inverse_deviation, stash),
    )


@lowers("BatchNormalization")
def batch_norm(site: Site, x: Node, scale: Node, bias: Node, mean: Node, var: Node) -> tuple[Node, ...]:
    y, given = x if x.ndim > 1 else ops.reshape(x, (*x.shape, 1)), mean.shape
    if site["spatial"] == 0:  # each element of a sample is a channel
        y = flattened(y, 1)
        scale, bias, mean, var = (site.symbols.reshape(z, y.shape[1:]) for z in (scale, bias, mean, var))
    if not site["training_mode"] and not site.wants(1):
        return (ops.reshape(normalization.batch_norm(y, mean, var, scale, bias, site["epsilon"]), x.shape),)
    seen = normalization.standardize(y, [0, *range(2, y.ndim)], site["epsilon"])
    y = normalization.scaled_and_shifted(seen.values, scale, bias, y.shape[1:2], y.ndim - 2)
    running = [
        add(mul(old, site["momentum"]), mul(like(ops.reshape(new, old.shape), old), 1 - site["momentum"]))
        for old, new in ((mean, seen.mean), (var, seen.variance))
    ]
    return ops.reshape(ops.cast(y, x.dtype), x.shape), *(site.symbols.reshape(z, given) for z in running)


@lowers("InstanceNormalization")
def instance_norm(site: Site, x: Node, scale: Node, bias: Node) -> Node:
    x = site.symbols.fit(x, (x.shape[0], *scale.shape, *x.shape[2:]))
    return normalization.group_norm(x, x.shape[1], scale, bias, site["epsilon"])


@lowers("GroupNormalization")
def group_norm(site: Site, x: Node, scale: Node, bias: Node) -> Node:
    groups, channels = site["num_groups"], x.shape[1]
    if site.version < 21:  # they were given for each group
        spread = (
            ops.broadcast(ops.reshape(y, (groups, 1)), (groups, channels // groups)) for y in (scale, bias)
        )
        scale, bias = (ops.reshape(y, [channels]) for y in spread)
    return normalization.group_norm(x, groups, scale, bias, site["epsilon"])


@lowers("LpNormalization")
def unit_norm(site: Site, x: Node) -> Node:
    if site["p"] not in (1, 2):
        raise ValueError(f"p must be 1 or 2, not {site['p']}")
    peak = ops.reduce("max", elementwise("abs", widen(x)), site["axis"], keepdims=True)
    y = div(
        widen(x), ops.where(equal(peak, 0), 1, elementwise("min", peak, 2.0**120))
    )  # so that none overflows
    total = ops.reduce(
        "add", mul(y, y) if site["p"] == 2 else elementwise("abs", y), site["axis"], keepdims=True
    )
    norm = elementwise("sqrt", total) if site["p"] == 2 else total
    return ops.cast(div(y, ops.where(equal(norm, 0), 1, norm)), x.dtype)


@lowers("LRN")
def local_response(site: Site, x: Node) -> Node:
    y, size, rest = widen(x), site["size"], x.ndim - 2
    padding = [((size - 1) // 2, size // 2), *[(0, 0)] * rest]
    squares = ops.reduce_window("add", mul(y, y), [size, *[1] * rest], [1] * (rest + 1), padding)
    divisor = elementwise("pow", add(mul(squares, site["alpha"] / size), site["bias"]), site["beta"])
    return ops.cast(div(y, divisor), x.dtype)
