/* A register of floats, on the compiler's vector extensions. Arithmetic and comparison use C's operators; a
 * comparison gives an ivec of 0 and -1. Only this file, rows.h and levels.h know the instruction set. */
#ifndef FUSEDLM_CPU_VECTOR_H
#define FUSEDLM_CPU_VECTOR_H

#include <math.h>

#include "ops/backend.h"

/* EACH_LANE lists f(lane, b) for every lane; EACH_LANE_BIT runs step(b) for each bit of a lane number. */
#if defined(__AVX512F__)
#define LANES 16
#define EACH_LANE(f, b) FOUR_LANES(f, 0, b), FOUR_LANES(f, 4, b), FOUR_LANES(f, 8, b), FOUR_LANES(f, 12, b)
#define EACH_LANE_BIT(step) step(8) step(4) step(2) step(1)
#elif defined(__AVX2__)
#define LANES 8
#define EACH_LANE(f, b) FOUR_LANES(f, 0, b), FOUR_LANES(f, 4, b)
#define EACH_LANE_BIT(step) step(4) step(2) step(1)
#else
#define LANES 4
#define EACH_LANE(f, b) FOUR_LANES(f, 0, b)
#define EACH_LANE_BIT(step) step(2) step(1)
#endif
#define FOUR_LANES(f, i, b) f(i, b), f((i + 1), b), f((i + 2), b), f((i + 3), b)

#if LANES > 4
#include <immintrin.h>
#endif

/* A loop of constant length that must vanish, so that the arrays it indexes can live in registers. */
#ifdef __clang__ /* given a factor, Clang applies it before inlining has made the length a constant */
#define UNROLLED(i, count) _Pragma("clang loop unroll(full)") for (int i = 0; i < (count); i++)
#else
#define UNROLLED(i, count) _Pragma("GCC unroll 16") for (int i = 0; i < (count); i++)
#endif

typedef float vec __attribute__((vector_size(4 * LANES)));
typedef int32_t ivec __attribute__((vector_size(4 * LANES)));
typedef uint32_t uvec __attribute__((vector_size(4 * LANES)));

/* Lane i of the result is lane source(i, bit) of x followed by y. */
#ifdef __clang__
#define SHUFFLE(x, y, source, bit) __builtin_shufflevector(x, y, EACH_LANE(source, bit))
#else
#define SHUFFLE(x, y, source, bit) __builtin_shuffle(x, y, (ivec){EACH_LANE(source, bit)})
#endif

#define FLIPPED(i, bit) (i ^ bit)
#define BOTH_LOW(i, bit) (i & bit ? LANES + i - bit : i)
#define BOTH_HIGH(i, bit) (i & bit ? LANES + i : i + bit)

FL_INLINE vec splat(float x) { return x - (vec){0}; }
FL_INLINE ivec lane_numbers(void) { return (ivec){EACH_LANE(FLIPPED, 0)}; }
FL_INLINE vec swap_pairs(vec x) { return SHUFFLE(x, x, FLIPPED, 1); }
FL_INLINE vec magnitude(vec x) { return (vec)((uvec)x & 0x7fffffff); }

FL_INLINE vec choose(ivec condition, vec yes, vec no) {
    return (vec)((condition & (ivec)yes) | (~condition & (ivec)no));
}

/* x < limit ? yes : no. Compilers do not find AVX-512's masked instructions through choose. */
FL_INLINE vec if_below(vec x, float limit, vec yes, vec no) {
#if LANES == 16
    return _mm512_mask_mov_ps(yes, _mm512_cmp_ps_mask(x, splat(limit), _CMP_NLT_UQ), no);
#else
    return choose(x < limit, yes, no);
#endif
}

/* The first n lanes of x, then `rest`. */
FL_INLINE vec first_lanes(vec x, int n, float rest) {
    return __builtin_expect(n == LANES, 1) ? x : choose(lane_numbers() < n, x, splat(rest));
}

/* b if either is NaN. */
FL_INLINE vec larger(vec a, vec b) {
#if LANES == 16
    return _mm512_max_ps(a, b);
#elif LANES == 8
    return _mm256_max_ps(a, b);
#else
    return choose(a > b, a, b);
#endif
}

/* table[i] in each lane, for i below 16. */
FL_INLINE vec look_up_16(const float *table, uvec i) {
#if LANES == 16
    return _mm512_permutexvar_ps((__m512i)i, _mm512_loadu_ps(table));
#elif LANES == 8
    const vec low = _mm256_permutevar8x32_ps(_mm256_loadu_ps(table), (__m256i)i);
    const vec high = _mm256_permutevar8x32_ps(_mm256_loadu_ps(table + 8), (__m256i)i);
    return _mm256_blendv_ps(low, high, (__m256)(i << 28));
#else
    return (vec){table[i[0]], table[i[1]], table[i[2]], table[i[3]]};
#endif
}

FL_INLINE float sum_of_lanes(vec x) {
#define ADD(bit) x += SHUFFLE(x, x, FLIPPED, bit);
    EACH_LANE_BIT(ADD)
#undef ADD
    return x[0];
}

FL_INLINE float largest_lane(vec x) {
#define COMPARE(bit) x = larger(x, SHUFFLE(x, x, FLIPPED, bit));
    EACH_LANE_BIT(COMPARE)
#undef COMPARE
    return x[0];
}

/* Transposes LANES vectors, by exchanging each bit of the row's number with that of the lane's. */
FL_INLINE void transpose_square(const vec *from, int64_t from_stride, vec *to, int64_t to_stride) {
    vec rows[LANES];
    UNROLLED (i, LANES) rows[i] = from[i * from_stride];
#define EXCHANGE(bit)                                                                                        \
    UNROLLED (i, LANES) {                                                                                    \
        if (i & bit) continue;                                                                               \
        const vec x = rows[i], y = rows[i | bit];                                                            \
        rows[i] = SHUFFLE(x, y, BOTH_LOW, bit);                                                              \
        rows[i | bit] = SHUFFLE(x, y, BOTH_HIGH, bit);                                                       \
    }
    EACH_LANE_BIT(EXCHANGE)
#undef EXCHANGE
    UNROLLED (i, LANES) to[i * to_stride] = rows[i];
}

#endif
