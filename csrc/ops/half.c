#include "ops/half.h"

#include <inttypes.h>

/* Attention's dropout is site 0, and the Linears come next. */
#define RESIDUAL_SITE (FL_HALF_LINEARS + 1)

static bool has_post_norm(const fl_half *h) { return h->post_norm.weight.data != NULL; }

/* Within the sequence: the back end knows its device only once that has been entered. */
static void note_pace(fl_sequence *s, const fl_half *h) {
    const fl_backend *backend = s->call.backend;
    s->host_bound = backend->is_host_bound && backend->is_host_bound(&s->call, s->rows, h->width);
}

/* ---- Arguments ---- */

fl_status fl_check_activation(const fl_sequence *s, const char *name, const fl_tensor *t, fl_rule flags,
                              int64_t cols, fl_rows *view) {
    FL_TRY(fl_check_rows(&s->call, name, t, FL_DTYPE(s->dtype) | FL_CONTIGUOUS | flags,
                         FL_SHAPE(s->rows, cols), view));
    return (uintptr_t)view->data % 16 ? fl_fail_layout(&s->call, name, t, "start on a multiple of 16 bytes")
                                      : FL_OK;
}

#define CHECK_NORM(call, in, h, name)                                                                        \
    fl_check_half_norm(call, #name ".weight", #name ".bias", #name ".eps", &in->name, h->width, &h->name)

fl_status fl_check_half_norm(const fl_call *call, const char *weight, const char *bias, const char *eps,
                             const fl_norm_parameters *from, int64_t width, fl_half_norm *norm) {
    *norm = (fl_half_norm){.eps = from->eps,
                           .weight_offset = from->weight_offset,
                           .centered = from->centered,
                           .cast_before_weight = from->cast_before_weight};
    FL_TRY(fl_check_eps(call, eps, from->eps));
    FL_TRY(
        fl_check_rows(call, weight, from->weight, FL_FLOATS | FL_OPTIONAL, FL_SHAPE(width), &norm->weight));
    return fl_check_rows(call, bias, from->bias, FL_FLOATS | FL_OPTIONAL, FL_SHAPE(width), &norm->bias);
}

fl_status fl_check_core_width(const fl_sequence *s, const fl_half *h, int64_t cols) {
    FL_REQUIRE(&s->call, h->output.width == cols,
               "output.weight reads %" PRId64 " features, but must read %" PRId64, h->output.width, cols);
    return FL_OK;
}

static fl_status check_inputs(fl_sequence *s, fl_context *context, const fl_half_inputs *in, fl_half *h) {
    fl_call *call = &s->call;
    FL_TRY(fl_begin(call, context, "x", in->x, 1));
    FL_REQUIRE(call, in->dtype >= FL_FLOAT32 && in->dtype <= FL_FLOAT16,
               "dtype is %" PRId64 ", but must be 0 (float32), 1 (bfloat16) or 2 (float16)", in->dtype);
    FL_REQUIRE(call, call->device.type != FL_CPU || context->matmul,
               "a half layer needs a matmul callback on the CPU");
    s->rows = fl_row_count(in->x), s->dtype = (fl_dtype)in->dtype, s->allow_tf32 = in->allow_tf32;
    *h = (fl_half){.width = fl_last_size(in->x)};
    FL_REQUIRE(call, s->rows > 0 && s->rows <= INT32_MAX,
               "x has %" PRId64 " rows, but must have 1 to 2^31 - 1", s->rows);

    FL_TRY(fl_check_rows(call, "x", in->x, fl_sum_dtypes(s->dtype), fl_shape_of(in->x), &h->x));
    FL_TRY(CHECK_NORM(call, in, h, norm));
    FL_TRY(CHECK_NORM(call, in, h, post_norm));
    FL_REQUIRE(call, has_post_norm(h) || !in->post_norm.bias, "post_norm.bias was given without its weight");
    FL_TRY(fl_check_dropout(call, "residual_dropout", in->residual_dropout, in->seed, &h->dropout));

    int count = FL_HALF_INPUTS;
    while (count > 1 && !in->linears[count - 1].weight) {
        const fl_linear_parameters *unused = &in->linears[--count];
        FL_REQUIRE(call, !unused->bias && !unused->lora_a && !unused->lora_b,
                   "inputs[%d] was given a bias or LoRA without a weight", count);
    }
    FL_TRY(fl_check_group(call, in, 0, count, h->width, &h->inputs));
    FL_TRY(fl_check_group(call, in, FL_HALF_INPUTS, 1, FL_ANY, &h->output));
    FL_REQUIRE(call, h->output.whole.cols == h->width,
               "output.weight makes %" PRId64 " features, but x has %" PRId64, h->output.whole.cols,
               h->width);
    return FL_OK;
}

static fl_status check_saved(const fl_sequence *s, const fl_half_saved *saved, fl_rule flags, fl_half *h) {
    const bool post = has_post_norm(h);
    FL_TRY(fl_check(&s->call, "stats", saved->stats, FL_DTYPE(FL_FLOAT32) | FL_CONTIGUOUS | flags,
                    FL_SHAPE(1 + post, s->rows, 2)));
    h->norm.stats = fl_data(saved->stats);
    if (saved->stats) h->post_norm.stats = h->norm.stats + 2 * s->rows;
    FL_TRY(fl_check_activation(s, "projected", saved->projected, flags, h->inputs.whole.cols, &h->projected));
    FL_REQUIRE(&s->call, post || !saved->branch, "branch was given without post_norm");
    if (post) FL_TRY(fl_check_activation(s, "branch", saved->branch, flags, h->width, &h->branch));

    const int64_t input_ranks = h->inputs.whole.padded_rank,
                  ranks = input_ranks + h->output.whole.padded_rank;
    FL_REQUIRE(&s->call, ranks || !saved->lowered, "lowered was given without LoRA");
    if (ranks) FL_TRY(fl_check_activation(s, "lowered", saved->lowered, flags, ranks, &h->inputs.t));
    h->output.t = fl_rows_from(h->inputs.t, 0, input_ranks);

    const int64_t input_size = h->inputs.whole.cols * h->width;
    FL_TRY(fl_check_rows(&s->call, "weights", saved->weights, FL_DTYPE(s->dtype) | FL_OPTIONAL | flags,
                         FL_SHAPE(input_size + h->output.width * h->width), &h->inputs.kept_weights));
    h->output.kept_weights = fl_rows_from(h->inputs.kept_weights, 0, input_size);
    return FL_OK;
}

fl_status fl_check_half_forward(fl_sequence *s, fl_context *context, const fl_half_inputs *in,
                                const fl_half_saved *saved, const fl_tensor *y, fl_half *h) {
    FL_TRY(check_inputs(s, context, in, h));
    FL_TRY(check_saved(s, saved, FL_OPTIONAL | FL_OUTPUT, h));
    return fl_check_rows(&s->call, "y", y, FL_DTYPE(h->x.dtype) | FL_OUTPUT | FL_CONTIGUOUS,
                         fl_shape_of(in->x), &h->y);
}

fl_status fl_check_half_backward(fl_sequence *s, fl_context *context, const fl_tensor *dy,
                                 const fl_half_inputs *in, const fl_half_saved *saved,
                                 const fl_half_gradients *out, fl_half *h) {
    FL_TRY(check_inputs(s, context, in, h));
    FL_TRY(check_saved(s, saved, 0, h));
    const fl_call *call = &s->call;
    const fl_rule like_x = FL_DTYPE(h->x.dtype), gradient = FL_OPTIONAL | FL_OUTPUT;
    FL_TRY(fl_check_rows(call, "dy", dy, like_x, fl_shape_of(in->x), &h->dy));
    FL_TRY(fl_check_rows(call, "dx", out->dx, like_x | gradient, fl_shape_of(in->x), &h->dx));

    FL_REQUIRE(call, has_post_norm(h) || !(out->dpost_weight || out->dpost_bias),
               "dpost_weight or dpost_bias was given without post_norm");
    for (int i = 0; i < FL_HALF_LINEARS; i++)
        FL_REQUIRE(call, in->linears[i].lora_a || !(out->dlora_a[i] || out->dlora_b[i]),
                   "dlora_a[%d] or dlora_b[%d] was given without LoRA", i, i);

    const fl_shape row = FL_SHAPE(h->width);
    FL_TRY(
        fl_check_rows(call, "dnorm_weight", out->dnorm_weight, FL_FLOATS | gradient, row, &h->norm.dweight));
    FL_TRY(fl_check_rows(call, "dnorm_bias", out->dnorm_bias, FL_FLOATS | gradient, row, &h->norm.dbias));
    FL_TRY(fl_check_rows(call, "dpost_weight", out->dpost_weight, FL_FLOATS | gradient, row,
                         &h->post_norm.dweight));
    FL_TRY(
        fl_check_rows(call, "dpost_bias", out->dpost_bias, FL_FLOATS | gradient, row, &h->post_norm.dbias));

    FL_TRY(fl_check_group_gradients(call, out, 0, out->dinput_weights, out->dinput_biases, &h->inputs));
    return fl_check_group_gradients(call, out, FL_HALF_INPUTS, out->doutput_weight, out->doutput_bias,
                                    &h->output);
}

/* ---- Norms and dropout ---- */

fl_status fl_normalise(fl_sequence *s, int64_t width, fl_half_norm norm, fl_rows x, fl_rows addend,
                       fl_rows y) {
    const fl_norm_forward_problem p = {
        .rows = s->rows,
        .width = width,
        .x = x,
        .weight = norm.weight,
        .bias = norm.bias,
        .y = y,
        .addend = addend,
        .stats = norm.stats,
        .eps = norm.eps,
        .weight_offset = norm.weight_offset,
        .centered = norm.centered,
        .cast_before_weight = norm.cast_before_weight,
    };
    return FL_STEP(s, norm_forward, &p);
}

/* `p` brings the activations. */
static fl_status normalise_backward(fl_sequence *s, const fl_half *h, fl_half_norm norm,
                                    fl_norm_backward_problem p) {
    p.rows = s->rows, p.width = h->width, p.stats = norm.stats;
    p.weight = norm.weight, p.bias = norm.bias, p.dweight = norm.dweight, p.dbias = norm.dbias;
    p.weight_offset = norm.weight_offset, p.centered = norm.centered,
    p.cast_before_weight = norm.cast_before_weight;
    return FL_RESERVING_STEP(s, norm_backward, &p);
}

static fl_status drop(fl_sequence *s, const fl_half *h, fl_rows in, fl_rows addend, fl_rows out) {
    return FL_STEP(s, dropout,
                   &(fl_dropout_problem){s->rows, h->width, in, addend, out, h->dropout, RESIDUAL_SITE});
}

/* ---- Forward ---- */

fl_status fl_begin_half(fl_sequence *s, fl_half *h, fl_rows *normed) {
    note_pace(s, h);
    fl_stage_forward(s, &h->inputs, h->gathers, s->dtype);
    fl_stage_forward(s, &h->output, false, has_post_norm(h) ? s->dtype : h->y.dtype);
    FL_TRY(fl_run_copies(s));
    h->projected = fl_given_or_pushed(s, h->projected, h->inputs.whole.cols);
    *normed = (fl_rows){h->y.data, h->width, s->dtype};
    FL_TRY(fl_normalise(s, h->width, h->norm, h->x, (fl_rows){0}, *normed));
    return fl_lower(s, &h->inputs, *normed);
}

/* The residual is added by whichever kernel comes last. */
fl_status fl_finish_half(fl_sequence *s, fl_half *h, fl_rows core) {
    const fl_rows residual = h->dropout.seed ? (fl_rows){0} : h->x;
    const fl_rows branch = has_post_norm(h) ? fl_given_or_pushed(s, h->branch, h->width) : h->y;
    FL_TRY(fl_lower(s, &h->output, core));
    fl_matmul_problem product = fl_forward_product(s, &h->output, &h->output.whole, core, branch);
    if (!has_post_norm(h)) product.addend = residual;
    FL_TRY(fl_multiply(s, product));
    if (has_post_norm(h)) FL_TRY(fl_normalise(s, h->width, h->post_norm, branch, residual, h->y));
    return h->dropout.seed ? drop(s, h, h->y, h->x, h->y) : FL_OK;
}

/* ---- Backward ---- */

static bool reaches_norm(const fl_half *h) {
    return h->dx.data || h->norm.dweight.data || h->norm.dbias.data;
}

bool fl_wants_dprojected(const fl_half *h) { return reaches_norm(h) || fl_is_trained(&h->inputs); }

fl_status fl_stage_half_backward(fl_sequence *s, fl_half *h) {
    note_pace(s, h);
    fl_stage_backward(s, &h->inputs, h->gathers && reaches_norm(h) && !s->host_bound);
    fl_stage_backward(s, &h->output, false);
    return fl_run_copies(s);
}

fl_status fl_branch_gradient(fl_sequence *s, const fl_half *h, fl_rows *dbranch) {
    *dbranch = h->dy;
    if (!has_post_norm(h) && !h->dropout.seed && h->dy.dtype == s->dtype) return FL_OK;
    *dbranch = fl_push_activation(s, h->width);
    if (h->dropout.seed) FL_TRY(drop(s, h, h->dy, (fl_rows){0}, *dbranch));
    if (has_post_norm(h)) {
        const fl_rows dy = h->dropout.seed ? *dbranch : h->dy;
        return normalise_backward(s, h, h->post_norm,
                                  (fl_norm_backward_problem){.dy = dy, .x = h->branch, .dx = *dbranch});
    }
    return h->dropout.seed
               ? FL_OK
               : FL_STEP(s, rescale, &(fl_scale_problem){s->rows, h->width, h->dy, .out = *dbranch});
}

/* The norm's backward kernel has all that it takes to make the norm's output again, over that output's
 * gradient. */
fl_status fl_finish_half_backward(fl_sequence *s, fl_half *h, fl_rows dprojected) {
    const bool rebuilds = fl_reads_input(&h->inputs);
    const fl_rows none = {0}, normed = rebuilds || reaches_norm(h) ? fl_push_activation(s, h->width) : none;
    if (reaches_norm(h)) {
        fl_matmul_problem product;
        FL_TRY(fl_prepare_input_gradient(s, &h->inputs, dprojected, normed, &product));
        FL_TRY(fl_multiply(s, product));
        const fl_rows dx = h->dx.data ? h->dx : fl_push_matrix(s, s->rows, h->width, h->x.dtype);
        const fl_norm_backward_problem p = {
            .dy = normed, .dsum = h->dy, .x = h->x, .dx = dx, .y = rebuilds ? normed : none};
        FL_TRY(normalise_backward(s, h, h->norm, p));
    } else if (rebuilds) {
        h->norm.stats = NULL; /* they are an input now */
        FL_TRY(fl_normalise(s, h->width, h->norm, h->x, none, normed));
    }
    FL_TRY(fl_parameter_gradients(s, &h->inputs, dprojected, normed));
    return fl_run_copies(s);
}
