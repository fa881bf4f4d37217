"""Initialisers for parameters, as in AXLearn."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from ascforge.compiler.frontend.tracer.dtypes import ArgumentError
from ascforge.compiler.frontend.tracer.fans import FanAxes, compute_fans
from ascforge.compiler.frontend.tracer.scalar import as_float, as_ints
from ascforge.ir.dtypes import Array, Shape
from ascforge.ir.errors import AscforgeError

_FANS = ("fan_in", "fan_out", "fan_avg", None)
_DISTRIBUTIONS = ("uniform", "normal", "truncated_normal")
_TRUNCATED_STD = 0.87962566103423978
"""Of a unit normal cut at 2."""


class Initializer:
    def initialize(
        self, name: str, shape: Sequence[int], *, seed: int = 0, axes: FanAxes | None = None
    ) -> Array:
        """float32 values, which depend on the name and the seed and on nothing that was drawn before."""
        if not isinstance(seed, int | np.integer):
            raise ArgumentError(f"the seed is {seed!r}; give an integer")
        rng = np.random.default_rng([int(seed) % 2**64, *name.encode()])
        return np.asarray(self.draw(name, as_ints(shape, "shape"), rng, axes), np.float32)

    def draw(self, name: str, shape: Shape, rng: np.random.Generator, axes: FanAxes | None) -> Array:
        raise NotImplementedError


@dataclass(frozen=True)
class ConstantInitializer(Initializer):
    value: float

    def __post_init__(self) -> None:
        if not isinstance(self.value, int | float | np.number):
            raise ArgumentError(f"the constant is a {type(self.value).__name__}; give a number")

    def draw(self, name: str, shape: Shape, rng: np.random.Generator, axes: FanAxes | None) -> Array:
        return np.full(shape, self.value)


@dataclass(frozen=True)
class WeightInitializer(Initializer):
    """Variance `scale / fan`. With `fan=None`, `scale` is the bound of a uniform or the std of a normal."""

    scale: float = 1.0
    fan: str | None = "fan_avg"
    distribution: str = "uniform"

    def __post_init__(self) -> None:
        for given, known in ((self.fan, _FANS), (self.distribution, _DISTRIBUTIONS)):
            if given not in known:
                raise AscforgeError(f"{given!r} is unknown; use one of {', '.join(map(repr, known))}")
        if as_float(self.scale, "the scale") < 0:
            raise AscforgeError(f"the scale is {self.scale}; give one that is not negative")

    def draw(self, name: str, shape: Shape, rng: np.random.Generator, axes: FanAxes | None) -> Array:
        std = self.scale if self.fan is None else math.sqrt(self.scale / self._fan(name, shape, axes))
        if self.distribution == "uniform":
            return rng.uniform(-1, 1, shape) * (std if self.fan is None else std * math.sqrt(3))
        values = rng.standard_normal(shape)
        if self.distribution == "normal":
            return values * std
        while (outside := np.abs(values) > 2).any():
            values[outside] = rng.standard_normal(outside.sum())
        return values * (std / _TRUNCATED_STD)

    def _fan(self, name: str, shape: Shape, axes: FanAxes | None) -> float:
        if axes is None:
            raise AscforgeError(
                f"{name!r} of shape {list(shape)} has no {self.fan}; give its FanAxes, or use fan=None"
            )
        fan_in, fan_out = compute_fans(shape, axes)
        return {"fan_in": fan_in, "fan_out": fan_out}.get(self.fan or "", (fan_in + fan_out) / 2) or 1


def constant(value: float) -> Initializer:
    return ConstantInitializer(value)


def xavier(distribution: str = "uniform") -> Initializer:
    return WeightInitializer(1.0, "fan_avg", distribution)


def lecun(distribution: str = "truncated_normal") -> Initializer:
    return WeightInitializer(1.0, "fan_in", distribution)


def prelu_gain(slope: float = 0.25) -> float:
    return math.sqrt(2 / (1 + as_float(slope, "the slope") ** 2))


def he(slope: float = 0.0, distribution: str = "normal", fan: str = "fan_in") -> Initializer:
    """For a layer followed by a PReLU of this slope; 0 is a ReLU."""
    return WeightInitializer(prelu_gain(slope) ** 2, fan, distribution)


PRELU_SLOPE = constant(0.25)
_DEFAULT_RULES = {
    ".*bias$": constant(0),
    ".*scale$": constant(1),
    ".*weight$": xavier(),
    ".*slope$": PRELU_SLOPE,
}


@dataclass(frozen=True)
class DefaultInitializer(Initializer):
    """Takes the first pattern that matches the whole name: `rules` in order, then the defaults."""

    rules: Mapping[str, Initializer] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for pattern, initializer in self.rules.items():
            if not isinstance(initializer, Initializer):
                raise ArgumentError(f"{initializer!r} is not an initialiser; pass one such as constant(0)")
            try:
                re.compile(pattern)
            except re.error as error:
                raise AscforgeError(f"{pattern!r} is no regular expression ({error}); correct it") from None

    def draw(self, name: str, shape: Shape, rng: np.random.Generator, axes: FanAxes | None) -> Array:
        rules = [*self.rules.items(), *_DEFAULT_RULES.items()]
        for pattern, initializer in rules:
            if re.fullmatch(pattern, name):
                return initializer.draw(name, shape, rng, axes)
        patterns = ", ".join(pattern for pattern, _ in rules)
        raise AscforgeError(
            f"no initialiser matches {name!r}; give one, or use a name that matches {patterns}"
        )
