/* Vectors of int8 levels: rounding to them, storing them, and multiplying them four to a lane. */
#ifndef FUSEDLM_CPU_LEVELS_H
#define FUSEDLM_CPU_LEVELS_H

#include "cpu/kernels/rows.h"
#include "ops/quantize.h"

typedef uint8_t bvec __attribute__((vector_size(LANES)));
typedef int16_t pair_vec __attribute__((vector_size(4 * LANES))); /* a register's bytes, two at a time */
typedef uint16_t unsigned_pair_vec __attribute__((vector_size(4 * LANES)));

FL_INLINE vec at_most(vec x, float limit) { return -larger(splat(-limit), -x); }

/* x counts steps. NaN stays NaN. */
FL_INLINE vec nearest_level(vec x) {
    return at_most(larger(splat(FL_LOWEST_LEVEL), x), FL_HIGHEST_LEVEL) + FL_ROUNDER - FL_ROUNDER;
}

/* Bit i is set if lane i is not zero. */
FL_INLINE unsigned nonzero_lanes(uvec x) {
#if LANES == 16
    return _mm512_test_epi32_mask((__m512i)x, (__m512i)x);
#elif LANES == 8
    return _mm256_movemask_ps((__m256)(x != 0));
#else
    return (x[0] != 0) | (x[1] != 0) << 1 | (x[2] != 0) << 2 | (x[3] != 0) << 3;
#endif
}

/* Writes a whole vector, for which a row's padding has room. NaN sets the row's flag, as other threads may.
 */
FL_INLINE void store_levels(fl_levels to, int64_t row, int64_t col, vec x) {
    const ivec is_nan = x != x;
    if (__builtin_expect(nonzero_lanes((uvec)is_nan) != 0, 0)) {
        __atomic_store_n(to.has_nan + row, 1, __ATOMIC_RELAXED);
        x = choose(is_nan, splat(0), x);
    }
    const ivec levels = __builtin_convertvector(nearest_level(x), ivec);
#if LANES == 8
    const __m128i pairs = (__m128i)narrow((uvec)levels & 0xff), bytes = _mm_packus_epi16(pairs, pairs);
#else
    const bvec bytes = __builtin_convertvector(levels, bvec);
#endif
    memcpy(to.data + row * to.stride + col, &bytes, LANES);
}

/* The sums of adjacent products of u's unsigned bytes and s's signed ones. They must fit 16 bits. */
FL_INLINE pair_vec pair_products(uvec u, uvec s) {
#if LANES == 16
    return (pair_vec)_mm512_maddubs_epi16((__m512i)u, (__m512i)s);
#elif LANES == 8
    return (pair_vec)_mm256_maddubs_epi16((__m256i)u, (__m256i)s);
#else
    const unsigned_pair_vec us = (unsigned_pair_vec)u;
    const pair_vec low = (pair_vec)((unsigned_pair_vec)s << 8) >> 8, high = (pair_vec)s >> 8;
    return (pair_vec)(us & 0xff) * low + (pair_vec)(us >> 8) * high;
#endif
}

FL_INLINE uvec add_pairs(pair_vec x) {
#if LANES == 16
    return (uvec)_mm512_madd_epi16((__m512i)x, _mm512_set1_epi16(1));
#elif LANES == 8
    return (uvec)_mm256_madd_epi16((__m256i)x, _mm256_set1_epi16(1));
#else
    return (uvec)(((ivec)((uvec)x << 16) >> 16) + ((ivec)x >> 16));
#endif
}

/* An assembler knows the VEX form of vpdpbusd if its compiler has the header. */
#if LANES == 16
#define VPDPBUSD "vpdpbusd %2, %1, %0"
#define VNNI_REGISTER "v"
#elif LANES == 8 && __has_include(<avxvnniintrin.h>)
#define VPDPBUSD "%{vex%} vpdpbusd %2, %1, %0"
#define VNNI_REGISTER "x"
#endif

/* Adds to each lane the four products of u's unsigned bytes and s's signed ones, modulo 2^32. Without `vnni`,
 * pair_products' limit applies. The instruction is written out so that no build needs it throughout. */
FL_INLINE uvec add_products(uvec sums, uvec u, uvec s, bool vnni) {
#ifdef VPDPBUSD
    if (vnni) {
        __asm__(VPDPBUSD : "+" VNNI_REGISTER(sums) : VNNI_REGISTER(u), VNNI_REGISTER(s));
        return sums;
    }
#endif
    (void)vnni;
    return sums + add_pairs(pair_products(u, s));
}

#endif
