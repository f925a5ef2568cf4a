/* The half layer whose core is attention. `projected` holds q, k and v side by side, and RoPE turns them
 * where they lie. With a norm of each head, it keeps what that norm reads instead, and both passes make q and
 * k from it. */
#include <inttypes.h>

#include "ops/half.h"

/* The inputs' weights are copied together, for one product in place of three, when that is little beside a
 * pass over the activations; and on CUDA also when it takes less time than a launch. */
#define ROWS_FOR_EACH_GATHERED_COLUMN 2
#define ALWAYS_GATHERED_ELEMENTS (2 << 20)

typedef struct {
    fl_half half;
    fl_attention_problem attention; /* but for its heads */
    fl_head_norm_problem heads;     /* likewise */
    fl_rows attended, keys;
    fl_rows dprojected, dkeys; /* incoming */
} attention_half;

static bool has_head_norm(const attention_half *a) { return a->heads.weight[0].data != NULL; }
static int64_t q_cols(const attention_half *a) { return (int64_t)a->attention.heads * a->attention.dim; }
static int64_t k_cols(const attention_half *a) { return (int64_t)a->attention.kv_heads * a->attention.dim; }

static fl_heads heads_of(const attention_half *a, fl_rows x, int64_t first) {
    return fl_heads_from(x, first, a->heads.rope.seq, a->attention.dim);
}

static void split(const attention_half *a, fl_rows qkv, fl_heads *q, fl_heads *k, fl_heads *v) {
    *q = heads_of(a, qkv, 0), *k = heads_of(a, qkv, q_cols(a)), *v = heads_of(a, qkv, q_cols(a) + k_cols(a));
}

/* From `projected` into q and k; or with `adjoint`, of the gradients in q and k. */
static fl_rope_problem rope_into(const attention_half *a, fl_heads q, fl_heads k, bool adjoint) {
    fl_rope_problem p = a->heads.rope;
    p.q = heads_of(a, a->half.projected, 0), p.k = heads_of(a, a->half.projected, q_cols(a));
    p.q_out = q, p.k_out = k, p.adjoint = adjoint;
    return p;
}

/* The norm and RoPE, likewise. */
static fl_status turn(fl_sequence *s, const attention_half *a, fl_heads q, fl_heads k, bool adjoint) {
    fl_head_norm_problem p = a->heads;
    p.rope = rope_into(a, q, k, adjoint);
    if (!adjoint) p.dweight[0] = p.dweight[1] = (fl_rows){0};
    if (has_head_norm(a)) return FL_RESERVING_STEP(s, head_norm, &p);
    const fl_rope_problem in_place = fl_rope_in_place(p.rope);
    return in_place.rotary ? FL_STEP(s, rope, &in_place) : FL_OK;
}

/* Then the kernel before can do the turning. */
static bool has_rope_alone(const attention_half *a) { return a->heads.rope.rotary && !has_head_norm(a); }

/* Points the problem at q, k, v and the output. With a norm, q and k are yet to be made. */
static void place_heads(fl_sequence *s, attention_half *a) {
    fl_attention_problem *p = &a->attention;
    p->out = heads_of(a, a->attended, 0);
    split(a, a->half.projected, &p->q, &p->k, &p->v);
    if (!has_head_norm(a)) return;
    p->q = heads_of(a, fl_push_activation(s, q_cols(a)), 0);
    p->k = heads_of(a, fl_given_or_pushed(s, a->keys, k_cols(a)), 0);
}

/* Makes q, k and v as attention reads them. */
static fl_status project(fl_sequence *s, const attention_half *a, fl_rows normed) {
    const fl_group *g = &a->half.inputs;
    const fl_heads q = a->attention.q, k = a->attention.k;
    const bool together = g->whole.weight.data;
    for (int i = 0; i < (together ? 1 : g->count); i++) {
        const fl_matmul_problem product =
            fl_forward_product(s, g, together ? &g->whole : &g->linears[i], normed, a->half.projected);
        if (together && has_rope_alone(a))
            return fl_multiply_and_rotate(s, (fl_matmul_rope_problem){product, rope_into(a, q, k, false)});
        FL_TRY(fl_multiply(s, product));
    }
    return turn(s, a, q, k, false);
}

static fl_status forward(fl_sequence *s, const void *job) {
    attention_half a = *(const attention_half *)job;
    fl_half *h = &a.half;
    fl_rows normed;
    FL_TRY(fl_begin_half(s, h, &normed));

    a.attended = fl_given_or_pushed(s, a.attended, q_cols(&a));
    const size_t mark = fl_mark(s);
    place_heads(s, &a);
    FL_TRY(project(s, &a, normed));
    FL_TRY(FL_RESERVING_STEP(s, attention_forward, &a.attention));
    fl_pop(s, mark);
    return fl_finish_half(s, h, a.attended);
}

static fl_status add(fl_sequence *s, fl_rows addend, int64_t cols, fl_rows sum) {
    if (!addend.data) return FL_OK;
    return FL_STEP(s, rescale, &(fl_scale_problem){s->rows, cols, addend, sum, .accumulate = true});
}

static fl_status core_backward(fl_sequence *s, attention_half *a, fl_rows dattended, fl_rows dprojected) {
    fl_attention_problem *p = &a->attention;
    const int64_t cols = a->half.inputs.whole.cols;
    place_heads(s, a);
    if (has_head_norm(a)) FL_TRY(turn(s, a, p->q, p->k, false));
    p->dout = heads_of(a, dattended, 0);
    split(a, dprojected, &p->dq, &p->dk, &p->dv);
    const fl_rope_problem adjoint = fl_rope_in_place(rope_into(a, p->dq, p->dk, true));
    if (has_rope_alone(a) && !a->dprojected.data) p->then_rope = &adjoint;
    FL_TRY(FL_RESERVING_STEP(s, attention_backward, p));
    if (p->then_rope) return FL_OK;

    FL_TRY(add(s, a->dkeys, k_cols(a), fl_rows_from(dprojected, 0, q_cols(a))));
    if (!has_head_norm(a)) FL_TRY(add(s, a->dprojected, cols, dprojected));
    FL_TRY(turn(s, a, p->dq, p->dk, true));
    return has_head_norm(a) ? add(s, a->dprojected, cols, dprojected) : FL_OK;
}

static fl_status backward(fl_sequence *s, const void *job) {
    attention_half a = *(const attention_half *)job;
    fl_half *h = &a.half;
    FL_TRY(fl_stage_half_backward(s, h));
    const bool reaches_core = fl_wants_dprojected(h) || a.heads.dweight[0].data || a.heads.dweight[1].data ||
                              a.attention.dsinks.data;
    const fl_rows dprojected = fl_push_activation(s, reaches_core ? h->inputs.whole.cols : 0);
    const size_t core_mark = fl_mark(s);
    const fl_rows dattended = fl_push_activation(s, reaches_core ? q_cols(&a) : 0);

    const size_t output_mark = fl_mark(s);
    fl_rows dbranch;
    FL_TRY(fl_branch_gradient(s, h, &dbranch));
    if (reaches_core) {
        fl_matmul_problem product;
        FL_TRY(fl_prepare_input_gradient(s, &h->output, dbranch, dattended, &product));
        FL_TRY(fl_multiply(s, product));
    }
    FL_TRY(fl_parameter_gradients(s, &h->output, dbranch, a.attended));
    fl_pop(s, output_mark);

    if (reaches_core) FL_TRY(core_backward(s, &a, dattended, dprojected));
    fl_pop(s, core_mark);
    return fl_finish_half_backward(s, h, dprojected);
}

/* ---- Arguments ---- */

static fl_status check_heads(const fl_sequence *s, const fl_half_inputs *in, const fl_attention_core *core,
                             attention_half *a) {
    const fl_call *call = &s->call;
    const fl_group *g = &a->half.inputs;
    const int64_t cols = g->whole.cols, heads = core->heads, kv_heads = core->kv_heads;
    FL_TRY(fl_check(call, "x", in->x, FL_FLOATS, FL_SHAPE(FL_ANY, FL_ANY, FL_ANY)));
    FL_REQUIRE(call, fl_attention_dtypes(call) & FL_DTYPE(s->dtype),
               "attention on CUDA needs products in bfloat16 or float16, but they are in float32");
    const bool divides =
        heads > 0 && kv_heads > 0 && heads < cols && kv_heads < cols && cols % (heads + 2 * kv_heads) == 0;
    const int64_t dim = divides ? cols / (heads + 2 * kv_heads) : 0;
    const bool parted =
        g->count == 3 && g->linears[0].cols == heads * dim && g->linears[1].cols == kv_heads * dim;
    FL_REQUIRE(call, divides && (g->count == 1 || parted),
               "there are %d inputs of %" PRId64
               " features in all, but there must be q, k and v, apart or as one, "
               "for %" PRId64 " heads and %" PRId64 " kv_heads",
               g->count, cols, heads, kv_heads);
    FL_TRY(fl_check_core_width(s, &a->half, heads * dim));

    const int64_t batch = in->x->shape[0], seq = in->x->shape[1];
    fl_attention_inputs options = core->options;
    options.seed = in->seed;
    a->heads.rope = (fl_rope_problem){batch, seq, heads, kv_heads, dim, .interleaved = core->interleaved};
    return fl_check_attention_options(
        call, &options, (fl_attention_sizes){batch, seq, seq, heads, kv_heads, dim}, &a->attention);
}

static fl_status check_core(const fl_sequence *s, const fl_half_inputs *in, const fl_attention_core *core,
                            const fl_tensor *attended, const fl_tensor *lse, fl_rule flags,
                            attention_half *a) {
    const fl_call *call = &s->call;
    FL_TRY(check_heads(s, in, core, a));
    fl_head_norm_problem *p = &a->heads;
    if (core->cos || core->sin) FL_TRY(fl_check_angles(call, core->cos, core->sin, &p->rope));
    if (core->q_weight || core->k_weight) {
        FL_TRY(
            fl_check_rows(call, "q_norm", core->q_weight, FL_FLOATS, FL_SHAPE(p->rope.dim), &p->weight[0]));
        FL_TRY(
            fl_check_rows(call, "k_norm", core->k_weight, FL_FLOATS, FL_SHAPE(p->rope.dim), &p->weight[1]));
        FL_TRY(fl_check_eps(call, "q_norm.eps", core->eps));
        p->eps = core->eps, p->weight_offset = core->weight_offset,
        p->cast_before_weight = core->cast_before_weight;
    }
    const int64_t cols = a->half.inputs.whole.cols;
    a->half.gathers = cols * ROWS_FOR_EACH_GATHERED_COLUMN <= s->rows ||
                      (call->device.type == FL_CUDA && cols * a->half.width <= ALWAYS_GATHERED_ELEMENTS);
    FL_TRY(fl_check_activation(s, "attended", attended, flags, q_cols(a), &a->attended));
    return fl_check_lse(call, lse, flags, &a->attention);
}

fl_status fl_attention_half_forward(fl_context *context, const fl_attention_half_forward_args *args) {
    fl_sequence s;
    attention_half a = {0};
    const fl_rule flags = FL_OPTIONAL | FL_OUTPUT;
    FL_TRY(fl_check_half_forward(&s, context, &args->in, &args->saved, args->y, &a.half));
    FL_TRY(check_core(&s, &args->in, &args->core, args->attended, args->lse, flags, &a));
    FL_REQUIRE(&s.call, has_head_norm(&a) || !args->keys, "keys was given without q_norm and k_norm");
    FL_TRY(fl_check_activation(&s, "keys", args->keys, flags, k_cols(&a), &a.keys));
    return fl_run_sequence(&s, forward, &a);
}

fl_status fl_attention_half_backward(fl_context *context, const fl_attention_half_backward_args *args) {
    fl_sequence s;
    attention_half a = {0};
    FL_TRY(fl_check_half_backward(&s, context, args->dy, &args->in, &args->saved, &args->out, &a.half));
    FL_TRY(check_core(&s, &args->in, &args->core, args->attended, args->lse, 0, &a));
    FL_TRY(fl_check_activation(&s, "dprojected", args->dprojected, FL_OPTIONAL, a.half.inputs.whole.cols,
                               &a.dprojected));
    FL_REQUIRE(&s.call, has_head_norm(&a) || !args->dkeys, "dkeys was given without q_norm and k_norm");
    FL_TRY(fl_check_activation(&s, "dkeys", args->dkeys, FL_OPTIONAL, k_cols(&a), &a.dkeys));

    const fl_rule gradient = FL_FLOATS | FL_OPTIONAL | FL_OUTPUT;
    const fl_shape head = FL_SHAPE(a.attention.dim);
    FL_REQUIRE(&s.call, has_head_norm(&a) || !(args->dq_weight || args->dk_weight),
               "dq_weight or dk_weight was given without q_norm and k_norm");
    FL_TRY(fl_check_rows(&s.call, "dq_weight", args->dq_weight, gradient, head, &a.heads.dweight[0]));
    FL_TRY(fl_check_rows(&s.call, "dk_weight", args->dk_weight, gradient, head, &a.heads.dweight[1]));
    FL_TRY(fl_check_dsinks(&s.call, args->dsinks, &a.attention));
    a.attention.deterministic = args->deterministic;
    return fl_run_sequence(&s, backward, &a);
}
