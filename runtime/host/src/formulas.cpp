// The high-level maths calls by the vendor's formulas, rounded to float at every step.
// The steps and constants are those of asc-devkit's impl/adv_api/detail/math, in each default algorithm.
#include <cmath>
#include <initializer_list>

#include "numbers.h"

namespace ascforge::formulas {
namespace {

constexpr float kOneOverPi = 0.31830987334251404f;
// Each of the first three times a 15-bit count of half turns is exact, which sets the range of 65,504.
constexpr float kPiParts[] = {3.140625f, 0.0009670257568359375f, 6.277114152908325e-7f,
                              1.2164491636212915e-10f, -1.0290623e-13f};

float flush_on_950(float x) { return kIs950 && std::fabs(x) < 0x1p-126f ? std::copysign(0.0f, x) : x; }

// NaN passes.
float clip(float x, float limit) { return x > limit ? limit : x < -limit ? -limit : x; }

float polynomial(float x, float leading, std::initializer_list<float> coefficients) {
    for (const float coefficient : coefficients) leading = leading * x + coefficient;
    return leading;
}

float signed_sine(float rest, float half_turns) {
    const float sign = std::floor(half_turns * 0.5f) * 4 - half_turns * 2 + 1;
    const float ratio =
        polynomial(rest * rest, 2.604926501e-6f, {-0.0001980894471f, 0.008333049340f, -0.1666665792f, 1});
    return ratio * rest * sign;
}

}  // namespace

float tanh(float x) {
    const float grown = std::exp(clip(x, 8.8f) * 2);
    return (grown - 1) / (grown + 1);
}

float erf(float x) {
    x = clip(x, 3.92f);
    const float numerator = polynomial(
        x * x, 0.053443748819f, {7.5517016694f, 101.62808918f, 1393.8061484f, 5063.7915060f, 29639.384698f});
    const float denominator =
        polynomial(x * x, 1, {31.212858877f, 398.56963806f, 3023.1248150f, 13243.365831f, 26267.224157f});
    return flush_on_950(flush_on_950(x * numerator) / denominator);
}

float sin(float x) {
    // A2's Cast turns -0 into +0.
    const float half_turns = kIs950 ? std::rint(x * kOneOverPi) : std::round(x * kOneOverPi) + 0.0f;
    for (int part = 0; part < 4; ++part) x -= half_turns * kPiParts[part];
    return signed_sine(x, half_turns);
}

float cos(float x) {
    const float half_turns = std::rint(x * kOneOverPi + 0.5f);
    for (int part = 0; part < 2; ++part) x -= half_turns * kPiParts[part];
    x += 1.5707963705062866f;
    for (int part = 2; part < 5; ++part) x -= half_turns * kPiParts[part];
    return clip(signed_sine(x - 4.371139e-8f, half_turns), 1);
}

float power(float x, float y) {
    const bool whole = y == std::floor(y);
    const bool is_one = y == 0 || x == 1 || (x == -1 && std::isinf(y));
    if (kIs950) {
        if (is_one) return 1;
        if (x < 0 && std::isfinite(x) && !whole) return NAN;
    } else {
        if (!(whole || x >= 0 || x == -INFINITY)) return NAN;
        if (is_one || std::isnan(x) || std::isnan(y)) return 1;  // it finds the ones by NE, false for NaN
    }
    const float size = flush_on_950(std::exp(y * std::log(flush_on_950(std::fabs(x)))));
    return std::signbit(x) && std::fabs(std::fmod(y, 2.0f)) == 1 ? -size : size;
}

}  // namespace ascforge::formulas
