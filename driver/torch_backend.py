"""The backend of `torch.compile(module, backend="ascforge")`, which torch finds by an entry point."""

import itertools
import math
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch._guards import TracingContext, detect_fake_mode

from ascforge.compiler.frontend.torch.importer import AtenImporter
from ascforge.compiler.frontend.torch.model import finish
from ascforge.compiler.frontend.torch.symbols import NoFormulaError, Symbols, size_of, solve
from ascforge.compiler.frontend.torch.tensors import (
    AtenTensor,
    TensorMeta,
    as_pairs,
    from_pairs,
    graph_dtype,
    metas_of,
    traced_results,
    traced_sizes,
)
from ascforge.compiler.frontend.torch.tracing import quietly
from ascforge.compiler.frontend.tracer.dtypes import to_torch
from ascforge.driver.backends import choose_backend
from ascforge.driver.growing import GrowingRanges
from ascforge.driver.options import Options
from ascforge.driver.program import Program, lower
from ascforge.ir.builder import Builder
from ascforge.ir.dtypes import TensorType
from ascforge.ir.errors import AscforgeError
from ascforge.ir.graph import Origin
from ascforge.ir.limits import MAX_ELEMENTS
from ascforge.ir.sizes import bind, dims_of

_COMPILE_OPTIONS = ("target", "cores", "ub_bytes", "fuse", "amp", "hf32")
_SAVED: dict[Path, Iterator[int]] = {}
"""Numbers the build folders under each `save`, since one module may come as several graphs."""


def compile_graph(
    module: torch.fx.GraphModule,
    example_inputs: Sequence[Any],
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """`options` are those of `compile` that choose the kernels, the `backend` that runs them, and `save`."""
    given = dict(options or {})
    if mode is not None:
        raise AscforgeError(f"the mode {mode!r} is one of Inductor's; leave it out")
    if unknown := given.keys() - {*_COMPILE_OPTIONS, "backend", "save"}:
        known = ", ".join((*_COMPILE_OPTIONS, "backend", "save"))
        raise AscforgeError(f"there is no option {min(unknown)!r}; use {known}")
    backend, save = choose_backend(given.pop("backend", None)), given.pop("save", None)
    if not isinstance(save, str | os.PathLike | None):
        raise AscforgeError(f"save cannot be {save!r}; pass the path of a folder")
    parsed, folder = Options.parse(**given), None if save is None else Path(save).absolute()
    parsed.chip()

    def compiler(name: str) -> Callable[..., Any]:
        def compile_one(graph: torch.fx.GraphModule, _: object) -> Any:
            shared = _sharing_memory(graph) if name == "forward" else []
            return make_boxed_func(_CompiledGraph(name, graph, parsed, backend, folder, shared))

        return compile_one

    compiled: Callable[..., Any] = aot_autograd(
        fw_compiler=compiler("forward"), bw_compiler=compiler("backward")
    )(module, example_inputs)
    return compiled


def _sharing_memory(graph: torch.fx.GraphModule) -> list[list[int]]:
    """The groups of results that are views of one new tensor, each in the order in which they are made.

    torch rebuilds the views of an input itself. What it saves for the backward pass comes last, and stays
    apart.
    """
    count = TracingContext.get().fw_metadata.num_forward_returns
    results, groups = graph.graph.output_node().args[0][:count], defaultdict(list)
    for node, at in sorted((x, at) for at, x in enumerate(results) if _memory(x) is not None):
        groups[_memory(node)].append(at)
    given = set(map(_memory, graph.graph.find_nodes(op="placeholder")))
    return [group for memory, group in groups.items() if len(group) > 1 and memory not in given]


def _memory(node: Any) -> object:
    traced: Any = node.meta.get("val") if isinstance(node, torch.fx.Node) else None
    return traced.untyped_storage() if torch.is_tensor(traced) and traced.layout is torch.strided else None


def _in_one_memory(tensors: Sequence[torch.Tensor], metas: Sequence[TensorMeta]) -> list[torch.Tensor]:
    """So that a write to one, after the graph, reaches the others."""
    memory = torch.UntypedStorage(0)  # which grows to hold each
    views = [torch.empty(0, dtype=x.dtype).set_(memory, x.offset, x.shape, x.strides) for x in metas]
    for view, tensor in zip(views, tensors, strict=True):
        once = tuple(slice(None if stride else 1) for stride in view.stride())
        view[once] = tensor[once]
    first, *rest = views  # autograd must know the others for its views
    return [
        first,
        *(
            first.as_strided(x.shape, x.stride(), x.storage_offset()) if x.dtype is first.dtype else x
            for x in rest
        ),
    ]


class _Build(NamedTuple):
    arguments: list[Any]
    """A `TensorMeta` for each input, and the value of any other argument. Both may have sizes in them."""
    sizes: dict[Any, int]
    """For each of torch's symbols, a run-time size or the value that is compiled in."""
    program: Program
    results: list[Callable[..., Any]]
    metas: list[Any]
    """Of the results."""
    data_lengths: dict[str, str]
    """For each length that depends on the data, the output that holds it."""


@dataclass
class _CompiledGraph:
    """One ATen graph, whose parameters are inputs. Its symbols become run-time sizes where they can."""

    name: str
    graph: torch.fx.GraphModule
    options: Options
    backend: str
    folder: Path | None
    shared: list[list[int]]
    """The groups of results that lie in one memory."""
    builds: list[_Build] = field(default_factory=list)
    ranges: GrowingRanges = field(default_factory=GrowingRanges)

    @torch._dynamo.disable  # type: ignore[untyped-decorator]
    def __call__(self, *args: Any) -> list[Any]:
        given = [TensorMeta.of(x) if _is_input(x) else _number(x) for x in args]
        values = solve(traced_sizes(self._placeholders, given))
        lengths = {str(symbol): value for symbol, value in values.items()}
        build = next((x for x in self.builds if _serves(x, lengths, given)), None)
        if build is None:
            build = self.ranges.compile(
                self._free_lengths(lengths, given),
                lambda free: self._compile({x: free.get(str(x), n) for x, n in values.items()}, args),
                lambda free: self._largest({x: free.get(str(x), n) for x, n in values.items()}),
                self._traced_ranges(values),
            )
            self.builds.append(build)
        inputs = {x.name: as_pairs(y) for x, y in zip(self._placeholders, args, strict=True) if _is_input(y)}
        outputs = build.program.run(inputs, self.backend)
        lengths |= {length: int(outputs[name]) for length, name in build.data_lengths.items()}
        results = [result(outputs, args, lengths) for result in build.results]
        for group in self.shared:
            views = _in_one_memory(
                [results[at] for at in group], [bind(build.metas[at], lengths) for at in group]
            )
            for at, view in zip(group, views, strict=True):
                results[at] = view
        return results

    @property
    def _placeholders(self) -> list[torch.fx.Node]:
        return list(self.graph.graph.find_nodes(op="placeholder"))

    def _free_lengths(self, lengths: Mapping[str, int], given: Sequence[Any]) -> dict[str, int]:
        """A run reads its sizes from the inputs' shapes, so any other number is compiled in."""
        tensors = [x if isinstance(x, TensorMeta) else None for x in given]
        return {str(x): lengths[str(x)] for x in solve(traced_sizes(self._placeholders, tensors))}

    def _traced_ranges(self, symbols: Iterable[Any]) -> dict[str, tuple[int, int]]:
        mode = detect_fake_mode([node.meta.get("val") for node in self._placeholders])
        ranges = {str(x): mode.shape_env.bound_sympy(x) for x in symbols}
        return {name: (int(max(x.lower, 1)), int(min(x.upper, MAX_ELEMENTS))) for name, x in ranges.items()}

    def _largest(self, sizes: Symbols) -> int:
        """The elements of the graph's largest tensor."""
        metas = (traced_results(node, sizes) for node in self.graph.graph.nodes)
        return max((math.prod(x.shape) for x in metas if isinstance(x, TensorMeta)), default=0)

    def _compile(self, sizes: dict[Any, int], args: Sequence[Any]) -> _Build:
        builder, declared, arguments = Builder(self.name), [], []
        for node, x in zip(self._placeholders, args, strict=True):
            with builder.at(Origin("", f"{self.name}: input {node.name!r}")):
                declared.append(_declared(node, x, sizes))
                if _is_input(x):
                    dtype, shape = graph_dtype(as_pairs(x).dtype), declared[-1].shape + (2,) * x.is_complex()
                    arguments.append(
                        AtenTensor(declared[-1], builder.input(node.name, TensorType(dtype, shape)))
                    )
                else:
                    arguments.append(AtenTensor.of(x) if isinstance(x, torch.Tensor) else declared[-1])
        importer = AtenImporter(builder)
        with quietly():
            found = importer.run(self.graph, arguments)
        outputs: dict[str, AtenTensor] = {}
        results = [
            _result(x, getattr(node, "name", ""), [x.name for x in self._placeholders], outputs)
            for node, x in zip(self.graph.graph.output_node().args[0], found, strict=True)
        ]
        used = [length for length in dims_of(metas_of(list(found))) if length in importer.lengths.counts]
        data_lengths = {length: f"length.{number}" for number, length in enumerate(used)}
        outputs |= {name: AtenTensor.of(importer.lengths.counts[x]) for x, name in data_lengths.items()}
        program = Program(lower(finish(importer, outputs), self.options).variants, self.options)
        if self.folder and program.kernels:
            program.save(
                self.folder / f"{next(_SAVED.setdefault(self.folder, itertools.count()))}_{self.name}"
            )
        return _Build(declared, sizes, program, results, metas_of(list(found)), data_lengths)


def _declared(node: torch.fx.Node, x: Any, sizes: Symbols) -> Any:
    """A stride or an offset that has a symbol of its own is compiled in."""

    def size(traced: Any, given: int) -> int:
        try:
            return size_of(traced, sizes) if isinstance(traced, torch.SymInt) else given
        except NoFormulaError:
            return given

    traced = node.meta.get("val")
    if not _is_input(x):
        return size(traced, _number(x))
    shape, strides = (
        tuple(map(size, *pair)) for pair in ((traced.shape, x.shape), (traced.stride(), x.stride()))
    )
    return TensorMeta(x.dtype, shape, strides, size(traced.storage_offset(), x.storage_offset()))


def _serves(build: _Build, lengths: Mapping[str, int], given: list[Any]) -> bool:
    """`repr` tells -0.0 from 0.0, and takes NaN for itself."""
    in_range = all(x.low <= lengths[name] <= x.high for name, x in dims_of(build.sizes).items())
    return in_range and repr(bind(build.arguments, lengths)) == repr(given)


def _is_input(x: Any) -> bool:
    """torch passes a Python float that varies as a float64 scalar, which is compiled in like a size."""
    return isinstance(x, torch.Tensor) and not (x.dtype is torch.float64 and not x.ndim)


def _number(x: Any) -> Any:
    return x.item() if isinstance(x, torch.Tensor) else x


def _result(x: Any, name: str, inputs: Sequence[str], outputs: dict[str, AtenTensor]) -> Callable[..., Any]:
    """How to get a result from a run's outputs, arguments and sizes. What kernels give goes in `outputs`."""
    if name in inputs:  # such as a parameter, saved for the backward pass
        return lambda _, args, lengths: args[inputs.index(name)]
    if not isinstance(x, AtenTensor):
        return lambda _, args, lengths: bind(x, lengths)
    if x.is_known:
        known = x.known()
        return lambda *_: _laid_out(known.clone(), x.meta)
    outputs[name] = AtenTensor.of(x.data)

    def computed(arrays: Mapping[str, Any], _: object, lengths: Mapping[str, int]) -> Any:
        tensor = to_torch(arrays[name].copy())
        tensor = from_pairs(tensor) if x.meta.dtype.is_complex else tensor
        return tensor.item() if x.is_number else _laid_out(tensor, bind(x.meta, lengths))

    return computed


def _laid_out(tensor: torch.Tensor, meta: TensorMeta) -> torch.Tensor:
    """With the strides that torch traced, which the code after the graph may rely on."""
    if tensor.stride() == meta.strides or 0 in meta.strides:
        return tensor
    return meta.empty().copy_(tensor)
