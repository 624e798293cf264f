"""The symbolic sizes of a trace. A question about them is answered for this run, and leaves a guard."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Literal, NamedTuple, TypeAlias

from hal.base import sizes
from hal.base.sizes import Poly, Shape, Size, Symbol
from hal.graph import ops
from hal.graph.node import Node
from hal.graph.shapes import padded

Values: TypeAlias = dict[Symbol, int]


class Guard(NamedTuple):
    """What must hold of a size, compared with 0, for a trace to serve a run."""

    size: Size
    relation: Literal["==", "!=", ">="]

    def holds(self, values: Values) -> bool:
        n = sizes.evaluate(self.size, values)
        return n >= 0 if self.relation == ">=" else (n == 0) == (self.relation == "==")


class Formula(NamedTuple):
    """Sizes that are no polynomials, such as floor(n * 0.4). The host computes them for each run."""

    compute: Callable[[Values], list[int] | None]
    pattern: Shape

    def holds(self, values: Values) -> bool:
        numbers = self.compute(values)
        return numbers is not None and bind(self.pattern, numbers, values)


def bind(pattern: Iterable[Size], numbers: Iterable[int], values: Values) -> bool:
    """Whether the numbers fit sizes that `Symbols.new` gave. Adds the symbols' values."""
    for size, n in zip(pattern, numbers):
        if isinstance(size, Poly):
            (((symbol,), sign),) = size.terms.items()
            assert isinstance(symbol, Symbol)
            if sign * n < 2 or values.setdefault(symbol, sign * n) != sign * n:
                return False
        elif size != n:
            return False
    return True


class Symbols:
    def __init__(self, values: Values, same: dict[Symbol, Size]) -> None:
        self.values = dict(values)
        self.same = dict(same)  # symbols that guards have shown to equal other sizes
        self.checks: dict[Guard | Formula, None] = {}

    def new(self, n: int) -> Size:
        """A symbol that is n in this run. 0 and ±1 stay plain: they change what operators mean."""
        if not 2 <= abs(n) < 2**62:
            return n
        symbol = Symbol(f"n{len(self.values)}")
        self.values[symbol] = abs(n)
        return symbol.size if n > 0 else -symbol.size

    def value(self, size: Size) -> int:
        return sizes.evaluate(size, self.values)

    def simplified(self, size: Size) -> Size:
        return sizes.substitute(size, self.same)

    def at_least(self, a: Size, b: Size) -> bool:
        answer = self.value(a) >= self.value(b)
        if not sizes.nonnegative(margin := self.simplified(a - b if answer else b - a - 1)):
            self.checks[Guard(margin, ">=")] = None
        return answer

    def equal(self, a: Size, b: Size) -> bool:
        gap = self.simplified(a - b)
        answer = self.value(gap) == 0
        if isinstance(gap, Poly):
            self.checks[Guard(gap, "==" if answer else "!=")] = None
            if answer:
                self._solve(gap)
        return answer

    def _solve(self, zero: Poly) -> None:
        """Does away with a symbol, if the equation gives it as a size that is evidently positive."""
        for symbol in reversed(self.values):
            slope = sizes.stride_of(zero, symbol)
            if slope in (1, -1) and sizes.nonnegative((other := symbol.size - zero * slope) - 1):
                self.same = {x: sizes.substitute(size, {symbol: other}) for x, size in self.same.items()}
                self.same[symbol] = other
                return

    def fixed(self, size: Size) -> int:
        """The size as a plain number. Another value of it costs another trace."""
        self.equal(size, n := self.value(size))
        return n

    def minimum(self, a: Size, b: Size) -> Size:
        return a if self.at_least(b, a) else b

    def maximum(self, a: Size, b: Size) -> Size:
        return a if self.at_least(a, b) else b

    def described(self, shape: Iterable[Size]) -> tuple[int, ...]:
        return tuple(map(self.value, shape))

    def fit(self, x: Node, shape: Sequence[Size]) -> Node:
        """x with its shape spelled another way. The slice vanishes where the guards make the two the same."""
        if x.shape == tuple(shape):
            return x
        if x.ndim != len(shape) or not all(map(self.equal, x.shape, shape)):
            raise ValueError(f"expected shape {self.described(shape)}, not {self.described(x.shape)}")
        return ops.slice(x, [0] * x.ndim, shape)

    def reshape(self, x: Node, shape: Sequence[Size]) -> Node:
        old, new = sizes.product(x.shape), sizes.product(shape)
        if not self.equal(old, new):
            raise ValueError(f"can't reshape {self.described(x.shape)} into {self.described(shape)}")
        return ops.reshape(x if old == new else self.fit(ops.reshape(x, [old]), [new]), shape)

    def broadcast_shapes(self, *shapes: Shape) -> list[Shape]:
        """The shapes, spelled so that they evidently broadcast."""
        rank = max(map(len, shapes))
        columns = []
        for extents in zip(*(padded(shape, rank) for shape in shapes)):
            if len(set(extents) - {1}) > 1:
                common = max(extents, key=lambda n: (self.value(n) != 1, isinstance(n, int), n != 1))
                extents = tuple(
                    common if n != 1 and self.equal(n, common) else self.fixed(n) for n in extents
                )
            columns.append(extents)
        return [tuple(column[i] for column in columns[rank - len(shape) :]) for i, shape in enumerate(shapes)]

    def broadcastable(self, *nodes: Node) -> list[Node]:
        return list(map(self.fit, nodes, self.broadcast_shapes(*(x.shape for x in nodes))))
