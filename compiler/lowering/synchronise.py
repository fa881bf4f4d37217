"""Places flags from the dependences.

A buffer that several pipes touch is guarded by a token, which goes round those pipes with it: each
hand-over is a SetFlag after one pipe's last access and a WaitFlag before the next one's first. There
is one token for each slot and it is always in one place, so no flag can be set twice. Buffers that
travel together share a token, and so do loops that never run at the same time.
"""

from collections import Counter, defaultdict
from dataclasses import dataclass, field, replace
from itertools import groupby, pairwise

from ascforge.compiler.lowering.uses import Path, Phase, Use, find_uses, insert, map_body
from ascforge.compiler.tiling.plan import PlanError
from ascforge.ir.errors import VerifyError
from ascforge.ir.expr import Var
from ascforge.ir.isa.sync import Event, Flag, SetFlag, WaitFlag
from ascforge.ir.kernel import Block, Section, Statement, instructions
from ascforge.ir.target import Pipe


@dataclass
class _Convoy:
    """Buffers that change pipes at the same points."""

    use: Use
    slots: int
    slot: Var | None

    @property
    def route(self) -> tuple[Pipe, ...]:
        return tuple(phase.pipe for phase in self.use.phases)


@dataclass
class _Token:
    route: tuple[Pipe, ...]
    repeats: bool
    convoys: list[_Convoy] = field(default_factory=list)

    @property
    def way_back(self) -> Event | None:
        needed = self.repeats and self.route[-1] is not self.route[0]
        return Event(self.route[-1], self.route[0]) if needed else None

    @property
    def events(self) -> list[Event]:
        forward = dict.fromkeys(Event(*pair) for pair in pairwise(self.route))
        return list(forward | ({self.way_back: None} if self.way_back else {}))


def synchronise(section: Section) -> Section:
    """
    x_ub = load(...)          wait V_MTE2; x_ub = load(...); set MTE2_V
    t_ub = Exp(x_ub)    ->    wait MTE2_V; t_ub = Exp(x_ub); set V_MTE2
    """
    before: defaultdict[Path, list[Statement]] = defaultdict(list)
    after: defaultdict[Path, list[Statement]] = defaultdict(list)
    primed: list[tuple[Event, int]] = []
    ids: Counter[Event] = Counter()
    for token in _assign_tokens(_form_convoys(section)):
        slots = max(convoy.slots for convoy in token.convoys)
        base = {event: ids[event] for event in token.events}
        ids.update(dict.fromkeys(token.events, slots))
        if token.way_back:
            primed += [(token.way_back, base[token.way_back] + slot) for slot in range(slots)]
        for convoy in token.convoys:
            home, phases = convoy.use.home, convoy.use.phases
            for giver, taker in pairwise((*phases, phases[0]) if token.way_back else phases):
                event = Event(giver.pipe, taker.pipe)
                index = base[event] + (convoy.slot or 0)
                after[(*home, giver.last)].append(SetFlag(event, index))
                before[(*home, taker.first)].append(WaitFlag(event, index))
    for event, count in ids.items():
        if count > event.spare_ids:
            raise PlanError(f"it needs {count} ids of event {event}, more than a core has free")
    body = _fence_scalar_work(insert(section.body, before, after))
    return replace(section, body=(*(SetFlag(*f) for f in primed), *body, *(WaitFlag(*f) for f in primed)))


def _form_convoys(section: Section) -> list[_Convoy]:
    convoys: list[_Convoy] = []
    for name, use in find_uses(section).items():
        if not use.crosses_pipes:
            continue
        if not _in_turn(use.phases):
            raise VerifyError(f"one statement uses {name} from two pipes")
        new = _Convoy(use, section.buffers[name].slots, section.buffers[name].slot)
        for convoy in convoys:
            if (convoy.use.home, convoy.route, convoy.slot) == (use.home, new.route, new.slot):
                pairs = zip(convoy.use.phases, use.phases, strict=True)
                merged = tuple(Phase(a.pipe, min(a.first, b.first), max(a.last, b.last)) for a, b in pairs)
                if _in_turn(merged):
                    convoy.use = replace(use, phases=merged)
                    break
        else:
            convoys.append(new)
    return convoys


def _in_turn(phases: tuple[Phase, ...]) -> bool:
    return all(earlier.last < later.first for earlier, later in pairwise(phases))


def _assign_tokens(convoys: list[_Convoy]) -> list[_Token]:
    """A token that makes a single trip never comes back, so nothing else can use it."""
    tokens: list[_Token] = []
    for convoy in convoys:
        repeats = convoy.use.loop is not None
        free = (
            token
            for token in tokens
            if repeats
            and token.repeats
            and token.route == convoy.route
            and not any(convoy.use.overlaps(other.use) for other in token.convoys)
        )
        token = next(free, None)
        if token is None:
            tokens.append(token := _Token(convoy.route, repeats))
        token.convoys.append(convoy)
    return tokens


def _fence_scalar_work(block: Block) -> Block:
    """The vector pipe waits out each stretch of scalar work, so its flags order that work too."""
    result: list[Statement] = []
    for scalar, run in groupby(block, _is_scalar_work):
        if scalar:
            result += [*handshake(Pipe.V, Pipe.S), *run, *handshake(Pipe.S, Pipe.V)]
        else:
            result += [map_body(statement, _fence_scalar_work) for statement in run]
    return tuple(result)


def _is_scalar_work(statement: Statement) -> bool:
    inside = list(instructions([statement]))
    reads_buffers = any(i.pipe is Pipe.S and (i.reads or i.writes) for i in inside)
    return reads_buffers and not any(i.pipe is Pipe.V or isinstance(i, Flag) for i in inside)


def handshake(source: Pipe, destination: Pipe) -> Block:
    """`destination` waits here until `source` has done all its earlier work."""
    return SetFlag(Event(source, destination), 0), WaitFlag(Event(source, destination), 0)
