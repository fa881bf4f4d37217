"""Plans and schedules, with their printer and their verifier."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from ascforge.ir import ops
from ascforge.ir.dtypes import Shape, format_shape
from ascforge.ir.errors import VerifyError
from ascforge.ir.graph import Graph, Node
from ascforge.ir.graph_text import format_node, number_nodes
from ascforge.ir.program import Refusal
from ascforge.ir.target import Target, Unit
from ascforge.ir.tile.dot import Blocking
from ascforge.ir.tile.map import Map, Tile
from ascforge.ir.tile.program import TileProgram
from ascforge.ir.tile.text import format_tile_program
from ascforge.ir.tile.verify import verify_tile_program

LAUNCH_WORTH_US = 2
"""Saving a launch may cost this much. Modelled times leave out the host's work for one."""


class PlanError(Exception):
    """These nodes cannot be one kernel in this way. The message is the reason that `inspect` shows."""


@dataclass(frozen=True)
class Tiling:
    """Every choice about a kernel. It names no node, so it suits all kernels that do the same work."""

    cores: int
    """The most that the grid is dealt to."""
    tiles: tuple[Tile, ...] = ()
    blockings: tuple[Blocking, ...] = ()
    """The pieces of each map and of each dot, in order."""
    block: Shape = ()
    """What one point of the grid covers, where that is more than one piece."""
    panel: int = 0
    """The strips of a product's columns that are finished, for all rows, before the next. 0 is all."""
    depth: int = 2
    """The slots of each buffer that a vector core copies in a loop."""
    joined: int = 1
    """The keys that attention copies to L1 as one row."""
    landing_slots: int = 0
    """On 950, the slots in UB for a product's result. With 0 it goes through global memory."""


class Work(ABC):
    """What one kernel computes, before it is cut up."""

    @property
    @abstractmethod
    def space(self) -> Shape:
        """The iteration space that reports show."""

    @property
    def names(self) -> Mapping[Node, str]:
        """For the blocks that are no value of the graph."""
        return {}

    @abstractmethod
    def tile(self, tiling: Tiling) -> Shape:
        """A tile's extent along each axis of the space."""

    @abstractmethod
    def program(self, tiling: Tiling) -> TileProgram: ...

    @abstractmethod
    def rank(self, target: Target, ub_bytes: int, *, thorough: bool) -> Sequence[tuple[float, Tiling]]:
        """Tilings that should fit `ub_bytes`, with their estimated times, the fastest first.

        Raises PlanError if there is none.
        """


@dataclass(frozen=True, eq=False)
class Plan:
    nodes: tuple[Node, ...]
    """What it computes, operands first. A view may stand in several plans."""
    reads: tuple[Node, ...]
    writes: tuple[Node, ...]
    """The values that it takes from and leaves in global memory, each as a dense tensor."""
    work: Work
    tiling: Tiling
    estimate_us: float
    """A quick estimate, for choosing what to try. The time model times the lowered kernel."""
    names: Mapping[Node, str] = field(default_factory=dict)
    uncached: frozenset[Node] = frozenset()
    """What it reads past L2."""
    most_points: int | None = None
    """Only for timing a sample: the grid ends after this many."""
    pattern: "Plan | None" = None
    """An earlier plan for the same work on other tensors. Asking it saves building this one's program."""

    @staticmethod
    def first(
        nodes: Sequence[Node], writes: Sequence[Node], work: Work, names: Mapping[Node, str], target: Target
    ) -> "Plan":
        """With the likeliest tiling, whose UB use is only estimated."""
        time, tiling = work.rank(target, target.ub_bytes, thorough=False)[0]
        bases = (ops.base_of(node) for node in writes if ops.overwrites(node))
        reads = tuple(dict.fromkeys((*work.program(tiling).reads, *bases)))
        return Plan(tuple(nodes), reads, tuple(writes), work, tiling, time, names)

    @cached_property
    def program(self) -> TileProgram:
        whole = self.work.program(self.tiling)
        return (
            replace(whole, grid=replace(whole.grid, points=self.most_points)) if self.most_points else whole
        )

    @property
    def units(self) -> tuple[Unit, ...]:
        return (self.pattern or self).program.units

    def variants(self, target: Target, ub_bytes: int) -> list["Plan"]:
        ranked = self.work.rank(target, ub_bytes, thorough=True)
        return [replace(self, tiling=tiling, estimate_us=time) for time, tiling in ranked]

    def tiled(self, **choices: Any) -> "Plan":
        return replace(self, tiling=replace(self.tiling, **choices))

    @property
    def tile(self) -> Shape:
        return self.work.tile(self.tiling)

    @property
    def notes(self) -> tuple[str, ...]:
        """Why a tile that the user set was not kept."""
        stage, *others = self.program.stages
        if others or not isinstance(stage, Map):
            return ()
        requested, tile = stage.nest.requested, stage.tile
        asked = tuple(requested[axis] for axis in sorted(requested))
        given = tuple(map(tile.size, sorted(requested)))
        if asked == given:
            return ()
        if sum(size > 1 for size in asked) > 2:
            why = "a vector tile spans two axes"
        elif any(size > 1 and axis not in (tile.rows, tile.columns) for axis, size in requested.items()):
            why = "its copies or its buffers do not let a tile span both axes"
        else:
            why = "its inputs, outputs, temporaries and double buffers must fit UB together"
            why += ", in at most 255 rows"
        wanted, pieces = format_shape(asked), format_shape(given)
        return (f"the requested tile {wanted} is processed in pieces of {pieces}: {why}",)

    @cached_property
    def signature(self) -> Hashable:
        """Equal for plans that do the same work on other tensors, as a network's repeated layers do."""
        outline, numbers = outline_of(self.nodes)
        return outline, tuple(map(numbers.get, (*self.reads, *self.writes))), self.tiling


def outline_of(nodes: Iterable[Node]) -> tuple[Hashable, dict[Node, int]]:
    """What these nodes do, whatever they do it to, and the numbers that it gives them and their operands."""
    numbers: dict[Node, int] = {}
    parts: list[Hashable] = []
    for node in nodes:
        for operand in node.inputs:
            if operand not in numbers:
                numbers[operand] = len(numbers)
                parts.append((operand.type, bool(operand.inputs), repr(operand.splat)))
        numbers[node] = len(numbers)
        parts.append((node.outline, *(numbers[operand] for operand in node.inputs)))
    return tuple(parts), numbers


@dataclass(frozen=True, eq=False)
class Schedule:
    """A graph cut into kernels, in launch order."""

    graph: Graph
    plans: tuple[Plan, ...]
    refusals: tuple[Refusal, ...] = ()
    overwrites: Mapping[Node, Node] = field(default_factory=dict)
    """For each result that takes over the memory of an earlier value, that value."""
    shared: frozenset[Plan] = frozenset()
    """The plans that run in the launch of the one before them."""

    def owner(self, node: Node) -> Node:
        """The value that had this one's memory before all others."""
        return self.owner(self.overwrites[node]) if node in self.overwrites else node

    @cached_property
    def launches(self) -> list[list[Plan]]:
        launches: list[list[Plan]] = []
        for plan in self.plans:
            launches.append([*launches.pop(), plan] if plan in self.shared else [plan])
        return launches


def format_schedule(schedule: Schedule) -> str:
    """Each plan's tiles, then its ops."""
    numbers = number_nodes(schedule.graph)
    lines = []
    for plan in schedule.plans:
        count = plan.program.grid.cores
        tiles = f"{format_shape(plan.work.space)} in tiles of {format_shape(plan.tile)}"
        lines.append(f"plan {_ends(plan, numbers)}: {tiles} on {count} core{'s' * (count != 1)}")
        lines += ["  in the launch of the plan before it"] * (plan in schedule.shared)
        lines += [f"  {format_node(node, numbers)}" for node in plan.nodes]
        lines += [f"  note: {note}" for note in plan.notes]
    return "\n".join(lines)


def format_programs(schedule: Schedule, kernel: int | None = None) -> str:
    numbers = number_nodes(schedule.graph)
    return "\n\n".join(
        f"kernel {number}{', continued' * (plan in schedule.shared)} {_ends(plan, numbers)}\n"
        + format_tile_program(plan.program, numbers)
        for number, launch in enumerate(schedule.launches)
        if kernel in (None, number)
        for plan in launch
    )


def _ends(plan: Plan, numbers: Mapping[Node, str]) -> str:
    reads, writes = (", ".join(numbers[node] for node in nodes) for nodes in (plan.reads, plan.writes))
    return f"({reads}) -> ({writes})"


def verify_schedule(schedule: Schedule) -> None:
    ready = {node for node in schedule.graph.nodes if not node.inputs}
    for number, plan in enumerate(schedule.plans):
        if not ready.issuperset(plan.reads):
            raise VerifyError(f"plan {number} reads a value that no earlier plan writes, or one overwrites")
        if not ready.isdisjoint(plan.writes):
            raise VerifyError(f"plan {number} writes a value that is already there")
        if not set(plan.nodes).issuperset(plan.writes):
            raise VerifyError(f"plan {number} writes a value that it does not compute")
        if plan.pattern is None or plan.pattern.tiling != plan.tiling:
            verify_tile_program(plan.program)
        ready.difference_update(map(schedule.overwrites.get, plan.writes))
        ready.update(plan.writes)
    for name, node in schedule.graph.outputs.items():
        if node not in ready:
            raise VerifyError(f"no plan writes output {name!r}")
