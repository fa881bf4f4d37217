"""Finds the user's line behind an ATen node or behind an error of torch's."""

import re
import traceback
from collections.abc import Iterable
from pathlib import PurePath

import torch

from ascforge.ir.errors import AscforgeError
from ascforge.ir.graph import Origin

_FRAME = re.compile(r'File "(.+)", line (\d+)')
_LIBRARY = re.compile(
    r"^<(?!stdin|ipython)|/torch/(_\w+|nn|fx|export|autograd|utils|amp|ao|functional|overrides)[/.]"
    r"|/compiler/frontend/torch/|/driver/\w+\.py$|/(contextlib|functools)\.py$"
)
"""By the shape of the path, since a .pt2 file holds the paths of the machine that saved it."""
_CALLABLE = re.compile(r"<(?:built-in )?(?:function|method) (\w+).*>")
_VARIABLE = re.compile(r"^L\['\w+'\]\.?")
"""`torch.compile` gives an op by its `repr`, and a layer's path from a local variable."""


class Origins:
    """Hands out one `Origin` for all the nodes that torch made from one op of the model."""

    def __init__(self, model: str) -> None:
        self._model = model
        self._seen: dict[object, Origin] = {}

    def of(self, node: torch.fx.Node) -> Origin:
        source = (node.meta.get("from_node") or [node])[0]
        op = str(getattr(source.target, "__name__", source.target))
        parts = _CALLABLE.sub(r"\1", op).removeprefix("aten.").split(".")
        where = user_line(_FRAME.findall(node.meta.get("stack_trace") or "")) or self._layer(node)
        return self._seen.setdefault((source.name, where), Origin(parts[0], where))

    def _layer(self, node: torch.fx.Node) -> str:
        """For a model that is made of torch's own layers alone."""
        stack = (node.meta.get("nn_module_stack") or {}).values()
        paths = [own for path, _ in stack if (own := _VARIABLE.sub("", path))]
        return f"{self._model}: layer {paths[-1]!r}" if paths else self._model


def user_line(frames: Iterable[tuple[str, object]]) -> str | None:
    """The innermost frame outside torch."""
    lines = [
        f"{PurePath(path).name}:{line}"
        for path, line in ((file.replace("\\", "/"), line) for file, line in frames)
        if not _LIBRARY.search(path)
    ]
    return lines[-1] if lines else None


def refusal(error: BaseException, what: str, remedy: str, where: str | None = None) -> AscforgeError:
    """torch wraps the real error in pages of advice."""
    while True:
        frames = traceback.extract_tb(error.__traceback__)
        where = user_line((frame.filename, frame.lineno) for frame in frames) or where
        if error.__cause__ is None:
            break
        error = error.__cause__
    cause = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
    return AscforgeError(f"{what} ({cause}); {remedy}", where)
