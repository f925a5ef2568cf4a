/* The attention core's parameters, and their checks for training and for a decoder. */
#include <inttypes.h>

#include "ops/blocks/attention.h"
#include "ops/decode/projection.h"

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
        /* For the output weight's gradient, which a half with LoRA hardly ever has. */
        if (fl_is_only_fp8(&h->output) && !h->inputs.whole.padded_rank && !a->gated)
            h->output.fp8.saved_x = fl_save_transposed_cast(saved, a->q_cols);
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
FL_CORE(attention, "Attention", table, .bind = bind, check, fl_attention_core_forward,
        fl_attention_core_backward, check_decode, fl_attention_core_decode)
