"""PyTorch's symbolic numbers, as hal's sizes and as Python expressions."""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils._sympy.printers import PythonPrinter

from hal.aten.layouts import Layout
from hal.base import sizes
from hal.base.sizes import Size, Symbol

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)

_UNKNOWN = 251  # stands for the example of a size that depends on data
_FUNCTIONS = {
    "Add": lambda a, b: a + b,
    "Mul": lambda a, b: a * b,
    "FloorDiv": lambda a, b: a // b,
    "CleanDiv": lambda a, b: a // b,
    "Mod": lambda a, b: a % b,
    "PythonMod": lambda a, b: a % b,
    "Max": sizes.maximum,
    "Min": sizes.minimum,
}


class Symbols:
    """Those of one graph. In its generated code, each is a variable of the name that PyTorch gave it."""

    def __init__(self) -> None:
        self.sources: dict[Symbol, str] = {}  # Python expressions
        self._examples: dict[Any, Any] = {}

    def bind(self, name: str, value: Any) -> Iterator[str]:
        """Statements that take new symbols from a variable which holds a number or a tensor."""
        parts = [(name, value)]
        if isinstance(value, torch.Tensor) and value.layout == torch.strided:
            parts = [(f"{name}.size({i})", n) for i, n in enumerate(value.shape)]
            parts += [(f"{name}.stride({i})", n) for i, n in enumerate(value.stride())]
            parts.append((f"{name}.storage_offset()", value.storage_offset()))
        for source, number in parts:
            if isinstance(number, SYMBOLIC) and number.node.expr.is_Symbol and not self.knows(number):
                example = number.node.hint
                self._examples[number.node.expr] = (
                    _UNKNOWN + len(self._examples) if example is None else example
                )
                yield f"{number.node.expr} = {source}"

    def knows(self, number: Any) -> bool:
        return not isinstance(number, SYMBOLIC) or bool(
            number.node.expr.free_symbols <= self._examples.keys()
        )

    def source(self, number: Any) -> str:
        return _printed(self._expression(number)) if isinstance(number, SYMBOLIC) else repr(int(number))

    def size(self, number: Any) -> Size:
        return self._size(self._expression(number)) if isinstance(number, SYMBOLIC) else int(number)

    def layout(self, tensor: torch.Tensor) -> Layout:
        """From its first element on."""
        if tensor.layout != torch.strided:
            raise NotImplementedError(f"hal has no tensors of layout {tensor.layout}")
        return Layout(tuple(map(self.size, tensor.shape)), tuple(map(self.size, tensor.stride())))

    def _expression(self, number: Any) -> Any:
        if not self.knows(number):
            raise NotImplementedError(f"the size {number} is known only once it has run")
        return number.node.expr

    def _size(self, expression: Any) -> Size:
        kind, args = type(expression).__name__, expression.args
        if expression.is_Integer:
            return int(expression)
        if kind in _FUNCTIONS and all(x.is_integer for x in args):
            return functools.reduce(_FUNCTIONS[kind], map(self._size, args))
        if kind in ("Pow", "PowByNatural") and args[1].is_Integer and args[1] > 0:
            return sizes.product([self._size(args[0])] * int(args[1]))
        # hal's symbols are positive, so one that stands for a negative number is negated.
        example, source = int(expression.xreplace(self._examples)), _printed(expression)
        source = source if example >= 0 else f"-({source})"
        known = {text: symbol for symbol, text in self.sources.items()}
        symbol = known.get(source) or Symbol(f"n{len(known)}", abs(example))
        self.sources[symbol] = source
        return symbol.size if example >= 0 else -symbol.size


def _printed(expression: Any) -> str:
    return str(PythonPrinter().doprint(expression))
