"""The loads that feed the cube unit: global memory to L1, and L1 to L0A and L0B."""

from dataclasses import dataclass

import numpy as np

from ascforge.ir.dtypes import Array, DType
from ascforge.ir.expr import Expr, ceil_div, round_up
from ascforge.ir.isa.base import Argument, Core, CppCall, Text, call, require
from ascforge.ir.isa.copies import Transfer
from ascforge.ir.isa.cube import (
    FRACTAL_ROWS,
    OPERAND_DTYPES,
    block_elements,
    extend,
    from_strips,
    spell_bool,
    to_strips,
)
from ascforge.ir.isa.data import Data
from ascforge.ir.ops.views import sliding_windows
from ascforge.ir.target import Arch, Memory

MAX_PITCH = 2**16 - 1
_MAX_ROWS = 16384
_U8, _I16, _U16 = 2**8 - 1, 2**15 - 1, 2**16 - 1


@dataclass(frozen=True)
class Nd2Nz(Transfer):
    """A row-major matrix to strips in L1. The last strip is filled up with zeros."""

    rows: Expr
    columns: Expr
    src_pitch: Expr
    """In elements."""
    strip_rows: Expr
    """The distance between strips, in blocks."""

    def spell(self) -> CppCall:
        params = call("Nd2NzParams", 1, self.rows, self.columns, 0, self.src_pitch, self.strip_rows, 1, 0)
        return call("DataCopy", self.dst, self.src, params)

    def check(self, arch: Arch) -> None:
        self.check_path(arch, (Memory.GM, Memory.L1))
        require(self.src.dtype.size <= 4, "dtype", f"Nd2Nz does not take {self.src.dtype}")

    def execute(self, core: Core) -> None:
        rows, columns = core.field("nValue", self.rows, _MAX_ROWS), core.field("dValue", self.columns, _U16)
        pitch = core.field("srcDValue", self.src_pitch, MAX_PITCH, 1)
        strip_rows = core.field("dstNzC0Stride", self.strip_rows, _MAX_ROWS, 1)
        if not (rows and columns):
            return
        width = block_elements(self.src.dtype)
        require(columns <= width or rows <= strip_rows, "field", f"strips of {rows} rows overlap")
        matrix = core.read(self.src, (rows, columns), (pitch, 1))
        strips = matrix.map(lambda x: to_strips(_pad(x, (0, 0), (0, -columns % width)), width))
        core.write(self.dst, strips, (strip_rows * width, width, 1))


def _pad(array: Array, *widths: tuple[int, int], fill: int = 0) -> Array:
    """Pads the trailing axes. `np.pad` is several times slower on small arrays."""
    if not any(map(any, widths)):
        return array
    kept, padded = array.shape[: -len(widths)], list(zip(array.shape[-len(widths) :], widths, strict=True))
    result = np.full((*kept, *(n + low + high for n, (low, high) in padded)), fill, array.dtype)
    result[(*(slice(None) for _ in kept), *(slice(low, low + n) for n, (low, _) in padded))] = array
    return result


@dataclass(frozen=True)
class _ToL0(Transfer):
    def check(self, arch: Arch) -> None:
        self.check_path(arch, (Memory.L1, Memory.L0A), (Memory.L1, Memory.L0B))
        require(
            self.src.dtype in OPERAND_DTYPES, "dtype", f"the cube takes no {self.src.dtype} from this load"
        )


@dataclass(frozen=True)
class Load2D(_ToL0):
    """A run of fractals, as they are."""

    fractals: Expr

    def spell(self) -> CppCall:
        params = call("LoadData2DParams", 0, self.fractals, 1, 0, 0, "false", 0)
        return call("LoadData", self.dst, self.src, params)

    def execute(self, core: Core) -> None:
        if fractals := core.field("repeatTimes", self.fractals, _U8):
            elements = fractals * FRACTAL_ROWS * block_elements(self.src.dtype)
            core.write(self.dst, core.read(self.src, (elements,)))


@dataclass(frozen=True)
class Load2DV2(_ToL0):
    """950: a block of an Nz matrix, or its transpose, as Nz. Every field counts fractals."""

    row_fractals: Expr
    strips: Expr
    src_stride: Expr
    dst_stride: Expr
    """Both strides run from one strip to the next."""
    transpose: bool = False

    def spell(self) -> CppCall:
        sizes = (self.row_fractals, self.strips, self.src_stride, self.dst_stride)
        params = call("LoadData2DParamsV2", 0, 0, *sizes, spell_bool(self.transpose), 0)
        return call("LoadData", self.dst, self.src, params)

    def check(self, arch: Arch) -> None:
        super().check(arch)
        require(arch is Arch.A950, "call", "LoadData2DParamsV2 is for 950 only")

    def execute(self, core: Core) -> None:
        rows = core.field("mStep", self.row_fractals, _U8) * FRACTAL_ROWS
        strips = core.field("kStep", self.strips, _U8)
        width = block_elements(self.src.dtype)
        src_stride = core.field("srcStride", self.src_stride, 2**31 - 1) * FRACTAL_ROWS * width
        dst_stride = core.field("dstStride", self.dst_stride, _U16) * FRACTAL_ROWS * width
        if not (rows and strips):
            return
        block = core.read(self.src, (strips, rows, width), (src_stride, width, 1))
        if self.transpose:
            require(
                strips * width % FRACTAL_ROWS == 0, "field", f"kStep is {strips}; f32 transposes in pairs"
            )
            require(rows % width == 0, "field", f"mStep is {rows // FRACTAL_ROWS}; bytes transpose in pairs")
            block = block.map(lambda x: to_strips(from_strips(x).swapaxes(1, 2), width))
        core.write(self.dst, block, (dst_stride, width, 1))


@dataclass(frozen=True)
class LoadSquares(_ToL0):
    """Squares of 32 x 32 bytes, two fractals each, which are transposed and laid end to end."""

    squares: Expr
    src_stride: Expr
    """In squares."""

    def spell(self) -> CppCall:
        params = call("LoadData2dTransposeParams", 0, self.squares, self.src_stride, 1, 0)
        return call("LoadDataWithTranspose", self.dst, self.src, params)

    def check(self, arch: Arch) -> None:
        self.check_path(arch, (Memory.L1, Memory.L0B))
        require(self.src.dtype is DType.I8, "dtype", f"this load takes i8, not {self.src.dtype}")

    def execute(self, core: Core) -> None:
        side, stride = block_elements(DType.I8), core.field("srcStride", self.src_stride, _U16)
        if squares := core.field("repeatTimes", self.squares, _U8):
            read = core.read(self.src, (squares, side, side), (stride * side * side, side, 1))
            core.write(self.dst, read.map(lambda x: x.swapaxes(2, 3)))


@dataclass(frozen=True)
class Slide:
    """How a window moves along one axis of an image."""

    extent: Expr
    size: int = 1
    stride: int = 1
    dilation: int = 1
    before: Expr = 0
    after: Expr = 0
    """Pixels of padding on either side."""


MAX_FILTER = MAX_DILATION = MAX_PADDING = _U8
MAX_STRIDE = 63


@dataclass(frozen=True)
class Load3D(_ToL0):
    """img2col: a block of the matrix that has a row for each window of a [C1, H, W, C0] image.

    The matrix's columns run over C1, the filter's rows and columns, and C0. A 1x1 filter makes it a
    load from an Nz matrix. The way to L0B always transposes.
    """

    vertical: Slide
    horizontal: Slide
    channels: Expr
    first_row: Expr
    rows: Expr
    first_column: Expr
    columns: Expr
    transpose: bool = False
    dst_stride: "Expr | None" = None
    """950 needs this: fractals from one strip of the result to the next."""
    fill: int = 0

    def spell(self) -> Text:
        down, across = self.vertical, self.horizontal
        pads = (across.before, across.after, down.before, down.after)
        fields: list[tuple[str, Argument, Argument]] = [
            *((f"padList[{side}]", pad, 0) for side, pad in enumerate(pads)),
            ("padValue", self.fill, 0),
            ("l1H", down.extent, 0),
            ("l1W", across.extent, 0),
            ("channelSize", self.channels, 0),
            ("mStartPt", self.first_row, 0),
            ("mExtension", self.rows, 0),
            ("kStartPt", self.first_column, 0),
            ("kExtension", self.columns, 0),
            ("filterH", down.size, 1),
            ("filterW", across.size, 1),
            ("strideH", down.stride, 1),
            ("strideW", across.stride, 1),
            ("dilationFilterH", down.dilation, 1),
            ("dilationFilterW", across.dilation, 1),
            ("enTranspose", spell_bool(self.transpose), "false"),
        ]
        lines: list[Argument] = [f"LoadData3DParamsV2<{self.src.dtype.ctype}> params"]
        lines += [Text(f"params.{name} = {{}}", (value,)) for name, value, usual in fields if value != usual]
        if self.dst_stride is None:
            lines.append(call("LoadData", self.dst, self.src, "params"))
        else:
            repeat = call("LoadDataRepeatParamWithStride", 0, 1, 0, self.dst_stride)
            lines.append(call("SetLoadDataRepeatWithStride", repeat))
            lines.append(call("LoadDataWithStride", self.dst, self.src, "params"))
        return Text("{{\n" + "    {};\n" * len(lines) + "}}", tuple(lines))

    def check(self, arch: Arch) -> None:
        super().check(arch)
        transposes = self.transpose or self.dst.memory is Memory.L0B
        require(self.src.dtype.size > 1 or not transposes, "dtype", "this 3-D load does not transpose bytes")
        strided = self.dst_stride is not None
        require(
            strided == (arch is Arch.A950), "call", "the 3-D load takes a dstStride on 950, and only there"
        )

    def execute(self, core: Core) -> None:
        block = self._block(core)
        if block is None:
            return
        width = columns_multiple = block_elements(self.src.dtype)
        if self.transpose or self.dst.memory is Memory.L0B:
            block, columns_multiple = block.map(lambda x: x.swapaxes(1, 2)), FRACTAL_ROWS
        _, rows, columns = block.values.shape
        rows = round_up(rows, FRACTAL_ROWS)
        strips = extend(block, rows, round_up(columns, columns_multiple)).map(lambda x: to_strips(x, width))
        if self.dst_stride is not None:
            stride = core.field("dstStride", self.dst_stride, _U16) * FRACTAL_ROWS * width
            core.write(self.dst, strips, (stride, width, 1))
        elif self.dst.memory is Memory.L0B:
            core.write(self.dst, strips)
        else:
            fractals = strips.map(lambda x: x.reshape(*x.shape[:2], -1, FRACTAL_ROWS * width))
            core.write(self.dst, fractals.map(lambda x: x.swapaxes(1, 2)))

    def _block(self, core: Core) -> Data | None:
        """The chosen rows and columns of the matrix. Nothing, if a size of zero skips the call."""
        width = block_elements(self.src.dtype)
        down, across = _KnownSlide.of(core, self.vertical, "H"), _KnownSlide.of(core, self.horizontal, "W")
        channels = core.field("channelSize", self.channels, _U16)
        top, rows = core.field("mStartPt", self.first_row, _I16), core.field("mExtension", self.rows, _U16)
        left = core.field("kStartPt", self.first_column, _U16)
        columns = core.field("kExtension", self.columns, _U16)
        if not (
            down.extent and across.extent and down.size and across.size and channels and rows and columns
        ):
            return None
        require(channels % width == 0, "field", f"channelSize is {channels}, which splits a block")
        require(left % width == 0, "field", f"kStartPt is {left}, which is not a multiple of {width}")
        per_strip = down.size * across.size * width
        row_multiple = 1 if self.src.dtype.size == 4 else FRACTAL_ROWS
        _check_range("m", top, rows, down.windows * across.windows, row_multiple)
        _check_range("k", left, columns, channels // width * per_strip, width)
        first, stop = left // per_strip, ceil_div(left + columns, per_strip)
        start = self.src[first * down.extent * across.extent * width]
        image = core.read(start, (stop - first, down.extent, across.extent, width))
        skip = left - first * per_strip

        def chosen(x: Array, fill: int) -> Array:
            return _img2col(x, down, across, fill)[:, top : top + rows, skip : skip + columns]

        return Data(chosen(image.values, self.fill), None if image.junk is None else chosen(image.junk, 0))


@dataclass(frozen=True)
class _KnownSlide:
    """A `Slide` whose fields are known and in range."""

    extent: int
    size: int
    stride: int
    dilation: int
    padding: tuple[int, int]

    @staticmethod
    def of(core: Core, slide: Slide, letter: str) -> "_KnownSlide":
        return _KnownSlide(
            core.field(f"l1{letter}", slide.extent, _I16),
            core.field(f"filter{letter}", slide.size, MAX_FILTER),
            core.field(f"stride{letter}", slide.stride, MAX_STRIDE, 1),
            core.field(f"dilationFilter{letter}", slide.dilation, MAX_DILATION, 1),
            (
                core.field("padList", slide.before, MAX_PADDING),
                core.field("padList", slide.after, MAX_PADDING),
            ),
        )

    @property
    def windows(self) -> int:
        span = (self.size - 1) * self.dilation + 1
        return max((self.extent + sum(self.padding) - span) // self.stride + 1, 0)


def _check_range(axis: str, start: int, count: int, extent: int, multiple: int) -> None:
    stop = start + count
    require(stop <= extent, "field", f"{axis}StartPt and {axis}Extension reach {stop} of only {extent}")
    aligned = count % multiple == 0 or stop == extent
    require(aligned, "field", f"{axis}Extension is {count}, not a multiple of {multiple}, short of the edge")


def _img2col(image: Array, down: _KnownSlide, across: _KnownSlide, fill: int) -> Array:
    padded = _pad(image, down.padding, across.padding, (0, 0), fill=fill)
    if down.size == across.size == 1:
        pixels = padded[:, :, :: down.stride, :: across.stride]
        return from_strips(pixels.reshape(*image.shape[:2], -1, image.shape[-1]))
    windows = sliding_windows(
        padded,
        axes=(2, 3),
        sizes=(down.size, across.size),
        strides=(down.stride, across.stride),
        dilations=(down.dilation, across.dilation),
    )
    return windows.transpose(0, 2, 3, 1, 5, 6, 4).reshape(len(image), down.windows * across.windows, -1)
