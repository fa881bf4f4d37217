// The high-level maths calls, which need scratch: the caller's, or else the UB that the TPipe has left.
#pragma once

#include "elementwise.h"

namespace ascforge {

// `factor` times 256 bytes is the least scratch that the call can work in.
void high_level(const char* name, Op op, const View& dst, Operand a, Operand b, const View* scratch,
                int factor, int64_t count, Site site);

}  // namespace ascforge

namespace AscendC {

#define ASCFORGE_HIGH_LEVEL(name, op, types, factor, a, b, ...)                                     \
    template <typename T, bool isReuseSource = false>                                               \
    void name(const LocalTensor<T>& dst, __VA_ARGS__, const LocalTensor<uint8_t>& sharedTmpBuffer,  \
              const uint32_t calCount, ASCFORGE_SITE) {                                             \
        using namespace ascforge;                                                                   \
        ASCFORGE_TAKES(name, T, types);                                                             \
        high_level(#name, Op::op, dst.view_, a, b, &sharedTmpBuffer.view_, factor, calCount, site); \
    }                                                                                               \
    template <typename T, bool isReuseSource = false>                                               \
    void name(const LocalTensor<T>& dst, __VA_ARGS__, const uint32_t calCount, ASCFORGE_SITE) {     \
        using namespace ascforge;                                                                   \
        ASCFORGE_TAKES(name, T, types);                                                             \
        high_level(#name, Op::op, dst.view_, a, b, nullptr, factor, calCount, site);                \
    }

#define ASCFORGE_FUNCTION(name, for_f32, for_f16)                                                  \
    ASCFORGE_HIGH_LEVEL(name, k##name, kFloats, sizeof(T) == 4 ? for_f32 : for_f16, src.view_, {}, \
                        const LocalTensor<T>& src)

ASCFORGE_FUNCTION(Erf, 3, 8)
ASCFORGE_FUNCTION(Tanh, 1, 4)
ASCFORGE_FUNCTION(Sin, 3, 8)
ASCFORGE_FUNCTION(Cos, 3, 8)
ASCFORGE_FUNCTION(Sigmoid, 1, 1)
ASCFORGE_FUNCTION(Ceil, 1, 2)
ASCFORGE_FUNCTION(Floor, 0, 2)
ASCFORGE_FUNCTION(Round, 0, 1)

ASCFORGE_HIGH_LEVEL(Power, kPower, kFloats, sizeof(T) == 4 ? 4 : 14, src0.view_, src1.view_,
                    const LocalTensor<T>& src0, const LocalTensor<T>& src1)
ASCFORGE_HIGH_LEVEL(Power, kPower, kFloats, sizeof(T) == 4 ? 5 : 14, src0.view_, Operand(&src1),
                    const LocalTensor<T>& src0, const T& src1)
ASCFORGE_HIGH_LEVEL(Power, kPower, kFloats, sizeof(T) == 4 ? 5 : 14, Operand(&src0), src1.view_,
                    const T& src0, const LocalTensor<T>& src1)

}  // namespace AscendC
