"""The rest of PyPTO's names: those that are served without being exported, and those that are refused."""

import difflib
from collections.abc import Iterable
from typing import Any

from ascforge.compiler.frontend.tracer.elementwise import from_registry
from ascforge.compiler.frontend.tracer.options import OTHER_SETTERS
from ascforge.compiler.frontend.tracer.state import user_location
from ascforge.compiler.frontend.tracer.tensor import UnsupportedError

_SERVED = {**from_registry(), **OTHER_SETTERS}


def lookup(name: str, exported: Iterable[str]) -> Any:
    if name in _SERVED:
        return _SERVED[name]
    close = difflib.get_close_matches(name, [*exported, *_SERVED], 3, 0.7)
    way_out = f"the nearest names that are: {', '.join(close)}" if close else "compose it from other ops"
    raise UnsupportedError(f"{name} is not supported; {way_out}", user_location())


class Namespace:
    """`pypto.frontend` or `pypto.experimental`."""

    def __init__(self, name: str, /, **members: Any) -> None:
        self.__name__ = name
        vars(self).update(members)

    def __getattr__(self, name: str) -> Any:
        known = ", ".join(member for member in vars(self) if not member.startswith("_"))
        raise UnsupportedError(f"{self.__name__}.{name} is not supported; only {known} are", user_location())
