/* A register of floats, on the compiler's vector extensions. Arithmetic and comparison use C's operators; a
 * comparison gives an ivec of 0 and -1. Only this file and rows.h know the instruction set. */
#ifndef FUSEDLM_CPU_VECTOR_H
#define FUSEDLM_CPU_VECTOR_H

#include <math.h>

#include "ops/backend.h"

#if defined(__AVX512F__)
#define LANES 16
#define LANE_LIST(f)                                                                                         \
    f(0), f(1), f(2), f(3), f(4), f(5), f(6), f(7), f(8), f(9), f(10), f(11), f(12), f(13), f(14), f(15)
#elif defined(__AVX2__)
#define LANES 8
#define LANE_LIST(f) f(0), f(1), f(2), f(3), f(4), f(5), f(6), f(7)
#else
#define LANES 4
#define LANE_LIST(f) f(0), f(1), f(2), f(3)
#endif

#if LANES > 4
#include <immintrin.h>
#endif

#define LOG2_LANES __builtin_ctz(LANES)

/* A loop of constant length that must vanish, so that the arrays it indexes can live in registers. */
#define UNROLLED(i, count) _Pragma("GCC unroll 16") for (int i = 0; i < (count); i++)

typedef float vec __attribute__((vector_size(4 * LANES)));
typedef int32_t ivec __attribute__((vector_size(4 * LANES)));
typedef uint32_t uvec __attribute__((vector_size(4 * LANES)));

/* Lane i of the result is lane source(i) of a followed by b. */
#ifdef __clang__
#define SHUFFLE(a, b, source) __builtin_shufflevector(a, b, LANE_LIST(source))
#else
#define SHUFFLE(a, b, source) __builtin_shuffle(a, b, (ivec){LANE_LIST(source)})
#endif

#define SAME_LANE(i) (i)
#define PARTNER_LANE(i) ((i) ^ 1)
#define ZIP_LOW(i) ((i) / 2 + (i) % 2 * LANES)
#define ZIP_HIGH(i) (ZIP_LOW(i) + LANES / 2)

FL_INLINE vec splat(float x) { return x - (vec){0}; }
FL_INLINE ivec lane_numbers(void) { return (ivec){LANE_LIST(SAME_LANE)}; }
FL_INLINE vec swap_pairs(vec x) { return SHUFFLE(x, x, PARTNER_LANE); }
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

FL_INLINE float sum_of_lanes(vec x) {
    UNROLLED (round, LOG2_LANES) x = SHUFFLE(x, x, ZIP_LOW) + SHUFFLE(x, x, ZIP_HIGH);
    return x[0];
}

FL_INLINE float largest_lane(vec x) {
    UNROLLED (round, LOG2_LANES) x = larger(SHUFFLE(x, x, ZIP_LOW), SHUFFLE(x, x, ZIP_HIGH));
    return x[0];
}

/* Transposes a square of LANES vectors. Each round rotates the bits of an element's index by one. */
FL_INLINE void transpose_square(const vec *from, int64_t from_stride, vec *to, int64_t to_stride) {
    vec rows[LANES], zipped[LANES];
    UNROLLED (i, LANES) rows[i] = from[i * from_stride];
    UNROLLED (round, LOG2_LANES) {
        UNROLLED (i, LANES / 2) {
            zipped[2 * i] = SHUFFLE(rows[i], rows[i + LANES / 2], ZIP_LOW);
            zipped[2 * i + 1] = SHUFFLE(rows[i], rows[i + LANES / 2], ZIP_HIGH);
        }
        UNROLLED (i, LANES) rows[i] = zipped[i];
    }
    UNROLLED (i, LANES) to[i * to_stride] = rows[i];
}

#endif
