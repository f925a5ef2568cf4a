#include "ops/int8.h"

#include <float.h>
#include <inttypes.h>

/* On a GPU, copying a weight of this many elements costs about as much as one more launch. */
#define MAX_GATHERED_ELEMENTS (1 << 20)

/* ---- Arguments ---- */

static fl_status check_linear(const fl_call *call, const fl_linear_parameters *given, fl_rule floats,
                              fl_projection *p) {
    fl_stored_weight w;
    FL_TRY(fl_check_weight(call, &given->weight, p->in, p->out, floats, &w));
    FL_REQUIRE(call, !w.transposed && !given->lora.a, "weight is transposed or has LoRA, but must be plain");
    p->out = w.out;
    if (w.format->is_float) {
        FL_REQUIRE(call, call->device.type != FL_CPU || call->context->matmul,
                   "weight is in float, and so needs a matmul callback on the CPU");
        p->weight = w.data;
    } else {
        FL_REQUIRE(call, given->weight.format == FL_INT8_WEIGHT,
                   "weight is in %s, but must be in float or int8", w.format->name);
        FL_REQUIRE(call, given->input_step >= FLT_MIN && given->input_step <= FLT_MAX,
                   "input_step is %g, but must be a positive, normal float32", given->input_step);
        p->levels = (fl_levels){w.data.data, w.data.stride, 0, NULL};
        p->weight_steps = w.scales, p->input_step = given->input_step;
    }
    return fl_check_rows(call, "bias", given->bias, floats | FL_OPTIONAL, FL_SHAPE(p->out), &p->bias);
}

fl_status fl_check_projection(const fl_call *call, const char *name, const fl_linear_parameters *given,
                              int64_t in, int64_t out, fl_rule floats, fl_projection *p) {
    *p = (fl_projection){.in = in, .out = out};
    return fl_within(call, name, check_linear(call, given, floats, p));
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
    const fl_matmul_problem gemm = {
        s->rows, p->out, {{p->in, x, p->weight, .b_transposed = true}}, .c = y, .bias = p->bias};
    if (function == FL_NO_FUNCTION) return fl_multiply(s, gemm);
    fl_activated_matmul_problem activated = {{gemm},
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
    fl_int8_matmul_problem gemms[FL_MAX_INT8_GEMMS];
    for (int i = 0; i < count; i++)
        gemms[i] = (fl_int8_matmul_problem){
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
    return FL_RESERVING_STEP(s, int8_matmul, gemms, count);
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
    FL_TRY(fl_check(call, "linear.weight_step", a->linear.weight.scales, FL_DTYPE(FL_FLOAT32),
                    FL_SHAPE(FL_ANY)));
    FL_TRY(fl_check_projection(call, "linear", &a->linear, fl_last_size(a->x), FL_ANY, FL_FLOATS, &l.linear));

    fl_tensor like_y = *a->x;
    like_y.shape[like_y.ndim - 1] = l.linear.out;
    FL_TRY(fl_check_rows(call, "y", a->y, FL_DTYPE(s.dtype) | FL_OUTPUT, fl_shape_of(&like_y), &l.y));
    return s.rows ? fl_run_sequence(&s, run_alone, &l) : FL_OK;
}

#define FL_ARGS fl_int8_linear_args
FL_OPERATION(int8_linear, FL_IN(x), FL_STRUCT(linear, fl_linear_table), FL_OUT(y))
