"""A recurrent layer as a loop over time, whatever its cell. The directions run side by side."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ascforge.compiler.frontend.loops import LoopBuilder
from ascforge.ir.dtypes import DType, TensorType
from ascforge.ir.value import Value

CellState = tuple[Value, ...]
"""Each is [batch, width]. The first is what the layer gives at each step."""


@dataclass(frozen=True)
class Direction:
    """What a cell needs to know of the direction that it runs in."""

    loop: LoopBuilder
    number: int

    def own(self, parameters: Value) -> Value:
        """Of a tensor whose first axis counts the directions."""
        return self.loop.pick(parameters, self.number)

    def choose(self, first: Value, last: Value) -> Value:
        return self.loop.builder.size(self.number, DType.BOOL).select(last, first)


Cell = Callable[[Direction, Value, CellState], CellState]
"""From one step's share of the input product, and the state, to the next state."""


def project(x: Value, weights: Value) -> Value:
    """The factors have the type of the weights, and the result is f32."""
    if weights.dtype is DType.F32:
        return x.op("matmul", weights)
    return x.cast(weights.dtype).op("matmul", weights, dtype=DType.F32)


@dataclass(frozen=True)
class RecurrentLayer:
    """Its gates, bias and state are f32, since their rounding would pile up from step to step."""

    cell: Cell
    weights: Value
    """For the input: [directions, features, gates]."""
    bias: Value | None
    """What can be added to the input product: [directions, gates]."""
    backwards: Sequence[bool]

    def run(
        self,
        x: Value,
        first: Sequence[Value],
        dtype: DType,
        axes: tuple[str, str],
        lengths: Value | None = None,
    ) -> list[Value]:
        """The output of every step, and then each final state.

        `x` is [time, batch, features] and each first state [directions, batch, width]. `axes` orders the
        results' leading axes, by their initials. A sequence that has ended keeps its state and gives zeros.
        """
        (steps, batch, _), loop = x.shape, LoopBuilder(x.builder)
        direction, trip = Direction(loop, loop.parallel(len(self.backwards))), loop.serial(steps)
        reverses = direction.number if len(self.backwards) > 1 else int(self.backwards[0])
        time = trip + reverses * (steps - 1 - 2 * trip)
        carried = [loop.carry(direction.own(state)) for state in first]
        old = tuple(carry.current for carry in carried)
        new = self.cell(direction, self._share(direction, x, time), old)
        output, finals = new[0], [carry.final for carry in carried]
        if lengths:
            running = lengths > loop.pick(x.builder.iota(steps, DType.F32), time)
            output, new = running.select(output, 0), tuple(map(running.select, new, old))
            finals = [(lengths > 0).select(final, 0) for final in finals]
        for carry, value in zip(carried, new, strict=True):
            carry.next = value
        index = {"t": time, "d": direction.number, "b": None}
        extents, types = {"t": steps, "d": len(self.backwards), "b": batch}, []
        for number, value in enumerate((output, *finals)):
            order = axes[number > 0]
            loop.put(number, value.cast(dtype), *map(index.get, order), each_trip=not number)
            types.append(TensorType(dtype, (*map(extents.__getitem__, order), value.shape[1])))
        return loop.finish(types)

    def _share(self, direction: Direction, x: Value, time: int) -> Value:
        """One product ahead of the loop serves all steps, if there are several."""
        loop, (directions, features, gates) = direction.loop, self.weights.shape
        if x.shape[0] == 1:
            share = project(loop.pick(x, time), direction.own(self.weights))
            return share + direction.own(self.bias) if self.bias else share
        shares = project(x, self.weights.transpose((1, 0, 2)).reshape((features, directions * gates)))
        shares = shares + self.bias.reshape([-1]) if self.bias else shares
        shape = (1, x.shape[1], gates)
        return loop.block(shares, (time, 0, direction.number * gates), shape).reshape(shape[1:])
