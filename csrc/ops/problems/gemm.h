/* GEMMs with their epilogues, and the casts, copies and sums that prepare their operands. */
#ifndef FUSEDLM_PROBLEMS_GEMM_H
#define FUSEDLM_PROBLEMS_GEMM_H

#include "ops/problems/elementwise.h"
#include "ops/problems/losses.h"

/* a[m, k] b[k, n], of one dtype. A transposed operand is stored with its dimensions swapped. */
typedef struct {
    int64_t k; /* 0 ends a list of terms */
    fl_rows a, b;
    bool a_transposed, b_transposed;
} fl_term;

#define FL_MAX_TERMS 4

/* a[m, k] b[n, k]^T, from the `rows` of each. k is a multiple of 16, or 0 if there is no such term. */
typedef struct {
    int64_t k;
    fl_fp8 a, b;
    bool is_long; /* Hopper must then move its partial sums to float32 as it goes, which is slower */
} fl_fp8_term;

/* c[m, n] = *alpha * (the sum of at least one term) + bias + addend. c has the terms' dtype or float32, and
 * may be rounded to it after each term. Here and below, a factor lives on the device and NULL means one. */
typedef struct {
    int64_t m, n;
    fl_term terms[FL_MAX_TERMS];
    fl_rows c;
    fl_rows bias, addend; /* optional, of c's dtype; the addend may be c itself */
    const float *alpha;
    bool allow_tf32;
    bool host_bound; /* so a quick launch is worth a slower kernel */
    void *scratch;   /* matmul_scratch_bytes */
    bool may_narrow; /* the sum of the terms may be rounded to their dtype, though c is float32 */
    /* Of LoRA's term, left out. Kernels round in different places, so one is chosen as if it were there. */
    int64_t idle_depth;
    /* For fl_multiply, one more term. For fp8_matmul, the only one: every operand is then aligned to 16
     * bytes, and a bias is 16-bit. No other kernel takes it. */
    fl_fp8_term fp8;
} fl_matmul_problem;

FL_INLINE int fl_term_count(const fl_matmul_problem *p) {
    int count = 0;
    while (count < FL_MAX_TERMS && p->terms[count].k > 0) count++;
    return count;
}

/* An activation, after the GEMMs that make its input: `gate` and, if there is one, `up` in the forward
 * pass; `dy` in the backward pass, which may leave it unwritten. Each GEMM's c is that operand.
 * Where only y is wanted, it may overwrite gate. */
typedef struct {
    fl_matmul_problem gemms[2];
    fl_activation_problem activation;
} fl_activated_matmul_problem;

/* An activation up to FL_GELU_ERF, and casts of its results. As floats those are optional, and overlap no
 * input. Operands are aligned to 16 bytes, and on a GPU 16-bit. */
typedef struct {
    fl_activation_problem activation; /* any dup follows dgate in its rows */
    fl_fp8 y;                         /* in E4M3; optional in the backward pass */
    fl_fp8 dprojected;                /* dgate and any dup, in E5M2 */
} fl_cast_activation_problem;

/* A cast of a norm's output, which is rounded to y's dtype but never stored. There is no residual or addend.
 * Operands are aligned to 16 bytes, and on a GPU y is 16-bit. x has its dtype, or float32. */
typedef struct {
    fl_norm_forward_problem norm;
    bool has_stats; /* otherwise this fills them */
    fl_fp8 y;
} fl_cast_norm_problem;

/* A GEMM, then RoPE in place. q's heads are c's first columns, and k's come next. */
typedef struct {
    fl_matmul_problem gemm;
    fl_rope_problem rope;
} fl_matmul_rope_problem;

/* The loss kernel on a GEMM, whose c is `logits` and, if there are any, `dlogits`. The logits themselves
 * are never written. In bfloat16 without a bias, dlogits made along with the loss may lack their
 * stats.factor. */
typedef struct {
    fl_matmul_problem gemm;
    fl_loss_problem loss;
} fl_matmul_loss_problem;

/* out = *factor * in, either whole (rescale) or summed over its rows (column_sum). */
typedef struct {
    int64_t rows, cols;
    fl_rows in, out;
    const float *factor;
    bool accumulate;       /* add to out */
    int64_t factor_stride; /* rescale only: from one row's factor to the next */
    void *scratch; /* column_sum only, and optional: matmul_scratch_bytes, which speed up a tall sum */
    /* rescale only, and optional: a row whose factor here is zero counts as zeros, whatever else it meets. */
    const fl_row_stats *stats;
} fl_scale_problem;

/* out[rows, cols] = scale * in[in_rows, in_cols] from column `first_col` on, and zero elsewhere. */
typedef struct {
    fl_rows in, out;
    int32_t rows, cols, in_rows, in_cols, first_col;
    float scale;
    const float *gains; /* optional: one more factor for each row of `in` */
    bool gains_by_col;  /* or for each of its columns */
} fl_copy;

#define FL_MAX_COPIES 16

/* Independent copies, between any float dtypes. */
typedef struct {
    int count;
    fl_copy copies[FL_MAX_COPIES];
} fl_copy_problem;

/* The rows from `first_row` on of a packed weight. packed.h reads it. */
typedef struct {
    const uint8_t *codes; /* NULL if the weight is not packed */
    int64_t first_row, cols;
    fl_rows scales;
    const float *scale_table, *group_scales, *scale_offset; /* as in fl_packing */
    int format, row_shift, col_shift;                       /* a block's sides are 1 << shift */
} fl_packed;

typedef struct {
    int64_t rows;
    fl_packed weight;
    fl_rows out;
} fl_expand_problem;

/* For each of `count` rows of scale * in, or columns if `by_col`: out[i] is the power of two that brings its
 * length to between 2 and 4, and out[count + i] is the inverse. gains.h has the arithmetic. */
typedef struct {
    fl_rows in;
    int32_t count, elements;
    bool by_col;
    float scale;
    float *out;
} fl_gains;

#define FL_MAX_GAINS 8

typedef struct {
    int count;
    fl_gains of[FL_MAX_GAINS];
} fl_gains_problem;

#endif
