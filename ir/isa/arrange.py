"""Vector instructions that fill, rearrange or reduce."""

from dataclasses import dataclass

import numpy as np

from ascforge.ir.dtypes import Array, DType, widen
from ascforge.ir.errors import KernelError
from ascforge.ir.expr import Expr
from ascforge.ir.isa.base import Core, CppCall, Window, call, require
from ascforge.ir.isa.calls import DUPLICATE_TYPES, INDEX_TYPES, MOVE_TYPES, REDUCE_TYPES, SCATTER_TYPES
from ascforge.ir.isa.data import UNSIGNED, Data, folded_junk
from ascforge.ir.isa.operands import Repeats, check_apart, check_in_place, extent, read_operand
from ascforge.ir.isa.vector import VectorInstruction, check_types
from ascforge.ir.target import BLOCK_BYTES, MAX_REPEATS, REPEAT_BYTES, Arch

_U16 = 2**16 - 1


@dataclass(frozen=True)
class Duplicate(VectorInstruction):
    """Fills with its one source, a scalar."""

    count: Expr

    def spell(self) -> CppCall:
        return call("Duplicate", self.dst, *self.sources, self.count)

    def check(self, arch: Arch) -> None:
        self.check_sources("S")
        check_types(DUPLICATE_TYPES, arch, self.dst, *self.sources)

    def execute(self, core: Core) -> None:
        if count := extent(core, "count", self.count):
            value = read_operand(core, self.sources[0], count).values
            core.write(self.dst, Data(np.broadcast_to(value, (len(value), count))))


@dataclass(frozen=True)
class CreateVecIndex(VectorInstruction):
    """Counts up from its one source, a scalar."""

    count: Expr

    def spell(self) -> CppCall:
        return call("CreateVecIndex", self.dst, *self.sources, self.count)

    def check(self, arch: Arch) -> None:
        self.check_sources("S")
        check_types(INDEX_TYPES, arch, self.dst, *self.sources)

    def execute(self, core: Core) -> None:
        if count := extent(core, "count", self.count):
            first = read_operand(core, self.sources[0], count).values
            core.write(self.dst, Data(first + np.arange(count)))


@dataclass(frozen=True)
class Brcb(VectorInstruction):
    """Each repeat reads 8 elements and fills one block with each."""

    times: Expr
    block_stride: int = 1
    repeat_stride: int = 8

    def spell(self) -> CppCall:
        strides = call("BrcbRepeatParams", self.block_stride, self.repeat_stride)
        return call("Brcb", self.dst, *self.sources, self.times, strides)

    def check(self, arch: Arch) -> None:
        self.check_sources("T")
        check_types(MOVE_TYPES, arch, self.dst, *self.sources)

    def execute(self, core: Core) -> None:
        if not (times := extent(core, "repeatTime", self.times, MAX_REPEATS)):
            return
        block_stride = core.field("dstBlkStride", self.block_stride, _U16, 1)
        repeat_stride = core.field("dstRepStride", self.repeat_stride, _U16)
        source, per_block = self.reads[0], BLOCK_BYTES // self.dst.dtype.size
        data = core.read(source, (times, 8, 1))
        blocks = (times - 1) * repeat_stride + 7 * block_stride + 1
        check_apart(core, self.dst, blocks * BLOCK_BYTES, source, times * 8 * source.dtype.size)
        filled = Data(data.values.repeat(per_block, axis=3), data.junk)
        core.write(self.dst, filled, (repeat_stride * per_block, block_stride * per_block, 1))


@dataclass(frozen=True)
class Copy(VectorInstruction):
    repeats: Repeats

    def spell(self) -> CppCall:
        return call("Copy", self.dst, *self.sources, *self.repeats.spell("CopyRepeatParams"))

    def check(self, arch: Arch) -> None:
        self.check_sources("T")
        check_types(MOVE_TYPES, arch, self.dst, *self.sources, strided=True)
        self.repeats.check(2, _U16, 4095)

    def execute(self, core: Core) -> None:
        if walks := self.repeats.walks(core, self.dst.dtype.size):
            dst, source = walks
            data = source.read(core, self.reads[0])
            dst.check_against(core, self.dst, self.reads[0], source)
            dst.write(core, self.dst, data)


@dataclass(frozen=True)
class Gather(VectorInstruction):
    """Sources: the data, and u32 byte offsets, which count from `base` bytes into it."""

    count: Expr
    base: Expr = 0

    def spell(self) -> CppCall:
        return call("Gather", self.dst, *self.sources, self.base, self.count)

    def check(self, arch: Arch) -> None:
        self.check_sources("TT")
        check_types(MOVE_TYPES, arch, self.dst, self.sources[0])
        require(self.sources[1].dtype is DType.U32, "dtype", "the offsets are u32")

    def execute(self, core: Core) -> None:
        if not (count := extent(core, "count", self.count)):
            return
        source, size = self.reads[0], self.dst.dtype.size
        if core.arch is Arch.A2:  # this count form keeps its repeats in a byte
            core.field("the count in repeats", count * size // REPEAT_BYTES, MAX_REPEATS)
        index = _indices(core, source, self.reads[1], count)
        first, last = int(index.min()), int(index.max())
        base = core.field("srcBaseAddr", self.base, 2**32 - 1)
        require(base % size == 0, "alignment", f"the base is not a multiple of {size} bytes")
        source = source[base // size]
        data = core.read(source[first], (last - first + 1,), align=size)
        check_apart(core, self.dst, count * size, source[first], (last - first + 1) * size)
        check_in_place(core, self.dst, self.sources[1:], count)
        index -= first
        if len(index) == 1:
            core.write(self.dst, data.map(lambda array: array.take(index[0], axis=1)))
        else:
            core.write(self.dst, data.map(lambda array: np.take_along_axis(array, index, axis=1)))


@dataclass(frozen=True)
class Scatter(VectorInstruction):
    """950 only. Sources: the data, and u32 byte offsets from the start of `dst`, which must all differ."""

    count: Expr

    @property
    def reads(self) -> tuple[Window, ...]:
        """The rest of `dst` stays as it is."""
        return (*super().reads, self.dst)

    def spell(self) -> CppCall:
        return call("Scatter", self.dst, *self.sources, 0, self.count)

    def check(self, arch: Arch) -> None:
        self.check_sources("TT")
        check_types(SCATTER_TYPES, arch, self.dst, self.sources[0])
        require(self.sources[1].dtype is DType.U32, "dtype", "the offsets are u32")

    def execute(self, core: Core) -> None:
        count, (source, offsets, _), size = extent(core, "count", self.count), self.reads, self.dst.dtype.size
        index = _indices(core, self.dst, offsets, count)
        require(bool(np.diff(np.sort(index)).all()), "overlap", f"{offsets.name} names one place twice")
        reach, new = int(index.max()) + 1, core.read(source, (count,))
        for operand in (source, offsets):
            check_apart(core, self.dst, reach * size, operand, count * operand.dtype.size)
        old = core.read(self.dst, (reach,))

        def merged(before: Array | None, updates: Array | None) -> Array:
            blank = np.zeros((1, 1), UNSIGNED[size])
            before, updates = (blank if x is None else x for x in (before, updates))
            cores = max(len(before), len(updates), len(index))
            result = np.broadcast_to(before, (cores, reach)).copy()
            result[np.arange(cores)[:, None], index] = updates
            return result

        clean = old.junk is None and new.junk is None
        core.write(
            self.dst, Data(merged(old.values, new.values), None if clean else merged(old.junk, new.junk))
        )


def _indices(core: Core, base: Window, table: Window, count: int) -> Array:
    """A table of byte offsets from `base`, in elements. It has one row if every core has the same."""
    offsets, junk = core.read(table, (count,))
    if junk is not None:
        raise KernelError("junk", f"{table.name} holds junk, which would be used as addresses")
    if (offsets == offsets[:1]).all():
        offsets = offsets[:1]
    size = base.dtype.size
    require(not (offsets & (size - 1)).any(), "alignment", f"an offset is not a multiple of {size} bytes")
    if core.arch is Arch.A950 and size == 2 and offsets.max() > _U16 * size:
        raise KernelError("field", f"a 16-bit element is at byte {offsets.max()}, beyond 2^17")
    require(core.address(base) % BLOCK_BYTES == 0, "alignment", f"{base.name} is not on a block")
    index: Array = (offsets // size).astype(np.intp)
    return index


@dataclass(frozen=True)
class WholeReduce(VectorInstruction):
    """Folds the first `mask` lanes of each repeat into one element; the results are dense."""

    fold: str
    """Sum, Max or Min."""
    mask: Expr
    times: Expr
    repeat_stride: int

    def spell(self) -> CppCall:
        order = () if self.fold == "Sum" else ("ReduceOrder::ORDER_ONLY_VALUE",)
        shape = (self.mask, self.times, 1, 1, self.repeat_stride)
        return call(f"WholeReduce{self.fold}", self.dst, *self.sources, *shape, *order)

    def check(self, arch: Arch) -> None:
        self.check_sources("T")
        require(self.fold in ("Sum", "Max", "Min"), "operands", f"there is no WholeReduce{self.fold}")
        check_types(REDUCE_TYPES, arch, self.dst, *self.sources)

    def execute(self, core: Core) -> None:
        source, size = self.reads[0], self.dst.dtype.size
        times = extent(core, "repeatTime", self.times, MAX_REPEATS)
        mask = extent(core, "mask", self.mask, REPEAT_BYTES // size)
        pitch = core.field("srcRepStride", self.repeat_stride, _U16) * BLOCK_BYTES // size
        if not times or not mask:
            return
        values, junk = core.read(source, (times, mask), (pitch, 1))
        self._check_order(core, times, mask, pitch)
        if self.fold == "Sum":
            folded = _pairwise_sum(values)
        else:
            folded = (np.max if self.fold == "Max" else np.min)(widen(values), axis=2)
        core.write(self.dst, Data(folded, folded_junk(junk, 2)), align=size)

    def _check_order(self, core: Core, times: int, mask: int, pitch: int) -> None:
        """No repeat may read the result of an earlier one."""
        distance = (core.address(self.dst) - core.address(self.reads[0])) // self.dst.dtype.size
        if -times < distance < (times - 1) * pitch + mask and any(
            repeat * pitch - repeat < distance < repeat * pitch + mask for repeat in range(1, times)
        ):
            raise KernelError("overlap", f"results in {self.dst.name} land on lanes that are yet to be read")


def _pairwise_sum(values: Array) -> Array:
    """Neighbours are added in a tree, rounding to the operand's type at each level."""
    while (lanes := values.shape[2]) > 1:
        pairs = values[..., : lanes - 1 : 2] + values[..., 1::2]
        values = np.concatenate([pairs, values[..., -1:]], axis=2) if lanes % 2 else pairs
    return values[..., 0]
