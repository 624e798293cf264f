"""ONNX's standard backend interface. This module itself can be given to `onnx.backend.test.BackendTest`."""

import random
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
from onnx import helper
from onnx.backend import base

from hal.base.errors import DeviceNotFoundError
from hal.onnx.errors import UnsupportedError
from hal.onnx.model import Model
from hal.onnx.site import Session
from hal.runtime import discovery
from hal.runtime.device import Device


class BackendRep(base.BackendRep):
    def __init__(self, model: Model) -> None:
        self.model = model
        self._outputs = base.namedtupledict("Outputs", model.outputs)

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Takes a dict, the inputs in order, or the only one. The outputs can be indexed by name too."""
        if not isinstance(inputs, Mapping):
            values = inputs if isinstance(inputs, (list, tuple)) else [inputs]
            if len(values) > len(self.model.inputs):
                raise ValueError(f"the model takes {list(self.model.inputs)}, not {len(values)} inputs")
            inputs = dict(zip(self.model.inputs, values))
        return self._outputs(*self.model.run(inputs))


def _device(name: Device | str) -> Device:
    """ONNX's "CPU" stands for the default device, so that HAL_DEVICE chooses it. "CUDA:1" is "cuda:1"."""
    return discovery.device(
        None if name in ("CPU", "CPU:0") else name.lower() if isinstance(name, str) else name
    )


class Backend(base.Backend):
    @classmethod
    def is_compatible(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> bool:
        try:
            cls.prepare(model, device, **kwargs)
        except UnsupportedError:
            return False
        return True

    @classmethod
    def prepare(cls, model: Any, device: Any = "CPU", **kwargs: Any) -> BackendRep:
        """Results of this interface are repeatable, so a model that draws random numbers needs `seed`."""
        seed = kwargs.get("seed")
        return BackendRep(
            Model(model, Session(_device(device), None if seed is None else random.Random(seed)))
        )

    @classmethod
    def run_node(
        cls, node: onnx.NodeProto, inputs: Any, device: str = "CPU", outputs_info: Any = None, **kwargs: Any
    ) -> tuple[Any, ...]:
        names = [name for name in node.input if name]
        feeds = dict(inputs if isinstance(inputs, Mapping) else zip(names, inputs, strict=True))
        feeds = {name: np.asarray(x) for name, x in feeds.items()}
        ends = ([onnx.ValueInfoProto(name=name) for name in part if name] for part in (feeds, node.output))
        graph = helper.make_graph([node], "node", next(ends), next(ends))
        newest = onnx.defs.onnx_opset_version() if node.domain in ("", "ai.onnx") else 1
        opset = helper.make_opsetid(node.domain, kwargs.get("opset_version", newest))
        return cls.run_model(helper.make_model(graph, opset_imports=[opset]), feeds, device, **kwargs)

    @classmethod
    def supports_device(cls, device: str) -> bool:
        try:
            _device(device)
        except DeviceNotFoundError:
            return False
        return True


is_compatible = Backend.is_compatible
prepare = Backend.prepare
run_model = Backend.run_model
run_node = Backend.run_node
supports_device = Backend.supports_device
