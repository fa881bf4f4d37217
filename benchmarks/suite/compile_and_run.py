"""Prints, as JSON, what it costs to compile one workload and to run it in the tile runtime."""

import json
import sys

import ascforge as af
from suite.measure import time_call
from suite.models import Workload

if __name__ == "__main__":
    workload = Workload.from_json(sys.argv[1])
    inputs = workload.float_inputs()
    program, compiling = time_call(lambda: af.compile(workload.path, dims=workload.dims))
    _, running = time_call(lambda: program.run(inputs))
    print(json.dumps([compiling, running]))
