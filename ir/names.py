"""Turns the user's names into C++ identifiers."""

import re
import unicodedata
from functools import lru_cache

DEFAULT_NAME = "model"
"""What the symbols of a build's C API start with."""
_MAX_LENGTH = 28


class Names:
    """Hands out distinct lower-case identifiers.

    A name taken from the model always gets a suffix such as `_ub` before it is printed, which
    keeps it clear of every keyword, macro and AscendC symbol.
    """

    def __init__(self) -> None:
        self._taken: set[str] = set()
        self._last: dict[str, int] = {}

    def fresh(self, text: str, suffix: str = "") -> str:
        stem = identifier(text)
        name = stem + suffix
        while name in self._taken:
            self._last[stem + suffix] = number = self._last.get(stem + suffix, 1) + 1
            name = f"{stem}{'_' if stem[-1].isdigit() else ''}{number}{suffix}"
        self._taken.add(name)
        return name

    def reserve(self, name: str) -> None:
        """Keeps a name that was given elsewhere from being handed out."""
        self._taken.add(name.lower())

    def release(self, name: str) -> None:
        """Lets a name be used again, now that its scope has ended."""
        self._taken.remove(name)


@lru_cache(maxsize=4096)
def identifier(text: str) -> str:
    """Keeps the end of a long name, where exporters put the telling part."""
    plain = unicodedata.normalize("NFKD", text).encode("ascii", "ignore").decode().lower()
    words = re.findall("[a-z0-9]+", plain)
    while len(words) > 1 and len("_".join(words)) > _MAX_LENGTH:
        del words[0]
    stem = "_".join(words)[:_MAX_LENGTH]
    return stem if stem[:1].isalpha() else f"t{stem}"
