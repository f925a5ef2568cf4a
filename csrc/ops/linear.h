/* A group of Linears that read one input and fill adjacent columns of one output, each with optional LoRA.
 *
 * LoRA's matrices are staged for the whole group: every A stacked, every B scaled and set on a block
 * diagonal, and ranks padded with zeros. The group then has one `lowered` input, t = x A^T, and LoRA is one
 * more term of each product. So each of t, dt, dA and dB is a single pass over the activations, unless
 * dropout tells the Linears apart.
 *
 * Float16 lacks the range for t and dt when A or B is small, as B is early in training. So each rank is
 * balanced by a power of two, its gain: the forward pass stages A times its gains and B over them, and the
 * backward pass B times its own and A over those. t and dt are then as large as x and dy, the products are
 * unchanged, and dA and dB are divided by the gains in float32. */
#ifndef FUSEDLM_LINEAR_H
#define FUSEDLM_LINEAR_H

#include "ops/sequence.h"

typedef struct {
    int64_t first, cols;             /* its place in the group's output */
    int64_t first_rank, padded_rank; /* and in t */
    fl_rows weight, bias;
    int64_t rank;
    fl_rows a, b;
    float scale;
    const float *a_gains, *b_gains; /* in float16: as fl_gains leaves them */
    fl_dropout dropout;
    fl_rows dweight, dbias; /* each if wanted, right after those of earlier Linears */
    fl_rows da, db;         /* each if wanted */
} fl_linear;

typedef struct {
    int count, first_site; /* of dropout */
    fl_linear linears[FL_HALF_INPUTS];
    fl_linear whole; /* all as one, with the staged a and b. It has a weight if theirs lie together. */
    int64_t width;   /* of the input */
    bool transposed, has_dropout;
    fl_rows kept_weights; /* optional: the caller's room for staged weights, filled by the forward pass */
    fl_rows t, dt;        /* the lowered input, and its gradient */
} fl_group;

/* What a product of `dtype` can add to, and write. */
static inline fl_rule fl_sum_dtypes(fl_dtype dtype) { return FL_DTYPE(dtype) | FL_DTYPE(FL_FLOAT32); }

/* Checks Linears [first, first + count) of a half layer. `width` may be FL_ANY. */
fl_status fl_check_group(const fl_call *call, const fl_half_inputs *in, int first, int count, int64_t width,
                         fl_group *g);
/* `dweight` and `dbias` hold the gradients that are wanted, side by side. */
fl_status fl_check_group_gradients(const fl_call *call, const fl_half_gradients *out, int first,
                                   const fl_tensor *dweight, const fl_tensor *dbias, fl_group *g);

/* These queue the copies that bring the parameters to the products' dtype and layout. With `gather`, the
 * weights end up together even if they need no cast. */
void fl_stage_forward(fl_sequence *s, fl_group *g, bool gather, fl_dtype output_dtype);
void fl_stage_backward(fl_sequence *s, fl_group *g, bool gather);

/* Some of a staged Linear's output columns. */
fl_linear fl_linear_part(const fl_group *g, fl_linear l, int64_t first, int64_t cols);

/* Makes t, which the products below read. */
fl_status fl_lower(fl_sequence *s, fl_group *g, fl_rows x);
/* The product that fills l's columns of y. */
fl_matmul_problem fl_forward_product(const fl_sequence *s, const fl_group *g, const fl_linear *l, fl_rows x,
                                     fl_rows y);

/* Whether any gradient is wanted, and whether one of them needs the input. */
bool fl_is_trained(const fl_group *g);
bool fl_reads_input(const fl_group *g);

/* Readies the product that fills dx, and leaves it to the caller. What it pushes must last for the next. */
fl_status fl_prepare_input_gradient(fl_sequence *s, fl_group *g, fl_rows dy, fl_rows dx,
                                    fl_matmul_problem *p);
/* LoRA's gradients are complete once the queued copies have run. */
fl_status fl_parameter_gradients(fl_sequence *s, fl_group *g, fl_rows dy, fl_rows x);

#endif
