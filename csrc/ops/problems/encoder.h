/* An encoder's inference, and its quantisation to int8. */
#ifndef FUSEDLM_PROBLEMS_ENCODER_H
#define FUSEDLM_PROBLEMS_ENCODER_H

#include "ops/problems/gemm.h"

/* `out` is y, or dx when dy is present. quantize.h has the arithmetic. */
typedef struct {
    int64_t rows, cols;
    fl_rows x, dy, out;
    const float *amax;
    bool per_row;
} fl_fake_quantize_problem;

/* The elements of x that calibration looks at. */
typedef struct {
    int64_t rows, cols;
    fl_rows x;
    const uint8_t *row_mask;     /* optional, [rows] */
    const uint8_t *element_mask; /* optional, [rows, cols] */
} fl_selection;

/* The selection may be empty. */
typedef struct {
    fl_selection in;
    float *amax;
    bool per_row;
} fl_absolute_max_problem;

typedef struct {
    fl_selection in;
    float bin_width;
    int bins;
    int64_t *counts;
} fl_histogram_problem;

/* A matrix of int8 levels, each of which stands for a multiple of `step`. Rows start on multiples of
 * FL_LEVELS_ALIGNMENT bytes, and a kernel may write anything between the end of one and that boundary.
 * No level stands for NaN, so an activation has a flag for each row, which is set if the row held one. */
typedef struct {
    int8_t *data;
    int64_t stride;
    float step;
    uint8_t *has_nan; /* [rows]; NULL in a weight */
} fl_levels;

typedef struct {
    int64_t rows, cols;
    fl_rows x;
    fl_levels out;
} fl_quantize_problem;

/* f(a[m, k] b[n, k]^T + bias), summed exactly, into either c or c_levels. k is a multiple of
 * FL_LEVELS_ALIGNMENT, and b has zeros wherever a has padding. A flagged row of a gives a row of NaN in c.
 * c_levels shares a's flags, and sets more of them if it meets NaN. */
typedef struct {
    int64_t m, n, k;
    fl_levels a, b;
    const float *b_steps; /* one for each row, in place of b.step */
    fl_rows bias;         /* optional */
    bool activated;
    int function;
    fl_rows c;
    fl_levels c_levels;
} fl_int8_matmul_problem;

/* In one call. They differ only in b, b_steps, bias and the address of c. */
#define FL_MAX_INT8_GEMMS 3

/* y = LayerNorm(x + residual), and y's levels if they are wanted. x may be overwritten. All operands have one
 * dtype, rows that start on multiples of 16 bytes, and a width that is a multiple of 8. */
typedef struct {
    int64_t rows, width;
    fl_rows x, residual, weight, bias, y;
    float eps;
    fl_levels y_levels;
} fl_add_norm_problem;

/* Copies each row of `padded` to the row of `packed` that its slot names, or back if `unpack`. A row whose
 * slot is not in [0, packed_rows) is left out, or comes back as zeros. Packing also checks that each packed
 * row is named once; on CUDA, one that is not becomes NaN. Operands are aligned as for add_norm. */
typedef struct {
    int64_t rows, packed_rows, width;
    const int32_t *slots;
    fl_rows padded, packed;
    bool unpack;
} fl_pack_rows_problem;

#endif
