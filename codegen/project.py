"""The CMake project around the kernels: a C API, a `main`, and a launcher for each kernel."""

import re

from ascforge.codegen.cpp_text import wrap
from ascforge.codegen.templating import render
from ascforge.ir.dtypes import DType
from ascforge.ir.errors import AscforgeError
from ascforge.ir.kernel import Kernel
from ascforge.ir.names import DEFAULT_NAME
from ascforge.ir.program import GlobalTensor, LoweredProgram, Role
from ascforge.ir.target import Unit

_SOURCES = ("launch.h", "main.cpp", "model.cpp", "npy.cpp", "npy.h", "torch_ops.cpp")
_TAKEN_NAMES = {
    "a CMake target already": "all ascendc_host clean depend help install package test torch",
    "a header that the project includes": """
        alloca assert complex ctype endian errno features fenv float inttypes kernel_operator launch limits
        locale math npy pthread sched signal stdarg stddef stdint stdio stdlib string strings time unistd
        wchar wctype""",
}
_TORCH_TYPES = {
    DType.F32: "Float",
    DType.F16: "Half",
    DType.BF16: "BFloat16",
    DType.I64: "Long",
    DType.I32: "Int",
    DType.I16: "Short",
    DType.I8: "Char",
    DType.U32: "UInt32",
    DType.U16: "UInt16",
    DType.U8: "Byte",
    DType.BOOL: "Bool",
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


def project_files(program: LoweredProgram, name: str, weights_crc: int) -> dict[str, str]:
    """By path within the build folder. The build for a CPU also needs `runtime.host.host_files`."""
    check_name(name)
    addresses = _addresses(program)
    kernels = [launches[0] for launches in program.sources.values()]
    values = {
        "name": name,
        "Name": "".join(word[:1].upper() + word[1:] for word in name.split("_")),
        "NAME": name.upper(),
        "default_name": DEFAULT_NAME,
        "part": program.target.part,
        "arch": program.target.arch.value,
        "kernels": kernels,
        "launches": [line for kernel in program.kernels for line in _launch(kernel, program, addresses)],
        "inputs": [_describe(tensor) for tensor in program.with_role(Role.INPUT)],
        "outputs": [_describe(tensor) for tensor in program.with_role(Role.OUTPUT)],
        "weight_bytes": program.arena_bytes(Role.WEIGHT),
        "weights_crc": weights_crc,
        "workspace_bytes": program.arena_bytes(Role.WORKSPACE),
    }
    templates = {"CMakeLists.txt": "CMakeLists.txt", f"include/{name}.h": "model.h"}
    templates |= {f"src/{source}": source for source in _SOURCES}
    files = {path: render(f"project/{template}.j2", **values) for path, template in templates.items()}
    for kernel in kernels:
        launcher = render("project/launch.asc.j2", kernel=kernel, cores=_cores(kernel), **values)
        files[f"launch/{kernel.name}.asc"] = launcher
    return files


def _addresses(program: LoweredProgram) -> dict[str, str]:
    """Where each global tensor is, as an expression over the parameters of `enqueue`."""
    addresses: dict[str, str] = {}
    for role, array in ((Role.INPUT, "inputs"), (Role.OUTPUT, "outputs")):
        addresses |= {tensor.name: f"at({array}[{at}])" for at, tensor in enumerate(program.with_role(role))}
    for role, arena in ((Role.WEIGHT, "weights"), (Role.WORKSPACE, "workspace")):
        addresses |= {tensor.name: f"at({arena}, {tensor.offset})" for tensor in program.with_role(role)}
    return addresses


def _launch(kernel: Kernel, program: LoweredProgram, addresses: dict[str, str]) -> list[str]:
    arguments = ", ".join(addresses[name] for name in kernel.params)
    return wrap(f'queue.add("{kernel.name}", launch_{program.functions[kernel.name]}, {{{arguments}}});', 1)


def _cores(kernel: Kernel) -> str:
    cores = {section.unit: section.cores for section in kernel.sections}
    return f"{{{cores.get(Unit.CUBE, 0)}, {cores.get(Unit.VECTOR, 0)}}}"


def _describe(tensor: GlobalTensor) -> dict[str, object]:
    dtype = tensor.type.dtype
    return {
        "name": _string_literal(tensor.label),
        "dtype": "<V2" if dtype is DType.BF16 else dtype.numpy.newbyteorder("<").str,
        "torch_type": f"at::k{_TORCH_TYPES[dtype]}",
        "rank": tensor.type.rank,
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
