"""Runs a command, and writes its wall time, CPU time and peak memory to a file as JSON.

A child's peak starts from its parent's, so the parent has to be as small as this script.
"""

import json
import resource
import subprocess
import sys
import time
from pathlib import Path

if __name__ == "__main__":
    start = time.perf_counter()
    status = subprocess.call(sys.argv[2:])
    wall = time.perf_counter() - start
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    Path(sys.argv[1]).write_text(json.dumps([wall, usage.ru_utime + usage.ru_stime, peak]))
    sys.exit(status)
