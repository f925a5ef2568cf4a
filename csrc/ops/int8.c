#include "ops/int8.h"

#include <float.h>
#include <inttypes.h>

/* On a GPU, copying a weight of this many elements costs about as much as one more launch. */
#define MAX_GATHERED_ELEMENTS (1 << 20)

/* ---- Arguments ---- */

fl_status fl_check_aligned(const fl_call *call, const char *name, const fl_tensor *t) {
    if (call->device.type == FL_CPU || (uintptr_t)t->data % 16 == 0) return FL_OK;
    return fl_fail_layout(call, name, t, "start on a multiple of 16 bytes");
}

/* An error in one of a Linear's tensors gains the Linear's name, which is too slow to format in advance. */
static fl_status prefixed(const fl_call *call, const char *name, fl_status status) {
    if (status == FL_OK) return status;
    const fl_context failed = *call->context;
    return fl_fail(call->context, status, "%s.%s", name, failed.error);
}

static fl_status check_levels(const fl_call *call, const fl_inference_linear *given, fl_projection *p) {
    const int64_t chunks = fl_ceil_div(p->in, FL_LEVELS_ALIGNMENT);
    FL_TRY(fl_check(call, "weight", given->weight, FL_DTYPE(FL_INT8) | FL_CONTIGUOUS,
                    FL_SHAPE(p->out, chunks, FL_LEVELS_ALIGNMENT)));
    FL_TRY(fl_check_aligned(call, "weight", given->weight));
    p->out = given->weight->shape[0];
    FL_TRY(fl_check(call, "weight_step", given->weight_step, FL_DTYPE(FL_FLOAT32) | FL_CONTIGUOUS,
                    FL_SHAPE(p->out)));
    FL_REQUIRE(call, p->in <= FL_MAX_INT8_INPUTS,
               "weight has %" PRId64 " inputs, but in int8 may have at most %d", p->in, FL_MAX_INT8_INPUTS);
    FL_REQUIRE(call, given->input_step >= FLT_MIN && given->input_step <= FLT_MAX,
               "input_step is %g, but must be a positive, normal float32", given->input_step);
    p->levels = (fl_levels){given->weight->data, chunks * FL_LEVELS_ALIGNMENT, 0, NULL};
    p->weight_steps = given->weight_step->data, p->input_step = given->input_step;
    return FL_OK;
}

static fl_status check_tensors(const fl_call *call, const fl_inference_linear *given, fl_rule floats,
                               fl_projection *p) {
    if (given->weight_step || (given->weight && given->weight->dtype == FL_INT8)) {
        FL_TRY(check_levels(call, given, p));
    } else {
        FL_TRY(fl_check_rows(call, "weight", given->weight, floats, FL_SHAPE(p->out, p->in), &p->weight));
        p->out = given->weight->shape[0];
        FL_REQUIRE(call, call->device.type != FL_CPU || call->context->matmul,
                   "weight is in float, and so needs a matmul callback on the CPU");
    }
    FL_REQUIRE(call, p->in >= 1 && p->out >= 1 && p->out <= FL_MAX_COUNT,
               "weight has %" PRId64 " inputs and %" PRId64 " outputs, but must have 1 to 2^30 of each",
               p->in, p->out);
    return fl_check_rows(call, "bias", given->bias, floats | FL_OPTIONAL, FL_SHAPE(p->out), &p->bias);
}

fl_status fl_check_projection(const fl_call *call, const char *name, const fl_inference_linear *given,
                              int64_t in, int64_t out, fl_rule floats, fl_projection *p) {
    *p = (fl_projection){.in = in, .out = out};
    return prefixed(call, name, check_tensors(call, given, floats, p));
}

/* ---- Steps ---- */

fl_levels fl_push_levels(fl_sequence *s, const fl_projection *reader) {
    const int64_t stride = reader->levels.stride;
    if (!reader->levels.data) return (fl_levels){0};
    int8_t *const data = fl_push(&s->arena, s->rows * stride);
    return (fl_levels){data, stride, reader->input_step, fl_push(&s->arena, s->rows)};
}

static fl_status project_in_float(fl_sequence *s, const fl_projection *p, fl_rows x, int function,
                                  fl_rows y) {
    const fl_matmul_problem product = {
        s->rows, p->out, {{p->in, x, p->weight, .b_transposed = true}}, .c = y, .bias = p->bias};
    if (function == FL_NO_FUNCTION) return fl_multiply(s, product);
    fl_activated_matmul_problem activated = {{product},
                                             {s->rows, p->out, .gate = y, .y = y, .function = function}};
    return fl_multiply_and_activate(s, &activated);
}

/* Their results lie side by side in y. */
static fl_status project_in_int8(fl_sequence *s, const fl_projection *p, int count, fl_operand *x,
                                 int function, fl_operand y) {
    if (x->levels.step != p->input_step) {
        if (!x->levels.data) x->levels = fl_push_levels(s, p);
        x->levels.step = p->input_step;
        FL_TRY(FL_STEP(s, quantize, &(fl_quantize_problem){s->rows, p->in, x->values, x->levels}));
    }
    fl_int8_matmul_problem products[FL_MAX_INT8_PRODUCTS];
    for (int i = 0; i < count; i++)
        products[i] = (fl_int8_matmul_problem){
            .m = s->rows,
            .n = p->out,
            .k = p->levels.stride,
            .a = x->levels,
            .b = p[i].levels,
            .b_steps = p[i].weight_steps,
            .bias = p[i].bias,
            .activated = function != FL_NO_FUNCTION,
            .function = function,
            .c = i ? fl_rows_from(y.values, 0, i * p->out) : y.values,
            .c_levels = y.levels,
        };
    return FL_RESERVING_STEP(s, int8_matmul, products, count);
}

fl_status fl_project(fl_sequence *s, const fl_projection *p, fl_operand *x, int function, fl_operand y) {
    if (p->levels.data) return project_in_int8(s, p, 1, x, function, y);
    return project_in_float(s, p, x->values, function, y.values);
}

static fl_status gather_and_project(fl_sequence *s, const fl_projection *p, int count, fl_rows x, fl_rows y) {
    fl_projection whole = {.in = p->in, .out = count * p->out};
    whole.weight = fl_push_matrix(s, whole.out, whole.in, s->dtype);
    whole.bias = fl_push_matrix(s, 1, whole.out, s->dtype);
    for (int i = 0; i < count; i++) {
        fl_queue_copy(s,
                      fl_whole_copy(p[i].weight, fl_rows_from(whole.weight, i * p->out, 0), p->out, p->in));
        fl_queue_copy(s, fl_whole_copy(p[i].bias, fl_rows_from(whole.bias, 0, i * p->out), 1, p->out));
    }
    FL_TRY(fl_run_copies(s));
    return project_in_float(s, &whole, x, FL_NO_FUNCTION, y);
}

fl_status fl_project_together(fl_sequence *s, const fl_projection *p, int count, fl_operand *x, fl_rows y) {
    bool alike = true;
    for (int i = 1; i < count; i++) alike &= p[i].input_step == p->input_step;
    if (alike && p->levels.data)
        return project_in_int8(s, p, count, x, FL_NO_FUNCTION, (fl_operand){.values = y});
    if (alike && s->call.device.type == FL_CUDA && p->in * p->out <= MAX_GATHERED_ELEMENTS)
        return gather_and_project(s, p, count, x->values, y);
    for (int i = 0; i < count; i++)
        FL_TRY(
            fl_project(s, p + i, x, FL_NO_FUNCTION, (fl_operand){.values = fl_rows_from(y, 0, i * p->out)}));
    return FL_OK;
}

/* ---- One Linear ---- */

typedef struct {
    fl_projection linear;
    fl_rows x, y;
} lone_linear;

static fl_status run_alone(fl_sequence *s, const void *job) {
    const lone_linear *l = job;
    return fl_project(s, &l->linear, &(fl_operand){.values = l->x}, FL_NO_FUNCTION,
                      (fl_operand){.values = l->y});
}

fl_status fl_int8_linear(fl_context *context, const fl_int8_linear_args *a) {
    fl_sequence s = {0};
    const fl_call *call = &s.call;
    lone_linear l;
    FL_TRY(fl_begin(&s.call, context, "x", a->x, 1));
    s.rows = fl_row_count(a->x), s.dtype = a->x->dtype;
    FL_REQUIRE(call, s.rows <= FL_MAX_COUNT, "x has %" PRId64 " rows, but must have at most 2^30", s.rows);
    FL_TRY(fl_check_rows(call, "x", a->x, FL_FLOATS, fl_shape_of(a->x), &l.x));
    FL_TRY(
        fl_check(call, "linear.weight_step", a->linear.weight_step, FL_DTYPE(FL_FLOAT32), FL_SHAPE(FL_ANY)));
    FL_TRY(fl_check_projection(call, "linear", &a->linear, fl_last_size(a->x), FL_ANY, FL_FLOATS, &l.linear));

    fl_tensor like_y = *a->x;
    like_y.shape[like_y.ndim - 1] = l.linear.out;
    FL_TRY(fl_check_rows(call, "y", a->y, FL_DTYPE(s.dtype) | FL_OUTPUT, fl_shape_of(&like_y), &l.y));
    return s.rows ? fl_run_sequence(&s, run_alone, &l) : FL_OK;
}
