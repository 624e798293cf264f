"""Linear layers whose weights stay quantised in memory: a weight is (code - zero point) * scale.

4-bit codes are packed in blocks of 32, in which byte j holds code j in its low bits and code j + 16 in its
high bits. So a vector of bytes meets two whole vectors of inputs, and nothing is shuffled.
"""

from __future__ import annotations

from typing import NamedTuple

import hal.array_api as xp
from hal.array_api.conversion import asarray
from hal.base import dtypes, sizes
from hal.base.dtypes import DType, float32, int8, int32, uint8
from hal.base.sizes import Shape
from hal.graph import ops
from hal.graph.node import Node
from hal.graph.ops import elementwise
from hal.layers.floats import widen
from hal.layers.normalization import scaled_and_shifted
from hal.lazy.array import Array, apply
from hal.nn.building import apply_with_gaps

_RUN = 16  # bytes of codes that are read together
_BLOCK = 2 * _RUN
_MIDDLE = 8  # the zero point of 4-bit codes that are given none
_FEW_TOKENS = 4  # so many are bound by reading the weights, and need no matrix instructions
_EXACT = dtypes.FLOATS - dtypes.FLOAT8  # these hold any difference of 8-bit codes


class _Weight(NamedTuple):
    """Codes as [outputs, groups, runs, bytes], and the rest as [outputs, groups, 1, 1]."""

    codes: Node
    scales: Node
    zero_points: Node | None
    packed: bool

    @property
    def shape(self) -> Shape:
        return self.codes.shape[0], sizes.product(self.codes.shape[1:]) * (1 + self.packed)

    def levels(self, dtype: DType) -> Node:
        """The codes less their zero points, as [outputs, groups, runs, 1 or 2, bytes]."""
        levels = ops.cast(_nibbles(self.codes) if self.packed else _spaced(self.codes), dtype)
        if self.zero_points is None:
            return elementwise("sub", levels, _MIDDLE) if self.packed else levels
        return elementwise("sub", levels, ops.cast(_spaced(self.zero_points), dtype))

    def values(self, dtype: DType) -> Node:
        return elementwise("mul", self.levels(dtype), ops.cast(_spaced(self.scales), dtype))

    def half_levels(self, shift: int) -> Node:
        """The levels of the low or the high nibbles. A nibble stays where it is, in a float32 whose last
        place makes it count in ones, so that one subtraction both converts it and takes the zero point."""
        base = 2.0 ** (23 - shift)
        nibbles = elementwise("and", ops.cast(self.codes, int32), 15 << shift)
        raised = ops.bitcast(elementwise("or", nibbles, dtypes.to_bits(base, float32)), float32)
        if self.zero_points is None:
            return elementwise("sub", raised, base + _MIDDLE)
        return elementwise("sub", raised, elementwise("add", ops.cast(self.zero_points, float32), base))


def _spaced(x: Node) -> Node:
    return ops.reshape(x, (*x.shape[:-1], 1, x.shape[-1]))


def _nibbles(packed: Node) -> Node:
    """[..., bytes] as [..., 2, bytes]."""
    shifts = ops.slice(ops.iota((5, 1), 0, uint8), (0, 0), (2, 1), (4, 1))  # a view, which needs no memory
    return elementwise("and", elementwise("shr", _spaced(packed), shifts), 15)


def _is_packed(bits: int) -> bool:
    if bits not in (4, 8):
        raise ValueError(f"codes have 4 or 8 bits, not {bits!r}")
    return bool(bits == 4)


def _check_blocks(what: str, count: sizes.Size) -> None:
    if count % _BLOCK != 0:
        raise ValueError(f"4-bit codes come in blocks of {_BLOCK}, but {what} has {count}")


def _weight(codes: Node, scales: Node, zero_points: Node | None, bits: int) -> _Weight:
    packed = _is_packed(bits)
    allowed = [uint8] if packed else [int8, uint8, dtypes.float8_e4m3fn, dtypes.float8_e5m2]
    if codes.dtype not in allowed:
        raise TypeError(f"{bits}-bit codes are {' or '.join(map(str, allowed))}, not {codes.dtype}")
    if scales.dtype not in dtypes.FLOATS:
        raise TypeError(f"scales are floats, not {scales.dtype}")
    if codes.ndim != 2 or scales.ndim > 2 or scales.shape[:1] not in ((), codes.shape[:1]):
        raise ValueError(
            "codes are [outputs, inputs], and scales [], [outputs] or [outputs, groups]; "
            f"not shapes {codes.shape} and {scales.shape}"
        )
    if zero_points is not None and (zero_points.dtype != codes.dtype or codes.dtype in dtypes.FLOAT8):
        raise TypeError(
            f"zero points are integers of the codes' dtype, not {zero_points.dtype} for {codes.dtype} codes"
        )
    if zero_points is not None and zero_points.shape != scales.shape:
        raise ValueError(f"zero points must have the scales' shape {scales.shape}, not {zero_points.shape}")
    (outputs, nbytes), groups = codes.shape, scales.shape[1] if scales.ndim == 2 else 1
    if 0 in (groups, nbytes) or nbytes % groups != 0:
        raise ValueError(f"{nbytes * (1 + packed)} inputs can't be cut into {groups} equal groups")
    if packed:
        _check_blocks("a group", 2 * nbytes // groups)
    run = _RUN if nbytes // groups % _RUN == 0 else nbytes // groups

    def by_group(x: Node) -> Node:
        return ops.reshape(x, (*x.shape, *[1] * (4 - x.ndim)))

    codes = ops.reshape(codes, (outputs, groups, nbytes // groups // run, run))
    return _Weight(codes, by_group(scales), None if zero_points is None else by_group(zero_points), packed)


def _few_tokens(x: Node, weight: _Weight) -> Node:
    """Takes a byte at a time, so that its two products share the scale."""
    x = widen(ops.reshape(x, (x.shape[0], 1, *weight.codes.shape[1:3], 2, _RUN)))
    shape = x.shape[:-2]
    low, high = (
        (
            ops.reshape(ops.slice(x, (0, 0, 0, 0, half, 0), (*shape, 1, _RUN)), (*shape, _RUN)),
            ops.cast(weight.half_levels(4 * half), x.dtype),
        )
        for half in range(2)
    )
    both = elementwise("fma", *high, elementwise("mul", *low))
    terms = elementwise("mul", both, ops.cast(weight.scales, x.dtype))
    return ops.reduce("add", terms, (2, 3, 4))


def _product(x: Node, weight: _Weight) -> Node:
    """Of x as [tokens, inputs], widened."""
    wide, tokens = dtypes.widened(x.dtype), sizes.estimate(x.shape[0])
    if weight.packed and tokens <= _FEW_TOKENS:
        return _few_tokens(x, weight)
    grouped = weight.codes.shape[1] != 1
    values = weight.values(wide) if grouped else weight.levels(wide)
    if tokens > 1:  # matrix instructions take operands of one dtype
        values = widen(ops.cast(values, x.dtype))
    x = widen(ops.reshape(x, (x.shape[0], *values.shape[1:])))
    sums = ops.contract(x, "tgrhb", values, "ogrhb", "to")
    if grouped:
        return sums
    return elementwise("mul", sums, ops.cast(ops.reshape(weight.scales, weight.scales.shape[:1]), wide))


def quantized_linear(
    x: Array,
    codes: Array,
    scales: Array,
    zero_points: Array | None = None,
    bias: Array | None = None,
    *,
    bits: int = 8,
) -> Array:
    """`linear` with the weight that `dequantize` would give, which is never stored. It has x's dtype."""

    def build(x: Node, codes: Node, scales: Node, zero_points: Node | None, bias: Node | None) -> Node:
        weight = _weight(codes, scales, zero_points, bits)
        if x.dtype not in _EXACT:
            raise TypeError(f"x must be a real float of 16 bits or more, not {x.dtype}")
        if x.shape[-1:] != weight.shape[1:]:
            raise ValueError(
                f"{bits}-bit codes of [outputs, inputs] = {weight.shape} don't fit x of shape {x.shape}"
            )
        product = _product(ops.reshape(x, (sizes.product(x.shape[:-1]), x.shape[-1])), weight)
        shift = None if bias is None else ops.cast(bias, product.dtype)
        result = scaled_and_shifted(product, None, shift, weight.shape[:1])
        return ops.reshape(ops.cast(result, x.dtype), (*x.shape[:-1], weight.shape[0]))

    return apply_with_gaps(build, x, codes, scales, zero_points, bias)


def dequantize(codes: Array, scales: Array, zero_points: Array | None = None, *, bits: int = 8) -> Array:
    """The weight of [outputs, inputs], in the scales' dtype."""

    def build(codes: Node, scales: Node, zero_points: Node | None) -> Node:
        weight = _weight(codes, scales, zero_points, bits)
        return ops.reshape(ops.cast(weight.values(dtypes.widened(scales.dtype)), scales.dtype), weight.shape)

    return apply_with_gaps(build, codes, scales, zero_points)


def pack_int4(codes: Array) -> Array:
    """Packs the low four bits of each integer along the last axis, two to a uint8."""

    def build(x: Node) -> Node:
        if x.dtype not in dtypes.INTEGERS or not x.ndim:
            raise TypeError(f"pack_int4 takes integers with at least one axis, not {x.dtype}{list(x.shape)}")
        _check_blocks("the last axis", x.shape[-1])
        blocks = ops.reshape(ops.cast(x, uint8), (sizes.product(x.shape) // _BLOCK, _BLOCK))
        low, high = (ops.slice(blocks, (0, start), (blocks.shape[0], _RUN)) for start in (0, _RUN))
        packed = elementwise("or", elementwise("and", low, 15), elementwise("shl", high, 4))
        return ops.reshape(packed, (*x.shape[:-1], x.shape[-1] // 2))

    return apply(build, asarray(codes))


def unpack_int4(packed: Array) -> Array:
    """The codes that `pack_int4` was given, as uint8s from 0 to 15."""

    def build(x: Node) -> Node:
        if x.dtype != uint8 or not x.ndim:
            raise TypeError(f"unpack_int4 takes uint8s with at least one axis, not {x.dtype}{list(x.shape)}")
        _check_blocks("the last axis", 2 * x.shape[-1])
        runs = ops.reshape(x, (sizes.product(x.shape) // _RUN, _RUN))
        return ops.reshape(_nibbles(runs), (*x.shape[:-1], 2 * x.shape[-1]))

    return apply(build, asarray(packed))


def quantize(
    weight: Array, bits: int = 8, group_size: int | None = None, symmetric: bool = True
) -> tuple[Array, Array, Array | None]:
    """The codes, scales and zero points of a weight of [outputs, inputs], each rounded to the nearest code.

    The scales have the weight's dtype. A `symmetric` weight needs no zero points.
    """
    weight, packed = asarray(weight), _is_packed(bits)
    if weight.dtype not in _EXACT:
        raise TypeError(f"the weight must be a real float of 16 bits or more, not {weight.dtype}")
    if weight.ndim != 2 or not weight.shape[1]:
        raise ValueError(f"a weight is [outputs, inputs], with at least one input; not shape {weight.shape}")
    outputs, inputs = weight.shape
    size = inputs if group_size is None else group_size
    if size < 1 or inputs % size:
        raise ValueError(f"{inputs} inputs can't be cut into groups of {size}")
    if packed:
        _check_blocks("a group", size)
    wide, (least, most) = dtypes.widened(weight.dtype), (0, 15) if packed else (-128, 127)
    values = xp.reshape(weight, (outputs, inputs // size, size)).astype(wide)
    middle = _MIDDLE if packed else 0
    low = xp.minimum(xp.min(values, axis=-1, keepdims=True), 0)
    high = xp.maximum(xp.max(values, axis=-1, keepdims=True), 0)
    steps = xp.maximum(high, -low) / (most - middle) if symmetric else (high - low) / (most - least)
    # Rounded up, so that the codes span every value and no scale is 0.
    scales = steps.astype(weight.dtype)
    scales = xp.where((scales.astype(wide) < steps) | (scales == 0), xp.nextafter(scales, xp.inf), scales)
    steps = scales.astype(wide)
    zeros = None if symmetric else xp.round(least - low / steps)
    dtype, shape = uint8 if packed else int8, (outputs,) if group_size is None else scales.shape[:2]
    codes = xp.clip(xp.round(values / steps) + (middle if zeros is None else zeros), least, most)
    codes = xp.reshape(codes.astype(dtype), weight.shape)
    zero_points = None if zeros is None else xp.reshape(zeros.astype(dtype), shape)
    return pack_int4(codes) if packed else codes, xp.reshape(scales, shape), zero_points
