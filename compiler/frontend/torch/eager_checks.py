"""Runs a module itself, to find what its trace misses: state in Python, and branches on short lengths."""

import itertools
from collections.abc import Mapping, Sequence
from contextlib import suppress

import torch
from torch.utils import _pytree as pytree

from ascforge.compiler.frontend.torch.capture import CapturedModel
from ascforge.compiler.frontend.torch.eager import EagerModel
from ascforge.compiler.frontend.torch.free_axes import doubtful_lengths, resized, usual_lengths
from ascforge.compiler.frontend.torch.tensors import as_pairs
from ascforge.compiler.frontend.torch.tracing import quietly
from ascforge.ir.dtypes import TensorType
from ascforge.ir.errors import UnequalExtentsError
from ascforge.ir.sizes import bind, dims_of, lower, upper


def _samples(model: CapturedModel) -> dict[str, torch.Tensor]:
    leaves = zip(model.arguments, pytree.tree_leaves(model.exported.example_inputs), strict=True)
    return {x.name: as_pairs(sample) for x, sample in leaves if torch.is_tensor(sample)}


def lost_changes(model: CapturedModel, values: Mapping[str, torch.Tensor]) -> Sequence[str]:
    """Of `model.changed`, those that would matter to the module's next call.

    A table that is filled or cast on first use, or a result that is kept for a plot, does not.
    """
    if not model.changed:
        return ()
    eager, samples = EagerModel(model), _samples(model)
    others = {name: x + 1 if x.is_floating_point() else x for name, x in samples.items()}
    read = {model.first_names[name] for name in model.read_weights}
    replaced = [path for path in model.changed if model.first_names.get(path) in read]
    with quietly(), torch.no_grad(), suppress(Exception):
        left = eager.weights_after({**others, **values}) if replaced else {}
        if all(_is_cast(left[path], values[model.first_names[path]]) for path in replaced):
            first, second = (
                eager({**samples, **values}),
                eager.after({**others, **values}, {**samples, **values}),
            )
            torch.testing.assert_close(first, second, equal_nan=True)
            return ()
    return replaced or model.changed


def _is_cast(new: torch.Tensor, old: torch.Tensor) -> bool:
    is_float = new.is_floating_point() and old.is_floating_point()
    return is_float and new.dtype is not old.dtype and torch.equal(new, old.to(new.dtype))


def check_short_axes(
    model: CapturedModel, types: Mapping[str, TensorType], values: Mapping[str, torch.Tensor]
) -> None:
    """Holds the trace against the module itself, at the lengths for which torch does not vouch."""
    if model.module is None or not dims_of(types):
        return
    samples = _samples(model)
    leaves = [types[x.name].shape if x.name in types else () for x in model.arguments]
    for lengths in doubtful_lengths(model.exported, model.module, leaves):
        shapes = {key: bind(types[key].shape, usual_lengths(leaves) | lengths) for key in samples}
        tensors = {key: resized(x, dict(enumerate(shapes[key]))) for key, x in samples.items()} | dict(values)
        with quietly(), torch.no_grad():
            try:
                expected = EagerModel(model)(tensors)
            except Exception:  # the module itself cannot take these samples, so they tell nothing
                continue
            try:
                _assert_alike(model, EagerModel(model, traced=True)(tensors), expected)
            except Exception:
                name, length = next(iter(lengths.items()))
                case = " and ".join(f"{axis} is {n}" for axis, n in lengths.items())
                # So does a mask that is spread over the batch, unless the two are tied.
                alike = [
                    (x.shape[axis], y.shape[axis])
                    for x, y in itertools.permutations((types[key] for key in samples), 2)
                    for axis in range(min(x.rank, y.rank))
                    if name in dims_of(x.shape[axis]) and _same_range(x.shape[axis], y.shape[axis])
                ]
                raise UnequalExtentsError(
                    f"forward does something else when {case} than torch traced for other lengths; "
                    f"start the range of {name} above {length}, and compile shorter lengths apart",
                    alike,
                ) from None


def _assert_alike(
    model: CapturedModel, actual: Mapping[str, torch.Tensor], expected: Mapping[str, torch.Tensor]
) -> None:
    """Up to rounding, since the module may take a shortcut that its trace does not."""
    dtypes = {getattr(node.meta.get("val"), "dtype", None) for node in model.program.graph.nodes}
    share = 1e-4 if dtypes.isdisjoint((torch.float16, torch.bfloat16)) else 1e-2
    for name, y in expected.items():
        largest = float(y.double().nan_to_num(0, 0, 0).abs().max()) if y.numel() else 0
        atol = min(share * (largest + 1e-2), 1e-2)
        torch.testing.assert_close(actual[name], y, rtol=share, atol=atol, equal_nan=True)


def _same_range(a: int, b: int) -> bool:
    return (lower(a), upper(a)) == (lower(b), upper(b))
