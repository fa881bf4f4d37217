"""The command line. It parses arguments and prints; what only one command needs is imported there."""

import io
import sys
from pathlib import Path
from typing import Any

import click

from ascforge._arrays import write_arrays
from ascforge._build_folder import build_files, save_folder, stale_files
from ascforge._cli_support import FILE, PATH, Commands, choice, compile_options, reported, run_options, say
from ascforge._compile import lower
from ascforge._files import check_outputs, write_whole
from ascforge._models import load_model
from ascforge._options import Options
from ascforge._saved_build import other_options
from ascforge.codegen import terminal
from ascforge.codegen.manifest import MANIFEST, format_json
from ascforge.codegen.outcome import Status, counted, printable
from ascforge.ir.dtypes import DType, format_shape
from ascforge.ir.errors import AscforgeError
from ascforge.runtime.random_inputs import KINDS

__all__ = ["main"]

_STAGES = ("graph", "shapes", "tiles", "fused", "kernel", "source")


@click.group(cls=Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(package_name="ascforge", prog_name="ascforge")
def main() -> None:
    """Compile models into fused AscendC kernels, and check them without an NPU.

    MODEL is an .onnx or .pt2 file, file.py or file.py:function. The exit status is 0 for success, 1 for a
    mismatch or a failed check, and 2 for bad input.
    """
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


@main.command("compile")
@click.argument("model")
@click.option("-o", "--output", type=PATH, required=True, metavar="DIR", help="The build folder.")
@click.option("--check", is_flag=True, help="Write nothing; exit 1 with a diff if DIR is stale.")
@click.option("--force", is_flag=True, help="Overwrite files that were edited by hand.")
@reported
@compile_options
def compile_command(
    model: str, output: Path, check: bool, force: bool, options: Options, as_json: bool
) -> Status:
    """Write the kernels, their manifest, the weights and a host project."""
    if check and force:
        raise AscforgeError("--check writes nothing, so there is nothing to --force; drop one")
    with terminal.progress_bar():
        loaded = load_model(model, options)
        program = lower(loaded.graph, loaded.options).program
        files = build_files(program, loaded.options.recorded())
    if check:
        return _report_stale(output, stale_files(output, files), loaded.options, as_json)
    save_folder(output, files, force=force)
    for note in (*loaded.notes, *(f"{k.name}: {note}" for k in program.kernels for note in k.notes)):
        say("note", note)
    done = f"Wrote {counted(len(program.kernels), 'kernel')} for {program.target.name} to {output}"
    click.echo(files[MANIFEST].decode().rstrip() if as_json else printable(done))
    return Status.PASSED


def _report_stale(folder: Path, stale: dict[str, str], options: Options, as_json: bool) -> Status:
    if as_json:
        _print_json({"passed": not stale, "stale": stale})
    elif stale:
        terminal.show_code("".join(stale.values()), "diff")
        say("stale", f"{counted(len(stale), 'file')} in {folder}; compile again without --check")
    else:
        click.echo(printable(f"{folder} is up to date"))
    if stale and (others := other_options(folder, options)):
        say("note", f"{folder} was compiled with {'; '.join(others)}; to check it, give the same options")
    return Status.FAILED if stale else Status.PASSED


@main.command("inspect")
@click.argument("model")
@click.option("--stage", type=choice(*_STAGES), help="Print the program after this stage.")
@click.option("--kernel", metavar="NAME|N", help="One kernel: its buffers and its source.")
@click.option("--html", type=FILE, metavar="FILE", help="Write the whole report as one page.")
@click.option("--trace", type=FILE, metavar="FILE", help="Write the modelled timeline for Perfetto.")
@reported
@compile_options
def inspect_command(
    model: str, stage: str | None, kernel: str | None, options: Options, as_json: bool, **files: Path | None
) -> None:
    """Show the kernels, and why ops did not fuse."""
    from ascforge._inspect import inspect_model, stage_text

    written = [str(path) for path in files.values() if path]
    if stage and written:
        raise AscforgeError("--stage only prints text; drop it to write --html or --trace")
    with terminal.progress_bar():
        if stage:
            report = stage_text(model, options, stage, kernel)
        else:
            report = inspect_model(model, options, kernel, **files)
    if as_json:
        _print_json(report)
    elif written and kernel is None:
        click.echo(printable(f"Wrote {' and '.join(written)}"))
    elif stage:
        terminal.show_code(report["text"], "cpp" if stage == "source" else "text")
    elif kernel is not None:
        terminal.show_kernel(report)
    else:
        terminal.show_summary(report)


@main.command("run")
@click.argument("model")
@click.option("-o", "--output", type=FILE, required=True, metavar="OUT.npz", help="Where the outputs go.")
@run_options
@reported
@compile_options
def run_command(model: str, output: Path, as_json: bool, **arguments: Any) -> None:
    """Run a model on your inputs, and save its outputs."""
    from ascforge._runner import run_model

    check_outputs([output], [model, arguments["inputs"], arguments["options"].weights], arrays=True)
    with terminal.progress_bar() as progress:
        outputs, notes = run_model(model, progress=progress, **arguments)
    write_arrays(output, outputs)
    for note in notes:
        say("note", note)
    if as_json:
        listed = [{"name": k, "dtype": DType.of(x.dtype).short, "shape": x.shape} for k, x in outputs.items()]
        _print_json({"output": str(output), "outputs": listed, "notes": notes})
    else:
        types = ", ".join(f"{k!r} {DType.of(x.dtype)}{format_shape(x.shape)}" for k, x in outputs.items())
        click.echo(printable(f"Wrote {types} to {output}"))


@main.command("diff")
@click.argument("models", nargs=-1, required=True, metavar="MODEL|FOLDER...")
@click.option("--against", type=choice("reference", "onnxruntime"), help="The witness; reference by default.")
@click.option("--expected", type=PATH, help="Outputs to compare with, such as those saved from a device.")
@click.option("--input-set", "input_sets", type=choice(*KINDS, "all"), multiple=True, help="Inputs to draw.")
@click.option("--max-kernels", type=click.IntRange(min=0), metavar="N", help="Fail above N kernels.")
@click.option(
    "--max-us", type=click.FloatRange(min=0), metavar="T", help="Fail above T modelled microseconds."
)
@click.option("-j", "--jobs", type=click.IntRange(min=1), default=1, metavar="N", help="Models at a time.")
@click.option("--junit", type=FILE, metavar="FILE", help="Write the results as JUnit XML too.")
@click.option("--html", type=FILE, metavar="FILE", help="Write a page that shows where the errors lie.")
@run_options
@reported
@compile_options
def diff_command(
    models: tuple[str, ...], jobs: int, junit: Path | None, html: Path | None, as_json: bool, **arguments: Any
) -> Status:
    """Run the kernels and compare them with a reference."""
    from ascforge._diff import DiffJob
    from ascforge._diff_many import find_jobs, run_jobs
    from ascforge.codegen.junit import format_junit
    from ascforge.codegen.report import format_diff_page

    found, outcomes = find_jobs(models, DiffJob(None, **arguments)), []
    sources = [path for job in found for path in (job.model, job.inputs, job.expected, job.options.weights)]
    check_outputs([junit, html], sources)
    with terminal.progress_bar() as progress:
        for outcome in run_jobs(found, jobs, progress):
            outcomes.append(outcome)
            with progress.hidden():
                if outcome.status > Status.FAILED and len(found) == 1:
                    say("error", outcome.message)
                elif not as_json:
                    terminal.show_outcome(outcome)
    status = max(outcome.status for outcome in outcomes)
    if junit:
        write_whole(junit, format_junit(outcomes))
    if html:
        write_whole(html, format_diff_page(outcomes))
    if as_json:
        _print_json({"passed": not status, "results": [outcome.to_json() for outcome in outcomes]})
    elif len(outcomes) > 1:
        terminal.show_tally(outcomes)
    return status


@main.command("ops")
@reported
def ops_command(as_json: bool) -> None:
    """List the ops, and the ONNX ops that can be imported."""
    from ascforge.codegen.summary import list_ops
    from ascforge.compiler.frontend.onnx import supported_ops

    if as_json:
        _print_json({"ops": list_ops(), "onnx": supported_ops()})
    else:
        terminal.show_ops(list_ops(), supported_ops())


@main.command("targets")
@reported
def targets_command(as_json: bool) -> None:
    """List the chips."""
    from ascforge.codegen.summary import list_targets

    if as_json:
        _print_json({"targets": list_targets()})
    else:
        terminal.show_targets(list_targets())


def _print_json(document: object) -> None:
    click.echo(format_json(document))
