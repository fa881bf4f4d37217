"""`inspect --profile`, on files as the profiler writes them and as spreadsheets save them."""

import pytest
from cli_tools import cli, cli_json, refused, save_block

from ascforge.codegen.profile import ProfiledTask, compare_profile, read_profile
from ascforge.ir.errors import AscforgeError

PLAIN = 'Model ID,Op Name,Input Shapes,Task Duration(us)\n1,k0,"2,3",1234.5\t\n1,k1,4,2.25\n1,k2,4,N/A\n'
SAVED = {
    "plain": PLAIN.encode(),
    "BOM and CRLF": PLAIN.replace("\n", "\r\n").encode("utf-8-sig"),
    "GBK title": f"性能数据\n\n{PLAIN},,,\n".encode("gbk"),
    "full-width brackets": PLAIN.replace("(us)", "\uff08us\uff09").encode(),
    "grouped": PLAIN.replace("1234.5\t", '"1,234.50"').encode(),
    "semicolons": b"sep=;\nOp Name;Task Duration(us)\nk0;1.234,5\nk1;2,25\nk2;\n",
    "Unicode text": "task duration (us)\tOP NAME\n1.2345E+03\tk0\n2.25\tk1\n\tk2\n".encode("utf-16"),
    "sorted": b"Op Name,Task Start Time(us),Task Duration(us)\nk2,30,\nk1,20,2.25\nk0,9.5,1234.5\n",
}


@pytest.mark.parametrize("form", SAVED)
def test_every_form_gives_the_same_tasks(form, tmp_path):
    (path := tmp_path / "p.csv").write_bytes(SAVED[form])
    assert read_profile(path) == [("k0", 1234.5), ("k1", 2.25), ("k2", None)]


@pytest.mark.parametrize(("cell", "us"), [("2,345", 2.345), ("2.345", 2.345), ("2", 2)])
def test_three_decimals_between_semicolons(cell, us, tmp_path):
    (path := tmp_path / "p.csv").write_text(f"Op Name;Task Duration(us)\nk0;{cell}\n")
    assert read_profile(path) == [("k0", us)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no line has the columns"),
        ("Op Name,Task Duration(ms)\nk0,1\n", "no line has the columns"),
        ("Op Name,Task Duration(us)\nk0,1.5\nk1,fast\n", "p.csv:3: 'fast' is not a time"),
        ("Op Name,Task Duration(us)\nk0,-1\n", "'-1' is not a time"),
        ('Op Name,Task Duration(us)\nk0,"1,234"\n', "p.csv:2: the comma in '1,234' may mark"),
        ("Op Name,Task Duration(us)\nk0,1,5\n", "p.csv:2: this row has more cells"),
    ],
)
def test_a_file_that_cannot_be_read_for_sure_is_refused(text, message, tmp_path):
    (path := tmp_path / "p.csv").write_text(text)
    with pytest.raises(AscforgeError, match=message):
        read_profile(path)


def compare(sources, *tasks):
    launches = [{"name": f"k{n}", "source": source, "estimated_us": 3.0} for n, source in enumerate(sources)]
    report = compare_profile(launches, [ProfiledTask(*task) for task in tasks])
    return {launch["name"]: launch["measured_us"] for launch in report["launches"]}, report


def test_launches_of_equal_code_take_their_rows_in_turn():
    runs = [[("k0", first), ("k1_mix_aic", 6), ("k0", 4), ("Cast", 1)] for first in (50, 2, 1)]
    measured, report = compare("aba", *(task for run in runs for task in run))
    assert measured == {"k0": 2, "k1": 6, "k2": 4}
    assert [(launch["error"], launch["runs"]) for launch in report["launches"]] == [
        (0.5, 3),
        (-0.5, 3),
        (-0.25, 3),
    ]
    assert (report["median_error"], report["unmatched"], report["other_ops"]) == (0.5, [], {"Cast": 3})


def test_rows_under_each_launchs_own_name_are_not_dealt():
    assert compare("aa", ("k0", 1), ("k0", 1), ("k1", 5))[0] == {"k0": 1, "k1": 5}


def test_each_unmatched_launch_has_its_reason():
    measured, report = compare("aabc", *[("k0", 1)] * 3, ("k2", None), ("k30", 1))
    assert measured == {} and report["median_error"] is None
    assert [launch["reason"] for launch in report["unmatched"]] == [
        *["2 launches run as k0, and cannot share its 3 rows"] * 2,
        "its rows have no duration",
        "no row has its name",
    ]


def test_the_command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_block("block.onnx")
    words = ("inspect", "block.onnx", "--dim", "N=2", "--no-fuse")
    first, second, *_ = cli_json(*words)["kernels"]
    rows = f"Op Name,Task Duration(us)\n{first['name']},{2 * first['estimated_us']}\n[red]x,1\n"
    (tmp_path / "p.csv").write_text(rows)
    assert cli_json(*words, "--profile", "p.csv")["profile"]["launches"][0]["error"] == -0.5
    text = cli(*words, "--profile", "p.csv").stdout
    assert "-50%" in text and f"{second['name']}: no row has its name" in text and "[red]x: 1 row" in text
    assert "drop --stage" in refused(*words, "--profile", "p.csv", "--stage", "graph")
    refused(*words, "--profile", "p.csv", "--html", "p.csv")
    assert (tmp_path / "p.csv").read_text() == rows
