/* The half layer whose core is an activation. Only gate and up are kept: the backward pass makes the core's
 * output again, over its gradient. */
#include <inttypes.h>

#include "ops/half.h"

typedef struct {
    fl_half half;
    int function;
    bool gated;
} mlp;

static fl_activation_problem activation_of(const fl_sequence *s, const mlp *m) {
    const fl_half *h = &m->half;
    fl_activation_problem p = {s->rows, h->output.width, h->projected, .function = m->function};
    if (m->gated) p.up = fl_rows_from(p.gate, 0, p.cols);
    return p;
}

static fl_status forward(fl_sequence *s, const void *job) {
    mlp m = *(const mlp *)job;
    fl_half *h = &m.half;
    const bool keeps = h->projected.data;
    fl_rows normed;
    FL_TRY(fl_begin_half(s, h, &normed));

    const fl_group *g = &h->inputs;
    fl_activated_matmul_problem p = {.activation = activation_of(s, &m)};
    const int64_t inner = p.activation.cols;
    p.activation.y = keeps ? fl_push_activation(s, inner) : p.activation.gate;
    for (int i = 0; i < 1 + m.gated; i++) {
        const fl_linear l = g->count > 1 ? g->linears[i] : fl_linear_part(g, g->whole, i * inner, inner);
        p.products[i] = fl_forward_product(s, g, &l, normed, h->projected);
    }
    FL_TRY(fl_multiply_and_activate(s, &p));
    return fl_finish_half(s, h, p.activation.y);
}

static fl_status backward(fl_sequence *s, const void *job) {
    mlp m = *(const mlp *)job;
    fl_half *h = &m.half;
    FL_TRY(fl_stage_half_backward(s, h));
    const fl_rows dprojected = fl_push_activation(s, fl_wants_dprojected(h) ? h->inputs.whole.cols : 0);

    const size_t mark = fl_mark(s);
    fl_rows dbranch;
    FL_TRY(fl_branch_gradient(s, h, &dbranch));
    fl_activated_matmul_problem p = {.activation = activation_of(s, &m)};
    fl_activation_problem *activation = &p.activation;
    const fl_rows core = fl_push_activation(s, activation->cols);
    if (fl_reads_input(&h->output)) activation->y = core;
    if (dprojected.data) {
        activation->dy = core, activation->dgate = dprojected;
        if (m.gated) activation->dup = fl_rows_from(dprojected, 0, activation->cols);
        FL_TRY(fl_prepare_input_gradient(s, &h->output, dbranch, core, &p.products[0]));
        FL_TRY(fl_multiply_and_activate(s, &p));
    } else if (activation->y.data) {
        FL_TRY(FL_STEP(s, activation, activation));
    }
    FL_TRY(fl_parameter_gradients(s, &h->output, dbranch, core));
    fl_pop(s, mark);
    return fl_finish_half_backward(s, h, dprojected);
}

fl_status fl_check_mlp_core(const fl_sequence *s, const fl_mlp_core *core, const fl_half *h) {
    const fl_group *g = &h->inputs;
    FL_TRY(fl_check_function(&s->call, core->function));
    const int parts = 1 + core->gated;
    const bool even = g->count == 1 ? g->whole.cols % parts == 0
                                    : g->count == parts && g->linears[0].cols == g->linears[1].cols;
    FL_REQUIRE(&s->call, even, "there are %d inputs of %" PRId64 " features in all, but there must be %s",
               g->count, g->whole.cols,
               core->gated ? "a gate and an up of one size, apart or as one" : "one, as there is no gate");
    return fl_check_core_width(s, h, g->whole.cols / parts);
}

static fl_status check_core(const fl_sequence *s, const fl_mlp_core *core, mlp *m) {
    m->function = (int)core->function, m->gated = core->gated;
    return fl_check_mlp_core(s, core, &m->half);
}

fl_status fl_mlp_half_forward(fl_context *context, const fl_mlp_half_forward_args *a) {
    fl_sequence s;
    mlp m;
    FL_TRY(fl_check_half_forward(&s, context, &a->in, &a->saved, a->y, &m.half));
    FL_TRY(check_core(&s, &a->core, &m));
    return fl_run_sequence(&s, forward, &m);
}

fl_status fl_mlp_half_backward(fl_context *context, const fl_mlp_half_backward_args *a) {
    fl_sequence s;
    mlp m;
    FL_TRY(fl_check_half_backward(&s, context, a->dy, &a->in, &a->saved, &a->out, &m.half));
    FL_TRY(check_core(&s, &a->core, &m));
    return fl_run_sequence(&s, backward, &m);
}
