"""The steps that `run` and `diff` share: load a model to suit its data, compile it, launch it."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from ascforge.codegen.summary import summarise
from ascforge.driver.backends import Progress, check_memory, choose_backend, launch_all, silent
from ascforge.driver.inputs import fit_inputs
from ascforge.driver.load import load_model
from ascforge.driver.model import Declared, Hints, Model
from ascforge.driver.options import Options
from ascforge.driver.probes import with_dumps
from ascforge.driver.program import Program, lower
from ascforge.driver.saved_build import SavedBuild, read_build
from ascforge.driver.saved_program import SavedProgram, saved_program
from ascforge.driver.state import with_state
from ascforge.driver.stateless import without_state
from ascforge.ir.dtypes import Array
from ascforge.ir.errors import AscforgeError, VerifyError
from ascforge.ir.program import LoweredProgram
from ascforge.runtime.array_files import Arrays, read_arrays
from ascforge.runtime.launch import Launch, collect_outputs
from ascforge.runtime.reference import run_graph


@dataclass(frozen=True)
class Runner:
    model: Model
    program: LoweredProgram | None
    """None on the reference backend, which needs no kernels."""
    backend: str
    build: Path | None = None

    def given_inputs(self, notes: list[str]) -> dict[str, Array]:
        """The user's data. State that it leaves out is as before a first run."""
        graph, data = self.model.graph, self.model.data or Arrays({})
        return fit_inputs(graph, with_state(data, graph.inputs, self.model.state.at_start(graph)), notes)

    def launches(self, inputs: Mapping[str, Array], progress: Progress = silent) -> Iterator[Launch]:
        assert self.program is not None
        return launch_all(self.program, inputs, self.backend, self.build, progress)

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


def prepare(
    model: object,
    options: Options,
    data: Arrays | None,
    backend: str | None,
    build: Path | None,
    *,
    declared: Declared | None = None,
    dump: tuple[str, ...] | None = None,
) -> Runner:
    backend = choose_backend(backend, build)
    saved = read_build(build) if build else None
    if isinstance(model, Program):
        if options != Options(seed=options.seed):
            raise AscforgeError("a Program is compiled already; pass its options to `compile` instead")
        lowered = model._lowered
        check_memory(lowered.model)
        program = None if backend == "reference" else lowered
        compiled = Model(
            lowered.model, options, data, second_opinion=model._second_opinion, state=model._state
        )
        return _checked(Runner(compiled, program, backend, build), saved)
    options = saved.merge(options) if saved else options
    options.chip()
    loaded = load_model(model, options, Hints(data, saved.shapes if saved else {}, declared, dump))
    loaded = without_state(loaded, saved) if saved else loaded
    loaded = replace(loaded, graph=with_dumps(loaded.graph, dump)) if dump else loaded
    if backend == "reference" and options.amp:
        raise AscforgeError("the reference runs a model in its own types; drop --amp or change the backend")
    check_memory(loaded.graph)
    try:
        program = None if backend == "reference" else lower(loaded.graph, loaded.options).program
    except (AscforgeError, VerifyError):
        if not saved:
            raise
        program = None  # a saved build runs whatever this compiler makes of its model
    return _checked(Runner(loaded, program, backend, build), saved)


def _checked(runner: Runner, saved: SavedBuild | None) -> Runner:
    """Before any input is drawn."""
    if runner.program and runner.backend == "sim":
        from ascforge.runtime import sim

        sim.check_memory(runner.program)
    if saved:
        model = runner.model
        program, notes = saved_program(saved, model.graph, runner.program)
        return replace(runner, program=program, model=replace(model, notes=(*model.notes, *notes)))
    return runner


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
    runner = prepare(model, options, data, backend, build, dump=None if build else dump)
    graph, notes = runner.model.graph, list(runner.model.notes)
    needed = {
        name: node for name, node in graph.inputs.items() if name not in runner.model.state.inputs.values()
    }
    if needed and not inputs:
        wanted = ", ".join(f"{name!r} {node.type}" for name, node in needed.items())
        raise AscforgeError(f"the model needs {wanted}; give a file of arrays with --inputs", model)
    return runner.model.show(runner.outputs(runner.given_inputs(notes), progress)), notes
