/* A decode step, for every back end: embed, each half layer, the head, and the draw.
 *
 * Every product is first offered to the back end's matvec with its norm and activation attached. What that
 * turns down is peeled off into kernels of its own, and a bare product that it turns down goes to matmul. */
#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

#include "ops/half.h"
#include "ops/sample.h"

typedef struct {
    fl_half half;
    bool attends;
    fl_cached_attention_problem attention; /* but for the heads of the new token */
    fl_mlp_core mlp;
} stage;

struct fl_decoder {
    fl_call call;           /* without its context; it has no back end until fl_decoder_begin */
    fl_embed_problem embed; /* whose y is the residual stream */
    stage *stages;
    int stage_count;
    fl_half_norm norm;
    fl_group head;
    fl_draw_problem draw;
    void *recording;
    fl_tensor workspace; /* that the recording uses */
};

/* ---- Products ---- */

/* y = mlp(group(norm(x))) + addend, where norm, mlp and addend are optional. */
typedef struct {
    const fl_half_norm *norm;
    const fl_group *group;
    const fl_mlp_core *mlp;
    fl_rows x, addend, y;
} projection;

/* False if a matvec problem cannot express it. */
static bool as_matvec(const fl_sequence *s, const projection *p, fl_matvec_problem *m) {
    const fl_group *g = p->group;
    *m = (fl_matvec_problem){s->rows, g->width, p->x, p->y, p->addend, .part_count = g->count};
    if (p->norm) {
        if (p->norm->centered || p->norm->bias.data || !p->norm->weight.data) return false;
        m->gain = p->norm->weight, m->eps = p->norm->eps, m->gain_offset = p->norm->weight_offset;
        if (m->gain.dtype != s->dtype) return false;
    }
    if (p->mlp) m->activates = true, m->gated = p->mlp->gated, m->function = (int)p->mlp->function;
    const bool halved = m->gated && g->count == 1;
    m->part_count += halved;
    for (int i = 0; i < m->part_count; i++) {
        const int64_t half = g->whole.cols / 2;
        const fl_linear l = halved ? fl_linear_part(g, g->linears[0], i * half, half) : g->linears[i];
        m->parts[i] = (fl_weights){l.cols, l.weight, l.bias};
        if (l.rank || l.weight.dtype != s->dtype || (l.bias.data && l.bias.dtype != s->dtype)) return false;
    }
    return !g->transposed;
}

static fl_status multiply(fl_sequence *s, const projection *p) {
    fl_group g = *p->group;
    fl_stage_forward(s, &g, false, s->dtype);
    FL_TRY(fl_run_copies(s));
    FL_TRY(fl_lower(s, &g, p->x));
    for (int i = 0; i < g.count; i++) {
        fl_matmul_problem product = fl_forward_product(s, &g, &g.linears[i], p->x, p->y);
        product.addend = p->addend; /* only a lone Linear has one */
        FL_TRY(fl_multiply(s, product));
    }
    return FL_OK;
}

static fl_status project(fl_sequence *s, projection p) {
    fl_matvec_problem fused;
    if (as_matvec(s, &p, &fused) && s->call.backend->suits_matvec(&s->call, &fused))
        return FL_STEP(s, matvec, &fused);
    if (p.norm) {
        const fl_rows normed = fl_push_activation(s, p.group->width);
        FL_TRY(fl_normalise(s, p.group->width, *p.norm, p.x, (fl_rows){0}, normed));
        p.norm = NULL, p.x = normed;
        return project(s, p);
    }
    if (!p.mlp) return multiply(s, &p);

    const int64_t cols = p.group->whole.cols;
    fl_activation_problem activation = {s->rows, p.mlp->gated ? cols / 2 : cols, fl_push_activation(s, cols),
                                        .y = p.y, .function = (int)p.mlp->function};
    if (p.mlp->gated) activation.up = fl_rows_from(activation.gate, 0, activation.cols);
    p.mlp = NULL, p.y = activation.gate;
    FL_TRY(project(s, p));
    return FL_STEP(s, activation, &activation);
}

/* ---- The step ---- */

static fl_status attend(fl_sequence *s, const stage *at, fl_rows out) {
    const fl_half *h = &at->half;
    const fl_rows qkv = fl_push_activation(s, h->inputs.whole.cols);
    FL_TRY(project(s, (projection){&h->norm, &h->inputs, .x = h->x, .y = qkv}));
    fl_cached_attention_problem p = at->attention;
    const int dim = p.attention.dim;
    const int64_t q_cols = h->output.width, k_cols = (int64_t)p.attention.kv_heads * dim;
    p.attention.q = fl_heads_from(qkv, 0, 1, dim), p.attention.out = fl_heads_from(out, 0, 1, dim);
    p.k = fl_heads_from(qkv, q_cols, 1, dim), p.v = fl_heads_from(qkv, q_cols + k_cols, 1, dim);
    return FL_RESERVING_STEP(s, cached_attention, &p);
}

static fl_status run_stage(fl_sequence *s, const stage *at) {
    const fl_half *h = &at->half;
    const fl_rows core = fl_push_activation(s, h->output.width);
    FL_TRY(at->attends ? attend(s, at, core)
                       : project(s, (projection){&h->norm, &h->inputs, &at->mlp, .x = h->x, .y = core}));
    if (!h->post_norm.weight.data)
        return project(s, (projection){.group = &h->output, .x = core, .addend = h->x, .y = h->x});
    const fl_rows branch = fl_push_activation(s, h->width);
    FL_TRY(project(s, (projection){.group = &h->output, .x = core, .y = branch}));
    return fl_normalise(s, h->width, h->post_norm, branch, h->x, h->x);
}

static fl_status step(fl_sequence *s, const void *job) {
    const fl_decoder *d = job;
    FL_TRY(FL_STEP(s, embed, &d->embed));
    for (int i = 0; i < d->stage_count; i++) {
        const size_t mark = fl_mark(s);
        FL_TRY(run_stage(s, &d->stages[i]));
        fl_pop(s, mark);
    }
    fl_draw_problem draw = d->draw;
    draw.products = fl_push_activation(s, fl_round_up(draw.vocab, FL_LOGITS_ALIGNMENT));
    FL_TRY(project(s, (projection){&d->norm, &d->head, .x = d->embed.y, .y = draw.products}));
    return FL_RESERVING_STEP(s, draw, &draw);
}

static fl_status launch_step(const fl_call *call, const void *job) {
    const fl_decoder *d = job;
    fl_sequence s = {.call = *call, .rows = d->embed.rows, .dtype = d->embed.y.dtype};
    return fl_run_sequence(&s, step, d);
}

static fl_status discard_recording(const fl_call *call, fl_decoder *d) {
    void *recording = d->recording;
    d->recording = NULL;
    return recording ? call->backend->discard(call, recording) : FL_OK;
}

/* The first two steps load the kernels, and keep the device busy while the host records the others. */
static fl_status run_step(const fl_call *call, fl_decoder *d) {
    const fl_tensor *workspace = call->context->workspace;
    if (d->recording && workspace && workspace->data == d->workspace.data) {
        FL_TRY(fl_check(call, "workspace", workspace, FL_DTYPE(FL_UINT8) | FL_OUTPUT | FL_CONTIGUOUS,
                        fl_shape_of(&d->workspace)));
        return call->backend->replay(call, d->recording);
    }
    FL_TRY(launch_step(call, d));
    FL_TRY(discard_recording(call, d));
    const bool records = call->backend->record && d->workspace.data && d->embed.clock.steps > 2;
    d->workspace = *workspace;
    return records ? call->backend->record(call, launch_step, d, &d->recording) : FL_OK;
}

static fl_status resume(fl_call *call, fl_context *context, const fl_decoder *d) {
    if (!d || !d->call.backend) return fl_fail(context, FL_ERROR_VALUE, "the decoder has not been begun");
    *call = d->call, call->context = context;
    return FL_OK;
}

fl_status fl_decoder_step(fl_context *context, const fl_decoder_step_args *a) {
    fl_call call;
    FL_TRY(resume(&call, context, a->decoder));
    FL_REQUIRE(&call, call.device.type != FL_CPU || context->matmul,
               "a decoder needs a matmul callback on the CPU");
    FL_RETURN_ON_DEVICE(&call, run_step(&call, a->decoder));
}

/* ---- Making one ---- */

fl_decoder *fl_new_decoder(void) { return calloc(1, sizeof(fl_decoder)); }

void fl_free_decoder(fl_decoder *d) {
    if (!d) return;
    fl_context context = {0};
    d->call.context = &context;
    if (d->recording && fl_enter(&d->call) == FL_OK) fl_leave(&d->call, discard_recording(&d->call, d));
    free(d->stages);
    free(d);
}

fl_status fl_decoder_begin(fl_context *context, const fl_decoder_begin_args *a) {
    fl_decoder d = {.embed.scale = a->embedding_scale, .head.count = 1};
    const fl_call *call = &d.call;
    FL_TRY(fl_begin(&d.call, context, "x", a->x, 2));
    FL_REQUIRE(call, a->decoder && !a->decoder->call.backend,
               "the decoder is missing, or has been begun already");
    FL_REQUIRE(call, a->steps > 0 && a->steps <= INT32_MAX, "steps is %" PRId64 ", but must be 1 to 2^31 - 1",
               a->steps);
    const fl_rule like_x = FL_DTYPE(a->x->dtype);
    FL_TRY(fl_check_rows(call, "x", a->x, like_x | FL_OUTPUT | FL_CONTIGUOUS, FL_SHAPE(FL_ANY, FL_ANY),
                         &d.embed.y));
    const int64_t rows = a->x->shape[0], width = a->x->shape[1];
    FL_TRY(fl_check_rows(call, "embedding", a->embedding, like_x, FL_SHAPE(FL_ANY, width), &d.embed.table));
    FL_REQUIRE(call, rows > 0 && width > 0 && a->embedding->shape[0] > 0, "x or the embedding is empty");
    if (a->positions)
        FL_TRY(fl_check_heads(call, "positions", a->positions, like_x, FL_SHAPE(rows, a->steps, 1, width), 1,
                              &d.embed.positions));

    fl_linear *head = &d.head.linears[0];
    FL_TRY(fl_check_half_norm(call, "norm.weight", "norm.bias", "norm.eps", &a->norm, width, &d.norm));
    FL_TRY(fl_check_rows(call, "weight", a->weight, like_x, FL_SHAPE(FL_ANY, width), &head->weight));
    d.head.width = width, d.head.whole.cols = head->cols = a->weight->shape[0];
    FL_TRY(fl_check_rows(call, "bias", a->bias, like_x | FL_OPTIONAL, FL_SHAPE(head->cols), &head->bias));
    FL_TRY(fl_check_sampler(call, &a->sampler, rows, head->cols, &d.draw));

    d.embed.rows = rows, d.embed.width = width, d.embed.vocab = a->embedding->shape[0],
    d.embed.tokens = d.draw.tokens;
    d.embed.clock = (fl_clock){d.draw.counts, (int)a->steps};
    *a->decoder = d;
    return FL_OK;
}

static fl_status check_half(fl_sequence *s, fl_context *context, const fl_decoder *d,
                            const fl_half_inputs *in, fl_half *h) {
    fl_call call;
    FL_TRY(resume(&call, context, d));
    const fl_rows x = d->embed.y;
    FL_TRY(fl_check(&call, "x", in->x, FL_DTYPE(x.dtype), FL_SHAPE(d->embed.rows, d->embed.width)));
    FL_REQUIRE(&call, in->x->data == x.data && in->dtype == x.dtype,
               "x or dtype is not what the decoder began with");
    FL_REQUIRE(&call, !in->seed, "a decoder has no dropout, but was given a seed");
    FL_REQUIRE(&call, !d->workspace.data, "the decoder has run, and so can take no more layers");
    return fl_check_half_forward(s, context, in, &(fl_half_saved){0}, in->x, h);
}

static fl_status add_stage(fl_context *context, fl_decoder *d, const stage *added) {
    stage *stages = realloc(d->stages, (d->stage_count + 1) * sizeof *stages);
    if (!stages) return fl_fail(context, FL_ERROR_BACKEND, "there is no memory for one more layer");
    d->stages = stages, stages[d->stage_count++] = *added;
    return FL_OK;
}

static fl_status check_cache(const fl_sequence *s, const fl_decoder_add_attention_args *a, stage *at) {
    const fl_call *call = &s->call;
    const fl_rule rule = FL_DTYPE(s->dtype) | FL_OUTPUT;
    FL_REQUIRE(call, fl_attention_dtypes(call) & FL_DTYPE(s->dtype),
               "attention on CUDA needs bfloat16 or float16, but x is float32");
    fl_attention_problem *p = &at->attention.attention;
    FL_TRY(fl_check_heads(call, "k", a->k, rule, FL_SHAPE(s->rows, FL_ANY, FL_ANY, FL_ANY), 16, &p->k));
    FL_TRY(fl_check_heads(call, "v", a->v, rule, fl_shape_of(a->k), 16, &p->v));
    const int64_t capacity = a->k->shape[1], kv_heads = a->k->shape[2], dim = a->k->shape[3];
    const int64_t q_cols = at->half.output.width, cols = at->half.inputs.whole.cols;
    FL_REQUIRE(call, capacity >= at->attention.clock.steps,
               "k has room for %" PRId64 " keys, but there are %d steps", capacity,
               at->attention.clock.steps);
    FL_REQUIRE(call, dim > 0 && q_cols % dim == 0 && cols == q_cols + 2 * kv_heads * dim,
               "the inputs make %" PRId64 " features and the output reads %" PRId64
               ", which does not fit %" PRId64 " kv_heads of %" PRId64,
               cols, q_cols, kv_heads, dim);
    const fl_attention_inputs options = {.key_mask = a->key_mask,
                                         .causal = true,
                                         .window = a->window,
                                         .scale = a->scale,
                                         .softcap = a->softcap};
    return fl_check_attention_options(
        call, &options, (fl_attention_sizes){s->rows, 1, capacity, q_cols / dim, kv_heads, dim}, p);
}

fl_status fl_decoder_add_attention(fl_context *context, const fl_decoder_add_attention_args *a) {
    fl_sequence s;
    stage at = {.attends = true};
    FL_TRY(check_half(&s, context, a->decoder, &a->in, &at.half));
    at.attention.clock = a->decoder->embed.clock;
    FL_TRY(check_cache(&s, a, &at));
    fl_cached_attention_problem *p = &at.attention;

    const int dim = p->attention.dim;
    if (a->q_weight || a->k_weight) {
        FL_TRY(
            fl_check_rows(&s.call, "q_weight", a->q_weight, FL_DTYPE(s.dtype), FL_SHAPE(dim), &p->gains[0]));
        FL_TRY(
            fl_check_rows(&s.call, "k_weight", a->k_weight, FL_DTYPE(s.dtype), FL_SHAPE(dim), &p->gains[1]));
        FL_TRY(fl_check_eps(&s.call, "eps", a->eps));
        p->eps = a->eps, p->gain_offset = a->weight_offset;
    }
    if (a->cos || a->sin) {
        fl_rope_problem rope = {s.rows, p->clock.steps, .dim = dim};
        FL_TRY(fl_check(&s.call, "cos", a->cos, FL_DTYPE(FL_FLOAT32), FL_SHAPE(FL_ANY, FL_ANY, FL_ANY)));
        FL_TRY(fl_check_angles(&s.call, a->cos, a->sin, &rope));
        p->cos = rope.cos, p->sin = rope.sin, p->rotary = (int)rope.rotary, p->interleaved = a->interleaved;
    }
    return add_stage(context, a->decoder, &at);
}

fl_status fl_decoder_add_mlp(fl_context *context, const fl_decoder_add_mlp_args *a) {
    fl_sequence s;
    stage at = {.mlp = a->core};
    FL_TRY(check_half(&s, context, a->decoder, &a->in, &at.half));
    FL_TRY(fl_check_mlp_core(&s, &a->core, &at.half));
    return add_stage(context, a->decoder, &at);
}
