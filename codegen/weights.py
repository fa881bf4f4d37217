"""The contents of weights.bin."""

import hashlib
import zlib

import numpy as np

from ascforge.ir.program import LoweredProgram, Role


def pack_weights(program: LoweredProgram) -> bytes:
    packed = bytearray(program.arena_bytes(Role.WEIGHT))
    for tensor in program.with_role(Role.WEIGHT):
        assert tensor.data is not None
        packed[tensor.offset : tensor.offset + tensor.type.nbytes] = np.asarray(tensor.data).tobytes()
    return bytes(packed)


def weights_digest(program: LoweredProgram) -> str:
    """What the manifest records."""
    return hashlib.sha256(pack_weights(program)).hexdigest()


def weights_crc(program: LoweredProgram) -> int:
    """What the C API checks, since it takes a few lines of C++ and no library."""
    return zlib.crc32(pack_weights(program))
