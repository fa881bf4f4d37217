"""Selects the calls for the stages in `ir.tile.indexed`. Later passes add slots, addresses and flags."""

from collections.abc import Callable
from typing import Any

from ascforge.compiler.lowering.indexed.builder import BoxBuilder
from ascforge.compiler.lowering.indexed.scan import select_scan
from ascforge.compiler.lowering.indexed.scatter import select_scatter, select_segment_fold
from ascforge.compiler.lowering.indexed.slabs import select_slab_gather, select_slab_scatter
from ascforge.compiler.lowering.indexed.sort import select_merge, select_sort
from ascforge.compiler.lowering.indexed.suppress import select_suppress
from ascforge.ir.tile.indexed import (
    IndexedStage,
    IndexedStore,
    Merge,
    Scan,
    SegmentFold,
    SlabGather,
    SlabScatter,
    Sort,
    Suppress,
)

SELECTORS: dict[type[IndexedStage], Callable[[BoxBuilder, Any], None]] = {
    IndexedStore: select_scatter,
    SlabScatter: select_slab_scatter,
    SegmentFold: select_segment_fold,
    Sort: select_sort,
    Merge: select_merge,
    Scan: select_scan,
    SlabGather: select_slab_gather,
    Suppress: select_suppress,
}
