#include <math.h>

#include "ops/check.h"

fl_status fl_check_eps(const fl_call *call, const char *name, float eps) {
    FL_REQUIRE(call, isfinite(eps) && eps >= 0, "%s is %g, but must be finite and not negative", name, eps);
    return FL_OK;
}

fl_status fl_norm_forward(fl_context *context, const fl_norm_forward_args *a) {
    fl_call call;
    FL_TRY(fl_begin(&call, context, "x", a->x, 1));
    fl_norm_forward_problem p = {
        .rows = fl_row_count(a->x),
        .width = fl_last_size(a->x),
        .stats = fl_data(a->stats),
        .eps = a->eps,
        .weight_offset = a->weight_offset,
        .centered = a->centered,
        .cast_before_weight = a->cast_before_weight,
    };
    const fl_shape shape = fl_shape_of(a->x), row = FL_SHAPE(p.width);
    const fl_rule like_x = FL_DTYPE(a->x->dtype);

    FL_TRY(fl_check_rows(&call, "x", a->x, like_x, shape, &p.x));
    FL_TRY(fl_check_rows(&call, "residual", a->residual, like_x | FL_OPTIONAL, shape, &p.residual));
    FL_TRY(fl_check_rows(&call, "weight", a->weight, FL_FLOATS | FL_OPTIONAL, row, &p.weight));
    FL_TRY(fl_check_rows(&call, "bias", a->bias, FL_FLOATS | FL_OPTIONAL, row, &p.bias));
    FL_TRY(fl_check_rows(&call, "y", a->y, FL_FLOATS | FL_OUTPUT, shape, &p.y));
    FL_REQUIRE(&call, a->residual || !a->sum, "sum was given without residual");
    if (a->residual) FL_TRY(fl_check_rows(&call, "sum", a->sum, like_x | FL_OUTPUT, shape, &p.sum));
    FL_TRY(fl_check(&call, "stats", a->stats, FL_DTYPE(FL_FLOAT32) | FL_OPTIONAL | FL_OUTPUT | FL_CONTIGUOUS,
                    FL_SHAPE(p.rows, 2)));
    FL_TRY(fl_check_eps(&call, "eps", a->eps));

    if (p.rows == 0 || p.width == 0) return FL_OK;
    FL_RETURN_ON_DEVICE(&call, call.backend->norm_forward(&call, &p));
}

fl_status fl_norm_backward(fl_context *context, const fl_norm_backward_args *a) {
    const char *kept_name = a->y ? "y" : "x";
    const fl_tensor *kept = a->y ? a->y : a->x;
    fl_call call;
    FL_TRY(fl_begin(&call, context, kept_name, kept, 1));
    FL_REQUIRE(&call, !(a->x && a->y), "x and y were both given, but the backward pass takes one");
    fl_norm_backward_problem p = {
        .rows = fl_row_count(kept),
        .width = fl_last_size(kept),
        .stats = fl_data(a->stats),
        .weight_offset = a->weight_offset,
        .centered = a->centered,
        .from_output = a->y != NULL,
    };
    const fl_shape shape = fl_shape_of(kept), row = FL_SHAPE(p.width);
    const fl_rule like_kept = FL_DTYPE(kept->dtype);

    FL_TRY(fl_check_rows(&call, kept_name, kept, like_kept, shape, &p.x));
    FL_TRY(fl_check_rows(&call, "dy", a->dy, a->y ? like_kept : FL_FLOATS, shape, &p.dy));
    FL_TRY(fl_check_rows(&call, "dx", a->dx, (a->y ? FL_FLOATS : like_kept) | FL_OUTPUT, shape, &p.dx));
    FL_TRY(fl_check_rows(&call, "dsum", a->dsum, FL_DTYPE(p.dx.dtype) | FL_OPTIONAL, shape, &p.dsum));
    FL_TRY(fl_check_rows(&call, "weight", a->weight, FL_FLOATS | FL_OPTIONAL, row, &p.weight));
    FL_TRY(fl_check_rows(&call, "bias", a->bias, FL_FLOATS | FL_OPTIONAL, row, &p.bias));
    FL_TRY(fl_check(&call, "stats", a->stats, FL_DTYPE(FL_FLOAT32) | FL_CONTIGUOUS, FL_SHAPE(p.rows, 2)));
    FL_TRY(fl_check_rows(&call, "dweight", a->dweight, FL_FLOATS | FL_OPTIONAL | FL_OUTPUT, row, &p.dweight));
    FL_TRY(fl_check_rows(&call, "dbias", a->dbias, FL_FLOATS | FL_OPTIONAL | FL_OUTPUT, row, &p.dbias));

    /* With no rows there are still weight gradients to zero. */
    if (p.width == 0) return FL_OK;
    FL_RETURN_ON_DEVICE(&call, call.backend->norm_backward(&call, &p));
}

#define FL_ARGS fl_norm_forward_args
FL_OPERATION(norm_forward, FL_IN(x), FL_IN(residual), FL_IN(weight), FL_IN(bias), FL_IN(eps),
             FL_IN(weight_offset), FL_IN(centered), FL_IN(cast_before_weight), FL_OUT(y), FL_OUT(sum),
             FL_OUT(stats))
#undef FL_ARGS

#define FL_ARGS fl_norm_backward_args
FL_OPERATION(norm_backward, FL_IN(dy), FL_IN(dsum), FL_IN(x), FL_IN(y), FL_IN(weight), FL_IN(bias),
             FL_IN(stats), FL_IN(weight_offset), FL_IN(centered), FL_OUT(dx), FL_OUT(dweight), FL_OUT(dbias))
#undef FL_ARGS
