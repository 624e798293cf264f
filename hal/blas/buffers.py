"""Views of a flat buffer, from the numbers by which other BLAS libraries describe an operand."""

from hal.blas.calls import integer
from hal.lazy import views
from hal.lazy.array import Array
from hal.runtime.dlpack import Layout


def vector(buffer: Array, n: int, inc: int = 1, offset: int = 0) -> Array:
    """n elements, `inc` apart, of which the lowest is at `offset`. A negative `inc` runs down to it."""
    n, inc = _count("n", n), integer("inc", inc)
    if inc == 0:
        raise ValueError("inc can't be 0; to repeat an element, use broadcast_to")
    return _lines(buffer, n, 1, abs(inc), offset)[:: 1 if inc > 0 else -1, 0]


def matrix(
    buffer: Array, rows: int, columns: int, ld: int, offset: int = 0, row_major: bool = False
) -> Array:
    """Its columns, or with `row_major` its rows, start `ld` elements apart. The buffer may end with the last
    element."""
    shape, ld = (_count("rows", rows), _count("columns", columns)), integer("ld", ld)
    count, length = shape if row_major else shape[::-1]
    if ld < length:
        raise ValueError(
            f"ld must be at least the {length} elements of a {'row' if row_major else 'column'}, not {ld}"
        )
    lines = _lines(buffer, count, length, ld, offset)
    return lines if row_major else lines.mT


def _count(name: str, given: int) -> int:
    if (n := integer(name, given)) < 0:
        raise ValueError(f"{name} can't be negative, as {n} is")
    return n


def _lines(buffer: Array, count: int, length: int, pitch: int, offset: int) -> Array:
    if not isinstance(buffer, Array) or buffer.ndim != 1:
        raise TypeError("buffer must be a hal array of one dimension")
    (size,), (step,), first = buffer._layout()
    end = _count("offset", offset) + (count - 1) * pitch + length
    if not count * length:
        return buffer[:0]._view(views.Step("reshape", (count, length)))
    if end > size:
        raise ValueError(f"buffer must have at least {end} elements, not {size}")
    layout = Layout((count, length), (pitch * step, step), first + int(offset) * step)
    return Array(buffer._storage, (layout.shape, *buffer._signature[1:4], (views.strided_step(layout),)))
