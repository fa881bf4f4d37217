"""The CMake project around the kernels: a C API, a `main`, and a launcher for each kernel."""

from ascforge.codegen.cpp_text import wrap
from ascforge.codegen.templating import render
from ascforge.ir.dtypes import DType
from ascforge.ir.kernel import Kernel
from ascforge.ir.program import GlobalTensor, LoweredProgram, Role
from ascforge.ir.target import Unit

_FILES = (
    "CMakeLists.txt",
    "include/model.h",
    "src/launch.h",
    "src/main.cpp",
    "src/model.cpp",
    "src/npy.cpp",
    "src/npy.h",
)


def project_files(program: LoweredProgram) -> dict[str, str | bytes]:
    """By path within the build folder. The build for a CPU also needs `runtime.host.host_files`."""
    addresses = _addresses(program)
    kernels = [launches[0] for launches in program.sources.values()]
    values = {
        "part": program.target.part,
        "arch": program.target.arch.value,
        "kernels": kernels,
        "launches": [line for kernel in program.kernels for line in _launch(kernel, program, addresses)],
        "inputs": [_describe(tensor) for tensor in program.with_role(Role.INPUT)],
        "outputs": [_describe(tensor) for tensor in program.with_role(Role.OUTPUT)],
        "weight_bytes": program.arena_bytes(Role.WEIGHT),
        "workspace_bytes": program.arena_bytes(Role.WORKSPACE),
    }
    files: dict[str, str | bytes] = {
        path: render(f"project/{path.rpartition('/')[2]}.j2", **values) for path in _FILES
    }
    for kernel in kernels:
        files[f"launch/{kernel.name}.asc"] = render(
            "project/launch.asc.j2", kernel=kernel, cores=_cores(kernel)
        )
    return files


def _addresses(program: LoweredProgram) -> dict[str, str]:
    """Where each global tensor is, as an expression over the members of `Model`."""
    addresses: dict[str, str] = {}
    for role, member in ((Role.INPUT, "inputs"), (Role.OUTPUT, "outputs")):
        addresses |= {tensor.name: f"{member}[{at}]" for at, tensor in enumerate(program.with_role(role))}
    for role, member in ((Role.WEIGHT, "weights"), (Role.WORKSPACE, "workspace")):
        addresses |= {tensor.name: f"{member} + {tensor.offset}" for tensor in program.with_role(role)}
    return addresses


def _launch(kernel: Kernel, program: LoweredProgram, addresses: dict[str, str]) -> list[str]:
    arguments = ", ".join(addresses[name] for name in kernel.params)
    return wrap(f"launch(model_kernels::launch_{program.functions[kernel.name]}, {{{arguments}}});", 2)


def _cores(kernel: Kernel) -> str:
    cores = {section.unit: section.cores for section in kernel.sections}
    return f"{{{cores.get(Unit.CUBE, 0)}, {cores.get(Unit.VECTOR, 0)}}}"


def _describe(tensor: GlobalTensor) -> dict[str, object]:
    dtype = tensor.type.dtype
    return {
        "name": _string_literal(tensor.label),
        "dtype": "<V2" if dtype is DType.BF16 else dtype.numpy.newbyteorder("<").str,
        "shape": f"{{{', '.join(map(str, tensor.type.shape))}}}",
        "nbytes": tensor.type.nbytes,
    }


def _string_literal(text: str) -> str:
    """Octal escapes end after three digits, whatever follows. `?` could start a trigraph."""
    characters = (
        chr(byte) if 32 <= byte < 127 and chr(byte) not in '"\\?' else f"\\{byte:03o}"
        for byte in text.encode(errors="backslashreplace")
    )
    return f'"{"".join(characters)}"'
