#include "ops/loss.h"

#include <inttypes.h>
#include <math.h>

#define PACKED_FLOAT32 (FL_DTYPE(FL_FLOAT32) | FL_CONTIGUOUS)

static fl_status check_options(const fl_call *call, const fl_loss_options *o) {
    FL_REQUIRE(call, o->reduction >= FL_REDUCE_NONE && o->reduction <= FL_REDUCE_MEAN,
               "reduction is %" PRId64 ", but must be 0 (none), 1 (sum) or 2 (mean)", o->reduction);
    FL_REQUIRE(call, o->label_smoothing >= 0 && o->label_smoothing <= 1,
               "label_smoothing is %g, but must be between 0 and 1", o->label_smoothing);
    FL_REQUIRE(call, isfinite(o->z_loss) && o->z_loss >= 0,
               "z_loss is %g, but must be finite and not negative", o->z_loss);
    FL_REQUIRE(call, isfinite(o->softcap) && o->softcap >= 0,
               "softcap is %g, but must be positive and finite", o->softcap);
    FL_REQUIRE(call, isfinite(o->logit_scale) && o->logit_scale > 0,
               "logit_scale is %g, but must be positive and finite", o->logit_scale);
    return FL_OK;
}

fl_status fl_check_loss(const fl_call *call, const fl_tensor *input, int64_t vocab, const fl_loss_inputs *in,
                        fl_loss_problem *p) {
    const fl_loss_options *options = &in->options;
    *p = (fl_loss_problem){
        .rows = fl_row_count(input),
        .cols = vocab,
        .vocab = vocab,
        .target = fl_indices_of(in->target),
        .options = *options,
        .grad_scale = options->logit_scale,
    };
    const fl_shape per_row = {input->ndim - 1, input->shape};

    FL_REQUIRE(call, vocab > 0 && vocab <= FL_MAX_COUNT,
               "the vocabulary has %" PRId64 " entries, but must have 1 to 2^30", vocab);
    FL_REQUIRE(call, p->rows <= INT32_MAX, "there are %" PRId64 " rows, but there must be fewer than 2^31",
               p->rows);
    FL_TRY(check_options(call, options));
    FL_TRY(fl_check(call, "target", in->target, FL_INTEGERS | FL_CONTIGUOUS, per_row));
    FL_TRY(fl_check_rows(call, "class_weight", in->class_weight, PACKED_FLOAT32 | FL_OPTIONAL,
                         FL_SHAPE(vocab), &p->class_weight));

    for (int64_t row = 0; call->device.type == FL_CPU && row < p->rows; row++) {
        const int64_t label = fl_index_at(p->target, row);
        if (label != options->ignore_index && (label < 0 || label >= vocab))
            return fl_fail(call->context, FL_ERROR_INDEX,
                           "target %" PRId64 " (row %" PRId64 ") is outside the vocabulary of %" PRId64
                           " and is not ignore_index (%" PRId64 ")",
                           label, row, vocab, options->ignore_index);
    }
    return FL_OK;
}

/* The loss and the entropy, or their gradients, and the statistics. */
static fl_status check_results(const fl_call *call, const fl_tensor *target, const fl_tensor *loss,
                               const fl_tensor *entropy, const fl_tensor *stats, bool forward,
                               fl_loss_problem *p) {
    const bool reduced = p->options.reduction != FL_REDUCE_NONE;
    const fl_shape shape = reduced ? (fl_shape){0, NULL} : fl_shape_of(target);
    const fl_rule rule = PACKED_FLOAT32 | (forward ? FL_OUTPUT : 0);
    FL_REQUIRE(call, !(entropy && reduced), "reduction is %" PRId64 ", but the entropy needs 0 (none)",
               p->options.reduction);
    FL_TRY(fl_check(call, forward ? "loss" : "dloss", loss, rule, shape));
    FL_TRY(fl_check(call, forward ? "entropy" : "dentropy", entropy, rule | FL_OPTIONAL, shape));
    p->stats = fl_data(stats);
    return fl_check(call, "stats", stats, rule, FL_SHAPE(p->rows, sizeof(fl_row_stats) / sizeof(float)));
}

fl_status fl_check_loss_outputs(const fl_call *call, const fl_tensor *target, const fl_loss_outputs *out,
                                fl_loss_problem *p) {
    p->entropy = fl_data(out->entropy), p->argmax = fl_data(out->argmax);
    FL_TRY(check_results(call, target, out->loss, out->entropy, out->stats, true, p));
    return fl_check(call, "argmax", out->argmax,
                    FL_DTYPE(target->dtype) | FL_OPTIONAL | FL_OUTPUT | FL_CONTIGUOUS, fl_shape_of(target));
}

fl_status fl_check_loss_upstream(const fl_call *call, const fl_tensor *target,
                                 const fl_loss_upstream *upstream, fl_loss_problem *p) {
    p->dentropy = fl_data(upstream->dentropy);
    return check_results(call, target, upstream->dloss, upstream->dentropy, upstream->stats, false, p);
}

fl_status fl_reduce_loss(const fl_call *call, const fl_loss_problem *p, float *total) {
    const fl_loss_total_problem sum = {p->loss,    p->rows, p->rows, p->vocab, p->target,
                                       p->options, 1,       false,   total};
    return call->backend->loss_total(call, &sum);
}

fl_status fl_spread_dloss(const fl_call *call, const fl_loss_problem *p, const float *dloss, float scale,
                          float *factor) {
    const fl_loss_total_problem share = {dloss,      dloss != NULL, p->rows, p->vocab, p->target,
                                         p->options, scale,         true,    factor};
    return call->backend->loss_total(call, &share);
}

/* The caller may have mixed a bad label's NaN into the gradient of any row, so the gate shuts for them all.
 */
fl_status fl_set_upstream(const fl_call *call, fl_loss_problem *p, const float *dloss, float *factor) {
    const bool per_row = p->options.reduction == FL_REDUCE_NONE;
    p->upstream = per_row ? dloss : factor;
    p->upstream_stride = per_row;
    p->gate = per_row ? factor : NULL;
    return fl_spread_dloss(call, p, per_row ? NULL : dloss, 1, factor);
}
