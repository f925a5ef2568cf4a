#include "ops/sample.h"

#include <inttypes.h>

#include "ops/check.h"

static fl_status check_options(const fl_call *call, const fl_sample_options *o) {
    const struct {
        const char *name;
        float value;
    } factors[] = {{"logit_scale", o->logit_scale},
                   {"repetition_penalty", o->repetition_penalty},
                   {"temperature", o->temperature}};
    for (size_t i = 0; i < sizeof factors / sizeof *factors; i++)
        FL_REQUIRE(call, isfinite(factors[i].value) && factors[i].value > 0,
                   "%s is %g, but must be positive and finite", factors[i].name, factors[i].value);
    FL_REQUIRE(call, isfinite(o->softcap) && o->softcap >= 0,
               "softcap is %g, but must be positive and finite", o->softcap);
    FL_REQUIRE(call, o->top_k >= 0, "top_k is %" PRId64 ", but must be positive", o->top_k);
    FL_REQUIRE(call, o->top_p >= 0 && o->top_p <= 1, "top_p is %g, but must be 0 to 1", o->top_p);
    FL_REQUIRE(call, o->min_p >= 0 && o->min_p <= 1, "min_p is %g, but must be 0 to 1", o->min_p);
    return FL_OK;
}

fl_status fl_check_sampler(const fl_call *call, const fl_sampler *from, int64_t rows, int64_t vocab,
                           fl_sample_problem *p) {
    FL_REQUIRE(call, vocab > 0 && vocab <= FL_MAX_VOCAB,
               "the vocabulary has %" PRId64 " tokens, but must have 1 to %d", vocab, FL_MAX_VOCAB);
    FL_TRY(check_options(call, &from->options));
    const fl_rule floats = FL_DTYPE(FL_FLOAT32) | FL_OPTIONAL | FL_CONTIGUOUS,
                  in_out = FL_OUTPUT | FL_CONTIGUOUS;
    FL_TRY(fl_check(call, "noise", from->noise, floats, FL_SHAPE(rows, vocab)));
    FL_TRY(fl_check(call, "marks", from->marks, FL_DTYPE(FL_UINT8) | in_out, FL_SHAPE(rows, vocab)));
    FL_TRY(fl_check(call, "state", from->state, FL_DTYPE(FL_INT64) | in_out, FL_SHAPE(3, rows)));
    FL_TRY(fl_check(call, "logits", from->logits, floats | FL_OUTPUT, FL_SHAPE(rows, vocab)));
    FL_TRY(fl_check(call, "scores", from->scores, floats | FL_OUTPUT, FL_SHAPE(rows, vocab)));

    int64_t *state = from->state->data;
    *p = (fl_sample_problem){
        .rows = rows,
        .vocab = vocab,
        .options = from->options,
        .inverse_temperature = 1 / from->options.temperature,
        .noise = fl_data(from->noise),
        .marks = from->marks->data,
        .tokens = state,
        .statuses = state + rows,
        .counts = state + 2 * rows,
        .logits = fl_data(from->logits),
        .scores = fl_data(from->scores),
    };
    if (p->options.top_k >= vocab) p->options.top_k = 0;
    return FL_OK;
}

fl_status fl_sample(fl_context *context, const fl_sample_args *a) {
    fl_call call;
    fl_rows raw_logits;
    fl_sample_problem p;
    FL_TRY(fl_begin(&call, context, "raw_logits", a->raw_logits, 2));
    FL_TRY(
        fl_check_rows(&call, "raw_logits", a->raw_logits, FL_FLOATS, FL_SHAPE(FL_ANY, FL_ANY), &raw_logits));
    FL_TRY(fl_check_sampler(&call, &a->sampler, a->raw_logits->shape[0], a->raw_logits->shape[1], &p));
    p.raw_logits = raw_logits;
    if (p.rows == 0) return FL_OK;
    FL_RETURN_ON_DEVICE(&call, call.backend->sample(&call, &p));
}

fl_status fl_draw_noise(fl_context *context, const fl_draw_noise_args *a) {
    fl_call call;
    FL_TRY(fl_begin(&call, context, "noise", a->noise, 2));
    FL_TRY(fl_check(&call, "noise", a->noise, FL_DTYPE(FL_FLOAT32) | FL_OUTPUT | FL_CONTIGUOUS,
                    FL_SHAPE(FL_ANY, FL_ANY)));
    FL_TRY(
        fl_check(&call, "keys", a->keys, FL_DTYPE(FL_INT64) | FL_CONTIGUOUS, FL_SHAPE(a->noise->shape[0])));
    const fl_noise_problem p = {a->noise->shape[0], a->noise->shape[1], a->offset, a->keys->data,
                                a->noise->data};
    if (p.rows == 0 || p.vocab == 0) return FL_OK;
    FL_RETURN_ON_DEVICE(&call, call.backend->draw_noise(&call, &p));
}

#define FL_ARGS fl_draw_noise_args
FL_OPERATION(draw_noise, FL_OUT(noise), FL_IN(keys), FL_IN(offset))
#undef FL_ARGS

#define FL_ARGS fl_sample_args
FL_OPERATION(sample, FL_IN(raw_logits), FL_SAMPLER)
#undef FL_ARGS
