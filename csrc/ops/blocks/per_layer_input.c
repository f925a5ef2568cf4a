/* The core output(f(input(x)) * per_layer_input), by which Gemma gives each layer an embedding of its own. */
#include "ops/decode/projection.h"

typedef struct {
    fl_linears linears;
    int64_t function;
    const fl_tensor *per_layer_input; /* float [batch, seq, what the input Linear makes] */
} parameters;

typedef struct {
    int function;
    fl_rows given, dgiven;
} per_layer_input;

static fl_status bind(const fl_sequence *s, fl_pass *h, const void *given, const void *gradients,
                      fl_saved *saved) {
    (void)saved;
    const parameters *p = given;
    FL_TRY(fl_bind_linears(s, h, &p->linears, &((const parameters *)gradients)->linears));
    FL_REQUIRE(&s->call, h->inputs.count == 1, "there are %d inputs, but there must be one", h->inputs.count);
    FL_TRY(fl_check_function(&s->call, p->function));
    ((per_layer_input *)h->own)->function = (int)p->function;
    return fl_check_core_width(s, h, h->inputs.whole.cols);
}

static fl_status check(const fl_sequence *s, fl_pass *h, const void *given, const void *gradients) {
    const parameters *p = given, *d = gradients;
    per_layer_input *own = (per_layer_input *)h->own;
    const fl_shape shape = FL_SHAPE(h->batch, h->seq, h->output.width);
    FL_TRY(fl_check_rows(&s->call, "per_layer_input", p->per_layer_input, FL_FLOATS, shape, &own->given));
    return fl_check_rows(&s->call, "dper_layer_input", d ? d->per_layer_input : NULL,
                         FL_FLOATS | FL_OPTIONAL | FL_OUTPUT, shape, &own->dgiven);
}

static fl_status check_decode(const fl_sequence *s, fl_pass *h, const void *given, fl_clock clock) {
    (void)clock;
    return check(s, h, given, NULL);
}

/* Pushes y, and any cast of what was given. */
static fl_status begin_activation(fl_sequence *s, const fl_pass *h, fl_activation_problem *p) {
    const per_layer_input *own = (const per_layer_input *)h->own;
    *p = (fl_activation_problem){s->rows, h->output.width, h->projected, own->given,
                                 .function = own->function};
    p->y = fl_push_activation(s, p->cols);
    if (own->given.dtype == s->dtype) return FL_OK;
    return fl_copy_rows(s, p->cols, own->given, p->up = fl_push_activation(s, p->cols), false);
}

static fl_status forward(fl_sequence *s, fl_pass *h) {
    fl_rows normed;
    fl_activation_problem p;
    FL_TRY(fl_begin_half(s, h, &normed));
    FL_TRY(fl_multiply(s, fl_forward_gemm(s, &h->inputs, h->inputs.linears, normed, h->projected)));
    FL_TRY(begin_activation(s, h, &p));
    FL_TRY(FL_STEP(s, activation, &p));
    return fl_finish_half(s, h, p.y);
}

static fl_status backward(fl_sequence *s, fl_pass *h) {
    const fl_rows dgiven = ((const per_layer_input *)h->own)->dgiven;
    fl_rows dbranch;
    fl_activation_problem p;
    FL_TRY(fl_begin_half_backward(s, h));
    FL_TRY(begin_activation(s, h, &p));
    const bool is_direct = dgiven.data && dgiven.dtype == s->dtype;
    p.dy = p.y, p.dgate = fl_push_activation(s, p.cols);
    p.dup = is_direct ? dgiven : fl_push_activation(s, p.cols);

    const size_t mark = fl_mark(s);
    FL_TRY(fl_output_gradient(s, h, &dbranch));
    FL_TRY(fl_input_gradient(s, &h->output, dbranch, (fl_rows){0}, p.dy));
    FL_TRY(FL_STEP(s, activation, &p));
    if (dgiven.data && !is_direct) FL_TRY(fl_copy_rows(s, p.cols, p.dup, dgiven, false));
    FL_TRY(fl_parameter_gradients(s, &h->output, dbranch, p.y));
    fl_pop(s, mark);
    return fl_finish_half_backward(s, h, p.dgate);
}

static fl_status decode(fl_sequence *s, fl_pass *h) {
    fl_activation_problem p;
    h->projected = fl_push_activation(s, h->output.width);
    FL_TRY(fl_project_inputs(s, h, NULL, h->projected));
    FL_TRY(begin_activation(s, h, &p));
    FL_TRY(FL_STEP(s, activation, &p));
    return fl_project_output(s, h, p.y);
}

#define FL_ARGS parameters
static const fl_parameter table[] = FL_TABLE(FL_LINEARS, FL_IN(function), FL_IN(per_layer_input));
FL_CORE(per_layer_input, "PerLayerInput", table, .bind = bind, check, forward, backward, check_decode, decode)
