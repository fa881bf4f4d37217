"""What every instruction has: windows onto memory, a pipe, and a spelling."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import TypeAlias

from ascforge.ir.dtypes import DType
from ascforge.ir.expr import Expr
from ascforge.ir.target import Memory, Pipe


@dataclass(frozen=True)
class Window:
    """Where an operand starts: `offset` elements of `dtype` into a buffer's slot or a global tensor.

    A `dtype` other than the buffer's own reinterprets its bytes.
    """

    name: str
    memory: Memory
    dtype: DType
    offset: Expr = 0

    def __getitem__(self, elements: Expr) -> "Window":
        return replace(self, offset=self.offset + elements)

    def as_type(self, dtype: DType) -> "Window":
        return replace(self, dtype=dtype, offset=self.offset * self.dtype.size // dtype.size)


@dataclass(frozen=True)
class Scalar:
    """A scalar argument of exactly this type. A float is printed so that every bit survives."""

    value: "float | Expr"
    dtype: DType


@dataclass(frozen=True)
class Call:
    """`name(arguments)`: a call, or a struct's constructor. Text arguments are printed as they are."""

    name: str
    arguments: tuple["Argument", ...]


@dataclass(frozen=True)
class Text:
    """C++ that is not a call: `template.format(*arguments)`, which may span lines."""

    template: str
    arguments: tuple["Argument", ...]


Argument: TypeAlias = "Window | Scalar | Call | Text | Expr | str"


def call(name: str, *arguments: Argument) -> Call:
    return Call(name, arguments)


class Instruction(ABC):
    """Subclasses are frozen dataclasses whose fields are the call's arguments, in the vendor's units."""

    @property
    @abstractmethod
    def pipe(self) -> Pipe: ...

    @property
    def reads(self) -> tuple[Window, ...]:
        return ()

    @property
    def writes(self) -> tuple[Window, ...]:
        return ()

    @abstractmethod
    def spell(self) -> Call | Text:
        """The statement without its semicolon, under `using namespace AscendC`."""
