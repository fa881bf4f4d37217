"""The nodes of an ATen graph that are no ATen ops: torch's control flow, and Python's own arithmetic."""

import math
import operator
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from torch.utils import _pytree as pytree

from ascforge.compiler.frontend.loops import LoopBuilder, rolled_if_possible
from ascforge.compiler.frontend.size_arithmetic import sizes_in
from ascforge.compiler.frontend.torch.tensors import TORCH_DTYPES, AtenTensor, tensors_in
from ascforge.ir.dtypes import DType
from ascforge.ir.errors import AscforgeError
from ascforge.ir.limits import check_node_count
from ascforge.ir.sizes import Size, is_fixed, larger, smaller
from ascforge.ir.value import Value

if TYPE_CHECKING:
    from ascforge.compiler.frontend.torch.importer import AtenImporter

aten = torch.ops.aten

_ON_TENSORS = {
    math.ceil: lambda x: x.ceil().long(),
    math.floor: lambda x: x.floor().long(),
    math.trunc: lambda x: x.long(),
    torch.sym_float: lambda x: x.float(),
    torch.sym_int: lambda x: x.long(),
    torch.sym_ite: torch.where,
    torch.sym_max: lambda a, b: torch.where(a > b, a, b),
    torch.sym_min: lambda a, b: torch.where(a < b, a, b),
    torch.sym_not: torch.logical_not,
    torch._sym_sqrt: torch.sqrt,
}
"""For numbers that are known only at run time. Python's operators work on tensors as they are."""
_ON_SIZES: dict[Any, Any] = {
    **{
        op: op
        for op in (operator.add, operator.floordiv, operator.mod, operator.mul, operator.neg, operator.sub)
    },
    torch.sym_max: larger,
    torch.sym_min: smaller,
    torch.sym_sum: sum,
}


def apply(importer: "AtenImporter", op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if isinstance(op, torch._ops.HigherOrderOperator):
        if op.name() in _CONTROL_FLOW:
            return _CONTROL_FLOW[op.name()](importer, *args, **kwargs)
    elif op is operator.getitem or (is_fixed(args) and not tensors_in(args)):
        return op(*args, **kwargs)
    elif op in _ON_SIZES and all(isinstance(x, int | Size) for x in pytree.tree_leaves(args)):
        return _ON_SIZES[op](*args)
    elif op in _ON_TENSORS or op.__module__ == "_operator":
        sizes = (importer.builder.const(x) if isinstance(x, Size) else x for x in args)
        operands = [AtenTensor.of(x) if isinstance(x, Value) else x for x in sizes]
        return as_number(importer.inline(_ON_TENSORS.get(op, op), *operands).value(importer.builder))
    raise AscforgeError(f"{op.__name__} is not supported; write it with plain torch ops")


def as_number(scalar: Value) -> Any:
    """A whole number that follows from the sizes is a size again, and can go into a shape."""
    sizes = None if scalar.dtype.is_float else sizes_in(scalar)
    if sizes is None or (scalar.dtype is DType.BOOL and not is_fixed(sizes.item())):
        return replace(AtenTensor.of(scalar), is_number=True)
    return bool(sizes.item()) if scalar.dtype is DType.BOOL else sizes.item()


def _truth(condition: Any) -> bool | None:
    if not isinstance(condition, AtenTensor):
        return bool(condition)
    return bool(condition.known()) if condition.is_known else None


def _cond(importer: "AtenImporter", condition: Any, if_true: Any, if_false: Any, operands: Any) -> Any:
    """A condition that is known only at run time runs both branches."""
    if (truth := _truth(condition)) is not None:
        return importer.run(if_true if truth else if_false, operands)
    chosen = []
    for a, b in zip(importer.run(if_true, operands), importer.run(if_false, operands), strict=True):
        if a.meta.shape != b.meta.shape:
            shapes = f"{list(a.meta.shape)} and {list(b.meta.shape)}"
            raise AscforgeError(f"its branches give the shapes {shapes}; pad them to one shape")
        chosen.append(importer.inline(_choose, condition, a, b))
    return chosen


def _choose(condition: torch.Tensor, a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return torch.where(condition.reshape(()).bool(), a, b)


def _while_loop(importer: "AtenImporter", test: Any, body: Any, carried: Any, others: Any) -> Any:
    turns = 0
    while truth := _truth(importer.run(test, [*carried, *others])):
        check_node_count(turns := turns + 1)
        carried = importer.run(body, [*carried, *others])
    if truth is None:
        raise AscforgeError("its condition depends on the data; loop a fixed number of times")
    return carried


def _scan(importer: "AtenImporter", body: Any, carried: Any, sequences: Any, others: Any) -> Any:
    given = importer, body, carried, sequences, others
    return rolled_if_possible(importer.builder, lambda: _roll_scan(*given), lambda: _unroll_scan(*given))


def _roll_scan(importer: "AtenImporter", body: Any, carried: Any, sequences: Any, others: Any) -> Any:
    loop = LoopBuilder(importer.builder)
    trip = loop.serial(sequences[0].meta.shape[0])

    def values(tensors: Any) -> list[Value]:
        if not all(isinstance(x, AtenTensor) and x.meta.dtype in TORCH_DTYPES.values() for x in tensors):
            raise AscforgeError("it hands on something other than tensors that a kernel can hold")
        return [x.value(importer.builder) for x in tensors]

    def step(state: list[Value]) -> list[Value]:
        rows = [loop.pick(x, trip) for x in values(sequences)]
        with importer.lengths.in_rolled_loop():
            return values(importer.run(body, [*map(AtenTensor.of, (*state, *rows)), *others]))

    return list(map(AtenTensor.of, loop.scan(values(carried), step, lambda _: trip)))


def _unroll_scan(importer: "AtenImporter", body: Any, carried: Any, sequences: Any, others: Any) -> Any:
    steps = []
    for rows in zip(*(importer.apply(aten.unbind.int, [x]) for x in sequences), strict=True):
        results = importer.run(body, [*carried, *rows, *others])
        carried = results[: len(carried)]
        steps.append(results[len(carried) :])
    stacked = [importer.apply(aten.stack.default, [list(column)]) for column in zip(*steps, strict=True)]
    return [*carried, *stacked]


def _with_effects(importer: "AtenImporter", token: None, op: Any, *args: Any, **kwargs: Any) -> Any:
    """An op without results only prints or checks, which kernels do not."""
    results: Any = importer.apply(op, args, kwargs) if op._schema.returns else None
    return [token, *results] if len(op._schema.returns) > 1 else [token, results]


def _without_autocast(importer: "AtenImporter", *args: Any) -> Any:
    _device, _dtype, is_enabled, _caches, body, *operands = args
    if is_enabled:
        raise AscforgeError("torch cannot trace the casts of this autocast region; use amp= instead")
    return importer.run(body, operands)


_CONTROL_FLOW: dict[str, Any] = {
    "cond": _cond,
    "invoke_subgraph": lambda importer, body, _, *operands: importer.run(body, operands),
    "map_impl": lambda importer, body, sequences, others: _scan(importer, body, [], sequences, others),
    "scan": _scan,
    "while_loop": _while_loop,
    "with_effects": _with_effects,
    "wrap_with_autocast": _without_autocast,
    "wrap_with_set_grad_enabled": lambda importer, _, body, *operands: importer.run(body, operands),
}
