#include "ops/loss.h"

static fl_status forward(const fl_call *call, fl_loss_problem *p, float *loss) {
    const bool reduced = p->options.reduction != FL_REDUCE_NONE;
    void *row_losses;
    FL_TRY(fl_reserve(call, 1, (size_t[]){reduced ? p->rows * sizeof(float) : 0}, &row_losses));
    p->loss = reduced ? row_losses : loss;
    if (p->rows > 0) FL_TRY(call->backend->loss(call, p));
    return reduced ? fl_reduce_loss(call, p, loss) : FL_OK;
}

static fl_status backward(const fl_call *call, fl_loss_problem *p, const float *dloss) {
    void *factor;
    FL_TRY(fl_reserve(call, 1, (size_t[]){sizeof(float)}, &factor));
    FL_TRY(fl_set_upstream(call, p, dloss, factor));
    return call->backend->loss(call, p);
}

fl_status fl_cross_entropy_forward(fl_context *context, const fl_cross_entropy_forward_args *a) {
    fl_call call;
    fl_loss_problem p;
    FL_TRY(fl_begin(&call, context, "logits", a->logits, 1));
    FL_TRY(fl_check_loss(&call, a->logits, fl_last_size(a->logits), &a->in, &p));
    FL_TRY(fl_check_loss_outputs(&call, a->in.target, &a->out, &p));
    FL_TRY(fl_check_rows(&call, "logits", a->logits, FL_FLOATS, fl_shape_of(a->logits), &p.logits));
    FL_RETURN_ON_DEVICE(&call, forward(&call, &p, a->out.loss->data));
}

fl_status fl_cross_entropy_backward(fl_context *context, const fl_cross_entropy_backward_args *a) {
    fl_call call;
    fl_loss_problem p;
    FL_TRY(fl_begin(&call, context, "logits", a->logits, 1));
    FL_TRY(fl_check_loss(&call, a->logits, fl_last_size(a->logits), &a->in, &p));
    FL_TRY(fl_check_loss_upstream(&call, a->in.target, &a->upstream, &p));
    const fl_shape shape = fl_shape_of(a->logits);
    FL_TRY(fl_check_rows(&call, "logits", a->logits, FL_FLOATS, shape, &p.logits));
    FL_TRY(
        fl_check_rows(&call, "dlogits", a->dlogits, FL_DTYPE(p.logits.dtype) | FL_OUTPUT, shape, &p.dlogits));
    if (p.rows == 0) return FL_OK;
    FL_RETURN_ON_DEVICE(&call, backward(&call, &p, a->upstream.dloss->data));
}

#define FL_ARGS fl_cross_entropy_forward_args
FL_OPERATION(cross_entropy_forward, FL_IN(logits), FL_LOSS_INPUTS(in), FL_LOSS_OUTPUTS)
#undef FL_ARGS

#define FL_ARGS fl_cross_entropy_backward_args
FL_OPERATION(cross_entropy_backward, FL_LOSS_UPSTREAM, FL_IN(logits), FL_LOSS_INPUTS(in), FL_OUT(dlogits))
#undef FL_ARGS
