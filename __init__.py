"""Compile models into fused AscendC kernels and check them without an NPU.

The tensor API has PyPTO's names, so `import ascforge as pypto` works.
"""

import typing as _typing

from ascforge import _jit
from ascforge._compile import compile
from ascforge._jit import grad, jit, value_and_grad
from ascforge._program import Program
from ascforge.compiler.frontend.tracer import init
from ascforge.compiler.frontend.tracer import names as _names
from ascforge.compiler.frontend.tracer.blocks import assemble, scatter_update, view
from ascforge.compiler.frontend.tracer.dtypes import (
    DYNAMIC,
    STATIC,
    CastMode,
    DataType,
    Element,
    PrecisionType,
    ReLuType,
    RunMode,
    SaturationMode,
    TileOpFormat,
    TopKAlgo,
)
from ascforge.compiler.frontend.tracer.elementwise import abs_ as abs
from ascforge.compiler.frontend.tracer.elementwise import (
    add,
    cast,
    ceil,
    clip,
    cos,
    div,
    eq,
    erf,
    exp,
    floor,
    floor_div,
    ge,
    gelu,
    gt,
    invert,
    isnan,
    le,
    log,
    logical_and,
    logical_not,
    logical_or,
    lrelu,
    lt,
    maximum,
    minimum,
    mul,
    ne,
    neg,
    prelu,
    reciprocal,
    relu,
    remainder,
    rsqrt,
    sigmoid,
    sign,
    silu,
    sin,
    sqrt,
    sub,
    tanh,
    trunc,
    where,
)
from ascforge.compiler.frontend.tracer.elementwise import pow_ as pow
from ascforge.compiler.frontend.tracer.elementwise import round_ as round
from ascforge.compiler.frontend.tracer.function import function, get_last_function
from ascforge.compiler.frontend.tracer.linear import avg_pool, conv, conv_transpose, matmul, max_pool
from ascforge.compiler.frontend.tracer.loops import (
    ceildiv,
    cond,
    is_loop_begin,
    is_loop_end,
    loop,
    loop_unroll,
)
from ascforge.compiler.frontend.tracer.loops import max_ as max
from ascforge.compiler.frontend.tracer.loops import min_ as min
from ascforge.compiler.frontend.tracer.options import (
    autocast,
    get_cube_tile_shapes,
    get_vec_tile_shapes,
    options,
    set_cube_tile_shapes,
    set_pass_options,
    set_semantic_label,
    set_vec_tile_shapes,
)
from ascforge.compiler.frontend.tracer.options import set_operation_options as _set_operation_options
from ascforge.compiler.frontend.tracer.reductions import (
    amax,
    amin,
    argmax,
    argmin,
    layer_norm,
    log_softmax,
    mean,
    rms_norm,
    softmax,
    topk,
    var,
)
from ascforge.compiler.frontend.tracer.reductions import sum_ as sum
from ascforge.compiler.frontend.tracer.scalar import SymbolicScalar
from ascforge.compiler.frontend.tracer.tensor import Tensor
from ascforge.compiler.frontend.tracer.training import param, stop_gradient
from ascforge.compiler.frontend.tracer.views import (
    arange,
    clone,
    concat,
    expand_clone,
    from_torch,
    full,
    gather,
    index_select,
    ones,
    pad,
    permute,
    reshape,
    squeeze,
    transpose,
    unsqueeze,
    zeros,
)
from ascforge.ir.errors import AscforgeError, KernelError

DT_FP32 = DataType.DT_FP32
DT_FP16 = DataType.DT_FP16
DT_BF16 = DataType.DT_BF16
DT_INT64 = DataType.DT_INT64
DT_INT32 = DataType.DT_INT32
DT_INT8 = DataType.DT_INT8
DT_UINT8 = DataType.DT_UINT8
DT_BOOL = DataType.DT_BOOL
DYN = DYNAMIC
tensor = Tensor
element = Element
symbolic_scalar = SymbolicScalar
frontend = _names.Namespace("frontend", jit=jit, function=_jit.inline, dynamic=_jit.dynamic)
experimental = _names.Namespace("experimental", set_operation_options=_set_operation_options)

__all__ = [
    "DT_BF16",
    "DT_BOOL",
    "DT_FP16",
    "DT_FP32",
    "DT_INT8",
    "DT_INT32",
    "DT_INT64",
    "DT_UINT8",
    "DYN",
    "DYNAMIC",
    "STATIC",
    "AscforgeError",
    "CastMode",
    "DataType",
    "Element",
    "KernelError",
    "PrecisionType",
    "Program",
    "ReLuType",
    "RunMode",
    "SaturationMode",
    "SymbolicScalar",
    "Tensor",
    "TileOpFormat",
    "TopKAlgo",
    "abs",
    "add",
    "amax",
    "amin",
    "arange",
    "argmax",
    "argmin",
    "assemble",
    "autocast",
    "avg_pool",
    "cast",
    "ceil",
    "ceildiv",
    "clip",
    "clone",
    "compile",
    "concat",
    "cond",
    "conv",
    "conv_transpose",
    "cos",
    "div",
    "element",
    "eq",
    "erf",
    "exp",
    "expand_clone",
    "experimental",
    "floor",
    "floor_div",
    "from_torch",
    "frontend",
    "full",
    "function",
    "gather",
    "ge",
    "gelu",
    "get_cube_tile_shapes",
    "get_last_function",
    "get_vec_tile_shapes",
    "grad",
    "gt",
    "index_select",
    "init",
    "invert",
    "is_loop_begin",
    "is_loop_end",
    "isnan",
    "jit",
    "layer_norm",
    "le",
    "log",
    "log_softmax",
    "logical_and",
    "logical_not",
    "logical_or",
    "loop",
    "loop_unroll",
    "lrelu",
    "lt",
    "matmul",
    "max",
    "max_pool",
    "maximum",
    "mean",
    "min",
    "minimum",
    "mul",
    "ne",
    "neg",
    "ones",
    "options",
    "pad",
    "param",
    "permute",
    "pow",
    "prelu",
    "reciprocal",
    "relu",
    "remainder",
    "reshape",
    "rms_norm",
    "round",
    "rsqrt",
    "scatter_update",
    "set_cube_tile_shapes",
    "set_pass_options",
    "set_semantic_label",
    "set_vec_tile_shapes",
    "sigmoid",
    "sign",
    "silu",
    "sin",
    "softmax",
    "sqrt",
    "squeeze",
    "stop_gradient",
    "sub",
    "sum",
    "symbolic_scalar",
    "tanh",
    "tensor",
    "topk",
    "transpose",
    "trunc",
    "unsqueeze",
    "value_and_grad",
    "var",
    "view",
    "where",
    "zeros",
]


def __getattr__(name: str) -> _typing.Callable[..., _typing.Any]:
    """Serves each further elementwise op of the registry, and refuses other names by name."""
    found: _typing.Callable[..., _typing.Any] = _names.lookup(name, __all__)
    return found
