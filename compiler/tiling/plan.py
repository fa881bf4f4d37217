"""What the rest of the compiler needs from the plan of one kernel."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass

from ascforge.ir.dtypes import Shape, TensorType
from ascforge.ir.graph import Graph, Node
from ascforge.ir.kernel import Section
from ascforge.ir.program import GlobalTensor, Refusal, Role
from ascforge.ir.target import Target


class PlanError(Exception):
    """These nodes cannot be one kernel in this way. The message is the reason that `inspect` shows."""


@dataclass(frozen=True, eq=False)
class Plan(ABC):
    nodes: tuple[Node, ...]
    """What it computes, operands first. A view may stand in several plans."""
    reads: tuple[Node, ...]
    writes: tuple[Node, ...]
    """The values that it takes from and leaves in global memory, each as a dense tensor."""
    space: Shape
    tile: Shape
    cores: int
    notes: tuple[str, ...]

    @property
    def rings(self) -> Mapping[Node, TensorType]:
        """Values that pass through global memory only piece by piece, with the buffer for each."""
        return {}

    def settle(self, target: Target) -> "Plan":
        """Its final tile, held against the allocator. Raises PlanError if none fits."""
        return self

    @abstractmethod
    def lower(self, tensors: Mapping[Node, GlobalTensor], target: Target) -> tuple[Section, ...]:
        """Its instructions, with slots, addresses and flags. `tensors` covers its rings too."""


def placeholders(plan: Plan) -> dict[Node, GlobalTensor]:
    """Stand-ins for a plan's tensors, to lower it before the program has named them."""
    types = {node: node.type for node in (*plan.reads, *plan.writes)} | dict(plan.rings)
    return {
        node: GlobalTensor(f"t{number}", "", type, Role.WORKSPACE)
        for number, (node, type) in enumerate(types.items())
    }


@dataclass(frozen=True, eq=False)
class Schedule:
    """A graph cut into kernels, in launch order."""

    graph: Graph
    plans: tuple[Plan, ...]
    refusals: tuple[Refusal, ...] = ()
