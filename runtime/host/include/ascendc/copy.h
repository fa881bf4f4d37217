// DataCopy and DataCopyPad.
#pragma once

#include "tensor.h"

namespace AscendC {

struct DataCopyParams {
    DataCopyParams() {}
    DataCopyParams(uint16_t count, uint16_t len, uint16_t src, uint16_t dst)
        : blockCount(count), blockLen(len), srcGap(src), dstGap(dst) {}
    uint16_t blockCount = 1;
    uint16_t blockLen = 0;
    union {
        uint16_t srcGap = 0;
        uint16_t srcStride;
    };
    union {
        uint16_t dstGap = 0;
        uint16_t dstStride;
    };
};

struct DataCopyExtParams {
#if __NPU_ARCH__ == 3510
    using Gap = int64_t;
#else
    using Gap = uint32_t;
#endif
    DataCopyExtParams() {}
    DataCopyExtParams(uint16_t count, uint32_t len, Gap src, Gap dst, uint32_t reserved)
        : blockCount(count), blockLen(len), srcStride(src), dstStride(dst), rsv(reserved) {}
    uint16_t blockCount = 1;
    uint32_t blockLen = 0;
    Gap srcStride = 0;
    Gap dstStride = 0;
    uint32_t rsv = 0;
};

struct DataCopyPadParams {
    DataCopyPadParams() {}
    DataCopyPadParams(bool pad, uint8_t left, uint8_t right, uint64_t value)
        : isPad(pad), leftPadding(left), rightPadding(right), paddingValue(value) {}
    bool isPad = false;
    uint8_t leftPadding = 0;
    uint8_t rightPadding = 0;
    uint64_t paddingValue = 0;
};

template <typename T>
struct DataCopyPadExtParams {
    DataCopyPadExtParams() {}
    DataCopyPadExtParams(bool pad, uint8_t left, uint8_t right, T value)
        : isPad(pad), leftPadding(left), rightPadding(right), paddingValue(value) {}
    bool isPad = false;
    uint8_t leftPadding = 0;
    uint8_t rightPadding = 0;
    T paddingValue = 0;
};

struct Nd2NzParams {
#if __NPU_ARCH__ == 3510
    using Wide = uint32_t;
    using Wider = uint64_t;
#else
    using Wide = uint16_t;
    using Wider = uint16_t;
#endif
    Nd2NzParams() {}
    Nd2NzParams(uint16_t matrices, uint16_t rows, Wide columns, Wider srcMatrix, Wider srcRow,
                uint16_t dstStrip, uint16_t dstRow, Wide dstMatrix)
        : ndNum(matrices),
          nValue(rows),
          dValue(columns),
          srcNdMatrixStride(srcMatrix),
          srcDValue(srcRow),
          dstNzC0Stride(dstStrip),
          dstNzNStride(dstRow),
          dstNzMatrixStride(dstMatrix) {}
    uint16_t ndNum = 0;
    uint16_t nValue = 0;
    Wide dValue = 0;
    Wider srcNdMatrixStride = 0;
    Wider srcDValue = 0;
    uint16_t dstNzC0Stride = 0;
    uint16_t dstNzNStride = 0;
    Wide dstNzMatrixStride = 0;
};

}  // namespace AscendC

namespace ascforge {

constexpr unsigned kCopied = legal(kFloats | kBf16 | kF64 | kInts, kBool);

struct Padding {
    bool filled = false;
    int64_t left = 0;
    int64_t right = 0;
    const void* value = nullptr;
};

void copy_elements(const View& dst, const View& src, int64_t count, Site site);
void copy_blocks(const View& dst, const View& src, const AscendC::DataCopyParams& params, Site site);
void copy_rows(const View& dst, const View& src, const AscendC::DataCopyExtParams& params, Padding padding,
               Site site);
void copy_to_fractals(const View& dst, const View& src, const AscendC::Nd2NzParams& params, Site site);

inline AscendC::DataCopyExtParams widened(const AscendC::DataCopyParams& params) {
    return {params.blockCount, params.blockLen, params.srcGap, params.dstGap, 0};
}

}  // namespace ascforge

namespace AscendC {

#define ASCFORGE_COPY(Dst, Src)                                                                        \
    template <typename T>                                                                              \
    void DataCopy(const Dst<T>& dst, const Src<T>& src, const uint32_t count, ASCFORGE_SITE) {         \
        ASCFORGE_TAKES(DataCopy, T, ascforge::kCopied);                                                \
        ascforge::copy_elements(dst.view_, src.view_, count, site);                                    \
    }                                                                                                  \
    template <typename T>                                                                              \
    void DataCopy(const Dst<T>& dst, const Src<T>& src, const DataCopyParams& params, ASCFORGE_SITE) { \
        ASCFORGE_TAKES(DataCopy, T, ascforge::kCopied);                                                \
        ascforge::copy_blocks(dst.view_, src.view_, params, site);                                     \
    }
ASCFORGE_COPY(LocalTensor, GlobalTensor)
ASCFORGE_COPY(GlobalTensor, LocalTensor)
ASCFORGE_COPY(LocalTensor, LocalTensor)
#undef ASCFORGE_COPY

// From L1 to the bias table, widening on the way.
template <typename T, typename U>
void DataCopy(const LocalTensor<T>& dst, const LocalTensor<U>& src, const DataCopyParams& params,
              ASCFORGE_SITE) {
    ASCFORGE_TAKES(DataCopy, T, ascforge::kF32);
    ASCFORGE_TAKES(DataCopy, U, ascforge::legal(ascforge::kF16, ascforge::kBf16));
    ascforge::copy_blocks(dst.view_, src.view_, params, site);
}

template <typename T>
void DataCopy(const LocalTensor<T>& dst, const GlobalTensor<T>& src, const Nd2NzParams& params,
              ASCFORGE_SITE) {
    ASCFORGE_TAKES(DataCopy, T, ascforge::kWords | ascforge::kInt8s);
    ascforge::copy_to_fractals(dst.view_, src.view_, params, site);
}

template <typename T>
void DataCopyPad(const LocalTensor<T>& dst, const GlobalTensor<T>& src, const DataCopyExtParams& params,
                 const DataCopyPadExtParams<T>& pad, ASCFORGE_SITE) {
    ASCFORGE_TAKES(DataCopyPad, T, ascforge::kCopied);
    const ascforge::Padding padding{pad.isPad, pad.leftPadding, pad.rightPadding, &pad.paddingValue};
    ascforge::copy_rows(dst.view_, src.view_, params, padding, site);
}

template <typename T>
void DataCopyPad(const LocalTensor<T>& dst, const GlobalTensor<T>& src, const DataCopyParams& params,
                 const DataCopyPadParams& pad, ASCFORGE_SITE) {
    ASCFORGE_TAKES(DataCopyPad, T, ascforge::kCopied);
    const ascforge::Padding padding{pad.isPad, pad.leftPadding, pad.rightPadding, &pad.paddingValue};
    ascforge::copy_rows(dst.view_, src.view_, ascforge::widened(params), padding, site);
}

template <typename T>
void DataCopyPad(const GlobalTensor<T>& dst, const LocalTensor<T>& src, const DataCopyExtParams& params,
                 ASCFORGE_SITE) {
    ASCFORGE_TAKES(DataCopyPad, T, ascforge::kCopied);
    ascforge::copy_rows(dst.view_, src.view_, params, {}, site);
}

template <typename T>
void DataCopyPad(const GlobalTensor<T>& dst, const LocalTensor<T>& src, const DataCopyParams& params,
                 ASCFORGE_SITE) {
    DataCopyPad(dst, src, ascforge::widened(params), site);
}

}  // namespace AscendC
