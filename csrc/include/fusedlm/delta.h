/* The causal convolution and the gated delta rule. A part of fusedlm.h. */
#ifndef FUSEDLM_API_DELTA_H
#define FUSEDLM_API_DELTA_H

#include "fusedlm/tensor.h"

/* A *sequence* has an initial and a final state. It is a batch entry or, given cu_seqlens, a part of the only
 * one. A token that `restarts` marks begins a *document*, and sees neither the tokens nor the state before
 * it.
 */
typedef struct {
    const fl_tensor *cu_seqlens; /* optional, int [sequences + 1], from 0 to seq */
    const fl_tensor *restarts;   /* optional, bool [batch, seq] */
} fl_sequence_inputs;

/* ---- Causal convolution ----
 * y[t] = bias + sum_j weight[j] x[t - (taps - 1) + j] in each channel, then SiLU if it `activates`. A state
 * has each channel's last `taps` inputs, oldest first, with zeros for those before the document. */

#define FL_MAX_TAPS 4

typedef struct {
    const fl_tensor *x;             /* float [batch, seq, channels] */
    const fl_tensor *weight;        /* float [channels, taps] */
    const fl_tensor *bias;          /* optional, float [channels] */
    const fl_tensor *initial_state; /* optional, float [sequences, channels, taps] */
    fl_sequence_inputs sequences;
    bool activates;
} fl_conv_inputs;

typedef struct {
    fl_conv_inputs in;
    const fl_tensor *y;           /* out: like x */
    const fl_tensor *final_state; /* out, optional */
} fl_conv_forward_args;

typedef struct {
    const fl_tensor *dy, *dfinal_state; /* the second is optional */
    fl_conv_inputs in;
    const fl_tensor *dx;                               /* out */
    const fl_tensor *dweight, *dbias, *dinitial_state; /* out, each optional */
} fl_conv_backward_args;

FL_API fl_status fl_conv_forward(fl_context *context, const fl_conv_forward_args *args);
FL_API fl_status fl_conv_backward(fl_context *context, const fl_conv_backward_args *args);

/* ---- The gated delta rule ----
 * Each value head has a state S of [key_dim, value_dim], and value head h reads key head h / (heads /
 * key_heads). For each token:
 *
 *     S = exp(g) S;   S += k (beta (v - S^T k))^T;   out = scale S^T q */

#define FL_MAX_DELTA_DIM 512

typedef struct {
    const fl_tensor *q, *k;    /* float [batch, seq, key_heads, key_dim] */
    const fl_tensor *v;        /* [batch, seq, heads, value_dim]; key_heads divides heads */
    const fl_tensor *g, *beta; /* float [batch, seq, heads] */
    /* Optional, float [heads]. Given A_log, g stands for -exp(A_log) softplus(g + dt_bias). */
    const fl_tensor *A_log, *dt_bias;
    const fl_tensor *initial_state; /* optional, float32 [sequences, heads, key_dim, value_dim] */
    fl_sequence_inputs sequences;
    float scale;
    float beta_limit; /* if positive, beta stands for beta_limit sigmoid(beta) */
    bool l2_norm;     /* q and k stand for x / sqrt(|x|^2 + 1e-6) */
} fl_delta_rule_inputs;

typedef struct {
    fl_delta_rule_inputs in;
    const fl_tensor *out;         /* out: like v */
    const fl_tensor *final_state; /* out, optional */
} fl_delta_rule_forward_args;

typedef struct {
    const fl_tensor *dout, *dfinal_state; /* the second is optional */
    fl_delta_rule_inputs in;
    const fl_tensor *dq, *dk, *dv, *dg, *dbeta;          /* out */
    const fl_tensor *dA_log, *ddt_bias, *dinitial_state; /* out, each optional */
} fl_delta_rule_backward_args;

/* Why a GPU would take such heads token by token even in 16 bits, or NULL if it would not. */
FL_API const char *fl_delta_rule_slowness(int64_t key_dim, int64_t value_dim);

FL_API fl_status fl_delta_rule_forward(fl_context *context, const fl_delta_rule_forward_args *args);
FL_API fl_status fl_delta_rule_backward(fl_context *context, const fl_delta_rule_backward_args *args);

#endif
