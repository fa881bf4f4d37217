"""LSTM and GRU, a loop over time for each layer."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

from ascforge.compiler.frontend.arrange import concat, stack
from ascforge.compiler.frontend.recurrent import CellState, Direction, RecurrentLayer, project
from ascforge.compiler.frontend.torch.call import AtenCall, converts
from ascforge.ir.value import Value

_Parameters = Mapping[str, Value]
"""Of one layer, each with the directions along its first axis."""


def _gates(x: Value, count: int) -> list[Value]:
    width = x.shape[1] // count
    return [x.slice(1, number * width, width) for number in range(count)]


def _lstm_cell(layer: _Parameters, direction: Direction, x: Value, state: CellState) -> CellState:
    admit, keep, candidate, show = _gates(x + project(state[0], direction.own(layer["hidden"])), 4)
    memory = keep.op("sigmoid") * state[1] + admit.op("sigmoid") * candidate.op("tanh")
    output = show.op("sigmoid") * memory.op("tanh")
    return project(output, direction.own(layer["projection"])) if "projection" in layer else output, memory


def _gru_cell(layer: _Parameters, direction: Direction, x: Value, state: CellState) -> CellState:
    mixed = project(state[0], direction.own(layer["hidden"]))
    mixed = mixed + direction.own(layer["hidden_bias"]) if "hidden_bias" in layer else mixed
    (*given, fresh), (*seen, remembered) = _gates(x, 3), _gates(mixed, 3)
    reset, update = ((a + b).op("sigmoid") for a, b in zip(given, seen, strict=True))
    candidate = (fresh + reset * remembered).op("tanh")
    return (candidate + update * (state[0] - candidate),)


@converts("gru.input", "lstm.input")
def recurrent(
    call: AtenCall,
    x: Value,
    first: Value | Sequence[Value],
    parameters: Sequence[Value],
    biased: bool,
    layers: int,
    dropout: float,
    training: bool,
    bidirectional: bool,
    batch_first: bool,
) -> list[Value] | None:
    if (dropout and training and layers > 1) or not x.type.size:
        return None
    cell: Callable[..., CellState] = _gru_cell if isinstance(first, Value) else _lstm_cell
    states, directions = [first] if isinstance(first, Value) else first, 1 + bidirectional
    names = ["input", "hidden", *["input_bias", "hidden_bias"] * biased, "projection"]
    each = len(parameters) // (layers * directions)
    x, finals = x.transpose((1, 0, 2)) if batch_first else x, []
    for number in range(layers):
        own, last = parameters[number * directions * each :][: directions * each], number == layers - 1
        layer = {name: _by_direction(own[n::each]) for n, name in enumerate(names[:each])}
        bias = layer.get("input_bias")
        bias = bias + layer["hidden_bias"] if bias and cell is _lstm_cell else bias
        x, *ends = RecurrentLayer(partial(cell, layer), layer["input"], bias, [False, True][:directions]).run(
            x,
            [state.slice(0, number * directions, directions).widen() for state in states],
            call.dtype,
            ("btd" if last and batch_first else "tbd", "db"),
        )
        x = x.reshape((*x.shape[:2], -1))
        finals.append(ends)
    return [x, *(concat(parts, 0) for parts in zip(*finals, strict=True))]


def _by_direction(parameters: Sequence[Value]) -> Value:
    """Matrices are transposed, to stand on the right of a product. Biases are f32."""
    joined = stack(parameters, 0)
    return joined.transpose((0, 2, 1)) if joined.rank == 3 else joined.widen()
