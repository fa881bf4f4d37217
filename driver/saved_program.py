"""Turns a saved build into a program that can be launched and checked, and refuses another model's.

The manifest alone says what is launched. Compiling the model afresh serves only as evidence: it lends its
reference to each launch that provably does the same work, and shows whether the weights are the model's.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import zip_longest

import numpy as np

from ascforge.codegen.contents import PackedWeights
from ascforge.codegen.emit import emit_kernel
from ascforge.codegen.manifest import WEIGHTS, digest
from ascforge.codegen.outcome import counted
from ascforge.driver.backends import launch_all
from ascforge.driver.saved_build import AGAIN, SavedBuild, SavedLaunch
from ascforge.ir.dtypes import Array, DType, TensorType, widen
from ascforge.ir.errors import KernelError
from ascforge.ir.files import explained
from ascforge.ir.graph import Graph, Node, Origin
from ascforge.ir.kernel import Kernel, Section
from ascforge.ir.kernel_identity import work_digest
from ascforge.ir.ops import lookup
from ascforge.ir.ops.schema import Kind
from ascforge.ir.program import GlobalTensor, LoweredProgram, Role
from ascforge.runtime.launch import collect_outputs
from ascforge.runtime.reference import run_graph

_OTHER_WEIGHTS = f"was compiled from other weights; give the same model and --weights, or {AGAIN}"
_OTHER_MODEL = (
    f"has no edits, yet does not give this model's outputs; give its own model and weights, or {AGAIN}"
)
_LISTED_NAMES = 4
_GROSS_ERROR = 0.1
"""A mean relative error that is beyond any rounding, that of mixed precision included."""
_FOLDING_ERROR = 1e-6
"""How far, relatively, two compilers' roundings of one folded constant may lie apart."""


@dataclass(frozen=True, eq=False)
class SavedProgram(LoweredProgram):
    """Its sections have no bodies, and a reference that cannot be had has no outputs."""

    launches: tuple[SavedLaunch, ...] = field(kw_only=True)

    @cached_property
    def functions(self) -> Mapping[str, str]:
        return {launch.name: launch.function for launch in self.launches}

    @cached_property
    def size_arguments(self) -> Mapping[str, tuple[int, ...]]:
        return {launch.name: launch.sizes for launch in self.launches}


def saved_program(
    saved: SavedBuild, model: Graph, fresh: LoweredProgram | None, packed: Sequence[GlobalTensor]
) -> tuple[SavedProgram, list[str]]:
    """The program, and notes on what is not as compiled or cannot be checked.

    `fresh` may be lacking. `packed` are the weights that its whole build would have.
    """
    _check_interface(saved, model)
    program = SavedProgram(saved.target, model, saved.tensors, (), launches=saved.launches)
    own = [*packed, *_constants(model)]
    rebuilt = _rebuild_weights(program, own, saved.digests[WEIGHTS])
    program = rebuilt or _read_weights(program, saved)
    twins = _find_twins(saved, program, fresh) if fresh else {}
    kernels = tuple(_kernel(launch, twins.get(launch.name), program, saved) for launch in saved.launches)
    program = replace(program, kernels=kernels)
    edited = [path for path in (*program.sources, WEIGHTS) if saved.is_edited(path)]

    notes = []
    if WEIGHTS in edited:
        way_out = "delete it to run on the model's weights" if rebuilt else f"restore it, or {AGAIN}"
        notes.append(f"{saved.folder / WEIGHTS} is not the file that was compiled; {way_out}")
    if unchecked := [kernel for kernel in kernels if not kernel.reference.outputs]:
        other_weights = not rebuilt and not _holds_only(program, own)
        complaint = _other_ops(program, fresh) or (_OTHER_WEIGHTS if other_weights else None)
        # Either difference may be one between two compilers, so the outputs decide.
        if complaint and _outputs_depart(program, saved):
            raise saved.refusal(
                complaint + (f", unless the edit to {_listed(edited)} is wrong" if edited else "")
            )
        if not complaint and not edited and _outputs_depart(program, saved, grossly=True):
            raise saved.refusal(_OTHER_MODEL)
        notes.append(_unchecked_note(program, unchecked, edited))
    return program, notes


def _check_interface(saved: SavedBuild, model: Graph) -> None:
    for role, nodes in ((Role.INPUT, model.inputs), (Role.OUTPUT, model.outputs)):
        found = [f"{t.label!r} {_spaced(t.type)}" for t in saved.tensors.values() if t.role is role]
        wanted = [f"{name!r} {_spaced(node.type)}" for name, node in nodes.items()]
        for theirs, ours in zip_longest(found, wanted, fillvalue="nothing more"):
            if theirs != ours:
                raise saved.refusal(
                    f"does not fit this model: its {role.value}s have {theirs}, not {ours}; {AGAIN}"
                )


def _spaced(type: TensorType) -> str:
    return f"{type.dtype}{list(type.shape)}"


def _constants(model: Graph) -> Iterator[GlobalTensor]:
    for node in model.nodes:
        if node.is_constant:
            yield GlobalTensor("", model.names.get(node, ""), node.type, Role.WEIGHT, data=node.data)


def _rebuild_weights(program: SavedProgram, own: Sequence[GlobalTensor], wanted: str) -> SavedProgram | None:
    """With the model's own weights in the manifest's places, if that gives the file as compiled."""
    alike: defaultdict[object, list[GlobalTensor]] = defaultdict(list)
    for tensor in own:
        alike[tensor.label, tensor.type].append(tensor)
    tensors = dict(program.tensors)
    for tensor in sorted(program.with_role(Role.WEIGHT), key=lambda tensor: tensor.offset):
        if not (found := alike[tensor.label, tensor.type]):
            return None
        source = found.pop(0) if len(found) > 1 else found[0]
        tensors[tensor.name] = replace(source, name=tensor.name, offset=tensor.offset)
    rebuilt = replace(program, tensors=tensors)
    return rebuilt if PackedWeights(rebuilt.with_role(Role.WEIGHT)).digest == wanted else None


def _read_weights(program: SavedProgram, saved: SavedBuild) -> SavedProgram:
    path, size = saved.folder / WEIGHTS, program.arena_bytes(Role.WEIGHT)
    if not path.is_file() or not path.stat().st_size == size > 0:
        raise saved.refusal(
            f"was compiled from other weights, or packed them otherwise than this version does, and lacks "
            f"its {WEIGHTS} of {size:,} bytes; restore that file, or {AGAIN}"
        )
    with explained("read this file", path):
        packed = np.memmap(path, np.uint8, "r")
    tensors = dict(program.tensors)
    for tensor in program.with_role(Role.WEIGHT):
        data = packed[tensor.offset :][: tensor.type.nbytes].view(tensor.type.dtype.numpy)
        tensors[tensor.name] = replace(tensor, data=data.reshape(tensor.type.shape))
    return replace(program, tensors=tensors)


def _find_twins(saved: SavedBuild, program: SavedProgram, fresh: LoweredProgram) -> dict[str, Kernel]:
    """By launch, the fresh kernel that does the same work with the same weights.

    The manifest's digest of the work proves that. In version 1 only the digest of the source can.
    """
    alone = replace(fresh, kernels=())  # so that no header mentions other launches
    alike: defaultdict[object, list[Kernel]] = defaultdict(list)
    for kernel, emitted in zip(fresh.kernels, fresh.emitted.kernels, strict=True):
        proof = digest("", emit_kernel(kernel, alone).encode()) if saved.is_format_1 else work_digest(emitted)
        alike[proof, *(_described(fresh.tensors[name]) for name in kernel.params)].append(kernel)

    pairs = []
    for launch in saved.launches:
        proof = str(launch.work or saved.digests.get(f"kernels/{launch.function}.cpp"))
        arguments = [program.tensors[name] for name in launch.reads + launch.writes]
        if found := alike[proof, *map(_described, arguments)]:
            kernel = found.pop(0)
            both = zip(arguments, (fresh.tensors[name] for name in kernel.params), strict=True)
            weights = [(a.data, b.data) for a, b in both if a.data is not b.data]
            pairs.append((launch.name, kernel, weights))
    same_work = len(pairs) == len(saved.launches) == len(fresh.kernels)
    if same_work and not all(_close(*map(np.asarray, two)).all() for *_, weights in pairs for two in weights):
        raise saved.refusal(_OTHER_WEIGHTS)
    return {
        name: kernel
        for name, kernel, weights in pairs
        if all(np.asarray(a).tobytes() == np.asarray(b).tobytes() for a, b in weights)
    }


def _described(tensor: GlobalTensor) -> object:
    return tensor.label, tensor.type, tensor.role


def _close(first: Array, second: Array) -> Array:
    if not DType.of(first.dtype).is_float:
        return np.asarray(first == second)
    return np.isclose(widen(first), widen(second), rtol=_FOLDING_ERROR, atol=0, equal_nan=True)


def _kernel(launch: SavedLaunch, twin: Kernel | None, program: SavedProgram, saved: SavedBuild) -> Kernel:
    sections = tuple(Section(unit, cores, {}, ()) for unit, cores in launch.cores.items())
    params = launch.reads + launch.writes
    if twin:
        reads, writes = params[: len(twin.reads)], params[len(twin.reads) :]
        reference = _renamed(twin.reference, dict(zip(twin.params, params, strict=True)))
        kernel = replace(twin, name=launch.name, sections=sections, reference=reference)
        return replace(kernel, reads=reads, writes=writes, updates=launch.updates)
    origins = tuple(Origin(op, f"kernel {launch.name}") for op in launch.ops)
    # All that is known of its work is the types that it may compute in, which set the outputs' tolerance.
    dtypes = {program.tensors[name].type.dtype for name in params} | {saved.options.amp}
    origin = Origin("", launch.name)
    nodes = [
        Node("const", (), TensorType(dtype, ()), origin, {"value": np.zeros((), dtype.numpy)})
        for dtype in DType
        if dtype in dtypes
    ]
    reference = Graph("kernel", nodes, {}, {}, {})
    return Kernel(
        launch.name, sections, launch.reads, launch.writes, reference, origins, (), (), updates=launch.updates
    )


def _renamed(graph: Graph, names: Mapping[str, str]) -> Graph:
    inputs, outputs = ({names[k]: node for k, node in ends.items()} for ends in (graph.inputs, graph.outputs))
    return Graph(graph.name, graph.nodes, inputs, outputs, {n: names[k] for n, k in graph.names.items()})


def _other_ops(program: SavedProgram, fresh: LoweredProgram | None) -> str | None:
    """Views do not count, since it depends on the schedule whether a kernel lists them.

    A chore, such as `Pad for Conv`, counts as its op.
    """
    theirs = {op.rpartition(" for ")[2] for launch in program.launches for op in launch.ops}
    origins = {node: node.origin.parts for node in program.model.nodes}
    if foreign := theirs - {origin.op for parts in origins.values() for origin in parts}:
        return (
            f"does not fit this model: it computes {_listed(sorted(foreign))}, which the model lacks; {AGAIN}"
        )
    work = {
        o.op for n, parts in origins.items() if n.inputs and lookup(n.op).kind is not Kind.VIEW for o in parts
    }
    lowered = {origin.op for kernel in (fresh.kernels if fresh else ()) for origin in kernel.origins}
    if missing := (work & lowered) - theirs:
        return f"does not fit this model: it does not compute {_listed(sorted(missing))}; {AGAIN}"
    return None


def _holds_only(program: SavedProgram, own: Sequence[GlobalTensor]) -> bool:
    """Whether each number in the weights is one of the model's, however they are ordered and padded."""
    floats = [tensor for tensor in program.with_role(Role.WEIGHT) if tensor.type.dtype.is_float]
    for dtype in {tensor.type.dtype for tensor in floats}:
        with np.errstate(over="ignore"):
            values = [np.unique(widen(np.asarray(tensor.data).astype(dtype.numpy))) for tensor in own]
        known = np.unique(np.concatenate([np.zeros(1, np.float32), *values]))
        for tensor in (tensor for tensor in floats if tensor.type.dtype is dtype):
            found = np.unique(widen(np.asarray(tensor.data)))
            above = np.searchsorted(known, found).clip(max=len(known) - 1)
            if not (_close(found, known[above]) | _close(found, known[above - 1])).all():
                return False
    return True


def _outputs_depart(program: SavedProgram, saved: SavedBuild, *, grossly: bool = False) -> bool:
    """Runs the build once, on drawn inputs. A broken rule is left for the real run to report."""
    from ascforge.runtime.diff.check import diff
    from ascforge.runtime.diff.random_inputs import draw_inputs

    inputs = draw_inputs(program.model, 0, "normal")
    launches = launch_all(program, inputs, "host", saved.folder)
    if not grossly:
        failure = diff(program, launches, inputs).failure
        return failure is not None and failure.check == "output" and failure.mismatch is not None
    try:
        outputs = collect_outputs(program, launches)
    except KernelError:
        return False
    for name, expected in run_graph(program.model, inputs).items():
        ours, theirs = (np.asarray(array, np.float64) for array in (expected, outputs[name]))
        finite = np.isfinite(ours) & np.isfinite(theirs)
        if np.abs(ours[finite] - theirs[finite]).sum() > _GROSS_ERROR * np.abs(ours[finite]).sum() > 0:
            return True
    return False


def _unchecked_note(program: SavedProgram, kernels: Sequence[Kernel], edited: Sequence[str]) -> str:
    changed = [kernel.name for kernel in kernels if program.source(kernel) in edited]
    return (
        f"this version has no reference for {len(kernels)} of the build's "
        f"{counted(len(program.kernels), 'kernel')} ({_listed([kernel.name for kernel in kernels])}), "
        "so only the hardware's rules and the outputs check their work"
    ) + (f"; of these, {_listed(changed)} had a hand edit" if changed else "")


def _listed(names: Sequence[str]) -> str:
    return ", ".join(names[:_LISTED_NAMES]) + ", ..." * (len(names) > _LISTED_NAMES)
