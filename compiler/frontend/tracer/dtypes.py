"""PyPTO's names for element types and modes, and the ways in which users give a type or arrays."""

import enum
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ascforge.ir.dtypes import GRAPH_DTYPES, Array, DType
from ascforge.ir.errors import AscforgeError


class ArgumentError(AscforgeError, TypeError):
    """An argument of the wrong kind, which callers may catch as Python's own error too."""


class DataType:
    DT_FP32 = DType.F32
    DT_FP16 = DType.F16
    DT_BF16 = DType.BF16
    DT_INT64 = DType.I64
    DT_INT32 = DType.I32
    DT_INT16 = DType.I16
    DT_INT8 = DType.I8
    DT_UINT32 = DType.U32
    DT_UINT16 = DType.U16
    DT_UINT8 = DType.U8
    DT_BOOL = DType.BOOL


class TileOpFormat(enum.Enum):
    TILEOP_ND = 0
    TILEOP_NZ = 1


class CastMode(enum.Enum):
    CAST_NONE = 0
    CAST_RINT = 1
    CAST_ROUND = 2
    CAST_FLOOR = 3
    CAST_CEIL = 4
    CAST_TRUNC = 5
    CAST_ODD = 6


class SaturationMode(enum.Enum):
    ON = 0
    OFF = 1


class PrecisionType(enum.Enum):
    INTRINSIC = 0
    HIGH_PRECISION = 1


class ReLuType(enum.Enum):
    NO_RELU = 0
    RELU = 1


class RunMode(enum.IntEnum):
    NPU = 0
    SIM = 1


class TopKAlgo(enum.Enum):
    MERGE_SORT = 0
    RADIX_SELECT = 1


class CachePolicy(enum.Enum):
    NONE_CACHEABLE = 0
    PREFETCH = 1


OTHER_ENUMS = {
    name: enum.Enum(name, members, start=0)
    for name, members in {
        "AtomicRMWMode": "ADD",
        "AtomicType": "SET ADD",
        "CompStage": "ALL_COMPLETE TENSOR_GRAPH TILE_GRAPH EXECUTE_GRAPH CODEGEN_INSTRUCTION CODEGEN_BINARY",
        "LogBaseType": "LOG_E LOG_2 LOG_10",
        "OpType": "EQ NE LT LE GT GE",
        "OutType": "BOOL BIT",
        "PassConfigKey": "KEY_DUMP_GRAPH",
        "ReduceMode": "ATOMIC_ADD",
        "ScatterMode": "NONE ADD MULTIPLY",
        "TransMode": "CAST_NONE CAST_RINT CAST_ROUND",
    }.items()
}
"""Those that programs name, but that no op here tells apart."""


@dataclass(frozen=True)
class Axis:
    """An axis whose length comes from the argument."""

    dynamic: bool
    name: str | None = None

    def __repr__(self) -> str:
        return self.name or ("DYNAMIC" if self.dynamic else "STATIC")


DYNAMIC = Axis(dynamic=True)
STATIC = Axis(dynamic=False)


@dataclass(frozen=True)
class Element:
    """A scalar with a type of its own."""

    dtype: DType
    value: float


_BY_NAME = {name: dtype for dtype in GRAPH_DTYPES for name in (dtype.short, dtype.numpy.name)}


def as_dtype(dtype: Any) -> DType:
    """Ours, NumPy's or torch's, or a name such as "f16"."""
    if isinstance(dtype, DType):
        return dtype
    name = str(getattr(dtype, "__name__", dtype)).removeprefix("torch.")
    if name not in _BY_NAME:
        known = ", ".join(name for name in vars(DataType) if name.startswith("DT_"))
        raise AscforgeError(f"the dtype {name} is not supported; use one of {known}")
    return _BY_NAME[name]


def is_torch(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def as_array(value: Any) -> Array:
    """In the machine's byte order. It shares memory with `value` where it can."""
    if is_torch(value):
        torch = sys.modules["torch"]
        if value.device.type != "cpu":
            raise AscforgeError(f"a tensor is on {value.device}, but kernels run on this CPU; call .cpu()")
        if value.dtype is torch.bfloat16:  # which torch does not hand to NumPy
            return as_array(value.detach().view(torch.int16)).view(DType.BF16.numpy)
        value = value.detach().numpy()
    try:
        array = np.asarray(value)
    except ValueError:
        raise AscforgeError("the nested lists differ in length; give a rectangular array") from None
    if array.dtype.kind in "OUSc":
        raise AscforgeError(f"a {type(value).__name__} value is not a tensor; give real numbers")
    return array.astype(array.dtype.newbyteorder("="), copy=False) if not array.dtype.isnative else array


def default_dtype(array: Array) -> DType:
    """NumPy's default float is float64, which no chip has."""
    return DType.F32 if array.dtype == np.float64 else DType.of(array.dtype)


def converted(array: Array, dtype: DType) -> Array:
    """A copy. Floats are rounded, but a value that an integer type cannot hold is refused."""
    with np.errstate(all="ignore"):
        result = array.astype(dtype.numpy, order="C")
    if dtype.is_integer and (lost := array[result != array]).size:
        low, high = dtype.extremes
        raise AscforgeError(f"{lost[0]} is not a value of {dtype}; give integers from {low} to {high}")
    return result


def to_torch(array: Array) -> Any:
    torch = sys.modules["torch"]
    if array.dtype == DType.BF16.numpy:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def map_tree(function: Callable[[str, Any], Any], tree: Any, name: str = "") -> Any:
    """The same tuples, lists and dicts, of `function(name, leaf)`. Each level adds its key: `weights.0`."""

    def child(key: object, item: Any) -> Any:
        return map_tree(function, item, f"{name}.{key}" if name else str(key))

    if isinstance(tree, dict):
        return {key: child(key, item) for key, item in tree.items()}
    if isinstance(tree, tuple) and hasattr(tree, "_fields"):
        return type(tree)(*map(child, tree._fields, tree))
    if isinstance(tree, tuple | list):
        return (tuple if isinstance(tree, tuple) else list)(child(*pair) for pair in enumerate(tree))
    return function(name, tree)


def leaves(tree: Any) -> list[Any]:
    found: list[Any] = []
    map_tree(lambda _, leaf: found.append(leaf), tree)
    return found
