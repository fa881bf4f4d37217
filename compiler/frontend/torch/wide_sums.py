"""Makes eager PyTorch a fair oracle for sums at indices, which on the CPU it rounds after every term."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

_SUMS = frozenset(
    """index_put _index_put_impl index_add put scatter_add scatter_reduce embedding_dense_backward
    max_pool2d_with_indices_backward max_pool3d_with_indices_backward adaptive_max_pool2d_backward
    adaptive_max_pool3d_backward avg_pool2d_backward avg_pool3d_backward _adaptive_avg_pool2d_backward
    _adaptive_avg_pool3d_backward unfold_backward col2im
    """.split()  # noqa: SIM905
)


def _is_narrow(x: object) -> bool:
    return isinstance(x, torch.Tensor) and x.dtype in (torch.float16, torch.bfloat16)


class WideSums(TorchDispatchMode):  # type: ignore[misc]
    """While it is entered, those ops add their 16-bit terms in f32 and round once, as the kernels do."""

    supports_higher_order_operators = True

    def __torch_dispatch__(
        self, op: Any, types: object, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        name, kwargs = op.__name__.partition(".")[0], kwargs or {}
        if name.removesuffix("_") not in _SUMS or not _is_narrow(args[0]) or "out" in kwargs:
            return op(*args, **kwargs)
        total = op(*pytree.tree_map(lambda x: x.float() if _is_narrow(x) else x, args), **kwargs)
        return args[0].copy_(total) if name.endswith("_") else total.to(args[0].dtype)
