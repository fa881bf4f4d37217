"""What each command does and prints. What only one of them needs is imported there."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, cast

import click

from ascforge.codegen import terminal
from ascforge.codegen.build_folder import save_folder, stale_files
from ascforge.codegen.manifest import MANIFEST, format_json
from ascforge.codegen.outcome import Status, counted, counted_launches, printable
from ascforge.codegen.project import check_name
from ascforge.driver.arguments import pairs, say
from ascforge.driver.build import build_files, describe_build
from ascforge.driver.load import load_model
from ascforge.driver.options import Options
from ascforge.driver.program import lower_model
from ascforge.driver.saved_build import other_options
from ascforge.driver.user_files import check_result_paths, files_read
from ascforge.ir.dtypes import DType, format_shape
from ascforge.ir.errors import AscforgeError
from ascforge.ir.files import write_whole
from ascforge.runtime.array_files import write_arrays


def compile_command(
    model: str, output: Path, name: str, check: bool, force: bool, options: Options, as_json: bool
) -> Status:
    if check and force:
        raise AscforgeError("--check writes nothing, so there is nothing to --force; drop one")
    check_name(name)
    with terminal.progress_bar():
        with files_read() as sources:
            loaded = load_model(model, options)
        variants = lower_model(loaded).variants
        files = build_files(describe_build(variants, loaded.options, loaded.state, name))
    if check:
        return _report_stale(output, stale_files(output, files), loaded.options, name, as_json)
    save_folder(output, files, force=force, sources=sources)
    launches = [kernel for program in variants.programs for kernel in program.kernels]
    for note in (*loaded.notes, *(f"{k.name}: {note}" for k in launches for note in k.notes)):
        say("note", note)
    distinct = sum(len(program.sources) for program in variants.programs)
    if len(variants.programs) > 1:
        kernels = f"{counted(distinct, 'kernel')} in {len(variants.programs)} variants"
    else:
        kernels = counted_launches(len(launches), distinct)
    done = f"Wrote {kernels} for {variants.programs[0].target.name} to {output}"
    click.echo(cast(bytes, files[MANIFEST]).decode().rstrip() if as_json else printable(done))
    return Status.PASSED


def _report_stale(folder: Path, stale: dict[str, str], options: Options, name: str, as_json: bool) -> Status:
    if as_json:
        _print_json({"passed": not stale, "stale": stale})
    elif stale:
        terminal.show_code("".join(stale.values()), "diff")
        say("stale", f"{counted(len(stale), 'file')} in {folder}; compile again without --check")
    else:
        click.echo(printable(f"{folder} is up to date"))
    if stale and (others := other_options(folder, options, name)):
        say("note", f"{folder} was compiled with {'; '.join(others)}; to check it, give the same options")
    return Status.FAILED if stale else Status.PASSED


def inspect_command(
    model: str,
    stage: str | None,
    kernel: str | None,
    profile: Path | None,
    at: Sequence[str],
    options: Options,
    as_json: bool,
    **files: Path | None,
) -> None:
    from ascforge.driver.inspect import inspect_model, stage_text

    written = [str(path) for path in files.values() if path]
    if stage and written:
        raise AscforgeError("--stage only prints text; drop it to write --html or --trace")
    if profile and (stage or kernel is not None):
        raise AscforgeError("--profile compares every launch; drop --stage and --kernel")
    sizes = pairs("--at", at)
    with terminal.progress_bar():
        if stage:
            report = stage_text(model, options, stage, kernel, sizes)
        else:
            report = inspect_model(model, options, kernel, profile=profile, at=sizes, **files)
    if as_json:
        _print_json(report)
    elif (profile or written) and kernel is None:
        if profile:
            terminal.show_profile(report)
        if written:
            click.echo(printable(f"Wrote {' and '.join(written)}"))
    elif stage:
        terminal.show_code(report["text"], "cpp" if stage == "source" else "text")
    elif kernel is not None:
        terminal.show_kernel(report)
    else:
        terminal.show_summary(report)


def run_command(model: str, output: Path, as_json: bool, **arguments: Any) -> None:
    from ascforge.driver.run import run_model

    check_result_paths([output], [model, arguments["inputs"], arguments["options"].weights], arrays=True)
    with terminal.progress_bar() as progress, files_read() as sources:
        outputs, notes = run_model(model, progress=progress, **arguments)
    check_result_paths([output], sources, arrays=True)
    write_arrays(output, outputs)
    for note in notes:
        say("note", note)
    if as_json:
        listed = [{"name": k, "dtype": DType.of(x.dtype).short, "shape": x.shape} for k, x in outputs.items()]
        _print_json({"output": str(output), "outputs": listed, "notes": notes})
    else:
        types = ", ".join(f"{k!r} {DType.of(x.dtype)}{format_shape(x.shape)}" for k, x in outputs.items())
        click.echo(printable(f"Wrote {types} to {output}"))


def diff_command(
    models: tuple[str, ...], jobs: int, junit: Path | None, html: Path | None, as_json: bool, **arguments: Any
) -> Status:
    from ascforge.codegen.junit import format_junit
    from ascforge.codegen.report import format_diff_page
    from ascforge.driver.diff.job import DiffJob
    from ascforge.driver.diff.many import find_jobs, run_jobs

    arguments["at"] = pairs("--at", arguments["at"])
    found, outcomes = find_jobs(models, DiffJob(None, **arguments)), []
    sources = [path for job in found for path in (job.model, job.inputs, job.expected, job.options.weights)]
    check_result_paths([junit, html], sources)
    with terminal.progress_bar() as progress, files_read() as opened:
        for outcome in run_jobs(found, jobs, progress):
            outcomes.append(outcome)
            with progress.hidden():
                if outcome.status > Status.FAILED and len(found) == 1:
                    say("error", outcome.message)
                elif not as_json:
                    terminal.show_outcome(outcome)
    status = max(outcome.status for outcome in outcomes)
    check_result_paths([junit, html], opened)
    if junit:
        write_whole(junit, format_junit(outcomes))
    if html:
        write_whole(html, format_diff_page(outcomes))
    if as_json:
        _print_json({"passed": not status, "results": [outcome.to_json() for outcome in outcomes]})
    elif len(outcomes) > 1:
        terminal.show_tally(outcomes)
    return status


def ops_command(as_json: bool) -> None:
    from ascforge.codegen.summary import list_ops
    from ascforge.compiler.frontend.onnx import supported_ops

    if as_json:
        _print_json({"ops": list_ops(), "onnx": supported_ops()})
    else:
        terminal.show_ops(list_ops(), supported_ops())


def targets_command(as_json: bool) -> None:
    from ascforge.codegen.summary import list_targets

    if as_json:
        _print_json({"targets": list_targets()})
    else:
        terminal.show_targets(list_targets())


def _print_json(document: object) -> None:
    click.echo(format_json(document))
