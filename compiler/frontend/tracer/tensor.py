"""The tensor that user code holds."""

import difflib
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from types import MappingProxyType
from typing import Any

import numpy as np

from ascforge.compiler.frontend.tracer.declaration import Declaration, is_shape
from ascforge.compiler.frontend.tracer.dtypes import (
    Axis,
    TileOpFormat,
    as_array,
    as_dtype,
    converted,
    default_dtype,
)
from ascforge.compiler.frontend.tracer.iteration import NeedsValues
from ascforge.compiler.frontend.tracer.nodes import evaluate
from ascforge.compiler.frontend.tracer.scalar import SymbolicScalar
from ascforge.compiler.frontend.tracer.state import (
    TraceScope,
    current,
    follows_pypto,
    user_call,
    user_location,
)
from ascforge.compiler.frontend.tracer.storage import Storage
from ascforge.ir.builder import Builder
from ascforge.ir.dtypes import Array, DType, Shape, TensorType
from ascforge.ir.errors import AscforgeError
from ascforge.ir.graph import Node, Origin, upstream
from ascforge.ir.limits import check_size
from ascforge.ir.sizes import is_fixed

METHODS: dict[str, Callable[..., Any]] = {}
"""The functions that take a tensor first, by name. The modules that define them fill this in."""

_Operator = Callable[..., "Tensor"]


class UnsupportedError(AscforgeError, AttributeError):
    """A name that we lack. Also an AttributeError, so that `hasattr` works."""

    def __init__(self, name: str, known: Iterable[str]) -> None:
        public = [other for other in known if not other.startswith("_")]
        close = difflib.get_close_matches(name.rpartition(".")[2], public, 3, 0.7)
        way_out = f"the nearest that are: {', '.join(close)}" if close else "compose it from other ops"
        super().__init__(f"{name} is not supported; {way_out}", user_location())

    def __reduce__(self) -> tuple[Any, ...]:
        return AscforgeError, (self.message, self.where)


def _operator(name: str) -> _Operator:
    return lambda *operands: METHODS[name](*operands)


def _reflected(name: str) -> _Operator:
    return lambda right, left: METHODS[name](left, right)


def _equality(name: str) -> _Operator:
    """`typing` compares annotations with None and with classes."""
    return lambda x, y: NotImplemented if isinstance(y, type | str | None) else METHODS[name](x, y)


def _in_place(name: str) -> _Operator:
    """In PyPTO `h += b` only rebinds the name."""

    def update(self: "Tensor", other: Any) -> "Tensor":
        with user_call(name):
            result: Tensor = METHODS[name](self, other)
            if follows_pypto() or (result._shape, result.dtype) != (self._shape, self.dtype):
                return result
            self.move(result)
        return self

    return update


class Tensor:
    """A declaration (`Tensor([2, 3], DT_FP32)`), a value (`Tensor([1.0, 2.0])`), or the result of an op.

    Every op that takes a tensor first is also a method.
    """

    __array_ufunc__ = None  # so that `array + tensor` comes to us

    _declaration = Declaration()
    _storage: Storage | None = None
    """The valid elements. A declaration with free axes has none."""
    _shape: Shape = ()
    """Larger than the storage's in a tail block."""
    _was_read = _was_written = _is_argument = False
    _table: Array | None = None
    """The values of an argument that is compiled in, whose elements are symbolic scalars."""
    _doubles: "tuple[Tensor, ...]" = ()
    """Those that may be this very object in plain Python, depending on how a loop went."""
    _is_loaded = False
    """Whether its elements are symbolic scalars that a nest reads at run time."""
    _cache_policies: Mapping[object, bool] = MappingProxyType({})
    _source: Any = None
    """The torch tensor that this was made from."""

    def __init__(
        self,
        shape: Any = None,
        dtype: Any = None,
        name: str = "",
        format: TileOpFormat | None = None,
        data_ptr: int | None = None,
        device: Any = None,
        ori_shape: Any = None,
    ) -> None:
        self.name = name
        self._scope = current().innermost
        self._aliases = [self]
        with user_call("tensor") as origin:
            if data_ptr is not None:
                raise AscforgeError("data_ptr is not supported; pass the array in place of the shape")
            given = None if dtype is None else as_dtype(dtype)
            format = format or TileOpFormat.TILEOP_ND
            if shape is None or is_shape(shape):
                implied = bool(shape) and given is None and not follows_pypto()
                declaration = Declaration.of(shape or (), DType.F32 if implied else given, format)
                self._declare(replace(declaration, implied=implied), origin)
            else:
                self._declaration = Declaration(format=format)
                self._hold(_value_node(shape, given, origin))

    def __class_getitem__(cls, key: Any) -> "Tensor":
        """`Tensor[[2, 3], DT_FP32]`. The items may come in any order, and any may be left out."""
        shape: Any = ()
        dtype, format = None, TileOpFormat.TILEOP_ND
        with user_call("Tensor") as origin:
            for item in key if isinstance(key, tuple) else (key,):
                if is_shape(item):
                    shape = item
                elif isinstance(item, TileOpFormat):
                    format = item
                elif item is not ...:
                    dtype = as_dtype(item)
            tensor = cls()
            tensor._declare(Declaration.of(shape, dtype, format), origin)
        return tensor

    @classmethod
    def _of(cls, node: Node, shape: Shape | None = None) -> "Tensor":
        tensor = cls.__new__(cls)
        tensor.name, tensor._scope, tensor._aliases = "", current().innermost, [tensor]
        tensor._hold(node, shape)
        return tensor

    def _declare(self, declaration: Declaration, origin: Origin) -> None:
        self._declaration = declaration
        if declaration.shape is not None:
            type = TensorType(declaration.dtype or DType.F32, declaration.shape)
            check_size(type, "the tensor")
            # PyPTO's programs fill a part of a buffer, compute on all of it, and drop the rest later.
            self._hold(Node("unwritten", (), type, origin, {"may_pad": follows_pypto()}))

    def _about_to_change(self) -> None:
        """Whether its doubles change too is not known, so they can no longer be used."""
        for double in self._doubles:
            double._scope = TraceScope()
            double._scope.closed = True

    def _hold(self, node: Node, shape: Shape | None = None) -> None:
        self._storage, self._shape = Storage(node), node.shape if shape is None else shape

    @property
    def _contents(self) -> Storage:
        if self._storage is None:
            raise AscforgeError(
                f"{self._declaration} only declares a parameter; give it a full shape, or values",
                user_location(),
            )
        return self._storage

    @property
    def _has_value(self) -> bool:
        sources = [] if self._scope else upstream([self._contents.read(Builder()).node])
        return bool(sources) and not any(node.op in ("unwritten", "input") for node in sources)

    @property
    def shape(self) -> list[Any]:
        """An entry is a SymbolicScalar where the axis was declared DYNAMIC."""
        if self._storage is None:
            return list(self._declaration.axes)
        axes = map(self._declaration.axis, range(self.dim))
        return list(map(_shown_extent, axes, self._shape))

    @property
    def valid_shape(self) -> list[SymbolicScalar]:
        extents: list[SymbolicScalar] = METHODS["_valid_shape"](self)
        return extents

    @property
    def dim(self) -> int:
        """The rank."""
        return len(self._shape if self._storage else self._declaration.axes)

    ndim = dim

    @property
    def dtype(self) -> DType:
        return self._storage.type.dtype if self._storage else self._declaration.dtype or DType.F32

    @property
    def format(self) -> TileOpFormat:
        return self._declaration.format

    @property
    def id(self) -> int:
        return id(self)

    @property
    def T(self) -> "Tensor":  # noqa: N802
        result: Tensor = self.permute(range(self.dim)[::-1])
        return result

    def numpy(self) -> Array:
        """Compiles and runs what this tensor was computed by."""
        with user_call("numpy"):
            if self._scope:
                return self._value_while_traced()
            if not self._has_value:
                raise AscforgeError(
                    f"{self._contents.type} comes from a tensor that was declared but given no values; "
                    "a flat list of ints is a shape, so pass floats, nested lists or an array"
                )
            return evaluate(self._contents.read(Builder()).node)

    def _value_while_traced(self) -> Array:
        """Only integer arguments are worth compiling in: lengths and tables, and not the data itself."""
        assert self._scope is not None
        self._scope.check_open()
        node = self._contents.read(current().builder).node
        if node.is_constant:
            return np.array(node.data)
        sources = upstream([node])
        leaves = [source for source in sources if not source.inputs and not source.is_constant]
        if any(leaf.op != "input" or leaf.dtype.is_float for leaf in leaves):
            raise AscforgeError(
                f"{self._contents.type} has no value while its function is traced; "
                "choose between values with where(), or return the tensor and use it outside"
            )
        if leaves:
            raise NeedsValues([leaf.attrs["name"] for leaf in leaves], user_location())
        for loop in current().iterations:
            loop.unroll(f"{user_location()} needs the value of an element")
        return evaluate(node)

    def is_empty(self) -> bool:
        """Whether it was declared without a shape."""
        return self._storage is None

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.asarray(self.numpy(), dtype)

    def item(self) -> Any:
        """The one element, as a Python number."""
        values = self.numpy()
        if values.size != 1:
            raise AscforgeError(
                f"{self._contents.type} is not one number; reduce it, or call numpy()", user_location()
            )
        return values.item()

    def tolist(self) -> Any:
        return self.numpy().tolist()

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if spec else repr(self)

    def __bool__(self) -> bool:
        return bool(self.item())

    def __float__(self) -> float:
        return float(self.item())

    def __int__(self) -> int:
        return int(self.item())

    __index__ = __int__

    def __len__(self) -> int:
        if not self._shape:
            raise TypeError("a tensor with no axes has no length")
        return self._shape[0]

    def __iter__(self) -> Iterator["Tensor"]:
        return (self[row] for row in range(len(self)))

    def __repr__(self) -> str:
        if self._storage is None:
            return f"Tensor({self._declaration})"
        if not self._has_value:
            return f"Tensor({self._storage.type})"
        return f"Tensor({np.array2string(self.numpy(), separator=', ', prefix='Tensor(')}, {self.dtype})"

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name.startswith("_"):
            raise AttributeError(name)
        if name not in METHODS:
            raise UnsupportedError(f"Tensor.{name}", METHODS)
        return partial(METHODS[name], self)

    def __getitem__(self, key: Any) -> "Tensor":
        result: Tensor = METHODS["_get_item"](self, key)
        return result

    def __setitem__(self, key: Any, value: Any) -> None:
        METHODS["_set_item"](self, key, value)

    def __pos__(self) -> "Tensor":
        return self

    __hash__ = object.__hash__
    __neg__, __abs__, __invert__ = _operator("neg"), _operator("abs"), _operator("invert")
    __add__, __radd__, __iadd__ = _operator("add"), _reflected("add"), _in_place("add")
    __sub__, __rsub__, __isub__ = _operator("sub"), _reflected("sub"), _in_place("sub")
    __mul__, __rmul__, __imul__ = _operator("mul"), _reflected("mul"), _in_place("mul")
    __truediv__, __rtruediv__, __itruediv__ = _operator("div"), _reflected("div"), _in_place("div")
    __floordiv__, __rfloordiv__ = _operator("floor_div"), _reflected("floor_div")
    __mod__, __rmod__ = _operator("remainder"), _reflected("remainder")
    __pow__, __rpow__ = _operator("pow"), _reflected("pow")
    __matmul__, __rmatmul__ = _operator("matmul"), _reflected("matmul")
    __and__, __rand__ = _operator("logical_and"), _reflected("logical_and")
    __or__, __ror__ = _operator("logical_or"), _reflected("logical_or")
    __lt__, __le__, __gt__, __ge__ = _operator("lt"), _operator("le"), _operator("gt"), _operator("ge")
    __eq__, __ne__ = _equality("eq"), _equality("ne")  # type: ignore[assignment]


def _shown_extent(axis: int | Axis, extent: int) -> Any:
    """User code never holds a bare size, whose `==` would compare formulas."""
    is_dynamic = isinstance(axis, Axis) and axis.dynamic
    if not is_dynamic and is_fixed(extent):
        return extent
    scalar = SymbolicScalar(extent)
    scalar._is_int = not is_dynamic
    return scalar


def _value_node(value: Any, dtype: DType | None, origin: Origin) -> Node:
    """Outside a function a value is a run-time input, so that a kernel computes with it."""
    array = as_array(value)
    dtype = dtype or default_dtype(array)
    array = converted(array, dtype)
    return Node(
        "data" if current().scope is None else "const",
        (),
        TensorType(dtype, array.shape),
        origin,
        {"value": array},
    )
