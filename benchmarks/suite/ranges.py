"""One build for a range of sizes, against a build for each size alone."""

import itertools
import math
import random
from collections.abc import Iterator, Mapping

import ascforge as af
from ascforge.ir.sizes import tuned_sizes
from ascforge.ir.timing import time_program
from suite import models
from suite.table import Table

DRAWN = 8


def measure_ranges(setup: models.Setup) -> Iterator[Table]:
    """Modelled time of one build for a range, over that of a build for each size."""
    cases = [
        (models.minilm(), {"batch_size": (1, 8), "sequence_length": (1, 512)}),
        *((x, {"M1": (12, 256), "M2": (12, 256)}) for x in setup.networks(["mtcnn_pnet"])),
        *((graph, {"N": (1, 80)}) for graph in models.graphs()),
    ]
    note = (
        f"At every corner, just above the last size of each variant, and at {DRAWN} sizes that are drawn "
        "evenly on a log scale."
    )
    headings = ["Model", "Ranges", "Variants", "Median", "Worst", "Worst at"]
    yield Table("A range against each size alone", headings, [_row(*case) for case in cases], note)


def _row(workload: models.Workload, ranges: Mapping[str, tuple[int, int]]) -> list[str]:
    program = af.compile(workload.path, dims={**workload.dims, **ranges})
    variants, rng, ratios = program._variants, random.Random(0), {}
    points = list(itertools.product(*ranges.values()))
    for variant in variants.programs[:-1]:
        tuned = [tuned_sizes(variant.dims)[name] for name in ranges]
        points.append((*tuned[:-1], min(tuned[-1] + 1, [*ranges.values()][-1][1])))
    for _ in range(DRAWN):
        points.append(tuple(round(math.exp(rng.uniform(*map(math.log, ends)))) for ends in ranges.values()))
    for point in dict.fromkeys(points):
        sizes = dict(zip(ranges, point, strict=True))
        alone = af.compile(workload.path, dims={**workload.dims, **sizes})._variants
        ours, theirs = (sum(x.estimated_us for x in time_program(v.at(sizes))) for v in (variants, alone))
        ratios[point] = ours / theirs
    ordered = sorted(ratios, key=ratios.__getitem__)
    return [
        workload.name,
        " x ".join(f"{low}..{high}" for low, high in ranges.values()),
        str(len(variants.programs)),
        f"{ratios[ordered[len(ordered) // 2]]:.2f}",
        f"{ratios[ordered[-1]]:.2f}",
        " x ".join(map(str, ordered[-1])),
    ]
