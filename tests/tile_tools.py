"""Builds tile programs by hand, and runs them."""

from ascforge.compiler.lowering.channels import ring_types
from ascforge.compiler.lowering.program import lower_program
from ascforge.driver.backends import launch_all
from ascforge.ir.affine import Affine
from ascforge.ir.dtypes import DType, TensorType
from ascforge.ir.graph import Graph, Node, Origin
from ascforge.ir.kernel import Kernel
from ascforge.ir.kernel_verify import verify_kernel
from ascforge.ir.program import GlobalTensor, LoweredProgram, Role
from ascforge.ir.target import find_target
from ascforge.ir.tile.nest import Apply, Load, Nest, Store
from ascforge.ir.tile.verify import verify_tile_program
from ascforge.runtime.launch import collect_outputs

ORIGIN = Origin("test", "test.py:1")
ROW, COLUMN = 0, 1


def tensor(name, *shape, dtype=DType.F32):
    return Node("input", (), TensorType(dtype, shape), ORIGIN, {"name": name})


def by_rows(node):
    return Affine.of(0, {ROW: node.shape[1], COLUMN: 1})


def load(node):
    return Load(node, (), by_rows(node))


def apply(op, *operands):
    return Apply(Node(op, (), operands[0].node.type, ORIGIN), operands)


def nest(shape, stores):
    """`stores` maps each two-dimensional value to its term."""
    return Nest(dict(enumerate(shape)), tuple(Store(x, term, by_rows(x)) for x, term in stores.items()), {})


def lowered(program, target):
    verify_tile_program(program)
    target = find_target(target)
    types = [(x, x.type, Role.INPUT) for x in program.reads] + [
        (x, x.type, Role.OUTPUT) for x in program.writes
    ]
    types += [(x, type, Role.WORKSPACE) for x, type in ring_types(program).items()]
    tensors, offset = {}, 0
    for node, type, role in types:
        name = node.attrs["name"]
        tensors[node] = GlobalTensor(name, name, type, role, offset)
        offset += type.nbytes * (role is Role.WORKSPACE)
    inputs, outputs = ({x.attrs["name"]: x for x in nodes} for nodes in (program.reads, program.writes))
    graph = Graph("by hand", (*program.reads, *program.writes), inputs, outputs, {})
    written = tuple(x.name for x in tensors.values() if x.role is not Role.INPUT)
    sections = lower_program(program, tensors, target, {})
    kernel = Kernel("k0", sections, tuple(inputs), written, graph, (ORIGIN,), (1,), (1,))
    result = LoweredProgram(target, graph, {x.name: x for x in tensors.values()}, (kernel,))
    verify_kernel(kernel, result.tensors, target)
    return result


def run(program, inputs, backend="sim"):
    return collect_outputs(program, launch_all(program, inputs, backend))
