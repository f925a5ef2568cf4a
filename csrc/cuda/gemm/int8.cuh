// Rounding to int8 levels, and what the two families of int8 GEMMs share.
#pragma once

#include "cuda/elementwise/activation.cuh"

namespace fl {

// Each element counts steps. They round to even and saturate, and NaN becomes 0.
FL_DEVICE uint32_t pack_levels(float a, float b, float c, float d) {
    uint32_t word;
    asm("{ .reg .b32 high; cvt.pack.sat.s8.s32.b32 high, %4, %3, 0; cvt.pack.sat.s8.s32.b32 %0, %2, %1, "
        "high; }"
        : "=r"(word)
        : "r"(__float2int_rn(a)), "r"(__float2int_rn(b)), "r"(__float2int_rn(c)), "r"(__float2int_rn(d)));
    return word;
}

// NaN sets the row's flag, which must have been cleared before.
FL_DEVICE void store_levels(fl_levels to, int64_t row, int64_t col, Vec<WIDE> x) {
    bool has_nan = false;
    UNROLLED (i, WIDE) has_nan |= isnan(x[i]);
    if (has_nan) to.has_nan[row] = 1;
    *(uint2 *)(to.data + row * to.stride + col) = {pack_levels(x[0], x[1], x[2], x[3]),
                                                   pack_levels(x[4], x[5], x[6], x[7])};
}

// Elements [col, col + WIDE) of a row of `cols`, at any alignment; zeros beyond its end.
FL_DEVICE Vec<WIDE> load_part(fl_rows x, int64_t row, int64_t col, int64_t cols) {
    Vec<WIDE> values;
    UNROLLED (i, WIDE) values[i] = col + i < cols ? load_any<1>(x, row, col + i)[0] : 0;
    return values;
}

// Levels as the 16-bit elements that tiles hold, two to each.
inline __host__ __device__ fl_rows as_pairs(fl_levels x) { return {x.data, x.stride / 2, FL_FLOAT16}; }

namespace sm90 {
// For 16-bit or int8 results whose rows are whole, aligned packs, and a GELU or no function.
fl_status int8_matmul(const fl_call *call, const fl_int8_matmul_problem *gemms, int count);
} // namespace sm90

} // namespace fl
