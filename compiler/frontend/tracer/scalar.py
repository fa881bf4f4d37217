"""Symbolic integers: loop indices, dynamic sizes and whatever is computed from them."""

import inspect
import math
import operator
import sys
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from types import FrameType
from typing import Any, SupportsIndex

import numpy as np

from ascforge.compiler.frontend.tracer.iteration import MAX_RUNS, MAX_UNROLLED, Iteration
from ascforge.compiler.frontend.tracer.size_facts import ON_SIZES
from ascforge.compiler.frontend.tracer.state import current, is_library, user_location
from ascforge.ir.dtypes import Array, DType
from ascforge.ir.errors import AscforgeError
from ascforge.ir.sizes import FixedSizeNeeded, Size, dims_of, is_fixed, lower, upper, whole

_Binary = Callable[["SymbolicScalar", Any], Any]


def _binary(function: Callable[[Any, Any], Any], *, reflected: bool = False) -> _Binary:
    def method(self: "SymbolicScalar", other: Any) -> Any:
        if isinstance(other, float | np.floating):
            return function(other, int(self)) if reflected else function(int(self), other)
        if not isinstance(other, SymbolicScalar | Size | int | np.integer):
            return NotImplemented
        left, right = (symbolic(other), self) if reflected else (self, symbolic(other))
        if function in (operator.floordiv, operator.mod) and right == 0:
            raise AscforgeError("a symbolic scalar is divided by zero; check the divisor", user_location())
        loops = left._loops | right._loops
        if object in (left._values.dtype, right._values.dtype):
            values = _on_sizes(function, left._values, right._values, loops)
        else:
            values = function(left._values, right._values)
        result = SymbolicScalar._varying(values, loops)
        result._is_int = self._is_int and getattr(other, "_is_int", True)
        return result

    return method


def _on_sizes(function: Callable[[Any, Any], Any], a: Array, b: Array, loops: frozenset[Iteration]) -> Any:
    if np.broadcast(a, b).size > MAX_RUNS:
        raise FixedSizeNeeded(sum(x.flat[0] for x in (a, b)))
    counts = {name: count for loop in loops for name, count in loop.counts.items()}
    rule = ON_SIZES.get(function.__name__)
    each = partial(rule, counts=counts) if rule else function
    return np.frompyfunc(each, 2, 1)(a.astype(object), b.astype(object))


def _as_array(values: Any) -> Array:
    """Of objects only if there is a size among them."""
    array = np.asarray(values, object if isinstance(values, Size) else None)
    return array if array.dtype == object and not is_fixed(array.ravel().tolist()) else array.astype(np.int64)


def _extremum(function: Callable[[Any, Any], Any]) -> _Binary:
    """Not being an operator, it cannot leave an element of a tensor to a reflected method."""
    method = _binary(function)
    return lambda self, other: method(self, symbolic(other) if _is_element(other) else other)


def _is_element(value: Any) -> bool:
    """Whether it is a tensor of one integer, whose value may be had at compile time."""
    dtype = getattr(value, "dtype", None)
    return isinstance(dtype, DType) and not dtype.is_float and set(getattr(value, "shape", [0])) <= {1}


class SymbolicScalar:
    """An integer that may differ from one iteration to the next.

    It holds its value in every iteration, with one array axis for each enclosing loop, innermost first.
    So its arithmetic is exact, and a question about all iterations is one NumPy call.
    A value may be a run-time size. A loop whose count is one has a single entry: a formula of its trip.
    """

    __array_ufunc__ = None
    _is_int = False
    """Whether it stands where a fixed shape would have a Python int, for which `/` does not divide whole."""

    def __init__(self, value: SupportsIndex | str = 0, named: SupportsIndex | None = None) -> None:
        """A name may come before the value."""
        if isinstance(value, str) and named is None:
            raise AscforgeError(
                f"the symbol {value!r} has no value; pass one after the name", user_location()
            )
        value = value if named is None else named
        self._values: Array = _as_array(as_size(value, "a symbolic scalar"))
        self._loops: frozenset[Iteration] = frozenset()
        self._range: range | None = None
        """The whole loop, if this is its index."""

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """So that the user's `isinstance(n, int)` answers as it does for a fixed shape."""
        frame = sys._getframe(1)
        asker = frame.f_back if frame.f_globals.get("__name__") == "abc" else frame
        return int if self._is_int and asker and not is_library(asker) else SymbolicScalar

    @staticmethod
    def _varying(values: Any, loops: frozenset[Iteration]) -> "SymbolicScalar":
        for loop in loops:
            loop.check_open()
        scalar = SymbolicScalar()
        scalar._values, scalar._loops = _as_array(values), loops
        return scalar

    def _across(self, loop: Iteration) -> Array:
        """The values, with the trips of `loop` as the first axis. No deeper loop may be involved."""
        for other in self._loops:
            other.check_open()
        values = self._values.reshape((1,) * (loop.depth + 1 - self._values.ndim) + self._values.shape)
        return np.broadcast_to(values, (1 if loop.counts else loop.trips, *values.shape[1:]))

    @property
    def _key(self) -> Hashable:
        values = self._values
        return values.shape, tuple(values.flat) if values.dtype == object else values.tobytes()

    def __index__(self) -> int:
        size = self._size()
        if not is_fixed(size):
            sign_of = -size if (lower(size), upper(size)) == (0, 1) else None  # as a comparison gives
            current().size_errors.append(error := FixedSizeNeeded(size, sign_of, user_location()))
            raise error
        return size

    def _size(self) -> int:
        """The one value. A loop in which there are several is divided where the value changes."""
        for loop in sorted(self._loops, key=lambda loop: loop.depth):
            loop.check_open()
            if loop.counts and not loop.counts.keys().isdisjoint(dims_of(self._values.ravel().tolist())):
                loop.unroll(f"{user_location()} needs the value of its index")
            if self._values.ndim > loop.depth:
                by_trip = np.moveaxis(self._values, -1 - loop.depth, 0)
                changes = np.diff(by_trip.reshape(len(by_trip), -1), axis=0).any(axis=1)
                if changes.any():
                    reason = f"{user_location()} needs the value of its index"
                    loop.cut((np.flatnonzero(changes) + 1).tolist(), reason)
        return whole(self._values.flat[0])

    __int__ = concrete = __index__

    def is_concrete(self) -> bool:
        return not self._loops

    is_immediate = is_concrete

    def is_symbol(self) -> bool:
        """Whether it is the index of a rolled loop."""
        return bool(self._loops and self._range)

    def is_expression(self) -> bool:
        return bool(self._loops and not self._range)

    def as_variable(self) -> None:
        """Does nothing: its values are exact, so there is no expression to keep short."""

    def simplify(self) -> "SymbolicScalar":
        return self

    def __invert__(self) -> "SymbolicScalar":
        """Logical, as in PyPTO."""
        return symbolic(self == 0)

    def __bool__(self) -> bool:
        nest, truth = current().nest, symbolic(self != 0)
        return nest.decide(truth._size()) if nest and truth._is_open else bool(int(truth))

    @property
    def _is_open(self) -> bool:
        """Whether it depends on an index of a nest, or on a loaded integer."""
        loop = current().loop
        return loop is not None and self._values.dtype == object and loop.owns(self._values.ravel().tolist())

    def __float__(self) -> float:
        return float(int(self))

    def __hash__(self) -> int:
        return hash(int(self))

    def __format__(self, spec: str) -> str:
        return self._text(sys._getframe(1), spec)

    def __str__(self) -> str:
        return self._text(sys._getframe(1), "")

    def _text(self, caller: FrameType, spec: str) -> str:
        """Text such as `f"layer{i}"` may choose a weight, so in user code it counts as a use of the value."""
        if is_library(caller):
            return repr(self)
        if math.prod(lower(loop.trips) for loop in self._loops) > MAX_UNROLLED:
            current().note(f"{user_location()}: as text, the index is {self!r} in every iteration")
            return repr(self)
        return format(int(self), spec)

    def __repr__(self) -> str:
        if self._values.dtype == object:
            return f"<{self._values.flat[0]}>"
        low, high = self._values.min(), self._values.max()
        return str(low) if low == high else f"<{low} to {high}>"

    def __neg__(self) -> "SymbolicScalar":
        return symbolic(0 - self)

    def __pos__(self) -> "SymbolicScalar":
        return self

    def __abs__(self) -> "SymbolicScalar":
        return symbolic(self.max(-self))

    def __truediv__(self, other: Any) -> Any:
        """By an integer it divides whole, as in PyPTO."""
        if isinstance(other, float | np.floating) or (self._is_int and isinstance(other, int | np.integer)):
            return int(self) / other
        return self.__floordiv__(other)

    def __rtruediv__(self, other: Any) -> Any:
        if isinstance(other, float | np.floating) or (self._is_int and isinstance(other, int | np.integer)):
            return other / int(self)
        if isinstance(other, int) and (other % self)._values.any():
            raise AscforgeError(
                f"{other} / {self} would be an integer, since the divisor is symbolic; write {other}.0 or //",
                user_location(),
            )
        return self.__rfloordiv__(other)

    def __pow__(self, other: Any) -> Any:
        return int(self) ** other

    def __rpow__(self, other: Any) -> Any:
        return other ** int(self)

    __add__ = __radd__ = _binary(operator.add)
    __mul__ = __rmul__ = _binary(operator.mul)
    __and__ = __rand__ = _binary(operator.and_)
    __or__ = __ror__ = _binary(operator.or_)
    __sub__, __rsub__ = _binary(operator.sub), _binary(operator.sub, reflected=True)
    __floordiv__, __rfloordiv__ = _binary(operator.floordiv), _binary(operator.floordiv, reflected=True)
    __mod__, __rmod__ = _binary(operator.mod), _binary(operator.mod, reflected=True)
    __lt__, __le__ = _binary(operator.lt), _binary(operator.le)
    __gt__, __ge__ = _binary(operator.gt), _binary(operator.ge)
    __eq__, __ne__ = _binary(operator.eq), _binary(operator.ne)
    min, max = _extremum(np.minimum), _extremum(np.maximum)


def surely(condition: SymbolicScalar) -> bool:
    """For a check of a range, which a nest makes for itself once it knows all its iterations."""
    return not condition._is_open and bool(condition)


def as_int(value: Any, what: str) -> int:
    """A whole float is accepted, since `/` gives one on a static axis and an integer on a dynamic one."""
    if (isinstance(value, float) and value.is_integer()) or _is_element(value):
        value = int(value)
    if not isinstance(value, SymbolicScalar | int | np.integer):
        shown = "a tensor" if hasattr(value, "shape") else repr(value)
        raise AscforgeError(f"{what} is {shown}; give an integer, or one element of an integer tensor")
    if abs(int(value)) >= 2**62:
        raise AscforgeError(f"{what} is {value}, which is too large; give one below 2**62")
    return int(value)


def as_size(value: Any, what: str) -> int:
    """As `as_int`, but it may be a run-time size."""
    value = value._size() if isinstance(value, SymbolicScalar) else value
    return whole(value) if isinstance(value, Size) else as_int(value, what)


def as_sizes(values: Any, what: str) -> tuple[int, ...]:
    items = values if isinstance(values, list | tuple | range) else [values]
    return tuple(as_size(item, f"an entry of {what}") for item in items)


def as_float(value: Any, what: str) -> float:
    if not isinstance(value, SymbolicScalar | int | float | np.integer | np.floating):
        raise AscforgeError(f"{what} is a {type(value).__name__}; give a Python number")
    if not math.isfinite(value):
        raise AscforgeError(f"{what} is {value}; give a finite number")
    return float(value)


def as_ints(values: Any, what: str) -> tuple[int, ...]:
    """One integer counts as a list of one."""
    items = values if isinstance(values, list | tuple | range) else [values]
    return tuple(as_int(item, f"an entry of {what}") for item in items)


def symbolic(value: Any, what: str = "an index") -> SymbolicScalar:
    return value if isinstance(value, SymbolicScalar) else SymbolicScalar(as_size(value, what))


def _builtin_extremum(builtin: Callable[..., Any]) -> Callable[..., Any]:
    def extremum(*args: Any, **options: Any) -> Any:
        if options or len(args) != 2 or not all(isinstance(x, SymbolicScalar | int) for x in args):
            return builtin(*args, **options)
        a, b = map(symbolic, args)
        if (a < b)._values.dtype != object:
            return builtin(*args)
        result = a.min(b) if builtin is min else a.max(b)
        result._is_int = not (a._loops or b._loops) and any(getattr(x, "_is_int", True) for x in args)
        return result

    return extremum


@contextmanager
def with_symbolic_extrema(function: Callable[..., Any]) -> Iterator[None]:
    """Python's `min(top + 16, rows)` asks which is less, and no trace can tell for a free axis.

    PyPTO's parser replaces such a call. Here the function's module has its own `min` and `max` for a while.
    """
    names = getattr(inspect.unwrap(function), "__globals__", {})
    added = {x.__name__: _builtin_extremum(x) for x in (min, max) if x.__name__ not in names}
    names.update(added)
    try:
        yield
    finally:
        for name in added:
            names.pop(name, None)


def start_stop_step(bounds: Sequence[Any]) -> tuple[Any, Any, Any]:
    """From one to three arguments, as `range` takes them."""
    if not 1 <= len(bounds) <= 3 or (len(bounds) == 3 and bounds[2] == 0):
        raise AscforgeError(
            f"{list(bounds)} is no range; give a stop, or a start, a stop and a step other than 0"
        )
    start, stop, step, *_ = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)
    return start, stop, step
