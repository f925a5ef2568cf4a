#include <inttypes.h>

#include "ops/check.h"

/* Views a [seq, rotary] or [1 or batch, seq, rotary] table as one head. */
static fl_status check_table(const fl_call *call, const char *name, const fl_tensor *t, fl_rule rule,
                             const fl_rope_problem *p, int64_t rotary, fl_heads *view) {
    if (t && t->ndim == 2)
        FL_TRY(fl_check(call, name, t, rule, FL_SHAPE(p->seq, rotary)));
    else
        FL_TRY(fl_check(call, name, t, rule, FL_SHAPE(t && t->shape[0] == 1 ? 1 : p->batch, p->seq, rotary)));
    if (fl_row_count(t) > 0 && fl_last_size(t) > 1 && t->stride[t->ndim - 1] != 1)
        return fl_fail_layout(call, name, t, "have adjacent elements in each row");
    *view = (fl_heads){
        .data = t->data,
        .batch_stride = t->ndim == 3 && t->shape[0] > 1 ? t->stride[0] : 0,
        .seq_stride = p->seq > 1 ? t->stride[t->ndim - 2] : 0,
        .dtype = t->dtype,
    };
    return FL_OK;
}

fl_status fl_check_angles(const fl_call *call, const fl_tensor *cos, const fl_tensor *sin,
                          fl_rope_problem *p) {
    FL_TRY(check_table(call, "cos", cos, FL_FLOATS, p, FL_ANY, &p->cos));
    p->rotary = fl_last_size(cos);
    FL_REQUIRE(call, p->rotary % 2 == 0 && p->rotary <= p->dim,
               "cos has %" PRId64 " channels, but must have an even number, at most the head dim %" PRId64,
               p->rotary, p->dim);
    FL_REQUIRE(call, !p->axial || (p->rotary % 4 == 0 && !p->interleaved),
               "axial needs a multiple of 4 channels that are not interleaved, but cos has %" PRId64 "%s",
               p->rotary, p->interleaved ? " that are" : "");
    return check_table(call, "sin", sin, FL_DTYPE(cos->dtype), p, p->rotary, &p->sin);
}

fl_status fl_rope(fl_context *context, const fl_rope_args *a) {
    fl_call call;
    FL_TRY(fl_begin(&call, context, "q", a->q, 0));
    fl_rope_problem p = {.interleaved = a->interleaved, .adjoint = a->adjoint, .axial = a->axial};
    const fl_rule like_q = FL_DTYPE(a->q->dtype);

    FL_TRY(fl_check_heads(&call, "q", a->q, like_q, FL_SHAPE(FL_ANY, FL_ANY, FL_ANY, FL_ANY), 1, &p.q));
    p.batch = a->q->shape[0], p.seq = a->q->shape[1], p.q_heads = a->q->shape[2], p.dim = a->q->shape[3];
    FL_TRY(fl_check_heads(&call, "k", a->k, like_q, FL_SHAPE(p.batch, p.seq, FL_ANY, p.dim), 1, &p.k));
    p.k_heads = a->k->shape[2];
    FL_REQUIRE(&call, fl_max(p.dim, fl_max(p.q_heads, p.k_heads)) <= FL_MAX_COUNT,
               "there are %" PRId64 " and %" PRId64 " heads of %" PRId64 ", but each must be at most 2^30",
               p.q_heads, p.k_heads, p.dim);

    FL_TRY(fl_check_angles(&call, a->cos, a->sin, &p));
    FL_TRY(fl_check_heads(&call, "q_out", a->q_out, like_q | FL_OUTPUT, fl_shape_of(a->q), 1, &p.q_out));
    FL_TRY(fl_check_heads(&call, "k_out", a->k_out, like_q | FL_OUTPUT, fl_shape_of(a->k), 1, &p.k_out));

    if (p.batch * p.seq * (p.q_heads + p.k_heads) * p.dim == 0) return FL_OK;
    FL_RETURN_ON_DEVICE(&call, call.backend->rope(&call, &p));
}

fl_status fl_rope_tables(fl_context *context, const fl_rope_tables_args *a) {
    fl_call call;
    FL_TRY(fl_begin(&call, context, "frequencies", a->frequencies, 0));
    fl_rope_tables_problem p = {.scale = a->scale};
    FL_TRY(fl_check_rows(&call, "frequencies", a->frequencies, FL_FLOATS, FL_SHAPE(FL_ANY), &p.frequencies));
    FL_TRY(fl_check(&call, "positions", a->positions, FL_INTEGERS | FL_CONTIGUOUS, FL_SHAPE(FL_ANY, FL_ANY)));
    p.pairs = a->frequencies->shape[0], p.positions = fl_indices_of(a->positions);

    const fl_shape table = FL_SHAPE(a->positions->shape[0], a->positions->shape[1], 2 * p.pairs);
    FL_TRY(fl_check_rows(&call, "cos", a->cos, FL_FLOATS | FL_OUTPUT, table, &p.cos));
    FL_TRY(fl_check_rows(&call, "sin", a->sin, FL_DTYPE(a->cos->dtype) | FL_OUTPUT, table, &p.sin));
    p.tokens = fl_row_count(a->cos);
    if (p.tokens == 0 || p.pairs == 0) return FL_OK;
    FL_RETURN_ON_DEVICE(&call, call.backend->rope_tables(&call, &p));
}

#define FL_ARGS fl_rope_args
FL_OPERATION(rope, FL_IN(q), FL_IN(k), FL_IN(cos), FL_IN(sin), FL_IN(interleaved), FL_IN(axial),
             FL_IN(adjoint), FL_OUT(q_out), FL_OUT(k_out))
#undef FL_ARGS

#define FL_ARGS fl_rope_tables_args
FL_OPERATION(rope_tables, FL_IN(frequencies), FL_IN(positions), FL_IN(scale), FL_OUT(cos), FL_OUT(sin))
#undef FL_ARGS
