/* Distillation: the divergence between a student's head and a teacher's. A part of fusedlm.h.
 *
 * A head's scores are softcap(logit_scale * (hidden weight^T + bias)). With q the softmax of the student's, p
 * that of the teacher's and m = beta p + (1 - beta) q, a row's loss is
 *   KL(p || q)                                    if beta is 0,
 *   KL(q || p)                                    if beta is 1,
 *   beta KL(p || m) + (1 - beta) KL(q || m)       otherwise.
 * A score of -inf counts as -2^100. Only the student has gradients. An ignored row adds nothing to any of
 * them, whatever it holds and even if its incoming gradient is not finite.
 *
 * If the forward pass is given the sums, it makes the gradients too, and the backward pass only scales them.
 * If not, the backward pass rebuilds both heads' logits, a slice of the vocabulary at a time. That costs two
 * more GEMMs, and is the only way that serves FL_REDUCE_NONE. */
#ifndef FUSEDLM_API_DIVERGENCE_H
#define FUSEDLM_API_DIVERGENCE_H

#include "fusedlm/loss.h"

typedef struct {
    const fl_tensor *hidden; /* float [..., width] */
    const fl_tensor *weight; /* [vocab, width], hidden's dtype */
    const fl_tensor *bias;   /* optional, [vocab], hidden's dtype */
    float softcap;           /* 0 for none */
    float logit_scale;
} fl_divergence_head;

typedef struct {
    fl_divergence_head student, teacher; /* which may differ in width and dtype */
    const fl_tensor *ignored;            /* int [...]: 1 for a row that is ignored, and else 0 */
    float beta;
    int64_t reduction;   /* the mean is over the rows that are not ignored */
    bool float32_logits; /* otherwise they are rounded to hidden's dtype, if both heads have the same */
    /* The most workspace to spend, beyond one row or eight columns: on a block of the logits' gradient, and
     * on the logits of some of its rows. */
    int64_t chunk_bytes, logits_bytes;
    bool allow_tf32; /* CUDA: float32 GEMMs may round their inputs to TF32 */
} fl_divergence_inputs;

/* What the gradient of a row needs. Pairs are the student's and then the teacher's. */
typedef struct {
    float largest[2], log_sum[2]; /* as in fl_row_stats */
    float log_ratio;              /* the first log_sum less the second, without their rounding */
    float pull;                   /* a sum over the row; ops/divergence_row.h defines it */
} fl_comparison;

typedef struct {
    const fl_tensor *stats;      /* float32 [rows, 6]: an fl_row_stats for each row */
    const fl_tensor *comparison; /* float32 [rows, 6]: an fl_comparison for each row */
    /* Optional, of the student's shapes, and float32 or else bfloat16 if hidden is. Their scale is private to
     * the two passes. */
    const fl_tensor *dhidden_sum, *dweight_sum, *dbias_sum;
} fl_divergence_saved;

typedef struct {
    fl_divergence_inputs in;
    const fl_tensor *loss;     /* out: float32 [...], or a scalar */
    const fl_tensor *entropy;  /* out, optional: float32 [...], the entropy of q */
    fl_divergence_saved saved; /* out */
} fl_divergence_forward_args;

typedef struct {
    const fl_tensor *dloss;
    fl_divergence_saved saved;
    fl_divergence_inputs in;
    const fl_tensor *dhidden, *dweight, *dbias; /* out, each optional: hidden's dtype or float32 */
} fl_divergence_backward_args;

FL_API fl_status fl_divergence_forward(fl_context *context, const fl_divergence_forward_args *args);
FL_API fl_status fl_divergence_backward(fl_context *context, const fl_divergence_backward_args *args);

#endif
