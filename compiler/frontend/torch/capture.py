"""Captures a module or a .pt2 file with torch.export, and reads its signature."""

import functools
import os
import re
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.export.graph_signature import ConstantArgument, InputKind, OutputKind, TensorArgument
from torch.utils import _pytree as pytree

from ascforge.compiler.frontend.arrange import replaced
from ascforge.compiler.frontend.free_axes import Declared, bind_axes
from ascforge.compiler.frontend.torch.decompositions import isin
from ascforge.compiler.frontend.torch.free_axes import check_assumptions, exported_ranges, with_free_axes
from ascforge.compiler.frontend.torch.locations import refusal
from ascforge.compiler.frontend.torch.module_state import (
    Attributes,
    assignments_as_writes,
    changes_of,
    following_aliases,
    replaced_twins,
    with_own_copies,
)
from ascforge.compiler.frontend.torch.overrides import UntracedWriteError, overriding
from ascforge.compiler.frontend.torch.symbols import size_of, solve
from ascforge.compiler.frontend.torch.tensors import graph_dtype
from ascforge.compiler.frontend.torch.tracing import has_writes, quietly
from ascforge.compiler.frontend.torch.whole_ops import WHOLE_OPS
from ascforge.compiler.frontend.torch.writes import (
    keeping_needed_copies,
    retraced,
    with_aliases_shown,
    with_writes_as_results,
    write_refusal,
)
from ascforge.compiler.frontend.tracer.dtypes import to_torch
from ascforge.ir.dtypes import DType, Shape, TensorType
from ascforge.ir.errors import AscforgeError
from ascforge.ir.sizes import Binding, bind, dim, format_range, is_fixed, lower, upper

_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")
_WRITES = ("BUFFER_MUTATION", "PARAMETER_MUTATION", "USER_INPUT_MUTATION")


class CapturedModel:
    """Its tensors go by the user's names: an argument of `forward`, or a key of the `state_dict`."""

    def __init__(
        self,
        name: str,
        exported: Any,
        module: torch.nn.Module | None,
        changed: Sequence[str],
        retrace: bool = True,
    ) -> None:
        """The names of the outputs are those of torch's ONNX export only with `retrace`."""
        self.name = name
        self.exported = exported
        self.module = module
        """None if only the exported program is at hand."""
        self.own_ranges: Mapping[str, int] = {}
        """Those that it was exported with, for the axes that no shape binds."""
        self.changed = changed
        """The paths of what `forward` changes in the module, but for the weights that become state."""
        named = (None if retrace else with_writes_as_results(exported)) or _without_writes(exported)
        self.outputs = _output_names(named.graph_signature)
        """One for each leaf of what `forward` returns. None stands for one that is no tensor."""
        self.program = _with_statistics(named)
        """The exported program, free of writes."""
        signature = self.program.graph_signature
        stored = {**self.program.state_dict, **self.program.constants}
        self.weights = {spec.target: stored[spec.target] for spec in signature.input_specs if spec.target}
        self.first_names = _first_names(self.weights)
        """For each weight, the name that stands for all that are tied to it."""
        self.arguments = [spec.arg for spec in signature.input_specs if spec.kind is InputKind.USER_INPUT]
        self.writes = {
            self.first_names.get(spec.target, spec.target): index
            for index, spec in enumerate(signature.output_specs)
            if spec.kind.name in _WRITES
        }
        """For each tensor that `forward` writes, where its new value is among the program's results."""

    def new_name(self, written: str) -> str:
        """Of the output that has a written tensor's new value."""
        return f"new_{written}_" if f"new_{written}" in self.outputs else f"new_{written}"

    def is_statistic(self, name: str) -> bool:
        """Whether a weight is one of those in which a norm layer keeps its averages."""
        return name in self.weights and name.rpartition(".")[2] in _STATISTICS

    @functools.cached_property
    def read_weights(self) -> set[str]:
        read = {node.name for node in self.program.graph.find_nodes(op="placeholder") if node.users}
        return {x.target for x in self.program.graph_signature.input_specs if x.target and x.arg.name in read}

    @functools.cached_property
    def unguarded(self) -> torch.nn.Module:
        """The export as a module that takes any sizes. `bind` has checked them."""
        module: torch.nn.Module = self.exported.module(check_guards=False)
        module.validate_inputs = False
        return module

    @functools.cached_property
    def _traced_inputs(self) -> dict[str, Any]:
        nodes = {node.name: node for node in self.program.graph.find_nodes(op="placeholder")}
        return {
            x.name: nodes[x.name].meta["val"] for x in self.arguments if not isinstance(x, ConstantArgument)
        }

    @functools.cached_property
    def inputs(self) -> dict[str, Declared]:
        """A symbolic size is an axis named as torch prints it, such as `s77` or `2*s77`."""
        declared: dict[str, Declared] = {}
        for name, traced in self._traced_inputs.items():
            if isinstance(traced, torch.SymInt):
                declared[name] = (DType.I64, ())
                continue
            is_pairs = traced.dtype is torch.complex64
            try:
                axes = tuple(n if isinstance(n, int) else self._axis(n.node.expr) for n in traced.shape)
                declared[name] = (DType.F32, (*axes, 2)) if is_pairs else (graph_dtype(traced.dtype), axes)
            except AscforgeError as error:
                raise AscforgeError(error.message, f"{self.name}: input {name!r}") from None
        return declared

    @functools.cached_property
    def _symbol_names(self) -> dict[Any, str]:
        """Those of a module were never shown to the user, so they go by where they first stand, as `x_0`."""
        places = [(n.node.expr, f"{name}_{axis}") for name, axis, n in self._symbolic_axes()]
        first = {
            size: place for size, place in reversed(places) if size.is_symbol and self.module is not None
        }
        return {symbol: first.get(symbol, str(symbol)) for size, _ in places for symbol in size.free_symbols}

    def _symbolic_axes(self) -> list[tuple[str, int, Any]]:
        return [
            (name, axis, n)
            for name, traced in self._traced_inputs.items()
            for axis, n in enumerate(getattr(traced, "shape", ()))
            if not isinstance(n, int) and not n.node.expr.is_number
        ]

    def _axis(self, size: Any) -> int | str:
        if size.is_number:
            return int(size)
        names = {str(symbol): name for symbol, name in self._symbol_names.items()}
        return re.sub(r"\w+", lambda word: names.get(word[0], word[0]), str(size))

    def is_complex(self, name: str) -> bool:
        return getattr(self._traced_inputs.get(name), "dtype", None) is torch.complex64

    def is_number(self, name: str) -> bool:
        return any(x.name == name and not isinstance(x, TensorArgument) for x in self.arguments)

    def bind(
        self, shapes: Mapping[str, Shape], dims: Mapping[str, int], ties: Binding
    ) -> dict[str, TensorType]:
        """The type of each input."""
        for name, (_, axes) in self.inputs.items():
            for axis, (own, given) in enumerate(zip(axes, shapes.get(name, ()), strict=False)):
                if isinstance(own, int) and not is_fixed(given):
                    raise AscforgeError(
                        f"torch traced it for {own} alone on axis {axis} of {name!r}; give that length, or "
                        + (
                            "a range to each input that has this axis, "
                            "and keep it out of len(), range() and math"
                            if self.module is not None
                            else "export it with a Dim"
                        )
                    )
        places = self._symbolic_axes()
        stated = solve(
            (n, shapes[name][axis]) for name, axis, n in places if axis < len(shapes.get(name, ()))
        )
        shown = {n.node.expr for name, _, n in places if name in shapes}
        dims = dict(dims)
        for symbol, name in self._symbol_names.items():
            if symbol in stated and symbol not in shown:
                dims.setdefault(name, dim(name, lower(stated[symbol]), upper(stated[symbol])))
        # Each symbol is declared, so that the user is asked for it, and not for what follows from it.
        symbolic: Declared = (DType.I64, tuple(self._symbol_names.values()))
        types = bind(bind_axes({**self.inputs, "": symbolic}, shapes, dims), ties)
        symbols = dict(zip(self._symbol_names, types.pop("").shape, strict=True))
        for name, axis, n in places:
            length, given = size_of(n, symbols), types[name].shape[axis]
            if is_fixed((length, given)) and length != given:
                formula = self.inputs[name][1][axis]
                raise AscforgeError(f"axis {axis} of {name!r} is {formula}; give {length}, not {given}")
            types[name] = TensorType(types[name].dtype, replaced(types[name].shape, axis, length))
        for symbol, length in symbols.items():
            allowed = self.program.range_constraints.get(symbol)
            _check_range(self._symbol_names[symbol], length, allowed, self.module is not None)
        leaves = [types[x.name].shape if x.name in types else () for x in self.arguments]
        check_assumptions(self.exported, self.module, leaves)
        return types


def _check_range(axis: str, length: int, allowed: Any, is_module: bool) -> None:
    """torch traces as if no size were 0 or 1, yet lets a program take them."""
    low, high = lower(length), upper(length)
    if allowed is not None and (high > allowed.upper or (low < allowed.lower and allowed.lower > 2)):
        lengths = f"lengths from {allowed.lower} " + (
            f"to {allowed.upper}" if allowed.upper < 2**63 else "up"
        )
        raise AscforgeError(
            f"{axis} is {format_range(length)}, but "
            + (
                f"an index, a slice or a window in forward makes its trace hold only for {lengths}; "
                "keep the range within those, and compile the others apart"
                if is_module
                else f"the model was exported for {lengths}; give one of those, or export it with a wider Dim"
            )
        )


def _first_names(weights: Mapping[str, torch.Tensor]) -> dict[str, str]:
    first: dict[object, str] = {}
    return {
        name: first.setdefault((x.data_ptr() or id(x), x.dtype, x.shape, x.stride()), name)
        for name, x in weights.items()
    }


@functools.cache
def _decompositions() -> dict[Any, Any]:
    table = {**torch._decomp.decomposition_table, **dict(torch.export.default_decompositions().items())}
    table |= dict.fromkeys((torch.ops.aten.isin.Tensor_Tensor, torch.ops.aten.isin.Scalar_Tensor), isin)
    return {op: rule for op, rule in table.items() if hasattr(op, "_schema") and str(op) not in WHOLE_OPS}


def _without_writes(exported: Any) -> Any:
    """Some of torch's decompositions fail in an export, and the importer can do without them."""
    exported = with_aliases_shown(exported)
    try:
        return retraced(exported, _decompositions())
    except Exception:
        graphs = [part.graph for part in exported.graph_module.modules() if hasattr(part, "graph")]
        return retraced(exported, {}) if any(map(has_writes, graphs)) else exported


def _with_statistics(program: Any) -> Any:
    """A whole instance norm hides that it writes its running statistics."""
    op = torch.ops.aten.instance_norm.default
    norms = program.graph.find_nodes(op="call_function", target=op)
    if not any(running_mean and is_training for running_mean, _, is_training in (x.args[3:6] for x in norms)):
        return program
    return retraced(program, {op: torch.export.default_decompositions()[op]})


def _output_names(signature: Any) -> list[str | None]:
    weights = {spec.arg.name: spec.target for spec in signature.input_specs if spec.target}
    results = [spec.arg for spec in signature.output_specs if spec.kind is OutputKind.USER_OUTPUT]
    return [None if isinstance(x, ConstantArgument) else weights.get(x.name, x.name) for x in results]


def capture(
    model: Any,
    example_inputs: Sequence[Any] | None = None,
    shapes: Mapping[str, Shape] = {},
    dims: Mapping[str, int] = {},
    sampled: Container[str] | None = (),
) -> CapturedModel:
    """`model` is a module with its `example_inputs`, an exported program, or the path of a .pt2 file.

    A module is exported with a free axis for each range in `shapes`. The inputs that are `sampled`, or with
    None all of them, have data that gives their shapes.
    """
    is_file = isinstance(model, str | os.PathLike)
    name, retrace = os.path.basename(model) if is_file else type(model).__name__, is_fixed((shapes, dims))
    if is_file or isinstance(model, torch.export.ExportedProgram):
        with quietly():
            exported = _load(os.fspath(model)) if is_file else model
        own = {} if sampled is None else exported_ranges(exported, lambda x: x in shapes or x in sampled)
        captured = _captured(name, lambda: (exported, []), None, retrace and is_fixed(own | dict(dims)))
        captured.own_ranges = own
        return captured
    if isinstance(model, torch.jit.ScriptModule):
        raise AscforgeError("torch cannot export TorchScript; pass the module that it was made from", name)
    args, errors = _arguments(example_inputs, name), []
    for strict in (False, True):
        try:
            return _captured(name, functools.partial(_export, model, args, shapes, strict), model, retrace)
        except UntracedWriteError:
            raise
        except AscforgeError as error:
            errors.append(error)
    raise errors[0]


def _captured(
    name: str, export: Callable[[], tuple[Any, list[str]]], module: torch.nn.Module | None, retrace: bool
) -> CapturedModel:
    with quietly(), keeping_needed_copies():
        exported, changed = export()
        try:
            return CapturedModel(name, exported, module, changed, retrace)
        except Exception as error:
            if reason := write_refusal(exported):
                raise AscforgeError(reason, name) from None
            raise refusal(error, "torch cannot decompose it", "write it with other ops", name) from None


def _load(path: str) -> Any:
    try:
        with open(path, "rb") as file:  # torch takes a path only if it ends in a lower-case .pt2
            return torch.export.load(file)
    except Exception as error:
        reason = refusal(error, "torch cannot load it", "save it with torch.export.save")
        raise AscforgeError(reason.message, path) from None


def _arguments(example_inputs: Any, name: str) -> tuple[Any, ...]:
    if example_inputs is None:
        raise AscforgeError("a torch module is traced on real arguments; pass example_inputs", name)
    given = example_inputs if isinstance(example_inputs, tuple | list) else [example_inputs]
    # Copies, since torch would take one tensor that is passed twice for one input.
    args = pytree.tree_map_only(torch.Tensor, lambda x: x.detach().clone(), tuple(given))
    return tuple(pytree.tree_map_only(np.ndarray, lambda x: to_torch(x.copy()), args))


def _export(
    module: Any, args: tuple[Any, ...], shapes: Mapping[str, Shape], strict: bool
) -> tuple[Any, list[str]]:
    """With the paths of what `forward` changes in the module and the export does not record."""
    try:
        samples, free = with_free_axes(module, args, shapes)
        export = functools.partial(torch.export.export, module, samples, dynamic_shapes=free, strict=strict)
        if strict:
            with Attributes(module).applied():
                exported = export()
            return exported, changes_of(module, samples)

        def traced() -> tuple[Any, list[str]]:
            with (
                Attributes(module).applied(),
                overriding(),
                following_aliases(module),
                assignments_as_writes(module) as changed,
            ):
                return export(), changed

        with replaced_twins(module) as slots:
            exported = traced()
        with with_own_copies(slots):
            return traced() if slots else exported
    except UntracedWriteError:
        raise
    except Exception as error:
        remedy = "change it until torch.export.export takes it"
        raise refusal(error, "torch cannot export it", remedy, type(module).__name__) from None
