// What each elementwise op computes.
#include <cmath>

#include "numbers.h"

namespace ascforge {
namespace {

template <typename Lane>
struct Operands {
    Lane result[kMostLanes];
    Lane a[kMostLanes];
    Lane b[kMostLanes];
    int64_t count;

    Operands(Type type, const uint8_t* first, const uint8_t* second, int64_t lanes) : count(lanes) {
        load(type, first, count, a);
        load(type, second ? second : first, count, b);
    }

    template <typename Function>
    void each(Function function) {
        for (int64_t i = 0; i < count; ++i) result[i] = function(a[i], b[i]);
    }
};

// Reciprocal and Rsqrt miss the vendor's bar of 1e-3. No bound is published; this keeps nine bits.
float approximate(float exact) {
    uint32_t bits;
    std::memcpy(&bits, &exact, sizeof bits);
    bits &= ~uint32_t{0x3FFF};
    std::memcpy(&exact, &bits, sizeof bits);
    return exact;
}

bool flushes_subnormals(Op op) {
    return kIs950 && (op == Op::kDiv || (op >= Op::kExp && op <= Op::kReciprocal));
}

void flush_subnormals(Type type, float* lanes, int64_t count) {
    const float least = type == kF16 ? 0x1p-14f : 0x1p-126f;
    for (int64_t i = 0; i < count; ++i) {
        if (std::fabs(lanes[i]) < least) lanes[i] = std::copysign(0.0f, lanes[i]);
    }
}

void apply(Op op, Operands<float>& lanes) {
    switch (op) {
        case Op::kAdd: return lanes.each([](float a, float b) { return a + b; });
        case Op::kSub: return lanes.each([](float a, float b) { return a - b; });
        case Op::kMul: return lanes.each([](float a, float b) { return a * b; });
        case Op::kDiv: return lanes.each([](float a, float b) { return a / b; });
        case Op::kMax: return lanes.each([](float a, float b) { return a >= b || a != a ? a : b; });
        case Op::kMin: return lanes.each([](float a, float b) { return a <= b || a != a ? a : b; });
        case Op::kAbs: return lanes.each([](float a, float) { return std::fabs(a); });
        case Op::kNeg: return lanes.each([](float a, float) { return -a; });
        case Op::kRelu: return lanes.each([](float a, float) { return a <= 0 ? 0 : a; });
        case Op::kPrelu: return lanes.each([](float a, float b) { return a < 0 ? a * b : a; });
        case Op::kExp: return lanes.each([](float a, float) { return std::exp(a); });
        case Op::kLn: return lanes.each([](float a, float) { return std::log(a); });
        case Op::kSqrt: return lanes.each([](float a, float) { return std::sqrt(a); });
        case Op::kRsqrt: return lanes.each([](float a, float) { return approximate(1 / std::sqrt(a)); });
        case Op::kReciprocal: return lanes.each([](float a, float) { return approximate(1 / a); });
        case Op::kErf: return lanes.each([](float a, float) { return formulas::erf(a); });
        case Op::kTanh: return lanes.each([](float a, float) { return formulas::tanh(a); });
        case Op::kSin: return lanes.each([](float a, float) { return formulas::sin(a); });
        case Op::kCos: return lanes.each([](float a, float) { return formulas::cos(a); });
        case Op::kSigmoid: return lanes.each([](float a, float) { return 1 / (1 + std::exp(-a)); });
        case Op::kPower: return lanes.each([](float a, float b) { return formulas::power(a, b); });
        case Op::kCeil: return lanes.each([](float a, float) { return std::ceil(a); });
        case Op::kFloor: return lanes.each([](float a, float) { return std::floor(a); });
        case Op::kRound: return lanes.each([](float a, float) { return std::rint(a); });
        default: fail("dtype", "the call takes no floats");
    }
}

void compute_floats(Op op, Type type, uint8_t* dst, const uint8_t* a, const uint8_t* b, int64_t count) {
    Operands<float> lanes(type, a, b, count);
    if (flushes_subnormals(op)) {
        flush_subnormals(type, lanes.a, count);
        flush_subnormals(type, lanes.b, count);
    }
    if (op == Op::kAxpy) {
        load(type, dst, count, lanes.result);
        for (int64_t i = 0; i < count; ++i)
            lanes.result[i] = std::fma(lanes.a[i], lanes.b[i], lanes.result[i]);
    } else {
        apply(op, lanes);
    }
    if (flushes_subnormals(op)) flush_subnormals(type, lanes.result, count);
    store(type, dst, count, lanes.result);
}

// Signed lanes are sign-extended, and all arithmetic is unsigned so that it wraps.
uint64_t integer_result(Op op, Type type, uint64_t a, uint64_t b, uint64_t old) {
    const bool is_signed = !is_unsigned(type);
    const int64_t x = static_cast<int64_t>(a), y = static_cast<int64_t>(b);
    const bool negative = is_signed && x < 0, less = is_signed ? x < y : a < b;
    switch (op) {
        case Op::kAdd: return a + b;
        case Op::kSub: return a - b;
        case Op::kMul: return a * b;
        case Op::kAxpy: return old + a * b;
        case Op::kDiv:
            return b == 0       ? ~uint64_t{0}
                   : !is_signed ? a / b
                   : y == -1    ? 0 - a
                                : static_cast<uint64_t>(x / y);
        case Op::kMax: return less ? b : a;
        case Op::kMin: return less ? a : b;
        case Op::kAbs: return negative ? 0 - a : a;
        case Op::kNeg: return 0 - a;
        case Op::kRelu: return negative ? 0 : a;
        case Op::kAnd: return a & b;
        case Op::kOr: return a | b;
        case Op::kShiftRight: {
            const uint64_t flip = negative ? ~uint64_t{0} : 0;
            return (b < 64 ? (a ^ flip) >> b : 0) ^ flip;
        }
        case Op::kShiftLeft: {
            const uint64_t sign = is_signed ? uint64_t{1} << (8 * size_of(type) - 1) : 0;
            return ((b < 64 ? a << b : 0) & ~sign) | (a & sign);
        }
        default: fail("dtype", "the call takes no integers");
    }
}

void compute_integers(Op op, Type type, uint8_t* dst, const uint8_t* a, const uint8_t* b, int64_t count) {
    Operands<uint64_t> lanes(type, a, b, count);
    if (op == Op::kShiftLeft || op == Op::kShiftRight) {
        check_range("the shift", static_cast<int64_t>(lanes.b[0]), 0, 8 * size_of(type));
    }
    load(type, dst, count, lanes.result);
    for (int64_t i = 0; i < count; ++i)
        lanes.result[i] = integer_result(op, type, lanes.a[i], lanes.b[i], lanes.result[i]);
    store(type, dst, count, lanes.result);
}

}  // namespace

void compute(Op op, Type type, uint8_t* dst, const uint8_t* a, const uint8_t* b, int64_t count) {
    if (op == Op::kCopy) {
        std::memmove(dst, a, count * size_of(type));
    } else if (op == Op::kNot) {
        for (int64_t i = 0, bytes = count * size_of(type); i < bytes; ++i) dst[i] = ~a[i];
    } else if (is_float(type)) {
        compute_floats(op, type, dst, a, b, count);
    } else {
        compute_integers(op, type, dst, a, b, count);
    }
}

}  // namespace ascforge
