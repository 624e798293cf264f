"""A loaded model, and the checks on what it is fed."""

from __future__ import annotations

import os
import random
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from hal.base import dtypes
from hal.base.errors import DeviceMismatchError
from hal.onnx import lowerings  # noqa: F401  (fills the table)
from hal.onnx.errors import ModelError
from hal.onnx.graphs import Declared, Name
from hal.onnx.parsing import Parser
from hal.onnx.running import Runner
from hal.onnx.site import Session
from hal.onnx.values import SMALL, Tensor, on_device
from hal.runtime import discovery
from hal.runtime.buffer import Buffer
from hal.runtime.device import Device


class Model:
    """Get one from `load`. It may run in many threads at once."""

    def __init__(self, source: str | os.PathLike[str] | bytes | onnx.ModelProto, session: Session) -> None:
        self.device, self._session = session.device, session
        path = None if isinstance(source, (bytes, onnx.ModelProto)) else Path(source)
        try:
            proto = (
                source
                if isinstance(source, onnx.ModelProto)
                else _decoded(path.read_bytes() if path else source)
            )
            self._graph = Parser(proto, path, session).graph
        except (ModelError, UnicodeDecodeError) as error:
            raise ModelError(f"{path or 'the model'} is not a valid ONNX model: {error}") from error
        self._names = {name.text: name for name in self._graph.inputs}
        self.inputs = {name.text: kind for name, kind in self._graph.inputs.items() if name.constant is None}
        self.outputs = [name.text for name in self._graph.outputs]
        self._runners: dict[frozenset[str], tuple[list[Name], Runner]] = {}

    def run(self, feeds: Mapping[str, Any]) -> list[Any]:
        """The outputs in order, as NumPy arrays. A sequence is a list, and an empty optional is None."""
        return [_each(np.array, x) for x in self._results(feeds)]

    def run_on_device(self, feeds: Mapping[str, Any]) -> list[Any]:
        """As `run`, but gives `hal.Buffer`s, which can be fed to a later run without a copy."""
        return [_each(lambda tensor: on_device(tensor, self.device), x) for x in self._results(feeds)]

    def _results(self, feeds: Mapping[str, Any]) -> list[Any]:
        if not isinstance(feeds, Mapping):
            raise TypeError(
                f"feeds are a dict of the inputs {list(self.inputs)}, not a {type(feeds).__name__}"
            )
        names, runner = self._runners.get(frozenset(feeds)) or self._new_runner(frozenset(feeds))
        return runner(*[self._fed(x.text, self._graph.inputs[x], feeds.get(x.text)) for x in names])

    def _new_runner(self, fed: frozenset[str]) -> tuple[list[Name], Runner]:
        if unknown := sorted(map(repr, fed - self._names.keys())):
            raise ValueError(f"the model has no input {', '.join(unknown)}; it takes {list(self.inputs)}")
        if missing := [
            repr(text) for text, kind in self.inputs.items() if text not in fed and not kind.is_optional
        ]:
            raise ValueError(f"the model needs a value for {', '.join(missing)}")
        names = [name for text, name in self._names.items() if text in fed or text in self.inputs]
        labels = {
            (i, axis): size or (i, axis)
            for i, name in enumerate(names)
            for axis, size in enumerate(self._graph.inputs[name].shape or ())
            if not isinstance(size, int)
        }
        return self._runners.setdefault(fed, (names, Runner(self._graph, self._session, names, {}, labels)))

    def _fed(self, text: str, kind: Declared, value: Any) -> Any:
        if value is None:
            if kind.is_optional:
                return None
            raise ValueError(f"the input {text!r} can't be None")
        if not kind.is_sequence:
            return self._tensor(text, kind, value)
        if not isinstance(value, (list, tuple)):
            raise TypeError(f"the input {text!r} is a sequence: pass a list, not a {type(value).__name__}")
        return [self._tensor(text, kind._replace(shape=None), x) for x in value]

    def _tensor(self, text: str, kind: Declared, value: Any) -> Tensor:
        if isinstance(value, Buffer):
            if value.device is not self.device:
                raise DeviceMismatchError(f"the model is on {self.device}, but {text!r} is on {value.device}")
        else:
            value = np.asarray(value) if hasattr(value, "dtype") else _from_numbers(text, value, kind)
        if kind.dtype is not None and value.dtype != kind.dtype and value.dtype.newbyteorder() != kind.dtype:
            raise TypeError(f"the input {text!r} must have dtype {kind.dtype}, not {value.dtype}")
        if kind.shape is not None and (
            len(value.shape) != len(kind.shape)
            or any(type(size) is int and size != n for size, n in zip(kind.shape, value.shape))
        ):
            raise ValueError(f"the input {text!r} must have shape {kind.shape}, not {value.shape}")
        if isinstance(value, np.ndarray) and value.size <= SMALL:  # the host may need it
            return value.astype(dtypes.as_dtype(value.dtype))
        return on_device(value, self.device)


def _from_numbers(text: str, value: Any, kind: Declared) -> Any:
    """Python numbers adopt the declared dtype, unless they are of a higher kind."""
    array = np.asarray(value)
    if array.dtype.kind not in ("biuf" if kind.dtype in dtypes.FLOATS else "biu") and array.size:
        return array
    try:
        return np.asarray(value, kind.dtype)
    except OverflowError as error:
        raise OverflowError(f"the input {text!r}: {error}") from None


def _each(function: Any, value: Any) -> Any:
    return None if value is None else [function(x) for x in value] if type(value) is list else function(value)


def _decoded(data: Any) -> onnx.ModelProto:
    if data.startswith(b"version https://git-lfs"):
        raise ModelError("it is a Git LFS pointer; `git lfs pull` fetches the file itself")
    try:
        proto: onnx.ModelProto = onnx.ModelProto.FromString(data)
    except DecodeError as error:
        raise ModelError(f"it is cut short, damaged or of another format ({error})") from error
    if not proto.graph.output or not proto.opset_import:
        raise ModelError(
            "it lacks a graph with outputs or an opset, so it may be cut short or of another format"
        )
    return proto


def load(
    source: str | os.PathLike[str] | bytes | onnx.ModelProto,
    device: Device | str | None = None,
    seed: int | None = None,
) -> Model:
    """Reads and checks a model. Code is compiled when a run first needs it.

    `seed` makes the operators that draw random numbers repeat their sequence.
    """
    return Model(source, Session(discovery.device(device), random.Random(seed)))
