"""Reads and writes files of arrays. A file is known by its contents, and nothing is ever unpickled."""

import io
import json
import math
import operator
import re
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tokenize import TokenError
from typing import IO

import numpy as np

from ascforge.ir.constants import LARGE_FILE_BYTES, Constant, DataFile
from ascforge.ir.dtypes import Array, DType, Shape, format_shape
from ascforge.ir.errors import AscforgeError
from ascforge.ir.files import explained, read_bytes, write_whole
from ascforge.ir.limits import MAX_ELEMENTS

MAX_UNPACKED_BYTES = 8 * 2**30

_MAX_HEADER_BYTES = 10**8
_FORMATS = "an .npz, .safetensors or .npy file, or a folder of .pb or .npy files"
_BF16 = DType.BF16.numpy
_SAFETENSORS_TYPES: dict[str, np.dtype[np.generic]] = {
    "BOOL": np.dtype(np.bool_),
    "BF16": _BF16,
    **{f"F{8 * size}": np.dtype(f"<f{size}") for size in (2, 4, 8)},
    **{f"{kind}{8 * size}": np.dtype(f"<{kind.lower()}{size}") for kind in "IU" for size in (1, 2, 4, 8)},
}
_ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError, ValueError)


@dataclass(frozen=True)
class Arrays:
    """What a file holds. `ordered` says that position identifies an array whose name does not."""

    named: Mapping[str, Array]
    where: str | None = None
    ordered: bool = False


def read_arrays(path: Path, role: str = "input") -> Arrays:
    """In a folder, `role` picks the files: input_0.pb and so on, or output_0.pb."""
    with explained("read this", path):
        if path.is_dir():
            return _read_folder(path, role)
    content = read_bytes(path)
    with _naming(path):
        if content.startswith(np.lib.format.MAGIC_PREFIX):
            return Arrays({path.stem: _read_npy(io.BytesIO(content))}, str(path), ordered=True)
        if content.startswith((b"PK\x03\x04", b"PK\x05\x06")) and content[8:9] != b"{":
            named = _read_npz(content)
            return Arrays(named, str(path), list(named) == [f"arr_{i}" for i in range(len(named))])
        if path.suffix.lower() == ".pb":
            name, array = _read_tensor_proto(content)
            return Arrays({name or path.stem: array}, str(path), ordered=True)
        if _is_safetensors(content, path):
            return Arrays(_read_safetensors(content), str(path))
        raise AscforgeError(f"this is not a file of arrays; give {_FORMATS}")


def open_weights(path: Path) -> Mapping[str, Constant]:
    """As `read_arrays`, but the tensors of a large .safetensors file stay on disk."""
    with explained("read this file", path):
        if path.is_file() and path.stat().st_size >= LARGE_FILE_BYTES:
            with path.open("rb") as file:
                if _is_safetensors(file.peek(9), path):
                    data = DataFile(path)
                    with _naming(path):
                        index = _safetensors_index(file, data.size)
                    return {name: data.array(*place) for name, place in index.items()}
    return read_arrays(path, "weight").named


def write_arrays(path: Path, arrays: Mapping[str, Array]) -> None:
    """As .npz, unless the suffix asks for .safetensors or .npy. The same arrays give the same bytes."""
    writers = {".safetensors": _safetensors_bytes, ".npy": _single_npy_bytes}
    write_whole(path, writers.get(path.suffix.lower(), _npz_bytes)(arrays))


def native(array: Array) -> Array:
    """Row-major, in this machine's byte order. NumPy's files store bfloat16 as two raw bytes."""
    if array.dtype == np.dtype("V2"):
        array = array.view(_BF16)
    if not array.dtype.isnative:
        array = array.astype(array.dtype.newbyteorder("="))
    return np.asarray(array, order="C")


@contextmanager
def _naming(path: Path) -> Iterator[None]:
    try:
        yield
    except AscforgeError as error:
        raise AscforgeError(error.message, str(path)) from None


def _is_safetensors(start: bytes, path: Path) -> bool:
    return (
        start[8:9] == b"{"
        and not start.startswith(np.lib.format.MAGIC_PREFIX)
        and path.suffix.lower() != ".pb"
    )


def _read_folder(folder: Path, role: str) -> Arrays:
    visible = (path for path in folder.iterdir() if not path.name.startswith("._"))  # macOS's metadata
    files = sorted(path for path in visible if path.suffix.lower() in (".pb", ".npy"))
    numbered = {int(m[1]): path for path in files if (m := re.fullmatch(rf"{role}_([0-9]+)", path.stem))}
    by_name = [path for path in files if path.suffix.lower() == ".npy"]
    if not numbered and not by_name:
        raise AscforgeError(f"this folder has no {role}_0.pb and no .npy file; give {_FORMATS}", str(folder))
    paths = [numbered[number] for number in sorted(numbered)] or by_name
    named: dict[str, Array] = {}
    for path in paths:
        if len(arrays := read_arrays(path).named) != 1:
            raise AscforgeError(f"this file holds {len(arrays)} arrays; save one to a file", str(path))
        ((name, array),) = arrays.items()
        named[path.stem if name in named else name] = array
    return Arrays(named, str(folder), ordered=sorted(numbered) == list(range(len(paths))))


def _read_npy(file: IO[bytes]) -> Array:
    """Reads the data before making the array, so that a false header cannot claim the memory."""
    try:
        old = np.lib.format.read_magic(file) == (1, 0)
        read_header = np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0
        shape, fortran, dtype = read_header(file)
    except (ValueError, SyntaxError, TypeError, TokenError) as error:
        raise AscforgeError("an array's header is damaged; save the file again") from error
    if dtype.kind not in "biuf" and dtype != np.dtype("V2"):
        kind = "pickled objects, which are never loaded" if dtype.hasobject else f"{dtype} values"
        raise AscforgeError(f"an array holds {kind}; save each tensor as a plain array of numbers")
    if min(shape, default=0) < 0 or math.prod(filter(None, shape)) > MAX_ELEMENTS:
        raise AscforgeError(f"an array is {format_shape(shape)}; the limit is {MAX_ELEMENTS:,} elements")
    size = math.prod(shape) * dtype.itemsize
    if len(data := file.read(size)) < size:
        raise AscforgeError(f"an array has {len(data):,} of its {size:,} bytes; copy the file again")
    return native(np.frombuffer(data, dtype).reshape(shape, order="F" if fortran else "C"))


def _read_npz(content: bytes) -> dict[str, Array]:
    arrays = {}
    try:
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            unpacked = sum(member.file_size for member in archive.infolist())
            if unpacked > max(MAX_UNPACKED_BYTES, len(content)):
                raise AscforgeError(
                    f"this archive unpacks to {unpacked / 2**30:,.1f} GiB, over the limit of "
                    f"{MAX_UNPACKED_BYTES >> 30} GiB; save smaller arrays, or save them uncompressed"
                )
            for member in archive.infolist():
                if member.filename.endswith(".npy") and not member.filename.startswith("__MACOSX/"):
                    with archive.open(member) as file:
                        arrays[member.filename.removesuffix(".npy")] = _read_npy(file)
            if archive.infolist() and not arrays:
                raise AscforgeError(f"this archive holds no NumPy arrays; give {_FORMATS}")
    except _ZIP_ERRORS as error:
        raise AscforgeError(f"this is not a complete .npz file ({error}); save or copy it again") from error
    return arrays


def _read_safetensors(content: bytes) -> dict[str, Array]:
    return {
        name: np.frombuffer(content, dtype, math.prod(shape), offset).reshape(shape)
        for name, (offset, dtype, shape) in _safetensors_index(io.BytesIO(content), len(content)).items()
    }


def _safetensors_index(file: IO[bytes], size: int) -> dict[str, tuple[int, np.dtype[np.generic], Shape]]:
    """Each tensor's offset, dtype and shape. The safetensors package does not give offsets."""
    start, index = 8 + int.from_bytes(file.read(8), "little"), {}
    try:
        if start > min(size, _MAX_HEADER_BYTES):
            raise ValueError(f"its header would take {start:,} bytes")
        entries = json.loads(file.read(start - 8))
        for name in sorted(entries.keys() - {"__metadata__"}):
            kind, shape, (first, end) = (entries[name][key] for key in ("dtype", "shape", "data_offsets"))
            if kind not in _SAFETENSORS_TYPES:
                raise AscforgeError(f"{name!r} is {kind}, which is not supported; save it as F32")
            dtype = _SAFETENSORS_TYPES[kind]
            np.broadcast_to(np.empty((), dtype), shape)  # raises for what is not a shape
            nbytes = math.prod(shape) * dtype.itemsize
            if operator.index(first) < 0 or end != first + nbytes or start + end > size:
                raise ValueError(f"it lacks the data of {name!r}")
            index[name] = start + first, dtype, tuple(shape)
    except (ValueError, LookupError, TypeError, RecursionError) as error:
        raise AscforgeError(f"this is not a complete .safetensors file ({error}); copy it again") from error
    return index


def _read_tensor_proto(content: bytes) -> tuple[str, Array]:
    import onnx

    try:
        tensor = onnx.load_tensor_from_string(content)
        if tensor.data_location != onnx.TensorProto.EXTERNAL:
            return str(tensor.name), native(onnx.numpy_helper.to_array(tensor))
    except Exception as error:  # each protobuf implementation has errors of its own
        raise AscforgeError("this is not a complete ONNX tensor; save or copy it again") from error
    raise AscforgeError("this tensor keeps its data in another file; save it with its data inside")


def _npy_bytes(array: Array) -> bytes:
    file = io.BytesIO()
    np.save(file, array, allow_pickle=False)
    return file.getvalue()


def _single_npy_bytes(arrays: Mapping[str, Array]) -> bytes:
    if len(arrays) != 1:
        raise AscforgeError(f"an .npy file holds one array but there are {len(arrays)}; write an .npz file")
    return _npy_bytes(*arrays.values())


def _npz_bytes(arrays: Mapping[str, Array]) -> bytes:
    """`np.savez` stamps the time, and mistakes an array named "file" for its own argument."""
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        for name, array in arrays.items():
            if "\0" in name:
                raise AscforgeError(f"an .npz file cannot hold the name {name!r}; write a .safetensors file")
            archive.writestr(zipfile.ZipInfo(f"{name}.npy"), _npy_bytes(array))
    return content.getvalue()


def _safetensors_bytes(arrays: Mapping[str, Array]) -> bytes:
    import safetensors.numpy

    if "__metadata__" in arrays:
        raise AscforgeError("a .safetensors file cannot hold the name '__metadata__'; write an .npz file")
    return safetensors.numpy.save({name: native(array) for name, array in arrays.items()})
