"""Where each buffer of a section is used, and by which pipes."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby

from ascforge.compiler.lowering.writer import Needs
from ascforge.ir.isa.base import Instruction
from ascforge.ir.kernel import Block, If, Loop, Section, Statement
from ascforge.ir.target import Memory, Pipe

Path = tuple[int, ...]
"""A statement's position in each enclosing block, outermost first. Paths sort in program order."""
_Access = tuple[Path, Pipe, bool]


@dataclass(frozen=True)
class Phase:
    """A stretch of the home block in which one pipe has the buffer."""

    pipe: Pipe
    first: int
    last: int
    writes: bool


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


def find_uses(section: Section, needs: Needs | None = None) -> dict[str, Use]:
    """The scalar pipe counts as the vector pipe, whose turn it borrows."""
    needs = needs or Needs()
    accesses: dict[str, list[_Access]] = {}
    loops = set()
    for path, statement in with_paths(section.body):
        if isinstance(statement, Loop):
            loops.add(path)
        elif isinstance(statement, Instruction):
            pipe = Pipe.V if statement.pipe is Pipe.S else statement.pipe
            for windows, writes in ((statement.reads, False), (statement.writes, True)):
                for window in windows:
                    if window.memory is not Memory.GM or window.name in needs.scratch:
                        accesses.setdefault(window.name, []).append((path, pipe, writes))
    for name in needs.carried & accesses.keys():
        accesses[name] = [((0,), Pipe.V, True), *accesses[name], ((len(section.body) - 1,), Pipe.V, False)]
    return {name: _summarise(found, loops) for name, found in accesses.items()}


def _summarise(accesses: list[_Access], loops: set[Path]) -> Use:
    home, last_block = accesses[0][0][:-1], accesses[-1][0][:-1]
    while last_block[: len(home)] != home:
        home = home[:-1]
    phases = []
    for pipe, run in groupby(accesses, lambda access: access[1]):
        paths, _, writes = zip(*run, strict=True)
        phases.append(Phase(pipe, paths[0][len(home)], paths[-1][len(home)], any(writes)))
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
