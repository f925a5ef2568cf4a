/* A decode step. */
#ifndef FUSEDLM_PROBLEMS_DECODE_H
#define FUSEDLM_PROBLEMS_DECODE_H

#include "ops/problems/gemm.h"
#include "ops/problems/mixers.h"

typedef struct {
    int64_t outputs;
    fl_rows weight, bias; /* [outputs, width], and optionally [outputs] */
    fl_packed packed;     /* in place of `weight`, in every part or in none, and in one format */
    int64_t rank;         /* of LoRA, which only a packed weight may have: it adds scale (x a^T) b^T */
    fl_rows a, b;         /* of any float dtype */
    float scale;
} fl_weights;

/* The end of the previous half, whose output Linear made x: sum = residual + scale * norm(x). */
typedef struct {
    fl_rows residual;
    fl_rows sum;  /* overlaps no other operand */
    fl_rows gain; /* optional: the weight of an RMSNorm */
    float eps, gain_offset, scale;
} fl_matvec_tail;

/* y = f(norm(x) W^T + bias) + addend for a few rows, all in one dtype. The parts of W fill adjacent columns
 * of y, or if `gated` they are gate and up. */
typedef struct {
    int64_t rows, width;
    fl_rows x, y;
    fl_rows addend; /* optional, and may be y itself */
    fl_rows gain;   /* optional: the weight of an RMSNorm */
    float eps, gain_offset;
    int part_count;
    fl_weights parts[4];
    bool activates, gated;
    int function;
    bool centered;       /* the norm is a LayerNorm */
    bool has_pages;      /* the decoder does. Only then may a GPU choose sm90/decode_gemm.cu. */
    fl_rows norm_bias;   /* optional, given a gain */
    fl_matvec_tail tail; /* optional. If it has a residual, its sum takes the place of x above. */
} fl_matvec_problem;

FL_INLINE int64_t fl_matvec_outputs(const fl_matvec_problem *p) {
    int64_t outputs = 0;
    for (int i = 0; i < (p->gated ? 1 : p->part_count); i++) outputs += p->parts[i].outputs;
    return outputs;
}

/* Which of a decoder's steps is running. */
typedef struct {
    const int64_t *step; /* on the device */
    int steps;
} fl_clock;

FL_INLINE int fl_current_step(fl_clock clock) { return (int)fl_max(0, fl_min(*clock.step, clock.steps - 1)); }

/* Causal attention for one new token of each batch entry. Its q and k are normed and rotated, and its k and v
 * join the KV cache, which is attention.k and attention.v. Its last keys are for the steps
 * to fill. */
typedef struct {
    fl_attention_problem attention;
    /* Without v, the values are the first channels of the keys, so attention.v is attention.k. Without
     * either, an earlier layer has appended them in this step, and only q is normed and rotated. */
    fl_heads k, v;
    fl_clock clock;
    fl_rows gains[2]; /* optional, of q's dtype: the weights of an RMSNorm of each head of q, and of k */
    float eps, gain_offset;
    fl_heads cos, sin;         /* float32, with a row for each step */
    int rotary, first_rotated; /* RoPE turns `rotary` channels from this one, a multiple of 8 */
    bool interleaved;
    const float *query_scales; /* optional, [batch, steps]: a factor for q */
    bool norms_whole_rows;     /* each norm spans all heads, which then lie side by side */
} fl_cached_attention_problem;

/* All of a delta net between its GEMMs, for one new token of each sequence: the convolution, the rule on its
 * results, and y = norm(out) silu(z), with an RMSNorm of each head. Each `initial` holds two entries of all
 * the sequences' states. Step i reads entry i % 2, and writes the other. */
typedef struct {
    fl_conv_problem conv;
    fl_delta_problem rule; /* with its l2 norm and both gates. q, k, v and out are unused. */
    fl_clock clock;
    fl_rows z, y;
    fl_rows gain, norm_bias; /* each optional */
    float eps, gain_offset;
    bool cast_before_weight;
} fl_delta_step_problem;

/* y = scale * table[tokens] + positions. A token outside the table, like padding, reads the nearest row. */
typedef struct {
    int64_t rows, width, vocab;
    fl_rows table, y;
    const int64_t *tokens;
    float scale;
    fl_heads positions; /* optional: one head, with a row for each step */
    fl_clock clock;
} fl_embed_problem;

/* fl_draw_noise has the meaning, and sample.h the arithmetic. */
typedef struct {
    int64_t rows, vocab, offset;
    const int64_t *keys;
    float *noise;
} fl_noise_problem;

/* fl_sampler has the meaning, and sample.h the arithmetic. All but `raw_logits` are contiguous. */
typedef struct {
    int64_t rows, vocab;
    fl_rows raw_logits;
    fl_sample_options options; /* top_k is below vocab */
    float inverse_temperature;
    const float *noise;
    uint8_t *marks;
    int64_t *tokens, *statuses, *counts;
    float *logits, *scores;
} fl_sample_problem;

#endif
