/* Vectors to and from rows of float32, bfloat16 or float16, at any alignment and without touching a byte past
 * the row. Narrowing rounds to nearest even and keeps NaN and infinity. */
#ifndef FUSEDLM_CPU_ROWS_H
#define FUSEDLM_CPU_ROWS_H

#include <string.h>

#include "cpu/kernels/vector.h"

/* Long rows go in spans that fit L1. A float32 sum over one span stays accurate; spans add in double. */
#define SPAN 1024

/* Steps i over [begin, end) a vector at a time; n is how many of the vector's lanes lie inside. The unrolling
 * makes two copies of the body: one for whole vectors, where n is a constant, and one for the tail. */
#define FOR_LANES(i, n, begin, end)                                                                          \
    for (int64_t i = (begin), end_ = (end), n, once_ = 1; once_; once_ = 0)                                  \
        UNROLLED (tail_, 2)                                                                                  \
            for (; n = tail_ ? (end_ - i) & (LANES - 1) : LANES, n > 0 && i + n <= end_; i += n)

/* Steps over the rows that elements [begin, end) of a matrix touch, and columns [first, last) of each. Ranges
 * count elements, so that one long row is shared out as well as many short ones. */
#define FOR_ROW_PARTS(row, first, last, begin, end, cols)                                                    \
    for (int64_t row = (begin) / (cols), first = (begin) % (cols), last;                                     \
         (last = fl_min(cols, (end) - row * (cols))) > first; row++, first = 0)

/* Calls an inline function with `dtype` as a constant last argument, so that tests of it fold away. */
#define WITH_DTYPE(dtype, function, ...)                                                                     \
    ((dtype) == FL_FLOAT32    ? function(__VA_ARGS__, FL_FLOAT32)                                            \
     : (dtype) == FL_BFLOAT16 ? function(__VA_ARGS__, FL_BFLOAT16)                                           \
                              : function(__VA_ARGS__, FL_FLOAT16))

typedef uint16_t hvec __attribute__((vector_size(2 * LANES)));

/* ---- Conversions ---- */

#if LANES == 16
FL_INLINE uvec widen(hvec x) { return (uvec)_mm512_cvtepu16_epi32((__m256i)x); }
FL_INLINE hvec narrow(uvec x) { return (hvec)_mm512_cvtepi32_epi16((__m512i)x); }
FL_INLINE vec from_float16(hvec x) { return _mm512_cvtph_ps((__m256i)x); }
FL_INLINE hvec to_float16(vec x) { return (hvec)_mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT); }
#elif LANES == 8
FL_INLINE uvec widen(hvec x) { return (uvec)_mm256_cvtepu16_epi32((__m128i)x); }
FL_INLINE hvec narrow(uvec x) {
    return (hvec)_mm_packus_epi32(_mm256_castsi256_si128((__m256i)x),
                                  _mm256_extracti128_si256((__m256i)x, 1));
}
FL_INLINE vec from_float16(hvec x) { return _mm256_cvtph_ps((__m128i)x); }
FL_INLINE hvec to_float16(vec x) { return (hvec)_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT); }
#else
#define EXPONENT_GAP ((127 - 15) << 23) /* between the two formats' biases */

FL_INLINE uvec widen(hvec x) { return __builtin_convertvector(x, uvec); }
FL_INLINE hvec narrow(uvec x) { return __builtin_convertvector(x, hvec); }

FL_INLINE vec from_float16(hvec x) {
    const uvec sign = (widen(x) & 0x8000) << 16;
    const ivec bits = (ivec)widen(x) & 0x7fff;
    vec y = (vec)((bits << 13) + EXPONENT_GAP);
    y = choose(bits < 0x0400, __builtin_convertvector(bits, vec) * 0x1p-24f, y);
    y = choose(bits >= 0x7c00, (vec)(bits << 13 | 0x7f800000), y);
    return (vec)((uvec)y | sign);
}

FL_INLINE hvec to_float16(vec x) {
    const vec size = choose(magnitude(x) > 65536, splat(65536), magnitude(x));
    const uvec normal = ((uvec)size - EXPONENT_GAP + 0xfff + ((uvec)size >> 13 & 1)) >> 13;
    /* The last place of 0.5 is float16's smallest step, so this addition does the rounding. */
    const uvec subnormal = (uvec)(size + 0.5f) - (uvec)splat(0.5f);
    const uvec bits = (uvec)choose(size < 0x1p-14f, (vec)subnormal, (vec)normal);
    return narrow((bits & 0x7fff) | ((uvec)(x != x) & 0x7fff) | ((uvec)x >> 16 & 0x8000));
}
#endif

/* The nearest bfloat16 is in the upper half of each lane; the lower half is junk. */
FL_INLINE uvec bfloat16_bits(vec x) { return ((uvec)x + 0x7fff + ((uvec)x >> 16 & 1)) | (uvec)(x != x); }

/* What x becomes when it is stored as `dtype` and loaded again. */
FL_INLINE vec rounded(vec x, fl_dtype dtype) {
    if (dtype == FL_FLOAT32) return x;
    return dtype == FL_BFLOAT16 ? (vec)(bfloat16_bits(x) & 0xffff0000) : from_float16(to_float16(x));
}

/* ---- Memory ---- */

/* Copies the 2-byte units of part of a vector. It makes no call, which would spill the loop's registers. */
FL_INLINE void copy_part(void *to, const void *from, int bytes) {
#if LANES == 16
    const __mmask32 units = (1u << bytes / 2) - 1;
    _mm512_mask_storeu_epi16(to, units, _mm512_maskz_loadu_epi16(units, from));
#else
    UNROLLED (step, __builtin_ctz(2 * LANES)) {
        const int piece = 2 * LANES >> step, done = bytes & -(2 * piece);
        if (bytes & piece) memcpy((char *)to + done, (const char *)from + done, piece);
    }
#endif
}

/* One row of a matrix whose dtype the caller knows as a constant. */
FL_INLINE fl_rows row_of(fl_rows matrix, int64_t row, fl_dtype dtype) {
    matrix.dtype = dtype;
    return fl_rows_from(matrix, row, 0);
}

/* Elements [i, i + n) of a row, then zeros. */
FL_INLINE vec load(fl_rows row, int64_t i, int n) {
    const int size = fl_float_bytes(row.dtype);
    const void *from = (const char *)row.data + i * size;
    vec part[1];
    if (__builtin_expect(n < LANES, 0)) {
        part[0] = splat(0);
        copy_part(part, from, n * size);
        from = part;
    }
    if (row.dtype == FL_FLOAT32) {
        vec x;
        memcpy(&x, from, sizeof x);
        return x;
    }
    hvec x;
    memcpy(&x, from, sizeof x);
    return row.dtype == FL_BFLOAT16 ? (vec)(widen(x) << 16) : from_float16(x);
}

FL_INLINE void store(fl_rows row, int64_t i, int n, vec x) {
    const int size = fl_float_bytes(row.dtype);
    char *const place = (char *)row.data + i * size;
    vec part[1];
    void *to = __builtin_expect(n < LANES, 0) ? (void *)part : place;
    if (row.dtype == FL_FLOAT32) {
        memcpy(to, &x, sizeof x);
    } else {
        const hvec bits = row.dtype == FL_BFLOAT16 ? narrow(bfloat16_bits(x) >> 16) : to_float16(x);
        memcpy(to, &bits, sizeof bits);
    }
    if (__builtin_expect(n < LANES, 0)) copy_part(place, part, n * size);
}

/* Asks for the memory `bytes` past element i. The address need not be valid. */
FL_INLINE void prefetch(fl_rows row, int64_t i, int64_t bytes) {
    __builtin_prefetch((const void *)((uintptr_t)row.data + i * fl_float_bytes(row.dtype) + bytes));
}

/* For a loop's first touch of memory that it walks in order. On a Skylake Xeon, asking 1 KiB ahead takes 15%
 * off SwiGLU at 1024 x 1536 in float32; stores that bypass the cache give most of that back. */
#define STREAM_AHEAD_BYTES 1024

FL_INLINE vec stream_in(fl_rows row, int64_t i, int n) {
    prefetch(row, i, STREAM_AHEAD_BYTES);
    return load(row, i, n);
}

FL_INLINE void stream_out(fl_rows row, int64_t i, int n, vec x) {
    prefetch(row, i, STREAM_AHEAD_BYTES);
    store(row, i, n, x);
}

#endif
