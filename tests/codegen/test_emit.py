import math
import re

import numpy as np
import pytest

from ascforge.codegen.cpp_text import WIDTH, comment, literal, wrap
from ascforge.codegen.emit import emit_kernel
from ascforge.ir.dtypes import DType, TensorType
from ascforge.ir.expr import CORE, Var, less, minimum
from ascforge.ir.graph import Graph, Origin
from ascforge.ir.isa.base import Scalar, Window
from ascforge.ir.isa.copies import DataCopy, DataCopyPad
from ascforge.ir.isa.scalar import ReadScalar, ScalarLoop
from ascforge.ir.isa.sync import Event, SetFlag, WaitFlag
from ascforge.ir.isa.vector import Elementwise
from ascforge.ir.kernel import Buffer, Comment, If, Kernel, Let, Loop, Section
from ascforge.ir.program import GlobalTensor, LoweredProgram, Role
from ascforge.ir.target import Memory, Pipe, Unit, find_target

F16 = DType.F16
X, Y = Window("x", Memory.GM, F16), Window("y", Memory.GM, F16)
STEP, SLOT, SIZE, TILE = Var("step"), Var("slot"), Var("size"), Var("TILE")
X_UB = Buffer("x_ub", Memory.UB, F16, 256, 0, 2, SLOT)
TMP_UB = Buffer("tmp_ub", Memory.UB, DType.I32, 256, 512)
LOADED = Event(Pipe.MTE2, Pipe.V)


def emit(*sections, label="x"):
    type = TensorType(F16, (1000,))
    tensors = {
        "x": GlobalTensor("x", label, type, Role.INPUT),
        "y": GlobalTensor("y", "y", type, Role.OUTPUT),
    }
    graph = Graph("model", (), {}, {}, {})
    kernel = Kernel("k0", sections, ("x",), ("y",), graph, (Origin("Max", "model.py:3"),), (1000,), (128,))
    return emit_kernel(kernel, LoweredProgram(find_target("a2"), graph, tensors, (kernel,)))


def section(*body, unit=Unit.VECTOR):
    return Section(unit, 2, {"x_ub": X_UB, "tmp_ub": TMP_UB}, body)


def test_a_small_kernel(golden):
    start, tile = (CORE + STEP * 2) * TILE, X_UB.window
    body = (
        Let(SLOT, STEP % 2),
        Let(SIZE, minimum(TILE, 1000 - start)),
        DataCopyPad(tile, X[start], 1, SIZE * 2),
        SetFlag(LOADED, 1 + SLOT),
        WaitFlag(LOADED, 1 + SLOT),
        Comment("Max (model.py:3)"),
        Elementwise(tile, (tile, Scalar(-math.inf, F16)), "Maxs", SIZE),
        If(less(0, SIZE), (DataCopyPad(Y[start], tile, 1, SIZE * 2),)),
    )
    golden("codegen/small.cpp", emit(section(Let(TILE, 128), Loop(STEP, 4, body))))


def test_nothing_unused_is_declared():
    unused = Let(TILE, 128), Let(SIZE, minimum(TILE, CORE)), Let(SLOT, SIZE % 2)
    source = emit(section(*unused, DataCopy(TMP_UB.window.as_type(F16), X, 128)))
    code = source[source.index("#include") :]
    assert not re.search(r"TILE|size|slot|core\b|IMin|x_ub|X_UB|y_gm|y_ptr", code)
    assert "DataCopy(tmp_ub.ReinterpretCast<half>(), x_gm, 128);" in code


def test_a_name_declared_in_an_inner_block_is_still_declared_for_later_code():
    def copy():
        return DataCopy(TMP_UB.window.as_type(F16), X, SIZE)

    source = emit(section(Let(SIZE, CORE + 1), If(CORE, (Let(SIZE, CORE + 2), copy())), copy()))
    assert "size = core + 1;" in source and "size = core + 2;" in source and "if (core != 0)" in source


def test_a_global_tensor_gets_one_view_for_each_type():
    ub = TMP_UB.window
    source = emit(section(DataCopy(ub.as_type(F16), X, 16), DataCopy(ub, X.as_type(DType.I32), 8)))
    assert "x_gm_i32.SetGlobalBuffer(reinterpret_cast<__gm__ int32_t*>(x_ptr), 500);" in source


def test_scalar_work():
    ub = TMP_UB.window
    source = emit(section(ReadScalar(SIZE, ub, 0), ScalarLoop("add", ub, (ub, Scalar(1, DType.I32)), 8)))
    assert "[[maybe_unused]] const int64_t size = tmp_ub.GetValue(0);" in source
    assert "\n        const int32_t b = 1;\n" in source and "\n    };" not in source


def test_a_mix_kernel_guards_each_section():
    copy = DataCopy(TMP_UB.window.as_type(F16), X, 16)
    source = emit(section(copy, unit=Unit.CUBE), section(copy))
    assert "__mix__(1, 2) void k0(" in source and source.count("TPipe pipe;") == 1
    assert source.index("if ASCEND_IS_AIC {") < source.index("if ASCEND_IS_AIV {")


@pytest.mark.parametrize("text", ["a\nint b;", "a\rb", "a */ b", "a\\", "a\\ ", "a??/", "a\u202eb", "名\0"])
def test_names_stay_comments(text):
    source = emit(section(Comment(text * 40)), label=text)
    assert re.fullmatch(r"[ -~\n]*", source) and not re.search(r"\\|\?\?", source)
    assert all(line.startswith("// ") and len(line) <= WIDTH for line in comment(text * 40))
    assert "*/" not in "".join(comment(text))


@pytest.mark.parametrize(
    ("value", "dtype", "text"),
    [
        (0.1, DType.F32, "0.1f"),
        (-0.0, DType.F32, "-0.0f"),
        (1e30, DType.F32, "1e+30f"),
        (3, F16, "half(3.0f)"),
        (1e6, F16, "FromBits<half>(uint16_t(0x7C00) /* inf */)"),
        (1.0, DType.BF16, "FromBits<bfloat16_t>(uint16_t(0x3F80) /* 1.0 */)"),
        (math.nan, DType.F32, "FromBits<float>(0x7FC00000u /* nan */)"),
        (-(2**63), DType.I64, "INT64_MIN"),
        (2**63 - 1, DType.I64, "int64_t(9223372036854775807)"),
        (-(2**31), DType.I32, "INT32_MIN"),
        (2**32 - 1, DType.U32, "4294967295u"),
        (True, DType.BOOL, "uint8_t(1)"),
    ],
)
def test_literals(value, dtype, text):
    assert literal(value, dtype) == text


def test_float_literals_keep_every_bit():
    values = np.random.default_rng(0).integers(0, 2**32, 2000, dtype=np.uint32).view(np.float32)
    for value in values[np.isfinite(values)]:
        assert np.float32(literal(float(value), DType.F32).removesuffix("f")).tobytes() == value.tobytes()


def test_long_lines_break_between_arguments():
    code = f"CppCall({'a' * 50}, Params({'b' * 30}, {'c' * 30}), {' + '.join(['term'] * 30)});"
    lines = wrap(code, 1)
    assert lines[0] == f"    CppCall({'a' * 50},"
    assert max(map(len, lines)) <= WIDTH and " ".join(line.strip() for line in lines) == code
