#include <inttypes.h>

#include "ops/check.h"

fl_status fl_check_function(const fl_call *call, int64_t function) {
    FL_REQUIRE(call, function >= FL_SILU && function <= FL_RELU_SQUARED,
               "function is %" PRId64 ", but must be 0 (SiLU), 1 (tanh GELU), 2 (erf GELU), 3 (ReLU) or "
               "4 (its square)",
               function);
    return FL_OK;
}

static fl_status check_inputs(fl_call *call, fl_context *context, const fl_tensor *gate, const fl_tensor *up,
                              int64_t function, fl_activation_problem *p) {
    const char *name = up ? "gate" : "x";
    FL_TRY(fl_begin(call, context, name, gate, 0));
    FL_TRY(fl_check_function(call, function));
    *p = (fl_activation_problem){
        .rows = fl_row_count(gate), .cols = fl_last_size(gate), .function = (int)function};
    FL_TRY(fl_check_rows(call, name, gate, FL_FLOATS, fl_shape_of(gate), &p->gate));
    return fl_check_rows(call, "up", up, FL_DTYPE(gate->dtype) | FL_OPTIONAL, fl_shape_of(gate), &p->up);
}

static fl_status run(fl_call *call, fl_activation_problem *p) {
    if (p->rows == 0 || p->cols == 0) return FL_OK;

    /* Gapless operands are one long row, which vectorises whatever the width. */
    fl_rows *operands[] = {&p->gate, &p->up, &p->y, &p->dy, &p->dgate, &p->dup};
    bool gapless = true;
    for (int i = 0; i < 6; i++) gapless &= !operands[i]->data || operands[i]->stride == p->cols;
    if (gapless) {
        p->cols *= p->rows;
        p->rows = 1;
        for (int i = 0; i < 6; i++) operands[i]->stride = 0;
    }
    FL_RETURN_ON_DEVICE(call, call->backend->activation(call, p));
}

fl_status fl_matmul_then_activation(const fl_call *call, const fl_activated_matmul_problem *p) {
    const fl_activation_problem *activation = &p->activation;
    if (activation->rows == 0 || activation->cols == 0) return FL_OK;
    FL_TRY(call->backend->matmul(call, &p->gemms[0]));
    if (activation->up.data && !activation->dy.data) FL_TRY(call->backend->matmul(call, &p->gemms[1]));
    return call->backend->activation(call, activation);
}

fl_status fl_activation_forward(fl_context *context, const fl_activation_forward_args *a) {
    fl_call call;
    fl_activation_problem p;
    FL_TRY(check_inputs(&call, context, a->gate, a->up, a->function, &p));
    FL_TRY(fl_check_rows(&call, "y", a->y, FL_DTYPE(p.gate.dtype) | FL_OUTPUT, fl_shape_of(a->gate), &p.y));
    return run(&call, &p);
}

fl_status fl_activation_backward(fl_context *context, const fl_activation_backward_args *a) {
    fl_call call;
    fl_activation_problem p;
    FL_TRY(check_inputs(&call, context, a->gate, a->up, a->function, &p));
    const fl_rule like_gate = FL_DTYPE(p.gate.dtype);
    const fl_shape shape = fl_shape_of(a->gate);
    FL_TRY(fl_check_rows(&call, "dy", a->dy, like_gate, shape, &p.dy));
    FL_TRY(fl_check_rows(&call, "dgate", a->dgate, like_gate | FL_OUTPUT, shape, &p.dgate));
    FL_REQUIRE(&call, a->up || !a->dup, "dup was given without up");
    if (a->up) FL_TRY(fl_check_rows(&call, "dup", a->dup, like_gate | FL_OUTPUT, shape, &p.dup));
    return run(&call, &p);
}

#define FL_ARGS fl_activation_forward_args
FL_OPERATION(activation_forward, FL_IN(gate), FL_IN(up), FL_IN(function), FL_OUT(y))
#undef FL_ARGS

#define FL_ARGS fl_activation_backward_args
FL_OPERATION(activation_backward, FL_IN(dy), FL_IN(gate), FL_IN(up), FL_IN(function), FL_OUT(dgate),
             FL_OUT(dup))
#undef FL_ARGS
