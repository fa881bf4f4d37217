"""Holds a model's outputs against a witness, each element within a tolerance of its own."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from ascforge.ir.dtypes import Array, DType, format_shape
from ascforge.ir.errors import AscforgeError
from ascforge.ir.graph import Graph, Node
from ascforge.runtime.diff import compare, restart
from ascforge.runtime.diff.interval import Interval, float_info
from ascforge.runtime.diff.mismatch import Locate, WrongElements
from ascforge.runtime.diff.report import DiffReport, Failure, OutputCheck
from ascforge.runtime.diff.slabs import Slab, Slices, part, slabs
from ascforge.runtime.diff.trials import Arithmetic, run_trials
from ascforge.runtime.reference import run_graph

_PAIRS = 12
"""A further pair of trials can only widen a tolerance, so they stop once each element is within its own."""
_LOST_SHARE = 0.5
_FEWEST_LOST = 16
"""Fewer elements than these may all be near zero by chance."""
SQUARES_OVERFLOW = 2.0**60
"""Beyond this a result depends on how a runtime spells its op: a norm may square its operand."""


@dataclass(frozen=True)
class Tolerance:
    """The user's own, in place of what rounding explains: `atol + rtol * abs(expected)`."""

    rtol: float = 0.0
    atol: float = 0.0


@dataclass(frozen=True)
class Criteria:
    arithmetic: Arithmetic = field(default_factory=Arithmetic)
    tolerance: Tolerance | None = None
    ordinary_inputs: bool = False
    """Whether every output should have something to compare, as it need not on zeros or NaN."""
    planted_inputs: bool = False
    """Whether we put in NaN or huge values, on which runtimes may differ."""

    @staticmethod
    def for_inputs(
        inputs: Mapping[str, Array],
        kind: str | None,
        amp: DType | None = None,
        tolerance: Tolerance | None = None,
        *,
        foreign: bool = False,
        bare: bool = False,
    ) -> "Criteria":
        """`kind` is the set that the inputs were drawn from, or None if the user gave them."""
        ordinary = kind == "normal" if kind else all(np.isfinite(x).all() for x in inputs.values())
        limit = None
        if kind == "extremes" and (amp or foreign):
            limit = min(SQUARES_OVERFLOW, float(float_info(amp or DType.F32).max) / 2)
        planted = kind in ("extremes", "infinities", "nan")
        return Criteria(Arithmetic(amp, bare=bare, limit=limit), tolerance, ordinary, planted)


@dataclass(frozen=True)
class Result:
    """An output of the model, and who computed it."""

    array: Array
    kernel: str | None = None
    locate: Locate | None = None


@dataclass(frozen=True)
class _OutputPiece:
    """One region of one output."""

    name: str
    region: Slices
    expected: Array
    error: Array
    allowed: Array


def check_outputs(
    model: Graph,
    inputs: Mapping[str, Array],
    results: Mapping[str, Result],
    expected: Mapping[str, Array] | None,
    criteria: Criteria,
    find: restart.Find | None = None,
) -> DiffReport:
    """Without `expected` the witness is the reference, which restarts from the values that `find` gives."""
    if expected is not None:
        _check_shapes(model, expected)
        criteria = replace(criteria, arithmetic=replace(criteria.arithmetic, foreign=True))
    if find and expected is None and criteria.tolerance is None:
        pieces = _restarted_pieces(model, inputs, results, criteria, find)
    else:
        pieces = (x for slab in slabs(model, inputs) for x in _pieces(slab, results, expected, criteria))
    tallies = {name: _Tally(name, model.outputs[name], results[name]) for name in model.outputs}
    for piece in pieces:
        tallies[piece.name].add(piece, criteria)
    failures = {name: tally.failure(criteria) for name, tally in tallies.items()}
    checks = tuple(tally.check(failures[name] is None) for name, tally in tallies.items())
    failure = next(filter(None, failures.values()), None)
    notes = [note for check in checks if check.passed and (note := _coverage_note(check))]
    if failure and (narrow := criteria.arithmetic.narrow):
        notes.append(
            f"the kernels work in {narrow} and the model does not; "
            "if the check passes without --amp, this is the accuracy that mixed precision loses"
        )
    return DiffReport((), checks, failure, tuple(notes))


def _check_shapes(model: Graph, expected: Mapping[str, Array]) -> None:
    for name, node in model.outputs.items():
        if name not in expected:
            given = ", ".join(map(repr, expected)) or "nothing"
            raise AscforgeError(f"the expected values hold {given} but not the output {name!r}; add it")
        if expected[name].shape != node.shape:
            raise AscforgeError(
                f"the output {name!r} is {node.type} but its expected value has the shape "
                f"{format_shape(expected[name].shape)}; save it from a run on the same inputs"
            )


def _pieces(
    slab: Slab, results: Mapping[str, Result], expected: Mapping[str, Array] | None, criteria: Criteria
) -> list[_OutputPiece]:
    pieces = _without_trials(slab, results, expected, criteria)
    if criteria.tolerance:
        return pieces
    widened = _with_trials(slab, pieces, criteria.arithmetic)
    if criteria.arithmetic.narrow is None or not criteria.ordinary_inputs or not any(map(_is_lost, widened)):
        return widened
    # Rounding may explain why mixed precision leaves nothing of an output, but that is no excuse.
    wide = _with_trials(slab, pieces, replace(criteria.arithmetic, narrow=None))
    return [own if _is_lost(own, own.allowed) else piece for own, piece in zip(wide, widened, strict=True)]


def _without_trials(
    slab: Slab, results: Mapping[str, Result], expected: Mapping[str, Array] | None, criteria: Criteria
) -> list[_OutputPiece]:
    if expected is None:
        wanted = run_graph(slab.graph, slab.inputs)
    else:
        wanted = {name: part(expected[name], region) for name, region in slab.regions.items()}
    pieces = []
    for name, region in slab.regions.items():
        error = compare.distance(part(results[name].array, region), wanted[name])
        allowed = _own_tolerance(slab.graph.outputs[name], wanted[name], criteria)
        pieces.append(_OutputPiece(name, region, wanted[name], error, allowed))
    return pieces


def _own_tolerance(output: Node, expected: Array, criteria: Criteria) -> Array:
    """What an element is allowed for its own value."""
    if criteria.tolerance and output.dtype is not DType.BOOL:
        return criteria.tolerance.atol + criteria.tolerance.rtol * compare.magnitude(expected)
    return compare.magnitude(expected) * compare.ELEMENT_SHARE.get(output.dtype, 0.0)


def _with_trials(slab: Slab, pieces: list[_OutputPiece], arithmetic: Arithmetic) -> list[_OutputPiece]:
    widened = list(pieces)
    for pairs in (range(first, first + 1) for first in range(_PAIRS)):
        if all((piece.error <= piece.allowed).all() for piece in widened):
            break
        samples = run_trials(slab.graph, slab.inputs, arithmetic, pairs)
        widened = [
            replace(x, allowed=np.maximum(x.allowed, own.allowed + samples[x.name].spread(pairs)))
            for own, x in zip(pieces, widened, strict=True)
        ]
    return widened


def _is_lost(piece: _OutputPiece, noise: Array | float = 0.0) -> bool:
    """Whether most elements are off by half of their value, although that value stands above `noise`."""
    size = compare.magnitude(piece.expected)
    lost = (size > noise) & (piece.error > np.maximum(size * _LOST_SHARE, noise))
    return bool(2 * lost.sum() > max((size > 0).sum(), _FEWEST_LOST))


def _restarted_pieces(
    model: Graph,
    inputs: Mapping[str, Array],
    results: Mapping[str, Result],
    criteria: Criteria,
    find: restart.Find,
) -> Iterator[_OutputPiece]:
    pieces = _without_trials(Slab(model, inputs, dict.fromkeys(model.outputs, ())), results, None, criteria)
    if all((piece.error <= piece.allowed).all() for piece in pieces):
        yield from pieces
        return
    for name, sample in restart.restarted(model, inputs, criteria.arithmetic, find).items():
        allowed = _own_tolerance(model.outputs[name], sample.value, criteria) + sample.spread(restart.PAIRS)
        yield _OutputPiece(
            name, (), sample.value, compare.distance(results[name].array, sample.value), allowed
        )


class _Tally:
    """What the pieces of one output add up to."""

    def __init__(self, name: str, node: Node, result: Result) -> None:
        self.name, self.node, self.result = name, node, result
        self.wrong = WrongElements(result.array)
        self.compared = self.loose = self.forgiven = 0
        self.largest = self.error = self.allowed = 0.0

    def add(self, piece: _OutputPiece, criteria: Criteria) -> None:
        expected, error, allowed = map(np.asarray, (piece.expected, piece.error, piece.allowed))
        if (wrong := error > allowed).any():
            centre = expected.astype(np.float64)
            self.wrong.add(piece.region, wrong, Interval(expected, centre - allowed, centre + allowed))
        size = compare.magnitude(expected)
        compared = np.isfinite(expected) & np.isfinite(allowed)
        self.compared += int(compared.sum())
        self.loose += int((compared & (allowed > size) & (error > 0)).sum())
        beyond = error > _own_tolerance(self.node, expected, criteria)
        self.forgiven += int((compared & beyond & ~wrong).sum())
        self.largest = max(self.largest, float(size.max(initial=0)))
        measured = np.where(compared & np.isfinite(error), error, 0)
        if measured.size and measured.max() >= self.error:
            worst = int(measured.argmax())
            self.error, self.allowed = (
                float(measured.flat[worst]),
                float(compare.magnitude(allowed).flat[worst]),
            )

    def check(self, passed: bool) -> OutputCheck:
        scale, size = self.largest or 1.0, self.node.type.size
        error, tolerance = self.error / scale, self.allowed / scale
        return OutputCheck(
            self.name, passed, error, tolerance, scale, size, self.compared, self.loose, self.forgiven
        )

    def failure(self, criteria: Criteria) -> Failure | None:
        if mismatch := self.wrong.mismatch(self.name, self.node.origin, self.result.locate):
            message = f"output {self.name!r} departs from the expected values\n{mismatch.describe()}"
            return Failure("output", self.result.kernel, message, mismatch)
        if self.compared or not self.node.type.size or not self.node.inputs or not criteria.ordinary_inputs:
            return None
        return Failure(
            "coverage",
            None,
            f"nothing of output {self.name!r} was compared: on these inputs every element is NaN, infinite "
            f"or left open by an overflow, so a wrong kernel would pass too\n"
            f"{self.node.origin.where}: {self.node.origin.op}\n"
            "give inputs on which the model is finite with --inputs",
        )


def _coverage_note(check: OutputCheck) -> str | None:
    if 2 * check.loose > check.elements:
        return (
            f"output {check.name!r}: at {check.loose:,} of {check.elements:,} elements rounding alone may "
            "exceed the value, as where terms cancel, so only their scale was checked"
        )
    return None
