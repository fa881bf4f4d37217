"""Finds the models in a folder, without running any of them."""

import ast
import codecs
import os
import re
from collections.abc import Iterator
from pathlib import Path

from ascforge.ir.errors import AscforgeError
from ascforge.ir.files import explained, read_bytes

_JIT = re.compile(rb"^(@|\w+ *= *)[\w.]*\bjit\b", re.MULTILINE)
_OUR_NAMES = re.compile(rb"\b(ascforge|pypto)\b")
_SKIPPED_FOLDERS = ("__pycache__", "node_modules", "site-packages")


def find_models(folder: Path) -> list[Path]:
    """A file with several jit functions gives `file.py:function` for each."""
    with explained("read all of this folder", folder):
        models = [model for path in sorted(_files_under(folder)) for model in _models_of(path)]
    if not models:
        raise AscforgeError(
            "this folder holds no .onnx, .pt2 or jit .py file; give one that does", str(folder)
        )
    return models


def _files_under(folder: Path, parents: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Links are followed and a broken one is kept, since a gate must not pass over a model in silence."""
    if (real := folder.resolve()) in parents:
        return
    for path in folder.iterdir():
        if path.name.startswith(".") or path.name in _SKIPPED_FOLDERS:
            continue
        yield from _files_under(path, (*parents, real)) if os.path.isdir(path) else [path]


def _models_of(path: Path) -> list[Path]:
    suffix = path.suffix.lower()
    if suffix != ".py" or not path.is_file():
        return [path] if suffix in (".onnx", ".pt2") else []
    source = read_bytes(path).removeprefix(codecs.BOM_UTF8)
    if not (_JIT.search(source) and _OUR_NAMES.search(source)):  # numba, torch and others have a jit too
        return []
    functions = _jit_functions(source)
    return [Path(f"{path}:{name}") for name in functions] if len(functions) > 1 else [path]


def _jit_functions(source: bytes) -> list[str]:
    """Those that no other one calls."""
    try:
        statements = ast.parse(source).body
    except (SyntaxError, ValueError, RecursionError):  # loading the file will say what is wrong with it
        return []
    functions = {
        statement.name: statement
        for statement in statements
        if isinstance(statement, ast.FunctionDef)
        and any(_JIT.match(f"@{ast.unparse(each)}".encode()) for each in statement.decorator_list)
    }
    nodes = (node for function in functions.values() for node in ast.walk(function))
    used = {node.id for node in nodes if isinstance(node, ast.Name)}
    return [name for name in functions if name not in used]
