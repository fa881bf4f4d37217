"""What is ambient while user code runs: the trace, its settings, and the call being recorded."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import PurePath
from types import FrameType
from typing import TYPE_CHECKING

from ascforge.ir.builder import Builder
from ascforge.ir.dtypes import DType, Shape
from ascforge.ir.errors import AscforgeError
from ascforge.ir.graph import Origin

if TYPE_CHECKING:
    from ascforge.compiler.frontend.tracer.iteration import Iteration, LoopPlan

# By module name, since a path prefix would also cover tests and examples.
_LIBRARY = (
    "ascforge.compiler.",
    "ascforge.ir.",
    "ascforge.driver.",
    "ascforge.cli.",
    "contextlib.",
    "importlib.",
)


class Scope:
    """The body of a traced function. The tensors made in it die with it."""

    closed = False

    def check_open(self) -> None:
        if self.closed:
            raise AscforgeError("this tensor belongs to a function that has returned; return it from there")


@dataclass
class Trace:
    """One run of a function over symbolic tensors. Code outside any function has one with no scope."""

    scope: Scope | None = None
    plan: "LoopPlan | None" = None
    iterations: list["Iteration"] = field(default_factory=list)
    """The rolled loops that are running, outermost first."""
    unrolled: int = 0
    vec_tile: Shape = ()
    cube_tile: tuple[list[int], list[int], list[int], bool] | None = None
    amp: DType | None = None
    call: Origin | None = None
    notes: dict[str, None] = field(default_factory=dict)
    _builder: Builder = field(default_factory=Builder)

    @property
    def builder(self) -> Builder:
        """A builder keeps every node alive, so code outside a function never shares one."""
        return self._builder if self.scope else Builder()

    @property
    def innermost(self) -> Scope | None:
        return self.iterations[-1] if self.iterations else self.scope

    def note(self, text: str) -> None:
        self.notes[text] = None


_current: ContextVar[Trace] = ContextVar("trace")


def current() -> Trace:
    if _current.get(None) is None:
        _current.set(Trace())
    return _current.get()


@contextmanager
def tracing(trace: Trace) -> Iterator[Trace]:
    token = _current.set(trace)
    try:
        yield trace
    finally:
        _current.reset(token)
        if trace.scope:
            trace.scope.closed = True


def is_library(frame: FrameType) -> bool:
    module = f"{frame.f_globals.get('__name__')}."
    return module == "ascforge." or module.startswith(_LIBRARY)


def user_frame() -> FrameType:
    frame = sys._getframe()
    while is_library(frame) and frame.f_back:
        frame = frame.f_back
    return frame


def user_location() -> str:
    """Without the folder, so that a build has the same bytes on every machine."""
    frame = user_frame()
    return f"{PurePath(frame.f_code.co_filename).name}:{frame.f_lineno}"


@contextmanager
def user_call(op: str) -> Iterator[Origin]:
    """Charges the nodes and errors made inside to the user's line. The outermost call names them."""
    trace = current()
    if trace.call:
        yield trace.call
        return
    trace.call = origin = Origin(op, user_location())
    try:
        yield origin
    except AscforgeError as error:
        error.where = error.where or f"{origin.where}: {op}"
        raise
    finally:
        trace.call = None
