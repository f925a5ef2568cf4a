/* The passes of a mixture of experts that read its routing weights. */
#include "cpu/kernels/kernels.h"
#include "cpu/kernels/rows.h"

/* Rows are summed in bands, and then the bands, which keeps the rounding error of a tall sum small. */
#define BAND_ROWS 64

FL_INLINE fl_rows place_of(const fl_plan *plan, fl_rows by_slot, int64_t pair) {
    return fl_rows_from(by_slot, pair / plan->top_k, pair % plan->top_k);
}

FL_INLINE float weight_of_pair(const fl_plan *plan, fl_rows weights, int64_t pair) {
    return weights.data ? load(place_of(plan, weights, pair), 0, 1)[0] : 1;
}

static void add_row(vec *sum, fl_rows row, int64_t cols, float weight) {
    FOR_LANES (i, n, 0, cols) sum[i / LANES] += weight * stream_in(row, i, n);
}

/* ---- combine ---- */

static void combine_span(const fl_combine_problem *p, int64_t token, int64_t col, int64_t cols) {
    vec sum[SPAN / LANES];
    FOR_LANES (i, n, 0, cols) sum[i / LANES] = splat(0);
    for (int64_t pair = token * p->plan.top_k; pair < (token + 1) * p->plan.top_k; pair++) {
        const int row = p->plan.rows[pair];
        if (row >= 0)
            add_row(sum, fl_rows_from(p->x, row, col), cols, weight_of_pair(&p->plan, p->weights, pair));
    }
    if (p->shared.data)
        add_row(sum, fl_rows_from(p->shared, token, col), cols,
                p->shared_weights ? p->shared_weights[token] : 1);
    if (p->addend.data) add_row(sum, fl_rows_from(p->addend, token, col), cols, 1);
    const fl_rows y = fl_rows_from(p->y, token, col);
    FOR_LANES (i, n, 0, cols) stream_out(y, i, n, sum[i / LANES]);
}

static void combine_tokens(const void *job, int64_t begin, int64_t end) {
    const fl_combine_problem *p = job;
    for (int64_t token = begin; token < end; token++)
        for (int64_t col = 0; col < p->cols; col += SPAN)
            combine_span(p, token, col, fl_min(SPAN, p->cols - col));
}

fl_status PER_ISA(combine)(const fl_call *call, const fl_combine_problem *p) {
    fl_parallel_ranges(call, p->plan.tokens, p->cols * (p->plan.top_k + 1), combine_tokens, p);
    return FL_OK;
}

/* ---- weigh ---- */

static float dot(fl_rows a, fl_rows b, int64_t cols) {
    vec sum = {0};
    FOR_LANES (i, n, 0, cols) sum += load(a, i, n) * load(b, i, n);
    return sum_of_lanes(sum);
}

static void scale_row(fl_rows in, fl_rows out, int64_t cols, float weight) {
    FOR_LANES (i, n, 0, out.data ? cols : 0) store(out, i, n, weight * load(in, i, n));
}

static float weight_gradient(const fl_weigh_problem *p, int64_t pair, int64_t row) {
    const float own = dot(fl_rows_from(p->dy, row, 0), fl_rows_from(p->x, row, 0), p->cols);
    if (!p->bias.data) return own;
    const fl_rows bias = fl_rows_from(p->bias, fl_index_at(p->plan.indices, pair), 0);
    return own + dot(fl_rows_from(p->dout, pair / p->plan.top_k, 0), bias, p->bias_cols);
}

static void weigh_pairs(const void *job, int64_t begin, int64_t end) {
    const fl_weigh_problem *p = job;
    for (int64_t pair = begin; pair < end; pair++) {
        const int64_t row = p->plan.rows ? p->plan.rows[pair] : pair;
        if (p->dweights.data)
            store(place_of(&p->plan, p->dweights, pair), 0, 1,
                  splat(row < 0 ? 0 : weight_gradient(p, pair, row)));
        if (row < 0) continue;
        const float weight = weight_of_pair(&p->plan, p->weights, pair);
        scale_row(fl_rows_from(p->x, row, 0), fl_rows_from(p->weighted_x, row, 0), p->cols, weight);
        scale_row(fl_rows_from(p->dy, row, 0), fl_rows_from(p->weighted_dy, row, 0), p->cols, weight);
    }
}

fl_status PER_ISA(weigh)(const fl_call *call, const fl_weigh_problem *p) {
    fl_parallel_ranges(call, fl_pair_count(&p->plan), 2 * p->cols, weigh_pairs, p);
    return FL_OK;
}

/* ---- grouped_sum ---- */

static void sum_span(const fl_grouped_sum_problem *p, int64_t expert, int64_t col, int64_t cols) {
    const fl_plan *plan = &p->plan;
    const int end = plan->offsets[expert + 1];
    vec total[SPAN / LANES] = {0};
    for (int band = plan->offsets[expert]; band < end; band += BAND_ROWS) {
        vec sum[SPAN / LANES] = {0};
        for (int row = band; row < fl_min(end, band + BAND_ROWS); row++)
            add_row(sum, fl_rows_from(p->x.matrix, fl_source_row(plan, p->x, row), col), cols,
                    weight_of_pair(plan, p->weights, plan->pairs[row]));
        FOR_LANES (i, n, 0, cols) total[i / LANES] += sum[i / LANES];
    }
    const fl_rows out = fl_rows_from(p->out, expert, col);
    FOR_LANES (i, n, 0, cols) store(out, i, n, total[i / LANES]);
}

static void sum_expert(const void *job, int64_t expert, int worker) {
    (void)worker;
    const fl_grouped_sum_problem *p = job;
    for (int64_t col = 0; col < p->cols; col += SPAN) sum_span(p, expert, col, fl_min(SPAN, p->cols - col));
}

fl_status PER_ISA(grouped_sum)(const fl_call *call, const fl_grouped_sum_problem *p) {
    FL_TRY(fl_reserve(call, 0, NULL, NULL));
    const int workers = fl_worker_count(call, p->plan.experts, (double)fl_pair_count(&p->plan) * p->cols);
    fl_parallel_tasks(call, workers, p->plan.experts, sum_expert, p);
    return FL_OK;
}
