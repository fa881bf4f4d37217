"""What the rest of the compiler needs from the plan of one kernel."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass

from ascforge.ir.dtypes import Shape
from ascforge.ir.graph import Graph, Node
from ascforge.ir.kernel import Section
from ascforge.ir.program import GlobalTensor, Refusal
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

    @abstractmethod
    def lower(self, tensors: Mapping[Node, GlobalTensor], target: Target) -> tuple[Section, ...]:
        """Its instructions, with slots, addresses and flags. `tensors` covers `reads` and `writes`."""


@dataclass(frozen=True, eq=False)
class Schedule:
    """A graph cut into kernels, in launch order."""

    graph: Graph
    plans: tuple[Plan, ...]
    refusals: tuple[Refusal, ...] = ()
