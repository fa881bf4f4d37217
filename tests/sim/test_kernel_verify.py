"""Each rule of the kernel verifier, broken on purpose."""

from dataclasses import replace

import pytest
from kernel_tools import SYNC, KernelBuilder, copy, handoff, ramp

from ascforge.ir.dtypes import DType
from ascforge.ir.errors import VerifyError
from ascforge.ir.expr import Var
from ascforge.ir.isa.base import Window
from ascforge.ir.isa.scalar import ReadScalar
from ascforge.ir.isa.sync import CrossCoreWaitFlag, PipeBarrier
from ascforge.ir.isa.vector import Elementwise
from ascforge.ir.kernel import If, Let, Loop
from ascforge.ir.kernel_verify import verify_kernel
from ascforge.ir.target import Memory, Pipe, Unit

N = Var("n")
X, Y = (Window(name, Memory.GM, DType.F32) for name in "xy")
UB = Window("ub", Memory.UB, DType.F32)
BODY = (Let(N, 8), copy(UB, X, N), SYNC, copy(Y, UB, N))


def verify(body=BODY, buffer=None, section=None, kernel=None, ub_bytes=None):
    b = KernelBuilder()
    b.input("x", ramp(8))
    b.tensor("y", DType.F32, 8)
    b.buffer("ub", DType.F32, 8)
    b.buffers["ub"] = replace(b.buffers["ub"], **buffer or {})
    built = replace(b.section(*body), buffers=b.buffers, **section or {})
    whole = b.kernel(built)
    changes = kernel(whole) if callable(kernel) else kernel or {}
    return verify_kernel(replace(whole, **changes), b.tensors, b.target.limited(ub_bytes=ub_bytes))


def test_a_sound_kernel_passes():
    assert verify() is None
    assert verify(buffer={"address": 4096 - 32}, ub_bytes=4096) is None


@pytest.mark.parametrize(
    ("message", "changes"),
    [
        ("n is used where it is not defined", {"body": BODY[1:]}),
        ("n is used where it is not defined", {"body": (If(1, BODY[:1]), *BODY[1:])}),
        ("n is used where it is not defined", {"body": (Loop(N, N, ()),)}),
        ("n is used where it is not defined", {"body": (ReadScalar(N, UB.as_type(DType.I32), N),)}),
        ("slot is used where it is not defined", {"buffer": {"slots": 2, "slot": Var("slot")}}),
        ("ub has no variable to pick its slot", {"buffer": {"slots": 2}}),
        ("ub has no address", {"buffer": {"address": None}}),
        ("alignment: ub starts at byte 16", {"buffer": {"address": 16}}),
        ("alignment: ub has slots of 40", {"buffer": {"slot_bytes": 40}}),
        ("capacity: ub takes bytes 188416 to 188448", {"buffer": {"address": 188416}}),
        ("capacity: .* which has 4096", {"buffer": {"address": 4096}, "ub_bytes": 4096}),
        ("ub is in L1, which vector cores lack", {"buffer": {"memory": Memory.L1}}),
        ("other is not a buffer", {"body": (copy(replace(UB, name="other"), X, 8),)}),
        ("x is not a parameter to write", {"body": (copy(X, UB, 8),)}),
        ("x is not a parameter", {"kernel": {"reads": ()}}),
        ("parameter z is not a global tensor", {"kernel": {"reads": ("x", "z")}}),
        ("parameter x is listed twice", {"kernel": {"reads": ("x", "x")}}),
        ("it writes the input x", {"kernel": {"reads": (), "writes": ("x", "y")}}),
        ("49 vector cores, and the target has 48", {"section": {"cores": 49}}),
        ("ub is in UB, which cube cores lack", {"section": {"unit": Unit.CUBE}}),
        ("a mix kernel has a cube section", {"kernel": lambda k: {"sections": k.sections * 2}}),
        ("vector cores have no M pipe", {"body": handoff("M_MTE1")}),
        ("only a mix kernel has cross-core flags", {"body": (CrossCoreWaitFlag(0),)}),
        ("no barrier on the scalar pipe", {"body": (PipeBarrier(Pipe.S),)}),
        (r"kernel k, And\(ub <- ub, ub\): dtype", {"body": (Elementwise(UB, (UB, UB), "And", 8),)}),
    ],
)
def test_a_broken_rule_is_named(message, changes):
    with pytest.raises(VerifyError, match=message):
        verify(**changes)
