"""Builds the kernel files of a build folder into one program, the runner."""

import codecs
import os
import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from ascforge.ir.errors import AscforgeError
from ascforge.ir.files import describe_failure
from ascforge.ir.kernel import Kernel
from ascforge.ir.program import LoweredProgram
from ascforge.runtime.host.cache import Cache, digest
from ascforge.runtime.host.toolchain import CompileError, Compiler

_ROOT = Path(__file__).parent
INCLUDE, _LIBRARY = _ROOT / "include", _ROOT / "src"
"""The C++ that stands in for CANN on a CPU: the AscendC header, its library and a little of ACL."""
BATCH = 16
"""Kernels to a compiler call. They share its start-up and the header's template instances."""

_LIBRARY_FLAGS = ("-O2", "-ffp-contract=off")
# The vendor's compiler is a clang, for which these are errors.
_KERNEL_FLAGS = ("-O0", "-Werror=narrowing", "-Werror=return-type")
_QUALIFIERS = {"vector": "__vector__", "cube": "__cube__", "mix": "__mix__(1,2)"}


@dataclass(frozen=True)
class _Source:
    path: str
    function: str
    parameters: int
    text: bytes

    @property
    def is_plain(self) -> bool:
        """Whether it can share a translation unit: it defines no macro and includes only the header."""
        directives = re.findall(rb"(?m)^[ \t]*(#.*?)\s*$", self.text)
        return directives == [b'#include "kernel_operator.h"']

    def body(self) -> bytes:
        return b'#line 1 "%s"\n%s\n\n' % (self.path.encode(), self.text)

    def registration(self) -> bytes:
        name, count = self.function, self.parameters
        line = f'static ::ascforge::Registration registration("{name}", ::ascforge::entry<{name}, {count}>);'
        return f'#line 1 "{self.path}"\n{line}\n'.encode()


def host_files() -> dict[str, bytes]:
    """What a build folder needs, beside `project_files`, to build for a CPU on its own. Keyed by path."""
    paths = (path for folder in (INCLUDE, _LIBRARY) for path in folder.rglob("*"))
    files = {
        f"host/{path.relative_to(_ROOT).as_posix()}": path.read_bytes()
        for path in paths
        if path.suffix in (".h", ".cpp", ".txt")
    }
    return dict(sorted(files.items()))


def build_runner(program: LoweredProgram, folder: Path, compiler: Compiler, cache: Cache) -> Path:
    sources = [_read(folder, program, launches[0]) for launches in program.sources.values()]
    return _Compilations(compiler, cache, folder, program.target.arch.value).runner(sources)


def _read(folder: Path, program: LoweredProgram, kernel: Kernel) -> _Source:
    path, function = folder / program.source(kernel), program.functions[kernel.name]
    try:
        text = path.read_bytes().removeprefix(codecs.BOM_UTF8)
    except OSError as error:
        raise AscforgeError(
            f"cannot read this kernel: {describe_failure(error)}, or compile the model again", str(path)
        ) from None
    if b"\0" in text:
        raise AscforgeError("this is not UTF-8 text; save it as UTF-8", str(path))
    # To the host compiler the qualifier is an empty macro, but on a device it decides which cores start.
    code = re.sub(rb"//[^\n]*|/\*.*?\*/|\s", b"", text, flags=re.DOTALL)
    stated = set(re.findall(rb"__vector__|__cube__|__mix__\([0-9,]*\)", code))
    if stated and (wanted := _QUALIFIERS[kernel.unit]).encode() not in stated:
        raise AscforgeError(f"{function} is launched as a {wanted} kernel; declare it so", str(path))
    parameters = len(kernel.params) + len(program.size_arguments[kernel.name])
    return _Source(program.source(kernel), function, parameters, text)


class _Compilations:
    def __init__(self, compiler: Compiler, cache: Cache, folder: Path, arch: int) -> None:
        self.compiler, self.cache, self.folder = compiler, cache, folder
        flags = ("-std=c++17", "-pthread", f"-D__NPU_ARCH__={arch}")
        self.flags = (*flags, f"-I{INCLUDE.resolve()}")
        fixed = (*compiler.command, compiler.version, *flags, *_LIBRARY_FLAGS, *_KERNEL_FLAGS)
        self.key = digest(*fixed, *host_files().values())

    def runner(self, sources: Sequence[_Source]) -> Path:
        plain = [source for source in sources if source.is_plain]
        batches = [plain[first : first + BATCH] for first in range(0, len(plain), BATCH)]
        others = [self._preprocessed(source) for source in sources if not source.is_plain]
        name = digest(self.key, *map(_together, batches), *others) + ".runner"
        return self.cache.get(name, lambda path: self._link(batches, others, path))

    def _link(self, batches: Sequence[Sequence[_Source]], others: Sequence[bytes], path: Path) -> None:
        library = [file for file in sorted(_LIBRARY.glob("*.cpp")) if file.name != "acl.cpp"]
        pool = ThreadPoolExecutor(os.cpu_count())
        try:
            kernels = [pool.submit(self._batch, batch) for batch in batches]
            jobs = [pool.submit(self._kernel_object, unit) for unit in others]
            jobs += [pool.submit(self._library_object, file) for file in library]
            objects = [file for batch in kernels for file in batch.result()] + [job.result() for job in jobs]
        finally:
            pool.shutdown(cancel_futures=True)
        self.compiler.run("-pthread", *objects, "-o", path)
        self.cache.trim()

    def _batch(self, sources: Sequence[_Source]) -> list[Path]:
        try:
            return [self._kernel_object(_together(sources))]
        except CompileError:
            # On its own a file either compiles after all, or gives an error that is truly its own.
            return [self._kernel_object(_alone(source)) for source in sources]

    def _preprocessed(self, source: _Source) -> bytes:
        """With the user's own headers pasted in, so that an edit to one of them changes the digest."""
        arguments = (*self.flags, "-iquote", "kernels", "-E", "-x", "c++", "-")
        return self.compiler.run(*arguments, source=_alone(source), folder=self.folder)

    def _kernel_object(self, unit: bytes) -> Path:
        arguments = (*self.flags, *_KERNEL_FLAGS, "-c", "-x", "c++", "-", "-o")
        return self.cache.get(
            digest(self.key, unit) + ".o",
            lambda path: self.compiler.run(*arguments, path, source=unit, folder=self.folder),
        )

    def _library_object(self, file: Path) -> Path:
        return self.cache.get(
            digest(self.key, file.name) + ".o",
            lambda path: self.compiler.run(*self.flags, *_LIBRARY_FLAGS, "-c", file, "-o", path),
        )


def _alone(source: _Source) -> bytes:
    return b'#include "ascendc/launch.h"\n' + source.body() + source.registration()


def _together(sources: Sequence[_Source]) -> bytes:
    """Each file goes into a namespace of its own, where it cannot see or clash with another's names."""
    parts = [b'#include "ascendc/launch.h"\n#include "kernel_operator.h"\n']
    for number, source in enumerate(sources):
        parts += [b"namespace ascforge_file_%d {\n" % number, source.body(), source.registration(), b"}\n"]
    return b"".join(parts)
