"""Whole vectors for the SIMD family, through Clang, on which every OpenCL compiler for CPUs is built."""

import re
from collections.abc import Callable, Sequence

from hal.plugin import Type, Value, dtypes
from hal_opencl.numbers import STORED

_STANDARD_WIDTHS = (2, 4, 8, 16)
_OPERATORS = {"div": "/", "rem": "%", "and": "&", "or": "|", "xor": "^", "shr": ">>"}
_WRAPPING = {"add": "+", "sub": "-", "mul": "*", "shl": "<<"}
_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<="}
_FUNCTIONS = ("fma", "sqrt", "floor", "ceil", "trunc", "rint", "clz")


def name_of(type: Type) -> str:
    """A bool is a char that is 0 or -1, as a comparison of chars gives."""
    return f"hal_{'char' if type.dtype == dtypes.bool_ else STORED[type.dtype]}x{type.width}"


def typedefs_for(source: str) -> str:
    """The definitions of the vector types in `source`. They are aligned only as their elements are."""
    return "".join(
        f"typedef {element} __attribute__((ext_vector_type({width}), may_alias, aligned(sizeof({element}))))"
        f" {name};\n"
        for name, element, width in sorted(set(re.findall(r"\b(hal_([a-z]+)x(\d+))\b", source)))
    )


def signed(type: Type) -> Type:
    return Type(dtypes.signed_of(type.dtype), type.width)


def unsigned(type: Type) -> Type:
    return Type(dtypes.unsigned_of(type.dtype), type.width)


def converted(x: str, to: Type) -> str:
    return f"__builtin_convertvector({x}, {name_of(to)})"


def bits(x: str, to: Type) -> str:
    return f"__builtin_astype({x}, {name_of(to)})"


def shuffled(a: str, b: str, positions: Sequence[int]) -> str:
    return f"__builtin_shufflevector({a}, {b}, {', '.join(map(str, positions))})"


def pieces(x: str, type: Type, step: int) -> list[str]:
    """`x` as vectors of `step` elements, the last of them padded with zeros."""
    if type.width == step:
        return [x]
    return [
        shuffled(x, f"({name_of(type)})(0)", [min(first + i, type.width) for i in range(step)])
        for first in range(0, type.width, step)
    ]


def joined(parts: Sequence[str], type: Type, step: int) -> str:
    """Undoes `pieces`."""
    if type.width == step:
        return parts[0]
    padded = Type(type.dtype, step * len(parts))
    whole = f"({name_of(padded)})({', '.join(parts)})"
    return whole if padded == type else shuffled(whole, f"({name_of(padded)})(0)", range(type.width))


def piecewise(function: Callable[..., str], value: Value, operands: Sequence[str], step: int) -> str:
    """`value` from a `function` that takes only vectors of `step` elements."""
    columns = [pieces(x, arg.type, step) for x, arg in zip(operands, value.args)]
    return joined([function(*row) for row in zip(*columns)], value.type, step)


class ClangVectors:
    """Has OpenCL's widths, or with `any_width` all that a compiler straight to machine code can take."""

    def __init__(self, any_width: bool, halves: bool = False) -> None:
        self._any_width, self._halves = any_width, halves

    def type(self, type: Type) -> str | None:
        # Three elements would be moved as four.
        fits = type.width in _STANDARD_WIDTHS or (self._any_width and 3 < type.width <= 256)
        return name_of(type) if fits and type.dtype in STORED else None

    def make(self, type: Type, elements: Sequence[str]) -> str:
        sign = "-" if type.dtype == dtypes.bool_ else ""
        given = elements[:1] if len(set(elements)) == 1 else elements
        return f"({sign}({name_of(type)})({', '.join(f'(char){x}' if sign else x for x in given)}))"

    def element(self, type: Type, vector: str, position: int) -> str:
        return f"({vector}[{position}] != 0)" if type.dtype == dtypes.bool_ else f"{vector}[{position}]"

    def expression(self, value: Value, operands: Sequence[str]) -> str | None:
        type, args = value.type, value.args
        match value.op, *operands:
            case "load" | "store", pointer, index, *_ if args[1].width == 1:
                return self.access(value, f"({pointer} + {index})", operands[2:])
            case "shuffle", a, b if value.width > 1 and args[0].width == args[1].width > 1:
                return shuffled(a, b, value.attr)
            case "bitcast", x if value.width > 1 and args[0].width > 1:
                return bits(x, type)
            case "cast", x:
                return self.cast(value, x)
            case "select", on, a, b:
                return f"{on if args[0].width == 1 else converted(on, signed(type))} ? {a} : {b}"
            case op, a, b if op in _COMPARISONS:
                if args[0].dtype == dtypes.bool_:
                    a, b = f"-{a}", f"-{b}"
                return converted(f"{a} {_COMPARISONS[op]} {b}", type)
            case op, *_ if op in _FUNCTIONS:
                step = next((width for width in _STANDARD_WIDTHS if width >= value.width), 16)
                return piecewise(lambda *xs: f"{op}({', '.join(xs)})", value, operands, step)
            case op, a, b if op in _OPERATORS:
                return f"{a} {_OPERATORS[op]} {b}"
            case "not", x:
                return f"~{x}"
        if type.dtype.kind == "f":
            return _floating(value.op, type, operands)
        return _integral(value.op, type, operands) if type.dtype.kind in "iu" else None

    def access(self, value: Value, address: str, rest: Sequence[str]) -> str | None:
        """A load or store of consecutive elements. `rest` has what is stored, and then any mask."""
        stores = value.op == "store"
        type = value.args[2].type if stores else value.type
        if len(rest) > stores:
            return None
        space = "" if value.args[0].type.space == "private" else "__global "
        place, is_bool = f"*({space}{name_of(type)}*){address}", type.dtype == dtypes.bool_
        if stores:
            return f"{place} = {'-' * is_bool}{rest[0]}"
        return f"{place} != (char)0" if is_bool else place

    def cast(self, value: Value, x: str) -> str | None:
        source, type = value.args[0].type, value.type
        words = Type(dtypes.uint32, type.width)
        if source.dtype == dtypes.bfloat16:
            return bits(f"{converted(x, words)} << 16", type)
        if type.dtype == dtypes.bfloat16:
            rounded = f"({bits(x, words)} + 0x7fffu + ({bits(x, words)} >> 16 & 1u)) >> 16"
            return converted(f"{x} != {x} ? ({name_of(words)})(0x7fc0) : {rounded}", type)
        if dtypes.float16 in (source.dtype, type.dtype):
            halves = f"hal_halfx{type.width}"
            narrowed = bits(f"__builtin_convertvector({x}, {halves})", type)
            widened = converted(f"__builtin_astype({x}, {halves})", type)
            return (narrowed if type.dtype == dtypes.float16 else widened) if self._halves else None
        if type.dtype == dtypes.bool_:
            return converted(f"{x} != ({name_of(source)})(0)", type)
        return converted(f"-{x}" if source.dtype == dtypes.bool_ else x, type)


def _floating(op: str, type: Type, operands: Sequence[str]) -> str | None:
    words = unsigned(type)
    sign = f"({name_of(words)})({1 << 8 * type.dtype.itemsize - 1:#x}u)"
    match op, *operands:
        case "add" | "sub" | "mul", a, b:
            return f"{a} {_WRAPPING[op]} {b}"
        case "neg", x:
            return f"-{x}"
        case "abs", x:
            return bits(f"{bits(x, words)} & ~{sign}", type)
        case "copysign", a, b:
            return bits(f"({bits(a, words)} & ~{sign}) | ({bits(b, words)} & {sign})", type)
        case "min" | "max", a, b:
            return f"({a} {'<' if op == 'min' else '>'} {b}) | ({a} != {a}) ? {a} : {b}"
    return None


def _integral(op: str, type: Type, operands: Sequence[str]) -> str | None:
    """Signed overflow is undefined, so what may wrap is done unsigned."""
    words = unsigned(type)
    match op, *operands:
        case "add" | "sub" | "mul" | "shl", a, b:
            return bits(f"{bits(a, words)} {_WRAPPING[op]} {bits(b, words)}", type)
        case "neg", x:
            return bits(f"-{bits(x, words)}", type)
        case "abs", x:
            return f"{x} < ({name_of(type)})(0) ? {bits(f'-{bits(x, words)}', type)} : {x}"
        case "min" | "max", a, b:
            return f"{a} {'<' if op == 'min' else '>'} {b} ? {a} : {b}"
    return None
