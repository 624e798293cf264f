"""Runs ONNX models on any device: `hal.onnx.load(path).run(feeds)`."""

import importlib.util

if importlib.util.find_spec("onnx") is None:
    raise ModuleNotFoundError("hal.onnx needs the onnx package: pip install 'hal-accel[onnx]'", name="onnx")

from hal.onnx import backend
from hal.onnx.errors import ModelError, UnsupportedError
from hal.onnx.model import Model, load

__all__ = ["Model", "ModelError", "UnsupportedError", "backend", "load"]
