"""Linear layers, embeddings and attention."""

from typing import Any

from hal.array_api import asarray, take
from hal.array_api.conversion import as_arrays
from hal.graph import ops
from hal.graph.node import Node
from hal.layers.attention import attention as attend
from hal.layers.normalization import scaled_and_shifted
from hal.lazy.array import Array, node_of
from hal.nn.building import layer, wide_number


def linear(x: Array, weight: Array, bias: Array | None = None, *, dtype: Any = None) -> Array:
    """x @ weight.T + bias, for a weight of [outputs, inputs]. With `dtype`, each is first cast to it."""

    def build(x: Node, weight: Node, bias: Node | None) -> Node:
        if weight.ndim != 2 or x.shape[-1:] != weight.shape[1:]:
            raise ValueError(
                f"a weight of [outputs, inputs] = {weight.shape} doesn't fit x of shape {x.shape}"
            )
        batch = range(x.ndim - 1)
        product = ops.contract(x, [*batch, "i"], weight, "oi", [*batch, "o"])
        return scaled_and_shifted(product, None, bias, weight.shape[:1])

    return layer(build, x, weight, bias, dtype=dtype)


def embedding(indices: Any, weight: Array) -> Array:
    """The rows of `weight` at `indices`."""
    return take(asarray(weight), indices, axis=0)


def attention(
    q: Array, k: Array, v: Array, mask: Array | None = None, causal: bool = False, scale: float | None = None
) -> Array:
    """softmax(scale · q @ k.mT + mask) @ v, on [..., heads, tokens, features].

    k and v may have fewer heads than q: each then serves a run of adjacent ones. A bool mask is true where
    a query may look. With `causal`, query i sees keys 0 to i. The scale defaults to 1 / sqrt(features).
    """
    masking = None if mask is None else node_of(as_arrays(mask, q, k, v)[0])

    def build(q: Node, k: Node, v: Node) -> Node:
        return attend(q, k, v, masking, causal, None if scale is None else wide_number(scale, q))

    return layer(build, q, k, v)
