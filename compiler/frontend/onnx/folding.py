"""Folds what the graph IR cannot: constants of other types, and results whose shape depends on data."""

import math
import warnings

import numpy as np
import onnx

from ascforge.compiler.frontend.arrange import MAX_TABLE
from ascforge.compiler.frontend.onnx.call import Call, Item
from ascforge.compiler.frontend.onnx.functions import type_proto
from ascforge.ir.dtypes import Array
from ascforge.ir.errors import AscforgeError
from ascforge.ir.folding import as_float64, same_nans
from ascforge.ir.value import Value

_CHEAPER_FOLDED = frozenset(("Acos", "Asin", "Atan", "Compress", "NonZero", "TopK", "Unique"))
"""Their converters take many steps, and only types that kernels hold."""

_ARITHMETIC = frozenset(
    """Abs Add Ceil Clip Concat Cos CumSum Div Equal Exp Expand Flatten Floor Gather Greater GreaterOrEqual
    Less LessOrEqual Log MatMul Max Min Mod Mul Neg Pow Reciprocal ReduceMax ReduceMean ReduceMin ReduceProd
    ReduceSum Reshape Round Sign Sin Slice Split Sqrt Squeeze Sub Sum Tanh Tile Transpose Trilu Unsqueeze
    Where BitShift BitwiseAnd BitwiseOr BitwiseXor""".split()  # noqa: SIM905
)
_MAX_SETTING_ELEMENTS = 64


def is_known(tensor: Item | None) -> bool:
    return not isinstance(tensor, Value) or tensor.is_constant


def needs_folding(call: Call) -> bool:
    other_types = any(isinstance(tensor, np.ndarray) for tensor in call.inputs)
    foldable = call.node.op_type in _CHEAPER_FOLDED or (other_types and call.node.op_type in _ARITHMETIC)
    return foldable and all(map(is_known, call.inputs))


def fold(call: Call) -> list[Array]:
    """Evaluates one node on constants, with onnx's own implementation.

    As in the builder, floats are computed in float64 and rounded once, which hides the CPU's last bit.
    """
    from onnx.reference import ReferenceEvaluator  # slow to import and seldom needed

    arrays = {name: call.known(index) for index, name in enumerate(call.node.input) if name}
    try:
        size = _result_size(call, arrays)
        if size > MAX_TABLE:
            raise ValueError(f"the result has {size:,} elements, over the limit of {MAX_TABLE:,}")
        with warnings.catch_warnings(action="ignore"):
            wide = {name: as_float64(array) for name, array in arrays.items()}
            results = ReferenceEvaluator(_as_graph(call.node), opsets={"": call.opset}).run(None, wide)
    except Exception as error:  # the evaluator raises whatever NumPy does
        reason = str(error).partition("\n")[0]
        raise AscforgeError(f"its constant operands cannot be folded ({reason}); check them") from None
    like = next((x.dtype for x in arrays.values() if "float" in x.dtype.name), np.dtype(np.float64))
    with np.errstate(over="ignore"):
        return [same_nans(x.astype(like)) if x.dtype == np.float64 else x for x in map(np.asarray, results)]


def _as_graph(node: onnx.NodeProto) -> onnx.GraphProto:
    """Given a bare node, the evaluator would ignore the opset."""
    inputs, outputs = ([onnx.ValueInfoProto(name=n) for n in names] for names in (node.input, node.output))
    return onnx.GraphProto(node=[node], input=inputs, output=outputs)


def _result_size(call: Call, arrays: dict[str, Array]) -> int:
    types = {name: type_proto(array) for name, array in arrays.items()}
    settings = {
        name: onnx.numpy_helper.from_array(array)
        for name, array in arrays.items()
        if array.size <= _MAX_SETTING_ELEMENTS
    }
    results = onnx.shape_inference.infer_node_outputs(call.schema, call.node, types, settings)
    return sum(math.prod(dim.dim_value for dim in type.tensor_type.shape.dim) for type in results.values())
