"""Runs small functions over `Value`s, and looks at what they were lowered to."""

import numpy as np
from program_tools import checked

from ascforge.ir.kernel import instructions
from ascforge.runtime.launch import collect_outputs
from ascforge.runtime.sim import run_sim


def run(function, target="a2", ub_bytes=None, cores=None, **inputs):
    program = checked(function, target, cores, ub_bytes, **inputs)
    return list(collect_outputs(program, run_sim(program, inputs)).values()), program


def integers(low, high, *shape, dtype=np.int32):
    return np.random.default_rng([high, *shape]).integers(low, high, shape, dtype)


def calls(program):
    return {type(x).__name__ for k in program.kernels for s in k.sections for x in instructions(s.body)}


def ops_of(program):
    return {node.op for kernel in program.kernels for node in kernel.reference.nodes}
