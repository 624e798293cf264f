"""Counter-based random bits, the same on every device."""

from collections.abc import Sequence
from typing import Any

from hal.base import dtypes, sizes
from hal.graph.node import Node
from hal.graph.ops.movement import reshape
from hal.graph.ops.pointwise import cast, elementwise, iota
from hal.graph.shapes import as_shape

# The constants of Threefry-2x32 with 20 rounds (Salmon, Moraes, Dror and Shaw, 2011).
_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_PARITY = 0x1BD11BDA


def random_bits(key: Node, shape: Any) -> Node:
    """Uniform uint64s: Threefry-2x32 of each element's position, under a 0-d uint64 `key`."""
    shape = as_shape(shape, dtypes.uint64)
    return encrypt(key, reshape(iota(sizes.product(shape), 0, dtypes.uint64), shape))


def encrypt(key: Node, counter: Node) -> Node:
    """Threefry-2x32 of uint64s, under a 0-d uint64 `key`."""
    if key.shape or key.dtype != dtypes.uint64:
        raise TypeError(f"the key must be a 0-d uint64 array, not {key}")
    a, b = threefry(halves(key), halves(counter))
    return elementwise("or", cast(a, dtypes.uint64), elementwise("shl", cast(b, dtypes.uint64), 32))


def threefry(key: Sequence[Node], counter: Sequence[Node]) -> tuple[Node, Node]:
    """The cipher itself. The key, the counter and the result are pairs of uint32 arrays, which broadcast."""
    keys = [*key, elementwise("xor", elementwise("xor", *key), _PARITY)]
    a, b = (elementwise("add", word, keys[i]) for i, word in enumerate(counter))
    for block in range(1, 6):
        for rotation in _ROTATIONS[(block - 1) % 2]:
            a = elementwise("add", a, b)
            b = elementwise("or", elementwise("shl", b, rotation), elementwise("shr", b, 32 - rotation))
            b = elementwise("xor", a, b)
        a = elementwise("add", a, keys[block % 3])
        b = elementwise("add", b, elementwise("add", keys[(block + 1) % 3], block))
    return a, b


def halves(x: Node) -> list[Node]:
    """The low and the high word of uint64s."""
    return [cast(x, dtypes.uint32), cast(elementwise("shr", x, 32), dtypes.uint32)]
