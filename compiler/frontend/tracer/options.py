"""Ambient settings: tile shapes, autocast, and PyPTO's tuning options, which are accepted and noted."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from ascforge.compiler.frontend.tracer.dtypes import CachePolicy, as_dtype
from ascforge.compiler.frontend.tracer.scalar import as_ints
from ascforge.compiler.frontend.tracer.state import current, user_call
from ascforge.compiler.frontend.tracer.tensor import METHODS, Tensor
from ascforge.ir.dtypes import DType, Shape
from ascforge.ir.errors import AscforgeError

_HONOURED = "enable_pass_verify"


def ignored_notes(call: str, options: Mapping[str, Any]) -> list[str]:
    """One note for each option that is set. A group such as `pass_options` is listed by its keys."""
    names: list[str] = []
    for name, value in options.items():
        if isinstance(value, Mapping) and name.endswith("_options"):
            names += [f"{name}.{key}" for key in value if key != _HONOURED]
        elif value is not None and value is not False and name != _HONOURED:
            names.append(name)
    return [f"{call}: the option {name} is ignored" for name in names]


def ignore(call: str, /, **options: Any) -> None:
    for text in ignored_notes(call, options):
        current().note(text)


def _ignored_setter(call: str) -> Callable[..., None]:
    def setter(*args: Any, **options: Any) -> None:
        ignore(call, **options)
        current().options.setdefault(call.removeprefix("set_"), {}).update(options)
        if args:
            current().note(f"{call} is ignored")

    setter.__name__ = setter.__qualname__ = call
    setter.__doc__ = "Accepted and noted as ignored: the compiler makes these choices itself."
    return setter


def _options_of(group: str) -> dict[str, Any]:
    return dict(current().options.get(group, {}))


_GROUPS = [
    f"{x}_options" for x in ("pass", "host", "codegen", "verify", "debug", "runtime", "print", "operation")
]
ACCESSORS: dict[str, Callable[..., Any]] = {
    **{f"get_{group}": partial(_options_of, group) for group in _GROUPS},
    **{
        name: _ignored_setter(name)
        for name in (
            *(f"set_{group}" for group in _GROUPS),
            *(
                "set_options",
                "set_global_config",
                "set_pass_config",
                "set_pass_default_config",
                "set_log_level",
            ),
            *("set_conv_tile_shapes", "set_matrix_size", "set_semantic_label", "set_verify_golden_data"),
        )
    },
    "reset_options": lambda: current().options.clear(),
}
"""A getter gives back what was set."""
set_pass_options, set_semantic_label = ACCESSORS["set_pass_options"], ACCESSORS["set_semantic_label"]


def _set_cache_policy(tensor: Tensor, policy: CachePolicy, value: bool) -> None:
    current().note("set_cache_policy is ignored")
    tensor._cache_policies = {**tensor._cache_policies, policy: value}


METHODS.update(
    set_cache_policy=_set_cache_policy,
    get_cache_policy=lambda tensor, policy: tensor._cache_policies.get(policy, False),
)


def _tile(entries: Any) -> Shape:
    tile = as_ints(entries, "the tile")
    if min(tile, default=1) < 1:
        raise AscforgeError(f"the tile {list(tile)} has an entry below 1; give positive lengths")
    return tile


def set_vec_tile_shapes(*shapes: Any) -> None:
    """Sets the tile of the vector ops that follow. With no entries the compiler chooses again."""
    with user_call("set_vec_tile_shapes"):
        current().vec_tile = _tile(shapes[0] if len(shapes) == 1 else shapes)


def get_vec_tile_shapes() -> list[int]:
    return list(current().vec_tile)


def set_cube_tile_shapes(
    m: Sequence[int], k: Sequence[int], n: Sequence[int], enable_split_k: bool = False
) -> None:
    """Checked and noted as ignored."""
    with user_call("set_cube_tile_shapes"):
        current().cube_tile = (list(_tile(m)), list(_tile(k)), list(_tile(n)), enable_split_k)
    current().note(
        "set_cube_tile_shapes is ignored, because it tiles one block's product: the compiler tiles the "
        "product of all blocks together, to suit L0, L1 and the ops that are fused with it"
    )


def get_cube_tile_shapes() -> tuple[list[int], list[int], list[int], bool] | None:
    return current().cube_tile


@contextmanager
def options(
    name: str = "",
    codegen_options: Mapping[str, Any] | None = None,
    host_options: Mapping[str, Any] | None = None,
    pass_options: Mapping[str, Any] | None = None,
    runtime_options: Mapping[str, Any] | None = None,
    verify_options: Mapping[str, Any] | None = None,
    operation_options: Mapping[str, Any] | None = None,
    debug_options: Mapping[str, Any] | None = None,
    vec_tile_shapes: Sequence[int] | None = None,
    cube_tile_shapes: Sequence[Sequence[int]] | None = None,
    conv_tile_shapes: Any = None,
    matrix_size: Any = None,
) -> Iterator[None]:
    """A `with` block or a decorator. Only `vec_tile_shapes` and `enable_pass_verify` have an effect."""
    ignore(
        "options",
        codegen_options=codegen_options,
        host_options=host_options,
        pass_options=pass_options,
        runtime_options=runtime_options,
        verify_options=verify_options,
        operation_options=operation_options,
        debug_options=debug_options,
        cube_tile_shapes=cube_tile_shapes,
        conv_tile_shapes=conv_tile_shapes,
        matrix_size=matrix_size,
    )
    trace = current()
    outer_tile, outer_verify = trace.vec_tile, _options_of("verify_options")
    trace.options["verify_options"] = {**outer_verify, **(verify_options or {})}
    if vec_tile_shapes is not None:
        set_vec_tile_shapes(vec_tile_shapes)
    try:
        yield
    finally:
        trace.vec_tile, trace.options["verify_options"] = outer_tile, outer_verify


@contextmanager
def autocast(dtype: Any = DType.F16) -> Iterator[None]:
    """A `with` block or a decorator in which each op works in the type that its AMP policy gives.

    `autocast(None)` turns it off for a while.
    """
    with user_call("autocast"):
        narrow = None if dtype is None else as_dtype(dtype)
        if narrow not in (None, DType.F16, DType.BF16):
            raise AscforgeError(f"{narrow} is not a 16-bit float; pass DT_FP16 or DT_BF16")
    trace = current()
    outer, trace.amp = trace.amp, narrow
    try:
        yield
    finally:
        trace.amp = outer
