"""An elementwise op that iterates: each of its `rounds` is a loop that updates a few values in place."""

from collections.abc import Callable, Sequence

from ascforge.compiler.lowering.vector.arrange import copy, expand
from ascforge.compiler.lowering.vector.builder import LoopBody, Operand, UbValue, VectorBuilder, joint_layout
from ascforge.ir.graph import Graph
from ascforge.ir.ops.schema import Round, trace_steps

SelectSteps = Callable[[Graph, Sequence[UbValue], bool], Sequence[UbValue]]
"""As `apply_steps`."""


def apply_rounds(
    builder: VectorBuilder, rounds: Sequence[Round], operands: Sequence[Operand], select: SelectSteps
) -> UbValue:
    state: Sequence[UbValue] = [copy(builder, expand(builder, x, joint_layout(*operands))) for x in operands]
    for compose, times in rounds:
        steps = trace_steps(compose, [value.dtype for value in state])
        if times is None:
            state = select(steps, state, False)
        elif times:
            body = LoopBody(builder.scope)
            with builder.writer.loop("repeat", times):
                with builder.at(body):
                    select(steps, [UbValue(x.window, x.dtype, x.layout, body) for x in state], True)
                builder.emit(*body.body)
    (result,) = state
    return result
