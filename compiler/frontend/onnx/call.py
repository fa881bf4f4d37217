"""One ONNX node as its converter sees it, and the registry of converters."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol, TypeVar

import numpy as np
import onnx
from onnx.defs import OpSchema

from ascforge.compiler.frontend.data_lengths import DataDependentError, DataLengths
from ascforge.compiler.frontend.free_axes import options_to_fix
from ascforge.compiler.frontend.onnx.tensors import read_tensor
from ascforge.compiler.frontend.size_arithmetic import sizes_in
from ascforge.ir.builder import Builder
from ascforge.ir.dtypes import Array, DType
from ascforge.ir.errors import AscforgeError
from ascforge.ir.graph import Node, upstream
from ascforge.ir.sizes import dims_of
from ascforge.ir.value import Value

Tensor = Value | Array
"""A bare array is a constant whose type, such as float64, no kernel holds. It can only be folded."""


@dataclass(frozen=True)
class TensorList:
    """An ONNX sequence."""

    values: tuple[Value, ...]


Item = Tensor | TensorList
"""Whatever a name in a model can stand for."""


def as_tensor(item: Item) -> Tensor:
    if isinstance(item, TensorList):
        raise AscforgeError("a sequence stands where only a tensor can; join it with ConcatFromSequence")
    return item


def as_value(builder: Builder, item: Item) -> Value:
    tensor = as_tensor(item)
    return tensor if isinstance(tensor, Value) else builder.const(tensor)


class NotConstantError(DataDependentError):
    """An operand that decides a shape depends on the data of some inputs, or else on a free axis."""

    def __init__(self, operand: str, value: Value, because: str = "") -> None:
        super().__init__("", [value])
        if self.inputs:
            names = ", ".join(map(repr, self.inputs))
            reason = f"the data of input {names}; export the model with that value as a constant"
        else:
            options = options_to_fix(dims_of([node.attrs for node in upstream([value.node])]).values())
            reason = f"the length of a free axis; fix that, as with {options}"
        subject = f"{because}, so {operand!r}" if because else repr(operand)
        self.message = f"{subject} must be known at compile time but depends on {reason}"


class RunSubgraph(Protocol):
    def __call__(self, graph: onnx.GraphProto, inputs: Sequence[Item], trips_left: int = 0) -> list[Item]:
        """Imports one of the node's subgraphs. A loop says how many trips are sure, with this one."""


@dataclass(frozen=True)
class Call:
    builder: Builder
    node: onnx.NodeProto
    schema: OpSchema
    opset: int
    inputs: Sequence[Item | None]
    model_path: Path | None
    run: RunSubgraph
    dequantized: dict[Node, tuple[Value, Value, Value | None]]
    """The codes, scale and zero point behind each result of DequantizeLinear so far."""
    lengths: DataLengths
    declared: Mapping[str, onnx.TensorShapeProto]
    """The shapes that the model states for its inputs and outputs."""

    def item(self, index: int) -> Item:
        item = self.inputs[index] if index < len(self.inputs) else None
        if item is None:
            raise AscforgeError(f"input {index} is required but left empty; export the model again")
        return item

    def tensor(self, index: int) -> Tensor:
        return as_tensor(self.item(index))

    def operand(self, index: int = 0) -> Value:
        return as_value(self.builder, self.item(index))

    def sequence(self) -> tuple[Value, ...]:
        item = self.item(0)
        if not isinstance(item, TensorList):
            raise AscforgeError("input 0 is a tensor but must be a sequence; export the model again")
        return item.values

    def has(self, index: int) -> bool:
        return index < len(self.inputs) and self.inputs[index] is not None

    def optional(self, index: int) -> Value | None:
        return self.operand(index) if self.has(index) else None

    def named(self, name: str) -> Value | None:
        """An optional operand, by the schema's name for it. The schema need not have it."""
        names = [formal.name for formal in self.schema.inputs]
        return self.optional(names.index(name)) if name in names else None

    def operands(self) -> list[Value]:
        return [self.operand(index) for index in range(len(self.inputs))]

    def as_f32(self, index: int) -> Value:
        """An operand converted to f32, which a constant of any numeric type can be."""
        tensor = self.tensor(index)
        return tensor.cast(DType.F32) if isinstance(tensor, Value) else self.builder.const(tensor, DType.F32)

    def wants(self, output: int) -> bool:
        return output < len(self.node.output) and bool(self.node.output[output])

    def attr(self, name: str, default: Any = None) -> Any:
        """The node's attribute, else this opset's default for it, else `default`."""
        attribute = next((given for given in self.node.attribute if given.name == name), None)
        if attribute is None and (formal := self.schema.attributes.get(name)):
            attribute = formal.default_value
        if attribute is None or not attribute.type:
            return default
        return self._decode(onnx.helper.get_attribute_value(attribute))

    def _decode(self, value: Any) -> Any:
        if isinstance(value, list):
            return tuple(map(self._decode, value))
        if isinstance(value, onnx.TensorProto):
            return read_tensor(value, self.model_path)
        return value.decode(errors="replace") if isinstance(value, bytes) else value

    def choice(self, name: str, *options: Any) -> Any:
        """An attribute that must be one of `options`. The first holds in opsets that lack it."""
        value = self.attr(name, options[0])
        if value not in options:
            raise AscforgeError(f"{name} {value!r} is not supported; use {', '.join(map(repr, options))}")
        return value

    def static(self, name: str) -> Array | None:
        """A setting known at compile time. Many were attributes in early opsets and became inputs later."""
        names = [formal.name for formal in self.schema.inputs]
        if name not in names:
            value = self.attr(name)
            return None if value is None else np.asarray(value)
        return self.known(names.index(name)) if self.has(names.index(name)) else None

    def known(self, index: int) -> Array:
        tensor = self.tensor(index)
        if not isinstance(tensor, Value):
            return tensor
        if tensor.constant is not None:
            return tensor.constant
        raise NotConstantError(self.schema.inputs[index].name, tensor)

    def sizes(self, index: int) -> tuple[int, ...]:
        """Whole numbers that are constants, or follow from the lengths of free axes."""
        tensor = self.tensor(index)
        found = sizes_in(tensor) if isinstance(tensor, Value) else None
        return tuple((self.known(index) if found is None else found).ravel().tolist())

    def ints(self, name: str, default: Sequence[int] | None = None) -> tuple[int, ...]:
        """A list of whole numbers, or of sizes. Without a default it is required."""
        for index, (formal, given) in enumerate(zip(self.schema.inputs, self.inputs, strict=False)):
            if formal.name == name and isinstance(given, Value) and not given.is_constant:
                return self.sizes(index)
        array = self.static(name)
        if array is None:
            if default is None:
                raise AscforgeError(f"{name!r} is required but not given; export the model again")
            return tuple(default)
        if array.size and array.dtype.kind not in "iu":
            raise AscforgeError(f"{name!r} is {array.dtype.name}; cast it to int64")
        return tuple(array.ravel().tolist())

    def axis(self, rank: int, name: str = "axis") -> int:
        axes = resolve_axes(self.ints(name), rank)
        if len(axes) != 1:
            raise AscforgeError(f"{name!r} has {len(axes)} entries; give one")
        return axes[0]


def resolve_axes(axes: Sequence[int], rank: int) -> tuple[int, ...]:
    """Negative axes count from the end."""
    resolved = tuple(axis + rank if axis < 0 else axis for axis in axes)
    if len(set(resolved)) != len(axes) or not all(0 <= axis < rank for axis in resolved):
        raise AscforgeError(
            f"axes {list(axes)} do not suit a tensor of rank {rank}; "
            f"give distinct axes from {-rank} to {rank - 1}"
        )
    return resolved


Converter = Callable[[Call], Item | Sequence[Item]]
CONVERTERS: dict[str, Converter] = {}
_C = TypeVar("_C", bound=Converter)


def converts(*op_types: str) -> Callable[[_C], _C]:
    """Registers the function as the meaning of these ops, in every supported opset.

    An op outside the standard domain goes by its `qualified_name`.
    """

    def register(converter: _C) -> _C:
        for op_type in op_types:
            if CONVERTERS.setdefault(op_type, converter) is not converter:
                raise ValueError(f"{op_type} already has a converter")
        return converter

    return register
