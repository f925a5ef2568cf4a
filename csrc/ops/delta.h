/* For the kernels of the convolution and the delta rule: where sequences and documents lie, and the gates. */
#ifndef FUSEDLM_DELTA_H
#define FUSEDLM_DELTA_H

#include <math.h>

#include "ops/backend.h"

#define FL_L2_EPS 1e-6f

/* The heads that a GPU's rule multiplies on tensor cores, in 16 bits. It takes others token by token. */
#define FL_CHUNKED_KEY_DIM 128 /* at most */
#define FL_CHUNKED_DIM_MULTIPLE 8

FL_INLINE bool fl_heads_suit_chunks(int64_t key_dim, int64_t value_dim) {
    return key_dim <= FL_CHUNKED_KEY_DIM && key_dim % FL_CHUNKED_DIM_MULTIPLE == 0 &&
           value_dim % FL_CHUNKED_DIM_MULTIPLE == 0;
}

FL_INLINE bool fl_suits_chunks(fl_dtype dtype, int key_dim, int value_dim) {
    return dtype != FL_FLOAT32 && fl_heads_suit_chunks(key_dim, value_dim);
}

/* With such heads, what to give fl_delta_problem.saved for each token and value head. Full chunks take 85% of
 * it, and the rest is for those that sequences leave partly empty. */
#define FL_DELTA_SAVED_BYTES 512

/* Tokens [first, end) of a batch entry. It may be empty. */
typedef struct {
    int batch, first, end;
} fl_span;

FL_INLINE fl_span fl_sequence_span(const fl_sequences *s, int index) {
    if (!s->cu_seqlens.data) return (fl_span){index, 0, s->seq};
    return (fl_span){0, (int)fl_index_at(s->cu_seqlens, index), (int)fl_index_at(s->cu_seqlens, index + 1)};
}

FL_INLINE bool fl_restarts_at(const fl_sequences *s, int batch, int token) {
    return s->restarts && s->restarts[(int64_t)batch * s->seq + token];
}

/* The rest of the document in which a span that is not empty begins. */
FL_INLINE fl_span fl_first_document(const fl_sequences *s, fl_span span) {
    int end = s->restarts ? span.first + 1 : span.end;
    while (end < span.end && !fl_restarts_at(s, span.batch, end)) end++;
    span.end = end;
    return span;
}

/* A gate, and its derivative by its argument. */
typedef struct {
    float value, slope;
} fl_gate;

/* -rate softplus(x), where the rate is exp(a_log). So the value is also the derivative by a_log. */
FL_INLINE fl_gate fl_decay_gate(float x, float rate) {
    const float e = expf(-fabsf(x));
    return (fl_gate){-rate * ((x > 0 ? x : 0) + log1pf(e)), -rate * (x > 0 ? 1 : e) / (1 + e)};
}

/* limit sigmoid(x), or x itself for a limit of zero. */
FL_INLINE fl_gate fl_beta_gate(float x, float limit) {
    if (limit == 0) return (fl_gate){x, 1};
    const float e = expf(-fabsf(x)), upper = 1 / (1 + e), lower = e * upper;
    return (fl_gate){limit * (x < 0 ? lower : upper), limit * lower * upper};
}

#endif
