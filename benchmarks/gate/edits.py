"""Slips that an engineer could make in a kernel's source. They know AscendC's spelling, and no schedule."""

import random
import re
from collections.abc import Callable
from dataclasses import dataclass

_FLOAT = r"(?<![\w.])\d+(?:\.\d*)?(?:e[-+]?\d+)?(?=f\b)"
_EPSILON = r"(?<![\w.])\d(?:\.\d*)?e-(?:0[5-9]|1[0-2])(?=f\b)"
_OTHER_CALL = {"Add": "Sub", "Sub": "Add", "Mul": "Add", "Div": "Mul", "Max": "Min", "Adds": "Muls"}
_TENSOR = r"\w+(?:\[[^\[\]]*\])*"

Change = Callable[[re.Match[str], random.Random], str]
KINDS: dict[str, list[tuple[str, Change]]] = {
    "tail": [
        (r"(?<== )I?Min\([^;]*\)(?=;)", lambda m, rng: f"{m[0]} {rng.choice('+-')} 1"),
        (r"(?<=; )\w+ < [^;]+(?=;)", lambda m, rng: f"{m[0]} - 1"),
        (r"(?<=, )\d{2,}(?=[,)])", lambda m, rng: str(int(m[0]) - rng.choice((1, 4, 8)))),
    ],
    "offset": [
        (r"(?<=_gm\[)[^\[\]]+", lambda m, rng: f"{m[0]} + {rng.choice((1, 8, 16))}"),
        (r"(?<=_ub\[)[^\[\]]+", lambda m, rng: f"{m[0]} + {rng.choice((16, 32))}"),
        (r"(?<=, )\w+_gm(?=,)", lambda m, rng: f"{m[0]}[1]"),
        (r"(?<=\* )\d+\b(?!\.)", lambda m, rng: str(int(m[0]) + rng.choice((-1, 1)))),
    ],
    "constant": [(_FLOAT, lambda m, rng: repr(float(m[0]) * rng.choice((0.5, 1.001, 1.01, 1.1)) or 0.01))],
    "epsilon": [(_EPSILON, lambda m, rng: repr(float(m[0]) * rng.choice((0.0, 0.1, 10.0, 100.0))))],
    "operand": [
        (rf"\b(Sub|Div)\(({_TENSOR}), ({_TENSOR}), ({_TENSOR})", lambda m, _: m.expand(r"\1(\2, \4, \3")),
        (rf"\b(Add|Mul|Max)\(({_TENSOR}), ({_TENSOR}), {_TENSOR}", lambda m, _: m.expand(r"\1(\2, \3, \3")),
        (rf"\b(?:{'|'.join(_OTHER_CALL)})(?=\()", lambda m, _: _OTHER_CALL[m[0]]),
    ],
    "flag": [
        (r"\b(?:PipeBarrier|WaitFlag|CrossCoreWaitFlag)\b[^;]*;", lambda m, _: ";"),
        (r"\b(?:true|false)\b", lambda m, _: str(m[0] == "false").lower()),
        (r"\bCAST_RINT\b", lambda m, rng: rng.choice(("CAST_FLOOR", "CAST_TRUNC"))),
    ],
}


@dataclass(frozen=True)
class Edit:
    text: str
    """The whole file."""
    description: str


def edit(source: str, kind: str, rng: random.Random) -> Edit | None:
    """One slip of that kind, outside the comments, if the source has a place for it."""
    code = re.sub(r"//.*", lambda comment: " " * len(comment[0]), source)
    choices = [(list(re.finditer(pattern, code)), change) for pattern, change in KINDS[kind]]
    if not (choices := [choice for choice in choices if choice[0]]):
        return None
    places, change = rng.choice(choices)
    place = rng.choice(places)
    new, line = change(place, rng), source.count("\n", 0, place.start()) + 1
    return Edit(source[: place.start()] + new + source[place.end() :], f"line {line}: {place[0]} -> {new}")
