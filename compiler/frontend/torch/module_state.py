"""What `forward` does to its own module, which an export misses or leaves behind."""

import sys
import types
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any
from unittest import mock

import torch
from torch.utils import _pytree as pytree

_LIBRARIES = {*sys.stdlib_module_names, "numpy", "torch"}
_STORES = ("_buffers", "_parameters", "_modules")


class Attributes:
    """A module's Python state: what its layers hold, at any depth of containers and plain objects."""

    def __init__(self, module: torch.nn.Module | None) -> None:
        self.module = module
        self._held: list[tuple[str, Any, list[Any]]] = []
        """Each container, with its path and its contents."""
        pending, seen = deque[tuple[str, Any]]([("", module)]), set()
        while pending:
            path, x = pending.popleft()
            x = vars(x) if _has_state(x) else x
            if not isinstance(x, dict | list | deque | set | tuple) or id(x) in seen:
                continue
            seen.add(id(x))
            self._held.append((path, x, _contents(x)))
            pending.extend((_joined(path, key), y) for key, y in _entries(x))

    def changed(self) -> list[str]:
        """The paths of what is no longer as it was recorded."""
        paths = []
        for path, x, held in self._differing():
            if isinstance(x, dict):
                old = dict(zip(held[::2], held[1::2], strict=True))
                paths += [_joined(path, key) for key in old | x if old.get(key) is not x.get(key)]
            else:
                paths.append(path)
        return paths

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Puts the module in the recorded state, and afterwards back in its present one."""
        present = Attributes(self.module)
        self._restore()
        try:
            yield
        finally:
            self._restore()
            present._restore()

    def _differing(self) -> list[tuple[str, Any, list[Any]]]:
        return [row for row in self._held if [*map(id, _contents(row[1]))] != [*map(id, row[2])]]

    def _restore(self) -> None:
        for _, x, held in self._differing():
            x.clear()
            if isinstance(x, dict):
                x.update(dict(zip(held[::2], held[1::2], strict=True)))
            else:
                (x.update if isinstance(x, set) else x.extend)(held)


def _has_state(x: Any) -> bool:
    if isinstance(x, torch.nn.Module | types.SimpleNamespace):
        return True
    is_plain = not isinstance(x, type | types.ModuleType | torch.Tensor | dict | list | tuple)
    return is_plain and type(x).__module__.partition(".")[0] not in _LIBRARIES and hasattr(x, "__dict__")


def _entries(x: Any) -> list[tuple[Any, Any]]:
    return list(x.items() if isinstance(x, dict) else enumerate(x))


def _contents(x: Any) -> list[Any]:
    return [y for pair in x.items() for y in pair] if isinstance(x, dict) else list(x)


def _joined(path: str, key: Any) -> str:
    """As in a `state_dict`."""
    return path if isinstance(key, str) and key in _STORES else f"{path}.{key}".removeprefix(".")


_Slot = tuple[dict[str, Any], str]
"""A layer's buffers or parameters, and the name of one."""


def _weight_slots(module: torch.nn.Module) -> dict[str, _Slot]:
    return {
        _joined(path, name): (store, name)
        for path, layer in module.named_modules()
        for store in (layer._buffers, layer._parameters)
        for name, x in store.items()
        if x is not None
    }


class _Aliases(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    def __init__(self, stand_ins: dict[int, torch.Tensor]) -> None:
        super().__init__()
        self._stand_ins = stand_ins

    def __torch_function__(self, function: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        if any(id(x) in self._stand_ins for x in pytree.tree_leaves((args, kwargs))):
            args, kwargs = pytree.tree_map(lambda x: self._stand_ins.get(id(x), x), (args, kwargs))
        return function(*args, **(kwargs or {}))


@contextmanager
def following_aliases(module: torch.nn.Module) -> Iterator[None]:
    """A static cache, a list or a closure may hold a module's weights too. torch swaps only the module's own
    for its stand-ins, so while `forward` runs, this swaps the others whenever an op is given one."""
    weights, running = (
        [(store[name], store, name) for store, name in _weight_slots(module).values()],
        ExitStack(),
    )

    def begin(*_: object) -> None:
        running.enter_context(_Aliases({id(x): store[name] for x, store, name in weights}))

    with (
        module.register_forward_pre_hook(begin),
        module.register_forward_hook(lambda *_: running.close()),
        running,  # an export runs no hook after an error
    ):
        yield


@contextmanager
def assignments_as_writes(module: torch.nn.Module) -> Iterator[list[str]]:
    """Where `forward` gives a weight a new tensor of its type, this copies that into the old one at the end.

    torch does so only for the buffers of the outermost layer, and without a look at their types.
    Lists whatever else `forward` changes in the module.
    """
    slots, running = _weight_slots(module), ExitStack()
    before: dict[str, torch.Tensor] = {}
    start: list[Attributes] = []
    others: list[str] = []

    def begin(*_: object) -> None:
        before.update({path: store[name] for path, (store, name) in slots.items()})
        start.append(Attributes(module))
        torchs_own = torch.nn.modules.module._global_buffer_registration_hooks
        running.enter_context(mock.patch.dict(torchs_own, clear=True))

    def end(_module: object, _args: object, results: Any) -> Any:
        running.close()
        after = {path: dict(store.items()).get(name) for path, (store, name) in slots.items()}
        for path in [path for path, x in after.items() if x is not None and is_same_view(x, before[path])]:
            store, name = slots[path]
            store[name] = after[path] = before[path]  # as after `self.table = self.table.detach()`
        written = {path: x for path, x in after.items() if _replaces(x, before[path])}
        others.extend(path for path in start.pop().changed() if path not in written)
        memory = {before[path].untyped_storage() for path in written}

        def is_overwritten(x: Any) -> bool:
            return torch.is_tensor(x) and x.layout is torch.strided and x.untyped_storage() in memory

        if memory and any(map(is_overwritten, pytree.tree_leaves(results))):
            results = pytree.tree_map_only(is_overwritten, torch.clone, results)
        for path, x in pytree.tree_map_only(is_overwritten, torch.clone, written).items():
            (store, name), old = slots[path], before[path]
            _without_gradient(old).copy_(_without_gradient(x))
            store[name] = old
        return results

    with module.register_forward_pre_hook(begin, prepend=True), module.register_forward_hook(end), running:
        yield others


def changes_of(module: torch.nn.Module, args: tuple[Any, ...]) -> list[str]:
    """What one eager call assigns. A strict export records none of it, and runs no hooks that could tell."""
    with Attributes(module).applied(), following_aliases(module), torch.no_grad():
        for store, name in _weight_slots(module).values():
            store[name] = store[name].clone()
        start = Attributes(module)
        with suppress(Exception):  # the samples need only suit a trace
            module(*pytree.tree_map_only(torch.Tensor, torch.clone, args))
        return start.changed()


def is_same_view(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Sizes are compared as text, since to compare symbols would make torch assume the answer."""
    if a is b or {a.layout, b.layout} != {torch.strided}:
        return a is b
    first, second = (
        (x.untyped_storage(), x.dtype, str((x.shape, x.stride(), x.storage_offset()))) for x in (a, b)
    )
    return first == second


def _replaces(new: Any, old: torch.Tensor) -> bool:
    return new is not None and new is not old and (new.dtype, new.shape) == (old.dtype, old.shape)


def _without_gradient(x: torch.Tensor) -> torch.Tensor:
    return x.detach() if x.requires_grad else x


@contextmanager
def replaced_twins(module: torch.nn.Module) -> Iterator[list[_Slot]]:
    """Lists the buffers that start as one tensor with another, and to which `forward` assigns a new one.

    An export takes that for a write into the tensor, which the other would see.
    """
    slots = [(layer._buffers, name) for layer in module.modules() for name, _ in layer._buffers.items()]
    holders = Counter(id(buffers[name]) for buffers, name in slots if buffers[name] is not None)
    twins = [(buffers, name) for buffers, name in slots if holders[id(buffers[name])] > 1]
    before: list[torch.Tensor] = []
    replaced: list[_Slot] = []

    def compare(*_: object) -> None:
        replaced.extend(slot for slot, x in zip(twins, before, strict=False) if slot[0][slot[1]] is not x)

    with (
        module.register_forward_pre_hook(lambda *_: before.extend(buffers[name] for buffers, name in twins)),
        module.register_forward_hook(compare),
    ):
        yield replaced


@contextmanager
def with_own_copies(slots: Sequence[_Slot]) -> Iterator[None]:
    with ExitStack() as undo:
        for buffers, name in slots:
            undo.callback(buffers.__setitem__, name, buffers[name])
            buffers[name] = buffers[name].clone()
        yield
