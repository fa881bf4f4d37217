"""C++ as text: literals that keep every bit, comments that stay comments, and wrapped lines."""

import math
import re
import textwrap

import numpy as np

from ascforge.ir.dtypes import DType

WIDTH = 110
INDENT = "    "

# Anything that could end a comment, continue it onto the next line or reorder what an editor shows.
_UNSAFE = re.compile(r"[^ -~]|\\|(?<=\?)\?|(?<=\*)/")


def literal(value: float, dtype: DType) -> str:
    """An expression of exactly this type, since a call deduces its element type from its scalar too."""
    if not dtype.is_float:
        return _integer_literal(int(value), dtype)
    with np.errstate(over="ignore"):
        rounded = np.array(value, np.float64).astype(dtype.numpy)
    single = rounded.astype(np.float32)[()]
    if needs_bits(value, dtype):
        bits = int(rounded.view(f"u{dtype.size}"))
        pattern = f"0x{bits:08X}u" if dtype is DType.F32 else f"uint16_t(0x{bits:04X})"
        return f"FromBits<{dtype.ctype}>({pattern} /* {single!s} */)"
    return f"{single!s}f" if dtype is DType.F32 else f"half({single!s}f)"


def needs_bits(value: float, dtype: DType) -> bool:
    """Device code has no literal for infinity or NaN, and A2's scalar unit cannot convert to bfloat16_t."""
    if not dtype.is_float:
        return False
    with np.errstate(over="ignore"):
        return dtype is DType.BF16 or not math.isfinite(np.array(value, np.float64).astype(dtype.numpy))


def _integer_literal(value: int, dtype: DType) -> str:
    # `-2147483648` negates a wider literal, and no signed literal is wide enough for the int64 minimum.
    if dtype in (DType.I32, DType.I64) and value == dtype.extremes[0]:
        return f"INT{8 * dtype.size}_MIN"
    if dtype is DType.I32:
        return str(value)
    return f"{value}u" if dtype is DType.U32 else f"{dtype.ctype}({value})"


def harmless(text: str) -> str:
    """The user's text in printable ASCII, fit for a comment."""
    return _UNSAFE.sub(lambda match: f"<U+{ord(match[0]):04X}>", text)


def comment(text: str, depth: int = 0, hang: int = 0) -> list[str]:
    """`hang` indents every line but the first."""
    lead = INDENT * depth + "// "
    lines = textwrap.wrap(
        harmless(text),
        WIDTH,
        initial_indent=lead,
        subsequent_indent=lead + " " * hang,
        break_on_hyphens=False,
    )
    return lines or [lead.rstrip()]


def wrap(code: str, depth: int = 0) -> list[str]:
    """Indents one line of code, and breaks it while it is too long."""
    text = code.lstrip()
    lead = INDENT * depth + code[: len(code) - len(text)]
    lines, indent = [], lead
    while len(indent + text) > WIDTH and (at := _best_break(text, WIDTH - len(indent))):
        lines.append(indent + text[:at].rstrip())
        text, indent = text[at:].lstrip(), lead + INDENT
    return [*lines, indent + text]


def _best_break(text: str, room: int) -> int | None:
    """The last of the outermost commas that fit; failing that, an operator or a bracket."""
    candidates = []
    nesting = 0
    for at, char in enumerate(text[:room], 1):
        nesting += (char in "({[") - (char in ")}]")
        if char == ",":
            candidates.append((0, nesting, -at))
        elif char in "=+-*/%?:" and text[at - 2 : at + 1] == f" {char} ":
            candidates.append((1, nesting, -at))
        elif char in "({" and text[at : at + 1] != ")":
            candidates.append((2, nesting, -at))
    return -min(candidates)[2] if candidates else None
