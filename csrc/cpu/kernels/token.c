/* The two ends of a decode step: a token's embedding, and sampling. A task samples for one row. */
#include "cpu/kernels/kernels.h"
#include "cpu/kernels/rows.h"
#include "ops/sample.h"

#define BINS (1 << FL_DIGIT_BITS)

fl_status PER_ISA(embed)(const fl_call *call, const fl_embed_problem *p) {
    (void)call;
    for (int64_t row = 0; row < p->rows; row++) {
        const fl_rows from = fl_rows_from(p->table, fl_max(0, fl_min(p->tokens[row], p->vocab - 1)), 0);
        FOR_LANES (i, n, 0, p->width) {
            vec y = load(from, i, n) * p->scale;
            if (p->positions.data)
                y += load(fl_token_heads(p->positions, row, fl_current_step(p->clock)), i, n);
            store(fl_rows_from(p->y, row, 0), i, n, y);
        }
    }
    return FL_OK;
}

static void draw_rows(const void *job, int64_t begin, int64_t end) {
    const fl_noise_problem *p = job;
    for (int64_t row = begin; row < end; row++) {
        const uint64_t stream = fl_noise_stream(p, row);
        for (int64_t token = 0; token < p->vocab; token++)
            p->noise[row * p->vocab + token] = fl_noise_of(stream, token);
    }
}

fl_status PER_ISA(draw_noise)(const fl_call *call, const fl_noise_problem *p) {
    fl_parallel_ranges(call, p->rows, 16 * p->vocab, draw_rows, p);
    return FL_OK;
}

/* Each worker has `vocab` of each. */
typedef struct {
    const fl_sample_problem *p;
    float *scores, *weights;
    fl_rank *ranks;
} sample_job;

/* Going down the ranks, the first `digits` digits of the one at which their weights reach `target`; 0 if they
 * never do. Without weights, each counts one. */
static fl_rank select_rank(const fl_rank *ranks, const float *weights, int64_t count, int digits,
                           double target) {
    fl_rank found = 0;
    for (int shift = (FL_RANK_DIGITS - 1) * FL_DIGIT_BITS; digits > 0; digits--, shift -= FL_DIGIT_BITS) {
        double bins[BINS] = {0};
        for (int64_t i = 0; i < count; i++)
            if ((ranks[i] ^ found) >> shift < BINS)
                bins[(ranks[i] >> shift) % BINS] += weights ? weights[i] : 1;
        int digit = BINS - 1;
        while (digit > 0 && (bins[digit] < target || bins[digit] == 0)) target -= bins[digit--];
        found |= (fl_rank)digit << shift;
    }
    return found;
}

/* The least rank that passes every filter. */
static fl_rank least_rank(const fl_sample_problem *p, const float *scores, fl_rank *ranks, float *weights) {
    const fl_sample_options *options = &p->options;
    fl_rank best = 0, least = 0;
    for (int token = 0; token < p->vocab; token++) {
        ranks[token] = fl_rank_of(scores[token], token);
        if (ranks[token] > best) best = ranks[token];
    }
    if (options->top_k) least = select_rank(ranks, NULL, p->vocab, FL_SCORE_DIGITS, (double)options->top_k);
    if (options->top_p < 1) {
        int64_t count = 0;
        double total = 0;
        for (int token = 0; token < p->vocab; token++)
            if (ranks[token] >= least) {
                total += weights[count] = expf(scores[token] - fl_score_in(best));
                ranks[count++] = ranks[token];
            }
        least = fl_max(least, select_rank(ranks, weights, count, FL_RANK_DIGITS, options->top_p * total));
    }
    return options->min_p > 0 ? (fl_rank)fl_max(least, fl_rank_of_share(best, options->min_p)) : least;
}

static void sample_row(const void *data, int64_t row, int worker) {
    const sample_job *job = data;
    const fl_sample_problem *p = job->p;
    const int64_t first = row * p->vocab, own = worker * p->vocab;
    float *scores = p->scores ? p->scores + first : job->scores + own;

    const fl_rows raw_logits = fl_rows_from(p->raw_logits, row, 0);
    FOR_LANES (i, n, 0, p->vocab) store((fl_rows){scores, 0, FL_FLOAT32}, i, n, load(raw_logits, i, n));
    for (int token = 0; token < p->vocab; token++) {
        const float logit = fl_logit_of(&p->options, scores[token]);
        if (p->logits) p->logits[first + token] = logit;
        scores[token] = fl_penalised(&p->options, logit, p->marks[first + token], p->counts[row]) *
                        p->inverse_temperature;
    }

    const fl_rank least = job->ranks ? least_rank(p, scores, job->ranks + own, job->weights + own) : 0;
    fl_rank winner = 0;
    for (int token = 0; token < p->vocab; token++) {
        if (fl_rank_of(scores[token], token) < least)
            scores[token] = -INFINITY;
        else
            winner =
                fl_max(winner, fl_bid(scores[token] - (p->noise ? logf(p->noise[first + token]) : 0), token));
    }
    fl_commit_token(p, row, winner);
}

fl_status PER_ISA(sample)(const fl_call *call, const fl_sample_problem *p) {
    const int workers = fl_worker_count(call, p->rows, 4.0 * p->rows * p->vocab);
    const bool filters = p->options.top_k || p->options.top_p < 1 || p->options.min_p > 0;
    const size_t count = workers * p->vocab;
    const size_t bytes[] = {count * sizeof(float), filters * count * sizeof(float),
                            filters * count * sizeof(fl_rank)};
    void *pieces[3];
    FL_TRY(fl_reserve(call, 3, bytes, pieces));
    fl_parallel_tasks(call, workers, p->rows, sample_row, &(sample_job){p, pieces[0], pieces[1], pieces[2]});
    return FL_OK;
}
