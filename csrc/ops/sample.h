/* The meaning of sampling, for every back end: how a raw logit becomes a score, how scores are ordered, and
 * what a sampled token does to the state. */
#ifndef FUSEDLM_SAMPLE_H
#define FUSEDLM_SAMPLE_H

#include <math.h>
#include <string.h>

#include "ops/backend.h"

/* A rank is an integer that orders tokens by score, and then by index. NaN ranks highest, as it does in
 * torch. Every filter keeps the ranks from some least one on, which is found a digit at a time. The first
 * FL_SCORE_DIGITS hold the score and nothing of the index. */
typedef uint64_t fl_rank;

#define FL_DIGIT_BITS 11
#define FL_RANK_DIGITS 5
#define FL_SCORE_DIGITS 3
#define FL_INDEX_BITS (FL_RANK_DIGITS * FL_DIGIT_BITS - 32)
#define FL_MAX_VOCAB (1 << (FL_RANK_DIGITS - FL_SCORE_DIGITS) * FL_DIGIT_BITS)

FL_INLINE fl_rank fl_rank_of(float score, int index) {
    uint32_t bits;
    score += 0.0f; /* -0 equals 0 */
    memcpy(&bits, &score, sizeof bits);
    bits = score != score ? UINT32_MAX : bits ^ ((uint32_t)((int32_t)bits >> 31) | 0x80000000);
    return (fl_rank)bits << FL_INDEX_BITS | index;
}

FL_INLINE float fl_score_in(fl_rank rank) {
    uint32_t bits = (uint32_t)(rank >> FL_INDEX_BITS);
    bits ^= bits >> 31 ? 0x80000000 : UINT32_MAX;
    float score;
    memcpy(&score, &bits, sizeof score);
    return score;
}

/* The rank of a score in the final contest, where the first of equals wins. */
FL_INLINE fl_rank fl_bid(float score, int token) { return fl_rank_of(score, FL_MAX_VOCAB - 1 - token); }

/* Tokens that rank below this are less likely than `share` times the likeliest. */
FL_INLINE fl_rank fl_rank_of_share(fl_rank best, float share) {
    return fl_rank_of(fl_score_in(best) + logf(share), 0);
}

FL_INLINE float fl_logit_of(const fl_sample_options *options, float raw) {
    const float logit = raw * options->logit_scale;
    return options->softcap > 0 ? options->softcap * tanhf(logit / options->softcap) : logit;
}

/* Before the temperature. */
FL_INLINE float fl_penalised(const fl_sample_options *options, float logit, unsigned mark, int64_t count) {
    if ((mark & FL_MARK_BANNED) || ((mark & FL_MARK_STOP) && count < options->min_tokens)) return -INFINITY;
    if (!(mark & FL_MARK_SEEN)) return logit;
    return logit < 0 ? logit * options->repetition_penalty : logit / options->repetition_penalty;
}

FL_INLINE void fl_commit_token(const fl_sample_problem *p, int64_t row, fl_rank winner) {
    const int64_t token = fl_min(FL_MAX_VOCAB - 1 - (int64_t)(winner % FL_MAX_VOCAB), p->vocab - 1);
    uint8_t *mark = p->marks + row * p->vocab + token;
    p->tokens[row] = p->statuses[row] == FL_ROW_RUNNING ? token : p->options.pad_token;
    if (p->statuses[row] == FL_ROW_RUNNING && (*mark & FL_MARK_STOP)) p->statuses[row] = FL_ROW_FINISHED;
    if (p->noise && !isfinite(fl_score_in(winner))) p->statuses[row] = FL_ROW_INVALID;
    if (p->tokens[row] >= 0 && p->tokens[row] < p->vocab)
        p->marks[row * p->vocab + p->tokens[row]] |= FL_MARK_SEEN;
    p->counts[row] = fl_min(p->counts[row], INT64_MAX - 1) + 1;
}

/* The output function of SplitMix64. */
FL_INLINE uint64_t fl_mix(uint64_t x) {
    x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9u, x = (x ^ x >> 27) * 0x94d049bb133111ebu;
    return x ^ x >> 31;
}

FL_INLINE uint64_t fl_noise_stream(const fl_noise_problem *p, int64_t row) {
    return fl_mix((uint64_t)p->keys[row] + (uint64_t)p->offset);
}

/* Positive and finite. An unlikely token wins only on noise near zero, so that is where the bits go. */
FL_INLINE float fl_noise_of(uint64_t stream, int64_t token) {
    const int64_t bits = (int64_t)(fl_mix(stream + (token + 1) * 0x9e3779b97f4a7c15u) >> 1 | 1);
    return -log1pf(-fminf((float)bits * 0x1p-63f, 1 - 0x1p-24f));
}

/* Fills all of the problem but its raw logits. */
fl_status fl_check_sampler(const fl_call *call, const fl_sampler *from, int64_t rows, int64_t vocab,
                           fl_sample_problem *p);

/* The member `sampler`, for tables of parameters. */
#define FL_SAMPLER                                                                                           \
    FL_IN_AT(sampler.options, logit_scale), FL_IN_AT(sampler.options, softcap),                              \
        FL_IN_AT(sampler.options, repetition_penalty), FL_IN_AT(sampler.options, min_tokens),                \
        FL_IN_AT(sampler.options, temperature), FL_IN_AT(sampler.options, top_k),                            \
        FL_IN_AT(sampler.options, top_p), FL_IN_AT(sampler.options, min_p),                                  \
        FL_IN_AT(sampler.options, pad_token), FL_IN_AT(sampler, noise),                                      \
        FL_NAMED(marks, sampler.marks, FL_READ | FL_WRITTEN),                                                \
        FL_NAMED(state, sampler.state, FL_READ | FL_WRITTEN), FL_OUT_AT(sampler, logits),                    \
        FL_OUT_AT(sampler, scores)

#endif
