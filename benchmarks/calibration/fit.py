"""Fits the model's free constants to the odd rows, by least squares on the logarithm of time."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ascforge.ir.dtypes import Array
from ascforge.ir.target import Arch
from ascforge.ir.timing.constants import CHIPS, Chip

from .rows import Row, rebuild

_OWN = ("hbm_rate", "l2_rate", "load_latency", "row_cycles", "bypass_row_cycles", "straddle_bytes")
_SHARED = ("write_back_cost",)
FREE = (*((name, (arch,)) for arch in Arch for name in _OWN), *((name, tuple(Arch)) for name in _SHARED))
"""Each constant, with the architectures that share it."""

_ROUNDS = 8
_NUDGE = 0.02
_DAMPING = 1e-3
_LONGEST_STEP = 0.4


def fit(rows: Sequence[Row]) -> dict[Arch, Chip]:
    """Damped Gauss-Newton, from the constants as they stand. It sees no row but those marked for it."""
    cases = [(row, rebuild(row)) for row in rows if row.use == "fit"]

    def errors(scales: Array) -> Array:
        chips = _scaled(scales)
        return np.log(
            [row.modelled_us(built, chips[built.target.arch]) / row.time_us for row, built in cases]
        )

    scales, identity = np.zeros(len(FREE)), np.eye(len(FREE))
    for _ in range(_ROUNDS):
        now = errors(scales)
        slopes = np.stack([errors(scales + _NUDGE * axis) - now for axis in identity], axis=1) / _NUDGE
        step = np.linalg.solve(slopes.T @ slopes + _DAMPING * identity, -slopes.T @ now)
        scales += np.clip(step, -_LONGEST_STEP, _LONGEST_STEP)
    return _scaled(scales)


def _scaled(scales: Array) -> dict[Arch, Chip]:
    chips = {Arch.A2: CHIPS["Ascend910B1"], Arch.A950: CHIPS["Ascend950PR_9589"]}
    for (name, archs), factor in zip(FREE, np.exp(scales).tolist(), strict=True):
        for arch in archs:
            chips[arch] = replace(chips[arch], **{name: getattr(chips[arch], name) * factor})
    return chips
