/* What the codes and scales of a packed weight mean, for every back end. A weight is its code's value times
 * its block's scale, multiplied in float32. */
#ifndef FUSEDLM_PACKED_H
#define FUSEDLM_PACKED_H

#include "ops/problems.h"

#define FL_SCALE_GROUP 256 /* blocks that share a scale of their scales */
#define FL_MX_BLOCK 32

FL_INLINE bool fl_is_4bit(const fl_packed *w) {
    return w->format == FL_NF4_WEIGHT || w->format == FL_FP4_WEIGHT || w->format == FL_MXFP4_WEIGHT;
}

/* Where the earlier of a byte's two 4-bit codes starts. The later one starts at this ^ 4. */
FL_INLINE int fl_first_nibble(const fl_packed *w) { return w->format == FL_MXFP4_WEIGHT ? 0 : 4; }

/* The 16 values of a 4-bit format. NF4's are quantiles of the normal distribution. */
FL_INLINE const float *fl_code_values(int format) {
    static const float values[3][16] = {
        {-1, -0.696192801f, -0.525073051f, -0.394917488f, -0.284441382f, -0.18477343f, -0.0910500363f, 0,
         0.0795802996f, 0.160930201f, 0.246112302f, 0.337915242f, 0.440709829f, 0.562617004f, 0.722956836f,
         1},
        {0, 1.f / 192, 2.f / 3, 1, 1.f / 3, 1.f / 2, 1.f / 6, 1.f / 4, 0, -1.f / 192, -2.f / 3, -1, -1.f / 3,
         -1.f / 2, -1.f / 6, -1.f / 4},
        {0, 0.5f, 1, 1.5f, 2, 3, 4, 6, -0.f, -0.5f, -1, -1.5f, -2, -3, -4, -6},
    };
    return values[format == FL_MXFP4_WEIGHT ? 2 : format == FL_FP4_WEIGHT];
}

/* An E4M3 byte in the high half of 16 bits becomes the float16 that is 1 / FL_E4M3_GAIN of it. `ones` has a 1
 * in each such 16 bits of x. Only the magnitude of all ones carries into bit 14, which makes it a NaN. */
#define FL_E4M3_GAIN 256.f
#define FL_E4M3_AS_FLOAT16(x, ones)                                                                          \
    (((x) & 0x8000 * (ones)) | ((x) >> 1 & 0x3f80 * (ones)) |                                                \
     ((((x) >> 1 & 0x3f80 * (ones)) + 0x80 * (ones)) & 0x4000 * (ones)))

/* The float32 that is 2^(byte - 127), as bits. 255 is NaN. */
FL_INLINE uint32_t fl_e8m0_bits(uint32_t byte) { return byte << 23 | (byte == 0 || byte == 255) << 22; }

/* The number of a weight among all the codes, and of its block among the scales. */
FL_INLINE int64_t fl_code_index(const fl_packed *w, int64_t row, int64_t col) {
    return (w->first_row + row) * w->cols + col;
}

FL_INLINE int64_t fl_4bit_block_index(const fl_packed *w, int64_t row, int64_t col) {
    return fl_code_index(w, row, col) >> w->col_shift;
}

FL_INLINE int64_t fl_8bit_block_index(const fl_packed *w, int64_t row, int64_t col) {
    return ((w->first_row + row) >> w->row_shift) * w->scales.stride + (col >> w->col_shift);
}

FL_INLINE int64_t fl_block_index(const fl_packed *w, int64_t row, int64_t col) {
    return fl_is_4bit(w) ? fl_4bit_block_index(w, row, col) : fl_8bit_block_index(w, row, col);
}

/* A scale that is itself quantised. bitsandbytes rounds the product, which a fused multiply-add would not. */
FL_INLINE float fl_nested_scale(float value, float group_scale, float offset) {
#ifdef __CUDA_ARCH__
    return __fmul_rn(value, group_scale) + offset;
#else
    const volatile float product = value * group_scale;
    return product + offset;
#endif
}

#endif
