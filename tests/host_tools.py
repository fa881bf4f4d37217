"""Runs kernels written by hand in AscendC on the host backend."""

import shutil

import pytest

from ascforge.ir.builder import Builder
from ascforge.ir.dtypes import DType, TensorType
from ascforge.ir.kernel import Kernel, Section
from ascforge.ir.program import GlobalTensor, LoweredProgram, Role
from ascforge.ir.target import Unit, find_target
from ascforge.runtime.host import run_host
from ascforge.runtime.launch import collect_outputs

needs_compiler = pytest.mark.skipif(
    not (shutil.which("g++") or shutil.which("clang++")), reason="needs a C++ compiler"
)
CMAKE_OPTIONS = (
    "-DASCFORGE_HOST=ON",
    "-DCMAKE_BUILD_TYPE=Debug",
    "-DCMAKE_CXX_FLAGS_DEBUG=-O0",
    "-DCMAKE_UNITY_BUILD=ON",
)
TARGETS = ("a2", "950pr")
PRELUDE = """#include "kernel_operator.h"
using namespace AscendC;
template <typename T> GlobalTensor<T> Global(GM_ADDR address) {
    GlobalTensor<T> tensor;
    tensor.SetGlobalBuffer(reinterpret_cast<__gm__ T*>(address));
    return tensor;
}
"""
_UNITS = {
    "vector": ((Unit.VECTOR, 1),),
    "cube": ((Unit.CUBE, 1),),
    "mix": ((Unit.CUBE, 1), (Unit.VECTOR, 2)),
}


def run_source(folder, source, inputs, like, *, target="a2", unit="vector", blocks=1, scratch=0):
    """Runs the kernel `k(inputs..., y)`, whose `y` is like the array `like`. `scratch` bytes may follow."""
    tensors = {name: GlobalTensor(name, name, _type(x), Role.INPUT) for name, x in inputs.items()}
    tensors["y"] = GlobalTensor("y", "y", _type(like), Role.OUTPUT)
    if scratch:
        tensors["ring"] = GlobalTensor("ring", "ring", TensorType(DType.U8, (scratch,)), Role.WORKSPACE)
    builder = Builder()
    graph = builder.finish({"y": builder.input("x", _type(like))})
    sections = tuple(Section(kind, blocks * each, {}, ()) for kind, each in _UNITS[unit])
    kernel = Kernel("k", sections, tuple(inputs), tuple(tensors)[len(inputs) :], graph, (), (), ())
    program = LoweredProgram(find_target(target), graph, tensors, (kernel,))
    (folder / "kernels").mkdir(exist_ok=True)
    (folder / "kernels/k.cpp").write_bytes(source if isinstance(source, bytes) else source.encode())
    return collect_outputs(program, run_host(program, folder, inputs))["y"]


def _type(array):
    return TensorType(DType.of(array.dtype), array.shape)


def line_of(source, text):
    return source[: source.index(text)].count("\n") + 1
