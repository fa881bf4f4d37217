"""The steps that `run` and `diff` share: load a model to suit its data, compile it, launch it."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from ascforge.codegen.summary import summarise
from ascforge.driver.backends import Progress, check_memory, choose_backend, launch_all, silent
from ascforge.driver.build import describe_build
from ascforge.driver.format_1 import without_state
from ascforge.driver.inputs import fit_inputs
from ascforge.driver.load import load_model
from ascforge.driver.model import Declared, Hints, Model
from ascforge.driver.options import Options
from ascforge.driver.probes import with_dumps
from ascforge.driver.program import Program, lower
from ascforge.driver.saved_build import AGAIN, SavedBuild, read_build
from ascforge.driver.saved_program import SavedProgram, saved_program
from ascforge.driver.sizes import Sizes, sizes_to_try
from ascforge.driver.state import named_without
from ascforge.ir.dtypes import Array
from ascforge.ir.errors import AscforgeError, VerifyError
from ascforge.ir.lengths import trimmed
from ascforge.ir.program import LoweredProgram, Role, Variants
from ascforge.runtime.array_files import Arrays, read_arrays
from ascforge.runtime.launch import Launch, collect_outputs
from ascforge.runtime.reference import run_graph


@dataclass(frozen=True)
class Runner:
    model: Model
    program: LoweredProgram | None
    """None on the reference backend, which needs no kernels."""
    backend: str
    saved: SavedBuild | None = None

    def given_inputs(self, notes: list[str]) -> dict[str, Array]:
        """The user's data. State that it leaves out is as before a first run."""
        return fit_inputs(self.model.graph, self.model.data or Arrays({}), notes)

    def launches(self, inputs: Mapping[str, Array], progress: Progress = silent) -> Iterator[Launch]:
        assert self.program is not None
        build = self.saved.folder if self.saved else None
        return launch_all(self.program, inputs, self.backend, build, progress)

    def estimated_us(self) -> float:
        """For a saved build, as it was modelled when it was compiled."""
        assert self.program is not None
        if isinstance(self.program, SavedProgram):
            return round(sum(launch.estimated_us for launch in self.program.launches), 3)
        return float(summarise(self.program)["estimated_us"])

    def outputs(self, inputs: Mapping[str, Array], progress: Progress = silent) -> dict[str, Array]:
        if self.program is None:
            return run_graph(self.model.graph, inputs)
        return collect_outputs(self.program, self.launches(inputs, progress))


@dataclass(frozen=True)
class Prepared:
    """A model that is ready to run at any of its sizes."""

    model: Model
    variants: Variants | None
    backend: str
    saved: SavedBuild | None

    def sizes_to_try(self) -> list[Sizes]:
        """Those of the user's data, if there is any."""
        if self.model.data is not None or not self.model.graph.dims:
            return [_given(self.model)[0]]
        if self.saved:
            return sizes_to_try(self.saved.variants)
        return sizes_to_try(
            [x.dims for x in (self.variants.programs if self.variants else [self.model.graph])]
        )

    def runner(self, sizes: Sizes | None = None) -> Runner:
        """For the user's data by default. It raises before any input is drawn."""
        sizes, data = _given(self.model) if sizes is None or self.model.data else (sizes, None)
        model = replace(self.model, graph=self.model.graph.at(sizes), data=data)
        check_memory(model.graph)
        program = self.variants.at(sizes) if self.variants else None
        if program and self.backend == "sim":
            from ascforge.runtime import sim

            sim.check_memory(program)
        if not self.saved:
            return Runner(model, program, self.backend)
        packed = (
            describe_build(self.variants, model.options, model.state).weights.tensors if self.variants else []
        )
        program, notes = saved_program(self.saved.at(sizes), model.graph, program, packed)
        return Runner(replace(model, notes=(*model.notes, *notes)), program, self.backend, self.saved)


def _given(model: Model) -> tuple[Sizes, Arrays | None]:
    """The sizes of the user's data, and that data with the state that it leaves out."""
    graph, state = model.graph, model.state
    if model.data is None:
        return state.sizes(graph, {}), None
    given = named_without(model.data, graph.inputs, state.inputs.values())
    sizes = state.sizes(graph, given, model.data.where)
    return sizes, Arrays(given | state.at_start(graph, sizes, given), model.data.where)


def prepare(
    model: object,
    options: Options,
    data: Arrays | None,
    backend: str | None,
    build: Path | None,
    *,
    declared: Declared | None = None,
    dump: tuple[str, ...] | None = None,
) -> Prepared:
    backend = choose_backend(backend, build)
    saved = read_build(build) if build else None
    if isinstance(model, Program):
        if options != Options(seed=options.seed):
            raise AscforgeError("a Program is compiled already; pass its options to `compile` instead")
        compiled = Model(
            model._variants.model, options, data, second_opinion=model._second_opinion, state=model._state
        )
        return _of_one_model(
            Prepared(compiled, None if backend == "reference" else model._variants, backend, saved)
        )
    options = saved.merge(options) if saved else options
    options.chip()
    loaded = load_model(model, options, Hints(data, saved.shapes if saved else {}, declared, dump))
    if saved and saved.is_format_1:
        loaded = without_state(loaded, [x.label for x in saved.tensors.values() if x.role is Role.OUTPUT])
    loaded = replace(loaded, graph=with_dumps(loaded.graph, dump)) if dump else loaded
    if backend == "reference" and options.amp:
        raise AscforgeError("the reference runs a model in its own types; drop --amp or change the backend")
    check_memory(loaded.graph.at(_given(loaded)[0]))
    state = loaded.state.in_place(loaded.graph)
    state = {new: old for new, old in state.items() if not saved or saved.state.get(new) == old}
    try:
        variants = None if backend == "reference" else lower(loaded.graph, loaded.options, state).variants
    except (AscforgeError, VerifyError):
        if not saved:
            raise
        variants = None  # a saved build runs whatever this compiler makes of its model
    return _of_one_model(Prepared(loaded, variants, backend, saved))


def _of_one_model(prepared: Prepared) -> Prepared:
    if saved := prepared.saved:
        theirs = {size["name"]: (size["low"], size["high"]) for size in saved.manifest["sizes"]}
        ours = {name: (size.low, size.high) for name, size in prepared.model.graph.dims.items()}
        if theirs != ours:
            raise saved.refusal(
                f"does not fit this model: its run-time sizes are {theirs}, not {ours}; {AGAIN}"
            )
    return prepared


def run_model(
    model: str,
    options: Options,
    inputs: Path | None,
    backend: str | None,
    build: Path | None,
    dump: tuple[str, ...] = (),
    progress: Progress = silent,
) -> tuple[dict[str, Array], list[str]]:
    """The outputs, and notes on how the inputs were taken."""
    if dump and build:
        raise AscforgeError(
            "the kernels of a build folder keep their inner values to themselves; drop --build"
        )
    data = read_arrays(inputs) if inputs else None
    prepared = prepare(model, options, data, backend, build, dump=None if build else dump)
    loaded = prepared.model
    needed = {
        name: node for name, node in loaded.graph.inputs.items() if name not in loaded.state.inputs.values()
    }
    if needed and not inputs:
        wanted = ", ".join(f"{name!r} {node.type}" for name, node in needed.items())
        raise AscforgeError(f"the model needs {wanted}; give a file of arrays with --inputs", model)
    runner = replace(prepared, model=replace(loaded, data=loaded.data or Arrays({}))).runner()
    notes = list(runner.model.notes)
    outputs = runner.outputs(runner.given_inputs(notes), progress)
    return runner.model.show(trimmed(runner.model.graph, outputs)), notes
