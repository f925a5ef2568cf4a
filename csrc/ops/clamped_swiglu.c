#include <inttypes.h>
#include <math.h>

#include "ops/check.h"

/* `result` is y or dy. */
static fl_status check(fl_call *call, fl_context *context, const fl_clamped_swiglu_inputs *in,
                       const char *name, const fl_tensor *result, fl_rule flags,
                       fl_clamped_swiglu_problem *p) {
    FL_TRY(fl_begin(call, context, "x", in->x, 1));
    const int64_t width = fl_last_size(in->x);
    FL_REQUIRE(call, width % 2 == 0, "x has %" PRId64 " columns, but needs an even number", width);
    FL_REQUIRE(call, in->limit > 0, "limit is %g, but must be positive", in->limit);
    FL_REQUIRE(call, isfinite(in->sharpness), "sharpness is %g, but must be finite", in->sharpness);
    FL_REQUIRE(call, isfinite(in->up_offset), "up_offset is %g, but must be finite", in->up_offset);
    *p = (fl_clamped_swiglu_problem){.rows = fl_row_count(in->x),
                                     .cols = width / 2,
                                     .limit = in->limit,
                                     .sharpness = in->sharpness,
                                     .up_offset = in->up_offset,
                                     .gradient_limit = in->inclusive ? in->limit : nextafterf(in->limit, 0),
                                     .interleaved = in->interleaved};
    FL_TRY(fl_check_rows(call, "x", in->x, FL_FLOATS, fl_shape_of(in->x), &p->x));

    int64_t sizes[FL_MAX_DIMS];
    for (int i = 0; i < in->x->ndim; i++) sizes[i] = i == in->x->ndim - 1 ? p->cols : in->x->shape[i];
    return fl_check_rows(call, name, result, FL_DTYPE(p->x.dtype) | flags, (fl_shape){in->x->ndim, sizes},
                         flags & FL_OUTPUT ? &p->y : &p->dy);
}

static fl_status run(fl_call *call, const fl_clamped_swiglu_problem *p) {
    if (p->rows == 0 || p->cols == 0) return FL_OK;
    FL_RETURN_ON_DEVICE(call, call->backend->clamped_swiglu(call, p));
}

fl_status fl_clamped_swiglu_forward(fl_context *context, const fl_clamped_swiglu_forward_args *a) {
    fl_call call;
    fl_clamped_swiglu_problem p;
    FL_TRY(check(&call, context, &a->in, "y", a->y, FL_OUTPUT, &p));
    return run(&call, &p);
}

fl_status fl_clamped_swiglu_backward(fl_context *context, const fl_clamped_swiglu_backward_args *a) {
    fl_call call;
    fl_clamped_swiglu_problem p;
    FL_TRY(check(&call, context, &a->in, "dy", a->dy, 0, &p));
    FL_TRY(fl_check_rows(&call, "dx", a->dx, FL_DTYPE(p.x.dtype) | FL_OUTPUT, fl_shape_of(a->in.x), &p.dx));
    return run(&call, &p);
}

#define INPUTS                                                                                               \
    FL_IN_AT(in, x), FL_IN_AT(in, limit), FL_IN_AT(in, sharpness), FL_IN_AT(in, up_offset),                  \
        FL_IN_AT(in, interleaved), FL_IN_AT(in, inclusive)

#define FL_ARGS fl_clamped_swiglu_forward_args
FL_OPERATION(clamped_swiglu_forward, INPUTS, FL_OUT(y))
#undef FL_ARGS

#define FL_ARGS fl_clamped_swiglu_backward_args
FL_OPERATION(clamped_swiglu_backward, FL_IN(dy), INPUTS, FL_OUT(dx))
#undef FL_ARGS
