"""`jax.random` with Threefry keys. JAX's own code says which counters to encrypt, so the bits are JAX's."""

import math
from collections.abc import Callable
from typing import Any

import jax
from jax.extend.random import threefry_prng_impl as impl

from hal.base import dtypes
from hal.graph import ops
from hal.graph.node import Node
from hal.graph.ops.random import halves, threefry
from hal.graph.shapes import broadcast_shapes
from hal.jax.lowering import Equation, Rule, extents, to_keys, to_words


def _flat(x: Node, shape: Any = None) -> Node:
    x = x if shape is None else ops.broadcast(x, shape)
    return ops.reshape(x, math.prod(extents(x)))


def _new_keys(e: Equation, function: Callable[..., Any], *operands: Node) -> Node:
    return ops.reshape(to_keys(*e.lowering.trace(jax.vmap(function), *operands)), e.shape)


def _split(e: Equation, keys: Node) -> Node:
    return _new_keys(e, lambda key: impl.split(key, e.params["shape"]), to_words(_flat(keys)))


def _fold_in(e: Equation, keys: Node, data: Node) -> Node:
    return _new_keys(e, impl.fold_in, to_words(_flat(keys, e.shape)), _flat(data, e.shape))


def _bits(e: Equation, keys: Node) -> Node:
    draw = jax.vmap(lambda key: impl.random_bits(key, e.params["bit_width"], e.params["shape"]))
    return ops.reshape(e.lowering.trace(draw, to_words(_flat(keys)))[0], e.shape)


def _threefry(e: Equation, *words: Node) -> list[Node]:
    shape = broadcast_shapes(*(x.shape for x in words))
    return [ops.broadcast(x, shape) for x in threefry(words[:2], words[2:])]


def _counters(e: Equation) -> list[Node]:
    return halves(ops.reshape(ops.iota(math.prod(e.shape), 0, dtypes.uint64), e.shape))[::-1]


RULES: dict[str, Rule] = {
    "iota_2x32_shape": _counters,
    "random_bits": _bits,
    "random_fold_in": _fold_in,
    "random_seed": lambda e, seeds: _new_keys(e, impl.seed, _flat(seeds)),
    "random_split": _split,
    "random_unwrap": lambda e, keys: to_words(keys),
    "random_wrap": lambda e, words: to_keys(words),
    "threefry2x32": _threefry,
}
