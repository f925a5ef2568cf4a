#include <inttypes.h>
#include <math.h>

#include "ops/check.h"
#include "ops/delta.h"

#define QUOTED(x) #x
#define DIGITS(macro) QUOTED(macro)
#define MULTIPLE DIGITS(FL_CHUNKED_DIM_MULTIPLE)
#define MOST_KEYS DIGITS(FL_CHUNKED_KEY_DIM)

const char *fl_delta_rule_slowness(int64_t key_dim, int64_t value_dim) {
    if (fl_heads_suit_chunks(key_dim, value_dim)) return NULL;
    return "a GPU's delta rule is fast only for heads of a multiple of " MULTIPLE
           ", with keys up to " MOST_KEYS;
}

static fl_status check_like(const fl_call *call, const char *name, const fl_tensor *t, const fl_tensor *model,
                            fl_rule flags, fl_heads *view) {
    return fl_check_heads(call, name, t, FL_DTYPE(model->dtype) | flags, fl_shape_of(model), 1, view);
}

static fl_status check_dim(const fl_call *call, const char *name, const fl_tensor *t, int *dim) {
    FL_REQUIRE(call, t->shape[3] >= 1 && t->shape[3] <= FL_MAX_DELTA_DIM,
               "%s has head dim %" PRId64 ", but it must be 1 to %d", name, t->shape[3], FL_MAX_DELTA_DIM);
    *dim = (int)t->shape[3];
    return FL_OK;
}

static fl_status check_state(const fl_call *call, const char *name, const fl_tensor *t, fl_rule flags,
                             const fl_delta_problem *p, fl_rows *view) {
    return fl_check_rows(call, name, t, FL_DTYPE(FL_FLOAT32) | FL_OPTIONAL | flags,
                         FL_SHAPE(p->sequences.count, p->key_heads * p->group, p->key_dim, p->value_dim),
                         view);
}

static fl_status check_per_head(const fl_call *call, const char *name, const fl_tensor *t, fl_rule flags,
                                const fl_delta_problem *p, fl_rows *view) {
    return fl_check_rows(call, name, t, FL_FLOATS | FL_OPTIONAL | flags, FL_SHAPE(p->key_heads * p->group),
                         view);
}

static fl_status check_inputs(fl_call *call, fl_context *context, const fl_delta_rule_inputs *in,
                              fl_delta_problem *p) {
    *p = (fl_delta_problem){.scale = in->scale, .beta_limit = in->beta_limit, .l2_norm = in->l2_norm};
    FL_TRY(fl_begin_sequences(call, context, "q", in->q, 4, &in->sequences, &p->sequences));
    const int64_t batch = in->q->shape[0], seq = in->q->shape[1], key_heads = in->q->shape[2];
    FL_TRY(check_like(call, "q", in->q, in->q, 0, &p->q));
    FL_TRY(check_like(call, "k", in->k, in->q, 0, &p->k));
    FL_TRY(fl_check_heads(call, "v", in->v, FL_DTYPE(in->q->dtype), FL_SHAPE(batch, seq, FL_ANY, FL_ANY), 1,
                          &p->v));
    FL_TRY(check_dim(call, "q", in->q, &p->key_dim));
    FL_TRY(check_dim(call, "v", in->v, &p->value_dim));
    const int64_t heads = in->v->shape[2];
    FL_REQUIRE(call, key_heads > 0 && heads >= key_heads && heads % key_heads == 0,
               "v has %" PRId64 " heads and q has %" PRId64 ", but v's must be a positive multiple of q's "
               "(the layout is [batch, seq, heads, dim])",
               heads, key_heads);
    FL_REQUIRE(call,
               heads <= FL_MAX_COUNT / fl_max(1, p->sequences.count) / fl_max(1, seq / FL_MAX_DELTA_DIM),
               "v has %" PRId64 " heads, which is too many for these sequences", heads);
    p->key_heads = (int)key_heads, p->group = (int)(heads / key_heads);

    FL_TRY(fl_check_heads(call, "g", in->g, FL_FLOATS, FL_SHAPE(batch, seq, heads), 1, &p->g));
    FL_TRY(fl_check_heads(call, "beta", in->beta, FL_FLOATS, FL_SHAPE(batch, seq, heads), 1, &p->beta));
    FL_TRY(check_per_head(call, "A_log", in->A_log, 0, p, &p->a_log));
    FL_TRY(check_per_head(call, "dt_bias", in->dt_bias, 0, p, &p->dt_bias));
    FL_REQUIRE(call, in->A_log || !in->dt_bias, "dt_bias was given without A_log");
    FL_REQUIRE(call, isfinite(in->scale) && in->scale > 0, "scale is %g, but must be positive and finite",
               in->scale);
    FL_REQUIRE(call, isfinite(in->beta_limit) && in->beta_limit >= 0,
               "beta_limit is %g, but must be positive and finite", in->beta_limit);
    return check_state(call, "initial_state", in->initial_state, 0, p, &p->initial);
}

fl_status fl_delta_rule_forward(fl_context *context, const fl_delta_rule_forward_args *a) {
    fl_call call;
    fl_delta_problem p;
    FL_TRY(check_inputs(&call, context, &a->in, &p));
    FL_TRY(check_like(&call, "out", a->out, a->in.v, FL_OUTPUT, &p.out));
    FL_TRY(check_state(&call, "final_state", a->final_state, FL_OUTPUT, &p, &p.final));
    FL_RETURN_ON_DEVICE(&call, call.backend->delta_forward(&call, &p));
}

fl_status fl_delta_rule_backward(fl_context *context, const fl_delta_rule_backward_args *a) {
    fl_call call;
    fl_delta_problem p;
    FL_TRY(check_inputs(&call, context, &a->in, &p));
    FL_TRY(check_like(&call, "dout", a->dout, a->in.v, 0, &p.dout));
    FL_TRY(check_state(&call, "dfinal_state", a->dfinal_state, 0, &p, &p.dfinal));
    FL_TRY(check_like(&call, "dq", a->dq, a->in.q, FL_OUTPUT, &p.dq));
    FL_TRY(check_like(&call, "dk", a->dk, a->in.k, FL_OUTPUT, &p.dk));
    FL_TRY(check_like(&call, "dv", a->dv, a->in.v, FL_OUTPUT, &p.dv));
    FL_TRY(check_like(&call, "dg", a->dg, a->in.g, FL_OUTPUT, &p.dg));
    FL_TRY(check_like(&call, "dbeta", a->dbeta, a->in.beta, FL_OUTPUT, &p.dbeta));
    FL_TRY(check_per_head(&call, "dA_log", a->dA_log, FL_OUTPUT, &p, &p.da_log));
    FL_TRY(check_per_head(&call, "ddt_bias", a->ddt_bias, FL_OUTPUT, &p, &p.ddt_bias));
    FL_REQUIRE(&call, a->in.A_log || !(a->dA_log || a->ddt_bias), "%s was given without A_log",
               a->dA_log ? "dA_log" : "ddt_bias");
    FL_TRY(check_state(&call, "dinitial_state", a->dinitial_state, FL_OUTPUT, &p, &p.dinitial));
    FL_RETURN_ON_DEVICE(&call, call.backend->delta_backward(&call, &p));
}

#define INPUTS                                                                                               \
    FL_IN_AT(in, q), FL_IN_AT(in, k), FL_IN_AT(in, v), FL_IN_AT(in, g), FL_IN_AT(in, beta),                  \
        FL_IN_AT(in, A_log), FL_IN_AT(in, dt_bias), FL_IN_AT(in, initial_state),                             \
        FL_IN_AT(in.sequences, cu_seqlens), FL_IN_AT(in.sequences, restarts), FL_IN_AT(in, scale),           \
        FL_IN_AT(in, beta_limit), FL_IN_AT(in, l2_norm)

#define FL_ARGS fl_delta_rule_forward_args
FL_OPERATION(delta_rule_forward, INPUTS, FL_OUT(out), FL_OUT(final_state))
#undef FL_ARGS

#define FL_ARGS fl_delta_rule_backward_args
FL_OPERATION(delta_rule_backward, FL_IN(dout), FL_IN(dfinal_state), INPUTS, FL_OUT(dq), FL_OUT(dk),
             FL_OUT(dv), FL_OUT(dg), FL_OUT(dbeta), FL_OUT(dA_log), FL_OUT(ddt_bias), FL_OUT(dinitial_state))
#undef FL_ARGS
