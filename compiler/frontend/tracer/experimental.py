"""`pypto.experimental`: the steps of paged and flash attention."""

from typing import Any

from ascforge.compiler.frontend.tracer.linear import matmul
from ascforge.compiler.frontend.tracer.operation import TensorLike, apply, as_tensor, operation
from ascforge.compiler.frontend.tracer.scalar import as_int
from ascforge.compiler.frontend.tracer.tensor import Tensor
from ascforge.ir.dtypes import DType
from ascforge.ir.errors import AscforgeError
from ascforge.ir.value import Value


@operation
def gather_in_ub(
    param: TensorLike, indices: TensorLike, block_table: TensorLike, block_size: int, axis: int
) -> Tensor:
    """The rows of a paged cache for some tokens. `indices` and `block_table` have one row each."""
    cache, size = as_tensor(param), as_int(block_size, "block_size")
    if cache.dim != 2 or as_int(axis, "axis") not in (0, -2) or size < 1:
        raise AscforgeError(
            f"axis {axis} of {cache._contents.type} in blocks of {size} is not supported; "
            "pass a matrix, axis -2 and a positive size"
        )

    def build(rows: Value, tokens: Value, table: Value) -> Value:
        tokens = tokens.reshape([-1])
        pages = table.reshape([-1]).op("gather", tokens.op("floor_div", size), axis=0).cast(tokens.dtype)
        return rows.op("gather", pages * size + tokens.op("remainder", size), axis=0)

    return apply(build, cache, as_tensor(indices), as_tensor(block_table), tiled=False)


@operation
def gather_in_l1(
    src: TensorLike,
    indices: TensorLike,
    block_table: TensorLike,
    block_size: int,
    size: int,
    is_b_matrix: bool,
    is_trans: bool,
) -> Tensor:
    """The first `size` elements of those rows. The two flags only say how a matmul will read them."""
    return gather_in_ub(as_tensor(src)[:, :size], indices, block_table, block_size, -2)


@operation
def transposed_batchmatmul(tensor_a: TensorLike, tensor_b: TensorLike, out_dtype: Any) -> Tensor:
    """[M, B, K] times [B, K, N], as [M, B, N]."""
    result: Tensor = matmul(as_tensor(tensor_a).transpose(0, 1), tensor_b, out_dtype).transpose(0, 1)
    return result


@operation
def online_softmax(scores: TensorLike, scale: float) -> tuple[Tensor, Tensor, Tensor]:
    """Along axis 0: the bf16 exponentials less their maximum, that maximum, and their sum."""
    scaled = as_tensor(scores) * scale
    top = scaled.amax(0, True)
    terms = (scaled - top).exp()
    return terms.cast(DType.BF16), top, terms.sum(0, True)


@operation
def online_softmax_update(
    previous_max: Tensor,
    previous_sum: Tensor,
    previous_output: Tensor,
    current_max: Tensor,
    current_sum: Tensor,
    current_output: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:
    """The maximum, the sum and the output, not yet divided by the sum, of two blocks together."""
    top = previous_max.maximum(current_max)
    old, new = (previous_max - top).exp(), (current_max - top).exp()
    return top, previous_sum * old + current_sum * new, previous_output * old + current_output * new
