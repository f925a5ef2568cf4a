/* What the divergence kernels of every back end do once for a row.
 *
 * With r = log(q / p), each divergence is made of two terms for each column:
 *                 pull           rest           loss
 *   forward KL    q - p          -p r           sum(pull) + sum(rest)
 *   reverse KL    q r            p - q          the same
 *   JSD           q log(q / m)   p log(p / m)   (1 - beta) sum(pull) + beta sum(rest)
 * and its gradient is pull - q sum(pull), times 1 - beta for the JSD.
 *
 * sum(q - p) is zero but for the rounding of the two softmaxes' sums, which it cancels. Without it, that
 * rounding would swamp the loss and the gradient of a student that nearly agrees with its teacher. */
#ifndef FUSEDLM_DIVERGENCE_ROW_H
#define FUSEDLM_DIVERGENCE_ROW_H

#include "ops/loss_row.h"

/* Stands for a score of -inf, so that a probability of zero times its log is zero. */
#define FL_LEAST_SCORE (-0x1p100f)

typedef enum { FL_FORWARD_KL, FL_REVERSE_KL, FL_JSD } fl_divergence_kind;

FL_INLINE fl_divergence_kind fl_kind_of(const fl_divergence_problem *p) {
    return p->beta == 0 ? FL_FORWARD_KL : p->beta == 1 ? FL_REVERSE_KL : FL_JSD;
}

FL_INLINE float fl_weight_of_pull(const fl_divergence_problem *p) { return p->beta == 1 ? 1 : 1 - p->beta; }

/* What multiplies pull - q sum(pull), but for the slope of the softcap. */
FL_INLINE float fl_gradient_scale(const fl_divergence_problem *p, int64_t row) {
    const fl_loss_problem *s = &p->student;
    if (s->gate && *s->gate == 0) return 0;
    return fl_weight_of_pull(p) * s->grad_scale * (s->upstream ? s->upstream[row * s->upstream_stride] : 1);
}

FL_INLINE void fl_store_divergence(const fl_divergence_problem *p, int64_t row, fl_comparison c, float rest,
                                   float entropy) {
    const float loss = fl_weight_of_pull(p) * c.pull + (p->beta == 0 ? 1 : p->beta) * rest;
    const fl_row_stats stats = {c.largest[0], c.log_sum[0], 0, entropy, 1, 1};
    fl_store_row(&p->student, row, loss < 0 ? 0 : loss, stats, 0);
    p->comparisons[row] = c;
}

#endif
