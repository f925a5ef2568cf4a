/* The core output(attention(q, k, v)) of DeepSeek's latent attention.
 *
 * The first input makes q, or a latent from which q_up(q_norm(.)) does. The second makes another latent, then
 * the last channels of k, which all heads share. kv_up(kv_norm(.)) of that latent gives each head the rest of
 * its k, then its v. RoPE turns the shared channels and q's last, in place. The backward pass makes k and v
 * again, since they are many times the latent's size.
 *
 * The state is [projected | normed latent]. Only that and the shared channels may be given a gradient.
 *
 * A decoder keeps just those two for each token, as one key whose first channels are also its value. kv_up's
 * rows for k are applied to q instead, and those for v to the result. */
#include <inttypes.h>

#include "ops/decode/projection.h"

#define ALIGNMENT 8 /* of every size */

enum { Q_UP_SITE = 12, KV_UP_SITE };

typedef struct {
    fl_linears linears;
    fl_linear_parameters q_up, kv_up; /* the first is optional */
    fl_norm_parameters q_norm, kv_norm;
    int64_t heads, dim, v_dim;
    bool interleaved, returns_state;
    const fl_tensor *cos, *sin, *query_scales; /* these and the options are as for the core Attention */
    fl_attention_inputs options;
    const fl_tensor *k_cache; /* in a decoder: [batch, keys, 1, what the second input makes] */
} parameters;

/* A Linear and the norm before it, which read a latent. */
typedef struct {
    fl_group up;
    fl_norm norm;
    int64_t first; /* the latent's column in `projected` */
} expansion;

typedef struct {
    expansion q, kv;
    int heads, own_dim, shared_dim, v_dim; /* a head of q or k has own_dim channels, then the shared ones */
    const float *query_scales;
    fl_rope_problem rope;             /* but for its heads */
    fl_cached_attention_problem step; /* outside a decoder, only its `attention` is used */
    fl_rows queries, attended;        /* saved; the first only if there is a q_up */
} latent_attention;

static const fl_rows none;

/* ---- Where things lie ---- */

static int64_t q_cols(const latent_attention *a) { return (int64_t)a->heads * (a->own_dim + a->shared_dim); }

static fl_rows latent_of(const expansion *e, fl_rows projected) {
    return fl_rows_from(projected, 0, e->first);
}

static fl_rows shared_of(const latent_attention *a, fl_rows projected) {
    return fl_rows_from(projected, 0, a->kv.first + a->kv.up.width);
}

/* From a channel on, of q or k; and of what kv_up makes. */
static fl_heads key_heads(const latent_attention *a, fl_rows x, int64_t channel) {
    return fl_heads_from(x, channel, a->rope.seq, a->own_dim + a->shared_dim);
}

static fl_heads value_heads(const latent_attention *a, fl_rows expanded) {
    return fl_heads_from(expanded, a->own_dim, a->rope.seq, a->own_dim + a->v_dim);
}

static fl_heads result_heads(const latent_attention *a, fl_rows x) {
    return fl_heads_from(x, 0, a->rope.seq, a->v_dim);
}

/* ---- Steps ---- */

static fl_status normalise(fl_sequence *s, const expansion *e, fl_rows projected, fl_rows normed,
                           bool again) {
    fl_norm norm = e->norm;
    if (again) norm.stats = NULL;
    return fl_normalise(s, e->up.width, norm, latent_of(e, projected), none, normed);
}

/* `g` is a copy of the group, since a backward pass stages that in its own way. */
static fl_status stage(fl_sequence *s, fl_group *g) {
    FL_TRY(fl_stage_forward(s, g, false, s->dtype));
    FL_TRY(fl_run_copies(s));
    return fl_expand_group(s, g, fl_push(&s->arena, fl_expanded_bytes(s, g)));
}

/* `again`: in the backward pass, which writes nothing that was saved. */
static fl_status expand(fl_sequence *s, const expansion *e, fl_rows projected, fl_rows normed, fl_rows y,
                        bool again) {
    const size_t mark = fl_mark(s);
    fl_group g = e->up;
    if (again) g.saved_weights = NULL;
    FL_TRY(normalise(s, e, projected, normed, again));
    FL_TRY(stage(s, &g));
    if (!again) FL_TRY(fl_lora_down(s, &g, normed));
    FL_TRY(fl_multiply(s, fl_forward_gemm(s, &g, g.linears, normed, y)));
    fl_pop(s, mark);
    return FL_OK;
}

/* From y's gradient, and optionally another of `normed`, to the latent's in `dprojected`. */
static fl_status expand_backward(fl_sequence *s, expansion *e, fl_rows projected, fl_rows normed, fl_rows dy,
                                 fl_rows dnormed, fl_rows dprojected) {
    const size_t mark = fl_mark(s);
    const fl_rows dlatent = latent_of(e, dprojected);
    FL_TRY(fl_stage_backward(s, &e->up, false));
    FL_TRY(fl_run_copies(s));
    FL_TRY(fl_input_gradient(s, &e->up, dy, none, dlatent));
    FL_TRY(fl_parameter_gradients(s, &e->up, dy, normed));
    FL_TRY(fl_run_copies(s));
    fl_pop(s, mark);
    FL_TRY(fl_copy_rows(s, e->up.width, dnormed, dlatent, true));
    const fl_norm_backward_problem p = {.dy = dlatent, .x = latent_of(e, projected), .dx = dlatent};
    return fl_normalise_backward(s, e->up.width, e->norm, p);
}

/* RoPE and the queries' factors, which commute; or with `adjoint`, their gradients. */
static fl_status place(fl_sequence *s, const latent_attention *a, fl_rows q, fl_rows projected,
                       bool adjoint) {
    fl_rope_problem rope = a->rope;
    rope.q_out = key_heads(a, q, a->own_dim), rope.k_out = key_heads(a, shared_of(a, projected), 0);
    rope = fl_rope_in_place(rope), rope.adjoint = adjoint;
    if (rope.rotary) FL_TRY(FL_STEP(s, rope, &rope));
    const fl_scale_problem scale = {s->rows, q_cols(a), q, q, a->query_scales, .factor_stride = 1};
    return a->query_scales ? FL_STEP(s, rescale, &scale) : FL_OK;
}

static fl_status join(fl_sequence *s, const latent_attention *a, fl_rows expanded, fl_rows projected,
                      fl_rows keys, bool adjoint) {
    const fl_join_keys_problem p = {s->rows,
                                    a->heads,
                                    a->own_dim,
                                    a->shared_dim,
                                    a->own_dim + a->v_dim,
                                    expanded,
                                    shared_of(a, projected),
                                    keys,
                                    adjoint};
    return FL_STEP(s, join_keys, &p);
}

/* Pushes k and v, makes them, and points attention at all that it reads. */
static fl_status make_keys(fl_sequence *s, fl_pass *h, fl_rows normed, bool again) {
    latent_attention *a = (latent_attention *)h->own;
    fl_attention_problem *p = &a->step.attention;
    const fl_rows expanded = fl_push_activation(s, a->kv.up.whole.cols),
                  keys = fl_push_activation(s, q_cols(a));
    p->q = key_heads(a, a->queries, 0), p->k = key_heads(a, keys, 0);
    p->v = value_heads(a, expanded), p->out = result_heads(a, a->attended);
    FL_TRY(expand(s, &a->kv, h->projected, normed, expanded, again));
    return join(s, a, expanded, h->projected, keys, false);
}

/* ---- Training ---- */

static fl_status forward(fl_sequence *s, fl_pass *h) {
    latent_attention *a = (latent_attention *)h->own;
    const fl_group *g = &h->inputs;
    fl_rows normed;
    FL_TRY(fl_begin_half(s, h, &normed));
    const bool together = g->whole.weight.data;
    for (int i = 0; i < (together ? 1 : g->count); i++)
        FL_TRY(fl_multiply(
            s, fl_forward_gemm(s, g, together ? &g->whole : &g->linears[i], normed, h->projected)));
    a->attended = fl_given_or_pushed(s, a->attended, h->output.width);

    const size_t mark = fl_mark(s);
    a->queries = a->q.up.count ? fl_given_or_pushed(s, a->queries, q_cols(a)) : h->projected;
    if (a->q.up.count)
        FL_TRY(expand(s, &a->q, h->projected, fl_push_activation(s, a->q.up.width), a->queries, false));
    FL_TRY(place(s, a, a->queries, h->projected, false));
    const fl_rows in_state = h->state_cols ? fl_rows_from(h->projected, 0, g->whole.cols) : none;
    FL_TRY(make_keys(s, h, fl_given_or_pushed(s, in_state, a->kv.up.width), false));
    FL_TRY(FL_RESERVING_STEP(s, attention_forward, &a->step.attention));
    fl_pop(s, mark);
    return fl_finish_half(s, h, a->attended);
}

/* From the gradients of `attended` and of the state to that of `projected`. */
static fl_status heads_backward(fl_sequence *s, fl_pass *h, fl_rows dattended, fl_rows dprojected) {
    latent_attention *a = (latent_attention *)h->own;
    fl_attention_problem *p = &a->step.attention;
    if (!a->q.up.count) a->queries = h->projected;
    const fl_rows dq = a->q.up.count ? fl_push_activation(s, q_cols(a)) : dprojected;
    const fl_rows dexpanded = fl_push_activation(s, a->kv.up.whole.cols);
    const fl_rows normed = fl_push_activation(s, a->kv.up.width);

    const size_t mark = fl_mark(s);
    const fl_rows dk = fl_push_activation(s, q_cols(a));
    FL_TRY(make_keys(s, h, normed, true));
    p->dq = key_heads(a, dq, 0), p->dk = key_heads(a, dk, 0), p->dv = value_heads(a, dexpanded);
    p->dout = result_heads(a, dattended), p->deterministic = h->deterministic;
    FL_TRY(FL_RESERVING_STEP(s, attention_backward, p));
    FL_TRY(join(s, a, dexpanded, dprojected, dk, true));
    fl_pop(s, mark);

    FL_TRY(fl_copy_rows(s, a->shared_dim, shared_of(a, h->dstate), shared_of(a, dprojected), true));
    FL_TRY(place(s, a, dq, dprojected, true));
    const fl_rows dnormed = fl_rows_from(h->dstate, 0, h->inputs.whole.cols);
    FL_TRY(expand_backward(s, &a->kv, h->projected, normed, dexpanded, dnormed, dprojected));
    if (!a->q.up.count) return FL_OK;
    const fl_rows q_normed = fl_push_activation(s, fl_reads_input(&a->q.up) ? a->q.up.width : 0);
    if (q_normed.data) FL_TRY(normalise(s, &a->q, h->projected, q_normed, true));
    return expand_backward(s, &a->q, h->projected, q_normed, dq, none, dprojected);
}

static bool is_trained(const expansion *e) {
    return fl_is_trained(&e->up) || e->norm.dweight.data || e->norm.dbias.data;
}

static fl_status backward(fl_sequence *s, fl_pass *h) {
    const latent_attention *a = (const latent_attention *)h->own;
    FL_TRY(fl_begin_half_backward(s, h));
    const bool reaches_heads = fl_wants_dprojected(h) || is_trained(&a->q) || is_trained(&a->kv);
    const fl_rows dprojected = fl_push_activation(s, reaches_heads ? h->inputs.whole.cols : 0);

    const size_t outer = fl_mark(s);
    const fl_rows dattended = fl_push_activation(s, reaches_heads ? h->output.width : 0);
    const size_t inner = fl_mark(s);
    fl_rows dbranch;
    FL_TRY(fl_output_gradient(s, h, &dbranch));
    if (reaches_heads) FL_TRY(fl_input_gradient(s, &h->output, dbranch, none, dattended));
    FL_TRY(fl_parameter_gradients(s, &h->output, dbranch, a->attended));
    fl_pop(s, inner);
    if (reaches_heads) FL_TRY(heads_backward(s, h, dattended, dprojected));
    fl_pop(s, outer);
    return fl_finish_half_backward(s, h, dprojected);
}

/* ---- Decoding ---- */

/* A matrix with a row for each head of each token. */
static fl_rows push_heads(fl_sequence *s, const latent_attention *a, int64_t cols) {
    return fl_push_matrix(s, s->rows * a->heads, cols, s->dtype);
}

static fl_heads as_heads(const latent_attention *a, fl_rows x) {
    return (fl_heads){x.data, a->heads * x.stride, 0, x.stride, x.dtype};
}

/* `w` has kv_up's rows: its weight, or LoRA's B. y is x times those for k, or times the transpose of those
 * for v. */
static fl_head_matvec_problem by_head(const fl_sequence *s, const latent_attention *a, fl_heads x, fl_rows w,
                                      int64_t w_cols, fl_heads y, bool of_values) {
    fl_head_matvec_problem p = {(int)s->rows, a->heads, a->own_dim, (int)w_cols,
                                .x = x,       y,        w,          .head_rows = a->own_dim + a->v_dim};
    if (of_values) p.depth = p.cols, p.cols = a->v_dim, p.weight = fl_rows_from(w, a->own_dim, 0);
    p.transposed = of_values;
    return p;
}

/* Each head of q as it would meet the latents: q W, plus (q B) A. */
static fl_status absorb_keys(fl_sequence *s, const latent_attention *a, const fl_group *g, fl_heads q,
                             fl_rows absorbed) {
    fl_head_matvec_problem p = by_head(s, a, q, g->whole.weight, g->width, as_heads(a, absorbed), false);
    p.passed = a->shared_dim;
    FL_TRY(FL_STEP(s, head_matvec, &p));
    const int64_t ranks = g->whole.padded_rank;
    if (!ranks) return FL_OK;
    const fl_rows t = push_heads(s, a, ranks);
    p = by_head(s, a, q, g->whole.b, ranks, as_heads(a, t), false);
    FL_TRY(FL_STEP(s, head_matvec, &p));
    const fl_term term = {ranks, t, .b = g->whole.a};
    return fl_multiply(
        s, (fl_matmul_problem){s->rows * a->heads, g->width, {term}, absorbed, .addend = absorbed});
}

/* Each head's values from its mean of the latents: x W^T, plus (x A^T) B^T. */
static fl_status expand_values(fl_sequence *s, const latent_attention *a, const fl_group *g, fl_rows x,
                               fl_heads y) {
    fl_head_matvec_problem p = by_head(s, a, as_heads(a, x), g->whole.weight, g->width, y, true);
    FL_TRY(FL_STEP(s, head_matvec, &p));
    const int64_t ranks = g->whole.padded_rank;
    if (!ranks) return FL_OK;
    const fl_rows t = push_heads(s, a, ranks);
    const fl_term term = {g->width, x, g->whole.a, .b_transposed = true};
    FL_TRY(fl_multiply(s, (fl_matmul_problem){s->rows * a->heads, ranks, {term}, .c = t}));
    p = by_head(s, a, as_heads(a, t), g->whole.b, ranks, y, true), p.accumulates = true;
    return FL_STEP(s, head_matvec, &p);
}

static fl_status decode(fl_sequence *s, fl_pass *h) {
    latent_attention *a = (latent_attention *)h->own;
    const fl_rows projected = fl_push_activation(s, h->inputs.whole.cols), key = latent_of(&a->kv, projected);
    const fl_rows q = a->q.up.count ? fl_push_activation(s, q_cols(a)) : projected;
    FL_TRY(fl_project_inputs(s, h, NULL, projected));
    if (a->q.up.count)
        FL_TRY(fl_project_step(s, (fl_projection_step){&a->q.norm, &a->q.up, .x = projected, .y = q}));
    FL_TRY(normalise(s, &a->kv, projected, key, false));

    fl_group g = a->kv.up;
    FL_TRY(stage(s, &g));
    if (!fl_is_aligned(g.whole.weight)) {
        const fl_rows stored = g.whole.weight;
        g.whole.weight = fl_push_matrix(s, g.whole.cols, g.width, s->dtype);
        FL_TRY(
            FL_STEP(s, rescale, &(fl_scale_problem){g.whole.cols, g.width, stored, .out = g.whole.weight}));
    }
    const fl_rows absorbed = push_heads(s, a, g.width + a->shared_dim), mixed = push_heads(s, a, g.width);
    const fl_rows attended = fl_push_activation(s, h->output.width);
    a->step.attention.q = as_heads(a, absorbed), a->step.attention.out = as_heads(a, mixed);
    a->step.k = fl_heads_from(key, 0, 1, absorbed.stride);
    FL_TRY(absorb_keys(s, a, &g, key_heads(a, q, 0), absorbed));
    FL_TRY(FL_RESERVING_STEP(s, cached_attention, &a->step));
    FL_TRY(expand_values(s, a, &g, mixed, result_heads(a, attended)));
    return fl_project_output(s, h, attended);
}

/* ---- Arguments ---- */

static fl_status bind_up(const fl_sequence *s, const fl_pass *h, const char *name, int site,
                         const fl_linear_parameters *given, const fl_linear_parameters *gradients,
                         fl_saved *saved, expansion *e) {
    FL_REQUIRE(&s->call, !given->fp8, "%s cannot be in FP8", name);
    FL_TRY(fl_add_linear(s, name, site, given, gradients, h->seed, &e->up));
    fl_save_group(s, saved, &e->up);
    return FL_OK;
}

static fl_status bind(const fl_sequence *s, fl_pass *h, const void *given, const void *gradients,
                      fl_saved *saved) {
    const fl_call *call = &s->call;
    const parameters *p = given, *d = gradients;
    latent_attention *a = (latent_attention *)h->own;
    FL_TRY(fl_bind_linears(s, h, &p->linears, &d->linears));
    FL_REQUIRE(call, h->inputs.count == 2, "there are %d inputs, but there must be two", h->inputs.count);
    FL_TRY(bind_up(s, h, "kv_up", KV_UP_SITE, &p->kv_up, &d->kv_up, saved, &a->kv));
    if (p->q_up.weight.data) FL_TRY(bind_up(s, h, "q_up", Q_UP_SITE, &p->q_up, &d->q_up, saved, &a->q));
    FL_REQUIRE(call, p->kv_norm.kind && !p->q_norm.kind == !a->q.up.count, "each latent must have a norm");
    FL_TRY(fl_bind_norm(call, "kv_norm", &p->kv_norm, &d->kv_norm, a->kv.up.width, saved, &a->kv.norm));
    FL_TRY(fl_bind_norm(call, "q_norm", &p->q_norm, &d->q_norm, a->q.up.width, saved, &a->q.norm));

    const int64_t first = h->inputs.linears[0].cols, rank = a->kv.up.width, expanded = a->kv.up.whole.cols;
    const int64_t shared = h->inputs.linears[1].cols - rank, most = fl_min(expanded + shared, 1 << 14);
    FL_REQUIRE(call,
               fl_min(fl_min(p->heads, p->v_dim), shared) > 0 && p->dim > shared &&
                   fl_max(p->heads, fl_max(p->dim, p->v_dim)) <= most,
               "%" PRId64 " heads of %" PRId64 " cannot have %" PRId64
               " shared channels and values of %" PRId64,
               p->heads, p->dim, shared, p->v_dim);
    FL_REQUIRE(call, (first | rank | shared | p->dim | p->v_dim) % ALIGNMENT == 0,
               "the sizes of its latents and of its heads' parts must be multiples of %d", ALIGNMENT);
    a->heads = (int)p->heads, a->shared_dim = (int)shared, a->own_dim = (int)(p->dim - shared);
    a->v_dim = (int)p->v_dim, a->kv.first = first;
    const bool makes_q =
        a->q.up.count ? a->q.up.width == first && a->q.up.whole.cols == q_cols(a) : first == q_cols(a);
    FL_REQUIRE(call, makes_q && expanded == p->heads * (a->own_dim + p->v_dim),
               "the Linears do not make %" PRId64 " heads of %" PRId64 " with values of %" PRId64, p->heads,
               p->dim, p->v_dim);
    FL_TRY(fl_check_core_width(s, h, p->heads * p->v_dim));

    a->rope = (fl_rope_problem){.q_heads = p->heads, 1, shared, .interleaved = p->interleaved};
    h->state_cols = p->returns_state ? h->inputs.whole.cols + rank : 0;
    a->queries = fl_save_rows(saved, a->q.up.whole.cols, s->dtype);
    a->attended = fl_save_rows(saved, h->output.width, s->dtype);
    a->step.attention.lse = fl_save_rows(saved, p->heads, FL_FLOAT32).data;
    return FL_OK;
}

/* What training and decoding share. The tables have `positions` rows. */
static fl_status check_positions(const fl_sequence *s, fl_pass *h, const parameters *p, int64_t positions,
                                 fl_attention_sizes sizes) {
    const fl_call *call = &s->call;
    latent_attention *a = (latent_attention *)h->own;
    FL_TRY(fl_check_attention_tables(s, h, p->cos, p->sin, p->query_scales, positions, &a->rope));
    a->query_scales = fl_data(p->query_scales);
    fl_attention_inputs options = p->options;
    options.seed = h->seed;
    return fl_check_attention_options(call, &options, sizes, &a->step.attention);
}

static fl_status check(const fl_sequence *s, fl_pass *h, const void *given, const void *gradients) {
    const parameters *p = given, *d = gradients;
    const bool of_mask = d->options.key_mask || d->options.key_range || d->options.cu_seqlens;
    FL_REQUIRE(&s->call, !d->cos && !d->sin && !d->query_scales && !of_mask,
               "the kernels give no gradient to a table or a mask");
    h->gathers = fl_is_worth_gathering(s, &h->inputs);
    const fl_attention_sizes sizes = {h->batch, h->seq, h->seq, p->heads, p->heads, p->dim, p->v_dim};
    return check_positions(s, h, p, h->seq, sizes);
}

static fl_status check_decode(const fl_sequence *s, fl_pass *h, const void *given, fl_clock clock) {
    const fl_call *call = &s->call;
    const parameters *p = given;
    latent_attention *a = (latent_attention *)h->own;
    fl_cached_attention_problem *step = &a->step;
    const fl_group *up = &a->kv.up;
    const int64_t dim = up->width + a->shared_dim;
    FL_REQUIRE(call, !h->pages.of, "pages cannot hold a latent");
    FL_REQUIRE(call, !p->options.dropout && !up->has_dropout, "dropout is on");
    FL_REQUIRE(call, p->options.causal && !p->options.key_range && !p->options.cu_seqlens,
               "its attention is not causal");
    FL_REQUIRE(call, !up->transposed && !up->linears[0].bias.data, "kv_up is transposed, or has a bias");
    FL_TRY(fl_check_heads(call, "k_cache", p->k_cache, FL_DTYPE(s->dtype) | FL_OUTPUT,
                          FL_SHAPE(s->rows, FL_ANY, 1, dim), 16, &step->attention.k));
    const int64_t keys = p->k_cache->shape[1];
    FL_REQUIRE(call, keys >= clock.steps, "k_cache has room for %" PRId64 " keys, but there are %d steps",
               keys, clock.steps);
    FL_TRY(
        fl_check(call, "cos", p->cos, FL_DTYPE(FL_FLOAT32) | FL_OPTIONAL, FL_SHAPE(FL_ANY, FL_ANY, FL_ANY)));
    FL_TRY(check_positions(s, h, p, clock.steps,
                           (fl_attention_sizes){h->batch, 1, keys, p->heads, 1, dim, up->width}));
    step->attention.v = step->attention.k, step->clock = clock, step->query_scales = a->query_scales;
    step->cos = a->rope.cos, step->sin = a->rope.sin, step->interleaved = p->interleaved;
    step->rotary = (int)a->rope.rotary, step->first_rotated = (int)up->width;
    return FL_OK;
}

#define FL_ARGS parameters
#define OPTION(name) FL_NAMED(name, options.name, FL_READ)
static const fl_parameter table[] =
    FL_TABLE(FL_LINEARS, FL_STRUCT(q_up, fl_linear_table), FL_STRUCT(kv_up, fl_linear_table),
             FL_STRUCT(q_norm, fl_norm_table), FL_STRUCT(kv_norm, fl_norm_table), FL_IN(heads), FL_IN(dim),
             FL_IN(v_dim), FL_IN(interleaved), OPTION(scale), OPTION(dropout), OPTION(causal), OPTION(window),
             FL_IN(returns_state), FL_IN(cos), FL_IN(sin), FL_IN(query_scales), OPTION(key_mask),
             OPTION(key_range), OPTION(cu_seqlens), FL_IN_OUT(k_cache));
FL_CORE(latent_attention, "LatentAttention", table, .bind = bind, check, forward, backward, check_decode,
        decode)
