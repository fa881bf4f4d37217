"""Double buffers whose slots keep alternating from one run of an inner loop to the next."""

from dataclasses import replace

from ascforge.compiler.lowering.writer import SectionWriter
from ascforge.ir.expr import Expr, Var
from ascforge.ir.isa.base import Window
from ascforge.ir.kernel import Let

SLOTS = 2


def next_turn(outer: Expr, count: int, index: Expr) -> Expr:
    """A number with the parity of `outer * count + index`, which counts the trips of two nested loops."""
    return outer * (count % SLOTS) + index


class Slots:
    def __init__(self, writer: SectionWriter) -> None:
        self.writer = writer
        self.chosen: dict[Expr, Var] = {}

    def alternate(self, name: str, turn: Expr, *windows: Window) -> None:
        """Gives these buffers two slots, picked by `turn`, unless there is only ever one turn."""
        if isinstance(turn, int) or not windows:
            return
        if turn not in self.chosen:
            self.chosen[turn] = Var(self.writer.names.fresh(name, "_slot"))
            self.writer.emit(Let(self.chosen[turn], turn % SLOTS))
        buffers = self.writer.buffers
        for window in windows:
            buffers[window.name] = replace(buffers[window.name], slots=SLOTS, slot=self.chosen[turn])
