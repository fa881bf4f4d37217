"""Fits the model's free constants to the odd rows, on the logarithm of time."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ascforge.ir.dtypes import Array
from ascforge.ir.target import PARTS, Arch
from ascforge.ir.timing.constants import CHIPS, Chip

from .rows import Row, rebuild


class FreeConstant(NamedTuple):
    name: str
    parts: tuple[str, ...]
    """Those that share it."""


_A2, _950 = (tuple(part for part, target in PARTS.items() if target.arch is arch) for arch in Arch)
_B2, _B4_1 = "Ascend910B2", "Ascend910B4-1"
_BY_ARCH = ("l2_rate", "load_latency", "row_cycles", "bypass_row_cycles", "straddle_bytes")
FREE = (
    *(FreeConstant(name, parts) for parts in (_A2, _950) for name in _BY_ARCH),
    FreeConstant("write_back_cost", (*_A2, *_950)),
    FreeConstant("launch_base_us", _A2),
    FreeConstant("core_start_us", tuple(part for part in _A2 if part != _B2)),
    FreeConstant("core_start_us", (_B2,)),
    FreeConstant("hbm_rate", tuple(part for part in _A2 if part not in (_B2, _B4_1))),
    FreeConstant("hbm_rate", (_B2,)),
    FreeConstant("hbm_rate", (_B4_1,)),
    FreeConstant("hbm_rate", _950),
    FreeConstant("l2_bytes", (_B4_1,)),
)

_ROUNDS = 8
_NUDGE = 0.02
_DAMPING = 1e-3
_LONGEST_STEP = 0.4
_OUTLYING = 0.1
"""Beyond this error a row's pull stops growing: times from real networks have outliers of 2 times."""


def fit(rows: Sequence[Row]) -> dict[str, Chip]:
    """Damped Gauss-Newton on Huber's loss, from the constants as they stand. It sees only the "fit" rows."""
    cases = [(row, rebuild(row)) for row in rows if row.use == "fit"]
    parts = [built.target.part for _, built in cases]

    def errors(scales: Array, wanted: Sequence[bool]) -> Array:
        chips = _scaled(scales)
        return np.log(
            [
                row.modelled_us(built, chips[built.target.part]) / row.time_us if want else 1
                for (row, built), want in zip(cases, wanted, strict=True)
            ]
        )

    scales, identity = np.zeros(len(FREE)), np.eye(len(FREE))
    touched = [[part in constant.parts for part in parts] for constant in FREE]
    for _ in range(_ROUNDS):
        now = errors(scales, [True] * len(cases))
        nudged = zip(scales + _NUDGE * identity, touched, strict=True)
        slopes = np.stack([errors(at, wanted) - now * wanted for at, wanted in nudged]) / _NUDGE
        weighted = slopes * _OUTLYING / np.maximum(np.abs(now), _OUTLYING)
        step = np.linalg.solve(weighted @ slopes.T + _DAMPING * identity, -weighted @ now)
        scales += np.clip(step, -_LONGEST_STEP, _LONGEST_STEP)
    return _scaled(scales)


def _scaled(scales: Array) -> dict[str, Chip]:
    chips = dict(CHIPS)
    for (name, parts), factor in zip(FREE, np.exp(scales).tolist(), strict=True):
        for part in parts:
            chips[part] = replace(chips[part], **{name: getattr(chips[part], name) * factor})
    return chips
