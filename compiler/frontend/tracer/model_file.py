"""Runs a Python model file, and finds the function in it."""

import importlib
import inspect
import linecache
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

from ascforge.compiler.frontend.tracer.function import Function, last_block
from ascforge.compiler.frontend.tracer.names import Namespace
from ascforge.compiler.frontend.tracer.state import TracerState, is_library, tracing
from ascforge.ir.errors import AscforgeError
from ascforge.ir.files import describe_failure

_MODULE = "__model__"
_SHOWN_FRAMES = 8


@contextmanager
def open_python(path: Path, function: str | None = None) -> Iterator[Function]:
    """The file's function, to be traced inside the block. What its code raises becomes an AscforgeError."""
    try:
        source = path.read_bytes()  # as bytes, so that Python itself handles a BOM, CRLF and the encoding
    except OSError as error:
        raise AscforgeError(f"it cannot be read: {describe_failure(error)}", str(path)) from None
    module = ModuleType(_MODULE)
    module.__file__ = str(path)
    environment = partial(_running, module, path)
    with environment(), tracing(TracerState(environment=environment)):
        last_block.set(None)
        linecache.checkcache()  # its imports are looked up there, and a sibling may have been edited
        linecache.updatecache(str(path))  # before the file can leave this folder
        exec(_compile(source, path), vars(module))
        yield _choose(module, function, path)


@contextmanager
def _running(module: ModuleType, path: Path) -> Iterator[None]:
    try:
        with _as_script(module, path):
            yield
    except AscforgeError as error:
        error.where = error.where or _failure(error, path).where
        raise
    except (Exception, SystemExit) as error:
        if not any(
            frame.f_globals is vars(module) or not is_library(frame)
            for frame, _ in traceback.walk_tb(error.__traceback__)
        ):
            raise
        raise _failure(error, path) from None


def _compile(source: bytes, path: Path) -> Any:
    try:
        return compile(source, str(path), "exec", dont_inherit=True)
    except (SyntaxError, ValueError, RecursionError) as error:
        line = getattr(error, "lineno", None)
        where = f"{path.name}:{line}" if line else path.name
        raise AscforgeError(
            f"this is not valid Python ({getattr(error, 'msg', error)}); correct it", where
        ) from None


@contextmanager
def _as_script(module: ModuleType, path: Path) -> Iterator[None]:
    """Lets the file import its siblings and `pypto`, hides our command line, and undoes it all afterwards."""
    folder = path.resolve().parent
    root = importlib.import_module("ascforge")
    aliases = {
        _MODULE: module,
        "pypto": root,
        **{f"pypto.{name}": getattr(root, name) for name in ("error", "experimental", "frontend", "runtime")},
        "pypto.symbolic_scalar": Namespace(
            "symbolic_scalar", SymbolicScalar=root.SymbolicScalar, SymInt=root.SymInt
        ),
    }
    modules, search, no_bytecode = dict(sys.modules), list(sys.path), sys.dont_write_bytecode
    arguments, sys.argv = sys.argv, [str(path)]
    sys.modules.update(aliases)
    sys.path.insert(0, str(folder))
    sys.dont_write_bytecode = True
    importlib.invalidate_caches()
    try:
        yield
    finally:
        added = [name for name in sys.modules if name not in modules]
        # Another model may have a sibling of the same name.
        siblings = {name for name in added if _lives_in(sys.modules[name], name, folder)}
        for name in added:
            if name in aliases or name.partition(".")[0] in siblings:
                del sys.modules[name]
        sys.modules.update({name: modules[name] for name in aliases if name in modules})
        sys.path[:], sys.argv, sys.dont_write_bytecode = search, arguments, no_bytecode


def _lives_in(module: ModuleType, name: str, folder: Path) -> bool:
    if "." in name or not isinstance(module, ModuleType):
        return False
    places = [*(vars(module).get("__path__") or ()), vars(module).get("__file__")]
    return any(isinstance(place, str) and Path(place).parent == folder for place in places)


def _failure(error: BaseException, path: Path) -> AscforgeError:
    frames = [pair for pair in traceback.walk_tb(error.__traceback__) if not is_library(pair[0])]
    stack = traceback.StackSummary.extract(frames[-_SHOWN_FRAMES:])
    lines = [f"  {Path(at.filename).name}:{at.lineno}, in {at.name}: {at.line}" for at in stack]
    where = f"{Path(stack[-1].filename).name}:{stack[-1].lineno}" if stack else path.name
    summary = f"{type(error).__name__}: {error}"
    if isinstance(error, SystemExit):
        summary = 'the file exits while it is loaded; put that under `if __name__ == "__main__":`'
    return AscforgeError("\n".join([summary, *lines]), where)


def _choose(module: ModuleType, name: str | None, path: Path) -> Function:
    """Without a name: the one jit function that no other calls, or else the one annotated function."""
    names = vars(module)
    jitted = {key: item for key, item in names.items() if isinstance(item, Function)}
    own = {key: item for key, item in jitted.items() if item.__module__ == _MODULE} or jitted
    plain = {
        key: item for key, item in names.items() if inspect.isfunction(item) and item.__module__ == _MODULE
    }
    block = last_block.get()
    if block and not own and name in (None, block.__name__):
        return block
    if name is not None:
        if not callable(names.get(name)):
            known = ", ".join([*jitted, *plain])
            way_out = f"use one of {known}" if known else "define it"
            raise AscforgeError(f"there is no function {name!r}; {way_out}", str(path))
        return jitted.get(name) or Function(names[name])
    functions = {key: Function(item) for key, item in plain.items()}
    candidates = own or {key: item for key, item in functions.items() if item._declarations} or functions
    called = {used for item in candidates.values() for used in _names_used(item)}
    outermost = {id(item): (key, item) for key, item in candidates.items() if key not in called}
    if len(outermost) == 1:
        return outermost.popitem()[1][1]
    if not candidates:
        raise AscforgeError("it defines no function; add one that is decorated with jit", str(path))
    raise AscforgeError(
        f"it defines {', '.join(candidates)}; choose one, as in {path.name}:{next(iter(candidates))}",
        str(path),
    )


def _names_used(function: Function) -> tuple[str, ...]:
    code = getattr(inspect.unwrap(function), "__code__", None)
    return code.co_names if code else ()
