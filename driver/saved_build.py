"""Reads a build folder back for `--build`, and makes sure that it was compiled from this model."""

import json
from dataclasses import dataclass, replace
from itertools import zip_longest
from pathlib import Path
from typing import Any

from ascforge.codegen.build_folder import STAGING, locked
from ascforge.codegen.manifest import (
    FORMAT_VERSION,
    MANIFEST,
    WEIGHTS,
    describe_program,
    digest,
    pack_weights,
)
from ascforge.driver.options import Options, parse_amp, parse_shape
from ascforge.ir.dtypes import Shape
from ascforge.ir.errors import AscforgeError
from ascforge.ir.files import explained, read_bytes
from ascforge.ir.program import LoweredProgram
from ascforge.ir.target import find_target

_AGAIN = "compile the model again"
_OPTION_TYPES: dict[str, Any] = {
    "cores": int | None,
    "ub_bytes": int | None,
    "fuse": bool,
    "amp": str | None,
    "grad": bool,
    "seed": int,
}


@dataclass(frozen=True)
class SavedBuild:
    folder: Path
    options: Options
    shapes: dict[str, Shape]
    interface: dict[str, list[str]]
    weights_digest: object

    def merge(self, given: Options) -> Options:
        """The folder's options, which those on the command line may repeat but not contradict."""
        saved, usual = self.options.recorded(), Options().recorded()
        for key, value in given.recorded().items():
            if key != "seed" and value not in (usual[key], saved[key]):
                self._refuse(f"was compiled with {key}={saved[key]}, not {value}; leave the option out")
        if given.target is not None and find_target(given.target).part != self.options.chip().part:
            self._refuse(f"was compiled for {self.options.target}, not {given.target}; leave --target out")
        return replace(self.options, shapes=given.shapes, dims=given.dims, weights=given.weights)

    def check(self, program: LoweredProgram) -> None:
        """Kernel files may say anything, but they are launched and checked as `program` has them."""
        wanted = _interface(json.loads(json.dumps(describe_program(program))))
        for key, items in wanted.items():
            if (found := self.interface.get(key, [])) != items:
                theirs, ours = _differing(found, items), _differing(items, found)
                self._refuse(f"does not fit this model: its {key} have {theirs}, not {ours}; {_AGAIN}")
        if self.weights_digest != digest(WEIGHTS, pack_weights(program)):
            self._refuse(f"was compiled from other weights; give the same model and --weights, or {_AGAIN}")

    def notes(self) -> tuple[str, ...]:
        """The weights run as they stand too, and then a kernel would get the blame."""
        path = self.folder / WEIGHTS
        if path.is_file() and digest(WEIGHTS, read_bytes(path)) != self.weights_digest:
            return (f"{path} is not the file that was compiled; delete it to run on the model's weights",)
        return ()

    def _refuse(self, complaint: str) -> None:
        raise AscforgeError(f"this build {complaint}", str(self.folder))


def read_build(folder: Path) -> SavedBuild:
    path = folder / MANIFEST
    with explained("read the build folder", folder), locked(folder):
        found, interrupted = path.is_file(), (folder / STAGING).exists()
    if not found and interrupted:
        raise AscforgeError(f"a compile into this folder was killed halfway; {_AGAIN}", str(folder))
    if not found:
        raise AscforgeError(
            f"there is no {MANIFEST} here; give a folder that `compile -o` wrote", str(folder)
        )
    content = read_bytes(path)
    try:
        return _parse(folder, json.loads(content))
    except AscforgeError as error:
        raise AscforgeError(error.message, str(path)) from None
    except KeyError as error:
        raise AscforgeError(f"the field {error} is missing; {_AGAIN}", str(path)) from error
    except (ValueError, TypeError, AttributeError, RecursionError) as error:
        raise AscforgeError(f"this manifest is damaged ({error}); {_AGAIN}", str(path)) from error


def other_options(folder: Path, given: Options) -> list[str]:
    """Each option that the folder was compiled with and `given` does not repeat."""
    try:
        saved = read_build(folder).options
    except AscforgeError:
        return []
    before, now = ({"target": options.chip().name, **options.recorded()} for options in (saved, given))
    return [f"{key}={before[key]}, not {now[key]}" for key in before if before[key] != now[key]]


def _parse(folder: Path, manifest: Any) -> SavedBuild:
    if (version := manifest["format_version"]) != FORMAT_VERSION:
        raise AscforgeError(
            f"the format is version {version!r}, and only {FORMAT_VERSION} is known; {_AGAIN}"
        )
    recorded = {key: manifest["options"][key] for key in _OPTION_TYPES}
    for key, value in recorded.items():
        if not isinstance(value, _OPTION_TYPES[key]):
            raise AscforgeError(f"the option {key} cannot be {value!r}; {_AGAIN}")
    options = Options(str(manifest["target"]), **{**recorded, "amp": parse_amp(recorded["amp"])})
    options.chip()
    shapes = {t["name"]: parse_shape(t["shape"]) for t in (*manifest["outputs"], *manifest["inputs"])}
    return SavedBuild(folder, options, shapes, _interface(manifest), manifest["files"][WEIGHTS])


def _interface(manifest: Any) -> dict[str, list[str]]:
    """What a launcher relies on, keyed by how a message would name it."""

    def tensors(entries: Any) -> list[str]:
        return [f"{t['name']!r} {t['dtype']}{t['shape']}" for t in entries]

    facts = {role: tensors(manifest[role]) for role in ("inputs", "outputs")}
    facts["kernels"] = [str(kernel["name"]) for kernel in manifest["kernels"]]
    for kernel in manifest["kernels"]:
        facts[f"arguments of {kernel['name']}"] = tensors(kernel["arguments"])
        facts[f"launches of {kernel['name']}"] = [f"{kernel['cores']} {kernel['unit']} cores"]
    return facts


def _differing(items: list[str], others: list[str]) -> str:
    """The first item that is not matched, since a model may have hundreds."""
    unmatched = (item for item, other in zip_longest(items, others) if item != other)
    return next(unmatched) or "nothing more"
