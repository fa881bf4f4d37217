// Matrices in fractals: 512 bytes that hold 16 rows of one block each.
#pragma once

#include "core.h"

namespace ascforge {

constexpr int64_t kFractalRows = 16;
constexpr int64_t kFractal = kFractalRows * kBlock;

// L0B's Zn layout of a [k, n] matrix is the Nz layout of its transpose.
struct Layout {
    int64_t down;    // bytes to the fractal below
    int64_t across;  // bytes to the fractal on the right

    static Layout nz(int64_t rows) { return {kFractal, ceil_div(rows, kFractalRows) * kFractal}; }
    static Layout zz(int64_t row_bytes) { return {ceil_div(row_bytes, kBlock) * kFractal, kFractal}; }

    int64_t at(int64_t row, int64_t byte) const {
        return row / kFractalRows * down + row % kFractalRows * kBlock + byte / kBlock * across +
               byte % kBlock;
    }

    Span span(int64_t rows, int64_t row_bytes) const {
        return {kFractal, ceil_div(rows, kFractalRows), down, ceil_div(row_bytes, kBlock), across};
    }
};

}  // namespace ascforge
