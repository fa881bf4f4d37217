"""Compile models into fused AscendC kernels and check them without an NPU.

The tensor API has PyPTO's names, so `import ascforge as pypto` works.
"""

import typing as _typing

from ascforge import init
from ascforge import runtime as _runtime
from ascforge.compiler.frontend.tracer import names as _names
from ascforge.compiler.frontend.tracer.attention import attention
from ascforge.compiler.frontend.tracer.blocks import assemble, view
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
    acosh,
    add,
    asinh,
    atanh,
    cast,
    ceil,
    clip,
    cos,
    cosh,
    div,
    eq,
    erf,
    erfc,
    exp,
    exp2,
    expm1,
    floor,
    floor_div,
    fmod,
    ge,
    gelu,
    greater,
    gt,
    invert,
    isfinite,
    isnan,
    le,
    log,
    log1p,
    log2,
    log10,
    logical_and,
    logical_not,
    logical_or,
    lrelu,
    lt,
    maximum,
    minimum,
    mish,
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
    sinh,
    softplus,
    sqrt,
    sub,
    tan,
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
from ascforge.compiler.frontend.tracer.reductions import (
    amax,
    amin,
    argmax,
    argmin,
    cumprod,
    cumsum,
    layer_norm,
    log_softmax,
    mean,
    prod,
    rms_norm,
    softmax,
    topk,
    var,
)
from ascforge.compiler.frontend.tracer.reductions import sum_ as sum
from ascforge.compiler.frontend.tracer.scalar import SymbolicScalar
from ascforge.compiler.frontend.tracer.scatters import scatter_update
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
from ascforge.driver import jit as _jit
from ascforge.driver.compile import compile
from ascforge.driver.jit import grad, jit, value_and_grad
from ascforge.driver.program import Program
from ascforge.ir.errors import AscforgeError, KernelError

DT_FP32 = DataType.DT_FP32
DT_FP16 = DataType.DT_FP16
DT_BF16 = DataType.DT_BF16
DT_INT64 = DataType.DT_INT64
DT_INT32 = DataType.DT_INT32
DT_INT16 = DataType.DT_INT16
DT_INT8 = DataType.DT_INT8
DT_UINT32 = DataType.DT_UINT32
DT_UINT16 = DataType.DT_UINT16
DT_UINT8 = DataType.DT_UINT8
DT_BOOL = DataType.DT_BOOL
DYN = DYNAMIC
tensor = Tensor
element = Element
symbolic_scalar = SymbolicScalar
frontend = _names.Namespace("frontend", jit=jit, function=_jit.inline, dynamic=_jit.dynamic)
experimental = _names.Namespace("experimental", **_names.EXPERIMENTAL)
# `runtime` is also the name of our own package, so PyPTO's calls are added to that.
vars(_runtime).update(
    dict.fromkeys(("_device_init", "_device_fini", "_device_synchronize"), _jit.without_device),
    _device_run_once_data_from_host=_jit.run_last_function,
    RunMode=RunMode,
    set_verify_golden_data=_names.lookup("set_verify_golden_data", ()),
)

__all__ = [
    "DT_BF16",
    "DT_BOOL",
    "DT_FP16",
    "DT_FP32",
    "DT_INT8",
    "DT_INT16",
    "DT_INT32",
    "DT_INT64",
    "DT_UINT8",
    "DT_UINT16",
    "DT_UINT32",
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
    "acosh",
    "add",
    "amax",
    "amin",
    "arange",
    "argmax",
    "argmin",
    "asinh",
    "assemble",
    "atanh",
    "attention",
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
    "cosh",
    "cumprod",
    "cumsum",
    "div",
    "element",
    "eq",
    "erf",
    "erfc",
    "exp",
    "exp2",
    "expand_clone",
    "experimental",
    "expm1",
    "floor",
    "floor_div",
    "fmod",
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
    "greater",
    "gt",
    "index_select",
    "init",
    "invert",
    "is_loop_begin",
    "is_loop_end",
    "isfinite",
    "isnan",
    "jit",
    "layer_norm",
    "le",
    "log",
    "log1p",
    "log2",
    "log10",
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
    "mish",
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
    "prod",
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
    "sinh",
    "softmax",
    "softplus",
    "sqrt",
    "squeeze",
    "stop_gradient",
    "sub",
    "sum",
    "symbolic_scalar",
    "tan",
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
