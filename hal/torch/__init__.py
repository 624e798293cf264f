"""Importing this adds the device "hal" to PyTorch. Its tensors record operations, and run them fused."""

from hal.aten.fallbacks import FallbackWarning, fallbacks
from hal.torch import registration
from hal.torch.module import synchronize
from hal.torch.tensors import flush

registration.register()

__all__ = ["FallbackWarning", "fallbacks", "flush", "synchronize"]
