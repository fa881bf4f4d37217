"""One ATen op as its converter sees it, and the table of converters."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from ascforge.compiler.frontend.data_lengths import DataLengths
from ascforge.compiler.frontend.torch.tensors import TensorMeta
from ascforge.compiler.passes.autodiff import backward
from ascforge.ir.builder import Builder
from ascforge.ir.dtypes import DType, Shape, TensorType
from ascforge.ir.sizes import Size
from ascforge.ir.value import Operand, Value

F = TypeVar("F", bound=Callable[..., Any])


@dataclass(frozen=True)
class AtenCall:
    builder: Builder
    op: Any
    metas: Sequence[Any]
    """The arguments, with a `TensorMeta` for each tensor."""
    results: Sequence[TensorMeta | None]
    """Empty for a converter that `selects`."""
    lengths: DataLengths
    bound: int | None
    """The most that torch lets the result's length be, if the data decides it."""

    @property
    def name(self) -> str:
        return str(self.op.overloadpacket.__name__)

    @property
    def type(self) -> TensorType:
        """Of the first result."""
        return next(meta for meta in self.results if meta).type

    @property
    def dtype(self) -> DType:
        return self.type.dtype

    @property
    def shape(self) -> Shape:
        return self.type.shape

    def promoted(self, x: Operand, dtype: DType | None = None) -> Value:
        """A tensor or a number in the result's dtype, or in `dtype`."""
        dtype = dtype or self.dtype
        if isinstance(x, Value):
            return x.cast(dtype)
        if isinstance(x, Size):
            return self.builder.size(x, dtype)
        if isinstance(x, float) and dtype.is_integer and abs(x) < 2**63:
            x = int(x)  # f32 would round it
        return self.builder.const(x, DType.F32 if isinstance(x, float) else DType.I64).cast(dtype)

    def wide(self, x: Operand) -> Value:
        """As `promoted`, but f32 for a 16-bit result, which is then rounded only once."""
        return self.promoted(x, DType.F32 if self.dtype.is_float else self.dtype)


@dataclass(frozen=True)
class AtenConverter:
    function: Callable[..., Any]
    arity: int
    takes_constants: bool = True
    """If not, torch computes the op wherever its operands are known."""
    selects: bool = False
    """Whether the data may decide the results' shapes, which the converter then gives, and not torch."""


CONVERTERS: dict[str, AtenConverter] = {}
WIDE = frozenset(
    """acos asin atan atan2 grid_sampler grid_sampler_2d grid_sampler_3d grid_sampler_2d_backward sort topk
    grid_sampler_3d_backward linalg_vector_norm logsumexp logcumsumexp cross_entropy_loss nll_loss histc
    nll_loss_forward _fft_r2c _fft_c2c _fft_c2r lgamma digamma polygamma erfinv erf_inv i0 bessel_i0 frexp
    nextafter hypot searchsorted _cdist_forward _pdist_forward instance_norm native_batch_norm_backward
    _native_batch_norm_legit _native_batch_norm_legit_functional native_layer_norm_backward
    native_group_norm_backward fake_quantize_per_channel_affine fake_quantize_per_tensor_affine unique_dim
    _unique _unique2 unique_consecutive unique_dim_consecutive
    """.split()  # noqa: SIM905
)
"""Ops that mixed precision leaves in f32, because their steps would overflow or must count exactly."""


def converts(*names: str, takes_constants: bool = True, selects: bool = False) -> Callable[[F], F]:
    """Declares the converter of each op `name`, or of one `name.overload`, of the aten and prims namespaces.

    It takes the call, then as many of the op's arguments as it names, in the schema's order, with a `Value`
    for each tensor. What it returns is cast, and reshaped or broadcast, to the types that torch gives the
    results. It may return None, to leave the call to the op's decomposition.
    """

    def declare(function: F) -> F:
        arity = len(inspect.signature(function).parameters) - 1
        for name in names:
            assert name not in CONVERTERS, name
            CONVERTERS[name] = AtenConverter(function, arity, takes_constants, selects)
        return function

    return declare


def find_by_op(table: dict[str, Any], op: torch._ops.OpOverload) -> Any:
    """Keys are `name` or `name.overload`, with `prims.` before those of that namespace."""
    overload = str(op).removeprefix("aten.")
    return table.get(overload) or table.get(overload.rpartition(".")[0])


def resolve_axis(dim: int, rank: int) -> int:
    """torch has checked the range. It lets a scalar have the axes 0 and -1."""
    return dim % max(rank, 1)


def resolve_dims(dims: int | Sequence[int] | None, rank: int) -> Shape:
    """None and an empty list both stand for every axis."""
    listed = [dims] if isinstance(dims, int) else dims or range(rank)
    return tuple(sorted(dim % rank for dim in listed)) if rank else ()


def pull_back(function: Callable[..., Value], gradient: Value, *operands: Value | TensorType) -> list[Value]:
    """The gradients of `function`, by our own rules, for the backward ops that torch cannot decompose.

    A type stands for an operand in which the function is linear.
    """
    apart = Builder()
    outer = {str(i): x for i, x in enumerate((gradient, *operands))}
    seed, *inputs = (apart.input(name, x.type if isinstance(x, Value) else x) for name, x in outer.items())
    result = function(*inputs)
    shares = backward([result], [seed.reshape(result.shape).cast(result.dtype)], inputs)
    graph = apart.finish({str(i): share for i, share in enumerate(shares)})
    new = {graph.inputs[name]: x for name, x in outer.items() if isinstance(x, Value)}
    for node in graph.nodes:
        if node.op != "input":
            new[node] = gradient.builder.replay(node, [new[operand] for operand in node.inputs])
    return [new[share.node] for share in shares]
