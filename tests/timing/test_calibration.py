import json
import math
import os
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from graph_tools import normal

from ascforge.ir.kernel_verify import verify_kernel
from ascforge.ir.program import LoweredProgram, Role
from ascforge.ir.target import find_target
from ascforge.runtime.launch import collect_outputs
from ascforge.runtime.sim import run_sim

ROOT = Path(__file__).parents[2]
sys.path.append(str(ROOT / "benchmarks"))

import calibration_table  # noqa: E402
from calibration import copies, cube, fit, load_rows, rebuild, streams, vector  # noqa: E402
from calibration.library import load_library  # noqa: E402
from calibration.report import BANDS, compare, format_summary, median_and_worst  # noqa: E402

A2, A950 = find_target("a2"), find_target("950pr")
CANN_BENCH = Path(os.environ["CANN_BENCH"]) if os.environ.get("CANN_BENCH") else None


def examples():
    return [row for row in load_rows() if row.builder != "stream"]


@pytest.fixture(scope="module")
def results():
    return compare(load_rows(CANN_BENCH))


@pytest.mark.parametrize("band", BANDS)
def test_the_median_error_on_held_out_elementwise_work(results, band):
    held_out = [r for r in results if (r.row.builder, r.row.use, r.band) == ("stream", "check", band)]
    if not CANN_BENCH and len(held_out) < 8:
        pytest.skip("too few rows in this band; set CANN_BENCH to a checkout of cann-bench")
    assert len(held_out) >= 8
    assert median_and_worst(held_out)[0] <= 0.12


def test_the_error_on_the_examples_that_were_not_fitted(results):
    median, worst = median_and_worst([r for r in results if r.row.builder != "stream" and r.row.use != "fit"])
    assert median <= 0.10 and worst <= 0.35


def test_the_manual_has_the_current_table(results):
    lines = format_summary(results).markdown().splitlines()
    whole = {line for line in lines if CANN_BENCH or not line.startswith("| Elementwise")}
    assert whole <= set(calibration_table.PAGE.read_text(encoding="utf-8").splitlines())


def test_the_manual_is_not_rewritten_from_part_of_the_rows(tmp_path, monkeypatch):
    monkeypatch.setattr(calibration_table, "PAGE", tmp_path / "timing.md")
    for words, message in (([], "add --cann-bench DIR"), (["--cann-bench", str(tmp_path)], "not a checkout")):
        result = CliRunner().invoke(calibration_table.main, ["--update-docs", *words])
        assert result.exit_code == 2 and message in result.output


def test_only_measured_cases_are_read_from_a_checkout(tmp_path):
    times = {"910b2": [4.0, 10.0, 30.0, 7.0], "950pr": [4.0, 5.0, 30.0, 6.0]}
    (tmp_path / "tasks/metadata").mkdir(parents=True)
    for chip, column in times.items():
        cases = enumerate(zip(column, (0.5, 0.5, 3, 3), strict=True), start=1)
        entries = {number: {"baseline_perf_us": us, "t_hw_us": bound} for number, (us, bound) in cases}
        baselines = {"level1": {"sigmoid": entries}, "level2": {"maximum": {}}}
        (tmp_path / f"tasks/metadata/{chip}.json").write_text(json.dumps(baselines))
    for task, count in (("level1/sigmoid", 4), ("level2/maximum", 0)):
        (folder := tmp_path / "tasks" / task).mkdir(parents=True)
        lines = (f'{number + 1},"[[3, 5]]","[""bfloat16""]"\n' for number in range(count))
        (folder / "cases.csv").write_text("case_id,input_shape,dtype\n" + "".join(lines))
    rows = load_library(tmp_path)[len(load_library()) :]
    assert [(row.id, row.use, row.time_us) for row in rows] == [
        ("sigmoid-910b2-1", "fit", 4.0),
        ("sigmoid-910b2-4", "check", 7.0),
        ("sigmoid-950pr-2", "check", 5.0),
        ("sigmoid-950pr-4", "check", 6.0),
    ]
    assert rows[0].inputs == [("bf16", [3, 5])]


def test_the_fit_sees_only_the_odd_rows():
    rows = examples()
    assert [row for row in rows if row.use == "fit"] == sorted(rows, key=lambda row: row.id)[::2]
    few = [row for row in rows if row.id in ("copy-ub-a2a3-s2", "copy-ub-a2a3-s3")]
    spoilt = [row if row.use == "fit" else replace(row, time_us=1.0) for row in few]
    chips = fit.fit(spoilt)
    assert chips == fit.fit(few)
    assert few[0].modelled_us(rebuild(few[0]), chips[A2.part]) == pytest.approx(few[0].time_us, rel=0.01)


def test_the_rows_are_the_published_ones(shared):
    published = {row["id"]: row for row in json.loads((shared / "target" / "measured.json").read_bytes())}
    for row in examples():
        original = published[row.id]
        assert row.time_us == original["time_us"]
        assert row.source == "{source_repo}:{source_path}:{source_line}".format(**original)
        assert rebuild(row).kernel.blocks == original["cores"]


def test_the_rows_from_networks_are_the_published_ones_in_their_places(shared):
    def order(row):
        tensors = row["inputs"] + row["outputs"]
        nbytes = sum(streams.DTYPES[dtype].size * math.prod(shape) for dtype, shape in tensors)
        return row["op"], row["part"], nbytes, json.dumps(row["inputs"])

    lines = (shared / "target" / "device-times.jsonl").read_text(encoding="utf-8").splitlines()
    published = {
        f"{row['op']}-{place}": (row["part"], row["inputs"], row["blocks"], row["us"])
        for place, row in enumerate(sorted(map(json.loads, lines), key=order), start=1)
        if row["op"] in ("add", "mul", "cast", "matmul")
    }
    assert {row.id: (row.part, row.inputs, row.blocks, row.time_us) for row in load_library()} == published


def test_every_rebuilt_kernel_is_legal():
    for built in map(rebuild, load_rows()):
        verify_kernel(built.kernel, built.tensors, built.target)


def gelu(x):
    return x / (1 + np.exp(np.minimum(-1.595769 * (x + 0.044715 * x**3), 80)))


def conv(x, w):
    padded = np.pad(x, ((0, 0), (0, 0), (1, 1), (1, 1), (0, 0)))
    windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (2, 3))
    return np.einsum("nbhwcij,bijoc->nhwo", windows, w.reshape(-1, 3, 3, *w.shape[1:]), optimize=True)


def product(a, b):
    return a @ b.T


def matmul(target, **options):
    return cube.matmul(target, (128, 80, 256), 4, (32, 48), (16, 32, 16), **options)


SMALL = {
    "stream": (lambda: streams.stream(A2, "maximum", ["bf16"] * 2, "bf16", 20001, 3), np.maximum),
    "sigmoid": (
        lambda: streams.stream(A950, "sigmoid", ["f32"], "f32", 70, 8),
        lambda x: 1 / (1 + np.exp(-x)),
    ),
    "add": (lambda: vector.add(A2, (7, 1024), 3, 768, 2, True, (0, 256, 0)), np.add),
    "gelu": (lambda: vector.gelu(A950, (16, 128), (8, 64), 2, 2), gelu),
    "strips": (
        lambda: copies.to_strips(A2, (40, 256), (2, 2), (16, 128), 17),
        lambda x: x.reshape(40, -1, 16).swapaxes(0, 1),
    ),
    "matmul-a2": (lambda: matmul(A2, steps=(8, 4)), product),
    "matmul-unit-flag": (lambda: matmul(A2, steps=(8, 4), unit_flag=True), product),
    "matmul-950": (lambda: matmul(A950, steps=(2, 4), rows_first=False), product),
    "matmul-single": (lambda: matmul(A2, steps=(1, 1), buffering=1), product),
    "matmul-gelu": (
        lambda: cube.matmul(A2, (64, 64, 64), 2, (32, 64), (16, 32, 16), (2, 2), result="F32", gelu=True),
        lambda a, b: gelu(product(a, b)),
    ),
    "conv": (lambda: cube.conv(A2, (2, 2, 8, 12), 64, 4, (32, 16, 48)), conv),
}


@pytest.mark.parametrize("name", SMALL)
def test_a_builder_computes_what_the_published_kernel_does(name):
    build, oracle = SMALL[name]
    built = build()
    program = LoweredProgram(built.target, built.kernel.reference, built.tensors, (built.kernel,))
    inputs = {
        tensor.label: normal(*tensor.type.shape, dtype=tensor.type.dtype, seed=seed)
        for seed, tensor in enumerate(program.with_role(Role.INPUT))
    }
    (result,) = collect_outputs(program, run_sim(program, inputs)).values()
    expected = oracle(*(value.astype(np.float64) for value in inputs.values()))
    np.testing.assert_allclose(result, expected.reshape(result.shape), rtol=2e-3, atol=1e-3)
