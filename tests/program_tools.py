"""Compiles a function over `Value`s and holds its kernels against the reference."""

from graph_tools import graph_of

from ascforge.compiler.pipeline import compile_graph
from ascforge.ir.target import find_target
from ascforge.runtime.diff.check import diff
from ascforge.runtime.sim import run_sim


def compiled(function, target="a2", cores=None, ub_bytes=None, fuse=True, **inputs):
    return compile_graph(
        graph_of(function, **inputs), find_target(target).limited(cores, ub_bytes), fuse=fuse
    )


def checked(function, target="a2", cores=None, ub_bytes=None, fuse=True, **inputs):
    """The lowered program, once it has passed `diff` on these arrays."""
    program = compiled(function, target, cores, ub_bytes, fuse, **inputs).program
    report = diff(program, run_sim(program, inputs), inputs)
    assert report.passed, report.failure.message
    return program
