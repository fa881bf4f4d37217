"""Finds the models in a folder, without running any of them. What may be a model is never passed over."""

import ast
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import networkx as nx

from ascforge.ir.errors import AscforgeError
from ascforge.ir.files import explained, read_bytes

_SKIPPED_FOLDERS = ("__pycache__", "node_modules", "site-packages")
_OTHER_JITS = (
    *("cupy", "cupyx", "equinox", "flax", "jax", "mindspore", "numba"),
    *("paddle", "tensorflow", "tilelang", "torch", "triton", "tvm"),
)
_OUR_NAMES = (b"ascforge", b"pypto")


@dataclass
class Found:
    models: list[Path] = field(default_factory=list)
    """A file with several jit functions gives `file.py:function` for each."""
    unreachable: dict[Path, str] = field(default_factory=dict)
    """Jit functions that cannot be loaded by name, and why."""
    plain: list[Path] = field(default_factory=list)
    """Python files that use ascforge and define functions, but none with jit."""


def find_models(folder: Path) -> Found:
    found = Found()
    with explained("read all of this folder", folder):
        for path in sorted(_files_under(folder)):
            if path.suffix.lower() == ".py" and path.is_file():
                _search_file(path, found)
            elif path.suffix.lower() in (".onnx", ".pt2", ".py"):
                found.models.append(path)
    if not found.models:
        raise AscforgeError(
            "this folder holds no .onnx, .pt2 or jit .py file; give one that does", str(folder)
        )
    return found


def _files_under(folder: Path, parents: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Links are followed, and a broken one is kept."""
    if (real := folder.resolve()) in parents:
        return
    for path in folder.iterdir():
        if path.name.startswith(".") or path.name in _SKIPPED_FOLDERS:
            continue
        yield from _files_under(path, (*parents, real)) if os.path.isdir(path) else [path]


def _search_file(path: Path, found: Found) -> None:
    source = read_bytes(path)
    script = _Script.read(path)
    if script is None:  # loading the file will say what is wrong with it
        found.models += [path] * (b"jit" in source)
        return
    names, hidden = script.outermost(), script.hidden()
    found.models += [path] if len(names) == 1 else [Path(f"{path}:{name}") for name in names]
    for name, owner in hidden.items():
        found.models.append(model := Path(f"{path}:{name}"))
        found.unreachable[model] = (
            f"this jit function is defined inside {owner}, where a folder's diff cannot reach it; bind it to "
            "a name at the top of the file, or move the file out and check it with assert_matches"
        )
    if not (names or hidden) and script.functions and any(name in source for name in _OUR_NAMES):
        found.plain.append(path)


class _Script:
    """What a Python file binds at its top level, and which of that comes from our `jit`."""

    def __init__(self, path: Path, tree: ast.Module, importers: tuple[Path, ...]) -> None:
        self.foreign: set[str] = set()
        self.jits = {"jit"}
        """Names of `jit`, of decorators that are made from it, and of functions that apply it."""
        self.functions: dict[str, ast.AST] = {}
        self.models: dict[str, list[ast.AST]] = {}
        """The code behind each name that is bound to a jit function."""
        self.scopes: list[ast.FunctionDef | ast.ClassDef] = []
        for node in ast.walk(tree):
            if isinstance(node, ast.Import | ast.ImportFrom):
                self._import(node, path, importers)
        for statement in _top_level(tree):
            self._bind(statement)

    @staticmethod
    def read(path: Path, importers: tuple[Path, ...] = ()) -> "_Script | None":
        try:
            return _Script(path, ast.parse(read_bytes(path)), importers)
        except (SyntaxError, ValueError, RecursionError):
            return None

    def outermost(self) -> list[str]:
        """The models that no other one calls. Those that only call one another all count."""
        calls: nx.DiGraph[str] = nx.DiGraph()
        calls.add_nodes_from(self.models)
        for name, code in self.models.items():
            calls.add_edges_from((name, called) for called in _free_calls(code) & self.models.keys())
        groups = nx.condensation(calls)
        return [name for name in self.models if not groups.in_degree(groups.graph["mapping"][name])]

    def hidden(self) -> dict[str, str]:
        """Jit functions inside a class or a function that no model comes from, each with that one's name."""
        used = {x.id for code in self.models.values() for x in _walk(code) if isinstance(x, ast.Name)}
        return {
            inner.name: scope.name
            for scope in self.scopes
            if scope.name not in used and scope.name not in self.models
            for inner in ast.walk(scope)
            if isinstance(inner, ast.FunctionDef) and any(map(self._is_jit, inner.decorator_list))
        }

    def _import(self, node: ast.Import | ast.ImportFrom, path: Path, importers: tuple[Path, ...]) -> None:
        module = (node.module or "") if isinstance(node, ast.ImportFrom) else None
        jits = {"jit"}
        sibling = path.parent / f"{(module or '').replace('.', '/')}.py"
        if module and sibling.is_file() and sibling not in importers:
            other = _Script.read(sibling, (*importers, path))
            jits |= other.jits if other else set()
        for alias in node.names:
            bound = alias.asname or alias.name.partition(".")[0]
            if (module or alias.name).partition(".")[0] in _OTHER_JITS:
                self.foreign.add(bound)
            elif alias.name == "*":
                self.jits |= jits
            elif alias.name in jits:
                self.jits.add(bound)

    def _bind(self, statement: ast.AST) -> None:
        if isinstance(statement, ast.FunctionDef | ast.ClassDef):
            self.scopes.append(statement)
            if any(map(self._is_jit, statement.decorator_list)):
                self.models[statement.name] = [statement]
            elif isinstance(statement, ast.FunctionDef):
                self.functions[statement.name] = statement
                if self._hands_out_jit(statement):
                    self.jits.add(statement.name)
        elif isinstance(statement, ast.Assign | ast.AnnAssign) and (value := statement.value):
            target = statement.targets[0] if isinstance(statement, ast.Assign) else statement.target
            if not isinstance(target, ast.Name):
                return
            if self._makes_model(value):
                wrapped = (self.functions.get(x.id) for x in ast.walk(value) if isinstance(x, ast.Name))
                self.models[target.id] = [value, *filter(None, wrapped)]
            elif self._is_jit(value):
                self.jits.add(target.id)

    def _is_jit(self, node: ast.AST) -> bool:
        """`af.jit`, `jit(target=...)`, `partial(jit, ...)` and the like."""
        if isinstance(node, ast.Call):
            partial = ast.unparse(node.func).endswith("partial")
            return self._is_jit(node.args[0] if partial and node.args else node.func)
        if not isinstance(node, ast.Name | ast.Attribute):
            return False
        first, *rest = ast.unparse(node).split(".")
        return first not in self.foreign and (rest[-1] == "jit" if rest else first in self.jits)

    def _makes_model(self, value: ast.AST) -> bool:
        """`jit(f)`, `jit(target=...)(f)`, or a call of a function that returns a jit function."""
        if not isinstance(value, ast.Call) or not self._is_jit(value.func):
            return False
        return bool(value.args) or ast.unparse(value.func) in self.functions

    def _hands_out_jit(self, function: ast.FunctionDef) -> bool:
        inner = (node for node in ast.walk(function) if isinstance(node, ast.FunctionDef))
        jitted = {node.name for node in inner if any(map(self._is_jit, node.decorator_list))}
        results = (node.value for node in ast.walk(function) if isinstance(node, ast.Return) and node.value)
        return any(self._is_jit(result) or ast.unparse(result) in jitted for result in results)


def _top_level(node: ast.AST) -> Iterator[ast.AST]:
    """Statements under `if`, `try` and `with` bind names of the module too."""
    for child in ast.iter_child_nodes(node):
        yield child
        if not isinstance(child, ast.FunctionDef | ast.ClassDef | ast.expr):
            yield from _top_level(child)


def _walk(code: list[ast.AST]) -> list[ast.AST]:
    return [node for part in code for node in ast.walk(part)]


def _free_calls(code: list[ast.AST]) -> set[str]:
    """The names that it calls, less its own parameters and variables."""
    nodes = _walk(code)
    own = {node.arg for node in nodes if isinstance(node, ast.arg)}
    own |= {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    return {ast.unparse(node.func) for node in nodes if isinstance(node, ast.Call)} - own
