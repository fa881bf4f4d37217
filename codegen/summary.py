"""What `inspect`, `ops` and `targets` report, as plain data. `--json` prints it and `terminal` draws it."""

from collections.abc import Sequence
from typing import Any

from ascforge.codegen.manifest import describe_coverage, describe_program, describe_sizes
from ascforge.codegen.parts import split_parts
from ascforge.codegen.section import buffers_by_address
from ascforge.ir import ops
from ascforge.ir.errors import AscforgeError
from ascforge.ir.graph import Origin
from ascforge.ir.isa.scalar import ScalarLoop
from ascforge.ir.kernel import Kernel, instructions
from ascforge.ir.program import LoweredProgram, Variants
from ascforge.ir.target import FAMILIES, PARTS, Memory, Target
from ascforge.ir.timing import KernelTime, time_program

_LISTED_KERNELS = 12


def summarise(program: LoweredProgram, times: Sequence[KernelTime] | None = None) -> dict[str, Any]:
    """The manifest's facts, with each kernel's buffers and notes, and the edges that did not fuse."""
    times = times or time_program(program)
    summary = describe_program(program, times)
    for entry, kernel, time in zip(summary["kernels"], program.kernels, times, strict=True):
        entry["work_bound"] = time.work_bound
        entry["busy_us"] = {pipe: round(float(us), 3) for pipe, us in time.busy_us.items()}
        entry["space"] = kernel.space
        entry["parts"] = len(split_parts(kernel))
        entry["origins"] = [_origin(origin) for origin in kernel.origins]
        entry["memories"] = _memories(kernel, program.target)
        entry["scalar_loops"] = _scalar_loops(kernel)
        entry["notes"] = kernel.notes
    summary["ub_capacity"] = program.target.ub_bytes
    for figure in ("footprint_bytes", "moved_bytes", "estimated_us"):
        summary[figure] = round(sum(entry[figure] for entry in summary["kernels"]), 3)
    summary["refusals"] = _refusals(program)
    return summary


def summarise_variants(variants: Variants, shown: LoweredProgram) -> dict[str, Any]:
    """The run-time sizes, each with its value in `shown`, and the state."""
    picked, sizes = shown.bound or (shown, {})
    return {
        "sizes": [{**size, "at": sizes[size["name"]]} for size in describe_sizes(variants)],
        "variants": [
            {**describe_coverage(program), "launches": len(program.kernels), "shown": program is picked}
            for program in variants.programs
            if variants.dims
        ],
        "state": [{"input": picked.tensors[x].label, "output": y.label} for x, y in picked.state.items()],
    }


def find_kernel(program: LoweredProgram, key: str) -> int:
    """A kernel's place in the launch order, from that number, its name or the first part of its name."""
    for number, kernel in enumerate(program.kernels):
        if key in (str(number), f"k{number}", kernel.name, kernel.name.partition("_")[0]):
            return number
    if not (names := [kernel.name for kernel in program.kernels]):
        raise AscforgeError("this model needs no kernel; drop --kernel")
    listed = ", ".join(names[:_LISTED_KERNELS]) + ", ..." * (len(names) > _LISTED_KERNELS)
    raise AscforgeError(f"there is no kernel {key!r}; give a number below {len(names)} or a name: {listed}")


def list_ops() -> list[dict[str, Any]]:
    return [
        {
            "name": name,
            "version": schema.version,
            "kind": schema.kind.value,
            "amp": schema.amp.value,
            "has_gradient": schema.has_gradient,
            "saves": schema.saves.value,
        }
        for name, schema in sorted(ops.REGISTRY.items())
    ]


def list_targets() -> list[dict[str, Any]]:
    families = {part: family for family, part in FAMILIES.items()}
    return [
        {
            "name": families.get(part, part),
            "part": part,
            "arch": target.arch.value,
            "cube_cores": target.cube_cores,
            "vector_cores": target.vector_cores,
            "clock_mhz": target.clock_mhz,
            "ub_bytes": target.ub_bytes,
            "l1_bytes": target.capacity(Memory.L1),
            "l0c_bytes": target.capacity(Memory.L0C),
        }
        for part, target in sorted(PARTS.items(), key=lambda item: item[0] not in families)
    ]


def _origin(origin: Origin) -> dict[str, str]:
    return {"op": origin.op, "where": origin.where}


def _memories(kernel: Kernel, target: Target) -> list[dict[str, Any]]:
    return [
        {
            "memory": memory.value,
            "unit": section.unit.value,
            "used_bytes": section.used_bytes(memory),
            "capacity": target.capacity(memory),
            "buffers": [
                {
                    "name": b.name,
                    "dtype": b.dtype.short,
                    "address": b.address,
                    "slots": b.slots,
                    "bytes": b.nbytes,
                }
                for b in buffers_by_address(section)
                if b.memory is memory
            ],
        }
        for section in kernel.sections
        for memory in Memory
        if section.used_bytes(memory)
    ]


def _scalar_loops(kernel: Kernel) -> list[str]:
    loops = (
        i for section in kernel.sections for i in instructions(section.body) if isinstance(i, ScalarLoop)
    )
    return list(dict.fromkeys(f"{loop.op} on {loop.dst.dtype}" for loop in loops))


def _refusals(program: LoweredProgram) -> list[dict[str, Any]]:
    """`within` marks two parts of one op. `like` is the first entry that differs only in the layer."""
    entries: list[dict[str, Any]] = []
    firsts: dict[object, int] = {}
    for refusal in program.refusals:
        ends = refusal.producer, refusal.consumer
        kernels = [program.kernels[number] for number in refusal.kernels]
        producer, consumer = ({**_origin(e), "kernel": k.name} for e, k in zip(ends, kernels, strict=True))
        within = len({end.serves or end for end in ends}) == 1
        kind = (refusal.reason, within, producer["op"], consumer["op"], *map(program.source, kernels))
        like = firsts.setdefault(kind, len(entries))
        entries.append(
            {
                "producer": producer,
                "consumer": consumer,
                "reason": refusal.reason,
                "within": within,
                "like": like,
            }
        )
    return entries
