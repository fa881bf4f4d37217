"""Compiles a graph into a `Program`, the compiled model that the Python API hands out."""

import gc
import os
import warnings
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ascforge.driver.backends import check_memory, choose_backend, launch_all
from ascforge.driver.inputs import as_arrays, fit_inputs
from ascforge.driver.model import Model, SecondOpinion
from ascforge.driver.options import DEFAULT_TARGET, Options
from ascforge.driver.sizes import Sizes
from ascforge.driver.state import State
from ascforge.ir.dtypes import Array, DType
from ascforge.ir.errors import AscforgeError
from ascforge.ir.graph import Graph
from ascforge.ir.lengths import trimmed
from ascforge.ir.names import DEFAULT_NAME
from ascforge.ir.program import LoweredProgram, Variants
from ascforge.runtime.array_files import Arrays
from ascforge.runtime.launch import collect_outputs
from ascforge.runtime.reference import run_graph

if TYPE_CHECKING:
    from ascforge.codegen.manifest import KernelInfo
    from ascforge.compiler.pipeline import Compilation

_ALLOCATIONS_BETWEEN_COLLECTIONS = 100_000


class Program:
    """The kernels of one model, for one target and one set of shapes or ranges. Only `compile` makes one."""

    def __init__(
        self,
        lowered: LoweredProgram | Variants,
        options: Options | None = None,
        second_opinion: SecondOpinion | None = None,
        state: State | None = None,
        sources: Collection[Path] = (),
    ) -> None:
        self._sources = sources
        self._variants = lowered if isinstance(lowered, Variants) else Variants.of(lowered)
        self._second_opinion = second_opinion
        self._options = options or Options()
        self._state = state or State()
        self._latest: tuple[Sizes, LoweredProgram] | None = None
        self.reset()

    @property
    def state(self) -> dict[str, Array]:
        """A copy of what each state input is if the next run leaves it out."""
        model = self._variants.model
        held = self._held or self._state.at_start(model, self._state.sizes(model, {}))
        return {name: array.copy() for name, array in held.items()}

    def reset(self) -> None:
        """Puts the state back to what it was before the first run."""
        self._held: dict[str, Array] = {}

    @cached_property
    def kernels(self) -> "tuple[KernelInfo, ...]":
        """In launch order, each with its AscendC `source` and the figures of the manifest.

        With ranges they are those for the upper ends.
        """
        from ascforge.codegen.manifest import describe_kernels

        return describe_kernels(self._lowered)

    def run(self, inputs: Mapping[str, Any], backend: str = "sim") -> dict[str, Array]:
        """The outputs, under the model's names and in its order. `backend` is sim, host or reference.

        Each run-time size is taken from the inputs. A state input that is left out has the value that the
        last run gave it.
        """
        model, backend = self._variants.model, choose_backend(backend)
        given = as_arrays(inputs, "inputs")
        kept = {name: array for name, array in self._held.items() if name not in given}
        try:
            sizes = self._state.sizes(model, given | kept)
        except AscforgeError as error:
            self._state.sizes(model, given)  # a fault of the caller's own arrays comes first
            error.message += f". The last run left {', '.join(map(repr, kept))}; reset() starts afresh"
            raise
        given |= kept
        program = self._at(sizes)
        check_memory(program.model)
        notes: list[str] = []
        arrays = fit_inputs(program.model, Arrays(given | self._state.at_start(model, sizes, given)), notes)
        for note in notes:
            warnings.warn(note, stacklevel=2)
        if backend == "reference":
            outputs = run_graph(program.model, arrays)
        else:
            outputs = collect_outputs(program, launch_all(program, arrays, backend))
        self._held = self._state.after(outputs)
        return {name: x for name, x in trimmed(model, outputs).items() if name not in self._state.unreturned}

    def save(self, folder: str | os.PathLike[str], *, force: bool = False, name: str = DEFAULT_NAME) -> None:
        """Writes a build folder, whose C API starts with `name`. Only `force` overwrites a hand edit."""
        from ascforge.codegen.build_folder import save_folder
        from ascforge.driver.build import build_files, describe_build

        files = build_files(describe_build(self._variants, self._options, self._state, name))
        save_folder(Path(folder), files, force=force, sources=self._sources)

    @property
    def _lowered(self) -> LoweredProgram:
        return self._at(self._variants.upper_ends)

    def _at(self, sizes: Sizes) -> LoweredProgram:
        """Decoding runs at one size again and again."""
        if self._latest is None or self._latest[0] != sizes:
            self._latest = sizes, self._variants.at(sizes)
        return self._latest[1]

    def __repr__(self) -> str:
        lowered, count = self._lowered, len(self._lowered.kernels)
        return (
            f"<Program {lowered.model.name!r} for {lowered.target.name}: {count} kernel{'s' * (count != 1)}>"
        )


def compile_traced(
    graph: Graph,
    target: str = DEFAULT_TARGET,
    *,
    cores: int | None = None,
    ub_bytes: int | None = None,
    fuse: bool = True,
    amp: str | DType | None = None,
    hf32: bool = False,
) -> Program:
    options = Options.parse(target=target, cores=cores, ub_bytes=ub_bytes, fuse=fuse, amp=amp, hf32=hf32)
    return Program(lower(graph, options).variants, options)


@contextmanager
def rare_collections() -> Iterator[None]:
    """Most of what a compilation makes lives to its end, and walking that takes a fifth of its time."""
    thresholds = gc.get_threshold()
    gc.set_threshold(_ALLOCATIONS_BETWEEN_COLLECTIONS)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)


@rare_collections()
def lower(graph: Graph, options: Options, state: Mapping[str, str] | None = None) -> "Compilation":
    """`state` names, for an output, the input in whose memory it lives."""
    from ascforge.compiler.pipeline import compile_graph

    return compile_graph(graph, options.chip(), fuse=options.fuse, amp=options.amp, state=state)


def lower_model(model: Model) -> "Compilation":
    return lower(model.graph, model.options, model.state.in_place(model.graph))
