/* Weights, and the halves that a decoder layer is made of. A part of fusedlm.h. */
#ifndef FUSEDLM_API_LAYER_H
#define FUSEDLM_API_LAYER_H

#include "fusedlm/operations.h"

/* ---- Linears and norms ---- */

enum {
    FL_FLOAT_WEIGHT, /* data is float [out, in] */
    FL_INT8_WEIGHT,  /* as fusedlm/quantization.h lays it out; scales is float32 [out] */
    /* bitsandbytes' formats. data has any shape and dtype, and holds the codes of [out, in] row after row,
     * the earlier of a byte's two in its high nibble. scales has one for each block_cols codes, across rows.
     */
    FL_NF4_WEIGHT,
    FL_FP4_WEIGHT,
    /* data is float8_e4m3fn [out, in], or a stack of matrices with those rows. scales is float or
     * float8_e8m0fnu, with one for each block, row after row. */
    FL_FP8_WEIGHT,
    /* data is uint8 or int8 of any shape, and holds the E2M1 codes of [out, in] row after row, the earlier of
     * a byte's two in its low nibble. scales is uint8 or float8_e8m0fnu, an exponent for each 32 codes. */
    FL_MXFP4_WEIGHT,
};

/* For the packed formats. A weight is the value of its code times the scale of its block. */
typedef struct {
    int64_t outputs, inputs;
    int64_t block_rows, block_cols; /* powers of two. In 4 bits there is one row, and two columns or more. */
    /* Optional, in NF4 and FP4: scales is then uint8 in place of float32, and that of block i is
     * scale_table[scales[i]] * group_scales[i / 256] + *scale_offset. All three are float32. */
    const fl_tensor *scale_table, *group_scales, *scale_offset;
} fl_packing;

typedef struct {
    const fl_tensor *data, *scales;
    int64_t format;
    bool transposed; /* float only: data is [in, out] */
    fl_packing packing;
} fl_weight;

typedef struct {
    const fl_tensor *out; /* float, shaped as a float weight's data would be */
    fl_weight weight;     /* not in int8 */
} fl_expand_weight_args;

/* Writes the weight as floats, each rounded once. */
FL_API fl_status fl_expand_weight(fl_context *context, const fl_expand_weight_args *args);

/* Adds scale dropout(x) a^T b^T. */
typedef struct {
    const fl_tensor *a, *b; /* float [rank, in] and [out, rank] */
    float scale, dropout;
} fl_lora;

typedef struct {
    fl_weight weight;
    const fl_tensor *bias; /* optional, float [out] */
    fl_lora lora;          /* optional */
    float input_step;      /* in int8: what a level of the input stands for */
    /* In a half: the weight's three GEMMs round their operands to FP8. Such Linears come first among their
     * half's inputs, and have float weights whose sizes are multiples of 16. */
    bool fp8;
    /* In a half: the rank of a LoRA that is left out. The results are, bit for bit, those of its b being
     * zeros. */
    int64_t idle_rank;
} fl_linear_parameters;

enum { FL_NO_NORM, FL_RMS_NORM, FL_LAYER_NORM };

/* As in fl_norm_forward. */
typedef struct {
    int64_t kind;
    const fl_tensor *weight, *bias; /* optional */
    float eps, offset;
    bool cast_before_weight;
} fl_norm_parameters;

/* ---- A half: y = gain sum_norm(x + scale dropout(post_norm(core(pre_norm(x))))) ----
 * Each core's file in csrc/ops/blocks defines its parameters. GEMMs run in `dtype`, and parameters of another
 * dtype are cast on the way. */

#define FL_MAX_CORE_PARAMETER_BYTES 1792

#define FL_MAX_CLIPS 4

/* The bounds to which a Linear clamps its input, and its result with any LoRA. Each is a float with no
 * dimensions, and gets no gradient. */
typedef struct {
    const fl_tensor *input_min, *input_max, *output_min, *output_max;
    float share; /* of its gradient, that a value passes if it lies exactly on a bound */
} fl_clip_parameters;

typedef struct fl_core fl_core;

typedef struct {
    const fl_core *kind;
    int64_t parameters[FL_MAX_CORE_PARAMETER_BYTES / sizeof(int64_t)];
} fl_core_parameters;

typedef struct {
    fl_norm_parameters pre_norm, post_norm, sum_norm;
    fl_core_parameters core;
    float scale, dropout;
    bool parallel;         /* the core reads what the previous half's did, and not that half's result */
    int64_t dtype;         /* an fl_dtype, alike for all the halves of a call */
    const fl_tensor *seed; /* with any dropout: int64 [1] */
    const fl_tensor *gain; /* optional: float [1], which gets no gradient */
    fl_clip_parameters clips[FL_MAX_CLIPS]; /* none, or one for each input Linear and then the output's */
} fl_half;

/* What a half keeps for the backward pass takes at most fixed_bytes + rows * row_bytes. */
typedef struct {
    size_t row_bytes, fixed_bytes;
    int64_t state_cols; /* 0 if it returns no state */
    size_t cast_bytes;  /* its share of a call's `casts` */
} fl_half_sizes;

/* Checks all that does not depend on a call. It reads no tensor's data, and takes them all to be on the CPU.
 */
FL_API fl_status fl_bind_half(fl_context *context, const fl_half *half, fl_half_sizes *sizes);

/* ---- Consecutive halves in one call ---- */

#define FL_MAX_HALVES 2

typedef struct {
    int count;
    fl_half of[FL_MAX_HALVES];
} fl_halves;

/* At most one half has a state, such as attention's keys and values. A half that stops short of its output
 * Linear has nothing else, and must be the only one. */
typedef struct {
    const fl_tensor *x; /* [batch, seq, width]; `dtype` or float32 */
    fl_halves halves;
    bool allow_tf32;
    const fl_tensor *y;     /* out: like x, contiguous */
    const fl_tensor *state; /* out: [batch, seq, state_cols], contiguous, in `dtype` */
    /* Out, optional: uint8, with room for what each half keeps, and for an x between each two. */
    const fl_tensor *saved;
    bool only_saves; /* y's values are not wanted, so the last GEMM may be left out */
    /* In-out, optional: uint8, in which Linears in FP8 keep their weights' casts from call to call, unless
     * their core saves them. They are cast again only if their values have changed. It starts as zeros, and
     * then serves one call at a time, and only weights of the same shapes, orientation and dtypes. */
    const fl_tensor *casts;
} fl_halves_forward_args;

typedef struct {
    const fl_tensor *x;
    fl_halves halves;
    bool allow_tf32, deterministic;
    const fl_tensor *state, *saved;
    const fl_tensor
        *spent; /* in-out: in place of `saved`, if that will not be read again. It spares workspace. */
    const fl_tensor *dy, *dstate; /* the second is optional if there is a first */
    const fl_tensor *dx;          /* out, optional */
    /* Out: each tensor's gradient, if wanted, in that tensor's place. Those of neighbouring Linears come from
     * one GEMM if they lie end to end. */
    fl_halves gradients;
    const fl_tensor *casts; /* in-out, optional: as in the forward pass, which need not have had it */
    bool trusts_casts;      /* that pass was the last call to have it, so the weights in FP8 are not read */
} fl_halves_backward_args;

FL_API fl_status fl_halves_forward(fl_context *context, const fl_halves_forward_args *args);
FL_API fl_status fl_halves_backward(fl_context *context, const fl_halves_backward_args *args);

#endif
