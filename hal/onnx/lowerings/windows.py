"""Convolution and pooling."""

from collections.abc import Sequence
from typing import Any

from hal.base import sizes
from hal.base.sizes import Shape, Size
from hal.graph import ops
from hal.graph.node import Node
from hal.graph.ops import elementwise
from hal.layers import windows
from hal.layers.arithmetic import add, mul, sub
from hal.layers.axes import along, select
from hal.layers.floats import average, like, widen
from hal.layers.normalization import scaled_and_shifted
from hal.layers.resampling import sample
from hal.layers.windows import Pooling
from hal.onnx.site import Site
from hal.onnx.table import LIMITS, lowers


def _per_axis(site: Site, attribute: str, count: int, default: int) -> list[int]:
    values: list[int] = site[attribute] or [default] * count
    if len(values) != count or min(values, default=default) < default:
        raise ValueError(f"its {attribute} must be {count} numbers of at least {default}, not {values}")
    return values


def _auto_pad(site: Site) -> str:
    return (
        site.choice("auto_pad", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")
        if site["auto_pad"]
        else "NOTSET"
    )


def _halved(site: Site, total: Size) -> tuple[Size, Size]:
    half = total // 2
    return (half, total - half) if site["auto_pad"] == "SAME_UPPER" else (total - half, half)


def _explicit(site: Site, window: Sequence[Size]) -> Pooling:
    rank = len(window)
    pads = _per_axis(site, "pads", 2 * rank, 0) if _auto_pad(site) == "NOTSET" else [0] * 2 * rank
    steps, dilations = (_per_axis(site, name, rank, 1) for name in ("strides", "dilations"))
    return Pooling([site.symbols.fixed(n) for n in window], steps, list(zip(pads, pads[rank:])), dilations)


def _geometry(site: Site, space: Shape, window: Sequence[Size]) -> Pooling:
    if len(space) != len(window):
        raise ValueError(f"a window of {len(window)} axes doesn't fit {len(space)} spatial axes")
    at = _explicit(site, window)
    if not _auto_pad(site).startswith("SAME"):
        return at._replace(ceil_mode=bool(site["ceil_mode"]))
    totals = [
        site.symbols.maximum((n - 1) // step * step + (extent - 1) * gap + 1 - n, 0)
        for n, extent, step, gap in zip(space, at.window, at.steps, at.dilations)
    ]
    return at._replace(padding=[_halved(site, site.symbols.fixed(total)) for total in totals])


def _biased(y: Node, bias: Node | None) -> Node:
    return scaled_and_shifted(y, None, bias, y.shape[1:2], y.ndim - 2)


def _with_channels(site: Site, x: Node, channels: Size) -> Node:
    return site.symbols.fit(x, (x.shape[0], channels, *x.shape[2:]))


@lowers("Conv")
def conv(site: Site, x: Node, weight: Node, bias: Node | None = None) -> Node:
    x, at = (
        _with_channels(site, x, weight.shape[1] * site["group"]),
        _geometry(site, x.shape[2:], weight.shape[2:]),
    )
    weight = site.symbols.fit(weight, (*weight.shape[:2], *at.window))
    return _biased(ops.conv(x, weight, at.steps, at.padding, at.dilations, site["group"]), bias)


@lowers("ConvTranspose")
def conv_transpose(site: Site, x: Node, weight: Node, bias: Node | None = None) -> Node:
    x, at = _with_channels(site, x, weight.shape[0]), _explicit(site, weight.shape[2:])
    extras, padding = _per_axis(site, "output_padding", x.ndim - 2, 0), at.padding
    if site["output_shape"] or _auto_pad(site).startswith("SAME"):
        wanted = (site["output_shape"] or [n * step for n, step in zip(x.shape[2:], at.steps)])[2 - x.ndim :]
        totals = [
            site.symbols.fixed(step * (n - 1) + extra + (extent - 1) * gap + 1 - length)
            for n, step, extra, extent, gap, length in zip(
                x.shape[2:], at.steps, extras, at.window, at.dilations, wanted, strict=True
            )
        ]
        padding = [_halved(site, total) if total > 0 else (0, total) for total in totals]
    weight = site.symbols.fit(weight, (*weight.shape[:2], *at.window))
    return _biased(
        windows.conv_transpose(x, weight, at.steps, padding, at.dilations, site["group"], extras), bias
    )


def _places(at: Pooling, counts: Shape) -> list[Node]:
    """For each spatial axis, where each tap of each window lies, broadcastable to [window..., counts...]."""
    rank = len(counts)
    return [
        sub(
            add(along(mul(ops.iota(extent), gap), i, 2 * rank), along(mul(ops.iota(n), step), i, rank)),
            before,
        )
        for i, (n, extent, step, (before, _), gap) in enumerate(zip(counts, *at[:4], strict=True))
    ]


@lowers("DeformConv")
def deformed_conv(
    site: Site, x: Node, weight: Node, offsets: Node, bias: Node | None = None, mask: Node | None = None
) -> Node:
    (batch, channels, *space), counts, at = x.shape, offsets.shape[2:], _explicit(site, weight.shape[2:])
    rank, parts, groups = len(space), site["offset_group"], site["group"]
    offsets = ops.reshape(widen(offsets), (batch * parts, *at.window, rank, *counts))
    points = [
        add(select(offsets, 1 + rank, i), like(place, offsets)) for i, place in enumerate(_places(at, counts))
    ]
    patches = sample(ops.reshape(x, (batch * parts, channels // parts, *space)), points, "linear", "zeros")
    if mask is not None:
        patches = mul(patches, ops.reshape(mask, (batch * parts, 1, *at.window, *counts)))
    depth, outputs = sizes.product(weight.shape[1:]), weight.shape[0]
    patches = ops.reshape(patches, (batch, groups, depth, sizes.product(counts)))
    y = ops.matmul(ops.reshape(weight, (groups, outputs // groups, depth)), patches)
    return _biased(ops.reshape(y, (batch, outputs, *counts)), bias)


@lowers("Col2Im")
def columns_to_image(site: Site, x: Node, image: Node, block: Node) -> Node:
    space, at = tuple(site.sizes(image)), _explicit(site, site.sizes(block))
    counts = at.windows(ops.empty(space, x.dtype), 0).shape[: len(space)]
    batch, channels = x.shape[0], x.shape[1] // sizes.product(at.window)
    patches = site.symbols.reshape(x, (batch, channels, *at.window, *counts))
    places = [
        ops.where(elementwise("lt", place, 0), n, place) for place, n in zip(_places(at, counts), space)
    ]
    return ops.scatter(
        ops.const(0, x.dtype, (batch, channels, *space)), [0, 1, *places], patches, "add", "fill"
    )


def _pooling(site: Site, x: Node) -> Pooling:
    return _geometry(site, x.shape[2:], site["kernel_shape"])


@lowers("MaxPool")
def max_pool(site: Site, x: Node) -> tuple[Node, ...]:
    at, space = _pooling(site, x), x.shape[2:]
    if not site.wants(1):
        return (at.reduce("max", x),)
    places = windows.max_pool_positions(x, at)
    if site["storage_order"]:
        by_columns = ops.transpose(
            ops.reshape(ops.iota(sizes.product(space)), space[::-1]), range(len(space))[::-1]
        )
        places = ops.take(ops.reshape(by_columns, [sizes.product(space)]), places, 0, "clip")
    planes = along(ops.reshape(ops.iota(x.shape[0] * x.shape[1]), x.shape[:2]), 0, x.ndim)
    return at.reduce("max", x), add(places, mul(planes, sizes.product(space)))


@lowers("MaxUnpool")
def max_unpool(site: Site, x: Node, places: Node, output_shape: Node | None = None) -> Node:
    at = _explicit(site, site["kernel_shape"])
    space = [
        (n - 1) * step + extent - sum(pair)
        for n, extent, step, pair in zip(x.shape[2:], *at[:3], strict=True)
    ]
    shape = site.sizes(output_shape) if output_shape is not None else (*x.shape[:2], *space)
    return ops.reshape(ops.scatter(ops.const(0, x.dtype, [sizes.product(shape)]), [places], x), shape)


def _disputed_divisor(attributes: dict[str, Any]) -> str | None:
    """ONNX's reference counts the overhang of a last window, and ONNX Runtime doesn't.

    Without dilations PyTorch, which exports such nodes, settles it: the overhang doesn't count."""
    is_dilated = set(attributes.get("dilations", ())) - {1}
    is_disputed = is_dilated and attributes.get("ceil_mode") and attributes.get("count_include_pad")
    return "dilations, ceil_mode and count_include_pad together" if is_disputed else None


LIMITS["AveragePool"] = _disputed_divisor


@lowers("AveragePool")
def average_pool(site: Site, x: Node) -> Node:
    at = _pooling(site, x)
    return windows.avg_pool(x, at, bool(site["count_include_pad"]) or not any(map(any, at.padding)))


@lowers("LpPool", "GlobalLpPool")
def norm_pool(site: Site, x: Node) -> Node:
    powers = elementwise("pow", elementwise("abs", widen(x)), site["p"])
    if site.type == "LpPool":
        totals = _pooling(site, x).reduce("add", powers)
    else:
        totals = ops.reduce("add", powers, range(2, x.ndim), keepdims=True)
    return ops.cast(elementwise("pow", totals, 1 / site["p"]), x.dtype)


@lowers("GlobalMaxPool")
def global_max(site: Site, x: Node) -> Node:
    return ops.reduce("max", x, range(2, x.ndim), keepdims=True)


@lowers("GlobalAveragePool")
def global_average(site: Site, x: Node) -> Node:
    return ops.cast(average(widen(x), range(2, x.ndim), keepdims=True), x.dtype)
