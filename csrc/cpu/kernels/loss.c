/* Cross-entropy and its gradient; fusedlm.h gives the formula. A thread takes whole rows and reads each
 * twice: once for a running logsumexp, and once more, from cache, for the gradient, which may overwrite the
 * logits. An ignored row is not read at all; its loss, statistics and gradient are zero. */
#include "cpu/kernels/elementary.h"
#include "cpu/kernels/kernels.h"
#include "cpu/kernels/rows.h"

/* Fills z with the scores of `cols` columns from `col`, then -inf to the end of the vector, and returns the
 * largest. Both passes share this one copy, so that they round every score alike. */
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

static void row_loss(const fl_loss_problem *p, int64_t row, int64_t label) {
    const double smoothing = p->options.label_smoothing, z_loss = p->options.z_loss;
    float largest = -INFINITY, label_score = 0;
    double exp_total = 0, score_total = 0;
    for (int64_t col = 0; col < p->cols; col += SPAN) {
        const int64_t cols = fl_min(SPAN, p->cols - col);
        vec z[SPAN / LANES], exp_sum = {0}, score_sum = {0};
        const float span_largest = load_scores(p, row, col, cols, z);
        if (span_largest > largest) {
            exp_total *= exp((double)largest - span_largest);
            largest = span_largest;
        }
        const vec shift = softmax_shift(splat(largest));
        FOR_LANES (i, n, 0, cols) {
            exp_sum += exponential(z[i / LANES] - shift);
            score_sum += first_lanes(z[i / LANES], n, 0);
        }
        exp_total += sum_of_lanes(exp_sum);
        score_total += sum_of_lanes(score_sum);
        if (label >= col && label < col + cols) label_score = ((const float *)z)[label - col];
    }

    /* Terms that are switched off are left out, since they may be infinite. */
    const double log_sum = log(exp_total), logsumexp = largest + log_sum;
    double loss = (1 - smoothing) * ((double)largest - label_score + log_sum);
    if (smoothing > 0) loss += smoothing * (logsumexp - score_total / p->vocab);
    if (z_loss > 0) loss += z_loss * logsumexp * logsumexp;
    p->loss[row] = (float)loss;
    p->stats[2 * row] = largest;
    p->stats[2 * row + 1] = (float)log_sum;
}

static void row_gradient(const fl_loss_problem *p, int64_t row, int64_t label) {
    const float smoothing = p->options.label_smoothing, cap = p->options.softcap;
    const float largest = p->stats[2 * row], log_sum = p->stats[2 * row + 1];
    const float softmax_scale =
        (float)(exp(-log_sum) * (1 + 2 * p->options.z_loss * ((double)largest + log_sum)));
    const float scale = p->grad_scale * (p->upstream ? p->upstream[row * p->upstream_stride] : 1);
    const float uniform = smoothing / p->vocab;

    for (int64_t col = 0; col < p->cols; col += SPAN) {
        const int64_t cols = fl_min(SPAN, p->cols - col), label_col = label - p->first_col - col;
        const fl_rows dlogits = fl_rows_from(p->dlogits, row, col);
        vec z[SPAN / LANES];
        load_scores(p, row, col, cols, z);
        FOR_LANES (i, n, 0, cols) {
            vec dz = exponential(z[i / LANES] - largest) * softmax_scale - uniform;
            if (label_col >= i && label_col < i + LANES)
                dz = choose(lane_numbers() == (int)(label_col - i), dz - (1 - smoothing), dz);
            if (cap > 0) dz *= softcap_slope(z[i / LANES], cap);
            stream_out(dlogits, i, n, dz * scale);
        }
    }
}

static void ignore_row(const fl_loss_problem *p, int64_t row) {
    if (p->loss) p->loss[row] = p->stats[2 * row] = p->stats[2 * row + 1] = 0;
    if (p->dlogits.data)
        memset(fl_rows_from(p->dlogits, row, 0).data, 0, p->cols * fl_float_bytes(p->dlogits.dtype));
}

static void loss_task(const void *job, int64_t row, int worker) {
    (void)worker;
    const fl_loss_problem *p = job;
    const int64_t label = fl_index_at(p->target, row);
    if (label == p->options.ignore_index) {
        ignore_row(p, row);
        return;
    }
    if (p->loss) row_loss(p, row, label);
    if (p->dlogits.data) row_gradient(p, row, label);
}

/* Rows are handed out one by one, because ignored ones come in runs and cost almost nothing. */
fl_status PER_ISA(loss)(const fl_call *call, const fl_loss_problem *p) {
    fl_parallel_tasks(call, fl_worker_count(call, p->rows, (double)p->rows * p->cols), p->rows, loss_task, p);
    return FL_OK;
}

fl_status PER_ISA(loss_total)(const fl_call *call, const fl_loss_total_problem *p) {
    (void)call;
    double total = 0;
    for (int64_t i = 0; i < p->count; i++) total += p->values[i];
    total *= p->scale;
    if (p->options.reduction == FL_REDUCE_MEAN) {
        int64_t live = 0;
        for (int64_t row = 0; row < p->rows; row++)
            live += fl_index_at(p->target, row) != p->options.ignore_index;
        total = live ? total / live : p->mean_of_none;
    }
    *p->total = (float)total;
    return FL_OK;
}
