"""Compositions that undo a broadcast or a stride, which several gradient rules share."""

from ascforge.ir.dtypes import Shape
from ascforge.ir.sizes import smaller
from ascforge.ir.value import Value


def sum_to(x: Value, shape: Shape) -> Value:
    """Sums over the axes along which a tensor of `shape` would broadcast to `x`."""
    padded = (1,) * (x.rank - len(shape)) + shape
    axes = [axis for axis in range(x.rank) if padded[axis] != x.shape[axis]]
    return (x.reduce("sum", axes) if axes else x).reshape(shape)


def place(x: Value, axis: int, start: int, extent: int) -> Value:
    """Puts `x` at `start` on an axis of zeros of length `extent`, dropping what overhangs the end."""
    x = x.slice(axis, 0, smaller(x.shape[axis], extent - start))
    return x.pad([(start, extent - start - n) if i == axis else (0, 0) for i, n in enumerate(x.shape)])


def dilate(x: Value, axis: int, step: int) -> Value:
    """Puts `step - 1` zeros between neighbours."""
    runs = x.reshape((*x.shape[: axis + 1], 1, *x.shape[axis + 1 :]))
    return _join_runs(runs, axis, step).slice(axis, 0, (x.shape[axis] - 1) * step + 1)


def overlap_add(
    windows: Value, shape: Shape, *, axes: Shape, sizes: Shape, strides: Shape, dilations: Shape
) -> Value:
    """Adds each tap of each window into the element, of a tensor of `shape`, that it was read from."""
    for axis, size, stride, dilation in reversed(list(zip(axes, sizes, strides, dilations, strict=True))):
        taps = windows.move_axis(windows.rank - 1, axis + 1)
        step = stride if taps.shape[axis] > 1 else size
        # Up to `step` neighbouring taps never meet those of the next window, so they move together.
        run = step if dilation == 1 else 1
        runs = ((tap, taps.slice(axis + 1, tap, min(run, size - tap))) for tap in range(0, size, run))
        first, *rest = (
            place(_join_runs(x, axis, step), axis, tap * dilation, shape[axis]) for tap, x in runs
        )
        windows = sum((part.widen() for part in rest), first.widen()).cast(first.dtype) if rest else first
    return windows


def _join_runs(x: Value, axis: int, step: int) -> Value:
    """Pads the axis after `axis` to `step` and merges the two."""
    merged = (*x.shape[:axis], x.shape[axis] * step, *x.shape[axis + 2 :])
    return place(x, axis + 1, 0, step).reshape(merged)
