"""What is made from weights, and kept for as long as they stay as they are."""

import weakref
from collections.abc import Hashable, Iterable
from typing import Any, Generic, TypeVar

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

T = TypeVar("T")


def versions(tensors: Iterable[torch.Tensor]) -> list[int]:
    """Each counts its tensor's writes, apart from those through `.data`. Inference tensors count none."""
    return [0 if tensor.is_inference() else tensor._version for tensor in tensors]


@register_optimizer_step_post_hook
def _count_fused_steps(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    """PyTorch's fused optimisers don't."""
    weights = [x for group in optimizer.param_groups if group.get("fused") for x in group["params"]]
    torch.autograd.graph.increment_version([x for x in weights if x.grad is not None])


class Kept(Generic[T]):
    """A key holds the tensors' addresses, so its entry goes when the memory of one of them is freed."""

    def __init__(self) -> None:
        self._entries: dict[Hashable, tuple[Any, T, list[Any]]] = {}

    def __contains__(self, key: Hashable) -> bool:
        return key in self._entries

    def get(self, key: Hashable, stamp: Any) -> T | None:
        entry = self._entries.get(key)
        return entry[1] if entry and entry[0] == stamp else None

    def put(self, key: Hashable, stamp: Any, value: T, tensors: Iterable[torch.Tensor]) -> T:
        entries = self._entries
        watchers = [weakref.ref(x.untyped_storage(), lambda _: entries.pop(key, None)) for x in tensors]
        entries[key] = stamp, value, watchers
        return value

    def __del__(self) -> None:
        self._entries.clear()
