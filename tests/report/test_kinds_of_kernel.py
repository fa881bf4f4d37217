"""Variants and state, shared launches, attention, vector functions and loops, in a browser."""

import numpy as np
import onnx
import pytest
from cli_tools import cli
from onnx_tools import parse

import ascforge as af
from ascforge.codegen.report import format_report
from ascforge.codegen.report.pages import describe_report

expect = pytest.importorskip("playwright.sync_api", reason="needs the playwright package").expect


def opened(visit, program, op):
    """The page of the first kernel that lists this op."""
    page = visit(format_report(program._lowered))
    name = next(kernel.name for kernel in program.kernels if op in kernel.ops)
    page.evaluate("name => { location.hash = name }", name)
    expect(page.locator("h2")).to_contain_text(name)
    return page


def lines_of(page, op):
    page.locator(".ops button", has_text=op).click()
    return "\n".join(page.locator(".line.lit").all_text_contents())


def test_each_variant_has_its_own_view_and_the_source_that_compile_writes(visit, tmp_path):
    caches = [f"past{n}" for n in range(6)]
    model = parse(f"""m (float[N,2048] x, float[2048,512] w, {", ".join(f"float[4] {c}" for c in caches)})
        => (y, {", ".join(f"new_{c}" for c in caches)}) {{
        y = MatMul(x, w) {" ".join(f"new_{c} = Neg({c})" for c in caches)} }}""")
    onnx.save(model, path := tmp_path / "m.onnx")
    options = [path, "--dim", "N=1..4096", *(f"--state=new_{c}={c}" for c in caches)]
    cli("inspect", *options, "--at", "N=4000", "--html", tmp_path / "r.html")
    cli("compile", *options, "-o", tmp_path / "build")
    page = visit((tmp_path / "r.html").read_bytes())
    current = page.locator(".variants [aria-current]")
    expect(current).to_contain_text("N = 4000")
    expect(page.locator(".interface td")).to_have_text(
        [
            "in",
            "x",
            "f32[N,2048]",
            "in",
            "w",
            "f32[2048,512]",
            "state",
            "past0 and 5 more",
            "f32[4]",
            "out",
            "y",
            "f32[N,512]",
        ]
    )
    expect(page.locator("nav div.row")).to_have_count(4)

    page.get_by_label("Variant").select_option(index=0)
    expect(current).to_contain_text("v0")
    page.go_back()
    expect(current).to_contain_text("N = 4000")
    page.locator("nav a.row", has_text="MatMul").click()
    source = tmp_path / "build" / page.locator(".source .head p").text_content()
    assert page.locator(".source .line").all_text_contents() == source.read_text().splitlines()
    page.evaluate("location.hash = 'k0_v0'")
    expect(page.locator("h2")).to_contain_text("_v0")
    page.evaluate("location.hash = 'k0_v99'")
    expect(page.get_by_role("alert")).to_contain_text("There is no kernel k0_v99")


def test_each_part_of_a_shared_launch_has_its_tiles(visit):
    model = parse("m (float[64,1024] a, float[8] b) => (y, z) { y = Exp(a) z = Neg(b) }")
    program = af.compile(model)
    (kernel,) = program.kernels
    page = opened(visit, program, "Exp")
    expect(page.locator(".figures div", has_text="Parts")).to_contain_text("2")
    expect(page.locator(".tiles", has_text="Exp.")).to_contain_text(f"on {kernel.cores} of")
    expect(page.locator(".tiles", has_text="Neg.")).to_contain_text("1 tile on 1 of")
    expect(page.locator(".vector-memory .chart")).to_contain_text("part 2")


def test_attentions_products_belong_to_their_matmuls(visit):
    """The second layer takes over the first one's instructions."""
    layer = "s{n} = MatMul({x}, k) p{n} = Softmax(s{n}) o{n} = MatMul(p{n}, v)"
    model = parse(f"""m (float16[2,64,32] q, float16[2,32,96] k, float16[2,96,32] v) => (o1) {{
        {layer.format(n=0, x="q")} {layer.format(n=1, x="o0")} }}""")
    program = af.compile(model, fuse=True)
    page = visit(format_report(program._lowered))
    for n in range(2):
        for node, calls in ((f"s{n}", "Mmad("), (f"p{n}", "Exp("), (f"o{n}", "Mmad(")):
            page.keyboard.type(f"/{node}\n")
            expect(page.locator('.ops [aria-pressed="true"] .cut')).to_have_text(node)
            lit = "".join(page.locator(".line.lit").all_text_contents())
            assert calls in lit and lit.count("Mmad(") == (calls == "Mmad(")
    expect(page.locator(".roofline")).to_contain_text("cube 16-bit")
    sources = "".join(kernel.source for kernel in program.kernels)
    assert "// MatMul (" in sources


def test_a_long_name_keeps_its_products_and_drops_its_views():
    model = parse("""m (float16[N,64] x, float16[N,64] k) => (y) {
        t = Transpose(k) s = MatMul(x, t) n = Neg(s) a = Abs(n) r = Relu(a)
        p = Softmax(r) y = MatMul(p, k) }""")
    words = af.compile(model, dims={"N": (32, 48)}).kernels[0].name.split("_")
    assert "matmul" in words and "transpose" not in words


def test_an_op_owns_its_calls_inside_a_vector_function(visit):
    program = af.compile(
        parse("m (float[64,1024] x) => (y) { e = Exp(x) r = Sqrt(e) y = Mul(r, x) }"), "950pr"
    )
    page = opened(visit, program, "Exp")
    calls = {op: lines_of(page, op) for op in ("Exp", "Sqrt", "Mul")}
    for op, lit in calls.items():
        assert "asc_vf_call" in lit and [other for other in calls if f"Reg::{other}" in lit] == [op]


def test_ops_of_one_type_on_one_line_share_their_calls(visit):
    program = af.compile(lambda x, y: x * y + af.exp(x) * y, shapes={"x": [8, 64], "y": [8, 64]})
    page = opened(visit, program, "mul")
    rows = page.locator(".ops button", has_text="mul")
    expect(rows).to_contain_text(["for the 2 on this line"] * 2)
    rows.last.click()
    lit = "".join(page.locator(".line.lit").all_text_contents())
    assert lit.count("Mul(") == program.kernels[0].source.count("Mul(") == 2 and "Exp(" not in lit


def test_loops_and_indexed_work_are_drawn(visit):
    model = parse("""m (float[6,2,16] x, float[300] v) => (h, sums) {
        h = RNN<hidden_size=16>(x, w, r) axis = Constant<value_int=0>() sums = CumSum(v, axis) }""")
    for name in "wr":
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.eye(16, dtype="f4")[None], name))
    program = af.compile(model, fuse=False)
    assert "Mmad(" in lines_of(opened(visit, program, "RNN"), "RNN")
    (looped,) = (x for x in describe_report(program._lowered)["codes"] if "carried_ub" in str(x["lifetimes"]))
    section = looped["lifetimes"]["vector"]
    carried, loop = section["buffers"]["carried_ub"], section["loops"][0]
    assert carried["first"] <= loop["first"] and loop["last"] <= carried["last"]
    assert "DataCopyPad(" in lines_of(opened(visit, program, "CumSum"), "CumSum")
