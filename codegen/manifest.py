"""The facts about a program that manifest.json records."""

import hashlib
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeAlias

from ascforge.codegen.contents import BuildContents, PackedWeights
from ascforge.codegen.emit import emit_sources
from ascforge.codegen.formulas import formula
from ascforge.ir.dtypes import Shape
from ascforge.ir.kernel import Kernel
from ascforge.ir.kernel_identity import work_digest
from ascforge.ir.lengths import output_lengths
from ascforge.ir.program import GlobalTensor, LoweredProgram, Role, Variants
from ascforge.ir.sizes import is_fixed, tuned_sizes
from ascforge.ir.target import Memory
from ascforge.ir.timing import KernelTime, time_program
from ascforge.ir.traffic import footprint_bytes, moved_bytes

FORMAT_VERSION = 2
MANIFEST = "manifest.json"
WEIGHTS = "weights.bin"

Content: TypeAlias = bytes | PackedWeights
"""Of a file in a build folder."""


@dataclass(frozen=True)
class KernelInfo:
    """One launch. The fields are those of the manifest, except that `source` is the text itself."""

    name: str
    source: str = field(repr=False)
    unit: str
    ops: tuple[str, ...]
    cores: int
    tile: Shape
    ub_bytes: int
    footprint_bytes: int
    moved_bytes: int
    estimated_us: float
    bound: str
    """The pipe that limits the modelled time, or "memory" or "launch"."""
    notes: tuple[str, ...]


def describe_kernels(program: LoweredProgram) -> tuple[KernelInfo, ...]:
    sources = emit_sources(program.emitted)
    return tuple(
        KernelInfo(kernel.name, sources[program.source(kernel)], notes=kernel.notes, **figures)
        for kernel, figures in _with_figures(program)
    )


def describe_program(program: LoweredProgram, times: Sequence[KernelTime] | None = None) -> dict[str, Any]:
    """The manifest, but for what concerns the folder."""
    return {
        "format_version": FORMAT_VERSION,
        "model": program.model.name,
        "target": program.target.name,
        "part": program.target.part,
        "inputs": [_tensor(tensor, program) for tensor in program.with_role(Role.INPUT)],
        "outputs": [_output(tensor, program) for tensor in program.with_role(Role.OUTPUT)],
        "weight_bytes": program.arena_bytes(Role.WEIGHT),
        "workspace_bytes": program.arena_bytes(Role.WORKSPACE),
        "kernels": _launches(program, times),
    }


def describe_sizes(variants: Variants) -> list[dict[str, Any]]:
    return [
        {"name": name, "id": size.identifier, "low": size.low, "high": size.high}
        for name, size in variants.dims.items()
    ]


def describe_coverage(program: LoweredProgram) -> dict[str, Any]:
    """The sizes that a variant serves, and those that it is tuned for."""
    return {
        "ranges": {name: (size.low, size.high) for name, size in program.dims.items()},
        "measure": program.measure,
        "most": program.most,
        "tuned": tuned_sizes(program.dims),
    }


def format_manifest(build: BuildContents, files: Mapping[str, Content]) -> str:
    """`files` are the folder's other files. Their digests tell ours from the user's, and from edits."""
    variants = build.variants
    manifest = {
        **_with_work(variants.at(variants.upper_ends)),
        "weight_bytes": build.weights.nbytes,
        "workspace_bytes": variants.arena_bytes(Role.WORKSPACE),
        "state": [
            {"input": x.input.label, "output": x.output.label, "initial": x.initial and x.initial.offset}
            for x in build.state
        ],
        "sizes": describe_sizes(variants),
        "variants": [_variant(program) for program in variants.programs if variants.dims],
        "name": build.name,
        "options": build.options,
        "files": {path: digest(path, content) for path, content in files.items()},
    }
    return format_json(manifest) + "\n"


def _variant(program: LoweredProgram) -> dict[str, Any]:
    coverage = describe_coverage(program)
    return {**coverage, "kernels": _with_work(program.at(coverage["tuned"]))["kernels"]}


def _with_work(program: LoweredProgram) -> dict[str, Any]:
    description = describe_program(program)
    for entry, kernel in zip(description["kernels"], program.emitted.kernels, strict=True):
        entry["work"] = work_digest(kernel)
    return description


def format_json(document: object) -> str:
    """Indented, with each list of numbers on one line. No match lies in a string, which has no line break."""
    text = json.dumps(document, indent=2, allow_nan=False)
    return re.sub(r"\[\n([-\d,\s]+)\]", lambda match: f"[{' '.join(match[1].split())}]", text)


def digest(path: str, content: Content) -> str:
    """A checkout that turns line ends into CRLF has not edited anything."""
    if isinstance(content, PackedWeights):
        return content.digest
    return hashlib.sha256(content if path == WEIGHTS else content.replace(b"\r\n", b"\n")).hexdigest()


def file_digest(folder: Path, path: str) -> str:
    with (folder / path).open("rb") as file:
        return (
            hashlib.file_digest(file, "sha256").hexdigest() if path == WEIGHTS else digest(path, file.read())
        )


def _with_figures(
    program: LoweredProgram, times: Sequence[KernelTime] | None = None
) -> Iterator[tuple[Kernel, dict[str, Any]]]:
    for kernel, time in zip(program.kernels, times or time_program(program), strict=True):
        yield kernel, _figures(kernel, time, program)


def _figures(kernel: Kernel, time: KernelTime, program: LoweredProgram) -> dict[str, Any]:
    return {
        "unit": kernel.unit,
        "ops": tuple(origin.op for origin in kernel.origins),
        "cores": kernel.blocks,
        "tile": kernel.tile,
        "ub_bytes": max(section.used_bytes(Memory.UB) for section in kernel.sections),
        "footprint_bytes": footprint_bytes(kernel, program.tensors),
        "moved_bytes": moved_bytes(kernel),
        # Rounded, so that the last bits of a sum cannot make two machines disagree.
        "estimated_us": round(float(time.estimated_us), 3),
        "bound": time.bound,
    }


def _launches(program: LoweredProgram, times: Sequence[KernelTime] | None) -> list[dict[str, Any]]:
    both = zip(program.emitted.kernels, _with_figures(program, times), strict=True)
    return [_launch(kernel, figures, program) for kernel, (_, figures) in both]


def _launch(kernel: Kernel, figures: Mapping[str, Any], program: LoweredProgram) -> dict[str, Any]:
    arguments = [_argument(program.tensors[name], program) for name in kernel.params]
    free = {"cores_formula": formula(kernel.blocks), "sizes": [size.name for size in kernel.sizes]}
    return {
        "name": kernel.name,
        "source": program.source(kernel),
        **figures,
        "arguments": arguments,
        "reads": len(kernel.reads),
        "updates": kernel.updates,
        **(free if program.bound else {}),
    }


def _tensor(tensor: GlobalTensor, program: LoweredProgram) -> dict[str, Any]:
    general = program.emitted.tensors[tensor.name].type.shape
    free = {} if is_fixed(general) else {"shape_formula": list(map(formula, general))}
    return {"name": tensor.label, "dtype": tensor.type.dtype.short, "shape": tensor.type.shape, **free}


def _output(tensor: GlobalTensor, program: LoweredProgram) -> dict[str, Any]:
    known = output_lengths(program.model)
    lengths = [known.get((tensor.label, axis)) for axis in range(tensor.type.rank)]
    return {**_tensor(tensor, program), **({"lengths": lengths} if any(lengths) else {})}


def _argument(tensor: GlobalTensor, program: LoweredProgram) -> dict[str, Any]:
    place = {"offset": tensor.offset} if tensor.role in (Role.WEIGHT, Role.WORKSPACE) else {}
    return {**_tensor(tensor, program), "role": tensor.role.value, **place, "id": tensor.name}
