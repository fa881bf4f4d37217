"""Spells the operands of one section's instructions, and notes what they need declared."""

from collections.abc import Mapping

from ascforge.codegen.cpp_text import literal, needs_bits
from ascforge.ir.dtypes import DType
from ascforge.ir.expr import Binary, Expr, Symbolic, format_expr, variables
from ascforge.ir.isa.base import Argument, CppCall, Scalar, Text, Window
from ascforge.ir.kernel import Section, instructions
from ascforge.ir.target import Memory


def global_views(section: Section) -> dict[tuple[str, DType], str]:
    """A variable for each global tensor and each type that it is seen as: A2 cannot retype one."""
    views: dict[tuple[str, DType], str] = {}
    for instruction in instructions(section.body):
        for window in (*instruction.reads, *instruction.writes):
            if window.memory is Memory.GM:
                name, dtype = f"{window.name}_gm", window.dtype.stored
                views.setdefault((window.name, dtype), f"{name}_{dtype}" if name in views.values() else name)
    return views


class Speller:
    def __init__(self, section: Section, views: Mapping[tuple[str, DType], str]) -> None:
        self.buffers = section.buffers
        self.views = views
        self.needed: set[str] = set()
        """Variables and buffers that were spelled and are not declared yet."""
        self.helpers: set[str] = set()
        """The functions and constants that the file must define."""

    def spell(self, argument: Argument) -> str:
        match argument:
            case str():
                return argument
            case CppCall(name, arguments):
                return f"{name}({', '.join(map(self.spell, arguments))})"
            case Text(template, arguments, helper):
                if helper:
                    self.helpers.add(helper)
                return template.format(*map(self.spell, arguments))
            case Window():
                return self._window(argument)
            case Scalar():
                return self._scalar(argument)
        self.needed |= variables(argument)
        self._note_helpers(argument)
        return format_expr(argument)

    def _window(self, window: Window) -> str:
        dtype = window.dtype.stored
        if window.memory is Memory.GM:
            text = self.views[window.name, dtype]
        else:
            self.needed.add(window.name)
            same = dtype is self.buffers[window.name].dtype.stored
            text = window.name if same else f"{window.name}.ReinterpretCast<{dtype.ctype}>()"
        return text if window.offset == 0 else f"{text}[{self.spell(window.offset)}]"

    def _scalar(self, scalar: Scalar) -> str:
        if isinstance(scalar.value, Symbolic):
            text = self.spell(scalar.value)
            if scalar.dtype is DType.F16:
                text = f"static_cast<float>({text})"
            return f"static_cast<{scalar.dtype.ctype}>({text})"
        if needs_bits(scalar.value, scalar.dtype):
            self.helpers.add("FromBits")
        return literal(scalar.value, scalar.dtype)

    def _note_helpers(self, expr: Expr) -> None:
        if isinstance(expr, Binary):
            if expr.op in ("min", "max"):
                self.helpers.add(f"I{expr.op.title()}")
            self._note_helpers(expr.left)
            self._note_helpers(expr.right)
