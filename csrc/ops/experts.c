/* The experts of a mixture as an operation of their own. */
#include <inttypes.h>

#include "ops/mixture.h"

typedef struct {
    fl_mixture mixture;
    fl_indices indices;
    int64_t top_k;
    fl_rows y, dx;
    fl_mixture_gradients rows;
} job;

static fl_status forward(fl_sequence *s, const void *given) {
    const job *j = given;
    fl_combine_problem p = {.cols = j->mixture.up.in, .weights = j->rows.weights, .y = j->y};
    FL_TRY(fl_make_plan(s, &j->mixture, j->indices, j->top_k, &p.plan));
    FL_TRY(fl_run_mixture(s, &j->mixture, &p.plan, j->rows.x, j->rows.projected, &p.x));
    return FL_STEP(s, combine, &p);
}

static fl_status backward(fl_sequence *s, const void *given) {
    const job *j = given;
    fl_combine_problem p = {.cols = j->mixture.up.in, .y = j->dx};
    FL_TRY(fl_make_plan(s, &j->mixture, j->indices, j->top_k, &p.plan));
    FL_TRY(fl_run_mixture_backward(s, &j->mixture, &p.plan, j->rows, j->dx.data ? &p.x : NULL));
    return j->dx.data ? FL_STEP(s, combine, &p) : FL_OK;
}

static fl_status check_activation(const fl_sequence *s, const char *name, const fl_tensor *t, fl_rule flags,
                                  int64_t rows, int64_t cols, fl_rows *view) {
    FL_TRY(fl_check_rows(&s->call, name, t, FL_DTYPE(s->dtype) | FL_CONTIGUOUS | flags, FL_SHAPE(rows, cols),
                         view));
    return t ? fl_check_aligned(&s->call, name, t) : FL_OK;
}

/* So that a message has this operation's name for it. */
static fl_status check_stack(const fl_call *call, const char *name, const fl_tensor *t, fl_rule flags) {
    FL_TRY(fl_check(call, name, t, FL_FLOATS | FL_CONTIGUOUS | flags, FL_SHAPE(FL_ANY, FL_ANY, FL_ANY)));
    return t ? fl_check_aligned(call, name, t) : FL_OK;
}

static fl_status check_gradients(const fl_call *call, const fl_mixture_parameters *g) {
    const fl_rule output = FL_OPTIONAL | FL_OUTPUT;
    const fl_shape matrix = FL_SHAPE(FL_ANY, FL_ANY);
    fl_rows unused;
    FL_TRY(check_stack(call, "dup", g->up.weight.data, output));
    FL_TRY(check_stack(call, "ddown", g->down.weight.data, output));
    FL_TRY(fl_check_rows(call, "dup_bias", g->up.bias, FL_FLOATS | output, matrix, &unused));
    return fl_check_rows(call, "ddown_bias", g->down.bias, FL_FLOATS | output, matrix, &unused);
}

static fl_status check(fl_sequence *s, fl_context *context, const fl_experts_inputs *in,
                       const fl_mixture_parameters *gradients, job *j) {
    const fl_call *call = &s->call;
    *s = (fl_sequence){0}, *j = (job){0};
    FL_TRY(fl_begin(&s->call, context, "x", in->x, 2));
    s->rows = in->x->shape[0], s->dtype = in->x->dtype;
    FL_REQUIRE(call, s->rows > 0, "x has no rows");
    FL_TRY(check_stack(call, "up", in->up, 0));
    FL_TRY(check_stack(call, "down", in->down, 0));
    FL_TRY(check_gradients(call, gradients));
    const fl_mixture_parameters given = {in->up->shape[0],
                                         {{in->up, .transposed = in->transposed}, .bias = in->up_bias},
                                         {{in->down, .transposed = in->transposed}, .bias = in->down_bias},
                                         in->gate};
    FL_TRY(fl_check_mixture(s, &given, gradients, &j->mixture));
    FL_TRY(check_activation(s, "x", in->x, 0, s->rows, j->mixture.up.in, &j->rows.x));
    FL_TRY(fl_check(call, "indices", in->indices, FL_INTEGERS | FL_CONTIGUOUS, FL_SHAPE(s->rows, FL_ANY)));
    j->indices = fl_indices_of(in->indices), j->top_k = in->indices->shape[1];
    FL_TRY(
        fl_check_rows(call, "weights", in->weights, FL_FLOATS, fl_shape_of(in->indices), &j->rows.weights));
    return fl_check_mixture_call(s, &j->mixture, j->top_k);
}

fl_status fl_experts_forward(fl_context *context, const fl_experts_forward_args *a) {
    fl_sequence s;
    job j;
    FL_TRY(check(&s, context, &a->in, &(fl_mixture_parameters){0}, &j));
    const fl_stack *up = &j.mixture.up;
    FL_TRY(check_activation(&s, "y", a->y, FL_OUTPUT, s.rows, up->in, &j.y));
    FL_TRY(check_activation(&s, "projected", a->projected, FL_OUTPUT | FL_OPTIONAL, s.rows * j.top_k, up->out,
                            &j.rows.projected));
    return fl_run_sequence(&s, forward, &j);
}

fl_status fl_experts_backward(fl_context *context, const fl_experts_backward_args *a) {
    const fl_mixture_parameters gradients = {.up = {{.data = a->dup}, .bias = a->dup_bias},
                                             .down = {{.data = a->ddown}, .bias = a->ddown_bias}};
    fl_sequence s;
    job j;
    FL_TRY(check(&s, context, &a->in, &gradients, &j));
    const fl_stack *up = &j.mixture.up;
    FL_TRY(check_activation(&s, "dy", a->dy, 0, s.rows, up->in, &j.rows.dy));
    FL_TRY(check_activation(&s, "projected", a->projected, 0, s.rows * j.top_k, up->out, &j.rows.projected));
    FL_TRY(check_activation(&s, "dx", a->dx, FL_OUTPUT | FL_OPTIONAL, s.rows, up->in, &j.dx));
    FL_TRY(fl_check_rows(&s.call, "dweights", a->dweights, FL_FLOATS | FL_OUTPUT | FL_OPTIONAL,
                         fl_shape_of(a->in.indices), &j.rows.dweights));
    return fl_run_sequence(&s, backward, &j);
}

#define INPUTS                                                                                               \
    FL_IN_AT(in, x), FL_IN_AT(in, indices), FL_IN_AT(in, weights), FL_IN_AT(in, up), FL_IN_AT(in, down),     \
        FL_IN_AT(in, up_bias), FL_IN_AT(in, down_bias), FL_IN_AT(in, transposed),                            \
        FL_IN_AT(in.gate, function), FL_IN_AT(in.gate, gated), FL_IN_AT(in.gate, interleaved),               \
        FL_IN_AT(in.gate, inclusive), FL_IN_AT(in.gate, limit), FL_IN_AT(in.gate, sharpness),                \
        FL_IN_AT(in.gate, up_offset)

#define FL_ARGS fl_experts_forward_args
FL_OPERATION(experts_forward, INPUTS, FL_OUT(y), FL_OUT(projected))
#undef FL_ARGS

#define FL_ARGS fl_experts_backward_args
FL_OPERATION(experts_backward, FL_IN(dy), INPUTS, FL_IN(projected), FL_OUT(dx), FL_OUT(dweights), FL_OUT(dup),
             FL_OUT(ddown), FL_OUT(dup_bias), FL_OUT(ddown_bias))
#undef FL_ARGS
