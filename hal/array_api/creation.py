"""New arrays. They are constants and counters in the graph, so nothing is uploaded."""

import math
import operator
from typing import Any

import numpy as np

from hal.array_api.conversion import DeviceLike, as_arrays, asarray, compute
from hal.base import dtypes
from hal.base.dtypes import DType, as_dtype
from hal.graph import ops
from hal.graph.node import Node
from hal.graph.shapes import as_shape
from hal.lazy.arithmetic import number_node
from hal.lazy.array import Array, apply, default_device, from_node


def _placed(node: Node, device: DeviceLike) -> Array:
    found = default_device(device)
    found.check_dtype(node.dtype)
    return from_node(node, found)


def full(shape: Any, fill_value: Any, dtype: Any = None, *, device: DeviceLike = None) -> Array:
    return apply(lambda value: ops.broadcast(value, shape), asarray(fill_value, dtype, device=device))


def zeros(shape: Any, dtype: Any = None, *, device: DeviceLike = None) -> Array:
    return _placed(ops.const(0, dtype, as_shape(shape, as_dtype(dtype))), device)


def ones(shape: Any, dtype: Any = None, *, device: DeviceLike = None) -> Array:
    return _placed(ops.const(1, dtype, as_shape(shape, as_dtype(dtype))), device)


def empty(shape: Any, dtype: Any = None, *, device: DeviceLike = None) -> Array:
    return _placed(ops.empty(shape, dtype), device)


def full_like(x: Array, /, fill_value: Any, dtype: Any = None, *, device: DeviceLike = None) -> Array:
    x = asarray(x)
    return full(x.shape, fill_value, x.dtype if dtype is None else dtype, device=device or x.device)


def zeros_like(x: Array, /, dtype: Any = None, *, device: DeviceLike = None) -> Array:
    return full_like(x, 0, dtype, device=device)


def ones_like(x: Array, /, dtype: Any = None, *, device: DeviceLike = None) -> Array:
    return full_like(x, 1, dtype, device=device)


def empty_like(x: Array, /, dtype: Any = None, *, device: DeviceLike = None) -> Array:
    x = asarray(x)
    return empty(x.shape, x.dtype if dtype is None else dtype, device=device or x.device)


def _python_number(x: Any) -> Any:
    return x.item() if isinstance(x, (Array, np.generic, np.ndarray)) else x


def _widest(device: DeviceLike, is_complex: bool = False) -> DType:
    single, double = (dtypes.complex64, dtypes.complex128) if is_complex else (dtypes.float32, dtypes.float64)
    return double if double.name in default_device(device).info.dtypes else single


def _ramp(count: int, start: Any, step: Any, dtype: DType) -> Node:
    values = ops.iota(count, 0, dtype)
    if step != 1:
        values = ops.elementwise("mul", values, ops.const(dtypes.literal(step, dtype), dtype))
    if start != 0:
        values = ops.elementwise("add", values, ops.const(dtypes.literal(start, dtype), dtype))
    return values


def arange(
    start: Any, /, stop: Any = None, step: Any = 1, dtype: Any = None, *, device: DeviceLike = None
) -> Array:
    start, stop, step = map(_python_number, (0, start, step) if stop is None else (start, stop, step))
    if step == 0:
        raise ZeroDivisionError("the step of arange must not be zero")
    whole = all(isinstance(n, int) for n in (start, stop, step))
    dtype = as_dtype((dtypes.int64 if whole else dtypes.float64) if dtype is None else dtype)
    if not whole and not math.isfinite((stop - start) / step):
        raise ValueError(f"arange from {start} to {stop} by {step} has no finite length")
    count = max(-((start - stop) // step) if whole else math.ceil((stop - start) / step), 0)
    if dtype in dtypes.INTEGERS:
        first, second = int(start), int(start + step)
        ops.const(first if count else 0, dtype)  # refuses a start that the dtype can't hold
        return _placed(ops.cast(_ramp(count, first, second - first, dtypes.int64), dtype), device)
    return _placed(
        ops.cast(_ramp(count, start, step, dtypes.int64 if whole else _widest(device)), dtype), device
    )


def linspace(
    start: Any, stop: Any, /, num: int, *, dtype: Any = None, device: DeviceLike = None, endpoint: bool = True
) -> Array:
    start, stop, num = _python_number(start), _python_number(stop), operator.index(num)
    if num < 0:
        raise ValueError(f"Number of samples, {num}, must be non-negative.")
    is_complex = isinstance(start, complex) or isinstance(stop, complex)
    dtype = as_dtype((dtypes.complex128 if is_complex else dtypes.float64) if dtype is None else dtype)
    values = _ramp(num, start, (stop - start) / max(num - endpoint, 1), _widest(device, is_complex))
    if endpoint and num > 1:
        values = ops.where(
            ops.elementwise("eq", ops.iota(num), num - 1), ops.const(stop, values.dtype), values
        )
    if dtype in dtypes.INTEGERS:
        values = ops.elementwise("floor", values)
    return _placed(ops.cast(values, dtype), device)


def _against_diagonal(name: str, rows: Any, columns: Any, k: int) -> Node:
    """Compares each element's column with that of the k-th diagonal in its row."""
    k = max(min(k, 2**62), -(2**62))  # beyond any array, and the sum can't wrap
    diagonal = ops.elementwise("add", ops.iota((rows, 1)), number_node(k, dtypes.int64))
    return ops.elementwise(name, ops.iota(columns), diagonal)


def eye(
    n_rows: int, n_cols: int | None = None, /, k: int = 0, dtype: Any = None, *, device: DeviceLike = None
) -> Array:
    ones = _against_diagonal("eq", n_rows, n_rows if n_cols is None else n_cols, k)
    return _placed(ops.cast(ones, dtype), device)


def _triangle(x: Node, k: int, upper: bool) -> Node:
    if not x.ndim:
        raise ValueError("a 0-d array has no triangle")
    lower = _against_diagonal("lt" if upper else "le", x.shape[-min(x.ndim, 2)], x.shape[-1], k)
    return ops.where(lower, 0, x) if upper else ops.where(lower, x, 0)


def tril(x: Array, /, k: int = 0) -> Array:
    return compute(lambda x: _triangle(x, k, upper=False), x)


def triu(x: Array, /, k: int = 0) -> Array:
    return compute(lambda x: _triangle(x, k, upper=True), x)


def meshgrid(*arrays: Array, indexing: str = "xy") -> tuple[Array, ...]:
    if indexing not in ("xy", "ij"):
        raise ValueError(f"indexing must be 'xy' or 'ij', not {indexing!r}")
    given, axes = as_arrays(*arrays), list(range(len(arrays)))
    if indexing == "xy":
        axes[:2] = axes[:2][::-1]
    shape = [given[axis].size for axis in axes]
    lines = [x.reshape(x.size, *[1] * (len(axes) - 1 - axis)) for x, axis in zip(given, axes)]
    return tuple(line.broadcast_to(shape).copy() for line in lines)
