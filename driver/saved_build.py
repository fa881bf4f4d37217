"""Reads a build folder back for `--build`: its options, and the launches that its manifest lists."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ascforge.codegen.build_folder import opened
from ascforge.codegen.formulas import evaluate_formula
from ascforge.codegen.manifest import FORMAT_VERSION, MANIFEST, WEIGHTS, file_digest
from ascforge.driver.format_1 import migrate_manifest
from ascforge.driver.options import Options, parse_amp, parse_extent
from ascforge.driver.sizes import Ranges, Sizes, format_sizes
from ascforge.ir.dtypes import DType, Shape, TensorType
from ascforge.ir.errors import AscforgeError
from ascforge.ir.files import explained, read_bytes
from ascforge.ir.limits import check_size
from ascforge.ir.program import GlobalTensor, Role, is_served
from ascforge.ir.sizes import Dim, is_fixed
from ascforge.ir.target import Target, Unit, find_target

AGAIN = "compile the model again"
_OPTION_TYPES: dict[str, Any] = {
    "cores": int | None,
    "ub_bytes": int | None,
    "fuse": bool,
    "amp": str | None,
    "hf32": bool,
    "grad": bool,
    "seed": int,
}
_DTYPES = {dtype.short: dtype for dtype in DType}
_MAX_BLOCKS = 1024
_CORES_PER_BLOCK = {
    "vector": {Unit.VECTOR: 1},
    "cube": {Unit.CUBE: 1},
    "mix": {Unit.CUBE: 1, Unit.VECTOR: 2},
}


@dataclass(frozen=True)
class SavedLaunch:
    name: str
    function: str
    cores: Mapping[Unit, int]
    reads: tuple[str, ...]
    writes: tuple[str, ...]
    updates: tuple[str, ...]
    ops: tuple[str, ...]
    estimated_us: float
    sizes: tuple[int, ...]
    work: str | None
    """Its `work_digest`, which version 1 lacks."""


@dataclass(frozen=True)
class SavedBuild:
    folder: Path
    name: str
    options: Options
    target: Target
    tensors: Mapping[str, GlobalTensor]
    launches: tuple[SavedLaunch, ...]
    digests: Mapping[str, str]
    """Of each file as it was compiled."""
    state: Mapping[str, str]
    """For an output, the input in whose memory it lives."""
    variants: tuple[Ranges, ...]
    manifest: Any
    """With run-time sizes, the tensors and the launches above are those for one value of each."""

    def at(self, sizes: Sizes) -> "SavedBuild":
        with _reading(self.folder):
            return _parse(self.folder, self.manifest, sizes) if self.variants else self

    @property
    def shapes(self) -> dict[str, Shape]:
        roles = (Role.OUTPUT, Role.INPUT)
        return {t.label: t.type.shape for role in roles for t in self.tensors.values() if t.role is role}

    @property
    def is_format_1(self) -> bool:
        """Then it has no state and no digests of work, and its kernels take the chip's cruder calls bare."""
        return bool(self.manifest["format_version"] == 1)

    def merge(self, given: Options) -> Options:
        """The folder's options, which those on the command line may repeat but not contradict."""
        saved, usual = self.options.recorded(), Options().recorded()
        for key, value in given.recorded().items():
            if key != "seed" and value not in (usual[key], saved[key]):
                raise self.refusal(f"was compiled with {key}={saved[key]}, not {value}; leave the option out")
        if given.target is not None and find_target(given.target).part != self.options.chip().part:
            complaint = f"was compiled for {self.options.target}, not {given.target}; leave --target out"
            raise self.refusal(complaint)
        for option, values in given.bindings().items():
            for name, value in values.items():
                if option != "state" and self.options.bindings().get(option, {}).get(name) != value:
                    raise self.refusal(f"was not compiled for {name}={value}; leave the option out")
        free = {entry["name"] for entry in self.manifest["inputs"] if "shape_formula" in entry}
        fixed = [name for name, n in given.dims.items() if name in self.options.dims and is_fixed(n)]
        fixed += [name for name, shape in given.shapes.items() if name in free and is_fixed(shape)]
        if fixed:
            way_out = "leave the option out, and choose the sizes with --inputs or diff's --at"
            raise self.refusal(f"was compiled for a range of {fixed[0]!r}; {way_out}")
        return replace(
            self.options,
            shapes={**given.shapes, **self.options.shapes},
            dims={**given.dims, **self.options.dims},
            weights=given.weights,
            state={**self.options.state, **given.state},
        )

    def is_edited(self, path: str) -> bool:
        file = self.folder / path
        with explained("read this file", file):
            return file.is_file() and file_digest(self.folder, path) != self.digests.get(path)

    def refusal(self, complaint: str) -> AscforgeError:
        return AscforgeError(f"this build {complaint}", str(self.folder))


def read_build(folder: Path) -> SavedBuild:
    path = folder / MANIFEST
    with explained("read the build folder", folder), opened(folder):
        if not path.is_file():
            raise AscforgeError(
                f"there is no {MANIFEST} here; give a folder that `compile -o` wrote", str(folder)
            )
        content = read_bytes(path)
    with _reading(folder):
        return _parse(folder, json.loads(content))


@contextmanager
def _reading(folder: Path) -> Iterator[None]:
    path = folder / MANIFEST
    try:
        yield
    except AscforgeError as error:
        raise AscforgeError(error.message, str(path)) from None
    except KeyError as error:
        raise AscforgeError(f"the field {error} is missing; {AGAIN}", str(path)) from error
    except (ValueError, TypeError, AttributeError, RecursionError, OverflowError) as error:
        raise AscforgeError(f"this manifest is damaged ({error}); {AGAIN}", str(path)) from error


def other_options(folder: Path, given: Options, name: str) -> list[str]:
    """Each option that the folder was compiled with and `given` does not repeat."""
    try:
        saved = read_build(folder)
    except AscforgeError:
        return []
    before, now = (
        {"name": prefix, "target": options.chip().name, **options.recorded()} | options.bindings()
        for prefix, options in ((saved.name, saved.options), (name, given))
    )
    return [f"{key}={before[key]}, not {now.get(key)}" for key in before if before[key] != now.get(key)]


def _parse(folder: Path, manifest: Any, sizes: Sizes | None = None) -> SavedBuild:
    if (version := manifest["format_version"]) not in range(1, FORMAT_VERSION + 1):
        raise AscforgeError(
            f"the format is version {version!r}, and this ascforge knows 1 to {FORMAT_VERSION}; "
            f"upgrade ascforge, or {AGAIN}"
        )
    whole = manifest = migrate_manifest(manifest) if version == 1 else manifest
    manifest = _at(manifest, sizes or {size["name"]: size["high"] for size in manifest["sizes"]})
    recorded = {key: {"hf32": False, **manifest["options"]}[key] for key in _OPTION_TYPES}
    for key, value in recorded.items():
        if not isinstance(value, _OPTION_TYPES[key]):
            raise AscforgeError(f"the option {key} cannot be {value!r}; {AGAIN}")
    options = Options(str(manifest["target"]), **{**recorded, "amp": parse_amp(recorded["amp"])})
    given = Options.parse(**{key: manifest["options"].get(key) for key in ("shapes", "dims", "state")})
    options = replace(options, shapes=given.shapes, dims=given.dims, state=given.state)
    target = replace(replace(options, target=str(manifest["part"])).chip(), name=options.chip().name)
    tensors = _tensors(manifest)
    launches = tuple(map(_launch, manifest["kernels"]))
    written = {name for launch in launches for name in launch.writes}
    for tensor in tensors.values():
        if tensor.role in (Role.OUTPUT, Role.WORKSPACE) and tensor.type.size and tensor.home not in written:
            raise ValueError(f"no kernel writes {tensor.label!r}")
    digests = {**manifest["files"], WEIGHTS: manifest["files"][WEIGHTS]}
    state = {str(entry["output"]): str(entry["input"]) for entry in manifest["state"]}
    variants = tuple(map(_ranges, manifest["variants"]))
    return SavedBuild(
        folder, str(manifest["name"]), options, target, tensors, launches, digests, state, variants, whole
    )


def _ranges(variant: Any) -> Ranges:
    return {
        str(name): Dim(name, *map(parse_extent, (low, high, variant["tuned"][name])))
        for name, (low, high) in variant["ranges"].items()
    }


def _at(manifest: Any, sizes: Sizes) -> Any:
    """With the launches of the first variant that serves these sizes, and numbers for its formulas."""
    values = {size["id"]: sizes[size["name"]] for size in manifest["sizes"]}

    def tensors(entries: Any) -> list[Any]:
        return [
            {**x, "shape": [evaluate_formula(text, values) for text in x["shape_formula"]]}
            if "shape_formula" in x
            else x
            for x in entries
        ]

    def launch(entry: Any) -> Any:
        given = [sizes[name] for name in entry["sizes"]]
        cores = evaluate_formula(entry["cores_formula"], values)
        return {**entry, "arguments": tensors(entry["arguments"]), "cores": cores, "size_values": given}

    if not values:
        return manifest
    fitting = (x for x in manifest["variants"] if is_served(sizes, _ranges(x), x["measure"], x["most"]))
    if not (serving := next(fitting, None)):
        raise ValueError(f"no variant serves {format_sizes(sizes)}")
    ends = {role: tensors(manifest[role]) for role in ("inputs", "outputs")}
    return {**manifest, **ends, "kernels": list(map(launch, serving["kernels"]))}


def _tensors(manifest: Any) -> dict[str, GlobalTensor]:
    """The inputs and the outputs come first, in the model's order."""
    arguments = [argument for kernel in manifest["kernels"] for argument in kernel["arguments"]]
    ids = {(argument["role"], argument["name"]): argument["id"] for argument in arguments}
    ends = [
        {**entry, "role": role, "id": ids.get((role, entry["name"]), f"UNUSED_{role}_{at}")}
        for role in ("input", "output")
        for at, entry in enumerate(manifest[f"{role}s"])
    ]
    tensors: dict[str, GlobalTensor] = {}
    for tensor in map(_tensor, (*ends, *arguments, *_other_weights(manifest, arguments))):
        if vars(tensors.setdefault(tensor.name, tensor)) != vars(tensor):
            raise ValueError(f"two tensors have the id {tensor.name}")
    places = {(end["role"], end["name"]): end["id"] for end in ends}
    for entry in manifest["state"]:
        output = tensors[places["output", entry["output"]]]
        tensors[output.name] = replace(output, within=places["input", entry["input"]])
    for role in (Role.WEIGHT, Role.WORKSPACE):
        end = max((t.offset + t.type.nbytes for t in tensors.values() if t.role is role), default=0)
        room = manifest[f"{role.value}_bytes"]
        if end > room or (end < room and not (manifest["sizes"] and role is Role.WORKSPACE)):
            raise ValueError(f"the {role.value} tensors end at byte {end}, and not at {role.value}_bytes")
    return tensors


def _other_weights(manifest: Any, arguments: Sequence[Any]) -> list[Any]:
    """What else weights.bin holds: those of other variants, and the first values of state."""
    inputs = {entry["name"]: entry for entry in manifest["inputs"]}
    launches = (kernel for variant in manifest["variants"] for kernel in variant["kernels"])
    others = [argument for kernel in launches for argument in kernel["arguments"]]
    others += [
        {**inputs[entry["input"]], "role": "weight", "offset": entry["initial"]}
        for entry in manifest["state"]
        if entry["initial"] is not None
    ]
    used = {argument["offset"] for argument in arguments if argument["role"] == "weight"}
    weights = {x["offset"]: x for x in others if x["role"] == "weight" and x["offset"] not in used}
    return [{**entry, "id": f"UNUSED_weight_{offset}"} for offset, entry in weights.items()]


def _tensor(entry: Any) -> GlobalTensor:
    if entry["dtype"] not in _DTYPES:
        raise ValueError(f"{entry['dtype']!r} is not a type")
    type, role = (
        TensorType(_DTYPES[entry["dtype"]], tuple(map(parse_extent, entry["shape"]))),
        Role(entry["role"]),
    )
    check_size(type, repr(entry["name"]))
    offset = parse_extent(entry["offset"]) if role in (Role.WEIGHT, Role.WORKSPACE) else 0
    return GlobalTensor(_identifier(entry["id"]), str(entry["name"]), type, role, offset)


def _launch(entry: Any) -> SavedLaunch:
    function = re.fullmatch(r"kernels/(.*)\.cpp", entry["source"])
    if not function:
        raise ValueError(f"{entry['source']!r} is not a .cpp file in kernels/")
    if entry["unit"] not in _CORES_PER_BLOCK:
        raise ValueError(f"{entry['unit']!r} is not a unit")
    if entry["cores"] not in range(1, _MAX_BLOCKS + 1):
        raise ValueError(f"a launch takes 1 to {_MAX_BLOCKS} blocks, not {entry['cores']!r}")
    names, reads = tuple(argument["id"] for argument in entry["arguments"]), parse_extent(entry["reads"])
    return SavedLaunch(
        name=_identifier(entry["name"]),
        function=_identifier(function[1]),
        cores={unit: each * int(entry["cores"]) for unit, each in _CORES_PER_BLOCK[entry["unit"]].items()},
        reads=names[:reads],
        writes=names[reads:],
        updates=tuple(name for name in names[reads:] if name in entry["updates"]),
        ops=tuple(map(str, entry["ops"])),
        estimated_us=float(entry["estimated_us"]),
        sizes=tuple(entry.get("size_values", ())),
        work=entry["work"] and str(entry["work"]),
    )


def _identifier(text: str) -> str:
    if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]{0,200}", text):
        raise ValueError(f"{text!r} is not an identifier")
    return text
