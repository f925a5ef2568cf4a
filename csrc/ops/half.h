/* What the two halves of a decoder layer share, which is all of this but the core:
 *
 *     y = x + dropout(post_norm(output(core(inputs(norm(x)))))) */
#ifndef FUSEDLM_HALF_H
#define FUSEDLM_HALF_H

#include "ops/linear.h"

typedef struct {
    fl_rows weight, bias, dweight, dbias;
    float *stats;
    float eps, weight_offset;
    bool centered, cast_before_weight;
} fl_half_norm;

typedef struct {
    int64_t width;
    fl_rows x, y, dy, dx;
    fl_half_norm norm, post_norm;
    fl_group inputs, output;
    fl_dropout dropout;
    bool gathers;              /* the core's choice: whether the inputs' weights are worth copying together */
    fl_rows projected, branch; /* what the two groups make; the latter only before a post-norm */
} fl_half;

/* ---- Arguments ---- */

fl_status fl_check_half_forward(fl_sequence *s, fl_context *context, const fl_half_inputs *in,
                                const fl_half_saved *saved, const fl_tensor *y, fl_half *h);
fl_status fl_check_half_backward(fl_sequence *s, fl_context *context, const fl_tensor *dy,
                                 const fl_half_inputs *in, const fl_half_saved *saved,
                                 const fl_half_gradients *out, fl_half *h);

/* A contiguous [rows, cols] in the products' dtype. */
fl_status fl_check_activation(const fl_sequence *s, const char *name, const fl_tensor *t, fl_rule flags,
                              int64_t cols, fl_rows *view);
/* That the core's output, of `cols` columns, is what the output Linear reads. */
fl_status fl_check_core_width(const fl_sequence *s, const fl_half *h, int64_t cols);
fl_status fl_check_mlp_core(const fl_sequence *s, const fl_mlp_core *core, const fl_half *h);
/* The three strings name the norm's arguments. */
fl_status fl_check_half_norm(const fl_call *call, const char *weight, const char *bias, const char *eps,
                             const fl_norm_parameters *from, int64_t width, fl_half_norm *norm);

/* ---- Forward ---- */

/* y = norm(x) + addend, which is optional. */
fl_status fl_normalise(fl_sequence *s, int64_t width, fl_half_norm norm, fl_rows x, fl_rows addend,
                       fl_rows y);

/* Up to the inputs' products, which are to fill `projected`. `normed` lives in y, until fl_finish_half. */
fl_status fl_begin_half(fl_sequence *s, fl_half *h, fl_rows *normed);
fl_status fl_finish_half(fl_sequence *s, fl_half *h, fl_rows core);

/* ---- Backward ---- */

fl_status fl_stage_half_backward(fl_sequence *s, fl_half *h);
/* The gradient of the output Linear's result: dy itself, or a matrix that this pushes. */
fl_status fl_branch_gradient(fl_sequence *s, const fl_half *h, fl_rows *dbranch);
/* Whether anything before the core wants a gradient. If not, fl_finish_half_backward ignores `dprojected`. */
bool fl_wants_dprojected(const fl_half *h);
fl_status fl_finish_half_backward(fl_sequence *s, fl_half *h, fl_rows dprojected);

#endif
