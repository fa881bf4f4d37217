"""Gathers the files of a build folder from the emitter and the host runtime."""

from ascforge.codegen.contents import BuildContents
from ascforge.codegen.emit import emit_sources
from ascforge.codegen.manifest import MANIFEST, WEIGHTS, Content, format_manifest
from ascforge.codegen.project import project_files
from ascforge.driver.options import Options
from ascforge.driver.state import State
from ascforge.ir.names import DEFAULT_NAME
from ascforge.ir.program import Variants


def describe_build(
    variants: Variants, options: Options, state: State, name: str = DEFAULT_NAME
) -> BuildContents:
    return BuildContents(
        variants, name, options.recorded() | options.bindings(), state.initial, state.hidden_outputs
    )


def build_files(build: BuildContents) -> dict[str, Content]:
    """Everything in a build folder, by path. The manifest comes last."""
    from ascforge.runtime.host import host_files

    sources = (source for program in build.variants.programs for source in emit_sources(program).items())
    contents: dict[str, str | Content] = {**dict(sources), WEIGHTS: build.weights}
    contents |= {**project_files(build), **host_files()}
    files = {path: text.encode() if isinstance(text, str) else text for path, text in contents.items()}
    return {**files, MANIFEST: format_manifest(build, files).encode()}
