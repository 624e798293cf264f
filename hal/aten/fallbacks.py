"""The count of operators that ran in PyTorch instead."""

import warnings
from collections import Counter

from hal.base.counters import counters

fallbacks: Counter[str] = Counter()  # runs, by the operator's name


class FallbackWarning(UserWarning):
    """An operator runs in PyTorch. Given once for each operator."""


def count_fallback(name: str, reason: str) -> None:
    if name not in fallbacks:
        warnings.warn(f"{name} runs in PyTorch, not in hal: {reason}", FallbackWarning, stacklevel=2)
    fallbacks[name] += 1
    counters.fallbacks += 1
