// Vector calls that fill, rearrange or reduce.
#pragma once

#include "elementwise.h"

namespace AscendC {

enum class ReduceOrder : uint8_t { ORDER_VALUE_INDEX, ORDER_INDEX_VALUE, ORDER_ONLY_VALUE, ORDER_ONLY_INDEX };

struct BrcbRepeatParams {
    BrcbRepeatParams() {}
    BrcbRepeatParams(uint16_t dstBlk, uint16_t dstRep) : dstBlkStride(dstBlk), dstRepStride(dstRep) {}
    uint16_t dstBlkStride = 1;
    uint16_t dstRepStride = 8;
};

struct CopyRepeatParams {
    CopyRepeatParams() {}
    CopyRepeatParams(uint16_t dstBlk, uint16_t srcBlk, uint16_t dstRep, uint16_t srcRep)
        : dstStride(dstBlk), srcStride(srcBlk), dstRepeatSize(dstRep), srcRepeatSize(srcRep) {}
    uint16_t dstStride = 0;
    uint16_t srcStride = 0;
    uint16_t dstRepeatSize = 8;
    uint16_t srcRepeatSize = 8;
};

struct TransDataTo5HDParams {
    TransDataTo5HDParams() {}
    TransDataTo5HDParams(bool dstHigh, bool srcHigh, uint8_t times, uint16_t dstRep, uint16_t srcRep)
        : dstHighHalf(dstHigh),
          srcHighHalf(srcHigh),
          repeatTimes(times),
          dstRepStride(dstRep),
          srcRepStride(srcRep) {}
    bool dstHighHalf = false;
    bool srcHighHalf = false;
    uint8_t repeatTimes = 1;
    uint16_t dstRepStride = 0;
    uint16_t srcRepStride = 0;
};

}  // namespace AscendC

namespace ascforge {

constexpr unsigned kFillTypes = legal(kWords, kInts);
constexpr unsigned kReduceTypes = legal(kFloats, kInt16s | kInt32s);
constexpr int kTransposedBlocks = 16;

void count_up(const View& dst, const void* first, int64_t count, Site site);
void spread(const View& dst, const View& src, int64_t times, const AscendC::BrcbRepeatParams& params,
            Site site);
void gather(const View& dst, const View& src, const View& offsets, int64_t base, int64_t count, Site site);
void scatter(const View& dst, const View& src, const View& offsets, int64_t base, int64_t count, Site site);
void transpose_tile(const View& dst, const View& src, Site site);
void transpose_blocks(const View* dst, const View* src, const AscendC::TransDataTo5HDParams& params,
                      Site site);
void reduce_repeats(const char* name, Op op, const View& dst, const View& src, const Extent& extent,
                    AscendC::ReduceOrder order, Site site);
void reduce_blocks(const char* name, Op op, const View& dst, const View& src, const Extent& extent,
                   Site site);
void reduce_all(const char* name, Op op, const View& dst, const View& src, const View& scratch, int64_t count,
                bool with_index, Site site);

}  // namespace ascforge

namespace AscendC {

template <typename T>
void Duplicate(const LocalTensor<T>& dst, const T& scalarValue, const int32_t& count, ASCFORGE_SITE) {
    using namespace ascforge;
    ASCFORGE_TAKES(Duplicate, T, kFillTypes);
    elementwise("Duplicate", Op::kCopy, dst.view_, Operand(&scalarValue), {}, Extent(count), site);
}

#if __NPU_ARCH__ == 3510
ASCFORGE_COUNTED(Copy, kCopy, UNARY, kFillTypes)
#endif

#define ASCFORGE_MOVES(Lanes)                                                                             \
    template <typename T>                                                                                 \
    void Duplicate(const LocalTensor<T>& dst, const T& scalarValue, Lanes mask, const uint8_t repeatTime, \
                   const uint16_t dstBlockStride, const uint8_t dstRepeatStride, ASCFORGE_SITE) {         \
        using namespace ascforge;                                                                         \
        ASCFORGE_TAKES(Duplicate, T, kWords);                                                             \
        const Extent extent(mask, repeatTime, {dstBlockStride, dstRepeatStride}, {}, {});                 \
        elementwise("Duplicate", Op::kCopy, dst.view_, Operand(&scalarValue), {}, extent, site);          \
    }                                                                                                     \
    template <typename T>                                                                                 \
    void Copy(const LocalTensor<T>& dst, const LocalTensor<T>& src, const Lanes mask,                     \
              const uint8_t repeatTime, const CopyRepeatParams& p, ASCFORGE_SITE) {                       \
        using namespace ascforge;                                                                         \
        ASCFORGE_TAKES(Copy, T, kWords);                                                                  \
        const Extent extent(mask, repeatTime, {p.dstStride, p.dstRepeatSize},                             \
                            {p.srcStride, p.srcRepeatSize}, {});                                          \
        elementwise("Copy", Op::kCopy, dst.view_, src.view_, {}, extent, site);                           \
    }
ASCFORGE_MOVES(uint64_t)
ASCFORGE_MOVES(uint64_t*)

template <typename T>
void CreateVecIndex(LocalTensor<T> dst, const T& firstValue, uint32_t count, ASCFORGE_SITE) {
    ASCFORGE_TAKES(CreateVecIndex, T, ascforge::legal(ascforge::kSigned, ascforge::kI8 | ascforge::kI64));
    ascforge::count_up(dst.view_, &firstValue, count, site);
}

template <typename T>
void Brcb(const LocalTensor<T>& dst, const LocalTensor<T>& src, const uint8_t repeatTime,
          const BrcbRepeatParams& repeatParams, ASCFORGE_SITE) {
    ASCFORGE_TAKES(Brcb, T, ascforge::kWords);
    ascforge::spread(dst.view_, src.view_, repeatTime, repeatParams, site);
}

template <typename T>
void Gather(const LocalTensor<T>& dst, const LocalTensor<T>& src, const LocalTensor<uint32_t>& srcOffset,
            const uint32_t srcBaseOffset, const uint32_t count, ASCFORGE_SITE) {
    ASCFORGE_TAKES(Gather, T, ascforge::kFillTypes);
    ascforge::gather(dst.view_, src.view_, srcOffset.view_, srcBaseOffset, count, site);
}

template <typename T>
void Scatter(const LocalTensor<T>& dst, const LocalTensor<T>& src, const LocalTensor<uint32_t>& dstOffset,
             const uint32_t dstBaseAddr, const uint32_t count, ASCFORGE_SITE) {
    ASCFORGE_TAKES(Scatter, T, ascforge::legal(0, ascforge::kFillTypes));
    ascforge::scatter(dst.view_, src.view_, dstOffset.view_, dstBaseAddr, count, site);
}

template <typename T>
void Transpose(const LocalTensor<T>& dst, const LocalTensor<T>& src, ASCFORGE_SITE) {
    ASCFORGE_TAKES(Transpose, T, ascforge::kF16 | ascforge::kInt16s);
    ascforge::transpose_tile(dst.view_, src.view_, site);
}

template <typename T>
void TransDataTo5HD(const LocalTensor<T> (&dstList)[ascforge::kTransposedBlocks],
                    const LocalTensor<T> (&srcList)[ascforge::kTransposedBlocks],
                    const TransDataTo5HDParams& params, ASCFORGE_SITE) {
    ASCFORGE_TAKES(TransDataTo5HD, T, ascforge::kWords & ~ascforge::kBf16);
    ascforge::View dst[ascforge::kTransposedBlocks], src[ascforge::kTransposedBlocks];
    for (int i = 0; i < ascforge::kTransposedBlocks; ++i) {
        dst[i] = dstList[i].view_;
        src[i] = srcList[i].view_;
    }
    ascforge::transpose_blocks(dst, src, params, site);
}

#define ASCFORGE_REDUCE_OPERANDS const LocalTensor<T>&dst, const LocalTensor<T>&src
#define ASCFORGE_REDUCE_STRIDES \
    const int32_t dstRepStride, const int32_t srcBlkStride, const int32_t srcRepStride
#define ASCFORGE_REDUCE_EXTENT Extent(mask, repeatTime, {1, dstRepStride}, {srcBlkStride, srcRepStride}, {})

#define ASCFORGE_WHOLE_SUM(Lanes)                                                                \
    template <typename T>                                                                        \
    void WholeReduceSum(ASCFORGE_REDUCE_OPERANDS, Lanes mask, const int32_t repeatTime,          \
                        ASCFORGE_REDUCE_STRIDES, ASCFORGE_SITE) {                                \
        using namespace ascforge;                                                                \
        ASCFORGE_TAKES(WholeReduceSum, T, kReduceTypes);                                         \
        reduce_repeats("WholeReduceSum", Op::kAdd, dst.view_, src.view_, ASCFORGE_REDUCE_EXTENT, \
                       ReduceOrder::ORDER_ONLY_VALUE, site);                                     \
    }

#define ASCFORGE_WHOLE(name, op, Lanes)                                                                \
    template <typename T>                                                                              \
    void name(ASCFORGE_REDUCE_OPERANDS, Lanes mask, const int32_t repeatTime, ASCFORGE_REDUCE_STRIDES, \
              ReduceOrder order = ReduceOrder::ORDER_VALUE_INDEX, ASCFORGE_SITE) {                     \
        using namespace ascforge;                                                                      \
        ASCFORGE_TAKES(name, T, kReduceTypes);                                                         \
        reduce_repeats(#name, Op::op, dst.view_, src.view_, ASCFORGE_REDUCE_EXTENT, order, site);      \
    }

// Here the repeat count comes before the mask.
#define ASCFORGE_BLOCK(name, op, Lanes)                                                                \
    template <typename T>                                                                              \
    void name(ASCFORGE_REDUCE_OPERANDS, const int32_t repeatTime, Lanes mask, ASCFORGE_REDUCE_STRIDES, \
              ASCFORGE_SITE) {                                                                         \
        using namespace ascforge;                                                                      \
        ASCFORGE_TAKES(name, T, kFloats);                                                              \
        reduce_blocks(#name, Op::op, dst.view_, src.view_, ASCFORGE_REDUCE_EXTENT, site);              \
    }

#define ASCFORGE_REDUCTIONS(Lanes)              \
    ASCFORGE_WHOLE_SUM(Lanes)                   \
    ASCFORGE_WHOLE(WholeReduceMax, kMax, Lanes) \
    ASCFORGE_WHOLE(WholeReduceMin, kMin, Lanes) \
    ASCFORGE_BLOCK(BlockReduceSum, kAdd, Lanes) \
    ASCFORGE_BLOCK(BlockReduceMax, kMax, Lanes) \
    ASCFORGE_BLOCK(BlockReduceMin, kMin, Lanes)
ASCFORGE_REDUCTIONS(const int32_t)
ASCFORGE_REDUCTIONS(const uint64_t*)

template <typename T>
void ReduceSum(ASCFORGE_REDUCE_OPERANDS, const LocalTensor<T>& sharedTmpBuffer, const int32_t count,
               ASCFORGE_SITE) {
    using namespace ascforge;
    ASCFORGE_TAKES(ReduceSum, T, kFloats);
    reduce_all("ReduceSum", Op::kAdd, dst.view_, src.view_, sharedTmpBuffer.view_, count, false, site);
}

#define ASCFORGE_EXTREME(name, op)                                                                     \
    template <typename T>                                                                              \
    void name(ASCFORGE_REDUCE_OPERANDS, const LocalTensor<T>& sharedTmpBuffer, const int32_t count,    \
              bool calIndex = false, ASCFORGE_SITE) {                                                  \
        using namespace ascforge;                                                                      \
        ASCFORGE_TAKES(name, T, kReduceTypes);                                                         \
        reduce_all(#name, Op::op, dst.view_, src.view_, sharedTmpBuffer.view_, count, calIndex, site); \
    }
ASCFORGE_EXTREME(ReduceMax, kMax)
ASCFORGE_EXTREME(ReduceMin, kMin)

}  // namespace AscendC
