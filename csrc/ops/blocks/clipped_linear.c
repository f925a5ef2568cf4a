/* Linears that clamp what they read and what they make, as in Gemma 4's vision tower:
 *
 *     y = clamp(linear(clamp(x)))
 *
 * Any LoRA is inside both clamps. The bounds are in device memory, so the host cannot tell whether two
 * Linears read the same values. Each therefore takes the steps of linear.h as a group of its own. The
 * backward pass finds the input's mask from x. A y that lies on a bound may have been made there or moved
 * there, and a saved bit tells which. */
#include "ops/blocks/linear.h"

static const fl_rows none;

/* One Linear of a staged group, with its block of LoRA's matrices. */
static fl_group alone(const fl_group *g, fl_linear l) {
    fl_group own = {.count = 1,
                    .width = g->width,
                    .transposed = g->transposed,
                    .has_dropout = l.dropout.seed,
                    .is_packed = g->is_packed,
                    .t = fl_rows_from(g->t, 0, l.first_rank),
                    .whole = l};
    own.whole.b = fl_rows_from(g->whole.b, l.first, l.first_rank);
    if (l.da.data) own.whole.da = fl_rows_from(g->whole.da, l.first_rank, 0);
    if (l.db.data) own.whole.db = fl_rows_from(g->whole.db, l.first, l.first_rank);
    l.first = l.first_rank = own.whole.first = own.whole.first_rank = 0;
    own.linears[0] = l;
    return own;
}

static fl_status clamp(fl_sequence *s, int64_t cols, fl_bounds bounds, fl_clamp_problem p) {
    p.rows = s->rows, p.cols = cols, p.bounds = bounds;
    return FL_STEP(s, clamp, &p);
}

fl_status fl_clipped_forward(fl_sequence *s, const fl_group *g, const fl_clip *clips, fl_rows x, fl_rows y) {
    const size_t mark = fl_mark(s);
    const fl_rows clamped = fl_push_activation(s, g->width);
    for (int i = 0; i < g->count; i++) {
        fl_group own = alone(g, g->linears[i]);
        const fl_rows own_y = fl_rows_from(y, 0, g->linears[i].first);
        FL_TRY(clamp(s, g->width, clips[i].input, (fl_clamp_problem){.x = x, .out = clamped}));
        FL_TRY(fl_lora_down(s, &own, clamped));
        FL_TRY(fl_multiply(s, fl_forward_gemm(s, &own, &own.whole, clamped, own_y)));
        FL_TRY(clamp(s, own.whole.cols, clips[i].output,
                     (fl_clamp_problem){.x = own_y, .out = own_y, .moved = clips[i].moved}));
    }
    fl_pop(s, mark);
    return FL_OK;
}

fl_status fl_clipped_backward(fl_sequence *s, const fl_group *g, const fl_clip *clips, fl_rows x, fl_rows y,
                              fl_rows dy, fl_rows dx) {
    if (!dx.data && !fl_is_trained(g)) return FL_OK;
    const size_t mark = fl_mark(s);
    for (int i = 0; i < g->count; i++) {
        fl_group own = alone(g, g->linears[i]);
        const fl_rows own_y = fl_rows_from(y, 0, g->linears[i].first);
        const fl_rows own_dy = fl_rows_from(dy, 0, g->linears[i].first);
        const fl_rows clamped = fl_push_activation(s, g->width); /* and before that, its gradient */
        FL_TRY(clamp(
            s, own.whole.cols, clips[i].output,
            (fl_clamp_problem){
                .x = own_y, .dy = own_dy, .out = own_dy, .share = clips[i].share, .moved = clips[i].moved}));
        if (dx.data) {
            FL_TRY(fl_input_gradient(s, &own, own_dy, none, clamped));
            FL_TRY(
                clamp(s, g->width, clips[i].input,
                      (fl_clamp_problem){
                          .x = x, .dy = clamped, .out = dx, .share = clips[i].share, .accumulate = i > 0}));
        }
        if (fl_reads_input(&own))
            FL_TRY(clamp(s, g->width, clips[i].input, (fl_clamp_problem){.x = x, .out = clamped}));
        FL_TRY(fl_parameter_gradients(s, &own, own_dy, clamped));
        fl_pop(s, mark);
    }
    return FL_OK;
}
