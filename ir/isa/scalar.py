"""Work on the scalar unit: reading an index, and the integer ops that the vector unit lacks."""

from dataclasses import dataclass

import numpy as np

from ascforge.ir import ops
from ascforge.ir.expr import Expr, Var
from ascforge.ir.isa.base import Argument, Core, Instruction, Scalar, Text, Window, require
from ascforge.ir.isa.data import Data, any_junk
from ascforge.ir.isa.operands import check_apart
from ascforge.ir.target import Arch, Memory, Pipe

# C++ for each graph op, over a and b. It is defined for any bits, since padding lanes hold junk:
# signed overflow goes through unsigned, and no division traps.
SCALAR_OPS = {
    "add": "uint64_t(a) + uint64_t(b)",
    "sub": "uint64_t(a) - uint64_t(b)",
    "mul": "uint64_t(a) * uint64_t(b)",
    "div": "b == 0 ? 0 : b == -1 ? 0 - uint64_t(a) : uint64_t(a / b)",
    "maximum": "a > b ? a : b",
    "minimum": "a < b ? a : b",
    "bitwise_left_shift": "uint64_t(b) < 64 ? uint64_t(a) << b : 0",
    "bitwise_right_shift": "int64_t(a) >> (uint64_t(b) < 64 ? b : 63)",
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
        for name, source in zip("ab", self.sources, strict=False):
            lines.append(f"    const {source.dtype.ctype} {name} = {{}};")
            is_tensor = isinstance(source, Window)
            arguments.append(Text("{}.GetValue({})", (source, lane * self.step)) if is_tensor else source)
        lines += [
            f"    {{}}.SetValue(lane, static_cast<{self.dst.dtype.ctype}>({SCALAR_OPS[self.op]}));",
            "}}",
        ]
        return Text("\n".join(lines), (*arguments, self.dst))

    def check(self, arch: Arch) -> None:
        require(self.op in SCALAR_OPS, "operands", f"the scalar unit has no loop for {self.op}")
        wanted = 1 if self.op == "copy" else 2
        require(len(self.sources) == wanted, "operands", f"{self.op} takes {wanted} sources")
        require(self.step >= 0, "field", "the step cannot be negative")
        for operand in (self.dst, *self.sources):
            _check_integer(operand)

    def execute(self, core: Core) -> None:
        count, size = core.value(self.count), self.dst.dtype.size
        if count <= 0:
            return
        operands = [self._read(core, source, count) for source in self.sources]
        values = ops.lookup(self.op).numpy(*(operand.values.astype(np.int64) for operand in operands))
        junk = any_junk(*operands)
        core.write(self.dst, Data(np.broadcast_to(values, (len(values), count)), junk), align=size)

    def _read(self, core: Core, source: Window | Scalar, count: int) -> Data:
        if isinstance(source, Scalar):
            return Data(core.scalar(source)[:, None])
        size, pitch = source.dtype.size, source.dtype.size * self.step
        # The loop may work in place as long as its writes stay behind its reads.
        if core.address(self.dst) > core.address(source) or self.dst.dtype.size > pitch:
            check_apart(core, self.dst, count * self.dst.dtype.size, source, (count - 1) * pitch + size)
        return core.read(source, (count,), (self.step,), align=size)


@dataclass(frozen=True)
class ReadScalar(Instruction):
    """Names element `index` of an integer window for the rest of its block, like a `Let`."""

    var: Var
    src: Window
    index: Expr
    assumed: Expr = 0
    """The value that times and traffic are modelled for."""
    misses: bool = False
    """Whether it is modelled as a miss in the scalar unit's cache, as the steps of a search are."""

    @property
    def pipe(self) -> Pipe:
        return Pipe.S

    @property
    def reads(self) -> tuple[Window, ...]:
        return (self.src,)

    def spell(self) -> Text:
        return Text("const int64_t {} = {}.GetValue({})", (self.var, self.src, self.index))

    def check(self, arch: Arch) -> None:
        _check_integer(self.src, Memory.GM)

    def execute(self, core: Core) -> None:
        values, junk = core.read(self.src[self.index], (1,), align=self.src.dtype.size)
        require(junk is None, "junk", f"{self.var.name} is read from junk in {self.src.name}")
        core.bind(self.var, values[:, 0])


@dataclass(frozen=True)
class WriteScalar(Instruction):
    """Sets element `index` of an integer window, which is how a loop hands a number to its next trip."""

    dst: Window
    index: Expr
    value: Expr

    @property
    def pipe(self) -> Pipe:
        return Pipe.S

    @property
    def writes(self) -> tuple[Window, ...]:
        return (self.dst,)

    def spell(self) -> Text:
        return Text("{}.SetValue({}, {})", (self.dst, self.index, Scalar(self.value, self.dst.dtype)))

    def check(self, arch: Arch) -> None:
        _check_integer(self.dst)

    def execute(self, core: Core) -> None:
        values = core.scalar(Scalar(self.value, self.dst.dtype))
        core.write(self.dst[self.index], Data(values[:, None]), align=self.dst.dtype.size)


def _check_integer(operand: Window | Scalar, *others: Memory) -> None:
    require(operand.dtype.is_integer, "dtype", f"scalar work is on integers, not {operand.dtype}")
    if isinstance(operand, Window):
        require(operand.memory in (Memory.UB, *others), "memory", f"{operand.name} is not in UB")
