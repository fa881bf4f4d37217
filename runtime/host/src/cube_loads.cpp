// The loads from L1 to L0A and L0B.
#include <cinttypes>

#include "fractals.h"

namespace ascforge {
namespace {

// A row-major matrix on its way from one layout to another.
struct Matrix {
    int64_t rows;
    int64_t columns;
    int64_t size;
    std::vector<uint8_t> bytes = std::vector<uint8_t>(rows * columns * size);

    int64_t row_bytes() const { return columns * size; }
    uint8_t* at(int64_t row, int64_t byte) { return &bytes[row * row_bytes() + byte]; }
    const uint8_t* at(int64_t row, int64_t byte) const { return &bytes[row * row_bytes() + byte]; }
};

Matrix read_matrix(const View& src, const Layout& layout, int64_t rows, int64_t row_bytes) {
    const uint8_t* source = read(src, "src", layout.span(rows, row_bytes));
    Matrix matrix{rows, row_bytes / size_of(src.type), size_of(src.type)};
    for (int64_t row = 0; row < rows; ++row) {
        for (int64_t byte = 0; byte < row_bytes; byte += kBlock) {
            std::memcpy(matrix.at(row, byte), source + layout.at(row, byte), kBlock);
        }
    }
    return matrix;
}

// Fractals are written whole, with junk where the matrix ends.
void write_matrix(const View& dst, const Layout& layout, const Matrix& matrix) {
    uint8_t* result = write(dst, "dst", layout.span(matrix.rows, matrix.row_bytes()));
    for (int64_t row = 0; row < round_up(matrix.rows, kFractalRows); ++row) {
        for (int64_t byte = 0; byte < matrix.row_bytes(); byte += kBlock) {
            uint8_t* block = result + layout.at(row, byte);
            if (row < matrix.rows) {
                std::memcpy(block, matrix.at(row, byte), kBlock);
            } else {
                fill_junk(block, kBlock);
            }
        }
    }
}

// The chip transposes squares, so the result is a whole number of them wide.
Matrix transposed(const Matrix& matrix) {
    const int64_t size = matrix.size;
    Matrix result{matrix.columns, round_up(matrix.rows, larger(kFractalRows, kBlock / size)), size};
    fill_junk(result.bytes.data(), result.bytes.size());
    for (int64_t row = 0; row < matrix.rows; ++row) {
        for (int64_t column = 0; column < matrix.columns; ++column) {
            std::memcpy(result.at(column, row * size), matrix.at(row, column * size), size);
        }
    }
    return result;
}

void begin_load(const char* call, const View& dst, const View& src, Site site) {
    begin(call, PIPE_MTE1, site);
    check_space(src, "src", Space::kL1);
    if (dst.space != Space::kL0b) check_space(dst, "dst, unless it is in L0B,", Space::kL0a);
}

// How a filter moves along one axis of an image.
struct Axis {
    int64_t extent, before, after, filter, stride, dilation;

    int64_t windows() const {
        const int64_t slack = extent + before + after - (filter - 1) * dilation - 1;
        return slack < 0 ? 0 : slack / stride + 1;
    }
    int64_t pixel(int64_t window, int64_t tap) const { return window * stride + tap * dilation - before; }
    bool inside(int64_t at) const { return at >= 0 && at < extent; }
};

void check_window(const char* axis, int64_t start, int64_t count, int64_t extent, int64_t multiple) {
    if (start + count > extent) {
        fail("field", "%sStartPt and %sExtension reach %" PRId64 " of only %" PRId64, axis, axis,
             start + count, extent);
    }
    if (count % multiple && round_up(start + count, multiple) < extent) {
        fail("field", "%sExtension is %" PRId64 ", but short of the edge it is a multiple of %" PRId64, axis,
             count, multiple);
    }
}

// The chosen part of the matrix that has a row for each window, and a block for each of C1, Kh and Kw.
Matrix image_to_columns(const View& src, const Windows& p, const Axis& down, const Axis& across,
                        const void* pad) {
    const int64_t size = size_of(src.type), width = kBlock / size, taps = down.filter * across.filter;
    check_modelled(p.channelSize % width == 0, "a channelSize that splits a block");
    if (p.kStartPt % width)
        fail("field", "kStartPt is %d, which is not a multiple of %" PRId64, p.kStartPt, width);
    check_window("m", p.mStartPt, p.mExtension, down.windows() * across.windows(),
                 size == 4 ? 1 : kFractalRows);
    check_window("k", p.kStartPt, p.kExtension, p.channelSize * taps, width);
    const int64_t first_block = p.kStartPt / width, blocks = ceil_div(p.kExtension, width);
    const int64_t plane = down.extent * across.extent * kBlock, first_plane = first_block / taps;
    const int64_t planes = ceil_div(first_block + blocks, taps) - first_plane;
    const uint8_t* image = read(advanced(src, first_plane * plane), "src", {planes * plane});
    uint8_t padding[kBlock];
    for (int64_t at = 0; at < kBlock; at += size) std::memcpy(padding + at, pad, size);
    Matrix matrix{p.mExtension, blocks * width, size};
    for (int64_t block = 0; block < blocks; ++block) {
        const int64_t tap = (first_block + block) % taps;
        const uint8_t* pixels = image + ((first_block + block) / taps - first_plane) * plane;
        for (int64_t row = 0; row < matrix.rows; ++row) {
            const int64_t y = down.pixel((p.mStartPt + row) / across.windows(), tap / across.filter);
            const int64_t x = across.pixel((p.mStartPt + row) % across.windows(), tap % across.filter);
            const bool inside = down.inside(y) && across.inside(x);
            std::memcpy(matrix.at(row, block * kBlock),
                        inside ? pixels + (y * across.extent + x) * kBlock : padding, kBlock);
        }
    }
    return matrix;
}

Layout windows_layout(const View& dst, const Matrix& matrix, const Windows& p, bool with_stride) {
    if (!kIs950) return dst.space == Space::kL0a ? Layout::zz(matrix.row_bytes()) : Layout::nz(matrix.rows);
    // Without a stride of its own, the vendor's header derives one from enTranspose, even for L0B.
    if (!with_stride) return Layout::nz(p.enTranspose ? p.kExtension : p.mExtension);
    if (g_core->load_stride < 0) fail("field", "SetLoadDataRepeatWithStride must come first");
    return {kFractal, g_core->load_stride * kFractal};
}

}  // namespace

void load_fractals(const View& dst, const View& src, const AscendC::LoadData2DParams& p, Site site) {
    begin_load("LoadData", dst, src, site);
    check_range("addrMode", p.addrMode, 0, 0);
    if (p.ifTranspose && size_of(src.type) != 2) fail("dtype", "ifTranspose is for 16-bit types only");
    if (!p.repeatTimes) return;
    const Layout from{kFractal, p.srcStride * kFractal}, to{kFractal, (kIs950 ? 1 : 1 + p.dstGap) * kFractal};
    Matrix fractals =
        read_matrix(advanced(src, p.startIndex * kFractal), from, kFractalRows, p.repeatTimes * kBlock);
    if (!p.ifTranspose) return write_matrix(dst, to, fractals);
    write_matrix(dst, {to.across, kFractal}, transposed(fractals));
}

void load_block(const View& dst, const View& src, const AscendC::LoadData2DParamsV2& p, Site site) {
    begin_load("LoadData", dst, src, site);
    check_range("mStep", p.mStep, 0, 255);
    check_range("kStep", p.kStep, 0, 255);
    check_modelled(p.srcStride >= 0, "a negative srcStride");
    const int64_t size = size_of(src.type);
    if (p.ifTranspose && ((size == 4 && p.kStep % 2) || (size == 1 && p.mStep % 2))) {
        fail("field", "to transpose this type, %s must be even", size == 4 ? "kStep" : "mStep");
    }
    if (!p.mStep || !p.kStep) return;
    const Layout from{kFractal, p.srcStride * kFractal};
    const View corner = advanced(src, p.kStartPosition * from.across + p.mStartPosition * from.down);
    const Matrix block = read_matrix(corner, from, p.mStep * kFractalRows, p.kStep * kBlock);
    write_matrix(dst, {kFractal, p.dstStride * kFractal}, p.ifTranspose ? transposed(block) : block);
}

void load_squares(const View& dst, const View& src, const AscendC::LoadData2dTransposeParams& p, Site site) {
    begin_load("LoadDataWithTranspose", dst, src, site);
    if (kIs950) check_space(dst, "dst", Space::kL0b);
    const int64_t size = size_of(src.type), side = larger(kFractalRows, kBlock / size),
                  square = side * side * size;
    const int64_t step = (p.addrMode ? -1 : 1) * p.srcStride, second = (1 + p.dstFracGap) * kFractal;
    for (int64_t repeat = 0; repeat < p.repeatTimes; ++repeat) {
        const View from = advanced(src, (p.startIndex + repeat * step) * square);
        const View to = advanced(dst, repeat * (1 + p.dstGap) * kFractal);
        write_matrix(to, {second, second},
                     transposed(read_matrix(from, {kFractal, kFractal}, side, side * size)));
    }
}

void load_windows(const View& dst, const View& src, const Windows& p, const void* pad, bool with_stride,
                  Site site) {
    begin_load("LoadData", dst, src, site);
    const Axis down{p.l1H,     p.padList[2],     p.padList[3], p.filterH + 256 * p.filterSizeH,
                    p.strideH, p.dilationFilterH};
    const Axis across{p.l1W,     p.padList[0],     p.padList[1], p.filterW + 256 * p.filterSizeW,
                      p.strideW, p.dilationFilterW};
    if (!(p.l1H && p.l1W && p.channelSize && p.kExtension && p.mExtension && down.filter && across.filter))
        return;
    check_range("l1H", p.l1H, 1, INT16_MAX);
    check_range("l1W", p.l1W, 1, INT16_MAX);
    check_range("mStartPt", p.mStartPt, 0, INT16_MAX);
    check_range("strideH", p.strideH, 1, 63);
    check_range("strideW", p.strideW, 1, 63);
    check_modelled(!p.enSmallK && !p.fMatrixCtrl, "enSmallK or fMatrixCtrl");
    const bool transposes = p.enTranspose || dst.space == Space::kL0b;
    if (transposes && !kIs950 && size_of(src.type) == 1)
        fail("dtype", "A2 does not transpose 8-bit types in this load");
    Matrix matrix = image_to_columns(src, p, down, across, pad);
    if (transposes) matrix = transposed(matrix);
    write_matrix(dst, windows_layout(dst, matrix, p, with_stride), matrix);
}

void set_load_repeat(int64_t times, int64_t dst_stride, Site site) {
    enter("SetLoadDataRepeat", site);
    check_modelled(times == 1, "repeats of the 3-D load");
    g_core->load_stride = dst_stride;
}

}  // namespace ascforge
