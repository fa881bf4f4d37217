"""Register code on 950, against NumPy in both simulators."""

import math

import numpy as np
import pytest
from graph_tools import graph_of, normal
from host_tools import needs_compiler
from program_tools import compiled

from ascforge.codegen.emit import emit_kernel
from ascforge.compiler.pipeline import compile_graph
from ascforge.driver.backends import launch_all
from ascforge.ir.dtypes import DType, TensorType
from ascforge.ir.isa.vector import VectorInstruction
from ascforge.ir.isa.vector_function import VectorFunction
from ascforge.ir.kernel import instructions
from ascforge.ir.sizes import dim
from ascforge.ir.target import find_target
from ascforge.ir.timing import time_program
from ascforge.runtime.launch import collect_outputs

F16, BF16, F32, I32 = DType.F16, DType.BF16, DType.F32, DType.I32


def softmax(x):
    return x.op("softmax", axes=(x.rank - 1,))


def numpy_softmax(x):
    weights = np.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def norm(x, gain):
    wide = x.widen()
    centred = wide - wide.reduce("sum", [1]) * (1 / x.shape[1])
    deviation = ((centred * centred).reduce("sum", [1]) * (1 / x.shape[1]) + 1e-5).op("sqrt")
    return (centred / deviation * gain.widen()).cast(x.dtype)


def numpy_norm(x, gain):
    return (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-5) * gain


def masks(x, y):
    return (((x > 0) & ~(y >= x)) | (y < -1)).select(x.op("prelu", y), (y.op("abs") + 1).op("log"))


def numpy_masks(x, y):
    return np.where(((x > 0) & ~(y >= x)) | (y < -1), np.where(x >= 0, x, x * y), np.log(abs(y) + 1))


CASES = {
    "pairs of rows and one over": (softmax, numpy_softmax, [(7, 128)], F32),
    "ragged rows": (softmax, numpy_softmax, [(6, 203)], F16),
    "rows within one register": (softmax, numpy_softmax, [(9, 50)], F32),
    "rows longer than a tile": (softmax, numpy_softmax, [(2, 9001)], F32),
    "norm": (norm, numpy_norm, [(5, 200), (200,)], BF16),
    "16-bit lanes": (
        lambda x, y: (x * y + 2).op("minimum", y),
        lambda x, y: np.minimum(x * y + 2, y),
        [(3, 300)] * 2,
        F16,
    ),
    "masks": (masks, numpy_masks, [(4, 72), (4, 1)], F32),
    "a choice for each ragged row": (
        lambda x, y: (y > 0).select(x * 2, x),
        lambda x, y: np.where(y > 0, x * 2, x),
        [(8, 72), (8, 1)],
        F32,
    ),
    "truth in and out": (
        lambda x, y: (x * 2 > y) | (y > 1),
        lambda x, y: (x * 2 > y) | (y > 1),
        [(5, 70), (70,)],
        F32,
    ),
    "short rows": (
        lambda x, y: (x + y).op("tanh") * x,
        lambda x, y: np.tanh(x + y) * x,
        [(40, 24), (24,)],
        F32,
    ),
    "erf": (lambda x: x.op("erf") * x, lambda x: np.vectorize(math.erf)(x) * x, [(500,)], F32),
    "sine": (
        lambda x: (x * 9).op("sin") + x.op("cos") * 0.1 + 2,
        lambda x: np.sin(x * 9) + np.cos(x) * 0.1 + 2,
        [(200,)],
        F32,
    ),
    "integers": (
        lambda x: ((x * 8).op("floor").cast(I32) * 3 - 1).op("abs").cast(F32),
        lambda x: abs(np.floor(x * 8) * 3 - 1),
        [(333,)],
        F32,
    ),
    "sums of tiles": (
        lambda x, y: (x * y).op("exp").reduce("sum", [0]),
        lambda x, y: np.exp(x * y).sum(0, keepdims=True),
        [(3, 40, 130), (3, 1, 130)],
        F32,
    ),
    "a row's value from an earlier function": (
        lambda x: (lambda top: (top * 0.5 + 1) * (x - top).op("abs").op("pow", 0.3))(x.reduce("max", [1])),
        lambda x: (lambda top: (top * 0.5 + 1) * abs(x - top) ** 0.3)(x.max(1, keepdims=True)),
        [(6, 48)],
        F32,
    ),
    "least of each row": (
        lambda x: (x * 3).reduce("min", [1]),
        lambda x: (x * 3).min(1, keepdims=True),
        [(8, 99)],
        F16,
    ),
}
CLOSE = {F32: 1e-5, F16: 4e-3, BF16: 2e-2}


def operands(name):
    _, _, shapes, dtype = CASES[name]
    return {f"x{n}": normal(*shape, dtype=dtype, seed=n) for n, shape in enumerate(shapes)}


def assert_right(name, result):
    _, oracle, _, dtype = CASES[name]
    expected = oracle(*(x.astype(np.float64) for x in operands(name).values()))
    np.testing.assert_allclose(result.astype(np.float64), expected, CLOSE[dtype], CLOSE[dtype] * 1e-2)


def vector_work(program):
    found = (x for kernel in program.kernels for x in instructions(kernel.sections[-1].body))
    return [x for x in found if isinstance(x, VectorFunction | VectorInstruction)]


@pytest.mark.parametrize("name", CASES)
def test_a_chain_in_the_tile_runtime(name):
    inputs = operands(name)
    program = compiled(CASES[name][0], "950pr", cores=1, ub_bytes=60_000, **inputs).program
    assert any(isinstance(x, VectorFunction) for x in vector_work(program))
    assert_right(name, collect_outputs(program, launch_all(program, inputs, "sim"))["y"])


@needs_compiler
def test_the_same_chains_on_the_host():
    inputs = {f"{name} {key}": x for name in CASES for key, x in operands(name).items()}

    def everything(*values):
        given = dict(zip(inputs, values, strict=True))
        return tuple(CASES[name][0](*(given[f"{name} {key}"] for key in operands(name))) for name in CASES)

    program = compiled(everything, "950pr", cores=1, ub_bytes=60_000, **inputs).program
    results = collect_outputs(program, launch_all(program, inputs, "host"))
    for number, name in enumerate(CASES):
        assert_right(name, results[f"y{number}"])


@pytest.mark.parametrize("columns", [1, 64, 65, 190])
def test_rows_of_a_run_time_length(columns):
    graph = graph_of(softmax, x=TensorType(F32, (6, dim("S", 1, 190))))
    program = compile_graph(graph, find_target("950pr").limited(1)).variants.at({"S": columns})
    x = normal(6, columns)
    result = collect_outputs(program, launch_all(program, {"x": x}, "sim"))["y"]
    np.testing.assert_allclose(result, numpy_softmax(x), 1e-5)


@pytest.mark.parametrize("backend", ["sim", pytest.param("host", marks=needs_compiler)])
def test_loops_of_a_run_time_count(backend):
    graph = graph_of(lambda x: (softmax(x), (x * x + 1).op("sqrt")), x=TensorType(F32, (dim("N", 1, 40), 96)))
    variants = compile_graph(graph, find_target("950pr").limited(2), fuse=False).variants
    for rows in (7, 40):
        program, x = variants.at({"N": rows}), normal(rows, 96)
        assert any(isinstance(each, VectorFunction) and each.free_counts for each in vector_work(program))
        results = collect_outputs(program, launch_all(program, {"x": x}, backend))
        np.testing.assert_allclose(results["y0"], numpy_softmax(x), 1e-5)
        np.testing.assert_allclose(results["y1"], np.sqrt(x * x + 1), 1e-5)


def test_a_softmax_is_all_register_code_within_2500_cycles():
    program = compiled(softmax, "950pr", cores=1, x=normal(128, 128)).program
    assert all(isinstance(x, VectorFunction) for x in vector_work(program))
    assert time_program(program)[0].busy_us["V"] * program.target.clock_mhz <= 2500


def test_an_op_without_a_register_form_stands_between_two_functions():
    program = compiled(lambda x: (x * x + 1).op("pow", 0.3) * x - 2, "950pr", x=normal(256)).program
    first, *between, last = (type(x).__name__ for x in vector_work(program))
    assert first == last == "VectorFunction" and "HighLevel" in between


def test_a_chain_that_needs_over_32_registers_is_left_to_calls_on_tensors():
    def divisions(x):
        for number in range(3, 40):
            x = number / x if number > 5 else x + number
        return x

    x = normal(64)
    program = compiled(divisions, "950pr", x=x).program
    assert not any(isinstance(each, VectorFunction) for each in vector_work(program))
    result = collect_outputs(program, launch_all(program, {"x": x}, "sim"))["y"]
    np.testing.assert_allclose(result, divisions(x), 1e-5)


def test_16_bit_values_that_never_reach_ub_still_set_the_overflow_mode():
    program = compiled(lambda x: (x.cast(F16) * 3).cast(F32) + x, "950pr", x=normal(256)).program
    assert "SetCtrlSpr<48, 48>(1);" in emit_kernel(program.kernels[0], program)


def test_a2_has_no_register_code():
    program = compiled(softmax, "a2", x=normal(8, 128)).program
    assert not any(isinstance(x, VectorFunction) for x in vector_work(program))
