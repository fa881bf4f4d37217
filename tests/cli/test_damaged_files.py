"""Seeded mutations of models, arrays and manifests give a result or a clean refusal.

For a long run: python tests/cli/test_damaged_files.py 3000, with tests/ on PYTHONPATH.
"""

import json
import random
import sys
import tempfile
from collections import Counter
from contextlib import chdir
from pathlib import Path

import numpy as np
import onnx
import pytest
import safetensors.numpy
from cli_tools import cli, sample, save_block

VALUES = [None, True, -1, 0, 1, 10**12, 1e300, "", "../x", "a\0b", [], [[]], [-1], {}, {"a": []}]


def damage_bytes(content, rng):
    content = bytearray(content)
    for _ in range(rng.choice([1, 1, 2, 5])):
        at, choice = rng.randrange(len(content) or 1), rng.random()
        if choice < 0.7:
            content[at : at + 1] = [rng.choice([0, 1, 0x7F, 0xFF, ord("9"), rng.randrange(256)])]
        elif choice < 0.8:
            del content[at:]
        else:
            content[at : at + rng.randrange(4)] = rng.randbytes(rng.randrange(4))
    return bytes(content)


def damage_json(content, rng):
    if rng.random() < 0.2:
        return damage_bytes(content, rng)
    holder = document = json.loads(content)
    while True:
        key = rng.choice(list(holder) if isinstance(holder, dict) else range(len(holder)))
        if not (isinstance(holder[key], dict | list) and holder[key] and rng.random() < 0.85):
            break
        holder = holder[key]
    if rng.random() < 0.3:
        del holder[key]
    else:
        holder[key] = rng.choice(VALUES)
    return json.dumps(document).encode()


def run_on(path):
    return [["run", "block.onnx", "--inputs", path, "-o", "out.npz"]]


COMPILE = ["compile", "block.onnx", "--dim", "N=2", "-o", "out"]
SUBJECTS = {
    "block.onnx": [["diff", "block.onnx", "--inputs", "in.npz"]],
    **{name: run_on(name) for name in ("in.npz", "small.npz", "in.npy", "in.safetensors", "in.pb")},
    # The data does not fit the build, so that a sound manifest is refused last and nothing is built.
    "out/manifest.json": [
        ["diff", "block.onnx", "--build", "out", "--shape", "x=1x3x8"],
        [*COMPILE, "--check"],
        COMPILE,
    ],
}


def fuzz(name, seeds):
    """Counts the exit statuses. The current folder gets the files."""
    x = sample()
    save_block("block.onnx")
    np.savez("in.npz", x=x)
    np.savez_compressed("small.npz", x=x)
    np.save("in.npy", x)
    safetensors.numpy.save_file({"x": x}, "in.safetensors")
    onnx.save_tensor(onnx.numpy_helper.from_array(x, "x"), "in.pb")
    if name.startswith("out/"):
        cli(*COMPILE, "--force")
    original, statuses = Path(name).read_bytes(), Counter()
    for seed in seeds:
        damage = damage_json if name.endswith(".json") else damage_bytes
        Path(name).write_bytes(damage(original, random.Random(seed)))
        for command in SUBJECTS[name]:
            result = cli(*command, status=None)
            allowed = (0, 1, 2) if "--check" in command else (0, 2)
            assert result.exit_code in allowed, f"{name}, seed {seed}: {result.output}"
            statuses[result.exit_code] += 1
    return statuses


@pytest.mark.parametrize("name", SUBJECTS)
def test_a_damaged_file_gives_a_result_or_a_refusal(name):
    assert fuzz(name, range(30))[2] > 0


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        for subject in SUBJECTS:
            print(subject, dict(fuzz(subject, range(int(sys.argv[1])))), flush=True)
