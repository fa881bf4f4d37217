"""`diff --build` runs a folder's source as it stands."""

import json
import re

import onnx
import pytest
from cli_tools import cli
from host_tools import TARGETS, line_of, needs_compiler
from onnx_tools import parse

pytestmark = needs_compiler

MODEL = "g (float[60,1000] a, float[60,1000] b) => (float[60,1000] y) { t = Mul(a, b) y = Relu(t) }"

QUEUED = """#include "kernel_operator.h"

constexpr int32_t TOTAL = 60000;
constexpr int32_t TILE = 1000;

class KernelMul {
public:
    __aicore__ inline void Init(GM_ADDR a, GM_ADDR b, GM_ADDR y, AscendC::TPipe* pipe)
    {
        aGm.SetGlobalBuffer((__gm__ float*)a, TOTAL);
        bGm.SetGlobalBuffer((__gm__ float*)b, TOTAL);
        yGm.SetGlobalBuffer((__gm__ float*)y, TOTAL);
        pipe->InitBuffer(inA, 2, TILE * sizeof(float));
        pipe->InitBuffer(inB, 2, TILE * sizeof(float));
        pipe->InitBuffer(outY, 2, TILE * sizeof(float));
    }

    __aicore__ inline void Process(int64_t first)
    {
        AscendC::LocalTensor<float> a = inA.AllocTensor<float>();
        AscendC::LocalTensor<float> b = inB.AllocTensor<float>();
        AscendC::DataCopy(a, aGm[first], TILE);
        AscendC::DataCopy(b, bGm[first], TILE);
        inA.EnQue(a);
        inB.EnQue(b);
        a = inA.DeQue<float>();
        b = inB.DeQue<float>();
        AscendC::LocalTensor<float> y = outY.AllocTensor<float>();
        AscendC::Mul(y, a, b, TILE);
        AscendC::Relu(y, y, TILE);
        outY.EnQue<float>(y); y = outY.DeQue<float>();
        inA.FreeTensor(a);
        inB.FreeTensor(b);
        AscendC::DataCopy(yGm[first], y, TILE);
        outY.FreeTensor(y);
    }

private:
    AscendC::TQue<AscendC::TPosition::VECIN, 1> inA, inB;
    AscendC::TQue<AscendC::TPosition::VECOUT, 1> outY;
    AscendC::GlobalTensor<float> aGm, bGm, yGm;
};

extern "C" __global__ __vector__ void NAME(GM_ADDR a, GM_ADDR b, GM_ADDR y)
{
    AscendC::TPipe pipe;
    KernelMul op;
    op.Init(a, b, y, &pipe);
    for (int64_t i = AscendC::GetBlockIdx(); i < TOTAL / TILE; i += AscendC::GetBlockNum()) {
        op.Process(i * TILE);
    }
}
"""


class Build:
    def __init__(self, folder, target="a2"):
        self.model, self.folder = folder / "model.onnx", folder / "build"
        onnx.save(parse(MODEL), self.model)
        options = ("--target", target, "--cores", 3, "--ub-bytes", 32768)
        cli("compile", self.model, "-o", self.folder, *options)
        (self.path,) = (self.folder / "kernels").iterdir()
        self.name, self.source = self.path.stem, self.path.read_text()
        self.queued = QUEUED.replace("NAME", self.name)

    def diff(self, source, *options):
        self.path.write_bytes(source.encode())
        return cli("diff", self.model, "--build", self.folder, *options, status=None)

    def assert_fails(self, source, *words):
        assert source not in (self.source, self.queued)
        result = self.diff(source)
        assert result.exit_code == 1, result.output
        for word in (self.name, *words):
            assert word in " ".join(result.output.split())


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    return Build(tmp_path_factory.mktemp("edits"))


def test_the_source_as_generated_passes(build):
    assert build.diff(build.source).exit_code == 0


def test_a_changed_call_names_the_core_and_the_store(build):
    store = line_of(build.source, "DataCopyPad(y_gm")
    build.assert_fails(build.source.replace("Mul(", "Add("), "core 0", f"{build.name}.cpp:{store}")


def test_a_longer_copy_is_out_of_bounds(build):
    longer = re.sub(
        r"(DataCopyPad\(y_gm.*?DataCopyExtParams\([^,]*,\s*)", r"\g<1>64 + ", build.source, flags=re.S
    )
    build.assert_fails(longer, "bounds", f"{build.name}.cpp:{line_of(longer, 'DataCopyPad(y_gm')}")


def test_every_wait_is_needed(build):
    waits = list(re.finditer(r"WaitFlag<.*;", build.source))
    assert len(waits) >= 4
    for wait in waits:
        build.assert_fails(build.source[: wait.start()] + build.source[wait.end() :], f"{build.name}.cpp:")


def test_a_flag_removed_whole_is_a_race(build):
    build.assert_fails(re.sub(r"(Set|Wait)Flag<HardEvent::MTE2_V>.*;", "", build.source), "race", "MTE2_V")


@pytest.mark.parametrize("target", TARGETS)
def test_a_rewrite_with_queues_passes(tmp_path, target):
    build = Build(tmp_path, target)
    result = build.diff(build.queued)
    assert result.exit_code == 0, result.output


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("outY.EnQue<float>(y); y = outY.DeQue<float>();", "", "a V_MTE3 flag is missing"),
        ("inB.FreeTensor(b);", "", "a FreeTensor is missing"),
        ("inB.EnQue(b);", "", "an EnQue is missing"),
        ("b = inB.DeQue<float>();", "b = inB.DeQue<float>(); inB.FreeTensor(b);", "used after FreeTensor"),
        ("(yGm[first], y, TILE)", "(yGm[first], y, TILE - 1)", "y[0,992] is never written"),
        ("inA, 2, TILE", "inA, 9, TILE", "do not fit the 32768 bytes of UB"),
    ],
)
def test_a_faulty_rewrite_fails(build, old, new, words):
    build.assert_fails(build.queued.replace(old, new), words)


def test_a_file_saved_on_windows_passes(build):
    assert build.diff("\ufeff" + build.source.rstrip().replace("\n", "\r\n")).exit_code == 0


def test_an_edit_to_an_included_file_is_seen(build):
    source = build.queued.replace("constexpr int32_t TILE = 1000;", '#include "tile.h"\n#include <cstdio>')
    (build.path.parent / "tile.h").write_text("#define TILE 1000\n")
    assert build.diff(source).exit_code == 0
    (build.path.parent / "tile.h").write_text("#define TILE 1008\n")
    build.assert_fails(source, "never written")


def test_what_a_kernel_prints_stays_out_of_json(build):
    source = build.queued.replace("KernelMul op;", 'KernelMul op; AscendC::printf("here\\n");')
    result = build.diff(source, "--json")
    assert (result.exit_code, result.stderr.count("here")) == (0, 3)
    assert json.loads(result.stdout)


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("AscendC::Relu(y, y, TILE);", "AscendC::Reloo(y, y, TILE);", "Reloo"),
        ("AscendC::Relu(y, y, TILE);", "AscendC::Prelu(y, y, a, TILE);", "Prelu does not take this type"),
    ],
)
def test_a_compile_error_is_bad_input_at_its_line(build, old, new, words):
    result = build.diff(build.queued.replace(old, new))
    assert result.exit_code == 2
    assert f"{build.name}.cpp:{line_of(build.queued, old)}" in result.output
    assert words in result.output


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("__vector__", "__cube__", "launched as a __vector__"),
        ("GM_ADDR y)\n", "GM_ADDR y, GM_ADDR)\n", "parameters"),
    ],
)
def test_a_changed_entry_is_refused(build, old, new, words):
    result = build.diff(build.queued.replace(old, new))
    assert (result.exit_code, words in result.output) == (2, True), result.output
