"""The tensors that a model stores, in its own file or beside it."""

import math
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import numpy_helper

from hal.onnx.errors import ModelError


def read_tensor(tensor: onnx.TensorProto, model: Path | None) -> NDArray[Any]:
    """`model` is the file that holds the tensor's description."""
    try:
        if min(tensor.dims, default=0) < 0:
            raise ValueError(f"its shape is {list(tensor.dims)}")
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            data = _external_bytes({entry.key: entry.value for entry in tensor.external_data}, tensor, model)
            tensor = onnx.TensorProto(name=tensor.name, data_type=tensor.data_type, dims=tensor.dims)
            dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type)
            if len(data) == math.prod(tensor.dims) * dtype.itemsize and dtype.isbuiltin == 1:
                return np.frombuffer(data, dtype.newbyteorder("<")).reshape(tensor.dims)
            if dtype.isbuiltin == 1:
                raise ValueError(
                    f"its file has {len(data)} bytes for it, which isn't {dtype}{list(tensor.dims)}"
                )
            tensor.raw_data = data
        return numpy_helper.to_array(tensor)
    except (ValueError, TypeError, KeyError, OSError, OverflowError, RuntimeError) as error:
        raise ModelError(f"the tensor {tensor.name!r} can't be read: {error}") from error


def read_sparse(tensor: onnx.SparseTensorProto, model: Path | None) -> NDArray[Any]:
    values, at = read_tensor(tensor.values, model), read_tensor(tensor.indices, model)
    try:
        dense = np.zeros(tensor.dims, values.dtype)
        dense[np.unravel_index(at, dense.shape) if at.ndim == 1 else tuple(at.T)] = values
    except (ValueError, TypeError, IndexError) as error:
        raise ModelError(f"the sparse tensor {tensor.values.name!r} can't be read: {error}") from error
    return dense


def _external_bytes(entries: dict[str, str], tensor: onnx.TensorProto, model: Path | None) -> bytes:
    location = entries.get("location", "")
    if model is None:
        raise ValueError(f"its data is in the file {location!r}, so the model must be loaded by its path")
    file = (model.parent / location).resolve()
    # In a model hub's cache, the model and its weights are both links into one other folder.
    is_plain = not Path(location).is_absolute() and ".." not in Path(location).parts
    if not is_plain or not any(map(file.is_relative_to, (model.parent.resolve(), model.resolve().parent))):
        raise ValueError(f"its data file {location!r} is outside the model's folder")
    if not file.is_file():
        raise ValueError(f"its data file {location!r} is missing from {model.parent}")
    size, start = file.stat().st_size, int(entries.get("offset", 0))
    whole = math.prod(tensor.dims) * onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize
    length = int(entries.get("length", min(whole, max(size - start, 0))))
    if not 0 <= start <= start + length <= size:
        raise ValueError(f"it is bytes {start} to {start + length} of {location!r}, which has {size}")
    with file.open("rb") as stream:
        stream.seek(start)
        return stream.read(length)
