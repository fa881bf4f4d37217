"""Global memory as a file that the runner maps, laid out as the launcher lays it out on a device."""

import shutil
from pathlib import Path

import numpy as np

from ascforge.ir.dtypes import Array
from ascforge.ir.errors import AscforgeError
from ascforge.ir.program import GM_ALIGNMENT, GlobalTensor, LoweredProgram, Role


class MemoryFile:
    def __init__(self, program: LoweredProgram, path: Path) -> None:
        self.program, self.path = program, path
        self.offsets: dict[str, int] = {}
        self._end = 0
        self._weights = self._allocate(program.arena_bytes(Role.WEIGHT))
        arenas = {
            Role.WEIGHT: self._weights,
            Role.WORKSPACE: self._allocate(program.arena_bytes(Role.WORKSPACE)),
        }
        for name, tensor in program.tensors.items():
            arena = arenas.get(tensor.role)
            self.offsets[name] = (
                self._allocate(tensor.type.nbytes) if arena is None else arena + tensor.offset
            )
        with path.open("wb") as file:
            file.truncate(self._end)

    def load_weights(self, packed: Path) -> None:
        """From the build folder's file. That need not be committed, and then the model's own serve."""
        if not packed.exists():
            for tensor in self.program.with_role(Role.WEIGHT):
                self.write(tensor, np.asarray(tensor.data))
            return
        found, wanted = packed.stat().st_size, self.program.arena_bytes(Role.WEIGHT)
        if found != wanted:
            raise AscforgeError(
                f"this has {found:,} bytes, not {wanted:,}; compile the model again", str(packed)
            )
        with packed.open("rb") as source, self.path.open("r+b") as file:
            file.seek(self._weights)
            shutil.copyfileobj(source, file)

    def write(self, tensor: GlobalTensor, value: Array) -> None:
        with self.path.open("r+b") as file:
            file.seek(self.offsets[tensor.name])
            file.write(value.tobytes())

    def read(self, tensor: GlobalTensor) -> Array:
        data = np.fromfile(self.path, np.uint8, tensor.type.nbytes, offset=self.offsets[tensor.name])
        return data.view(tensor.type.dtype.numpy).reshape(tensor.type.shape)

    def _allocate(self, nbytes: int) -> int:
        """With a gap after it, so that a pointer just past the end is in no other allocation."""
        start = self._end
        self._end += (nbytes // GM_ALIGNMENT + 2) * GM_ALIGNMENT
        return start
