// Core indices, flags, barriers, control registers and scalar helpers.
#pragma once

#include "erased.h"

namespace ascforge {

constexpr int kPipes = 8;
constexpr uint8_t event(pipe_t source, pipe_t destination) {
    return static_cast<uint8_t>(source * kPipes + destination);
}

bool on_cube_core();
void set_flag(uint8_t event, int32_t id, Site site);
void wait_flag(uint8_t event, int32_t id, Site site);
void barrier(pipe_t pipe, Site site);
void set_cross_flag(pipe_t pipe, int32_t id, Site site);
void wait_cross_flag(int32_t id, Site site);
void saturate_floats(bool saturate);

}  // namespace ascforge

#define ASCEND_IS_AIC (::ascforge::on_cube_core())
#define ASCEND_IS_AIV (!::ascforge::on_cube_core())

namespace AscendC {

constexpr int32_t ONE_BLK_SIZE = 32;
constexpr int32_t ONE_REPEAT_BYTE_SIZE = 256;
constexpr int32_t BLOCK_CUBE = 16;

#define ASCFORGE_EVENT(from, to) from##_##to = ascforge::event(PIPE_##from, PIPE_##to)
#define ASCFORGE_EVENTS(a, b) ASCFORGE_EVENT(a, b), ASCFORGE_EVENT(b, a)
enum class HardEvent : uint8_t {
    ASCFORGE_EVENTS(MTE2, MTE1),
    ASCFORGE_EVENTS(MTE1, M),
    ASCFORGE_EVENTS(MTE2, V),
    ASCFORGE_EVENTS(MTE3, V),
    ASCFORGE_EVENTS(M, V),
    ASCFORGE_EVENTS(MTE3, MTE1),
    ASCFORGE_EVENTS(MTE1, V),
    ASCFORGE_EVENTS(MTE2, M),
    ASCFORGE_EVENTS(M, FIX),
    ASCFORGE_EVENTS(MTE3, MTE2),
    ASCFORGE_EVENTS(S, V),
    ASCFORGE_EVENTS(S, MTE2),
    ASCFORGE_EVENTS(S, MTE3),
    ASCFORGE_EVENTS(MTE2, FIX),
    ASCFORGE_EVENTS(MTE1, FIX),
    ASCFORGE_EVENT(V, V),
    ASCFORGE_EVENT(FIX, S),
    ASCFORGE_EVENT(M, S),
    ASCFORGE_EVENT(FIX, MTE3),
    ASCFORGE_EVENT(FIX, FIX),
};
#undef ASCFORGE_EVENTS
#undef ASCFORGE_EVENT

using TEventID = int8_t;

template <typename T, typename U>
struct IsSameType {
    static constexpr bool value = false;
};

template <typename T>
struct IsSameType<T, T> {
    static constexpr bool value = true;
};

int64_t GetBlockIdx();
int64_t GetBlockNum();
int64_t GetSubBlockIdx();
int64_t GetSubBlockNum();
int64_t GetTaskRatio();
inline void InitSocState() {}

template <typename... Args>
void printf(__gm__ const char* format, Args... args) {
    __builtin_printf(format, args..., "");
}

template <HardEvent event>
void SetFlag(int32_t eventID, ASCFORGE_SITE) {
    ascforge::set_flag(static_cast<uint8_t>(event), eventID, site);
}

template <HardEvent event>
void WaitFlag(int32_t eventID, ASCFORGE_SITE) {
    ascforge::wait_flag(static_cast<uint8_t>(event), eventID, site);
}

template <pipe_t pipe>
void PipeBarrier(ASCFORGE_SITE) {
    static_assert(pipe != PIPE_S, "PipeBarrier<PIPE_S> is illegal");
    ascforge::barrier(pipe, site);
}

template <uint8_t modeId, pipe_t pipe>
void CrossCoreSetFlag(uint16_t flagId, ASCFORGE_SITE) {
    static_assert(modeId == 2, "the host header has cross-core flags of mode 2 only");
    static_assert(pipe != PIPE_S && pipe != PIPE_ALL, "CrossCoreSetFlag takes the producer's pipe");
    ascforge::set_cross_flag(pipe, flagId, site);
}

template <uint8_t modeId = 0, pipe_t pipe = PIPE_S>
void CrossCoreWaitFlag(uint16_t flagId, ASCFORGE_SITE) {
    static_assert(!ascforge::kIs950 || pipe == PIPE_S, "on 950 the host header waits on PIPE_S only");
    ascforge::wait_cross_flag(flagId, site);
}

template <int8_t startBit, int8_t endBit>
void SetCtrlSpr(int64_t value) {
    static_assert(startBit == 48 && endBit == 48, "the host header has control bit 48 only");
    ascforge::saturate_floats(value == 0);
}

#if __NPU_ARCH__ == 2201
enum class SaturationMode { FLOAT };

template <SaturationMode mode>
void SetSaturationFlag(bool enableSat) {
    ascforge::saturate_floats(enableSat);
}
#endif

constexpr int32_t CeilDivision(int32_t num1, int32_t num2) {
    return num2 == 0 ? 0 : (num1 + num2 - 1) / num2;
}

template <typename T, typename U>
U GetScalarBitcodeValue(T scalarValue) {
    U value{};
    __builtin_memcpy(static_cast<void*>(&value), &scalarValue, sizeof(U) < sizeof(T) ? sizeof(U) : sizeof(T));
    return value;
}

inline bfloat16_t ToBfloat16(const float& fVal) { return fVal; }
inline float ToFloat(const bfloat16_t& bVal) { return bVal; }

}  // namespace AscendC
