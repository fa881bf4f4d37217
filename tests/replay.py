"""Compiles the test models and random graphs at two commits, and shows what changed.

    python tests/replay.py OLD [NEW] [--graphs 200] [--only TEXT] [--diff]

NEW is the working tree unless a commit is given. A refactor must change no byte, and the exit status is 1 if
any did. A change of schedule is judged by the launch counts and modelled times, which are listed per model.
Both sides draw their random graphs with OLD's generator. Results are kept per commit under build/replay.
"""

import argparse
import difflib
import hashlib
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parent.parent
TARGETS = ("a2", "950pr")
NETWORKS = {
    "mtcnn_pnet": {"N": 1, "M1": 128, "M2": 128},
    "mtcnn_rnet": {"N": 1},
    "mtcnn_onet": {"N": 1},
    "fsrcnn_x2": {"N": 1, "H": 64, "W": 64},
    "face_landmark": {},
    "iris_landmark": {},
    "gtcrn_simple": {},
}


def list_cases(graphs):
    """By name, each as [a path or a seed, the lengths of its free axes, a target]."""
    data, pretrained = ROOT / "tests" / "data", ROOT.parent / "shared" / "models"
    files = [
        *((path.stem, path, {"N": 8}) for path in sorted(data.glob("graphs/*.onnx"))),
        *((path.parent.name, path, {}) for path in sorted(data.glob("cases/*/model.onnx"))),
        *((name, pretrained / f"{name}.onnx", dims) for name, dims in NETWORKS.items()),
    ]
    models = [(name, str(path), dims) for name, path, dims in files if path.exists()]
    models += [(f"seed {seed}", seed, {}) for seed in range(graphs)]
    return {f"{name} on {chip}": [model, dims, chip] for name, model, dims in models for chip in TARGETS}


def compile_case(model, dims, target):
    """Runs under the commit in question, so it keeps to what every commit has."""
    from random_graphs import random_graph

    import ascforge
    from ascforge.compiler.pipeline import compile_graph
    from ascforge.ir.target import find_target

    try:
        if isinstance(model, int):
            program = ascforge.Program(compile_graph(random_graph(model), find_target(target)).program)
        else:
            program = ascforge.compile(model, target, dims=dims)
    except Exception as error:
        return {"source": f"{type(error).__name__}: {error}\n", "launches": 0, "us": 0.0}
    return {
        "source": "".join(dict.fromkeys(kernel.source for kernel in program.kernels)),
        "launches": len(program.kernels),
        "us": sum(kernel.estimated_us for kernel in program.kernels),
    }


def results_at(commit, generator, cases):
    """`commit` is None for the working tree, whose results are not kept."""
    kept = ROOT / "build" / "replay" / f"{commit}-{hashlib.sha256(generator).hexdigest()[:8]}.json"
    results = json.loads(kept.read_bytes()) if commit and kept.exists() else {}
    if missing := {name: case for name, case in cases.items() if name not in results}:
        with tempfile.TemporaryDirectory() as scratch:
            package = Path(scratch) / "ascforge"
            if commit:
                package.mkdir()
                subprocess.run(["tar", "-xC", package], input=git("archive", commit), check=True)
            else:
                package.symlink_to(ROOT.resolve())
            (Path(scratch) / "random_graphs.py").write_bytes(generator)
            worker = subprocess.run(
                [sys.executable, "-P", __file__, "--worker"],
                input=json.dumps(missing).encode(),
                env={**os.environ, "PYTHONPATH": scratch},
                stdout=subprocess.PIPE,
                check=True,
            )
        results |= json.loads(worker.stdout)
    if commit:
        kept.parent.mkdir(parents=True, exist_ok=True)
        kept.write_text(json.dumps(results))
    return results


def git(*arguments):
    return subprocess.run(["git", "-C", ROOT, *arguments], stdout=subprocess.PIPE, check=True).stdout


def describe_changes(old, new, *, with_diff=False):
    """A line for each case whose source changed, the worst slowdown last."""
    changed = [name for name in new if new[name]["source"] != old[name]["source"]]
    ratios = {name: new[name]["us"] / old[name]["us"] if old[name]["us"] else 1.0 for name in changed}
    for name in sorted(changed, key=ratios.get):
        before, after = old[name], new[name]
        refusal = f"  {after['source'].splitlines()[0]}" if after["source"] and not after["launches"] else ""
        yield (
            f"{name}: {before['launches']} -> {after['launches']} launches, "
            f"{before['us']:.2f} -> {after['us']:.2f} us modelled ({ratios[name] - 1:+.1%}){refusal}"
        )
        if with_diff:
            lines = (side["source"].splitlines() for side in (before, after))
            yield from difflib.unified_diff(*lines, "old", "new", lineterm="")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("old")
    parser.add_argument("new", nargs="?")
    parser.add_argument("--graphs", type=int, default=200, help="how many random graphs")
    parser.add_argument("--only", default="", help="only the cases whose name holds this text")
    parser.add_argument("--diff", action="store_true", help="print the changed lines too")
    options = parser.parse_args()
    commits = [name and git("rev-parse", name).decode().strip() for name in (options.old, options.new)]
    generator = git("show", f"{commits[0]}:tests/random_graphs.py")
    cases = {name: case for name, case in list_cases(options.graphs).items() if options.only in name}
    if not cases:
        parser.error(f"no case's name holds {options.only!r}")
    old, new = (results_at(commit, generator, cases) for commit in commits)
    new = {name: new[name] for name in cases}
    changed = sum(new[name]["source"] != old[name]["source"] for name in cases)
    print(*describe_changes(old, new, with_diff=options.diff), f"{changed} of {len(cases)} changed", sep="\n")
    return bool(changed)


if __name__ == "__main__":
    if sys.argv[1:] == ["--worker"]:
        json.dump({name: compile_case(*case) for name, case in json.load(sys.stdin).items()}, sys.stdout)
    else:
        sys.exit(main())
