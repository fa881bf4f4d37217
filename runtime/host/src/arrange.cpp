// Vector calls that fill or rearrange.
#include <cinttypes>

#include "repeats.h"

namespace ascforge {
namespace {

constexpr int64_t kSide = kTransposedBlocks;

const uint8_t* read_ub(const View& tensor, const char* role, const Span& span, int64_t alignment = 0) {
    check_space(tensor, role, Space::kUb);
    return read(tensor, role, span, alignment);
}

uint8_t* write_ub(const View& tensor, const Span& span) {
    check_space(tensor, "dst", Space::kUb);
    return write(tensor, "dst", span);
}

void check_apart(const uint8_t* dst, int64_t dst_bytes, const uint8_t* src, int64_t src_bytes) {
    if (dst < src + src_bytes && src < dst + dst_bytes) fail("overlap", "dst overlaps src");
}

struct Places {
    std::vector<int64_t> bytes;
    int64_t reach = 0;
};

// Where a table of offsets puts each element.
Places read_places(const View& offsets, const char* role, int64_t base, int64_t count, int64_t size) {
    Places places{std::vector<int64_t>(count)};
    load(kU32, read_ub(offsets, role, {count * size_of(kU32)}), count, places.bytes.data());
    for (int64_t& place : places.bytes) {
        if (kIs950 && size < 4) check_range("an offset", place, 0, (size << 16) - 1);
        place += base;
        if (place % size)
            fail("alignment", "the offset %" PRId64 " is not a multiple of the element's size", place);
        places.reach = larger(places.reach, place + size);
    }
    return places;
}

// Sixteen blocks as the rows of a matrix; its columns, one after the other, are the result.
void transpose_rows(uint8_t* const* dst, const uint8_t* const* src, int64_t size) {
    uint8_t columns[kSide * kBlock];
    for (int64_t row = 0; row < kSide; ++row) {
        for (int64_t column = 0; column < kBlock / size; ++column) {
            std::memcpy(columns + (column * kSide + row) * size, src[row] + column * size, size);
        }
    }
    for (int64_t block = 0; block < kSide; ++block) std::memcpy(dst[block], columns + block * kBlock, kBlock);
}

}  // namespace

void count_up(const View& dst, const void* first, int64_t count, Site site) {
    if (!begin_vector("CreateVecIndex", count, site)) return;
    const int64_t size = size_of(dst.type);
    uint8_t* result = write_ub(dst, {count * size});
    for (int64_t i = 0; i < count; ++i) {
        uint8_t step[sizeof(int64_t)];
        const float real = static_cast<float>(i);
        is_float(dst.type) ? store(dst.type, step, 1, &real) : store(dst.type, step, 1, &i);
        compute(Op::kAdd, dst.type, result + i * size, static_cast<const uint8_t*>(first), step, 1);
    }
}

void spread(const View& dst, const View& src, int64_t times, const AscendC::BrcbRepeatParams& params,
            Site site) {
    if (!begin_vector("Brcb", times, site)) return;
    constexpr int64_t kPerRepeat = kRepeat / kBlock;
    const int64_t size = size_of(src.type);
    check_range("dstBlkStride", params.dstBlkStride, 1, UINT16_MAX);
    const Span blocks{kBlock, kPerRepeat, params.dstBlkStride * kBlock, times, params.dstRepStride * kBlock};
    const uint8_t* elements = read_ub(src, "src", {times * kPerRepeat * size});
    uint8_t* result = write_ub(dst, blocks);
    check_apart(result, blocks.reach(), elements, times * kPerRepeat * size);
    for (int64_t i = 0; i < times * kPerRepeat; ++i) {
        uint8_t* block = result + i / kPerRepeat * blocks.plane_pitch + i % kPerRepeat * blocks.pitch;
        for (int64_t at = 0; at < kBlock; at += size) std::memcpy(block + at, elements + i * size, size);
    }
}

void gather(const View& dst, const View& src, const View& offsets, int64_t base, int64_t count, Site site) {
    if (!begin_vector("Gather", count, site)) return;
    const int64_t size = size_of(src.type);
    // On A2 this count form keeps its repeats in a byte.
    if (!kIs950) check_range("the count in repeats", count * size / (8 * kBlock), 0, UINT8_MAX);
    const auto [places, reach] = read_places(offsets, "srcOffset", base, count, size);
    const uint8_t* elements = read_ub(src, "src", {reach});
    uint8_t* result = write_ub(dst, {count * size});
    check_apart(result, count * size, elements, reach);
    for (int64_t i = 0; i < count; ++i) std::memcpy(result + i * size, elements + places[i], size);
}

void scatter(const View& dst, const View& src, const View& offsets, int64_t base, int64_t count, Site site) {
    if (!begin_vector("Scatter", count, site)) return;
    const int64_t size = size_of(src.type);
    const auto [places, reach] = read_places(offsets, "dstOffset", base, count, size);
    const uint8_t* elements = read_ub(src, "src", {count * size});
    uint8_t* result = write_ub(dst, {reach});
    check_apart(result, reach, elements, count * size);
    std::vector<bool> written(reach / size);
    for (int64_t i = 0; i < count; ++i) {
        if (written[places[i] / size]) fail("overlap", "dstOffset names byte %" PRId64 " twice", places[i]);
        written[places[i] / size] = true;
        std::memcpy(result + places[i], elements + i * size, size);
    }
}

void transpose_tile(const View& dst, const View& src, Site site) {
    begin_vector("Transpose", 1, site);
    const uint8_t* rows[kSide] = {read_ub(src, "src", {kSide * kBlock})};
    uint8_t* columns[kSide] = {write_ub(dst, {kSide * kBlock})};
    for (int64_t i = 1; i < kSide; ++i) {
        rows[i] = rows[0] + i * kBlock;
        columns[i] = columns[0] + i * kBlock;
    }
    transpose_rows(columns, rows, size_of(src.type));
}

void transpose_blocks(const View* dst, const View* src, const AscendC::TransDataTo5HDParams& params,
                      Site site) {
    if (!begin_vector("TransDataTo5HD", params.repeatTimes, site)) return;
    if (params.repeatTimes == 1 && (params.dstRepStride || params.srcRepStride)) {
        fail("field", "with one repeat both strides must be 0");
    }
    const Span from{kBlock, params.repeatTimes, params.srcRepStride * kBlock};
    const Span to{kBlock, params.repeatTimes, params.dstRepStride * kBlock};
    const uint8_t* rows[kSide];
    uint8_t* columns[kSide];
    for (int64_t i = 0; i < kSide; ++i) {
        rows[i] = read_ub(src[i], "a source block", from);
        columns[i] = write_ub(dst[i], to);
    }
    for (int64_t repeat = 0; repeat < params.repeatTimes; ++repeat) {
        for (int64_t i = 0; repeat && i < kSide; ++i) {
            rows[i] += from.pitch;
            columns[i] += to.pitch;
        }
        transpose_rows(columns, rows, size_of(src[0].type));
    }
}

}  // namespace ascforge
