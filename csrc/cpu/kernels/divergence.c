/* The divergence of two rows of logits; ops/divergence_row.h has the terms. A thread takes whole rows and
 * reads each three times, the last two from cache: for both logsumexps, for the sums of the terms, and for
 * the gradient, which may overwrite the student's logits. An ignored row is not read at all. */
#include "cpu/kernels/kernels.h"
#include "cpu/kernels/scores.h"
#include "ops/divergence_row.h"

FL_INLINE vec finite_score(vec z) { return larger(splat(FL_LEAST_SCORE), z); }

/* The sum of exp(z - *largest) over a row. */
static double sum_of_exps(const fl_loss_problem *p, int64_t row, float *largest) {
    double sum = 0;
    *largest = FL_LEAST_SCORE;
    for (int64_t col = 0; col < p->cols; col += SPAN) {
        const int64_t cols = fl_min(SPAN, p->cols - col);
        vec z[SPAN / LANES], exps = {0};
        const float shift = fmaxf(*largest, load_scores(p, row, col, cols, z));
        FOR_LANES (i, n, 0, cols) exps += exponential(z[i / LANES] - shift);
        sum = sum * exp((double)*largest - shift) + sum_of_lanes(exps);
        *largest = shift;
    }
    return sum;
}

static fl_comparison compare(const fl_divergence_problem *p, int64_t row) {
    fl_comparison c = {0};
    const double student = sum_of_exps(&p->student, row, &c.largest[0]);
    const double teacher = sum_of_exps(&p->teacher, row, &c.largest[1]);
    c.log_sum[0] = (float)log(student), c.log_sum[1] = (float)log(teacher);
    c.log_ratio = (float)log(student / teacher);
    return c;
}

typedef struct {
    vec q, log_q, pull, rest;
} terms;

/* The smaller probability and the mixture are taken over the larger, so that neither underflows. */
FL_INLINE terms terms_of(const fl_comparison *c, float beta, vec student, vec teacher,
                         fl_divergence_kind kind) {
    student = finite_score(student), teacher = finite_score(teacher);
    const vec log_q = student - c->largest[0] - c->log_sum[0],
              log_p = teacher - c->largest[1] - c->log_sum[1];
    const vec r = student - teacher - (c->largest[0] - c->largest[1]) - c->log_ratio;
    const vec top = exponential(larger(log_q, log_p)), zero = splat(0);

    vec power;
    const vec fraction = split_exponential(larger(splat(EXP_FLOOR), -magnitude(r)), &power);
    const vec ratio = if_below(-magnitude(r), EXP_FLOOR, zero, power * fraction + power);
    const vec ratio_less_one = power * fraction + (power - 1);
    /* As in `exponential`, a product that could be subnormal is zero. */
    const vec bottom = top * if_below(larger(-log_q, -log_p), -EXP_FLOOR, ratio, zero);
    const vec q = if_below(r, 0, bottom, top), p = if_below(r, 0, top, bottom);

    const vec excess = if_below(r, 0, top, -top) * ratio_less_one;
    if (kind == FL_FORWARD_KL) return (terms){q, log_q, excess, -p * r};
    if (kind == FL_REVERSE_KL) return (terms){q, log_q, q * r, -excess};
    const vec of_bottom = if_below(r, 0, splat(1 - beta), splat(beta));
    const vec of_top = if_below(r, 0, splat(beta), splat(1 - beta));
    const vec log_mixture = logarithm(of_top + of_bottom * ratio, of_bottom * ratio_less_one);
    return (terms){q, log_q, -q * (larger(zero, -r) + log_mixture), -p * (larger(zero, r) + log_mixture)};
}

FL_INLINE void row_loss(const fl_divergence_problem *p, int64_t row, fl_divergence_kind kind) {
    fl_comparison c = compare(p, row);
    double pull = 0, rest = 0, entropy = 0;
    for (int64_t col = 0; col < p->student.cols; col += SPAN) {
        const int64_t cols = fl_min(SPAN, p->student.cols - col);
        vec s[SPAN / LANES], t[SPAN / LANES], pulls = {0}, rests = {0}, moments = {0};
        load_scores(&p->student, row, col, cols, s), load_scores(&p->teacher, row, col, cols, t);
        for (int64_t i = 0; i < fl_ceil_div(cols, LANES); i++) {
            const terms x = terms_of(&c, p->beta, s[i], t[i], kind);
            pulls += x.pull, rests += x.rest, moments += x.q * x.log_q;
        }
        pull += sum_of_lanes(pulls), rest += sum_of_lanes(rests), entropy -= sum_of_lanes(moments);
    }
    c.pull = (float)pull;
    fl_store_divergence(p, row, c, (float)rest, (float)entropy);
}

FL_INLINE void row_gradient(const fl_divergence_problem *p, int64_t row, fl_divergence_kind kind) {
    const fl_comparison c = p->comparisons[row];
    const float scale = fl_gradient_scale(p, row), cap = p->student.options.softcap, beta = p->beta;
    for (int64_t col = 0; col < p->student.cols; col += SPAN) {
        const int64_t cols = fl_min(SPAN, p->student.cols - col);
        const fl_rows dlogits = fl_rows_from(p->student.dlogits, row, col);
        vec s[SPAN / LANES], t[SPAN / LANES];
        load_scores(&p->student, row, col, cols, s), load_scores(&p->teacher, row, col, cols, t);
        FOR_LANES (i, n, 0, cols) {
            const terms x = terms_of(&c, beta, s[i / LANES], t[i / LANES], kind);
            vec dz = scale * (x.pull - x.q * c.pull);
            if (cap > 0) dz *= softcap_slope(s[i / LANES], cap);
            stream_out(dlogits, i, n, dz);
        }
    }
}

FL_INLINE void live_row(const fl_divergence_problem *p, int64_t row, fl_divergence_kind kind) {
    if (p->student.loss) row_loss(p, row, kind);
    if (p->student.dlogits.data) row_gradient(p, row, kind);
}

static void divergence_task(const void *job, int64_t row, int worker) {
    (void)worker;
    const fl_divergence_problem *p = job;
    if (fl_index_at(p->student.target, row) == p->student.options.ignore_index) {
        ignore_row(&p->student, row);
        if (p->student.loss) p->comparisons[row] = (fl_comparison){0};
        return;
    }
    switch (fl_kind_of(p)) {
    case FL_FORWARD_KL: live_row(p, row, FL_FORWARD_KL); break;
    case FL_REVERSE_KL: live_row(p, row, FL_REVERSE_KL); break;
    case FL_JSD: live_row(p, row, FL_JSD); break;
    }
}

fl_status PER_ISA(divergence)(const fl_call *call, const fl_divergence_problem *p) {
    const int64_t rows = p->student.rows;
    fl_parallel_tasks(call, fl_worker_count(call, rows, 4.0 * rows * p->student.cols), rows, divergence_task,
                      p);
    return FL_OK;
}
