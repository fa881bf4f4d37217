"""The rest of PyPTO's names: those that are served without being exported, and those that are refused."""

from collections.abc import Iterable
from types import SimpleNamespace
from typing import Any

from ascforge.compiler.frontend.tracer import (
    arithmetic,
    experimental,
    patterns,
    philox,
    probes,
    reductions,
    scatters,
)
from ascforge.compiler.frontend.tracer.dtypes import OTHER_ENUMS, CachePolicy, ReLuType, as_dtype
from ascforge.compiler.frontend.tracer.elementwise import from_registry
from ascforge.compiler.frontend.tracer.options import ACCESSORS
from ascforge.compiler.frontend.tracer.scalar import SymbolicScalar
from ascforge.compiler.frontend.tracer.tensor import METHODS, UnsupportedError
from ascforge.ir.errors import AscforgeError

# Programs keep tables of every dtype, so these are refused only when a tensor is given one.
_OTHER_DTYPES = (
    *("DT_DOUBLE", "DT_INT4", "DT_UINT64", "DT_BOTTOM", "DT_HF4", "DT_HF8"),
    *("DT_FP8", "DT_FP8E4M3", "DT_FP8E5M2", "DT_FP8E8M0"),
    *("DT_FP4_E2M1", "DT_FP4_E2M1X2", "DT_FP4_E1M2", "DT_FP4_E1M2X2"),
)
_ERRORS = ("PyptoError", "PyptoGeneralError", "FeError", "ParserError", "PyptoRtError")


class Namespace:
    """A part of PyPTO, such as `pypto.frontend`."""

    def __init__(self, name: str, /, **members: Any) -> None:
        self.__name__ = name
        vars(self).update(members)

    def __getattr__(self, name: str) -> Any:
        raise UnsupportedError(f"{self.__name__}.{name}", vars(self))


_SERVED: dict[str, object] = {
    **from_registry(),
    **{
        name: op
        for name, op in METHODS.items()
        if op.__module__ in (arithmetic.__name__, patterns.__name__, scatters.__name__)
    },
    **ACCESSORS,
    **OTHER_ENUMS,
    "CachePolicy": CachePolicy,
    "ConvReLuType": ReLuType,
    "SymInt": int | SymbolicScalar,
    "argsort": reductions.argsort,
    "atomic_add": scatters.atomic_add,
    "bytes_of": lambda dtype: as_dtype(dtype).size,
    "error": Namespace("error", **dict.fromkeys(_ERRORS, AscforgeError)),
    "normal": philox.normal,
    "pass_verify_print": probes.pass_verify_print,
    "pass_verify_save": probes.pass_verify_save,
    "platform": SimpleNamespace(npuarch="DAV_2201"),
    "uniform": philox.uniform,
}


EXPERIMENTAL = {
    **{name: ACCESSORS[name] for name in ("set_operation_options", "get_operation_options")},
    "gather_in_l1": experimental.gather_in_l1,
    "gather_in_ub": experimental.gather_in_ub,
    "online_softmax": experimental.online_softmax,
    "online_softmax_update": experimental.online_softmax_update,
    "transposed_batchmatmul": experimental.transposed_batchmatmul,
}


def lookup(name: str, exported: Iterable[str]) -> Any:
    if name in _SERVED:
        return _SERVED[name]
    if name in _OTHER_DTYPES:
        return name
    raise UnsupportedError(name, [*exported, *_SERVED])
