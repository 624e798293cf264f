"""Operators that draw random numbers."""

from hal.base import dtypes
from hal.graph import ops
from hal.graph.node import Node
from hal.graph.ops import elementwise
from hal.layers import random
from hal.layers.activations import softmax
from hal.layers.arithmetic import add, at_most, div, less, mul, sub
from hal.layers.floats import like, widen
from hal.onnx.site import Site
from hal.onnx.table import lowers


@lowers("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike")
def draw(site: Site, model: Node | None = None) -> Node:
    shape = model.shape if model is not None else site["shape"]
    dtype = model.dtype if model is not None and site["dtype"] is None else site["dtype"]
    if "Normal" in site.type:
        return add(mul(random.normal(site.random_key(), shape, dtype), site["scale"]), site["mean"])
    return add(mul(random.uniform(site.random_key(), shape, dtype), site["high"] - site["low"]), site["low"])


@lowers("Bernoulli")
def bernoulli(site: Site, chances: Node) -> Node:
    hits = random.bernoulli(site.random_key(), chances.shape, chances)
    return ops.cast(hits, chances.dtype if site["dtype"] is None else site["dtype"])


@lowers("Multinomial")
def multinomial(site: Site, logits: Node) -> Node:
    batch, classes = logits.shape
    totals = ops.reshape(ops.scan("add", softmax(widen(logits)), 1), (batch, 1, classes))
    draws = random.uniform(site.random_key(), (batch, site["sample_size"], 1), totals.dtype)
    passed = at_most(totals, mul(draws, ops.reduce("max", totals, -1, keepdims=True)))
    return ops.cast(
        elementwise("min", ops.reduce("add", ops.cast(passed, dtypes.int64), -1), classes - 1), site["dtype"]
    )


@lowers("Dropout")
def dropout(
    site: Site, x: Node, ratio: Node | None = None, training: Node | None = None
) -> tuple[Node, Node]:
    rate = like(site.scalar(ratio) if ratio is not None else 0.5, widen(x))
    if not (training is not None and site.size(training) and site.size(less(0, rate))):
        return x, ops.const(1, dtypes.bool_ if site.version >= 10 else x.dtype, x.shape)
    kept = random.bernoulli(site.random_key(), x.shape, sub(1, rate))
    return ops.cast(mul(widen(x), div(like(kept, rate), sub(1, rate))), x.dtype), kept
