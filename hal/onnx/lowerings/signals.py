"""Fourier transforms and mel filters. A complex number is a last axis of 2."""

import math

import numpy as np

from hal.base.counters import counters
from hal.base.sizes import Size
from hal.graph import ops
from hal.graph.node import Node
from hal.graph.ops import elementwise
from hal.graph.shapes import as_axis
from hal.layers.arithmetic import add, at_most, both, div, equal, less, mul, sub
from hal.layers.axes import narrow
from hal.layers.floats import like, widen
from hal.onnx.site import Site
from hal.onnx.table import lowers
from hal.onnx.values import Tensor, on_host


def _part_count(site: Site, x: Node) -> int:
    if (count := site.symbols.fixed(x.shape[-1])) not in (1, 2):
        raise ValueError("its last axis must have size 1 or 2")
    return count


@lowers("DFT")
def dft(site: Site, x: Node, length: Node | None = None, given_axis: Node | None = None) -> Node:
    """hal has no FFT, so this runs on the host, and counts as a fallback."""
    default = site["axis"] if site.version < 20 else -2
    axis = as_axis(default if given_axis is None else site.integer(given_axis), x.ndim)
    parts, inverse, onesided = _part_count(site, x), site["inverse"], site["onesided"]
    if axis == x.ndim - 1 or (onesided and not inverse and parts == 2):
        raise ValueError("it can't transform the last axis, nor give one side of a complex signal's spectrum")
    transform = getattr(np.fft, "i" * bool(inverse) + "r" * bool(onesided) + "fft")

    def run(signal: Tensor, n: Tensor | None) -> list[Tensor]:
        counters.fallbacks += 1
        given = on_host(signal)
        z = given[..., 0] + 1j * given[..., 1] if parts == 2 else given[..., 0]
        z = transform(z, None if n is None else on_host(n).item(), axis)
        return [np.stack([z.real, z.imag] if z.dtype.kind == "c" else [z], -1).astype(given.dtype)]

    return like(site.on_host(run, widen(x), length)[0], x)


def _basis(site: Site, n: int, bins: Size) -> tuple[Node, Node]:
    """The cosine and sine of 2π · sample · bin / n. Half turns are exact, so a spectrum's ends stay real."""
    steps = ops.iota(n)
    angle = mul(ops.cast(steps, site.widest_float), 2 * math.pi / n)
    is_flat, is_square = (equal(elementwise("mod", mul(steps, k), n), 0) for k in (2, 4))
    cosine = ops.where(elementwise("ne", is_flat, is_square), 0, elementwise("cos", angle))
    sine = ops.where(is_flat, 0, elementwise("sin", angle))
    at = elementwise("mod", mul(ops.iota((n, 1)), ops.iota(bins)), n)
    return ops.take(cosine, at, 0, "clip"), ops.take(sine, at, 0, "clip")


@lowers("STFT")
def stft(site: Site, x: Node, step: Node, window: Node | None = None, length: Node | None = None) -> Node:
    """Frames are short, so their transforms are one matrix product."""
    signal = ops.cast(x if x.ndim == 3 else ops.reshape(x, (*x.shape, 1)), site.widest_float)
    default = signal.shape[1] if window is None else window.shape[0]
    n = site.symbols.fixed(default if length is None else site.size(length))
    cosine, sine = _basis(site, n, n // 2 + 1 if site["onesided"] else n)
    of_real, of_imaginary = (cosine, elementwise("neg", sine)), (sine, cosine)
    parts = [part for pair in (of_real, of_imaginary)[: _part_count(site, signal)] for part in pair]
    basis = ops.reshape(ops.concat(parts), (len(parts) // 2, 2, *cosine.shape))
    if window is not None:
        basis = mul(basis, ops.reshape(like(window, basis), (n, 1)))
    frames = ops.windows(ops.transpose(signal, (0, 2, 1)), [n], [site.integer(step)], [1])
    return like(ops.contract(frames, "bpfn", basis, "pqnk", "bfkq"), x)


@lowers("MelWeightMatrix")
def mel_weights(site: Site, bins: Node, length: Node, *numbers: Node) -> Node:
    count, n = site.size(bins), site.size(length)
    rate, *edges = (ops.cast(site.scalar(x), site.widest_float) for x in numbers)
    low, high = (elementwise("log1p", div(hertz, 700)) for hertz in edges)
    mels = add(low, mul(ops.iota(count + 2, 0, rate.dtype), div(sub(high, low), count + 2)))
    points = elementwise("floor", div(mul(mul(elementwise("expm1", mels), 700), n + 1), rate))
    start, peak, end = (narrow(points, 0, i, count) for i in range(3))
    at = ops.iota((n // 2 + 1, 1), 0, rate.dtype)
    rising = ops.where(both(at_most(start, at), less(at, peak)), div(sub(at, start), sub(peak, start)), 0)
    falling = ops.where(both(less(peak, at), less(at, end)), div(sub(end, at), sub(end, peak)), 0)
    return ops.cast(ops.where(equal(at, peak), 1, add(rising, falling)), site["output_datatype"])
