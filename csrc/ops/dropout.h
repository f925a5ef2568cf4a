/* Which attention weights or activations dropout removes, for every back end. Each draws 32 bits by hashing
 * the seed, its row and its key, so kernels agree on the mask whatever their tiles, and nothing is stored. */
#ifndef FUSEDLM_DROPOUT_H
#define FUSEDLM_DROPOUT_H

#include "ops/backend.h"

/* Stirs x, an unsigned word or a vector of them, into its high bits. The multipliers are MurmurHash3's. */
#define FL_STIR(x, salt)                                                                                     \
    ((x) ^= (x) >> 16, (x) = (x) * 0x85ebca6bu + (salt), (x) ^= (x) >> 13, (x) *= 0xc2b2ae35u)

/* Turns x from a key into its random bits, given the row's word. */
#define FL_RANDOM_BITS(x, word) ((x) = (x) * 0x9e3779b9u + (word), FL_STIR(x, word))

/* `row` counts over [batch, heads, q_len]. No two rows get the same word. */
FL_INLINE uint32_t fl_dropout_word(uint64_t seed, uint32_t row) {
    row += (uint32_t)seed;
    return FL_STIR(row, (uint32_t)(seed >> 32));
}

/* The same for a row of a matrix, whose columns are the keys. */
FL_INLINE uint32_t fl_site_word(const fl_dropout_problem *p, int64_t row) {
    if (!p->dropout.seed) return 0; /* and the threshold is zero */
    return fl_dropout_word(*p->dropout.seed + p->site * 0x9e3779b97f4a7c15u, (uint32_t)row);
}

FL_INLINE bool fl_is_dropped(const fl_dropout *dropout, uint32_t word, uint32_t key) {
    return FL_RANDOM_BITS(key, word) < dropout->threshold;
}

#endif
