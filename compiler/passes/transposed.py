"""Turns a transposed convolution into ordinary ones, a set of output channels for each phase of the stride.

A phase gets its own taps and no others. Zero taps would even the filters out, but would also
carry an infinity or a NaN to outputs that it does not reach.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby

from ascforge.compiler.passes.convolutions import Conv, convolve
from ascforge.ir.dtypes import Shape
from ascforge.ir.expr import ceil_div
from ascforge.ir.ops.adjoints import dilate
from ascforge.ir.ops.moves import Widths
from ascforge.ir.tile.dot import FilterAxis
from ascforge.ir.value import Value

_MOST_CONVOLUTIONS = 3
"""For one axis. A dilated filter can need more, and then the stride becomes zeros between the pixels."""


@dataclass(frozen=True)
class _Run:
    """Neighbouring phases that read the same pixels, and so share a convolution."""

    phases: int
    sweep: FilterAxis | None
    """None if no tap falls on them. Negative padding stands for pixels that are not read."""
    taps: range
    """Those of the first phase, in the order of the pixels. Each further phase has the taps after them."""


@dataclass(frozen=True)
class _PhasedAxis:
    runs: tuple[_Run, ...]
    positions: int
    start: int
    length: int
    """The result's part of the interleaved phases."""

    @property
    def convolutions(self) -> int:
        return sum(run.sweep is not None for run in self.runs)


def lower_conv_transpose(
    x: Value, w: Value, bias: Value | None, *, strides: Shape, dilations: Shape, pads: Widths, groups: int
) -> Value:
    axes = list(map(_split_axis, x.shape[2:], w.shape[2:], strides, dilations, pads))
    for number, axis in enumerate(axes, 2):
        if axis.convolutions > _MOST_CONVOLUTIONS:
            x = dilate(x, number, strides[number - 2])
            sizes = x.shape[number], w.shape[number]
            axes[number - 2] = _split_axis(*sizes, 1, dilations[number - 2], pads[number - 2])
    w = w.reshape((groups, -1, *w.shape[1:])).move_axis(1, 2)
    conv = Conv(x.move_axis(1, x.rank - 1), w, bias.reshape((groups, -1)) if bias else None, ())
    result = _interleave(_phases(conv, axes, ()), len(axes))
    for number, axis in enumerate(axes, 1):
        result = result.slice(number, axis.start, axis.length)
    return result.move_axis(result.rank - 1, 1)


def _split_axis(extent: int, size: int, stride: int, dilation: int, pads: tuple[int, int]) -> _PhasedAxis:
    """The phases start with the result, or on a multiple of the stride if that takes fewer convolutions."""
    choices = (_split_from(start, extent, size, stride, dilation, pads) for start in (0, pads[0] % stride))
    return min(choices, key=lambda axis: axis.convolutions)


def _split_from(
    start: int, extent: int, size: int, stride: int, dilation: int, pads: tuple[int, int]
) -> _PhasedAxis:
    """Pixel `i` and tap `t` meet at `i * stride + t * dilation` of the uncropped result."""
    low, high = pads
    length = (extent - 1) * stride + (size - 1) * dilation + 1 - low - high
    positions, common = ceil_div(start + length, stride), math.gcd(stride, dilation)
    untouched = _Run(1, None, range(0))
    phases = [untouched] * min(stride, start + length)
    for tap in range(size - 1, max(size - stride // common, 0) - 1, -1):  # the last tap of each phase
        before, phase = divmod(tap * dilation - low + start, stride)
        taps = range(tap, -1, -stride // common)
        sweep = FilterAxis(extent, len(taps), 1, dilation // common, before)
        if phase < len(phases):
            phases[phase] = _Run(1, replace(sweep, after=positions - 1 + sweep.span - before - extent), taps)
    runs = (list(run) for _, run in groupby(phases, key=lambda run: run.sweep))
    return _PhasedAxis(tuple(replace(run[0], phases=len(run)) for run in runs), positions, start, length)


def _phases(conv: Conv, axes: Sequence[_PhasedAxis], runs: tuple[_Run, ...]) -> Value:
    """[N, positions..., groups, phases..., outputs], with only the phases of `runs` on the first axes."""
    rank = len(axes)
    if len(runs) < rank:
        first, *rest = (_phases(conv, axes, (*runs, run)) for run in axes[len(runs)].runs)
        return first.op("concat", *rest, axis=rank + 2 + len(runs)) if rest else first
    groups, outputs = conv.w.shape[:2]
    channels = (groups, *(run.phases for run in runs), outputs)
    shape = (conv.x.shape[0], *(axis.positions for axis in axes), *channels)
    bias = conv.bias.reshape((groups, *(1,) * rank, outputs)).broadcast(channels) if conv.bias else None
    sweeps = [run.sweep for run in runs if run.sweep]
    if len(sweeps) < rank:
        return (bias.cast(conv.x.dtype) if bias else conv.x.full(0)).broadcast(shape)
    x, sweeps = _trim(conv.x, sweeps)
    bias = bias.reshape((groups, -1)) if bias else None
    return convolve(Conv(x, _filters(conv.w, runs), bias, tuple(sweeps))).reshape(shape)


def _filters(w: Value, runs: Sequence[_Run]) -> Value:
    """[groups, outputs, channels, taps...] as [groups, phases * outputs, channels, each phase's taps...]."""
    for axis, run in enumerate(runs, 3):
        w = w.op("window", axes=(axis,), sizes=(run.phases,), strides=(1,), dilations=(1,))
        w = w.slice(axis, run.taps.start, len(run.taps), run.taps.step)
    taps = range(3, 3 + len(runs))
    w = w.transpose((0, *range(taps.stop, w.rank), 1, 2, *taps))
    return w.reshape((w.shape[0], -1, *w.shape[len(runs) + 2 :]))


def _trim(x: Value, sweeps: Sequence[FilterAxis]) -> tuple[Value, list[FilterAxis]]:
    """Turns negative padding into a slice."""
    trimmed = []
    for axis, sweep in enumerate(sweeps, 1):
        first, stop = max(-sweep.before, 0), sweep.extent + min(sweep.after, 0)
        before, after = max(sweep.before, 0), max(sweep.after, 0)
        if first >= stop:  # it reads nothing but padding
            x = x.full(0, [1 if i == axis else extent for i, extent in enumerate(x.shape)])
            before, after = 0, sweep.before + sweep.extent + sweep.after - 1
        else:
            x = x.slice(axis, first, stop - first)
        trimmed.append(replace(sweep, extent=x.shape[axis], before=before, after=after))
    return x, trimmed


def _interleave(phases: Value, rank: int) -> Value:
    """[N, positions..., groups, phases..., outputs] as [N, positions * phases..., channels]."""
    pairs = [(1 + axis, rank + 2 + axis) for axis in range(rank)]
    spread = phases.transpose((0, *(axis for pair in pairs for axis in pair), rank + 1, phases.rank - 1))
    return spread.reshape((phases.shape[0], *(phases.shape[a] * phases.shape[b] for a, b in pairs), -1))
