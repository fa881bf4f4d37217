"""Prints, as JSON, the kernels and bytes of tinygrad's schedule for each workload, or null where it fails."""

import json
import sys

from tinygrad import Tensor
from tinygrad.engine.realize import compile_linear, estimate_uop
from tinygrad.nn.onnx import OnnxRunner
from tinygrad.uop.ops import Ops

from suite.models import Workload


def count(workload: Workload) -> tuple[int, int]:
    runner = OnnxRunner(workload.path)
    inputs = {name: Tensor(array) for name, array in workload.float_inputs().items()}
    # Loading the weights and the inputs is no part of a run.
    Tensor.realize(*inputs.values(), *(x for x in runner.graph_values.values() if x is not None))
    schedule = compile_linear(Tensor.schedule_linear(*runner(inputs).values()))
    kernels = [call for call in schedule.src if call.src[0].op is Ops.PROGRAM]
    return len(kernels), sum(int(estimate_uop(call).mem) for call in kernels)


def try_count(workload: Workload) -> tuple[int, int] | None:
    try:
        return count(workload)
    except Exception as error:  # its refusals share no base class
        print(f"tinygrad fails on {workload.name}: {error!r}", file=sys.stderr)
        return None


if __name__ == "__main__":
    print(json.dumps([try_count(Workload.from_json(text)) for text in sys.argv[1:]]))
