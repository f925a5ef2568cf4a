/* Mixtures of experts. A part of fusedlm.h. */
#ifndef FUSEDLM_API_EXPERTS_H
#define FUSEDLM_API_EXPERTS_H

#include "fusedlm/operations.h"

/* What lies between an expert's two GEMMs: f(gate) * up, or just f if not gated. */
typedef struct {
    int64_t function;
    bool gated;
    /* The rest are for a gated SiLU alone, and mean what they do in fl_clamped_swiglu_inputs. A limit of zero
     * is none, and a sharpness of zero is one. */
    bool interleaved, inclusive;
    float limit, sharpness, up_offset;
} fl_expert_gate;

/* How a router turns a token's logits into its experts and their weights.
 *
 * The scores are the logits' softmax, or their sigmoids. The top_k experts with the highest score plus
 * choice_bias are chosen. With groups, they must lie in one of the kept_groups best, where a group of
 * neighbouring experts is as good as the sum of its group_best highest. A weight is scale times the score,
 * which if `normalises` is first divided by eps plus the sum of the chosen scores. */
typedef struct {
    bool is_sigmoid, normalises;
    bool is_wide;                 /* the logits stay in float32, and are not rounded to the GEMMs' dtype */
    const fl_tensor *choice_bias; /* optional, float [experts]. It gets no gradient. */
    int64_t groups, kept_groups, group_best;
    float eps, scale;
} fl_routing;

/* y[t] = the sum over k of weights[t, k] * down(gate(up(x[t]))), with the Linears of expert indices[t, k].
 * An index of `experts` or more is another rank's: it adds nothing, and its weight's gradient is zero.
 * On CUDA, x has 16 bits, and both widths are multiples of 8. */
typedef struct {
    const fl_tensor *x;       /* float [tokens, width] */
    const fl_tensor *indices; /* integer [tokens, top_k], contiguous */
    const fl_tensor *weights; /* float [tokens, top_k] */
    /* Contiguous, in x's dtype or float32: [experts, out, in], or if `transposed` [experts, in, out]. */
    const fl_tensor *up, *down;
    const fl_tensor *up_bias, *down_bias; /* optional, float [experts, out] */
    bool transposed;
    fl_expert_gate gate;
} fl_experts_inputs;

typedef struct {
    fl_experts_inputs in;
    const fl_tensor *y;         /* out: like x */
    const fl_tensor *projected; /* out, optional: [tokens * top_k, up's outputs], for the backward pass */
} fl_experts_forward_args;

typedef struct {
    fl_experts_inputs in;
    const fl_tensor *projected, *dy;
    const fl_tensor *dx, *dweights, *dup, *ddown, *dup_bias, *ddown_bias; /* out, each optional */
} fl_experts_backward_args;

FL_API fl_status fl_experts_forward(fl_context *context, const fl_experts_forward_args *args);
FL_API fl_status fl_experts_backward(fl_context *context, const fl_experts_backward_args *args);

#endif
