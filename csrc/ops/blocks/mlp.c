/* The core output(dropout(f(gate) * up)), or output(dropout(f(up))). Only gate and up are saved: the backward
 * pass makes the activation again, over its gradient. */
#include "ops/blocks/mlp.h"

#include <inttypes.h>

fl_status fl_bind_mlp(const fl_sequence *s, fl_pass *h, const void *given, const void *gradients,
                      fl_saved *saved) {
    (void)saved;
    const fl_mlp_parameters *p = given;
    const fl_group *g = &h->inputs;
    fl_mlp *m = (fl_mlp *)h->own;
    FL_TRY(fl_bind_linears(s, h, &p->linears, &((const fl_mlp_parameters *)gradients)->linears));
    FL_TRY(fl_check_function(&s->call, p->function));
    m->f = (fl_nonlinearity){(int)p->function, p->gated};

    const int parts = 1 + p->gated;
    const bool even = g->count == 1 ? g->whole.cols % parts == 0
                                    : g->count == parts && g->linears[0].cols == g->linears[1].cols;
    FL_REQUIRE(&s->call, even, "there are %d inputs of %" PRId64 " features in all, but there must be %s",
               g->count, g->whole.cols,
               p->gated ? "a gate and an up of one size, apart or as one" : "one, as there is no gate");
    FL_TRY(fl_check_core_width(s, h, g->whole.cols / parts));
    return fl_check_dropout(&s->call, "core.dropout", p->dropout, h->seed, &m->dropout);
}

/* For an MLP that is the whole core. */
static fl_status bind(const fl_sequence *s, fl_pass *h, const void *given, const void *gradients,
                      fl_saved *saved) {
    h->may_clip = !((const fl_mlp_parameters *)given)->dropout;
    return fl_bind_mlp(s, h, given, gradients, saved);
}

static fl_activation_problem activation_of(const fl_sequence *s, const fl_pass *h) {
    const fl_mlp *m = (const fl_mlp *)h->own;
    fl_activation_problem p = {s->rows, h->output.width, h->projected, .function = m->f.function};
    if (m->f.gated) p.up = fl_rows_from(p.gate, 0, p.cols);
    return p;
}

/* In place, if there is any dropout and x is present. */
static fl_status drop(fl_sequence *s, const fl_pass *h, fl_rows x) {
    const fl_dropout_problem p = {
        s->rows, h->output.width, x, .out = x, ((const fl_mlp *)h->own)->dropout, FL_CORE_SITE};
    return p.dropout.seed && x.data ? FL_STEP(s, dropout, &p) : FL_OK;
}

/* ---- In FP8 ---- */

/* The activation's kernel then casts its results, and stores them as floats only for LoRA or a bias. */
static bool activates_to_fp8(const fl_sequence *s, const fl_pass *h) {
    const fl_mlp *m = (const fl_mlp *)h->own;
    return h->inputs.fp8.count == h->inputs.count && h->output.fp8.count && !m->dropout.seed &&
           m->f.function <= FL_GELU_ERF && fl_casts_as_it_goes(s);
}

static fl_status forward_in_fp8(fl_sequence *s, fl_pass *h, fl_rows normed) {
    const bool has_lora = h->output.whole.padded_rank;
    FL_TRY(fl_multiply(s, fl_forward_gemm(s, &h->inputs, &h->inputs.whole, normed, h->projected)));
    if (h->only_saves && !h->post_norm.kind && !has_lora) return FL_OK;
    fl_cast_activation_problem p = {activation_of(s, h), .y = fl_push_fp8_input(s, &h->output, false)};
    if (has_lora) p.activation.y = fl_push_activation(s, p.activation.cols);
    FL_TRY(FL_RESERVING_STEP(s, activate_to_fp8, &p));
    h->output.fp8.x = p.y;
    return fl_finish_half(s, h, p.activation.y);
}

static fl_status backward_in_fp8(fl_sequence *s, fl_pass *h) {
    fl_cast_activation_problem p = {activation_of(s, h),
                                    .dprojected = fl_push_fp8_gradient(s, &h->inputs, true)};
    fl_activation_problem *a = &p.activation;
    if (fl_reads_float_gradient(&h->inputs)) a->dgate = fl_push_activation(s, h->inputs.whole.cols);
    if (a->up.data) a->dup = fl_rows_from(a->dgate, 0, a->cols);

    const size_t mark = fl_mark(s);
    fl_rows dbranch;
    FL_TRY(fl_output_gradient(s, h, &dbranch));
    a->dy = fl_push_activation(s, a->cols);
    FL_TRY(fl_input_gradient(s, &h->output, dbranch, (fl_rows){0}, a->dy));
    p.y = fl_push_fp8_input(s, &h->output, true);
    if (fl_reads_float_input(&h->output)) a->y = fl_push_activation(s, a->cols);
    FL_TRY(FL_RESERVING_STEP(s, activate_to_fp8, &p));
    h->output.fp8.x = p.y, h->inputs.fp8.dy = p.dprojected;
    FL_TRY(fl_parameter_gradients(s, &h->output, dbranch, a->y));
    fl_pop(s, mark);
    return fl_finish_half_backward(s, h, a->dgate);
}

/* ---- With clipped Linears ---- */

/* A clamp stands on each side of the activation, which is then no GEMM's epilogue. */
static fl_status activate(fl_sequence *s, const fl_pass *h, fl_rows *core) {
    fl_activation_problem p = activation_of(s, h);
    *core = p.y = fl_push_activation(s, p.cols);
    return FL_STEP(s, activation, &p);
}

static fl_status clipped_forward(fl_sequence *s, fl_pass *h) {
    fl_rows core;
    FL_TRY(activate(s, h, &core));
    return fl_finish_half(s, h, core);
}

static fl_status clipped_backward(fl_sequence *s, fl_pass *h) {
    fl_activation_problem p = activation_of(s, h);
    if (fl_wants_dprojected(h)) p.dgate = fl_push_activation(s, h->inputs.whole.cols);
    if (p.up.data) p.dup = fl_rows_from(p.dgate, 0, p.cols);

    const size_t mark = fl_mark(s);
    fl_rows dbranch, core;
    FL_TRY(fl_output_gradient(s, h, &dbranch));
    FL_TRY(activate(s, h, &core));
    if (p.dgate.data) p.dy = fl_push_activation(s, p.cols);
    FL_TRY(fl_clipped_output_backward(s, h, core, dbranch, p.dy));
    if (p.dgate.data) FL_TRY(FL_STEP(s, activation, &p));
    fl_pop(s, mark);
    return fl_finish_half_backward(s, h, p.dgate);
}

/* ---- Passes ---- */

fl_status fl_mlp_forward(fl_sequence *s, fl_pass *h) {
    const bool saves = h->projected.data;
    fl_rows normed;
    FL_TRY(fl_begin_half(s, h, &normed));
    if (h->is_clipped) return clipped_forward(s, h);
    if (activates_to_fp8(s, h)) return forward_in_fp8(s, h, normed);

    const fl_group *g = &h->inputs;
    fl_activated_matmul_problem p = {.activation = activation_of(s, h)};
    const int64_t inner = p.activation.cols;
    p.activation.y = saves ? fl_push_activation(s, inner) : p.activation.gate;
    for (int i = 0; i < 1 + ((fl_mlp *)h->own)->f.gated; i++) {
        const fl_linear l = g->count > 1 ? g->linears[i] : fl_linear_part(g, g->whole, i * inner, inner);
        p.gemms[i] = fl_forward_gemm(s, g, &l, normed, h->projected);
    }
    FL_TRY(fl_multiply_and_activate(s, &p));
    FL_TRY(drop(s, h, p.activation.y));
    return fl_finish_half(s, h, p.activation.y);
}

fl_status fl_mlp_backward(fl_sequence *s, fl_pass *h) {
    const fl_mlp *m = (const fl_mlp *)h->own;
    FL_TRY(fl_begin_half_backward(s, h));
    if (h->is_clipped) return clipped_backward(s, h);
    if (activates_to_fp8(s, h) && fl_wants_dprojected(h)) return backward_in_fp8(s, h);
    fl_rows dprojected = {0};
    if (fl_wants_dprojected(h))
        dprojected = h->spends ? h->projected : fl_push_activation(s, h->inputs.whole.cols);

    const size_t mark = fl_mark(s);
    fl_rows dbranch;
    FL_TRY(fl_output_gradient(s, h, &dbranch));
    fl_activated_matmul_problem p = {.activation = activation_of(s, h)};
    fl_activation_problem *activation = &p.activation;
    const fl_rows core = fl_push_activation(s, activation->cols);
    if (fl_reads_input(&h->output)) activation->y = core;
    if (dprojected.data) {
        activation->dy = core, activation->dgate = dprojected;
        if (m->f.gated) activation->dup = fl_rows_from(dprojected, 0, activation->cols);
        FL_TRY(fl_prepare_input_gradient(s, &h->output, dbranch, (fl_rows){0}, core, &p.gemms[0]));
    }
    if (dprojected.data && !m->dropout.seed) {
        FL_TRY(fl_multiply_and_activate(s, &p));
    } else if (dprojected.data || activation->y.data) {
        if (dprojected.data) FL_TRY(fl_multiply(s, p.gemms[0]));
        FL_TRY(drop(s, h, activation->dy));
        FL_TRY(FL_STEP(s, activation, activation));
        FL_TRY(drop(s, h, activation->y));
    }
    FL_TRY(fl_parameter_gradients(s, &h->output, dbranch, core));
    fl_pop(s, mark);
    return fl_finish_half_backward(s, h, dprojected);
}

fl_status fl_check_mlp_decode(const fl_sequence *s, fl_pass *h, const void *given, fl_clock clock) {
    (void)h, (void)clock;
    FL_REQUIRE(&s->call, !((const fl_mlp_parameters *)given)->dropout, "dropout is on");
    return FL_OK;
}

fl_status fl_mlp_decode(fl_sequence *s, fl_pass *h) {
    const fl_rows core = fl_push_activation(s, h->output.width);
    FL_TRY(fl_project_inputs(s, h, &((const fl_mlp *)h->own)->f, core));
    return fl_project_output(s, h, core);
}

#define FL_ARGS fl_mlp_parameters
const fl_parameter fl_mlp_table[] = FL_TABLE(FL_LINEARS, FL_IN(function), FL_IN(gated), FL_IN(dropout));
FL_CORE(fl_mlp, "Mlp", fl_mlp_table, .bind = bind, .forward = fl_mlp_forward, fl_mlp_backward,
        fl_check_mlp_decode, fl_mlp_decode)
