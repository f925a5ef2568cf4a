/* The C API of fusedlm: tensor views and options in, a status out.
 *
 * Every operation checks all of its arguments before it touches memory, runs on the device that holds them,
 * and never allocates, synchronises or writes to an input. A tensor marked "optional" may be NULL.
 * "Float" means float32, bfloat16 or float16; sums are always taken in float32. */
#ifndef FUSEDLM_H
#define FUSEDLM_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define FL_API __attribute__((visibility("default")))
#define FL_MAX_DIMS 8

typedef enum {
    FL_OK,
    FL_NEEDS_WORKSPACE, /* nothing ran; call again with fl_context.workspace_bytes of workspace */
    FL_ERROR_VALUE,     /* a shape, device or option is wrong */
    FL_ERROR_TYPE,      /* a dtype is wrong, or a required tensor is missing */
    FL_ERROR_LAYOUT,    /* strides or alignment; a contiguous copy of fl_context.culprit would do */
    FL_ERROR_INDEX,     /* a label or a sequence boundary is out of range */
    FL_ERROR_BACKEND,   /* the device, its libraries or the matmul callback failed */
} fl_status;

typedef enum { FL_FLOAT32, FL_BFLOAT16, FL_FLOAT16, FL_INT32, FL_INT64, FL_BOOL, FL_UINT8, FL_INT8 } fl_dtype;

typedef struct {
    enum { FL_CPU, FL_CUDA } type;
    int index;
} fl_device;

/* Strides count elements. Those of dimensions of size one are ignored. */
typedef struct {
    void *data;
    fl_dtype dtype;
    fl_device device;
    bool read_only;
    int ndim;
    int64_t shape[FL_MAX_DIMS];
    int64_t stride[FL_MAX_DIMS];
} fl_tensor;

/* c = alpha a b, added to c if `accumulate`, on the CPU. c has a's dtype or float32. True on success. */
typedef bool fl_matmul_fn(void *user, const fl_tensor *a, const fl_tensor *b, const fl_tensor *c, float alpha,
                          bool accumulate);

typedef struct {
    /* Set by the caller. */
    const fl_tensor *workspace; /* optional: contiguous uint8 scratch on the operation's device */
    void *stream;               /* CUDA: the cudaStream_t to launch on */
    int threads;                /* CPU: the most threads to use */
    fl_matmul_fn *matmul;       /* CPU: needed by whatever multiplies matrices */
    void *matmul_user;
    /* Set by the operation. */
    size_t workspace_bytes;   /* with FL_NEEDS_WORKSPACE */
    const fl_tensor *culprit; /* with FL_ERROR_LAYOUT */
    char error[384];          /* with any error */
} fl_context;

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
 * channels are copied. Pairs are (i, i + rotary / 2), or (2i, 2i + 1) if interleaved. */

typedef struct {
    const fl_tensor *q;   /* float [batch, seq, heads, dim] */
    const fl_tensor *k;   /* like q, with its own head count */
    const fl_tensor *cos; /* float [seq, rotary] or [1 or batch, seq, rotary] */
    const fl_tensor *sin; /* like cos */
    bool interleaved;
    bool adjoint;           /* apply the transposed map: the backward pass */
    const fl_tensor *q_out; /* out: like q */
    const fl_tensor *k_out; /* out: like k */
} fl_rope_args;

FL_API fl_status fl_rope(fl_context *context, const fl_rope_args *args);

/* ---- Activations: y = f(gate) * up, or f(gate) alone ---- */

enum { FL_SILU, FL_GELU_TANH, FL_GELU_ERF };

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
 * once. An id or a row that is out of range adds nothing. */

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
    const fl_tensor *v;            /* like k */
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
    const fl_tensor *out; /* out: like q */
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
    fl_linear_parameters
        linears[FL_HALF_LINEARS]; /* the inputs, with no weight where unused, then the output */
    bool transposed;              /* every weight is [in, out] */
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
    const fl_tensor
        *lowered; /* with LoRA: [rows, the sum of the ranks, each rounded up to FL_RANK_ALIGNMENT] */
    const fl_tensor *weights; /* optional, [the elements of all weights]: spares casting them twice */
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
    const fl_tensor *dprojected,
        *dkeys; /* optional: the gradients of those outputs, if the caller used them */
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

/* ---- Cross-entropy ----
 * With z = softcap(logit_scale * logits), L = logsumexp(z) and terms t = class_weight * (L - z), a row's loss
 * is (1 - label_smoothing) t[target] + label_smoothing mean(t) + z_loss L^2.
 *
 * A label outside the vocabulary is an error on the CPU. On CUDA it makes the row's loss and gradient NaN,
 * and the first call after the kernel has run returns FL_ERROR_INDEX. */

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
    float factor;           /* what the row of a saved `dlogits` has yet to be multiplied by */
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

/* ---- The head and its loss: cross-entropy of hidden weight^T + bias ----
 * The caller chooses how gradients are made by what it asks the forward pass to save:
 *   dlogits     all rows at once; the backward pass only multiplies.
 *   the sums    rows in chunks, gradients summed in float32 on the way; the backward pass only scales.
 *   nothing     the backward pass rebuilds the logits, a slice of the vocabulary at a time.
 * The last costs a fourth product, and is the only way that serves FL_REDUCE_NONE or class weights. */

#define FL_LOGITS_ALIGNMENT 64

typedef struct {
    const fl_tensor *hidden; /* float [..., width] */
    const fl_tensor *weight; /* [vocab, width], hidden's dtype */
    const fl_tensor *bias;   /* optional, [vocab], hidden's dtype */
    fl_loss_inputs loss;
    int64_t chunk_bytes; /* the most workspace to spend on logits, beyond one row or eight columns */
    bool allow_tf32;     /* CUDA: float32 products may round their inputs to TF32 */
} fl_head_inputs;

/* All optional. Their scale is private to the two passes. */
typedef struct {
    const fl_tensor *dlogits;     /* hidden's dtype, [rows, vocab rounded up to FL_LOGITS_ALIGNMENT] */
    const fl_tensor *dhidden_sum; /* float32, hidden's shape */
    const fl_tensor *dweight_sum; /* float32, weight's shape; bfloat16 is exact enough for two chunks */
    const fl_tensor *dbias_sum;   /* float32 [vocab] */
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
    const fl_tensor *dhidden, *dweight, *dbias; /* out, each optional: hidden's dtype or float32 */
} fl_head_backward_args;

FL_API fl_status fl_head_forward(fl_context *context, const fl_head_forward_args *args);
FL_API fl_status fl_head_backward(fl_context *context, const fl_head_backward_args *args);

/* ---- Drawing the next token ----
 * Logits are softcap(logit_scale * products). They become scores as in transformers, by these steps in turn:
 * the repetition penalty, the ban on stopping early, the temperature, top-k, top-p and min-p. The token is
 * the first largest of scores - log(noise), which with exponential noise is a sample from softmax(scores). */

enum { FL_MARK_SEEN = 1, FL_MARK_STOP = 2 };
enum { FL_ROW_RUNNING, FL_ROW_FINISHED, FL_ROW_INVALID /* it was sampled, but had NaN or no finite score */ };

typedef struct {
    float logit_scale, softcap; /* 0 for no softcap */
    float repetition_penalty;   /* of tokens marked as seen */
    int64_t min_tokens;         /* a row draws no token marked as a stop until its count is this */
    float temperature;
    int64_t top_k; /* 0 for all */
    float top_p, min_p;
    int64_t pad_token; /* what a row gets once it is no longer running */
} fl_sample_options;

typedef struct {
    fl_sample_options options;
    const fl_tensor *noise; /* optional, float32 [batch, vocab] */
    const fl_tensor *marks; /* in and out: uint8 [batch, vocab] */
    const fl_tensor
        *state; /* in and out: int64 [3, batch], each row's last token, status and count of tokens */
    const fl_tensor *logits, *scores; /* out, optional: float32 [batch, vocab] */
} fl_sampler;

typedef struct {
    const fl_tensor *products; /* float [batch, vocab] */
    fl_sampler sampler;
} fl_draw_args;

FL_API fl_status fl_draw(fl_context *context, const fl_draw_args *args);

/* ---- A decoder: whole steps of generation ----
 * A step embeds the sampler's last tokens, runs the halves in the order in which they were added, and draws
 * the next tokens. The sampler's first count says which step it is, from 0, so the host need not wait for
 * any. Unlike other operations, a decoder allocates host memory, and reads and writes its tensors in later
 * calls: they must outlive it. It serves one call at a time. On CUDA, steps on the same workspace replay a
 * graph. */

typedef struct fl_decoder fl_decoder;

typedef struct {
    const fl_tensor *x; /* room for the residual stream: float [batch, width], the dtype of all weights */
    int64_t steps;      /* later ones repeat the last one's position */
    const fl_tensor *embedding;
    float embedding_scale;
    const fl_tensor *positions;     /* optional, [batch, steps, 1, width]: added to the scaled embeddings */
    fl_norm_parameters norm;        /* before the head */
    const fl_tensor *weight, *bias; /* of the head; the bias is optional */
    fl_sampler sampler;
    fl_decoder *decoder;
} fl_decoder_begin_args;

typedef struct {
    fl_half_inputs in;                    /* with the decoder's x, and no dropout */
    const fl_tensor *q_weight, *k_weight; /* optional, [dim]: an RMSNorm of each head */
    float eps, weight_offset;
    const fl_tensor *cos, *sin; /* optional, float32 [batch or 1, steps, rotary] */
    bool interleaved;
    const fl_tensor *k, *v;    /* in and out: [batch, keys, kv_heads, dim]; the steps fill the last keys */
    const fl_tensor *key_mask; /* optional, bool [batch, keys] */
    int64_t window;
    float scale, softcap;
    fl_decoder *decoder;
} fl_decoder_add_attention_args;

typedef struct {
    fl_half_inputs in;
    fl_mlp_core core;
    fl_decoder *decoder;
} fl_decoder_add_mlp_args;

typedef struct {
    fl_decoder *decoder;
} fl_decoder_step_args;

FL_API fl_decoder *fl_new_decoder(void); /* NULL without memory */
FL_API void fl_free_decoder(fl_decoder *decoder);
FL_API fl_status fl_decoder_begin(fl_context *context, const fl_decoder_begin_args *args);
FL_API fl_status fl_decoder_add_attention(fl_context *context, const fl_decoder_add_attention_args *args);
FL_API fl_status fl_decoder_add_mlp(fl_context *context, const fl_decoder_add_mlp_args *args);
FL_API fl_status fl_decoder_step(fl_context *context, const fl_decoder_step_args *args);

/* ---- Symmetric int8 quantisation, simulated ----
 * y = step * clamp(round(x / step), -128, 127), where step = max(amax / 127, the least normal float32).
 * Ties round to even. This is ONNX's QuantizeLinear then DequantizeLinear, bit for bit, but NaN stays NaN.
 * The gradient passes where |x| <= amax, and is zero elsewhere. */

typedef struct {
    const fl_tensor *x;    /* float [..., width] */
    const fl_tensor *amax; /* float32: a scalar, or [...] for a range a row */
    const fl_tensor *y;    /* out: like x */
} fl_fake_quantize_forward_args;

typedef struct {
    const fl_tensor *dy, *x, *amax;
    const fl_tensor *dx; /* out */
} fl_fake_quantize_backward_args;

FL_API fl_status fl_fake_quantize_forward(fl_context *context, const fl_fake_quantize_forward_args *args);
FL_API fl_status fl_fake_quantize_backward(fl_context *context, const fl_fake_quantize_backward_args *args);

/* ---- Calibration: statistics of |x| over the elements that the mask keeps ---- */

typedef struct {
    const fl_tensor *x;    /* float [..., width] */
    const fl_tensor *mask; /* optional, bool [..., 1] or [..., width]: false leaves a row or an element out */
    const fl_tensor
        *amax; /* out: float32, a scalar or [...]; NaN if any element is, and 0 if there is none */
} fl_absolute_max_args;

/* An element adds one to counts[floor(|x| / bin_width)], or to the last bin if it lies beyond. NaN adds
 * nothing. */
typedef struct {
    const fl_tensor *x, *mask;
    float bin_width;
    const fl_tensor *counts; /* in and out: int64 [bins] */
} fl_histogram_args;

FL_API fl_status fl_absolute_max(fl_context *context, const fl_absolute_max_args *args);
FL_API fl_status fl_histogram(fl_context *context, const fl_histogram_args *args);

/* ---- A Linear for inference, in int8 or in float ----
 * In int8, x is rounded to levels as above, with input_step as the step, except that NaN becomes 0. Then
 * y = (x's levels weight^T) * input_step * weight_step + bias, where the sums are exact. */

#define FL_LEVELS_ALIGNMENT 16
#define FL_MAX_INT8_INPUTS 65536

typedef struct {
    /* Float [out, in]; or int8 [out, chunks, FL_LEVELS_ALIGNMENT], with zeros to fill each row's last chunk.
     */
    const fl_tensor *weight;
    const fl_tensor *bias;        /* optional, float [out] */
    const fl_tensor *weight_step; /* float32 [out]; given if and only if the weight is int8 */
    float input_step;             /* with weight_step */
} fl_inference_linear;

typedef struct {
    const fl_tensor *x;         /* float [..., in] */
    fl_inference_linear linear; /* in int8 */
    const fl_tensor *y;         /* out: [..., out], x's dtype */
} fl_int8_linear_args;

FL_API fl_status fl_int8_linear(fl_context *context, const fl_int8_linear_args *args);

/* ---- An encoder layer, for inference ----
 * h = LayerNorm(x + output(attention(query(x), key(x), value(x))));  y = LayerNorm(h + down(f(up(h))))
 * Each Linear is in int8 or in float by itself. Every float tensor but the steps has x's dtype.
 *
 * With `slots`, padding is skipped: each token that has a slot takes that row among `tokens` packed ones,
 * which cu_seqlens divides into sequences. A token whose slot is not in [0, tokens) gets zeros. */

#define FL_MAX_ENCODER_WIDTH 16384

typedef struct {
    const fl_tensor *weight, *bias; /* [width] */
    float eps;
} fl_layer_norm;

typedef struct {
    const fl_tensor *x; /* float [batch, seq, width]; on CUDA, 16-bit */
    fl_inference_linear query, key, value, output, up, down;
    fl_layer_norm attention_norm, mlp_norm;
    int64_t heads; /* each of width / heads channels, as attention takes them */
    float scale;
    int64_t function;
    const fl_tensor *key_mask, *key_range; /* optional, as for attention; not with slots */
    const fl_tensor *slots;                /* optional, int32 [batch, seq] */
    const fl_tensor *cu_seqlens;           /* with slots */
    int64_t tokens;                        /* with slots */
    const fl_tensor *y;                    /* out: like x */
} fl_encoder_layer_args;

FL_API fl_status fl_encoder_layer(fl_context *context, const fl_encoder_layer_args *args);

/* ---- What this build and machine offer. The setters act on the whole process. ---- */

FL_API const char *fl_dtype_name(fl_dtype dtype);
FL_API size_t fl_dtype_bytes(fl_dtype dtype);

/* The instruction sets that this CPU runs, best first; NULL past the last. */
FL_API const char *fl_cpu_isa_available(int index);
FL_API const char *fl_cpu_isa(void);
FL_API bool fl_set_cpu_isa(const char *name);

/* The architectures compiled in, such as "sm_80 sm_90 compute_80"; empty without CUDA. */
FL_API const char *fl_cuda_architectures(void);
/* FL_OK if the kernels can run on this GPU; otherwise the context says why not. */
FL_API fl_status fl_cuda_probe(fl_context *context, int device_index);
/* Makes kernels choose tiles as if a block had at most this much shared memory; 0 lifts the cap. */
FL_API void fl_set_cuda_shared_memory_cap(int bytes);

/* By default each call gets the fastest kernels that can serve it; the other settings force a
 * choice where there is one. Returns the previous setting. */
typedef enum {
    FL_FASTEST_KERNELS,
    FL_PORTABLE_KERNELS,
    FL_HOPPER_KERNELS,
    FL_DECODE_KERNELS
} fl_kernel_family;
FL_API fl_kernel_family fl_set_cuda_attention_family(fl_kernel_family family);

#ifdef __cplusplus
}
#endif
#endif
