"""Gathers the files of a build folder from the emitter and the host runtime."""

from collections.abc import Mapping

from ascforge.codegen.emit import emit_sources
from ascforge.codegen.manifest import MANIFEST, WEIGHTS, Content, format_manifest
from ascforge.codegen.project import project_files
from ascforge.codegen.weights import PackedWeights
from ascforge.ir.names import DEFAULT_NAME
from ascforge.ir.program import LoweredProgram


def build_files(
    program: LoweredProgram, options: Mapping[str, object], name: str = DEFAULT_NAME
) -> dict[str, Content]:
    """Everything in a build folder, by path. The manifest comes last."""
    from ascforge.runtime.host import host_files

    weights = PackedWeights(program)
    contents: dict[str, str | Content] = {**emit_sources(program), WEIGHTS: weights}
    contents |= {**project_files(program, name, weights.crc), **host_files()}
    files = {path: text.encode() if isinstance(text, str) else text for path, text in contents.items()}
    return {**files, MANIFEST: format_manifest(program, name, options, files).encode()}
