/* The recipe of FP8 training, for every back end. A matrix is its codes times one scale, a power of two.
 *
 * A floating format has the same precision over most of its range, so the scale need not fit the largest
 * value tightly. It is guessed from a sample, which lets a cast read its matrix once. If some value turns out
 * not to fit, the scale rises just enough, and the cast is done again. So nothing saturates, and no result
 * depends on an earlier step.
 *
 * Infinity and NaN both become NaN, and have no say in the scale. */
#ifndef FUSEDLM_FP8_H
#define FUSEDLM_FP8_H

#include <math.h>
#include <string.h>

#include "ops/problems.h"

FL_INLINE uint32_t fl_bits_of(float x) {
    uint32_t bits;
    memcpy(&bits, &x, sizeof bits);
    return bits;
}

FL_INLINE float fl_power_of_two(int exponent) {
    const uint32_t bits = (uint32_t)(exponent + 127) << 23;
    float x;
    memcpy(&x, &bits, sizeof x);
    return x;
}

/* ---- The formats ---- */

#define FL_FP8_NAN 0x7f

FL_INLINE int fl_mantissa_bits(int format) { return format == FL_E4M3 ? 3 : 2; }
FL_INLINE int fl_exponent_bias(int format) { return format == FL_E4M3 ? 7 : 15; }

/* The code nearest to x, with ties to even. x is NaN, or within the format's range. */
FL_INLINE uint32_t fl_fp8_code(float x, int format) {
    const int dropped = 23 - fl_mantissa_bits(format), bias = fl_exponent_bias(format);
    const float size = fabsf(x), magic = fl_power_of_two(1 - bias + dropped);
    const uint32_t bits = fl_bits_of(size) - ((uint32_t)(127 - bias) << 23);
    const uint32_t normal = (bits + (1u << (dropped - 1)) - 1 + (bits >> dropped & 1)) >> dropped;
    /* The last place of `magic` is the format's smallest step, so this addition does the rounding. */
    const uint32_t subnormal = fl_bits_of(size + magic) - fl_bits_of(magic);
    const uint32_t code = size < fl_power_of_two(1 - bias) ? subnormal : normal;
    return size == size ? (code & 0x7f) | (fl_bits_of(x) >> 24 & 0x80) : FL_FP8_NAN;
}

/* ---- The sample ----
 * It is FL_SAMPLE_PACKS runs of 8 columns, spread evenly over the rows and over the columns. Each group of
 * packs has a largest magnitude, and the least of those is `typical`, which a few outliers cannot move. */

enum { FL_SAMPLE_GROUPS = 8, FL_SAMPLE_PACKS = 32 * FL_SAMPLE_GROUPS };

typedef struct {
    int64_t row, col;
} fl_place;

FL_INLINE fl_place fl_sample_place(int group, int member, int64_t rows, int64_t cols) {
    const int pack = member * FL_SAMPLE_GROUPS + group, shuffled = pack * 167 % FL_SAMPLE_PACKS;
    const fl_place place = {pack * rows / FL_SAMPLE_PACKS, shuffled * (cols / 8) / FL_SAMPLE_PACKS * 8};
    return place;
}

/* ---- The scale, as its exponent: the greater of these two ---- */

/* It brings `typical` to between 4 and 8, which in E4M3 leaves room for values 56 times as large. The floor
 * keeps the product of two scales within float32. */
FL_INLINE int fl_guessed_exponent(float typical) {
    return (int)fl_max((int)(fl_bits_of(typical) >> 23) - 127 - 2, -60);
}

/* The least at which `largest` fits. The formats end at 1.75 * 2^8 and 1.75 * 2^15. */
FL_INLINE int fl_needed_exponent(float largest, int format) {
    return (int)((fl_bits_of(largest) + 0x1fffff) >> 23) - 127 - (format == FL_E4M3 ? 8 : 15);
}

/* ---- The scale of a fused cast ----
 * There is no matrix to sample yet, so the guess comes from a guide of about its size, such as attention's
 * values for its output. The matrix tends to be the smaller. In every layer of SmolLM2-135M, these offsets
 * leave the guess standing. */

FL_INLINE int fl_guided_exponent(int guess_of_guide, int format) {
    return (int)fl_max(guess_of_guide - (format == FL_E4M3 ? 3 : 4), -60);
}

/* `guided`, unless that saturates, or is over 4 times as coarse as the matrix's own scale. */
FL_INLINE int fl_settled_exponent(int guided, int guessed, int needed) {
    const int own = (int)fl_max(guessed, needed);
    return needed <= guided && guided <= own + 2 ? guided : own;
}

/* ---- The fingerprint ----
 * It is the sum, modulo 2^64, of a term for each 8 bytes of a matrix, so the order of the additions does not
 * matter. At each place, no two words have the same term: a change within one word always shows. Any other is
 * missed about once in 2^64 times. */

/* SplitMix64's step and output function. `place` counts the words, row after row. */
FL_INLINE uint64_t fl_fingerprint_term(uint64_t word, uint64_t place) {
    uint64_t x = word + place * 0x9e3779b97f4a7c15;
    x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
    x = (x ^ x >> 27) * 0x94d049bb133111eb;
    return x ^ x >> 31;
}

/* Unless this leaves `is_current` set, a cast must follow. */
FL_INLINE void fl_enter_fingerprint(fl_cast_record *record, uint64_t fingerprint) {
    record->is_current = record->casts && record->fingerprint == fingerprint;
    if (!record->is_current) record->casts++, record->fingerprint = fingerprint;
}

/* ---- A cast's input ---- */

/* The matrix, from `at` to the end of the part that holds that place. */
FL_INLINE fl_rows fl_cast_input_at(const fl_cast_problem *p, fl_place at) {
    const int64_t along = p->side_by_side ? at.col : at.row;
    int part = 0;
    while (part + 1 < p->count && along >= p->parts[part + 1].first) part++;
    const int64_t first = p->parts[part].first;
    return p->side_by_side ? fl_rows_from(p->parts[part].in, at.row, at.col - first)
                           : fl_rows_from(p->parts[part].in, at.row - first, at.col);
}

#endif
