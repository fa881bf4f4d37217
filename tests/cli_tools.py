"""Runs the command line in this process, and makes small models for it."""

import json

import numpy as np
import onnx
from click.testing import CliRunner
from onnx import helper, numpy_helper

from ascforge.cli import main


def cli(*words, status=0):
    result = CliRunner().invoke(main, [str(word) for word in words], catch_exceptions=False)
    assert status is None or result.exit_code == status, result.output
    return result


def cli_json(*words, status=0):
    return json.loads(cli(*words, "--json", status=status).stdout)


def refused(*words):
    """The message of a command that must refuse its input."""
    result = cli(*words, status=2)
    assert result.stdout == "" and "Traceback" not in result.stderr
    return result.stderr


def save_model(path, nodes, inputs, outputs, weights=None):
    """`inputs` maps names to f32 shapes or to (ONNX type, shape)."""
    typed = {k: v if isinstance(v, tuple) else (onnx.TensorProto.FLOAT, v) for k, v in inputs.items()}
    graph = helper.make_graph(
        nodes,
        "test",
        [helper.make_tensor_value_info(name, *type) for name, type in typed.items()],
        [onnx.ValueInfoProto(name=name) for name in outputs],
        [numpy_helper.from_array(np.asarray(value), name) for name, value in (weights or {}).items()],
    )
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=9), path)
    return path


SLOPE = np.array([[0.25], [-0.5], [2.0]], np.float32)


def save_block(path, x="x", y="y", last="Add", slope=SLOPE):
    """y = prelu(x, slope) + x, for x of [N, 3, 8]."""
    nodes = [
        helper.make_node("PRelu", [x, "slope"], ["p"], name="act"),
        helper.make_node(last, ["p", x], [y], name="join"),
    ]
    return save_model(path, nodes, {x: ["N", 3, 8]}, [y], {"slope": slope})


def block(x, slope=SLOPE):
    return np.where(x >= 0, x, slope * x) + x


def sample(batch=2):
    return np.random.default_rng(0).standard_normal((batch, 3, 8), np.float32)


def contents(folder):
    return {
        p.relative_to(folder).as_posix(): p.read_bytes() for p in sorted(folder.rglob("*")) if p.is_file()
    }
