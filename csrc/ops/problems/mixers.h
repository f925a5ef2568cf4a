/* What mixes tokens: attention with its masks and dropout, the convolution and the delta rule. */
#ifndef FUSEDLM_PROBLEMS_MIXERS_H
#define FUSEDLM_PROBLEMS_MIXERS_H

#include "ops/problems/elementwise.h"

/* Which keys each query sees; mask.h evaluates it. */
typedef struct {
    int q_len, k_len, window;
    bool causal;
    const uint8_t *key_mask;
    int64_t key_mask_stride;
    const int32_t *key_range;
    int64_t key_range_stride;
    fl_indices cu_seqlens_q, cu_seqlens_k; /* varlen */
    int sequences;
} fl_mask;

/* dropout.h evaluates it. */
typedef struct {
    const uint64_t *seed; /* NULL for no dropout */
    uint32_t threshold;   /* a weight whose random bits are less is dropped */
    float gain;           /* of the others */
} fl_dropout;

/* out = dropout(in) + addend, where the addend is optional and either may be `out` itself. With no seed, `in`
 * is only multiplied by the gain. */
typedef struct {
    int64_t rows, cols;
    fl_rows in, addend, out;
    fl_dropout dropout;
    int site; /* each gets another mask from one seed */
} fl_dropout_problem;

typedef struct {
    int batch, heads, kv_heads;
    int dim, v_dim; /* of a head of q and of k; and of v and of out */
    fl_mask mask;
    float scale, softcap;
    fl_rows sinks;
    fl_dropout dropout;
    fl_heads q, k, v, out;
    float *lse;         /* counts the sink; but -inf for a query that sees no key */
    fl_fused_cast cast; /* optional: of out, to E4M3; or in the backward pass of dv, to E5M2 */
    /* Backward only. */
    fl_heads dout, dq, dk, dv;
    fl_fused_cast qk_cast; /* optional: of dq and dk, likewise. Any `then_rope` must have it too. */
    fl_rows dsinks;
    bool deterministic;
    const fl_rope_problem *then_rope; /* optional: what to do last, to dq and dk where they lie */
} fl_attention_problem;

/* How a convolution or a recurrence cuts up [batch, seq] tokens. fusedlm/delta.h defines sequences and
 * documents, and ops/delta.h finds them. */
typedef struct {
    int batch, seq, count;
    fl_indices cu_seqlens;   /* optional, [count + 1] */
    const uint8_t *restarts; /* optional, contiguous [batch, seq] */
    /* No kernel checks cu_seqlens. A wrong one still touches no memory outside the tensors. */
    bool is_trusted;
} fl_sequences;

/* The causal convolution of fusedlm/delta.h. x, y, dy and dx are one head each, and have one dtype. */
typedef struct {
    fl_sequences sequences;
    int channels, taps;
    bool activates, backward;
    fl_heads x, y;
    fl_rows weight, bias;   /* contiguous [channels, taps], and optionally [channels] */
    fl_rows initial, final; /* each optional, [sequences, channels * taps] */
    /* Backward only, which writes neither y nor `final`. */
    fl_heads dy, dx;
    fl_rows dweight, dbias, dinitial, dfinal; /* each optional */
} fl_conv_problem;

/* The gated delta rule of fusedlm/delta.h. Each key head serves `group` value heads. q, k, v, out and their
 * gradients have one dtype. */
typedef struct {
    fl_sequences sequences;
    int key_heads, group, key_dim, value_dim;
    float scale, beta_limit;
    bool l2_norm;
    fl_heads q, k, v, out;
    fl_heads g, beta;       /* one channel for each value head */
    fl_rows a_log, dt_bias; /* each optional, [value heads] */
    fl_rows initial, final; /* each optional: float32 [sequences * value heads * key_dim, value_dim] */
    /* Optional, on a multiple of 16 bytes, and alike in both passes. The forward pass may leave here what the
     * backward pass would otherwise compute again. */
    void *saved;
    size_t saved_bytes;
    /* Backward only, which writes neither `out` nor `final`. */
    fl_heads dout, dq, dk, dv, dg, dbeta;
    fl_rows da_log, ddt_bias, dinitial, dfinal; /* each optional */
} fl_delta_problem;

#endif
