"""Selects one trip of an op that iterates as a vector function, which keeps its chains of calls short."""

from collections.abc import Sequence

from ascforge.compiler.lowering.registers.calls import select_steps
from ascforge.compiler.lowering.registers.writer import LANES, FunctionWriter, Interleaved
from ascforge.compiler.lowering.vector.arithmetic import apply_steps
from ascforge.compiler.lowering.vector.builder import UbValue, VectorBuilder
from ascforge.ir.dtypes import DType
from ascforge.ir.expr import ceil_div, round_up
from ascforge.ir.graph import Graph
from ascforge.ir.isa.registers import Address, Pointer, RegLoad, RegStore
from ascforge.ir.isa.vector_function import HardwareLoop, RegisterStatement
from ascforge.ir.sizes import upper


def steps_in_registers(
    builder: VectorBuilder, steps: Graph, operands: Sequence[UbValue], in_place: bool
) -> Sequence[UbValue]:
    """As `apply_steps`, for operands of one layout that each have a buffer, and so fill whole registers."""
    used = {name: node for name, node in steps.inputs.items() if steps.users(node)}
    if any(node.dtype.size != DType.F32.size for node in used.values()):
        return apply_steps(builder, steps, operands, in_place)
    layout, writer, body = operands[0].layout, FunctionWriter(LANES), list[RegisterStatement]()

    def address(value: UbValue) -> Address:
        return Address(Pointer(value.window, round_up(upper(builder.size(layout)), LANES)), 0, (LANES,))

    results = []
    with writer.into(body, writer.all):
        loaded: list[Interleaved] = [(writer.new(x.dtype, f"state {n}"),) for n, x in enumerate(operands)]
        body += [RegLoad(loaded[int(n)][0], (address(operands[int(n)]),), None) for n in used]
        made = select_steps(writer, steps, loaded)
        for position, (node, registers) in enumerate(zip(steps.outputs.values(), made, strict=True)):
            kept = in_place or not node.inputs
            results.append(operands[position] if kept else builder.new(node.dtype, layout))
            if node.inputs:
                body.append(RegStore(address(results[-1]), registers, writer.all))
    writer.body.append(HardwareLoop("strip", ceil_div(builder.size(layout), LANES), tuple(body)))
    builder.emit(writer.finish())
    return results
