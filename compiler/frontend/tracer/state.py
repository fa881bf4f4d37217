"""What is ambient while user code runs: the trace, its settings, and the call being recorded."""

import ast
import linecache
import sys
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import PurePath
from types import CodeType, FrameType
from typing import TYPE_CHECKING, Any

from ascforge.ir.builder import Builder
from ascforge.ir.dtypes import DType, Shape
from ascforge.ir.errors import AscforgeError
from ascforge.ir.graph import Node, Origin

if TYPE_CHECKING:
    from ascforge.compiler.frontend.loops import LoopBuilder
    from ascforge.compiler.frontend.tracer.iteration import Iteration, LoopPlan
    from ascforge.compiler.frontend.tracer.nest import TracedNest
    from ascforge.compiler.frontend.tracer.probes import Probe

# By module name, since a path prefix would also cover tests and examples.
_OURS = ("ascforge.compiler.", "ascforge.ir.", "ascforge.driver.", "ascforge.cli.")


class TraceScope:
    """The body of a traced function. The tensors made in it die with it."""

    closed = False

    def check_open(self) -> None:
        if self.closed:
            raise AscforgeError("this tensor belongs to a function that has returned; return it from there")


@dataclass
class TracerState:
    """One run of a function over symbolic tensors. Code outside any function has one with no scope."""

    scope: TraceScope | None = None
    plan: "LoopPlan | None" = None
    iterations: list["Iteration"] = field(default_factory=list)
    """The rolled loops that are running, outermost first."""
    nest: "TracedNest | None" = None
    """The nest that is running."""
    loop: "LoopBuilder | None" = None
    """That of the latest nest. It holds all the integers that were loaded so far."""
    dropped: dict[Node, tuple[Hashable, int]] = field(default_factory=dict)
    """What stands in a slot after its nest, with the nest and the slot's number."""
    differentiating: bool = False
    unrolled: int = 0
    """The iterations that were unrolled so far."""
    reruns: int = 0
    """How often rolled bodies were run because their Python state had not settled."""
    largest_nest: int = 0
    """The most trips that one run of a rolled body stood for."""
    environment: Callable[[], AbstractContextManager[object]] = nullcontext
    """Sets up a model file's imports again, for a later run of its function."""
    vec_tile: Shape = ()
    cube_tile: tuple[list[int], list[int], list[int], bool] | None = None
    amp: DType | None = None
    call: Origin | None = None
    options: dict[str, dict[str, Any]] = field(default_factory=dict)
    """PyPTO's, by group."""
    probes: "list[Probe] | None" = None
    """None unless the graph is for a run that shows them."""
    frame: FrameType | None = None
    """The traced function's, whose variables name the values that can be dumped."""
    size_errors: list[AscforgeError] = field(default_factory=list)
    """Those raised so far because Python asked for the value of a run-time size."""
    notes: dict[str, None] = field(default_factory=dict)
    _builder: Builder = field(default_factory=Builder)

    @property
    def builder(self) -> Builder:
        """A builder keeps every node alive, so code outside a function never shares one."""
        return self._builder if self.scope else Builder()

    @property
    def innermost(self) -> TraceScope | None:
        if self.nest and self.nest.runs:
            return self.nest.runs[-1]
        return self.iterations[-1] if self.iterations else self.scope

    def note(self, text: str) -> None:
        self.notes[text] = None


_current: ContextVar[TracerState] = ContextVar("trace")


def current() -> TracerState:
    if _current.get(None) is None:
        _current.set(TracerState())
    return _current.get()


@contextmanager
def tracing(trace: TracerState) -> Iterator[TracerState]:
    token = _current.set(trace)
    try:
        yield trace
    finally:
        _current.reset(token)
        if trace.scope:
            trace.scope.closed = True


def is_ours(module: object) -> bool:
    return module == "ascforge" or f"{module}.".startswith(_OURS)


def is_library(frame: FrameType) -> bool:
    module = frame.f_globals.get("__name__")
    return is_ours(module) or f"{module}.".startswith(("contextlib.", "importlib."))


def user_frame() -> FrameType:
    frame = sys._getframe()
    while is_library(frame) and frame.f_back:
        frame = frame.f_back
    return frame


def _outermost_user_frame() -> FrameType | None:
    """Within the current trace."""
    found, frame = None, user_frame()
    while frame.f_back and frame.f_globals.get("__name__") != f"{__package__}.tracing":
        found, frame = found if is_library(frame) else frame, frame.f_back
    return found


def follows_pypto() -> bool:
    """Whether the caller's file imports `pypto`. If it imports neither that nor us, its caller decides."""
    frame: FrameType | None = user_frame()
    while frame:
        if not is_library(frame):
            packages = imported_by(frame.f_code)
            if not packages.isdisjoint(("pypto", "ascforge")):
                return "pypto" in packages
        frame = frame.f_back
    return False


def imported_by(code: CodeType) -> frozenset[str]:
    """The packages that its file imports."""
    return _imported("".join(linecache.getlines(code.co_filename)))


@lru_cache(maxsize=64)
def _imported(source: str) -> frozenset[str]:
    modules: list[str] = []
    with suppress(SyntaxError):  # a notebook's cell need not be Python
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.Import):
                modules += [alias.name for alias in node.names]
            elif isinstance(node, ast.ImportFrom) and not node.level:
                modules.append(node.module or "")
    return frozenset(module.partition(".")[0] for module in modules)


def user_location() -> str:
    """Without the folder, so that a build has the same bytes on every machine."""
    frame = user_frame()
    return f"{PurePath(frame.f_code.co_filename).name}:{frame.f_lineno}"


@contextmanager
def user_call(op: str, where: str | None = None) -> Iterator[Origin]:
    """Charges the nodes and errors made inside to the user's line. The outermost call names them."""
    trace = current()
    if trace.call:
        yield trace.call
        return
    trace.call = origin = Origin(op, where or user_location())
    if trace.scope and not trace.frame:
        trace.frame = _outermost_user_frame()
    try:
        yield origin
    except AscforgeError as error:
        error.where = error.where or f"{origin.where}: {op}"
        raise
    finally:
        trace.call = None
