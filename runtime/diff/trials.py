"""Finds how far rounding can move each element of a model's values, by running it with rounding exaggerated.

A trial moves each rounded result by a random few of its last bits, and each sum by a few last bits of its
terms. Cancellation, steps, and errors that feed or cancel one another then act as they do in a real run.
Trials come in mirrored pairs, so that a tie falls on each side. They are seeded, so a verdict repeats.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ascforge.ir import ops
from ascforge.ir.dtypes import Array, DType, widen
from ascforge.ir.errors import AscforgeError
from ascforge.ir.graph import Graph, Node
from ascforge.ir.ops import Amp, Kind
from ascforge.runtime.diff import compare
from ascforge.runtime.diff.interval import float_info
from ascforge.runtime.reference import evaluate_node, expansion, interpret

UNIT = {DType.F32: 2.0**-22, DType.F16: 2.0**-11, DType.BF16: 2.0**-8}
"""One op's error, as a share of its result. In f32 a function's own error outweighs its rounding."""
REACH = 10
"""The tolerance is what this many units of error in every op would do."""
_STRENGTHS = (2, 8)
"""The most units by which a pair of trials moves a value. Weak ones stay linear; strong ones reach ties."""
_OVERFLOW_MARGIN = 2.0**-8
"""A rewrite may move a factor into a sum, whose terms then overflow sooner."""
_ABSOLUTE_UNIT = 2.0**-24
_ABSOLUTE_ELSEWHERE = ("sigmoid", "tanh", "erf", "erfc", "sin", "cos", "softplus", "expm1", "log1p")
"""Other runtimes fit these by a polynomial or add 1 on the way, so their error does not shrink with them."""


@dataclass(frozen=True)
class Arithmetic:
    """How the two sides of a comparison may round, beyond what the model's own types say."""

    narrow: DType | None = None
    """The type of mixed precision."""
    flush: bool = False
    """Whether the ops that can flush subnormals do."""
    foreign: bool = False
    """Whether one side is another runtime."""
    bare: bool = False
    """Whether the kernels take the chip's cruder calls as they are, as those in a folder of format 1 do."""
    limit: float | None = None
    """If given, the sides need not agree on what follows from NaN or a magnitude above it."""
    hf32_bits: int | None = None
    """The fraction bits that products keep of their f32 factors, if they round them."""


@dataclass(frozen=True)
class Sample:
    """A value in the reference and in each trial."""

    value: Array
    trials: tuple[Array, ...]
    unknown: Array | None = None
    """Where any result is right, as after a sum that overflows in one order and not in another."""

    @staticmethod
    def exactly(value: Array, pairs: range) -> "Sample":
        return Sample(value, (value,) * 2 * len(pairs))

    @property
    def is_exact(self) -> bool:
        return all(trial is self.value for trial in self.trials)

    def spread(self, pairs: range) -> Array:
        """How far from `value` a right result may be. It is infinite where the trials cannot tell."""
        spread = np.zeros(self.value.shape)
        for number, trial in enumerate(self.trials):
            if trial is not self.value:
                weight = REACH / _strength(pairs[number // 2]) if self.value.dtype != bool else 1
                spread = np.maximum(spread, compare.distance(trial, self.value) * weight)
        return spread if self.unknown is None else np.where(self.unknown, np.inf, spread)


Visit = Callable[[Node, Sample], Sample]


def run_trials(
    graph: Graph,
    inputs: Mapping[str, Array],
    arithmetic: Arithmetic,
    pairs: range,
    visit: Visit | None = None,
) -> dict[str, Sample]:
    """The outputs in these pairs of trials. `visit` sees each computed value, and may replace it."""
    trials = _Trials(arithmetic, pairs)

    def rule(node: Node, operands: list[Sample]) -> Sample:
        sample = trials.hand_on(node, trials.apply(node, operands))
        return visit(node, sample) if visit and node.inputs else sample

    with np.errstate(all="ignore"):
        given = {
            key: trials.hand_on(x, Sample.exactly(inputs[key], pairs)) for key, x in graph.inputs.items()
        }
        return interpret(graph, given, rule)


def rounds_to_whole(node: Node) -> bool:
    if (
        not node.inputs
        or not node.inputs[0].dtype.is_float
        or ops.lookup(node.op).kind is not Kind.ELEMENTWISE
    ):
        return False
    return node.dtype.is_integer or (ops.lookup(node.op).call or "").startswith("CAST_")


def _strength(pair: int) -> int:
    return _STRENGTHS[pair % len(_STRENGTHS)]


class _Trials:
    def __init__(self, arithmetic: Arithmetic, pairs: range) -> None:
        self.arithmetic, self.pairs = arithmetic, pairs
        self.generators = [np.random.default_rng(pair) for pair in pairs]

    def apply(self, node: Node, operands: list[Sample]) -> Sample:
        if node.is_constant:
            return Sample.exactly(evaluate_node(node, []), self.pairs)
        schema = ops.lookup(node.op)
        if schema.kind is Kind.LOOP:
            return ops.loops.run_loop(
                node,
                operands,
                lambda part, given: self.hand_on(part, self.apply(part, given)),
                lambda x: x.value,
            )
        if schema.kind is Kind.COMPOSITE:
            given = {str(position): operand for position, operand in enumerate(operands)}
            sample = interpret(expansion(node), given, self.apply)["result"]
        else:
            if (bits := self.arithmetic.hf32_bits) and compare.multiplies_f32(node):
                operands = [*(self._in_hf32(factor, bits) for factor in operands[:2]), *operands[2:]]
            sample = self._propagate(node, operands)
            if (skipped := compare.hidden_junk(node, [operand.value for operand in operands])) is not None:
                sample = _unknown_where(sample, skipped)
            if node.dtype.is_float and schema.sums:
                sample = self._round_sum(node, sample, [operand.value for operand in operands])
            elif node.dtype.is_float and schema.kind is Kind.ELEMENTWISE:
                sample = self._round(node, sample, [operand.value for operand in operands])
        if self.arithmetic.foreign and node.op in _ABSOLUTE_ELSEWHERE:
            sample = self._shaken(sample, _ABSOLUTE_UNIT)
        if self.arithmetic.foreign and node.op == "add" and node.dtype.is_float:
            sample = self._shaken(sample, _folding_error(node, operands))
        return sample

    def hand_on(self, node: Node, sample: Sample) -> Sample:
        """What happens to a value between two of the model's ops."""
        narrow, limit = self.arithmetic.narrow, self.arithmetic.limit
        if not node.dtype.is_float:
            return sample
        if limit is not None:
            sample = _unknown_where(sample, ~(np.abs(widen(sample.value)) <= limit))
        keeps = ops.schema_of(node).amp is Amp.KEEP_INPUT
        if narrow is None or narrow is node.dtype or keeps:
            return sample
        value, narrowed = widen(sample.value), sample.value.astype(narrow.numpy)
        size = np.where(widen(narrowed) == value, 0, _unit(value, narrow))
        # Mixed precision must not lose a value to underflow, unless the inputs were drawn to make it.
        shaken = self._shaken(sample, size, like=narrowed, least=0.5 if limit is None else 0)
        if shaken is sample:
            return sample
        return replace(shaken, trials=tuple(_narrowed(trial, narrow) for trial in shaken.trials))

    def _propagate(self, node: Node, operands: list[Sample]) -> Sample:
        """The op on each trial's operands, with no error of its own."""
        value = evaluate_node(node, [operand.value for operand in operands])
        unknown = _unknown_results(node, operands)
        flush = self.arithmetic.flush and ops.lookup(node.op).flushes and node.dtype.is_float
        if not flush and all(operand.is_exact for operand in operands):
            return replace(Sample.exactly(value, self.pairs), unknown=unknown)
        if rounds_to_whole(node):
            operands = [_dithered(operands[0])]
        trials = []
        for number, arrays in enumerate(zip(*(operand.trials for operand in operands), strict=True)):
            try:
                if flush and number % 2:
                    trials.append(self._flushed(evaluate_node(node, list(map(self._flushed, arrays)))))
                else:
                    trials.append(evaluate_node(node, list(arrays)))
            except AscforgeError:  # a tie put an index out of range, which a real run would have refused
                trials.append(value)
        return Sample(value, tuple(trials), unknown)

    def _in_hf32(self, factor: Sample, bits: int) -> Sample:
        """One that HF32 holds exactly moves too, as a scale may have been folded into it."""
        size = np.abs(factor.value) * np.float32(2.0 ** -(bits + 1))
        return self._shaken(factor, size, like=factor.value, least=0)

    def _flushed(self, array: Array) -> Array:
        types = (DType.of(array.dtype), self.arithmetic.narrow or DType.F32)
        smallest = max(float(float_info(dtype).smallest_normal) for dtype in types)
        return np.where(np.abs(widen(array)) < smallest, array * array.dtype.type(0), array)

    def _round(self, node: Node, sample: Sample, operands: list[Array]) -> Sample:
        """A result that the type holds exactly, such as that of ceil or maximum, is left alone."""
        schema, value = ops.lookup(node.op), widen(sample.value)
        precise = [x.astype(np.float64) if x.dtype.kind not in "iub" else x for x in operands]
        true = np.asarray(schema.numpy(*precise, **node.attrs))
        size = np.where(true == value, 0, _unit(value, node.dtype))
        sample = self._shaken(sample, size, like=sample.value, least=0)
        if error := (self.arithmetic.bare and schema.bare_error) or schema.error:
            slack = np.asarray(error(true, *precise))
            sample = self._shaken(_unknown_where(sample, np.isinf(slack) & np.isfinite(true)), slack / 4)
        return sample

    def _round_sum(self, node: Node, sample: Sample, operands: list[Array]) -> Sample:
        """Terms of one sign also pile up error with their number, as they are added one by one."""
        sizes = compare.magnitudes(node, operands, np.float32)
        terms = np.asarray(ops.lookup(node.op).numpy(*sizes, **node.attrs), np.float32)
        sample = _unknown_where(sample, terms > float_info(DType.F32).max * _OVERFLOW_MARGIN)
        if node.dtype is DType.F32 and np.all(terms < 2**24) and all((x == np.rint(x)).all() for x in sizes):
            return sample
        count = (math.prod(x.size for x in sizes[:2]) / max(terms.size, 1)) ** (1 / len(sizes[:2]))
        value = widen(sample.value)
        size = UNIT[DType.F32] * (terms + np.abs(value) * (math.sqrt(count) / 4))
        return self._shaken(sample, np.where(terms > 0, size + _unit(value, node.dtype), 0))

    def _shaken(
        self, sample: Sample, size: Array | float, like: Array | None = None, least: float | None = None
    ) -> Sample:
        """Moves each trial by a few times `size`.

        Elements that are equal in `like` move alike, since they would be rounded alike. With `least`, each
        keeps its sign and at least that share of its magnitude.
        """
        size = np.nan_to_num(np.asarray(size, np.float32), posinf=0)
        if not size.any():
            return sample
        trials = []
        for number, (pair, generator) in enumerate(zip(self.pairs, self.generators, strict=True)):
            shift = _noise(generator, sample.value if like is None else like, by_value=like is not None)
            shift = shift * (size * np.float32(_strength(pair)))
            for trial, move in zip(sample.trials[2 * number : 2 * number + 2], (shift, -shift), strict=True):
                wide = widen(trial)
                if least is None:
                    moved = wide + move
                else:
                    moved = np.copysign(np.fmax(np.abs(wide) + move, np.abs(wide) * np.float32(least)), wide)
                trials.append(np.asarray(moved).astype(trial.dtype, copy=False))
        return replace(sample, trials=tuple(trials))


def _unit(value: Array, dtype: DType) -> Array:
    return np.abs(value) * np.float32(UNIT[dtype]) + np.float32(float_info(dtype).smallest_subnormal)


def _narrowed(array: Array, dtype: DType) -> Array:
    """Rounded, which makes neighbours equal, wherever it lies in the type's normal range."""
    size, info = np.abs(widen(array)), float_info(dtype)
    inside = (size >= float(info.smallest_normal)) & (size <= float(info.max))
    return np.where(inside, array.astype(dtype.numpy).astype(array.dtype), array)


def _folding_error(add: Node, operands: Sequence[Sample]) -> Array:
    """A bias that the import folded, as from a batch norm, has lost the terms that cancelled in it.

    They are taken to be as large as its other elements usually are.
    """
    error = np.zeros((), np.float32)
    for node, operand in zip(add.inputs, operands, strict=True):
        if node.is_constant and (size := compare.magnitude(operand.value)).size > 1:
            error = np.where(size > 0, min(float(np.median(size)), 1.0) * UNIT[add.dtype], 0)
    return error


def _noise(generator: np.random.Generator, like: Array, *, by_value: bool) -> Array:
    """Uniform from -1 to 1: a hash of each element's bits, or else of its position."""
    if by_value:
        bits = np.asarray(like).view(f"u{like.itemsize}").astype(np.uint32).ravel()
    else:
        bits = np.arange(like.size, dtype=np.uint32)
    offset, *factors = generator.integers(2**32, size=4, dtype=np.uint32) | np.uint32(1)
    bits += offset
    for factor in factors:
        bits ^= bits >> np.uint32(15)
        bits *= factor
    return (bits.view(np.int32).astype(np.float32) * np.float32(2.0**-31)).reshape(like.shape)


def _dithered(sample: Sample) -> Sample:
    """Once ties have spread, a trial is no further off than a real run, and would miss some of its steps.

    So its error is amplified before it is rounded, but by under half a step, lest that compound. A tie can
    only leave the reference's side, which may send both trials of a pair one way: they are mirrored again.
    """
    value = widen(sample.value)
    errors = [np.nan_to_num(widen(trial) - value) for trial in sample.trials]
    trials = []
    for number, (trial, error) in enumerate(zip(sample.trials, errors, strict=True)):
        more = np.clip(error * 3, -0.49, 0.49)
        turned = number % 2 and np.sign(error) * np.sign(errors[number - 1]) > 0
        trials.append(np.where(turned, value - error - more, widen(trial) + more).astype(trial.dtype))
    return replace(sample, trials=tuple(trials))


def _unknown_where(sample: Sample, where: Array) -> Sample:
    if not where.any():
        return sample
    return replace(sample, unknown=np.asarray(where if sample.unknown is None else where | sample.unknown))


def _unknown_results(node: Node, operands: Sequence[Sample]) -> Array | None:
    """The elements that read an unknown one."""
    if all(operand.unknown is None for operand in operands):
        return None
    masks = [np.broadcast_to(x.unknown is not None and x.unknown, x.value.shape) for x in operands]
    schema = ops.lookup(node.op)
    if node.op == "select":
        masks = [masks[0], np.where(operands[0].value, masks[1], masks[2])]
    if schema.kind is Kind.ELEMENTWISE:
        return np.broadcast_to(np.logical_or.reduce(np.broadcast_arrays(*masks)), node.shape)
    marked = [np.where(mask, np.float32(np.nan), np.float32(0)) for mask in masks]
    if schema.indices == 1 and operands[1].unknown is None:
        marked[1] = operands[1].value
    elif schema.kind not in (Kind.VIEW, Kind.REDUCE) and not all(
        x.dtype.is_float for x in (node, *node.inputs)
    ):
        return np.ones(node.shape, bool)
    return np.asarray(np.isnan(schema.numpy(*marked, **node.attrs)))
