#include "ops/blocks/half.h"

#include <inttypes.h>
#include <math.h>

fl_core *fl_cores;

static const fl_rows none;

/* ---- Arguments ---- */

#define FL_ARGS fl_clip_parameters
static const fl_parameter clip_table[] =
    FL_TABLE(FL_IN(input_min), FL_IN(input_max), FL_IN(output_min), FL_IN(output_max), FL_IN(share));
#undef FL_ARGS

#define FL_ARGS fl_half
const fl_parameter fl_half_table[] =
    FL_TABLE(FL_STRUCT(pre_norm, fl_norm_table), FL_IN(core), FL_STRUCT(post_norm, fl_norm_table),
             FL_STRUCT(sum_norm, fl_norm_table), FL_IN(scale), FL_IN(dropout), FL_IN(parallel), FL_IN(dtype),
             FL_IN(seed), FL_IN(gain), FL_STRUCTS(clips, clip_table));

static void *save(fl_saved *saved, size_t row_bytes, size_t fixed_bytes) {
    void *piece = saved->base ? saved->base + saved->used : NULL;
    saved->used += fl_round_up(saved->rows * row_bytes + fixed_bytes, FL_WORKSPACE_ALIGNMENT);
    saved->sizes.row_bytes += row_bytes, saved->sizes.fixed_bytes += fixed_bytes + FL_WORKSPACE_ALIGNMENT;
    return piece;
}

fl_rows fl_save_rows(fl_saved *saved, int64_t cols, fl_dtype dtype) {
    return cols ? (fl_rows){save(saved, cols * fl_float_bytes(dtype), 0), cols, dtype} : none;
}

uint8_t *fl_save_bits(fl_saved *saved, int64_t cols) { return save(saved, fl_ceil_div(cols, 8), 0); }

void *fl_save_transposed_cast(fl_saved *saved, int64_t cols) {
    return save(saved, cols, (FL_FP8_TILE - 1) * cols + sizeof(float));
}

fl_status fl_check_attention_tables(const fl_sequence *s, const fl_pass *h, const fl_tensor *cos,
                                    const fl_tensor *sin, const fl_tensor *query_scales, int64_t positions,
                                    fl_rope_problem *rope) {
    const fl_call *call = &s->call;
    FL_REQUIRE(call, fl_attention_dtypes(call) & FL_DTYPE(s->dtype),
               "attention on CUDA needs bfloat16 or float16, but the layer is float32");
    rope->batch = h->batch, rope->seq = positions;
    if (cos || sin) FL_TRY(fl_check_angles(call, cos, sin, rope));
    rope->seq = h->seq;
    return fl_check(call, "query_scales", query_scales, FL_DTYPE(FL_FLOAT32) | FL_OPTIONAL | FL_CONTIGUOUS,
                    FL_SHAPE(h->batch, positions));
}

fl_status fl_check_activation(const fl_sequence *s, const fl_pass *h, const char *name, const fl_tensor *t,
                              fl_rule flags, int64_t cols, fl_rows *view) {
    FL_TRY(fl_check_rows(&s->call, name, t, FL_DTYPE(s->dtype) | FL_CONTIGUOUS | flags,
                         FL_SHAPE(h->batch, h->seq, cols), view));
    return t ? fl_check_aligned(&s->call, name, t) : FL_OK;
}

static fl_status check_norm(const fl_call *call, const fl_norm_parameters *given,
                            const fl_norm_parameters *gradients, int64_t width, fl_norm *norm) {
    FL_REQUIRE(call, given->kind >= FL_NO_NORM && given->kind <= FL_LAYER_NORM,
               "kind is %" PRId64 ", but must be 0 (none), 1 (RMSNorm) or 2 (LayerNorm)", given->kind);
    FL_REQUIRE(call, given->kind || !(given->weight || given->bias), "kind is 0, but it was given a tensor");
    const fl_rule optional = FL_FLOATS | FL_OPTIONAL;
    FL_TRY(fl_check_eps(call, "eps", given->eps));
    FL_TRY(fl_check_rows(call, "weight", given->weight, optional, FL_SHAPE(width), &norm->weight));
    FL_TRY(fl_check_rows(call, "bias", given->bias, optional, FL_SHAPE(width), &norm->bias));
    if (!gradients) return FL_OK;
    FL_TRY(fl_check_rows(call, "dweight", gradients->weight, optional | FL_OUTPUT, FL_SHAPE(width),
                         &norm->dweight));
    return fl_check_rows(call, "dbias", gradients->bias, optional | FL_OUTPUT, FL_SHAPE(width), &norm->dbias);
}

fl_status fl_bind_norm(const fl_call *call, const char *name, const fl_norm_parameters *given,
                       const fl_norm_parameters *gradients, int64_t width, fl_saved *saved, fl_norm *norm) {
    *norm = (fl_norm){.kind = (int)given->kind,
                      .eps = given->eps,
                      .offset = given->offset,
                      .cast_before_weight = given->cast_before_weight};
    if (saved && norm->kind) norm->stats = fl_save_rows(saved, 2, FL_FLOAT32).data;
    return fl_within(call, name, check_norm(call, given, gradients, width, norm));
}

fl_status fl_check_core_width(const fl_sequence *s, const fl_pass *h, int64_t cols) {
    FL_REQUIRE(&s->call, h->output.width == cols,
               "output.weight reads %" PRId64 " features, but must read %" PRId64, h->output.width, cols);
    return FL_OK;
}

fl_status fl_bind_linears(const fl_sequence *s, fl_pass *h, const fl_linears *given,
                          const fl_linears *gradients) {
    static const struct {
        const char *name;
        int site;
    } inputs[] = {{"inputs[0]", 1}, {"inputs[1]", 2}, {"inputs[2]", 3},
                  {"inputs[3]", 4}, {"inputs[4]", 8}, {"inputs[5]", 9}};
    _Static_assert(sizeof inputs / sizeof *inputs == FL_HALF_INPUTS, "each input has a name and a site");
    int count = FL_HALF_INPUTS;
    while (count > 0 && !given->inputs[count - 1].weight.data) count--;
    for (int i = 0; i < count; i++)
        FL_TRY(fl_add_linear(s, inputs[i].name, inputs[i].site, &given->inputs[i], &gradients->inputs[i],
                             h->seed, &h->inputs));
    if (given->output.weight.data || !count)
        FL_TRY(fl_add_linear(s, "output", FL_OUTPUT_SITE, &given->output, &gradients->output, h->seed,
                             &h->output));
    h->width = count ? h->inputs.width : h->output.whole.cols;
    h->reads_x = h->inputs.count, h->makes_y = h->output.count;
    h->inputs.fp8.saves = h->output.fp8.saves = given->saves_casts;
    FL_REQUIRE(&s->call, !h->output.count || h->output.whole.cols == h->width,
               "output.weight makes %" PRId64 " features, but the inputs read %" PRId64, h->output.whole.cols,
               h->width);
    return FL_OK;
}

static fl_status check_bound(const fl_call *call, const char *name, const fl_tensor *t, fl_rows *bound) {
    FL_TRY(fl_check(call, name, t, FL_FLOATS, (fl_shape){0}));
    *bound = (fl_rows){t->data, 1, t->dtype};
    return FL_OK;
}

static bool has_bounds(const fl_clip_parameters *p) {
    return p->input_min || p->input_max || p->output_min || p->output_max;
}

/* With both norms, the clamps work on aligned rows in the GEMMs' dtype, and the output's result is saved. */
static fl_status bind_clips(const fl_call *call, const fl_half *given, const fl_half *gradients,
                            fl_saved *saved, fl_pass *h) {
    int count = 0;
    for (int i = 0; i < FL_MAX_CLIPS; i++) {
        FL_REQUIRE(call, !has_bounds(&gradients->clips[i]),
                   "the kernels give no gradient to a clip's bounds");
        if (has_bounds(&given->clips[i])) count = i + 1;
    }
    if (!(h->is_clipped = count)) return FL_OK;
    FL_REQUIRE(call,
               h->may_clip && h->pre_norm.kind && h->post_norm.kind && !h->inputs.fp8.count &&
                   !h->output.fp8.count,
               "there is no kernel for clipped Linears in a half of this form");
    FL_REQUIRE(call, count == h->inputs.count + 1, "there are %d clips for %d Linears", count,
               h->inputs.count + 1);
    int64_t sizes = h->width | h->output.width;
    for (int i = 0; i < h->inputs.count; i++) sizes |= h->inputs.linears[i].cols;
    FL_REQUIRE(call, sizes % 8 == 0, "clipped Linears need sizes that are multiples of 8");
    for (int i = 0; i < count; i++) {
        const fl_clip_parameters *p = &given->clips[i];
        FL_TRY(check_bound(call, "input_min", p->input_min, &h->clips[i].input.min));
        FL_TRY(check_bound(call, "input_max", p->input_max, &h->clips[i].input.max));
        FL_TRY(check_bound(call, "output_min", p->output_min, &h->clips[i].output.min));
        FL_TRY(check_bound(call, "output_max", p->output_max, &h->clips[i].output.max));
        h->clips[i].share = p->share;
        h->clips[i].moved = fl_save_bits(saved, i < h->inputs.count ? h->inputs.linears[i].cols : h->width);
    }
    return FL_OK;
}

/* A packed weight is expanded again in the backward pass, or every layer's would stay expanded. */
void fl_save_group(const fl_sequence *s, fl_saved *saved, fl_group *g) {
    g->t = fl_save_rows(saved, g->whole.padded_rank, s->dtype);
    if (fl_is_cast(s, g))
        g->saved_weights = save(saved, 0, g->whole.cols * g->width * fl_float_bytes(s->dtype));
    if (!g->fp8.count) return;
    if (g->fp8.saves)
        g->fp8.saved = save(saved, 0, fl_saved_fp8_bytes(g));
    else if (saved->casts)
        g->fp8.kept = (void *)(saved->casts + saved->sizes.cast_bytes),
        g->fp8.is_trusted = saved->trusts_casts;
    saved->sizes.cast_bytes += fl_kept_fp8_bytes(g);
}

fl_status fl_bind(const fl_sequence *s, const fl_half *given, const fl_half *gradients, fl_saved *saved,
                  fl_pass *h) {
    static const fl_half no_gradients;
    const fl_call *call = &s->call;
    if (!gradients) gradients = &no_gradients;
    FL_REQUIRE(call, given->core.kind, "the half has no core");
    FL_REQUIRE(call, given->dtype >= FL_FLOAT32 && given->dtype <= FL_FLOAT16 && given->dtype == s->dtype,
               "dtype is %" PRId64 ", but must be 0 (float32), 1 (bfloat16) or 2 (float16) in every half",
               given->dtype);
    FL_REQUIRE(call, isfinite(given->scale), "scale is %g, but must be finite", given->scale);
    *h = (fl_pass){.core = given->core.kind, .seed = given->seed, .parallel = given->parallel};
    FL_TRY(fl_check_dropout(call, "dropout", given->dropout, given->seed, &h->dropout));
    h->dropout.gain *= given->scale;

    FL_TRY(h->core->bind(s, h, given->core.parameters, gradients->core.parameters, saved));
    FL_TRY(fl_bind_norm(call, "pre_norm", &given->pre_norm, &gradients->pre_norm, h->width, saved,
                        &h->pre_norm));
    FL_TRY(fl_bind_norm(call, "post_norm", &given->post_norm, &gradients->post_norm, h->width, saved,
                        &h->post_norm));
    FL_TRY(fl_bind_norm(call, "sum_norm", &given->sum_norm, &gradients->sum_norm, h->width, saved,
                        &h->sum_norm));
    FL_REQUIRE(call,
               (h->reads_x || !h->pre_norm.kind) && (h->makes_y || !(h->post_norm.kind || h->sum_norm.kind)),
               "a norm was given without the Linear that it belongs to");
    FL_TRY(fl_check_rows(call, "gain", given->gain, FL_FLOATS | FL_OPTIONAL, FL_SHAPE(1), &h->gain));
    FL_REQUIRE(call, !gradients->gain && (h->makes_y || !given->gain),
               "gain gets no gradient, and needs an output");
    FL_TRY(bind_clips(call, given, gradients, saved, h));

    if (!h->state_cols) h->projected = fl_save_rows(saved, h->inputs.whole.cols, s->dtype);
    if (h->post_norm.kind) h->branch = fl_save_rows(saved, h->width, s->dtype);
    fl_save_group(s, saved, &h->inputs);
    fl_save_group(s, saved, &h->output);
    return FL_OK;
}

/* ---- Small steps ---- */

static fl_norm_forward_problem norm_problem(const fl_sequence *s, int64_t width, fl_norm norm, fl_rows x,
                                            fl_rows addend, fl_rows y) {
    return (fl_norm_forward_problem){
        .rows = s->rows,
        .width = width,
        .x = x,
        .weight = norm.weight,
        .bias = norm.bias,
        .y = y,
        .addend = addend,
        .stats = norm.stats,
        .eps = norm.eps,
        .weight_offset = norm.offset,
        .centered = norm.kind == FL_LAYER_NORM,
        .cast_before_weight = norm.cast_before_weight,
    };
}

fl_status fl_normalise(fl_sequence *s, int64_t width, fl_norm norm, fl_rows x, fl_rows addend, fl_rows y) {
    const fl_norm_forward_problem p = norm_problem(s, width, norm, x, addend, y);
    return FL_STEP(s, norm_forward, &p);
}

fl_status fl_normalise_backward(fl_sequence *s, int64_t width, fl_norm norm, fl_norm_backward_problem p) {
    p.rows = s->rows, p.width = width, p.stats = norm.stats;
    p.weight = norm.weight, p.bias = norm.bias, p.dweight = norm.dweight, p.dbias = norm.dbias;
    p.weight_offset = norm.offset, p.centered = norm.kind == FL_LAYER_NORM;
    p.cast_before_weight = norm.cast_before_weight;
    return FL_RESERVING_STEP(s, norm_backward, &p);
}

fl_status fl_copy_rows(fl_sequence *s, int64_t cols, fl_rows in, fl_rows out, bool accumulate) {
    if (!in.data) return FL_OK;
    return FL_STEP(s, rescale, &(fl_scale_problem){s->rows, cols, in, out, .accumulate = accumulate});
}

fl_status fl_apply_gain(fl_sequence *s, const fl_pass *h, fl_rows in, fl_rows out) {
    const fl_rows gain = h->gain.dtype == FL_FLOAT32 ? h->gain : fl_push_matrix(s, 1, 1, FL_FLOAT32);
    if (gain.data != h->gain.data)
        FL_TRY(FL_STEP(s, rescale, &(fl_scale_problem){1, 1, h->gain, .out = gain}));
    return FL_STEP(s, rescale, &(fl_scale_problem){s->rows, h->width, in, out, .factor = gain.data});
}

static bool drops_or_scales(const fl_pass *h) { return h->dropout.seed || h->dropout.gain != 1; }

static fl_status drop_and_scale(fl_sequence *s, const fl_pass *h, fl_rows in, fl_rows addend, fl_rows out) {
    return FL_STEP(s, dropout,
                   &(fl_dropout_problem){s->rows, h->width, in, addend, out, h->dropout, FL_RESIDUAL_SITE});
}

/* Whether the inputs can read x where it lies. */
static bool x_is_normed(const fl_sequence *s, const fl_pass *h) {
    return !h->pre_norm.kind && h->x.dtype == s->dtype;
}

static fl_status make_normed(fl_sequence *s, const fl_pass *h, fl_rows normed) {
    return h->pre_norm.kind ? fl_normalise(s, h->width, h->pre_norm, h->x, none, normed)
                            : fl_copy_rows(s, h->width, h->x, normed, false);
}

/* Whether the inputs read the pre-norm's output only in FP8, which one kernel can then make. */
static bool norms_to_fp8(const fl_sequence *s, const fl_pass *h) {
    const fl_norm *norm = &h->pre_norm;
    return norm->kind && fl_is_only_fp8(&h->inputs) && fl_casts_as_it_goes(s) && fl_is_aligned(h->x) &&
           fl_is_aligned(norm->weight) && fl_is_aligned(norm->bias);
}

static fl_status make_fp8_normed(fl_sequence *s, fl_pass *h, fl_norm norm, bool backward) {
    if (!norm.stats) norm.stats = fl_push_matrix(s, s->rows, 2, FL_FLOAT32).data;
    const fl_cast_norm_problem p = {norm_problem(s, h->width, norm, h->x, none, (fl_rows){.dtype = s->dtype}),
                                    backward, fl_push_fp8_input(s, &h->inputs, backward)};
    h->inputs.fp8.x = p.y;
    return FL_RESERVING_STEP(s, norm_to_fp8, &p);
}

/* ---- Forward ---- */

fl_status fl_begin_half(fl_sequence *s, fl_pass *h, fl_rows *normed) {
    FL_TRY(fl_stage_forward(s, &h->inputs, h->gathers, s->dtype));
    FL_TRY(fl_stage_forward(s, &h->output, false, h->post_norm.kind ? s->dtype : h->y.dtype));
    FL_TRY(fl_run_copies(s));
    h->expanded =
        fl_push(&s->arena, fl_max(fl_expanded_bytes(s, &h->inputs), fl_expanded_bytes(s, &h->output)));
    *normed = h->x;
    if (!h->inputs.count) return FL_OK;

    h->projected = fl_given_or_pushed(s, h->projected, h->inputs.whole.cols);
    if (h->is_clipped) {
        const size_t mark = fl_mark(s);
        FL_TRY(fl_push_normed(s, h, normed));
        FL_TRY(fl_expand_group(s, &h->inputs, h->expanded));
        FL_TRY(fl_clipped_forward(s, &h->inputs, h->clips, *normed, h->projected));
        fl_pop(s, mark), *normed = none;
        return FL_OK;
    }
    if (norms_to_fp8(s, h)) {
        *normed = none;
        FL_TRY(make_fp8_normed(s, h, h->pre_norm, false));
    } else if (!x_is_normed(s, h)) {
        *normed = fl_given_or_pushed(s, (fl_rows){h->y.data, h->width, s->dtype}, h->width);
        FL_TRY(make_normed(s, h, *normed));
    }
    FL_TRY(fl_lora_down(s, &h->inputs, *normed));
    return fl_expand_group(s, &h->inputs, h->expanded);
}

bool fl_has_tail(const fl_pass *h) { return h->post_norm.kind || drops_or_scales(h); }

/* The residual is added by whichever kernel comes last. */
fl_status fl_run_tail(fl_sequence *s, const fl_pass *h, fl_rows branch) {
    if (!drops_or_scales(h)) return fl_normalise(s, h->width, h->post_norm, branch, h->residual, h->y);
    if (h->post_norm.kind) {
        const fl_rows normed = h->y.data == h->residual.data ? branch : h->y;
        FL_TRY(fl_normalise(s, h->width, h->post_norm, branch, none, normed));
        branch = normed;
    }
    return drop_and_scale(s, h, branch, h->residual, h->y);
}

fl_status fl_finish_half(fl_sequence *s, fl_pass *h, fl_rows core) {
    const fl_rows branch = h->post_norm.kind ? fl_given_or_pushed(s, h->branch, h->width) : h->y;
    if (h->is_clipped) {
        FL_TRY(fl_expand_group(s, &h->output, h->expanded));
        FL_TRY(fl_clipped_forward(s, &h->output, &h->clips[h->inputs.count], core, branch));
        return fl_run_tail(s, h, branch);
    }
    FL_TRY(fl_lora_down(s, &h->output, core));
    if (h->only_saves && !h->post_norm.kind) return FL_OK;
    FL_TRY(fl_expand_group(s, &h->output, h->expanded));
    fl_matmul_problem gemm = fl_forward_gemm(s, &h->output, &h->output.whole, core, branch);
    if (!fl_has_tail(h)) gemm.addend = h->residual, gemm.may_narrow = true;
    FL_TRY(fl_multiply(s, gemm));
    return fl_has_tail(h) ? fl_run_tail(s, h, branch) : FL_OK;
}

/* ---- Backward ---- */

static bool reaches_norm(const fl_pass *h) {
    return h->reads_x && (h->dx.data || h->pre_norm.dweight.data || h->pre_norm.dbias.data);
}

bool fl_wants_dprojected(const fl_pass *h) { return reaches_norm(h) || fl_is_trained(&h->inputs); }

fl_status fl_begin_half_backward(fl_sequence *s, fl_pass *h) {
    const bool has_too_many_terms = h->inputs.count >= FL_MAX_TERMS; /* LoRA needs one more */
    const bool gathers = (h->gathers && !s->host_bound) || has_too_many_terms;
    FL_TRY(fl_stage_backward(s, &h->inputs, gathers && reaches_norm(h)));
    FL_TRY(fl_stage_backward(s, &h->output, false));
    return fl_run_copies(s);
}

static fl_status make_dbranch(fl_sequence *s, const fl_pass *h, fl_rows dbranch, fl_fused_cast cast) {
    if (!fl_has_tail(h)) return fl_copy_rows(s, h->width, h->dy, dbranch, false);
    if (drops_or_scales(h)) FL_TRY(drop_and_scale(s, h, h->dy, none, dbranch));
    if (!h->post_norm.kind) return FL_OK;
    const fl_norm_backward_problem p = {
        .dy = drops_or_scales(h) ? dbranch : h->dy, .x = h->branch, .dx = dbranch, .cast = cast};
    return fl_normalise_backward(s, h->width, h->post_norm, p);
}

fl_status fl_branch_gradient(fl_sequence *s, const fl_pass *h, fl_rows *dbranch) {
    *dbranch = h->dy;
    if (!fl_has_tail(h) && h->dy.dtype == s->dtype) return FL_OK;
    return make_dbranch(s, h, *dbranch = fl_push_activation(s, h->width), (fl_fused_cast){0});
}

bool fl_output_reads_dy(const fl_sequence *s, const fl_pass *h) {
    return !fl_has_tail(h) && (h->x.dtype == s->dtype || !fl_reads_float_gradient(&h->output));
}

fl_status fl_output_gradient(fl_sequence *s, fl_pass *h, fl_rows *dbranch) {
    *dbranch = h->dy;
    if (fl_output_reads_dy(s, h)) return FL_OK;
    *dbranch = fl_push_activation(s, h->width);
    fl_fused_cast cast = {0};
    if (h->output.fp8.count && h->post_norm.kind)
        h->output.fp8.fused_dy = cast = fl_push_fused_cast(s, *dbranch);
    FL_TRY(fl_begin_fused_cast(s, cast, FL_E5M2, h->dy, h->width));
    return make_dbranch(s, h, *dbranch, cast);
}

static fl_status pre_norm_backward(fl_sequence *s, const fl_pass *h, fl_rows dnormed, fl_rows normed) {
    const fl_rows dx = h->dx.data ? h->dx : fl_push_matrix(s, s->rows, h->width, h->x.dtype);
    const fl_norm_backward_problem p = {
        .dy = dnormed, .dsum = h->dresidual, .x = h->x, .dx = dx, .y = normed, .cast = h->dx_cast};
    return fl_normalise_backward(s, h->width, h->pre_norm, p);
}

fl_status fl_clipped_output_backward(fl_sequence *s, fl_pass *h, fl_rows core, fl_rows dbranch,
                                     fl_rows dcore) {
    return fl_clipped_backward(s, &h->output, &h->clips[h->inputs.count], core, h->branch, dbranch, dcore);
}

static fl_status clipped_inputs_backward(fl_sequence *s, fl_pass *h, fl_rows dprojected) {
    fl_rows normed;
    const fl_rows dnormed = fl_push_dnormed(s, h);
    FL_TRY(fl_push_normed_again(s, h, &normed));
    FL_TRY(fl_clipped_backward(s, &h->inputs, h->clips, normed, h->projected, dprojected, dnormed));
    return dnormed.data ? fl_finish_dnormed(s, h, dnormed) : FL_OK;
}

/* The norm's backward kernel has all that it takes to make the norm's output again, over that output's
 * gradient. */
fl_status fl_finish_half_backward(fl_sequence *s, fl_pass *h, fl_rows dprojected) {
    if (h->is_clipped) {
        if (fl_wants_dprojected(h)) FL_TRY(clipped_inputs_backward(s, h, dprojected));
        return fl_run_copies(s);
    }
    const fl_norm norm = h->pre_norm;
    const bool casts = fl_reads_input(&h->inputs) && norms_to_fp8(s, h);
    const bool rebuilds = fl_reads_input(&h->inputs) && !x_is_normed(s, h) && !casts;
    const bool through_norm = h->pre_norm.kind && reaches_norm(h);
    const fl_rows normed = rebuilds || through_norm ? fl_push_activation(s, h->width) : h->x;
    if (through_norm) {
        FL_TRY(fl_input_gradient(s, &h->inputs, dprojected, none, normed));
        FL_TRY(pre_norm_backward(s, h, normed, rebuilds ? normed : none));
    } else {
        if (h->dx.data)
            FL_TRY(h->inputs.count ? fl_input_gradient(s, &h->inputs, dprojected, h->dresidual, h->dx)
                                   : fl_copy_rows(s, h->width, h->dresidual, h->dx, false));
        h->pre_norm.stats = NULL; /* they are an input now */
        if (rebuilds) FL_TRY(make_normed(s, h, normed));
    }
    if (casts) FL_TRY(make_fp8_normed(s, h, norm, true));
    FL_TRY(fl_parameter_gradients(s, &h->inputs, dprojected, normed));
    return fl_run_copies(s);
}

/* ---- A core that reads the normed input itself ---- */

fl_status fl_push_normed(fl_sequence *s, const fl_pass *h, fl_rows *normed) {
    *normed = h->x;
    if (x_is_normed(s, h) && fl_is_aligned(h->x)) return FL_OK;
    *normed = fl_push_activation(s, h->width);
    return make_normed(s, h, *normed);
}

fl_status fl_push_normed_again(fl_sequence *s, fl_pass *h, fl_rows *normed) {
    float *const stats = h->pre_norm.stats;
    h->pre_norm.stats = NULL; /* they are an input now */
    const fl_status status = fl_push_normed(s, h, normed);
    h->pre_norm.stats = stats;
    return status;
}

fl_rows fl_push_dnormed(fl_sequence *s, const fl_pass *h) {
    if (!reaches_norm(h)) return none;
    return h->pre_norm.kind ? fl_push_activation(s, h->width) : h->dx;
}

fl_status fl_finish_dnormed(fl_sequence *s, const fl_pass *h, fl_rows dnormed) {
    return h->pre_norm.kind ? pre_norm_backward(s, h, dnormed, none)
                            : fl_copy_rows(s, h->width, h->dresidual, h->dx, true);
}
