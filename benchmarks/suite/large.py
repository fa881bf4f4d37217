"""A model whose weights are larger than the memory that compiling it may take."""

import json
import shutil
from collections.abc import Iterator

from suite.decoder import Sizes, save_decoder
from suite.measure import time_module
from suite.models import Setup
from suite.table import Table

_HEADINGS = ["Layers", "Weights, GB", "Launches", "Kernels", "Tuned"]
_COSTS = ["Inspect, s", "Peak, MB", "Compile, s", "Peak, MB"]


def measure_large(setup: Setup) -> Iterator[Table]:
    """`ascforge inspect` and `compile` at Llama-7B's sizes. It writes 13.5 GB, and deletes them."""
    rows = []
    for layers in (2, 32):
        path, build = setup.scratch / f"decoder{layers}.onnx", setup.scratch / "decoder_build"
        nbytes = save_decoder(path, Sizes(layers))
        printed, inspecting = time_module("suite.count_tunings", ["inspect", str(path), "--json"])
        summary, _, tuned = printed.rstrip().rpartition("\n")
        sources = [launch["source"] for launch in json.loads(summary)["kernels"]]
        _, compiling = time_module("ascforge", ["compile", str(path), "-o", str(build)])
        shutil.rmtree(build)
        costs = [text for cost in (inspecting, compiling) for text in (cost.seconds(1), cost.megabytes())]
        rows.append(
            [str(layers), f"{nbytes / 1e9:.1f}", str(len(sources)), str(len(set(sources))), tuned, *costs]
        )
    yield Table("A decoder of Llama-7B's sizes", _HEADINGS + _COSTS, rows)
