"""The passes, in order."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from weakref import WeakSet

from ascforge.compiler.attribution import attribute_ops
from ascforge.compiler.fusion.fuse import fuse as fuse_plans
from ascforge.compiler.fusion.launches import share_launches
from ascforge.compiler.lowering.assemble import assemble
from ascforge.compiler.passes.attention import form_attention
from ascforge.compiler.passes.autocast import autocast
from ascforge.compiler.passes.batch_picks import batch_picks
from ascforge.compiler.passes.bf16_parts import multiply_in_parts
from ascforge.compiler.passes.decompose import decompose
from ascforge.compiler.passes.faster_forms import faster_forms
from ascforge.compiler.passes.fold_scales import fold_scales
from ascforge.compiler.passes.gathers import widen_gathers
from ascforge.compiler.passes.in_place import write_in_place
from ascforge.compiler.passes.indexed import lower_indexed
from ascforge.compiler.passes.join_products import join_products
from ascforge.compiler.passes.keep_quantised import keep_quantised
from ascforge.compiler.passes.layout import choose_layouts
from ascforge.compiler.passes.loops import prepare_loops
from ascforge.compiler.passes.outputs import separate_outputs
from ascforge.compiler.passes.pack_strips import pack_strips
from ascforge.compiler.passes.shapes import infer_shapes
from ascforge.compiler.passes.slice_writes import scatter_slice_writes
from ascforge.compiler.passes.split_products import split_products
from ascforge.compiler.passes.split_reductions import split_reductions
from ascforge.compiler.passes.sum_products import sum_products
from ascforge.compiler.passes.swapped_pairs import swap_by_shifts
from ascforge.compiler.passes.tie_weights import store_by_columns, tie_weights
from ascforge.compiler.tiling.partition import partition
from ascforge.compiler.tiling.plan import Schedule, format_programs, format_schedule, verify_schedule
from ascforge.compiler.tiling.tile_rules import check_tiles
from ascforge.compiler.variants import compile_variants
from ascforge.ir.dtypes import DType
from ascforge.ir.graph import Graph
from ascforge.ir.graph_text import format_graph
from ascforge.ir.graph_verify import verify_graph
from ascforge.ir.kernel_verify import verify_kernel
from ascforge.ir.program import LoweredProgram, Variants
from ascforge.ir.target import Target


@dataclass(frozen=True)
class Compilation:
    """A lowered program, and the stages that it went through."""

    imported: Graph
    tiled: Schedule
    fused: Schedule
    program: LoweredProgram
    ranged: tuple[Variants, tuple["Compilation", ...]] | None = None
    """With run-time sizes: the programs, and the stages of each. The fields above are for one size."""

    @property
    def variants(self) -> Variants:
        return self.ranged[0] if self.ranged else Variants.of(self.program)

    def at(self, sizes: Mapping[str, int]) -> "Compilation":
        if not self.ranged:
            return self
        variants, stages = self.ranged
        program = variants.pick(sizes)
        return replace(
            stages[variants.programs.index(program)], program=program.at(sizes), ranged=self.ranged
        )

    def text(self, stage: str, kernel: int | None = None) -> str:
        if stage == "tile":
            return format_programs(self.fused, kernel)
        if stage == "graph":
            return format_graph(self.imported, types=False)
        if stage == "shapes":
            return format_graph(self.program.model)
        return format_schedule({"tiles": self.tiled, "fused": self.fused}[stage])


def compile_graph(
    imported: Graph,
    target: Target,
    *,
    fuse: bool = True,
    amp: DType | None = None,
    state: Mapping[str, str] | None = None,
) -> Compilation:
    """With run-time sizes the result stands at their upper ends."""
    check_tiles(imported, target)
    model = graph = _checked(infer_shapes(imported))
    graph = _checked(fold_scales(graph))
    if amp is not None:
        graph = _checked(autocast(graph, amp))
    if not model.dims:
        return _lower(imported, model, graph, target, fuse, state)

    def variant(sizes: Mapping[str, int]) -> tuple[LoweredProgram, Compilation]:
        stages = _lower(imported, model.at(sizes), infer_shapes(graph.at(sizes)), target, fuse, state)
        return stages.program, stages

    compiled = compile_variants(model, variant)
    variants, stages = Variants(model, tuple(x for x, _ in compiled)), tuple(x for _, x in compiled)
    return replace(stages[-1], ranged=(variants, stages)).at(variants.upper_ends)


def _lower(
    imported: Graph, model: Graph, graph: Graph, target: Target, fuse: bool, state: Mapping[str, str] | None
) -> Compilation:
    graph = _checked(prepare_loops(graph, target))
    graph = _checked(scatter_slice_writes(graph, state or {}))
    graph = _checked(form_attention(graph, target, across_ops=fuse))
    graph = _checked(lower_indexed(graph, target))
    graph = _checked(faster_forms(graph, target))
    graph = _checked(swap_by_shifts(graph))
    graph = _checked(batch_picks(graph))
    if fuse:
        graph = _checked(sum_products(graph, target))
    graph = _checked(decompose(graph))
    graph = _checked(choose_layouts(graph))
    if fuse:
        graph = _checked(join_products(graph))
    graph = _checked(keep_quantised(graph, one_layout=bool(imported.dims)))
    graph = _checked(widen_gathers(graph, target))
    graph = _checked(multiply_in_parts(graph, target))
    graph = _checked(split_products(graph, target))
    graph = _checked(pack_strips(graph, target, one_layout=bool(imported.dims)))
    graph = _checked(split_reductions(graph, target))
    graph = _checked(tie_weights(graph))
    graph = _checked(store_by_columns(graph))
    graph = _checked(separate_outputs(graph))
    graph, overwrites = write_in_place(graph, state or {})

    tiled = replace(partition(_checked(graph), target), overwrites=overwrites)
    verify_schedule(tiled)
    fused = fuse_plans(tiled, target, across_ops=fuse)
    if fuse:
        fused = share_launches(fused, target)
    verify_schedule(fused)

    program = attribute_ops(assemble(model, fused, target))
    program = replace(program, dims=model.dims)
    largest = program.at(program.upper_ends)
    for kernel in largest.kernels:
        verify_kernel(kernel, largest.tensors, target)
    return Compilation(imported, tiled, fused, program)


_VERIFIED: WeakSet[Graph] = WeakSet()


def _checked(graph: Graph) -> Graph:
    """A pass that finds nothing to do returns its argument, which is not verified again."""
    if graph not in _VERIFIED:
        verify_graph(graph)
        _VERIFIED.add(graph)
    return graph
