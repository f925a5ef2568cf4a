/* A group of Linears that read one input and fill adjacent columns of one output, each with optional LoRA.
 *
 * LoRA's matrices are staged for the whole group: every A stacked, every B scaled and set on a block
 * diagonal, and ranks padded with zeros. The group then has one down projection, t = x A^T, and LoRA is one
 * more term of each GEMM. So each of t, dt, dA and dB is a single pass over the activations, unless
 * dropout tells the Linears apart.
 *
 * Float16 lacks the range for t and dt when A or B is small, as B is early in training. So each rank is
 * balanced by a power of two, its gain: the forward pass stages A times its gains and B over them, and the
 * backward pass B times its own and A over those. t and dt are then as large as x and dy, the GEMMs are
 * unchanged, and dA and dB are divided by the gains in float32.
 *
 * The first Linears of a group may be in FP8. The steps below then cast what those read, so a core need not
 * know. fp8_linear.c has the details. */
#ifndef FUSEDLM_LINEAR_H
#define FUSEDLM_LINEAR_H

#include "ops/weight.h"

#define FL_HALF_INPUTS 6

typedef struct {
    int64_t first, cols;             /* its place in the group's output */
    int64_t first_rank, padded_rank; /* and in t */
    fl_stored_weight stored;
    fl_rows weight, bias; /* as a GEMM reads them. A packed weight is absent until it has been expanded. */
    int64_t rank;
    int64_t idle_rank; /* padded, of a LoRA that is left out */
    fl_rows a, b;
    float scale;
    const float *a_gains, *b_gains; /* in float16: as fl_gains leaves them */
    fl_dropout dropout;
    int site;               /* of its dropout */
    fl_rows dweight, dbias; /* each if wanted */
    fl_rows da, db;         /* each if wanted */
} fl_linear;

/* A core that makes x or dy may cast it on the way, and put that here. Otherwise the steps do. */
typedef struct {
    int count;                       /* of the Linears */
    int64_t cols;                    /* that they make */
    fl_fp8 weight, x, dy;            /* [cols, width], [rows, width] and [rows, cols] */
    fl_fused_cast fused_x, fused_dy; /* optional: casts that have been begun, and that the steps finish */
    void *saved_x;        /* optional: the caller's room for x's transpose, which the forward pass fills */
    bool saves;           /* the forward pass casts the weight for the backward pass too */
    void *saved;          /* optional: the caller's room for that */
    fl_cast_record *kept; /* or optional: the start of its room for a cast that outlasts the call */
    bool is_trusted;      /* that cast is known to be of this weight */
} fl_fp8_linears;

typedef struct {
    int count;
    fl_linear linears[FL_HALF_INPUTS];
    fl_linear whole; /* all as one, with the staged a and b. It has a weight if theirs lie together. */
    int64_t width;   /* of the input */
    bool transposed, has_dropout;
    bool is_packed; /* any of its weights is. Then all are written out together, just before their GEMM. */
    fl_rule float_dtypes; /* that one more float weight may have */
    void *saved_weights;  /* optional: the caller's room for cast weights, which the forward pass fills */
    fl_rows t, dt;        /* LoRA's down projection, and its gradient */
    fl_fp8_linears fp8;
} fl_group;

/* What a GEMM of `dtype` can add to, and write. */
static inline fl_rule fl_sum_dtypes(fl_dtype dtype) { return FL_DTYPE(dtype) | FL_DTYPE(FL_FLOAT32); }

/* Checks one more Linear of a group, which starts as zeros. */
fl_status fl_add_linear(const fl_sequence *s, const char *name, int site, const fl_linear_parameters *given,
                        const fl_linear_parameters *gradients, const fl_tensor *seed, fl_group *g);

/* Whether its weights are floats of another dtype than the GEMMs', and none is in FP8. */
bool fl_is_cast(const fl_sequence *s, const fl_group *g);

/* These queue the copies that bring the parameters to the GEMMs' dtype and layout. With `gather`, the
 * weights end up together even if they need no cast. */
fl_status fl_stage_forward(fl_sequence *s, fl_group *g, bool gather, fl_dtype output_dtype);
fl_status fl_stage_backward(fl_sequence *s, fl_group *g, bool gather);

/* What a packed group's weights take as floats, or else 0; and the step that writes them there. The backward
 * pass expands them itself. */
size_t fl_expanded_bytes(const fl_sequence *s, const fl_group *g);
fl_status fl_expand_group(fl_sequence *s, fl_group *g, void *room);

/* Some of a staged Linear's output columns. */
fl_linear fl_linear_part(const fl_group *g, fl_linear l, int64_t first, int64_t cols);

/* Makes t and any cast of x, which the GEMMs below read. What it pushes must last for those. */
fl_status fl_lora_down(fl_sequence *s, fl_group *g, fl_rows x);
/* The GEMM that fills l's columns of y. */
fl_matmul_problem fl_forward_gemm(const fl_sequence *s, const fl_group *g, const fl_linear *l, fl_rows x,
                                  fl_rows y);

/* Whether any gradient is wanted, and whether one of them needs the input. */
bool fl_is_trained(const fl_group *g);
bool fl_reads_input(const fl_group *g);

/* Readies the GEMM that fills dx, plus an optional addend, and leaves it to the caller. What it pushes must
 * last for the next. */
fl_status fl_prepare_input_gradient(fl_sequence *s, fl_group *g, fl_rows dy, fl_rows addend, fl_rows dx,
                                    fl_matmul_problem *p);
/* The same, and runs it. */
fl_status fl_input_gradient(fl_sequence *s, fl_group *g, fl_rows dy, fl_rows addend, fl_rows dx);
/* LoRA's gradients are complete once the queued copies have run. */
fl_status fl_parameter_gradients(fl_sequence *s, fl_group *g, fl_rows dy, fl_rows x);

/* ---- Clipped Linears ---- */

typedef struct {
    fl_bounds input, output;
    float share;
    uint8_t *moved; /* optional: saved by the result's clamp, as in fl_clamp_problem */
} fl_clip;

/* In place of all the steps that follow staging, and in the forward pass expansion. There is a clip for each
 * Linear, and none is in FP8. The backward pass overwrites dy, and fills dx if that is present. */
fl_status fl_clipped_forward(fl_sequence *s, const fl_group *g, const fl_clip *clips, fl_rows x, fl_rows y);
fl_status fl_clipped_backward(fl_sequence *s, const fl_group *g, const fl_clip *clips, fl_rows x, fl_rows y,
                              fl_rows dy, fl_rows dx);

/* ---- FP8 ---- */

/* Whether a norm's or an activation's kernel can cast its own results. */
static inline bool fl_casts_as_it_goes(const fl_sequence *s) {
    return s->dtype != FL_FLOAT32 || s->call.device.type == FL_CPU;
}

/* Whether the group has no other GEMMs. */
static inline bool fl_is_only_fp8(const fl_group *g) {
    return g->count && g->fp8.count == g->count && !g->whole.padded_rank;
}

/* Room for a cast of the group's input, or of its output's gradient, in each way that its GEMMs will read. */
fl_fp8 fl_push_fp8_input(fl_sequence *s, const fl_group *g, bool backward);
fl_fp8 fl_push_fp8_gradient(fl_sequence *s, const fl_group *g, bool wants_dx);
/* Whether its backward pass also reads those as floats. */
bool fl_reads_float_input(const fl_group *g);
bool fl_reads_float_gradient(const fl_group *g);

/* Room for a fused cast of a matrix that is yet to be made; and the step that comes before its kernels, if
 * there is such a cast. The guide is a matrix of about the same magnitude. */
fl_fused_cast fl_push_fused_cast(fl_sequence *s, fl_rows matrix);
fl_status fl_begin_fused_cast(fl_sequence *s, fl_fused_cast cast, int format, fl_rows guide, int64_t cols);

/* That a GEMM in FP8 can write this optional tensor, whose view is `rows`. */
fl_status fl_check_fp8_result(const fl_call *call, const char *name, const fl_tensor *t, fl_rows rows);

size_t fl_saved_fp8_bytes(const fl_group *g);
size_t fl_kept_fp8_bytes(const fl_group *g);

/* The rest is for linear.c. A cast that has been made is not made again. */
fl_status fl_cast_weights(fl_sequence *s, fl_group *g, bool backward);
fl_status fl_cast_input(fl_sequence *s, fl_group *g, fl_rows x, bool backward);
fl_status fl_cast_gradient(fl_sequence *s, fl_group *g, fl_rows dy, bool wants_dx);
/* For the output columns from `first` on. */
fl_fp8_term fl_fp8_forward_term(const fl_group *g, int64_t first);
fl_fp8_term fl_fp8_dweight_term(const fl_sequence *s, const fl_group *g, int64_t first);
fl_fp8_term fl_fp8_dx_term(const fl_group *g);

#endif
