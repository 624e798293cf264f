"""The lowering of each operator: a function from a `Site` and the operator's inputs to its outputs."""

from collections.abc import Callable
from typing import Any, TypeVar

_Lowering = TypeVar("_Lowering", bound=Callable[..., Any])

LOWERINGS: dict[str, Callable[..., Any]] = {}
NEWEST_OPSET = 29  # an operator that a later one changes is refused, until its lowering has been checked
OLDEST_OPSET = {"Scan": 9}  # and 7 for the rest, which brought NumPy's broadcasting


# For an operator with settings that hal lacks: from its attributes to the name of what is lacking, if any.
LIMITS: dict[str, Callable[[dict[str, Any]], str | None]] = {}


DRAWS = frozenset(
    {"Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"}
)


def lowers(*types: str) -> Callable[[_Lowering], _Lowering]:
    def register(lowering: _Lowering) -> _Lowering:
        LOWERINGS.update(dict.fromkeys(types, lowering))
        return lowering

    return register
