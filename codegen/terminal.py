"""Draws reports for a terminal or a CI log. The user's names are always text, never markup."""

import re
import sys
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from ascforge.codegen.outcome import Outcome, Status, counted, counted_launches, printable
from ascforge.ir.dtypes import format_shape

if TYPE_CHECKING:  # rich is imported where it draws, since `compile` into a log draws nothing
    from rich.console import Console
    from rich.progress import Progress

Record = Mapping[str, Any]

_LOG_WIDTH = 190
_LISTED_LAUNCHES = 12
_MOST_ALIKE = 4
_SUMMED = ("footprint_bytes", "moved_bytes", "estimated_us")
_LIMITS = {
    "S": "the scalar unit",
    "MTE2": "loads from global memory",
    "MTE1": "loads from L1 into L0",
    "M": "matrix products",
    "V": "vector arithmetic",
    "FIX": "stores from L0C",
    "MTE3": "stores to global memory",
    "memory": "the shared HBM and L2",
}
_VERDICTS = {
    Status.PASSED: ("PASS", "green"),
    Status.FAILED: ("FAIL", "bold red"),
    Status.REFUSED: ("ERROR", "bold yellow"),
    Status.CRASHED: ("CRASH", "bold magenta"),
}


def show_summary(summary: Record) -> None:
    launches = _grouped(summary["kernels"], "source")
    count = counted_launches(len(summary["kernels"]), len(launches))
    _line(f"{summary['model']} for {_chip(summary)}: {count}", "bold")
    for line in _tensor_lines(summary):
        _line(f"  {line}")
    for size in summary["sizes"]:
        _line(f"  size   {size['name']} = {size['low']}..{size['high']}, shown at {size['at']}")
    _line(f"  weights {_size(summary['weight_bytes'])}, workspace {_size(summary['workspace_bytes'])}\n")
    _kernel_table(summary, launches)
    if len(launches) > 1:
        _line(_slowest(summary, launches))
    _line("Times are modelled; nothing here has run on an NPU.", "dim")
    _paragraph(
        "Variants (the first that fits runs; --at shows another)",
        list(map(_variant_line, summary["variants"])),
    )
    _paragraph("Launched again as", [_later_launches(group) for group in launches if len(group) > 1])
    _paragraph("Notes", [*summary["notes"], *(note for group in launches for note in _notes(group[0]))])
    _paragraph("Not fused", _refusal_lines(summary["refusals"]))


def _tensor_lines(summary: Record) -> Iterator[str]:
    """State stands once, under its input's name, and many tensors of one type share a line."""
    state = {pair["input"]: pair["output"] for pair in summary["state"]}
    tensors = {
        "input": [x for x in summary["inputs"] if x["name"] not in state],
        "output": [x for x in summary["outputs"] if x["name"] not in state.values()],
        "state": [x for x in summary["inputs"] if x["name"] in state],
    }
    for role, listed in tensors.items():
        types = {x["name"]: _free_type(x, summary["sizes"]) for x in listed}
        alike, seen = Counter(types.values()), set()
        for name, type in types.items():
            shared = alike[type] > _MOST_ALIKE
            if not (shared and type in seen):
                renewed = f", updated in place as {state[name]!r}" if role == "state" else ""
                yield f"{role:6} {name!r} {type}{renewed}" + f", and {alike[type] - 1} more like it" * shared
            seen.add(type)


def _free_type(tensor: Record, sizes: Sequence[Record]) -> str:
    names: dict[str, str] = {size["id"]: size["name"] for size in sizes}
    shape = format_shape(tensor.get("shape_formula", tensor["shape"]))
    named: str = re.sub(r"\w+", lambda word: names.get(word[0], word[0]), shape)
    return f"{tensor['dtype']}{named}"


def _slowest(summary: Record, launches: Sequence[Sequence[Record]]) -> str:
    times = [sum(launch["estimated_us"] for launch in group) for group in launches]
    (kernel, *later), share = launches[times.index(max(times))], max(times) / summary["estimated_us"]
    spread = f" in {_launches(len(later) + 1)}" * bool(later)
    return (
        f"{kernel['name']} takes the most time, {share:.0%}{spread}, and is bound by {_why(kernel)}; "
        f"--kernel {_number(kernel['name'])} shows it."
    )


def _variant_line(variant: Record) -> str:
    limits = [f"{name} = {low}..{high}" for name, (low, high) in variant["ranges"].items()]
    if variant["most"] is not None and len(variant["measure"]) > 1:
        limits.append(f"{' * '.join(variant['measure'])} <= {variant['most']}")
    return f"{', '.join(limits)}: {_launches(variant['launches'])}" + ", shown above" * bool(variant["shown"])


def _launches(count: int) -> str:
    return f"{count} launch{'es' * (count != 1)}"


def show_kernel(kernel: Record) -> None:
    tile = f"tile {format_shape(kernel['tile'])} of {format_shape(kernel['space'])}"
    _line(f"{kernel['name']}: {kernel['unit']} kernel on {counted(kernel['cores'], 'core')}, {tile}", "bold")
    traffic = f"footprint {_size(kernel['footprint_bytes'])}, moved {_size(kernel['moved_bytes'])}"
    _line(f"{traffic}, {kernel['estimated_us']:.2f} us modelled, bound by {_why(kernel)}")
    _line(f"The busiest core is busy on {_busy(kernel)}")
    for origin in kernel["origins"]:
        _line(f"  {origin['op']}  {origin['where']}")
    for memory in kernel["memories"]:
        used, capacity = memory["used_bytes"], memory["capacity"]
        _line(f"\n{memory['memory']}: {used:,} of {capacity:,} bytes ({used / capacity:.0%})", "bold")
        rows = [
            (b["name"], b["dtype"], b["address"], b["slots"], b["bytes"], f"{b['bytes'] / capacity:.1%}")
            for b in memory["buffers"]
        ]
        _table(("buffer", "dtype", ">address", ">slots", ">bytes", ">share"), rows)
    _paragraph("Notes", _notes(kernel))
    _paragraph("Not fused", _refusal_lines(kernel["refusals"]))
    _line("")
    show_code(kernel["text"], "cpp")


def show_profile(summary: Record) -> None:
    profile, count = summary["profile"], _launches(len(summary["kernels"]))
    _line(f"{summary['model']} for {_chip(summary)}: {len(profile['launches'])} of {count} matched", "bold")
    if launches := profile["launches"]:
        error = profile["estimated_us"] / profile["measured_us"] - 1
        total = {**profile, "name": "total", "error": error, "runs": ""}
        rows = [
            (
                x["name"],
                f"{x['estimated_us']:,.2f}",
                f"{x['measured_us']:,.2f}",
                f"{x['error']:+.0%}",
                x["runs"],
            )
            for x in (*launches, total)
        ]
        _table(("launch", ">modelled us", ">measured us", ">error", ">runs"), rows)
        _line(f"The median error is {profile['median_error']:.0%}.")
    _paragraph("Not matched", [f"{launch['name']}: {launch['reason']}" for launch in profile["unmatched"]])
    others = [f"{name}: {counted(rows, 'row')}" for name, rows in profile["other_ops"].items()]
    _paragraph("In the profile, but not in this model with these options", others)


def show_code(text: str, language: str) -> None:
    """Highlighted on a terminal, and byte for byte anywhere else."""
    if not sys.stdout.isatty():
        print(text.rstrip("\n"), flush=True)
        return
    from rich.syntax import Syntax

    highlighted = Syntax("", language, theme="ansi_dark").highlight(text.rstrip("\n"))
    _console().print(highlighted, soft_wrap=True, end="")


def show_ops(schemas: Sequence[Record], onnx_ops: Mapping[str, str]) -> None:
    rows = [
        (s["name"], s["version"], s["kind"], s["amp"], "yes" if s["has_gradient"] else "no", s["saves"])
        for s in schemas
    ]
    _table(("op", ">version", "kind", "AMP policy", "gradient", "saves"), rows)
    families = defaultdict(list)
    for name, family in onnx_ops.items():
        families[family].append(name)
    _line("")
    _table(("family", "*ONNX ops"), [(family, " ".join(names)) for family, names in sorted(families.items())])


def show_targets(targets: Sequence[Record]) -> None:
    rows = [
        (
            *(t[key] for key in ("name", "part")),
            *(str(t[key]) for key in ("arch", "cube_cores", "vector_cores", "clock_mhz")),
            *(_size(t[key]) for key in ("ub_bytes", "l1_bytes", "l0c_bytes")),
        )
        for t in targets
    ]
    _table(("target", "part", "arch", ">cube", ">vector", ">MHz", ">UB", ">L1", ">L0C"), rows)


def show_outcome(outcome: Outcome) -> None:
    from rich.text import Text

    verdict, style = _VERDICTS[outcome.status]
    heading = printable(f" {outcome.model} ({outcome.case})")
    _console().print(Text.assemble((verdict, style), heading), soft_wrap=True)
    _line("\n".join(f"  {line}" for line in outcome.details().split("\n")))


def show_tally(outcomes: Sequence[Outcome]) -> None:
    counts = Counter(outcome.status for outcome in outcomes)
    _line("\n" + ", ".join(f"{counts[status]} {status.name.lower()}" for status in sorted(counts)), "bold")


class ProgressBar:
    """Called with an activity, the steps done and their number."""

    def __init__(self, bar: "Progress | None" = None) -> None:
        self._bar = bar

    def __call__(self, activity: str, done: int, total: int | None) -> None:
        if self._bar:
            self._bar.update(self._bar.task_ids[0], description=activity, completed=done, total=total)

    @contextmanager
    def hidden(self) -> Iterator[None]:
        """Gives the bar's line to whatever is printed meanwhile."""
        if self._bar:
            self._bar.stop()
        yield
        if self._bar:
            self._bar.start()


@contextmanager
def progress_bar() -> Iterator[ProgressBar]:
    """A log gets no bar."""
    if not sys.stderr.isatty():
        yield ProgressBar()
        return
    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True, redirect_stdout=sys.stdout.isatty()) as bar:
        bar.add_task("Compiling", total=None)
        yield ProgressBar(bar)


def _kernel_table(summary: Record, launches: Sequence[Sequence[Record]]) -> None:
    """A row for each kernel, whose bytes and time are those of all its launches together."""
    repeats = len(launches) < len(summary["kernels"])

    def figures(entries: Sequence[Record]) -> list[object]:
        footprint, moved, us = (sum(entry[key] for entry in entries) for key in _SUMMED)
        return [*[len(entries)] * repeats, _size(footprint), _size(moved), f"{us:.2f}"]

    rows = [
        (
            kernel["name"],
            kernel["unit"] + f", {kernel['parts']} parts" * (kernel["parts"] > 1),
            _tallied(kernel["ops"]),
            format_shape(kernel["tile"]),
            kernel["cores"],
            f"{kernel['ub_bytes'] / summary['ub_capacity']:.0%}" if kernel["ub_bytes"] else "-",
            *figures([kernel, *later]),
            _bound(kernel),
        )
        for kernel, *later in launches
    ]
    total = [("total", "", "", "", "", "", *figures(summary["kernels"]))] if len(rows) > 1 else []
    sums = (*[">launches"] * repeats, ">footprint", ">moved", ">us")
    _table(("kernel", "unit", "*ops", "tile", ">cores", ">UB", *sums, "bound"), rows + total)
    if repeats:
        _line("A row's bytes and time are the sums over its launches.", "dim")


def _grouped(records: Iterable[Record], key: str) -> list[list[Record]]:
    groups = defaultdict(list)
    for record in records:
        groups[record[key]].append(record)
    return list(groups.values())


def _tallied(ops: Sequence[str]) -> str:
    return ", ".join(op if n == 1 else f"{op} x{n}" for op, n in Counter(ops).items())


def _number(name: str) -> str:
    return name.partition("_")[0]


def _later_launches(launches: Sequence[Record]) -> str:
    first, *later = (launch["name"] for launch in launches)
    more = f" and {len(later) - _LISTED_LAUNCHES} more" * (len(later) > _LISTED_LAUNCHES)
    return f"{first}: {', '.join(map(_number, later[:_LISTED_LAUNCHES]))}{more}"


def _bound(kernel: Record) -> str:
    return f"launch, then {kernel['work_bound']}" if kernel["bound"] == "launch" else str(kernel["bound"])


def _why(kernel: Record) -> str:
    return f"{_bound(kernel)} ({_LIMITS[kernel['work_bound'].split()[-1]]})"


def _busy(kernel: Record) -> str:
    pipes = sorted(kernel["busy_us"].items(), key=lambda pipe: -pipe[1])
    return ", ".join(f"{pipe} for {us:.2f} us" for pipe, us in pipes if us)


def _notes(kernel: Record) -> list[str]:
    notes = list(kernel["notes"])
    if loops := ", ".join(kernel["scalar_loops"]):
        notes.append(f"slow scalar loops, one element at a time, for what the vector unit lacks: {loops}")
    return [f"{kernel['name']}: {note}" for note in notes]


def _refusal_lines(refusals: Sequence[Record]) -> list[str]:
    """Edges with the same reason stand together under it, and those of equal layers on one line."""

    def op(end: Record) -> str:
        return f"{end['op']} ({end['where'].rpartition(': node ')[2]})"

    def line(edge: Record, *alike: Record) -> str:
        producer, consumer = edge["producer"], edge["consumer"]
        ops = f"within {op(consumer)}" if edge["within"] else f"{op(producer)} -> {op(consumer)}"
        more = f", and {len(alike)} more like it" * bool(alike)
        first, second = _number(producer["kernel"]), _number(consumer["kernel"])
        return f"  {f'parts of {first}' if first == second else f'{first} -> {second}'}: {ops}{more}"

    return [
        text
        for edges in _grouped(refusals, "reason")
        for text in (f"{edges[0]['reason']}:", *(line(*alike) for alike in _grouped(edges, "like")))
    ]


def _chip(summary: Record) -> str:
    target, part = summary["target"], summary["part"]
    return str(part) if target == part else f"{target} ({part})"


def _size(count: int) -> str:
    for unit, scale in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if count >= scale:
            return f"{count / scale:.1f} {unit}"
    return f"{count} B"


def _paragraph(title: str, lines: Sequence[str]) -> None:
    if lines:
        _line(f"\n{title}", "bold")
        _line("\n".join(f"  {line}" for line in lines))


def _table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """A header that starts with > is for numbers, and one with * for the column that gives way first."""
    from rich.table import Table
    from rich.text import Text

    table = Table(box=None, pad_edge=False)
    for header in headers:
        justify, width = header.startswith(">"), 80 if header.startswith("*") else None
        table.add_column(
            header.lstrip(">*"), justify="right" if justify else "left", overflow="fold", max_width=width
        )
    for row in rows:
        table.add_row(*(Text(f"{cell:,}" if isinstance(cell, int) else printable(str(cell))) for cell in row))
    with (console := _console()).capture() as drawn:
        console.print(table)
    print("\n".join(line.rstrip() for line in drawn.get().splitlines()))


def _line(text: str, style: str = "") -> None:
    from rich.text import Text

    _console().print(Text(printable(text), style), soft_wrap=True)


def _console() -> "Console":
    from rich.console import Console

    return Console(width=None if sys.stdout.isatty() else _LOG_WIDTH)
