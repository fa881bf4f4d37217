// Number formats, rounding and casts.
#include "numbers.h"

#include <cmath>

namespace ascforge {
namespace {

using AscendC::RoundMode;

template <typename To, typename From>
To bits_as(From from) {
    To to;
    std::memcpy(&to, &from, sizeof to);
    return to;
}

float from_half(uint16_t bits) {
    const uint32_t sign = uint32_t{bits & 0x8000u} << 16, size = bits & 0x7FFFu;
    if (size >= 0x7C00) return bits_as<float>(sign | 0x7F800000 | size << 13);
    if (size >= 0x0400) return bits_as<float>(sign | ((size << 13) + (uint32_t{127 - 15} << 23)));
    return bits_as<float>(sign | bits_as<uint32_t>(static_cast<float>(size) * 0x1p-24f));
}

uint32_t drop_bits_to_even(uint32_t bits, int dropped) {
    return (bits + (1u << (dropped - 1)) - 1 + (bits >> dropped & 1)) >> dropped;
}

uint16_t to_half(float value) {
    const uint32_t sign = bits_as<uint32_t>(value) >> 16 & 0x8000;
    const float size = std::fabs(value);
    if (std::isnan(value)) return 0x7FFF;
    if (size >= 65520.0f) return sign | 0x7C00;
    if (size < 0x1p-14f) return sign | static_cast<uint32_t>(std::rint(size * 0x1p24f));
    return sign | drop_bits_to_even(bits_as<uint32_t>(size) - (uint32_t{127 - 15} << 23), 13);
}

float from_bfloat(uint16_t bits) { return bits_as<float>(uint32_t{bits} << 16); }

uint16_t to_bfloat(float value) {
    return std::isnan(value) ? 0x7FFF : drop_bits_to_even(bits_as<uint32_t>(value), 16);
}

// In saturating mode infinity becomes the largest finite number and NaN becomes 0.
uint16_t saturated(uint16_t bits, uint16_t infinity) {
    const int size = bits & 0x7FFF;
    return size < infinity ? bits : size == infinity ? bits - 1 : 0;
}

template <typename Element, typename Lane, typename Widen>
void load_each(const uint8_t* elements, int64_t count, Lane* lanes, Widen widen) {
    for (int64_t i = 0; i < count; ++i) {
        Element element;
        std::memcpy(&element, elements + i * sizeof element, sizeof element);
        lanes[i] = widen(element);
    }
}

template <typename Element>
void load_integers(const uint8_t* elements, int64_t count, int64_t* lanes) {
    load_each<Element>(elements, count, lanes, [](Element element) { return element; });
}

template <typename Element>
void store_integers(uint8_t* elements, int64_t count, const int64_t* lanes) {
    for (int64_t i = 0; i < count; ++i) {
        const Element element = static_cast<Element>(lanes[i]);
        std::memcpy(elements + i * sizeof element, &element, sizeof element);
    }
}

template <typename Real>
Real round_whole(Real value, RoundMode mode) {
    switch (mode) {
        case RoundMode::CAST_FLOOR: return std::floor(value);
        case RoundMode::CAST_CEIL: return std::ceil(value);
        case RoundMode::CAST_ROUND: return std::round(value);
        case RoundMode::CAST_TRUNC: return std::trunc(value);
        case RoundMode::CAST_ODD:
            return std::fmod(std::floor(value), Real{2}) != 0 ? std::floor(value) : std::ceil(value);
        default: return std::rint(value);
    }
}

// The value of type `to` that `mode` picks. A float holds it exactly, so storing it rounds no further.
float round_to(Type to, long double value, RoundMode mode) {
    if (value == 0 || !std::isfinite(value)) return static_cast<float>(value);
    const int fraction = to == kF16 ? 10 : to == kBf16 ? 7 : 23;
    const int top = to == kF16 ? 15 : 127;
    const int step = static_cast<int>(larger(std::ilogb(value), 1 - top)) - fraction;
    const long double rounded = std::ldexp(round_whole(std::ldexp(value, -step), mode), step);
    const float largest = std::ldexp(2 - std::ldexp(1.0f, -fraction), top);
    if (std::fabs(rounded) <= largest) return static_cast<float>(rounded);
    const RoundMode inward = value > 0 ? RoundMode::CAST_FLOOR : RoundMode::CAST_CEIL;
    const bool finite = mode == inward || mode == RoundMode::CAST_TRUNC || mode == RoundMode::CAST_ODD;
    return std::copysign(finite ? largest : INFINITY, value > 0 ? 1.0f : -1.0f);
}

int64_t clamp_to(Type to, int64_t value) {
    const int64_t bits = 8 * size_of(to) - !is_unsigned(to);
    if (bits >= 63) return value;
    const int64_t high = (int64_t{1} << bits) - 1;
    return smaller(larger(value, is_unsigned(to) ? 0 : -high - 1), high);
}

int64_t whole_to_integer(float whole) {
    if (std::isnan(whole)) return 0;
    return whole >= 0x1p63f ? INT64_MAX : whole <= -0x1p63f ? INT64_MIN : static_cast<int64_t>(whole);
}

void round_floats(Type to, Type from, float* lanes, int64_t count, RoundMode mode) {
    if (to == from) {
        // A2 gives +0 for -0 here.
        for (int64_t i = 0; i < count; ++i) lanes[i] = round_whole(lanes[i], mode) + (kIs950 ? -0.0f : 0.0f);
    } else if (mode != RoundMode::CAST_NONE && mode != RoundMode::CAST_RINT) {
        for (int64_t i = 0; i < count; ++i) lanes[i] = round_to(to, lanes[i], mode);
    }
}

}  // namespace

void load(Type type, const uint8_t* elements, int64_t count, float* lanes) {
    if (type == kF16)
        return load_each<uint16_t>(elements, count, lanes, [](uint16_t bits) { return from_half(bits); });
    if (type == kBf16)
        return load_each<uint16_t>(elements, count, lanes, [](uint16_t bits) { return from_bfloat(bits); });
    std::memcpy(lanes, elements, count * sizeof(float));
}

void store(Type type, uint8_t* elements, int64_t count, const float* lanes) {
    if (type == kF32) {
        std::memcpy(elements, lanes, count * sizeof(float));
        return;
    }
    const bool saturate = g_core->saturate;
    for (int64_t i = 0; i < count; ++i) {
        uint16_t bits = type == kF16 ? to_half(lanes[i]) : to_bfloat(lanes[i]);
        if (saturate) bits = saturated(bits, type == kF16 ? 0x7C00 : 0x7F80);
        std::memcpy(elements + i * sizeof bits, &bits, sizeof bits);
    }
}

void load(Type type, const uint8_t* elements, int64_t count, int64_t* lanes) {
    switch (type) {
        case kI8: return load_integers<int8_t>(elements, count, lanes);
        case kU8: return load_integers<uint8_t>(elements, count, lanes);
        case kI16: return load_integers<int16_t>(elements, count, lanes);
        case kU16: return load_integers<uint16_t>(elements, count, lanes);
        case kI32: return load_integers<int32_t>(elements, count, lanes);
        case kU32: return load_integers<uint32_t>(elements, count, lanes);
        default: return load_integers<int64_t>(elements, count, lanes);
    }
}

void store(Type type, uint8_t* elements, int64_t count, const int64_t* lanes) {
    switch (size_of(type)) {
        case 1: return store_integers<uint8_t>(elements, count, lanes);
        case 2: return store_integers<uint16_t>(elements, count, lanes);
        case 4: return store_integers<uint32_t>(elements, count, lanes);
        default: return store_integers<int64_t>(elements, count, lanes);
    }
}

void convert(Type to, uint8_t* dst, Type from, const uint8_t* src, int64_t count, RoundMode mode) {
    float reals[kMostLanes];
    int64_t integers[kMostLanes];
    is_float(from) ? load(from, src, count, reals) : load(from, src, count, integers);
    if (is_float(to)) {
        if (is_float(from)) round_floats(to, from, reals, count, mode);
        for (int64_t i = 0; !is_float(from) && i < count; ++i) reals[i] = round_to(to, integers[i], mode);
        return store(to, dst, count, reals);
    }
    for (int64_t i = 0; i < count; ++i) {
        integers[i] =
            clamp_to(to, is_float(from) ? whole_to_integer(round_whole(reals[i], mode)) : integers[i]);
    }
    store(to, dst, count, integers);
}

}  // namespace ascforge
