"""Resizing, and sampling at a grid."""

import functools
from typing import NamedTuple

from hal.base import dtypes
from hal.base.dtypes import float32
from hal.base.sizes import Size
from hal.graph import ops
from hal.graph.node import Node
from hal.graph.ops import elementwise
from hal.graph.ops.pointwise import as_node
from hal.graph.shapes import as_axes
from hal.layers import resampling
from hal.layers.arithmetic import add, at_most, div, less, mul, sub, within
from hal.layers.axes import along, select
from hal.onnx.site import Site
from hal.onnx.table import lowers

_TRANSFORMS = (
    "asymmetric half_pixel half_pixel_symmetric pytorch_half_pixel align_corners tf_crop_and_resize"
    " tf_half_pixel_for_nn"
)


class _Stretch(NamedTuple):
    """An axis's new length, and its scale as a fraction, so that a ratio of sizes is not rounded."""

    length: Size
    over: Node
    under: Node


def _float(size: Size) -> Node:
    return as_node(size, float32)


def _whole(site: Site, x: Node) -> Size:
    return site.size(ops.cast(x, dtypes.int64))


def _by_scale(site: Site, extent: Size, scale: Node) -> _Stretch:
    known = site.number(scale)
    if known is not None and not known > 0:
        raise ValueError(f"a scale must be positive, not {known}")
    is_whole = known is not None and known.is_integer()
    return _Stretch(
        extent * int(known) if is_whole else _whole(site, mul(_float(extent), scale)), scale, _float(1)
    )


def _to_sizes(site: Site, extents: list[Size], lengths: list[Size]) -> list[_Stretch]:
    s, pairs = site.symbols, list(zip(lengths, extents, strict=True))
    policy = site.choice("keep_aspect_ratio_policy", "stretch", "not_larger", "not_smaller")
    if policy == "stretch":
        return [_Stretch(new, _float(new), _float(old)) for new, old in pairs]
    new, old = functools.reduce(
        lambda a, b: a if s.at_least(a[0] * b[1], b[0] * a[1]) == (policy == "not_smaller") else b, pairs
    )
    return [_Stretch((2 * n * new + old) // (2 * old), _float(new), _float(old)) for n in extents]


def _sources(transform: str, extent: Size, to: _Stretch, roi: tuple[Node, Node]) -> Node:
    """Where each element of the result lies in the input."""
    at, is_long = ops.iota(to.length, 0, float32), less(1, _float(to.length))
    if transform in ("align_corners", "tf_crop_and_resize"):
        start, end = (mul(bound, extent - 1) for bound in roi)
        middle = mul(add(start, end), 0.5) if transform == "tf_crop_and_resize" else start
        return ops.where(is_long, add(start, div(mul(at, sub(end, start)), to.length - 1)), middle)
    at = div(mul(at if transform == "asymmetric" else add(at, 0.5), to.under), to.over)
    if transform in ("asymmetric", "tf_half_pixel_for_nn"):
        return at
    at = sub(at, 0.5)
    if transform == "half_pixel_symmetric":
        return add(at, mul(sub(extent, div(mul(to.length, to.under), to.over)), 0.5))
    return ops.where(is_long, at, 0) if transform == "pytorch_half_pixel" else at


def _nearest(site: Site, at: Node, to: _Stretch) -> Node:
    mode = site.choice("nearest_mode", "floor", "ceil", "round_prefer_floor", "round_prefer_ceil")
    down, up = elementwise("floor", at), elementwise("ceil", at)
    if site.version < 11:
        return ops.where(less(to.over, to.under), up, down)
    if mode in ("floor", "ceil"):
        return down if mode == "floor" else up
    return ops.where((at_most if mode == "round_prefer_floor" else less)(sub(at, down), 0.5), down, up)


def _interpolated(site: Site, x: Node, axis: int, at: Node, to: _Stretch, mode: str) -> Node:
    antialias = None
    if site["antialias"]:
        scale = elementwise("min", div(to.over, to.under), 1)
        antialias = scale, _whole(site, elementwise("ceil", div(resampling.RADIUS[mode], scale)))
    a = -0.75 if site["cubic_coeff_a"] is None else site["cubic_coeff_a"]
    return resampling.resample(x, axis, at, mode, a, bool(site["exclude_outside"]), antialias)


def _repeated(x: Node, axis: int, times: int) -> Node:
    before, after = x.shape[: axis + 1], x.shape[axis + 1 :]
    spread = ops.broadcast(ops.reshape(x, (*before, 1, *after)), (*before, times, *after))
    return ops.reshape(spread, (*before[:-1], before[-1] * times, *after))


@lowers("Resize", "Upsample")
def resize(site: Site, x: Node, *given: Node | None) -> Node:
    roi, scales, lengths = [*[None] * (site.version < 11), *given, None, None, None][:3]
    mode = site.choice("mode", "nearest", "linear", "cubic")
    transform = site.choice("coordinate_transformation_mode", *_TRANSFORMS.split())
    axes = as_axes(site["axes"], x.ndim)
    extents = [x.shape[axis] for axis in axes]
    if lengths is not None and lengths.shape != (0,):
        stretches = _to_sizes(site, extents, site.sizes(lengths))
    elif scales is not None or site["scales"]:
        factors = (
            [select(site.symbols.fit(scales, [len(axes)]), 0, i) for i in range(len(axes))]
            if scales is not None
            else [ops.const(scale, float32) for scale in site["scales"]]
        )
        stretches = [_by_scale(site, n, scale) for n, scale in zip(extents, factors, strict=True)]
    else:
        raise ValueError("it needs scales or sizes")
    y, inside, crops = x, ops.const(True, dtypes.bool_), transform == "tf_crop_and_resize"
    repeats = mode == "nearest" and transform == "asymmetric" and site["nearest_mode"] in (None, "floor")
    # Reading along the last axis costs the most, so it is done while the array is smallest.
    grows = site.symbols.value(stretches[-1].length - extents[-1]) > 0
    for i, (axis, extent, to) in [*enumerate(zip(axes, extents, stretches))][:: -1 if grows else 1]:
        is_same = to.length == extent or site.symbols.equal(to.length, extent)
        if is_same and not crops and site.size(elementwise("eq", to.over, to.under)):
            continue
        if repeats and (times := site.number(div(to.over, to.under))) and times.is_integer():
            y = _repeated(y, axis, int(times))
            continue
        bounds = _float(0), _float(1)
        if crops and roi is not None:
            bounds = ops.cast(select(roi, 0, i), float32), ops.cast(select(roi, 0, i + len(axes)), float32)
        at = _sources(transform, extent, to, bounds)
        if crops:
            inside = elementwise("and", inside, along(within(at, 0, extent - 1), axis, x.ndim))
        if mode == "nearest":
            y = ops.take(
                y, ops.cast(elementwise("max", _nearest(site, at, to), 0), dtypes.int64), axis, "clip"
            )
        else:
            y = _interpolated(site, y, axis, at, to, mode)
    if y.dtype != x.dtype and x.dtype in dtypes.INTEGERS:
        y = elementwise("rint", y)
    y = ops.cast(y, x.dtype)
    return (
        ops.where(inside, y, ops.cast(ops.const(site["extrapolation_value"], float32), x.dtype))
        if crops
        else y
    )


@lowers("GridSample")
def grid_sample(site: Site, x: Node, grid: Node) -> Node:
    mode = site["mode"].removeprefix("bi")
    return resampling.grid_sample(x, grid, mode, site["padding_mode"], bool(site["align_corners"]))
