"""Branches and loops. A loop is unrolled if its body needs to know which trip it is on."""

from collections.abc import Sequence

import onnx

from ascforge.compiler.frontend.arrange import pick, stack
from ascforge.compiler.frontend.loops import LoopBuilder, rolled_if_possible
from ascforge.compiler.frontend.onnx.call import (
    Call,
    Item,
    NotConstantError,
    as_value,
    converts,
    resolve_axes,
)
from ascforge.compiler.frontend.onnx.ordering import needed_in_subgraph, reads
from ascforge.compiler.frontend.onnx.tensors import graph_dtype
from ascforge.compiler.frontend.size_arithmetic import sizes_in
from ascforge.ir import ops
from ascforge.ir.dtypes import DType
from ascforge.ir.errors import AscforgeError
from ascforge.ir.graph import upstream
from ascforge.ir.limits import check_unrolling
from ascforge.ir.sizes import larger
from ascforge.ir.value import Value

_MAX_STEPS = 4096
_Scanned = tuple[Value, int, int]
"""An input or an output of a Scan, with its axis and its direction."""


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
    return rolled_if_possible(call.builder, lambda: _roll_loop(call), lambda: _unroll_loop(call))


def _roll_loop(call: Call) -> list[Value]:
    if not call.has(0):
        raise AscforgeError("only its condition ends it")
    nest, builder = LoopBuilder(call.builder), call.builder
    limit = call.operand(0)
    count = nest.lookup(limit, (0,) * limit.rank) if sizes_in(limit) is None else call.sizes(0)[0]
    trip = nest.serial(larger(count, 0) if not call.has(1) or call.known(1).item() else 0)

    def body(state: list[Value]) -> list[Value]:
        condition, *results = _symbolic_trip(
            call, [builder.size(trip, DType.I64), builder.const(True), *state]
        )
        going = condition.constant
        if call.has(1) and (going is None or not going.item()):
            raise AscforgeError("its condition may end it early")
        return results

    return nest.scan([call.operand(index) for index in range(2, len(call.inputs))], body, lambda _: trip)


def _symbolic_trip(call: Call, inputs: Sequence[Value]) -> list[Value]:
    try:
        with call.lengths.in_rolled_loop():
            results = [as_value(call.builder, item) for item in call.run(call.attr("body"), inputs)]
    except NotConstantError:
        raise AscforgeError("its body needs a value that is known only on each trip") from None
    nodes = upstream(value.node for value in results)
    if any(node.origin.op == "If" for node in nodes) and any(map(ops.indices_of, nodes)):
        raise AscforgeError("a branch may guard one of its indices")
    return results


def _unroll_loop(call: Call) -> list[Item]:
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
    condition = [value.name for value in body.output[:1]]
    read = {name for node in needed_in_subgraph(body, condition) for name in reads(node)}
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
    first, sources = operands[:-count], _with_settings(call, "input", operands[-count:])
    lengths = list(dict.fromkeys(x.shape[axis] for x, axis, _ in sources))
    if len(lengths) > 1 or not lengths[0]:
        raise AscforgeError(f"the scanned axes have lengths {sorted(lengths)}; give them one length above 0")
    results = rolled_if_possible(
        call.builder,
        lambda: _roll_scan(call, first, sources, lengths[0]),
        lambda: _unroll_scan(call, [*first], sources, lengths[0]),
    )
    stacks = _with_settings(call, "output", [as_value(call.builder, x) for x in results[len(first) :]])
    return [*results[: len(first)], *(x.move_axis(0, axis) for x, axis, _ in stacks)]


def _roll_scan(call: Call, first: Sequence[Value], sources: Sequence[_Scanned], length: int) -> list[Value]:
    nest = LoopBuilder(call.builder)
    times = [trip := nest.serial(length), length - 1 - trip]
    rows = [nest.pick(x, *[None] * axis, times[bool(backwards)]) for x, axis, backwards in sources]

    def body(state: list[Value]) -> list[Value]:
        return _symbolic_trip(call, [*state, *rows])

    return nest.scan(first, body, lambda number: times[_is_written_backwards(call, number)])


def _unroll_scan(call: Call, state: list[Item], sources: Sequence[_Scanned], length: int) -> list[Item]:
    steps = []
    for step in range(length):
        rows = (pick(x, axis, length - 1 - step if backwards else step) for x, axis, backwards in sources)
        results = _trip(call, [*state, *rows], step, length)
        steps.append(results[len(state) :])
        state = results[: len(state)]
    columns = enumerate(zip(*steps, strict=True))
    return [*state, *(_stacked(call, x[::-1] if _is_written_backwards(call, n) else x) for n, x in columns)]


def _is_written_backwards(call: Call, number: int) -> bool:
    return any(call.ints("scan_output_directions", ())[number : number + 1])


def _with_settings(call: Call, side: str, values: Sequence[Value]) -> list[_Scanned]:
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
