"""A whole compiled model: global tensors, and kernels in launch order."""

import enum
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

from ascforge.ir.constants import Constant
from ascforge.ir.dtypes import TensorType
from ascforge.ir.graph import Graph, Origin
from ascforge.ir.kernel import Kernel
from ascforge.ir.kernel_identity import code_key
from ascforge.ir.sizes import Dim, bind, upper, upper_ends
from ascforge.ir.target import Target

GM_ALIGNMENT = 512


class Role(enum.Enum):
    INPUT = "input"
    OUTPUT = "output"
    WEIGHT = "weight"
    WORKSPACE = "workspace"


@dataclass(frozen=True, eq=False)
class GlobalTensor:
    """A dense row-major tensor in global memory."""

    name: str
    """A distinct identifier from `Names`, to be printed with a suffix."""
    label: str
    """The model's own name, which may be any text."""
    type: TensorType
    role: Role
    offset: int = 0
    """Bytes into the packed weights or the workspace. Workspace tensors that are never live
    together share bytes. Each input and output is an allocation of its own."""
    data: Constant | None = None
    """A weight's value, which `np.asarray` reads."""
    within: str | None = None
    """For a state output: the input in whose memory it lives. Kernels know only that name."""

    def at(self, sizes: Mapping[str, int]) -> "GlobalTensor":
        type = bind(self.type, sizes)
        return self if type is self.type else replace(self, type=type)

    @property
    def home(self) -> str:
        """The name under which kernels write it."""
        return self.within or self.name


@dataclass(frozen=True)
class Refusal:
    """Why two neighbouring ops do not share a kernel."""

    producer: Origin
    consumer: Origin
    reason: str
    kernels: tuple[int, int]
    """Their places in launch order. An op may span several kernels, and these are the two that meet."""


def is_served(
    sizes: Mapping[str, int], dims: Mapping[str, Dim], measure: Iterable[str], most: int | None
) -> bool:
    """By a variant with these fields of a `LoweredProgram`, which a manifest records too."""
    within = all(x.low <= sizes[name] <= x.high for name, x in dims.items())
    return within and (most is None or math.prod(sizes[name] for name in measure) <= most)


@dataclass(frozen=True, eq=False)
class LoweredProgram:
    target: Target
    model: Graph
    """The graph before any rewrite that is meant to keep its values."""
    tensors: Mapping[str, GlobalTensor]
    """Inputs and outputs stand in the model's order. A kernel writes every output that has elements."""
    kernels: tuple[Kernel, ...]
    """The launches, in order. Each has a kernel under its own names, though its code may be another's."""
    refusals: tuple[Refusal, ...] = ()
    dims: Mapping[str, Dim] = field(default_factory=dict)
    """The range of each run-time size that it serves."""
    bound: "tuple[LoweredProgram, Mapping[str, int]] | None" = None
    """If `at` made it: from which program, and for which sizes."""
    measure: tuple[str, ...] = ()
    most: int | None = None
    """It is meant for the sizes whose product, over the dims in `measure`, is at most this."""

    def serves(self, sizes: Mapping[str, int]) -> bool:
        return is_served(sizes, self.dims, self.measure, self.most)

    def at(self, sizes: Mapping[str, int]) -> "LoweredProgram":
        """The fixed program for these sizes."""
        if not self.dims:
            return self
        tensors = {name: x.at(sizes) for name, x in self.tensors.items()}
        kernels = tuple(kernel.at(sizes) for kernel in self.kernels)
        model = self.model.at(sizes)
        return replace(self, model=model, tensors=tensors, kernels=kernels, dims={}, bound=(self, sizes))

    @property
    def emitted(self) -> "LoweredProgram":
        """The program whose source runs, with its sizes as arguments."""
        return self.bound[0] if self.bound else self

    @cached_property
    def size_arguments(self) -> Mapping[str, tuple[int, ...]]:
        """By launch, what its function takes after the pointers."""
        sizes = self.bound[1] if self.bound else {}
        return {k.name: tuple(sizes[size.name] for size in k.sizes) for k in self.emitted.kernels}

    @property
    def upper_ends(self) -> dict[str, int]:
        return upper_ends(self.dims)

    @cached_property
    def functions(self) -> Mapping[str, str]:
        """By launch, the function that it calls. Launches of equal code call that of the first."""
        if self.bound:
            return self.emitted.functions
        first: dict[object, str] = {}
        functions = {}
        for kernel in self.kernels:
            sizes = tuple(self.tensors[name].type.nbytes for name in kernel.params)
            functions[kernel.name] = first.setdefault((code_key(kernel), sizes), kernel.name)
        return functions

    @cached_property
    def sources(self) -> Mapping[str, list[Kernel]]:
        """Each kernel file of a build folder, with the launches that share it."""
        sources: dict[str, list[Kernel]] = {}
        for kernel in self.kernels:
            sources.setdefault(self.source(kernel), []).append(kernel)
        return sources

    def source(self, kernel: Kernel) -> str:
        return f"kernels/{self.functions[kernel.name]}.cpp"

    def with_role(self, role: Role) -> list[GlobalTensor]:
        return [tensor for tensor in self.tensors.values() if tensor.role is role]

    @cached_property
    def state(self) -> Mapping[str, GlobalTensor]:
        """By the name of each input that kernels write, the output that it becomes."""
        return {tensor.within: tensor for tensor in self.tensors.values() if tensor.within}

    def arena_bytes(self, role: Role) -> int:
        """The size of the packed weights or of the workspace."""
        return max((tensor.offset + upper(tensor.type.nbytes) for tensor in self.with_role(role)), default=0)


@dataclass(frozen=True, eq=False)
class Variants:
    """A model's programs. The first that serves a size runs it. Their weights lie in one arena."""

    model: Graph
    programs: tuple[LoweredProgram, ...]

    @staticmethod
    def of(program: LoweredProgram) -> "Variants":
        return Variants(program.model, (program,))

    @property
    def dims(self) -> Mapping[str, Dim]:
        return self.model.dims

    @property
    def upper_ends(self) -> dict[str, int]:
        return upper_ends(self.dims)

    def pick(self, sizes: Mapping[str, int]) -> LoweredProgram:
        return next(program for program in self.programs if program.serves(sizes))

    def at(self, sizes: Mapping[str, int]) -> LoweredProgram:
        return self.pick(sizes).at(sizes)

    def arena_bytes(self, role: Role) -> int:
        return max(program.arena_bytes(role) for program in self.programs)
