"""Everything that a build folder is written from."""

import hashlib
import zlib
from collections.abc import Iterable, Iterator, Mapping, Set
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np

from ascforge.ir.constants import blocks
from ascforge.ir.dtypes import Array
from ascforge.ir.expr import round_up
from ascforge.ir.names import DEFAULT_NAME
from ascforge.ir.program import GM_ALIGNMENT, GlobalTensor, LoweredProgram, Role, Variants


class PackedWeights:
    """The contents of weights.bin, made a few megabytes at a time."""

    def __init__(self, tensors: Iterable[GlobalTensor]) -> None:
        """Tensors at one offset are one weight, which several variants use."""
        self.tensors = sorted({x.offset: x for x in tensors}.values(), key=lambda tensor: tensor.offset)
        self.nbytes = max((tensor.offset + tensor.type.nbytes for tensor in self.tensors), default=0)

    @property
    def digest(self) -> str:
        """What the manifest records."""
        return self._checksums[0]

    @property
    def crc(self) -> int:
        """What the C API checks, since it takes a few lines of C++ and no library."""
        return self._checksums[1]

    def write(self, path: Path) -> None:
        with path.open("wb") as file:
            file.writelines(self._chunks())

    @cached_property
    def _checksums(self) -> tuple[str, int]:
        sha256, crc = hashlib.sha256(), 0
        for chunk in self._chunks():
            sha256.update(chunk)
            crc = zlib.crc32(chunk, crc)
        return sha256.hexdigest(), crc

    def _chunks(self) -> Iterator[bytes | memoryview]:
        end = 0
        for tensor in self.tensors:
            assert tensor.data is not None
            yield bytes(tensor.offset - end)
            yield from (block.reshape(-1).view(np.uint8).data for block in blocks(tensor.data))
            end = tensor.offset + tensor.type.nbytes


@dataclass(frozen=True)
class StateTensor:
    input: GlobalTensor
    output: GlobalTensor
    initial: GlobalTensor | None
    """Its first value, among the weights. None if that is zeros."""


@dataclass(frozen=True, eq=False)
class BuildContents:
    variants: Variants
    name: str = DEFAULT_NAME
    options: Mapping[str, object] = field(default_factory=dict)
    buffers: Mapping[str, Array] = field(default_factory=dict)
    """The first value of each state input that is a module's own, and no argument of it."""
    hidden_outputs: Set[str] = frozenset()
    """The state outputs that are no results of the module. The C API lists these two only as state."""

    @cached_property
    def largest(self) -> LoweredProgram:
        """The variant for the upper ends."""
        return self.variants.pick(self.variants.upper_ends)

    @cached_property
    def state(self) -> list[StateTensor]:
        """In the order of the inputs."""
        program, found = self.largest, []
        end = self.variants.arena_bytes(Role.WEIGHT)
        for tensor in program.with_role(Role.INPUT):
            if tensor.name in program.state:
                value, initial = self.buffers.get(tensor.label), None
                if value is not None and np.ascontiguousarray(value).view(np.uint8).any():
                    offset = round_up(end, GM_ALIGNMENT)
                    initial = GlobalTensor(tensor.name, tensor.label, tensor.type, Role.WEIGHT, offset, value)
                    end = offset + tensor.type.nbytes
                found.append(StateTensor(tensor, program.state[tensor.name], initial))
        return found

    @cached_property
    def weights(self) -> PackedWeights:
        used = (tensor for program in self.variants.programs for tensor in program.with_role(Role.WEIGHT))
        return PackedWeights([*used, *(state.initial for state in self.state if state.initial)])
