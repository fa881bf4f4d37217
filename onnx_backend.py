"""ONNX's standard backend interface. Models run as generated kernels, in the tile runtime.

from ascforge import onnx_backend
outputs = onnx_backend.prepare(model, target="a2").run([x])
"""

from collections.abc import Hashable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx.backend import base

from ascforge.compiler.frontend.onnx import (
    NotConstantError,
    check_importable,
    declared_inputs,
    import_onnx,
    load_model,
)
from ascforge.driver.inputs import as_arrays
from ascforge.driver.program import Program, compile_traced
from ascforge.ir.dtypes import Array
from ascforge.ir.errors import AscforgeError
from ascforge.ir.target import find_target

__all__ = ["Backend", "BackendRep", "prepare", "run_model", "run_node", "supports_device"]

_PROGRAMS_KEPT = 8


class BackendRep(base.BackendRep):
    """A prepared model. It is compiled when it first meets each set of input shapes."""

    def __init__(self, model: onnx.ModelProto, target: str) -> None:
        if not isinstance(model, onnx.ModelProto | Path):
            raise AscforgeError(f"the model is a {type(model).__name__}; pass what onnx.load gives")
        find_target(target)  # refused here rather than at the first run
        self._model = load_model(model)
        self._target = target
        self._inputs = list(declared_inputs(self._model))
        self._shape_inputs: set[str] = set()
        self._programs: dict[Hashable, Program] = {}

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """`inputs` is a list in the model's order, a dict by name, or one array."""
        arrays = self._by_name(inputs)
        program = self._program(arrays)
        results = program.run({name: arrays[name] for name in self._inputs if name not in self._shape_inputs})
        names = [output.name for output in self._model.proto.graph.output]
        return tuple.__new__(base.namedtupledict("Outputs", names), (results[name] for name in names))

    def _by_name(self, inputs: Any) -> dict[str, Array]:
        if not isinstance(inputs, Mapping):
            values = inputs if isinstance(inputs, list | tuple) else [inputs]
            if len(values) != len(self._inputs):
                raise AscforgeError(f"{len(values)} input(s) were given; pass {self._inputs}, in that order")
            inputs = dict(zip(self._inputs, values, strict=True))
        if set(inputs) != set(self._inputs):
            raise AscforgeError(f"inputs {list(inputs)} were given; pass {self._inputs}")
        return as_arrays({name: inputs[name] for name in self._inputs}, "inputs")

    def _program(self, arrays: Mapping[str, Array]) -> Program:
        """An input is fixed at compile time only when the importer finds that a shape depends on it."""
        shapes = {name: array.shape for name, array in arrays.items()}
        while True:
            constants = {name: arrays[name] for name in sorted(self._shape_inputs)}
            key = (tuple(shapes.values()), tuple((n, x.dtype, x.tobytes()) for n, x in constants.items()))
            if key in self._programs:
                return self._programs[key]
            try:
                graph = import_onnx(self._model, shapes=shapes, constants=constants)
            except NotConstantError as error:
                if self._shape_inputs.issuperset(error.inputs):
                    raise
                self._shape_inputs.update(error.inputs)
                continue
            if len(self._programs) == _PROGRAMS_KEPT:
                del self._programs[next(iter(self._programs))]
            self._programs[key] = compile_traced(graph, self._target)


class Backend(base.Backend):
    @classmethod
    def is_compatible(
        cls, model: onnx.ModelProto, device: str = "CPU", *, target: str = "a2", **kwargs: Any
    ) -> bool:
        """False if the model would be refused whatever its inputs are."""
        try:
            check_importable(cls.prepare(model, device, target=target)._model)
        except AscforgeError:
            return False
        return True

    @classmethod
    def prepare(
        cls, model: onnx.ModelProto, device: str = "CPU", *, target: str = "a2", **kwargs: Any
    ) -> BackendRep:
        """Other keywords are ignored, because ONNX's test runner passes its tolerances here."""
        if not cls.supports_device(device):
            raise AscforgeError(f"device {device!r} is not supported; kernels are simulated on 'CPU'")
        return BackendRep(model, target)

    @classmethod
    def run_node(
        cls,
        node: onnx.NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: Sequence[tuple[np.dtype[Any], tuple[int, ...]]] | None = None,
        **kwargs: Any,
    ) -> tuple[Any, ...]:
        """`inputs` has an array for each input that the node names. `opset_version` picks the opset."""
        names = [name for name in node.input if name]
        if len(inputs) != len(names):
            raise AscforgeError(f"{len(inputs)} input(s) were given; pass {names}, in that order")
        arrays = as_arrays(dict(zip(names, inputs, strict=True)), "inputs")
        declared = [
            onnx.helper.make_tensor_value_info(name, onnx.helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in arrays.items()
        ]
        results = [onnx.ValueInfoProto(name=name) for name in node.output if name]
        opset = onnx.helper.make_opsetid("", kwargs.pop("opset_version", onnx.defs.onnx_opset_version()))
        graph = onnx.helper.make_graph([node], node.op_type, declared, results)
        return cls.prepare(onnx.helper.make_model(graph, opset_imports=[opset]), device, **kwargs).run(arrays)

    @classmethod
    def supports_device(cls, device: str) -> bool:
        return device.partition(":")[0] == "CPU"


prepare = Backend.prepare
run_model = Backend.run_model
run_node = Backend.run_node
supports_device = Backend.supports_device
