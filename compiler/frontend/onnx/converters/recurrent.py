"""GRU, LSTM and RNN, unrolled in time.

One product with the input weights serves all steps. The two directions advance together, as the
leading axis of a [direction, batch, hidden] state, so that they share their kernels.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ascforge.compiler.frontend.arrange import concat, flip, pick, stack
from ascforge.compiler.frontend.onnx.call import Call, converts
from ascforge.compiler.frontend.onnx.converters.activations import named_activation
from ascforge.ir.dtypes import DType, format_shape
from ascforge.ir.errors import AscforgeError
from ascforge.ir.limits import check_node_count
from ascforge.ir.value import Value

_NODES_PER_STEP = 8
"""At the least, which lets an absurd sequence length be refused before it is unrolled."""

State = tuple[Value, ...]
Activation = functools.partial[Value]


@dataclass(frozen=True)
class _Cell:
    """What all steps share."""

    call: Call
    hidden: int
    activations: tuple[tuple[Activation, ...], ...]
    """For each direction."""

    def gates(self, x: Value, first: int, count: int = 1) -> Value:
        """Some of the gates that lie side by side on the last axis."""
        return x.slice(x.rank - 1, first * self.hidden, count * self.hidden)

    def weights(self, position: int) -> Value:
        return self.call.as_f32(position).transpose((0, 2, 1))

    def vectors(self, position: int) -> Value:
        """Biases or peepholes, shaped to broadcast over the batch."""
        return self.call.as_f32(position).reshape((len(self.activations), 1, -1))

    def bias(self, half: int) -> Value:
        """Half 0 belongs to the input product and half 1 to the recurrent one."""
        both = self.vectors(3)
        return both.slice(2, half * both.shape[2] // 2, both.shape[2] // 2)

    def activate(self, which: int, x: Value, *, clipped: bool = True) -> Value:
        if clipped and (limit := self.call.attr("clip")) is not None:
            x = x.op("maximum", -limit).op("minimum", limit)
        first, last = self.activations[0][which], self.activations[-1][which]
        if (first.func, first.keywords) == (last.func, last.keywords):
            return first(x)
        return concat([first(x.slice(0, 0, 1)), last(x.slice(0, 1, 1))], 0)


Step = Callable[[Value, State], State]
"""From one step's share of the input product, and the state, to the next state."""


def _rnn(cell: _Cell) -> Step:
    recurrence = cell.weights(2)
    return lambda x, state: (cell.activate(0, x + state[0].op("matmul", recurrence)),)


def _gru(cell: _Cell) -> Step:
    recurrence, linear_first = cell.weights(2), cell.call.attr("linear_before_reset")
    for_gates, for_candidate = cell.gates(recurrence, 0, 2), cell.gates(recurrence, 2)
    bias = cell.bias(1) if linear_first and cell.call.has(3) else None

    def step(x: Value, state: State) -> State:
        (old,) = state
        mixed = old.op("matmul", recurrence if linear_first else for_gates)
        if bias:
            mixed = mixed + bias
        update, reset = (cell.activate(0, cell.gates(x, i) + cell.gates(mixed, i)) for i in (0, 1))
        memory = reset * cell.gates(mixed, 2) if linear_first else (reset * old).op("matmul", for_candidate)
        candidate = cell.activate(1, cell.gates(x, 2) + memory)
        return ((1 - update) * candidate + update * old,)

    return step


def _lstm(cell: _Cell) -> Step:
    recurrence = cell.weights(2)
    peepholes = cell.vectors(7) if cell.call.has(7) else None

    def step(x: Value, state: State) -> State:
        old, memory = state
        mixed = x + old.op("matmul", recurrence)

        def gate(index: int, seen: Value) -> Value:
            total = cell.gates(mixed, index)
            return cell.activate(0, total + cell.gates(peepholes, index) * seen if peepholes else total)

        admit = gate(0, memory)
        keep = 1 - admit if cell.call.attr("input_forget") else gate(2, memory)
        memory = keep * memory + admit * cell.activate(1, cell.gates(mixed, 3))
        return gate(1, memory) * cell.activate(2, memory, clipped=False), memory

    return step


@dataclass(frozen=True)
class _Recurrence:
    make_step: Callable[[_Cell], Step]
    gates: int
    states: int
    activations: tuple[str, ...]


_KINDS = {
    "RNN": _Recurrence(_rnn, 1, 1, ("tanh",)),
    "GRU": _Recurrence(_gru, 3, 1, ("sigmoid", "tanh")),
    "LSTM": _Recurrence(_lstm, 4, 2, ("sigmoid", "tanh", "tanh")),
}


@converts(*_KINDS)
def recurrent(call: Call) -> list[Value]:
    kind, dtype = _KINDS[call.node.op_type], call.operand().dtype
    direction = call.choice("direction", "forward", "reverse", "bidirectional")
    backwards = [False, True] if direction == "bidirectional" else [direction == "reverse"]
    _check_shapes(call, kind, len(backwards))
    activations = _activations(call, kind, len(backwards))
    sequence, *finals = _unroll(_Cell(call, call.operand(2).shape[2], activations), kind, backwards)
    if call.attr("layout"):
        sequence, finals = sequence.move_axis(2, 0), [final.move_axis(1, 0) for final in finals]
    return [x.cast(dtype) for x in (sequence, *finals)]


def _batch_second(call: Call, position: int) -> Value:
    x = call.operand(position).widen()
    return x.transpose((1, 0, 2)) if call.choice("layout", 0, 1) else x


def _check_shapes(call: Call, kind: _Recurrence, directions: int) -> None:
    x, recurrence = call.operand(0), call.operand(2)
    if x.rank != 3 or recurrence.rank != 3 or not x.type.size:
        raise AscforgeError(f"X is {x.type} and R is {recurrence.type}; give each three axes, none empty")
    steps, batch, features = _batch_second(call, 0).shape
    check_node_count(steps * _NODES_PER_STEP)
    hidden = call.attr("hidden_size", recurrence.shape[2])
    rows = kind.gates * hidden
    state = (batch, directions, hidden) if call.attr("layout") else (directions, batch, hidden)
    expected = [(directions, rows, features), (directions, rows, hidden), (directions, 2 * rows), (batch,)]
    for position, shape in enumerate([*expected, state, state, (directions, 3 * hidden)], 1):
        if call.has(position) and call.operand(position).shape != shape:
            raise AscforgeError(
                f"{call.schema.inputs[position].name} is {call.operand(position).type}, which does not suit "
                f"X {x.type} and {hidden} hidden units; pass {format_shape(shape)}"
            )


def _activations(call: Call, kind: _Recurrence, directions: int) -> tuple[tuple[Activation, ...], ...]:
    """Each takes the next alpha and the next beta, if it has such a setting."""
    count = len(kind.activations)
    names = call.attr("activations", kind.activations * 2)[: count * directions]
    if len(names) < count * directions:
        raise AscforgeError(f"activations {list(names)} are too few; give {count} per direction")
    settings = {name: iter(call.attr(f"activation_{name}", ())) for name in ("alpha", "beta")}
    found = [
        named_activation(n, lambda name, default: next(settings.get(name, iter(())), default)) for n in names
    ]
    return tuple(tuple(found[start : start + count]) for start in range(0, len(found), count))


def _unroll(cell: _Cell, kind: _Recurrence, backwards: list[bool]) -> list[Value]:
    """The hidden state at every step, as [time, direction, batch, hidden], then each final state."""
    call = cell.call
    inputs = _in_running_order(_input_products(cell), backwards)
    steps, directions, batch, _ = inputs.shape
    state = tuple(
        _batch_second(call, position)
        if call.has(position)
        else inputs.full(0, (directions, batch, cell.hidden))
        for position in range(5, 5 + kind.states)
    )
    lengths = call.as_f32(4).reshape((batch, 1)) if call.has(4) else None
    if lengths and lengths.constant is not None and (lengths.constant >= steps).all():
        lengths = None

    step, outputs = kind.make_step(cell), []
    for time in range(steps):
        new = step(pick(inputs, 0, time), state)
        if lengths:  # a sequence that has ended keeps its state and gives zeros
            times = np.where(backwards, steps - 1 - time, time).reshape(-1, 1, 1)
            running = lengths > call.builder.const(times, DType.F32)
            outputs.append(running.select(new[0], 0))
            state = tuple(map(running.select, new, state))
        else:
            outputs.append(new[0])
            state = new
    if lengths:
        state = tuple((lengths > 0).select(final, 0) for final in state)
    return [_in_running_order(stack(outputs, 0), backwards), *state]


def _input_products(cell: _Cell) -> Value:
    """As [time, direction, batch, gates], with every bias that can be added ahead of the steps."""
    call, weights = cell.call, cell.weights(1)
    directions, features, width = weights.shape
    x = _batch_second(call, 0)
    products = x.op("matmul", weights.transpose((1, 0, 2)).reshape((features, directions * width)))
    if call.has(3):
        bias = cell.bias(0) if call.attr("linear_before_reset") else cell.bias(0) + cell.bias(1)
        products = products + bias.reshape([-1])
    return products.reshape((*x.shape[:2], directions, width)).transpose((0, 2, 1, 3))


def _in_running_order(x: Value, backwards: list[bool]) -> Value:
    """Reverses time for each direction that runs backwards."""
    parts = [x.slice(1, index, 1) for index in range(len(backwards))]
    return concat([flip(part, 0) if back else part for part, back in zip(parts, backwards, strict=True)], 1)
