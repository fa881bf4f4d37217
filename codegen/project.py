"""The CMake project around the kernels: a C API, a `main`, and a launcher for each kernel."""

import re
from collections.abc import Iterator, Sequence

from ascforge.codegen.c_tables import describe_tables, listed_tensors
from ascforge.codegen.contents import BuildContents
from ascforge.codegen.cpp_text import wrap
from ascforge.codegen.formulas import formula_in_parts
from ascforge.codegen.templating import render
from ascforge.ir.errors import AscforgeError
from ascforge.ir.kernel import Kernel
from ascforge.ir.names import DEFAULT_NAME
from ascforge.ir.program import LoweredProgram, Role
from ascforge.ir.sizes import Dim, dims_of, is_fixed, lower
from ascforge.ir.target import Unit

_SOURCES = ("launch.h", "main.cpp", "model.cpp", "npy.cpp", "npy.h", "tensors.h", "torch_ops.cpp")
_TAKEN_NAMES = {
    "a CMake target already": "all ascendc_host clean depend help install package test torch",
    "a header that the project includes": """
        alloca assert complex ctype endian errno features fenv float inttypes kernel_operator launch limits
        locale math npy pthread sched signal stdarg stddef stdint stdio stdlib string strings tensors time
        unistd wchar wctype""",
}


def check_name(name: object) -> None:
    """A build's name becomes a header, a CMake target and the prefix of C symbols."""
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]{0,63}", name):
        raise AscforgeError(
            f"{name!r} cannot prefix C symbols; name the build with a letter and then up to 63 letters, "
            "digits or underscores"
        )
    for owner, names in _TAKEN_NAMES.items():
        if name.lower() in names.split():
            raise AscforgeError(f"{name!r} is {owner}; name the build otherwise, such as {name}_model")


def project_files(build: BuildContents) -> dict[str, str]:
    """By path within the build folder. The build for a CPU also needs `runtime.host.host_files`."""
    name, variants = build.name, build.variants
    check_name(name)
    kernels = [launches[0] for program in variants.programs for launches in program.sources.values()]
    sizes = list(variants.dims.values())
    values = {
        "name": name,
        "Name": "".join(word[:1].upper() + word[1:] for word in name.split("_")),
        "NAME": name.upper(),
        "default_name": DEFAULT_NAME,
        "part": build.largest.target.part,
        "arch": build.largest.target.arch.value,
        "kernels": kernels,
        "variants": [_variant(program, build) for program in variants.programs],
        **describe_tables(build),
        "weight_bytes": build.weights.nbytes,
        "weights_crc": build.weights.crc,
        "workspace_bytes": variants.arena_bytes(Role.WORKSPACE),
    }
    templates = {"CMakeLists.txt": "CMakeLists.txt", f"include/{name}.h": "model.h"}
    templates |= {f"src/{source}": source for source in _SOURCES}
    files = {path: render(f"project/{template}.j2", **values) for path, template in templates.items()}
    for kernel in kernels:
        launcher = render("project/launch.asc.j2", kernel=kernel, **_launch_size(kernel, sizes), **values)
        files[f"launch/{kernel.name}.asc"] = launcher
    return files


def _variant(program: LoweredProgram, build: BuildContents) -> dict[str, object]:
    addresses = {
        x.name: f"at({array}[{at}])" for array, xs in listed_tensors(build).items() for at, x in enumerate(xs)
    }
    for role, arena in ((Role.WEIGHT, "weights"), (Role.WORKSPACE, "workspace")):
        addresses |= {tensor.name: f"at({arena}, {tensor.offset})" for tensor in program.with_role(role)}
    lines = []
    for kernel in program.kernels:
        arguments = ", ".join(addresses[name] for name in kernel.params)
        call = f'queue.add("{kernel.name}", launch_{program.functions[kernel.name]}, {{{arguments}}});'
        lines += wrap(call, 2 if len(build.variants.programs) > 1 else 1)
    return {"condition": " && ".join(dict.fromkeys(_limits(program, build))), "launches": lines}


def _limits(program: LoweredProgram, build: BuildContents) -> Iterator[str]:
    """What a variant asks of sizes that are within the model's ranges."""
    sizes = {name: f"sizes[{at}]" for at, name in enumerate(build.variants.dims)}
    for name, whole in build.variants.dims.items():
        if (own := program.dims[name]).low > whole.low:
            yield f"{sizes[name]} >= {own.low}"
        if own.high < whole.high:
            yield f"{sizes[name]} <= {own.high}"
    if program.most is not None:
        yield f"{' * '.join(sizes[name] for name in program.measure)} <= {program.most}"


def _launch_size(kernel: Kernel, sizes: Sequence[Dim]) -> dict[str, object]:
    """`steps` are the values that the launcher declares, in order."""
    needed = {*dims_of(kernel.blocks), *(size.name for size in kernel.sizes)}
    steps = {x.identifier: f"sizes[{at}]" for at, x in enumerate(sizes) if x.name in needed}
    parts, count = formula_in_parts(kernel.blocks)
    blocks = count if is_fixed(kernel.blocks) else "blocks"
    cores = {s.unit: blocks if s.cores == kernel.blocks else f"2 * {blocks}" for s in kernel.sections}
    return {
        "steps": steps | parts,
        "count": None if is_fixed(kernel.blocks) else count,
        "blocks": blocks,
        "may_be_idle": lower(kernel.blocks) < 1,
        "cores": f"{{{cores.get(Unit.CUBE, 0)}, {cores.get(Unit.VECTOR, 0)}}}",
    }
