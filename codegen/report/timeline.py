"""The time model's spans: for the report's chart, and as a trace that Perfetto opens."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from ascforge.codegen.report.listing import Listing
from ascforge.ir.program import LoweredProgram
from ascforge.ir.timing import KernelTime, PipeSpan, time_program

DRAWN_SPANS = 1200
"""For each section of a kernel. They bound the size of the page and of the trace."""
TRACED_SPANS = 10_000
_MODELLED = "Times are modelled; nothing here has run on an NPU."


def describe_timeline(time: KernelTime, listing: Listing) -> dict[str, Any]:
    """A span is a start and an end in nanoseconds, and its step, or -1 for trips that were not played."""
    spans = _complete_part(time.spans, DRAWN_SPANS)
    lanes: dict[str, list[tuple[float, float, int]]] = {lane: [] for lane in time.busy_us}
    for span, step in zip(spans, _find_steps(spans, listing), strict=True):
        lanes[span.pipe].append((round(1000 * span.start_us, 1), round(1000 * span.end_us, 1), step))
    return {
        "run_us": round(float(time.estimated_us - time.launch_us), 3),
        "lanes": [
            {"name": lane, "busy_us": round(float(time.busy_us[lane]), 3), "spans": found}
            for lane, found in lanes.items()
        ],
    }


def _complete_part(spans: Sequence[PipeSpan], room: int) -> Sequence[PipeSpan]:
    """Once a section has run out of room, what the others do later would look as if it ran alone."""
    units = [span.pipe.rpartition(" ")[0] for span in spans]
    last = dict(zip(units, spans, strict=True))
    ends = [last[unit].end_us for unit, count in Counter(units).items() if count == room]
    return [span for span in spans if span.start_us < min(ends)] if ends else spans


def _find_steps(spans: Sequence[PipeSpan], listing: Listing) -> Iterator[int]:
    """A pipe works in order, so of steps that read alike a span is the next after the one before it."""
    mix = len({step.unit for step in listing.steps}) > 1
    alike = defaultdict(list)
    for number, step in enumerate(listing.steps):
        lane = f"{step.unit.value} " * mix + step.instruction.pipe.value
        alike[lane, step.instruction.describe(), step.comment].append(number)
    previous: dict[str, int] = {}
    for span in spans:
        steps = alike.get((span.pipe, span.text, span.op), [-1])
        previous[span.pipe] = next((step for step in steps if step > previous.get(span.pipe, -1)), steps[0])
        yield previous[span.pipe]


def format_trace(program: LoweredProgram) -> bytes:
    """Chrome's trace event format: the launches on one track, and under it the busiest core's pipes."""
    tracks, events, start = {"kernels": 1}, [], 0.0

    def add(track: str, name: str, begin: float, end: float, details: dict[str, Any]) -> None:
        begin, end = round(begin, 3), round(end, 3)
        thread = tracks.setdefault(track, len(tracks) + 1)
        place = {"pid": 1, "tid": thread, "ts": begin, "dur": round(end - begin, 3)}
        events.append({"ph": "X", "name": name, **place, "args": details})

    for kernel, time in zip(program.kernels, time_program(program, spans=TRACED_SPANS), strict=True):
        ops = ", ".join(origin.op for origin in kernel.origins)
        add("kernels", kernel.name, start, start + time.estimated_us, {"ops": ops, "bound": time.bound})
        add("launch", "launch", start, start + time.launch_us, {"kernel": kernel.name})
        for span in _complete_part(time.spans, TRACED_SPANS):
            track = span.pipe if len(kernel.sections) > 1 else f"{kernel.unit} {span.pipe}"
            details = {"kernel": kernel.name, "op": span.op}
            add(
                track,
                span.text,
                start + time.launch_us + span.start_us,
                start + time.launch_us + span.end_us,
                details,
            )
        start += time.estimated_us
    title = f"{program.model.name} for {program.target.name}, modelled"
    names = [_name("process_name", 0, title), *(_name("thread_name", n, name) for name, n in tracks.items())]
    document = {"displayTimeUnit": "ns", "otherData": {"note": _MODELLED}, "traceEvents": [*names, *events]}
    return json.dumps(document, separators=(",", ":")).encode() + b"\n"


def _name(kind: str, thread: int, name: str) -> dict[str, Any]:
    return {"ph": "M", "name": kind, "pid": 1, "tid": thread, "args": {"name": name}}
