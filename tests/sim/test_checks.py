"""The race and flag checker, on traces written by hand and against a brute-force oracle."""

import itertools
import random

import networkx as nx
import numpy as np
import pytest
from kernel_tools import event

from ascforge.ir.errors import KernelError
from ascforge.ir.isa.sync import Event
from ascforge.ir.target import Memory, Pipe, Unit
from ascforge.runtime.checks import check_launch, spans
from ascforge.runtime.checks.order import order_steps
from ascforge.runtime.checks.races import check_races
from ascforge.runtime.checks.trace import (
    IN_ORDER_PIPES,
    Access,
    Barrier,
    ByteRegion,
    CrossSet,
    CrossWait,
    Set,
    Trace,
    Wait,
)

UB = ByteRegion(Memory.UB, 0, 64)


def gm(start, length=64, repeats=()):
    return ByteRegion(Memory.GM, start, length, repeats, "y")


def read(pipe, region=UB):
    return Access(Pipe(pipe), [region], [], "k.cpp:1", Pipe(pipe) in IN_ORDER_PIPES)


def write(pipe, region=UB):
    return Access(Pipe(pipe), [], [region], "k.cpp:2", Pipe(pipe) in IN_ORDER_PIPES)


def flag(name, id=0):
    return Set(event(name), id, "set"), Wait(event(name), id, "wait")


def verdict(*steps, cores=(0,), cube=None):
    traces = [Trace(Unit.VECTOR, cores, steps)]
    if cube is not None:
        traces = [Trace(Unit.CUBE, (0,), cube), Trace(Unit.VECTOR, (0, 1), steps)]
    try:
        check_launch("k", traces)
    except KernelError as error:
        return error.kind
    return "clean"


def test_a_race_names_both_sides_and_the_missing_flag():
    with pytest.raises(KernelError) as error:
        check_launch(
            "k", [Trace(Unit.VECTOR, [3], [write("MTE2"), read("V", ByteRegion(Memory.UB, 32, 64))])]
        )
    assert str(error.value) == (
        "kernel k, core 3, k.cpp:1: race: V reads byte 32 of UB, which MTE2 writes at k.cpp:2; "
        "a MTE2_V flag is missing"
    )


SMALL_MMAD = write("M")._replace(in_order=False)


@pytest.mark.parametrize(
    ("kind", "steps"),
    [
        ("clean", [write("MTE2"), *flag("MTE2_V"), read("V")]),
        ("race", [*flag("MTE2_V"), write("MTE2"), read("V")]),
        ("race", [write("MTE2"), *flag("V_MTE2"), read("V")]),
        ("race", [read("MTE3"), read("V"), write("V")]),
        ("clean", [read("MTE3"), read("V")]),
        ("clean", [write("V"), write("V"), read("V")]),
        ("race", [write("MTE2"), write("MTE2")]),
        ("clean", [write("MTE2"), Barrier(Pipe.MTE2, ""), write("MTE2")]),
        ("clean", [write("MTE2"), *flag("MTE2_V"), *flag("V_MTE2"), write("MTE2")]),
        ("race", [write("MTE3", gm(0)), write("MTE3", gm(63))]),
        ("clean", [write("MTE3", gm(0)), write("MTE3", gm(64))]),
        ("race", [write("MTE3", gm(0)), read("MTE2", gm(0))]),
        ("race", [write("M"), SMALL_MMAD]),
        ("clean", [write("M"), Barrier(Pipe.M, ""), SMALL_MMAD]),
        ("clean", [write("MTE2"), *flag("MTE2_V"), *flag("V_S"), write("S"), *flag("S_V"), read("V")]),
        ("race", [write("S"), read("V")]),
        ("clean", [write("V"), *flag("V_S"), read("MTE3")]),
        ("clean", [write("MTE2"), Barrier(Pipe.ALL, ""), read("MTE3")]),
        ("deadlock", [flag("MTE2_V")[1]]),
        ("deadlock", [flag("MTE2_V", 0)[0], flag("MTE2_V", 1)[1]]),
        ("unpaired flag", [flag("MTE2_V")[0]]),
        ("double set", [flag("MTE2_V")[0], *flag("MTE2_V")]),
        ("double set", [*flag("MTE2_V"), *flag("MTE2_V")]),
        ("clean", [*flag("MTE2_V"), *flag("V_MTE2"), *flag("MTE2_V")]),
        ("clean", [*flag("V_S"), *flag("V_S")]),
        ("event id", flag("MTE2_V", 8)),
    ],
)
def test_one_core(kind, steps):
    assert verdict(*steps) == kind


@pytest.mark.parametrize(("second", "kind"), [(16, "clean"), (15, "race"), (17, "race")])
def test_cores_may_interleave_their_rows(second, kind):
    assert verdict(write("MTE3", gm(np.array([0, second]), 16, ((5, 32),))), cores=(0, 1)) == kind


def test_a_cube_core_waits_for_both_of_its_vector_cores():
    give = [write("MTE3", gm(np.array([0, 64]))), CrossSet(Pipe.MTE3, 0, "")]
    take = [CrossWait(0, ""), read("MTE2", gm(0, 128))]
    assert verdict(*give, cube=take) == "clean"
    assert verdict(give[0], CrossSet(Pipe.V, 0, ""), cube=take) == "race"
    assert verdict(*give, cube=[]) == "unpaired flag"
    assert verdict(CrossWait(1, ""), *give, cube=[*take, CrossSet(Pipe.FIX, 1, "")]) == "deadlock"


def test_a_cross_core_flag_counts_to_fifteen():
    send, receive = CrossSet(Pipe.FIX, 0, ""), CrossWait(0, "")
    assert verdict(*[receive] * 15, cube=[send] * 15) == "clean"
    assert verdict(*[receive] * 16, cube=[send] * 16) == "double set"
    answer, answered = CrossSet(Pipe.MTE2, 1, ""), CrossWait(1, "")
    assert verdict(receive, answer, *[receive] * 15, cube=[*[send] * 15, answered, send]) == "clean"
    assert verdict(cube=[CrossSet(Pipe.FIX, 11, "")]) == "event id"


def random_steps(rng):
    pipes, steps = [Pipe.MTE2, Pipe.V, Pipe.MTE3], []
    for _ in range(rng.randint(2, 7)):
        repeats = ((rng.randint(1, 3), rng.randint(0, 9)),)
        region = ByteRegion(Memory.UB, rng.randrange(12), rng.randint(1, 4), repeats)
        steps.append(rng.choice([read, write])(rng.choice(pipes).value, region))
        for _ in range(rng.randint(0, 3)):
            steps += flag(str(Event(*rng.sample(pipes, 2))))
        if rng.random() < 0.3:
            steps.append(Barrier(rng.choice(pipes), ""))
    return steps


def races_by_brute_force(steps):
    """Every pair of accesses, byte by byte, against reachability in the graph of what waits for what."""
    graph, queues = nx.DiGraph(), {pipe: [] for pipe in Pipe}
    graph.add_nodes_from(range(len(steps)))
    for index, step in enumerate(steps):
        if isinstance(step, Set | Wait):
            pipe = step.event.source if isinstance(step, Set) else step.event.destination
        else:
            pipe = step.pipe
        waits_for_all = isinstance(step, Set | Barrier) or pipe is Pipe.V
        blocking = [
            other for other in queues[pipe] if waits_for_all or isinstance(steps[other], Wait | Barrier)
        ]
        graph.add_edges_from((other, index) for other in blocking + [index - 1] * isinstance(step, Wait))
        queues[pipe].append(index)

    def touched(step):
        (region,) = (*step.reads, *step.writes)
        ((count, stride),) = region.repeats
        return {region.start + row * stride + byte for row in range(count) for byte in range(region.length)}

    accesses = [(index, step) for index, step in enumerate(steps) if isinstance(step, Access)]
    return any(
        (first.writes or second.writes) and touched(first) & touched(second) and not nx.has_path(graph, i, j)
        for (i, first), (j, second) in itertools.combinations(accesses, 2)
    )


@pytest.mark.parametrize("pieces", [4, 2**20])
def test_random_traces_agree_with_brute_force(pieces, monkeypatch):
    monkeypatch.setattr(spans, "_PIECES_AT_ONCE", pieces)
    rng, outcomes = random.Random(pieces), []
    for _ in range(400):
        steps = random_steps(rng)
        try:
            check_races(order_steps("k", [Trace(Unit.VECTOR, [0], steps)]))
            outcomes.append(False)
        except KernelError:
            outcomes.append(True)
        assert outcomes[-1] == races_by_brute_force(steps), steps
    assert 100 < sum(outcomes) < 300
