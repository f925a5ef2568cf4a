/* The attention core's passes and its decode step. attention.h says what they compute. */
#include "ops/blocks/attention.h"

#include "ops/decode/projection.h"

static const fl_rows none;

/* ---- Where things lie ---- */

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

/* ---- Casts to FP8, in the kernels' epilogues ---- */

/* The values guide the output's scale, so their heads must lie side by side. */
static bool can_cast_output(const fl_pass *h) {
    const attention *a = (const attention *)h->own;
    return h->output.fp8.count && !a->gated && a->order != QKV_BY_HEAD && a->order != BORROWED;
}

/* Whether all of `projected`'s gradient comes last from attention, RoPE or the norms of q and k. */
static bool can_cast_gradient(const fl_pass *h) {
    const attention *a = (const attention *)h->own;
    const bool changes_later = a->gated || a->clamp || a->query_scales || h->dstate.data || stages(a, V);
    return h->inputs.fp8.count && h->inputs.fp8.count == h->inputs.count && h->output.count &&
           a->order != BORROWED && !changes_later;
}

/* ---- Passes ---- */

fl_status fl_attention_core_forward(fl_sequence *s, fl_pass *h) {
    attention *a = (attention *)h->own;
    fl_attention_problem *p = &a->paged.step.attention;
    fl_rows normed;
    FL_TRY(fl_begin_half(s, h, &normed));
    if (h->inputs.count) {
        if (h->output.count) a->attended = fl_given_or_pushed(s, a->attended, a->q_cols);
        if (can_cast_output(h)) h->output.fp8.fused_x = p->cast = fl_push_fused_cast(s, a->attended);
        const size_t mark = fl_mark(s);
        place_heads(s, h, true);
        FL_TRY(project(s, h, normed));
        if (!h->output.count) return FL_OK;
        FL_TRY(fl_begin_fused_cast(s, p->cast, FL_E4M3, (fl_rows){p->v.data, p->v.seq_stride, s->dtype},
                                   a->k_cols));
        FL_TRY(FL_RESERVING_STEP(s, attention_forward, p));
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
    FL_TRY(fl_output_gradient(s, h, &dbranch));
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
    fl_rope_problem adjoint = rope_into(h, p->dq, p->dk, true);
    /* A norm may change the size of dq and dk, so nothing casts them before it. */
    p->cast = h->inputs.fp8.fused_dy;
    if (!a->norms[Q].kind) p->qk_cast = p->cast;
    if (!norms_whole_rows(a)) adjoint.cast = p->cast;
    const fl_rope_problem in_place = fl_rope_in_place(adjoint);
    FL_TRY(fl_begin_fused_cast(s, p->cast, FL_E5M2, dattended, a->q_cols));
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
            .dy = d[part], .x = rows_of(a, h->projected, part), .dx = d[part], .cast = p->cast};
        FL_TRY(fl_normalise_backward(s, cols_of(a, part), a->norms[part], norm));
    }
    return clamp(s, h, dprojected);
}

fl_status fl_attention_core_backward(fl_sequence *s, fl_pass *h) {
    const attention *a = (const attention *)h->own;
    FL_TRY(fl_begin_half_backward(s, h));
    const fl_attention_problem *p = &a->paged.step.attention;
    bool reaches_heads = fl_wants_dprojected(h) || p->dsinks.data || p->dk.data || p->dv.data;
    for (int part = Q; part <= K; part++)
        reaches_heads |= a->norms[part].dweight.data || a->norms[part].dbias.data;
    const int64_t cols = reaches_heads ? h->inputs.whole.cols : 0;
    const fl_rows dprojected = cols && cols <= h->spare.stride ? (fl_rows){h->spare.data, cols, s->dtype}
                                                               : fl_push_activation(s, cols);
    if (fl_wants_dprojected(h) && can_cast_gradient(h))
        h->inputs.fp8.fused_dy = fl_push_fused_cast(s, dprojected);

    const size_t mark = fl_mark(s);
    const bool needs_dattended = h->output.count && (reaches_heads || a->dgate.data);
    const fl_rows dattended = fl_given_or_pushed(s, a->dattended, needs_dattended ? a->q_cols : 0);
    if (h->output.count) FL_TRY(output_backward(s, h, dattended, dprojected));
    if (reaches_heads) FL_TRY(heads_backward(s, h, dattended, dprojected));
    fl_pop(s, mark);
    return fl_finish_half_backward(s, h, dprojected);
}

fl_status fl_attention_core_decode(fl_sequence *s, fl_pass *h) {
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
