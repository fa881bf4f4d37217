"""ONNX element types and stored tensors, external data included."""

import math
import os
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper

from ascforge.ir.constants import LARGE_FILE_BYTES, Constant, DataFile
from ascforge.ir.dtypes import GRAPH_DTYPES, Array, DType, TensorType, format_shape
from ascforge.ir.errors import AscforgeError
from ascforge.ir.limits import check_size


def numpy_dtype(code: int) -> np.dtype[Any]:
    """The NumPy type for an ONNX element type, whether or not kernels can hold it."""
    if code == onnx.TensorProto.STRING:
        raise AscforgeError("strings are not supported; turn text into numbers outside the model")
    if code not in onnx.helper.get_all_tensor_dtypes():
        raise AscforgeError(f"element type {code} is unknown; export the model again, or upgrade onnx")
    return np.dtype(onnx.helper.tensor_dtype_to_np_dtype(code))


def graph_dtype(code: int) -> DType:
    return DType.of(numpy_dtype(code))


def is_graph_dtype(dtype: np.dtype[Any]) -> bool:
    return any(dtype == known.numpy for known in GRAPH_DTYPES)


class TensorReader:
    """Gives the tensors of one model. Those in a large file of external data stay there."""

    def __init__(self, model_path: Path | None) -> None:
        self._model_path = model_path
        self._files: dict[Path, DataFile] = {}

    def open(self, tensor: onnx.TensorProto) -> Constant:
        what = f"tensor {tensor.name!r}" if tensor.name else "the tensor"
        shape = tuple(tensor.dims)
        dtype = numpy_dtype(tensor.data_type)
        check_size(TensorType(DType.of(dtype) if is_graph_dtype(dtype) else DType.U8, shape), what)
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            nbytes = math.prod(shape) * dtype.itemsize
            file, offset, length = self._locate(tensor, nbytes)
            if is_graph_dtype(dtype) and length == nbytes:
                return file.array(offset, dtype, shape)
            data = np.asarray(file.array(offset, DType.U8.numpy, (length,))).tobytes()
            tensor = onnx.TensorProto(dims=shape, data_type=tensor.data_type, raw_data=data)
        try:
            return numpy_helper.to_array(tensor)
        except (ValueError, TypeError, IndexError):
            raise AscforgeError(
                f"{what} is declared as {dtype.name}{format_shape(shape)} but holds another amount of data; "
                "download or export the model again"
            ) from None

    def _locate(self, tensor: onnx.TensorProto, most: int) -> tuple[DataFile, int, int]:
        """The file, the offset, and how many of the wanted bytes are there."""
        entries = {entry.key: entry.value for entry in tensor.external_data}
        location = entries.get("location", "")
        what = f"tensor {tensor.name!r} keeps its data in {location!r}"
        if self._model_path is None:
            raise AscforgeError(f"{what}; pass the model's path, or load it together with its external data")
        try:
            path = _beside(self._model_path, location)
            if path is None:
                raise AscforgeError(f"{what}, outside the model's folder; save the data beside the model")
            if not path.is_file():
                raise AscforgeError(f"{what}, which is missing; put that file beside the model")
            file = self._files.get(path) or DataFile(path)
            offset, length = int(entries.get("offset", 0)), int(entries.get("length", most))
        except (OSError, ValueError, RuntimeError) as error:
            raise AscforgeError(
                f"{what}, which cannot be read ({error}); export the model again, with its data in one file"
            ) from None
        if file.size >= LARGE_FILE_BYTES:
            self._files[path] = file
        if min(offset, length) < 0 or (offset + length > file.size and "length" in entries):
            raise AscforgeError(
                f"{what} at bytes {offset} to {offset + length}, but that file has {file.size}; copy it again"
            )
        return file, offset, max(min(length, most, file.size - offset), 0)


def read_tensor(tensor: onnx.TensorProto, model_path: Path | None) -> Array:
    return np.asarray(TensorReader(model_path).open(tensor))


def _beside(model_path: Path, location: str) -> Path | None:
    """The data file, unless its name or a link leads out of the model's folder.

    Download caches link both the model and its data into one store, so the folder that really
    holds the model counts as its folder too.
    """
    relative = Path(os.path.normpath(location))
    if relative.anchor or ".." in relative.parts:
        return None
    folders = (model_path.parent.resolve(), model_path.resolve().parent)
    candidates = [(folder / relative).resolve() for folder in folders]
    path = next(filter(Path.exists, candidates), candidates[0])
    return path if any(map(path.is_relative_to, folders)) else None
