/* Consecutive halves as one call: one check, one workspace, and on a host-bound GPU one launch. */
#include <inttypes.h>

#include "ops/blocks/half.h"

typedef struct {
    int count;
    fl_pass of[FL_MAX_HALVES];
} passes;

/* ---- Passes ---- */

/* Within the sequence: the back end knows its device only once that has been entered. */
static void note_pace(fl_sequence *s, const passes *all) {
    const fl_backend *backend = s->call.backend;
    s->host_bound = backend->is_host_bound && backend->is_host_bound(&s->call, s->rows, all->of[0].width);
}

static fl_rows push_like_x(fl_sequence *s, const fl_pass *h) {
    return fl_push_matrix(s, s->rows, h->width, h->x.dtype);
}

static fl_status forward(fl_sequence *s, const void *job) {
    const passes *all = job;
    note_pace(s, all);
    fl_rows x = all->of[0].x, stream = x;
    for (int i = 0; i < all->count; i++) {
        fl_pass h = all->of[i];
        h.x = x = h.parallel ? x : stream, h.residual = stream;
        if (!h.y.data && h.makes_y) h.y = push_like_x(s, &h);
        stream = h.y;
        const size_t mark = fl_mark(s);
        if (h.sum_norm.kind) h.y = h.sum.data ? h.sum : push_like_x(s, &h), h.only_saves = false;
        const fl_rows sum = h.y;
        FL_TRY(h.core->forward(s, &h));
        if (h.sum_norm.kind) FL_TRY(fl_normalise(s, h.width, h.sum_norm, sum, (fl_rows){0}, stream));
        if (h.gain.data && !h.only_saves) FL_TRY(fl_apply_gain(s, &h, stream, stream));
        fl_pop(s, mark);
    }
    return FL_OK;
}

/* Whether h's pre-norm makes the gradient that the earlier half's output Linear casts to FP8. */
static bool casts_dx(const fl_sequence *s, const fl_pass *earlier, const fl_pass *h) {
    return h->pre_norm.kind && !h->parallel && earlier->output.fp8.count && !earlier->gain.data &&
           !earlier->sum_norm.kind && fl_output_reads_dy(s, earlier);
}

/* Halves in parallel share their dy, and each adds its share of dx to that of the next. */
static fl_status backward(fl_sequence *s, const void *job) {
    const passes *all = job;
    note_pace(s, all);
    fl_rows dy = all->of[all->count - 1].dy, dresidual = dy;
    fl_fused_cast dy_cast = {0};
    for (int i = all->count - 1; i >= 0; i--) {
        fl_pass h = all->of[i];
        h.dy = dy, h.dresidual = dresidual, h.output.fp8.fused_dy = dy_cast;
        if (i > 0) h.dx = push_like_x(s, &h);
        if (i > 0 && casts_dx(s, &all->of[i - 1], &h)) h.dx_cast = fl_push_fused_cast(s, h.dx);
        FL_TRY(fl_begin_fused_cast(s, h.dx_cast, FL_E5M2, dy, h.width));
        if (h.spends && i + 1 < all->count && !all->of[i + 1].state_cols) h.spare = all->of[i + 1].projected;
        const size_t mark = fl_mark(s);
        if (h.gain.data) FL_TRY(fl_apply_gain(s, &h, dy, h.dy = h.dresidual = push_like_x(s, &h)));
        if (h.sum_norm.kind) {
            const fl_norm_backward_problem p = {.dy = h.dy, .x = h.sum, .dx = push_like_x(s, &h)};
            FL_TRY(fl_normalise_backward(s, h.width, h.sum_norm, p));
            h.dy = h.dresidual = p.dx;
        }
        FL_TRY(h.core->backward(s, &h));
        fl_pop(s, mark);
        dresidual = h.dx, dy = h.parallel ? dy : h.dx, dy_cast = h.dx_cast;
    }
    return FL_OK;
}

static fl_status run(fl_sequence *s, const passes *all, bool is_backward) {
    FL_TRY(fl_run_sequence(s, is_backward ? backward : forward, all));
    for (int i = 0; i < all->count; i++)
        __atomic_add_fetch(&((fl_core *)all->of[i].core)->passes[is_backward], 1, __ATOMIC_RELAXED);
    return FL_OK;
}

/* ---- Arguments ---- */

fl_status fl_bind_half(fl_context *context, const fl_half *half, fl_half_sizes *sizes) {
    const fl_sequence s = {{.context = context, .device_source = "the half"}, .dtype = (fl_dtype)half->dtype};
    fl_saved saved = {0};
    fl_pass h;
    FL_TRY(fl_bind(&s, half, NULL, &saved, &h));
    *sizes = saved.sizes, sizes->state_cols = h.state_cols;
    sizes->fixed_bytes +=
        (h.sum_norm.kind ? 2 : 1) * FL_WORKSPACE_ALIGNMENT; /* for its result, and its sum */
    return FL_OK;
}

static fl_status begin(fl_sequence *s, fl_context *context, const fl_tensor *x, const fl_halves *halves,
                       bool allow_tf32) {
    const fl_call *call = &s->call;
    FL_TRY(fl_begin(&s->call, context, "x", x, 0));
    FL_TRY(fl_check(call, "x", x, FL_FLOATS, FL_SHAPE(FL_ANY, FL_ANY, FL_ANY)));
    FL_REQUIRE(call, halves->count > 0 && !halves->of[0].parallel,
               "there is no half, or the first is parallel");
    FL_REQUIRE(call, call->device.type != FL_CPU || context->matmul,
               "a half needs a matmul callback on the CPU");
    s->rows = fl_row_count(x), s->dtype = (fl_dtype)halves->of[0].dtype, s->allow_tf32 = allow_tf32;
    FL_REQUIRE(call, s->rows > 0 && s->rows <= INT32_MAX,
               "x has %" PRId64 " rows, but must have 1 to 2^31 - 1", s->rows);
    return FL_OK;
}

static fl_status check_buffer(const fl_call *call, const char *name, const fl_tensor *t, fl_rule flags) {
    FL_TRY(fl_check(call, name, t, FL_DTYPE(FL_UINT8) | FL_CONTIGUOUS | flags, FL_SHAPE(FL_ANY)));
    if ((uintptr_t)fl_data(t) % 16) /* on the CPU too, since it holds floats */
        return fl_fail_layout(call, name, t, "start on a multiple of 16 bytes");
    return FL_OK;
}

/* What the two passes share. `flags` are those of what the forward pass writes. */
static fl_status check(const fl_sequence *s, const fl_tensor *x, const fl_halves *halves,
                       const fl_halves *gradients, const fl_tensor *state, const fl_tensor *buffer,
                       fl_rule flags, const fl_tensor *casts, bool trusts_casts, passes *all) {
    static const fl_half no_gradients;
    const fl_call *call = &s->call;
    FL_TRY(check_buffer(call, "saved", buffer, flags));
    FL_TRY(check_buffer(call, "casts", casts, FL_OPTIONAL | FL_OUTPUT));
    fl_saved saved = {
        .base = fl_data(buffer), .rows = s->rows, .casts = fl_data(casts), .trusts_casts = trusts_casts};
    int states = 0;
    all->count = halves->count;
    for (int i = 0; i < all->count; i++) {
        const fl_half *given = &halves->of[i], *wanted = gradients ? &gradients->of[i] : &no_gradients;
        fl_pass *h = &all->of[i];
        FL_REQUIRE(call, !gradients || wanted->core.kind == given->core.kind,
                   "gradients has another core than halves");
        FL_REQUIRE(call, !wanted->seed, "the kernels give no gradient to a seed");
        FL_TRY(fl_bind(s, given, wanted, &saved, h));
        h->batch = x->shape[0], h->seq = x->shape[1];
        FL_TRY(
            fl_check_rows(call, "x", x, fl_sum_dtypes(s->dtype), FL_SHAPE(FL_ANY, FL_ANY, h->width), &h->x));
        if (i > 0) h->x = h->parallel ? h[-1].x : h[-1].y;
        if (i + 1 < all->count && !given[1].parallel)
            h->y = fl_save_rows(&saved, h->width, x->dtype), h->y.dtype = x->dtype;
        if (h->sum_norm.kind) h->sum = fl_save_rows(&saved, h->width, x->dtype);
        FL_REQUIRE(call, !h->parallel || !(h->sum_norm.kind || h[-1].sum_norm.kind),
                   "halves in parallel cannot have a sum_norm");
        FL_REQUIRE(call, !h->parallel || !(h->gain.data || h[-1].gain.data),
                   "halves in parallel cannot have a gain");
        FL_REQUIRE(call, h->makes_y || all->count == 1, "a half with no output must be the only one");
        if (h->state_cols && states++ == 0)
            FL_TRY(
                fl_check_activation(s, h, "state", state, flags & FL_OUTPUT, h->state_cols, &h->projected));
        if (h->core->check) FL_TRY(h->core->check(s, h, given->core.parameters, wanted->core.parameters));
    }
    FL_REQUIRE(call, states == (state != NULL), "%d halves have a state, but there is room for %d", states,
               state != NULL);
    FL_REQUIRE(call, !buffer || (size_t)buffer->shape[0] >= saved.used,
               "saved has %" PRId64 " bytes, but %zu are needed", buffer->shape[0], saved.used);
    FL_REQUIRE(call, !casts || (size_t)casts->shape[0] >= saved.sizes.cast_bytes,
               "casts has %" PRId64 " bytes, but %zu are needed", casts->shape[0], saved.sizes.cast_bytes);
    return FL_OK;
}

fl_status fl_halves_forward(fl_context *context, const fl_halves_forward_args *a) {
    fl_sequence s;
    passes all;
    FL_TRY(begin(&s, context, a->x, &a->halves, a->allow_tf32));
    FL_TRY(check(&s, a->x, &a->halves, NULL, a->state, a->saved, FL_OPTIONAL | FL_OUTPUT, a->casts, false,
                 &all));
    fl_pass *last = &all.of[all.count - 1];
    FL_REQUIRE(&s.call, last->makes_y || !a->y, "y was given, but the half has no output");
    if (last->makes_y)
        FL_TRY(fl_check_rows(&s.call, "y", a->y, FL_DTYPE(a->x->dtype) | FL_OUTPUT | FL_CONTIGUOUS,
                             fl_shape_of(a->x), &last->y));
    if (last->output.fp8.count) FL_TRY(fl_check_fp8_result(&s.call, "y", a->y, last->y));
    last->only_saves = a->only_saves;
    return run(&s, &all, false);
}

fl_status fl_halves_backward(fl_context *context, const fl_halves_backward_args *a) {
    fl_sequence s;
    passes all;
    FL_TRY(begin(&s, context, a->x, &a->halves, a->allow_tf32));
    FL_REQUIRE(&s.call, a->gradients.count == a->halves.count, "there are %d halves, but gradients for %d",
               a->halves.count, a->gradients.count);
    FL_REQUIRE(&s.call, !a->saved || !a->spent,
               "saved and spent were both given, but one stands for the other");
    if (a->spent)
        FL_TRY(fl_check(&s.call, "spent", a->spent, FL_DTYPE(FL_UINT8) | FL_OUTPUT, FL_SHAPE(FL_ANY)));
    FL_TRY(check(&s, a->x, &a->halves, &a->gradients, a->state, a->spent ? a->spent : a->saved, 0, a->casts,
                 a->trusts_casts, &all));
    fl_pass *last = &all.of[all.count - 1];
    const fl_rule like_x = FL_DTYPE(a->x->dtype);
    const bool has_y = last->makes_y;
    FL_REQUIRE(&s.call, (has_y || !a->dy) && (a->state || !a->dstate),
               "dy or dstate was given, but the halves have no such result");
    if (has_y) FL_TRY(fl_check_rows(&s.call, "dy", a->dy, like_x, fl_shape_of(a->x), &last->dy));
    FL_TRY(fl_check_rows(&s.call, "dx", a->dx, like_x | FL_OPTIONAL | FL_OUTPUT, fl_shape_of(a->x),
                         &all.of[0].dx));
    if (all.of[0].inputs.fp8.count) FL_TRY(fl_check_fp8_result(&s.call, "dx", a->dx, all.of[0].dx));
    for (fl_pass *h = all.of; h <= last; h++) {
        h->deterministic = a->deterministic, h->spends = a->spent;
        if (h->state_cols)
            FL_TRY(fl_check_activation(&s, h, "dstate", a->dstate, has_y ? FL_OPTIONAL : 0, h->state_cols,
                                       &h->dstate));
    }
    return run(&s, &all, true);
}

#define FL_ARGS fl_halves_forward_args
FL_OPERATION(halves_forward, FL_IN(x), FL_IN(halves), FL_IN(allow_tf32), FL_IN(only_saves), FL_OUT(y),
             FL_OUT(state), FL_OUT(saved), FL_IN_OUT(casts))
#undef FL_ARGS

#define FL_ARGS fl_halves_backward_args
FL_OPERATION(halves_backward, FL_IN(x), FL_IN(halves), FL_IN(allow_tf32), FL_IN(deterministic), FL_IN(state),
             FL_IN(saved), FL_IN_OUT(spent), FL_IN(dy), FL_IN(dstate), FL_OUT(dx), FL_OUT(gradients),
             FL_IN_OUT(casts), FL_IN(trusts_casts))
