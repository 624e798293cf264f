"""Contractions written as subscripts."""

from collections.abc import Sequence
from typing import Any

from hal.graph import ops
from hal.graph.node import Node


def _labels(term: str, dots: int) -> list[Any]:
    """A term's letters, with negative numbers for the axes of its ellipsis."""
    before, ellipsis, after = term.partition("...")
    if not all(map(str.isalpha, before + after)):
        raise ValueError(f"einsum subscripts are letters and at most one '...', not {term!r}")
    return [*before, *range(-dots if ellipsis else 0, 0), *after]


def einsum(subscripts: str, nodes: Sequence[Node]) -> Node:
    """NumPy's einsum, contracted from left to right."""
    inputs, arrow, output = subscripts.replace(" ", "").partition("->")
    if len(inputs.split(",")) != len(nodes):
        raise ValueError(f"{subscripts!r} doesn't describe {len(nodes)} operands")
    terms = [_labels(term, x.ndim - len(term) + 3) for term, x in zip(inputs.split(","), nodes)]
    once = sorted(label for label in inputs if label.isalpha() and inputs.count(label) == 1)
    dots = len({label for term in terms for label in term if isinstance(label, int)})
    wanted = _labels(output if arrow else "..." + "".join(once), dots)
    if dots and -1 not in wanted:
        raise ValueError(f"the output of {subscripts!r} needs a '...'")
    (result, labels), *rest = [*zip(nodes, terms)]
    rest = rest or [(ops.const(1, result.dtype), [])]
    for done, (x, term) in enumerate(rest, 1):
        needed = {label for _, later in rest[done:] for label in later}.union(wanted)
        kept = [label for label in dict.fromkeys(labels + term) if label in needed]
        kept = wanted if done == len(rest) else kept
        result, labels = ops.contract(result, labels, x, term, kept), kept
    return result
