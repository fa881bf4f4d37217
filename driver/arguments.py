"""The options that the commands share, and the turning of errors into messages and exit statuses."""

import functools
import gc
import json
import os
import re
import sys
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn

import click

from ascforge.codegen.outcome import Status, printable
from ascforge.driver.options import Options
from ascforge.driver.program import rare_collections
from ascforge.ir.errors import AscforgeError, KernelError

Command = Callable[..., Any]
_INTERRUPTED = 130


class Commands(click.Group):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """As a process. What the imports made lives to its end, so the collector need not walk it."""
        gc.freeze()
        with rare_collections():
            return super().__call__(*args, **kwargs)

    def invoke(self, ctx: click.Context) -> Any:
        as_json = "--json" in ctx.args
        try:
            return super().invoke(ctx)
        except click.UsageError as error:
            if as_json:
                click.echo(json.dumps({"error": error.format_message()}))
            raise
        except KeyboardInterrupt:
            # Left to click, this exits 1, which stands for a mismatch.
            say("error", "interrupted")
            sys.exit(_INTERRUPTED)


class _Path(click.Path):
    """`pathlib` takes "" for this folder, and "out/" for the file out."""

    def __init__(self, *, may_be_folder: bool) -> None:
        super().__init__(path_type=Path, readable=False)
        self.may_be_folder = may_be_folder

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if value == "":
            self.fail("the path is empty; is a shell variable unset?", param, ctx)
        if not self.may_be_folder and str(value).endswith(("/", os.sep)):
            self.fail(f"{value} is a folder; name a file in it", param, ctx)
        if str(value).startswith("="):
            self.fail(f"a short option takes no =; write {value[1:]} after a space, or ./{value}", param, ctx)
        # A shell leaves the ~ of --output=~/build alone.
        return super().convert(os.path.expanduser(value), param, ctx)


PATH = _Path(may_be_folder=True)
FILE = _Path(may_be_folder=False)


def choice(*words: str) -> "click.Choice[str]":
    return click.Choice(words, case_sensitive=False)


_COMPILE_OPTIONS = (
    click.option("--target", metavar="CHIP", help="a2 (default), a3, 950pr, 950dt or an exact part."),
    click.option("--shape", "shapes", multiple=True, metavar="NAME=1..4x3x8", help="An input's shape."),
    click.option(
        "--dim", "dims", multiple=True, metavar="N=8|N=1..64", help="A named axis's length or range."
    ),
    click.option("--cores", type=int, metavar="N", help="Use at most N cores of each kind."),
    click.option("--ub-bytes", type=int, metavar="N", help="Use at most N bytes of UB for buffers."),
    click.option("--no-fuse", is_flag=True, help="One kernel for each op."),
    click.option("--amp", metavar="f16|bf16", help="Mixed precision."),
    click.option("--hf32", is_flag=True, default=None, help="Let f32 products round their factors to HF32."),
    click.option("--grad", is_flag=True, help="Compile the backward pass too."),
    click.option("--weights", type=PATH, help="Parameters by name: .safetensors or .npz."),
    click.option("--state", multiple=True, metavar="OUT=IN", help="An output that is the next run's input."),
    click.option("--seed", type=click.IntRange(min=0), metavar="N", help="For what is drawn."),
)
_RUN_OPTIONS = (
    click.option("--inputs", type=PATH, help=".npz, .safetensors, .npy, or a folder of input_N.pb or .npy."),
    click.option("--backend", type=choice("sim", "host", "reference"), help="What runs it; sim by default."),
    click.option(
        "--build", type=PATH, metavar="DIR", help="Run the source in DIR as it stands, on the host."
    ),
)


def compile_options(command: Command) -> Command:
    """Gives the command one argument, `options`, in their place."""

    @functools.wraps(command)
    def gathered(shapes: Sequence[str], dims: Sequence[str], no_fuse: bool, **arguments: Any) -> Any:
        names = ("target", "cores", "ub_bytes", "amp", "hf32", "grad", "weights", "seed")
        given = {name: value for name in names if (value := arguments.pop(name)) is not None}
        given |= {"fuse": False} if no_fuse else {}
        given["state"] = pairs("--state", arguments.pop("state"))
        options = Options.parse(pairs("--shape", shapes), pairs("--dim", dims), **given)
        options.chip()
        return command(options=options, **arguments)

    return _with(_COMPILE_OPTIONS, gathered)


def run_options(command: Command) -> Command:
    return _with(_RUN_OPTIONS, command)


def reported(command: Command) -> Command:
    """Adds --json, and exits with the status that the command returns or that its error calls for."""

    @click.option("--json", "as_json", is_flag=True, help="Print one JSON document and nothing else.")
    @functools.wraps(command)
    def guarded(**arguments: Any) -> None:
        as_json = arguments["as_json"]
        try:
            status = command(**arguments)
        except AscforgeError as error:
            _stop(Status.REFUSED, str(error), as_json)
        except KernelError as error:
            _stop(Status.FAILED, str(error), as_json)
        except MemoryError:
            _stop(Status.REFUSED, "out of memory; free some, or give the model smaller shapes", as_json)
        except BrokenPipeError:
            raise
        except Exception:
            _stop(Status.CRASHED, f"a bug in ascforge\n{traceback.format_exc().rstrip()}", as_json)
        sys.exit(int(status or Status.PASSED))

    return guarded


def say(label: str, message: str) -> None:
    """On standard error, which is where everything but the result goes."""
    click.echo(f"{click.style(f'{label}:', bold=True)} {printable(message)}", err=True)


def _stop(status: Status, message: str, as_json: bool) -> NoReturn:
    say("error", message)
    if as_json:
        click.echo(json.dumps({"error": message}))
    sys.exit(int(status))


def _with(options: Sequence[Callable[[Command], Command]], command: Command) -> Command:
    for option in reversed(options):
        command = option(command)
    return command


def pairs(option: str, texts: Sequence[str]) -> dict[str, str]:
    """A name may hold `=`, and a value never does."""
    found: dict[str, str] = {}
    for text in texts:
        name, _, value = (part.strip() for part in text.rpartition("="))
        if not name:
            example = {"--shape": "x=1x3x64x64", "--dim": "N=8", "--at": "N=8", "--state": "present=past"}[
                option
            ]
            lack = "no name in front" if "=" in text or not value[:1].isalpha() else "no = in it"
            raise AscforgeError(f"{option} {text} has {lack}; write it as {option} {example}")
        if several := re.match(r"[^=]+=[\d\[(].*?[,; ]+(?=[^\W\d]\w*$)", name):
            rest = text[text.index(several[0]) + several.end() :]
            raise AscforgeError(f"{option} {text} holds several; give {option} again before {rest}")
        if found.setdefault(name, value) != value:
            raise AscforgeError(f"{option} gives {name!r} both {found[name]} and {value}; keep one")
    return found
