"""Run-time sizes: whole numbers that are known only at the launch.

A `Dim` is a free axis with a range, and a `Size` is a polynomial of dims and of their quotients, minima and
maxima. A size stands wherever an int can, and the type checker takes it for one. What would need its value,
such as `range(size)` or a comparison that the ranges leave open, raises `FixedSizeNeeded`. So no value is
ever baked in unnoticed. `==` compares formulas: a size that is 1 at times is not equal to 1.
"""

import math
import operator
from binascii import crc_hqx
from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, fields, is_dataclass, replace
from enum import Enum
from functools import cache, cached_property, lru_cache, reduce
from numbers import Integral, Real
from typing import Any, NoReturn, TypeAlias, TypeVar, cast

import numpy as np

from ascforge.ir.errors import AscforgeError
from ascforge.ir.names import identifier

T = TypeVar("T")
Binding: TypeAlias = Mapping[str, int | tuple[int, int]]
"""For some dims, by name: a value, another size, or a narrower range."""

_MOST_ENUMERATED = 2**17


@dataclass(frozen=True)
class Dim:
    name: str
    low: int
    high: int
    tuned: int = 0
    """The value that schedules are tuned for, if it is not `high`."""

    @property
    def identifier(self) -> str:
        """Its name in C. A checksum keeps apart the names that differ only in what C cannot spell."""
        stem = identifier(self.name)
        if self.name.isascii() and self.name.isupper() and self.name.lower() == stem:
            return f"dim_{self.name}"
        return f"dim_{stem}" if stem == self.name else f"dim_{stem}_{crc_hqx(self.name.encode(), 0):04x}"

    @property
    def dims(self) -> dict[str, "Dim"]:
        return {self.name: self}

    def __str__(self) -> str:
        return self.name


@dataclass(frozen=True)
class Compound:
    """What a polynomial cannot say. `op` is "//", which rounds down, "min" or "max"."""

    op: str
    left: int
    right: int
    _hash: int = field(init=False, compare=False, repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "_hash", hash((self.op, self.left, self.right)))

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def dims(self) -> dict[str, Dim]:
        return dims_of((self.left, self.right))

    @cached_property
    def _text(self) -> str:
        if self.op != "//":
            return f"{self.op}({self.left}, {self.right})"
        left, right = (str(x) if str(x).isalnum() else f"({x})" for x in (self.left, self.right))
        return f"{left}//{right}"

    def __str__(self) -> str:
        return self._text


Atom: TypeAlias = Dim | Compound
Monomial: TypeAlias = tuple[Atom, ...]
Terms: TypeAlias = Mapping[Monomial, int]


class FixedSizeNeeded(AscforgeError):  # noqa: N818 (the compiler answers it by splitting a range)
    """`sign_of` is the size whose sign is open, if that is all that is needed."""

    def __init__(self, size: int, sign_of: int | None = None, where: str | None = None) -> None:
        self.dims, self.sign_of = tuple(dims_of(size).values()), sign_of
        options = " ".join(f"--dim {x.name}={x.high}" for x in self.dims)
        advice = f"fix the axis, as with {options}" + (", or narrow its range" if sign_of else "")
        super().__init__(
            f"it has no rule for a size that is known only at run time ({format_dims(size)}); {advice}", where
        )


def _number(x: object) -> Any:
    """An operand as a size or a plain int, or None."""
    return x if isinstance(x, int | Size) else int(x) if isinstance(x, Integral) else None


def _arithmetic(function: Callable[[int, int], int]) -> Callable[["Size", Any], Any]:
    def method(self: Any, other: Any) -> Any:
        if (number := _number(other)) is not None:
            return function(self, number)
        return self.__float__() if isinstance(other, Real) else NotImplemented

    return method


def _comparison(below_zero: Callable[[Any, Any], int]) -> Callable[["Size", Any], Any]:
    def method(self: Any, other: Any) -> Any:
        if isinstance(other, float):
            answers = {below_zero(end, other) < 0 for end in self.bounds} if other % 1 == 0 else set()
            return answers.pop() if len(answers) == 1 else self.__float__()
        if (number := _number(other)) is None:
            return NotImplemented
        difference = below_zero(self, number)
        if lower(difference) < 0 <= upper(difference):
            raise FixedSizeNeeded(difference, difference)
        return upper(difference) < 0

    return method


class Size:
    """It is never constant: arithmetic whose result is known gives an int."""

    def __init__(self, terms: Terms) -> None:
        self.terms = terms
        self._hash = hash(frozenset(terms.items()))

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Size) and self._hash == other._hash and self.terms == other.terms

    @_arithmetic
    def __add__(self: Any, other: int) -> int:
        return _add(self, other)

    @_arithmetic
    def __mul__(self: Any, other: int) -> int:
        return _multiply(self, other)

    @_arithmetic
    def __floordiv__(self: Any, other: int) -> int:
        return _divide(self, other)

    @_arithmetic
    def __rfloordiv__(self: Any, other: int) -> int:
        return _divide(other, self)

    __radd__, __rmul__ = __add__, __mul__
    __sub__ = _arithmetic(lambda a, b: a + -b)
    __rsub__ = _arithmetic(lambda a, b: b + -a)
    __mod__ = _arithmetic(lambda a, b: a - a // b * b)
    __rmod__ = _arithmetic(lambda a, b: b - b // a * a)
    __divmod__ = _arithmetic(lambda a, b: cast(int, (a // b, a % b)))
    __pow__ = _arithmetic(lambda a, b: math.prod([a] * b) if b >= 0 else int(a))
    __truediv__ = __rtruediv__ = _arithmetic(lambda a, b: int(a))
    __lt__ = _comparison(lambda a, b: a - b)
    __le__ = _comparison(lambda a, b: a - b - 1)
    __gt__ = _comparison(lambda a, b: b - a)
    __ge__ = _comparison(lambda a, b: b - a - 1)

    def __neg__(self) -> Any:
        return _multiply(self, -1)

    def __abs__(self) -> Any:
        return self if self >= 0 else -self

    def __index__(self) -> NoReturn:
        raise FixedSizeNeeded(cast(int, self))

    __int__ = __float__ = __index__

    @cached_property
    def dims(self) -> dict[str, Dim]:
        found = {name: x for monomial in self.terms for atom in monomial for name, x in atom.dims.items()}
        return dict(sorted(found.items()))

    @property
    def bounds(self) -> tuple[int, int]:
        return _bounds(self)

    def ordered(self) -> list[tuple[Monomial, int]]:
        """The terms as they are printed: those that are added first, and the constant last."""
        return sorted(self.terms.items(), key=lambda term: (not term[0], term[1] < 0, _rank(term[0])))

    @cached_property
    def _text(self) -> str:
        text = ""
        for monomial, factor in self.ordered():
            bare = len(monomial) == 1 and factor == 1
            atoms = [f"({x})" if "//" in str(x) and not bare else str(x) for x in monomial]
            shown = "*".join([str(abs(factor))] * (abs(factor) != 1 or not monomial) + atoms)
            text += ("-" if factor < 0 else "+" if text else "") + shown
        return text

    def __repr__(self) -> str:
        return self._text

    def __format__(self, spec: str) -> str:
        return self._text


def dim(name: str, low: int, high: int, tuned: int = 0) -> int:
    return low if low == high else _of_atom(Dim(name, low, high, tuned * (tuned != high)))


def _of_atom(atom: Atom) -> int:
    return cast(int, Size({(atom,): 1}))


def _terms(x: Any) -> Terms:
    return x.terms if isinstance(x, Size) else {(): x} if x else {}


def _of_terms(terms: Terms) -> int:
    kept = {monomial: factor for monomial, factor in terms.items() if factor}
    return cast(int, Size(kept)) if any(kept) else kept.get((), 0)


def _rank(monomial: Monomial) -> tuple[int, list[str]]:
    """Higher degrees come first."""
    return -len(monomial), [str(atom) for atom in monomial]


@lru_cache(maxsize=2**16)
def _add(a: int, b: int) -> int:
    total = dict(_terms(a))
    for monomial, factor in _terms(b).items():
        total[monomial] = total.get(monomial, 0) + factor
    return _of_terms(total)


@lru_cache(maxsize=2**16)
def _multiply(a: int, b: int) -> int:
    total: dict[Monomial, int] = {}
    for first, factor in _terms(a).items():
        for second, other in _terms(b).items():
            monomial = tuple(sorted(first + second, key=str))
            total[monomial] = total.get(monomial, 0) + factor * other
    return _of_terms(total)


def _without(monomial: Monomial, part: Monomial) -> Monomial | None:
    rest = list(monomial)
    for atom in part:
        if atom not in rest:
            return None
        rest.remove(atom)
    return tuple(rest)


def _leading(x: int) -> tuple[Monomial, int]:
    return min(_terms(x).items(), key=lambda term: _rank(term[0]))


def _long_division(a: int, b: int) -> int:
    """The part of `a / b` that is a polynomial with whole coefficients."""
    lead, by = _leading(b)
    quotient, rest = 0, a
    while rest:
        monomial, factor = _leading(rest)
        if (others := _without(monomial, lead)) is None or factor % by:
            rest -= _of_terms({monomial: factor})
        else:
            step = _of_terms({others: factor // by})
            quotient, rest = quotient + step, rest - step * b
    return quotient


@lru_cache(maxsize=2**16)
def _divide(a: int, b: int) -> int:
    """In a form that is the same for the usual ways to spell one quotient."""
    if upper(b) < 0:
        return -a // -b
    whole = _long_division(a, b)
    rest = a - whole * b
    if not rest:
        return whole
    if not b > 0:
        raise ZeroDivisionError(f"{a} // {b}")
    if is_fixed(b) and not is_fixed(rest) and _rises(-a):
        return -((b - 1 - a) // b)
    if is_fixed(b) and not (is_fixed(rest) or _rises(whole)) and _rises(a):
        whole, rest = 0, a  # apart, they would have loose bounds
    if not is_fixed(rest) and _leading(rest)[1] < 0 and (is_fixed(b) or _leading(b)[0] not in _terms(rest)):
        return whole - (b - 1 - rest) // b
    if not is_fixed(b):
        carry = next((x for x in (0, -1) if lower(rest - x * b) >= 0 and upper(rest - x * b - b) < 0), None)
        if carry is not None:
            return whole + carry
        if whole and lower(rest) >= 0:
            return whole + rest // b
        common = gcd(a, b)
        return _compound("//", a, b) if common == 1 else (a // common) // (b // common)
    carry, constant = divmod(_terms(rest).get((), 0), b)
    varying = rest - carry * b - constant
    if not varying:
        return whole + carry
    if (common := math.gcd(b, *_terms(varying).values())) > 1:
        return whole + carry + (varying // common + constant // common) // (b // common)
    (((inner, *others), factor), *more) = _terms(varying).items()
    if isinstance(inner, Compound) and inner.op == "//" and factor == 1 and not (others or more):
        return whole + carry + (inner.left + constant * inner.right) // (inner.right * b)
    return whole + carry + _compound("//", varying + constant, b)


def _compound(op: str, left: int, right: int) -> int:
    size = _of_atom(Compound(op, left, right))
    return lower(size) if lower(size) == upper(size) else size


def smaller(a: int, b: int) -> int:
    return a if _never_above(a, b) else b if _never_above(b, a) else _extreme("min", a, b)


def larger(a: int, b: int) -> int:
    return b if _never_above(a, b) else a if _never_above(b, a) else _extreme("max", a, b)


def _never_above(a: int, b: int) -> bool:
    return upper(a) <= lower(b) or upper(a - b) <= 0


def _extreme(op: str, a: int, b: int) -> int:
    """A common factor stays outside, where it shows what the result is a multiple of."""
    common = gcd(a, b)
    return common * _compound(op, *sorted((a // common, b // common), key=_operand_order))


def _operand_order(x: int) -> tuple[bool, str]:
    return is_fixed(x), str(x)


def capped(n: int, most: int) -> int:
    """The smaller one if that is always the same, and otherwise `n`: for room, which need not be tight."""
    return most if _never_above(most, n) else n


def gcd(*numbers: int) -> int:
    """The greatest common divisor that the formulas show."""
    if is_fixed(numbers):
        return math.gcd(*numbers)
    return _gcd(numbers)


@lru_cache(maxsize=2**14)
def _gcd(numbers: tuple[int, ...]) -> int:
    content = math.gcd(*(factor for x in numbers for factor in _terms(x).values()))
    primitives = (x // math.gcd(*_terms(x).values()) for x in numbers if not is_fixed(x))
    atoms = (_of_atom(atom) for x in numbers for monomial in _terms(x) for atom in monomial)
    for factor in () if any(x and is_fixed(x) for x in numbers) else dict.fromkeys((*primitives, *atoms)):
        if all(_long_division(x, factor) * factor == x for x in numbers) and lower(factor) > 0:
            return factor * gcd(*(x // factor for x in numbers))
    return content


def lower(n: int) -> int:
    """It is never less than this."""
    return _bounds(n)[0] if isinstance(n, Size) else n


def upper(n: int) -> int:
    """It is never more than this, so buffers are made for it."""
    return _bounds(n)[1] if isinstance(n, Size) else n


def typical(x: T) -> T:
    """At the sizes to estimate times for. Nothing that has to be right may rest on it."""
    return x if isinstance(x, int) else map_sizes(x, _typical)


@lru_cache(maxsize=2**16)
def _typical(size: Size) -> int:
    return cast(int, bind(size, tuned_sizes(size.dims)))


def upper_ends(dims: Mapping[str, Dim]) -> dict[str, int]:
    return {name: x.high for name, x in dims.items()}


def tuned_sizes(dims: Mapping[str, Dim]) -> dict[str, int]:
    return {name: x.tuned or x.high for name, x in dims.items()}


@lru_cache(maxsize=2**16)
def _bounds(size: Size) -> tuple[int, int]:
    """By interval arithmetic, with each dim in turn at all its values. For one dim that is exact."""
    scale, constant = (
        math.gcd(*(by for monomial, by in size.terms.items() if monomial)),
        size.terms.get((), 0),
    )
    scale *= 1 if _leading(cast(int, size))[1] > 0 else -1
    if (scale, constant) != (1, 0):
        ends = _bounds(Size({monomial: by // scale for monomial, by in size.terms.items() if monomial}))
        low, high = sorted(end * scale + constant for end in ends)
        return low, high
    pivots = [] if _rises(size) else [x for x in size.dims.values() if x.high - x.low < _MOST_ENUMERATED]
    found = [_interval(size, pivot) for pivot in pivots] or [_interval(size, None)]
    low, high = max(int(np.min(low)) for low, _ in found), min(int(np.max(high)) for _, high in found)
    if not _rises(size) and (len(pivots) < len(size.dims) or (len(pivots) > 1 and low < 0 < high)):
        for least, most in _by_remainder(size):
            low, high = max(low, least), min(high, most)
    return low, high


def _by_remainder(size: Size) -> list[tuple[int, int]]:
    """Where no one dim can be gone through: `a // b` is `(a - r) / b` for some `r`, and `a` may then
    cancel."""
    for atom in (atom for monomial in size.terms for atom in monomial):
        if isinstance(atom, Compound) and atom.op == "//" and is_fixed(atom.right):
            factor = _long_division(cast(int, size), _of_atom(atom))
            if all(atom not in monomial for monomial in _terms(factor)):
                rest = cast(int, size) - factor * _of_atom(atom)
                scaled = rest * atom.right + factor * (atom.left - dim(f"{atom} left", 0, atom.right - 1))
                return [(-(-lower(scaled) // atom.right), upper(scaled) // atom.right)]
    return []


@lru_cache(maxsize=2**16)
def _rises(size: Any) -> bool:
    """Whether it is sure never to fall as a dim grows."""
    atoms = {atom for monomial in _terms(size) for atom in monomial if isinstance(atom, Compound)}
    return all(
        _rises(x.left) and (is_fixed(x.right) if x.op == "//" else _rises(x.right)) for x in atoms
    ) and all(factor >= 0 for monomial, factor in _shifted(size, None).items() if monomial)


_Interval: TypeAlias = tuple[Any, Any]


def _shifted(size: Any, pivot: Dim | None) -> dict[Monomial, Any]:
    """The polynomial in how far each atom lies above its least value, so that none is negative.

    What follows from the pivot alone goes into the coefficients, where it can cancel.
    """
    shifted: dict[Monomial, Any] = {}
    for monomial, factor in _terms(size).items():
        terms: list[tuple[Monomial, Any]] = [((), factor)]
        for atom in monomial:
            known = pivot is not None and atom.dims.keys() == {pivot.name}
            least = _atom_interval(atom, pivot)[0]
            terms = [(x, by * least) for x, by in terms] + [((*x, atom), by) for x, by in terms if not known]
        for rest, by in terms:
            shifted[rest] = shifted.get(rest, 0) + by
    return shifted


def _interval(size: Any, pivot: Dim | None) -> _Interval:
    terms = _shifted(size, pivot)
    low = high = terms.pop((), 0)
    for monomial, factor in terms.items():
        reach = factor * math.prod(b - a for a, b in (_atom_interval(atom, pivot) for atom in monomial))
        low, high = low + reach * (reach < 0), high + reach * (reach > 0)
    return low, high


@lru_cache(maxsize=2048)
def _atom_interval(atom: Atom, pivot: Dim | None) -> _Interval:
    if isinstance(atom, Dim):
        return (np.arange(atom.low, atom.high + 1),) * 2 if atom == pivot else (atom.low, atom.high)
    left, right = ((lower(x), upper(x)) for x in (atom.left, atom.right))
    if pivot is not None and pivot.name in atom.dims:
        left, right = np.clip(_ends(atom.left, pivot), *left), np.clip(_ends(atom.right, pivot), *right)
    function: Any = {"//": operator.floordiv, "min": np.minimum, "max": np.maximum}[atom.op]
    low, high = _corners(function, left, right)
    return (low, high) if np.ndim(low) else (int(low), int(high))


def _ends(size: int, pivot: Dim) -> Any:
    return np.broadcast_arrays(*_interval(size, pivot))


def _corners(function: Callable[[Any, Any], Any], a: Any, b: Any) -> _Interval:
    values = [function(x, y) for x in a for y in b]
    return reduce(np.minimum, values), reduce(np.maximum, values)


def _sizes_in(x: object) -> Iterator[Size]:
    if isinstance(x, Size):
        yield x
    elif isinstance(x, tuple | list | dict):
        for item in x.values() if isinstance(x, dict) else x:
            if not isinstance(item, int):
                yield from _sizes_in(item)
    elif names := _fields_of(cast(Any, type(x))):
        yield from _sizes_in([getattr(x, name) for name in names])


@cache
def _fields_of(kind: type) -> tuple[str, ...]:
    """Those of a dataclass that is nothing but its fields. A node has an identity too."""
    plain = is_dataclass(kind) and cast(Any, kind).__eq__ is not object.__eq__
    return tuple(member.name for member in fields(kind)) if plain else ()


def is_fixed(x: object) -> bool:
    """Like `dims_of` and `bind`, it looks inside tuples, lists, dicts and plain dataclasses."""
    return isinstance(x, int) or next(_sizes_in(x), None) is None


def dims_of(x: object) -> dict[str, Dim]:
    return {name: found for size in _sizes_in(x) for name, found in size.dims.items()}


def map_sizes(x: T, change: Callable[[Size], Any]) -> T:
    """What holds no size stays the same object."""
    if isinstance(x, int | str | Enum):
        return x
    if isinstance(x, Size):
        return cast(T, change(x))
    if isinstance(x, tuple | list):
        items = [map_sizes(item, change) for item in x]
        return x if all(map(operator.is_, items, x)) else cast(T, type(x)(items))
    if isinstance(x, dict) or (names := _fields_of(cast(Any, type(x)))):
        members: Any = x
        old = members if isinstance(x, dict) else {name: getattr(x, name) for name in names}
        new = {key: value for key, item in old.items() if (value := map_sizes(item, change)) is not item}
        if new:
            return cast(T, {**old, **new} if isinstance(x, dict) else replace(members, **new))
    return x


def bind(x: T, sizes: Binding) -> T:
    """Dims that `sizes` does not name stay free."""

    binding = tuple(sizes.items())
    return map_sizes(x, lambda size: _bound(size, binding))


@lru_cache(maxsize=2**14)
def _bound(size: Size, binding: tuple[tuple[str, int | tuple[int, int]], ...]) -> int:
    sizes = dict(binding)

    def atom_value(atom: Atom) -> int:
        if isinstance(atom, Compound):
            function = {"//": operator.floordiv, "min": smaller, "max": larger}[atom.op]
            return cast(int, function(bind(atom.left, sizes), bind(atom.right, sizes)))
        value = sizes.get(atom.name, _of_atom(atom))
        return dim(atom.name, *value) if isinstance(value, tuple) else value

    return sum(factor * math.prod(map(atom_value, monomial)) for monomial, factor in size.terms.items())


def format_range(extent: int) -> str:
    """As `--dim` takes it."""
    return str(extent) if is_fixed(extent) else f"{lower(extent)}..{upper(extent)}"


def format_dims(x: object) -> str:
    return " and ".join(f"{name} = {axis.low}..{axis.high}" for name, axis in dims_of(x).items())


def advice_to_lengthen(shortfall: int) -> str:
    """For an axis that is too short wherever this size is positive."""
    for name, x in dims_of(shortfall).items():
        starts = range(x.low, x.high + 1)
        at = bisect_left(starts, True, key=lambda low: upper(bind(shortfall, {name: (low, x.high)})) <= 0)
        if at < len(starts):
            return f"start the range of {name} at {starts[at]}"
    return "make the axis longer"


def whole(n: Any) -> int:
    """`int(n)` for NumPy's integers, which leaves a size as it is."""
    return cast(int, n) if isinstance(n, Size) else int(n)
