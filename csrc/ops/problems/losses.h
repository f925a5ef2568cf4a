/* Losses over rows of logits. */
#ifndef FUSEDLM_PROBLEMS_LOSSES_H
#define FUSEDLM_PROBLEMS_LOSSES_H

#include "ops/views.h"

/* Columns [first_col, first_col + cols) of some rows of logits.
 * With `loss` (whole rows only), fills it, `stats`, and `entropy` and `argmax` if given; without, reads
 * `stats`. With `dlogits`, which may be `logits` itself, then writes grad_scale times the gradient of
 * upstream[row] * loss + dentropy[row] * entropy, where NULL stands for one and for zero. */
typedef struct {
    int64_t rows, cols, first_col, vocab;
    fl_rows logits, bias, dlogits;
    fl_rows class_weight; /* float32, of the whole vocabulary */
    fl_indices target;
    fl_loss_options options;
    float *loss, *entropy;
    void *argmax; /* as wide as target */
    fl_row_stats *stats;
    const float *upstream, *dentropy;
    int64_t upstream_stride;
    const float *gate; /* optional: if it holds zero, so does the whole gradient */
    float grad_scale;
} fl_loss_problem;

/* The problem of some of the rows. */
FL_INLINE fl_loss_problem fl_loss_of_rows(fl_loss_problem p, int64_t first, int64_t rows) {
    const int64_t index_bytes = first * (p.target.wide ? 8 : 4);
    p.rows = rows;
    p.logits = fl_rows_from(p.logits, first, 0), p.dlogits = fl_rows_from(p.dlogits, first, 0);
    p.target.data = (const char *)p.target.data + index_bytes;
    p.stats += first;
    if (p.loss) p.loss += first;
    if (p.entropy) p.entropy += first;
    if (p.argmax) p.argmax = (char *)p.argmax + index_bytes;
    if (p.upstream) p.upstream += first * p.upstream_stride;
    if (p.dentropy) p.dentropy += first;
    return p;
}

/* The same for the divergence between two heads' logits, which have one dtype. `student` says what is read
 * and written, with `comparisons` in the role of `stats`. Its dlogits may be narrower than float32 logits. Of
 * `teacher`, only the logits, the bias, the columns, the scale and the softcap count. */
typedef struct {
    fl_loss_problem student, teacher;
    float beta;
    fl_comparison *comparisons;
} fl_divergence_problem;

/* *total = scale * sum(values), divided under FL_REDUCE_MEAN by the number of live labels. A `gradient` is
 * zero instead, whatever the values, if no label is live or one is outside the vocabulary; and without values
 * its sum is one. */
typedef struct {
    const float *values;
    int64_t count, rows, vocab;
    fl_indices target;
    fl_loss_options options;
    float scale;
    bool gradient;
    float *total;
} fl_loss_total_problem;

#endif
