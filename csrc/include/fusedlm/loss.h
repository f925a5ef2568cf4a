/* Cross-entropy, alone and with the head. A part of fusedlm.h. */
#ifndef FUSEDLM_API_LOSS_H
#define FUSEDLM_API_LOSS_H

#include "fusedlm/layer.h"

/* ---- Cross-entropy ----
 * With z = softcap(logit_scale * logits), L = logsumexp(z) and terms t = class_weight * (L - z), a row's loss
 * is (1 - label_smoothing) t[target] + label_smoothing mean(t) + z_loss L^2.
 *
 * An ignored row has a gradient of zero, even if the incoming one is not finite.
 *
 * A label outside the vocabulary is an error on the CPU. On CUDA it makes the row's loss NaN and the gradient
 * of every row zero, and the first call after the kernel has run returns FL_ERROR_INDEX. */

enum { FL_REDUCE_NONE, FL_REDUCE_SUM, FL_REDUCE_MEAN };

typedef struct {
    int64_t ignore_index;
    int64_t reduction; /* the mean is over the rows that are not ignored */
    float label_smoothing;
    float z_loss;
    float softcap; /* 0 for none */
    float logit_scale;
    bool token_scaling; /* multiply each row's loss by its target's probability, taken as a constant */
} fl_loss_options;

typedef struct {
    const fl_tensor *target;       /* int [...] */
    const fl_tensor *class_weight; /* optional, float32 [vocab] */
    fl_loss_options options;
} fl_loss_inputs;

/* What the forward pass learns of a row. All zero if the row is ignored. */
typedef struct {
    float largest, log_sum; /* max(z), and L - max(z) */
    float log_prob;         /* z[target] - L */
    float entropy;          /* only if it was asked for */
    float mass;             /* the sum of the smoothed target distribution times class_weight */
    float factor;           /* what a saved `dlogits` has yet to be multiplied by; 0 for a bad label */
} fl_row_stats;

typedef struct {
    const fl_tensor *loss;    /* float32, target's shape or a scalar */
    const fl_tensor *entropy; /* optional, with FL_REDUCE_NONE: like loss, the entropy of softmax(z) */
    const fl_tensor *argmax;  /* optional, like target: the first largest z, or -1 in an ignored row */
    const fl_tensor *stats;   /* float32 [rows, 6]: an fl_row_stats for each row */
} fl_loss_outputs;

typedef struct {
    const fl_tensor *dloss;
    const fl_tensor *dentropy; /* optional, if the forward pass made the entropy */
    const fl_tensor *stats;
} fl_loss_upstream;

typedef struct {
    const fl_tensor *logits; /* float [..., vocab] */
    fl_loss_inputs in;
    fl_loss_outputs out;
} fl_cross_entropy_forward_args;

typedef struct {
    fl_loss_upstream upstream;
    const fl_tensor *logits;
    fl_loss_inputs in;
    const fl_tensor *dlogits; /* out */
} fl_cross_entropy_backward_args;

FL_API fl_status fl_cross_entropy_forward(fl_context *context, const fl_cross_entropy_forward_args *args);
FL_API fl_status fl_cross_entropy_backward(fl_context *context, const fl_cross_entropy_backward_args *args);

/* ---- The head and its loss: cross-entropy of hidden weight^T + lora_hidden lora_weight^T + bias ----
 * The caller chooses how gradients are made by what it asks the forward pass to save:
 *   dlogits     all rows at once; the backward pass only multiplies.
 *   the sums    rows in chunks, gradients summed in float32 on the way; the backward pass only scales.
 *   nothing     the backward pass rebuilds the logits, a slice of the vocabulary at a time.
 * The last costs a fourth GEMM, and is the only way that serves class weights, or rows whose losses differ in
 * their gradients. What FL_REDUCE_NONE has saved serves the backward pass of FL_REDUCE_SUM.
 *
 * A weight that is packed, or has another dtype than hidden, is frozen. It is expanded before each GEMM, a
 * slice of the vocabulary at a time, into at most 32 MiB and chunk_bytes more workspace, or 256 of its rows.
 */

#define FL_LOGITS_ALIGNMENT 64

typedef struct {
    const fl_tensor *hidden; /* float [..., width] */
    fl_weight weight;        /* [vocab, width]; neither in int8 nor transposed */
    bool cast_weight;        /* a float one may have another dtype than hidden */
    const fl_tensor *bias;   /* optional, [vocab], hidden's dtype */
    /* Optional, hidden's dtype: an adapter's scale dropout(hidden) a^T, [..., rank], and its b, [vocab,
     * rank]. */
    const fl_tensor *lora_hidden, *lora_weight;
    fl_loss_inputs loss;
    int64_t chunk_bytes; /* the most workspace to spend on logits, beyond one row or eight columns */
    bool allow_tf32;     /* CUDA: float32 GEMMs may round their inputs to TF32 */
} fl_head_inputs;

/* Each is optional, and has its operand's shape. */
typedef struct {
    const fl_tensor *dhidden, *dweight, *dbias, *dlora_hidden, *dlora_weight;
} fl_head_gradients;

/* All optional. Their scale is private to the two passes. */
typedef struct {
    const fl_tensor *dlogits; /* hidden's dtype, [rows, vocab rounded up to FL_LOGITS_ALIGNMENT] */
    fl_head_gradients sums;   /* float32; for dweight, bfloat16 is exact enough for two chunks */
} fl_head_saved;

typedef struct {
    fl_head_inputs in;
    fl_loss_outputs out;
    fl_head_saved saved; /* out */
} fl_head_forward_args;

typedef struct {
    fl_loss_upstream upstream;
    fl_head_saved saved;
    fl_head_inputs in;
    fl_head_gradients out; /* hidden's dtype or float32 */
} fl_head_backward_args;

FL_API fl_status fl_head_forward(fl_context *context, const fl_head_forward_args *args);
FL_API fl_status fl_head_backward(fl_context *context, const fl_head_backward_args *args);

#endif
