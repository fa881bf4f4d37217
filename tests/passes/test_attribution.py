"""A kernel lists the ops that it computes, and no edge is shown that the model lacks."""

from collections import Counter

import networkx as nx
import numpy as np
import onnx
from onnx_tools import parse

import ascforge as af


def test_two_convolutions_that_share_their_padding():
    model = parse("""m (float[1,16,6,6] x) => (a2, b2) {
        p = Conv(x, w) r = Relu(p)
        a = Conv<group=16, strides=[2,2], pads=[0,0,1,1]>(r, da) a2 = Conv(a, w)
        b = Conv<group=16, strides=[2,2], pads=[0,0,1,1]>(r, db) b2 = Conv(b, w) }""")
    for name, shape in {"w": (16, 16, 1, 1), "da": (16, 1, 3, 3), "db": (16, 1, 3, 3)}.items():
        weight = np.random.default_rng(len(model.graph.initializer)).random(shape, np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(weight, name))
    program = af.compile(model, fuse=False)
    listed = Counter(op for kernel in program.kernels for op in kernel.ops)
    assert (listed["Conv"], listed["Relu"]) == (5, 1)
    chores = [o for kernel in program._lowered.kernels for o in kernel.origins if o.serves]
    assert any(chore.op.endswith(" for Conv") and "'b'" in chore.where for chore in chores)
    assert_edges_are_the_models(program._lowered)


def test_face_landmark_lists_each_op_once(shared, face_landmark):
    path, program = shared / "models" / "face_landmark.onnx", face_landmark
    wanted = Counter(node.op_type for node in onnx.load(path).graph.node)
    listed = Counter(op for kernel in program.kernels for op in kernel.ops)
    assert all(listed[op] == wanted[op] for op in ("Conv", "PRelu", "Add", "MaxPool"))
    for kernel in program.kernels:
        assert all(f"// {op} (" in kernel.source for op in kernel.ops if op == "Pad for Conv")
    assert_edges_are_the_models(program._lowered)


def assert_edges_are_the_models(program):
    flow = nx.DiGraph([(a.origin, b.origin) for a, b in program.model.dag.edges])
    assert program.refusals
    for refusal in program.refusals:
        assert nx.has_path(flow, *(end.serves or end for end in (refusal.producer, refusal.consumer)))
