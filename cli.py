"""The command line's arguments. What each command does is in `driver.commands`."""

import io
import sys
from typing import Any

import click

from ascforge.codegen.outcome import Status
from ascforge.driver import commands
from ascforge.driver.arguments import (
    FILE,
    PATH,
    Commands,
    choice,
    compile_options,
    reported,
    run_options,
)
from ascforge.ir.names import DEFAULT_NAME
from ascforge.runtime.diff.random_inputs import KINDS

__all__ = ["main"]

_STAGES = ("graph", "shapes", "tiles", "fused", "tile", "kernel", "source")


@click.group(cls=Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(package_name="ascforge", prog_name="ascforge")
def main() -> None:
    """Compile models into fused AscendC kernels, and check them without an NPU.

    MODEL is an .onnx or .pt2 file, file.py or file.py:function. The exit status is 0 for success, 1 for a
    mismatch or a failed check, and 2 for bad input.
    """
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


@main.command("compile")
@click.argument("model")
@click.option("-o", "--output", type=PATH, required=True, metavar="DIR", help="The build folder.")
@click.option("--name", default=DEFAULT_NAME, metavar="PREFIX", help="Names the C API; model by default.")
@click.option("--check", is_flag=True, help="Write nothing; exit 1 with a diff if DIR is stale.")
@click.option("--force", is_flag=True, help="Overwrite files that were edited by hand.")
@reported
@compile_options
def compile_command(**arguments: Any) -> Status:
    """Write the kernels, their manifest, the weights and a host project."""
    return commands.compile_command(**arguments)


@main.command("inspect")
@click.argument("model")
@click.option("--stage", type=choice(*_STAGES), help="Print the program after this stage.")
@click.option("--kernel", metavar="NAME|N", help="One kernel: its buffers and its source.")
@click.option("--at", multiple=True, metavar="N=17", help="A run-time size; the upper end by default.")
@click.option("--html", type=FILE, metavar="FILE", help="Write the whole report as one page.")
@click.option("--trace", type=FILE, metavar="FILE", help="Write the modelled timeline for Perfetto.")
@click.option(
    "--profile", type=FILE, metavar="CSV", help="Set msprof's op_summary beside the modelled times."
)
@reported
@compile_options
def inspect_command(**arguments: Any) -> None:
    """Show the kernels, and why ops did not fuse."""
    commands.inspect_command(**arguments)


@main.command("run")
@click.argument("model")
@click.option("-o", "--output", type=FILE, required=True, metavar="OUT.npz", help="Where the outputs go.")
@click.option("--dump", multiple=True, metavar="NAME", help="Also save this value from inside the model.")
@run_options
@reported
@compile_options
def run_command(**arguments: Any) -> None:
    """Run a model on your inputs, and save its outputs."""
    commands.run_command(**arguments)


@main.command("diff")
@click.argument("models", nargs=-1, required=True, metavar="MODEL|FOLDER...")
@click.option(
    "--against", type=choice("reference", "onnxruntime"), help="What to compare with; reference by default."
)
@click.option("--expected", type=PATH, help="Outputs to compare with, such as those saved from a device.")
@click.option("--input-set", "input_sets", type=choice(*KINDS, "all"), multiple=True, help="Inputs to draw.")
@click.option("--at", multiple=True, metavar="N=17", help="Draw inputs for this run-time size alone.")
@click.option("--rtol", type=float, metavar="R", help="Allow each output element R times its expected value.")
@click.option("--atol", type=float, metavar="A", help="Allow it A more. Both replace what rounding explains.")
@click.option("--max-kernels", type=click.IntRange(min=0), metavar="N", help="Fail above N launches.")
@click.option(
    "--max-us", type=click.FloatRange(min=0), metavar="T", help="Fail above T modelled microseconds."
)
@click.option("-j", "--jobs", type=click.IntRange(min=1), default=1, metavar="N", help="Models at a time.")
@click.option("--junit", type=FILE, metavar="FILE", help="Write the results as JUnit XML too.")
@click.option("--html", type=FILE, metavar="FILE", help="Write a page that shows where the errors lie.")
@run_options
@reported
@compile_options
def diff_command(**arguments: Any) -> Status:
    """Run the kernels and compare them with a reference."""
    return commands.diff_command(**arguments)


@main.command("ops")
@reported
def ops_command(**arguments: Any) -> None:
    """List the ops, and the ONNX ops that can be imported."""
    commands.ops_command(**arguments)


@main.command("targets")
@reported
def targets_command(**arguments: Any) -> None:
    """List the chips."""
    commands.targets_command(**arguments)
