"""What the rest of the compiler needs from the plan of one kernel."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass

from ascforge.ir.dtypes import Shape, TensorType
from ascforge.ir.graph import Graph, Node
from ascforge.ir.kernel import Section
from ascforge.ir.program import GlobalTensor, Refusal
from ascforge.ir.target import Target


class PlanError(Exception):
    """These nodes cannot be one kernel in this way. The message is the reason that `inspect` shows."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Plan(ABC):
    nodes: tuple[Node, ...]
    """What it computes, operands first. A view may stand in several plans."""
    reads: tuple[Node, ...]
    writes: tuple[Node, ...]
    """The values that it takes from and leaves in global memory, each as a dense tensor."""
    space: Shape
    tile: Shape
    cores: int
    estimate_us: float
    """A quick estimate, for choosing what to try. The pipeline model times the lowered kernel."""
    notes: tuple[str, ...] = ()
    depth: int = 2
    """The slots of each buffer that a vector core copies in a loop."""
    uncached: frozenset[Node] = frozenset()
    """What it reads past L2."""

    @property
    def rings(self) -> Mapping[Node, TensorType]:
        """Values that pass through global memory only piece by piece, with the buffer for each."""
        return {}

    @property
    @abstractmethod
    def layout(self) -> Hashable:
        """Equal for variants that lower alike."""

    @abstractmethod
    def variants(self, target: Target, ub_bytes: int) -> Sequence["Plan"]:
        """The same work in tiles that should fit `ub_bytes`, the likeliest to be fastest first."""

    @abstractmethod
    def lower(self, tensors: Mapping[Node, GlobalTensor], target: Target) -> tuple[Section, ...]:
        """Its instructions, with slots, addresses and flags. Raises PlanError if they do not fit."""


@dataclass(frozen=True, eq=False)
class Schedule:
    """A graph cut into kernels, in launch order."""

    graph: Graph
    plans: tuple[Plan, ...]
    refusals: tuple[Refusal, ...] = ()
