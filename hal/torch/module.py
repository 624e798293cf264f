"""`torch.hal`: what PyTorch asks of a device's module. There is one device, hal's default."""

import contextlib
from typing import Any

import torch

from hal.lazy.sync import sync


def is_available() -> bool:
    return True


def is_initialized() -> bool:
    return True


def _is_in_bad_fork() -> bool:
    return False


def device_count() -> int:
    return 1


def current_device() -> int:
    return 0


def device(which: Any) -> contextlib.AbstractContextManager[None]:
    return contextlib.nullcontext()


def synchronize(device: Any = None) -> None:
    """Runs all that is recorded, and waits for it."""
    sync()


def get_amp_supported_dtype() -> list[torch.dtype]:
    return [torch.bfloat16, torch.float16]


# Each draw takes its key from the CPU's generator, so that one is this device's too.
def manual_seed_all(seed: int) -> None:
    torch.default_generator.manual_seed(seed)


def get_rng_state(device: Any = None) -> torch.Tensor:
    return torch.get_rng_state()


def set_rng_state(state: torch.Tensor, device: Any = None) -> None:
    torch.set_rng_state(state)


manual_seed = manual_seed_all
