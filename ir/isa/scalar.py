"""Work on the scalar unit: reading an index, and the integer ops that the vector unit lacks."""

from dataclasses import dataclass

from ascforge.ir.expr import Expr, Var
from ascforge.ir.isa.base import Argument, Instruction, Scalar, Text, Window
from ascforge.ir.target import Pipe

# C++ for each graph op, over a, b and c. It is defined for any bits, since padding lanes hold junk:
# signed overflow goes through unsigned, and no division traps. Truth values are i32 0 and 1.
SCALAR_OPS = {
    "add": "uint64_t(a) + uint64_t(b)",
    "sub": "uint64_t(a) - uint64_t(b)",
    "mul": "uint64_t(a) * uint64_t(b)",
    "div": "b == 0 ? 0 : b == -1 ? 0 - uint64_t(a) : uint64_t(a / b)",
    "maximum": "a > b ? a : b",
    "minimum": "a < b ? a : b",
    "equal": "a == b",
    "less": "a < b",
    "select": "a ? b : c",
    "copy": "a",
}


@dataclass(frozen=True)
class ScalarLoop(Instruction):
    """`dst[i] = op(source[i * step], ...)` on i32 and i64, wrapped to the destination's type."""

    op: str
    dst: Window
    sources: tuple[Window | Scalar, ...]
    count: Expr
    step: int = 1

    @property
    def pipe(self) -> Pipe:
        return Pipe.S

    @property
    def reads(self) -> tuple[Window, ...]:
        return tuple(source for source in self.sources if isinstance(source, Window))

    @property
    def writes(self) -> tuple[Window, ...]:
        return (self.dst,)

    def spell(self) -> Text:
        lane = Var("lane")
        lines = ["for (int64_t lane = 0; lane < {}; ++lane) {{"]
        arguments: list[Argument] = [self.count]
        for name, source in zip("abc", self.sources, strict=False):
            lines.append(f"    const {source.dtype.ctype} {name} = {{}};")
            is_tensor = isinstance(source, Window)
            arguments.append(Text("{}.GetValue({})", (source, lane * self.step)) if is_tensor else source)
        lines += [
            f"    {{}}.SetValue(lane, static_cast<{self.dst.dtype.ctype}>({SCALAR_OPS[self.op]}));",
            "}}",
        ]
        return Text("\n".join(lines), (*arguments, self.dst))


@dataclass(frozen=True)
class ReadScalar(Instruction):
    """Names element `index` of an integer window for the rest of its block, like a `Let`."""

    var: Var
    src: Window
    index: Expr

    @property
    def pipe(self) -> Pipe:
        return Pipe.S

    @property
    def reads(self) -> tuple[Window, ...]:
        return (self.src,)

    def spell(self) -> Text:
        return Text("const int64_t {} = {}.GetValue({})", (self.var, self.src, self.index))
