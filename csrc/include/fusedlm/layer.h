/* Half a decoder layer in one call. A part of fusedlm.h. */
#ifndef FUSEDLM_API_LAYER_H
#define FUSEDLM_API_LAYER_H

#include "fusedlm/operations.h"

/* ---- Half a decoder layer: y = x + dropout(post_norm(output(core(inputs(norm(x)))))) ----
 * `inputs` are one to three Linears that read the same rows, `output` is one more, and the core is an
 * activation or attention. Products run in `dtype`, and parameters of another dtype are cast on the way.
 * Below, `rows` counts the rows of x, and `cols` the features that the inputs make between them. */

#define FL_HALF_INPUTS 3
#define FL_HALF_LINEARS 4
#define FL_RANK_ALIGNMENT 8

/* As in fl_norm_forward. */
typedef struct {
    const fl_tensor *weight, *bias; /* optional */
    float eps, weight_offset;
    bool centered, cast_before_weight;
} fl_norm_parameters;

/* x weight^T + bias + lora_scale dropout(x) lora_a^T lora_b^T */
typedef struct {
    const fl_tensor *weight;          /* [out, in]; `dtype` or float32, alike for all of a half */
    const fl_tensor *bias;            /* optional, float [out] */
    const fl_tensor *lora_a, *lora_b; /* optional, float [rank, in] and [out, rank] */
    float lora_scale, lora_dropout;
} fl_linear_parameters;

typedef struct {
    const fl_tensor *x; /* [..., width]; `dtype` or float32 */
    fl_norm_parameters norm;
    fl_norm_parameters post_norm; /* absent without a weight */
    /* The inputs, with no weight where unused, then the output. */
    fl_linear_parameters linears[FL_HALF_LINEARS];
    bool transposed; /* every weight is [in, out] */
    float residual_dropout;
    const fl_tensor *seed; /* with any dropout: int64 [1] */
    int64_t dtype;         /* an fl_dtype */
    bool allow_tf32;
} fl_half_inputs;

/* What the backward pass needs, contiguous and in `dtype`. The forward pass fills those that it is given. */
typedef struct {
    const fl_tensor *stats;     /* float32 [1, or 2 with a post-norm, rows, 2] */
    const fl_tensor *projected; /* [rows, cols] */
    const fl_tensor *branch;    /* with a post-norm: its input, [rows, width] */
    const fl_tensor *lowered;   /* with LoRA: [rows, all ranks, each rounded up to FL_RANK_ALIGNMENT] */
    const fl_tensor *weights;   /* optional, [the elements of all weights]: spares casting them twice */
} fl_half_saved;

/* All optional, and like what they are the gradient of. Only what they take is computed. */
typedef struct {
    const fl_tensor *dx, *dnorm_weight, *dnorm_bias, *dpost_weight, *dpost_bias;
    const fl_tensor *dlora_a[FL_HALF_LINEARS], *dlora_b[FL_HALF_LINEARS];
    bool wants_dweight[FL_HALF_LINEARS], wants_dbias[FL_HALF_LINEARS];
    const fl_tensor *dinput_weights, *dinput_biases; /* those that are wanted, joined along `out` */
    const fl_tensor *doutput_weight, *doutput_bias;
} fl_half_gradients;

/* The inputs are gate and up, apart or as one Linear; or, if not gated, just one. */
typedef struct {
    int64_t function;
    bool gated;
} fl_mlp_core;

typedef struct {
    fl_half_inputs in;
    fl_mlp_core core;
    const fl_tensor *y;  /* out: like x, contiguous */
    fl_half_saved saved; /* out */
} fl_mlp_half_forward_args;

typedef struct {
    const fl_tensor *dy;
    fl_half_inputs in;
    fl_mlp_core core;
    fl_half_saved saved;
    fl_half_gradients out;
} fl_mlp_half_backward_args;

FL_API fl_status fl_mlp_half_forward(fl_context *context, const fl_mlp_half_forward_args *args);
FL_API fl_status fl_mlp_half_backward(fl_context *context, const fl_mlp_half_backward_args *args);

/* x is [batch, seq, width], and the inputs are q, k and v, apart or as one Linear. Afterwards `projected`
 * holds the three as attention read them; but with a norm of each head, q and k as that norm read them. */
typedef struct {
    int64_t heads, kv_heads;
    const fl_tensor *q_weight, *k_weight; /* optional, float [dim]: an RMSNorm of each head */
    float eps, weight_offset;
    bool cast_before_weight;
    const fl_tensor *cos, *sin; /* optional, as in fl_rope */
    bool interleaved;
    fl_attention_inputs options; /* its q, k, v and seed are not read */
} fl_attention_core;

typedef struct {
    fl_half_inputs in;
    fl_attention_core core;
    const fl_tensor *y;        /* out: like x, contiguous */
    fl_half_saved saved;       /* out */
    const fl_tensor *attended; /* out, saved likewise: [rows, heads * dim] */
    const fl_tensor *lse;      /* out, saved likewise */
    const fl_tensor *keys;     /* out, optional with a norm of each head: k as attention read it */
} fl_attention_half_forward_args;

typedef struct {
    const fl_tensor *dy;
    const fl_tensor *dprojected, *dkeys; /* optional: given if the caller used those outputs */
    fl_half_inputs in;
    fl_attention_core core;
    fl_half_saved saved;
    const fl_tensor *attended, *lse;
    bool deterministic;
    fl_half_gradients out;
    const fl_tensor *dq_weight, *dk_weight, *dsinks; /* out, each optional */
} fl_attention_half_backward_args;

FL_API fl_status fl_attention_half_forward(fl_context *context, const fl_attention_half_forward_args *args);
FL_API fl_status fl_attention_half_backward(fl_context *context, const fl_attention_half_backward_args *args);

#endif
