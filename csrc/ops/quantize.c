/* Fake quantisation, and the two statistics that calibrate its ranges. */
#include <inttypes.h>
#include <math.h>
#include <string.h>

#include "ops/check.h"

#define MAX_BINS (1 << 24) /* float32 holds every bin's number exactly */

/* A range for the whole of x, or one for each row. */
static fl_status check_amax(const fl_call *call, const fl_tensor *amax, fl_rule rule, const fl_tensor *x,
                            bool *per_row) {
    *per_row = amax && amax->ndim > 0 && x->ndim > 1;
    return fl_check(call, "amax", amax, rule | FL_DTYPE(FL_FLOAT32) | FL_CONTIGUOUS,
                    (fl_shape){*per_row ? x->ndim - 1 : 0, x->shape});
}

/* ---- Fake quantisation ---- */

static fl_status check_inputs(fl_call *call, fl_context *context, const fl_tensor *x, const fl_tensor *amax,
                              fl_fake_quantize_problem *p) {
    FL_TRY(fl_begin(call, context, "x", x, 0));
    *p = (fl_fake_quantize_problem){.rows = fl_row_count(x), .cols = fl_last_size(x), .amax = fl_data(amax)};
    FL_TRY(fl_check_rows(call, "x", x, FL_FLOATS, fl_shape_of(x), &p->x));
    return check_amax(call, amax, 0, x, &p->per_row);
}

static fl_status fake_quantize(fl_call *call, fl_fake_quantize_problem *p) {
    if (p->rows == 0 || p->cols == 0) return FL_OK;

    /* Gapless operands with one range are one long row, which vectorises whatever the width. */
    if (!p->per_row && p->x.stride == p->cols && p->out.stride == p->cols &&
        (!p->dy.data || p->dy.stride == p->cols)) {
        p->cols *= p->rows;
        p->rows = 1;
        p->x.stride = p->dy.stride = p->out.stride = 0;
    }
    FL_RETURN_ON_DEVICE(call, call->backend->fake_quantize(call, p));
}

fl_status fl_fake_quantize_forward(fl_context *context, const fl_fake_quantize_forward_args *a) {
    fl_call call;
    fl_fake_quantize_problem p;
    FL_TRY(check_inputs(&call, context, a->x, a->amax, &p));
    FL_TRY(fl_check_rows(&call, "y", a->y, FL_DTYPE(p.x.dtype) | FL_OUTPUT, fl_shape_of(a->x), &p.out));
    return fake_quantize(&call, &p);
}

fl_status fl_fake_quantize_backward(fl_context *context, const fl_fake_quantize_backward_args *a) {
    fl_call call;
    fl_fake_quantize_problem p;
    FL_TRY(check_inputs(&call, context, a->x, a->amax, &p));
    const fl_rule like_x = FL_DTYPE(p.x.dtype);
    FL_TRY(fl_check_rows(&call, "dy", a->dy, like_x, fl_shape_of(a->x), &p.dy));
    FL_TRY(fl_check_rows(&call, "dx", a->dx, like_x | FL_OUTPUT, fl_shape_of(a->x), &p.out));
    return fake_quantize(&call, &p);
}

/* ---- Calibration ---- */

static fl_status check_selection(fl_call *call, fl_context *context, const fl_tensor *x,
                                 const fl_tensor *mask, fl_selection *selection) {
    FL_TRY(fl_begin(call, context, "x", x, mask ? 1 : 0));
    *selection = (fl_selection){.rows = fl_row_count(x), .cols = fl_last_size(x)};
    FL_TRY(fl_check_rows(call, "x", x, FL_FLOATS, fl_shape_of(x), &selection->x));
    if (!mask) return FL_OK;

    const bool of_rows = mask->ndim == x->ndim && fl_last_size(mask) == 1;
    int64_t sizes[FL_MAX_DIMS];
    memcpy(sizes, x->shape, x->ndim * sizeof *sizes);
    if (of_rows) sizes[x->ndim - 1] = 1;
    *(of_rows ? &selection->row_mask : &selection->element_mask) = mask->data;
    return fl_check(call, "mask", mask, FL_DTYPE(FL_BOOL) | FL_CONTIGUOUS, (fl_shape){x->ndim, sizes});
}

fl_status fl_absolute_max(fl_context *context, const fl_absolute_max_args *a) {
    fl_call call;
    fl_absolute_max_problem p = {.amax = fl_data(a->amax)};
    FL_TRY(check_selection(&call, context, a->x, a->mask, &p.in));
    FL_TRY(check_amax(&call, a->amax, FL_OUTPUT, a->x, &p.per_row));

    if (p.per_row && p.in.rows == 0) return FL_OK;
    FL_RETURN_ON_DEVICE(&call, call.backend->absolute_max(&call, &p));
}

fl_status fl_histogram(fl_context *context, const fl_histogram_args *a) {
    fl_call call;
    fl_histogram_problem p = {.bin_width = a->bin_width, .counts = fl_data(a->counts)};
    FL_TRY(check_selection(&call, context, a->x, a->mask, &p.in));
    FL_TRY(fl_check(&call, "counts", a->counts, FL_DTYPE(FL_INT64) | FL_OUTPUT | FL_CONTIGUOUS,
                    FL_SHAPE(FL_ANY)));
    const int64_t bins = a->counts->shape[0];
    FL_REQUIRE(&call, bins >= 1 && bins <= MAX_BINS, "counts has %" PRId64 " bins, but must have 1 to %d",
               bins, MAX_BINS);
    FL_REQUIRE(&call, isfinite(a->bin_width) && a->bin_width > 0,
               "bin_width is %g, but must be finite and positive", a->bin_width);
    p.bins = (int)bins;

    if (p.in.rows == 0 || p.in.cols == 0) return FL_OK;
    FL_RETURN_ON_DEVICE(&call, call.backend->histogram(&call, &p));
}

#define FL_ARGS fl_fake_quantize_forward_args
FL_OPERATION(fake_quantize_forward, FL_IN(x), FL_IN(amax), FL_OUT(y))
#undef FL_ARGS

#define FL_ARGS fl_fake_quantize_backward_args
FL_OPERATION(fake_quantize_backward, FL_IN(dy), FL_IN(x), FL_IN(amax), FL_OUT(dx))
#undef FL_ARGS

#define FL_ARGS fl_absolute_max_args
FL_OPERATION(absolute_max, FL_IN(x), FL_IN(mask), FL_OUT(amax))
#undef FL_ARGS

#define FL_ARGS fl_histogram_args
FL_OPERATION(histogram, FL_IN(x), FL_IN(mask), FL_IN(bin_width), FL_IN_OUT(counts))
#undef FL_ARGS
