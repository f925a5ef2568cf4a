/* Cross-entropy and its gradient; fusedlm/loss.h gives the formula. A thread takes whole rows and reads each
 * twice: once for a running logsumexp, and once more, from cache, for the gradient, which may overwrite the
 * logits. An ignored row is not read at all; its loss, statistics and gradient are zero. */
#include "cpu/kernels/kernels.h"
#include "cpu/kernels/scores.h"

/* Sums over a row, in which e = exp(z - largest). */
typedef struct {
    float largest, label_score;
    int64_t argmax;
    double exps, moment;    /* of e, and of e (z - largest) */
    double weights, scores; /* of the class weights, and of z times them */
} tally;

FL_INLINE vec class_weights(const fl_loss_problem *p, int64_t col, int n) {
    if (!p->class_weight.data) return splat(1);
    return load((fl_rows){p->class_weight.data, 0, FL_FLOAT32}, col, n);
}

/* The log of a probability, finite where the probability is zero, so that their product is too. */
FL_INLINE vec finite_log(vec log_p) { return larger(splat(EXP_FLOOR), log_p); }

static void raise_largest(tally *t, float largest) {
    const double gap = (double)t->largest - largest, factor = exp(gap);
    t->moment = factor > 0 ? factor * (t->moment + gap * t->exps) : 0;
    t->exps *= factor;
    t->largest = largest;
}

static void add_span(const fl_loss_problem *p, tally *t, int64_t col, int64_t cols, const vec *z) {
    const vec shift = softmax_shift(splat(t->largest));
    vec exps = {0}, moment = {0}, weights = {0}, scores = {0};
    FOR_LANES (i, n, 0, cols) {
        const vec offset = z[i / LANES] - shift, e = exponential(offset);
        exps += e;
        if (p->entropy) moment += e * finite_log(offset);
    }
    t->exps += sum_of_lanes(exps), t->moment += sum_of_lanes(moment);
    if (p->options.label_smoothing == 0) return;

    FOR_LANES (i, n, 0, cols) {
        const vec weight = first_lanes(class_weights(p, col + i, n), n, 0);
        weights += weight;
        scores += weight * first_lanes(z[i / LANES], n, 0);
    }
    t->weights += sum_of_lanes(weights), t->scores += sum_of_lanes(scores);
}

static tally tally_row(const fl_loss_problem *p, int64_t row, int64_t label) {
    tally t = {.largest = -INFINITY};
    for (int64_t col = 0; col < p->cols; col += SPAN) {
        const int64_t cols = fl_min(SPAN, p->cols - col);
        vec z[SPAN / LANES];
        const float *score = (const float *)z, largest = load_scores(p, row, col, cols, z);
        if (largest > t.largest) {
            raise_largest(&t, largest);
            for (int64_t i = cols - 1; p->argmax && i >= 0; i--)
                if (score[i] == largest) t.argmax = col + i;
        }
        add_span(p, &t, col, cols, z);
        if (label >= col && label < col + cols) t.label_score = score[label - col];
    }
    return t;
}

static void row_loss(const fl_loss_problem *p, int64_t row, int64_t label) {
    const double smoothing = p->options.label_smoothing, z_loss = p->options.z_loss;
    const tally t = tally_row(p, row, label);
    const double log_sum = log(t.exps), logsumexp = t.largest + log_sum;
    const double surprise = (double)t.largest - t.label_score + log_sum;
    const double of_label = (1 - smoothing) * fl_class_weight(p, label);

    /* Terms that are switched off are left out, since they may be infinite. */
    double loss = of_label * surprise;
    if (smoothing > 0) loss += smoothing * (logsumexp * t.weights - t.scores) / p->vocab;
    if (z_loss > 0) loss += z_loss * logsumexp * logsumexp;
    if (p->options.token_scaling) loss *= exp(-surprise);
    const fl_row_stats stats = {
        .largest = t.largest,
        .log_sum = (float)log_sum,
        .log_prob = (float)-surprise,
        .entropy = p->entropy ? (float)(log_sum - t.moment / t.exps) : 0,
        .mass = (float)(of_label + smoothing * t.weights / p->vocab),
        .factor = 1,
    };
    fl_store_row(p, row, (float)loss, stats, t.argmax);
}

/* `plain` is a constant, and true only without the entropy and class weights. */
FL_INLINE void row_gradient(const fl_loss_problem *p, int64_t row, int64_t label, bool plain) {
    const fl_row_stats stats = p->stats[row];
    const fl_slope slope = fl_slope_of(p, row, label, stats);
    const float cap = p->options.softcap, inverse_sum = (float)exp(-stats.log_sum);

    for (int64_t col = 0; col < p->cols; col += SPAN) {
        const int64_t cols = fl_min(SPAN, p->cols - col), label_col = label - p->first_col - col;
        const fl_rows dlogits = fl_rows_from(p->dlogits, row, col);
        vec z[SPAN / LANES];
        load_scores(p, row, col, cols, z);
        FOR_LANES (i, n, 0, cols) {
            const vec offset = z[i / LANES] - stats.largest;
            vec factor = splat(slope.of_softmax);
            if (!plain && p->dentropy) factor += slope.of_log * (finite_log(offset) - stats.log_sum);
            vec dz = exponential(offset) * (inverse_sum * factor) -
                     slope.of_all * (plain ? splat(1) : class_weights(p, p->first_col + col + i, n));
            if (label_col >= i && label_col < i + LANES)
                dz = choose(lane_numbers() == (int)(label_col - i), dz - slope.of_target, dz);
            if (cap > 0) dz *= softcap_slope(z[i / LANES], cap);
            stream_out(dlogits, i, n, dz);
        }
    }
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
    if (!p->dlogits.data) return;
    if (p->dentropy || p->class_weight.data)
        row_gradient(p, row, label, false);
    else
        row_gradient(p, row, label, true);
}

/* Rows are handed out one by one, because ignored ones come in runs and cost almost nothing. */
fl_status PER_ISA(loss)(const fl_call *call, const fl_loss_problem *p) {
    fl_parallel_tasks(call, fl_worker_count(call, p->rows, (double)p->rows * p->cols), p->rows, loss_task, p);
    return FL_OK;
}

fl_status PER_ISA(loss_total)(const fl_call *call, const fl_loss_total_problem *p) {
    (void)call;
    double total = p->gradient && !p->values;
    for (int64_t i = 0; i < p->count; i++) total += p->values[i];
    total *= p->scale;
    int64_t live = 0;
    for (int64_t row = 0; row < p->rows; row++)
        live += fl_index_at(p->target, row) != p->options.ignore_index;
    if (p->options.reduction == FL_REDUCE_MEAN) total = live ? total / live : NAN;
    *p->total = p->gradient && !live ? 0 : (float)total;
    return FL_OK;
}
