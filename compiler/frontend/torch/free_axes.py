"""The free axes of a torch model: asks the export for them, and checks what it assumed of them."""

import bisect
import inspect
import math
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from types import SimpleNamespace
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import free_symbols
from torch.utils import _pytree as pytree

from ascforge.compiler.frontend.torch.symbols import NoFormulaError, TorchSizes, size_of
from ascforge.ir.dtypes import Shape
from ascforge.ir.errors import UnequalExtentsError
from ascforge.ir.limits import MAX_ELEMENTS
from ascforge.ir.sizes import FixedSizeNeeded, bind, dim, dims_of, format_dims, is_fixed, lower, upper

_LONG_ENOUGH = 5


def with_free_axes(
    module: torch.nn.Module, args: tuple[Any, ...], shapes: Mapping[str, Shape]
) -> tuple[tuple[Any, ...], Any]:
    """The arguments and the `dynamic_shapes` for an export in which the axes that have ranges stay free."""
    if is_fixed(shapes):
        return args, None
    named = inspect.signature(module.forward).bind(*args).arguments
    leaves, free = [], torch.export.ShapesCollection()
    for path, x in pytree.tree_flatten_with_path(dict(named))[0]:
        shape = shapes.get(_input_name(path), ())
        if isinstance(x, torch.Tensor) and len(shape) == x.ndim and not is_fixed(shape):
            axes = [axis for axis, n in enumerate(shape) if not is_fixed(n)]
            x = resized(x, {axis: _sample_length(x.shape[axis], shape[axis]) for axis in axes})
            free[x] = dict.fromkeys(axes, torch.export.Dim.AUTO)
        leaves.append(x)
    args = pytree.tree_unflatten(leaves, pytree.tree_structure(args))
    return args, free.dynamic_shapes(module, args)


def _input_name(path: Sequence[Any]) -> str:
    """As an export joins the keys, places and fields that lead to a tensor."""
    keys = (getattr(step, "name", getattr(step, "idx", getattr(step, "key", None))) for step in path)
    return "_".join(re.sub("[^a-zA-Z0-9]", "_", str(key)).lower() for key in keys)


def _sample_length(given: int, size: int) -> int:
    """torch fixes an axis whose sample is 0 or 1 long, or becomes so after a stride."""
    return min(max(given if given > 1 else _LONG_ENOUGH, lower(size)), max(upper(size), 2))


def resized(x: torch.Tensor, lengths: Mapping[int, int]) -> torch.Tensor:
    """Cut short or repeated along these axes, so that its values still suit the model."""
    for axis, length in lengths.items():
        if not x.numel():
            x = x.new_zeros((*x.shape[:axis], length, *x.shape[axis + 1 :]))
        elif length != x.shape[axis]:
            x = x.index_select(axis, torch.arange(length) % x.shape[axis])
    return x


def exported_ranges(exported: Any, has_shape: Callable[[str], bool]) -> dict[str, int]:
    """Of the symbols that have an upper end, and are in no input whose shape is given."""
    given = [x.meta.get("val") for x in exported.graph.find_nodes(op="placeholder") if has_shape(x.name)]
    bound = free_symbols([x for x in given if torch.is_tensor(x)])
    return {
        str(size): dim(str(size), max(int(allowed.lower), 1), int(allowed.upper))
        for size, allowed in exported.range_constraints.items()
        if size.is_symbol and size.name.startswith("s") and size not in bound and allowed.upper < MAX_ELEMENTS
    }


def check_assumptions(exported: Any, module: torch.nn.Module | None, shapes: Sequence[Shape]) -> None:
    """An export records, as Python code, each branch that `forward` took on a size.

    `shapes` has one entry for each leaf of the arguments.
    """
    for code in getattr(exported, "_guards_code", ()):
        sizes = TorchSizes()
        holds = True
        with suppress(LookupError, NameError, AttributeError, TypeError):  # it is not about a shape
            holds = bool(_evaluate(code, exported, module, shapes, sizes))
        margin = 0
        try:
            sizes.check()
            if holds or (re.search("!= [01]$", code) and "%" not in code):
                continue
        except FixedSizeNeeded as error:
            margin = error.sign_of or 0
        shown = re.sub(r"L\['(\w+)'\]", r"\1", code).replace(".size()", ".shape")
        ranges = format_dims(sizes.symbols)
        # That a mask is no shorter than its tokens holds once the two are tied.
        raise UnequalExtentsError(
            f"torch traced it for {shown}, which does not hold for all of {ranges or 'the given shapes'}; "
            + ("narrow the range" if ranges else "export it with such shapes"),
            [] if bind(margin, dict.fromkeys(dims_of(margin), 0)) else [(margin, 0), (-margin, 0)],
        )


def _evaluate(
    code: str, exported: Any, module: torch.nn.Module | None, shapes: Sequence[Shape], sizes: TorchSizes
) -> Any:
    tensors = [SimpleNamespace(size=lambda shape=shape: list(map(sizes, shape))) for shape in shapes]
    args, kwargs = pytree.tree_unflatten(tensors, exported.call_spec.in_spec)
    if module is None:
        named = dict(zip(exported.module_call_graph[0].signature.forward_arg_names, args, strict=False))
    else:
        named = dict(inspect.signature(module.forward).bind(*args).arguments)
    return eval(code, {"L": named | kwargs, "math": math, "torch": torch})


def doubtful_lengths(exported: Any, module: torch.nn.Module, shapes: Sequence[Shape]) -> list[dict[str, int]]:
    """Lengths of some axes, the others being short, at which `forward` may leave its trace.

    torch records no branch on whether an axis is 0 or 1 long. It does record that a formula such as `n // 2`
    is neither, but mostly to skip work of its own, so `check_assumptions` lets that pass.
    """
    dims = dims_of(shapes)
    usual = usual_lengths(shapes)
    points = [{name: length} for name, x in dims.items() for length in range(x.low, 2)]
    points.append({name: 1 for name, x in dims.items() if x.low <= 1})
    for code in getattr(exported, "_guards_code", ()):
        if not (found := re.fullmatch("(.*) != ([01])", code)):
            continue
        sizes = TorchSizes()
        with suppress(LookupError, NameError, AttributeError, TypeError, SyntaxError, NoFormulaError):
            margin = size_of(_evaluate(found[1], exported, module, shapes, sizes), sizes.symbols) - int(
                found[2]
            )
            for name, x in dims_of(margin).items():
                length = _root(margin, usual, name, range(max(x.low, 2), x.high + 1))
                points += [] if length is None else [{name: length}]
    return [x for at, x in enumerate(points) if x and x not in points[:at]]


def usual_lengths(shapes: Any) -> dict[str, int]:
    """For each free axis, the shortest that torch traces for."""
    return {name: min(max(x.low, 2), x.high) for name, x in dims_of(shapes).items()}


def _root(size: int, others: Mapping[str, int], axis: str, lengths: range) -> int | None:
    """The first length at which a size that only grows, or only shrinks, is 0."""

    def value(length: int) -> int:
        return bind(size, {**others, axis: length})

    sign = -1 if lengths and value(lengths[0]) > value(lengths[-1]) else 1
    at = bisect.bisect_left(lengths, 0, key=lambda length: sign * value(length))
    return lengths[at] if at < len(lengths) and not value(lengths[at]) else None
