/* Attention's steps for a few rows of queries and one block of keys, which take the lanes. */
#ifndef FUSEDLM_CPU_FEW_ROWS_H
#define FUSEDLM_CPU_FEW_ROWS_H

#include "cpu/kernels/attention.h"
#include "cpu/kernels/elementary.h"

#define KEYS 64 /* in a block */
#define KEY_VECTORS (KEYS / LANES)

typedef struct {
    vec sum;
    float largest;
} row_state;

/* Below, a row of q, of `out` or of a packed block has `width` vectors, and a row of scores KEY_VECTORS. */

/* `packed` has `count` keys. It and `lanes` have room for a block. */
static inline void score_keys(int rows, int dim, int width, const vec *q, int count, vec *packed, vec *lanes,
                              vec *scores) {
    const int vectors = (int)fl_ceil_div(count, LANES);
    memset(packed + count * width, 0, (vectors * LANES - count) * width * sizeof(vec));
    PER_ISA(transpose)(vectors, width, packed, width, lanes, KEY_VECTORS);
    PER_ISA(multiply)(
        &(gemm){rows, dim, vectors, {q, width * LANES, 1}, lanes, scores, .stride = KEY_VECTORS});
}

/* Turns one row's scores for a block into weights, and rescales its earlier output. `seen` is optional. */
static inline void update_softmax(row_state *state, fl_interval visible, fl_interval block, const ivec *seen,
                                  float cap, vec *scores, int width, vec *out) {
    const int vectors = (int)fl_ceil_div(block.end - block.first, LANES);
    vec largest = splat(state->largest), sum = {0};
    for (int j = 0; j < vectors; j++) {
        const ivec keys = lane_numbers() + (block.first + j * LANES);
        const ivec is_visible = (keys >= visible.first) & (keys < visible.end);
        const vec score = cap > 0 ? cap * hyperbolic_tangent(scores[j] * (1 / cap)) : scores[j];
        scores[j] = choose(seen ? is_visible & -seen[j] : is_visible, score, splat(-INFINITY));
        largest = larger(scores[j], largest);
    }
    largest = splat(largest_lane(largest));
    const vec shift = softmax_shift(largest), keep = exponential(state->largest - shift);
    for (int j = 0; j < vectors; j++) sum += scores[j] = exponential(scores[j] - shift);
    *state = (row_state){state->sum * keep + sum, largest[0]};
    for (int j = 0; j < width; j++) out[j] *= keep;
}

static inline void add_values(int rows, int width, const vec *weights, int count, const vec *packed,
                              vec *out) {
    PER_ISA(multiply)(
        &(gemm){rows, count, width, {weights, KEYS, 1}, packed, out, width, .accumulate = true});
}

#endif
