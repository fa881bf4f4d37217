"""Where each buffer of a section is used, and by which pipes."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from ascforge.ir.isa.base import Instruction
from ascforge.ir.kernel import Block, If, Loop, Section, Statement
from ascforge.ir.target import Memory, Pipe

Path = tuple[int, ...]
"""A statement's position in each enclosing block, outermost first. Paths sort in program order."""


@dataclass(frozen=True)
class Phase:
    """A stretch of the home block in which one pipe has the buffer."""

    pipe: Pipe
    first: int
    last: int


@dataclass(frozen=True)
class Use:
    home: Path
    """The innermost block that holds every access. No value outlives one run of it."""
    loop: Path | None
    """The innermost loop that repeats the home block."""
    phases: tuple[Phase, ...]

    @cached_property
    def crosses_pipes(self) -> bool:
        return len(self.phases) > 1

    @cached_property
    def start(self) -> Path:
        return (*self.home, self.phases[0].first)

    @cached_property
    def end(self) -> Path:
        """Just past the last access."""
        return (*self.home, self.phases[-1].last + 1)

    def overlaps(self, other: "Use") -> bool:
        return self.start < other.end and other.start < self.end


def with_paths(block: Block, prefix: Path = ()) -> Iterator[tuple[Path, Statement]]:
    for position, statement in enumerate(block):
        yield (*prefix, position), statement
        if isinstance(statement, Loop | If):
            yield from with_paths(statement.body, (*prefix, position))


def find_uses(section: Section) -> dict[str, Use]:
    """The scalar pipe counts as the vector pipe, whose turn it borrows."""
    accesses: dict[str, list[tuple[Path, Pipe]]] = {}
    loops = set()
    for path, statement in with_paths(section.body):
        if isinstance(statement, Loop):
            loops.add(path)
        elif isinstance(statement, Instruction):
            pipe = Pipe.V if statement.pipe is Pipe.S else statement.pipe
            for window in (*statement.reads, *statement.writes):
                if window.memory is not Memory.GM:
                    accesses.setdefault(window.name, []).append((path, pipe))
    return {name: _summarise(found, loops) for name, found in accesses.items()}


def _summarise(accesses: list[tuple[Path, Pipe]], loops: set[Path]) -> Use:
    home, last_block = accesses[0][0][:-1], accesses[-1][0][:-1]
    while last_block[: len(home)] != home:
        home = home[:-1]
    phases: list[Phase] = []
    for path, pipe in accesses:
        position = path[len(home)]
        if phases and phases[-1].pipe is pipe:
            phases[-1] = Phase(pipe, phases[-1].first, position)
        else:
            phases.append(Phase(pipe, position, position))
    loop = next((home[:depth] for depth in range(len(home), 0, -1) if home[:depth] in loops), None)
    return Use(home, loop, tuple(phases))


Insertions = Mapping[Path, Sequence[Statement]]


def insert(block: Block, before: Insertions, after: Insertions, prefix: Path = ()) -> Block:
    result: list[Statement] = []
    for position, statement in enumerate(block):
        path = (*prefix, position)
        if isinstance(statement, Loop | If):
            statement = replace(statement, body=insert(statement.body, before, after, path))
        result += [*before.get(path, ()), statement, *after.get(path, ())]
    return tuple(result)


def map_body(statement: Statement, change: Callable[[Block], Block]) -> Statement:
    return replace(statement, body=change(statement.body)) if isinstance(statement, Loop | If) else statement
