/* What cross-entropy and the head share: checking labels and options, and reducing over rows. */
#ifndef FUSEDLM_LOSS_H
#define FUSEDLM_LOSS_H

#include "ops/check.h"

/* Checks what describes the loss over the rows of `input`, and starts the problem for all of them. */
fl_status fl_check_loss(const fl_call *call, const fl_tensor *input, int64_t vocab, const fl_loss_inputs *in,
                        fl_loss_problem *p);

/* Each adds what its pass takes besides, but for `loss` and `upstream`, which may need workspace. */
fl_status fl_check_loss_outputs(const fl_call *call, const fl_tensor *target, const fl_loss_outputs *out,
                                fl_loss_problem *p);
fl_status fl_check_loss_upstream(const fl_call *call, const fl_tensor *target,
                                 const fl_loss_upstream *upstream, fl_loss_problem *p);

/* Reduces p->loss to the scalar *total. */
fl_status fl_reduce_loss(const fl_call *call, const fl_loss_problem *p, float *total);

/* *factor = scale times the gradient that reaches each live row's loss from *dloss, where NULL stands for
 * one. It is zero if no row is live, or if a label is bad. */
fl_status fl_spread_dloss(const fl_call *call, const fl_loss_problem *p, const float *dloss, float scale,
                          float *factor);

/* Points p->upstream at each row's gradient. `factor` is one float of workspace. */
fl_status fl_set_upstream(const fl_call *call, fl_loss_problem *p, const float *dloss, float *factor);

/* For tables of parameters. */
#define FL_LOSS_INPUTS(group)                                                                                \
    FL_IN_AT(group, target), FL_IN_AT(group, class_weight), FL_IN_AT(group.options, ignore_index),           \
        FL_IN_AT(group.options, reduction), FL_IN_AT(group.options, label_smoothing),                        \
        FL_IN_AT(group.options, z_loss), FL_IN_AT(group.options, softcap),                                   \
        FL_IN_AT(group.options, logit_scale), FL_IN_AT(group.options, token_scaling)
#define FL_LOSS_OUTPUTS                                                                                      \
    FL_OUT_AT(out, loss), FL_OUT_AT(out, entropy), FL_OUT_AT(out, argmax), FL_OUT_AT(out, stats)
#define FL_LOSS_UPSTREAM FL_IN_AT(upstream, dloss), FL_IN_AT(upstream, dentropy), FL_IN_AT(upstream, stats)

#endif
