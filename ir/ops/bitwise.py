"""Bitwise ops on integers. A negative shift, or one by the type's width or more, moves all bits out."""

import numpy as np

from ascforge.ir.dtypes import INTEGERS, DType
from ascforge.ir.ops.elementwise import declare
from ascforge.ir.ops.schema import Amp
from ascforge.ir.value import Value

_WITH_BOOL = (*INTEGERS, DType.BOOL)


def _invert(x: Value) -> Value:
    if x.dtype is DType.BOOL:
        return x.op("equal", False)
    return (x.dtype.extremes[1] if x.dtype.is_unsigned else -1) - x


def _xor(x: Value, y: Value) -> Value:
    if x.dtype is DType.BOOL:
        return x.op("not_equal", y)
    return x.op("bitwise_or", y) - x.op("bitwise_and", y)


declare("invert", np.invert, Amp.KEEP_INPUT, _WITH_BOOL, expand=_invert)
declare("bitwise_and", np.bitwise_and, Amp.KEEP_INPUT, _WITH_BOOL, call="And", signless=True)
declare("bitwise_or", np.bitwise_or, Amp.KEEP_INPUT, _WITH_BOOL, call="Or", signless=True)
declare("bitwise_xor", np.bitwise_xor, Amp.KEEP_INPUT, _WITH_BOOL, expand=_xor)
declare(
    "bitwise_left_shift", np.left_shift, Amp.KEEP_INPUT, INTEGERS, call="ShiftLeft", wraps=True, signless=True
)
declare("bitwise_right_shift", np.right_shift, Amp.KEEP_INPUT, INTEGERS, call="ShiftRight")
