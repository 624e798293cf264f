"""Work that NumPy does on the host. Each call counts in `hal.metrics().fallbacks`."""

from collections.abc import Callable
from typing import Any

import numpy as np

from hal.array_api.conversion import as_arrays
from hal.base import dtypes
from hal.base.counters import counters
from hal.base.errors import TraceError
from hal.lazy import storage
from hal.lazy.array import Array, common_device, from_host
from hal.lazy.promotion import promote


def on_host(function: Callable[..., Any], *operands: Any, **options: Any) -> list[Array]:
    """The results of a NumPy function, on the operands' device.

    NumPy has no such function for narrow floats, so they go as float32, and real results are rounded back.
    """
    if storage.tracer.get() is not None:
        raise TraceError(
            f"{function.__name__} runs on the host, so it can't be part of a hal.jit function; move it out"
        )
    arrays = as_arrays(*operands)
    device, dtype = common_device(arrays), promote(*{x.dtype for x in arrays})
    storage.run({x._storage: device for x in arrays})
    found = function(*(x.numpy().astype(dtypes.widened(dtype), copy=False) for x in arrays), **options)
    counters.fallbacks += 1
    results = [np.asarray(x) for x in (found if isinstance(found, tuple) else (found,))]
    if dtype in dtypes.NARROW_FLOATS:
        results = [x.astype(dtype) if x.dtype.kind == "f" else x for x in results]
    return [from_host(x, device) for x in results]
