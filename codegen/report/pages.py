"""Puts a page together: its data as JSON, with the styles and scripts that draw it."""

import json
from collections.abc import Sequence
from typing import Any

from jinja2.utils import htmlsafe_json_dumps

from ascforge.codegen.outcome import Outcome, printable
from ascforge.codegen.report.dataflow import kernel_edges, op_sources
from ascforge.codegen.report.lifetimes import describe_lifetimes
from ascforge.codegen.report.listing import list_kernel
from ascforge.codegen.report.roofline import count_operations, describe_roofs
from ascforge.codegen.report.tiles import describe_tiles
from ascforge.codegen.report.timeline import DRAWN_SPANS, describe_timeline
from ascforge.codegen.summary import summarise
from ascforge.codegen.templating import render
from ascforge.ir.program import LoweredProgram
from ascforge.ir.timing import time_program


def format_report(program: LoweredProgram, notes: Sequence[str] = ()) -> bytes:
    data = {**describe_report(program), "notes": notes}
    return _page("inspect", f"{program.model.name} for {program.target.name}", data)


def format_diff_page(outcomes: Sequence[Outcome]) -> bytes:
    return _page("diff", "diff", {"results": [outcome.to_json() for outcome in outcomes]})


def describe_report(program: LoweredProgram) -> dict[str, Any]:
    """What `inspect --json` says, and for each kernel what its charts need."""
    summary = summarise(program)
    times, sources = time_program(program, spans=DRAWN_SPANS), op_sources(program)
    for entry, kernel, time in zip(summary["kernels"], program.kernels, times, strict=True):
        listing = list_kernel(kernel, program)
        places = {origin: place for place, origin in enumerate(kernel.origins)}
        entry["op_edges"] = sorted(
            (places[source], place)
            for origin, place in places.items()
            for source in sources.get(origin, ())
            if places.get(source, place) < place
        )
        entry["launch_us"] = round(time.launch_us, 3)
        entry["listing"] = listing.to_json()
        entry["lifetimes"] = describe_lifetimes(listing)
        entry["tiles"] = describe_tiles(kernel, program.target)
        entry["timeline"] = describe_timeline(time, listing)
        entry["operations"] = count_operations(kernel)
    return {
        **summary,
        "edges": kernel_edges(program),
        "roofs": describe_roofs(program.target),
    }


def _page(name: str, title: str, data: dict[str, Any]) -> bytes:
    text = htmlsafe_json_dumps(data, json.dumps, separators=(",", ":"), allow_nan=False)
    return render(f"report/{name}.html.j2", title=printable(title), data=text).encode()
