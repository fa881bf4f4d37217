"""A decoder in the style of Llama, as an ONNX file with external data."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper


@dataclass(frozen=True)
class Sizes:
    """Llama-7B's, by default."""

    layers: int = 32
    width: int = 4096
    heads: int = 32
    hidden: int = 11008
    words: int = 32000
    tokens: int = 128


def save_decoder(path: Path, sizes: Sizes) -> int:
    """Gives the bytes of its f16 weights. They are zeros in a sparse file, which takes no disk."""
    writer = _Writer(sizes, path.with_suffix(".data").name)
    x = writer.node("Gather", writer.weight("embedding", sizes.words, sizes.width), "ids")
    for layer in range(sizes.layers):
        x = writer.node("Add", x, writer.attention(writer.norm(x, f"{layer}.norm1"), layer))
        x = writer.node("Add", x, writer.feed_forward(writer.norm(x, f"{layer}.norm2"), layer))
    logits = writer.linear(writer.norm(x, "norm"), "head", sizes.width, sizes.words)
    graph = helper.make_graph(
        writer.nodes,
        path.stem,
        [helper.make_tensor_value_info("ids", TensorProto.INT32, (1, sizes.tokens))],
        [helper.make_tensor_value_info(logits, TensorProto.FLOAT16, (1, sizes.tokens, sizes.words))],
        writer.tensors,
    )
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 23)], ir_version=11), path)
    with path.with_suffix(".data").open("wb") as file:
        file.truncate(writer.end)
    return writer.end


class _Writer:
    def __init__(self, sizes: Sizes, location: str) -> None:
        self.sizes, self.location, self.end = sizes, location, 0
        self.nodes: list[onnx.NodeProto] = []
        depth = sizes.width // sizes.heads
        angles = np.outer(np.arange(sizes.tokens), 10000.0 ** -np.linspace(0, 1, depth // 2, endpoint=False))
        tables = {
            "cos": np.cos(np.tile(angles, 2)).astype(np.float16),
            "sin": np.sin(np.tile(angles, 2)).astype(np.float16),
            "mask": np.triu(np.full((sizes.tokens, sizes.tokens), -np.inf, np.float16), 1),
            "scale": np.array(depth**-0.5, np.float16),
            "by_head": np.array([1, sizes.tokens, sizes.heads, depth]),
            "joined": np.array([1, sizes.tokens, sizes.width]),
        }
        self.tensors = [numpy_helper.from_array(table, name) for name, table in tables.items()]

    def node(self, op: str, *inputs: str, **attributes: Any) -> str:
        name = f"{op}_{len(self.nodes)}"
        self.nodes.append(helper.make_node(op, inputs, [name], name, **attributes))
        return name

    def weight(self, name: str, *shape: int) -> str:
        tensor = TensorProto(name=name, dims=shape, data_type=TensorProto.FLOAT16)
        tensor.data_location, length = TensorProto.EXTERNAL, 2 * int(np.prod(shape))
        for key, value in {"location": self.location, "offset": self.end, "length": length}.items():
            tensor.external_data.add(key=key, value=str(value))
        self.tensors.append(tensor)
        self.end += length
        return name

    def linear(self, x: str, name: str, inputs: int, outputs: int) -> str:
        """The weight lies as PyTorch keeps it, so that packing has to transpose it."""
        return self.node("MatMul", x, self.node("Transpose", self.weight(name, outputs, inputs)))

    def norm(self, x: str, name: str) -> str:
        return self.node("RMSNormalization", x, self.weight(name, self.sizes.width))

    def rotated(self, x: str) -> str:
        low, high = f"{x}_low", f"{x}_high"
        self.nodes.append(helper.make_node("Split", [x], [low, high], f"{x}_split", axis=-1, num_outputs=2))
        turned = self.node("Concat", self.node("Neg", high), low, axis=-1)
        return self.node("Add", self.node("Mul", x, "cos"), self.node("Mul", turned, "sin"))

    def attention(self, x: str, layer: int) -> str:
        width = self.sizes.width
        heads = (self.node("Reshape", self.linear(x, f"{layer}.{n}", width, width), "by_head") for n in "qkv")
        q, k, v = (self.node("Transpose", part, perm=(0, 2, 1, 3)) for part in heads)
        keys = self.node("Transpose", self.rotated(k), perm=(0, 1, 3, 2))
        scores = self.node("Mul", self.node("MatMul", self.rotated(q), keys), "scale")
        mixed = self.node("MatMul", self.node("Softmax", self.node("Add", scores, "mask")), v)
        joined = self.node("Reshape", self.node("Transpose", mixed, perm=(0, 2, 1, 3)), "joined")
        return self.linear(joined, f"{layer}.o", width, width)

    def feed_forward(self, x: str, layer: int) -> str:
        width, hidden = self.sizes.width, self.sizes.hidden
        gate, up = (self.linear(x, f"{layer}.{name}", width, hidden) for name in ("gate", "up"))
        active = self.node("Mul", self.node("Mul", gate, self.node("Sigmoid", gate)), up)
        return self.linear(active, f"{layer}.down", hidden, width)
