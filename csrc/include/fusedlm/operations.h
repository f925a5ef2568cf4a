/* The operations that a layer is made of. A part of fusedlm.h. */
#ifndef FUSEDLM_API_OPERATIONS_H
#define FUSEDLM_API_OPERATIONS_H

#include "fusedlm/tensor.h"

/* ---- RMSNorm and LayerNorm, over the last dimension ----
 * y = normalise(x + residual) * (weight + weight_offset) + bias */

typedef struct {
    const fl_tensor *x;        /* float [..., width] */
    const fl_tensor *residual; /* optional, like x */
    const fl_tensor *weight;   /* optional, float [width] */
    const fl_tensor *bias;     /* optional, float [width] */
    float eps;
    float weight_offset;
    bool centered;           /* subtract the mean: LayerNorm */
    bool cast_before_weight; /* round the normalised value to x's dtype first, as Llama does */
    const fl_tensor *y;      /* out: x's shape, any float dtype */
    const fl_tensor *sum;    /* out, with residual: x + residual, like x */
    const fl_tensor *stats;  /* out, optional: float32 [rows, 2], mean and reciprocal deviation */
} fl_norm_forward_args;

/* Given y in place of x, the normalised value is rebuilt as (y - bias) / (weight + weight_offset), or taken
 * as zero where that divisor is. */
typedef struct {
    const fl_tensor *dy;     /* like y */
    const fl_tensor *dsum;   /* optional, like x: added to dx */
    const fl_tensor *x;      /* what was normalised: `sum` if there was a residual */
    const fl_tensor *y;      /* optional, in place of x */
    const fl_tensor *weight; /* optional */
    const fl_tensor *bias;   /* optional, and read only with y */
    const fl_tensor *stats;
    float weight_offset;
    bool centered;
    const fl_tensor *dx;      /* out: like x */
    const fl_tensor *dweight; /* out, optional: float [width] */
    const fl_tensor *dbias;   /* out, optional: float [width] */
} fl_norm_backward_args;

FL_API fl_status fl_norm_forward(fl_context *context, const fl_norm_forward_args *args);
FL_API fl_status fl_norm_backward(fl_context *context, const fl_norm_backward_args *args);

/* ---- Rotary position embedding ----
 * Each pair (a, b) among the first `rotary` channels becomes (a cos_a - b sin_a, b cos_b + a sin_b); other
 * channels are copied. Pairs are (i, i + rotary / 2), or (2i, 2i + 1) if interleaved. If axial, each
 * half of those channels is rotated on its own, so pairs are rotary / 4 apart. */

typedef struct {
    const fl_tensor *q;   /* float [batch, seq, heads, dim] */
    const fl_tensor *k;   /* like q, with its own head count */
    const fl_tensor *cos; /* float [seq, rotary] or [1 or batch, seq, rotary] */
    const fl_tensor *sin; /* like cos */
    bool interleaved, axial;
    bool adjoint;           /* apply the transposed map: the backward pass */
    const fl_tensor *q_out; /* out: like q */
    const fl_tensor *k_out; /* out: like k */
} fl_rope_args;

FL_API fl_status fl_rope(fl_context *context, const fl_rope_args *args);

/* The tables for pairs (i, i + rotary / 2). Both of a pair's entries are scale cos(position frequencies[i]),
 * or its sine. The angle is rounded to float32, as models have it in training. */
typedef struct {
    const fl_tensor *frequencies; /* float [rotary / 2] */
    const fl_tensor *positions;   /* integer [batch, seq] */
    float scale;
    const fl_tensor *cos; /* out: float [batch, seq, rotary] */
    const fl_tensor *sin; /* out: like cos */
} fl_rope_tables_args;

FL_API fl_status fl_rope_tables(fl_context *context, const fl_rope_tables_args *args);

/* ---- Activations: y = f(gate) * up, or f(gate) alone ---- */

enum { FL_SILU, FL_GELU_TANH, FL_GELU_ERF, FL_RELU, FL_RELU_SQUARED };

typedef struct {
    const fl_tensor *gate; /* float, any shape */
    const fl_tensor *up;   /* optional, like gate */
    int64_t function;
    const fl_tensor *y; /* out: like gate */
} fl_activation_forward_args;

typedef struct {
    const fl_tensor *dy;
    const fl_tensor *gate;
    const fl_tensor *up; /* optional */
    int64_t function;
    const fl_tensor *dgate; /* out */
    const fl_tensor *dup;   /* out, with up */
} fl_activation_backward_args;

FL_API fl_status fl_activation_forward(fl_context *context, const fl_activation_forward_args *args);
FL_API fl_status fl_activation_backward(fl_context *context, const fl_activation_backward_args *args);

/* ---- Clamped SwiGLU ----
 * y = g sigmoid(sharpness g) (clamp(up, -limit, limit) + up_offset), with g = min(gate, limit). */

typedef struct {
    const fl_tensor *x; /* float [..., 2 * cols]: gate, then up */
    float limit, sharpness, up_offset;
    bool interleaved; /* gate and up alternate instead */
    bool inclusive;   /* an input that lies exactly on its limit keeps its gradient */
} fl_clamped_swiglu_inputs;

typedef struct {
    fl_clamped_swiglu_inputs in;
    const fl_tensor *y; /* out: [..., cols] */
} fl_clamped_swiglu_forward_args;

typedef struct {
    const fl_tensor *dy;
    fl_clamped_swiglu_inputs in;
    const fl_tensor *dx; /* out */
} fl_clamped_swiglu_backward_args;

FL_API fl_status fl_clamped_swiglu_forward(fl_context *context, const fl_clamped_swiglu_forward_args *args);
FL_API fl_status fl_clamped_swiglu_backward(fl_context *context, const fl_clamped_swiglu_backward_args *args);

/* ---- Embedding ----
 * dweight[ids[i]] += dy[order[i]]. The rows of one id are summed in float32, in a fixed order, and added
 * once. An id or a row that is out of range adds nothing. Ids that fall are FL_ERROR_INDEX. */

typedef struct {
    const fl_tensor *dy;          /* float [..., width] */
    const fl_tensor *ids, *order; /* integer [rows]: the sorted ids, and the row of dy that each came from */
    int64_t padding_id;           /* gets no gradient; -1 for none */
    const fl_tensor *dweight;     /* in and out: float [vocab, width] */
} fl_embedding_backward_args;

FL_API fl_status fl_embedding_backward(fl_context *context, const fl_embedding_backward_args *args);

/* ---- Attention ----
 * A query sees the keys that every given restriction allows; one that sees none gets zeros. Queries and keys
 * are aligned at their ends, so with fewer queries than keys the last query sits on the last key. */

typedef struct {
    const fl_tensor *q;            /* float [batch, q_len, heads, dim]; on CUDA, 16-bit */
    const fl_tensor *k;            /* [batch, k_len, kv_heads, dim]; kv_heads divides heads */
    const fl_tensor *v;            /* [batch, k_len, kv_heads, v_dim] */
    const fl_tensor *key_mask;     /* optional, bool [batch, k_len]: false hides a key */
    const fl_tensor *key_range;    /* optional, int32 [1 or batch, q_len, 2]: each query's [first, end) */
    const fl_tensor *cu_seqlens;   /* optional, int [sequences + 1]: boundaries in a batch of one */
    const fl_tensor *cu_seqlens_k; /* optional: the keys' boundaries, if they differ */
    bool causal;
    int64_t window; /* if positive, only keys fewer than this many positions away */
    float scale;
    float softcap;          /* if positive, scores become softcap * tanh(score / softcap) */
    const fl_tensor *sinks; /* optional, float [heads]: the score of one more key, whose value is zero */
    float dropout;          /* the share of weights to zero, below 1; the rest are scaled up to match */
    const fl_tensor *seed;  /* with dropout: int64 [1], which decides those weights in both passes */
} fl_attention_inputs;

typedef struct {
    fl_attention_inputs in;
    const fl_tensor *out; /* out: [batch, q_len, heads, v_dim] */
    const fl_tensor *lse; /* out, optional: float32 [batch, heads, q_len], log of each softmax sum */
} fl_attention_forward_args;

typedef struct {
    const fl_tensor *dout, *out, *lse;
    fl_attention_inputs in;
    bool deterministic;            /* CUDA: add up in a fixed order, as the CPU always does */
    const fl_tensor *dq, *dk, *dv; /* out */
    const fl_tensor *dsinks;       /* out, optional: like sinks */
} fl_attention_backward_args;

FL_API fl_status fl_attention_forward(fl_context *context, const fl_attention_forward_args *args);
FL_API fl_status fl_attention_backward(fl_context *context, const fl_attention_backward_args *args);

#endif
