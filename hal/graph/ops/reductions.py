"""Operations that combine many elements: reductions, contractions, scans and sorting."""

from collections.abc import Iterable, Sequence
from typing import Any

from hal.base import dtypes, sizes
from hal.base.dtypes import DType
from hal.base.sizes import Size
from hal.graph.node import ELEMENTWISE, Node
from hal.graph.ops.movement import demand, pad, reshape, windows
from hal.graph.ops.pointwise import cast, elementwise, iota, same_dtype, where
from hal.graph.shapes import as_axes, as_axis, broadcast_shapes, within_limits


def identity(kind: str, dtype: DType) -> Any:
    """The value that a reduction starts from."""
    return {"add": 0, "mul": 1, "max": dtypes.extremes(dtype)[0], "min": dtypes.extremes(dtype)[1]}[kind]


def _check_kind(kind: str, dtype: DType) -> None:
    if kind not in ("add", "mul", "max", "min"):
        raise ValueError(f"elements are combined by 'add', 'mul', 'max' or 'min', not {kind!r}")
    if dtype not in ELEMENTWISE[kind][1]:
        raise TypeError(f"{kind} is not defined for {dtype}")


def reduce(kind: str, x: Node, axes: int | Iterable[int] | None = None, keepdims: bool = False) -> Node:
    """Combines along `axes` by "add", "mul", "max" or "min". No elements give the operation's identity."""
    _check_kind(kind, x.dtype)
    axes = tuple(sorted(as_axes(axes, x.ndim)))
    shape = tuple(n for i, n in enumerate(x.shape) if i not in axes)
    result = Node("reduce", (x,), shape, x.dtype, (kind, axes))
    return reshape(result, [1 if i in axes else n for i, n in enumerate(x.shape)]) if keepdims else result


def arg_reduce(kind: str, x: Node, axis: int, keepdims: bool = False) -> Node:
    """The first position of the "max" or "min" along `axis`; a NaN counts as either."""
    axis = as_axis(axis, x.ndim)
    if kind not in ("max", "min"):
        raise ValueError(f"arg_reduce finds the 'max' or the 'min', not {kind!r}")
    x = demand(x, x.shape[axis], ValueError, f"attempt to get arg{kind} of an axis of 0 elements")
    hit = elementwise("eq", x, reduce(kind, x, axis, keepdims=True))
    if x.dtype in dtypes.FLOATS:
        hit = elementwise("or", hit, elementwise("ne", x, x))
    extent = x.shape[axis]
    dtype = dtypes.int32 if isinstance(extent, int) and extent < 2**31 else dtypes.int64
    positions = where(hit, iota(x.shape, axis, dtype), dtypes.extremes(dtype)[1])
    return cast(reduce("min", positions, axis, keepdims), dtypes.int64)


def contract(a: Node, a_axes: Sequence[Any], b: Node, b_axes: Sequence[Any], axes: Sequence[Any]) -> Node:
    """A sum of products, as einsum: each axis has a label, and those that `axes` lacks are summed over.

    An axis of size 1 broadcasts.
    """
    same_dtype("contract", a, b)
    extents: dict[Any, Size] = {}
    for x, labels in ((a, a_axes), (b, b_axes)):
        if len(labels) != x.ndim:
            raise ValueError(f"shape {x.shape} needs {x.ndim} labels, not {len(labels)}")
        for label, extent in zip(labels, x.shape):
            (extents[label],) = broadcast_shapes((extents.get(label, 1),), (extent,))
    if len(set(axes)) != len(axes) or not set(axes) <= extents.keys():
        raise ValueError(f"the result's labels {list(axes)} must be distinct, and among the operands'")
    numbers = {label: i for i, label in enumerate(dict.fromkeys([*axes, *extents]))}
    attr = tuple(numbers[label] for label in a_axes), tuple(numbers[label] for label in b_axes)
    shape = within_limits(tuple(extents[label] for label in axes), a.dtype)
    return Node("contract", (a, b), shape, a.dtype, attr)


def matmul(a: Node, b: Node) -> Node:
    """NumPy's matmul: leading axes broadcast, and a vector stands for a row or a column."""
    if not a.ndim or not b.ndim:
        raise ValueError(
            f"matmul needs operands with at least 1 dimension, not shapes {a.shape} and {b.shape}"
        )
    if a.shape[-1] != b.shape[-min(b.ndim, 2)]:
        raise ValueError(f"matmul: the inner dimensions of shapes {a.shape} and {b.shape} differ")
    batch = range(-len(broadcast_shapes(a.shape[:-2], b.shape[:-2])), 0)
    rows, columns = ["m"] * (a.ndim > 1), ["n"] * (b.ndim > 1)
    a_axes, b_axes = [*range(2 - a.ndim, 0), *rows, "k"], [*range(2 - b.ndim, 0), "k", *columns]
    return contract(a, a_axes, b, b_axes, [*batch, *rows, *columns])


def conv(
    x: Node,
    weight: Node,
    steps: Sequence[int],
    padding: Sequence[tuple[Size, Size]],
    dilations: Sequence[int],
    groups: int = 1,
    input_dilations: Sequence[int] = (),
) -> Node:
    """Cross-correlates x [batch, channels, space...] with weight [outputs, channels / groups, window...]."""
    rank = x.ndim - 2
    if rank < 1 or weight.ndim != x.ndim or len(padding) != rank:
        raise ValueError(
            f"conv: shapes {x.shape} and {weight.shape} and padding {padding} don't agree in rank"
        )
    (batch, channels), (outputs, per_group, *window) = x.shape[:2], weight.shape
    if groups < 1 or per_group * groups != channels or outputs % groups != 0:
        raise ValueError(f"conv: weight {weight.shape} doesn't fit {channels} channels in {groups} groups")
    x = reshape(x, (batch, groups, per_group, *x.shape[2:]))
    x = pad(x, [(0, 0)] * 3 + list(padding), 0, (1, 1, 1, *input_dilations) if input_dilations else ())
    patches = windows(x, [sizes.evaluate(n, {}) for n in window], steps, dilations)
    positions, taps = range(rank), range(rank, 2 * rank)
    weight = reshape(weight, (groups, outputs // groups, per_group, *window))
    result = contract(weight, [*"goc", *taps], patches, [*"bgc", *positions, *taps], [*"bgo", *positions])
    return reshape(result, (batch, outputs, *result.shape[3:]))


def reduce_window(
    kind: str,
    x: Node,
    window: Sequence[int],
    steps: Sequence[int],
    padding: Sequence[tuple[Size, Size]],
    dilations: Sequence[int] = (),
) -> Node:
    """Reduces sliding windows over the trailing axes. Padding holds the operation's identity."""
    _check_kind(kind, x.dtype)
    x = pad(x, [(0, 0)] * (x.ndim - len(padding)) + list(padding), identity(kind, x.dtype))
    return reduce(kind, windows(x, window, steps, dilations or [1] * len(window)), range(-len(window), 0))


def scan(kind: str, x: Node, axis: int) -> Node:
    """The running "add", "mul", "max" or "min" along `axis`, each element included."""
    _check_kind(kind, x.dtype)
    return Node("scan", (x,), x.shape, x.dtype, (kind, as_axis(axis, x.ndim)))


def sort(x: Node, axis: int = -1, descending: bool = False, positions: bool = False) -> Node:
    """A stable sort along `axis`, or the `positions` that would sort. NaN is the greatest value."""
    if x.dtype in dtypes.COMPLEX:
        raise TypeError(f"sort is not defined for {x.dtype}")
    attr = (as_axis(axis, x.ndim), bool(descending), bool(positions))
    return Node("sort", (x,), x.shape, dtypes.int64 if positions else x.dtype, attr)
