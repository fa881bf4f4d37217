"""Planners for the ops whose addresses or order depend on the data. Each op is a kernel of its own."""

from collections.abc import Sequence

from ascforge.compiler.tiling.indexed.scan import ScanWork
from ascforge.compiler.tiling.indexed.scatter import ScatterWork, SegmentWork
from ascforge.compiler.tiling.indexed.slabs import SlabGatherWork, SlabScatterWork
from ascforge.compiler.tiling.indexed.sort import MergeWork, SortWork
from ascforge.compiler.tiling.indexed.suppress import SuppressWork
from ascforge.compiler.tiling.indexed.work import IndexedWork
from ascforge.ir.graph import Node

_PLANNERS: dict[str, type[IndexedWork]] = {
    op: work
    for work in (
        ScatterWork,
        SortWork,
        MergeWork,
        ScanWork,
        SegmentWork,
        SlabGatherWork,
        SlabScatterWork,
        SuppressWork,
    )
    for op in work.ops
}


def indexed_work(nodes: Sequence[Node]) -> IndexedWork:
    """`nodes` are the views that the op reads through, and then the op."""
    return _PLANNERS[nodes[-1].op](nodes[-1], nodes)
