"""What the importer holds for each tensor of an ATen graph."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree as pytree

from ascforge.compiler.frontend.torch.symbols import NoFormulaError, Symbols, size_of
from ascforge.compiler.frontend.tracer.dtypes import as_array, as_dtype, to_torch
from ascforge.ir.builder import Builder
from ascforge.ir.dtypes import GRAPH_DTYPES, DType, Shape, TensorType, dense_strides
from ascforge.ir.errors import AscforgeError
from ascforge.ir.limits import MAX_ELEMENTS
from ascforge.ir.sizes import Size
from ascforge.ir.value import Value

TORCH_DTYPES = {dtype: getattr(torch, dtype.numpy.name) for dtype in GRAPH_DTYPES}
COMPLEX_DTYPES = {DType.F32: torch.complex64, DType.F16: torch.complex32}
"""By the dtype of their parts."""


@dataclass(frozen=True)
class TensorMeta:
    """A tensor without its elements. Only `as_strided` and its like care for the strides and the offset."""

    dtype: torch.dtype
    shape: Shape
    strides: Shape
    offset: int = 0

    @staticmethod
    def of(tensor: torch.Tensor, symbols: Mapping[Any, int] = {}) -> "TensorMeta":
        if tensor.layout is not torch.strided:
            raise AscforgeError(f"{tensor.layout} tensors are not supported; call .to_dense() first")
        shape, strides = (tuple(size_of(n, symbols) for n in x) for x in (tensor.shape, tensor.stride()))
        return TensorMeta(tensor.dtype, shape, strides, size_of(tensor.storage_offset(), symbols))

    @staticmethod
    def dense(type: TensorType) -> "TensorMeta":
        return TensorMeta(TORCH_DTYPES[type.dtype], type.shape, dense_strides(type.shape))

    @property
    def type(self) -> TensorType:
        return TensorType(graph_dtype(self.dtype), self.shape)

    def empty(self, size: Callable[[int], Any] = int) -> torch.Tensor:
        return torch.empty_strided([*map(size, self.shape)], [*map(size, self.strides)], dtype=self.dtype)


@dataclass(frozen=True, eq=False)
class AtenTensor:
    meta: TensorMeta
    data: "Value | torch.Tensor"
    """A known tensor stays in torch until an op of ours reads it, so it may have any of torch's dtypes.

    A complex value has a last axis more, of its real and imaginary parts."""
    name: str | None = None
    """A weight's."""
    is_number: bool = False
    """Whether torch takes it for a Python number, which `item()` gave."""

    @staticmethod
    def of(data: "Value | torch.Tensor", name: str | None = None) -> "AtenTensor":
        meta = TensorMeta.dense(data.type) if isinstance(data, Value) else TensorMeta.of(data)
        return AtenTensor(meta, data, name)

    @staticmethod
    def of_pairs(pairs: Value) -> "AtenTensor":
        shape = pairs.shape[:-1]
        return AtenTensor(TensorMeta(COMPLEX_DTYPES[pairs.dtype], shape, dense_strides(shape)), pairs)

    @property
    def is_known(self) -> bool:
        return not isinstance(self.data, Value) or self.data.is_constant

    def known(self) -> torch.Tensor:
        if not isinstance(self.data, Value):
            return self.data
        tensor = to_torch(np.array(self.data.node.data))
        return from_pairs(tensor) if self.meta.dtype.is_complex else tensor

    def value(self, builder: Builder) -> Value:
        """A known tensor of a dtype that no chip has, such as a float64 scale, takes the nearest one."""
        if isinstance(self.data, Value):
            return self.data
        tensor = as_pairs(self.data)
        if tensor.dtype not in TORCH_DTYPES.values():
            tensor = tensor.float() if tensor.is_floating_point() else tensor.long()
        value = builder.const(as_array(tensor.resolve_neg()))
        return builder.label(value, self.name) if self.name else value


def graph_dtype(dtype: torch.dtype) -> DType:
    if dtype not in TORCH_DTYPES.values():
        names = ", ".join(known.numpy.name for known in GRAPH_DTYPES)
        raise AscforgeError(f"{str(dtype).removeprefix('torch.')} is not supported; use one of {names}")
    return as_dtype(dtype)


def as_pairs(x: torch.Tensor) -> torch.Tensor:
    """How a complex tensor enters and leaves a compiled model."""
    return torch.view_as_real(x.resolve_conj()) if x.is_complex() else x


def from_pairs(pairs: torch.Tensor) -> torch.Tensor:
    """Unlike `view_as_complex`, it takes any strides, such as those that NumPy gives an empty array."""
    return torch.complex(*pairs.unbind(-1))


def tensors_in(tree: Any) -> list[AtenTensor]:
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, AtenTensor)]


def map_tensors(function: Any, tree: Any) -> Any:
    return pytree.tree_map_only(AtenTensor, function, tree)


def metas_of(tree: Any) -> Any:
    return map_tensors(lambda x: x.meta, tree)


def traced_sizes(
    placeholders: Sequence[torch.fx.Node], arguments: Sequence[Any]
) -> Iterator[tuple[Any, Any]]:
    """Each size of the arguments, as torch traced it and as it is given."""
    for node, given in zip(placeholders, arguments, strict=True):
        traced = node.meta.get("val")
        if isinstance(traced, torch.Tensor) and isinstance(given, TensorMeta):
            yield from zip(traced.shape, given.shape, strict=False)
        elif isinstance(given, int | Size):
            yield traced, given


def traced_results(node: torch.fx.Node, symbols: Symbols) -> Any:
    """The metas that torch recorded, unless they have other symbols in them."""
    traced = node.meta.get("val")
    leaves = [leaf for leaf in pytree.tree_leaves(traced) if leaf is not None]
    if not leaves or not all(isinstance(x, torch.Tensor) for x in leaves):
        return None
    try:
        return pytree.tree_map_only(torch.Tensor, lambda x: TensorMeta.of(x, symbols), traced)
    except NoFormulaError:
        return None


def traced_bound(node: torch.fx.Node) -> int | None:
    """Of the length that the data decides at this node. `torch._check` can state one."""
    traced, symbols = node.meta.get("val"), list(node.meta.get("unbacked_bindings") or ())
    if not (symbols and torch.is_tensor(traced)):
        return None
    most = traced.fake_mode.shape_env.bound_sympy(symbols[0]).upper
    return int(most) if most < MAX_ELEMENTS else None
