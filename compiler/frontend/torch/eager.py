"""A captured model as a pure function that PyTorch runs: the source of gradients, and diff's witness."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch._functorch._aot_autograd.logging_utils import setup_stacktrace_preservation_hooks
from torch._subclasses.fake_tensor import FakeTensor
from torch.export.graph_signature import ConstantArgument, InputKind
from torch.utils import _pytree as pytree

from ascforge.compiler.frontend.torch.capture import CapturedModel
from ascforge.compiler.frontend.torch.module_state import Attributes, following_aliases
from ascforge.compiler.frontend.torch.tensors import as_pairs


class EagerModel:
    """It runs the user's module where there is one, since torch.export drops custom backward functions."""

    def __init__(
        self,
        model: CapturedModel,
        differentiated: Sequence[str] = (),
        padded: Collection[tuple[str, int]] = (),
        *,
        traced: bool = False,
    ) -> None:
        """`differentiated` are the inputs and weights that get a gradient. `traced` runs the export.

        `padded` are the outputs' axes whose length depends on the data, where `grad_Y` has the bound's.
        """
        self.untraced_hooks: set[str] = set()
        """The weights and layers with a backward hook that a trace had to leave out."""
        self._padded = padded
        self._model = model
        self._module = None if traced else model.module
        self._attributes = Attributes(model.module)
        self._originals = {} if self._module is None else _originals(self._module)
        firsts = {name: name for name in model.inputs} | model.first_names
        owners: dict[object, str] = {}
        self._leaf_names = {
            name: owners.setdefault(self._identity(name, first), name)
            for name, first in firsts.items()
            if first in differentiated
        }
        """For each tensor that gets a gradient, the first of its names."""

    def _identity(self, name: str, first: str) -> object:
        """Two parameters in one memory have a gradient each, as has one that a buffer shows detached."""
        return (
            id(self._originals[name])
            if name in self._originals and first not in self._model.writes
            else first
        )

    def _leaf(self, name: str, tensors: Mapping[str, torch.Tensor]) -> torch.Tensor:
        leaf = tensors[self._model.first_names.get(name, name)].detach().requires_grad_()
        for hook in (getattr(self._originals.get(name), "_backward_hooks", None) or {}).values():
            leaf.register_hook(self._if_traceable(hook, name))
        return leaf

    def _if_traceable(self, hook: Callable[..., Any], owner: str) -> Callable[..., Any]:
        """A hook that needs values mostly logs or checks them, and should not stop a trace."""

        def tried(*args: Any) -> Any:
            try:
                return hook(*args)
            except Exception:
                if not any(isinstance(x, FakeTensor) for x in pytree.tree_leaves(args)):
                    raise
                self.untraced_hooks.add(owner)
                return None

        return tried

    def __call__(self, tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """`tensors` has each input and weight, and `grad_Y` for each float output. None is changed."""
        with self._attributes.applied():
            for path, layer in self._module.named_modules() if self._module is not None else ():
                for hooks in (layer._backward_pre_hooks, layer._backward_hooks):
                    hooks.update(
                        {key: self._if_traceable(x, path or self._model.name) for key, x in hooks.items()}
                    )
            return self._run(tensors)

    def after(
        self, earlier: Mapping[str, torch.Tensor], tensors: Mapping[str, torch.Tensor]
    ) -> dict[str, torch.Tensor]:
        """The second of two calls, between which the module keeps its Python state."""
        with self._attributes.applied():
            self._run(earlier)
            return self._run(tensors)

    def weights_after(self, tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """`tensors` as one call leaves them."""
        given = {**tensors} | {name: tensors[name].clone() for name in self._model.writes}
        with self._attributes.applied():
            self._forward(given)
        return given

    def _run(self, tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        model = self._model
        leaves = {name: self._leaf(name, tensors) for name in dict.fromkeys(self._leaf_names.values())}
        with torch.set_grad_enabled(bool(leaves)):
            given = {**tensors, **leaves}
            given |= {name: given[name].clone() for name in model.writes}
            outputs = self._forward(given)
            gradients = self._backward(outputs, tensors, leaves) if leaves else {}
        return outputs | {model.new_name(name): given[name] for name in model.writes} | gradients

    def _forward(self, given: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """A buffer that the module replaces is replaced in `given`."""
        model = self._model
        flat = [self._argument(x, given) for x in model.arguments]
        args, kwargs = pytree.tree_unflatten(flat, model.program.call_spec.in_spec)
        kinds = (InputKind.PARAMETER, InputKind.BUFFER)
        named = [spec.target for spec in model.program.graph_signature.input_specs if spec.kind in kinds]
        weights = {name: given[self._leaf_names.get(name, model.first_names[name])] for name in named}
        module = model.unguarded if self._module is None else self._module
        with following_aliases(module):
            returned = torch.func.functional_call(module, weights, args, kwargs, tie_weights=False)
        given |= {name: weights[name] for name in (*model.writes, *model.changed) if name in weights}
        results = zip(model.outputs, pytree.tree_leaves(returned), strict=True)
        return {name: as_pairs(torch.as_tensor(x)) for name, x in results if name is not None}

    def _argument(self, argument: Any, given: Mapping[str, torch.Tensor]) -> Any:
        if isinstance(argument, ConstantArgument):
            return argument.value
        x = given[argument.name]
        if self._model.is_complex(argument.name):
            return torch.view_as_complex(x)
        return x.item() if self._model.is_number(argument.name) else x

    def _backward(
        self,
        outputs: Mapping[str, torch.Tensor],
        tensors: Mapping[str, torch.Tensor],
        leaves: Mapping[str, torch.Tensor],
    ) -> dict[str, torch.Tensor]:
        roots = {name: y for name, y in outputs.items() if y.requires_grad}
        found: Sequence[torch.Tensor | None] = [None] * len(leaves)
        if roots:
            # In a trace, this tells each backward node which forward node it belongs to.
            setup_stacktrace_preservation_hooks([y.grad_fn for y in roots.values() if y.grad_fn])
            seeds = {name: tensors[f"grad_{name}"] for name in roots}
            for name, axis in self._padded:
                if name in roots:
                    seeds[name] = seeds[name].index_select(axis, torch.arange(roots[name].shape[axis]))
            found = torch.autograd.grad(
                [*roots.values()], [*leaves.values()], [*seeds.values()], allow_unused=True
            )
        shares = {
            name: torch.zeros_like(x) if share is None else share.to_dense()
            for (name, x), share in zip(leaves.items(), found, strict=True)
        }
        return {f"grad_{name}": shares[first] for name, first in self._leaf_names.items()}


def _originals(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    return dict(
        [*module.named_parameters(remove_duplicate=False), *module.named_buffers(remove_duplicate=False)]
    )
