"""The plan of a kernel that runs one product on the cube cores."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from ascforge.compiler.cube.ranking import rank_blockings
from ascforge.compiler.lowering.cube.stage import TileWriter, global_window
from ascforge.compiler.lowering.writer import SectionWriter
from ascforge.compiler.tiling.blocking import Blocking
from ascforge.compiler.tiling.plan import Plan
from ascforge.compiler.tiling.product import Product, describe
from ascforge.compiler.tiling.strided import view_chain
from ascforge.ir.expr import CORE, Var
from ascforge.ir.graph import Graph, Node
from ascforge.ir.kernel import Let, Section
from ascforge.ir.program import GlobalTensor
from ascforge.ir.target import Target, Unit


@dataclass(frozen=True, eq=False, kw_only=True)
class CubePlan(Plan):
    product: Product
    blocking: Blocking

    @property
    def layout(self) -> Blocking:
        return self.blocking

    def variants(self, target: Target, ub_bytes: int) -> list["CubePlan"]:
        ranked = rank_blockings(self.product, target)
        return [replace(self, **_describe(self.product, blocking, time, target)) for time, blocking in ranked]

    def lower(self, tensors: Mapping[Node, GlobalTensor], target: Target) -> tuple[Section, ...]:
        node, writer = self.product.node, SectionWriter(Unit.CUBE, self.cores)
        tiles = TileWriter(writer, self.product, self.blocking, tensors, target)
        result, pitch = global_window(tensors[node]), node.shape[-1]
        tiles.preload()
        with writer.loop("step", writer.share(self.blocking.tiles(self.product))) as step:
            number = Var(writer.names.fresh("tile"))
            writer.emit(Let(number, CORE + step * self.cores))
            tile = tiles.locate(number)
            tiles.compute(tile, step)
            tiles.store(tile, result[tile.rows.start * pitch + tile.columns.start], pitch)
        return (tiles.finish(),)


def plan_cube(graph: Graph, node: Node, target: Target) -> CubePlan:
    """Plans a `cube_matmul` or `cube_conv` together with the views that lead to its operands."""
    product = describe(node)
    time, blocking = rank_blockings(product, target)[0]
    chains = [view_chain(operand) for operand in node.inputs]
    pixels = product.images * product.height * product.width
    return CubePlan(
        nodes=(*dict.fromkeys(view for chain in chains for view in chain[1:]), node),
        reads=tuple(dict.fromkeys(chain[0] for chain in chains)),
        writes=(node,),
        space=(pixels, node.shape[-1], product.depth(product.channels)),
        product=product,
        **_describe(product, blocking, time, target),
    )


def _describe(product: Product, blocking: Blocking, time: float, target: Target) -> dict[str, Any]:
    """The fields of a plan that follow from its blocking."""
    return {
        "tile": blocking.shape(product),
        "cores": min(blocking.tiles(product), target.cube_cores),
        "estimate_us": time,
        "blocking": blocking,
    }
