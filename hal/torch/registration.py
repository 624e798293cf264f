"""Tells PyTorch of the device and its kernels."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from hal.aten import DECOMPOSITIONS, LOWERINGS
from hal.aten.decompositions import COMPOSITES
from hal.aten.table import Operator, is_composite
from hal.torch import autocast, module, recording, tensors
from hal.torch.kernels import KERNELS
from hal.torch.tensors import NAME

aten = torch.ops.aten

_libraries: list[Any] = []  # a registration lasts as long as its library
_OPTIONS = ("dtype", "layout", "device", "pin_memory")
# Their lowerings take memory, and not a tensor. PyTorch's own kernels make them of views and copies.
_BY_PYTORCH = (aten.as_strided_scatter.default, aten._unsafe_view.default, aten.unsafe_split.Tensor)
_RENAMED = {"normal_functional": "normal"}


def _is_recorded(op: Operator) -> bool:
    """Views are PyTorch's. So is making a tensor like another, maybe elsewhere: it allocates, then writes."""
    arguments = op._schema.arguments
    moves = any(x.name == "device" for x in arguments) and any("Tensor" in str(x.type) for x in arguments)
    aliases = any(x.alias_info for x in arguments)
    return op.namespace == "aten" and not (moves or aliases or op in _BY_PYTORCH or "_foreach" in op.name())


def _types(op: Operator) -> list[str]:
    return [
        str(x.type) for x in op._schema.arguments if not (x.is_out or (x.kwarg_only and x.name in _OPTIONS))
    ]


def _variants(op: Operator) -> Iterator[tuple[Operator, Callable[..., Any]]]:
    """The kernels of a pure operator, and of its forms that write in place or to `out`."""
    name = _RENAMED.get(op._opname, op._opname)
    yield op, functools.partial(recording.pure, op)
    for packet in (getattr(aten, f"{name}_", None), op.overloadpacket):
        for other in (getattr(packet, overload) for overload in (packet.overloads() if packet else ())):
            if (
                not other._schema.is_mutable
                or _types(other) != _types(op)
                or torch.Tag.inplace_view in other.tags
            ):
                continue
            if not torch._C._dispatch_has_kernel(other.name()) or is_composite(other):
                continue
            if names := [x.name for x in other._schema.arguments if x.is_out]:
                yield other, functools.partial(recording.with_outputs, op, names)
            elif packet is not op.overloadpacket:
                yield other, functools.partial(recording.in_place, op)


def _library(namespace: str, key: str) -> Any:
    _libraries.append(torch.library.Library(namespace, "IMPL", key))  # type: ignore[no-untyped-call]
    return _libraries[-1]


def _register_kernels() -> None:
    recorded = (op for op in (*DECOMPOSITIONS, *LOWERINGS) if _is_recorded(op) and not is_composite(op))
    plain, tracked = _library("aten", "PrivateUse1"), _library("aten", "AutogradPrivateUse1")
    for op, kernel in (dict(pair for pure in recorded for pair in _variants(pure)) | KERNELS).items():
        plain.impl(op, kernel)
    _library("hal", "PrivateUse1").impl(
        "attention", functools.partial(recording.pure, torch.ops.hal.attention.default)
    )
    _library("_", "PrivateUse1").fallback(
        lambda op, *args, **kwargs: recording.on_cpu(op, args, kwargs, "it has no lowering")
    )
    for op, kernel in COMPOSITES.items():
        tracked.impl(op, kernel)
    attention = aten.scaled_dot_product_attention.default
    plain.impl(attention, COMPOSITES[attention])
    for library in (plain, tracked):
        # `Module.to` then changes each parameter's data, and so tied weights stay tied.
        library.impl(
            "_has_compatible_shallow_copy_type",
            lambda a, b: a.layout == b.layout and not (a.is_meta or b.is_meta),
        )
    _library("_", "AutocastPrivateUse1").fallback(torch.library.fallthrough_kernel)
    casting = _library("aten", "AutocastPrivateUse1")
    for op, kernel in autocast.kernels():
        casting.impl(op, kernel)


def _before_step(*given: Any) -> None:
    recording.Schedule.stepping = True


def _after_step(optimizer: torch.optim.Optimizer, *given: Any) -> None:
    """Every step of training ends its record here, and so finds the executable of the step before."""
    recording.Schedule.stepping = False
    if any(tensors.is_lazy(x) for group in optimizer.param_groups for x in group["params"]):
        tensors.flush()


def _restored(saved: Any, location: str) -> Any:
    if location.partition(":")[0] != NAME:
        return None
    return tensors.from_host(torch.empty(0, dtype=torch.uint8, device="cpu").set_(saved)).untyped_storage()


def register() -> None:
    if (taken := torch._C._get_privateuse1_backend_name()) != "privateuseone":
        raise ImportError(f"PyTorch has room for one added device, and {taken!r} has taken it")
    _setup_privateuseone_for_python_backend(NAME, module)
    _register_kernels()
    # Autograd starts a thread for each device at its first use, and so may have none for this one.
    torch.autograd.set_multithreading_enabled(False)
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)
    torch.serialization.register_package(0, lambda saved: None, _restored)
    # Printing on the device would compile a dozen kernels. PyTorch copies for its own lazy devices too.
    printing: Any = torch._tensor_str
    text = printing._tensor_str
    printing._tensor_str = lambda x, indent: text(x.cpu() if tensors.is_lazy(x) else x, indent)
