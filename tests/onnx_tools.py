"""Small ONNX models, and ways to run them."""

import numpy as np
import onnx
from onnx import helper, numpy_helper

from ascforge.compiler.frontend.onnx import declared_inputs, import_onnx
from ascforge.ir.graph_verify import verify_graph
from ascforge.runtime.reference import run_graph


def parse(graph, opset=18):
    """A model from ONNX's text format. Functions may follow the graph."""
    return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : {opset}, "local" : 1]> {graph}')


def one_node(op_type, *operands, opset=18, outputs=1, fixed=(), domain="", **attrs):
    """A model and its inputs. None leaves an operand out; lists and positions in `fixed` are constants."""
    names = ["" if x is None else f"x{i}" for i, x in enumerate(operands)]
    feed, weights = {}, []
    for i, x in enumerate(operands):
        if isinstance(x, list) or i in fixed:
            weights.append(numpy_helper.from_array(np.asarray(x), names[i]))
        elif x is not None:
            feed[names[i]] = np.asarray(x)
    results = [f"y{i}" for i in range(outputs)]
    graph = helper.make_graph(
        [helper.make_node(op_type, names, results, name="it", domain=domain, **attrs)],
        "one",
        [
            helper.make_tensor_value_info(n, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for n, x in feed.items()
        ],
        [onnx.ValueInfoProto(name=name) for name in results],
        weights,
    )
    opsets = [helper.make_opsetid(*entry) for entry in {domain: 1, "": opset}.items()]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10), feed


def run_imported(model, feed):
    """The outputs of the imported graph, in order, from the graph reference."""
    graph = import_onnx(model, shapes={name: x.shape for name, x in feed.items()})
    verify_graph(graph)
    return list(run_graph(graph, feed).values())


def stored_case(folder):
    """The inputs by name and the expected outputs of a folder in the layout of ONNX's tests."""

    def read(kind):
        paths = sorted((folder / "test_data_set_0").glob(f"{kind}_*.pb"), key=lambda p: (len(p.name), p.name))
        return [numpy_helper.to_array(onnx.load_tensor(path)) for path in paths]

    return dict(zip(declared_inputs(folder / "model.onnx"), read("input"), strict=True)), read("output")


def assert_outputs(actual, expected, rtol=0.0, atol=0.0):
    assert [(x.dtype, x.shape) for x in actual] == [(x.dtype, x.shape) for x in expected]
    for got, wanted in zip(actual, expected, strict=True):
        if got.dtype.kind in "biu":
            np.testing.assert_array_equal(got, wanted)
        else:
            np.testing.assert_allclose(
                got.astype(np.float64), wanted.astype(np.float64), rtol=rtol, atol=atol
            )
