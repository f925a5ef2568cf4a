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

#endif
