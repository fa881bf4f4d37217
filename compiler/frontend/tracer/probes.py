"""PyPTO's `pass_verify_print` and `pass_verify_save`. Their tensors become further outputs of the graph."""

from dataclasses import dataclass
from string import Template
from typing import Any

from ascforge.compiler.frontend.tracer.access import read
from ascforge.compiler.frontend.tracer.operation import operation
from ascforge.compiler.frontend.tracer.scalar import SymbolicScalar, as_int
from ascforge.compiler.frontend.tracer.state import current
from ascforge.compiler.frontend.tracer.tensor import Tensor
from ascforge.ir.errors import AscforgeError
from ascforge.ir.graph import Node

_EACH_ITERATION = "it shows a value of each iteration"


@dataclass(frozen=True)
class Probe:
    parts: tuple[str | Node, ...]
    """Text, and the values that the kernels must compute."""
    file: str | None = None
    """The stem of the files that its one value is saved to, if it is not printed."""


def _is_wanted(cond: Any) -> bool:
    trace = current()
    if trace.probes is None or trace.options.get("verify_options", {}).get("enable_pass_verify") is False:
        return False
    if wanted := bool(cond):
        for loop in trace.iterations:
            loop.unroll(_EACH_ITERATION)
        if trace.nest:
            raise AscforgeError(_EACH_ITERATION)
    return wanted


def _record(values: tuple[Any, ...], file: str | None = None) -> None:
    trace = current()
    assert trace.probes is not None
    values = tuple(int(x) if isinstance(x, SymbolicScalar) else x for x in values)
    parts = (read(trace.builder, x).node if isinstance(x, Tensor) else str(x) for x in values)
    trace.probes.append(Probe(tuple(parts), file))


@operation
def pass_verify_print(*values: Any, cond: Any = 1) -> None:
    """Prints its arguments once the kernels have run, each tensor with the values that they computed."""
    if _is_wanted(cond):
        _record(values)


@operation
def pass_verify_save(tensor: Tensor, fname: str | int | SymbolicScalar, cond: Any = 1, **kwargs: Any) -> None:
    """Saves what the kernels computed. Each `$name` in `fname` stands for that keyword's integer."""
    if not isinstance(tensor, Tensor):
        raise AscforgeError(f"a {type(tensor).__name__} cannot be saved; pass a Tensor")
    stem = Template(fname if isinstance(fname, str) else "$number")
    numbers = kwargs if isinstance(fname, str) else {"number": fname}
    if lacking := [name for name in stem.get_identifiers() if name not in numbers]:
        raise AscforgeError(f"{fname!r} has no value for ${lacking[0]}; pass {lacking[0]}=...")
    if _is_wanted(cond):
        _record((tensor,), stem.safe_substitute({name: as_int(x, name) for name, x in numbers.items()}))
