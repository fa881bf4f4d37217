"""What each vector call costs, without bank conflicts.

The rates are those of asc-devkit's appendices on theoretical performance: of vector instructions for A2, and
of register instructions for 950, which its calls wrap. The fixed parts are from pto-isa's cost model of A2.
"""

from typing import NamedTuple

from ascforge.ir.isa.vector import Cast, Elementwise, HighLevel, VectorInstruction
from ascforge.ir.target import REPEAT_BYTES, Arch

PARTIAL_REPEAT = 16
"""pto-isa: extra cycles of a two-source call whose count is not whole repeats."""
TRANSPOSE_CYCLES = 2
"""For the 16 blocks of one repeat of `TransDataTo5HD` on A2."""
LISTED_BLOCKS = 32
"""Assumed: that call is held up for a cycle by each address in its two lists."""

SORTED_PER_CYCLE = 2
"""The records of `Sort32` and `MrgSort`. That is documented for A2, and assumed for 950."""

_SLOW_ELEMENTS = {
    Arch.A2: {"Exp": 32, "Ln": 32, "Sqrt": 32, "Div": 32, "MulAddDst": 32, "Gather": 5},
    Arch.A950: {"Exp": 16, "Ln": 16, "Sqrt": 16, "Div": 16},
}
"""The calls that take this many elements in a cycle whatever their width."""
_SLOW_REPEATS = {Arch.A2: {"WholeReduce": 7}, Arch.A950: {"Gather": 2, "Scatter": 2}}
"""The calls that take this many cycles for a repeat. Any other takes one."""
SLOW_ON_INTEGERS = frozenset({"Abs", "Add", "Adds", "Sub", "Mul", "Muls", "Cast", "CreateVecIndex"})
"""On 950 these take two cycles for a repeat of integers. So does rounding within a float type."""

_FIXED = {"Div": 31, "Exp": 31, "Ln": 33, "Sqrt": 39, "Select": 27, "Brcb": 18, "WholeReduce": 46}
_PLAIN_FIXED = {Arch.A2: 24, Arch.A950: 31}  # read off add-ub-bank-s4 and add-950-case1


class VectorCost(NamedTuple):
    slope: float
    """Cycles for each repeat."""
    fixed: float
    """Cycles to fill the pipeline. Only the first of a run of independent calls pays them."""


class _Implementation(NamedTuple):
    """The basic calls behind a high-level one on f32, counted in asc-devkit's `impl/adv_api/detail/math`."""

    plain: int
    slow: int
    """`Exp`, `Ln` and `Div`."""
    roundings: int = 0
    on_masks: int = 0
    """Calls on comparisons' bits, which are too short to cost more than their fixed part."""


_IMPLEMENTATIONS = {
    "Tanh": _Implementation(5, 2),
    "Erf": _Implementation(23, 1),
    "Sin": _Implementation(25, 0, roundings=2),
    "Cos": _Implementation(32, 0, roundings=2),
    "Power": _Implementation(27, 2, roundings=4, on_masks=9),  # A2's. That of 950 is about as long
}


def lanes_of(call: VectorInstruction) -> int:
    """The elements in a repeat, which the widest operand sets."""
    return REPEAT_BYTES // max(operand.dtype.size for operand in (call.dst, *call.sources))


def vector_cost(call: VectorInstruction, arch: Arch) -> VectorCost:
    name = call.name if isinstance(call, Elementwise | HighLevel) else type(call).__name__
    if arch is Arch.A950 and name in SLOW_ON_INTEGERS:
        source, result = call.sources[0].dtype, call.dst.dtype
        if not (source.is_float and result.is_float) or (isinstance(call, Cast) and source is result):
            return VectorCost(2, _PLAIN_FIXED[arch])
    return cost_by_name(name, arch, lanes_of(call))


def costs_in_f32(arch: Arch) -> dict[str, VectorCost]:
    """By name, the calls that may cost more than `Add`: for estimates that have no instructions yet."""
    names = (*_SLOW_ELEMENTS[arch], *_SLOW_REPEATS[arch], *_FIXED, *_IMPLEMENTATIONS, "CreateVecIndex")
    return {name: cost_by_name(name, arch) for name in names}


def cost_by_name(name: str, arch: Arch, lanes: int = REPEAT_BYTES // 4) -> VectorCost:
    """On floats, `lanes` of which make a repeat."""
    if name in _IMPLEMENTATIONS:
        return _high_level(_IMPLEMENTATIONS[name], lanes, arch)
    plain = _PLAIN_FIXED[arch]
    if arch is Arch.A2 and name == "CreateVecIndex":
        # It is a chain of dependent `Adds`: seven that fill the first repeat, then one for each further one.
        return VectorCost(1 + plain, 7 * plain)
    elements = _SLOW_ELEMENTS[arch].get(name)
    slope = lanes / elements if elements else _SLOW_REPEATS[arch].get(name, 1)
    return VectorCost(slope, _FIXED.get(name, plain))


def _high_level(calls: _Implementation, lanes: int, arch: Arch) -> VectorCost:
    """On A2 each basic call waits for the one before. On 950 they are one loop over registers."""
    slope = calls.plain + calls.slow * lanes / _SLOW_ELEMENTS[arch]["Exp"]
    if arch is Arch.A2:
        return VectorCost(slope + calls.roundings, sum(calls) * _PLAIN_FIXED[arch])
    return VectorCost(slope + 2 * calls.roundings, _PLAIN_FIXED[arch])
