"""Parameters and gradients."""

from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any

from ascforge.compiler.frontend.tracer.access import read
from ascforge.compiler.frontend.tracer.dtypes import as_dtype, leaves, map_tree
from ascforge.compiler.frontend.tracer.fans import FanAxes
from ascforge.compiler.frontend.tracer.initializers import Initializer, constant
from ascforge.compiler.frontend.tracer.operation import TensorLike, apply, as_tensor, method, operation
from ascforge.compiler.frontend.tracer.parameters import Parameter
from ascforge.compiler.frontend.tracer.scalar import as_ints
from ascforge.compiler.frontend.tracer.state import current, user_call
from ascforge.compiler.frontend.tracer.tensor import Tensor
from ascforge.compiler.passes.autodiff import backward
from ascforge.ir.dtypes import DType, TensorType
from ascforge.ir.errors import AscforgeError
from ascforge.ir.graph import Node
from ascforge.ir.limits import check_size
from ascforge.ir.value import Value


@operation
def param(
    name: str,
    shape: Sequence[int],
    init: Initializer | float | None = None,
    *,
    dtype: Any = DType.F32,
    fan_axes: FanAxes | None = None,
) -> Tensor:
    """A weight, loaded by its name or else drawn from the seed.

    Without `init` the name chooses the initialiser. Without `fan_axes` the op that uses the weight does.
    """
    if not isinstance(name, str) or not name:
        raise AscforgeError(f"the name is {name!r}; pass a name, then a shape")
    if not isinstance(init, Initializer | int | float | None):
        raise AscforgeError(f"{init!r} is not an initialiser; pass a number, or one such as init.he()")
    type = TensorType(as_dtype(dtype), as_ints(shape, "shape"))
    check_size(type, f"parameter {name!r}")
    parameter = Parameter(name, constant(init) if isinstance(init, int | float) else init, fan_axes)
    with user_call("param") as origin:
        return Tensor._of(Node("param", (), type, origin, {"parameter": parameter}))


@method
def stop_gradient(input: TensorLike) -> Tensor:
    """The same values, through which no gradient flows."""
    return apply(lambda x: x.op("stop_gradient"), as_tensor(input), tiled=False)


def with_gradient(
    function: Callable[..., Any], argnums: int | Sequence[int], has_aux: bool
) -> Callable[..., Any]:
    """A function to trace that returns what `function` does, and its gradient for `argnums`."""
    with user_call("grad"):
        if not callable(function):
            raise AscforgeError(f"{function!r} is not a function; pass one that returns one float")
        numbers = as_ints(argnums, "argnums")

    @wraps(function, updated=())
    def value_and_grad(*args: Any, **kwargs: Any) -> Any:
        marked = list(args)
        with user_call("grad"):
            if any(not -len(args) <= number < len(args) for number in numbers):
                raise AscforgeError(
                    f"argnums is {argnums} but there are {len(args)} positional arguments; name one of them"
                )
            sources = {number % len(args): map_tree(_mark, args[number]) for number in numbers}
        for number, nodes in sources.items():
            marked[number] = map_tree(lambda _, node: Tensor._of(node), nodes)
        trace = current()
        outer, trace.differentiating = trace.differentiating, True  # which would unroll a nest again
        try:
            result = function(*marked, **kwargs)
        finally:
            trace.differentiating = outer
        with user_call("grad"):
            if has_aux and not (isinstance(result, tuple | list) and len(result) == 2):
                raise AscforgeError("has_aux is set but the function returns no pair; return (loss, aux)")
            found = _gradients(result[0] if has_aux else result, leaves(sources))
            gradients = [
                map_tree(lambda _, node: Tensor._of(found[node]), sources[n % len(args)]) for n in numbers
            ]
        return result, tuple(gradients) if isinstance(argnums, Sequence) else gradients[0]

    return value_and_grad


def _mark(name: str, argument: Any) -> Node:
    """A node of its own, so that other uses of the same tensor do not count towards this gradient."""
    value = read(current().builder, as_tensor(argument))
    if not value.dtype.is_float:
        raise AscforgeError(f"{value.type} has no gradient; pass floats, or leave it out of argnums")
    return Node("copy", (value.node,), value.type, value.node.origin)


def _gradients(loss: Any, sources: list[Node]) -> dict[Node, Node]:
    builder = current().builder
    if not isinstance(loss, Tensor) or not loss.dtype.is_float or loss._contents.type.size != 1:
        found = loss._contents.type if isinstance(loss, Tensor) else f"a Python {type(loss).__name__}"
        raise AscforgeError(f"the function returns {found}; return one float tensor, such as a sum or a mean")
    with user_call("grad") as origin, builder.at(origin):
        value = read(builder, loss)
        gradients = backward(
            [value], [value.full(1, value.shape)], [Value(builder, node) for node in sources]
        )
    return {node: gradient.node for node, gradient in zip(sources, gradients, strict=True)}
