"""Lowers a tile program: one loop for each kind of core, with that kind's stages in it."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from itertools import groupby

from ascforge.compiler.lowering.channels import Channel, assign_channels
from ascforge.compiler.lowering.cube.stage import DotSelector, without_fixpipe_flags
from ascforge.compiler.lowering.finish import finish_section
from ascforge.compiler.lowering.indexed import SELECTORS
from ascforge.compiler.lowering.indexed.builder import BoxBuilder
from ascforge.compiler.lowering.pipelining import Pipeline, pipeline_stages
from ascforge.compiler.lowering.registers.stage import RegisterSelector
from ascforge.compiler.lowering.vector.arrange import fill_window
from ascforge.compiler.lowering.vector.stage import MapSelector, UbBlock
from ascforge.compiler.lowering.writer import SectionWriter
from ascforge.ir.dtypes import DType
from ascforge.ir.expr import CORE, Expr, less, variables
from ascforge.ir.graph import Node
from ascforge.ir.isa.base import Scalar, Window
from ascforge.ir.isa.cube import SetHF32Mode
from ascforge.ir.isa.scalar import ReadScalar
from ascforge.ir.kernel import Comment, Let, Section
from ascforge.ir.program import GlobalTensor
from ascforge.ir.target import Arch, Memory, Target, Unit
from ascforge.ir.tile.dot import CUBE_SLOTS, Dot
from ascforge.ir.tile.indexed import IndexedStage
from ascforge.ir.tile.map import Map
from ascforge.ir.tile.program import POINT, Read, Stage, TileProgram


def lower_program(
    program: TileProgram,
    tensors: Mapping[Node, GlobalTensor],
    target: Target,
    names: Mapping[Node, str],
    *,
    depth: int = 2,
    landing_slots: int = 0,
) -> tuple[Section, ...]:
    """The cube's section comes first. Raises PlanError if the buffers or the flags do not fit.

    `tensors` has the ring of each block that needs one, and `names` says what the model calls a value.
    `depth` is the slots of each buffer that a vector core copies in a loop.
    """
    pipeline = pipeline_stages(program)
    channels = assign_channels(pipeline, landing_slots)
    held = (*program.reads, *program.writes, *(block for block, way in channels.items() if not way.in_ub))
    memory = {node: Window(tensors[node].name, Memory.GM, node.dtype.stored) for node in held}
    if isinstance(program.stages[0], IndexedStage):
        return (_IndexedCores(pipeline, memory, target).section(depth),)
    sections: list[Section] = []
    if Unit.VECTOR in program.units:
        sections.append(_VectorCores(pipeline, channels, memory, target, names).section(depth))
    if Unit.CUBE in program.units:
        cube = _CubeCores(pipeline, channels, memory, target).section()
        landed = [memory[block].name for block, way in channels.items() if way.in_ub and way.flags]
        buffers = {**cube.buffers, **{name: sections[0].buffers[name] for name in landed}}
        sections.insert(0, replace(cube, buffers=buffers))
    return tuple(replace(x, cores=program.grid.started * program.team(x.unit)) for x in sections)


class _Cores:
    """What both kinds of core do: the loop, its index arithmetic, and the turns at the channels."""

    def __init__(
        self, unit: Unit, pipeline: Pipeline, channels: Mapping[Node, Channel], memory: dict[Node, Window]
    ) -> None:
        self.pipeline, self.program, self.channels, self.memory = pipeline, pipeline.program, channels, memory
        self.stages = [stage for stage in self.program.stages if stage.unit is unit]
        self.team = self.program.team(unit)
        self.writer = writer = SectionWriter(unit, self.program.grid.cores * self.team)
        lets = self._lets(self.stages)
        for var in (POINT, *([self.program.loop.index] if self.program.loop else []), *(x.var for x in lets)):
            writer.names.reserve(var.name)
        writer.emit(*(let for let in lets if isinstance(let, Let) and isinstance(let.value, int)))
        self.owner = writer.let("cube_core", CORE // self.team)
        writer.let("tiles", self.program.grid.points)  # a name for it, if it is a run-time size
        self.trips = writer.let("trips", self.program.grid.share(self.owner) * pipeline.period)

    def _lets(self, stages: Iterable[Stage]) -> list[Let | Read]:
        """Those of the program's that these stages need."""
        wanted = (x for stage in stages for x in (*stage.expressions(), self.pipeline.has_work(stage)))
        needed = variables(self.pipeline.restarts()).union(*map(variables, wanted))
        lets = []
        for statement in reversed(self.program.flat):
            if isinstance(statement, Let | Read) and statement.var.name in needed:
                needed |= variables(statement.value if isinstance(statement, Let) else statement.offset)
                lets.append(statement)
        return lets[::-1]

    def locate(self, stages: Sequence[Stage], trip: Expr) -> None:
        program, period = self.program, self.pipeline.period
        self.writer.emit(Let(POINT, program.grid.point(self.owner, trip // period)))
        if program.loop:
            self.writer.emit(Let(program.loop.index, trip % period))
        for let in self._lets(stages):
            if isinstance(let, Read):
                self.writer.emit(ReadScalar(let.var, self.memory[let.source], let.offset, let.assumed))
            elif not isinstance(let.value, int):
                self.writer.emit(let)

    def loop(self) -> None:
        writer, lags = self.writer, self.pipeline.lags
        first = lags[self.stages[0]]
        last = lags[self.stages[-1]] - first
        with writer.loop("step", self.trips + last, self.pipeline.most_trips + last) as step:
            for lag, run in groupby(self.stages, lambda stage: lags[stage] - first):
                started = less(lag - 1, step) if lag else 1
                with writer.when(started * (less(step, self.trips + lag) if lag < last else 1)):
                    stages = list(run)
                    self.locate(stages, step - lag)
                    for stage in stages:
                        with writer.when(self.pipeline.is_due(stage)):
                            self.run(stage, step - lag)

    def run(self, stage: Stage, trip: Expr) -> None:
        raise NotImplementedError

    def places(self, stage: Stage, trip: Expr) -> dict[Node, Window]:
        """Where each of a stage's values starts on this trip."""
        places = {}
        for node in dict.fromkeys((*stage.reads, *stage.writes)):
            places[node] = self.memory[node]
            if channel := self.channels.get(node):
                ring = 0 if channel.in_ub else self.owner * (channel.slots * channel.slot_elements)
                places[node] = places[node][self.writer.let("block", ring + channel.slot_offset(trip))]
        return places

    @contextmanager
    def reading(self, stage: Stage, trip: Expr) -> Iterator[None]:
        with ExitStack() as stack:
            for channel in filter(None, map(self.channels.get, dict.fromkeys(stage.reads))):
                stack.enter_context(channel.reading(self.writer, self.pipeline, stage, trip, self.trips))
            yield

    @contextmanager
    def writing(self, stage: Stage, trip: Expr) -> Iterator[None]:
        with ExitStack() as stack:
            for channel in filter(None, map(self.channels.get, stage.writes)):
                stack.enter_context(channel.writing(self.writer, self.pipeline, trip))
            yield


class _VectorCores(_Cores):
    def __init__(
        self,
        pipeline: Pipeline,
        channels: Mapping[Node, Channel],
        memory: dict[Node, Window],
        target: Target,
        names: Mapping[Node, str],
    ) -> None:
        super().__init__(Unit.VECTOR, pipeline, channels, memory)
        self.target, writer = target, self.writer
        self.member = writer.let("half_core", CORE % self.team)
        for block, channel in channels.items():
            if channel.in_ub:
                label, elements = names.get(block, block.op), channel.slots * channel.slot_elements
                memory[block] = writer.buffer(label, Memory.UB, block.dtype, elements)
                writer.needs.carried.add(memory[block].name)
        selector = RegisterSelector if target.arch is Arch.A950 else MapSelector
        self.selectors = {
            form: selector(writer, form, self.program.blocks.keys(), target.arch, names)
            for stage in self.stages
            if isinstance(stage, Map)
            for form in (stage, *stage.narrower)
        }

    def section(self, depth: int) -> Section:
        writer, selectors = self.writer, self.selectors.values()
        first, *others = selectors
        if self.pipeline.most_trips == 1 and not (
            others or self.program.blocks or first.stage.condition != 1
        ):
            self.locate(self.stages, 0)
            with writer.into([]) as work:
                first.select(self.places(self.stages[0], 0), {}, self.member, self.team, only_once=True)
        else:
            with writer.into([]) as work:
                self.loop()
        roots = [selector.builder.root for selector in selectors]
        writer.emit(*(x for root in roots for x in root.head), *(x for root in roots for x in root.body))
        writer.emit(*work, *(x for root in roots for x in root.tail))
        return finish_section(writer.finish(), self.target, depth=depth, needs=writer.needs)

    def run(self, stage: Stage, trip: Expr) -> None:
        assert isinstance(stage, Map)
        places = self.places(stage, trip)
        in_ub = {}
        for node in places.keys() & self.channels.keys():
            if pieces := self.channels[node].in_ub:
                in_ub[node] = UbBlock(pieces.step(stage), pieces.landing.strides if pieces.landing else None)
        self._start_carried(stage, places)
        with self.reading(stage, trip), self.writing(stage, trip):
            for form in (stage, *stage.narrower):
                with self.writer.when(self.pipeline.has_work(stage, form.condition)):
                    self.selectors[form].select(places, in_ub, self.member, self.team)

    def _start_carried(self, stage: Map, places: Mapping[Node, Window]) -> None:
        """Just ahead of the first stage that needs them."""
        with self.writer.when(self.pipeline.restarts()):
            for block, initial in self.program.loop.carried.items() if self.program.loop else ():
                channel = self.channels[block]
                if initial is not None and stage is channel.users[0]:
                    value = Scalar(initial, block.dtype)
                    fill_window(self.selectors[stage].builder, places[block], value, channel.slot_elements)


class _IndexedCores(_Cores):
    def __init__(self, pipeline: Pipeline, memory: dict[Node, Window], target: Target) -> None:
        super().__init__(Unit.VECTOR, pipeline, {}, memory)
        self.target, self.builder = target, BoxBuilder(self.writer, memory, target.arch)

    def section(self, depth: int) -> Section:
        writer = self.writer
        with writer.into([]) as work:
            self.loop()
        writer.emit(
            Comment(str(self.stages[0].writes[0].origin)), *self.builder.before, *work, *self.builder.after
        )
        return finish_section(writer.finish(), self.target, depth=depth, needs=writer.needs)

    def run(self, stage: Stage, trip: Expr) -> None:
        assert isinstance(stage, IndexedStage)
        SELECTORS[type(stage)](self.builder, stage)


class _CubeCores(_Cores):
    def __init__(
        self, pipeline: Pipeline, channels: Mapping[Node, Channel], memory: dict[Node, Window], target: Target
    ) -> None:
        super().__init__(Unit.CUBE, pipeline, channels, memory)
        self.target = target
        dots = [stage for stage in self.stages if isinstance(stage, Dot)]
        sum_slots = CUBE_SLOTS if all(dot.blocking.overlaps_stores(target) for dot in dots) else 1
        self.selectors = {}
        for dot in dots:
            channel = channels.get(dot.result.base)
            landing = channel.in_ub.landing if channel and channel.in_ub else None
            if channel and not channel.flags:
                self.writer.needs.scratch.add(memory[channel.block].name)
            self.selectors[dot] = DotSelector(self.writer, dot, self.program, target.arch, sum_slots, landing)

    def section(self) -> Section:
        for selector in self.selectors.values():
            selector.preload(self.memory)
        self.loop()
        section = finish_section(self.writer.finish(), self.target, depth=CUBE_SLOTS, needs=self.writer.needs)
        if any(selector.interlocks for selector in self.selectors.values()):
            section = replace(section, body=without_fixpipe_flags(section.body))
        if self.target.hf32 and any(dot.dtype is DType.F32 for dot in self.selectors):
            section = replace(section, body=(SetHF32Mode(True), *section.body, SetHF32Mode(False)))
        return section

    def run(self, stage: Stage, trip: Expr) -> None:
        """A dot of one piece waits for its result's slot only when the sums are ready."""
        assert isinstance(stage, Dot)
        places, selector = self.places(stage, trip), self.selectors[stage]
        reading, writing = self.reading(stage, trip), self.writing(stage, trip)
        if stage.pieces == 1 and self.pipeline.has_work(stage) == 1:
            with reading:
                piece = selector.sum_piece(places, (stage.down, stage.across, stage.columns))
            with writing:
                selector.store_piece(places, piece)
        else:
            with reading, writing, self.writer.when(self.pipeline.has_work(stage)):
                selector.select(places)
