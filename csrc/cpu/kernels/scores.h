/* A row of logits, as cross-entropy and the divergence read it. */
#ifndef FUSEDLM_CPU_SCORES_H
#define FUSEDLM_CPU_SCORES_H

#include "cpu/kernels/elementary.h"
#include "cpu/kernels/rows.h"
#include "ops/loss_row.h"

/* Fills z with the scores of `cols` columns from `col`, then -inf to the end of the vector, and returns the
 * largest. All passes share this one copy, so that they round every score alike. */
__attribute__((noinline)) static float load_scores(const fl_loss_problem *p, int64_t row, int64_t col,
                                                   int64_t cols, vec *z) {
    const fl_rows logits = fl_rows_from(p->logits, row, col), bias = fl_rows_from(p->bias, 0, col);
    const float cap = p->options.softcap, scale = p->options.logit_scale / (cap > 0 ? cap : 1);
    vec largest = splat(-INFINITY);
    FOR_LANES (i, n, 0, cols) {
        vec score = stream_in(logits, i, n);
        if (bias.data) score += load(bias, i, n);
        score *= scale;
        if (cap > 0) score = cap * hyperbolic_tangent(score);
        z[i / LANES] = score = first_lanes(score, n, -INFINITY);
        largest = larger(score, largest);
    }
    return largest_lane(largest);
}

static void ignore_row(const fl_loss_problem *p, int64_t row) {
    if (p->loss) fl_store_row(p, row, 0, (fl_row_stats){0}, -1);
    if (p->dlogits.data)
        memset(fl_rows_from(p->dlogits, row, 0).data, 0, p->cols * fl_float_bytes(p->dlogits.dtype));
}

#endif
