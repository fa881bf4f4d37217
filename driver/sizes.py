"""Chooses the run-time sizes of a run: from its inputs, from `--at`, or for `diff` to try."""

import math
import shlex
from collections.abc import Mapping, Sequence

from ascforge.driver.options import parse_extent
from ascforge.ir.dtypes import Array, format_shape
from ascforge.ir.errors import AscforgeError
from ascforge.ir.graph import Graph
from ascforge.ir.input_sizes import size_sources
from ascforge.ir.sizes import Dim, bind, dims_of, tuned_sizes, upper_ends

Sizes = Mapping[str, int]
Ranges = Mapping[str, Dim]


def read_sizes(graph: Graph, arrays: Mapping[str, Array], where: str | None = None) -> dict[str, int]:
    """Those that the arrays settle. Raises if one is out of range, or if two arrays disagree."""
    shapes = {name: node.shape for name, node in graph.inputs.items() if name in arrays}

    def refusal(name: str, complaint: str) -> AscforgeError:
        return AscforgeError(f"{name!r} has the shape {format_shape(arrays[name].shape)}{complaint}", where)

    def misfit(name: str, why: str = "; give an array of that shape") -> AscforgeError:
        return refusal(name, f" but the model's is {graph.inputs[name].type}{why}")

    for name, shape in shapes.items():
        if len(shape) != arrays[name].ndim:
            raise misfit(name)
    sizes: dict[str, int] = {}
    sources = {source.size.name: source for source in size_sources(shapes)}
    for size, source in sources.items():
        sizes[size] = (arrays[source.input].shape[source.axis] - bind(source.rest, sizes)) // source.factor
        if complaint := _out_of_range(source.size, sizes[size]):
            raise refusal(source.input, f", which makes {complaint}")
    for name, shape in shapes.items():
        for extent, length in zip(shape, arrays[name].shape, strict=True):
            free = dims_of(extent)
            if free and free.keys() <= sizes.keys() and bind(extent, sizes) != length:
                made = " and ".join(f"{sources[size].input!r} makes {size} {sizes[size]}" for size in free)
                raise misfit(name, f", and {made}; give them sizes that agree")
    return sizes


def chosen_sizes(graph: Graph, given: Mapping[str, int | str]) -> dict[str, int]:
    """From `--at`, and the upper end for each size that it leaves out."""
    sizes = upper_ends(graph.dims)
    for name, text in given.items():
        if name not in sizes:
            known = f"use {', '.join(sizes)}" if sizes else "give --dim a range, such as --dim N=1..64"
            raise AscforgeError(f"--at {name}={text} names no run-time size; {known}", graph.name)
        sizes[name] = parse_extent(text)
        if complaint := _out_of_range(graph.dims[name], sizes[name]):
            raise AscforgeError(f"--at makes {complaint}", graph.name)
    return sizes


def _out_of_range(size: Dim, value: int) -> str | None:
    if size.low <= value <= size.high:
        return None
    wider = shlex.quote(f"{size.name}={min(size.low, value)}..{max(size.high, value)}")
    way_out = f"keep within it, or compile for {wider}" if value >= 0 else "keep within it"
    return f"{size.name} {value}, outside its range {size.low}..{size.high}; {way_out}"


def sizes_to_try(variants: Sequence[Ranges]) -> list[Sizes]:
    """For each variant: primes, its lower ends, the sizes that it is tuned for, and one step beyond."""
    lows = [{name: x.low for name, x in ranges.items()} for ranges in variants]
    tops = list(map(tuned_sizes, variants))
    highs = {name: max(ranges[name].high for ranges in variants) for name in variants[0]}
    beyond = ({name: min(size + 1, highs[name]) for name, size in top.items()} for top in tops)
    points = [*map(_with_tails, lows, tops), *lows, *tops, *beyond, highs]
    return list({tuple(point.items()): point for point in points}.values())


def _with_tails(lows: Sizes, tops: Sizes) -> Sizes:
    """Primes, which no tile divides. They differ, so that a mix-up of two sizes shows."""
    sizes: dict[str, int] = {}
    for name, top in tops.items():
        below = range(top, lows[name] - 1, -1)
        sizes[name] = next((n for n in below if _is_odd_prime(n) and n not in sizes.values()), top)
    return sizes


def _is_odd_prime(n: int) -> bool:
    return n > 2 and all(n % factor for factor in range(2, math.isqrt(n) + 1))


def format_sizes(sizes: Sizes) -> str:
    return ", ".join(f"{name}={value}" for name, value in sizes.items())
