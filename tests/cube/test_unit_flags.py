"""A tile that fills L0C is handed between `Mmad` and `Fixpipe` by unit flags."""

from dataclasses import replace

import numpy as np
import pytest
from cube_tools import cube_plans, edited, program_of
from graph_tools import graph_of, normal
from host_tools import needs_compiler

from ascforge.compiler.tiling.blocking import fill_tile
from ascforge.driver.program import Program
from ascforge.ir.dtypes import DType
from ascforge.ir.errors import KernelError
from ascforge.ir.isa.cube import UNIT_FLIP, UNIT_KEEP, Fixpipe, Mmad
from ascforge.ir.kernel import instructions
from ascforge.ir.target import find_target
from ascforge.ir.timing import time_program
from ascforge.runtime.host import run_host
from ascforge.runtime.launch import collect_outputs
from ascforge.runtime.sim import run_sim


def product(target="a2", rows=560):
    """A program whose one core has several tiles, with tails, and its inputs."""
    target = find_target(target).limited(1)
    a, b = (np.round(normal(*shape, dtype=DType.F16)) for shape in ((rows, 200), (200, 272)))
    (plan,) = cube_plans(graph_of(lambda a, b: a.op("matmul", b), a=a, b=b), target)[1]
    blocking = fill_tile(*plan.work.products, 1, 128 if target.name == "a2" else 256, 256, target)
    return program_of(plan.tiled(blockings=(blocking,)), target), {"x0": a, "x1": b}


def run(backend, program, inputs, folder):
    if backend == "sim":
        return collect_outputs(program, run_sim(program, inputs))["y"]
    Program(program).save(folder)
    return collect_outputs(program, run_host(program, folder, inputs))["y"]


def uses_unit_flags(program):
    return any(
        i.unit_flag for i in instructions(program.kernels[0].sections[0].body) if isinstance(i, Fixpipe)
    )


backends = pytest.mark.parametrize("backend", ["sim", pytest.param("host", marks=needs_compiler)])


@backends
@pytest.mark.parametrize("target", ["a2", "950pr"])
def test_the_result_is_right(target, backend, tmp_path):
    program, inputs = product(target)
    assert uses_unit_flags(program)
    expected = inputs["x0"].astype(np.float32) @ inputs["x1"].astype(np.float32)
    np.testing.assert_array_equal(run(backend, program, inputs, tmp_path), expected)


def test_a_tail_in_part_of_a_fractal_keeps_whole_flags():
    assert not uses_unit_flags(product(rows=563)[0])


def flagged(value):
    return lambda call: replace(call, unit_flag=value)


@backends
@pytest.mark.parametrize(
    ("kind", "change", "fault"),
    [
        (Mmad | Fixpipe, flagged(0), "race"),
        (Mmad, flagged(UNIT_KEEP), "deadlock: .* no Mmad has set"),
        (Fixpipe, flagged(UNIT_KEEP), "deadlock: .* no Fixpipe has cleared"),
    ],
)
def test_wrong_unit_flags_are_named(kind, change, fault, backend, tmp_path):
    program, inputs = product()
    with pytest.raises(KernelError, match=fault):
        run(backend, edited(program, kind, change), inputs, tmp_path)


@pytest.mark.parametrize(
    ("rows", "kind", "change", "fault"),
    [
        (560, Mmad, flagged(UNIT_FLIP), "deadlock"),
        (560, Mmad, flagged(1), "unitFlag is 1"),
        (560, Fixpipe, flagged(0), "deadlock"),
        (560, Fixpipe, lambda store: replace(store, m=store.m - 8), "deadlock"),
        (128, Fixpipe, lambda store: replace(store, unit_flag=UNIT_KEEP + store.n // 256), "unpaired flag"),
    ],
)
def test_every_block_has_to_go_there_and_back(rows, kind, change, fault):
    program, inputs = product(rows=rows)
    with pytest.raises(KernelError, match=fault):
        list(run_sim(edited(program, kind, change), inputs))


def test_the_time_model_keeps_the_two_pipes_in_step():
    program, _ = product()
    unordered = edited(program, Mmad | Fixpipe, flagged(0))
    assert time_program(program)[0].estimated_us > time_program(unordered)[0].estimated_us
