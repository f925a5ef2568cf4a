/* The core output(norm(rule(conv(q, k, v), a, b)) * silu(z)): a gated delta net.
 *
 * The inputs make q, k, v, z, b and a. The rule's decay comes from a and its beta from b, and the norm is
 * over each head. The result of each step is saved, and on a GPU so are the rule's triangles. */
#include <inttypes.h>
#include <math.h>

#include "ops/decode/projection.h"
#include "ops/delta.h"

/* Elements of 16 bits in a cache line. */
#define LINE_COLS 64

typedef struct {
    fl_linears linears;
    int64_t key_heads, heads, key_dim, value_dim;
    bool by_key_head; /* the inputs make each key head's q, k, v and z in turn, then each one's b and a */
    const fl_tensor *conv_weight;     /* [q's, k's and v's channels, 1, taps] */
    const fl_tensor *A_log, *dt_bias; /* [heads] */
    float beta_limit;
    fl_norm_parameters norm;
    const fl_tensor *token_scales; /* optional, float32 [batch, seq]: the mask, which multiplies the input */
    fl_sequence_inputs sequences;  /* a GPU takes cu_seqlens on trust */
    /* Each optional: the states before and after a call's tokens, which have no gradient. `batch` counts
     * sequences. */
    const fl_tensor *initial_conv, *final_conv;   /* [batch, channels, taps]: the last inputs, oldest first */
    const fl_tensor *initial_state, *final_state; /* float32 [batch, heads, key_dim, value_dim] */
    /* In a decoder. Step i reads entry i % 2 of each and writes the other, so the last step can be undone. */
    const fl_tensor *conv_states;      /* [2, batch, channels, taps] */
    const fl_tensor *recurrent_states; /* float32 [2, batch, heads, key_dim, value_dim] */
} parameters;

enum { Q, K, V, Z, B, A, PARTS };

typedef struct {
    int64_t first[PARTS + 1]; /* each part's first column, when they lie side by side */
    bool by_key_head;
    fl_conv_problem conv;
    fl_delta_problem rule;
    fl_norm norm;
    fl_rows mixed, out, gated; /* the results of the convolution, the rule and the gated norm */
    const float *token_scales;
    fl_clock clock;
} delta_net;

static int64_t cols_of(const delta_net *d, int part) { return d->first[part + 1] - d->first[part]; }
static int64_t head_count(const delta_net *d) { return cols_of(d, B); }

/* ---- Arguments ---- */

static fl_status bind_sizes(const fl_sequence *s, const fl_pass *h, const parameters *p, delta_net *d) {
    const int64_t most = FL_MAX_DELTA_DIM, cols = h->inputs.whole.cols;
    FL_REQUIRE(&s->call, p->key_dim >= 1 && p->key_dim <= most && p->value_dim >= 1 && p->value_dim <= most,
               "key_dim and value_dim are %" PRId64 " and %" PRId64 ", but must be 1 to %" PRId64, p->key_dim,
               p->value_dim, most);
    FL_REQUIRE(&s->call, p->key_heads > 0 && p->heads > 0 && p->heads <= cols && p->heads % p->key_heads == 0,
               "heads is %" PRId64 ", but must be a positive multiple of key_heads, %" PRId64, p->heads,
               p->key_heads);
    const int64_t keys = p->key_heads * p->key_dim, values = p->heads * p->value_dim;
    const int64_t widths[PARTS] = {keys, keys, values, values, p->heads, p->heads};
    for (int part = 0; part < PARTS; part++) d->first[part + 1] = d->first[part] + widths[part];
    FL_REQUIRE(&s->call, cols == d->first[PARTS] && cols <= FL_MAX_COUNT,
               "the inputs make %" PRId64 " features, but must make %" PRId64, cols, d->first[PARTS]);
    return fl_check_core_width(s, h, values);
}

static fl_status bind_weights(const fl_call *call, const parameters *p, const parameters *gradients,
                              delta_net *d) {
    const fl_rule gradient = FL_FLOATS | FL_OPTIONAL | FL_OUTPUT | FL_CONTIGUOUS;
    FL_TRY(fl_check_rows(call, "conv_weight", p->conv_weight, FL_FLOATS | FL_CONTIGUOUS,
                         FL_SHAPE(d->conv.channels, 1, FL_ANY), &d->conv.weight));
    FL_TRY(fl_check_taps(call, "conv_weight", p->conv_weight, &d->conv.taps));
    FL_TRY(fl_check_rows(call, "dconv_weight", gradients->conv_weight, gradient, fl_shape_of(p->conv_weight),
                         &d->conv.dweight));
    FL_TRY(fl_check_rows(call, "A_log", p->A_log, FL_FLOATS, FL_SHAPE(p->heads), &d->rule.a_log));
    FL_TRY(fl_check_rows(call, "dt_bias", p->dt_bias, FL_FLOATS, FL_SHAPE(p->heads), &d->rule.dt_bias));
    FL_TRY(fl_check_rows(call, "dA_log", gradients->A_log, gradient, FL_SHAPE(p->heads), &d->rule.da_log));
    FL_TRY(
        fl_check_rows(call, "ddt_bias", gradients->dt_bias, gradient, FL_SHAPE(p->heads), &d->rule.ddt_bias));
    FL_REQUIRE(call, p->norm.kind == FL_RMS_NORM, "norm is not an RMSNorm");
    return fl_bind_norm(call, "norm", &p->norm, &gradients->norm, p->value_dim, NULL, &d->norm);
}

static void save_results(const fl_sequence *s, fl_saved *saved, delta_net *d) {
    d->mixed = fl_save_rows(saved, d->conv.channels, s->dtype);
    d->out = fl_save_rows(saved, cols_of(d, V), s->dtype);
    d->gated = fl_save_rows(saved, cols_of(d, V), s->dtype);
    if (!fl_suits_chunks(s->dtype, d->rule.key_dim, d->rule.value_dim)) return;
    const int64_t row_bytes = head_count(d) * FL_DELTA_SAVED_BYTES; /* which the CPU never touches */
    d->rule.saved = fl_save_rows(saved, row_bytes, FL_UINT8).data;
    d->rule.saved_bytes = saved->rows * row_bytes;
}

static fl_status bind(const fl_sequence *s, fl_pass *h, const void *given, const void *gradients,
                      fl_saved *saved) {
    const parameters *p = given;
    delta_net *d = (delta_net *)h->own;
    FL_TRY(fl_bind_linears(s, h, &p->linears, &((const parameters *)gradients)->linears));
    FL_TRY(bind_sizes(s, h, p, d));
    for (int i = 0; i < h->inputs.count; i++) /* so the mask can multiply their results instead */
        FL_REQUIRE(&s->call, !h->inputs.linears[i].bias.data, "inputs[%d] has a bias", i);
    FL_REQUIRE(&s->call, p->beta_limit > 0 && isfinite(p->beta_limit),
               "beta_limit is %g, but must be positive and finite", p->beta_limit);
    d->by_key_head = p->by_key_head;
    d->conv = (fl_conv_problem){.channels = (int)d->first[Z], .activates = true};
    d->rule = (fl_delta_problem){.key_heads = (int)p->key_heads,
                                 .group = (int)(p->heads / p->key_heads),
                                 .key_dim = (int)p->key_dim,
                                 .value_dim = (int)p->value_dim,
                                 .scale = 1 / sqrtf((float)p->key_dim),
                                 .beta_limit = p->beta_limit,
                                 .l2_norm = true};
    save_results(s, saved, d);
    return bind_weights(&s->call, p, gradients, d);
}

static fl_status set_sequences(const fl_sequence *s, fl_pass *h, fl_sequence_inputs given) {
    delta_net *d = (delta_net *)h->own;
    FL_REQUIRE(&s->call, s->rows <= FL_MAX_COUNT, "x has more than 2^30 rows");
    FL_TRY(fl_check_sequences(&s->call, "x", (int)h->batch, (int)h->seq, &given, &d->conv.sequences));
    d->conv.sequences.is_trusted = true;
    d->rule.sequences = d->conv.sequences;
    return FL_OK;
}

static fl_status check_states(const fl_call *call, const parameters *p, delta_net *d) {
    const fl_rule conv = FL_FLOATS | FL_OPTIONAL | FL_CONTIGUOUS;
    const fl_rule rule = FL_DTYPE(FL_FLOAT32) | FL_OPTIONAL | FL_CONTIGUOUS;
    const fl_shape inputs = FL_SHAPE(d->conv.sequences.count, d->conv.channels, d->conv.taps);
    const fl_shape state = FL_SHAPE(d->rule.sequences.count, p->heads, p->key_dim, p->value_dim);
    FL_TRY(fl_check_rows(call, "initial_conv", p->initial_conv, conv, inputs, &d->conv.initial));
    FL_TRY(fl_check_rows(call, "final_conv", p->final_conv, conv | FL_OUTPUT, inputs, &d->conv.final));
    d->conv.initial.stride = d->conv.final.stride = (int64_t)d->conv.channels * d->conv.taps;
    FL_TRY(fl_check_rows(call, "initial_state", p->initial_state, rule, state, &d->rule.initial));
    return fl_check_rows(call, "final_state", p->final_state, rule | FL_OUTPUT, state, &d->rule.final);
}

static fl_status check(const fl_sequence *s, fl_pass *h, const void *given, const void *gradients) {
    const parameters *p = given, *wanted = gradients;
    const fl_rule flags = FL_OPTIONAL | FL_CONTIGUOUS;
    FL_REQUIRE(&s->call,
               !wanted->token_scales && !wanted->sequences.restarts && !wanted->sequences.cu_seqlens,
               "the kernels give no gradient to a mask");
    FL_REQUIRE(&s->call,
               !wanted->initial_conv && !wanted->final_conv && !wanted->initial_state && !wanted->final_state,
               "the kernels give no gradient to a state");
    FL_TRY(fl_check(&s->call, "token_scales", p->token_scales, FL_DTYPE(FL_FLOAT32) | flags,
                    FL_SHAPE(h->batch, h->seq)));
    FL_TRY(set_sequences(s, h, p->sequences));
    ((delta_net *)h->own)->token_scales = fl_data(p->token_scales);
    return check_states(&s->call, p, (delta_net *)h->own);
}

static fl_status check_decode(const fl_sequence *s, fl_pass *h, const void *given, fl_clock clock) {
    const parameters *p = given;
    delta_net *d = (delta_net *)h->own;
    const fl_rule flags = FL_OUTPUT | FL_CONTIGUOUS;
    FL_TRY(fl_check_rows(&s->call, "conv_states", p->conv_states, FL_FLOATS | flags,
                         FL_SHAPE(2, s->rows, d->conv.channels, d->conv.taps), &d->conv.initial));
    FL_TRY(fl_check_rows(&s->call, "recurrent_states", p->recurrent_states, FL_DTYPE(FL_FLOAT32) | flags,
                         FL_SHAPE(2, s->rows, p->heads, p->key_dim, p->value_dim), &d->rule.initial));
    d->conv.initial.stride = (int64_t)d->conv.channels * d->conv.taps, d->clock = clock;
    return set_sequences(s, h, (fl_sequence_inputs){0});
}

/* ---- Steps ---- */

/* Copies between the parts side by side and the inputs' order by key head, in either direction. */
static fl_status regroup(fl_sequence *s, const delta_net *d, fl_rows parts, fl_rows grouped, bool to_parts) {
    const int key_heads = d->rule.key_heads, runs[] = {Q, B, PARTS};
    int64_t col = 0;
    for (int run = 0; run < 2; run++)
        for (int head = 0; head < key_heads; head++)
            for (int part = runs[run]; part < runs[run + 1]; part++) {
                const int64_t cols = cols_of(d, part) / key_heads;
                const fl_rows apart = fl_rows_from(parts, 0, d->first[part] + head * cols);
                const fl_rows among = fl_rows_from(grouped, 0, col);
                if (s->copies.count == FL_MAX_COPIES) FL_TRY(fl_run_copies(s));
                fl_queue_copy(
                    s, fl_whole_copy(to_parts ? among : apart, to_parts ? apart : among, s->rows, cols));
                col += cols;
            }
    return fl_run_copies(s);
}

/* Where the inputs' GEMMs are to write `parts`. */
static fl_rows in_inputs_order(fl_sequence *s, const delta_net *d, fl_rows parts) {
    return d->by_key_head ? fl_push_activation(s, d->first[PARTS]) : parts;
}

static fl_status apply_mask(fl_sequence *s, const delta_net *d, fl_rows x) {
    const fl_scale_problem p = {s->rows, d->first[PARTS], x, x, d->token_scales, .factor_stride = 1};
    return d->token_scales ? FL_STEP(s, rescale, &p) : FL_OK;
}

static fl_heads heads_of(const fl_pass *h, fl_rows x, int part) {
    const delta_net *d = (const delta_net *)h->own;
    const int64_t dim = part >= B ? 1 : part == V ? d->rule.value_dim : d->rule.key_dim;
    return fl_heads_from(x, d->first[part], h->seq, dim);
}

static fl_heads value_heads(const fl_pass *h, fl_rows x) {
    return fl_heads_from(x, 0, h->seq, ((const delta_net *)h->own)->rule.value_dim);
}

static void point_at_projected(fl_pass *h) {
    delta_net *d = (delta_net *)h->own;
    d->conv.x = heads_of(h, h->projected, Q);
    d->rule.g = heads_of(h, h->projected, A), d->rule.beta = heads_of(h, h->projected, B);
}

/* Points the convolution at its input and its result, and the rule at its inputs. */
static void connect(fl_pass *h, fl_rows mixed) {
    delta_net *d = (delta_net *)h->own;
    point_at_projected(h);
    d->conv.y = heads_of(h, mixed, Q);
    d->rule.q = heads_of(h, mixed, Q), d->rule.k = heads_of(h, mixed, K), d->rule.v = heads_of(h, mixed, V);
}

/* The caller adds what differs between the passes. */
static fl_gated_norm_problem gated_norm_of(const fl_sequence *s, const fl_pass *h) {
    const delta_net *d = (const delta_net *)h->own;
    return (fl_gated_norm_problem){.rows = s->rows,
                                   .heads = (int)head_count(d),
                                   .dim = d->rule.value_dim,
                                   .x = d->out,
                                   .z = fl_rows_from(h->projected, 0, d->first[Z]),
                                   .weight = d->norm.weight,
                                   .bias = d->norm.bias,
                                   .eps = d->norm.eps,
                                   .weight_offset = d->norm.offset,
                                   .cast_before_weight = d->norm.cast_before_weight};
}

/* From `projected` to what the output reads. */
static fl_status mix(fl_sequence *s, fl_pass *h, fl_rows *core) {
    delta_net *d = (delta_net *)h->own;
    FL_TRY(apply_mask(s, d, h->projected));
    d->out = fl_given_or_pushed(s, d->out, cols_of(d, V));
    d->rule.out = value_heads(h, d->out);

    const size_t mark = fl_mark(s);
    connect(h, fl_given_or_pushed(s, d->mixed, d->conv.channels));
    FL_TRY(FL_RESERVING_STEP(s, conv, &d->conv));
    FL_TRY(FL_RESERVING_STEP(s, delta_forward, &d->rule));
    fl_pop(s, mark);

    fl_gated_norm_problem norm = gated_norm_of(s, h);
    *core = norm.y = fl_given_or_pushed(s, d->gated, cols_of(d, V));
    return FL_RESERVING_STEP(s, gated_norm, &norm);
}

/* ---- Passes ---- */

static fl_status forward(fl_sequence *s, fl_pass *h) {
    const delta_net *d = (const delta_net *)h->own;
    const fl_group *g = &h->inputs;
    fl_rows normed, core;
    FL_TRY(fl_begin_half(s, h, &normed));
    const fl_rows made = in_inputs_order(s, d, h->projected);
    const bool at_once = g->whole.weight.data;
    /* Last to first: b and a do little but read `normed`, which is still in cache. */
    for (int i = at_once ? 0 : g->count - 1; i >= 0; i--)
        FL_TRY(fl_multiply(s, fl_forward_gemm(s, g, at_once ? &g->whole : &g->linears[i], normed, made)));
    if (d->by_key_head) FL_TRY(regroup(s, d, h->projected, made, true));
    FL_TRY(mix(s, h, &core));
    return fl_finish_half(s, h, core);
}

/* Fills z's gradient and that of the rule's output, if there is room for them, and the output Linear's. */
static fl_status through_output(fl_sequence *s, fl_pass *h, fl_rows dparts, fl_rows dout) {
    const delta_net *d = (const delta_net *)h->own;
    fl_rows dbranch;
    FL_TRY(fl_output_gradient(s, h, &dbranch));
    if (dparts.data) {
        FL_TRY(fl_input_gradient(s, &h->output, dbranch, (fl_rows){0}, dout));
        fl_gated_norm_problem norm = gated_norm_of(s, h);
        norm.dy = dout, norm.dz = fl_rows_from(dparts, 0, d->first[Z]);
        norm.dweight = d->norm.dweight, norm.dbias = d->norm.dbias;
        FL_TRY(FL_RESERVING_STEP(s, gated_norm, &norm));
    }
    FL_TRY(fl_parameter_gradients(s, &h->output, dbranch, d->gated));
    return fl_run_copies(s); /* while what they read is still on the stack */
}

static fl_status through_rule(fl_sequence *s, fl_pass *h, fl_rows dout, fl_rows dparts) {
    delta_net *d = (delta_net *)h->own;
    fl_delta_problem *rule = &d->rule;
    connect(h, d->mixed);
    const fl_rows dmixed = fl_push_activation(s, d->conv.channels);
    rule->dout = value_heads(h, dout), rule->dg = heads_of(h, dparts, A),
    rule->dbeta = heads_of(h, dparts, B);
    rule->dq = heads_of(h, dmixed, Q), rule->dk = heads_of(h, dmixed, K), rule->dv = heads_of(h, dmixed, V);
    FL_TRY(FL_RESERVING_STEP(s, delta_backward, rule));
    d->conv.backward = true, d->conv.dy = heads_of(h, dmixed, Q), d->conv.dx = heads_of(h, dparts, Q);
    FL_TRY(FL_RESERVING_STEP(s, conv, &d->conv));
    return apply_mask(s, d, dparts);
}

/* Its rows start on cache lines, since GEMMs read it. After b and a, dense rows would not. */
static fl_rows push_gradient_of_parts(fl_sequence *s, const delta_net *d, bool is_wanted) {
    return fl_push_activation(s, is_wanted ? fl_round_up(d->first[PARTS], LINE_COLS) : 0);
}

static fl_status backward(fl_sequence *s, fl_pass *h) {
    const delta_net *d = (const delta_net *)h->own;
    const bool has_trained_weights = d->conv.dweight.data || d->rule.da_log.data || d->rule.ddt_bias.data ||
                                     d->norm.dweight.data || d->norm.dbias.data;
    const bool goes_through = fl_wants_dprojected(h) || has_trained_weights;
    FL_TRY(fl_begin_half_backward(s, h));
    const fl_rows dparts = push_gradient_of_parts(s, d, goes_through);

    const size_t before_dout = fl_mark(s);
    const fl_rows dout = fl_push_activation(s, goes_through ? cols_of(d, V) : 0);
    const size_t after_dout = fl_mark(s);
    FL_TRY(through_output(s, h, dparts, dout));
    fl_pop(s, after_dout);
    if (goes_through) FL_TRY(through_rule(s, h, dout, dparts));
    fl_pop(s, before_dout);

    const fl_rows dmade = d->by_key_head ? push_gradient_of_parts(s, d, goes_through) : dparts;
    if (goes_through && d->by_key_head) FL_TRY(regroup(s, d, dparts, dmade, false));
    return fl_finish_half_backward(s, h, dmade);
}

/* Points a problem at the two entries of its states, each of `rows` rows. */
static void alternate(int step, int64_t rows, fl_rows *initial, fl_rows *final) {
    *final = fl_rows_from(*initial, step % 2 ? 0 : rows, 0);
    *initial = fl_rows_from(*initial, step % 2 ? rows : 0, 0);
}

/* On the CPU, where the host can read the clock. */
static fl_status step_in_parts(fl_sequence *s, fl_pass *h, fl_rows *core) {
    delta_net *d = (delta_net *)h->own;
    const int step = fl_current_step(d->clock);
    alternate(step, s->rows, &d->conv.initial, &d->conv.final);
    alternate(step, s->rows * head_count(d) * d->rule.key_dim, &d->rule.initial, &d->rule.final);
    return mix(s, h, core);
}

static fl_status step_at_once(fl_sequence *s, fl_pass *h, fl_rows *core) {
    const delta_net *d = (const delta_net *)h->own;
    const fl_norm *norm = &d->norm;
    point_at_projected(h);
    *core = fl_push_activation(s, cols_of(d, V));
    const fl_delta_step_problem p = {d->conv,      d->rule,
                                     d->clock,     fl_rows_from(h->projected, 0, d->first[Z]),
                                     *core,        norm->weight,
                                     norm->bias,   norm->eps,
                                     norm->offset, norm->cast_before_weight};
    return FL_STEP(s, delta_step, &p);
}

static fl_status decode(fl_sequence *s, fl_pass *h) {
    const delta_net *d = (const delta_net *)h->own;
    fl_rows core;
    h->projected = fl_push_activation(s, d->first[PARTS]);
    const fl_rows made = in_inputs_order(s, d, h->projected);
    FL_TRY(fl_project_inputs(s, h, NULL, made));
    if (d->by_key_head) FL_TRY(regroup(s, d, h->projected, made, true));
    FL_TRY((s->call.backend->delta_step ? step_at_once : step_in_parts)(s, h, &core));
    return fl_project_output(s, h, core);
}

#define FL_ARGS parameters
static const fl_parameter table[] =
    FL_TABLE(FL_LINEARS, FL_IN(key_heads), FL_IN(heads), FL_IN(key_dim), FL_IN(value_dim), FL_IN(by_key_head),
             FL_IN(conv_weight), FL_IN(A_log), FL_IN(dt_bias), FL_IN(beta_limit),
             FL_STRUCT(norm, fl_norm_table), FL_IN(token_scales), FL_IN_AT(sequences, restarts),
             FL_IN_AT(sequences, cu_seqlens), FL_IN(initial_conv), FL_OUT(final_conv), FL_IN(initial_state),
             FL_OUT(final_state), FL_IN_OUT(conv_states), FL_IN_OUT(recurrent_states));
FL_CORE(delta_net, "DeltaNet", table, .bind = bind, check, forward, backward, check_decode, decode)
