"""The pages in a browser. `visit` fails a test on any console message or network request."""

import re
import shutil
from dataclasses import replace

import numpy as np
import pytest
from cli_tools import block, cli, sample, save_block, save_model
from onnx import helper

from ascforge.codegen.emit import emit_kernel
from ascforge.codegen.outcome import Outcome, Status
from ascforge.codegen.report import format_diff_page, format_report
from ascforge.runtime.diff.check import diff
from ascforge.runtime.diff.random_inputs import draw_inputs
from ascforge.runtime.sim import run_sim

expect = pytest.importorskip("playwright.sync_api", reason="needs the playwright package").expect

HOSTILE = "</script><b>"


def covering(program, op):
    return next(kernel for kernel in program.kernels if any(origin.op == op for origin in kernel.origins))


def pick(page, kernel):
    page.locator(f'nav a[href="#{kernel.name}"]').click()
    expect(page.locator("h2")).to_contain_text(kernel.name)


def assert_shows(page, kernel, program):
    pick(page, kernel)
    assert page.locator(".source .line").all_text_contents() == emit_kernel(kernel, program).splitlines()
    expect(page.locator(".timeline .mark").first).to_be_visible()
    for section in kernel.sections:
        buffers = page.locator(f".{section.unit.value}-memory [role=button]")
        expect(buffers).to_have_count(len(section.buffers))
        assert set(buffers.evaluate_all("all => all.map(each => each.ariaLabel)")) == set(section.buffers)
    expect(page.locator(".tiles .tile").first).to_be_visible()


def test_a_kernel_of_face_landmark_shows_its_source_ub_map_and_timeline(visit, face_landmark):
    program = face_landmark._lowered
    page = visit(format_report(program))
    page.keyboard.type("w")
    expect(page.locator("nav a.row")).to_have_count(len(program.kernels))
    assert_shows(page, covering(program, "MaxPool"), program)
    expect(page.get_by_role("heading", name="UB map")).to_be_visible()


def test_every_kernel_of_a_small_model_is_drawn(visit, layers):
    page = visit(format_report(layers))
    expect(page.locator("header")).to_contain_text("Times are modelled; nothing here has run on an NPU.")
    expect(page.locator(".roofline .dot")).to_have_count(len(layers.kernels))
    expect(page.locator(".refusals")).to_contain_text(layers.refusals[0].reason)
    for kernel in layers.kernels:
        assert_shows(page, kernel, layers)
        expect(page.locator(".roofline .chosen")).to_be_visible()


def test_ops_spans_and_buffers_lead_to_their_lines(visit, layers):
    page = visit(format_report(layers))
    pick(page, covering(layers, "Exp"))
    lit = page.locator(".line.lit")
    page.locator(".ops button", has_text="scale").click()
    expect(lit.filter(has_text="//")).to_contain_text("// Mul (layers.onnx: node 'scale')")
    assert set(re.findall(r"(\w+)_gm", "".join(lit.all_text_contents()))) == {"gain", "z"}
    page.locator(".timeline .mark.store.pickable").first.click()
    expect(lit.first).to_contain_text("DataCopyPad(z_gm")
    page.get_by_role("button", name="v_ub", exact=True).press("Enter")
    expect(lit.first).to_contain_text("DataCopyPad(v_ub")
    expect(lit.last).to_contain_text("Exp(")
    lit.last.click()
    expect(page.locator('.ops [aria-pressed="true"]')).to_contain_text("grow")


def test_the_keyboard_finds_a_kernel_picks_an_op_and_zooms(visit, layers):
    page = visit(format_report(layers))
    page.keyboard.type("jjk")
    expect(page.locator("h2")).to_contain_text(layers.kernels[0].name)
    page.keyboard.type("/GROW\n")
    expect(page.locator("h2")).to_contain_text(covering(layers, "Exp").name)
    expect(page.locator(".line.lit", has_text="//")).to_contain_text("// Exp")
    page.keyboard.type("]")
    expect(page.locator(".line.lit", has_text="//")).to_contain_text("// Mul")
    spans = page.locator(".timeline .mark")
    expect(spans.first).to_be_visible()
    whole = spans.count()
    page.keyboard.type("++")
    assert 0 < spans.count() < whole
    page.keyboard.type("0")
    assert spans.count() == whole
    page.keyboard.type("o")
    expect(page.locator("h2")).to_have_text("layers")


def test_the_theme_follows_the_system_and_the_key(visit, layers):
    page = visit(format_report(layers))

    def background():
        return page.evaluate("getComputedStyle(document.body).backgroundColor")

    light = background()
    page.emulate_media(color_scheme="dark")
    assert background() != light
    page.keyboard.type("t")
    assert background() == light


def test_a_kernel_without_arithmetic_and_a_model_without_kernels(visit, lowered, tmp_path):
    nodes = [helper.make_node("Transpose", ["x"], ["y"])]
    program = lowered(save_model(tmp_path / "moves.onnx", nodes, {"x": [40, 24]}, ["y"]))
    page = visit(format_report(program))
    assert_shows(page, program.kernels[0], program)
    expect(page.locator(".roofline")).to_contain_text("nothing to plot")
    page = visit(format_report(lowered(save_model(tmp_path / "empty.onnx", nodes, {"x": [0, 3]}, ["y"]))))
    expect(page.locator(".figures dd").first).to_have_text("0")


def failed_diff(program, name, spoil):
    """The outcome when `spoil` has changed one tensor as it left its kernel."""

    def spoiled(launch):
        outputs = {key: array.copy() for key, array in launch.outputs.items()}
        if name in outputs:
            spoil(outputs[name])
        return replace(launch, outputs=outputs)

    inputs = draw_inputs(program.model, 0)
    report = diff(program, map(spoiled, run_sim(program, inputs)), inputs)
    return Outcome("m.onnx", "seed 0", Status.FAILED, report.failure.message, report=report.to_json())


def test_hostile_names_stay_text(visit, lowered, tmp_path):
    x, y, node = HOSTILE, f"<!--<script>{HOSTILE}", "{{ 1 + 1 }} <b>"
    nodes = [helper.make_node("Relu", [x], [y], name=node)]
    program = lowered(save_model(tmp_path / "a&lt;.onnx", nodes, {x: [4, 8]}, [y]))
    page = visit(format_report(program, [HOSTILE]))
    assert page.locator("nav .row > .cut:not(.group)").all_text_contents() == [x, y]
    expect(page.locator("h1")).to_have_text("a&lt; for a2")
    expect(page.locator(".notes")).to_have_text(HOSTILE)
    page.locator("nav .row").first.hover()
    expect(page.locator("#tip")).to_contain_text(HOSTILE)
    assert_shows(page, program.kernels[0], program)
    assert page.locator(".ops .cut").text_content() == node
    assert page.locator("b").count() == 0

    outcome = failed_diff(program, program.kernels[0].writes[0], lambda array: array.fill(-1))
    page = visit(format_diff_page([replace(outcome, model=HOSTILE)]))
    expect(page.locator(".figures dd").first).to_have_text(y)
    assert page.locator("b").count() == 0


def test_the_diff_page_shows_which_tile_is_wrong(visit, layers):
    def lose_the_last_row(array):
        array[-1] = np.nan

    kernel = covering(layers, "Exp")
    last = 1008 // kernel.tile[0]
    others = [Outcome("ok.onnx", "seed 0", Status.PASSED, "fine"), Outcome("no", "", Status.REFUSED, "gone")]
    page = visit(format_diff_page([*others, failed_diff(layers, "z", lose_the_last_row)]))
    expect(page.locator("h2").first).to_have_text("1 of 3 checks passed")
    assert page.locator(".result > summary .badge").all_text_contents() == ["refused", "failed", "passed"]
    expect(page.locator(".writers td")).to_have_text([f"core {last % 3}", "", "200", f"tile {last}"])
    expect(page.locator(".kernels .failed")).to_contain_text(kernel.name)
    expect(page.locator(".error-map .wrong").first).to_be_visible()
    expect(page.locator(".error-map .caption")).to_contain_text("rows 1,008 and columns 0 to 199")


@pytest.mark.parametrize("edited", [False, True])
def test_a_failed_diff_leads_with_its_command_and_shows_the_last_writer(visit, tmp_path, monkeypatch, edited):
    monkeypatch.chdir(tmp_path)
    save_block(tmp_path / "block.onnx")
    np.savez("in.npz", x=sample())
    np.savez("out.npz", y=block(sample()) + 1)
    words = ["--expected", "out.npz"]
    if edited:
        if not shutil.which("c++"):
            pytest.skip("the host backend needs a C++ compiler")
        cli("compile", "block.onnx", "--dim", "N=2", "-o", "build")
        (source,) = tmp_path.glob("build/kernels/*.cpp")
        source.write_text("// mine\n" + source.read_text().replace(" Add(", " Sub("))
        words = ["--build", "build"]
    cli("diff", "block.onnx", "--inputs", "in.npz", *words, "--html", "d.html", status=1)
    page = visit((tmp_path / "d.html").read_bytes())
    expect(page.locator(".result > .stack > *").first).to_contain_text("ascforge diff block.onnx")
    expect(page.locator(".source .writer")).to_contain_text("is the last writer of the wrong element")
    expect(page.locator(".source .line.lit")).to_contain_text("(y_gm")
    assert (page.locator(".source .line").first.text_content() == "// mine") == edited
