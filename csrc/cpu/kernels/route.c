/* A router's choice, and the gradient of its logits. A thread takes a range of tokens. */
#include "cpu/kernels/kernels.h"
#include "cpu/kernels/rows.h"

/* With libm's exp, since a sum of tiny scores may be divided by. */
static void find_scores(const fl_route_problem *p, int64_t token, float *scores) {
    const fl_rows logits = fl_rows_from(p->logits, token, 0), out = {scores, 0, FL_FLOAT32};
    FOR_LANES (i, n, 0, p->experts) store(out, i, n, rounded(load(logits, i, n), p->rounding));
    if (p->is_sigmoid) {
        for (int e = 0; e < p->experts; e++) scores[e] = 1 / (1 + expf(-scores[e]));
        return;
    }
    float largest = -INFINITY;
    double sum = 0;
    for (int e = 0; e < p->experts; e++) largest = fmaxf(largest, scores[e]);
    for (int e = 0; e < p->experts; e++) sum += scores[e] = expf(scores[e] - largest);
    for (int e = 0; e < p->experts; e++) scores[e] /= (float)sum;
}

/* The best of those that are not out, which then is. */
static int take_best(const float *values, bool *is_out, int count) {
    int best = -1;
    for (int i = 0; i < count; i++)
        if (!is_out[i] && (best < 0 || (!isnan(values[best]) && !(values[i] <= values[best])))) best = i;
    is_out[best] = true;
    return best;
}

static void rule_out_groups(const fl_route_problem *p, const float *ranks, bool *is_out) {
    const int size = p->experts / p->groups;
    float merits[FL_MAX_GROUPS] = {0};
    bool is_kept[FL_MAX_GROUPS] = {0};
    for (int g = 0, first = 0; g < p->groups; g++, first += size)
        for (int i = 0; i < p->group_best; i++)
            merits[g] += ranks[first + take_best(ranks + first, is_out + first, size)];
    for (int i = 0; i < p->kept_groups; i++) take_best(merits, is_kept, p->groups);
    for (int e = 0; e < p->experts; e++) is_out[e] = !is_kept[e / size];
}

static float divisor_of(const fl_route_problem *p, const float *scores, const int32_t *indices) {
    float sum = 0;
    for (int k = 0; k < p->top_k; k++) sum += scores[indices[k]];
    return p->normalises ? sum + p->eps : 1;
}

static void choose_experts(const fl_route_problem *p, int64_t token, const float *scores) {
    float ranks[FL_MAX_EXPERTS];
    bool is_out[FL_MAX_EXPERTS] = {0};
    const fl_rows in = {(void *)scores, 0, FL_FLOAT32}, out = {ranks, 0, FL_FLOAT32};
    FOR_LANES (i, n, 0, p->experts)
        store(out, i, n, p->choice_bias.data ? load(in, i, n) + load(p->choice_bias, i, n) : load(in, i, n));
    if (p->groups > 1) rule_out_groups(p, ranks, is_out);

    int32_t *indices = p->indices + token * p->top_k;
    for (int k = 0; k < p->top_k; k++) indices[k] = take_best(ranks, is_out, p->experts);
    const float divisor = divisor_of(p, scores, indices);
    for (int k = 0; k < p->top_k; k++)
        p->weights[token * p->top_k + k] = scores[indices[k]] / divisor * p->scale;
}

/* With u = dscore * score, a sigmoid's gradient is u (1 - score), and a softmax's u - score * sum(u). */
static void differentiate(const fl_route_problem *p, int64_t token, const float *scores) {
    const int32_t *indices = p->indices + token * p->top_k;
    const float *dweights = p->dweights + token * p->top_k;
    const float divisor = divisor_of(p, scores, indices);
    float mean = 0, total = 0, u[FL_MAX_EXPERTS] = {0};
    for (int k = 0; p->normalises && k < p->top_k; k++) mean += dweights[k] * (scores[indices[k]] / divisor);
    for (int k = 0; k < p->top_k; k++)
        total += u[indices[k]] = p->scale * (dweights[k] - mean) * (scores[indices[k]] / divisor);

    const fl_rows dlogits = fl_rows_from(p->dlogits, token, 0);
    FOR_LANES (i, n, 0, p->experts) {
        const vec own = load((fl_rows){u, 0, FL_FLOAT32}, i, n);
        const vec score = load((fl_rows){(void *)scores, 0, FL_FLOAT32}, i, n);
        store(dlogits, i, n, p->is_sigmoid ? own * (1 - score) : own - score * total);
    }
}

static void route_tokens(const void *job, int64_t begin, int64_t end) {
    const fl_route_problem *p = job;
    float scores[FL_MAX_EXPERTS];
    for (int64_t token = begin; token < end; token++) {
        find_scores(p, token, scores);
        (p->dweights ? differentiate : choose_experts)(p, token, scores);
    }
}

fl_status PER_ISA(route)(const fl_call *call, const fl_route_problem *p) {
    fl_parallel_ranges(call, p->tokens, 8 * p->experts * p->top_k, route_tokens, p);
    return FL_OK;
}
