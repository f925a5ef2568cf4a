#include <inttypes.h>

#include "ops/check.h"

fl_status fl_begin_sequences(fl_call *call, fl_context *context, const char *name, const fl_tensor *tokens,
                             int ndim, const fl_sequence_inputs *in, fl_sequences *s) {
    FL_TRY(fl_begin(call, context, name, tokens, 0));
    const int64_t any[] = {FL_ANY, FL_ANY, FL_ANY, FL_ANY}, *shape = tokens->shape;
    FL_TRY(fl_check(call, name, tokens, FL_FLOATS, (fl_shape){ndim, any}));
    for (int i = 0; i < ndim; i++)
        FL_REQUIRE(call, shape[i] <= FL_MAX_COUNT,
                   "%s has a size of %" PRId64 ", but must have none above 2^30", name, shape[i]);

    return fl_check_sequences(call, name, (int)shape[0], (int)shape[1], in, s);
}

fl_status fl_check_sequences(const fl_call *call, const char *name, int batch, int seq,
                             const fl_sequence_inputs *in, fl_sequences *s) {
    *s = (fl_sequences){batch, seq, batch, .restarts = fl_data(in->restarts)};
    FL_TRY(fl_check(call, "restarts", in->restarts, FL_DTYPE(FL_BOOL) | FL_OPTIONAL | FL_CONTIGUOUS,
                    FL_SHAPE(s->batch, s->seq)));
    if (!in->cu_seqlens) return FL_OK;
    FL_REQUIRE(call, s->batch == 1, "%s has a batch of %d, but cu_seqlens needs a batch of 1", name,
               s->batch);
    FL_TRY(fl_check_boundaries(call, "cu_seqlens", in->cu_seqlens, FL_ANY, s->seq, &s->cu_seqlens));
    s->count = (int)in->cu_seqlens->shape[0] - 1;
    if (call->device.type != FL_CPU) return FL_OK; /* a kernel checks */
    const int64_t end = fl_index_at(s->cu_seqlens, s->count);
    if (end == s->seq) return FL_OK;
    return fl_fail(call->context, FL_ERROR_INDEX,
                   "cu_seqlens ends at %" PRId64 ", but must end at the length %d", end, s->seq);
}

fl_status fl_check_taps(const fl_call *call, const char *name, const fl_tensor *weight, int *taps) {
    const int64_t count = fl_last_size(weight);
    FL_REQUIRE(call, count >= 1 && count <= FL_MAX_TAPS, "%s has %" PRId64 " taps, but must have 1 to %d",
               name, count, FL_MAX_TAPS);
    *taps = (int)count;
    return FL_OK;
}

static fl_status check_like_x(const fl_call *call, const char *name, const fl_tensor *t, const fl_tensor *x,
                              fl_rule flags, fl_heads *view) {
    return fl_check_heads(call, name, t, FL_DTYPE(x->dtype) | flags, fl_shape_of(x), 1, view);
}

static fl_status check_state(const fl_call *call, const char *name, const fl_tensor *t, fl_rule flags,
                             const fl_conv_problem *p, fl_rows *view) {
    FL_TRY(fl_check_rows(call, name, t, FL_FLOATS | FL_OPTIONAL | FL_CONTIGUOUS | flags,
                         FL_SHAPE(p->sequences.count, p->channels, p->taps), view));
    view->stride = (int64_t)p->channels * p->taps;
    return FL_OK;
}

static fl_status check_inputs(fl_call *call, fl_context *context, const fl_conv_inputs *in,
                              fl_conv_problem *p) {
    *p = (fl_conv_problem){.activates = in->activates};
    FL_TRY(fl_begin_sequences(call, context, "x", in->x, 3, &in->sequences, &p->sequences));
    FL_TRY(check_like_x(call, "x", in->x, in->x, 0, &p->x));
    p->channels = (int)in->x->shape[2];
    FL_TRY(fl_check_rows(call, "weight", in->weight, FL_FLOATS | FL_CONTIGUOUS, FL_SHAPE(p->channels, FL_ANY),
                         &p->weight));
    FL_TRY(fl_check_taps(call, "weight", in->weight, &p->taps));
    FL_TRY(fl_check_rows(call, "bias", in->bias, FL_FLOATS | FL_OPTIONAL, FL_SHAPE(p->channels), &p->bias));
    return check_state(call, "initial_state", in->initial_state, 0, p, &p->initial);
}

fl_status fl_conv_forward(fl_context *context, const fl_conv_forward_args *a) {
    fl_call call;
    fl_conv_problem p;
    FL_TRY(check_inputs(&call, context, &a->in, &p));
    FL_TRY(check_like_x(&call, "y", a->y, a->in.x, FL_OUTPUT, &p.y));
    FL_TRY(check_state(&call, "final_state", a->final_state, FL_OUTPUT, &p, &p.final));
    FL_RETURN_ON_DEVICE(&call, call.backend->conv(&call, &p));
}

fl_status fl_conv_backward(fl_context *context, const fl_conv_backward_args *a) {
    fl_call call;
    fl_conv_problem p;
    const fl_rule gradient = FL_FLOATS | FL_OPTIONAL | FL_OUTPUT | FL_CONTIGUOUS;
    FL_TRY(check_inputs(&call, context, &a->in, &p));
    FL_TRY(check_like_x(&call, "dy", a->dy, a->in.x, 0, &p.dy));
    FL_TRY(check_state(&call, "dfinal_state", a->dfinal_state, 0, &p, &p.dfinal));
    FL_TRY(check_like_x(&call, "dx", a->dx, a->in.x, FL_OUTPUT, &p.dx));
    FL_TRY(fl_check_rows(&call, "dweight", a->dweight, gradient, FL_SHAPE(p.channels, p.taps), &p.dweight));
    FL_TRY(fl_check_rows(&call, "dbias", a->dbias, gradient, FL_SHAPE(p.channels), &p.dbias));
    FL_TRY(check_state(&call, "dinitial_state", a->dinitial_state, FL_OUTPUT, &p, &p.dinitial));
    p.backward = true;
    FL_RETURN_ON_DEVICE(&call, call.backend->conv(&call, &p));
}

#define INPUTS                                                                                               \
    FL_IN_AT(in, x), FL_IN_AT(in, weight), FL_IN_AT(in, bias), FL_IN_AT(in, initial_state),                  \
        FL_IN_AT(in.sequences, cu_seqlens), FL_IN_AT(in.sequences, restarts), FL_IN_AT(in, activates)

#define FL_ARGS fl_conv_forward_args
FL_OPERATION(conv_forward, INPUTS, FL_OUT(y), FL_OUT(final_state))
#undef FL_ARGS

#define FL_ARGS fl_conv_backward_args
FL_OPERATION(conv_backward, FL_IN(dy), FL_IN(dfinal_state), INPUTS, FL_OUT(dx), FL_OUT(dweight),
             FL_OUT(dbias), FL_OUT(dinitial_state))
#undef FL_ARGS
