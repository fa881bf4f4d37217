"""Size limits, far above real use, that turn a hostile or mistyped model into a quick refusal."""

from ascforge.ir.dtypes import TensorType
from ascforge.ir.errors import AscforgeError

MAX_ELEMENTS = 2**32
MAX_NODES = 1_000_000
MAX_RANK = 16


def check_size(type: TensorType, what: str) -> None:
    if any(extent < 0 for extent in type.shape):
        raise AscforgeError(f"{what} would be {type}, but no axis can be negative; check the input shapes")
    if type.rank > MAX_RANK:
        raise AscforgeError(f"{what} has {type.rank} axes, over the limit of {MAX_RANK}; merge some of them")
    if max((type.size, *type.shape)) > MAX_ELEMENTS:
        raise AscforgeError(
            f"{what} is {type}, over the limit of {MAX_ELEMENTS:,} elements; compile a smaller batch"
        )


def check_node_count(count: int) -> None:
    if count > MAX_NODES:
        raise AscforgeError(f"the graph has over {MAX_NODES:,} nodes; split the model, or unroll less")
