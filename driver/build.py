"""Gathers the files of a build folder from the emitter and the host runtime."""

from collections.abc import Mapping

from ascforge.codegen.emit import emit_sources
from ascforge.codegen.manifest import MANIFEST, WEIGHTS, Content, format_manifest
from ascforge.codegen.weights import PackedWeights
from ascforge.ir.program import LoweredProgram


def build_files(program: LoweredProgram, options: Mapping[str, object]) -> dict[str, Content]:
    """Everything in a build folder, by path. The manifest comes last."""
    from ascforge.codegen.project import project_files
    from ascforge.runtime.host import host_files

    contents: dict[str, str | Content] = {**emit_sources(program)}
    contents |= {WEIGHTS: PackedWeights(program), **project_files(program), **host_files()}
    files = {path: text.encode() if isinstance(text, str) else text for path, text in contents.items()}
    return {**files, MANIFEST: format_manifest(program, options, files).encode()}
