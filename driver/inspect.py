"""Gathers what `inspect` shows."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ascforge.codegen.emit import emit_kernel
from ascforge.codegen.profile import compare_profile, read_profile
from ascforge.codegen.report import format_report, format_trace
from ascforge.codegen.summary import find_kernel, summarise, summarise_variants
from ascforge.driver.load import load_model
from ascforge.driver.options import Options
from ascforge.driver.program import lower_model
from ascforge.driver.sizes import chosen_sizes
from ascforge.driver.user_files import check_result_paths, files_read
from ascforge.ir.errors import AscforgeError
from ascforge.ir.files import write_whole
from ascforge.ir.graph_text import format_graph
from ascforge.ir.kernel_text import format_kernel, format_program
from ascforge.ir.program import LoweredProgram


def inspect_model(
    model: str,
    options: Options,
    kernel: str | None = None,
    html: Path | None = None,
    trace: Path | None = None,
    profile: Path | None = None,
    at: Mapping[str, str] | None = None,
) -> dict[str, Any]:
    """The summary of the whole program, or of one kernel with its source `text`. The files cover it all."""
    check_result_paths([html, trace], [model, options.weights, profile])
    tasks = read_profile(profile) if profile else None
    with files_read() as sources:
        loaded = load_model(model, options)
    check_result_paths([html, trace], sources)
    sizes = chosen_sizes(loaded.graph, at or {})
    variants = lower_model(loaded).variants
    program = variants.at(sizes)
    number = None if kernel is None else find_kernel(program, kernel)
    if html:
        write_whole(html, format_report(program, loaded.notes, variants))
    if trace:
        write_whole(trace, format_trace(program))
    summary = {**summarise(program), **summarise_variants(variants, program), "notes": loaded.notes}
    if tasks is not None:
        summary["profile"] = compare_profile(summary["kernels"], tasks)
    if number is None:
        return summary
    entry = summary["kernels"][number]
    edges = [
        refusal
        for refusal in summary["refusals"]
        if entry["name"] in (refusal["producer"]["kernel"], refusal["consumer"]["kernel"])
    ]
    return {**entry, "refusals": edges, "text": _source(program, entry["source"])}


def stage_text(
    model: str, options: Options, stage: str, kernel: str | None = None, at: Mapping[str, str] | None = None
) -> dict[str, Any]:
    if kernel is not None and stage not in ("tile", "kernel", "source"):
        raise AscforgeError(f"there are no kernels yet at the stage {stage}; drop --kernel")
    loaded = load_model(model, options)
    sizes = chosen_sizes(loaded.graph, at or {})
    if stage in ("graph", "shapes"):
        # These stages are wanted most for a model that cannot be lowered.
        return {
            "stage": stage,
            "text": format_graph(loaded.graph.at(sizes) if at else loaded.graph, types=stage == "shapes"),
        }
    compilation = lower_model(loaded).at(sizes)
    program = compilation.program
    chosen = program.kernels if kernel is None else (program.kernels[find_kernel(program, kernel)],)
    if stage == "source":
        paths = dict.fromkeys(map(program.source, chosen))
        text = "\n".join(_source(program, path) for path in paths)
    elif stage == "kernel":
        text = format_program(program) if kernel is None else format_kernel(*chosen)
    else:
        text = compilation.text(stage, None if kernel is None else find_kernel(program, kernel))
    return {"stage": stage, "text": text}


def _source(program: LoweredProgram, path: str) -> str:
    return emit_kernel(program.emitted.sources[path][0], program.emitted)
