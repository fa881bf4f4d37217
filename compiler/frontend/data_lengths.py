"""Lengths that only the device knows, as that of `x[mask]`.

While a model is imported, such a length is a dim like any other. `DataLengths.finish` then pads each value
that has it to its upper end, the *bound*, and makes the length an output.
"""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager

from ascforge.compiler.passes.padding import pad_to_bounds
from ascforge.ir.builder import Builder
from ascforge.ir.errors import AscforgeError, UnequalExtentsError
from ascforge.ir.graph import Graph, upstream
from ascforge.ir.sizes import FixedSizeNeeded, dim, dims_of
from ascforge.ir.value import Value


class DataDependentError(AscforgeError):
    """A shape depends on these values. The model might compile if the `inputs` behind them were constants."""

    def __init__(self, message: str, values: Iterable[Value], where: str | None = None) -> None:
        super().__init__(message, where)
        sources = upstream(value.node for value in values)
        self.inputs = tuple(sorted(node.attrs["name"] for node in sources if node.is_input))


class DataLengths:
    def __init__(self) -> None:
        self.counts: dict[str, Value] = {}
        """The scalar that holds each length, by the name of its dim."""
        self._dims: dict[Value, int] = {}
        self._places: dict[str, str] = {}
        self._in_loop = False

    def cut(self, x: Value, count: Value, least: int = 0) -> Value:
        """The first `count` rows. Equal counts give one dim, so that `x[mask] + y[mask]` is well typed."""
        if count.constant is not None:
            return x.slice(0, 0, count.constant.item())
        if count not in self._dims and least < x.shape[0]:
            origin = x.builder.origin
            if self._in_loop:
                raise AscforgeError(f"its {origin.op} gives a length that depends on the data")
            name = f"len({origin.op} {len(self.counts) + 1})" if self.counts else f"len({origin.op})"
            self.counts[name], self._places[name] = count, origin.where
            self._dims[count] = dim(name, least, x.shape[0])
        return x.slice(0, 0, self._dims.get(count, least))

    @contextmanager
    def in_rolled_loop(self) -> Iterator[None]:
        """A length is one scalar for the whole run, so no trip can have its own."""
        outer, self._in_loop = self._in_loop, True
        try:
            yield
        finally:
            self._in_loop = outer

    def finish(self, builder: Builder, outputs: Mapping[str, Value]) -> Graph:
        if not self.counts:
            return builder.finish(outputs)
        with self.explaining():
            return pad_to_bounds(builder.finish({**outputs, **self.counts}), self.counts)

    @contextmanager
    def explaining(self) -> Iterator[None]:
        """An error's advice is for free axes, but no option fixes such a length or ties it to another."""
        try:
            yield
        except DataDependentError:
            raise
        except AscforgeError as error:
            unequal = dims_of(error.groups) if isinstance(error, UnequalExtentsError) else {}
            if not (names := [name for name in self.counts if name in error.message or name in unequal]):
                raise
            fault = error.message.rpartition("; ")[0] or error.message
            if isinstance(error, FixedSizeNeeded):
                fault = f"it needs to know {' and '.join(names)}"
            sources = " and ".join(f"{name} at {self._places[name]}" for name in names)
            raise DataDependentError(
                f"{fault}. Only the data decides {sources}; keep a fixed shape by masking, or end the model "
                "before this op",
                (self.counts[name] for name in names),
                error.where,
            ) from None
