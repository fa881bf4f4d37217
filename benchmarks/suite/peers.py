"""What tinygrad and onnxruntime make of the same files. Each is left out if it is not installed."""

import json
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path

import onnx

from suite.measure import time_module
from suite.models import Workload

# Kernels are scheduled and lowered but not run, so no C compiler is needed. NOOPT skips the tuning
# within each kernel, which changes neither their number nor their bytes.
_TINYGRAD_SETTINGS = {"DEV": "PYTHON", "NOOPT": "1"}
_FATAL_ONLY = 4


def version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def tinygrad_counts(workloads: Sequence[Workload]) -> dict[str, tuple[int, int]]:
    """Kernels and bytes, for the workloads that it can schedule."""
    if not version("tinygrad"):
        return {}
    printed, _ = time_module("suite.count_tinygrad", [w.to_json() for w in workloads], _TINYGRAD_SETTINGS)
    pairs = zip(workloads, json.loads(printed), strict=True)
    return {workload.name: (counts[0], counts[1]) for workload, counts in pairs if counts}


def onnxruntime_nodes(workload: Workload, scratch: Path) -> int | None:
    """The nodes left at its extended level, the highest that does not depend on the CPU."""
    if not version("onnxruntime"):
        return None
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = _FATAL_ONLY
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(scratch / "optimized.onnx")
    onnxruntime.InferenceSession(workload.path, options, providers=["CPUExecutionProvider"])
    return len(onnx.load(options.optimized_model_filepath).graph.node)
