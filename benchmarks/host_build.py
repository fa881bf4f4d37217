"""Times `ascforge diff --backend host` with an empty cache, and then with a full one.

    python benchmarks/host_build.py ../shared/models/mtcnn_onet.onnx --dim N=1

The arguments go to `diff`. CPU time includes the compiler's, and depends less on the machine's load.
"""

import os
import subprocess
import sys
import tempfile
import time


def time_diff(label: str, arguments: list[str], cache: str) -> None:
    command = [sys.executable, "-m", "ascforge", "diff", *arguments, "--backend", "host"]
    before, start = os.times(), time.perf_counter()
    done = subprocess.run(
        command, env={**os.environ, "XDG_CACHE_HOME": cache}, capture_output=True, text=True
    )
    seconds, after = time.perf_counter() - start, os.times()
    if done.returncode:
        sys.exit(done.stdout + done.stderr)
    cpu = after.children_user + after.children_system - before.children_user - before.children_system
    print(f"{label:7}{seconds:6.1f} s, {cpu:.1f} s of CPU")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        time_diff("cold", sys.argv[1:], folder)
        time_diff("cached", sys.argv[1:], folder)
