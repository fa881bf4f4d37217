"""The rest of PyPTO's names: those that are served without being exported, and those that are refused."""

from collections.abc import Iterable
from typing import Any

from ascforge.compiler.frontend.tracer.dtypes import CachePolicy
from ascforge.compiler.frontend.tracer.elementwise import from_registry
from ascforge.compiler.frontend.tracer.options import OTHER_SETTERS
from ascforge.compiler.frontend.tracer.tensor import UnsupportedError

# Programs keep tables of every dtype, so these are refused only when a tensor is given one.
_OTHER_DTYPES = (
    *(
        "DT_DOUBLE",
        "DT_INT4",
        "DT_INT16",
        "DT_UINT16",
        "DT_UINT32",
        "DT_UINT64",
        "DT_BOTTOM",
        "DT_HF4",
        "DT_HF8",
    ),
    *("DT_FP8", "DT_FP8E4M3", "DT_FP8E5M2", "DT_FP8E8M0"),
    *("DT_FP4_E2M1", "DT_FP4_E2M1X2", "DT_FP4_E1M2", "DT_FP4_E1M2X2"),
)
_SERVED: dict[str, object] = {**from_registry(), **OTHER_SETTERS, "CachePolicy": CachePolicy}


def lookup(name: str, exported: Iterable[str]) -> Any:
    if name in _SERVED:
        return _SERVED[name]
    if name in _OTHER_DTYPES:
        return name
    raise UnsupportedError(name, [*exported, *_SERVED])


class Namespace:
    """`pypto.frontend` or `pypto.experimental`."""

    def __init__(self, name: str, /, **members: Any) -> None:
        self.__name__ = name
        vars(self).update(members)

    def __getattr__(self, name: str) -> Any:
        raise UnsupportedError(f"{self.__name__}.{name}", vars(self))
