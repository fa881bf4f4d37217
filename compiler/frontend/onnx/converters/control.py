"""Branches and loops. Kernels are launched in one fixed order, so every loop is unrolled."""

from collections.abc import Sequence

import onnx

from ascforge.compiler.frontend.arrange import flip, pick, stack
from ascforge.compiler.frontend.onnx.call import (
    Call,
    Item,
    NotConstantError,
    as_value,
    converts,
    resolve_axes,
)
from ascforge.compiler.frontend.onnx.ordering import needed_nodes, outer_reads, reads
from ascforge.compiler.frontend.onnx.tensors import graph_dtype
from ascforge.ir.dtypes import DType
from ascforge.ir.errors import AscforgeError
from ascforge.ir.limits import check_unrolling
from ascforge.ir.value import Value

_MAX_STEPS = 4096


@converts("If")
def branch(call: Call) -> list[Item]:
    """A known condition picks its branch. Otherwise both run, and their results are selected."""
    condition = call.operand().reshape(()).cast(DType.BOOL)
    if condition.constant is not None:
        return call.run(call.attr("then_branch" if condition.constant else "else_branch"), [])
    first, second = (_try_branch(call, name) for name in ("then_branch", "else_branch"))
    if isinstance(first, AscforgeError) and isinstance(second, AscforgeError):
        raise first
    if isinstance(first, AscforgeError) or isinstance(second, AscforgeError):
        failure = first if isinstance(first, AscforgeError) else second
        raise NotConstantError("cond", condition, f"one branch cannot be compiled ({failure})")
    if [value.type for value in first] != [value.type for value in second]:
        raise NotConstantError("cond", condition, "the branches differ in their results' types")
    return [condition.select(a, b) for a, b in zip(first, second, strict=True)]


def _try_branch(call: Call, name: str) -> list[Value] | AscforgeError:
    try:
        return [as_value(call.builder, x) for x in call.run(call.attr(name), [])]
    except NotConstantError:
        raise
    except AscforgeError as error:
        return error


@converts("Loop")
def loop(call: Call) -> list[Item]:
    body, limit = call.attr("body"), call.known(0).item() if call.has(0) else None
    going = call.known(1).item() if call.has(1) else True
    state = [call.item(index) for index in range(2, len(call.inputs))]
    steps: list[list[Item]] = []
    sure = 0 if limit is None or call.has(1) else limit
    while going and (limit is None or len(steps) < limit):
        counter = call.builder.const(len(steps), DType.I64)
        condition, *results = _trip(call, [counter, call.builder.const(True), *state], len(steps), sure)
        steps.append(results[len(state) :])
        state = results[: len(state)]
        if call.has(1):
            going = _goes_on(as_value(call.builder, condition))
            if limit is not None and len(steps) == 1 and not _may_stop_early(body):
                sure = limit
    if steps:
        return [*state, *(_stacked(call, column) for column in zip(*steps, strict=True))]
    types = [info.type.tensor_type for info in body.output[1 + len(state) :]]
    empty = [(graph_dtype(t.elem_type), (0, *(dim.dim_value for dim in t.shape.dim))) for t in types]
    return [*state, *(call.builder.const(0, dtype).broadcast(shape) for dtype, shape in empty)]


def _may_stop_early(body: onnx.GraphProto) -> bool:
    """Whether the condition depends on the counter or the state. If not, one trip settles it."""
    given = {*outer_reads(body), *(value.name for value in (*body.initializer, *body.input))}
    condition = [value.name for value in body.output[:1]]
    read = {name for node in needed_nodes(body.node, given, condition) for name in reads(node)}
    return not read.union(condition).isdisjoint(value.name for value in (*body.input[:1], *body.input[2:]))


def _trip(call: Call, inputs: Sequence[Item], done: int, sure: int) -> list[Item]:
    """One trip of a loop that takes at least `sure`."""
    left = max(sure - done, 1)
    _check_steps(done + left)
    before = call.builder.node_count
    results = call.run(call.attr("body"), inputs, left)
    if done:  # the first trip also builds what all of them share
        check_unrolling(call.builder.node_count, call.builder.node_count - before, left - 1)
    return results


def _goes_on(condition: Value) -> bool:
    if condition.constant is None:
        raise AscforgeError(
            "the loop ends on a condition that depends on data, so it cannot be unrolled; "
            "give it a fixed number of steps, or export one step and loop outside the model"
        )
    return bool(condition.constant.item())


@converts("Scan")
def scan(call: Call) -> list[Item]:
    if call.opset < 9:
        raise AscforgeError("version 8 of this op is not supported; export at opset 9 or later")
    count = call.attr("num_scan_inputs")
    if not 0 < count <= len(call.inputs):
        raise AscforgeError(f"it scans {count} of {len(call.inputs)} input(s); correct num_scan_inputs")
    operands = call.operands()
    state: list[Item] = list(operands[:-count])
    sources = [
        (flip(x, axis) if backwards else x).move_axis(axis, 0)
        for x, axis, backwards in _with_settings(call, "input", operands[-count:])
    ]
    lengths = sorted({x.shape[0] for x in sources})
    if len(lengths) > 1 or not lengths[0]:
        raise AscforgeError(f"the scanned axes have lengths {lengths}; give them one length above 0")
    steps = []
    for step in range(lengths[0]):
        results = _trip(call, [*state, *(pick(x, 0, step) for x in sources)], step, lengths[0])
        steps.append(results[len(state) :])
        state = results[: len(state)]
    stacks = [_stacked(call, column) for column in zip(*steps, strict=True)]
    return state + [
        (flip(x, 0) if backwards else x).move_axis(0, axis)
        for x, axis, backwards in _with_settings(call, "output", stacks)
    ]


def _with_settings(call: Call, side: str, values: Sequence[Value]) -> list[tuple[Value, int, int]]:
    """Each scanned input or output, with its axis and its direction."""
    axes, directions = (
        call.ints(f"scan_{side}_{name}", [0] * len(values)) for name in ("axes", "directions")
    )
    return [
        (x, resolve_axes([axis], x.rank)[0], direction)
        for x, axis, direction in zip(values, axes, directions, strict=True)
    ]


def _stacked(call: Call, items: Sequence[Item]) -> Value:
    return stack([as_value(call.builder, item) for item in items], 0)


def _check_steps(count: int) -> None:
    if count > _MAX_STEPS:
        raise AscforgeError(
            f"the loop takes over {_MAX_STEPS:,} steps, too many to unroll; "
            "compile a shorter sequence, or export one step and loop outside the model"
        )
