/* The core output(attention(q, k, v) * sigmoid(gate)), where the gate is optional.
 *
 * Before attention come, each optionally: a clamp of q, k and v; a norm of q and of k, over each head or over
 * all of them; RoPE; and a factor for each token's q. `projected` holds q, k, v and the gate, and these steps
 * work on it in place. But the backward pass of a norm or a clamp needs q and k from before RoPE. With
 * either, q and k are *staged*: both passes make them anew, elsewhere.
 *
 * Gemma 4 has three more forms, each with a norm of every head of q. v may have such a norm too, and is then
 * staged. v may be k's projection under that norm. Or a call brings another layer's k and v, ready for use.
 *
 * The state is [projected | staged k | staged v | staged q], the last only if there is no output. Only the
 * columns that attention reads may be given a gradient.
 *
 * Sequence parallelism runs attention itself, between two parts: a half with no output, which stops at the
 * state, and one with no inputs, which starts from `attended` and `gate`. */
#include <inttypes.h>
#include <math.h>

#include "ops/decode/projection.h"

/* The order of the inputs' columns. */
enum {
    SIDE_BY_SIDE, /* q, k, v, gate */
    QKV_BY_HEAD,  /* each head's q, k and v, as in GPT-NeoX */
    GATE_BY_HEAD, /* each head's q and gate, then k and v, as in Qwen3.5 */
    V_FROM_K,     /* q, k */
    BORROWED,     /* q */
};

typedef struct {
    fl_linears linears;
    int64_t heads, kv_heads, dim, order;
    bool gated, returns_state;
    float clamp;       /* 0 for none */
    float clamp_share; /* of its gradient, that a value passes if it lies exactly on the limit */
    fl_norm_parameters q_norm, k_norm, v_norm;
    const fl_tensor *cos, *sin; /* optional, as in fl_rope; in a decoder, float32 with a row for each step */
    bool interleaved, axial;
    const fl_tensor *query_scales;    /* optional, float32 [batch, seq], or [batch, steps] */
    fl_attention_inputs options;      /* its q, k, v and seed are not read */
    const fl_tensor *attended, *gate; /* with no inputs: [batch, seq, heads * dim] */
    const fl_tensor *keys, *values;   /* if borrowed, outside a decoder: [batch, any, kv_heads, dim] */
    const fl_tensor *k_cache,
        *v_cache; /* in a decoder: [batch, keys, kv_heads, dim]; the steps fill the last keys */
} parameters;

typedef struct {
    int64_t q_cols, k_cols;
    int order;
    bool gated, is_staged, norms_each_head;
    float clamp, clamp_share;
    uint8_t *moved;   /* by the clamp */
    fl_norm norms[3]; /* q's, k's and v's */
    const float *query_scales;
    fl_rope_problem rope;             /* but for its heads */
    fl_paged_attention_problem paged; /* likewise. Without pages only its step is used, and outside a decoder
                                         only that step's `attention`. */
    fl_rows staged[3], attended;
    fl_rows gate, dattended, dgate; /* with no inputs */
} attention;

static const fl_rows none;

/* ---- Where things lie ---- */

enum { Q, K, V, GATE };

/* The first column of a part of `projected`, and the distance between its heads. */
static int64_t first_col(const attention *a, int part) {
    const int64_t dim = a->rope.dim, q_cols = a->order == GATE_BY_HEAD ? 2 * a->q_cols : a->q_cols;
    if (a->order == QKV_BY_HEAD) return part * dim;
    if (a->order == GATE_BY_HEAD && part == GATE) return dim;
    if (a->order >= V_FROM_K && part == V) part = K;
    return part == Q ? 0 : q_cols + (part - K) * a->k_cols;
}

static int64_t head_stride(const attention *a, int part) {
    const bool is_paired = a->order == GATE_BY_HEAD && (part == Q || part == GATE);
    return a->rope.dim * (a->order == QKV_BY_HEAD ? 3 : 1 + is_paired);
}

static fl_rows rows_of(const attention *a, fl_rows projected, int part) {
    return fl_rows_from(projected, 0, first_col(a, part));
}

static fl_heads heads_of(const attention *a, fl_rows projected, int part) {
    return fl_heads_from(projected, first_col(a, part), a->rope.seq, head_stride(a, part));
}

static fl_heads dense_heads(const attention *a, fl_rows x) {
    return fl_heads_from(x, 0, a->rope.seq, a->rope.dim);
}

static int64_t cols_of(const attention *a, int part) { return part == Q ? a->q_cols : a->k_cols; }

static bool stages(const attention *a, int part) {
    return part == V ? a->norms[V].kind : a->is_staged && (part == Q || a->order != BORROWED);
}

static int64_t state_col(const fl_pass *h, int part) {
    const attention *a = (const attention *)h->own;
    return h->inputs.whole.cols + (part == Q ? 1 + stages(a, V) : part - K) * a->k_cols;
}

static bool is_in_state(const fl_pass *h, int part) {
    return stages((const attention *)h->own, part) && state_col(h, part) < h->state_cols;
}

/* Points the problem at q, k, v and the output. Staged heads are yet to be made. */
static void place_heads(fl_sequence *s, fl_pass *h, bool may_use_state) {
    attention *a = (attention *)h->own;
    fl_attention_problem *p = &a->paged.step.attention;
    fl_heads *const heads[] = {&p->q, &p->k, &p->v};
    p->out = dense_heads(a, a->attended);
    for (int part = Q; part <= (a->order == BORROWED ? Q : V); part++) {
        if (stages(a, part))
            a->staged[part] = may_use_state && is_in_state(h, part)
                                  ? fl_rows_from(h->projected, 0, state_col(h, part))
                                  : fl_push_activation(s, cols_of(a, part));
        *heads[part] = stages(a, part) ? dense_heads(a, a->staged[part]) : heads_of(a, h->projected, part);
    }
}

/* ---- The steps round attention ---- */

/* From `projected` into q and k; or with `adjoint`, of the gradients in q and k. */
static fl_rope_problem rope_into(const fl_pass *h, fl_heads q, fl_heads k, bool adjoint) {
    const attention *a = (const attention *)h->own;
    fl_rope_problem p = a->rope;
    p.q = heads_of(a, h->projected, Q), p.k = heads_of(a, h->projected, K);
    p.q_out = q, p.k_out = k, p.adjoint = adjoint;
    return p;
}

static fl_status rotate(fl_sequence *s, fl_rope_problem p) { return p.rotary ? FL_STEP(s, rope, &p) : FL_OK; }

static fl_status norm_each_head_and_rotate(fl_sequence *s, const attention *a, fl_rope_problem rope) {
    const fl_norm *norms = a->norms;
    fl_qk_norm_problem p = {rope,
                            {norms[Q].weight, norms[K].weight},
                            .eps = norms->eps,
                            norms->offset,
                            norms->cast_before_weight};
    if (rope.adjoint) p.dweight[Q] = norms[Q].dweight, p.dweight[K] = norms[K].dweight;
    return FL_RESERVING_STEP(s, qk_norm, &p);
}

/* From `projected` into v; or with `adjoint`, of the gradient in v. */
static fl_status norm_values(fl_sequence *s, const fl_pass *h, fl_heads v, bool adjoint) {
    const attention *a = (const attention *)h->own;
    const fl_rope_problem heads = {h->batch,
                                   h->seq,
                                   a->rope.k_heads,
                                   .dim = a->rope.dim,
                                   .q = heads_of(a, h->projected, V),
                                   .q_out = v,
                                   .adjoint = adjoint};
    const fl_qk_norm_problem p = {heads, .eps = a->norms[V].eps};
    return stages(a, V) ? FL_RESERVING_STEP(s, qk_norm, &p) : FL_OK;
}

static bool norms_whole_rows(const attention *a) { return a->norms[Q].kind && !a->norms_each_head; }

static fl_status scale_queries(fl_sequence *s, const attention *a, fl_rows q) {
    const fl_scale_problem p = {s->rows, a->q_cols, q, q, a->query_scales, .factor_stride = 1};
    return a->query_scales ? FL_STEP(s, rescale, &p) : FL_OK;
}

/* Clamps `projected`; or given its gradient, zeroes that wherever it was clamped. */
static fl_status clamp(fl_sequence *s, const fl_pass *h, fl_rows dprojected) {
    const attention *a = (const attention *)h->own;
    const fl_rows out = dprojected.data ? dprojected : h->projected;
    const fl_clamp_problem p = {
        s->rows,           a->q_cols + 2 * a->k_cols, h->projected,     dprojected, out,
        .limit = a->clamp, .share = a->clamp_share,   .moved = a->moved};
    return a->clamp ? FL_STEP(s, clamp, &p) : FL_OK;
}

/* The norms, RoPE and the queries' factors. */
static fl_status make_heads(fl_sequence *s, const fl_pass *h, bool saves_stats) {
    const attention *a = (const attention *)h->own;
    const fl_rope_problem rope = rope_into(h, a->paged.step.attention.q, a->paged.step.attention.k, false);
    for (int part = Q; norms_whole_rows(a) && part <= K; part++) {
        fl_norm norm = a->norms[part];
        if (!saves_stats) norm.stats = NULL;
        FL_TRY(
            fl_normalise(s, cols_of(a, part), norm, rows_of(a, h->projected, part), none, a->staged[part]));
    }
    if (a->norms_each_head)
        FL_TRY(norm_each_head_and_rotate(s, a, rope));
    else
        FL_TRY(rotate(s, a->is_staged && !norms_whole_rows(a) ? rope : fl_rope_in_place(rope)));
    FL_TRY(norm_values(s, h, a->paged.step.attention.v, false));
    return scale_queries(s, a, a->is_staged ? a->staged[Q] : h->projected);
}

/* Makes q, k and v as attention reads them. */
static fl_status project(fl_sequence *s, const fl_pass *h, fl_rows normed) {
    const attention *a = (const attention *)h->own;
    const fl_group *g = &h->inputs;
    const bool together = g->whole.weight.data;
    if (h->is_clipped) return make_heads(s, h, true);
    for (int i = 0; i < (together ? 1 : g->count); i++) {
        const fl_matmul_problem gemm =
            fl_forward_gemm(s, g, together ? &g->whole : &g->linears[i], normed, h->projected);
        if (together && a->rope.rotary && !a->is_staged && a->order == SIDE_BY_SIDE) {
            const fl_rope_problem rope =
                rope_into(h, a->paged.step.attention.q, a->paged.step.attention.k, false);
            FL_TRY(fl_multiply_and_rotate(s, (fl_matmul_rope_problem){gemm, rope}));
            return scale_queries(s, a, h->projected);
        }
        FL_TRY(fl_multiply(s, gemm));
    }
    FL_TRY(clamp(s, h, none));
    return make_heads(s, h, true);
}

/* y = attended * sigmoid(gate), if wanted. Given y's gradient, replaces it with that of `attended`. */
static fl_status gate(fl_sequence *s, const fl_pass *h, fl_rows y, fl_rows dy, fl_rows dprojected) {
    const attention *a = (const attention *)h->own;
    fl_head_gate_problem p = {s->rows, a->rope.q_heads, a->rope.dim, a->attended, a->gate, y,
                              dy,      a->dgate,        a->rope.dim};
    if (h->inputs.count)
        p.gate = rows_of(a, h->projected, GATE), p.dgate = rows_of(a, dprojected, GATE),
        p.gate_head_stride = head_stride(a, GATE);
    return FL_STEP(s, head_gate, &p);
}

/* ---- Passes ---- */

static fl_status forward(fl_sequence *s, fl_pass *h) {
    attention *a = (attention *)h->own;
    fl_rows normed;
    FL_TRY(fl_begin_half(s, h, &normed));
    if (h->inputs.count) {
        if (h->output.count) a->attended = fl_given_or_pushed(s, a->attended, a->q_cols);
        const size_t mark = fl_mark(s);
        place_heads(s, h, true);
        FL_TRY(project(s, h, normed));
        if (!h->output.count) return FL_OK;
        FL_TRY(FL_RESERVING_STEP(s, attention_forward, &a->paged.step.attention));
        fl_pop(s, mark);
    }
    const fl_rows core = a->gated ? fl_push_activation(s, a->q_cols) : a->attended;
    if (a->gated) FL_TRY(gate(s, h, core, none, none));
    return fl_finish_half(s, h, core);
}

/* Up to the gradient of `attended`, which is left out if it is absent. */
static fl_status output_backward(fl_sequence *s, fl_pass *h, fl_rows dattended, fl_rows dprojected) {
    const attention *a = (const attention *)h->own;
    const size_t mark = fl_mark(s);
    fl_rows dbranch, core = a->attended;
    FL_TRY(fl_branch_gradient(s, h, &dbranch));
    if (h->is_clipped) {
        FL_TRY(fl_clipped_output_backward(s, h, core, dbranch, dattended));
        fl_pop(s, mark);
        return FL_OK;
    }
    if (dattended.data) FL_TRY(fl_input_gradient(s, &h->output, dbranch, none, dattended));
    if (a->gated) {
        core = fl_push_activation(s, fl_reads_input(&h->output) ? a->q_cols : 0);
        if (core.data || dattended.data) FL_TRY(gate(s, h, core, dattended, dprojected));
    }
    FL_TRY(fl_parameter_gradients(s, &h->output, dbranch, core));
    fl_pop(s, mark);
    return FL_OK;
}

/* Room for the gradient of borrowed keys or values. */
static fl_heads push_unwanted(fl_sequence *s, const attention *a) {
    const int64_t keys = a->paged.step.attention.mask.k_len;
    return fl_heads_from(fl_push_matrix(s, a->rope.batch * keys, a->k_cols, s->dtype), 0, keys, a->rope.dim);
}

/* From the gradients of `attended` and of the state to that of `projected`. */
static fl_status heads_backward(fl_sequence *s, fl_pass *h, fl_rows dattended, fl_rows dprojected) {
    attention *a = (attention *)h->own;
    fl_attention_problem *p = &a->paged.step.attention;
    fl_rows d[] = {rows_of(a, dprojected, Q), rows_of(a, dprojected, K), rows_of(a, dprojected, V)};
    if (a->order == V_FROM_K) d[V] = fl_push_activation(s, a->k_cols);
    p->dq = heads_of(a, dprojected, Q);
    if (a->order != BORROWED) {
        p->dk = heads_of(a, dprojected, K), p->dv = fl_heads_from(d[V], 0, h->seq, head_stride(a, V));
    } else {
        if (!p->dk.data) p->dk = push_unwanted(s, a);
        if (!p->dv.data) p->dv = push_unwanted(s, a);
    }
    const fl_rope_problem adjoint = rope_into(h, p->dq, p->dk, true), in_place = fl_rope_in_place(adjoint);
    const bool attention_rotates = a->rope.rotary && !a->norms_each_head && !h->dstate.data;
    if (h->output.count) {
        place_heads(s, h, false);
        if (a->is_staged) FL_TRY(make_heads(s, h, false));
        p->dout = dense_heads(a, dattended), p->deterministic = h->deterministic;
        p->then_rope = attention_rotates ? &in_place : NULL;
        FL_TRY(FL_RESERVING_STEP(s, attention_backward, p));
    }
    FL_TRY(fl_copy_rows(s, h->inputs.whole.cols, h->dstate, dprojected, h->output.count));
    for (int part = Q; part <= V; part++)
        if (is_in_state(h, part))
            FL_TRY(fl_copy_rows(s, cols_of(a, part), fl_rows_from(h->dstate, 0, state_col(h, part)), d[part],
                                true));

    FL_TRY(scale_queries(s, a, dprojected)); /* which commutes with RoPE */
    if (a->norms_each_head)
        FL_TRY(norm_each_head_and_rotate(s, a, adjoint));
    else if (!attention_rotates)
        FL_TRY(rotate(s, in_place));
    FL_TRY(norm_values(s, h, p->dv, true));
    if (a->order == V_FROM_K) FL_TRY(fl_copy_rows(s, a->k_cols, d[V], d[K], true));
    for (int part = Q; norms_whole_rows(a) && part <= K; part++) {
        const fl_norm_backward_problem norm = {
            .dy = d[part], .x = rows_of(a, h->projected, part), .dx = d[part]};
        FL_TRY(fl_normalise_backward(s, cols_of(a, part), a->norms[part], norm));
    }
    return clamp(s, h, dprojected);
}

static fl_status backward(fl_sequence *s, fl_pass *h) {
    const attention *a = (const attention *)h->own;
    FL_TRY(fl_begin_half_backward(s, h));
    const fl_attention_problem *p = &a->paged.step.attention;
    bool reaches_heads = fl_wants_dprojected(h) || p->dsinks.data || p->dk.data || p->dv.data;
    for (int part = Q; part <= K; part++)
        reaches_heads |= a->norms[part].dweight.data || a->norms[part].dbias.data;
    const int64_t cols = reaches_heads ? h->inputs.whole.cols : 0;
    const fl_rows dprojected = cols && cols <= h->spare.stride ? (fl_rows){h->spare.data, cols, s->dtype}
                                                               : fl_push_activation(s, cols);

    const size_t mark = fl_mark(s);
    const bool needs_dattended = h->output.count && (reaches_heads || a->dgate.data);
    const fl_rows dattended = fl_given_or_pushed(s, a->dattended, needs_dattended ? a->q_cols : 0);
    if (h->output.count) FL_TRY(output_backward(s, h, dattended, dprojected));
    if (reaches_heads) FL_TRY(heads_backward(s, h, dattended, dprojected));
    fl_pop(s, mark);
    return fl_finish_half_backward(s, h, dprojected);
}

static fl_status decode(fl_sequence *s, fl_pass *h) {
    attention *a = (attention *)h->own;
    h->projected = fl_push_activation(s, h->inputs.whole.cols),
    a->attended = fl_push_activation(s, a->q_cols);
    FL_TRY(fl_project_inputs(s, h, NULL, h->projected));
    FL_TRY(clamp(s, h, none));
    for (int part = Q; norms_whole_rows(a) && !a->paged.step.norms_whole_rows && part <= K; part++) {
        const fl_rows own = rows_of(a, h->projected, part);
        FL_TRY(fl_normalise(s, cols_of(a, part), a->norms[part], own, none, own));
    }

    fl_cached_attention_problem *p = &a->paged.step;
    p->attention.q = heads_of(a, h->projected, Q), p->attention.out = dense_heads(a, a->attended);
    if (a->order != BORROWED) p->k = heads_of(a, h->projected, K), p->v = heads_of(a, h->projected, V);
    if (stages(a, V))
        FL_TRY(norm_values(s, h, p->v = dense_heads(a, fl_push_activation(s, a->k_cols)), false));
    FL_TRY(h->pages.of ? FL_RESERVING_STEP(s, paged_attention, &a->paged)
                       : FL_RESERVING_STEP(s, cached_attention, p));
    if (a->gated) FL_TRY(gate(s, h, a->attended, none, none));
    return fl_project_output(s, h, a->attended);
}

/* ---- Arguments ---- */

static fl_status bind_norms(const fl_call *call, const parameters *p, const parameters *gradients,
                            fl_saved *saved, attention *a) {
    const fl_norm_parameters *q = &p->q_norm, *k = p->order == BORROWED ? q : &p->k_norm, *v = &p->v_norm;
    FL_REQUIRE(call, q->kind == k->kind, "q and k are normalised in different ways");
    FL_REQUIRE(call, !v->kind || (v->kind == FL_RMS_NORM && !v->weight && !v->bias),
               "v_norm is not an RMSNorm with no weight");
    FL_TRY(fl_bind_norm(call, "v_norm", v, &gradients->v_norm, p->dim, NULL, &a->norms[V]));
    a->norms_each_head = q->weight && fl_last_size(q->weight) == p->dim && p->heads > 1;
    if (a->norms_each_head) {
        const bool alike =
            q->eps == k->eps && q->offset == k->offset && q->cast_before_weight == k->cast_before_weight;
        FL_REQUIRE(call, alike && q->kind == FL_RMS_NORM && k->weight && !q->bias && !k->bias,
                   "the norms of each head of q and k are not like RMSNorms with a weight");
        saved = NULL; /* its backward kernel finds the statistics again */
    }
    FL_TRY(fl_bind_norm(call, "q_norm", q, &gradients->q_norm, a->norms_each_head ? p->dim : a->q_cols, saved,
                        &a->norms[Q]));
    return fl_bind_norm(call, "k_norm", &p->k_norm, &gradients->k_norm,
                        a->norms_each_head ? p->dim : a->k_cols, saved, &a->norms[K]);
}

static fl_status bind(const fl_sequence *s, fl_pass *h, const void *given, const void *gradients,
                      fl_saved *saved) {
    const fl_call *call = &s->call;
    const parameters *p = given;
    attention *a = (attention *)h->own;
    FL_TRY(fl_bind_linears(s, h, &p->linears, &((const parameters *)gradients)->linears));
    const int64_t most = fl_max(h->inputs.whole.cols, h->output.width);
    FL_REQUIRE(call,
               fl_min(p->heads, fl_min(p->kv_heads, p->dim)) > 0 &&
                   fl_max(p->heads, fl_max(p->kv_heads, p->dim)) <= most,
               "there are %" PRId64 " heads and %" PRId64 " kv_heads of %" PRId64
               ", but each must be 1 to %" PRId64,
               p->heads, p->kv_heads, p->dim, most);
    FL_REQUIRE(call, p->dim % 8 == 0, "q has head dim %" PRId64 ", but it must be a multiple of 8", p->dim);
    FL_REQUIRE(call, p->clamp >= 0, "clamp is %g, but must be positive", p->clamp);
    a->q_cols = p->heads * p->dim, a->k_cols = p->kv_heads * p->dim;
    a->order = (int)p->order, a->gated = p->gated, a->clamp = p->clamp, a->clamp_share = p->clamp_share;
    a->rope = (fl_rope_problem){.q_heads = p->heads,
                                p->order == BORROWED ? 0 : p->kv_heads,
                                p->dim,
                                .interleaved = p->interleaved,
                                .axial = p->axial};
    FL_TRY(bind_norms(call, p, gradients, saved, a));
    a->is_staged = a->norms[Q].kind || a->clamp;

    const int kv_parts = p->order == BORROWED ? 0 : p->order == V_FROM_K ? 1 : 2;
    const int64_t cols = (1 + p->gated) * a->q_cols + kv_parts * a->k_cols;
    FL_REQUIRE(call, !h->inputs.count || h->inputs.whole.cols == cols,
               "the inputs make %" PRId64 " features, but must make %" PRId64 " for %" PRId64
               " heads and %" PRId64 " kv_heads of %" PRId64,
               h->inputs.whole.cols, cols, p->heads, p->kv_heads, p->dim);
    FL_REQUIRE(call, h->inputs.count || !(a->is_staged || p->returns_state),
               "there are no inputs to work on");
    if (h->output.count) FL_TRY(fl_check_core_width(s, h, a->q_cols));

    /* Where heads are interleaved, a step that takes whole rows of q or k has nothing to work on. */
    const bool takes_rows = a->clamp || norms_whole_rows(a) || (a->is_staged && !h->output.count);
    const bool is_gemmas = a->norms_each_head && !p->gated && !p->clamp && h->output.count;
    const bool lacks_keys = !p->k_norm.kind && !p->returns_state;
    FL_REQUIRE(call,
               stages(a, V)
                   ? is_gemmas && (p->order == SIDE_BY_SIDE || p->order == V_FROM_K)
                   : p->order == SIDE_BY_SIDE || (p->order == BORROWED && is_gemmas && lacks_keys) ||
                         (p->order == GATE_BY_HEAD && p->gated && !takes_rows) ||
                         (p->order == QKV_BY_HEAD && !p->gated && !a->is_staged && p->heads == p->kv_heads),
               "there is no kernel for heads in order %" PRId64 " with this gate, norm or clamp", p->order);

    h->may_clip = is_gemmas;
    if (a->clamp && a->clamp_share) a->moved = fl_save_bits(saved, a->q_cols + 2 * a->k_cols);
    if (p->returns_state || !h->output.count)
        h->state_cols =
            cols + a->is_staged * ((1 + stages(a, V)) * a->k_cols + (h->output.count ? 0 : a->q_cols));
    if (h->inputs.count && h->output.count) {
        a->attended = fl_save_rows(saved, a->q_cols, s->dtype);
        a->paged.step.attention.lse = fl_save_rows(saved, p->heads, FL_FLOAT32).data;
    }
    return FL_OK;
}

/* What training and decoding share. The tables have `positions` rows, and there are `keys` keys. */
static fl_status check_positions(const fl_sequence *s, fl_pass *h, const parameters *p, int64_t positions,
                                 int64_t keys) {
    const fl_call *call = &s->call;
    attention *a = (attention *)h->own;
    FL_TRY(fl_check_attention_tables(s, h, p->cos, p->sin, p->query_scales, positions, &a->rope));
    a->query_scales = fl_data(p->query_scales);
    FL_REQUIRE(call, !a->query_scales || a->order == SIDE_BY_SIDE || a->order >= V_FROM_K,
               "query_scales needs q's heads side by side");

    fl_attention_inputs options = p->options;
    options.seed = h->seed;
    const fl_attention_sizes sizes = {h->batch, h->seq, keys, p->heads, p->kv_heads, p->dim, p->dim};
    return fl_check_attention_options(call, &options, sizes, &a->paged.step.attention);
}

static fl_status check_borrowed(const fl_sequence *s, fl_pass *h, const parameters *p, const parameters *d) {
    const fl_call *call = &s->call;
    fl_attention_problem *a = &((attention *)h->own)->paged.step.attention;
    const fl_rule rule = FL_DTYPE(s->dtype), gradient = rule | FL_OPTIONAL | FL_OUTPUT;
    FL_TRY(fl_check_heads(call, "keys", p->keys, rule, FL_SHAPE(h->batch, FL_ANY, p->kv_heads, p->dim), 16,
                          &a->k));
    const fl_shape shape = fl_shape_of(p->keys);
    FL_TRY(fl_check_heads(call, "values", p->values, rule, shape, 16, &a->v));
    if (d->keys) FL_TRY(fl_check_heads(call, "dkeys", d->keys, gradient, shape, 16, &a->dk));
    if (d->values) FL_TRY(fl_check_heads(call, "dvalues", d->values, gradient, shape, 16, &a->dv));
    FL_REQUIRE(call, shape.sizes[1] >= h->seq, "there are %" PRId64 " keys for %" PRId64 " queries",
               shape.sizes[1], h->seq);
    return FL_OK;
}

static fl_status check(const fl_sequence *s, fl_pass *h, const void *given, const void *gradients) {
    const parameters *p = given, *d = gradients;
    attention *a = (attention *)h->own;
    const bool of_mask = d->options.key_mask || d->options.key_range || d->options.cu_seqlens;
    FL_REQUIRE(&s->call, !d->cos && !d->sin && !d->query_scales && !of_mask,
               "the kernels give no gradient to a table or a mask");
    FL_REQUIRE(&s->call, !p->options.sinks || (h->inputs.count && h->output.count),
               "sinks was given to a part that does not run attention");
    FL_REQUIRE(&s->call, (!p->attended || !h->inputs.count) && (!p->gate || (p->attended && a->gated)),
               "attended or gate was given to a half that does not read it");
    if (!h->inputs.count) {
        const fl_rule gradient = FL_OPTIONAL | FL_OUTPUT;
        FL_TRY(fl_check_activation(s, h, "attended", p->attended, 0, a->q_cols, &a->attended));
        FL_TRY(fl_check_activation(s, h, "dattended", d->attended, gradient, a->q_cols, &a->dattended));
        if (a->gated) FL_TRY(fl_check_activation(s, h, "gate", p->gate, 0, a->q_cols, &a->gate));
        return a->gated ? fl_check_activation(s, h, "dgate", d->gate, gradient, a->q_cols, &a->dgate) : FL_OK;
    }
    FL_REQUIRE(&s->call, a->order == BORROWED || !(p->keys || p->values),
               "keys or values was given to a half that makes its own");
    if (a->order == BORROWED) FL_TRY(check_borrowed(s, h, p, d));
    FL_TRY(check_positions(s, h, p, h->seq, p->keys ? p->keys->shape[1] : h->seq));
    FL_REQUIRE(&s->call, !a->clamp || a->rope.rotary || a->norms[Q].kind,
               "a clamp needs RoPE or a norm after it");
    h->gathers = !h->is_clipped && fl_is_worth_gathering(s, &h->inputs);
    return fl_check_dsinks(&s->call, d->options.sinks, &a->paged.step.attention);
}

static fl_status check_dense_cache(const fl_sequence *s, const parameters *p, fl_clock clock,
                                   fl_attention_problem *a) {
    const fl_call *call = &s->call;
    const fl_rule rule = FL_DTYPE(s->dtype) | FL_OUTPUT;
    FL_TRY(fl_check_heads(call, "k_cache", p->k_cache, rule, FL_SHAPE(s->rows, FL_ANY, p->kv_heads, p->dim),
                          16, &a->k));
    FL_TRY(fl_check_heads(call, "v_cache", p->v_cache, rule, fl_shape_of(p->k_cache), 16, &a->v));
    FL_REQUIRE(call, p->k_cache->shape[1] >= clock.steps,
               "k_cache has room for %" PRId64 " keys, but there are %d steps", p->k_cache->shape[1],
               clock.steps);
    return FL_OK;
}

static fl_status check_pages(const fl_sequence *s, fl_pass *h, const parameters *p) {
    attention *a = (attention *)h->own;
    FL_REQUIRE(&s->call, !p->k_cache && !p->v_cache && !p->options.key_mask,
               "the decoder has pages, so it takes no k_cache, v_cache or key_mask");
    FL_REQUIRE(&s->call, a->order != BORROWED, "pages cannot lend a layer's keys to another");
    return fl_check_pages(s, h->pages, a->k_cols, &a->paged);
}

static fl_status check_decode(const fl_sequence *s, fl_pass *h, const void *given, fl_clock clock) {
    const fl_call *call = &s->call;
    const parameters *p = given;
    attention *a = (attention *)h->own;
    fl_cached_attention_problem *cached = &a->paged.step;
    FL_REQUIRE(call, !p->options.dropout, "dropout is on");
    FL_REQUIRE(call, !p->axial, "a decoder has no step for RoPE along two axes");
    FL_TRY(h->pages.of ? check_pages(s, h, p) : check_dense_cache(s, p, clock, &cached->attention));
    const int64_t capacity = h->pages.of ? 1 : p->k_cache->shape[1];
    FL_REQUIRE(call, p->options.causal && !p->options.key_range && !p->options.cu_seqlens,
               "its attention is not causal");
    FL_TRY(
        fl_check(call, "cos", p->cos, FL_DTYPE(FL_FLOAT32) | FL_OPTIONAL, FL_SHAPE(FL_ANY, FL_ANY, FL_ANY)));
    FL_TRY(check_positions(s, h, p, clock.steps, capacity));
    if (h->pages.of) cached->attention.mask.window = fl_clamp(p->options.window, 0, FL_MAX_COUNT);

    cached->clock = clock, cached->query_scales = a->query_scales;
    cached->cos = a->rope.cos, cached->sin = a->rope.sin;
    cached->rotary = (int)a->rope.rotary, cached->interleaved = p->interleaved;
    const fl_norm *q = &a->norms[Q], *k = &a->norms[K];
    const bool is_wide = p->dim > 256; /* the kernel for such heads can norm only each on its own */
    cached->norms_whole_rows = norms_whole_rows(a) && !is_wide && fl_is_plain_rms_norm(q, s->dtype) &&
                               fl_is_plain_rms_norm(k, s->dtype) && q->eps == k->eps &&
                               q->offset == k->offset;
    for (int part = Q; (a->norms_each_head || cached->norms_whole_rows) && part <= K; part++) {
        const fl_norm *norm = part == K && k->kind ? k : q;
        FL_REQUIRE(call, norm->weight.dtype == s->dtype, "it mixes dtypes");
        cached->gains[part] = norm->weight, cached->eps = norm->eps, cached->gain_offset = norm->offset;
    }
    return FL_OK;
}

#define FL_ARGS parameters
#define OPTION(name) FL_NAMED(name, options.name, FL_READ)
static const fl_parameter table[] = FL_TABLE(
    FL_LINEARS, FL_IN(heads), FL_IN(kv_heads), FL_IN(dim), FL_IN(order), FL_IN(gated), FL_IN(clamp),
    FL_IN(clamp_share), FL_STRUCT(q_norm, fl_norm_table), FL_STRUCT(k_norm, fl_norm_table),
    FL_STRUCT(v_norm, fl_norm_table), FL_IN(interleaved), FL_IN(axial), OPTION(scale), OPTION(softcap),
    OPTION(sinks), OPTION(dropout), OPTION(causal), OPTION(window), FL_IN(returns_state), FL_IN(cos),
    FL_IN(sin), FL_IN(query_scales), OPTION(key_mask), OPTION(key_range), OPTION(cu_seqlens), FL_IN(attended),
    FL_IN(gate), FL_IN(keys), FL_IN(values), FL_IN_OUT(k_cache), FL_IN_OUT(v_cache));
FL_CORE(attention, "Attention", table, .bind = bind, check, forward, backward, check_decode, decode)
