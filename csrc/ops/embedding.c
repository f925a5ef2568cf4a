#include <inttypes.h>

#include "ops/check.h"

static fl_status check_sorted(const fl_call *call, const fl_embedding_problem *p) {
    for (int64_t i = 1; call->device.type == FL_CPU && i < p->rows; i++) {
        const int64_t id = fl_index_at(p->ids, i), before = fl_index_at(p->ids, i - 1);
        if (id < before)
            return fl_fail(call->context, FL_ERROR_INDEX,
                           "ids[%" PRId64 "] is %" PRId64 " after %" PRId64 ", but ids must be sorted", i, id,
                           before);
    }
    return FL_OK;
}

fl_status fl_embedding_backward(fl_context *context, const fl_embedding_backward_args *a) {
    fl_call call;
    FL_TRY(fl_begin(&call, context, "dy", a->dy, 1));
    fl_embedding_problem p = {
        .rows = fl_row_count(a->dy), .width = fl_last_size(a->dy), .padding_id = a->padding_id};
    FL_TRY(fl_check_rows(&call, "dy", a->dy, FL_FLOATS, fl_shape_of(a->dy), &p.dy));
    FL_TRY(fl_check(&call, "ids", a->ids, FL_INTEGERS | FL_CONTIGUOUS, FL_SHAPE(p.rows)));
    FL_TRY(fl_check(&call, "order", a->order, FL_INTEGERS | FL_CONTIGUOUS, FL_SHAPE(p.rows)));
    FL_TRY(fl_check_rows(&call, "dweight", a->dweight, FL_FLOATS | FL_OUTPUT, FL_SHAPE(FL_ANY, p.width),
                         &p.dweight));
    p.ids = fl_indices_of(a->ids), p.order = fl_indices_of(a->order), p.vocab = a->dweight->shape[0];
    if (p.rows == 0 || p.width == 0) return FL_OK;
    FL_TRY(check_sorted(&call, &p));
    FL_RETURN_ON_DEVICE(&call, call.backend->embedding_backward(&call, &p));
}

#define FL_ARGS fl_embedding_backward_args
FL_OPERATION(embedding_backward, FL_IN(dy), FL_IN(ids), FL_IN(order), FL_IN(padding_id), FL_IN_OUT(dweight))
#undef FL_ARGS
