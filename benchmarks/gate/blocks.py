"""Blocks of real networks, small, with random weights, and with sizes that leave tails."""

import logging
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
from onnxruntime import quantization

from ascforge.ir.dtypes import Array, Shape

_TYPES = {"float": np.float32, "float16": np.float16, "double": np.float64}


@dataclass(frozen=True)
class Block:
    inputs: str
    """In ONNX's text form, as the body is, with `T` for the float type."""
    body: str
    weights: dict[str, Shape | float | list[int]]
    """A shape is filled at random, around 1 if the name starts with g. A list is a constant of integers."""

    def model(self, name: str, dtype: str = "float") -> onnx.ModelProto:
        """Its weights are exact in f16, so that every type computes the same function."""
        text = f"{name} ({self.inputs}) => (y) {{ {self.body} }}".replace("T[", f"{dtype}[")
        text = text.replace("to=T", f"to={onnx.helper.np_dtype_to_tensor_dtype(np.dtype(_TYPES[dtype]))}")
        model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : 21]> {text}')
        rng = np.random.default_rng(0)
        for key, spec in self.weights.items():
            array = (
                np.array(spec) if isinstance(spec, list) else _weight(key, spec, rng).astype(_TYPES[dtype])
            )
            model.graph.initializer.append(onnx.numpy_helper.from_array(array, key))
        return onnx.shape_inference.infer_shapes(model)


def _weight(name: str, spec: Shape | float, rng: np.random.Generator) -> Array:
    if isinstance(spec, float):
        return np.array(spec, np.float16)
    values = rng.standard_normal(spec)
    if name.startswith("g"):
        return (1 + values / 5).astype(np.float16)
    fan_in = spec[0] if len(spec) == 2 else np.prod(spec[1:]) if len(spec) == 4 else 9
    return (values / np.sqrt(fan_in)).astype(np.float16)


def draw(model: onnx.ModelProto, seed: int, scale: float = 1.0) -> dict[str, Array]:
    """Inputs that owe nothing to those of `diff`."""
    rng, inputs = np.random.default_rng([seed, 99]), {}
    for info in model.graph.input:
        tensor = info.type.tensor_type
        shape = [axis.dim_value for axis in tensor.shape.dim]
        dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)
        floats = (rng.standard_normal(shape) * scale).astype(np.float16)
        values = floats if dtype.kind == "f" else rng.integers(4 if dtype.kind == "b" else 50, size=shape)
        inputs[info.name] = values.astype(dtype)
    return inputs


def quantised(model: onnx.ModelProto) -> onnx.ModelProto:
    """In QDQ form, by onnxruntime's own tool."""
    batches = iter([draw(model, seed) for seed in range(4)])

    class Calibration(quantization.CalibrationDataReader):
        def get_next(self) -> dict[str, Array] | None:
            return next(batches, None)

    logging.disable(logging.WARNING)  # it advises a step that these models do not need
    with tempfile.TemporaryDirectory() as folder:
        onnx.save(model, source := Path(folder, "float.onnx"))
        quantization.quantize_static(source, Path(folder, "qdq.onnx"), Calibration(), per_channel=True)
        return onnx.load(Path(folder, "qdq.onnx"))


_ATTENTION = """
    q0 = MatMul(n, wq)  k0 = MatMul(n, wk)  k1 = Add(k0, bk)  v0 = MatMul(n, wv)
    q1 = Reshape(q0, heads)  k2 = Reshape(k1, heads)  v1 = Reshape(v0, heads)
    q = Transpose<perm=[1,0,2]>(q1)  k = Transpose<perm=[1,2,0]>(k2)  v = Transpose<perm=[1,0,2]>(v1)
    s0 = MatMul(q, k)  s1 = Mul(s0, scale)  s = Where(keep, s1, low)  p = Softmax(s)  a0 = MatMul(p, v)
    a1 = Transpose<perm=[1,0,2]>(a0)  a2 = Reshape(a1, rows)  a = MatMul(a2, wo)"""
_SQUARE = (48, 48)

BLOCKS = {
    "residual_layer_norm": Block(
        "T[53,200] x, T[53,200] r",
        "t = Add(x, r)  y = LayerNormalization<epsilon=1e-5>(t, g, b)",
        {"g": (200,), "b": (200,)},
    ),
    "rms_norm_swiglu": Block(
        "T[21,72] x",
        """f = Cast<to=1>(x)  q = Mul(f, f)  m = ReduceMean(q, last)  eps = Constant<value_float=1e-6>()
        e = Add(m, eps)  r = Sqrt(e)  d = Div(f, r)  c = Cast<to=T>(d)  n = Mul(c, g)
        u = MatMul(n, w1)  v = MatMul(n, w2)  s = Sigmoid(u)  a = Mul(u, s)  h = Mul(a, v)
        y = MatMul(h, w3)""",
        {"last": [-1], "g": (72,), "w1": (72, 104), "w2": (72, 104), "w3": (104, 72)},
    ),
    "masked_softmax": Block(
        "T[3,37,75] x, bool[75] keep",
        "s = Mul(x, scale)  m = Where(keep, s, low)  y = Softmax(m)",
        {"scale": 0.6, "low": -3e4},
    ),
    "attention": Block(
        "T[27,48] x, bool[27] keep",
        f"n = LayerNormalization(x, g, b) {_ATTENTION}  y = Add(a, x)",
        dict.fromkeys(("wq", "wk", "wv", "wo"), _SQUARE)
        | {"g": (48,), "b": (48,), "bk": (48,), "scale": 0.25, "low": -3e4}
        | {"heads": [27, 3, 16], "rows": [27, 48]},
    ),
    "gelu_mlp": Block(
        "T[35,56] x",
        """u = Gemm(x, w1, b1)  h = Gelu(u)  v = Gemm(h, w2, b2)  t = Add(v, x)
        y = LayerNormalization(t, g, b)""",
        {"w1": (56, 88), "b1": (88,), "w2": (88, 56), "b2": (56,), "g": (56,), "b": (56,)},
    ),
    "rotary": Block(
        "T[3,45,40] x, T[45,20] angle",
        """a, b = Split<axis=-1, num_outputs=2>(x)  c = Cos(angle)  s = Sin(angle)
        ac = Mul(a, c)  bs = Mul(b, s)  bc = Mul(b, c)  as = Mul(a, s)  l = Sub(ac, bs)  r = Add(bc, as)
        y = Concat<axis=-1>(l, r)""",
        {},
    ),
    "embedding_log_softmax": Block(
        "int64[43] ids, T[43,40] x",
        "e = Gather(table, ids)  t = Add(e, x)  h = Tanh(t)  l = MatMul(h, w)  y = LogSoftmax(l)",
        {"table": (50, 40), "w": (40, 50)},
    ),
    "conv_prelu_pool": Block(
        "T[2,5,13,11] x",
        """c = Conv<pads=[1,1,1,1]>(x, w)  n = BatchNormalization(c, g, b, m, gv)  p = PRelu(n, slope)
        y = MaxPool<kernel_shape=[2,2], strides=[2,2]>(p)""",
        {"w": (20, 5, 3, 3), "slope": (20, 1, 1)} | dict.fromkeys(("g", "b", "m", "gv"), (20,)),
    ),
    "instance_norm_silu": Block(
        "T[2,12,9,13] x",
        "n = InstanceNormalization(x, g, b)  s = Sigmoid(n)  y = Mul(n, s)",
        {"g": (12,), "b": (12,)},
    ),
    "inverted_residual": Block(
        "T[1,8,11,11] x",
        """e = Conv(x, w1, b1)  r = Relu(e)  d = Conv<group=24, pads=[1,1,1,1]>(r, w2, b2)  h = HardSwish(d)
        p = Conv(h, w3)  y = Add(p, x)""",
        {"w1": (24, 8, 1, 1), "b1": (24,), "w2": (24, 1, 3, 3), "b2": (24,), "w3": (8, 24, 1, 1)},
    ),
    "classifier": Block(
        "T[2,3,20,20] x",
        """c1 = Conv<pads=[1,1,1,1]>(x, w1, b1)  r1 = Relu(c1)  c2 = Conv<pads=[1,1,1,1]>(r1, w2, b2)
        r2 = Relu(c2)  t = Add(r1, r2)  p = AveragePool<kernel_shape=[2,2], strides=[2,2]>(t)
        c3 = Conv(p, w3)  r3 = Relu(c3)  m = GlobalAveragePool(r3)  f = Flatten(m)  y = Gemm(f, w4, b4)""",
        {"w1": (16, 3, 3, 3), "b1": (16,), "w2": (16, 16, 3, 3), "b2": (16,), "w3": (24, 16, 3, 3)}
        | {"w4": (24, 10), "b4": (10,)},
    ),
}
