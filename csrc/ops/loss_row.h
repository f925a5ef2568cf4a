/* What the loss kernels of every back end do once for a row. */
#ifndef FUSEDLM_LOSS_ROW_H
#define FUSEDLM_LOSS_ROW_H

#include <math.h>

#include "ops/backend.h"

FL_INLINE float fl_class_weight(const fl_loss_problem *p, int64_t label) {
    return p->class_weight.data ? ((const float *)p->class_weight.data)[label] : 1;
}

FL_INLINE void fl_store_row(const fl_loss_problem *p, int64_t row, float loss, fl_row_stats stats,
                            int64_t argmax) {
    p->loss[row] = loss;
    p->stats[row] = stats;
    if (p->entropy) p->entropy[row] = stats.entropy;
    if (p->argmax && p->target.wide) ((int64_t *)p->argmax)[row] = argmax;
    if (p->argmax && !p->target.wide) ((int32_t *)p->argmax)[row] = (int32_t)argmax;
}

/* A row's gradient with every factor folded in, but for the slope of the softcap. With s = softmax(z),
 * dz[j] = s[j] (of_softmax + of_log log(s[j])) - of_all class_weight[j] - of_target [j = target]. */
typedef struct {
    float of_softmax, of_log, of_all, of_target;
} fl_slope;

FL_INLINE fl_slope fl_slope_of(const fl_loss_problem *p, int64_t row, int64_t label, fl_row_stats stats) {
    const fl_loss_options *o = &p->options;
    float scale = p->grad_scale * (p->upstream ? p->upstream[row * p->upstream_stride] : 1);
    if (o->token_scaling) scale *= expf(stats.log_prob);
    const float of_log = p->dentropy ? -p->grad_scale * p->dentropy[row] : 0;
    const fl_slope slope = {
        .of_softmax =
            scale * (stats.mass + 2 * o->z_loss * (stats.largest + stats.log_sum)) + of_log * stats.entropy,
        .of_log = of_log,
        .of_all = scale * o->label_smoothing / p->vocab,
        .of_target = scale * (1 - o->label_smoothing) * fl_class_weight(p, label),
    };
    const fl_slope flat = {0, 0, 0, 0};
    return p->gate && *p->gate == 0 ? flat : slope;
}

#endif
