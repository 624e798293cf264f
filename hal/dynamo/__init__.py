"""`torch.compile(model, backend="hal")`. It is apart from `hal.torch`, whose import registers a device."""

from hal.aten.fallbacks import FallbackWarning, fallbacks
from hal.dynamo.tracing import backend

__all__ = ["FallbackWarning", "backend", "fallbacks"]
