"""Importing this fills `hal.onnx.table`. An operator that it lacks is expanded by its standard definition."""

from hal.onnx.lowerings import (  # noqa: F401
    attention,
    control,
    detection,
    indexing,
    normalization,
    pointwise,
    products,
    quantization,
    random,
    recurrent,
    reductions,
    resizing,
    sequences,
    shapes,
    signals,
    windows,
)
